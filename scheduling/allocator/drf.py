"""Dominant Resource Fairness (Ghodsi et al., NSDI 2011), applied to the policy's share tree.

`DrfQueue` says which request gets the next lease. At each level of the tree it picks the class
with the lowest dominant share relative to its `share`, and within a leaf, the request with the
lowest dominant share. Classes below their `min` come first, and those with a `share` of 0 come
last. A tie goes to the greater `share`, then to the oldest request.

`fair_shares` runs that queue on an empty cluster, to find how many leases each request deserves.
"""

import heapq
import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from rackbank.policy.classes import TOP, Policy, ancestry, parent_of
from rackbank.scheduling.allocator.pool import NodePool
from rackbank.scheduling.allocator.requests import LeaseRequest, QueueEntry, spec_matches
from rackbank.scheduling.leases.messages import NodeSpec
from rackbank.scheduling.resources import (
    NO_RESOURCES,
    ResourceCounter,
    Resources,
    millicores_of,
    total_of,
)

_STEPS = 1000
"""Fair shares are computed to about one part in this many."""

_PROMOTED, _BELOW_MIN, _NORMAL, _ZERO_SHARE = range(4)
_Rank = tuple[int, float, float, float, str]
"""A tier, a share, minus the class's relative share, the request's creation time, and a name."""


class DrfQueue:
    """Requests in DRF order, as a tree of heaps. It sees the caller's changes to the usage."""

    def __init__(
        self,
        policy: Policy,
        total: Resources,
        used: ResourceCounter,
        owned: ResourceCounter,
        entries: Iterable[QueueEntry],
    ) -> None:
        self._policy, self._total, self._used, self._owned = policy, total, used, owned
        self._entries = {entry.owner: entry for entry in entries}
        self._heaps: dict[str, list[_Rank]] = {TOP: []}
        for entry in self._entries.values():
            self._heaps.setdefault(entry.service_class, []).append(self._rank_of_request(entry))
        names = {name for leaf in self._heaps for name in ancestry(leaf)}
        for name in sorted(names, key=lambda name: (-name.count("/"), name)):
            heapq.heapify(self._heaps[name])
            self._heaps.setdefault(parent_of(name), []).append(self._rank_of_class(name))
        heapq.heapify(self._heaps[TOP])

    def first(self) -> QueueEntry | None:
        if not self._heaps[TOP]:
            return None
        name = TOP
        while name not in self._policy.leaves:
            name = self._heaps[name][0][-1]
        return self._entries[self._heaps[name][0][-1]]

    def served(self, entry: QueueEntry, *, wants_more: bool) -> None:
        """Reorders the queue after its first entry has been given leases, or skipped."""
        rank = self._rank_of_request(entry) if wants_more else None
        for name in (*ancestry(entry.service_class), TOP):
            heap = self._heaps[name]
            if rank:
                heapq.heapreplace(heap, rank)
            else:
                heapq.heappop(heap)
            rank = self._rank_of_class(name) if heap and name != TOP else None

    def _rank_of_request(self, entry: QueueEntry) -> _Rank:
        share = self._owned[entry.owner].dominant_share(self._total)
        tier = _PROMOTED if entry.is_promoted and not share else _NORMAL
        return tier, share, 0.0, entry.created_at, entry.owner

    def _rank_of_class(self, name: str) -> _Rank:
        used, rules = self._used[name], self._policy.classes[name]
        tier, _, _, created_at, _ = self._heaps[name][0]
        weight = self._policy.relative_share[name]
        floor = 1000 * rules.floor(self._total.millicores / 1000)
        if tier == _PROMOTED:
            return tier, 0.0, 0.0, created_at, name
        if used.millicores < floor:
            return _BELOW_MIN, used.millicores / floor, -weight, created_at, name
        share = round(used.dominant_share(self._total) / weight, 12)
        return _NORMAL if rules.share else _ZERO_SHARE, share, -weight, created_at, name


def headrooms(
    policy: Policy, name: str, total: Resources, used: ResourceCounter
) -> dict[str, float]:
    """The millicores left under each `max` of a leaf class and its ancestors, the leaf's first."""
    if name not in policy.capped:
        return {}
    caps = ((each, policy.classes[each].cap(total.millicores / 1000)) for each in ancestry(name))
    return {n: millicores_of(cap) - used[n].millicores for n, cap in caps if cap < math.inf}


def cpu_headroom(policy: Policy, name: str, total: Resources, used: ResourceCounter) -> float:
    """The millicores that a leaf class may still lease, under its `max` and its ancestors'."""
    return min(headrooms(policy, name, total, used).values(), default=math.inf)


def lowest_max(policy: Policy, name: str, total: Resources) -> tuple[float, str]:
    """The most millicores that a leaf class may ever lease, and the class whose `max` that is.

    An average `max` is no such limit.
    """
    classes = (each for each in policy.lineage(name) if not each.max_over)
    caps = ((each.cap(total.millicores / 1000), each.name) for each in classes)
    cap, capped = min(caps, key=lambda each: each[0], default=(math.inf, name))
    return (millicores_of(cap) if cap < math.inf else cap), capped


def charge(used: ResourceCounter, leaf: str, size: Resources) -> None:
    """Adds to the usage of a class and of its ancestors."""
    for name in ancestry(leaf):
        used.add(name, size)


class LeaseDemand(NamedTuple):
    """The leases that one request wants in all."""

    size: Resources
    count_wanted: int
    together: bool = False


Demands = dict[LeaseRequest, LeaseDemand]


def fair_counts(
    policy: Policy,
    total: Resources,
    free: Resources,
    demands: Mapping[QueueEntry, LeaseDemand],
    pool: NodePool | None = None,
    fixed: Mapping[str, Resources] = {},
) -> tuple[dict[str, int], list[str]]:
    """Hands out `free` in DRF order, as if it were one big node. Returns each owner's lease count.

    It also returns the owners that were *passed over*: they got nothing for lack of room, while
    smaller requests were served or their whole class got nothing. With a `pool`, the leases that
    are held there count towards the shares. Otherwise everyone starts from nothing. `fixed` has
    what else each class holds, which counts only against its `max`.
    """
    used = ResourceCounter(pool.used_by_class if pool else {})
    owned = ResourceCounter(pool.used_by_owner if pool else {})
    counts = {entry.owner: 0 for entry in demands}
    too_large: list[QueueEntry] = []
    overtaken = 0
    queue = DrfQueue(policy, total, used, owned, demands)
    while entry := queue.first():
        size, wanted, together = demands[entry]
        left = headrooms(policy, leaf := entry.service_class, total, used)
        left = {n: room - fixed.get(n, NO_RESOURCES).millicores for n, room in left.items()}
        room = min(size.count_in(free), min(left.values(), default=math.inf) / size.millicores)
        if together:
            step = wanted if wanted <= room else 0
        else:
            stride = max(1.0, 1 / (_STEPS * size.dominant_share(total)))
            step = max(0, int(min(stride, room, wanted - counts[entry.owner])))
        if step:
            overtaken = len(too_large)
        elif not counts[entry.owner]:
            least = size.times(wanted if together else 1)
            # Siblings have taken all of a parent's `max`, as others may take all of the cluster.
            is_crowded_out = not any(used[leaf]) and any(
                millicores < least.millicores <= millicores + used[name].millicores
                for name, millicores in left.items()
            )
            too_large += [entry] if is_crowded_out or not least.fits(free) else []
        counts[entry.owner] += step
        free = free.minus(granted := size.times(step))
        owned.add(entry.owner, granted)
        charge(used, leaf, granted)
        queue.served(entry, wants_more=step > 0 and counts[entry.owner] < wanted)
    unserved = [each for each in too_large[overtaken:] if not any(used[each.service_class])]
    return counts, [each.owner for each in too_large[:overtaken] + unserved]


class FairShares(NamedTuple):
    """What each request and each leaf class would hold if all leases were handed out afresh."""

    counts: dict[LeaseRequest, int]
    by_class: ResourceCounter
    passed_over: list[LeaseRequest]
    """The requests that will get nothing unless they are promoted."""


def demands_of(pool: NodePool, policy: Policy, requests: Collection[LeaseRequest]) -> Demands:
    """What each request holds, plus as much as it wants and the open nodes could hold."""
    demands = {}
    for each in requests:
        resources, held, wanted = each.resources, len(each.leases), each.outstanding
        more = max(0, min(slots_for(pool, each) - held, wanted)) if wanted else 0
        more = 0 if resources.together and more < wanted else more
        if (count := held + more) and not each.denial:
            whole = pool.used_by_owner[each.owner].plus(resources.size.times(more))
            mean = Resources(whole.millicores // count, whole.memory // count)
            demands[each] = LeaseDemand(mean, count, resources.together)
    return demands | _limit_constrained(pool, policy, demands)


def fair_shares(
    pool: NodePool, policy: Policy, demands: Demands, owners: Collection[str], *, promoting: bool
) -> FairShares:
    """Divides the cluster, less the leases of any but `owners`, as those can't be asked back."""
    fixed = total_of(size for owner, size in pool.used_by_owner.items() if owner not in owners)
    entries = {
        each.queue_entry if promoting else each.queue_entry._replace(is_promoted=False): demand
        for each, demand in demands.items()
    }
    held = ResourceCounter()
    for owner in (each for each in pool.by_owner if each not in owners) if policy.capped else ():
        for lease in (entry.lease for entry in pool.by_owner[owner].values()):
            charge(held, lease.service_class, lease.size)
    free = pool.total.minus(fixed)
    counts, passed_over = fair_counts(policy, pool.total, free, entries, fixed=held)
    by_class, by_owner = ResourceCounter(), {each.owner: each for each in demands}
    for entry, demand in entries.items():
        by_class.add(entry.service_class, demand.size.times(counts[entry.owner]))
    by_request = {each: counts[each.owner] for each in demands}
    return FairShares(by_request, by_class, [by_owner[owner] for owner in passed_over])


def slots_for(pool: NodePool, request: LeaseRequest) -> int:
    """How many of a request's leases the open nodes could hold, if they were empty."""
    size = request.resources.size
    return sum(count * size.count_in(each.capacity) for each, count in _usable_specs(pool, request))


def _usable_specs(pool: NodePool, request: LeaseRequest) -> list[tuple[NodeSpec, int]]:
    """The kinds of open node that suit a request, with counts. A count of -1 cancels one node."""
    resources, uid = request.resources, request.latest.user.uid
    unwanted = {*request.avoided, *request.declined_until}
    if resources.strict:
        nodes = pool.named_nodes(resources)
        specs = [(node.spec, 1) for node in nodes if node.is_open and node.name not in unwanted]
    else:
        nodes = [node for name in unwanted for node in pool.in_place(name)]
        specs = [*pool.open_specs.items(), *((node.spec, -1) for node in nodes if node.is_open)]
    return [(spec, count) for spec, count in specs if spec_matches(spec, resources.labels, uid)]


def _limit_constrained(pool: NodePool, policy: Policy, demands: Demands) -> Demands:
    """Cuts the demands of requests that are limited to the same nodes to their shares of those."""
    groups: dict[object, list[LeaseRequest]] = {}
    for each in demands:
        if (resources := each.resources).strict or resources.labels:
            constraint = resources.labels, resources.strict and frozenset(resources.places)
            groups.setdefault(constraint, []).append(each)
    reduced = {}
    for group in (each for each in groups.values() if len(each) > 1):
        room = total_of(spec.capacity.times(n) for spec, n in _usable_specs(pool, group[0]))
        entries = {each.queue_entry: demands[each] for each in group}
        counts, _ = fair_counts(policy, pool.total, room, entries)
        for each in group:
            # A request that gets nothing here keeps its demand, so that it can be promoted.
            if counts[each.owner] or each.leases:
                reduced[each] = demands[each]._replace(count_wanted=counts[each.owner])
    return reduced
