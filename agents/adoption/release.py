"""`rackbank release` and `uninstall`, which give up control of a machine's weights.

They need only the state folder, and no agent, key or network. Work keeps running.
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

from rackbank.agents.adoption.agents_slice import SLICE, set_slice_weight
from rackbank.agents.adoption.scanner import CgroupScanner
from rackbank.agents.adoption.settings import ReleaseMarker, SettingsWriter, restore_all
from rackbank.agents.adoption.subtree import AdoptedSubtree, NodeResources, log_cgroup_error
from rackbank.agents.adoption.systemd import Systemd
from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.agents.cgroups.cgroup_enforcer import class_cgroups
from rackbank.agents.cgroups.cpus import NodeCpus
from rackbank.agents.cgroups.home import HomeCgroup, has_systemd, home_name
from rackbank.agents.cgroups.meters import MeterContext
from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.agents.directory import directory
from rackbank.agents.folders import DEV_PLAN, SYSTEM_STATE
from rackbank.agents.memory.settings import OWN_PREFIX, MemoryWriter
from rackbank.agents.state_folder import (
    USERS,
    MemberRecord,
    load_documents,
    read_record,
    running_pid,
)
from rackbank.banking.adoption.units import UnitDemand
from rackbank.banking.measure import ClassReading, Measurement
from rackbank.banking.node import plain_controls
from rackbank.banking.weights import Controls, scale_weights
from rackbank.common.errors import BadInput, Failure, RackbankError
from rackbank.policy.classes import Policy
from rackbank.policy.matching import cgroup_parent, has_match_rules

USAGE_SAMPLES, USAGE_SAMPLE_S = 4, 0.15
BUSY_CPUS = 0.05

AGENT_UNIT = "rackbank-agent.service"
UNITS = AGENT_UNIT, "rackbank-manager.service", SLICE
UNIT_FOLDER = Path("/etc/systemd/system")
_STOP_S = 30.0


@dataclass
class ReleaseResult:
    """What `release` restored, and the errors that it met."""

    restored: list[str]
    """The paths of the cgroups that have their original settings again."""
    faults: list[str]


class NodeRelease:
    """The operations of `rackbank release` on one member's state folder."""

    def __init__(self, state: Path) -> None:
        self._state, self._marker = state, ReleaseMarker(state)

    def release(self) -> ReleaseResult:
        """Restores every weight, quota and memory limit, and keeps any agent from changing them."""
        faults = []
        with _needing_root():
            try:
                self._marker.set()
            except PermissionError:
                raise
            except OSError as error:
                faults.append(
                    f"{self._state}: {error.strerror}, so the release can't be recorded; "
                    "stop the agent, and run this again"
                )
            result = self._restore()
        return replace(result, faults=faults + result.faults)

    def restore(self) -> ReleaseResult:
        """Like `release`, but the next agent may govern the node again."""
        if running_pid(self._state) not in (None, os.getpid()):
            raise Failure("the agent still runs, and would steer again; use `release`")
        with _needing_root():
            return self._restore()

    def undo(self) -> bool:
        """Lets the agent write weights again. Returns whether the node was released."""
        was_set = self._marker.is_set()
        with _needing_root():
            self._marker.clear()
        return was_set

    def leave_plain(self, cluster: Path) -> bool:
        """Writes plain weights after the agent has stopped, and returns True.

        On a node that is released or only observes, it restores the originals and returns False.
        """
        if running_pid(self._state) not in (None, os.getpid()):
            raise Failure("the agent still runs, and would steer again; use `mode static --nodes`")
        with _needing_root():
            try:
                folder, record = ClusterFolder.open(cluster), self._record()
                if record.cluster_id not in ("", folder.configuration.id):
                    raise BadInput(
                        f"{self._state} belongs to another cluster than {cluster}; "
                        "name its own with --cluster"
                    )
                load_documents(self._state, documents := folder.load_documents())
                if not self._marker.is_set() and documents.modes.of(record.name) != "observe":
                    # No agent will raise a limit that is a part of a class's, or report its kills.
                    restore_all(self._state, log_cgroup_error, MemoryWriter)
                    self._write_plain(documents.policy, record)
                    return True
            except (RackbankError, OSError):
                self._restore()
                raise
            self._restore()
        return False

    def _restore(self) -> ReleaseResult:
        faults: list[str] = []

        def on_error(what: str, why: Exception) -> None:
            faults.append(f"{what}: {why}")

        writers = SettingsWriter, MemoryWriter
        paths = {path for each in writers for path in restore_all(self._state, on_error, each)}
        restored = sorted(path for path in paths if not path.startswith(OWN_PREFIX))
        self._set_own_weights(None)
        if not running_pid(self._state) and (home := self._home()) and home.cgroup.exists():
            with contextlib.suppress(OSError):  # An agent that runs removes it itself.
                home.remove_if_empty()
        if self._state == SYSTEM_STATE:  # That of the shipped unit.
            try:
                with contextlib.closing(Systemd()) as systemd:
                    set_slice_weight(systemd, is_enforcing=False)
            except Failure as error:
                faults.append(f"{SLICE}: {error}")
        return ReleaseResult(restored, faults)

    def _write_plain(self, policy: Policy, record: MemberRecord) -> None:
        home = self._home()
        own = class_cgroups(home) if home else {}
        idle = dict.fromkeys(own, 0.0)
        if not (record.adopts_under and has_match_rules(policy)):
            self._restore()
            self._set_own_weights(_plain_controls(policy, idle))
            return
        directory.load(self._state / USERS)
        scanner = CgroupScanner.of_this_machine(record.adopts_under, [home.cgroup] if home else [])
        metering = MeterContext(NodeCpus(scanner.root).current())
        cpus = float(len(metering.cpu_ids))
        own_work = scanner.path_of(home.work) if home else None
        node = NodeResources(cpus, metering, own_work, bool(home and not home.is_scope))
        with contextlib.closing(Systemd()) as systemd:
            subtree = AdoptedSubtree(scanner, node, self._state, systemd)
            subtree.refresh(policy)
            steady = _steady_usage(subtree)
            occupied = [name for name, each in own.items() if _is_occupied(each)]
            work = subtree.work(dict.fromkeys(occupied, ClassReading(cpus, cpus)))
            # A cgroup can outlast its work, and the others in its slice would take its claim.
            empty = {
                path
                for path, each in subtree.units.items()
                if cgroup_parent(path) != scanner.path and not _is_occupied(each.handle.cgroup)
            }
            work = _as_if_needy([each for each in work if each.path not in empty], cpus, steady)
            demand = {each.service_class: each.demand for each in work if each.service_class}
            controls = _plain_controls(policy, idle | demand)
            subtree.steer(controls, cpus, work, exactly=True, unattended=True)
        self._set_own_weights(controls)

    def _set_own_weights(self, controls: Controls | None) -> None:
        """Sets rackbank's own cgroups. Quotas are removed, since no agent divides a `max`."""
        home = self._home()
        for name, cgroup in class_cgroups(home).items() if home else ():
            weights = scale_weights(controls, *cgroup.weight_range) if controls else {}
            with contextlib.suppress(FileNotFoundError):
                cgroup.set_weight(weights.get(name, cgroup.default_weight))
                cgroup.set_quota(None)
        # The quota of `--cpus` goes with its agent, except where it stands for a machine's size.
        is_dev = (self._state.parent.parent / DEV_PLAN).exists()
        if home and not is_dev and running_pid(self._state) in (None, os.getpid()):
            with contextlib.suppress(FileNotFoundError):
                home.work.set_quota(None)

    def _record(self) -> MemberRecord:
        return read_record(self._state) or MemberRecord("")

    def _home(self) -> HomeCgroup | None:
        record = self._record()
        return HomeCgroup.from_record(record.work, home_name(record.cluster_id, ""))


@contextlib.contextmanager
def _needing_root() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise Failure(f"{error.filename}: {error.strerror}; run this as root") from None


def _plain_controls(policy: Policy, demand: dict[str, float]) -> Controls:
    readings = {name: ClassReading(0.0, cpus) for name, cpus in demand.items()}
    return plain_controls(policy, Measurement(0.0, readings))


def _is_occupied(cgroup: Cgroup) -> bool:
    with contextlib.suppress(OSError):
        return bool(cgroup.thread_ids())
    return False


def _steady_usage(subtree: AdoptedSubtree) -> dict[str, float]:
    """Each unit's lowest usage over a few samples.

    journald and the like are briefly busy when an agent stops, and weights that will stay must not
    reflect that.
    """
    least: dict[str, float] = {}
    for _ in range(USAGE_SAMPLES):
        time.sleep(USAGE_SAMPLE_S)
        subtree.node.metering.budget.start_period(len(subtree.node.metering.cpu_ids))
        subtree.measure()
        for path, each in subtree.units.items():
            least[path] = min(each.meter.load.usage, least.get(path, math.inf))
    return least


def _as_if_needy(work: list[UnitDemand], cpus: float, steady: dict[str, float]) -> list[UnitDemand]:
    """Adjusts demands so that the weights suit any later load.

    Every class is assumed to want the whole node, through its busy units, or through all its units
    if none is busy. Unmanaged work counts for its steady usage, since its waiting was caused by the
    weights that are about to be replaced.
    """
    busy = {each.service_class for each in work if each.demand > BUSY_CPUS}

    def assumed(each: UnitDemand) -> UnitDemand:
        if not each.service_class:
            usage = steady.get(each.path, 0.0)
            return replace(each, demand=usage, usage=usage)
        is_needy = each.demand > BUSY_CPUS or each.service_class not in busy
        return replace(each, demand=cpus) if is_needy else each

    return [assumed(each) for each in work]


def remove_units() -> list[str]:
    """Stops and removes rackbank's systemd units. Returns the units that were installed."""
    present = [unit for unit in UNITS if (UNIT_FOLDER / unit).exists()]
    if not (present and has_systemd()):
        return []
    # Stopping the slice would end whatever else has been put in it.
    if services := [unit for unit in present if unit.endswith(".service")]:
        systemctl("disable", "--now", *services)
    for unit in present:
        (UNIT_FOLDER / unit).unlink(missing_ok=True)
        shutil.rmtree(UNIT_FOLDER / f"{unit}.d", ignore_errors=True)
    systemctl("daemon-reload")
    return present


def stop_agent(state: Path) -> None:
    """Stops an agent that was started by something other than rackbank's units."""
    deadline = time.monotonic() + _STOP_S
    if pid := running_pid(state):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    while pid and running_pid(state) == pid:
        if time.monotonic() > deadline:
            raise Failure(f"the agent, process {pid}, won't stop; kill it, and run this again")
        time.sleep(0.05)


def systemctl(*arguments: str) -> None:
    done = subprocess.run(["systemctl", *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        reason = " ".join(done.stderr.split())
        raise Failure(f"systemctl {arguments[0]} failed ({reason}); fix that, and run this again")
