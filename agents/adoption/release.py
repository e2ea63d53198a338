"""Lets go of a machine, with no agent, key or network: all that it needs is the state folder."""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rackbank.agents.adoption.hold import Hold
from rackbank.agents.adoption.setter import restore_all
from rackbank.agents.adoption.subtree import Bounds, Subtree
from rackbank.agents.adoption.survey import Surveyor
from rackbank.agents.adoption.systemd import Systemd
from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.agents.state import MemberRecord, fill_shelf, read_record, running_pid
from rackbank.agents.work.by_cgroups import class_cgroups
from rackbank.agents.work.cgroup import Cgroup
from rackbank.agents.work.home import Home, label_of
from rackbank.banking.adoption.cgroups import parent_of
from rackbank.banking.adoption.matching import adopts
from rackbank.banking.adoption.nesting import Work
from rackbank.banking.node.measuring import Measurement, Reading
from rackbank.banking.node.rule import Controls, scale_weights
from rackbank.banking.node.strays import plain_controls
from rackbank.banking.policy.tree import Policy
from rackbank.topology.text.inputs import BadInput, Failure, RackbankError

GLANCES, GLANCE_S = 4, 0.15
BUSY_CPUS = 0.05


@dataclass
class Outcome:
    restored: list[str]
    """The cgroups that are as they were."""
    faults: list[str]


class Release:
    def __init__(self, state: Path) -> None:
        self._state, self._hold = state, Hold(state)

    def hold(self) -> Outcome:
        """Puts back every weight and quota, and keeps any agent from changing them."""
        faults = []
        with self._as_root():
            try:
                self._hold.put()
            except PermissionError:
                raise
            except OSError as error:
                faults.append(
                    f"{self._state}: {error.strerror}, so the hold can't be kept; stop the agent, "
                    "and run this again"
                )
            outcome = self._restore()
        return replace(outcome, faults=faults + outcome.faults)

    def undo(self) -> bool:
        """Whether there was a hold."""
        was_on = self._hold.is_on()
        with self._as_root():
            self._hold.lift()
        return was_on

    def leave_plain(self, cluster: Path) -> bool:
        """For when the agent has ended. False if the originals are what is left instead."""
        if running_pid(self._state):
            raise Failure("the agent still runs, and would steer again; use `mode static --nodes`")
        with self._as_root():
            try:
                folder, record = ClusterFolder.open(cluster), self._record()
                if record.cluster_id not in ("", folder.configuration.id):
                    raise BadInput(
                        f"{self._state} belongs to another cluster than {cluster}; "
                        "name its own with --cluster"
                    )
                fill_shelf(self._state, shelf := folder.shelf())
                if not self._hold.is_on() and shelf.modes.of(record.name) != "observe":
                    self._write_plain(shelf.policy, record)
                    return True
            except (RackbankError, OSError):
                self._restore()
                raise
            self._restore()
        return False

    def _restore(self) -> Outcome:
        faults: list[str] = []
        restored = restore_all(self._state, lambda what, why: faults.append(f"{what}: {why}"))
        self._weigh_own(None)
        return Outcome(restored, faults)

    def _write_plain(self, policy: Policy, record: MemberRecord) -> None:
        home = self._home()
        own = class_cgroups(home) if home else {}
        idle = dict.fromkeys(own, 0.0)
        if not (record.adopts_under and adopts(policy)):
            self._restore()
            self._weigh_own(_plain(policy, idle))
            return
        surveyor = Surveyor.of_this_machine(record.adopts_under, [home.cgroup] if home else [])
        cpu_ids = frozenset(os.sched_getaffinity(0))
        cpus = float(len(cpu_ids))
        own_work = surveyor.path_of(home.work) if home else None
        bounds = Bounds(cpus, cpu_ids, True, own_work, bool(home and not home.is_scope))
        with contextlib.closing(Systemd()) as systemd:
            subtree = Subtree(surveyor, bounds, self._state, systemd)
            subtree.refresh(policy)
            steady = _steady_usage(subtree)
            work = subtree.work({name: cpus for name, each in own.items() if _is_occupied(each)})
            # A cgroup can outlast its work, and the others in its slice would take its claim.
            empty = {
                path
                for path, each in subtree.units.items()
                if parent_of(path) != surveyor.path and not _is_occupied(each.site.cgroup)
            }
            work = _as_if_needy([each for each in work if each.path not in empty], cpus, steady)
            controls = _plain(
                policy, idle | {w.service_class: w.demand for w in work if w.service_class}
            )
            subtree.steer(controls, cpus, work, exactly=True)
        self._weigh_own(controls)

    def _weigh_own(self, controls: Controls | None) -> None:
        """The cgroups of work that `exec` started. Nobody divides a `max` now, so none is kept."""
        home = self._home()
        for name, cgroup in class_cgroups(home).items() if home else ():
            weights = scale_weights(controls.weights, *cgroup.weight_range) if controls else {}
            with contextlib.suppress(FileNotFoundError):
                cgroup.set_weight(weights.get(name, cgroup.ordinary_weight))
                cgroup.set_quota(None)

    def _record(self) -> MemberRecord:
        return read_record(self._state) or MemberRecord("")

    def _home(self) -> Home | None:
        record = self._record()
        return Home.recorded(record.work, label_of(record.cluster_id, ""))

    @contextlib.contextmanager
    def _as_root(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise Failure(f"{error.filename}: {error.strerror}; run this as root") from None


def _plain(policy: Policy, demand: dict[str, float]) -> Controls:
    readings = {name: Reading(0.0, cpus) for name, cpus in demand.items()}
    return plain_controls(policy, Measurement(0.0, readings))


def _is_occupied(cgroup: Cgroup) -> bool:
    with contextlib.suppress(OSError):
        return bool(cgroup.thread_ids())
    return False


def _steady_usage(subtree: Subtree) -> dict[str, float]:
    """The least that each unit uses in a few glances. An agent's end stirs up journald and the
    like for a moment, and that must not be built into weights that stay."""
    least: dict[str, float] = {}
    for _ in range(GLANCES):
        time.sleep(GLANCE_S)
        subtree.measure()
        for path, each in subtree.units.items():
            least[path] = min(each.meter.load.usage, least.get(path, math.inf))
    return least


def _as_if_needy(work: list[Work], cpus: float, steady: dict[str, float]) -> list[Work]:
    """These weights must do whatever the load becomes, so every class is taken to want the node:
    through those of its units that are busy now, or else through all. Unmanaged work counts for
    its steady usage, since its waiting is the doing of the weights that are about to go."""
    busy = {each.service_class for each in work if each.demand > BUSY_CPUS}

    def lasting(each: Work) -> Work:
        if not each.service_class:
            usage = steady.get(each.path, 0.0)
            return replace(each, demand=usage, usage=usage)
        is_needy = each.demand > BUSY_CPUS or each.service_class not in busy
        return replace(each, demand=cpus) if is_needy else each

    return [lasting(each) for each in work]
