"""Plans the few cgroup writes that make adopted work follow a node's weights and quotas.

The kernel compares a cgroup's weight only with its siblings'. So each unit (adopted cgroup) gets a
*claim*, in CPUs: a part of what its class is due, in proportion to the unit's original weight. A
*branch* is a cgroup above units, such as a systemd slice, and claims what is due to them. Among
siblings, weights are then proportional to claims. If the kernel multiplies weights by runnable
threads (see `kernel_rule`), each is divided by those of its own cgroup. A pod claims at least its
request, and `pods` has the rest of what is particular to Kubernetes.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rackbank.banking.adoption import dead_band, pods, scaling
from rackbank.banking.adoption.caps import CapPlanner
from rackbank.banking.adoption.dead_band import TOLERANCE, Adjustment, CgroupSetting
from rackbank.banking.adoption.units import CgroupClaim, CgroupState, UnitDemand, with_ancestors
from rackbank.banking.bandwidth import Bandwidth
from rackbank.banking.kernel_rule import effective_weight, weighed_threads
from rackbank.banking.water_filling import clamp, water_fill, water_level
from rackbank.banking.weights import Controls
from rackbank.policy.matching import LOGIN_SLICES, cgroup_name, cgroup_parent

UNMANAGED_PART_MAX = 0.1
"""The largest part of a node that a branch claims for unmanaged work, unless the work uses more."""
UNMANAGED_PART_MIN = 0.02
"""The least that a branch with unmanaged work claims, so that a login is never slow to begin."""
HEADROOM = 4.0
"""A cgroup's claim is never limited to less than this multiple of what it is due."""
OUTWEIGH_MAX = 10.0
"""A cgroup that has all it wants may outweigh by this factor the heaviest sibling that wants more.
A larger factor would leave the busy siblings too few integer weights to tell them apart."""
LIGHT_CPUS = 0.02
"""An instance's unit isn't given a weight until it wants this much, so a shell costs no write."""
LIGHT_POD_CPUS = 0.001
"""The same for a pod, whose own weight may be the least that there is."""
AT_REQUEST = 1.03
"""A pod that is due less than this multiple of its floor gets that much only by its request."""
NEAR_REQUEST = 2.0
"""A pod that is due less than this multiple of its request may not drift within its class."""
_BUSY_MIN = 1e-3  # Keeps a sum over idle siblings above 0.

SCALE_BAND = 1.15
"""The factor by which siblings' weights may drift together, which affects only unmanaged work."""
CPUS_PER_DEFAULT_WEIGHT = 8
"""The kernel rounds each CPU's part of a weight. Over this many CPUs, a default weight still has
128 steps on each. On a larger node, weights are scaled up to match where they may be."""
PER_THREAD_SCALE_MAX = 4.0
"""The most that they are scaled up if weights are per thread, and so aren't divided among CPUs. A
new cgroup's threads are outweighed by this factor until its weight is written."""
UNSHARED_S = 60.0
"""Weights are scaled up only this long after their last unmanaged sibling has gone."""


def compute_claims(
    weights: Mapping[str, float],
    capacity: float,
    work: Sequence[UnitDemand],
    originals: Mapping[str, float],
    root: str,
    cpus: float,
) -> dict[str, list[CgroupClaim]]:
    """The claims of each branch's managed children, by the branch's path. The root is a branch.

    `weights` are by class. `originals` are the weights before adoption, by path, as multiples of
    the default weight. `cpus` is the capacity plus what unmanaged work uses.
    """
    by_class: defaultdict[str, list[UnitDemand]] = defaultdict(list)
    unmanaged: defaultdict[str, list[UnitDemand]] = defaultdict(list)
    has_pods = any(each.request is not None and each.service_class in weights for each in work)
    for each in work:
        if each.service_class and each.service_class in weights:
            by_class[each.service_class].append(each)
            continue
        path, has_own_claim = each.path, has_pods and each.request is not None
        while (path := cgroup_parent(path)) != root and not has_own_claim:
            unmanaged[path].append(each)
    demands = {n: min(capacity, sum(w.demand for w in units)) for n, units in by_class.items()}
    floors = {name: sum(each.floor for each in units) for name, units in by_class.items()}
    level = water_level(capacity, [(weights[n], floors[n], cpus) for n, cpus in demands.items()])
    if level is None:
        level = capacity / (max((weights[name] for name in by_class), default=0.0) or 1.0)

    children_of: dict[str, list[CgroupClaim]] = {}
    claims = []
    for name, units in by_class.items():
        entitled = clamp(max(level * weights[name], floors[name]), 1e-9, OUTWEIGH_MAX * capacity)
        claims += _unit_claims(name, entitled, units, originals)
    if has_pods:
        used = {w.path: w.usage for w in work if w.request is not None}
        used |= {each.path: each.due for each in claims if each.path in used}
        claims += pods.unmanaged_claims(work, originals, sum(used.values()), root)
    for unit in claims:
        unit.runnable = min(unit.runnable, cpus)
        children_of.setdefault(cgroup_parent(unit.path), []).append(unit)
    for depth in range(max((path.count("/") for path in children_of), default=0), 0, -1):
        for path in [each for each in children_of if each.count("/") == depth and each != root]:
            children, original = children_of[path], originals[path]
            branch = _branch_claim(path, children, unmanaged[path], original, capacity)
            branch.runnable = min(branch.runnable, cpus)
            children_of.setdefault(cgroup_parent(path), []).append(branch)
    return children_of


def wanted_weights(siblings: Sequence[CgroupClaim]) -> list[float]:
    """The weights for one branch's children, as multiples of the default weight.

    As the kernel counts them, the weights sum to no more than before adoption, over all children
    and over the busy ones alone. An unmanaged sibling, such as sshd, therefore keeps its share.
    Among instances only the second sum counts, or light users would make the weights coarse.
    """
    heaviest_wanting = max((each.claim for each in siblings if each.wants_more), default=math.inf)
    limit = OUTWEIGH_MAX * heaviest_wanting
    weights = [min(e.claim, max(HEADROOM * e.due, limit)) / e.divisor for e in siblings]
    awake = [each.divisor for each in siblings]
    busy = [(min(1.0, each.demand) + _BUSY_MIN) * each.multiplier for each in siblings]
    scale = min(
        sum(each.original * count for each, count in zip(siblings, counts, strict=True))
        / sum(weight * count for weight, count in zip(weights, counts, strict=True))
        for counts in ([busy] if any(each.is_instance for each in siblings) else [awake, busy])
    )
    return [scale * weight for weight in weights]


def _unit_claims(
    name: str, entitled: float, units: Sequence[UnitDemand], originals: Mapping[str, float]
) -> list[CgroupClaim]:
    """Divides the CPUs that a class is entitled to among its units."""
    bids = [(originals[each.path], each.floor, each.demand) for each in units]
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
    for unit, (original, floor, demand) in zip(units, bids, strict=True):
        due, claim = (
            clamp(level * original, floor, demand),
            clamp(level * original, 1e-12, entitled),
        )
        if unit.request:
            claim = max(claim, unit.request, pods.SPARE * floor * (floor == demand))
        claims.append(CgroupClaim(unit.path, name, original, demand, due, claim, unit.runnable))
        claims[-1].is_instance = unit.is_instance
        claims[-1].is_own_group = NEAR_REQUEST * floor > due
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
    for_unmanaged = max(sum(each.usage for each in unmanaged), wanted)
    due = sum(each.due for each in siblings) + for_unmanaged
    claim = max(due, UNMANAGED_PART_MIN * capacity * bool(unmanaged or path in LOGIN_SLICES))
    if not any(each.wants_more for each in siblings):
        claim = max(claim, max(each.claim for each in siblings) + for_unmanaged)
    demand = sum(each.demand for each in siblings) + for_unmanaged
    runnable = sum(each.runnable for each in siblings) + sum(each.runnable for each in unmanaged)
    is_login = cgroup_name(path).startswith("user-") and all(each.is_instance for each in siblings)
    return CgroupClaim(path, path, original, demand, due, claim, runnable, is_instance=is_login)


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
    due: dict[str, float] = field(default_factory=dict)
    expected: dict[str, float] = field(default_factory=dict)
    """The CPUs that each class should get, and those that it will get with these weights."""
    dead_band_ratios: dict[str, float] = field(default_factory=dict)
    """By class: the expected CPUs over those due. The integral correction must not fight this
    deliberate error."""
    held_by_request: set[str] = field(default_factory=set)
    """The pods that want more than they request, and that only their request gives so much."""
    is_reused: bool = False
    """Whether this is the last round's plan again, with nothing to write (see `reuse`)."""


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
        self._caps = CapPlanner(cpus, self._limiter)
        self._dither = pods.Dither()
        self._per_thread = False
        self._shared_at: dict[str, float] = {}
        """By branch: when it last had a child whose weight rackbank doesn't set."""
        self._states: Mapping[str, CgroupState] = {}
        self._errors_add_up = False
        """Whether the last plan left a class too far off, as errors in several branches can."""
        self._exactly = self._has_instances = False
        """These and `_states` describe the `plan` call that is in progress."""

    def plan(
        self,
        now: float,
        controls: Controls,
        capacity: float,
        work: Sequence[UnitDemand],
        states: Mapping[str, CgroupState],
        *,
        exactly: bool = False,
        shared: Collection[str] = (),
    ) -> WritePlan:
        """Plans one round. With `exactly`, as after a change of policy, no drift is tolerated.

        The `shared` branches may have unmanaged work that is in none of their children.
        """
        paths = with_ancestors(work) & states.keys()
        relative = {path: states[path].original_weight / self._default_weight for path in paths}
        originals = defaultdict(lambda: 1.0, relative)
        self._limiter.begin_round(now)
        self._dither.begin_round(now)
        self._states, self._exactly = states, exactly
        caps = self._caps.plan(now, controls, work, states, originals, exactly=exactly)
        plan = WritePlan(quotas=caps.writes, capped=caps.capped)
        for each in work:
            if each.service_class and cgroup_parent(each.path) == self._own:
                if each.path in caps.quotas:
                    plan.own.quotas[each.service_class] = caps.quotas[each.path]
                elif each.path in caps.ceilings:
                    plan.own.ceilings[each.service_class] = caps.ceilings[each.path]
        floors = {w.path: w.floor for w in work if w.service_class and 0 < w.floor < w.demand}
        # What a quota denies to one unit is there for the others.
        if quotas := caps.quotas:
            work = [replace(w, demand=min(w.demand, quotas.get(w.path, w.demand))) for w in work]
        work = [each for each in work if not self._is_left_alone(each)]
        self._has_instances = any(each.is_instance for each in work)
        children_of = compute_claims(
            controls.weights, capacity, work, originals, self._root, self._cpus
        )
        claims = (each for siblings in children_of.values() for each in siblings if floors)
        plan.held_by_request = {
            each.path for each in claims if each.due < AT_REQUEST * floors.get(each.path, 0.0)
        }
        per_thread = bool(controls.threads)
        self._exactly |= per_thread != self._per_thread
        self._per_thread = per_thread
        scales = self._finer_scales(now, children_of, work, shared)
        kubelets, above_pods = pods.pod_branches(work, self._root)
        for path, siblings in children_of.items():
            for claim in siblings if per_thread else ():
                claim.multiplier = max(1.0, claim.runnable)
                claim.divisor = weighed_threads(claim.runnable, min(claim.claim, capacity))
            if path == self._own:
                largest = max(each.claim for each in siblings)
                plan.own.weights = {each.group: each.claim / largest for each in siblings}
                plan.own.threads = {each.group: each.divisor for each in siblings if per_thread}
                continue
            siblings = [each for each in siblings if each.path in states]
            if path in kubelets:
                self._plan_pods(plan, path, siblings, capacity)
            elif wanted := self._wanted(path, siblings, work, scales, is_shared=path in shared):
                if any(each.path in above_pods for each in siblings):
                    siblings, wanted = self._protect_kubelet(siblings, wanted, above_pods)
                plan.governed.update(each.path for each in siblings)
                adjustment = self._adjust_weights(siblings, wanted, capacity)
                plan.weights |= self._limiter.allow(path, adjustment)
        due, plan.expected = self._predict(children_of, plan)
        plan.due = due
        errors = [abs(plan.expected[name] - cpus) for name, cpus in due.items()]
        self._errors_add_up = max(errors, default=0.0) > 1.25 * TOLERANCE * capacity
        plan.dead_band_ratios = {
            name: clamp(plan.expected[name] / cpus, 0.25, 4.0) for name, cpus in due.items() if cpus
        }
        return plan

    def _is_left_alone(self, unit: UnitDemand) -> bool:
        state = self._states.get(unit.path)
        light = LIGHT_CPUS * unit.is_instance if unit.request is None else LIGHT_POD_CPUS
        return unit.demand < light and not (state and state.weight)

    def _plan_pods(
        self, plan: WritePlan, path: str, siblings: list[CgroupClaim], capacity: float
    ) -> None:
        """Adds the weights for the children of one of the kubelet's branches."""
        if len(siblings) < 2 or all(each.is_unmanaged for each in siblings):
            return
        weights = pods.weights_for(path, siblings, self._states, self._cpus, self._default_weight)
        shrink, settings, kept = min(1.0, self._bounds[1] / max(weights)), [], {}
        for each, wanted in zip(siblings, weights, strict=True):
            state, group = self._states[each.path], each.path if each.is_own_group else each.group
            value = state.weight
            if each.is_unmanaged and not value and wanted <= state.original_weight * 1.001:
                value = kept[each.path] = state.original_weight
            figures = each.demand, wanted * shrink, value, each.multiplier
            settings.append(CgroupSetting(each.path, group, *figures))
        step_cpus = dead_band.cpus_per_weight(settings, sum(each.due for each in siblings))
        self._dither.shift(path, settings, step_cpus)
        adjustment = dead_band.adjustment_for(
            settings, step_cpus, self._bounds, TOLERANCE * capacity, self._exactly, by_own_due=True
        )
        for each in (each for each in siblings if each.is_unmanaged):
            if each.path in kept:
                adjustment.values.pop(each.path, None)
            elif weight := adjustment.values.get(each.path):
                adjustment.values[each.path] = max(weight, self._states[each.path].original_weight)
        plan.governed.update(each.path for each in siblings if each.path not in kept)
        plan.weights |= self._limiter.allow(path, adjustment)

    def _protect_kubelet(
        self, siblings: list[CgroupClaim], weights: list[float], above_pods: Collection[str]
    ) -> tuple[list[CgroupClaim], list[float]]:
        """The siblings to weigh, and their weights, such that pods gain nothing on the kubelet.

        The branch that holds the pods isn't raised, and `system.slice` isn't lowered.
        """
        pairs = [
            (e, w, self._states[e.path].original_weight)
            for e, w in zip(siblings, weights, strict=True)
        ]
        scale = min(1.0, *(was / w for each, w, was in pairs if each.path in above_pods))
        changed = [
            (each, scale * weight)
            for each, weight, was in pairs
            if not (each.path in above_pods and scale * weight > was / SCALE_BAND)
            and not (each.path == LOGIN_SLICES[0] and scale * weight < was * SCALE_BAND)
        ]
        return [each for each, _ in changed], [weight for _, weight in changed]

    def _wanted(
        self,
        path: str,
        siblings: list[CgroupClaim],
        work: Sequence[UnitDemand],
        scales: Mapping[str, float],
        *,
        is_shared: bool,
    ) -> list[float]:
        """The kernel's weights for one branch's children. Empty if they keep their originals."""
        default, highest = self._default_weight, self._bounds[1]
        relative = wanted_weights(siblings) if siblings else []
        if any(each.is_instance for each in siblings) and path != "/" and not is_shared:
            others = (w for w in work if not w.service_class and w.path.startswith(f"{path}/"))
            node = scaling.KernelWeights(self._cpus, default, highest, self._per_thread)
            unit = scaling.among_instances(siblings, relative, sum(w.demand for w in others), node)
            is_needed = len(siblings) > 1 or unit < default / SCALE_BAND
        elif is_needed := len(siblings) > 1:  # The sum is kept, so an only child keeps its weight.
            unit = clamp(highest / max(relative), default, scales.get(path, 1.0) * default)
        return [part * unit for part in relative] if is_needed else []

    def _finer_scales(
        self,
        now: float,
        children_of: Mapping[str, list[CgroupClaim]],
        work: Sequence[UnitDemand],
        shared: Collection[str],
    ) -> dict[str, float]:
        """The factor on the weights in each branch where larger ones take from no other work."""
        scale = self._cpus / CPUS_PER_DEFAULT_WEIGHT
        if scale <= dead_band.DRIFT_BAND:
            return {}
        managed = {each.path for siblings in children_of.values() for each in siblings}
        others = {*self._states, *managed, *(w.path for w in work)} - (managed & {*self._states})
        # Kernel threads run in the top cgroup, and a login may begin at any time.
        barred = {"/", *LOGIN_SLICES, *shared, *map(cgroup_parent, others - {self._root})}
        recent = {path: at for path, at in self._shared_at.items() if now - at < UNSHARED_S}
        self._shared_at = recent | dict.fromkeys(barred & children_of.keys(), now)
        scale = min(scale, PER_THREAD_SCALE_MAX) if self._per_thread else scale
        return dict.fromkeys(children_of.keys() - self._shared_at.keys(), scale)

    def _adjust_weights(
        self, siblings: list[CgroupClaim], weights: list[float], capacity: float
    ) -> Adjustment:
        settings, busy, exactly = [], [], self._exactly
        for each, wanted in zip(siblings, weights, strict=True):
            weight = self._states[each.path].weight
            settings.append(
                CgroupSetting(each.path, each.group, each.demand, wanted, weight, each.multiplier)
            )
            if each.wants_more and weight:
                busy.append((weight * each.multiplier, wanted * each.multiplier))
        if busy and not exactly:  # Only ratios matter, so keep the scale that is in force.
            scale = sum(weight for weight, _ in busy) / sum(wanted for _, wanted in busy)
            # A change of scale that was written a few units at a time would upset the ratios.
            # Threads that come or go change the scale too, at unmanaged siblings' cost.
            highest = SCALE_BAND if self._per_thread else dead_band.DRIFT_BAND
            exactly = not 1 / dead_band.DRIFT_BAND < scale < highest
            for setting in () if exactly else settings:
                setting.wanted *= clamp(scale, 1 / SCALE_BAND, SCALE_BAND)
        step_cpus = dead_band.cpus_per_weight(settings, sum(each.due for each in siblings))
        tolerance = TOLERANCE * capacity / (2 if self._errors_add_up else 1)
        return dead_band.adjustment_for(
            settings, step_cpus, self._bounds, tolerance, exactly, by_own_due=self._has_instances
        )

    def _predict(
        self, children_of: Mapping[str, list[CgroupClaim]], plan: WritePlan
    ) -> tuple[dict[str, float], dict[str, float]]:
        """By class: the CPUs that it is due, and the CPUs that the planned weights will give it."""
        due: defaultdict[str, float] = defaultdict(float)
        given: defaultdict[str, float] = defaultdict(float)

        def weight(each: CgroupClaim) -> float:
            state = self._states.get(each.path)
            if state is None or cgroup_parent(each.path) == self._own:
                return each.claim / each.divisor * each.multiplier
            relative = each.original
            if each.path in plan.governed and (value := plan.weights.get(each.path, state.weight)):
                relative = value / self._default_weight
            return effective_weight(relative, each.runnable, per_thread=self._per_thread)

        # A recursive closure would be a cycle, and keep every plan until garbage is collected.
        pending = [(self._root, 0.0)] if children_of else []
        while pending:
            path, surplus = pending.pop()
            siblings = children_of[path]
            cpus = max(0.0, sum(each.due for each in siblings) + surplus)
            parts = water_fill(cpus, [(weight(each), 0.0, each.demand) for each in siblings])
            for each, part in zip(siblings, parts, strict=True):
                if each.path in children_of:
                    pending.append((each.path, part - each.due))
                elif not each.is_unmanaged:
                    due[each.group] += each.due
                    given[each.group] += part
        return dict(due), dict(given)
