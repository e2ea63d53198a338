"""The job service: the Trio driver of the scheduler, which decides nothing itself."""

import base64
import itertools
import math
import os
import random
import shutil
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import assert_never

import msgpack
import trio

from rackbank.agents.cgroups.cpus import NodeCpus
from rackbank.agents.cgroups.enforcer import Enforcer
from rackbank.agents.children.conditions import read_conditions
from rackbank.agents.computing import compute_in_thread
from rackbank.agents.daemon.options import AgentOptions
from rackbank.agents.jobs.cache import CacheFolder
from rackbank.agents.jobs.children import SolverDriver, Spawner
from rackbank.agents.jobs.leases import LeaseFolder, LeaseProcesses, stored_leases
from rackbank.agents.jobs.monitoring import LoadMonitor, run_health_checks
from rackbank.agents.jobs.peers import PeerTransfers
from rackbank.agents.jobs.records import RecordFiles
from rackbank.agents.jobs.runners import RunnerDriver
from rackbank.agents.jobs.staging import StagingDriver
from rackbank.agents.logs import log
from rackbank.agents.network.endpoint import Endpoint
from rackbank.agents.network.links import Links
from rackbank.agents.network.local_server import Caller
from rackbank.agents.state_folder import CACHE, StateFolder
from rackbank.agents.vms.driver import VmDriver, VmHost
from rackbank.common.aliases import Json
from rackbank.common.codec import Malformed
from rackbank.common.errors import Failure
from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy.events import Event, InventoryChanged, Log, TimerFired, WakeAt
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.wire.local import LocalReply
from rackbank.scheduling import STRANGER_ID, events
from rackbank.scheduling.leases.messages import CreateLease, NodeSpec, User
from rackbank.scheduling.links import (
    LARGE_REQUEST_BYTES,
    LINK_MESSAGES,
    PEER_REPLIES,
    PEER_REQUESTS,
    decode_request,
)
from rackbank.scheduling.local_requests import (
    USER_REQUESTS,
    CreateVm,
    OpenSession,
    SubmitJob,
    UserRequest,
)
from rackbank.scheduling.resources import NO_RESOURCES, Resources, millicores_of
from rackbank.scheduling.scheduler import Scheduler
from rackbank.topology.address import split_address

LEASED_MEMORY_FRACTION = 0.9
"""The default part of a node's memory that leases can have. The rest is for the system."""
CACHE_DISK_FRACTION = 0.1


def prepare_codecs() -> None:
    for codec in (LINK_MESSAGES, PEER_REQUESTS, PEER_REPLIES, USER_REQUESTS):
        codec.prepare()


def read_jobs(state: Path) -> tuple[events.StoredJob, ...]:
    """The jobs in a state folder, the oldest first. This takes seconds if there are thousands."""
    (records := RecordFiles(state)).remove_leftovers()
    jobs = (each.abridged() for each in records.load_jobs())
    return tuple(sorted(jobs, key=lambda each: each.record.job.submitted_at))


class JobService:
    """Feeds events to the `Scheduler`, and passes each effect to the driver that performs it.

    The daemon has one `JobService` once jobs are enabled. At start-up the service recovers the
    leases, jobs, VMs and cached files that it finds in the state folder.
    """

    def __init__(
        self,
        options: AgentOptions,
        member: Member,
        state: StateFolder,
        enforcer: Enforcer | None,
        endpoint: Endpoint,
        nursery: trio.Nursery,
        notify_member: Callable[[Event], None],
        jobs: tuple[events.StoredJob, ...],
    ) -> None:
        self._events: deque[events.SchedulerEvent] = deque()
        self._inventory_changes: deque[InventoryChanged] = deque()
        self._ids = itertools.count()
        self._repliers: dict[int, Callable[[LocalReply | ErrorReply], None]] = {}
        self._wake_at, self._timer = math.inf, trio.CancelScope()
        self._tcp, self._notify_member, self._nursery = endpoint.tcp, notify_member, nursery
        self._records = RecordFiles(state.path)
        self._links = Links(endpoint.tcp, nursery, self._on_payloads)
        leases = LeaseFolder(state)
        is_under_systemd = bool(leases.home and leases.home.is_scope)
        spawner = self._spawner = Spawner(leases.label, by_systemd=is_under_systemd)
        # Tasks would otherwise inherit the agent's own affinity.
        affinity = NodeCpus(pinned=options.pinned).affinity() if sys.platform == "linux" else None
        processes = LeaseProcesses(leases, spawner, enforcer, affinity, notify_member)
        self._runners = RunnerDriver(processes, nursery, self.handle)
        cache, peers = CacheFolder(state.path.absolute() / CACHE), PeerTransfers(endpoint.tcp)
        self._staging = StagingDriver(cache, spawner, peers, nursery, self.handle)
        host = split_address(member.info.address)[0]
        vm_host = VmHost(member.info.name, host, str(options.cluster.absolute()))
        self._vms = VmDriver(vm_host, processes, peers, nursery, self.handle)
        self._solver = SolverDriver(nursery, self.handle)
        node_spec = _node_spec(options, enforcer, leases, state.path)
        self._scheduler = Scheduler(member, node_spec, random.SystemRandom(), options.dev_uid)
        self.lease_table = self._scheduler.lease_table
        log.info("jobs_on", leases_up_to=str(node_spec.capacity))
        vms = self._records.load_vms()
        cached = cache.load_files(), cache.task_folders()
        grants = self._recover(leases)  # Last, so that a read that fails leaves all work alone.
        self.handle(events.SchedulerStarted(grants, jobs, *cached, vms))
        load_monitor = LoadMonitor(host, self._staging)
        nursery.start_soon(load_monitor.run, self._scheduler.stager.throttle, self.handle)
        nursery.start_soon(self._run_timer)
        nursery.start_soon(self._records.run, self.handle)
        nursery.start_soon(run_health_checks, state.path, options.health_check, self.handle)

    def close(self) -> None:
        self._spawner.close()

    def handle(self, *new_events: events.SchedulerEvent) -> None:
        self._events += new_events
        while self._events:
            event = self._events.popleft()
            for effect in self._scheduler.handle(time.monotonic(), time.time(), event):
                self._perform(effect)

    async def serve(self, caller: Caller, body: object) -> dict[str, object]:
        """Answers a local user's request about jobs, leases or VMs.

        Commands and their output are bytes, so they cross the socket's JSON as msgpack in base 64.
        """
        try:
            decode = partial(USER_REQUESTS.decode, data := base64.b64decode(str(body)))
            request = (
                await compute_in_thread(decode) if len(data) > LARGE_REQUEST_BYTES else decode()
            )
        except (Malformed, ValueError):
            raise Failure("this agent doesn't know that request; upgrade it") from None
        user = User(caller.uid, caller.gid)
        if isinstance(request, SubmitJob | OpenSession | CreateVm):
            user = await _user_of(caller)
        if isinstance(request, SubmitJob | OpenSession):
            user = replace(user, conditions=_conditions_of(caller))
        return {"body": base64.b64encode(msgpack.packb(await self.ask(user, request))).decode()}

    async def ask_as_stranger(self, tag: str, fields: Json) -> Json:
        """Answers a request as it would for a user who owns nothing."""
        stranger = User(STRANGER_ID, STRANGER_ID)
        return await self.ask(stranger, USER_REQUESTS.validate(tag, fields))

    async def ask(self, user: User, request: UserRequest) -> Json:
        sender, receiver = trio.open_memory_channel[LocalReply | ErrorReply](1)
        self._repliers[request_id := next(self._ids)] = sender.send_nowait
        self.handle(events.UserRequestReceived(request_id, user, request))
        if isinstance(reply := await receiver.receive(), ErrorReply):
            raise reply.as_error()
        return reply.data

    def _recover(self, leases: LeaseFolder) -> tuple[CreateLease, ...]:
        found = list(stored_leases(leases.path))
        for cgroups in found:
            (self._vms if cgroups.grant.lease.is_vm else self._runners).recover(cgroups)
        return tuple(cgroups.grant for cgroups in found)

    def _perform(self, effect: events.SchedulerEffect) -> None:
        if isinstance(effect, events.RunnerEffect):
            self._runners.perform(effect)
            return
        match effect:
            case events.SendMessages():
                self._links.send(effect.address, [*map(LINK_MESSAGES.encode, effect.messages)])
            case events.DoDiskIo():
                self._records.queue(effect)
            case events.DoStagingIo():
                self._staging.begin(effect)
            case events.DoVmIo():
                self._vms.begin(effect)
            case InventoryChanged():
                self._inventory_changes.append(effect)
                self._nursery.start_soon(self._pass_inventory_change)
            case events.SolvePlacement():
                self._solver.begin(effect)
            case events.DoDecodeRequest():
                self._nursery.start_soon(self._decode, effect)
            case WakeAt():
                self._wake_at = effect.at
                self._timer.deadline = trio.current_time() + (effect.at - time.monotonic())
            case events.ReplyToUser():
                self._repliers.pop(effect.id)(effect.reply)
            case Log():
                (log.warning if effect.warning else log.info)(effect.event, **effect.fields)
            case _:
                assert_never(effect)

    def _on_payloads(self, address: str, payloads: list[bytes]) -> None:
        messages = []
        for payload in payloads:
            try:
                messages.append(LINK_MESSAGES.decode(payload))
            except Malformed as error:
                self._tcp.record_drop(error, address)
        self.handle(events.MessagesReceived(address, messages))

    async def _decode(self, effect: events.DoDecodeRequest) -> None:
        request = await compute_in_thread(partial(decode_request, effect.data))
        self.handle(events.IoCompleted(effect.id, request))

    async def _pass_inventory_change(self) -> None:
        """Deferred, as the member may not have started. The queue keeps changes in order."""
        self._notify_member(self._inventory_changes.popleft())

    async def _run_timer(self) -> None:
        while True:
            with trio.move_on_after(max(0.0, self._wake_at - time.monotonic())) as self._timer:
                await trio.sleep_forever()
            self.handle(TimerFired())


def _node_spec(
    options: AgentOptions, enforcer: Enforcer | None, leases: LeaseFolder, state: Path
) -> NodeSpec:
    """What this node offers to leases. A member without an enforcer has no CPUs."""
    if enforcer is None:
        return NodeSpec(NO_RESOURCES)
    machine_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    fraction = min(1.0, enforcer.cpus / (os.cpu_count() or 1))
    available = min(fraction * machine_bytes, leases.memory_bound())
    memory = options.memory or int(LEASED_MEMORY_FRACTION * available)
    capacity = Resources(millicores_of(enforcer.cpus), memory >> 20 << 20)
    if (cache := options.cache_size) is None:
        cache = int(CACHE_DISK_FRACTION * shutil.disk_usage(state).total)
    return NodeSpec(capacity, options.node_labels, os.geteuid() or None, cache)


async def _user_of(caller: Caller) -> User:
    owner = await caller.owner()
    if not _is_utf8(owner.user.name):
        raise Failure("your user name isn't UTF-8, which jobs need; run the command with `exec`")
    gids = tuple(group.id for group in owner.groups)
    names = tuple(group.name if _is_utf8(group.name) else "" for group in owner.groups)
    return User(caller.uid, caller.gid, gids, owner.user.name, names)


def _conditions_of(caller: Caller) -> str:
    if not caller.pid or sys.platform != "linux":
        return ""
    try:
        return read_conditions(caller.pid, caller.uid)
    except OSError:
        raise Failure("the agent can't read your process's limits, which tasks inherit") from None


def _is_utf8(name: str) -> bool:
    """A directory may hold any bytes, and a message can't."""
    return name.encode(errors="ignore").decode() == name
