"""Lets go of a machine, with no agent, key or network: all that it needs is the state folder.

Takes rackbank off a machine. Its work runs on, and what it stored is kept.
"""

import contextlib
import math
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rackbank.agents.adoption.scanner import CgroupScanner
from rackbank.agents.adoption.settings import ReleaseMarker, restore_all
from rackbank.agents.adoption.subtree import AdoptedSubtree, NodeResources
from rackbank.agents.adoption.systemd import Systemd
from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.agents.cgroups.cgroup_enforcer import class_cgroups
from rackbank.agents.cgroups.home import HomeCgroup, has_systemd, home_name
from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.agents.state_folder import MemberRecord, load_documents, read_record, running_pid
from rackbank.banking.adoption.claims import UnitDemand
from rackbank.banking.measure import ClassReading, Measurement
from rackbank.banking.node import plain_controls
from rackbank.banking.weights import Controls, scale_weights
from rackbank.common.errors import BadInput, Failure, RackbankError
from rackbank.policy.cgroups import cgroup_parent
from rackbank.policy.classes import Policy
from rackbank.policy.matching import has_match_rules

USAGE_SAMPLES, USAGE_SAMPLE_S = 4, 0.15
BUSY_CPUS = 0.05

UNITS = "rackbank-agent.service", "rackbank-manager.service", "rackbank.slice"
UNIT_FOLDER = Path("/etc/systemd/system")
_STOP_S = 30.0


@dataclass
class ReleaseResult:
    restored: list[str]
    """The cgroups that are as they were."""
    faults: list[str]


class NodeRelease:
    def __init__(self, state: Path) -> None:
        self._state, self._hold = state, ReleaseMarker(state)

    def release(self) -> ReleaseResult:
        """Puts back every weight and quota, and keeps any agent from changing them."""
        faults = []
        with self._as_root():
            try:
                self._hold.set()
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
        was_on = self._hold.is_set()
        with self._as_root():
            self._hold.clear()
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
                load_documents(self._state, shelf := folder.load_documents())
                if not self._hold.is_set() and shelf.modes.of(record.name) != "observe":
                    self._write_plain(shelf.policy, record)
                    return True
            except (RackbankError, OSError):
                self._restore()
                raise
            self._restore()
        return False

    def _restore(self) -> ReleaseResult:
        faults: list[str] = []
        restored = restore_all(self._state, lambda what, why: faults.append(f"{what}: {why}"))
        self._weigh_own(None)
        return ReleaseResult(restored, faults)

    def _write_plain(self, policy: Policy, record: MemberRecord) -> None:
        home = self._home()
        own = class_cgroups(home) if home else {}
        idle = dict.fromkeys(own, 0.0)
        if not (record.adopts_under and has_match_rules(policy)):
            self._restore()
            self._weigh_own(_plain(policy, idle))
            return
        surveyor = CgroupScanner.of_this_machine(record.adopts_under, [home.cgroup] if home else [])
        cpu_ids = frozenset(os.sched_getaffinity(0))
        cpus = float(len(cpu_ids))
        own_work = surveyor.path_of(home.work) if home else None
        bounds = NodeResources(cpus, cpu_ids, True, own_work, bool(home and not home.is_scope))
        with contextlib.closing(Systemd()) as systemd:
            subtree = AdoptedSubtree(surveyor, bounds, self._state, systemd)
            subtree.refresh(policy)
            steady = _steady_usage(subtree)
            work = subtree.work({name: cpus for name, each in own.items() if _is_occupied(each)})
            # A cgroup can outlast its work, and the others in its slice would take its claim.
            empty = {
                path
                for path, each in subtree.units.items()
                if cgroup_parent(path) != surveyor.path and not _is_occupied(each.handle.cgroup)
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
                cgroup.set_weight(weights.get(name, cgroup.default_weight))
                cgroup.set_quota(None)

    def _record(self) -> MemberRecord:
        return read_record(self._state) or MemberRecord("")

    def _home(self) -> HomeCgroup | None:
        record = self._record()
        return HomeCgroup.from_record(record.work, home_name(record.cluster_id, ""))

    @contextlib.contextmanager
    def _as_root(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise Failure(f"{error.filename}: {error.strerror}; run this as root") from None


def _plain(policy: Policy, demand: dict[str, float]) -> Controls:
    readings = {name: ClassReading(0.0, cpus) for name, cpus in demand.items()}
    return plain_controls(policy, Measurement(0.0, readings))


def _is_occupied(cgroup: Cgroup) -> bool:
    with contextlib.suppress(OSError):
        return bool(cgroup.thread_ids())
    return False


def _steady_usage(subtree: AdoptedSubtree) -> dict[str, float]:
    """The least that each unit uses in a few glances. An agent's end stirs up journald and the
    like for a moment, and that must not be built into weights that stay."""
    least: dict[str, float] = {}
    for _ in range(USAGE_SAMPLES):
        time.sleep(USAGE_SAMPLE_S)
        subtree.measure()
        for path, each in subtree.units.items():
            least[path] = min(each.meter.load.usage, least.get(path, math.inf))
    return least


def _as_if_needy(work: list[UnitDemand], cpus: float, steady: dict[str, float]) -> list[UnitDemand]:
    """These weights must do whatever the load becomes, so every class is taken to want the node:
    through those of its units that are busy now, or else through all. Unmanaged work counts for
    its steady usage, since its waiting is the doing of the weights that are about to go."""
    busy = {each.service_class for each in work if each.demand > BUSY_CPUS}

    def lasting(each: UnitDemand) -> UnitDemand:
        if not each.service_class:
            usage = steady.get(each.path, 0.0)
            return replace(each, demand=usage, usage=usage)
        is_needy = each.demand > BUSY_CPUS or each.service_class not in busy
        return replace(each, demand=cpus) if is_needy else each

    return [lasting(each) for each in work]


def remove_units() -> list[str]:
    """Those that were installed."""
    present = [unit for unit in UNITS if (UNIT_FOLDER / unit).exists()]
    if not (present and has_systemd()):
        return []
    # Stopping the slice would end whatever else has been put in it.
    if services := [unit for unit in present if unit.endswith(".service")]:
        _systemctl("disable", "--now", *services)
    for unit in present:
        (UNIT_FOLDER / unit).unlink(missing_ok=True)
        shutil.rmtree(UNIT_FOLDER / f"{unit}.d", ignore_errors=True)
    _systemctl("daemon-reload")
    return present


def stop_agent(state: Path) -> None:
    """One that no unit of rackbank's started."""
    deadline = time.monotonic() + _STOP_S
    if pid := running_pid(state):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    while running_pid(state) == pid is not None:
        if time.monotonic() > deadline:
            raise Failure(f"the agent, process {pid}, won't stop; kill it, and run this again")
        time.sleep(0.05)


def _systemctl(*arguments: str) -> None:
    done = subprocess.run(["systemctl", *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        reason = " ".join(done.stderr.split())
        raise Failure(f"systemctl {arguments[0]} failed ({reason}); mend that, and run this again")
