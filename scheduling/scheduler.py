"""One member's part in running work, as a machine: `handle(now, event) -> effects`.

It wraps the member, from which it reads the policy and who the root is, and exists only while jobs
are on. This module only routes events to the parts that do the work.
"""

import contextlib
import math
import random
from functools import partial
from typing import assert_never

from rackbank.common.codec import Malformed
from rackbank.hierarchy.events import TimerFired, WakeAt
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.wire.local import Result
from rackbank.hierarchy.wire.requests import Problem
from rackbank.scheduling import events
from rackbank.scheduling.allocator.allocator import Allocator
from rackbank.scheduling.asking import as_problem
from rackbank.scheduling.context import INSTANT_S, Context
from rackbank.scheduling.errands import Errand, Errands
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
        context = self._context = Context(member, rng, dev_uid)
        self._errands = Errands(context)
        self._methods = methods
        self.stager = Stager(context, self._errands, supply.cache)
        self.ledger = Ledger(context, supply, self.stager)
        self.holder = Holder(context, self._errands, self.ledger, methods.choose_backups)
        self.vms = VmRouter(context, self._errands, self.ledger)
        self.allocator: Allocator | None = None
        self._jobs, self._sessions = LocalJobs(context), LocalSessions(context)
        self._tick_at = self._wake_at = math.inf
        self._paused_s = self._wall_offset_s = 0.0

    def handle(self, now: float, event: events.Event) -> list[events.Effect]:
        context = self._context
        if isinstance(event, events.Started):
            self._wall_offset_s = event.wall_offset_s
        if (late_s := now - self._paused_s - self._tick_at) > context.beat_s:
            self._paused_s += late_s
            self.allocator = None  # Another member may have been the root meanwhile.
        context.now, context.wall_s = (
            max(context.now, now - self._paused_s),
            now + self._wall_offset_s,
        )
        if context.member.root != context.address:
            self.allocator = None
        elif self.allocator is None:
            self.allocator = Allocator(context, self._methods.choose_cache)
        self._on_event(event)
        self._settle()
        wake_at = min(self._tick_at, self.allocator.wake_at if self.allocator else math.inf)
        if wake_at + self._paused_s != self._wake_at:
            self._wake_at = wake_at + self._paused_s
            context.effects.append(WakeAt(self._wake_at))
        effects, context.effects = context.effects, []
        return effects

    def _settle(self) -> None:
        """Messages between this member's own parts take the same code as any."""
        context = self._context
        while context.deferred or context.address in context.outbox:
            for message in context.outbox.pop(context.address, ()):
                self._on_message(context.address, message)
            while context.deferred:
                del context.deferred[action := next(iter(context.deferred))]
                action()
        if context.outbox:
            context.effects += [events.Send(*each) for each in context.outbox.items()]
            context.outbox = {}

    def _on_event(self, event: events.Event) -> None:
        context = self._context
        match event:
            case events.Received():
                for message in event.messages:
                    self._on_message(event.address, message)
            case events.RunnerSpoke():
                self.ledger.on_tidings(event.lease, event.tidings)
            case events.Completed():
                self._errands.complete(event.id, event.data)
            case TimerFired():
                self._wake_at = math.inf
                self._on_timer()
            case events.RunnerEnded():
                self.ledger.on_runner_ended(event)
                self.vms.instances.on_ended(event)
            case events.GuestChanged():
                self.vms.instances.on_running(event.lease, event.is_running)
            case events.Asked(asked_id, user, request):
                self._errands.start(
                    self._serve(user, request),
                    lambda reply: context.effects.append(events.Answer(asked_id, reply)),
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
                self._tick_at = context.now
            case _:
                assert_never(event)

    def _on_timer(self) -> None:
        context = self._context
        if context.now >= self._tick_at - INSTANT_S:
            self._tick_at = context.now + context.beat_s / TICKS_PER_BEAT
            parts = self.ledger, self._errands, self.stager, self.holder, self._sessions
            for part in (*parts, self.vms, self.allocator):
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
            self._errands.start(self._answer(message), partial(self._respond, address, message.id))
        else:
            with contextlib.suppress(Malformed):
                self._errands.complete(message.id, links.REPLIES.decode(message.reply))

    def _tell_owner(self, message: links.ToOwner) -> None:
        owner = self.holder.masters.get(message.owner) or self._sessions.by_owner.get(message.owner)
        if owner and owner.tenancy:
            owner.tenancy.on_message(message)
        elif isinstance(message, leases.Verdict) and message.owner in self.vms.seekers:
            self.vms.seekers[message.owner].on_verdict(message)

    def _answer(self, query: links.Query) -> Errand[links.Reply]:
        try:
            question = links.QUESTIONS.decode(query.question)
        except Malformed:
            return Problem(f'member "{self._context.name}" doesn\'t know that request; upgrade it')
        if isinstance(question, links.AskedOfRoot):
            return self.allocator.answers.answer(question) if self.allocator else jobs.NotNow()
        if isinstance(question, links.AskedOfStager):
            return (yield from self.stager.answer(question))
        if isinstance(question, links.AskedOfVmRouter):
            return (yield from self.vms.answer(question))
        return (yield from self.holder.answer(question))

    def _respond(self, address: str, query_id: int, reply: links.Reply) -> None:
        self._context.send(address, links.Response(query_id, links.REPLIES.encode(reply)))

    def _serve(self, user: leases.User, request: local.LocalRequest) -> Errand[Result | Problem]:
        try:
            if isinstance(request, local.VmRequest):
                return (yield from self.vms.serve(user, request))
            match request:
                case local.Submit():
                    return Result((yield from self._jobs.submit(user, request.plan)))
                case local.ListJobs():
                    return Result((yield from self._jobs.latest(request.limit)))
                case local.Follow():
                    return Result((yield from self._jobs.follow(user, request)))
                case local.CancelJob():
                    return Result((yield from self._jobs.cancel(user, request.job)))
                case local.Open():
                    return Result((yield from self._sessions.open(user, request)))
                case local.Poll():
                    return Result((yield from self._sessions.poll(user, request)))
                case local.Steer():
                    return Result(self._sessions.steer(user, request))
                case _:
                    assert_never(request)
        except RackbankError as error:
            return as_problem(error)
