"""Gives each simulated member a scheduler, feeds it events, and performs the effects."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import assert_never

from rackbank.common.rpc import Problem
from rackbank.hierarchy.events import InventoryChanged, Log, TimerFired, WakeAt
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.wire.local import LocalReply
from rackbank.scheduling import events
from rackbank.scheduling.leases.messages import CreateLease, NodeSpec, User
from rackbank.scheduling.leases.task_queue import TaskUpdates
from rackbank.scheduling.links import LINK_MESSAGES
from rackbank.scheduling.local_requests import UserRequest
from rackbank.scheduling.placement import solvers
from rackbank.scheduling.resources import Resources, millicores_of
from rackbank.scheduling.scheduler import DEFAULT_STRATEGIES, Scheduler, Strategies
from rackbank.scheduling.staging.prices import MEASURE_S
from rackbank.sims.cluster.members import MemberDriver
from rackbank.sims.cluster.network import Flow
from rackbank.sims.cluster.transport import SimAgent
from rackbank.sims.cluster.world import SimHost, World
from rackbank.sims.jobs.runner import SimRunner, TaskScript, run_for_last_argument
from rackbank.sims.jobs.staging import SimStagingDriver
from rackbank.sims.jobs.storage import DEFAULT_HARDWARE, SimDisk, SimStorage, StorageHardware
from rackbank.sims.jobs.vms import SimHypervisor

MEMORY_PER_CPU = 4 << 30
SYNC_S = 0.002
START_S = 0.002
"""For a write to reach the disk, and for a runner to start or stop."""
SOLVE_S, SOLVE_S_PER_TASK = 0.002, 30e-6
BREAKS_PER_LOSS = 0.25
"""Of the packets that a network loses, this part break a link, and so lose its messages."""
USER = User(1000, 1000, (1000,), "user", ("user",))


def default_supply(host: SimHost) -> NodeSpec:
    cpus = host.machine.cpus
    return NodeSpec(Resources(millicores_of(cpus), int(cpus * MEMORY_PER_CPU)))


@dataclass(slots=True, eq=False)
class SchedulerHost:
    """One host's scheduler. Its disk and its runners outlive that."""

    agent: SimAgent
    disk: SimDisk = field(default_factory=SimDisk)
    runners: dict[str, SimRunner] = field(default_factory=dict)
    member: Member | None = None
    staging: SimStagingDriver | None = None
    scheduler: Scheduler | None = None
    wake_at: float = math.inf
    timer_at: float = math.inf
    inbox: dict[str, deque[tuple[int, list[bytes]]]] = field(default_factory=dict)
    held: list[events.SchedulerEvent] = field(default_factory=list)

    @property
    def is_up(self) -> bool:
        return self.member is not None and self.member is self.agent.member


class SchedulerDriver:
    def __init__(
        self,
        world: World,
        members: MemberDriver,
        supply_of: Callable[[SimHost], NodeSpec] = default_supply,
        script: TaskScript = run_for_last_argument,
        hardware: StorageHardware = DEFAULT_HARDWARE,
        methods: Strategies = DEFAULT_STRATEGIES,
    ) -> None:
        self.storage, self._methods = SimStorage(world, hardware), methods
        self._staging_drivers: dict[str, SimStagingDriver] = {}
        self._is_measuring = False
        self.has_solver = True
        self.on_read: Callable[[CreateLease, int, int], None] | None = None
        """Is told of each task that opens its input, and which generation of it that finds."""
        self._clock, self._network, self.members = world.clock, world.network, members
        self._rng = world.rng("schedulers")
        self._supply_of, self._script = supply_of, script
        self.hosts = {name: SchedulerHost(agent) for name, agent in members.agents.items()}
        self.hypervisor = SimHypervisor(
            world, lambda name, event: self.deliver(self.hosts[name], event)
        )
        self._answers: dict[int, Callable[[LocalReply | Problem], None]] = {}
        self._ids = itertools.count(1)
        self.logged: Counter[str] = Counter()
        self.after_step: Callable[[SchedulerHost], None] | None = None
        members.on_start, members.on_end, members.on_wipe = self._start, self._end, self._wipe
        for agent in members.agents.values():
            if agent.member:
                self._start(agent)

    def ask(
        self,
        name: str,
        request: UserRequest,
        answered: Callable[[LocalReply | Problem], None],
        user: User = USER,
    ) -> None:
        self._answers[request_id := next(self._ids)] = answered
        self.deliver(self.hosts[name], events.UserRequestReceived(request_id, user, request))

    def crash(self, name: str) -> None:
        """The whole machine, with its tasks."""
        self.members.kill(name)
        for runner in self.hosts[name].runners.values():
            runner.end()
        self.hosts[name].runners = {}
        self.hypervisor.crash(name)

    def deliver(self, post: SchedulerHost, event: events.SchedulerEvent) -> None:
        now = self._clock.now
        if not post.is_up or post.scheduler is None:
            return
        if now < post.agent.resumes_at or post.held:
            if not post.held:
                self._clock.at(post.agent.resumes_at, self._resume, post)
            post.held.append(event)
            return
        for effect in post.scheduler.handle(now, event):
            self._perform(post, effect)
        if self.after_step:
            self.after_step(post)
        if post.wake_at < post.timer_at:
            post.timer_at = post.wake_at
            self._clock.at(post.wake_at, self._on_timer, post, post.wake_at)

    def _start(self, agent: SimAgent) -> None:
        assert agent.member
        post = self.hosts[agent.host.name]
        post.member, post.wake_at, post.timer_at = agent.member, math.inf, math.inf
        supply = replace(self._supply_of(agent.host), cache_bytes=self.storage.hardware.cache)
        post.scheduler = Scheduler(agent.member, supply, self._rng, methods=self._methods)
        post.staging = SimStagingDriver(
            self._clock, self.storage, agent.host, self._staging_drivers
        )
        for runner in post.runners.values():
            runner.has_agent = True
        bookings = tuple(runner.booking for runner in post.runners.values())
        bookings += self.hypervisor.leases_on(agent.host.name)
        local = self.storage.by_host[agent.host.name]
        copies = tuple(cached.copy for cached in local.cache.values())
        handouts = tuple((uid, name) for name, (uid, _) in local.task_folders.items())
        found = bookings, post.disk.stored_jobs(), copies, handouts, tuple(post.disk.vms.values())
        self.deliver(post, events.SchedulerStarted(0.0, *found))

    def _end(self, agent: SimAgent) -> None:
        post = self.hosts[agent.host.name]
        if post.staging:
            post.staging.close()
        self.hypervisor.lose_agent(agent.host.name)
        post.scheduler, post.staging, post.held, post.inbox = None, None, [], {}
        for runner in post.runners.values():
            runner.has_agent = False

    def _wipe(self, agent: SimAgent) -> None:
        self.hosts[agent.host.name].disk = SimDisk()
        self.storage.by_host[agent.host.name].cache.clear()

    def _perform(self, post: SchedulerHost, effect: events.SchedulerEffect) -> None:
        match effect:
            case events.SendMessages():
                self._send(post, effect)
            case WakeAt():
                post.wake_at = effect.at
            case events.ReplyToUser():
                self._clock.after(0.0, self._answers.pop(effect.id), effect.reply)
            case events.DoDiskIo():
                self._clock.after(SYNC_S, self._use_disk, post, post.member, effect)
            case Log():
                self.logged[effect.event] += 1
            case events.DoStagingIo():
                self._do_chore(post, effect)
            case events.DoVmIo():
                self.hypervisor.do(
                    post.agent.host, effect.request, self._completer(post, effect.id)
                )
            case InventoryChanged():
                self._clock.after(0.0, self._announce, post, post.member, effect)
            case events.SolvePlacement():
                self._solve(post, effect)
            case events.PassStagingResult():
                if runner := post.runners.get(effect.lease):
                    runner.supply(effect.attempt, effect.result)
            case events.StartRunner(booking):
                speak = partial(self._on_tidings, post, booking.lease.id)
                post.runners[booking.lease.id] = SimRunner(
                    self._clock, booking, self._script, speak, self._read
                )
            case events.StopRunner():
                self._clock.after(START_S, self._remove, post, effect.lease)
            case events.InstructRunner():
                if runner := post.runners.get(effect.lease):
                    runner.instruct(effect.instruction)
            case events.EvictRunner():
                if runner := post.runners.get(effect.lease):
                    runner.evict()
            case events.ResizeRunner():
                if runner := post.runners.get(effect.lease.id):
                    runner.booking = replace(runner.booking, lease=effect.lease)
            case _:
                assert_never(effect)

    def _send(self, post: SchedulerHost, send: events.SendMessages) -> None:
        if (agent := self.members.transport.by_address.get(send.address)) is None:
            return
        source, target, conditions = post.agent.host, agent.host, self._network.conditions
        if not source.link.connects(target.link):
            return
        if conditions.loss and self._rng.random() < BREAKS_PER_LOSS * conditions.loss:
            return
        receiver, encoded = self.hosts[target.name], [*map(LINK_MESSAGES.encode, send.messages)]
        receiver.inbox.setdefault(source.address, deque()).append(
            (serial := next(self._ids), encoded)
        )
        size = sum(map(len, encoded))
        self._network.stream(
            source.link, target.link, size, self._arrive, receiver, source.address, serial
        )

    def _arrive(self, post: SchedulerHost, address: str, serial: int) -> None:
        """With all that it has overtaken, since a link never delivers out of order."""
        while (inbox := post.inbox.get(address)) and inbox[0][0] <= serial:
            messages = [*map(LINK_MESSAGES.decode, inbox.popleft()[1])]
            if not inbox:
                del post.inbox[address]
            self.deliver(post, events.MessagesReceived(address, messages))

    def _use_disk(self, post: SchedulerHost, member: Member | None, use: events.DoDiskIo) -> None:
        if post.is_up and post.member is member:
            data = post.disk.do(use.request, is_full=post.agent.disk_full)
            self.deliver(post, events.IoCompleted(use.id, data))

    def _tell(
        self, post: SchedulerHost, member: Member | None, event: events.SchedulerEvent
    ) -> None:
        if post.member is member:
            self.deliver(post, event)

    def _completer(self, post: SchedulerHost, chore_id: int) -> Callable[[object], None]:
        member = post.member
        return lambda outcome: self._tell(post, member, events.IoCompleted(chore_id, outcome))

    def _announce(
        self, post: SchedulerHost, member: Member | None, change: InventoryChanged
    ) -> None:
        if post.agent.member is member:
            self.members.deliver(post.agent, change)

    def _do_chore(self, post: SchedulerHost, do: events.DoStagingIo) -> None:
        assert post.staging
        post.staging.do(do.request, self._completer(post, do.id))
        if not self._is_measuring:  # A cluster without data is spared this.
            self._is_measuring = True
            self._clock.after(0.0, self._measure)

    def _measure(self) -> None:
        self.storage.flows.catch_up()
        for post in self.hosts.values():
            if post.staging and post.scheduler:
                usage = post.staging.usage(MEASURE_S)
                if any(usage) or not post.scheduler.stager.throttle.is_quiet:
                    self.deliver(post, events.UtilizationMeasured(usage))
        self._clock.after(MEASURE_S, self._measure)

    def _solve(self, post: SchedulerHost, solve: events.SolvePlacement) -> None:
        solution = solvers.solve(solve.problem) if self.has_solver else solvers.NO_SOLVER
        solved = events.PlacementSolved(solve.id, solution)
        tasks = sum(len(job.tasks) for group in solve.problem.groups for job in group.jobs)
        at = self._clock.now + SOLVE_S + SOLVE_S_PER_TASK * tasks
        self._clock.at(at, self._tell, post, post.member, solved)

    def _read(
        self, booking: CreateLease, task: int, path: str, then: Callable[[], None]
    ) -> Callable[[], None]:
        local, flows = self.storage.by_host[booking.lease.node], self.storage.flows
        if cached := local.task_folders.get(path, (0, None))[1]:
            length, generation = 0 if cached.is_in_memory else cached.copy.length, cached.generation
            cached.is_in_memory = False
        else:
            length, generation = local.files[path].length, local.files[path].generation
        if self.on_read:
            self.on_read(booking, task, generation)
        return partial(flows.cancel, flows.start(Flow(length, [local.disk], then)))

    def _on_tidings(self, post: SchedulerHost, lease: str, tidings: TaskUpdates) -> None:
        self.deliver(post, events.RunnerReported(lease, tidings))

    def _remove(self, post: SchedulerHost, lease: str) -> None:
        if runner := post.runners.pop(lease, None):
            runner.end()
            self.deliver(post, events.RunnerEnded(lease))

    def _on_timer(self, post: SchedulerHost, at: float) -> None:
        if at == post.timer_at:
            post.timer_at = post.wake_at = math.inf
            self.deliver(post, TimerFired())

    def _resume(self, post: SchedulerHost) -> None:
        held, post.held = post.held, []
        for event in held:
            self.deliver(post, event)
