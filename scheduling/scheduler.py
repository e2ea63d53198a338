"""One member's part in running work, as a machine: `handle(now, event) -> effects`.

It wraps the member, from which it reads the policy and who the root is, and exists only while jobs
are on. This module only routes events to the parts that do the work.
"""

import contextlib
import math
import random
from functools import partial
from typing import assert_never

from rackbank.common.aliases import Json
from rackbank.common.codec import Malformed
from rackbank.common.rpc import Coroutine, HandlerTable
from rackbank.hierarchy.events import TimerFired, WakeAt
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.wire.local import Result
from rackbank.hierarchy.wire.requests import Problem
from rackbank.scheduling import events
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.allocator.allocator import Allocator
from rackbank.scheduling.asking import as_problem
from rackbank.scheduling.directory_sync import SyncSender
from rackbank.scheduling.environment import (
    TIMER_SLACK_S,
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.errands import SchedulerRpc
from rackbank.scheduling.jobs.holder import Holder
from rackbank.scheduling.local.jobs import LocalJobs
from rackbank.scheduling.local.sessions import LocalSessions
from rackbank.scheduling.methods import USUAL, Methods
from rackbank.scheduling.node.ledger import Ledger
from rackbank.scheduling.staging.stager import Stager
from rackbank.scheduling.vms.routing import VmRouter
from rackbank.scheduling.wire import data, jobs, leases, links, local
from rackbank.topology.text.inputs import RackbankError

TICKS_PER_BEAT = 2


class Scheduler:
    def __init__(
        self,
        member: Member,
        supply: leases.Supply,
        rng: random.Random,
        dev_uid: int | None = None,
        methods: Methods = USUAL,
    ) -> None:
        clock = self._clock = SchedulerClock(member.period_s)
        view = self._member = MemberView(member)
        outbox = self._outbox = SchedulerOutbox(view)
        rpc = self._rpc = SchedulerRpc(clock, outbox, rng)
        permissions = AccessControl(view, dev_uid)
        job_sync, vm_sync = SyncSender(rng), SyncSender(rng)
        self.stager = Stager(clock, outbox, view, permissions, rng, rpc, supply.cache)
        self.ledger = Ledger(
            clock, outbox, view, permissions, supply, self.stager, job_sync, vm_sync
        )
        self.holder = Holder(clock, outbox, view, rng, rpc, job_sync, methods.choose_backups)
        self.vms = VmRouter(clock, outbox, view, permissions, rng, rpc, self.ledger, vm_sync)
        self.allocator: Allocator | None = None
        self._new_allocator = partial(
            Allocator, clock, outbox, view, permissions, rng, methods.choose_cache
        )
        self._sessions = LocalSessions(clock, outbox, view, permissions)
        frontend = LocalJobs(clock, view, permissions, rng)
        self._peer_handlers = HandlerTable[links.Reply](
            links.Question,
            {
                links.AskedOfRoot: self._answer_as_root,
                links.AskedOfStager: self.stager.answer,
                links.AskedOfVmRouter: self.vms.answer,
                links.AskedOfHolder: self.holder.answer,
            },
        )
        self._user_handlers = HandlerTable[Json | Result | Problem](
            local.LocalRequest,
            {
                local.Submit: lambda user, request: frontend.submit(user, request.plan),
                local.ListJobs: lambda _, request: frontend.latest(request.limit),
                local.Follow: frontend.follow,
                local.CancelJob: lambda user, request: frontend.cancel(user, request.job),
                local.Open: self._sessions.open,
                local.Poll: self._sessions.poll,
                local.Steer: self._sessions.steer,
                local.VmRequest: self.vms.serve,
            },
        )
        self._tick_at = self._wake_at = math.inf

    def handle(self, now: float, event: events.Event) -> list[events.Effect]:
        clock = self._clock
        if isinstance(event, events.Started):
            clock.wall_offset_s = event.wall_offset_s
        if clock.advance(now, self._tick_at):
            self.allocator = None  # Another member may have been the root during the pause.
        if self._member.root != self._member.address:
            self.allocator = None
        elif self.allocator is None:
            self.allocator = self._new_allocator()
        self._on_event(event)
        effects = self._outbox.drain(self._on_message)
        wake_at = min(self._tick_at, self.allocator.wake_at if self.allocator else math.inf)
        if wake_at + clock.paused_s != self._wake_at:
            self._wake_at = wake_at + clock.paused_s
            effects.append(WakeAt(self._wake_at))
        return effects

    def _on_event(self, event: events.Event) -> None:
        match event:
            case events.Received():
                for message in event.messages:
                    self._on_message(event.address, message)
            case events.RunnerSpoke():
                self.ledger.on_tidings(event.lease, event.tidings)
            case events.Completed():
                self._rpc.complete(event.id, event.data)
            case TimerFired():
                self._wake_at = math.inf
                self._on_timer()
            case events.RunnerEnded():
                self.ledger.on_runner_ended(event)
                self.vms.instances.on_ended(event)
            case events.GuestChanged():
                self.vms.instances.on_running(event.lease, event.is_running)
            case events.Asked(asked_id, user, request):
                self._rpc.start(
                    self._serve(user, request),
                    lambda reply: self._outbox.emit(events.Answer(asked_id, reply)),
                )
            case events.HealthChecked():
                self.ledger.on_health(event.fault)
            case events.Solved():
                if self.allocator:
                    self.allocator.on_solved(event)
            case events.Measured():
                self.stager.traffic.on_measured(event.usage)
            case events.Started():
                self.stager.recover(event.copies, event.handouts)
                for booking in event.bookings:
                    self.ledger.recover(booking)
                self.holder.recover(event.jobs)
                self.vms.recover(event.vms)
                self._tick_at = self._clock.now
            case _:
                assert_never(event)

    def _on_timer(self) -> None:
        now = self._clock.now
        if now >= self._tick_at - TIMER_SLACK_S:
            self._tick_at = now + self._clock.heartbeat_s / TICKS_PER_BEAT
            self.ledger.tick()
            self._rpc.expire(now)
            for part in (self.stager, self.holder, self._sessions, self.vms, self.allocator):
                if part:
                    part.tick()
        elif self.allocator:
            self.allocator.allocate()

    def _on_message(self, address: str, message: links.Message) -> None:
        if isinstance(message, links.ToAllocator):
            if self.allocator:
                self.allocator.on_message(address, message)
        elif isinstance(message, links.ToNode):
            self.ledger.on_message(address, message)
        elif isinstance(message, links.ToOwner):
            self._tell_owner(message)
        elif isinstance(message, links.ToHolder):
            self.holder.on_message(address, message)
        elif isinstance(message, links.ToVmRouter):
            self.vms.on_message(message)
        elif isinstance(message, data.Stage):
            self.stager.fetcher.on_stage(message)
        elif isinstance(message, data.Interest):
            self.stager.on_interest(message)
        elif isinstance(message, data.MakeWay):
            self.stager.traffic.make_way(message.seconds)
        elif isinstance(message, leases.Guidance):
            self.ledger.set_pace(message.pace_s)
            if message.relist:
                self.holder.list_all()
            if message.recount:
                self.vms.records.tell_all()
        elif isinstance(message, links.Query):
            self._rpc.start(self._answer(message), partial(self._respond, address, message.id))
        else:
            with contextlib.suppress(Malformed):
                self._rpc.complete(message.id, links.REPLIES.decode(message.reply))

    def _tell_owner(self, message: links.ToOwner) -> None:
        owner = self.holder.masters.get(message.owner) or self._sessions.by_owner.get(message.owner)
        if owner and owner.tenancy:
            owner.tenancy.on_message(message)
        elif isinstance(message, leases.Verdict) and message.owner in self.vms.seekers:
            self.vms.seekers[message.owner].on_verdict(message)

    def _answer(self, query: links.Query) -> Coroutine[links.Reply]:
        try:
            question = links.QUESTIONS.decode(query.question)
        except Malformed:
            return Problem(f'member "{self._member.name}" doesn\'t know that request; upgrade it')
        return (yield from self._peer_handlers.dispatch(question))

    def _answer_as_root(self, request: links.AskedOfRoot) -> links.Reply:
        return self.allocator.answers.answer(request) if self.allocator else jobs.NotNow()

    def _respond(self, address: str, query_id: int, reply: links.Reply) -> None:
        self._outbox.send(address, links.Response(query_id, links.REPLIES.encode(reply)))

    def _serve(self, user: leases.User, request: local.LocalRequest) -> Coroutine[Result | Problem]:
        try:
            reply = yield from self._user_handlers.dispatch(request, user)
        except RackbankError as error:
            return as_problem(error)
        return Result(reply) if isinstance(reply, dict) else reply
