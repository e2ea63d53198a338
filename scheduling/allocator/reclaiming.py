"""Gets a request its fair share when others hold it. There are three steps, the mildest first.

1. Owners above their share are told how many leases to keep, and give the rest back between tasks.
2. If that isn't enough, nodes are held for the request and cleared the same way. So a large request
   isn't starved by small ones that would take each gap as it opens.
3. Where the policy asks for it, leases of classes above their share are preempted.
"""

import math
from collections.abc import Collection, Iterable

from rackbank.scheduling.allocator import placing
from rackbank.scheduling.allocator.fairness import Bid, Demand, fair_counts, headroom
from rackbank.scheduling.allocator.pool import Node, Pool
from rackbank.scheduling.allocator.preempting import Preempter
from rackbank.scheduling.allocator.requests import Request, suits
from rackbank.scheduling.context import Context
from rackbank.scheduling.resources import NOTHING, Size
from rackbank.topology.inputs import listed, quoted

OVERTAKEN_BEATS = 30
_AGES_S = 1e9
RESERVATIONS_MAX = 16
RESERVE_BEATS = 60
"""A reservation may wait on work that never ends. So it lapses after this long and rests for as
long again, and each one after that is twice as long."""


def bid_of(request: Request) -> Bid:
    return Bid(request.owner, request.ask.need.service_class, request.born_at)


class Reclaimer:
    def __init__(self, context: Context, pool: Pool) -> None:
        self._context, self._pool = context, pool
        self._preempter = Preempter(context, pool)

    def review(self, requests: Collection[Request]) -> None:
        """Sets each request's due, recalled leases, reserved nodes and reason for waiting."""
        pool, now = self._pool, self._context.now
        demands = self._demands(requests) if any(each.outstanding for each in requests) else {}
        at_stake = self._at_stake(demands)
        dues, overtaken = fair_counts(self._context.policy, pool.total, at_stake, demands)
        self._promote(requests, set(overtaken))
        short = {
            each: missing
            for each in sorted(requests, key=lambda each: (each.born_at, each.owner))
            if (missing := min(each.outstanding, dues.get(each.owner, 0) - self._held(each))) > 0
        }
        for each in requests:
            due = dues.get(each.owner, math.inf)
            each.due = int(due) if short and due < self._held(each) else None
            each.short_since = min(each.short_since, now) if each in short else math.inf
            if each not in short:
                each.unreserve()
                each.reserved_until, each.reservations = 0.0, 0
            elif each.reserved and now >= each.reserved_until:
                self._lapse(each)
        if short:
            self._preempter.serve(
                short, {bid: demands[bid].size.times(dues[bid.owner]) for bid in demands}
            )
            self._reserve([each for each in short if each.short_since < now])
        self._recall(requests, short)
        for each in requests:
            each.reason = each.objection or (self._why(each, short) if each.outstanding else "")

    def _promote(self, requests: Collection[Request], overtaken: set[str]) -> None:
        """One that needs most of the cluster fits only if it comes first, so in time it does."""
        now, waiting = self._context.now, []
        for each in requests:
            is_overtaken = each.owner in overtaken and not self._held(each)
            each.overtaken_since = min(each.overtaken_since, now) if is_overtaken else math.inf
            if now - each.overtaken_since > OVERTAKEN_BEATS * self._context.beat_s:
                waiting += [] if each.is_promoted else [each]
        if waiting and not any(
            each.is_promoted and each.short_since < now and not self._held(each)
            for each in requests
        ):
            first = min(waiting, key=lambda each: each.born_at)
            first.born_at, first.is_promoted = first.born_at - _AGES_S, True

    def _held(self, request: Request) -> int:
        return len(self._pool.owned.get(request.owner, ()))

    def _demands(self, requests: Iterable[Request]) -> dict[Bid, Demand]:
        demands = {}
        for each in requests:
            need, held = each.ask.need, self._held(each)
            # A framework that declines what it is offered has no use for more.
            more = 0 if each.filters or not each.outstanding else self._slots(each) - held
            more = max(0, min(more, each.outstanding))
            more = 0 if need.together and more < each.outstanding else more
            if (count := held + more) and not each.objection:
                whole = self._pool.owned_size.get(each.owner, NOTHING).plus(need.size.times(more))
                mean = Size(whole.millicores // count, whole.memory // count)
                demands[bid_of(each)] = Demand(mean, count, need.together)
        return demands

    def _at_stake(self, demands: Collection[Bid]) -> Size:
        """All but what is held by owners that can't be asked for it."""
        owners, room = {bid.owner for bid in demands}, self._pool.total
        for owner, size in self._pool.owned_size.items():
            room = room if owner in owners else room.minus(size)
        return room

    def _slots(self, request: Request) -> int:
        """How many of its leases the open nodes could hold, were they empty."""
        need, uid = request.ask.need, request.ask.user.uid
        supplies = list(self._pool.supplies.items())
        if need.strict or request.ask.avoid:
            nodes = placing.allowed_nodes(self._pool, need)
            wanted = (node for node in nodes if node.is_open and node.name not in request.ask.avoid)
            supplies = [(node.stock.supply, 1) for node in wanted]
        return sum(
            count * need.size.times_in(supply.capacity)
            for supply, count in supplies
            if suits(supply, need.labels, uid)
        )

    def _lapse(self, request: Request) -> None:
        if not request.is_preempting:
            request.reserved_until = self._context.now + self._term_s(request)
            request.reservations += 1
        request.unreserve()

    def _term_s(self, request: Request) -> float:
        return RESERVE_BEATS * self._context.beat_s * 2.0 ** min(request.reservations, 20)

    def _reserve(self, short: list[Request]) -> None:
        pool, now = self._pool, self._context.now
        count = sum(len(each.reserved) for each in short)
        for request in [each for each in short if now >= each.reserved_until or each.reserved][
            :RESERVATIONS_MAX
        ]:
            if request.reserved and all(node.is_open for node in request.reserved):
                continue
            if not request.reserved and 2 * count >= len(pool.nodes):
                return
            need = request.ask.need
            room = {
                node: slots
                for node in placing.allowed_nodes(pool, need)
                if request.may_use(node)
                and (slots := need.size.times_in(node.stock.supply.capacity))
            }
            if need.together:
                nodes = list(dict.fromkeys(placing.pack(room, request.outstanding)))
            else:
                nodes = self._emptiest(request, room)
            request.reserve(nodes, now + self._term_s(request) if nodes else 0.0)
            count += len(nodes)

    def _emptiest(self, request: Request, nodes: Iterable[Node]) -> list[Node]:
        """Or after a lapse the next emptiest, and so on, as the first may never clear."""

        def fullness(node: Node) -> tuple[bool, float, str]:
            is_own = any(part.lease.owner == request.owner for part in node.parts.values())
            return is_own, node.taken.share_of(node.stock.supply.capacity), node.name

        ranked = sorted(nodes, key=fullness)
        return [ranked[request.reservations % len(ranked)]] if ranked else []

    def _recall(self, requests: Iterable[Request], short: Iterable[Request]) -> None:
        recalled: dict[str, list[str]] = {}
        for request in short:
            for node in () if request.is_preempting else request.reserved:
                for part in node.parts.values():
                    if part.lease.owner != request.owner:
                        recalled.setdefault(part.lease.owner, []).append(part.lease.id)
        for node in (each for each in self._pool.nodes.values() if each.stock.closed):
            for part in node.parts.values():
                recalled.setdefault(part.lease.owner, []).append(part.lease.id)
        for request in requests:
            request.recalled = tuple(recalled.get(request.owner, ()))

    def _why(self, request: Request, short: Collection[Request]) -> str:
        pool, need, policy = self._pool, request.ask.need, self._context.policy
        count = request.outstanding if need.together else 1
        wanted = f"{count:,} leases of {need.size} at once" if count > 1 else str(need.size)
        if headroom(policy, need.service_class, pool.total, pool.used) < count * need.size[0]:
            return f"class {quoted(need.service_class)} is at its max"
        if (slots := self._slots(request)) < count:
            return f"no open node can hold {wanted}{self._closures(request)}"
        if slots <= self._held(request):
            return "it has every node that suits it"
        if request.reserved:
            how = "leases are being preempted on" if request.is_preempting else "work has to end on"
            return (
                f"it needs {wanted}, for which {how} {listed([n.name for n in request.reserved])}"
            )
        if request in short:
            return f"it needs {wanted}, for which other work has to end"
        if self._held(request):
            return "the cluster is full, and it has its fair share"
        return "the cluster is full, and others are ahead of it"

    def _closures(self, request: Request) -> str:
        need = request.ask.need
        closures = [
            f"{node.name}: {'it is silent' if node.is_silent else node.stock.closed}"
            for node in placing.allowed_nodes(self._pool, need)
            if not node.is_open
            and need.size.fits(node.stock.supply.capacity)
            and suits(node.stock.supply, need.labels, request.ask.user.uid)
        ]
        return f" ({listed(closures)[:1000]})" if closures else ""
