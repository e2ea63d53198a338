"""Tracks leases, offers and evictions from the allocator's side, and keeps the pool up to date.

The nodes have the last word. A lease counts as held only once its node's heartbeat lists it, and
is dropped when a heartbeat no longer does.
"""

import itertools
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from rackbank.scheduling.allocator.pool import NodePool, PoolLease, PoolNode
from rackbank.scheduling.allocator.requests import LeaseRequest
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.leases import messages
from rackbank.scheduling.leases.messages import CreateLease, EvictLease, Lease, Offer
from rackbank.scheduling.resources import MEMORY_MIN, Resources, total_of
from rackbank.scheduling.rpc import new_id

REFUSALS_MAX, REFUSED_HEARTBEATS = 3, 30
CREATE_TIMEOUT_HEARTBEATS = 2
MISSED_HEARTBEATS_MAX = 3
FORGET_S = 86400.0
"""A silent node is remembered this long, so a request that only it could hold is still admitted."""


@dataclass(eq=False)
class LeaseTracker:
    """Asks nodes to create and resize leases, and reconciles the pool with their heartbeats."""

    clock: SchedulerClock
    outbox: SchedulerOutbox
    member: MemberView
    rng: random.Random
    pool: NodePool
    requests: Mapping[str, LeaseRequest]
    on_change: Callable[[LeaseRequest], None]
    """Called when a request's owner needs a response."""

    def __post_init__(self) -> None:
        prefix = new_id(self.rng, 8)
        self._ids = (f"{prefix}-{serial}" for serial in itertools.count(1))
        self._unanswered: dict[PoolLease, PoolNode] = {}

    def new_lease(
        self, request: LeaseRequest, node: PoolNode, size: Resources, number: int | None = None
    ) -> Lease:
        """`number` is that of the input that the lease is placed for."""
        owner, name, is_vm = request.owner, request.resources.service_class, request.latest.is_vm
        return Lease(next(self._ids), owner, name, size, node.name, node.address, number, is_vm)

    def create(self, request: LeaseRequest, node: PoolNode, lease: Lease) -> None:
        entry = PoolLease(lease, "creating", self.clock.now)
        self.pool.add(node, entry)
        self._unanswered[entry] = node
        request.creating.add(lease.id)
        self._send(request, lease, resize=False)

    def resize(self, request: LeaseRequest, entry: PoolLease, size: Resources) -> None:
        """Until the node answers, the lease is charged the greater of its old and new sizes."""
        node, lease = self.pool.nodes[entry.lease.node], entry.lease
        self.pool.change(node, entry, replace(lease, size=Resources(*map(max, size, lease.size))))
        entry.state, entry.since, self._unanswered[entry] = "resizing", self.clock.now, node
        self._send(request, replace(lease, size=size), resize=True)

    def on_heartbeat(self, heartbeat: messages.NodeHeartbeat) -> None:
        pool, now = self.pool, self.clock.now
        node = pool.on_heartbeat(heartbeat, now)
        held = {lease.id: lease for lease in heartbeat.leases if lease.node == node.name}
        for entry in list(node.leases.values()):
            lease = held.pop(entry.lease.id, None)
            is_answered = entry.lease.id in heartbeat.answered
            if entry.state == "offered" or (entry.state == "resizing" and not is_answered):
                continue
            if lease:
                is_same = (lease.size, lease.address) == (entry.lease.size, entry.lease.address)
                if entry.state != "held" or not is_same:
                    self._confirm(node, entry, lease)
            elif entry.state != "creating":
                self.drop(node, entry)
            elif is_answered:
                self._count_refusal(node, entry)
                self._on_refused(node, entry)
        for lease in held.values():
            if lease.id not in pool.by_owner.get(lease.owner, ()):
                pool.add(node, entry := PoolLease(lease, "creating", now))
                self._confirm(node, entry, lease)

    def on_short_heartbeat(self, heartbeat: messages.ShortHeartbeat) -> None:
        """Confirms and drops known leases. Anything else waits for the next full heartbeat."""
        if (node := self.pool.nodes.get(heartbeat.node)) is None:
            return
        for lease_id, entry in list(node.leases.items()):
            if lease_id in heartbeat.leases:
                if entry.state == "creating":
                    self._confirm(node, entry, entry.lease)
            elif entry.state == "held":
                self.drop(node, entry)
            elif entry.state == "creating" and lease_id in heartbeat.answered:
                self._count_refusal(node, entry)
                self._on_refused(node, entry)

    def tick(self) -> None:
        for entry, node in list(self._unanswered.items()):
            if self.clock.has_passed(CREATE_TIMEOUT_HEARTBEATS, entry.since):
                self._on_refused(node, entry)
        now, lost_after = self.clock.now, self.member.policy.jobs.lost_after
        for node in list(self.pool.nodes.values()):
            silence_s = now - node.last_heartbeat_at
            if silence_s <= MISSED_HEARTBEATS_MAX * node.heartbeat.interval_s:
                continue
            if not node.is_silent:
                node.is_silent = True
                self.pool.reindex(node)
            for entry in list(node.leases.values()) if silence_s > lost_after else ():
                self.drop(node, entry)
            if silence_s > FORGET_S:
                self.pool.forget(node)

    def drop(self, node: PoolNode, entry: PoolLease) -> None:
        self.pool.remove(node, entry)
        self._unanswered.pop(entry, None)
        if request := self.requests.get(entry.lease.owner):
            request.unseen.pop(entry.lease.id, None)
            request.offers.pop(entry.lease.id, None)
            request.creating.discard(entry.lease.id)
            if entry.state != "held":
                self.on_change(request)

    def _send(self, request: LeaseRequest, lease: Lease, *, resize: bool) -> None:
        message = CreateLease(lease, request.latest.user, request.latest.lifetime_s, resize)
        self.outbox.send(lease.address, message)

    def _confirm(self, node: PoolNode, entry: PoolLease, lease: Lease) -> None:
        if lease is not entry.lease:
            confirmed = replace(entry.lease, size=lease.size, address=lease.address)
            self.pool.change(node, entry, confirmed)
        is_new, entry.state = entry.state == "creating", "held"
        self._unanswered.pop(entry, None)
        if is_new and (request := self.requests.get(lease.owner)):
            request.creating.discard(lease.id)
            request.refusals.pop(node.name, None)
            request.unseen[lease.id] = lease
            request.unsent.append(lease)
            self.on_change(request)

    def _count_refusal(self, node: PoolNode, entry: PoolLease) -> None:
        """A node that goes on refusing, as one with an older policy does, is left out for a while.

        Otherwise its room would count towards the owner's fair share, and be reserved for it.
        """
        if request := self.requests.get(entry.lease.owner):
            request.refusals[node.name] += node.accepts_leases  # Once for all of one pass's leases.
            if request.refusals[node.name] >= REFUSALS_MAX:
                request.declined_until[node.name] = self.clock.after(REFUSED_HEARTBEATS)

    def _on_refused(self, node: PoolNode, entry: PoolLease) -> None:
        node.backoff_until = self.clock.after(1)
        self.pool.reindex(node)
        if entry.state == "resizing":  # The node's next heartbeat gives the true size.
            entry.state = "held"
            del self._unanswered[entry]
            return
        if (request := self.requests.get(entry.lease.owner)) and request.latest.is_framework:
            request.refused.append(entry.lease.id.rpartition("-")[0])
        self.drop(node, entry)


@dataclass(eq=False)
class OfferTracker:
    """Makes offers, as in Mesos: a framework is shown all that is free on a node, and chooses.

    An offer counts towards the framework's share. Nobody else can have the offered resources until
    the offer is answered or expires.
    """

    clock: SchedulerClock
    member: MemberView
    pool: NodePool
    tracker: LeaseTracker

    def make(self, request: LeaseRequest, node: PoolNode, millicores_max: float) -> None:
        size = Resources(int(min(node.free.millicores, millicores_max)), node.free.memory)
        lease = self.tracker.new_lease(request, node, size)
        self.pool.add(node, PoolLease(lease, "offered", self.clock.now))
        request.offers[lease.id] = Offer(lease.id, node.name, node.location, node.spec.labels, size)

    def on_response(self, request: LeaseRequest, response: messages.OfferResponse) -> None:
        if (offer := request.offers.get(response.offer)) is None:
            if response.sizes:
                request.refused.append(response.offer)
            return
        entry = self.rescind(request, offer, response.refuse_s)
        is_too_small = any(size.memory < MEMORY_MIN for size in response.sizes)
        if is_too_small or not total_of(response.sizes).fits(offer.size):
            request.refused.append(offer.id)
            return
        for index, size in enumerate(response.sizes):
            lease = replace(entry.lease, id=f"{offer.id}-{index}", size=size)
            self.tracker.create(request, self.pool.nodes[offer.node], lease)

    def expire(self, request: LeaseRequest) -> None:
        now, timeout_s = self.clock.now, self.member.policy.jobs.offer_timeout
        request.declined_until = {n: at for n, at in request.declined_until.items() if at > now}
        for offer in list(request.offers.values()):
            if now - request.leases[offer.id].since >= timeout_s:
                # Count it as declined, or a hung framework would get the same offer again at once.
                self.rescind(request, offer, timeout_s)

    def rescind(self, request: LeaseRequest, offer: Offer, refuse_s: float = 0.0) -> PoolLease:
        node = self.pool.nodes[offer.node]
        self.tracker.drop(node, entry := node.leases[offer.id])
        if refuse_s:
            request.declined_until[node.name] = self.clock.now + refuse_s
        return entry


@dataclass(eq=False)
class EvictionTracker:
    """The leases that nodes have been told to preempt, for fairness or for a better placement."""

    outbox: SchedulerOutbox
    pool: NodePool
    pending: list[PoolLease] = field(default_factory=list)

    def evict(self, entry: PoolLease) -> None:
        entry.is_evicted = True
        self.pending.append(entry)
        self.outbox.send(entry.lease.address, EvictLease(entry.lease.id))

    def resend(self) -> None:
        """Repeats each pending eviction, since a message may be lost or an agent may restart."""
        owned = self.pool.by_owner
        self.pending = [p for p in self.pending if p.lease.id in owned.get(p.lease.owner, ())]
        for entry in self.pending:
            self.outbox.send(entry.lease.address, EvictLease(entry.lease.id))
