"""Offers, as in Mesos: a framework is shown all that is free on a node, and takes what it likes.

An offer counts towards the framework's share, and is nobody else's until it is answered or expires.
"""

from dataclasses import replace

from rackbank.scheduling.allocator.bookings import Bookings
from rackbank.scheduling.allocator.pool import Node, Part, Pool
from rackbank.scheduling.allocator.requests import Request
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
)
from rackbank.scheduling.resources import MEMORY_MIN, NOTHING, Size
from rackbank.scheduling.wire.leases import Choose, Offer


class Offers:
    def __init__(
        self, clock: SchedulerClock, member: MemberView, pool: Pool, bookings: Bookings
    ) -> None:
        self._clock, self._member, self._pool, self._bookings = clock, member, pool, bookings

    def make(self, request: Request, node: Node, millicores_max: float) -> None:
        size = Size(int(min(node.free.millicores, millicores_max)), node.free.memory)
        lease = self._bookings.new_lease(request, node, size)
        self._pool.add(node, Part(lease, "offered", self._clock.now))
        labels = node.stock.supply.labels
        request.offers[lease.id] = Offer(lease.id, node.name, node.location, labels, size)

    def on_choice(self, request: Request, choice: Choose) -> None:
        if (offer := request.offers.get(choice.offer)) is None:
            if choice.sizes:
                request.refused.append(choice.offer)
            return
        part = self.rescind(request, offer, choice.refuse_s)
        taken = NOTHING
        for size in choice.sizes:
            taken = taken.plus(size)
        if not taken.fits(offer.size) or any(size.memory < MEMORY_MIN for size in choice.sizes):
            request.refused.append(offer.id)
            return
        for index, size in enumerate(choice.sizes):
            lease = replace(part.lease, id=f"{offer.id}-{index}", size=size)
            self._bookings.book(request, self._pool.nodes[offer.node], lease)

    def expire(self, request: Request) -> None:
        now, timeout_s = self._clock.now, self._member.policy.jobs.offer_timeout
        request.filters = {node: until for node, until in request.filters.items() if until > now}
        for offer in list(request.offers.values()):
            if now - self._pool.owned[request.owner][offer.id].since >= timeout_s:
                # Or a framework that has hung would be offered the same again at once.
                self.rescind(request, offer, timeout_s)

    def rescind(self, request: Request, offer: Offer, refuse_s: float = 0.0) -> Part:
        node = self._pool.nodes[offer.node]
        self._bookings.drop(node, part := node.parts[offer.id])
        if refuse_s:
            request.filters[node.name] = self._clock.now + refuse_s
        return part
