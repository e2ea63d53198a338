"""Plans the few cgroup writes that make adopted work follow a node's weights and quotas.

The kernel compares a cgroup's weight only with its siblings'. So each unit (adopted cgroup) gets a
*claim*, in CPUs: a part of what its class is due, in proportion to the unit's original weight. A
*branch* is a cgroup above units, such as a systemd slice, and claims what is due to them. Among
siblings, weights are then proportional to claims.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from rackbank.banking.adoption import dead_band
from rackbank.banking.adoption.caps import CapPlanner
from rackbank.banking.adoption.dead_band import TOLERANCE, Adjustment, CgroupSetting
from rackbank.banking.adoption.units import CgroupState, UnitDemand
from rackbank.banking.bandwidth import Bandwidth
from rackbank.banking.water_filling import clamp, water_fill, water_level
from rackbank.banking.weights import Controls
from rackbank.policy.matching import LOGIN_SLICES, cgroup_parent

UNMANAGED_PART_MAX = 0.1
"""The largest part of a node that a branch claims for unmanaged work, unless the work uses more."""
UNMANAGED_PART_MIN = 0.02
"""The least that a branch with unmanaged work claims, so that a login is never slow to begin."""
HEADROOM = 4.0
"""A cgroup's claim is never limited to less than this multiple of what it is due."""
OUTWEIGH_MAX = 10.0
"""A cgroup that has all it wants may outweigh by this factor the heaviest sibling that wants more.
A larger factor would leave the busy siblings too few integer weights to tell them apart."""
_BUSY_MIN = 1e-3  # Keeps a sum over idle siblings above 0.

SCALE_BAND = 1.15
"""The factor by which siblings' weights may drift together, which affects only unmanaged work."""


@dataclass(slots=True)
class CgroupClaim:
    """The claim of one managed cgroup: a unit in a class, or a branch that contains such a unit."""

    path: str
    group: str
    """A unit's class, or a branch's own path. Errors within one group cancel each other."""
    original: float
    """The weight before adoption, as a multiple of the default weight."""
    demand: float
    due: float
    """The CPUs that the cgroup should get, which are at most its demand."""
    claim: float

    @property
    def wants_more(self) -> bool:
        return self.demand > self.due * 1.001


def compute_claims(
    weights: Mapping[str, float],
    capacity: float,
    work: Sequence[UnitDemand],
    originals: Mapping[str, float],
    root: str,
) -> dict[str, list[CgroupClaim]]:
    """The claims of each branch's managed children, by the branch's path. The root is a branch.

    `weights` are by class. `originals` are the weights before adoption, by path, as multiples of
    the default weight.
    """
    by_class: defaultdict[str, list[UnitDemand]] = defaultdict(list)
    unmanaged: defaultdict[str, list[UnitDemand]] = defaultdict(list)
    for each in work:
        if each.service_class and each.service_class in weights:
            by_class[each.service_class].append(each)
            continue
        path = each.path
        while (path := cgroup_parent(path)) != root:
            unmanaged[path].append(each)
    demands = {n: min(capacity, sum(w.demand for w in units)) for n, units in by_class.items()}
    level = water_level(capacity, [(weights[n], 0.0, demand) for n, demand in demands.items()])
    if level is None:
        level = capacity / (max((weights[name] for name in by_class), default=0.0) or 1.0)

    children_of: dict[str, list[CgroupClaim]] = {}
    for name, units in by_class.items():
        entitled = clamp(level * weights[name], 1e-9, OUTWEIGH_MAX * capacity)
        for unit in _unit_claims(name, entitled, units, originals):
            children_of.setdefault(cgroup_parent(unit.path), []).append(unit)
    for depth in range(max((path.count("/") for path in children_of), default=0), 0, -1):
        for path in [each for each in children_of if each.count("/") == depth and each != root]:
            children, original = children_of[path], originals[path]
            branch = _branch_claim(path, children, unmanaged[path], original, capacity)
            children_of.setdefault(cgroup_parent(path), []).append(branch)
    return children_of


def wanted_weights(siblings: Sequence[CgroupClaim]) -> list[float]:
    """The weights for one branch's children, as multiples of the default weight.

    The weights sum to no more than before adoption, over all children and over the busy ones alone.
    An unmanaged sibling, such as sshd, therefore keeps its share.
    """
    heaviest_wanting = max((each.claim for each in siblings if each.wants_more), default=math.inf)
    limit = OUTWEIGH_MAX * heaviest_wanting
    claims = [min(each.claim, max(HEADROOM * each.due, limit)) for each in siblings]
    busy = [min(1.0, each.demand) + _BUSY_MIN for each in siblings]
    scale = min(
        sum(each.original for each in siblings) / sum(claims),
        sum(each.original * part for each, part in zip(siblings, busy, strict=True))
        / sum(claim * part for claim, part in zip(claims, busy, strict=True)),
    )
    return [scale * claim for claim in claims]


def _unit_claims(
    name: str, entitled: float, units: Sequence[UnitDemand], originals: Mapping[str, float]
) -> list[CgroupClaim]:
    """Divides the CPUs that a class is entitled to among its units."""
    bids = [(originals[each.path], 0.0, each.demand) for each in units]
    level = water_level(entitled, bids)
    if level is None:
        # Every unit gets its demand. For low latency, the units that run at any one instant must
        # together weigh as much as the class.
        running_weight = sum(original * min(1.0, demand) for original, _, demand in bids)
        level = max(
            entitled / max(running_weight, min(original for original, _, _ in bids)),
            max(demand / original for original, _, demand in bids),
        )
    claims = []
    for unit, (original, _, demand) in zip(units, bids, strict=True):
        due, claim = min(demand, level * original), clamp(level * original, 1e-12, entitled)
        claims.append(CgroupClaim(unit.path, name, original, demand, due, claim))
    return claims


def _branch_claim(
    path: str,
    siblings: list[CgroupClaim],
    unmanaged: list[UnitDemand],
    original: float,
    capacity: float,
) -> CgroupClaim:
    """A branch's claim. It exceeds what the branch is due only if no child would take the extra."""
    wanted = min(sum(each.demand for each in unmanaged), UNMANAGED_PART_MAX * capacity)
    allowance = max(sum(each.usage for each in unmanaged), wanted)
    due = sum(each.due for each in siblings) + allowance
    claim = max(due, UNMANAGED_PART_MIN * capacity * bool(unmanaged or path in LOGIN_SLICES))
    if not any(each.wants_more for each in siblings):
        claim = max(claim, max(each.claim for each in siblings) + allowance)
    demand = sum(each.demand for each in siblings) + allowance
    return CgroupClaim(path, path, original, demand, due, claim)


@dataclass(slots=True)
class WritePlan:
    """One round's writes, by cgroup path, and their expected effect."""

    weights: dict[str, int] = field(default_factory=dict)
    quotas: dict[str, Bandwidth] = field(default_factory=dict)
    """Ceilings are among these."""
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
        self._root, self._own = root, own
        self._default_weight, self._bounds = default_weight, bounds
        self._limiter = dead_band.WriteLimiter()
        self._caps = CapPlanner(cpus, self._limiter)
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
        caps = self._caps.plan(now, controls, work, states, originals, exactly=exactly)
        plan = WritePlan(quotas=caps.writes, capped=caps.capped)
        for each in work:
            if each.service_class and cgroup_parent(each.path) == self._own:
                if each.path in caps.quotas:
                    plan.own.quotas[each.service_class] = caps.quotas[each.path]
                elif each.path in caps.ceilings:
                    plan.own.ceilings[each.service_class] = caps.ceilings[each.path]
        # What a quota denies to one unit is there for the others.
        if quotas := caps.quotas:
            work = [replace(w, demand=min(w.demand, quotas.get(w.path, w.demand))) for w in work]
        children_of = compute_claims(controls.weights, capacity, work, originals, self._root)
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
        for each, relative in zip(siblings, wanted_weights(siblings), strict=True):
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
