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

from rackbank.agents.adoption.plan import AdoptionPlanHandler
from rackbank.agents.adoption.settings import ReleaseMarker
from rackbank.agents.cgroups.enforcer import Enforcer
from rackbank.agents.daemon.health import AgentHealth
from rackbank.agents.daemon.local_requests import LocalRequestHandlers
from rackbank.agents.history import queries
from rackbank.agents.history.service import HistoryService
from rackbank.agents.jobs.loader import JobServiceLoader
from rackbank.agents.logs import log
from rackbank.agents.network.endpoint import Endpoint
from rackbank.agents.network.local_server import LocalServer
from rackbank.agents.state_folder import StateFolder
from rackbank.banking.measure import Measurement
from rackbank.common.errors import Failure
from rackbank.common.rpc import Problem
from rackbank.hierarchy import events
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.wire.local import Reply, Request
from rackbank.hierarchy.wire.requests import Done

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
        state: StateFolder,
        enforcer: Enforcer | None,
        inquiries: AdoptionPlanHandler,
        history: HistoryService,
        endpoint: Endpoint,
        jobs: JobServiceLoader,
        nursery: trio.Nursery,
    ) -> None:
        """A manager-only member has no enforcer."""
        self._name = name
        self._member = member
        self._state = state
        self._hold = ReleaseMarker(state.path)
        self._enforcer = enforcer
        self._inquiries = inquiries
        self._history = history
        self._endpoint, self._jobs = endpoint, jobs
        self._datagrams, self._exchanges = endpoint.udp, endpoint.tcp
        self._nursery = nursery
        self._events: deque[events.Event] = deque()
        self._wake_at = math.inf
        self._timer = trio.CancelScope()
        self._ids = itertools.count()
        self._answers: dict[int, Callable[[Reply], None]] = {}
        self._disk, self._looking = trio.CapacityLimiter(1), trio.CapacityLimiter(1)
        self.quit_reason: str | None = None
        self.health = AgentHealth(member, endpoint.drops, jobs.lease_table)
        self.requests = LocalRequestHandlers(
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
            self._nursery.start_soon(self._history.save_forever)
            self._nursery.start_soon(
                self._history.replicate_forever,
                self._exchanges.call,
                lambda: self._state.record.peers,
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
                measurement.released = self._hold.is_set()
                self.health.record(measurement)
                self._history.record(measurement, self.health.controls)
                self._events.append(events.Measured(measurement, _wall_offset_s()))
                self._jobs.start_if_enabled()
            case events.Enforce():
                if self._enforcer:
                    self.health.controls = None if self._hold.is_set() else effect.controls
                    self._enforcer.enforce(self.health.controls)
            case events.SendRequest():
                self._nursery.start_soon(self._call, effect)
            case events.SendReply():
                self._answers.pop(effect.id)(effect.reply)
            case events.WriteToDisk():
                self._nursery.start_soon(self._store, effect)
            case events.QueryMachine():
                self._nursery.start_soon(self._inspect, effect)
            case events.SaveState():
                self._state.update_state(effect)
            case events.UseKeys():
                self._endpoint.use_keys(effect.keyring)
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

    async def _call(self, ask: events.SendRequest) -> None:
        reply = await self._exchanges.call(ask.address, ask.request, ask.timeout_s)
        self.handle(events.Completed(ask.id, reply))

    async def _store(self, store: events.WriteToDisk) -> None:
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

    async def _inspect(self, inspect: events.QueryMachine) -> None:
        if inspect.query.topic in queries.TOPICS:
            self.handle(events.Completed(inspect.id, await self._history.answer(inspect.query)))
            return
        findings = await trio.to_thread.run_sync(
            self._inquiries.answer, inspect.query, limiter=self._looking, abandon_on_cancel=True
        )
        self.handle(events.Completed(inspect.id, findings))

    async def _answer(self, request: Request) -> Reply:
        sender, receiver = trio.open_memory_channel[Reply](1)
        request_id = next(self._ids)
        self._answers[request_id] = sender.send_nowait
        self.handle(events.RequestReceived(request_id, request))
        return await receiver.receive()
