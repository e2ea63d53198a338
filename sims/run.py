"""Runs a scenario under one algorithm, and samples the CPU that each class really got."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from rackbank.common.errors import BadInput
from rackbank.common.gc_tuning import infrequent_gc
from rackbank.policy.file import shares_as_toml
from rackbank.sims.algorithm import Algorithm, ManagerChange
from rackbank.sims.baselines.static import StaticBaseline
from rackbank.sims.baselines.stride import StrideBaseline
from rackbank.sims.cluster.members import MemberDriver
from rackbank.sims.cluster.network import NetworkConditions
from rackbank.sims.cluster.world import MachineErrors, World
from rackbank.sims.extras import require_package
from rackbank.sims.ideal import solve_ideal
from rackbank.sims.jobs.workload import JobWorkload, SimJobStatus, policy_with_jobs
from rackbank.sims.scenario.reader import Scenario
from rackbank.sims.scenario.tables import FaultTable
from rackbank.sims.scenario.timeline import DemandChange, demand_changes, inject_fault

AlgorithmFactory = Callable[[World, Scenario], Algorithm]
"""Puts an algorithm's agents on the hosts of a world."""


@dataclass(frozen=True, slots=True)
class PeriodSample:
    """Actual and ideal CPUs by leaf, averaged over the period that ends at time `t`."""

    t: float
    usage: dict[str, float]
    ideal: dict[str, float]


@dataclass(frozen=True, slots=True)
class InjectedFault:
    """A fault that was injected at time `t`, and the members that it hit."""

    t: float
    action: str
    members: list[str]


@dataclass(frozen=True, slots=True)
class MemberTraffic:
    """One member's messages and bytes a second, in and out, over the run's second half."""

    member: str
    messages: float
    bytes: float


@dataclass
class RunResult:
    """Everything that one run of a scenario recorded."""

    capacity: float
    period_s: float
    manager_changes: list[ManagerChange]
    samples: list[PeriodSample] = field(default_factory=list)
    faults: list[InjectedFault] = field(default_factory=list)
    changed_at: list[float] = field(default_factory=list)
    """The times at which the load changed."""
    jobs: list[SimJobStatus] = field(default_factory=list)
    busiest: MemberTraffic = MemberTraffic("", 0.0, 0.0)


def _real_members(world: World, scenario: Scenario) -> MemberDriver:
    text = policy_with_jobs(scenario) if scenario.file.submit else shares_as_toml(scenario.policy)
    return MemberDriver(world, text, scenario.timing, encrypted=scenario.file.network.sealed)


def algorithm_factory(algorithm: str) -> AlgorithmFactory:
    """The factory for the named algorithm. Raises at once if a package for it is missing."""
    if algorithm == "banking":
        return _real_members
    if algorithm in ("static", "stride"):
        baseline = StaticBaseline if algorithm == "static" else StrideBaseline
        return lambda world, s: baseline(world, s.policy, s.timing)
    require_package("scipy", algorithm)
    from rackbank.sims.baselines.reserves import ReservesBaseline

    return lambda world, s: ReservesBaseline(world, s.policy, s.timing, algorithm)


def simulate(
    scenario: Scenario,
    build: AlgorithmFactory,
    seed: int | None = None,
    on_period: Callable[[], None] = lambda: None,
) -> RunResult:
    """Runs a scenario to its end. `seed` overrides the scenario's own."""
    with infrequent_gc():
        run = Simulation(scenario, build, seed)
        for _ in run.periods():
            on_period()
    return run.result


class Simulation:
    """One run of a scenario: the world, the algorithm on it, and the result so far."""

    def __init__(
        self, scenario: Scenario, build: AlgorithmFactory, seed: int | None = None
    ) -> None:
        self._scenario = scenario
        file, net = scenario.file, scenario.file.network
        conditions = NetworkConditions(net.loss, net.duplicate, net.delay, net.jitter, net.rate)
        errors = MachineErrors(file.machines.noise, file.machines.inexactness)
        self.world = world = World(file.seed if seed is None else seed, conditions, errors)
        for name, spec in scenario.hosts.items():
            world.add(name, spec.location, spec.cpus, manager_only=not spec.cpus)
        self.algorithm = build(world, scenario)
        capacity = math.fsum(spec.cpus for spec in scenario.hosts.values())
        self.result = RunResult(capacity, file.period, self.algorithm.manager_changes)
        self._changes = itertools.groupby(demand_changes(scenario, world.rng), attrgetter("at"))
        self._demand: dict[str, dict[str, float]] = {name: {} for name in scenario.hosts}
        self._ideal = dict.fromkeys(scenario.policy.leaves, 0.0)
        self._ideal_s = dict(self._ideal)
        """The ideal's CPU-seconds in this period, up to `_ideal_at`."""
        self._ideal_at = 0.0
        for name in scenario.hosts:
            self.algorithm.start(name)
        self._schedule_next_change()
        if file.submit:
            if not isinstance(self.algorithm, MemberDriver):
                raise BadInput(
                    "only banking can run a scenario's jobs; leave out [[submit]], or the rest"
                )
            workload = JobWorkload(world, self.algorithm, scenario, self._change_load)
            self.result.jobs = workload.statuses
        for fault in file.faults:
            world.clock.at(fault.at, self._inject, fault)

    def periods(self) -> Iterator[PeriodSample]:
        """Advances the simulation by one period at a time, and yields each period's sample."""
        world, period_s, count = self.world, self.result.period_s, self._scenario.file.periods
        used: dict[str, float] = {}
        for period in range(count):
            if period == count // 2:
                for host in world.hosts.values():
                    host.link.messages = host.link.bytes = 0
            world.clock.run_until(round((period + 1) * period_s, 9))
            before, used = used, world.used()
            self._accrue_ideal()
            sample = PeriodSample(
                world.clock.now,
                {n: (used.get(n, 0.0) - before.get(n, 0.0)) / period_s for n in self._ideal},
                {name: seconds / period_s for name, seconds in self._ideal_s.items()},
            )
            self._ideal_s = dict.fromkeys(self._ideal, 0.0)
            self.result.samples.append(sample)
            yield sample
        host = max(world.hosts.values(), key=lambda host: host.link.bytes)
        link, seconds = host.link, (count - count // 2) * period_s
        rates = link.messages / seconds, link.bytes / seconds
        self.result.busiest = MemberTraffic(host.name, *rates)

    def _schedule_next_change(self) -> None:
        if group := next(self._changes, None):
            self.world.clock.at(round(group[0], 9), self._on_change, list(group[1]))

    def _on_change(self, changes: list[DemandChange]) -> None:
        self._change_load(changes)
        self._schedule_next_change()

    def _change_load(self, changes: list[DemandChange]) -> None:
        now, hosts = self.world.clock.now, self.world.hosts
        for _, service_class, nodes, cpus in changes:
            for name in nodes:
                demand = self._demand[name]
                # Rounded, so that load which comes and goes leaves nothing behind.
                total = demand.get(service_class, 0.0) + cpus
                demand[service_class] = total = total if total > 1e-6 else 0.0
                if hosts[name].machine.set_demand(now, service_class, total):
                    self.algorithm.work_arrived(name, service_class)
        self._accrue_ideal()
        nodes_now = [(hosts[name].machine.cpus, each) for name, each in self._demand.items()]
        self._ideal = solve_ideal(self._scenario.policy, nodes_now)
        self.result.changed_at.append(now)

    def _accrue_ideal(self) -> None:
        elapsed, self._ideal_at = self.world.clock.now - self._ideal_at, self.world.clock.now
        for name, cpus in self._ideal.items():
            self._ideal_s[name] += cpus * elapsed

    def _inject(self, fault: FaultTable) -> None:
        (action,) = fault.actions()
        number, usual_loss = len(self.result.faults) + 1, self._scenario.file.network.loss
        names = inject_fault(self.world, self.algorithm, fault, number, usual_loss)
        self.result.faults.append(InjectedFault(self.world.clock.now, action, names))
