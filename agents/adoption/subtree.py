"""Tracks the cgroups beneath one root: the class of each, its usage, and its weight and quota."""

import contextlib
import functools
import math
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rackbank.agents.adoption.accounting import CpuAccounting
from rackbank.agents.adoption.meters import IdleUnits, MeteredUnit, UnitMeter
from rackbank.agents.adoption.nested_quotas import is_nested_quota, write_quotas
from rackbank.agents.adoption.scanner import BATCHED_SCANS, CgroupHandle, CgroupScanner
from rackbank.agents.adoption.settings import OriginalSettings, ReleaseMarker, SettingsWriter
from rackbank.agents.adoption.systemd import SettingKind, Systemd
from rackbank.agents.adoption.workloads import sources_for
from rackbank.agents.cgroups.cgroup import tightest_quota
from rackbank.agents.cgroups.cgroup_enforcer import class_cgroup_name
from rackbank.agents.cgroups.meters import MeterContext
from rackbank.agents.logs import log
from rackbank.banking.adoption.measure import divide_by_each_rule, update_means
from rackbank.banking.adoption.planner import WritePlan
from rackbank.banking.adoption.pods import kubelet_weight, request_of
from rackbank.banking.adoption.reuse import ReusingPlanner
from rackbank.banking.adoption.units import CgroupState, UnitDemand, pod_floor, with_ancestors
from rackbank.banking.bandwidth import Bandwidth
from rackbank.banking.measure import ClassReading, Measurement
from rackbank.banking.weights import Controls, scale_weights
from rackbank.policy import matching
from rackbank.policy.classes import Policy
from rackbank.policy.matching import CgroupMatcher, CgroupTree, cgroup_parent, is_pods_root
from rackbank.policy.workloads import Pod

CHECKED_PER_REFRESH = 8
"""How many cgroups' settings are read again in rotation, on average, to notice outside changes."""


@dataclass(frozen=True)
class NodeResources:
    """What an `AdoptedSubtree` needs to know about the node's CPUs and rackbank's own cgroups."""

    cpus: float
    metering: MeterContext
    own_work: str | None
    """The path of the parent of rackbank's own cgroups, if that lies in the subtree."""
    agent_beside_work: bool = False
    """Whether the agent runs in the home cgroup too, and so shares its weight."""


class AdoptedSubtree:
    """The adopted part of the cgroup tree, as the agent or `release --plain` controls it.

    `refresh` and the methods that write block, and run one at a time in a thread. `measure` may
    run at the same time as they do, so `units` is replaced and never changed in place.
    """

    def __init__(
        self, scanner: CgroupScanner, node: NodeResources, state: Path, systemd: Systemd
    ) -> None:
        self.scanner, self.node = scanner, node
        self._marker, self._store = ReleaseMarker(state), OriginalSettings(state)
        self._writer = SettingsWriter(self._store, systemd, log_cgroup_error)
        self.resize(node.cpus)
        self._matcher: CgroupMatcher | None = None
        self._tree: CgroupTree | None = None
        self._handles: dict[str, CgroupHandle] = {}
        self._refreshes = 0
        self._systemd, self._reloads = systemd, deque[int](maxlen=3)
        self.assignment = matching.MatchResult()
        self.units: dict[str, MeteredUnit] = {}
        self.idle = IdleUnits()
        self.settings: dict[str, CgroupState] = {}
        self.held_by_request: Collection[str] = ()
        self.qos_cgroups: list[CgroupHandle] = []
        """The kubelet's QoS cgroups that have a weight of rackbank's."""
        self._units_of: object = None
        """The assignment that `units` has all the meters for."""
        self._partition: tuple[object, object, list[MeteredUnit], list[UnitDemand]] = {}, {}, [], []
        """The cache of `_awake_and_idle`: the `units` and `idle.awake` it saw, then its result."""
        self._with_processes: list[str] = []
        """The cgroups whose own processes may compete with their children, as only v1 allows."""

    def resize(self, cpus: float) -> None:
        """Plans writes afresh, for a node of this many CPUs."""
        self.node, root = replace(self.node, cpus=cpus), self.scanner.root
        weights = root.default_weight, root.weight_range
        self._planner = ReusingPlanner(self.scanner.path, self.node.own_work, cpus, *weights)

    def refresh(self, policy: Policy, accounting: CpuAccounting | None = None) -> None:
        """Scans for cgroups that have appeared, gone or changed, and assigns them to classes."""
        if self._matcher is None or self._matcher.policy is not policy:
            if accounting and accounting.counters.totals:
                self.count_usage(accounting)  # What has run until now belongs to the old classes.
            self._matcher, self._tree = CgroupMatcher(policy), None
            self.scanner.use_sources(sources_for(self._matcher))
        tree, handles = self._scan(self._matcher, accounting, is_extra=False)
        if accounting and accounting.is_due(self._matcher, tree):
            accounting.read(self._matcher, tree, handles, self._metered_s())
        self._reload_originals()
        if handles is not self._handles:
            before, known = self._handles, self.settings.items()
            self.settings = {p: each for p, each in known if handles.get(p) is before[p]}
            self._handles, self._units_of = handles, None
        if self._units_of is not self.assignment:
            self._units_of = self.assignment
            units = {each.unit.path: each for each in self._metered_units()}
            earlier, self.units = self.units, units
            self._notice_resizes(earlier)
        kept = self.settings
        due = [path for path in handles if path not in kept] if len(kept) < len(handles) else []
        due += self._next_to_check()
        # A reload rounds units' quotas and resets their periods. It may not have ended yet, so
        # they are read at two refreshes.
        self._reloads.append(self._systemd.reloaded_at())
        if self._reloads[0] != self._reloads[-1]:
            due += [path for path, each in kept.items() if each.quota]
        self._notice_kubelet()
        self._read_settings(due)

    def measure(self) -> dict[str | None, list[MeteredUnit]]:
        """Reads the units that aren't idle. Returns them by class, with the unmanaged at None."""
        self.idle.update(self.units)
        measured: dict[str | None, list[MeteredUnit]] = {}
        for path, metered in self.idle.awake.items():
            setting = self.settings.get(path)
            with contextlib.suppress(OSError):  # The next refresh will see that it has gone.
                metered.meter.read(is_capped=bool(setting and setting.quota))
                measured.setdefault(metered.unit.service_class, []).append(metered)
        for units in measured.values():
            update_means([each.meter.load for each in units], self.node.cpus)
        for name, metered in self.idle.reported.items():
            measured.setdefault(name, [metered])  # One stands for an idle class.
        return measured

    def count_usage(self, accounting: CpuAccounting) -> None:
        """Reads the counters for bills between two refreshes. The units stay as they are."""
        if matcher := self._matcher:
            accounting.read(
                matcher, *self._scan(matcher, accounting, is_extra=True), self._metered_s()
            )

    def work(
        self, own_readings: Mapping[str, ClassReading], *, with_idle: bool = True
    ) -> list[UnitDemand]:
        """The demand of each unit, and of rackbank's own in the subtree.

        Idle pods and instances' units are always left out.
        """
        awake, idle = self._awake_and_idle()
        work = list(idle) if with_idle else []
        for each in awake:
            unit, load = each.unit, each.meter.load
            figures = load.mean_demand, load.mean_usage, load.mean_runnable, unit.is_instance
            work.append(UnitDemand(unit.path, unit.service_class, *figures, self.request_of(unit)))
        if own := self.node.own_work:
            for name, reading in own_readings.items():
                path, cpus = f"{own}/{class_cgroup_name(name)}", reading.demand
                work.append(UnitDemand(path, name, cpus, cpus, reading.runnable))
            if self.node.agent_beside_work:  # As unmanaged work, it keeps a part of the node.
                work.append(UnitDemand(f"{cgroup_parent(own)}/agent", None, 0.0, 0.0))
        return work

    def floor_of(self, metered: MeteredUnit) -> float:
        """The CPUs that a pod must get because of its request."""
        return pod_floor(self.request_of(metered.unit), metered.meter.load.mean_demand)

    def request_of(self, unit: matching.CgroupUnit) -> float | None:
        """The CPUs that Kubernetes has promised a unit, or None if it is no pod."""
        if not isinstance(pod := unit.workload, Pod):
            return None
        if not (setting := self.settings.get(unit.path)):
            return 0.0
        default = self.scanner.root.default_weight
        return request_of(unit.path, pod.request, setting.original_weight, default)

    def cpus_by_rule(
        self, own: Measurement, own_controls: Controls, throttled: Collection[str]
    ) -> dict[str, tuple[float, float]]:
        """`ClassReading.by_rule` for each class whose work is all in the subtree."""
        root, work = self.scanner.root, self.work(own.readings, with_idle=False)
        found = ((path, self.settings.get(path)) for path in with_ancestors(work))
        weights: dict[str, float] = {p: e.weight or e.original_weight for p, e in found if e}
        own_weights = own.found_weights or scale_weights(own_controls, *root.weight_range)
        for name, weight in own_weights.items():
            weights[f"{self.node.own_work}/{class_cgroup_name(name)}"] = weight
        relative = {path: weight / root.default_weight for path, weight in weights.items()}
        work = [  # What a quota denies to one unit is there for the others.
            replace(each, demand=each.usage) if each.service_class in throttled else each
            for each in work
        ]
        given = divide_by_each_rule(self.scanner.path, own.capacity, work, relative)
        outside = () if self.node.own_work else [n for n, e in own.readings.items() if e.active]
        return {name: cpus for name, cpus in given.items() if name not in outside}

    def steer(
        self,
        controls: Controls,
        capacity: float,
        work: list[UnitDemand],
        *,
        exactly: bool,
        unattended: bool = False,
    ) -> WritePlan:
        """Plans and makes the writes that follow `controls`, unless the node is released.

        `unattended` weights must leave room for cgroups that appear when no agent runs. Pods then
        get the kubelet's weights back, since it would reset some and not others.
        """
        if unattended:
            work = [e if e.request is None else replace(e, service_class=None) for e in work]
        with self._marker.write_lock():
            if self._marker.is_set():
                return WritePlan()
            if self._reload_originals():
                self._read_settings(list(self._handles))
            if len(self.settings) < len(self._handles):
                work = [each for each in work if self._is_known(each.path)]
            shared = [self.scanner.path, *self.settings] if unattended else self._with_processes
            now = time.monotonic()
            plan = self._planner.plan(
                now, controls, capacity, work, self.settings, exactly=exactly, shared=shared
            )
            if plan.is_reused:
                return plan
            # Restore first: on v1, an old quota on a parent would block its children's new quotas.
            capped = plan.capped if unattended else plan.capped | self._capped_and_idle(work)
            self._restore_all_but({"weight": plan.governed, "quota": capped})
            self._write_weights(plan.weights)
            self._write_quotas(plan.quotas)
            self.held_by_request = plan.held_by_request
            branches = (path for path in plan.governed if path not in self.units)
            self.qos_cgroups = [
                self._handles[path] for path in branches if is_pods_root(cgroup_parent(path))
            ]
        return plan

    def undo_resets(self) -> None:
        """Writes the last plan's weights again to the QoS cgroups that the kubelet has reset."""
        with self._marker.write_lock():
            if self._reload_originals():
                self._read_settings(list(self._handles))
                return
            weights = {}
            for handle in () if self._marker.is_set() else self.qos_cgroups:
                known = self.settings.get(handle.path)
                with contextlib.suppress(OSError):
                    if known and known.weight and known.weight != handle.cgroup.weight():
                        weights[handle.path] = known.weight
            self._read_settings(list(weights))
            self._write_weights(weights)

    def may_have_written(self) -> bool:
        return bool(self._store.originals) or self._store.path.exists()

    def restore_originals(self) -> None:
        self.held_by_request, self.qos_cgroups = (), []
        self._reload_originals()
        if self._store.originals:
            with self._marker.write_lock():
                self._reload_originals()
                self._restore_all_but({"weight": set(), "quota": set()})

    def _scan(
        self, matcher: CgroupMatcher, accounting: CpuAccounting | None, *, is_extra: bool
    ) -> tuple[CgroupTree, dict[str, CgroupHandle]]:
        quiet = accounting.watcher.quiet() if accounting else set()
        scan = partial(self.scanner.scan, is_extra=is_extra, quiet=quiet)
        tree, handles = scan(with_owners=matcher.needs_owners)
        if tree is not self._tree:
            self._tree, self.assignment = tree, matcher.assign(tree)
            cgroups = tree if self.scanner.root.version == 1 else ()
            self._with_processes = [
                e.path for e in cgroups if e.children and not e.quota_on_children
            ]
        return tree, handles

    def _next_to_check(self) -> list[str]:
        """The next cgroups whose settings are read again. Among many, batches cost less."""
        turn, self._refreshes = self._refreshes, self._refreshes + 1
        count = len(self.settings)
        batch = BATCHED_SCANS if count > 2 * BATCHED_SCANS * CHECKED_PER_REFRESH else 1
        if turn % batch or not count:
            return []
        paths, start = list(self.settings), turn * CHECKED_PER_REFRESH % count
        return (paths[start:] + paths[:start])[: batch * CHECKED_PER_REFRESH]

    def _awake_and_idle(self) -> tuple[list[MeteredUnit], list[UnitDemand]]:
        """The units that are awake, and the demands of the others that keep their weights."""
        units, awake, partition = self.units, self.idle.awake, self._partition
        if units is not partition[0] or awake is not partition[1]:
            idle = (e.unit for p, e in units.items() if not (p in awake or e.unit.may_idle))
            demands = [UnitDemand(each.path, each.service_class, 0.0, 0.0) for each in idle]
            measured = [each for path, each in units.items() if path in awake]
            partition = self._partition = units, awake, measured, demands
        return partition[2:]

    def _notice_kubelet(self) -> None:
        """Finds what the kubelet has written to the busy pods and above, for `steer` to undo."""
        paths = set[str]()
        for path in (path for path, each in self.idle.awake.items() if each.unit.is_pod):
            while path in self.settings and path not in paths:
                paths.add(path)
                path = cgroup_parent(path)
        for path in paths:
            known, cgroup = self.settings[path], self._handles[path].cgroup
            with contextlib.suppress(OSError):
                is_reset = cgroup.weight() != (known.weight or known.original_weight)
                quota = known.quota and cgroup.quota()
                is_lifted = known.quota and not math.isclose(
                    quota or 0, known.quota.cpus, abs_tol=1e-3
                )
                if is_reset or is_lifted:
                    self._read_settings([path])
                    setting = self.settings[path]
                    setting.weight = None if is_reset else setting.weight
                    setting.quota = None if is_lifted else setting.quota

    def _notice_resizes(self, earlier: Mapping[str, MeteredUnit]) -> None:
        """Gives each pod whose request the API has changed the kubelet's new weight as original.

        The cgroup shows no change if that equals rackbank's weight, which is likely when a pod is
        resized to what it has been using.
        """
        for path in [path for path, kind in self._store.originals if kind == "weight"]:
            before, now = (self._stated_weight(each.get(path)) for each in (earlier, self.units))
            if before and now and before != now:
                with self._marker.write_lock():
                    self._reload_originals()
                    saved = self._store.originals.get((path, "weight"))
                    if saved and saved.value == before:
                        self._store.add([replace(saved, value=now)])
                        self.settings.pop(path, None)

    def _stated_weight(self, metered: MeteredUnit | None) -> int | None:
        """The kubelet's weight for a pod, if the API has given its request."""
        pod = metered.unit.workload if metered else None
        if not isinstance(pod, Pod) or pod.request is None:
            return None
        return kubelet_weight(pod.request, self.scanner.root.default_weight)

    def _capped_and_idle(self, work: list[UnitDemand]) -> set[str]:
        """The capped units that `work` leaves out as idle. They keep their ceilings."""
        capped = {path for path, each in self.units.items() if each.unit.is_capped}
        return capped - {each.path for each in work}

    def _metered_s(self) -> dict[int, float]:
        return {each.handle.inode: each.meter.usage.last for each in self.units.values()}

    def _metered_units(self) -> Iterator[MeteredUnit]:
        own_work = self.node.own_work
        for unit in self.assignment.units:
            handle, known = self._handles.get(unit.path), self.units.get(unit.path)
            if known and known.handle == handle:
                yield known if known.unit == unit else MeteredUnit(unit, known.handle, known.meter)
            elif handle and not (own_work and matching.cgroup_contains(unit.path, own_work)):
                try:
                    yield MeteredUnit(unit, handle, UnitMeter(handle.cgroup, self.node.metering))
                except OSError:
                    self._units_of = None

    def _is_known(self, path: str) -> bool:
        """Whether the settings of a cgroup, and of each cgroup above it, could be read."""
        while path != self.scanner.path:
            if path in self._handles and path not in self.settings:
                return False
            path = cgroup_parent(path)
        return True

    def _write_weights(self, weights: Mapping[str, int]) -> None:
        by_handle = {self._handles[path]: weight for path, weight in weights.items()}
        for handle in self._writer.write("weight", by_handle):
            self.settings[handle.path].weight = by_handle[handle]

    def _write_quotas(self, quotas: Mapping[str, Bandwidth]) -> None:
        by_handle = {self._handles[path]: quota for path, quota in quotas.items()}
        for handle in write_quotas(self._writer, by_handle):
            self.settings[handle.path].quota = by_handle[handle]

    def _restore_all_but(self, kept: Mapping[SettingKind, set[str]]) -> None:
        originals = [
            each
            for each in self._store.originals.values()
            if not (each.path in kept[each.kind] or is_nested_quota(each, kept["quota"]))
        ]
        for each in self._writer.restore(originals):
            if setting := self.settings.get(each.path):
                setattr(setting, each.kind, None)

    def _read_settings(self, paths: list[str]) -> None:
        quota_above = functools.cache(lambda parent: tightest_quota(parent)[0])
        for path in paths:
            with contextlib.suppress(OSError):
                setting = self.settings[path] = self._writer.setting_of(self._handles[path])
                if (metered := self.units.get(path)) and (
                    metered.unit.service_class or metered.unit.is_pod
                ):
                    above = quota_above(metered.handle.cgroup.parent())
                    limit = metered.meter.load.limit = min(
                        setting.original_quota or math.inf, above
                    )
                    setting.original_quota = limit if limit < math.inf else None

    def _reload_originals(self) -> bool:
        """Returns whether another process has changed the file, which makes `settings` stale."""
        if is_changed := self._store.reload(self._marker):
            self.settings = {}
        return is_changed


def log_cgroup_error(path: str, error: Exception) -> None:
    log.warning("enforcing_failed", cgroup=path, reason=str(error))
