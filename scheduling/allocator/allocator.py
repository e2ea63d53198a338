"""The allocator: it hands out the cluster's free resources as leases and offers, in DRF order.

Each member that becomes the root starts a new allocator, which knows nothing. Within a heartbeat
interval or two, the nodes, the owners of leases and the replicas of jobs have told it everything.
A *pass* (`allocate`) serves the waiting requests, and runs whenever something has changed.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import assert_never

from rackbank.policy.access import present_class
from rackbank.scheduling import environment
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.allocator.bad_nodes import BadNodeList
from rackbank.scheduling.allocator.classes import AllocatorClasses
from rackbank.scheduling.allocator.drf import DrfQueue
from rackbank.scheduling.allocator.handlers import RootHandlers, WarmUp
from rackbank.scheduling.allocator.lease_tracker import EvictionTracker, LeaseTracker, OfferTracker
from rackbank.scheduling.allocator.pool import NodePool, PoolNode
from rackbank.scheduling.allocator.preemption import Preemptor, Reclaimer
from rackbank.scheduling.allocator.requests import LeaseRequest
from rackbank.scheduling.departures import Departures
from rackbank.scheduling.events import PlacementSolved
from rackbank.scheduling.jobs.directory import JobDirectory
from rackbank.scheduling.jobs.messages import JobSync
from rackbank.scheduling.jobs.repair import JobRepair
from rackbank.scheduling.leases import messages as leases
from rackbank.scheduling.links import ToAllocator
from rackbank.scheduling.placement.placer import Placer
from rackbank.scheduling.resources import MEMORY_MIN, Resources
from rackbank.scheduling.staging.messages import CacheReport, InputBacklog
from rackbank.scheduling.staging.planner import CacheChoice
from rackbank.scheduling.vms.directory import VmDirectory
from rackbank.scheduling.vms.messages import VmChanged, VmSync

OWNER_TIMEOUT_HEARTBEATS = 8
HEARTBEATS_PER_S_MAX = 1000
"""Nodes report less often in a large cluster, so that the root receives no more than this."""
PASS_S_PER_REQUEST = 50e-6
"""The time between passes, for each waiting request, since a pass looks at all of them."""
LEASES_PER_PASS = 500
"""A pass stops after this many and resumes soon, so that it never holds up banking for long."""
_RESUME_S = 0.001


@dataclass(eq=False)
class Allocator:
    """Receives heartbeats and requests at the root, and runs the passes that grant leases."""

    clock: environment.SchedulerClock
    outbox: environment.SchedulerOutbox
    member: environment.MemberView
    permissions: AccessControl
    rng: random.Random
    choose_cache: CacheChoice

    def __post_init__(self) -> None:
        clock, outbox, member, rng = self.clock, self.outbox, self.member, self.rng
        self.pool = pool = NodePool()
        self._requests = requests = dict[str, LeaseRequest]()
        self._waiting: dict[LeaseRequest, None] = {}
        self._to_answer: dict[LeaseRequest, None] = {}
        self.classes = classes = AllocatorClasses(member, pool, requests)
        self._tracker = LeaseTracker(clock, outbox, member, rng, pool, requests, self._respond_soon)
        self._offers = OfferTracker(clock, member, pool, self._tracker)
        preemptor = Preemptor(clock, classes, pool, EvictionTracker(outbox, pool))
        self._reclaimer = Reclaimer(clock, classes, rng, pool, preemptor)
        self.placer = Placer(clock, outbox, member, classes, rng, pool, self.choose_cache)
        self._bad_nodes = BadNodeList(clock, requests)
        self._warm_up = WarmUp(clock, member, pool)
        self._jobs = JobDirectory(clock, rng, pool)
        self._departures = departures = Departures(clock, member, pool)
        self._repair = JobRepair(clock, outbox, departures, self._jobs)
        self._vms = VmDirectory(clock, outbox, rng, departures)
        directories = self.placer.catalog, self._jobs, self._vms
        parts = *directories, self._repair, departures, self._bad_nodes
        self.handlers = RootHandlers(
            clock, member, self.permissions, pool, requests, self._warm_up, *parts
        )
        self._next_pass_at, self.wake_at = -math.inf, math.inf

    def on_message(self, address: str, message: ToAllocator) -> None:
        match message:
            case leases.ShortHeartbeat():
                self._tracker.on_short_heartbeat(message)
            case leases.NodeHeartbeat():
                self._on_heartbeat(address, message)
            case leases.AllocateRequest():
                self._on_request(address, message)
            case leases.WithdrawRequest():
                self._on_withdraw(message)
            case leases.OfferResponse():
                if request := self._requests.get(message.owner):
                    self._offers.on_response(request, message)
                    self._respond_soon(request)
            case InputBacklog():
                request = self._requests.get(message.owner)
                if request and request.latest.epoch == message.epoch:
                    self.placer.on_backlog(request, message)
            case CacheReport():
                self.placer.catalog.on_cache_report(address, message)
            case JobSync():
                self._jobs.on_sync(message)
            case VmSync():
                self._vms.on_sync(message)
            case VmChanged():
                self._vms.on_changed(message.vm)
            case _:
                assert_never(message)
        if not isinstance(message, JobSync | VmSync | VmChanged):
            self.outbox.defer(self.allocate)

    def count_work(self) -> dict[str, tuple[int, int]]:
        """How many tasks, leases and VMs run in each leaf, and how many wait to start."""
        running, waiting, jobs = +self._jobs.running, +self._jobs.waiting, self._jobs.entries
        for owner in (each for each in self.pool.by_owner if each not in jobs):
            held = self.pool.by_owner[owner].values()
            running.update(each.lease.service_class for each in held if each.state != "offered")
        for owner, request in self._requests.items():
            if not (owner in jobs or request.latest.is_framework):
                waiting[request.resources.service_class] += request.latest.more
        return {name: (running[name], waiting[name]) for name in sorted(running + waiting)}

    def on_solved(self, solved: PlacementSolved) -> None:
        self.placer.on_solved(solved)
        self._next_pass_at = -math.inf
        self.allocate()

    def tick(self) -> None:
        self._tracker.tick()
        self.placer.tick()
        self._departures.tick()
        self._repair.take_changes()
        if self._warm_up.has_synced(self._jobs.sync, lambda each: each.job_sync_serial):
            self._repair.tick()
        self._vms.tick()
        self._warm_up.tick()
        self.classes.tick()
        self._bad_nodes.review()
        for request in list(self._requests.values()):
            if self.clock.has_passed(OWNER_TIMEOUT_HEARTBEATS, request.last_request_at):
                self._forget(request)
                continue
            self._offers.expire(request)
            self._check_access(request)
        self.allocate()
        if self._warm_up.is_warm() and self._requests:
            before = [(request, request.verdict) for request in self._requests.values()]
            self._reclaimer.review(self._requests.values())
            for request, sent in before:
                if sent != request.verdict:
                    self._respond_soon(request)

    def allocate(self) -> None:
        """Makes a pass, or sets `wake_at` if it is too early for one."""
        clock, pool = self.clock, self.pool
        self.wake_at = math.inf
        if not ((self._waiting or self.placer.may_move_tasks) and self._warm_up.is_warm()):
            self.placer.end_pass()
            return
        if clock.now + environment.TIMER_SLACK_S < self._next_pass_at:
            self.wake_at = self._next_pass_at
            return
        self._next_pass_at = clock.now + PASS_S_PER_REQUEST * (len(self._waiting) - 1)
        self._waiting = {r: None for r in self._waiting if r.latest.more or r.latest.resizes}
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
        """Grants leases in DRF order. Returns False if it stopped at `LEASES_PER_PASS`."""
        pool, policy = self.pool, self.classes.tree
        waiting = (r for r in self._waiting if r.resources.service_class in policy.leaves)
        entries = (request.queue_entry for request in waiting if request.outstanding)
        queue = DrfQueue(policy, pool.total, pool.used_by_class, pool.used_by_owner, entries)
        nodes_for: dict[LeaseRequest, Iterator[PoolNode]] = {}
        too_large: set[Resources] = set()
        left = LEASES_PER_PASS
        while left > 0 and pool.has_room and (entry := queue.first()):
            request = self._requests[entry.owner]
            if request.resources.size in too_large and not request.reserved:
                queue.served(entry, wants_more=False)
                continue
            if request not in nodes_for:
                nodes_for[request] = request.candidate_nodes()
            served = self._serve(request, nodes_for[request])
            queue.served(entry, wants_more=served > 0 and request.outstanding > 0)
            left -= served
            if not served and not pool.has_room_for(request.resources.size):
                too_large.add(request.resources.size)
        return left > 0

    def _serve(self, request: LeaseRequest, candidates: Iterator[PoolNode]) -> int:
        """Grants a request one lease, one offer or a whole gang. Returns how many it granted."""
        resources, allowed = request.resources, self._reclaimer.grantable(request)
        if resources.size.millicores * request.next_grant_count > allowed:
            return 0
        number = None
        if request.latest.backlog_serial:
            planned = self.placer.next_for(request)
            nodes, number = ([planned[0]], planned[1]) if planned else ([], None)
        elif resources.together:
            nodes = request.gang_nodes()
        else:
            node = next(candidates, None)
            nodes = [node] if node and self.placer.take_spare_slot() else []
        for node in nodes:
            if request.latest.is_framework:
                self._offers.make(request, node, allowed)
                self._respond_soon(request)
            else:
                lease = self._tracker.new_lease(request, node, resources.size, number)
                self._tracker.create(request, node, lease)
        if nodes and not (request.is_preempting and request.outstanding):
            request.end_waiting()
        return len(nodes)

    def _resize(self, request: LeaseRequest) -> None:
        """Runs after the pass, so a lease grows only into room that no waiting request can use."""
        for lease_id, size in request.latest.resizes.items():
            entry = request.leases.get(lease_id)
            if not entry or entry.state != "held" or size == entry.lease.size or request.denial:
                continue
            lease = entry.lease
            node, growth = self.pool.nodes[lease.node], size.minus(lease.size)
            allowed = self._reclaimer.grantable(request)
            has_room = growth.fits(node.free) and growth.millicores <= allowed
            may_grow = has_room and node.accepts_leases and not node.reserved_for
            if size.memory >= MEMORY_MIN and (may_grow or max(growth) <= 0):
                self._tracker.resize(request, entry, size)

    def _on_heartbeat(self, address: str, heartbeat: leases.NodeHeartbeat) -> None:
        if (name := heartbeat.member.name) not in self.pool.nodes:
            self._bad_nodes.inherit(name, heartbeat.failed_programs)
        self._tracker.on_heartbeat(heartbeat)
        interval_s = max(self.clock.heartbeat_s, len(self.pool.nodes) // HEARTBEATS_PER_S_MAX)
        resync_jobs = self._jobs.sync.serial_of(name) != heartbeat.job_sync_serial
        resync_vms = self._vms.sync.serial_of(name) != heartbeat.vm_sync_serial
        failed = self._bad_nodes.failed_on(name)
        has_changed = interval_s != heartbeat.interval_s or failed != heartbeat.failed_programs
        if resync_jobs or resync_vms or has_changed:
            response = leases.HeartbeatResponse(interval_s, resync_jobs, resync_vms, True, failed)
            self.outbox.send(address, response)

    def _on_request(self, address: str, message: leases.AllocateRequest) -> None:
        now, request = self.clock.now, self._requests.get(message.owner)
        if min(message.resources.size) <= 0 or (request and message.epoch < request.latest.epoch):
            return
        if request and message.epoch > request.latest.epoch:
            self._forget(request)
        if (request := self._requests.get(message.owner)) is None:
            request = LeaseRequest(self.pool, message, address, now - message.age_s, now)
            self._requests[message.owner] = request
            for entry in request.leases.values():
                if entry.state == "creating":
                    request.creating.add(entry.lease.id)
                else:
                    request.unseen[entry.lease.id] = entry.lease
            request.unsent = list(request.unseen.values())
            self._check_access(request)
            self._respond_soon(request)
        leaf = request.resources.service_class
        request.latest, request.address, request.last_request_at = message, address, now
        request.move_to(leaf)
        self._bad_nodes.on_results(request, message.results)
        self._bad_nodes.advise(request)
        self._waiting[request] = None
        for lease_id in message.seen:
            request.unseen.pop(lease_id, None)
        if message.repeat:
            request.unsent = list(request.unseen.values())
            self._respond_soon(request)
        for offer in list(request.offers.values())[message.more :]:
            self._offers.rescind(request, offer)

    def _on_withdraw(self, withdraw: leases.WithdrawRequest) -> None:
        owner, request = withdraw.owner, self._requests.get(withdraw.owner)
        if request and withdraw.epoch >= request.latest.epoch:
            self._forget(request)
            self._bad_nodes.on_results(request, withdraw.results)
            for entry in request.leases.values():  # The owner may not know of all its leases.
                release = leases.ReleaseLease(entry.lease.id, owner, withdraw.epoch)
                self.outbox.send(entry.lease.address, release)

    def _check_access(self, request: LeaseRequest) -> None:
        user, name = request.latest.user, request.resources.service_class
        request.move_to(leaf := present_class(self.member.policy, name, user.owner))
        request.denial = self.permissions.denial(user, leaf)
        if not request.denial:
            self.classes.add(leaf)

    def _forget(self, request: LeaseRequest) -> None:
        for offer in list(request.offers.values()):
            self._offers.rescind(request, offer)
        request.unreserve()
        self.placer.forget(request)
        del self._requests[request.owner]
        self._waiting.pop(request, None)
        self._to_answer.pop(request, None)

    def _respond_soon(self, request: LeaseRequest) -> None:
        self._to_answer[request] = None
        self.outbox.defer(self._send_responses)

    def _send_responses(self) -> None:
        requests, self._to_answer = self._to_answer, {}
        for each in requests:
            if each.resources.together and each.creating:
                continue  # A gang's leases are announced together.
            is_warm, lacks_backlog = self._warm_up.is_warm(), self.placer.lacks_backlog(each)
            response = each.next_response(is_warm=is_warm, lacks_backlog=lacks_backlog)
            self.outbox.send(each.address, response)
