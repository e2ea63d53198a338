"""Hands out what is free, in fair order, to requests and frameworks alike.

It starts knowing nothing, and is told all within a beat or two by nodes, owners and holders.
"""

import math
import random
from collections.abc import Iterator
from typing import assert_never

from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.allocator import placing
from rackbank.scheduling.allocator.answering import Answers
from rackbank.scheduling.allocator.bookings import Bookings
from rackbank.scheduling.allocator.fair.fairness import Queue, headroom
from rackbank.scheduling.allocator.fair.reclaiming import Reclaimer
from rackbank.scheduling.allocator.offering import Offers
from rackbank.scheduling.allocator.pool import Node, Pool
from rackbank.scheduling.allocator.requests import Request
from rackbank.scheduling.allocator.settling import Settling
from rackbank.scheduling.environment import (
    TIMER_SLACK_S,
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.events import Solved
from rackbank.scheduling.placement.placer import Placer
from rackbank.scheduling.resources import MEMORY_MIN, Size
from rackbank.scheduling.staging.planning import CacheChoice
from rackbank.scheduling.wire import data, jobs, leases, vms
from rackbank.scheduling.wire.links import ToAllocator

OWNER_SILENT_BEATS = 8
STOCKS_PER_S = 1000
"""Nodes report less often in a large cluster, so that the root hears no more than this."""
PASS_S_PER_REQUEST = 50e-6
"""Each pass looks at every waiting request, so many of them make passes rarer."""
BOOKINGS_PER_PASS = 500
"""So that the root's reports and grants are never held up for long."""
_RESUME_S = 0.001


class Allocator:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        permissions: AccessControl,
        rng: random.Random,
        choose_cache: CacheChoice,
    ) -> None:
        self._clock, self._outbox, self._member = clock, outbox, member
        self._permissions = permissions
        self.pool = pool = Pool()
        self._requests: dict[str, Request] = {}
        self._waiting: dict[Request, None] = {}
        self._to_tell: dict[Request, None] = {}
        self._bookings = Bookings(clock, outbox, member, rng, pool, self._requests, self._tell)
        self._offers = Offers(clock, member, pool, self._bookings)
        self._reclaimer = Reclaimer(clock, outbox, member, rng, pool)
        self.placer = Placer(clock, outbox, member, rng, pool, choose_cache)
        self._settling = Settling(clock, member, pool)
        self.answers = Answers(
            clock, outbox, member, permissions, rng, pool, self._settling, self.placer.catalogue
        )
        self._next_pass_at = -math.inf
        self.wake_at = math.inf

    def on_message(self, address: str, message: ToAllocator) -> None:
        match message:
            case leases.Turnover():
                self._bookings.on_turnover(message)
            case leases.Stock():
                self._on_stock(address, message)
            case leases.Ask():
                self._on_ask(address, message)
            case leases.Withdraw():
                self._on_withdraw(message)
            case leases.Choose():
                if request := self._requests.get(message.owner):
                    self._offers.on_choice(request, message)
                    self._tell(request)
            case data.Backlog():
                request = self._requests.get(message.owner)
                if request and request.ask.epoch == message.epoch:
                    self.placer.on_backlog(request, message)
            case data.Advert():
                self.placer.catalogue.on_advert(address, message)
            case jobs.Listing():
                self.answers.job_directory.on_listing(message)
                return
            case vms.Census():
                self.answers.vm_directory.on_census(message)
                return
            case vms.Rumour():
                self.answers.vm_directory.on_rumour(message.vm)
                return
            case _:
                assert_never(message)
        self._outbox.defer(self.allocate)

    def on_solved(self, solved: Solved) -> None:
        self.placer.on_solved(solved)
        self._next_pass_at = -math.inf
        self.allocate()

    def tick(self) -> None:
        self._bookings.tick()
        self.placer.tick()
        self.answers.vm_directory.tick()
        self._settling.tick()
        for request in list(self._requests.values()):
            if self._clock.now - request.heard_at > OWNER_SILENT_BEATS * self._clock.heartbeat_s:
                self._forget(request)
                continue
            self._offers.expire(request)
            self._vet(request)
        self.allocate()
        if self._settling.is_settled() and self._requests:
            before = [
                (each, each.due, each.recalled, each.reason) for each in self._requests.values()
            ]
            self._reclaimer.review(self._requests.values())
            for request, *told in before:
                if told != [request.due, request.recalled, request.reason]:
                    self._tell(request)

    def allocate(self) -> None:
        clock, pool = self._clock, self.pool
        self.wake_at = math.inf
        if not ((self._waiting or self.placer.may_move_tasks) and self._settling.is_settled()):
            self.placer.end_pass()
            return
        if clock.now + TIMER_SLACK_S < self._next_pass_at:
            self.wake_at = self._next_pass_at
            return
        self._next_pass_at = clock.now + PASS_S_PER_REQUEST * (len(self._waiting) - 1)
        self._waiting = {each: None for each in self._waiting if each.ask.more or each.ask.resizes}
        if not self.placer.prepare(self._waiting):
            self.wake_at = self.placer.wake_at
        elif pool.has_room and not self._serve_in_order():
            self.wake_at = self._next_pass_at = max(self._next_pass_at, clock.now + _RESUME_S)
        else:
            self.placer.end_pass()
            self.wake_at = self.placer.wake_at
        for request in self._waiting:
            if request.ask.resizes:
                self._resize(request)

    def _serve_in_order(self) -> bool:
        """Whether it got to the end."""
        pool, policy = self.pool, self._member.policy
        waiting = (r for r in self._waiting if r.ask.need.service_class in policy.leaves)
        bids = (request.bid for request in waiting if request.outstanding)
        queue = Queue(policy, pool.total, pool.used, pool.owned_size, bids)
        nodes_for: dict[Request, Iterator[Node]] = {}
        hopeless: set[Size] = set()
        left = BOOKINGS_PER_PASS
        while left > 0 and pool.has_room and (bid := queue.first()):
            request = self._requests[bid.owner]
            if request.ask.need.size in hopeless and not request.reserved:
                queue.served(bid, wants_more=False)
                continue
            if request not in nodes_for:
                nodes_for[request] = placing.one_by_one(pool, request)
            served = self._serve(request, nodes_for[request])
            queue.served(bid, wants_more=served > 0 and request.outstanding > 0)
            left -= served
            if not served and not placing.fits_anywhere(pool, request.ask.need.size):
                hopeless.add(request.ask.need.size)
        return left > 0

    def _serve(self, request: Request, candidates: Iterator[Node]) -> int:
        pool, need = self.pool, request.ask.need
        allowed = headroom(self._member.policy, need.service_class, pool.total, pool.used)
        if need.size.millicores * request.at_once > allowed:
            return 0
        given = None
        if request.ask.backlog:
            planned = self.placer.next_for(request)
            nodes, given = ([planned[0]], planned[1]) if planned else ([], None)
        elif need.together:
            nodes = placing.all_at_once(pool, request)
        else:
            node = next(candidates, None)
            nodes = [node] if node and self.placer.spares_one() else []
        for node in nodes:
            if request.ask.is_framework:
                self._offers.make(request, node, allowed)
                self._tell(request)
            else:
                self._bookings.book(
                    request, node, self._bookings.new_lease(request, node, need.size, given)
                )
        if nodes and not (request.is_preempting and request.outstanding):
            request.end_waiting()
        return len(nodes)

    def _resize(self, request: Request) -> None:
        """A lease grows only into what no waiting request could use."""
        pool, policy = self.pool, self._member.policy
        for lease_id, size in request.ask.resizes.items():
            part = pool.owned.get(request.owner, {}).get(lease_id)
            if not part or part.state != "held" or size == part.lease.size or request.objection:
                continue
            node, growth = pool.nodes[part.lease.node], size.minus(part.lease.size)
            allowed = headroom(policy, part.lease.service_class, pool.total, pool.used)
            has_room = growth.fits(node.free) and growth.millicores <= allowed
            if size.memory >= MEMORY_MIN and (
                max(growth) <= 0 or (has_room and node.takes_bookings and not node.reserved_for)
            ):
                self._bookings.resize(request, node, part, size)

    def _on_stock(self, address: str, stock: leases.Stock) -> None:
        self._bookings.on_stock(stock)
        pace_s = max(self._clock.heartbeat_s, len(self.pool.nodes) // STOCKS_PER_S)
        relist = self.answers.job_directory.sync.serial_of(stock.card.name) != stock.listed
        recount = self.answers.vm_directory.sync.serial_of(stock.card.name) != stock.counted
        if relist or recount or pace_s != stock.pace_s:
            self._outbox.send(address, leases.Guidance(pace_s, relist, recount))

    def _on_ask(self, address: str, ask: leases.Ask) -> None:
        now, request = self._clock.now, self._requests.get(ask.owner)
        if min(ask.need.size) <= 0 or (request and ask.epoch < request.ask.epoch):
            return
        if request and ask.epoch > request.ask.epoch:
            self._forget(request)
        if (request := self._requests.get(ask.owner)) is None:
            request = self._requests[ask.owner] = Request(
                self.pool, ask, address, now - ask.age_s, now
            )
            for part in self.pool.owned.get(ask.owner, {}).values():
                if part.state == "booking":
                    request.booking.add(part.lease.id)
                else:
                    request.unseen[part.lease.id] = part.lease
            request.untold = list(request.unseen.values())
            self._vet(request)
            self._tell(request)
        request.ask, request.address, request.heard_at = ask, address, now
        self._waiting[request] = None
        for lease_id in ask.seen:
            request.unseen.pop(lease_id, None)
        if ask.repeat:
            request.untold = list(request.unseen.values())
            self._tell(request)
        for offer in list(request.offers.values())[ask.more :]:
            self._offers.rescind(request, offer)

    def _on_withdraw(self, withdraw: leases.Withdraw) -> None:
        owner, request = withdraw.owner, self._requests.get(withdraw.owner)
        if request and withdraw.epoch >= request.ask.epoch:
            self._forget(request)
            for part in self.pool.owned.get(owner, {}).values():  # It may not know of them all.
                release = leases.Release(part.lease.id, owner, withdraw.epoch)
                self._outbox.send(part.lease.address, release)

    def _vet(self, request: Request) -> None:
        ask = request.ask
        request.objection = self._permissions.denial(ask.user, ask.need.service_class)

    def _forget(self, request: Request) -> None:
        for offer in list(request.offers.values()):
            self._offers.rescind(request, offer)
        request.unreserve()
        self.placer.forget(request)
        del self._requests[request.owner]
        self._waiting.pop(request, None)
        self._to_tell.pop(request, None)

    def _tell(self, request: Request) -> None:
        self._to_tell[request] = None
        self._outbox.defer(self._send_verdicts)

    def _send_verdicts(self) -> None:
        requests, self._to_tell = self._to_tell, {}
        for each in requests:
            if each.ask.need.together and each.booking:
                continue
            verdict = each.next_verdict(
                settled=self._settling.is_settled(), lacks_backlog=self.placer.lacks_backlog(each)
            )
            self._outbox.send(each.address, verdict)
