"""Converts the weights of classes into the weights of cgroups that lie at any depth.

The kernel compares a cgroup's weight only with its siblings'. So each unit (adopted cgroup) gets a
*claim*, in CPUs: a part of what its class is due, in proportion to the unit's original weight. A
*branch* is a cgroup above units, such as a systemd slice, and claims what is due to them. Among
siblings, weights are then proportional to claims.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rackbank.banking.water_filling import clamp, water_fill, water_level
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


@dataclass(frozen=True, slots=True)
class UnitDemand:
    """One unit's demand and usage, in CPUs. A unit without a class is unmanaged."""

    path: str
    service_class: str | None
    demand: float
    usage: float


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


def divide_quota(
    cpus: float, units: Sequence[UnitDemand], originals: Mapping[str, float]
) -> list[float]:
    """Divides a class's quota among its units. Each has room to grow, and the rest goes evenly."""
    parts = water_fill(cpus, [(originals[each.path], 0.0, 1.25 * each.demand) for each in units])
    spare = max(0.0, cpus - sum(parts)) / len(units)
    return [part + spare for part in parts]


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
