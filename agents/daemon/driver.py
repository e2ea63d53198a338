"""The agent's main loop, on Trio.

It waits for a datagram, a request or a deadline, passes that event to the member state machine, and
performs the returned effects in order. It makes no decisions of its own.
"""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import assert_never

import trio
from trio.to_thread import run_sync

from rackbank.agents.adoption.plan import AdoptionPlanHandler
from rackbank.agents.adoption.settings import ReleaseMarker
from rackbank.agents.cgroups.enforcer import Enforcer
from rackbank.agents.cleanup import CleanupProcess
from rackbank.agents.computing import call_yielding_gil, compute_in_thread
from rackbank.agents.daemon import user_services
from rackbank.agents.daemon.health import AgentHealth
from rackbank.agents.daemon.local_requests import LocalRequestHandlers
from rackbank.agents.descriptors import is_emfile, require_spare_descriptors, retry_on_emfile
from rackbank.agents.history import queries
from rackbank.agents.history.service import HistoryService
from rackbank.agents.jobs.loader import JobServiceLoader
from rackbank.agents.logs import log
from rackbank.agents.network.endpoint import Endpoint
from rackbank.agents.network.local_server import LocalServer
from rackbank.agents.polling import Poller
from rackbank.agents.state_folder import StateFolder
from rackbank.banking.measure import Measurement
from rackbank.banking.node_quota import NodeQuotaDivider
from rackbank.common.errors import Failure
from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy import events
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.wire.local import Reply, Request
from rackbank.hierarchy.wire.requests import Done, NodeQuery, NodeReply

# Waking up costs more than handling a report. So after this many datagrams in a burst, the driver
# sleeps briefly and then takes the next datagrams as a batch.
_BURST_DATAGRAMS = 32
_GATHER_S = 0.002
"""Well below `pacing.BATCH_S`, or a slow link's rate couldn't be timed."""


def _wall_offset_s() -> float:
    return time.time() - time.monotonic()


@dataclass(eq=False)
class Daemon:
    """Connects one `Member` to real sockets, files, cgroups and clocks."""

    _name: str
    _member: Member
    _state: StateFolder
    _enforcer: Enforcer | None
    """None on a manager-only member."""
    _cleanup: CleanupProcess
    _adoption_plans: AdoptionPlanHandler
    _history: HistoryService
    _endpoint: Endpoint
    _jobs: JobServiceLoader
    _nursery: trio.Nursery

    def __post_init__(self) -> None:
        self._release_marker = ReleaseMarker(self._state.path)
        self._node_quota = NodeQuotaDivider()
        self._udp, self._tcp, drops = self._endpoint.udp, self._endpoint.tcp, self._endpoint.drops
        self._events: list[events.Event] = []
        self._unsent: list[events.Send] = []
        """A run of datagrams, which are cheaper to send together."""
        self.poller = Poller()
        self._wake_at = math.inf
        self._measurement = Measurement(self._enforcer.cpus if self._enforcer else 0.0, {})
        self._timer: trio.CancelScope | None = None
        """Set while the main loop is waiting."""
        self._ids = itertools.count()
        self._reply_senders: dict[int, Callable[[Reply], None]] = {}
        self._disk_slot, self._query_slot = trio.CapacityLimiter(1), trio.CapacityLimiter(1)
        self._users = user_services.UserQueryHandlers(
            self._jobs.options, self._enforcer, self._member.documents, self.handle, self._nursery
        )
        self.quit_reason: str | None = None
        self.health = AgentHealth(self._member, drops, self._jobs.lease_table)
        self.requests = LocalRequestHandlers(
            self._name, self._member, self._enforcer, self._jobs, drops, self.handle, self._answer
        )

    def start(self, local: LocalServer) -> None:
        self._jobs.attach(self._nursery, self.handle)
        self.handle(events.Started(_wall_offset_s()))
        self._nursery.start_soon(self._receive_datagrams)
        self._nursery.start_soon(self._tcp.serve, self._answer)
        self._nursery.start_soon(local.serve, self.requests.greeting, self.requests.serve)
        self._nursery.start_soon(retry_on_emfile, self._cleanup.run)
        self._history.connect(self._tcp.call, lambda: self._state.record.peers, self.requests.ask)
        self._nursery.start_soon(retry_on_emfile, self._history.review_forever)
        if self._enforcer:
            self._nursery.start_soon(retry_on_emfile, self._enforcer.run)
            self._nursery.start_soon(retry_on_emfile, self._users.resume_notices)
            self._nursery.start_soon(retry_on_emfile, self._history.save_forever)
            self._nursery.start_soon(retry_on_emfile, self._history.replicate_forever)

    def handle(self, *new_events: events.Event) -> None:
        self._events.extend(new_events)
        while self._events:
            batch, self._events = self._events, []
            effects = self._member.handle(time.monotonic(), *batch)
            for _, alike in itertools.groupby(effects, type):
                for effect in alike:
                    try:
                        self._perform(effect)
                    except (Failure, OSError) as error:
                        self._on_error(effect, error)
                if self._unsent:
                    self._udp.send_all(self._unsent)
                    self._unsent.clear()

    def _on_error(self, effect: events.Effect, error: Failure | OSError) -> None:
        """Handles a failed effect. On EMFILE the weights and the last measurement stay."""
        if is_emfile(error):
            log.warning("out_of_descriptors")
            if isinstance(effect, events.Measure):
                self._events.append(events.Measured(self._measurement, _wall_offset_s()))
        elif isinstance(error, Failure):
            self._perform(events.Quit(str(error)))
        else:
            raise error

    def _perform(self, effect: events.Effect) -> None:
        match effect:
            case events.Send():
                self._unsent.append(effect)
            case events.WakeAt():
                self._wake_at = effect.at
                self._set_timer()
            case events.Measure():
                require_spare_descriptors()
                measurement = self._enforcer.measure() if self._enforcer else Measurement(0.0, {})
                measurement.released = self._release_marker.is_set()
                self._node_quota.observe(measurement)
                measurement.was_per_thread = self._state.record.per_thread
                self._measurement = measurement
                self.health.record(measurement)
                self._history.record(measurement, self.health.controls)
                self._events.append(events.Measured(measurement, _wall_offset_s()))
                self._jobs.start_if_enabled()
                self.poller.poll()
            case events.Enforce():
                if self._enforcer:
                    require_spare_descriptors()
                    is_released = self._release_marker.is_set()
                    self.health.controls = None if is_released else effect.controls
                    controls = self._node_quota.with_quotas(self.health.controls)
                    if self._state.record.work.get("enforcer") != "signals":
                        self._cleanup.on_enforce(controls)
                    self._enforcer.enforce(controls)
                    if effect.controls and effect.controls.weights:
                        self._state.record_per_thread(bool(effect.controls.threads))
            case events.SendRequest():
                self._nursery.start_soon(self._call, effect)
            case events.SendReply():
                self._reply_senders.pop(effect.id)(effect.reply)
            case events.WriteToDisk():
                self._nursery.start_soon(self._store, effect)
            case events.QueryMachine():
                self._nursery.start_soon(self._query_machine, effect)
            case events.Compute():
                self._nursery.start_soon(self._compute, effect)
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
        if self._timer:
            self._timer.deadline = trio.current_time() + (self._wake_at - time.monotonic())

    async def _receive_datagrams(self) -> None:
        burst_size = 0
        while True:
            if burst_size > _BURST_DATAGRAMS:
                await trio.sleep(_GATHER_S)
            else:
                waiting_at = time.monotonic()
                with trio.CancelScope() as self._timer:
                    self._set_timer()
                    await trio.lowlevel.wait_readable(self._udp.socket)
                self._timer = None
                if time.monotonic() - waiting_at > _GATHER_S:
                    burst_size = 0
            # Datagrams come first: one of them may be what a deadline is waiting for.
            batch = self._udp.receive()
            burst_size = burst_size + len(batch) if batch else 0
            self.handle(*batch)
            if time.monotonic() >= self._wake_at:
                self.handle(events.TimerFired())

    async def _call(self, effect: events.SendRequest) -> None:
        reply = await self._tcp.call(effect.address, effect.request, effect.timeout_s)
        self.handle(events.Completed(effect.id, reply))

    async def _store(self, effect: events.WriteToDisk) -> None:
        reply: Done | ErrorReply = Done()
        try:
            store = partial(self._state.store, effect.item)
            await run_sync(call_yielding_gil, store, limiter=self._disk_slot)
        except OSError as error:
            log.warning("storing_failed", what=effect.item.title, reason=str(error))
            reply = ErrorReply(
                f'member "{self._name}" couldn\'t store {effect.item.title} '
                f"({error.strerror}); repair its disk"
            )
        self.handle(events.Completed(effect.id, reply))

    async def _compute(self, effect: events.Compute) -> None:
        self.handle(events.Completed(effect.id, await compute_in_thread(effect.function)))

    async def _query_machine(self, effect: events.QueryMachine) -> None:
        try:
            reply = await self._answer_query(effect.query)
        except OSError as error:
            if not is_emfile(error):
                raise
            reply = ErrorReply("it has too many open files")
        self.handle(events.Completed(effect.id, reply))

    async def _answer_query(self, query: NodeQuery) -> NodeReply | ErrorReply:
        if query.topic in queries.TOPICS:
            return await self._history.answer(query)
        if query.topic in user_services.TOPICS:
            return await self._users.answer(query)
        plan = partial(self._adoption_plans.answer, query)
        return await run_sync(plan, limiter=self._query_slot, abandon_on_cancel=True)

    async def _answer(self, request: Request) -> Reply:
        """Passes a request from a peer or a local user to the member, and waits for the reply."""
        sender, receiver = trio.open_memory_channel[Reply](1)
        request_id = next(self._ids)
        self._reply_senders[request_id] = sender.send_nowait
        self.handle(events.RequestReceived(request_id, request))
        return await receiver.receive()
