"""The scheduler's Trio driver. Like the daemon, it decides nothing."""

import base64
import itertools
import math
import os
import random
import shutil
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import assert_never

import msgpack
import trio

from rackbank.agents.daemon.logs import log
from rackbank.agents.daemon.options import Options
from rackbank.agents.jobs.gauge import Gauge
from rackbank.agents.jobs.health import keep_checking
from rackbank.agents.jobs.leases import LeaseFolder, stored_leases
from rackbank.agents.jobs.processes import LeaseProcesses
from rackbank.agents.jobs.records import Records
from rackbank.agents.jobs.runners import Runners
from rackbank.agents.jobs.solving import Solver
from rackbank.agents.jobs.spawning import Spawner
from rackbank.agents.jobs.staging.driver import StagingDriver
from rackbank.agents.jobs.staging.peers import Peers
from rackbank.agents.jobs.staging.store import Store
from rackbank.agents.local.callers import Caller
from rackbank.agents.network.endpoint import Endpoint
from rackbank.agents.network.links import Links
from rackbank.agents.state import CACHE, State
from rackbank.agents.vms.driver import Site, VmDriver
from rackbank.agents.work import Enforcer
from rackbank.common.codec import Malformed
from rackbank.hierarchy.events import Event, HoldingsChanged, Log, TimerFired, WakeAt
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.wire.local import Result
from rackbank.hierarchy.wire.requests import Problem
from rackbank.scheduling import events
from rackbank.scheduling.resources import NOTHING, Size, millicores_of
from rackbank.scheduling.scheduler import Scheduler
from rackbank.scheduling.wire import links, local
from rackbank.scheduling.wire.leases import Book, Supply, User
from rackbank.topology.address import split_address
from rackbank.topology.text.inputs import Failure

LEASED_MEMORY_PART = 0.9
"""The rest is for the system."""
CACHE_DISK_PART = 0.1


def prepare_codecs() -> None:
    for codec in (links.MESSAGES, links.QUESTIONS, links.REPLIES, local.LOCAL_REQUESTS):
        codec.prepare()


class JobService:
    def __init__(
        self,
        options: Options,
        member: Member,
        state: State,
        enforcer: Enforcer | None,
        endpoint: Endpoint,
        nursery: trio.Nursery,
        tell_member: Callable[[Event], None],
    ) -> None:
        self._events: deque[events.Event] = deque()
        self._inventory_changes: deque[HoldingsChanged] = deque()
        self._ids = itertools.count()
        self._answers: dict[int, Callable[[Result | Problem], None]] = {}
        self._wake_at, self._timer = math.inf, trio.CancelScope()
        self._exchanges, self._tell_member, self._nursery = endpoint.exchanges, tell_member, nursery
        self._records = Records(state.path)
        self._links = Links(endpoint.exchanges, nursery, self._on_payloads)
        leases = LeaseFolder(state)
        is_under_systemd = bool(leases.home and leases.home.is_scope)
        self._spawner = Spawner(leases.label, by_systemd=is_under_systemd)
        processes = LeaseProcesses(leases, self._spawner, enforcer, options.pinned, tell_member)
        self._runners = Runners(processes, nursery, self.handle)
        store, peers = Store(state.path.absolute() / CACHE), Peers(endpoint.exchanges)
        self._staging = StagingDriver(store, self._spawner, peers, nursery, self.handle)
        host = split_address(member.card.address)[0]
        site = Site(member.card.name, host, str(options.cluster.absolute()))
        self._vms = VmDriver(site, processes, self._spawner, peers, nursery, self.handle)
        self._solver = Solver(nursery, self.handle)
        supply = _supply(options, enforcer, leases, state.path)
        self._scheduler = Scheduler(member, supply, random.SystemRandom(), options.dev_uid)
        self.ledger = self._scheduler.ledger
        log.info("jobs_on", leases_up_to=str(supply.capacity))
        wall_offset_s = time.time() - time.monotonic()
        self._records.sweep()
        found = self._recover(leases), self._records.kept(), store.copies(), store.handouts()
        self.handle(events.Started(wall_offset_s, *found, self._records.kept_vms()))
        gauge = Gauge(host, self._staging)
        nursery.start_soon(gauge.keep_measuring, self._scheduler.stager.traffic, self.handle)
        nursery.start_soon(self._keep_time)
        nursery.start_soon(self._records.run, self.handle)
        nursery.start_soon(keep_checking, state.path, options.health_check, self.handle)

    def close(self) -> None:
        self._spawner.close()

    def handle(self, *happened: events.Event) -> None:
        self._events += happened
        while self._events:
            for effect in self._scheduler.handle(time.monotonic(), self._events.popleft()):
                self._perform(effect)

    async def serve(self, caller: Caller, body: object) -> dict[str, object]:
        """Commands and output are bytes, so they cross the socket's JSON as msgpack, in base 64."""
        try:
            request = local.LOCAL_REQUESTS.decode(base64.b64decode(str(body)))
        except (Malformed, ValueError):
            raise Failure("this agent doesn't know that request; upgrade it") from None
        user = User(caller.uid, caller.gid)
        if isinstance(request, local.Submit | local.Open | local.CreateVm):
            user = await trio.to_thread.run_sync(_user_of, caller)
        sender, receiver = trio.open_memory_channel[Result | Problem](1)
        self._answers[request_id := next(self._ids)] = sender.send_nowait
        self.handle(events.Asked(request_id, user, request))
        if isinstance(reply := await receiver.receive(), Problem):
            raise reply.as_error()
        return {"body": base64.b64encode(msgpack.packb(reply.data)).decode()}

    def _recover(self, leases: LeaseFolder) -> tuple[Book, ...]:
        found = list(stored_leases(leases.path))
        for cgroups in found:
            (self._vms if cgroups.booking.lease.is_vm else self._runners).recover(cgroups)
        return tuple(cgroups.booking for cgroups in found)

    def _perform(self, effect: events.Effect) -> None:
        if isinstance(effect, events.RunnerEffect):
            self._runners.perform(effect)
            return
        match effect:
            case events.Send():
                self._links.send(effect.address, [*map(links.MESSAGES.encode, effect.messages)])
            case events.UseDisk():
                self._records.queue(effect)
            case events.DoChore():
                self._staging.begin(effect)
            case events.DoVmChore():
                self._vms.begin(effect)
            case HoldingsChanged():
                self._inventory_changes.append(effect)
                self._nursery.start_soon(self._announce)
            case events.Solve():
                self._solver.begin(effect)
            case WakeAt():
                self._wake_at = effect.at
                self._timer.deadline = trio.current_time() + (effect.at - time.monotonic())
            case events.Answer():
                self._answers.pop(effect.id)(effect.reply)
            case Log():
                (log.warning if effect.warning else log.info)(effect.event, **effect.fields)
            case _:
                assert_never(effect)

    def _on_payloads(self, address: str, payloads: list[bytes]) -> None:
        messages = []
        for payload in payloads:
            try:
                messages.append(links.MESSAGES.decode(payload))
            except Malformed as fault:
                self._exchanges.note(fault, address)
        self.handle(events.Received(address, messages))

    async def _announce(self) -> None:
        """Not at once, as the member may have yet to start. Tasks start in any order."""
        self._tell_member(self._inventory_changes.popleft())

    async def _keep_time(self) -> None:
        while True:
            with trio.move_on_after(max(0.0, self._wake_at - time.monotonic())) as self._timer:
                await trio.sleep_forever()
            self.handle(TimerFired())


def _supply(
    options: Options, enforcer: Enforcer | None, leases: LeaseFolder, state: Path
) -> Supply:
    if enforcer is None:
        return Supply(NOTHING)
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    part = min(1.0, enforcer.cpus / (os.cpu_count() or 1))
    memory = options.memory or int(LEASED_MEMORY_PART * min(part * machine, leases.memory_bound()))
    capacity = Size(millicores_of(enforcer.cpus), memory >> 20 << 20)
    cache = options.cache_size
    if cache is None:
        cache = int(CACHE_DISK_PART * shutil.disk_usage(state).total)
    return Supply(capacity, options.node_labels, os.geteuid() or None, cache)


def _user_of(caller: Caller) -> User:
    name, groups = caller.identity()
    names = tuple(filter(None, groups.values()))
    return User(caller.uid, caller.gid, tuple(groups), name, names)
