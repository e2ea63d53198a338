"""The weights inside `kubepods`, where each pod must go on getting the CPU that it requests.

The kubelet gives a pod a fixed weight for each CPU of its request. Rackbank keeps that scale, and
weighs a pod as if it had requested what it is due. So a weight that the kubelet has written, for a
new or idle pod or at a reset, is still worth the request beside rackbank's.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from rackbank.banking.adoption import dead_band
from rackbank.banking.adoption.dead_band import CgroupSetting, CpusPerStep
from rackbank.banking.adoption.units import CgroupClaim, CgroupState, UnitDemand
from rackbank.banking.water_filling import clamp, water_fill
from rackbank.policy.matching import cgroup_name, cgroup_parent, is_pods_root

V1_DEFAULT_WEIGHT = 1024
V2_WEIGHT_PER_CPU = 1024 * 9999 / 262_142
"""The kubelet gives 1,024 of v1's shares for a CPU, and maps their range onto that of v2."""
STEPS_MIN = 100
"""Siblings' weights are scaled down for an unmanaged pod only as long as they add up to this."""
BEST_EFFORT_STEPS = 400
"""The least weight that stands for a whole node among BestEffort pods, which have no requests."""
SPARE = 2.0
"""A pod whose demand is met is weighted for this multiple of that demand, so that it can grow."""
DITHER_S = 5.0
"""The time over which an error of rounding is made up for."""


def kubelet_weight_per_cpu(default_weight: int) -> float:
    return 1024.0 if default_weight == V1_DEFAULT_WEIGHT else V2_WEIGHT_PER_CPU


def kubelet_weight(request: float, default_weight: int) -> int:
    """The weight that the kubelet gives a pod that requests so many CPUs."""
    shares = int(clamp(round(1000 * request) * 1024 // 1000, 2, 262_144))
    return shares if default_weight == V1_DEFAULT_WEIGHT else 1 + (shares - 2) * 9999 // 262_142


def request_of(path: str, stated: float | None, weight: int, default_weight: int) -> float:
    """A pod's request, by the kubelet's weight. The API's figure is finer, but may be outdated."""
    if stated is not None and kubelet_weight(stated, default_weight) == weight:
        return stated
    if is_best_effort(cgroup_parent(path)) or weight <= kubelet_weight(0, default_weight):
        return 0.0
    rounded_off = 0.0 if default_weight == V1_DEFAULT_WEIGHT else 0.5
    return (weight - rounded_off) / kubelet_weight_per_cpu(default_weight)


def is_best_effort(path: str) -> bool:
    return cgroup_name(path).removesuffix(".slice").endswith("besteffort")


def pod_branches(work: Iterable[UnitDemand], root: str) -> tuple[set[str], set[str]]:
    """The branches above some pods: those that the kubelet fills, and those from `kubepods` up."""
    inside, above = set[str](), set[str]()
    for path in {cgroup_parent(each.path) for each in work if each.request is not None}:
        while path != root and not is_pods_root(path):
            inside.add(path)
            path = cgroup_parent(path)
        inside.add(path)
        while path != root:
            above.add(path)
            path = cgroup_parent(path)
    return inside, above


def unmanaged_claims(
    work: Sequence[UnitDemand], originals: Mapping[str, float], cpus: float, root: str
) -> list[CgroupClaim]:
    """The claims of the pods that are in no class, if all pods together get `cpus`.

    Such a pod is due what the kubelet's weights would have given it, and at least its request.
    """
    pods = [each for each in work if each.request is not None]
    if all(each.service_class for each in pods):
        return []
    demands: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for each in pods:
        path = each.path
        while path != root:
            siblings = demands[parent := cgroup_parent(path)]
            siblings[path], path = siblings.get(path, 0.0) + each.demand, parent
    given = {root: cpus}
    for path in sorted(demands, key=len):
        bids = [(originals[child], 0.0, demand) for child, demand in demands[path].items()]
        given.update(zip(demands[path], water_fill(given[path], bids), strict=True))
    claims = []
    for each in (each for each in pods if not each.service_class):
        path, due, request = each.path, max(given[each.path], each.floor), each.request or 0.0
        is_met = due >= each.demand > request
        claim = max(min(SPARE * due, max(due, cpus / 4)) if is_met else due, request, 1e-12)
        figures = originals[path], each.demand, due, claim, each.runnable
        claims.append(CgroupClaim(path, path, *figures, request=request, is_unmanaged=True))
    return claims


def weights_for(
    path: str,
    siblings: Sequence[CgroupClaim],
    states: Mapping[str, CgroupState],
    cpus: float,
    default_weight: int,
) -> list[float]:
    """The kernel's weights for the children of one of the kubelet's branches.

    An unmanaged pod keeps its weight, so the others are scaled down until that is enough for it. If
    they would become too coarse, it gets a greater weight instead.
    """
    scale = kubelet_weight_per_cpu(default_weight)
    if is_best_effort(path):
        scale = max(scale, BEST_EFFORT_STEPS / cpus)
    least = max(STEPS_MIN / max(sum(each.due for each in siblings), 1e-9), scale / 8)
    claims = [min(each.claim, cpus) / each.divisor for each in siblings]
    kept = [states[each.path].original_weight * each.is_unmanaged for each in siblings]
    enough = min(
        weight / claim if weight else math.inf for weight, claim in zip(kept, claims, strict=True)
    )
    scale = min(scale, max(least, enough))
    weights = [scale * claim for claim in claims]
    for index, each in enumerate(siblings):
        if each.is_unmanaged:
            # The kubelet rounds a request's weight down, which is no reason to raise it.
            needed = math.ceil(weights[index] - 1e-6) if claims[index] > each.request else 0
            weights[index] = max(kept[index], needed)
    return weights


class Dither:
    """Makes coarse weights right on average, by carrying each group's error into later rounds.

    On v2 a CPU is worth only 39 steps of weight, so one step can be several percent of a node.
    """

    def __init__(self) -> None:
        self._owed_s: dict[tuple[str, str], float] = {}
        self._earlier: dict[tuple[str, str], float] = {}
        self._now, self._elapsed_s = -math.inf, 0.0

    def begin_round(self, now: float) -> None:
        self._now, self._elapsed_s = now, min(now - self._now, DITHER_S / 2)
        self._earlier, self._owed_s = self._owed_s, {}

    def shift(self, path: str, settings: Sequence[CgroupSetting], step_cpus: CpusPerStep) -> None:
        """Moves each group's wanted weights by what it is owed, which is at most a step's worth."""
        wanted = [each.wanted for each in settings]
        due = dead_band.predicted_cpus(settings, wanted, step_cpus)
        given = dead_band.predicted_cpus(
            settings, [e.value or e.wanted for e in settings], step_cpus
        )
        factors, limit_s = {}, DITHER_S * step_cpus(wanted)
        for group, cpus in due.items():
            owed_s = self._earlier.get((path, group), 0.0) + (cpus - given[group]) * self._elapsed_s
            owed_s = self._owed_s[path, group] = clamp(owed_s, -limit_s, limit_s)
            factors[group] = clamp(1 + owed_s / (DITHER_S * cpus), 0.5, 2.0) if cpus else 1.0
        for each in settings:
            each.wanted *= factors[each.group]
