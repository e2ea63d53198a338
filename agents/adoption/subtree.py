"""The work that lies beneath one cgroup: whose it is, what it uses, and how it is weighted.

`refresh`, `steer` and `let_go` block, and run one at a time, in a thread. `measure` may run beside
them, so each swaps `units` whole.
"""

import contextlib
import itertools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rackbank.agents import stored
from rackbank.agents.adoption.hold import Hold
from rackbank.agents.adoption.ledger import Ledger
from rackbank.agents.adoption.meter import Meter
from rackbank.agents.adoption.setter import Setter
from rackbank.agents.adoption.survey import Site, Surveyor
from rackbank.agents.adoption.systemd import Knob, Systemd
from rackbank.agents.daemon.logs import log
from rackbank.agents.work import Counters
from rackbank.agents.work.by_cgroups import folder_of
from rackbank.banking.adoption.cgroups import Found, holds, parent_of
from rackbank.banking.adoption.loads import smooth
from rackbank.banking.adoption.matching import Assignment, Matcher, Unit
from rackbank.banking.adoption.nesting import Work
from rackbank.banking.adoption.steering import Orders, Setting, Steering
from rackbank.banking.node.rule import Controls
from rackbank.banking.policy.tree import Policy

CHECKED_PER_REFRESH = 8
"""Cgroups whose files are read again, in turn, for what others have changed."""


@dataclass(frozen=True, slots=True)
class MeteredUnit:
    unit: Unit
    site: Site
    meter: Meter


@dataclass(frozen=True)
class Bounds:
    cpus: float
    cpu_ids: frozenset[int]
    use_pressure: bool
    own_work: str | None
    """The parent of rackbank's own cgroups, if that lies here."""
    agent_beside_work: bool = False
    """Whether the agent runs beneath the same weight as they do."""


class Subtree:
    def __init__(self, surveyor: Surveyor, bounds: Bounds, state: Path, systemd: Systemd) -> None:
        self.surveyor, self._bounds = surveyor, bounds
        self._hold, self._ledger = Hold(state), Ledger(state)
        self._setter = Setter(self._ledger, systemd, log_fault)
        root = surveyor.root
        self._steering = Steering(
            surveyor.path, bounds.own_work, bounds.cpus, root.ordinary_weight, root.weight_range
        )
        self._matcher: Matcher | None = None
        self._found: Found | None = None
        self._sites: dict[str, Site] = {}
        self._checks = itertools.count()
        self._surveyed: tuple[Policy, int] | None = None
        """The policy that `units` follow, and the highest inode seen by then."""
        self.assignment = Assignment()
        self.units: dict[str, MeteredUnit] = {}
        self.settings: dict[str, Setting] = {}

    @property
    def holds_own_work(self) -> bool:
        return self._bounds.own_work is not None

    def refresh(self, policy: Policy) -> None:
        """Picks up what has come, gone or changed."""
        if self._matcher is None or self._matcher.policy is not policy:
            self._matcher, self._found = Matcher(policy), None
        found, sites = self.surveyor.survey(with_owners=self._matcher.needs_owners)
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
            smooth([each.meter.load for each in units], self._bounds.cpus)
        return measured

    def counters(self, policy: Policy) -> Counters:
        """Until a refresh has followed this policy, no cgroup can be known to be new."""
        surveyed = self._surveyed  # Before the units, which a refresh replaces first.
        totals = {
            each.site.inode: (each.unit.service_class, each.meter.usage.last)
            for each in self.units.values()
            if each.unit.service_class
        }
        return Counters(totals, surveyed[1] if surveyed and surveyed[0] is policy else 2**63)

    def work(self, own_demand: Mapping[str, float]) -> list[Work]:
        """With that of rackbank's own cgroups, by class, if they lie here."""
        work = [
            Work(
                path,
                each.unit.service_class,
                each.meter.load.mean_demand,
                each.meter.load.mean_usage,
            )
            for path, each in self.units.items()
        ]
        if own := self._bounds.own_work:
            work += [Work(f"{own}/{folder_of(n)}", n, cpus, cpus) for n, cpus in own_demand.items()]
            if self._bounds.agent_beside_work:  # As unmanaged work, it keeps a part of the node.
                work.append(Work(f"{parent_of(own)}/agent", None, 0.0, 0.0))
        return work

    def steer(
        self, controls: Controls, capacity: float, work: list[Work], *, exactly: bool
    ) -> Orders:
        with self._hold.turn_to_write():
            if self._hold.is_on():
                return Orders()
            if self._read_ledger():
                self._check(list(self._sites))
            work = [each for each in work if self._is_known(each.path)]
            orders = self._steering.orders(
                time.monotonic(), controls, capacity, work, self.settings, exactly=exactly
            )
            # First, as on v1 a quota that is to go would bar those that take its place.
            self._restore_all_but({"weight": orders.governed, "quota": orders.capped})
            self._write("weight", orders.weights)
            self._write("quota", orders.quotas)
        return orders

    def may_have_written(self) -> bool:
        return bool(self._ledger.originals) or self._ledger.path.exists()

    def let_go(self) -> None:
        self._read_ledger()
        if self._ledger.originals:
            with self._hold.turn_to_write():
                self._read_ledger()
                self._restore_all_but({"weight": set(), "quota": set()})

    def _metered_units(self) -> Iterator[MeteredUnit]:
        own_work = self._bounds.own_work
        for unit in self.assignment.units:
            site, known = self._sites.get(unit.path), self.units.get(unit.path)
            if known and known.site == site:
                yield MeteredUnit(unit, known.site, known.meter)
            elif site and not (own_work and holds(unit.path, own_work)):
                with contextlib.suppress(OSError):
                    yield MeteredUnit(unit, site, Meter(site.cgroup, self._bounds.use_pressure))

    def _is_known(self, path: str) -> bool:
        """Whether its setting could be read, and that of each cgroup above it."""
        while path != self.surveyor.path:
            if path in self._sites and path not in self.settings:
                return False
            path = parent_of(path)
        return True

    def _write(self, knob: Knob, values: Mapping[str, int]) -> None:
        by_site = {self._sites[path]: value for path, value in values.items()}
        for site in self._setter.write(knob, by_site):
            setattr(self.settings[site.path], knob, by_site[site])

    def _restore_all_but(self, kept: Mapping[Knob, set[str]]) -> None:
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
            if ledger.originals and not (ledger.path.exists() or self._hold.is_on()):
                ledger.mend()  # Or steered weights would next be taken for originals.
            else:
                is_changed = ledger.refresh()
        except stored.Corrupt:
            ledger.mend()
        if is_changed:
            self.settings = {}
        return is_changed


def log_fault(path: str, error: Exception) -> None:
    log.warning("enforcing_failed", cgroup=path, reason=str(error))
