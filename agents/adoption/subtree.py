"""Reads one unit's counters, each period.

The work that lies beneath one cgroup: whose it is, what it uses, and how it is weighted.

`refresh`, `steer` and `let_go` block, and run one at a time, in a thread. `measure` may run beside
them, so each swaps `units` whole.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rackbank.agents import json_files
from rackbank.agents.adoption.scanner import CgroupHandle, CgroupScanner
from rackbank.agents.adoption.settings import OriginalSettings, ReleaseMarker, SettingsWriter
from rackbank.agents.adoption.systemd import SettingKind, Systemd
from rackbank.agents.cgroups.cgroup import Cgroup, tightest_quota
from rackbank.agents.cgroups.cgroup_enforcer import class_cgroup_name
from rackbank.agents.cgroups.enforcer import CpuCounters
from rackbank.agents.cgroups.meters import CounterRate, WaitingSampler, allowed_cpus
from rackbank.agents.logs import log
from rackbank.banking.adoption.claims import UnitDemand
from rackbank.banking.adoption.measure import UnitLoad, update_means
from rackbank.banking.adoption.planner import CgroupState, WritePlan, WritePlanner
from rackbank.banking.weights import Controls
from rackbank.policy.cgroups import CgroupTree, cgroup_contains, cgroup_parent
from rackbank.policy.classes import Policy
from rackbank.policy.matching import CgroupMatcher, CgroupUnit, MatchResult

SAMPLED_CPUS_MIN = 0.002
"""Without pressure files, the threads of a unit that uses less aren't worth reading."""

CHECKED_PER_REFRESH = 8
"""Cgroups whose files are read again, in turn, for what others have changed."""


class UnitMeter:
    def __init__(self, cgroup: Cgroup, use_pressure: bool) -> None:
        self._cgroup = cgroup
        self.usage = CounterRate(cgroup.usage_s)
        has_pressure = use_pressure and cgroup.waiting_s() is not None
        self._pressure = CounterRate(lambda: cgroup.waiting_s() or 0.0) if has_pressure else None
        self._sampler = WaitingSampler()
        self._throttled: CounterRate | None = None
        self._read_at = time.monotonic()
        self.load = UnitLoad()

    def read(self, *, is_capped: bool) -> None:
        """`is_capped` says whether its quota is rackbank's. Raises `OSError` if it has gone."""
        now, load = time.monotonic(), self.load
        elapsed_s, self._read_at = max(now - self._read_at, 1e-3), now
        usage, waiting = self.usage.over(elapsed_s), 0.0
        if self._pressure:
            waiting = self._pressure.over(elapsed_s)
        elif max(usage, load.mean_demand) > SAMPLED_CPUS_MIN:
            waiting = self._sampler.waiting(self._cgroup.thread_ids(), elapsed_s)
        self._throttled = (
            (self._throttled or CounterRate(self._cgroup.throttled_s)) if is_capped else None
        )
        load.record(usage, waiting, self._throttled.over(elapsed_s) if self._throttled else 0.0)

    def find_limit(self, own_quota: float | None, cpu_ids: frozenset[int]) -> None:
        cpus = allowed_cpus(self._cgroup.thread_ids(), cpu_ids) if len(cpu_ids) > 1 else 1
        quota = min(own_quota or math.inf, tightest_quota(self._cgroup.parent())[0])
        self.load.limit = min(cpus, quota)


@dataclass(frozen=True, slots=True)
class MeteredUnit:
    unit: CgroupUnit
    handle: CgroupHandle
    meter: UnitMeter


@dataclass(frozen=True)
class NodeResources:
    cpus: float
    cpu_ids: frozenset[int]
    use_pressure: bool
    own_work: str | None
    """The parent of rackbank's own cgroups, if that lies here."""
    agent_beside_work: bool = False
    """Whether the agent runs beneath the same weight as they do."""


class AdoptedSubtree:
    def __init__(
        self, surveyor: CgroupScanner, bounds: NodeResources, state: Path, systemd: Systemd
    ) -> None:
        self.scanner, self._bounds = surveyor, bounds
        self._hold, self._ledger = ReleaseMarker(state), OriginalSettings(state)
        self._setter = SettingsWriter(self._ledger, systemd, log_cgroup_error)
        root = surveyor.root
        self._steering = WritePlanner(
            surveyor.path, bounds.own_work, bounds.cpus, root.default_weight, root.weight_range
        )
        self._matcher: CgroupMatcher | None = None
        self._found: CgroupTree | None = None
        self._sites: dict[str, CgroupHandle] = {}
        self._checks = itertools.count()
        self._surveyed: tuple[Policy, int] | None = None
        """The policy that `units` follow, and the highest inode seen by then."""
        self.assignment = MatchResult()
        self.units: dict[str, MeteredUnit] = {}
        self.settings: dict[str, CgroupState] = {}

    @property
    def holds_own_work(self) -> bool:
        return self._bounds.own_work is not None

    def refresh(self, policy: Policy) -> None:
        """Picks up what has come, gone or changed."""
        if self._matcher is None or self._matcher.policy is not policy:
            self._matcher, self._found = CgroupMatcher(policy), None
        found, sites = self.scanner.scan(with_owners=self._matcher.needs_owners)
        if found != self._found:
            self._found, self.assignment = found, self._matcher.assign(found)
        self._read_ledger()
        kept = {p: each for p, each in self.settings.items() if sites.get(p) == self._sites[p]}
        self._sites, self.settings = sites, kept
        self.units = {each.unit.path: each for each in self._metered_units()}
        newest = self._surveyed[1] if self._surveyed else 0
        self._surveyed = policy, max([newest, *(site.inode for site in sites.values())])
        known, turn = list(kept), next(self._checks) * CHECKED_PER_REFRESH % (len(kept) or 1)
        new = [path for path in sites if path not in kept]
        self._check(new + (known[turn:] + known[:turn])[:CHECKED_PER_REFRESH])

    def measure(self) -> dict[str | None, list[MeteredUnit]]:
        """By class."""
        measured: dict[str | None, list[MeteredUnit]] = {}
        for path, metered in self.units.items():
            setting = self.settings.get(path)
            with contextlib.suppress(OSError):  # The next refresh will see that it has gone.
                metered.meter.read(is_capped=bool(setting and setting.quota))
                measured.setdefault(metered.unit.service_class, []).append(metered)
        for units in measured.values():
            update_means([each.meter.load for each in units], self._bounds.cpus)
        return measured

    def counters(self, policy: Policy) -> CpuCounters:
        """Until a refresh has followed this policy, no cgroup can be known to be new."""
        surveyed = self._surveyed  # Before the units, which a refresh replaces first.
        totals = {
            each.handle.inode: (each.unit.service_class, each.meter.usage.last)
            for each in self.units.values()
            if each.unit.service_class
        }
        return CpuCounters(totals, surveyed[1] if surveyed and surveyed[0] is policy else 2**63)

    def work(self, own_demand: Mapping[str, float]) -> list[UnitDemand]:
        """With that of rackbank's own cgroups, by class, if they lie here."""
        work = [
            UnitDemand(
                path,
                each.unit.service_class,
                each.meter.load.mean_demand,
                each.meter.load.mean_usage,
            )
            for path, each in self.units.items()
        ]
        if own := self._bounds.own_work:
            work += [
                UnitDemand(f"{own}/{class_cgroup_name(n)}", n, cpus, cpus)
                for n, cpus in own_demand.items()
            ]
            if self._bounds.agent_beside_work:  # As unmanaged work, it keeps a part of the node.
                work.append(UnitDemand(f"{cgroup_parent(own)}/agent", None, 0.0, 0.0))
        return work

    def steer(
        self, controls: Controls, capacity: float, work: list[UnitDemand], *, exactly: bool
    ) -> WritePlan:
        with self._hold.write_lock():
            if self._hold.is_set():
                return WritePlan()
            if self._read_ledger():
                self._check(list(self._sites))
            work = [each for each in work if self._is_known(each.path)]
            orders = self._steering.plan(
                time.monotonic(), controls, capacity, work, self.settings, exactly=exactly
            )
            # First, as on v1 a quota that is to go would bar those that take its place.
            self._restore_all_but({"weight": orders.governed, "quota": orders.capped})
            self._write("weight", orders.weights)
            self._write("quota", orders.quotas)
        return orders

    def may_have_written(self) -> bool:
        return bool(self._ledger.originals) or self._ledger.path.exists()

    def restore_originals(self) -> None:
        self._read_ledger()
        if self._ledger.originals:
            with self._hold.write_lock():
                self._read_ledger()
                self._restore_all_but({"weight": set(), "quota": set()})

    def _metered_units(self) -> Iterator[MeteredUnit]:
        own_work = self._bounds.own_work
        for unit in self.assignment.units:
            site, known = self._sites.get(unit.path), self.units.get(unit.path)
            if known and known.handle == site:
                yield MeteredUnit(unit, known.handle, known.meter)
            elif site and not (own_work and cgroup_contains(unit.path, own_work)):
                with contextlib.suppress(OSError):
                    yield MeteredUnit(unit, site, UnitMeter(site.cgroup, self._bounds.use_pressure))

    def _is_known(self, path: str) -> bool:
        """Whether its setting could be read, and that of each cgroup above it."""
        while path != self.scanner.path:
            if path in self._sites and path not in self.settings:
                return False
            path = cgroup_parent(path)
        return True

    def _write(self, knob: SettingKind, values: Mapping[str, int]) -> None:
        by_site = {self._sites[path]: value for path, value in values.items()}
        for site in self._setter.write(knob, by_site):
            setattr(self.settings[site.path], knob, by_site[site])

    def _restore_all_but(self, kept: Mapping[SettingKind, set[str]]) -> None:
        originals = [e for e in self._ledger.originals.values() if e.path not in kept[e.knob]]
        for each in self._setter.restore(originals):
            if setting := self.settings.get(each.path):
                setattr(setting, each.knob, None)

    def _check(self, paths: list[str]) -> None:
        for path in paths:
            with contextlib.suppress(OSError):
                setting = self.settings[path] = self._setter.setting_of(self._sites[path])
                if (metered := self.units.get(path)) and metered.unit.service_class:
                    metered.meter.find_limit(setting.original_quota, self._bounds.cpu_ids)

    def _read_ledger(self) -> bool:
        """Whether another process has changed it, which outdates the settings."""
        ledger, is_changed = self._ledger, True
        try:
            if ledger.originals and not (ledger.path.exists() or self._hold.is_set()):
                ledger.repair()  # Or steered weights would next be taken for originals.
            else:
                is_changed = ledger.refresh()
        except json_files.CorruptFile:
            ledger.repair()
        if is_changed:
            self.settings = {}
        return is_changed


def log_cgroup_error(path: str, error: Exception) -> None:
    log.warning("enforcing_failed", cgroup=path, reason=str(error))
