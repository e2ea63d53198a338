"""The Trio driver: it waits for a datagram, a request or a deadline, hands it to the member, and
performs the effects in order. It decides nothing.
"""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable
from typing import assert_never

import trio

from rackbank.agents.adoption.hold import Hold
from rackbank.agents.daemon.inquiries import Inquiries
from rackbank.agents.daemon.local_requests import LocalRequests
from rackbank.agents.daemon.logs import log
from rackbank.agents.daemon.vitals import Vitals
from rackbank.agents.history import topics
from rackbank.agents.history.service import History
from rackbank.agents.jobs.switch import JobsSwitch
from rackbank.agents.local.server import LocalServer
from rackbank.agents.network.endpoint import Endpoint
from rackbank.agents.state import State
from rackbank.agents.work import Enforcer
from rackbank.banking.node.measuring import Measurement
from rackbank.hierarchy import events
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.wire.local import (
    Reply,
    Request,
)
from rackbank.hierarchy.wire.requests import Done, Problem
from rackbank.topology.text.inputs import Failure

# Waking costs more than a report does. Once datagrams come as a stream, they are left to gather
# for a moment and taken together.
_STREAM_DATAGRAMS = 32
_GATHER_S = 0.001


def _wall_offset_s() -> float:
    return time.time() - time.monotonic()


class Daemon:
    def __init__(
        self,
        name: str,
        member: Member,
        state: State,
        enforcer: Enforcer | None,
        inquiries: Inquiries,
        history: History,
        endpoint: Endpoint,
        jobs: JobsSwitch,
        nursery: trio.Nursery,
    ) -> None:
        """A manager-only member has no enforcer."""
        self._name = name
        self._member = member
        self._state = state
        self._hold = Hold(state.path)
        self._enforcer = enforcer
        self._inquiries = inquiries
        self._history = history
        self._endpoint, self._jobs = endpoint, jobs
        self._datagrams, self._exchanges = endpoint.datagrams, endpoint.exchanges
        self._nursery = nursery
        self._events: deque[events.Event] = deque()
        self._wake_at = math.inf
        self._timer = trio.CancelScope()
        self._ids = itertools.count()
        self._answers: dict[int, Callable[[Reply], None]] = {}
        self._disk, self._looking = trio.CapacityLimiter(1), trio.CapacityLimiter(1)
        self.quit_reason: str | None = None
        self.vitals = Vitals(member, endpoint.drops, jobs.ledger)
        self.requests = LocalRequests(
            name, member, enforcer, jobs, endpoint.drops, self.handle, self._answer
        )

    def start(self, local: LocalServer) -> None:
        self._jobs.attach(self._nursery, self.handle)
        self.handle(events.Started(_wall_offset_s()))
        self._nursery.start_soon(self._listen)
        self._nursery.start_soon(self._exchanges.serve, self._answer)
        self._nursery.start_soon(local.serve, self.requests.greeting, self.requests.serve)
        if self._enforcer:
            self._nursery.start_soon(self._enforcer.run)
            self._nursery.start_soon(self._history.keep_saved)
            self._nursery.start_soon(
                self._history.keep_copied, self._exchanges.call, lambda: self._state.record.peers
            )

    def handle(self, *happened: events.Event) -> None:
        self._events.extend(happened)
        while self._events:
            for effect in self._member.handle(time.monotonic(), self._events.popleft()):
                try:
                    self._perform(effect)
                except Failure as error:
                    self._perform(events.Quit(str(error)))

    def _perform(self, effect: events.Effect) -> None:
        match effect:
            case events.Send():
                self._datagrams.send(effect.address, effect.message)
            case events.WakeAt():
                self._wake_at = effect.at
                self._set_timer()
            case events.Measure():
                measurement = self._enforcer.measure() if self._enforcer else Measurement(0.0, {})
                measurement.released = self._hold.is_on()
                self.vitals.note(measurement)
                self._history.note(measurement, self.vitals.controls)
                self._events.append(events.Measured(measurement, _wall_offset_s()))
                self._jobs.follow_policy()
            case events.Enforce():
                if self._enforcer:
                    self.vitals.controls = None if self._hold.is_on() else effect.controls
                    self._enforcer.enforce(self.vitals.controls)
            case events.Ask():
                self._nursery.start_soon(self._call, effect)
            case events.Answer():
                self._answers.pop(effect.id)(effect.reply)
            case events.Store():
                self._nursery.start_soon(self._store, effect)
            case events.Inspect():
                self._nursery.start_soon(self._inspect, effect)
            case events.Remember():
                self._state.remember(effect)
            case events.UseKeys():
                self._endpoint.use(effect.keyring)
            case events.Log():
                (log.warning if effect.warning else log.info)(effect.event, **effect.fields)
            case events.Quit():
                self.quit_reason = effect.reason
                self._nursery.cancel_scope.cancel()
            case _:
                assert_never(effect)

    def _set_timer(self) -> None:
        self._timer.deadline = trio.current_time() + (self._wake_at - time.monotonic())

    async def _listen(self) -> None:
        since_lull = 0
        while True:
            waiting_at = time.monotonic()
            with trio.CancelScope() as self._timer:
                self._set_timer()
                await trio.lowlevel.wait_readable(self._datagrams.socket)
            if time.monotonic() - waiting_at > _GATHER_S:
                since_lull = 0
            # Datagrams come first: one of them may be what a deadline is waiting for.
            # Opening them all before handling any keeps each loop's code in the CPU's cache.
            batch = list(self._datagrams.receive())
            since_lull += len(batch)
            self.handle(*batch)
            if time.monotonic() >= self._wake_at:
                self.handle(events.TimerFired())
            elif since_lull > _STREAM_DATAGRAMS:
                await trio.sleep(_GATHER_S)

    async def _call(self, ask: events.Ask) -> None:
        reply = await self._exchanges.call(ask.address, ask.request, ask.silence_s)
        self.handle(events.Completed(ask.id, reply))

    async def _store(self, store: events.Store) -> None:
        outcome: Done | Problem = Done()
        try:
            await trio.to_thread.run_sync(self._state.store, store.item, limiter=self._disk)
        except OSError as error:
            log.warning("storing_failed", what=store.item.title, reason=str(error))
            outcome = Problem(
                f'member "{self._name}" couldn\'t store {store.item.title} '
                f"({error.strerror}); mend its disk"
            )
        self.handle(events.Completed(store.id, outcome))

    async def _inspect(self, inspect: events.Inspect) -> None:
        if inspect.inquiry.topic in topics.TOPICS:
            self.handle(events.Completed(inspect.id, await self._history.answer(inspect.inquiry)))
            return
        findings = await trio.to_thread.run_sync(
            self._inquiries.answer, inspect.inquiry, limiter=self._looking, abandon_on_cancel=True
        )
        self.handle(events.Completed(inspect.id, findings))

    async def _answer(self, request: Request) -> Reply:
        sender, receiver = trio.open_memory_channel[Reply](1)
        request_id = next(self._ids)
        self._answers[request_id] = sender.send_nowait
        self.handle(events.Asked(request_id, request))
        return await receiver.receive()
