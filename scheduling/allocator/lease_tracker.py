"""Keeps the pool in step with the nodes, which have the last word on what is booked.

Offers, as in Mesos: a framework is shown all that is free on a node, and takes what it likes.

An offer counts towards the framework's share, and is nobody else's until it is answered or expires.

Leases that have been told to go, for fairness or for a better placement.
"""

import itertools
import random
from collections.abc import Callable, Mapping
from dataclasses import replace

from rackbank.scheduling.allocator.pool import NodePool, PoolLease, PoolNode
from rackbank.scheduling.allocator.requests import LeaseRequest
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.leases.messages import (
    CreateLease,
    EvictLease,
    Lease,
    NodeHeartbeat,
    Offer,
    OfferResponse,
    ShortHeartbeat,
)
from rackbank.scheduling.resources import MEMORY_MIN, NO_RESOURCES, Resources
from rackbank.scheduling.rpc import new_id

CREATE_TIMEOUT_HEARTBEATS = 2
MISSED_HEARTBEATS_MAX = 3
FORGET_S = 86400.0
"""Until then a silent node may come back, and a request that only it could hold is admitted."""


class LeaseTracker:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rng: random.Random,
        pool: NodePool,
        requests: Mapping[str, LeaseRequest],
        tell: Callable[[LeaseRequest], None],
    ) -> None:
        self._clock, self._outbox, self._member, self._pool = clock, outbox, member, pool
        self._requests, self._tell = requests, tell
        self._prefix, self._serials = new_id(rng, 8), itertools.count(1)
        self._unanswered: dict[PoolLease, PoolNode] = {}

    def new_lease(
        self, request: LeaseRequest, node: PoolNode, size: Resources, given: int | None = None
    ) -> Lease:
        lease_id, name = (
            f"{self._prefix}-{next(self._serials)}",
            request.latest.resources.service_class,
        )
        where = node.name, node.address
        return Lease(lease_id, request.owner, name, size, *where, given, request.latest.is_vm)

    def create(self, request: LeaseRequest, node: PoolNode, lease: Lease) -> None:
        part = PoolLease(lease, "booking", self._clock.now)
        self._pool.add(node, part)
        self._unanswered[part] = node
        request.creating.add(lease.id)
        self._outbox.send(
            lease.address, CreateLease(lease, request.latest.user, request.latest.lifetime_s)
        )

    def resize(
        self, request: LeaseRequest, node: PoolNode, part: PoolLease, size: Resources
    ) -> None:
        lease, ask = replace(part.lease, size=size), request.latest
        self._pool.change(
            node, part, replace(lease, size=Resources(*map(max, size, part.lease.size)))
        )
        part.state, part.since, self._unanswered[part] = "resizing", self._clock.now, node
        self._outbox.send(lease.address, CreateLease(lease, ask.user, ask.lifetime_s, resize=True))

    def on_heartbeat(self, stock: NodeHeartbeat) -> None:
        pool, now = self._pool, self._clock.now
        node = pool.on_heartbeat(stock, now)
        held = {lease.id: lease for lease in stock.leases if lease.node == node.name}
        for part in list(node.leases.values()):
            lease, is_answered = held.pop(part.lease.id, None), part.lease.id in stock.answered
            if part.state == "offered" or (part.state == "resizing" and not is_answered):
                continue
            if lease:
                if (
                    part.state != "held"
                    or lease.size != part.lease.size
                    or lease.address != part.lease.address
                ):
                    self._confirm(node, part, lease)
            elif part.state != "booking":
                self.drop(node, part)
            elif is_answered:
                self._refuse(node, part)
        for lease in held.values():
            if lease.id not in pool.by_owner.get(lease.owner, ()):
                pool.add(node, part := PoolLease(lease, "booking", now))
                self._confirm(node, part, lease)

    def on_short_heartbeat(self, turnover: ShortHeartbeat) -> None:
        """Whatever else it shows waits for the node's next stock."""
        if (node := self._pool.nodes.get(turnover.node)) is None:
            return
        for lease_id, part in list(node.leases.items()):
            if lease_id in turnover.leases:
                if part.state == "booking":
                    self._confirm(node, part, part.lease)
            elif part.state == "held":
                self.drop(node, part)
            elif part.state == "booking" and lease_id in turnover.answered:
                self._refuse(node, part)

    def tick(self) -> None:
        pool, now = self._pool, self._clock.now
        for part, node in list(self._unanswered.items()):
            if now - part.since > CREATE_TIMEOUT_HEARTBEATS * self._clock.heartbeat_s:
                self._refuse(node, part)
        lost_after = self._member.policy.jobs.lost_after
        for node in [
            n
            for n in pool.nodes.values()
            if now - n.last_heartbeat_at > MISSED_HEARTBEATS_MAX * n.heartbeat.interval_s
        ]:
            if not node.is_silent:
                node.is_silent = True
                pool.reindex(node)
            for part in (
                list(node.leases.values()) if now - node.last_heartbeat_at > lost_after else ()
            ):
                self.drop(node, part)
            if now - node.last_heartbeat_at > FORGET_S:
                pool.forget(node)

    def drop(self, node: PoolNode, part: PoolLease) -> None:
        self._pool.remove(node, part)
        self._unanswered.pop(part, None)
        if request := self._requests.get(part.lease.owner):
            request.unseen.pop(part.lease.id, None)
            request.offers.pop(part.lease.id, None)
            request.creating.discard(part.lease.id)
            if part.state != "held":
                self._tell(request)

    def _confirm(self, node: PoolNode, part: PoolLease, lease: Lease) -> None:
        if lease is not part.lease:
            self._pool.change(
                node, part, replace(part.lease, size=lease.size, address=lease.address)
            )
        was_booking, part.state = part.state == "booking", "held"
        self._unanswered.pop(part, None)
        if was_booking and (request := self._requests.get(lease.owner)):
            request.creating.discard(lease.id)
            request.unseen[lease.id] = lease
            request.unsent.append(lease)
            self._tell(request)

    def _refuse(self, node: PoolNode, part: PoolLease) -> None:
        node.backoff_until = self._clock.now + self._clock.heartbeat_s
        self._pool.reindex(node)
        if part.state == "resizing":  # The node's next stock gives the true size.
            part.state = "held"
            del self._unanswered[part]
            return
        if (request := self._requests.get(part.lease.owner)) and request.latest.is_framework:
            request.refused.append(part.lease.id.rpartition("-")[0])
        self.drop(node, part)


class OfferTracker:
    def __init__(
        self, clock: SchedulerClock, member: MemberView, pool: NodePool, bookings: LeaseTracker
    ) -> None:
        self._clock, self._member, self._pool, self._bookings = clock, member, pool, bookings

    def make(self, request: LeaseRequest, node: PoolNode, millicores_max: float) -> None:
        size = Resources(int(min(node.free.millicores, millicores_max)), node.free.memory)
        lease = self._bookings.new_lease(request, node, size)
        self._pool.add(node, PoolLease(lease, "offered", self._clock.now))
        labels = node.heartbeat.spec.labels
        request.offers[lease.id] = Offer(lease.id, node.name, node.location, labels, size)

    def on_response(self, request: LeaseRequest, choice: OfferResponse) -> None:
        if (offer := request.offers.get(choice.offer)) is None:
            if choice.sizes:
                request.refused.append(choice.offer)
            return
        part = self.rescind(request, offer, choice.refuse_s)
        taken = NO_RESOURCES
        for size in choice.sizes:
            taken = taken.plus(size)
        if not taken.fits(offer.size) or any(size.memory < MEMORY_MIN for size in choice.sizes):
            request.refused.append(offer.id)
            return
        for index, size in enumerate(choice.sizes):
            lease = replace(part.lease, id=f"{offer.id}-{index}", size=size)
            self._bookings.create(request, self._pool.nodes[offer.node], lease)

    def expire(self, request: LeaseRequest) -> None:
        now, timeout_s = self._clock.now, self._member.policy.jobs.offer_timeout
        request.declined_until = {
            node: until for node, until in request.declined_until.items() if until > now
        }
        for offer in list(request.offers.values()):
            if now - self._pool.by_owner[request.owner][offer.id].since >= timeout_s:
                # Or a framework that has hung would be offered the same again at once.
                self.rescind(request, offer, timeout_s)

    def rescind(self, request: LeaseRequest, offer: Offer, refuse_s: float = 0.0) -> PoolLease:
        node = self._pool.nodes[offer.node]
        self._bookings.drop(node, part := node.leases[offer.id])
        if refuse_s:
            request.declined_until[node.name] = self._clock.now + refuse_s
        return part


class EvictionTracker:
    def __init__(self, outbox: SchedulerOutbox, pool: NodePool) -> None:
        self._outbox, self._pool = outbox, pool
        self.pending: list[PoolLease] = []

    def evict(self, part: PoolLease) -> None:
        part.is_evicted = True
        self.pending.append(part)
        self._outbox.send(part.lease.address, EvictLease(part.lease.id))

    def resend(self) -> None:
        """For those that haven't gone, as the word may be lost, or the node's agent restart."""
        owned = self._pool.by_owner
        self.pending = [p for p in self.pending if p.lease.id in owned.get(p.lease.owner, ())]
        for part in self.pending:
            self._outbox.send(part.lease.address, EvictLease(part.lease.id))
