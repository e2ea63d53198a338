"""Hands out what is free, in fair order, to requests and frameworks alike.

It starts knowing nothing, and is told all within a beat or two by nodes, owners and holders.
"""

import math
import random
from collections.abc import Iterator
from typing import assert_never

from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.allocator import node_selection
from rackbank.scheduling.allocator.drf import DrfQueue, cpu_headroom
from rackbank.scheduling.allocator.handlers import RootHandlers, WarmUp
from rackbank.scheduling.allocator.lease_tracker import LeaseTracker, OfferTracker
from rackbank.scheduling.allocator.pool import NodePool, PoolNode
from rackbank.scheduling.allocator.preemption import Reclaimer
from rackbank.scheduling.allocator.requests import LeaseRequest
from rackbank.scheduling.environment import (
    TIMER_SLACK_S,
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.events import PlacementSolved
from rackbank.scheduling.jobs.messages import JobSync
from rackbank.scheduling.leases import messages as leases_messages
from rackbank.scheduling.links import ToAllocator
from rackbank.scheduling.placement.placer import Placer
from rackbank.scheduling.resources import MEMORY_MIN, Resources
from rackbank.scheduling.staging.messages import CacheReport, InputBacklog
from rackbank.scheduling.staging.planner import CacheChoice
from rackbank.scheduling.vms.messages import VmChanged, VmSync

OWNER_TIMEOUT_HEARTBEATS = 8
HEARTBEATS_PER_S_MAX = 1000
"""Nodes report less often in a large cluster, so that the root hears no more than this."""
PASS_S_PER_REQUEST = 50e-6
"""Each pass looks at every waiting request, so many of them make passes rarer."""
LEASES_PER_PASS = 500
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
        self.pool = pool = NodePool()
        self._requests: dict[str, LeaseRequest] = {}
        self._waiting: dict[LeaseRequest, None] = {}
        self._to_tell: dict[LeaseRequest, None] = {}
        self._bookings = LeaseTracker(clock, outbox, member, rng, pool, self._requests, self._tell)
        self._offers = OfferTracker(clock, member, pool, self._bookings)
        self._reclaimer = Reclaimer(clock, outbox, member, rng, pool)
        self.placer = Placer(clock, outbox, member, rng, pool, choose_cache)
        self._settling = WarmUp(clock, member, pool)
        self.handlers = RootHandlers(
            clock, outbox, member, permissions, rng, pool, self._settling, self.placer.catalog
        )
        self._next_pass_at = -math.inf
        self.wake_at = math.inf

    def on_message(self, address: str, message: ToAllocator) -> None:
        match message:
            case leases_messages.ShortHeartbeat():
                self._bookings.on_short_heartbeat(message)
            case leases_messages.NodeHeartbeat():
                self._on_stock(address, message)
            case leases_messages.AllocateRequest():
                self._on_ask(address, message)
            case leases_messages.WithdrawRequest():
                self._on_withdraw(message)
            case leases_messages.OfferResponse():
                if request := self._requests.get(message.owner):
                    self._offers.on_response(request, message)
                    self._tell(request)
            case InputBacklog():
                request = self._requests.get(message.owner)
                if request and request.latest.epoch == message.epoch:
                    self.placer.on_backlog(request, message)
            case CacheReport():
                self.placer.catalog.on_cache_report(address, message)
            case JobSync():
                self.handlers.job_directory.on_sync(message)
                return
            case VmSync():
                self.handlers.vm_directory.on_sync(message)
                return
            case VmChanged():
                self.handlers.vm_directory.on_changed(message.vm)
                return
            case _:
                assert_never(message)
        self._outbox.defer(self.allocate)

    def on_solved(self, solved: PlacementSolved) -> None:
        self.placer.on_solved(solved)
        self._next_pass_at = -math.inf
        self.allocate()

    def tick(self) -> None:
        self._bookings.tick()
        self.placer.tick()
        self.handlers.vm_directory.tick()
        self._settling.tick()
        for request in list(self._requests.values()):
            if (
                self._clock.now - request.heard_at
                > OWNER_TIMEOUT_HEARTBEATS * self._clock.heartbeat_s
            ):
                self._forget(request)
                continue
            self._offers.expire(request)
            self._vet(request)
        self.allocate()
        if self._settling.is_warm() and self._requests:
            before = [
                (each, each.fair_share, each.recalled, each.reason)
                for each in self._requests.values()
            ]
            self._reclaimer.review(self._requests.values())
            for request, *told in before:
                if told != [request.fair_share, request.recalled, request.reason]:
                    self._tell(request)

    def allocate(self) -> None:
        clock, pool = self._clock, self.pool
        self.wake_at = math.inf
        if not ((self._waiting or self.placer.may_move_tasks) and self._settling.is_warm()):
            self.placer.end_pass()
            return
        if clock.now + TIMER_SLACK_S < self._next_pass_at:
            self.wake_at = self._next_pass_at
            return
        self._next_pass_at = clock.now + PASS_S_PER_REQUEST * (len(self._waiting) - 1)
        self._waiting = {
            each: None for each in self._waiting if each.latest.more or each.latest.resizes
        }
        if not self.placer.prepare(self._waiting):
            self.wake_at = self.placer.wake_at
        elif pool.has_room and not self._serve_in_order():
            self.wake_at = self._next_pass_at = max(self._next_pass_at, clock.now + _RESUME_S)
        else:
            self.placer.end_pass()
            self.wake_at = self.placer.wake_at
        for request in self._waiting:
            if request.latest.resizes:
                self._resize(request)

    def _serve_in_order(self) -> bool:
        """Whether it got to the end."""
        pool, policy = self.pool, self._member.policy
        waiting = (r for r in self._waiting if r.latest.resources.service_class in policy.leaves)
        bids = (request.queue_entry for request in waiting if request.outstanding)
        queue = DrfQueue(policy, pool.total, pool.used_by_class, pool.used_by_owner, bids)
        nodes_for: dict[LeaseRequest, Iterator[PoolNode]] = {}
        hopeless: set[Resources] = set()
        left = LEASES_PER_PASS
        while left > 0 and pool.has_room and (bid := queue.first()):
            request = self._requests[bid.owner]
            if request.latest.resources.size in hopeless and not request.reserved:
                queue.served(bid, wants_more=False)
                continue
            if request not in nodes_for:
                nodes_for[request] = node_selection.candidate_nodes(pool, request)
            served = self._serve(request, nodes_for[request])
            queue.served(bid, wants_more=served > 0 and request.outstanding > 0)
            left -= served
            if not served and not node_selection.fits_anywhere(pool, request.latest.resources.size):
                hopeless.add(request.latest.resources.size)
        return left > 0

    def _serve(self, request: LeaseRequest, candidates: Iterator[PoolNode]) -> int:
        pool, need = self.pool, request.latest.resources
        allowed = cpu_headroom(
            self._member.policy, need.service_class, pool.total, pool.used_by_class
        )
        if need.size.millicores * request.next_grant_count > allowed:
            return 0
        given = None
        if request.latest.backlog_serial:
            planned = self.placer.next_for(request)
            nodes, given = ([planned[0]], planned[1]) if planned else ([], None)
        elif need.together:
            nodes = node_selection.gang_nodes(pool, request)
        else:
            node = next(candidates, None)
            nodes = [node] if node and self.placer.take_spare_slot() else []
        for node in nodes:
            if request.latest.is_framework:
                self._offers.make(request, node, allowed)
                self._tell(request)
            else:
                self._bookings.create(
                    request, node, self._bookings.new_lease(request, node, need.size, given)
                )
        if nodes and not (request.is_preempting and request.outstanding):
            request.end_waiting()
        return len(nodes)

    def _resize(self, request: LeaseRequest) -> None:
        """A lease grows only into what no waiting request could use."""
        pool, policy = self.pool, self._member.policy
        for lease_id, size in request.latest.resizes.items():
            part = pool.by_owner.get(request.owner, {}).get(lease_id)
            if not part or part.state != "held" or size == part.lease.size or request.denial:
                continue
            node, growth = pool.nodes[part.lease.node], size.minus(part.lease.size)
            allowed = cpu_headroom(policy, part.lease.service_class, pool.total, pool.used_by_class)
            has_room = growth.fits(node.free) and growth.millicores <= allowed
            if size.memory >= MEMORY_MIN and (
                max(growth) <= 0 or (has_room and node.accepts_leases and not node.reserved_for)
            ):
                self._bookings.resize(request, node, part, size)

    def _on_stock(self, address: str, stock: leases_messages.NodeHeartbeat) -> None:
        self._bookings.on_heartbeat(stock)
        pace_s = max(self._clock.heartbeat_s, len(self.pool.nodes) // HEARTBEATS_PER_S_MAX)
        relist = (
            self.handlers.job_directory.sync.serial_of(stock.member.name) != stock.job_sync_serial
        )
        recount = (
            self.handlers.vm_directory.sync.serial_of(stock.member.name) != stock.vm_sync_serial
        )
        if relist or recount or pace_s != stock.interval_s:
            self._outbox.send(address, leases_messages.HeartbeatResponse(pace_s, relist, recount))

    def _on_ask(self, address: str, ask: leases_messages.AllocateRequest) -> None:
        now, request = self._clock.now, self._requests.get(ask.owner)
        if min(ask.resources.size) <= 0 or (request and ask.epoch < request.latest.epoch):
            return
        if request and ask.epoch > request.latest.epoch:
            self._forget(request)
        if (request := self._requests.get(ask.owner)) is None:
            request = self._requests[ask.owner] = LeaseRequest(
                self.pool, ask, address, now - ask.age_s, now
            )
            for part in self.pool.by_owner.get(ask.owner, {}).values():
                if part.state == "booking":
                    request.creating.add(part.lease.id)
                else:
                    request.unseen[part.lease.id] = part.lease
            request.unsent = list(request.unseen.values())
            self._vet(request)
            self._tell(request)
        request.latest, request.address, request.heard_at = ask, address, now
        self._waiting[request] = None
        for lease_id in ask.seen:
            request.unseen.pop(lease_id, None)
        if ask.repeat:
            request.unsent = list(request.unseen.values())
            self._tell(request)
        for offer in list(request.offers.values())[ask.more :]:
            self._offers.rescind(request, offer)

    def _on_withdraw(self, withdraw: leases_messages.WithdrawRequest) -> None:
        owner, request = withdraw.owner, self._requests.get(withdraw.owner)
        if request and withdraw.epoch >= request.latest.epoch:
            self._forget(request)
            for part in self.pool.by_owner.get(owner, {}).values():  # It may not know of them all.
                release = leases_messages.ReleaseLease(part.lease.id, owner, withdraw.epoch)
                self._outbox.send(part.lease.address, release)

    def _vet(self, request: LeaseRequest) -> None:
        ask = request.latest
        request.denial = self._permissions.denial(ask.user, ask.resources.service_class)

    def _forget(self, request: LeaseRequest) -> None:
        for offer in list(request.offers.values()):
            self._offers.rescind(request, offer)
        request.unreserve()
        self.placer.forget(request)
        del self._requests[request.owner]
        self._waiting.pop(request, None)
        self._to_tell.pop(request, None)

    def _tell(self, request: LeaseRequest) -> None:
        self._to_tell[request] = None
        self._outbox.defer(self._send_verdicts)

    def _send_verdicts(self) -> None:
        requests, self._to_tell = self._to_tell, {}
        for each in requests:
            if each.latest.resources.together and each.creating:
                continue
            verdict = each.next_response(
                settled=self._settling.is_warm(), lacks_backlog=self.placer.lacks_backlog(each)
            )
            self._outbox.send(each.address, verdict)
