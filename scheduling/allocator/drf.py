"""Dominant Resource Fairness (Ghodsi et al., NSDI 2011), over the share tree.

At each level the next lease goes to the class whose dominant share is least for its `share`, and
within a leaf, to the request whose dominant share is least. Classes below their `min` come first,
those with a share of 0 come last, and ties go to the greater share, then to the oldest request.

How many leases each request is due: what it would have if all were handed out afresh.
"""

import heapq
import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from rackbank.policy.classes import TOP, Policy, ancestry, parent_of
from rackbank.scheduling.allocator import node_selection
from rackbank.scheduling.allocator.pool import NodePool
from rackbank.scheduling.allocator.requests import LeaseRequest, QueueEntry, spec_matches
from rackbank.scheduling.leases.messages import NodeSpec
from rackbank.scheduling.resources import NO_RESOURCES, Resources, millicores_of

_STEPS = 1000
"""Fair shares are worked out to about one part in this many."""

_PROMOTED, _BELOW_MIN, _ORDINARY, _SPARE = range(4)
_Rank = tuple[int, float, float, float, str]


class DrfQueue:
    """Bids in fair order. It reads the usage by class and by owner as they change."""

    def __init__(
        self,
        policy: Policy,
        total: Resources,
        used: Mapping[str, Resources],
        owned: Mapping[str, Resources],
        bids: Iterable[QueueEntry],
    ) -> None:
        self._policy, self._total, self._used, self._owned = policy, total, used, owned
        self._bids = {bid.owner: bid for bid in bids}
        self._heaps: dict[str, list[_Rank]] = {TOP: []}
        for bid in self._bids.values():
            self._heaps.setdefault(bid.service_class, []).append(self._rank_of_bid(bid))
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
        return self._bids[self._heaps[name][0][-1]]

    def served(self, bid: QueueEntry, *, wants_more: bool) -> None:
        """To be told of the first, once it has been given something or passed over."""
        rank = self._rank_of_bid(bid) if wants_more else None
        for name in (*ancestry(bid.service_class), TOP):
            heap = self._heaps[name]
            if rank:
                heapq.heapreplace(heap, rank)
            else:
                heapq.heappop(heap)
            rank = self._rank_of_class(name) if heap and name != TOP else None

    def _rank_of_bid(self, bid: QueueEntry) -> _Rank:
        share = self._owned.get(bid.owner, NO_RESOURCES).dominant_share(self._total)
        tier = _PROMOTED if bid.is_promoted and not share else _ORDINARY
        return tier, share, 0.0, bid.created_at, bid.owner

    def _rank_of_class(self, name: str) -> _Rank:
        used, stated = self._used.get(name, NO_RESOURCES), self._policy.classes[name]
        tier, _, _, born_at, _ = self._heaps[name][0]
        part, floor = (
            self._policy.relative_share[name],
            1000 * stated.floor(self._total.millicores / 1000),
        )
        if tier == _PROMOTED:
            return tier, 0.0, 0.0, born_at, name
        if used.millicores < floor:
            return _BELOW_MIN, used.millicores / floor, -part, born_at, name
        share = round(used.dominant_share(self._total) / part, 12)
        return _ORDINARY if stated.share else _SPARE, share, -part, born_at, name


def cpu_headroom(
    policy: Policy, name: str, total: Resources, used: Mapping[str, Resources]
) -> float:
    """The millicores that a leaf may still lease under its `max`, and those above it."""
    if name not in policy.capped:
        return math.inf
    caps = ((each, policy.classes[each].cap(total.millicores / 1000)) for each in ancestry(name))
    return min(
        millicores_of(cap) - used.get(each, NO_RESOURCES).millicores
        for each, cap in caps
        if cap < math.inf
    )


class LeaseDemand(NamedTuple):
    size: Resources
    count_wanted: int
    together: bool = False


def fair_counts(
    policy: Policy,
    total: Resources,
    free: Resources,
    demands: Mapping[QueueEntry, LeaseDemand],
    held: tuple[Mapping[str, Resources], Mapping[str, Resources]] = ({}, {}),
) -> tuple[dict[str, int], list[str]]:
    """The leases that each owner would have if all were handed out afresh, on one great node.

    With them come the owners that would get none for want of room, although smaller ones went on
    or their whole class went without. Given what is `held`, by class and by owner, it hands out
    only the rest.
    """
    too_large: list[QueueEntry] = []
    overtaken = 0
    used, owned = (
        dict(held[0]),
        {bid.owner: held[1].get(bid.owner, NO_RESOURCES) for bid in demands},
    )
    counts = {bid.owner: 0 for bid in demands}
    queue = DrfQueue(policy, total, used, owned, demands)
    while bid := queue.first():
        size, wanted, together = demands[bid]
        room = min(
            size.count_in(free),
            cpu_headroom(policy, bid.service_class, total, used) / size.millicores,
        )
        if together:
            step = wanted if wanted <= room else 0
        else:
            stride = max(1.0, 1 / (_STEPS * size.dominant_share(total)))
            step = max(0, int(min(stride, room, wanted - counts[bid.owner])))
        if step:
            overtaken = len(too_large)
        elif not counts[bid.owner] and not size.times(wanted if together else 1).fits(free):
            too_large.append(bid)
        counts[bid.owner] += step
        free, owned[bid.owner] = (
            free.minus(size.times(step)),
            owned[bid.owner].plus(size.times(step)),
        )
        for name in ancestry(bid.service_class):
            used[name] = used.get(name, NO_RESOURCES).plus(size.times(step))
        queue.served(bid, wants_more=step > 0 and counts[bid.owner] < wanted)
    unserved = [bid for bid in too_large[overtaken:] if used[bid.service_class] == NO_RESOURCES]
    return counts, [bid.owner for bid in too_large[:overtaken] + unserved]


class FairShares(NamedTuple):
    counts: dict[LeaseRequest, int]
    by_class: dict[str, Resources]
    """Of leaves."""
    passed_over: list[LeaseRequest]
    """Those that will get nothing unless they are put first."""


def demands_of(
    pool: NodePool, policy: Policy, requests: Collection[LeaseRequest]
) -> dict[LeaseRequest, LeaseDemand]:
    demands = {}
    for each in requests:
        need, held = each.latest.resources, pool.lease_count(each.owner)
        more = (
            max(0, min(slots_for(pool, each) - held, each.outstanding)) if each.outstanding else 0
        )
        more = 0 if need.together and more < each.outstanding else more
        if (count := held + more) and not each.denial:
            whole = pool.used_by_owner.get(each.owner, NO_RESOURCES).plus(need.size.times(more))
            mean = Resources(whole.millicores // count, whole.memory // count)
            demands[each] = LeaseDemand(mean, count, need.together)
    return demands | _limit_constrained(pool, policy, demands)


def fair_shares(
    pool: NodePool,
    policy: Policy,
    demands: dict[LeaseRequest, LeaseDemand],
    owners: Collection[str],
    *,
    promoting: bool,
) -> FairShares:
    """What is held by any but `owners` can't be asked for, and so isn't at stake."""
    room = pool.total
    for owner, size in pool.used_by_owner.items():
        room = room if owner in owners else room.minus(size)
    bids = {
        each.queue_entry if promoting else each.queue_entry._replace(is_promoted=False): each
        for each in demands
    }
    counts, passed_over = fair_counts(
        policy, pool.total, room, {b: demands[r] for b, r in bids.items()}
    )
    by_class: dict[str, Resources] = {}
    for bid, each in bids.items():
        size = demands[each].size.times(counts[bid.owner])
        by_class[bid.service_class] = by_class.get(bid.service_class, NO_RESOURCES).plus(size)
    by_owner = {each.owner: each for each in demands}
    return FairShares(
        {each: counts[each.owner] for each in demands}, by_class, [by_owner[o] for o in passed_over]
    )


def slots_for(pool: NodePool, request: LeaseRequest) -> int:
    """How many of its leases the open nodes could hold, were they empty."""
    size = request.latest.resources.size
    return sum(count * size.count_in(each.capacity) for each, count in _usable_specs(pool, request))


def _usable_specs(pool: NodePool, request: LeaseRequest) -> list[tuple[NodeSpec, int]]:
    ask, supplies = request.latest, list(pool.open_specs.items())
    unwanted = {*ask.avoid, *request.declined_until}
    if ask.resources.strict:
        nodes = node_selection.named_nodes(pool, ask.resources)
        supplies = [(n.heartbeat.spec, 1) for n in nodes if n.is_open and n.name not in unwanted]
    else:
        nodes = [node for name in unwanted for node in pool.in_place(name)]
        supplies += [(node.heartbeat.spec, -1) for node in nodes if node.is_open]
    return [each for each in supplies if spec_matches(each[0], ask.resources.labels, ask.user.uid)]


def _limit_constrained(
    pool: NodePool, policy: Policy, demands: dict[LeaseRequest, LeaseDemand]
) -> dict[LeaseRequest, LeaseDemand]:
    """Requests that are held to the same few nodes can want only their fair parts of those."""
    groups: dict[object, list[LeaseRequest]] = {}
    for each in demands:
        if (need := each.latest.resources).strict or need.labels:
            groups.setdefault((need.labels, need.strict and frozenset(need.places)), []).append(
                each
            )
    cut = {}
    for group in (each for each in groups.values() if each[1:]):
        room = NO_RESOURCES
        for supply, count in _usable_specs(pool, group[0]):
            room = room.plus(supply.capacity.times(count))
        counts, _ = fair_counts(
            policy, pool.total, room, {each.queue_entry: demands[each] for each in group}
        )
        for each in group:
            # One that would get none here may still be passed over, and promoted, among all.
            if counts[each.owner] or pool.lease_count(each.owner):
                cut[each] = demands[each]._replace(count_wanted=counts[each.owner])
    return cut
