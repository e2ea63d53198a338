"""Dominant Resource Fairness (Ghodsi et al., NSDI 2011), over the share tree.

At each level the next lease goes to the class whose dominant share is least for its `share`, and
within a leaf, to the request whose dominant share is least. Classes below their `min` come first,
those with a share of 0 come last, and ties go to the greater share, then to the oldest request.
"""

import heapq
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rackbank.banking.policy.tree import TOP, Policy, ancestry, parent_of
from rackbank.scheduling.resources import NOTHING, Size, millicores_of

_STEPS = 1000
"""Fair shares are worked out to about one part in this many."""

_PROMOTED, _BELOW_MIN, _ORDINARY, _SPARE = range(4)
_Rank = tuple[int, float, float, float, str]


class Bid(NamedTuple):
    owner: str
    service_class: str
    born_at: float
    is_promoted: bool = False
    """Its first lease comes before all others."""


class Queue:
    """Bids in fair order. It reads the usage by class and by owner as they change."""

    def __init__(
        self,
        policy: Policy,
        total: Size,
        used: Mapping[str, Size],
        owned: Mapping[str, Size],
        bids: Iterable[Bid],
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

    def first(self) -> Bid | None:
        if not self._heaps[TOP]:
            return None
        name = TOP
        while name not in self._policy.leaves:
            name = self._heaps[name][0][-1]
        return self._bids[self._heaps[name][0][-1]]

    def served(self, bid: Bid, *, wants_more: bool) -> None:
        """To be told of the first, once it has been given something or passed over."""
        rank = self._rank_of_bid(bid) if wants_more else None
        for name in (*ancestry(bid.service_class), TOP):
            heap = self._heaps[name]
            if rank:
                heapq.heapreplace(heap, rank)
            else:
                heapq.heappop(heap)
            rank = self._rank_of_class(name) if heap and name != TOP else None

    def _rank_of_bid(self, bid: Bid) -> _Rank:
        share = self._owned.get(bid.owner, NOTHING).share_of(self._total)
        tier = _PROMOTED if bid.is_promoted and not share else _ORDINARY
        return tier, share, 0.0, bid.born_at, bid.owner

    def _rank_of_class(self, name: str) -> _Rank:
        used, stated = self._used.get(name, NOTHING), self._policy.classes[name]
        tier, _, _, born_at, _ = self._heaps[name][0]
        part, floor = self._policy.part[name], 1000 * stated.floor(self._total.millicores / 1000)
        if tier == _PROMOTED:
            return tier, 0.0, 0.0, born_at, name
        if used.millicores < floor:
            return _BELOW_MIN, used.millicores / floor, -part, born_at, name
        share = round(used.share_of(self._total) / part, 12)
        return _ORDINARY if stated.share else _SPARE, share, -part, born_at, name


def headroom(policy: Policy, name: str, total: Size, used: Mapping[str, Size]) -> float:
    """The millicores that a leaf may still lease under its `max`, and those above it."""
    if name not in policy.capped:
        return math.inf
    caps = ((each, policy.classes[each].cap(total.millicores / 1000)) for each in ancestry(name))
    return min(
        millicores_of(cap) - used.get(each, NOTHING).millicores
        for each, cap in caps
        if cap < math.inf
    )


class Demand(NamedTuple):
    size: Size
    count_wanted: int
    together: bool = False


def fair_counts(
    policy: Policy,
    total: Size,
    free: Size,
    demands: Mapping[Bid, Demand],
    held: tuple[Mapping[str, Size], Mapping[str, Size]] = ({}, {}),
) -> tuple[dict[str, int], list[str]]:
    """The leases that each owner would have if all were handed out afresh, on one great node.

    With them come the owners that would get none for want of room, although smaller ones went on
    or their whole class went without. Given what is `held`, by class and by owner, it hands out
    only the rest.
    """
    too_large: list[Bid] = []
    overtaken = 0
    used, owned = dict(held[0]), {bid.owner: held[1].get(bid.owner, NOTHING) for bid in demands}
    counts = {bid.owner: 0 for bid in demands}
    queue = Queue(policy, total, used, owned, demands)
    while bid := queue.first():
        size, wanted, together = demands[bid]
        room = min(
            size.times_in(free), headroom(policy, bid.service_class, total, used) / size.millicores
        )
        if together:
            step = wanted if wanted <= room else 0
        else:
            stride = max(1.0, 1 / (_STEPS * size.share_of(total)))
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
            used[name] = used.get(name, NOTHING).plus(size.times(step))
        queue.served(bid, wants_more=step > 0 and counts[bid.owner] < wanted)
    unserved = [bid for bid in too_large[overtaken:] if used[bid.service_class] == NOTHING]
    return counts, [bid.owner for bid in too_large[:overtaken] + unserved]
