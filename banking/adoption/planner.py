"""Plans the few cgroup writes that make adopted work follow a node's weights and quotas."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from rackbank.banking.adoption import claims, dead_band
from rackbank.banking.adoption.claims import CgroupClaim, UnitDemand
from rackbank.banking.adoption.dead_band import TOLERANCE, Adjustment, CgroupSetting
from rackbank.banking.water_filling import clamp, water_fill
from rackbank.banking.weights import QUOTA_CPUS_MIN, Controls
from rackbank.policy.matching import cgroup_contains

SCALE_BAND = 1.15
"""The factor by which siblings' weights may drift together, which affects only unmanaged work."""
QUOTA_TOLERANCE = 0.03
"""The part of a class's quota that it may be off by, where that is less than `TOLERANCE`."""
_QUOTA_STEPS = 1, 10**7


@dataclass(slots=True)
class CgroupState:
    """One adopted cgroup's original and current weight and quota. Weights are the kernel's."""

    original_weight: int
    original_quota: float | None = None
    weight: int | None = None
    quota: int | None = None
    """In steps of `QUOTA_CPUS_MIN`. The weight and the quota are None until rackbank sets them."""


@dataclass(slots=True)
class WritePlan:
    """One round's writes, by cgroup path, and their expected effect."""

    weights: dict[str, int] = field(default_factory=dict)
    quotas: dict[str, int] = field(default_factory=dict)
    governed: set[str] = field(default_factory=set)
    """The cgroups whose weights rackbank sets. Any other gets its original weight back."""
    capped: set[str] = field(default_factory=set)
    """The same for quotas."""
    own: Controls = field(default_factory=lambda: Controls({}, {}))
    """By class, for rackbank's own cgroups, whose writes cost nothing."""
    expected: dict[str, float] = field(default_factory=dict)
    """The CPUs that each class will get with these weights."""
    dead_band_ratios: dict[str, float] = field(default_factory=dict)
    """By class: the expected CPUs over those due. The integral correction must not fight this
    deliberate error."""


class WritePlanner:
    """Turns a node's controls, which are by class, into a `WritePlan` for its adopted cgroups."""

    def __init__(
        self, root: str, own: str | None, cpus: float, default_weight: int, bounds: tuple[int, int]
    ) -> None:
        """`own` is the parent of rackbank's own cgroups, if that lies beneath `root`.

        `default_weight` and `bounds` are the kernel's default weight and its range of weights.
        """
        self._root, self._own, self._cpus = root, own, cpus
        self._default_weight, self._bounds = default_weight, bounds
        self._limiter = dead_band.WriteLimiter()
        self._states: Mapping[str, CgroupState] = {}
        self._exactly = False
        """This and `_states` are the arguments of the `plan` call that is in progress."""

    def plan(
        self,
        now: float,
        controls: Controls,
        capacity: float,
        work: Sequence[UnitDemand],
        states: Mapping[str, CgroupState],
        *,
        exactly: bool = False,
    ) -> WritePlan:
        """Plans one round. With `exactly`, as after a change of policy, no drift is tolerated."""
        relative = {p: each.original_weight / self._default_weight for p, each in states.items()}
        originals = defaultdict(lambda: 1.0, relative)
        self._limiter.begin_round(now)
        self._states, self._exactly = states, exactly
        plan = WritePlan()
        caps: dict[str, float] = {}
        for name, cpus in controls.quotas.items():
            units = [each for each in work if each.service_class == name]
            if units and cpus < self._cpus:
                quotas = claims.divide_quota(cpus, units, originals)
                caps |= {each.path: quota for each, quota in zip(units, quotas, strict=True)}
                adjustment = self._adjust_quotas(units, quotas, plan)
                plan.quotas |= self._limiter.allow(name, adjustment)
        # What a quota denies to one unit is there for the others.
        if caps:
            work = [replace(w, demand=min(w.demand, caps.get(w.path, w.demand))) for w in work]
        children_of = claims.compute_claims(controls.weights, capacity, work, originals, self._root)
        for path, siblings in children_of.items():
            if path == self._own:
                largest = max(each.claim for each in siblings)
                plan.own.weights = {each.group: each.claim / largest for each in siblings}
                continue
            siblings = [each for each in siblings if each.path in states]
            if len(siblings) > 1:  # The sum is kept, so an only child keeps its weight.
                plan.governed.update(each.path for each in siblings)
                adjustment = self._adjust_weights(siblings, capacity)
                plan.weights |= self._limiter.allow(path, adjustment)
        due, plan.expected = self._predict(children_of, plan)
        plan.dead_band_ratios = {
            name: clamp(plan.expected[name] / cpus, 0.25, 4.0) for name, cpus in due.items() if cpus
        }
        return plan

    def _adjust_weights(self, siblings: list[CgroupClaim], capacity: float) -> Adjustment:
        settings, busy = [], []
        for each, relative in zip(siblings, claims.wanted_weights(siblings), strict=True):
            wanted, weight = relative * self._default_weight, self._states[each.path].weight
            settings.append(CgroupSetting(each.path, each.group, each.demand, wanted, weight))
            if each.wants_more and weight:
                busy.append((weight, wanted))
        if busy and not self._exactly:  # Only ratios matter, so keep the scale that is in force.
            scale = sum(weight for weight, _ in busy) / sum(wanted for _, wanted in busy)
            for setting in settings:
                setting.wanted *= clamp(scale, 1 / SCALE_BAND, SCALE_BAND)
        step_cpus = dead_band.cpus_per_weight(settings, sum(each.due for each in siblings))
        tolerance = TOLERANCE * capacity
        return dead_band.adjustment_for(settings, step_cpus, self._bounds, tolerance, self._exactly)

    def _adjust_quotas(
        self, units: list[UnitDemand], quotas: list[float], plan: WritePlan
    ) -> Adjustment:
        settings = []
        for unit, quota in zip(units, quotas, strict=True):
            if self._own and cgroup_contains(self._own, unit.path):
                plan.own.quotas[str(unit.service_class)] = quota
            elif quota < ((state := self._states[unit.path]).original_quota or self._cpus):
                steps = quota / QUOTA_CPUS_MIN
                settings.append(CgroupSetting(unit.path, "", unit.demand, steps, state.quota))
        plan.capped.update(setting.path for setting in settings)
        tolerance = min(TOLERANCE * self._cpus, QUOTA_TOLERANCE * sum(quotas))
        tolerance = max(tolerance, 0.75 * QUOTA_CPUS_MIN)
        return dead_band.adjustment_for(
            settings, lambda _: QUOTA_CPUS_MIN, _QUOTA_STEPS, tolerance, self._exactly
        )

    def _predict(
        self, children_of: Mapping[str, list[CgroupClaim]], plan: WritePlan
    ) -> tuple[dict[str, float], dict[str, float]]:
        """By class: the CPUs that it is due, and the CPUs that the planned weights will give it."""
        due: defaultdict[str, float] = defaultdict(float)
        given: defaultdict[str, float] = defaultdict(float)

        def weight(each: CgroupClaim) -> float:
            if each.path not in plan.governed:
                return each.claim
            in_force = self._states[each.path].weight or self._default_weight
            return plan.weights.get(each.path) or in_force

        def descend(path: str, surplus: float) -> None:
            siblings = children_of[path]
            cpus = max(0.0, sum(each.due for each in siblings) + surplus)
            parts = water_fill(cpus, [(weight(each), 0.0, each.demand) for each in siblings])
            for each, part in zip(siblings, parts, strict=True):
                if each.path in children_of:
                    descend(each.path, part - each.due)
                else:
                    due[each.group] += each.due
                    given[each.group] += part

        if children_of:
            descend(self._root, 0.0)
        return dict(due), dict(given)
