"""Runs a real `Scheduler` beside each simulated member, and performs the scheduler's effects."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import assert_never

from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy.events import InventoryChanged, Log, TimerFired, WakeAt
from rackbank.hierarchy.wire.local import LocalReply
from rackbank.scheduling import events
from rackbank.scheduling.leases.messages import CreateLease, NodeSpec, User
from rackbank.scheduling.leases.task_queue import TaskUpdates
from rackbank.scheduling.links import LINK_MESSAGES, decode_request
from rackbank.scheduling.local_requests import UserRequest
from rackbank.scheduling.placement import solvers
from rackbank.scheduling.resources import Resources, millicores_of
from rackbank.scheduling.scheduler import DEFAULT_STRATEGIES, Scheduler, Strategies
from rackbank.scheduling.staging.prices import MEASURE_S
from rackbank.sims.cluster.members import MemberDriver, SimAgent
from rackbank.sims.cluster.network import Callback, Flow
from rackbank.sims.cluster.world import SimHost, World
from rackbank.sims.jobs.runner import SimRunner, TaskScript, run_for_last_argument
from rackbank.sims.jobs.staging import SimStagingDriver
from rackbank.sims.jobs.storage import DEFAULT_HARDWARE, SimDisk, SimStorage, StorageHardware
from rackbank.sims.jobs.vms import SimHypervisor

OnReply = Callable[[LocalReply | ErrorReply], None]

MEMORY_PER_CPU = 4 << 30
SYNC_S = 0.002
"""The time for a write to reach the disk."""
STOP_S = 0.002
"""The time for a runner to stop."""
SOLVE_S, SOLVE_S_PER_TASK = 0.002, 30e-6
"""The time that the placement solver takes."""
BREAKS_PER_LOSS = 0.25
"""The part of the network's lost packets that break a connection, and so lose its messages."""
USER = User(1000, 1000, (1000,), "user", ("user",))
_decode = lru_cache(maxsize=256)(LINK_MESSAGES.decode)
"""Heartbeats and renewals repeat, and nothing changes a message that it has received."""


def default_node_spec(host: SimHost) -> NodeSpec:
    cpus = host.machine.cpus
    return NodeSpec(Resources(millicores_of(cpus), int(cpus * MEMORY_PER_CPU)))


@dataclass(slots=True, eq=False)
class SchedulerHost:
    """One host's scheduler, with the disk and the runners that outlive it."""

    agent: SimAgent
    disk: SimDisk = field(default_factory=SimDisk)
    runners: dict[str, SimRunner] = field(default_factory=dict)
    staging: SimStagingDriver | None = None
    scheduler: Scheduler | None = None
    """None while the agent isn't running."""
    wake_at: float = math.inf
    timer_at: float = math.inf
    inbox: dict[str, deque[tuple[int, list[bytes]]]] = field(default_factory=dict)
    """By sender: numbered batches of encoded messages that are still on the network."""
    delayed: list[events.SchedulerEvent] = field(default_factory=list)
    """The events that arrived while the agent was paused."""

    @property
    def is_up(self) -> bool:
        return self.scheduler is not None

    def unless_restarted(self, action: Callable[..., None]) -> Callable[..., None]:
        """Wraps a callback so that it does nothing once the present scheduler has ended."""
        scheduler = self.scheduler
        return lambda *arguments: action(*arguments) if self.scheduler is scheduler else None


class SchedulerDriver:
    """Starts and ends each host's scheduler with its agent, and does all of its I/O."""

    def __init__(
        self,
        world: World,
        members: MemberDriver,
        spec_of: Callable[[SimHost], NodeSpec] = default_node_spec,
        script: TaskScript = run_for_last_argument,
        hardware: StorageHardware = DEFAULT_HARDWARE,
        strategies: Strategies = DEFAULT_STRATEGIES,
    ) -> None:
        self.storage, self._strategies = SimStorage(world, hardware), strategies
        self._staging: dict[str, SimStagingDriver] = {}
        self._is_measuring = False
        self.has_solver = True
        self.on_read: Callable[[CreateLease, int, int], None] | None = None
        """Called with the lease, task and file generation whenever a task opens its input."""
        self._clock, self._network, self.members = world.clock, world.network, members
        self._rng = world.rng("schedulers")
        self._spec_of, self._script = spec_of, script
        self.hosts = {name: SchedulerHost(agent) for name, agent in members.agents.items()}
        self.hypervisor = SimHypervisor(world, lambda name, e: self.deliver(self.hosts[name], e))
        self._on_reply: dict[int, OnReply] = {}
        self._ids = itertools.count(1)
        self.logged: Counter[str] = Counter()
        self.after_step: Callable[[SchedulerHost], None] | None = None
        members.on_start, members.on_end, members.on_wipe = self._start, self._end, self._wipe
        for agent in members.agents.values():
            if agent.member:
                self._start(agent)

    def request(self, name: str, request: UserRequest, done: OnReply, user: User = USER) -> None:
        """Sends a request to a host's scheduler, as a local user would."""
        self._on_reply[request_id := next(self._ids)] = done
        self.deliver(self.hosts[name], events.UserRequestReceived(request_id, user, request))

    def crash(self, name: str) -> None:
        """Crashes the whole machine, which ends its tasks and VMs as well as its agent."""
        self.members.kill(name)
        for runner in self.hosts[name].runners.values():
            runner.end()
        self.hosts[name].runners = {}
        self.hypervisor.crash(name)

    def deliver(self, host: SchedulerHost, event: events.SchedulerEvent) -> None:
        now = self._clock.now
        if host.scheduler is None:
            return
        if now < host.agent.resumes_at or host.delayed:
            if not host.delayed:
                self._clock.at(host.agent.resumes_at, self._resume, host)
            host.delayed.append(event)
            return
        for effect in host.scheduler.handle(now, now + (self.members.wall_offset_s or 0.0), event):
            self._perform(host, effect)
        if self.after_step:
            self.after_step(host)
        if host.wake_at < host.timer_at:
            host.timer_at = host.wake_at
            self._clock.at(host.wake_at, self._on_timer, host, host.wake_at)

    def _start(self, agent: SimAgent) -> None:
        assert agent.member
        host = self.hosts[agent.host.name]
        host.wake_at = host.timer_at = math.inf
        spec = replace(self._spec_of(agent.host), cache_bytes=self.storage.hardware.cache)
        host.scheduler = Scheduler(agent.member, spec, self._rng, strategies=self._strategies)
        host.staging = SimStagingDriver(self._clock, self.storage, agent.host, self._staging)
        for runner in host.runners.values():
            runner.has_agent = True
        leases = tuple(runner.create for runner in host.runners.values())
        leases += self.hypervisor.leases_on(agent.host.name)
        local = self.storage.by_host[agent.host.name]
        copies = tuple(cached.copy for cached in local.cache.values())
        folders = tuple((uid, name) for name, (uid, _) in local.task_folders.items())
        found = leases, host.disk.stored_jobs(), copies, folders, tuple(host.disk.vms.values())
        self.deliver(host, events.SchedulerStarted(*found))

    def _end(self, agent: SimAgent) -> None:
        host = self.hosts[agent.host.name]
        if host.staging:
            host.staging.close()
        self.hypervisor.lose_agent(agent.host.name)
        host.scheduler, host.staging, host.delayed, host.inbox = None, None, [], {}
        for runner in host.runners.values():
            runner.has_agent = False

    def _wipe(self, agent: SimAgent) -> None:
        self.hosts[agent.host.name].disk = SimDisk()
        self.storage.by_host[agent.host.name].cache.clear()

    def _perform(self, host: SchedulerHost, effect: events.SchedulerEffect) -> None:
        match effect:
            case events.SendMessages():
                self._send(host, effect)
            case WakeAt():
                host.wake_at = effect.at
            case events.ReplyToUser():
                self._clock.after(0.0, self._on_reply.pop(effect.id), effect.reply)
            case events.DoDiskIo():
                self._clock.after(SYNC_S, host.unless_restarted(self._do_disk_io), host, effect)
            case Log():
                self.logged[effect.event] += 1
            case events.DoStagingIo():
                self._do_staging_io(host, effect)
            case events.DoDecodeRequest():
                done = self._completer(host, effect.id)
                self._clock.after(0.0, done, decode_request(effect.data))
            case events.DoVmIo():
                done = self._completer(host, effect.id)
                self.hypervisor.do(host.agent.host, effect.request, done)
            case InventoryChanged():
                deliver = host.unless_restarted(self.members.deliver)
                self._clock.after(0.0, deliver, host.agent, effect)
            case events.SolvePlacement():
                self._solve(host, effect)
            case events.PassStagingResult():
                if runner := host.runners.get(effect.lease):
                    runner.queue.on_staged(effect.attempt, effect.result)
                    runner.step()
            case events.StartRunner(create):
                lease = create.lease.id
                send = partial(self._on_updates, host, lease)
                host.runners[lease] = SimRunner(self._clock, create, self._script, send, self._read)
            case events.StopRunner():
                self._clock.after(STOP_S, self._remove, host, effect.lease)
            case events.InstructRunner():
                if runner := host.runners.get(effect.lease):
                    runner.queue.instruct(effect.instruction)
                    runner.step()
            case events.EvictRunner():
                if runner := host.runners.get(effect.lease):
                    runner.queue.evict()
                    runner.step()
            case events.ResizeRunner():
                if runner := host.runners.get(effect.lease.id):
                    runner.create = replace(runner.create, lease=effect.lease)
            case _:
                assert_never(effect)

    def _send(self, host: SchedulerHost, send: events.SendMessages) -> None:
        if (agent := self.members.transport.by_address.get(send.address)) is None:
            return
        source, target, conditions = host.agent.host, agent.host, self._network.conditions
        if not source.link.connects(target.link):
            return
        if conditions.loss and self._rng.random() < BREAKS_PER_LOSS * conditions.loss:
            return
        receiver, encoded = self.hosts[target.name], [*map(LINK_MESSAGES.encode, send.messages)]
        serial, size = next(self._ids), sum(map(len, encoded))
        receiver.inbox.setdefault(source.address, deque()).append((serial, encoded))
        arrive = partial(self._arrive, receiver, source.address, serial)
        self._network.stream(source.link, target.link, size, arrive)

    def _arrive(self, host: SchedulerHost, address: str, serial: int) -> None:
        """Delivers a batch, after any earlier ones that it overtook, as TCP keeps the order."""
        while (inbox := host.inbox.get(address)) and inbox[0][0] <= serial:
            messages = [*map(_decode, inbox.popleft()[1])]
            if not inbox:
                del host.inbox[address]
            self.deliver(host, events.MessagesReceived(address, messages))

    def _do_disk_io(self, host: SchedulerHost, effect: events.DoDiskIo) -> None:
        data = host.disk.do(effect.request, is_full=host.agent.disk_full)
        self.deliver(host, events.IoCompleted(effect.id, data))

    def _completer(self, host: SchedulerHost, request_id: int) -> Callable[[object], None]:
        """The callback that delivers the result of an I/O request."""
        deliver = host.unless_restarted(self.deliver)
        return lambda result: deliver(host, events.IoCompleted(request_id, result))

    def _do_staging_io(self, host: SchedulerHost, effect: events.DoStagingIo) -> None:
        assert host.staging
        host.staging.do(effect.request, self._completer(host, effect.id))
        if not self._is_measuring:  # A cluster that stages no data never needs measuring.
            self._is_measuring = True
            self._clock.after(0.0, self._measure)

    def _measure(self) -> None:
        self.storage.flows.catch_up()
        for host in self.hosts.values():
            if host.staging and host.scheduler:
                usage = host.staging.usage(MEASURE_S)
                if any(usage) or not host.scheduler.stager.throttle.is_quiet:
                    self.deliver(host, events.UtilizationMeasured(usage))
        self._clock.after(MEASURE_S, self._measure)

    def _solve(self, host: SchedulerHost, solve: events.SolvePlacement) -> None:
        solution = solvers.solve(solve.problem) if self.has_solver else solvers.NO_SOLVER
        solved = events.PlacementSolved(solve.id, solution)
        tasks = sum(len(job.tasks) for group in solve.problem.groups for job in group.jobs)
        at = self._clock.now + SOLVE_S + SOLVE_S_PER_TASK * tasks
        self._clock.at(at, host.unless_restarted(self.deliver), host, solved)

    def _read(self, create: CreateLease, task: int, path: str, then: Callback) -> Callback:
        local, flows = self.storage.by_host[create.lease.node], self.storage.flows
        if cached := local.task_folders.get(path, (0, None))[1]:
            length, generation = 0 if cached.is_in_memory else cached.copy.length, cached.generation
            cached.is_in_memory = False
        else:
            length, generation = local.files[path].length, local.files[path].generation
        if self.on_read:
            self.on_read(create, task, generation)
        return partial(flows.cancel, flows.start(Flow(length, [local.disk], then)))

    def _on_updates(self, host: SchedulerHost, lease: str, updates: TaskUpdates) -> None:
        self.deliver(host, events.RunnerReported(lease, updates))

    def _remove(self, host: SchedulerHost, lease: str) -> None:
        if runner := host.runners.pop(lease, None):
            runner.end()
            self.deliver(host, events.RunnerEnded(lease))

    def _on_timer(self, host: SchedulerHost, at: float) -> None:
        if at == host.timer_at:
            host.timer_at = host.wake_at = math.inf
            self.deliver(host, TimerFired())

    def _resume(self, host: SchedulerHost) -> None:
        delayed, host.delayed = host.delayed, []
        for event in delayed:
            self.deliver(host, event)
