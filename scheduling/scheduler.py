"""The scheduler: one member's part in running jobs and VMs, as a state machine without I/O.

A driver (the agent or the simulator) calls `handle` and performs the effects that it
returns. The scheduler exists only while jobs are on, and runs on top of the member, from which it
reads the policy and the root's address. This module builds the parts and routes events to them.
"""

import contextlib
import math
import random
from functools import partial
from typing import NamedTuple, assert_never

from rackbank.common.aliases import Json
from rackbank.common.codec import Malformed
from rackbank.common.errors import RackbankError
from rackbank.common.rpc import Coroutine, ErrorReply, HandlerTable, error_reply
from rackbank.hierarchy.events import TimerFired, WakeAt
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.wire.local import LocalReply
from rackbank.scheduling import environment, events, links, local_requests
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.allocator.allocator import Allocator
from rackbank.scheduling.directory_sync import SyncSender
from rackbank.scheduling.jobs.frontend import JobFrontend
from rackbank.scheduling.jobs.messages import RetryLater
from rackbank.scheduling.jobs.server import JobServer
from rackbank.scheduling.jobs.speculation import SpeculationRule, longest_time_to_end
from rackbank.scheduling.leases.messages import AllocateResponse, HeartbeatResponse, NodeSpec
from rackbank.scheduling.leases.sessions import SessionTable
from rackbank.scheduling.leases.table import LeaseTable
from rackbank.scheduling.member_review import review_members
from rackbank.scheduling.rpc import DecodeRequest, SchedulerRpc
from rackbank.scheduling.staging.messages import StageFile, ThrottleUplink, WantedFiles
from rackbank.scheduling.staging.planner import CacheChoice, least_popular
from rackbank.scheduling.staging.stager import Stager
from rackbank.scheduling.vms.server import VmServer

TICKS_PER_HEARTBEAT = 2
JOINING_POLL_S = 0.02
"""How often a new member looks whether it has a root, which may refuse jobs for want of it."""


class Strategies(NamedTuple):
    """The algorithms that benchmarks replace, in order to compare them with baselines."""

    choose_cache: CacheChoice = least_popular
    choose_speculative: SpeculationRule = longest_time_to_end


DEFAULT_STRATEGIES = Strategies()


class Scheduler:
    """Routes events, peers' messages and users' requests to the parts that do the work."""

    def __init__(
        self,
        member: Member,
        spec: NodeSpec,
        rng: random.Random,
        dev_uid: int | None = None,
        strategies: Strategies = DEFAULT_STRATEGIES,
    ) -> None:
        clock = self._clock = environment.SchedulerClock(member.period_s)
        view = self._member = environment.MemberView(member)
        outbox = self._outbox = environment.SchedulerOutbox(view)
        rpc = self._rpc = SchedulerRpc(clock, outbox, rng)
        permissions = AccessControl(view, dev_uid)
        job_sync, vm_sync = SyncSender(rng), SyncSender(rng)
        self.stager = Stager(clock, outbox, view, permissions, rng, rpc, spec.cache_bytes)
        self.lease_table = LeaseTable(
            clock, outbox, view, permissions, spec, self.stager, job_sync, vm_sync
        )
        self.job_server = JobServer(
            clock, outbox, view, rng, rpc, job_sync, strategies.choose_speculative
        )
        self.vms = VmServer(clock, outbox, view, permissions, rng, rpc, self.lease_table, vm_sync)
        self.allocator: Allocator | None = None
        """Exists only while this member is the root."""
        self._new_allocator = partial(
            Allocator, clock, outbox, view, permissions, rng, strategies.choose_cache
        )
        self._sessions = SessionTable(clock, outbox, view, permissions)
        frontend = JobFrontend(clock, outbox, view, permissions, rng)
        self._peer_handlers = HandlerTable[links.PeerReply](
            links.PeerRequest,
            {
                links.RootRequest: self._answer_as_root,
                links.StagerRequest: self.stager.answer,
                links.VmServerRequest: self.vms.answer,
                links.JobServerRequest: self.job_server.answer,
            },
        )
        self._user_handlers = HandlerTable[Json | LocalReply | ErrorReply](
            local_requests.UserRequest,
            {
                local_requests.SubmitJob: lambda user, request: frontend.submit(user, request.spec),
                local_requests.ListJobs: lambda _, request: frontend.latest(request),
                local_requests.FollowJob: frontend.follow,
                local_requests.CancelJob: lambda user, request: frontend.cancel(user, request.job),
                local_requests.ReviewMembers: partial(review_members, clock, view, permissions),
                local_requests.OpenSession: self._sessions.open,
                local_requests.PollSession: self._sessions.poll,
                local_requests.UpdateSession: self._sessions.update,
                local_requests.VmRequest: self.vms.serve,
            },
        )
        self._tick_at = self._wake_at = math.inf
        self._has_joined = False
        member.count_work = lambda: self.allocator.count_work() if self.allocator else {}

    def handle(
        self, now: float, wall_s: float, event: events.SchedulerEvent
    ) -> list[events.SchedulerEffect]:
        """`now` is monotonic time and `wall_s` is Unix time, both read afresh for each event."""
        clock = self._clock
        if clock.advance(now, wall_s, self._tick_at):
            self.allocator = None  # Another member may have been the root during the pause.
        if self._member.root != self._member.address:
            self.allocator = None
        elif self.allocator is None:
            self.allocator = self._new_allocator()
        if not self._has_joined and self._member.root and self._tick_at < math.inf:
            self._has_joined = True
            self.lease_table.send_heartbeat()  # Ahead of any request that this event makes.
        self._on_event(event)
        effects = self._outbox.drain(self._on_message)
        wake_at = min(self._tick_at, self.allocator.wake_at if self.allocator else math.inf)
        if not self._has_joined:
            wake_at = min(wake_at, clock.now + JOINING_POLL_S)
        if wake_at + clock.paused_s != self._wake_at:
            self._wake_at = wake_at + clock.paused_s
            effects.append(WakeAt(self._wake_at))
        return effects

    def _on_event(self, event: events.SchedulerEvent) -> None:
        match event:
            case events.MessagesReceived():
                for message in event.messages:
                    self._on_message(event.address, message)
            case events.RunnerReported():
                self.lease_table.on_updates(event.lease, event.updates)
            case events.IoCompleted():
                self._rpc.complete(event.id, event.result)
            case TimerFired():
                self._wake_at = math.inf
                self._on_timer()
            case events.RunnerEnded():
                self.lease_table.on_runner_ended(event)
                self.vms.instances.on_ended(event)
            case events.GuestStateChanged():
                self.vms.instances.on_running(event.lease, event.is_running)
            case events.UserRequestReceived():
                self._rpc.start(self._serve_user(event))
            case events.HealthChecked():
                self.lease_table.on_health(event.fault)
            case events.PlacementSolved():
                if self.allocator:
                    self.allocator.on_solved(event)
            case events.UtilizationMeasured():
                self.stager.throttle.on_measured(event.utilization)
            case events.SchedulerStarted():
                self.stager.recover(event.cached_files, event.task_folders)
                for create in event.leases:
                    self.lease_table.recover(create)
                self.job_server.recover(event.jobs)
                self.vms.recover(event.vms)
                self._tick_at = self._clock.now
            case _:
                assert_never(event)

    def _on_timer(self) -> None:
        now = self._clock.now
        if now >= self._tick_at - environment.TIMER_SLACK_S:
            self._tick_at = now + self._clock.heartbeat_s / TICKS_PER_HEARTBEAT
            self.lease_table.tick()
            self._rpc.expire(now)
            for part in (self.stager, self.job_server, self._sessions, self.vms, self.allocator):
                if part:
                    part.tick()
        elif self.allocator:
            self.allocator.allocate()

    def _on_message(self, address: str, message: links.LinkMessage) -> None:
        if isinstance(message, links.ToAllocator):
            if self.allocator:
                self.allocator.on_message(address, message)
        elif isinstance(message, links.ToNode):
            self.lease_table.on_message(address, message)
        elif isinstance(message, links.ToOwner):
            self._deliver_to_owner(message)
        elif isinstance(message, links.ToJobServer):
            self.job_server.on_message(address, message)
        elif isinstance(message, links.ToVmServer):
            self.vms.on_message(message)
        elif isinstance(message, StageFile):
            self.stager.fetcher.on_stage(message)
        elif isinstance(message, WantedFiles):
            self.stager.on_wanted_files(message)
        elif isinstance(message, ThrottleUplink):
            self.stager.throttle.slow_off_rack(message.seconds)
        elif isinstance(message, HeartbeatResponse):
            self.lease_table.on_response(message)
            if message.resync_jobs:
                self.job_server.send_full_sync(in_pieces=message.takes_pieces)
            if message.resync_vms:
                self.vms.records.send_full_sync()
        elif isinstance(message, links.RpcRequest):
            self._rpc.start(self._serve_peer(address, message))
        else:
            with contextlib.suppress(Malformed):
                self._rpc.complete(message.id, links.PEER_REPLIES.decode(message.reply))

    def _deliver_to_owner(self, message: links.ToOwner) -> None:
        name = message.owner
        owner = self.job_server.masters.get(name) or self._sessions.by_owner.get(name)
        if owner and owner.lease_client:
            owner.lease_client.on_message(message)
        elif isinstance(message, AllocateResponse) and name in self.vms.pending_leases:
            self.vms.pending_leases[name].on_response(message)

    def _serve_peer(self, address: str, call: links.RpcRequest) -> Coroutine[None]:
        reply: links.PeerReply
        is_large = len(call.request) > links.LARGE_REQUEST_BYTES
        request = (
            (yield DecodeRequest(call.request)) if is_large else links.decode_request(call.request)
        )
        if request is None:
            reply = ErrorReply(
                f'member "{self._member.name}" doesn\'t know that request; upgrade it'
            )
        else:
            reply = yield from self._peer_handlers.dispatch(request)
        self._outbox.send(address, links.RpcResponse(call.id, links.PEER_REPLIES.encode(reply)))

    def _answer_as_root(self, request: links.RootRequest) -> links.PeerReply:
        return self.allocator.handlers.answer(request) if self.allocator else RetryLater()

    def _serve_user(self, event: events.UserRequestReceived) -> Coroutine[None]:
        try:
            result = yield from self._user_handlers.dispatch(event.request, event.user)
        except RackbankError as error:
            result = error_reply(error)
        reply = LocalReply(result) if isinstance(result, dict) else result
        self._outbox.emit(events.ReplyToUser(event.id, reply))
