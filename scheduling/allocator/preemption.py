"""Takes leases from classes above their fair share, for a class that has `preempt_after`.

Three things keep two classes from taking from each other in a loop: a class must have been short
for all of that time, no victim is brought below its own share, and a class that has lost a lease
takes none for a while.

Gets a request its fair share when others hold it. There are three steps, the mildest first.

1. Owners above their share are told how many leases to keep, and give the rest back between tasks.
2. If that isn't enough, nodes are held for the request and cleared the same way. So a large request
   isn't starved by small ones that would take each gap as it opens.
3. Where the policy asks for it, leases of classes above their share are preempted.

Why a request waits, in words for its user.
"""

import itertools
import math
import random
from collections.abc import Callable, Collection, Iterable, Mapping

from rackbank.common.errors import listed, quoted
from rackbank.scheduling.allocator import node_selection
from rackbank.scheduling.allocator.drf import (
    FairShares,
    cpu_headroom,
    demands_of,
    fair_shares,
    slots_for,
)
from rackbank.scheduling.allocator.lease_tracker import EvictionTracker
from rackbank.scheduling.allocator.pool import NodePool, PoolLease, PoolNode
from rackbank.scheduling.allocator.requests import LeaseRequest, spec_matches
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.resources import NO_RESOURCES, Resources

COOLDOWN_HEARTBEATS = 60
CLEARING_HEARTBEATS = 5
"""Beyond the grace period, for as long as the nodes are held."""

PASSED_OVER_HEARTBEATS = 30
LOCALITY_WAIT_HEARTBEATS = 10
RESERVATIONS_MAX = 16
_COMPARED_MAX = 64
RESERVE_HEARTBEATS = 60
"""A reservation may wait on work that never ends. So it lapses after this long and rests for as
long again, and each one after that is twice as long."""


class Preemptor:
    def __init__(
        self, clock: SchedulerClock, outbox: SchedulerOutbox, member: MemberView, pool: NodePool
    ) -> None:
        self._clock, self._member, self._pool = clock, member, pool
        self._lost_at: dict[str, float] = {}
        self._evictions = EvictionTracker(outbox, pool)

    def preempt_for(self, short: Mapping[LeaseRequest, int], due: Mapping[str, Resources]) -> None:
        """`short` says how many leases each request lacks."""
        pool = self._pool
        self._evictions.resend()
        patient = [request for request in short if self._has_waited(request)]
        if not patient:
            return
        kept = dict(pool.used_by_class)
        for part in self._evictions.pending:
            kept[part.lease.service_class] = kept[part.lease.service_class].minus(part.lease.size)
        for request in (each for each in short if each.is_preempting):
            self._promise(kept, request, short[request])
        for request in patient:
            need = request.latest.resources
            lack = due[need.service_class].minus(kept.get(need.service_class, NO_RESOURCES))
            count = min(short[request], math.ceil(lack.millicores / need.size.millicores))
            if count <= 0:
                continue  # Its own class holds its share, and gives that back only between tasks.
            count = request.outstanding if need.together else count
            after = dict(kept)
            gains, victims = self._choose(request, count, due, after)
            if victims and (sum(gains.values()) >= count or not need.together):
                kept = after
                self._promise(kept, request, sum(gains.values()))
                self._evict(victims)
                seconds = (
                    self._member.policy.jobs.grace + CLEARING_HEARTBEATS * self._clock.heartbeat_s
                )
                request.reserve(list(gains), self._clock.now + seconds)
                request.is_preempting = True

    def _has_waited(self, request: LeaseRequest) -> bool:
        clock, name = self._clock, request.latest.resources.service_class
        patience_s = self._member.policy.preempt_after(name)
        return (
            patience_s is not None
            and not (request.is_preempting or request.latest.is_framework)
            and clock.now - request.below_share_since >= patience_s
            and clock.now - self._lost_at.get(name, -math.inf)
            > COOLDOWN_HEARTBEATS * clock.heartbeat_s
        )

    @staticmethod
    def _promise(kept: dict[str, Resources], request: LeaseRequest, count: int) -> None:
        need = request.latest.resources
        kept[need.service_class] = kept.get(need.service_class, NO_RESOURCES).plus(
            need.size.times(count)
        )

    def _choose(
        self,
        request: LeaseRequest,
        count: int,
        due: Mapping[str, Resources],
        kept: dict[str, Resources],
    ) -> tuple[dict[PoolNode, int], list[PoolLease]]:
        """The youngest leases go first, as they have the least work to lose."""
        need, total = request.latest.resources, self._pool.total

        def can_spare(part: PoolLease) -> bool:
            name = part.lease.service_class
            left = kept[name].minus(part.lease.size).dominant_share(total)
            return name != need.service_class and left >= due.get(
                name, NO_RESOURCES
            ).dominant_share(total)

        nodes = [n for n in node_selection.allowed_nodes(self._pool, need) if request.may_use(n)]
        nodes.sort(key=lambda n: -max((part.since for part in n.leases.values()), default=math.inf))
        gains: dict[PoolNode, int] = {}
        victims: list[PoolLease] = []
        for node in nodes:
            if count <= 0:
                break
            free, slots = node.free, need.size.count_in(node.free)
            tried: list[PoolLease] = []
            for part in sorted(node.leases.values(), key=lambda part: -part.since):
                if (
                    slots < count
                    and part.state == "held"
                    and not (part.is_evicted or part.lease.is_vm)
                    and can_spare(part)
                ):
                    name, size = part.lease.service_class, part.lease.size
                    free, kept[name] = free.plus(size), kept[name].minus(size)
                    tried.append(part)
                    if need.size.count_in(free) > slots:
                        slots, victims, tried = need.size.count_in(free), victims + tried, []
            for part in tried:  # These would have made no more room.
                kept[part.lease.service_class] = kept[part.lease.service_class].plus(
                    part.lease.size
                )
            if slots:
                gains[node], count = slots, count - slots
        return gains, victims

    def _evict(self, victims: list[PoolLease]) -> None:
        for part in victims:
            self._lost_at[part.lease.service_class] = self._clock.now
            self._evictions.evict(part)


class Reclaimer:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rng: random.Random,
        pool: NodePool,
    ) -> None:
        self._clock, self._member, self._rng, self._pool = clock, member, rng, pool
        self._preempter = Preemptor(clock, outbox, member, pool)

    def review(self, requests: Collection[LeaseRequest]) -> None:
        """Sets each request's due, recalled leases, reserved nodes and reason for waiting."""
        pool, policy, now = self._pool, self._member.policy, self._clock.now
        is_contended = bool(policy.capped) or any(each.outstanding for each in requests)
        demands = demands_of(pool, policy, requests) if is_contended else {}
        owners = {each.owner for each in requests}
        dues = plain = fair_shares(pool, policy, demands, owners, promoting=False)
        short = plainly_short = self._short(plain)
        if self._promote(requests, plain.passed_over):
            dues = fair_shares(pool, policy, demands, owners, promoting=True)
            short = self._short(dues)
        for each in requests:
            due = dues.counts.get(each, math.inf)
            is_over = due < self._held(each) and (short or self._headroom(each) < 0)
            each.fair_share = int(due) if is_over else None
            if each in short or each in plainly_short:
                each.below_share_since = min(each.below_share_since, now)
            elif each.passed_over_since == math.inf:
                each.end_waiting()
            if each.reserved and now >= each.reserved_until:
                self._lapse(each)
            elif each not in short and not each.is_preempting:
                each.unreserve()
        # A promotion is only a turn. Were it to preempt, two classes could take turns at that.
        self._preempter.preempt_for(plainly_short, plain.by_class)
        self._reserve([r for r in short if self._is_overdue(r) and not self._is_at_max(r)])
        self._recall(requests, short)
        for each in requests:
            each.reason = each.denial or pending_reason(
                pool, each, self._is_at_max, is_short=each in short
            )
            each.has_no_node = each.latest.is_vm and each.outstanding > slots_for(pool, each)

    def _short(self, dues: FairShares) -> dict[LeaseRequest, int]:
        """How many leases each lacks, for those that lack any, the oldest first."""
        return {
            each: missing
            for each in sorted(dues.counts, key=lambda each: (each.created_at, each.owner))
            if (missing := min(each.outstanding, dues.counts[each] - self._held(each))) > 0
        }

    def _promote(self, requests: Collection[LeaseRequest], passed_over: list[LeaseRequest]) -> bool:
        """Gives a turn at coming first to one that can have nothing otherwise, if none has it."""
        policy, now = self._member.policy, self._clock.now
        patience_s, waiting = PASSED_OVER_HEARTBEATS * self._clock.heartbeat_s, set(passed_over)
        for each in requests:
            name = each.latest.resources.service_class
            is_waiting = each in waiting and not self._held(each) and policy.classes[name].share
            each.passed_over_since = min(each.passed_over_since, now) if is_waiting else math.inf
            if each.promoted_until is not None and self._held(each):
                turn_s = patience_s * policy.relative_share.get(name, 0.0)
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

    def _held(self, request: LeaseRequest) -> int:
        return self._pool.lease_count(request.owner)

    def _headroom(self, request: LeaseRequest) -> float:
        name, pool = request.latest.resources.service_class, self._pool
        return cpu_headroom(self._member.policy, name, pool.total, pool.used_by_class)

    def _is_overdue(self, request: LeaseRequest) -> bool:
        """A job with inputs may be short by choice, while it waits for a node that has them."""
        patience_s = (
            LOCALITY_WAIT_HEARTBEATS * self._clock.heartbeat_s
            if request.latest.backlog_serial
            else 0.0
        )
        return request.below_share_since + patience_s < self._clock.now

    def _is_at_max(self, request: LeaseRequest) -> bool:
        return (
            self._headroom(request)
            < request.next_grant_count * request.latest.resources.size.millicores
        )

    def _lapse(self, request: LeaseRequest) -> None:
        if not request.is_preempting:
            request.reserved_until = self._clock.now + self._term_s(request)
            request.expired_reservations, request.promoted_until = (
                request.expired_reservations + 1,
                None,
            )
        request.unreserve()

    def _term_s(self, request: LeaseRequest) -> float:
        return (
            RESERVE_HEARTBEATS
            * self._clock.heartbeat_s
            * 2.0 ** min(request.expired_reservations, 20)
        )

    def _reserve(self, short: list[LeaseRequest]) -> None:
        pool, now = self._pool, self._clock.now
        count = sum(len(each.reserved) for each in short)
        for request in [each for each in short if now >= each.reserved_until or each.reserved][
            :RESERVATIONS_MAX
        ]:
            if request.reserved and all(node.is_open for node in request.reserved):
                continue
            if not request.reserved and 2 * count >= len(pool.nodes):
                return
            need = request.latest.resources
            allowed = node_selection.allowed_nodes(pool, need)
            if not need.together:  # Of thousands, the emptiest among some will do.
                start = self._rng.randrange(len(allowed) + 1)
                allowed = allowed[start:] + allowed[:start]
            suitable = (
                (node, slots)
                for node in allowed
                if request.may_use(node)
                and (slots := need.size.count_in(node.heartbeat.spec.capacity))
            )
            if need.together:
                nodes = list(
                    dict.fromkeys(node_selection.pack(dict(suitable), request.outstanding))
                )
            else:
                nodes = self._emptiest(request, dict(itertools.islice(suitable, _COMPARED_MAX)))
            request.reserve(nodes, now + self._term_s(request) if nodes else 0.0)
            count += len(nodes)

    def _emptiest(self, request: LeaseRequest, nodes: Iterable[PoolNode]) -> list[PoolNode]:
        """Or after a lapse the next emptiest, and so on, as the first may never clear."""

        def fullness(node: PoolNode) -> tuple[bool, float, str]:
            is_own = any(part.lease.owner == request.owner for part in node.leases.values())
            return is_own, node.used.dominant_share(node.heartbeat.spec.capacity), node.name

        ranked = sorted(nodes, key=fullness)
        return [ranked[request.expired_reservations % len(ranked)]] if ranked else []

    def _recall(self, requests: Iterable[LeaseRequest], short: Iterable[LeaseRequest]) -> None:
        recalled: dict[str, list[str]] = {}
        for request in short:
            for node in () if request.is_preempting else request.reserved:
                for part in node.leases.values():
                    if part.lease.owner != request.owner:
                        recalled.setdefault(part.lease.owner, []).append(part.lease.id)
        for node in (each for each in self._pool.nodes.values() if each.heartbeat.closed_reason):
            for part in node.leases.values():
                recalled.setdefault(part.lease.owner, []).append(part.lease.id)
        for request in requests:
            held = self._pool.by_owner.get(request.owner, {})
            request.recalled = tuple(held if request.denial else recalled.get(request.owner, ()))


def pending_reason(
    pool: NodePool,
    request: LeaseRequest,
    is_at_max: Callable[[LeaseRequest], bool],
    *,
    is_short: bool,
) -> str:
    need, held = request.latest.resources, pool.lease_count(request.owner)
    if not request.outstanding:
        inputs = "1 input" if request.staging == 1 else f"{request.staging:,} inputs"
        return f"{inputs} must first be staged" if request.staging else ""
    count = request.next_grant_count
    wanted = f"{count:,} leases of {need.size} at once" if count > 1 else str(need.size)
    if is_at_max(request):
        return f"class {quoted(need.service_class)} is at its max"
    slots = slots_for(pool, request)
    if slots < count and request.declined_until:
        return "it has declined every node that suits it"
    if slots < count:
        return f"no open node can hold {wanted}{_closed_nodes(pool, request)}"
    if slots <= held:
        return "it has every node that suits it"
    if request.reserved:
        how = "leases are being preempted on" if request.is_preempting else "work has to end on"
        return f"it needs {wanted}, for which {how} {listed([n.name for n in request.reserved])}"
    if request.latest.backlog_serial and node_selection.fits_anywhere(pool, need.size):
        return "it is holding out for nodes that have its inputs"
    if is_short:
        return f"it needs {wanted}, for which other work has to end"
    if held:
        return "the cluster is full, and it has its fair share"
    return "the cluster is full, and others are ahead of it"


def _closed_nodes(pool: NodePool, request: LeaseRequest) -> str:
    need = request.latest.resources
    closures = [
        f"{node.name}: {'it is silent' if node.is_silent else node.heartbeat.closed_reason}"
        for node in node_selection.allowed_nodes(pool, need)
        if not node.is_open
        and need.size.fits(node.heartbeat.spec.capacity)
        and spec_matches(node.heartbeat.spec, need.labels, request.latest.user.uid)
    ]
    return f" ({listed(closures)[:1000]})" if closures else ""
