"""Runs a scenario under one algorithm, and samples the CPU that each class really got."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from rackbank.banking.policy.file import shares_as_toml
from rackbank.sims.algorithm import Algorithm, Seating
from rackbank.sims.cluster.machine import Flaws
from rackbank.sims.cluster.network import Conditions
from rackbank.sims.cluster.world import World
from rackbank.sims.extras import require
from rackbank.sims.jobs.workload import Fate, Workload, policy_with_jobs
from rackbank.sims.judging import ideal_for
from rackbank.sims.members.driver import Members
from rackbank.sims.rivals.static import Static
from rackbank.sims.rivals.stride import Stride
from rackbank.sims.scenario.faults import strike
from rackbank.sims.scenario.reading import Scenario
from rackbank.sims.scenario.tables import Fault
from rackbank.sims.scenario.workloads import Change, changes_of
from rackbank.topology.bulk import rare_collections
from rackbank.topology.text.inputs import BadInput

Builder = Callable[[World, Scenario], Algorithm]
"""Puts an algorithm's agents on the hosts of a world."""


@dataclass(frozen=True, slots=True)
class Sample:
    """Actual and ideal CPUs by leaf, averaged over the period that ends at time `t`."""

    t: float
    usage: dict[str, float]
    ideal: dict[str, float]


@dataclass(frozen=True, slots=True)
class Incident:
    """A fault that was injected at time `t`, and the members that it hit."""

    t: float
    action: str
    members: list[str]


@dataclass(frozen=True, slots=True)
class Traffic:
    """One member's messages and bytes a second, in and out, over the run's second half."""

    member: str
    messages: float
    bytes: float


@dataclass
class Outcome:
    """Everything that one run of a scenario recorded."""

    capacity: float
    period_s: float
    samples: list[Sample] = field(default_factory=list)
    seatings: list[Seating] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    changed_at: list[float] = field(default_factory=list)
    """The times at which the load changed."""
    jobs: list[Fate] = field(default_factory=list)
    busiest: Traffic = Traffic("", 0.0, 0.0)


def _real_members(world: World, scenario: Scenario) -> Members:
    text = policy_with_jobs(scenario) if scenario.file.submit else shares_as_toml(scenario.policy)
    return Members(world, text, scenario.timing, sealed=scenario.file.network.sealed)


def builder_of(algorithm: str) -> Builder:
    """The factory for the named algorithm. Raises at once if a package for it is missing."""
    if algorithm == "banking":
        return _real_members
    if algorithm in ("static", "stride"):
        baseline = Static if algorithm == "static" else Stride
        return lambda world, s: baseline(world, s.policy, s.timing)
    require("scipy", algorithm)
    from rackbank.sims.rivals.reserves import VERSIONS, Reserves

    return lambda world, s: Reserves(world, s.policy, s.timing, VERSIONS[algorithm])


def simulate(
    scenario: Scenario,
    build: Builder,
    seed: int | None = None,
    on_period: Callable[[], None] = lambda: None,
) -> Outcome:
    """Runs a scenario to its end. `seed` overrides the scenario's own."""
    with rare_collections():
        run = Run(scenario, build, seed)
        for _ in run.periods():
            on_period()
    return run.outcome


class Run:
    """One run of a scenario: the world, the algorithm on it, and the result so far."""

    def __init__(self, scenario: Scenario, build: Builder, seed: int | None = None) -> None:
        self._scenario = scenario
        file, network = scenario.file, scenario.file.network
        self.world = world = World(
            file.seed if seed is None else seed,
            Conditions(
                network.loss, network.duplicate, network.delay, network.jitter, network.rate
            ),
            Flaws(file.machines.noise, file.machines.inexactness),
        )
        for name, spec in scenario.sites.items():
            world.add(name, spec.location, spec.cpus, manager_only=not spec.cpus)
        self.algorithm = build(world, scenario)
        capacity = math.fsum(spec.cpus for spec in scenario.sites.values())
        self.outcome = Outcome(capacity, file.period, seatings=self.algorithm.seatings)
        self._changes = itertools.groupby(changes_of(scenario, world.rng), attrgetter("at"))
        self._demand: dict[str, dict[str, float]] = {name: {} for name in scenario.sites}
        self._ideal = dict.fromkeys(scenario.policy.leaves, 0.0)
        self._ideal_s = dict(self._ideal)
        """The ideal's CPU-seconds in this period, up to `_ideal_at`."""
        self._ideal_at = 0.0
        for name in scenario.sites:
            self.algorithm.start(name)
        self._schedule_next_change()
        if file.submit:
            if not isinstance(self.algorithm, Members):
                raise BadInput(
                    "only banking can run a scenario's jobs; leave out [[submit]], or the rest"
                )
            workload = Workload(world, self.algorithm, scenario, self._change_load)
            self.outcome.jobs = workload.fates
        for fault in file.faults:
            world.clock.at(fault.at, self._inject, fault)

    def periods(self) -> Iterator[Sample]:
        """Advances the simulation by one period at a time, and yields each period's sample."""
        world, period_s, count = self.world, self.outcome.period_s, self._scenario.periods
        used: dict[str, float] = {}
        for period in range(count):
            if period == count // 2:
                for host in world.hosts.values():
                    host.link.messages = host.link.bytes = 0
            world.clock.run_until(round((period + 1) * period_s, 9))
            before, used = used, world.used()
            self._accrue_ideal()
            sample = Sample(
                world.clock.now,
                {n: (used.get(n, 0.0) - before.get(n, 0.0)) / period_s for n in self._ideal},
                {name: seconds / period_s for name, seconds in self._ideal_s.items()},
            )
            self._ideal_s = dict.fromkeys(self._ideal, 0.0)
            self.outcome.samples.append(sample)
            yield sample
        host = max(world.hosts.values(), key=lambda host: host.link.bytes)
        seconds = (count - count // 2) * period_s
        self.outcome.busiest = Traffic(
            host.name, host.link.messages / seconds, host.link.bytes / seconds
        )

    def _schedule_next_change(self) -> None:
        if group := next(self._changes, None):
            self.world.clock.at(round(group[0], 9), self._on_change, list(group[1]))

    def _on_change(self, changes: list[Change]) -> None:
        self._change_load(changes)
        self._schedule_next_change()

    def _change_load(self, changes: list[Change]) -> None:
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
        self._ideal = ideal_for(self._scenario.policy, nodes_now)
        self.outcome.changed_at.append(now)

    def _accrue_ideal(self) -> None:
        elapsed, self._ideal_at = self.world.clock.now - self._ideal_at, self.world.clock.now
        for name, cpus in self._ideal.items():
            self._ideal_s[name] += cpus * elapsed

    def _inject(self, fault: Fault) -> None:
        (action,) = fault.actions()
        number = len(self.outcome.incidents) + 1
        names = strike(self.world, self.algorithm, fault, number, self._scenario.file.network.loss)
        self.outcome.incidents.append(Incident(self.world.clock.now, action, names))
