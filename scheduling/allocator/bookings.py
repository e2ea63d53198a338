"""Keeps the pool in step with the nodes, which have the last word on what is booked."""

import itertools
import random
from collections.abc import Callable, Mapping
from dataclasses import replace

from rackbank.scheduling.allocator.pool import Node, Part, Pool
from rackbank.scheduling.allocator.requests import Request
from rackbank.scheduling.asking import new_id
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.resources import Size
from rackbank.scheduling.wire.leases import Book, Lease, Stock, Turnover

ANSWER_BEATS = 2
SILENT_PACES = 3
FORGET_S = 86400.0
"""Until then a silent node may come back, and a request that only it could hold is admitted."""


class Bookings:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rng: random.Random,
        pool: Pool,
        requests: Mapping[str, Request],
        tell: Callable[[Request], None],
    ) -> None:
        self._clock, self._outbox, self._member, self._pool = clock, outbox, member, pool
        self._requests, self._tell = requests, tell
        self._prefix, self._serials = new_id(rng, 8), itertools.count(1)
        self._unanswered: dict[Part, Node] = {}

    def new_lease(
        self, request: Request, node: Node, size: Size, given: int | None = None
    ) -> Lease:
        lease_id, name = f"{self._prefix}-{next(self._serials)}", request.ask.need.service_class
        where = node.name, node.address
        return Lease(lease_id, request.owner, name, size, *where, given, request.ask.is_vm)

    def book(self, request: Request, node: Node, lease: Lease) -> None:
        part = Part(lease, "booking", self._clock.now)
        self._pool.add(node, part)
        self._unanswered[part] = node
        request.booking.add(lease.id)
        self._outbox.send(lease.address, Book(lease, request.ask.user, request.ask.lifetime_s))

    def resize(self, request: Request, node: Node, part: Part, size: Size) -> None:
        lease, ask = replace(part.lease, size=size), request.ask
        self._pool.change(node, part, replace(lease, size=Size(*map(max, size, part.lease.size))))
        part.state, part.since, self._unanswered[part] = "resizing", self._clock.now, node
        self._outbox.send(lease.address, Book(lease, ask.user, ask.lifetime_s, resize=True))

    def on_stock(self, stock: Stock) -> None:
        pool, now = self._pool, self._clock.now
        node = pool.note(stock, now)
        held = {lease.id: lease for lease in stock.leases if lease.node == node.name}
        for part in list(node.parts.values()):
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
            if lease.id not in pool.owned.get(lease.owner, ()):
                pool.add(node, part := Part(lease, "booking", now))
                self._confirm(node, part, lease)

    def on_turnover(self, turnover: Turnover) -> None:
        """Whatever else it shows waits for the node's next stock."""
        if (node := self._pool.nodes.get(turnover.node)) is None:
            return
        for lease_id, part in list(node.parts.items()):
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
            if now - part.since > ANSWER_BEATS * self._clock.heartbeat_s:
                self._refuse(node, part)
        lost_after = self._member.policy.jobs.lost_after
        for node in [
            n for n in pool.nodes.values() if now - n.heard_at > SILENT_PACES * n.stock.pace_s
        ]:
            if not node.is_silent:
                node.is_silent = True
                pool.refile(node)
            for part in list(node.parts.values()) if now - node.heard_at > lost_after else ():
                self.drop(node, part)
            if now - node.heard_at > FORGET_S:
                pool.forget(node)

    def drop(self, node: Node, part: Part) -> None:
        self._pool.remove(node, part)
        self._unanswered.pop(part, None)
        if request := self._requests.get(part.lease.owner):
            request.unseen.pop(part.lease.id, None)
            request.offers.pop(part.lease.id, None)
            request.booking.discard(part.lease.id)
            if part.state != "held":
                self._tell(request)

    def _confirm(self, node: Node, part: Part, lease: Lease) -> None:
        if lease is not part.lease:
            self._pool.change(
                node, part, replace(part.lease, size=lease.size, address=lease.address)
            )
        was_booking, part.state = part.state == "booking", "held"
        self._unanswered.pop(part, None)
        if was_booking and (request := self._requests.get(lease.owner)):
            request.booking.discard(lease.id)
            request.unseen[lease.id] = lease
            request.untold.append(lease)
            self._tell(request)

    def _refuse(self, node: Node, part: Part) -> None:
        node.shunned_until = self._clock.now + self._clock.heartbeat_s
        self._pool.refile(node)
        if part.state == "resizing":  # The node's next stock gives the true size.
            part.state = "held"
            del self._unanswered[part]
            return
        if (request := self._requests.get(part.lease.owner)) and request.ask.is_framework:
            request.refused.append(part.lease.id.rpartition("-")[0])
        self.drop(node, part)
