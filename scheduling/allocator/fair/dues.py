"""How many leases each request is due: what it would have if all were handed out afresh."""

from collections.abc import Collection
from typing import NamedTuple

from rackbank.banking.policy.tree import Policy
from rackbank.scheduling.allocator import placing
from rackbank.scheduling.allocator.fair.fairness import Demand, fair_counts
from rackbank.scheduling.allocator.pool import Pool
from rackbank.scheduling.allocator.requests import Request, suits
from rackbank.scheduling.resources import NOTHING, Size
from rackbank.scheduling.wire.leases import Supply


class Dues(NamedTuple):
    counts: dict[Request, int]
    by_class: dict[str, Size]
    """Of leaves."""
    passed_over: list[Request]
    """Those that will get nothing unless they are put first."""


def demands_of(pool: Pool, policy: Policy, requests: Collection[Request]) -> dict[Request, Demand]:
    demands = {}
    for each in requests:
        need, held = each.ask.need, pool.count_of(each.owner)
        more = (
            max(0, min(slots_for(pool, each) - held, each.outstanding)) if each.outstanding else 0
        )
        more = 0 if need.together and more < each.outstanding else more
        if (count := held + more) and not each.objection:
            whole = pool.owned_size.get(each.owner, NOTHING).plus(need.size.times(more))
            mean = Size(whole.millicores // count, whole.memory // count)
            demands[each] = Demand(mean, count, need.together)
    return demands | _within_confines(pool, policy, demands)


def dues_of(
    pool: Pool,
    policy: Policy,
    demands: dict[Request, Demand],
    owners: Collection[str],
    *,
    promoting: bool,
) -> Dues:
    """What is held by any but `owners` can't be asked for, and so isn't at stake."""
    room = pool.total
    for owner, size in pool.owned_size.items():
        room = room if owner in owners else room.minus(size)
    bids = {
        each.bid if promoting else each.bid._replace(is_promoted=False): each for each in demands
    }
    counts, passed_over = fair_counts(
        policy, pool.total, room, {b: demands[r] for b, r in bids.items()}
    )
    by_class: dict[str, Size] = {}
    for bid, each in bids.items():
        size = demands[each].size.times(counts[bid.owner])
        by_class[bid.service_class] = by_class.get(bid.service_class, NOTHING).plus(size)
    by_owner = {each.owner: each for each in demands}
    return Dues(
        {each: counts[each.owner] for each in demands}, by_class, [by_owner[o] for o in passed_over]
    )


def slots_for(pool: Pool, request: Request) -> int:
    """How many of its leases the open nodes could hold, were they empty."""
    size = request.ask.need.size
    return sum(count * size.times_in(each.capacity) for each, count in _supplies(pool, request))


def _supplies(pool: Pool, request: Request) -> list[tuple[Supply, int]]:
    ask, supplies = request.ask, list(pool.supplies.items())
    unwanted = {*ask.avoid, *request.filters}
    if ask.need.strict:
        nodes = placing.named_nodes(pool, ask.need)
        supplies = [(n.stock.supply, 1) for n in nodes if n.is_open and n.name not in unwanted]
    else:
        nodes = [node for name in unwanted for node in pool.in_place(name)]
        supplies += [(node.stock.supply, -1) for node in nodes if node.is_open]
    return [each for each in supplies if suits(each[0], ask.need.labels, ask.user.uid)]


def _within_confines(
    pool: Pool, policy: Policy, demands: dict[Request, Demand]
) -> dict[Request, Demand]:
    """Requests that are held to the same few nodes can want only their fair parts of those."""
    groups: dict[object, list[Request]] = {}
    for each in demands:
        if (need := each.ask.need).strict or need.labels:
            groups.setdefault((need.labels, need.strict and frozenset(need.places)), []).append(
                each
            )
    cut = {}
    for group in (each for each in groups.values() if each[1:]):
        room = NOTHING
        for supply, count in _supplies(pool, group[0]):
            room = room.plus(supply.capacity.times(count))
        counts, _ = fair_counts(
            policy, pool.total, room, {each.bid: demands[each] for each in group}
        )
        for each in group:
            # One that would get none here may still be passed over, and promoted, among all.
            if counts[each.owner] or pool.count_of(each.owner):
                cut[each] = demands[each]._replace(count_wanted=counts[each.owner])
    return cut
