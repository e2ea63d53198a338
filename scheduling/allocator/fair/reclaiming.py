"""Gets a request its fair share when others hold it. There are three steps, the mildest first.

1. Owners above their share are told how many leases to keep, and give the rest back between tasks.
2. If that isn't enough, nodes are held for the request and cleared the same way. So a large request
   isn't starved by small ones that would take each gap as it opens.
3. Where the policy asks for it, leases of classes above their share are preempted.
"""

import itertools
import math
import random
from collections.abc import Collection, Iterable

from rackbank.scheduling.allocator import placing
from rackbank.scheduling.allocator.fair.dues import Dues, demands_of, dues_of, slots_for
from rackbank.scheduling.allocator.fair.fairness import headroom
from rackbank.scheduling.allocator.fair.preempting import Preempter
from rackbank.scheduling.allocator.fair.reasons import why_waiting
from rackbank.scheduling.allocator.pool import Node, Pool
from rackbank.scheduling.allocator.requests import Request
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)

PASSED_OVER_BEATS = 30
HOLDING_OUT_BEATS = 10
RESERVATIONS_MAX = 16
_COMPARED_MAX = 64
RESERVE_BEATS = 60
"""A reservation may wait on work that never ends. So it lapses after this long and rests for as
long again, and each one after that is twice as long."""


class Reclaimer:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rng: random.Random,
        pool: Pool,
    ) -> None:
        self._clock, self._member, self._rng, self._pool = clock, member, rng, pool
        self._preempter = Preempter(clock, outbox, member, pool)

    def review(self, requests: Collection[Request]) -> None:
        """Sets each request's due, recalled leases, reserved nodes and reason for waiting."""
        pool, policy, now = self._pool, self._member.policy, self._clock.now
        is_contended = bool(policy.capped) or any(each.outstanding for each in requests)
        demands = demands_of(pool, policy, requests) if is_contended else {}
        owners = {each.owner for each in requests}
        dues = plain = dues_of(pool, policy, demands, owners, promoting=False)
        short = plainly_short = self._short(plain)
        if self._promote(requests, plain.passed_over):
            dues = dues_of(pool, policy, demands, owners, promoting=True)
            short = self._short(dues)
        for each in requests:
            due = dues.counts.get(each, math.inf)
            is_over = due < self._held(each) and (short or self._headroom(each) < 0)
            each.due = int(due) if is_over else None
            if each in short or each in plainly_short:
                each.short_since = min(each.short_since, now)
            elif each.passed_over_since == math.inf:
                each.end_waiting()
            if each.reserved and now >= each.reserved_until:
                self._lapse(each)
            elif each not in short and not each.is_preempting:
                each.unreserve()
        # A promotion is only a turn. Were it to preempt, two classes could take turns at that.
        self._preempter.serve(plainly_short, plain.by_class)
        self._reserve([r for r in short if self._is_overdue(r) and not self._is_at_max(r)])
        self._recall(requests, short)
        for each in requests:
            each.reason = each.objection or why_waiting(
                pool, each, self._is_at_max, is_short=each in short
            )
            each.has_no_node = each.ask.is_vm and each.outstanding > slots_for(pool, each)

    def _short(self, dues: Dues) -> dict[Request, int]:
        """How many leases each lacks, for those that lack any, the oldest first."""
        return {
            each: missing
            for each in sorted(dues.counts, key=lambda each: (each.born_at, each.owner))
            if (missing := min(each.outstanding, dues.counts[each] - self._held(each))) > 0
        }

    def _promote(self, requests: Collection[Request], passed_over: list[Request]) -> bool:
        """Gives a turn at coming first to one that can have nothing otherwise, if none has it."""
        policy, now = self._member.policy, self._clock.now
        patience_s, waiting = PASSED_OVER_BEATS * self._clock.heartbeat_s, set(passed_over)
        for each in requests:
            name = each.ask.need.service_class
            is_waiting = each in waiting and not self._held(each) and policy.classes[name].share
            each.passed_over_since = min(each.passed_over_since, now) if is_waiting else math.inf
            if each.promoted_until is not None and self._held(each):
                turn_s = patience_s * policy.part.get(name, 0.0)
                each.promoted_until = min(each.promoted_until, now + turn_s)
            if each not in waiting or now >= (each.promoted_until or 0):
                each.promoted_until = None
        if any(each.promoted_until for each in requests):
            return True
        rested = (each for each in passed_over if now >= each.reserved_until)
        first = min(rested, key=lambda each: each.passed_over_since, default=None)
        if first is None or now - first.passed_over_since < patience_s:
            return False
        first.promoted_until = math.inf
        return True

    def _held(self, request: Request) -> int:
        return self._pool.count_of(request.owner)

    def _headroom(self, request: Request) -> float:
        name, pool = request.ask.need.service_class, self._pool
        return headroom(self._member.policy, name, pool.total, pool.used)

    def _is_overdue(self, request: Request) -> bool:
        """A job with inputs may be short by choice, while it waits for a node that has them."""
        patience_s = HOLDING_OUT_BEATS * self._clock.heartbeat_s if request.ask.backlog else 0.0
        return request.short_since + patience_s < self._clock.now

    def _is_at_max(self, request: Request) -> bool:
        return self._headroom(request) < request.at_once * request.ask.need.size.millicores

    def _lapse(self, request: Request) -> None:
        if not request.is_preempting:
            request.reserved_until = self._clock.now + self._term_s(request)
            request.reservations, request.promoted_until = request.reservations + 1, None
        request.unreserve()

    def _term_s(self, request: Request) -> float:
        return RESERVE_BEATS * self._clock.heartbeat_s * 2.0 ** min(request.reservations, 20)

    def _reserve(self, short: list[Request]) -> None:
        pool, now = self._pool, self._clock.now
        count = sum(len(each.reserved) for each in short)
        for request in [each for each in short if now >= each.reserved_until or each.reserved][
            :RESERVATIONS_MAX
        ]:
            if request.reserved and all(node.is_open for node in request.reserved):
                continue
            if not request.reserved and 2 * count >= len(pool.nodes):
                return
            need = request.ask.need
            allowed = placing.allowed_nodes(pool, need)
            if not need.together:  # Of thousands, the emptiest among some will do.
                start = self._rng.randrange(len(allowed) + 1)
                allowed = allowed[start:] + allowed[:start]
            suitable = (
                (node, slots)
                for node in allowed
                if request.may_use(node)
                and (slots := need.size.times_in(node.stock.supply.capacity))
            )
            if need.together:
                nodes = list(dict.fromkeys(placing.pack(dict(suitable), request.outstanding)))
            else:
                nodes = self._emptiest(request, dict(itertools.islice(suitable, _COMPARED_MAX)))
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
            held = self._pool.owned.get(request.owner, {})
            request.recalled = tuple(held if request.objection else recalled.get(request.owner, ()))
