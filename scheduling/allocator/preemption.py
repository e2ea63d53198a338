"""Gets a request its fair share when others hold the resources. The mildest step comes first.

1. Owners above their share are told how many leases to keep, and release the rest between tasks.
2. Nodes are *reserved* for the request and emptied in the same way, so that a large request isn't
   starved by small ones that would take each gap as it opens.
3. A request that fits only if it comes first is *promoted* to the front of the queue for a while.
4. For a class that has `preempt_after`, leases of classes above their share are preempted.

A request is *short* while it holds fewer leases than its fair share. `Reclaimer` takes the first
three steps, and `Preemptor` the last.
"""

import itertools
import math
import random
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from rackbank.banking.past_use import with_past_use
from rackbank.policy.classes import ancestry
from rackbank.scheduling.allocator import drf
from rackbank.scheduling.allocator.classes import AllocatorClasses
from rackbank.scheduling.allocator.holders import LeaseHolders
from rackbank.scheduling.allocator.lease_tracker import EvictionTracker
from rackbank.scheduling.allocator.pool import NodePool, PoolNode, pack
from rackbank.scheduling.allocator.reasons import pending_reason
from rackbank.scheduling.allocator.requests import LeaseRequest
from rackbank.scheduling.allocator.victims import VictimChoice
from rackbank.scheduling.environment import SchedulerClock
from rackbank.scheduling.resources import ResourceCounter

COOLDOWN_HEARTBEATS = 60
"""A class that has lost a lease preempts nothing for this long."""
CLEARING_HEARTBEATS = 5
"""Nodes on which leases are preempted stay reserved this long beyond the grace period."""

PASSED_OVER_HEARTBEATS = 30
"""A request that has been passed over for this long is promoted."""
LOCALITY_WAIT_HEARTBEATS = 10
RESERVATIONS_MAX = 16
_COMPARED_MAX = 64
"""How many nodes are compared to find the emptiest."""
RESERVE_HEARTBEATS = 60
"""A reservation may wait on work that never ends, so it expires after this long. The next is made
after an equal pause, and both times double with each expiry."""


@dataclass(eq=False)
class Preemptor:
    """Evicts leases of classes that are above their fair share.

    Three rules stop two classes from preempting each other in a loop: a request must have been
    short for all of `preempt_after`, no victim is taken below its own share, and a class that has
    lost a lease preempts nothing for a while.
    """

    clock: SchedulerClock
    classes: AllocatorClasses
    pool: NodePool
    evictions: EvictionTracker
    lost_at: dict[str, float] = field(default_factory=dict)
    """When each class last had a lease preempted, if that was within the cooldown."""

    def preempt_for(
        self, short: Mapping[LeaseRequest, int], fair: ResourceCounter, kept: ResourceCounter
    ) -> None:
        """`short` says how many leases each request lacks. `fair` has each class's share, and
        `kept` what it can't be made to give up."""
        self.evictions.resend()
        since = self.clock.after(-COOLDOWN_HEARTBEATS)
        self.lost_at = {name: at for name, at in self.lost_at.items() if at >= since}
        if not (overdue := [request for request in short if self._may_preempt(request)]):
            return
        expected = ResourceCounter(self.pool.used_by_class)  # Once all evictions are over.
        for entry in self.evictions.pending:
            drf.charge(expected, entry.lease.service_class, entry.lease.size.times(-1))
        for request in (each for each in short if each.is_preempting):
            resources = request.resources
            drf.charge(expected, resources.service_class, resources.size.times(short[request]))
        for request in overdue:
            resources, name = request.resources, request.resources.service_class
            lack = fair[name].minus(expected[name])
            count = min(short[request], math.ceil(lack.millicores / resources.size.millicores))
            if count <= 0:
                continue  # Its class holds its share, and jobs of one class never preempt.
            count = request.outstanding if resources.together else count
            while True:  # If it can't have them all, choose again, so that nothing dies in vain.
                choice = VictimChoice(self.classes.tree, self.pool, request, kept, expected)
                gained = choice.choose(count)
                if gained in (0, count) or resources.together:
                    break
                count = gained
            if (victims := choice.victims) and gained == count:
                expected = choice.expected
                drf.charge(expected, name, resources.size.times(count))
                for entry in victims:
                    self.lost_at[entry.lease.service_class] = self.clock.now
                    self.evictions.evict(entry)
                clearing_s = CLEARING_HEARTBEATS * self.clock.heartbeat_s
                reserve_s = self.classes.tree.jobs.grace + clearing_s
                request.reserve(choice.nodes, self.clock.now + reserve_s)
                request.is_preempting = True

    def _may_preempt(self, request: LeaseRequest) -> bool:
        name = request.resources.service_class
        return (
            (wait_s := self.classes.tree.preempt_after(name)) is not None
            and not (request.is_preempting or request.latest.is_framework)
            and self.clock.now - request.below_share_since >= wait_s
            and name not in self.lost_at
        )


@dataclass(eq=False)
class Reclaimer:
    """Compares each request with its fair share on every tick, and acts for the short ones."""

    clock: SchedulerClock
    classes: AllocatorClasses
    rng: random.Random
    pool: NodePool
    preemptor: Preemptor
    _contested: set[str] = field(default_factory=set)
    """The classes whose `max` holds back a short request."""
    _fair_counts: Mapping[LeaseRequest, int] = field(default_factory=dict)

    def review(self, requests: Collection[LeaseRequest]) -> None:
        """Updates each request's fair share, reservation, recalls and reason for waiting."""
        pool, policy, now = self.pool, self.classes.tree, self.clock.now
        is_contended = bool(policy.capped) or any(each.outstanding for each in requests)
        demands = drf.demands_of(pool, policy, requests) if is_contended else {}
        owners = {each.owner for each in requests}
        shares = unpromoted = drf.fair_shares(pool, policy, demands, owners, promoting=False)
        short = short_unpromoted = self._short(unpromoted)
        if self._promote(requests, unpromoted.passed_over):
            shares = drf.fair_shares(pool, policy, demands, owners, promoting=True)
            short = self._short(shares)
        for each in requests:
            share = shares.counts.get(each, math.inf)
            is_over = share < len(each.leases) and (short or self.headroom(each) < 0)
            each.fair_share = int(share) if is_over else None
            if each in short or each in short_unpromoted:
                each.below_share_since = min(each.below_share_since, now)
            elif each.passed_over_since == math.inf:
                each.end_waiting()
            if each.reserved and now >= each.reserved_until:
                self._expire_reservation(each)
            elif each not in short and not each.is_preempting:
                each.unreserve()
        # Promotions don't count here, or two classes could preempt each other in turn.
        fair = unpromoted.by_class
        kept = self._shares_kept(fair, demands, owners) if short_unpromoted else fair
        self.preemptor.preempt_for(short_unpromoted, fair, kept)
        self._reserve([r for r in short if self._is_overdue(r) and not self._full_classes(r)])
        self._recall(requests, short)
        self._contested = {name for each in short for name in self._full_classes(each)}
        self._fair_counts = shares.counts if self._contested else {}
        holders, spent = LeaseHolders(pool, requests), self.classes.spent
        for each in requests:
            full = (
                self._full_classes(each) or self._yielded_classes(each) if each.outstanding else []
            )
            reason = pending_reason(each, holders, full, spent, is_short=each in short)
            each.reason, avoid = each.denial or reason, each.latest.avoid
            each.has_no_node = each.latest.is_vm and each.outstanding > drf.slots_for(pool, each)
            is_stuck = avoid and drf.slots_for(pool, each) < each.next_grant_count
            each.needs_avoided = avoid if is_stuck else ()

    def _shares_kept(
        self, fair: ResourceCounter, demands: drf.Demands, owners: Collection[str]
    ) -> ResourceCounter:
        """The shares as if no allowance had run out, since the end of one must kill nothing."""
        if not self.classes.spent:
            return fair
        tree = with_past_use(self.classes.tree, self.classes.tree.factors, self.classes.spent)
        before = drf.fair_shares(self.pool, tree, demands, owners, promoting=False).by_class
        return ResourceCounter({name: max(fair[name], before[name]) for name in fair})

    def _short(self, shares: drf.FairShares) -> dict[LeaseRequest, int]:
        """The requests that are short, the oldest first, and how many leases each lacks."""
        return {
            each: missing
            for each in sorted(shares.counts, key=lambda each: (each.created_at, each.owner))
            if (missing := min(each.outstanding, shares.counts[each] - len(each.leases))) > 0
        }

    def _promote(self, requests: Collection[LeaseRequest], passed_over: list[LeaseRequest]) -> bool:
        """Promotes at most one passed-over request at a time. Returns whether one is promoted."""
        policy, now = self.classes.tree, self.clock.now
        wait_s, waiting = PASSED_OVER_HEARTBEATS * self.clock.heartbeat_s, set(passed_over)
        for each in requests:
            name = each.resources.service_class
            is_waiting = each in waiting and not each.leases and policy.classes[name].share
            each.passed_over_since = min(each.passed_over_since, now) if is_waiting else math.inf
            if each.promoted_until is not None and each.leases:
                promotion_s = wait_s * policy.relative_share.get(name, 0.0)
                each.promoted_until = min(each.promoted_until, now + promotion_s)
            if each not in waiting or now >= (each.promoted_until or 0):
                each.promoted_until = None
        if any(each.promoted_until for each in requests):
            return True
        eligible = (each for each in passed_over if now >= each.reserved_until)
        first = min(eligible, key=lambda each: each.passed_over_since, default=None)
        if first is None or now - first.passed_over_since < wait_s:
            return False
        first.promoted_until = math.inf
        return True

    def headroom(self, request: LeaseRequest) -> float:
        """The millicores that a request's class may still lease under its `max`."""
        name, pool = request.resources.service_class, self.pool
        return drf.cpu_headroom(self.classes.tree, name, pool.total, pool.used_by_class)

    def grantable(self, request: LeaseRequest) -> float:
        """`headroom`, unless that is being saved up for a larger lease that a sibling is due."""
        return 0.0 if self._yielded_classes(request) else self.headroom(request)

    def _is_overdue(self, request: LeaseRequest) -> bool:
        """A job with inputs may be short by choice, while it waits for a node that has them."""
        heartbeats = LOCALITY_WAIT_HEARTBEATS if request.latest.backlog_serial else 0
        return request.below_share_since + heartbeats * self.clock.heartbeat_s < self.clock.now

    def _full_classes(self, request: LeaseRequest) -> list[str]:
        """The classes whose `max` leaves no room for a request's next grant, the lowest first."""
        name, pool = request.resources.service_class, self.pool
        needed = request.next_grant_count * request.resources.size.millicores
        left = drf.headrooms(self.classes.tree, name, pool.total, pool.used_by_class)
        return [each for each, millicores in left.items() if millicores < needed]

    def _yielded_classes(self, request: LeaseRequest) -> list[str]:
        """The classes whose room under `max` a request that has its share must leave to others."""
        if not self._contested or len(request.leases) < self._fair_counts.get(request, 0):
            return []
        return [n for n in ancestry(request.resources.service_class) if n in self._contested]

    def _expire_reservation(self, request: LeaseRequest) -> None:
        if not request.is_preempting:
            request.reserved_until, request.promoted_until = self._reservation_end(request), None
            request.expired_reservations += 1
        request.unreserve()

    def _reservation_end(self, request: LeaseRequest) -> float:
        return self.clock.after(RESERVE_HEARTBEATS * 2 ** min(request.expired_reservations, 20))

    def _reserve(self, short: list[LeaseRequest]) -> None:
        """Reserves nodes for the oldest requests, until half of the cluster is reserved."""
        count = sum(len(each.reserved) for each in short)
        eligible = [r for r in short if r.reserved or self.clock.now >= r.reserved_until]
        for request in eligible[:RESERVATIONS_MAX]:
            if request.reserved and all(node.is_open for node in request.reserved):
                continue
            if not request.reserved and 2 * count >= len(self.pool.nodes):
                return
            nodes = self._nodes_to_reserve(request)
            request.reserve(nodes, self._reservation_end(request) if nodes else 0.0)
            count += len(nodes)

    def _nodes_to_reserve(self, request: LeaseRequest) -> list[PoolNode]:
        """Enough nodes for a gang, or else the emptiest node."""
        nodes, slots = self.pool.allowed_nodes(request.resources), request.slots_if_empty

        def fullness(node: PoolNode) -> tuple[bool, float, str]:
            is_own = any(entry.lease.owner == request.owner for entry in node.leases.values())
            return is_own, node.used.dominant_share(node.spec.capacity), node.name

        if request.resources.together:
            room = {node: slots(node) for node in nodes}
            return list(dict.fromkeys(pack(room, request.outstanding)))
        start = self.rng.randrange(len(nodes) + 1)  # Among thousands, a sample will do.
        sample = itertools.islice(filter(slots, nodes[start:] + nodes[:start]), _COMPARED_MAX)
        ranked = sorted(sample, key=fullness)
        # After each expiry, try the next emptiest, since the first may never empty.
        return [ranked[request.expired_reservations % len(ranked)]] if ranked else []

    def _recall(self, requests: Iterable[LeaseRequest], short: Iterable[LeaseRequest]) -> None:
        """Asks for leases back: those on reserved or closed nodes, and all of a denied owner's."""
        recalled: dict[str, list[str]] = {}
        reserved = [(node, r.owner) for r in short if not r.is_preempting for node in r.reserved]
        closed = [(node, "") for node in self.pool.nodes.values() if node.heartbeat.closed_reason]
        for node, exempt_owner in reserved + closed:
            for entry in node.leases.values():
                if entry.lease.owner != exempt_owner:
                    recalled.setdefault(entry.lease.owner, []).append(entry.lease.id)
        for request in requests:
            leases = request.leases if request.denial else recalled.get(request.owner, ())
            request.recalled = tuple(leases)
