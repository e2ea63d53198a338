"""Runs a scenario under one algorithm, samples the CPU that each class got, and summarises it.

A sample's *error* is the worst class's distance from the ideal, in points. A run has *settled* once
its error stays within one point until the load next changes. A point is too coarse for hundreds of
classes, so the *relative error* is the worst class's distance as a percentage of its own ideal.
"""

import bisect
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from rackbank.common.errors import BadInput
from rackbank.common.gc_tuning import infrequent_gc
from rackbank.common.serialization import as_dict
from rackbank.policy.file import shares_as_toml
from rackbank.sims.algorithm import Algorithm, ManagerChange
from rackbank.sims.baselines.static import StaticBaseline
from rackbank.sims.baselines.stride import StrideBaseline
from rackbank.sims.cluster.members import MemberDriver
from rackbank.sims.cluster.network import NetworkConditions
from rackbank.sims.cluster.world import MachineErrors, World
from rackbank.sims.extras import require_package
from rackbank.sims.ideal import IdealTracker
from rackbank.sims.jobs.workload import JobWorkload, SimJobStatus, policy_with_jobs
from rackbank.sims.scenario.reader import Scenario
from rackbank.sims.scenario.tables import FaultTable
from rackbank.sims.scenario.timeline import DemandChange, demand_changes, inject_fault

AlgorithmFactory = Callable[[World, Scenario], Algorithm]
"""Puts an algorithm's agents on the hosts of a world."""

SETTLED_POINTS = 1.0
FINAL_PART = 0.2
DUE_CPUS_MIN = 0.01
"""A class that is due less than this, as with a share of 0, has no relative error."""
IDLE_PERIODS_MAX = 10
"""An instance's cgroup is removed after this long without work, as if its user had logged out."""


@dataclass(frozen=True, slots=True)
class PeriodSample:
    """Actual and ideal CPUs by leaf, averaged over the period that ends at time `t`.

    Both have the same keys: the leaves of `Scenario.sampled`, and any other that has work.
    """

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
        machines, per_thread = file.machines, file.machines.weights == "per-thread"
        errors = MachineErrors(machines.noise, machines.inexactness, per_thread)
        self.world = world = World(file.seed if seed is None else seed, conditions, errors)
        for name, spec in scenario.hosts.items():
            world.add(name, spec.location, spec.cpus, manager_only=not spec.cpus)
        self.algorithm = build(world, scenario)
        capacity = math.fsum(spec.cpus for spec in scenario.hosts.values())
        self.result = RunResult(capacity, file.period, self.algorithm.manager_changes)
        self._changes = itertools.groupby(demand_changes(scenario, world.rng), attrgetter("at"))
        self._demand: dict[str, dict[str, float]] = {name: {} for name in scenario.hosts}
        self._threads: dict[tuple[str, str], float] = {}
        self._idle_since: dict[tuple[str, str], float] = {}
        """By host and instance, for the cgroups that have no work."""
        self._ideal = IdealTracker(scenario.policy)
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
            usage = {name: (s - before.get(name, 0.0)) / period_s for name, s in used.items()}
            ideal = self._ideal.end_period(world.clock.now)
            idle = dict.fromkeys(self._scenario.sampled.leaves, 0.0)
            idle |= {name: 0.0 for each in (ideal, usage) for name, cpus in each.items() if cpus}
            sample = PeriodSample(
                world.clock.now, *({n: each.get(n, 0.0) for n in idle} for each in (usage, ideal))
            )
            self.result.samples.append(sample)
            if self._remove_idle_instances():
                used = world.used()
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
        for _, service_class, nodes, cpus, threads in changes:
            for name in nodes:
                demand, key = self._demand[name], (name, service_class)
                total = demand.get(service_class, 0.0) + cpus
                # Rounded, so that load which comes and goes leaves nothing behind.
                if total > 1e-6:
                    demand[service_class] = total
                    running = self._threads[key] = self._threads.get(key, 0.0) + threads
                    self._idle_since.pop(key, None)
                else:
                    total = running = demand[service_class] = 0.0
                    self._threads.pop(key, None)
                    if service_class not in self._scenario.policy.leaves:
                        self._idle_since.setdefault(key, now)
                if hosts[name].machine.set_demand(now, service_class, total, running):
                    self.algorithm.work_arrived(name, service_class)
        nodes_now = [(hosts[name].machine.cpus, each) for name, each in self._demand.items()]
        self._ideal.set_load(now, nodes_now)
        self.result.changed_at.append(now)

    def _remove_idle_instances(self) -> bool:
        """Removes the cgroups of instances that have long been idle. True if there were any."""
        now, idle_s = self.world.clock.now, IDLE_PERIODS_MAX * self.result.period_s
        gone = [key for key, since in self._idle_since.items() if now - since >= idle_s]
        for name, instance in gone:
            del self._idle_since[name, instance], self._demand[name][instance]
            self.world.hosts[name].machine.remove(instance)
        return bool(gone)

    def _inject(self, fault: FaultTable) -> None:
        (action,) = fault.actions()
        number, usual_loss = len(self.result.faults) + 1, self._scenario.file.network.loss
        names = inject_fault(self.world, self.algorithm, fault, number, usual_loss)
        self.result.faults.append(InjectedFault(self.world.clock.now, action, names))


@dataclass(frozen=True, slots=True)
class RunSummary:
    """The headline figures of one run. Errors are in points, and the field names are JSON keys."""

    mean_error: float
    """The mean over the samples since the load began."""
    long_run_error: float
    """The error of the same samples' average: what a monthly bill would show."""
    final_error: float
    """The mean over the last fifth of the same samples."""
    settle_periods: int | None
    """The longest time to settle after a change of load or a fault. None if one never settled."""
    unsteadiness: float
    """The standard deviation of the worst class's distance from the ideal, over the last fifth."""
    utilisation: float
    """CPU used, as a part of what the ideal uses."""
    busiest_member: str
    messages_per_s: float
    bytes_per_s: float
    long_run_relative_error: float
    final_relative_error: float
    """As `long_run_error` and `final_error`, but in percent of the class's own ideal."""
    worst_class: str
    """The class with the largest relative error in the last sample."""


def error_of(sample: PeriodSample, capacity: float) -> float:
    distance = max(
        (abs(cpus - sample.ideal[name]) for name, cpus in sample.usage.items()), default=0.0
    )
    return distance / capacity * 100


def relative_errors(usage: Mapping[str, float], ideal: Mapping[str, float]) -> dict[str, float]:
    """Each class's distance from its ideal, in percent of that."""
    return {n: abs(usage[n] / cpus - 1) * 100 for n, cpus in ideal.items() if cpus >= DUE_CPUS_MIN}


def relative_error_of(sample: PeriodSample) -> float:
    return max(relative_errors(sample.usage, sample.ideal).values(), default=0.0)


def errors_by_change(result: RunResult) -> list[list[float]]:
    """The errors after each change of load or fault, up to the next."""
    times = [sample.t for sample in result.samples]
    began = min(result.changed_at, default=math.inf)
    moments = [*result.changed_at, *(each.t for each in result.faults if each.t > began)]
    starts = sorted({bisect.bisect_right(times, at + 1e-9) for at in moments})
    errors = [error_of(sample, result.capacity) for sample in result.samples]
    return [errors[a:b] for a, b in itertools.pairwise([*starts, len(errors)]) if a < b]


def periods_to_settle(errors: Sequence[float]) -> int | None:
    """The number of periods until the errors stay within a point. None if they never do."""
    unsettled = [index for index, error in enumerate(errors, 1) if error > SETTLED_POINTS]
    return None if unsettled[-1:] == [len(errors)] else max(unsettled, default=0)


def mean_sample(samples: Sequence[PeriodSample]) -> PeriodSample:
    """The average of some samples, with every class that is in any of them."""
    mean = PeriodSample(samples[-1].t, {}, {})
    for each in samples:
        for totals, amounts in ((mean.usage, each.usage), (mean.ideal, each.ideal)):
            for name, cpus in amounts.items():
                totals[name] = totals.get(name, 0.0) + cpus / len(samples)
    return mean


def summarise(result: RunResult) -> RunSummary:
    after_changes = errors_by_change(result)
    errors = [error for span in after_changes for error in span] or [0.0]
    samples = result.samples[-len(errors) :]
    last = max(1, round(FINAL_PART * len(errors)))
    # A class that had no work in the last samples has been steady in them.
    distances = [
        [each.usage.get(name, 0.0) - each.ideal.get(name, 0.0) for each in samples[-last:]]
        for name in {name for each in samples[-last:] for name in each.usage}
    ]
    settles = [periods_to_settle(span) for span in after_changes]
    ideal = math.fsum(sum(each.ideal.values()) for each in samples)
    mean = mean_sample(samples)
    at_end = relative_errors(samples[-1].usage, samples[-1].ideal)
    return RunSummary(
        statistics.fmean(errors),
        error_of(mean, result.capacity),
        statistics.fmean(errors[-last:]),
        None if None in settles else max(filter(None, settles), default=0),
        max(map(statistics.pstdev, distances), default=0.0) / result.capacity * 100,
        math.fsum(sum(each.usage.values()) for each in samples) / ideal if ideal else 1.0,
        result.busiest.member,
        result.busiest.messages,
        result.busiest.bytes,
        relative_error_of(mean),
        statistics.fmean(map(relative_error_of, samples[-last:])),
        max(at_end, key=at_end.__getitem__, default=""),
    )


def result_as_json(result: RunResult) -> dict[str, Any]:
    def rounded(values: dict[str, Any]) -> dict[str, Any]:
        return {k: round(v, 6) + 0.0 if isinstance(v, float) else v for k, v in values.items()}

    capacity = result.capacity
    samples = [
        {"t": s.t, "capacity": capacity, "usage": rounded(s.usage), "ideal": rounded(s.ideal)}
        for s in result.samples
    ]
    return {
        "samples": samples,
        "managers": [rounded(as_dict(change)) for change in result.manager_changes],
        "faults": [as_dict(fault) for fault in result.faults],
        "summary": rounded(as_dict(summarise(result))),
    } | ({"jobs": [job.as_json() for job in result.jobs]} if result.jobs else {})
