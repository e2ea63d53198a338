"""The hardware of a simulated cluster: its machines, and the `World` that holds them all."""

import ipaddress
import math
import random
from dataclasses import dataclass, field

from rackbank.banking.measure import ClassReading, Measurement
from rackbank.banking.water_filling import water_fill
from rackbank.banking.weights import QUOTA_CPUS_MIN, Controls, scale_weights, worth_writing
from rackbank.sims.cluster.clock import SimClock
from rackbank.sims.cluster.network import NetworkConditions, SimLink, SimNetwork
from rackbank.topology.address import DEFAULT_PORT, join_address

WEIGHT_RANGE = 1, 10_000
"""The range in cgroup v2, whose weights are coarser than those of v1."""
DEFAULT_WEIGHT = 100
STARVED_BELOW = 0.75
"""A class that gets less than this part of its demand is starved."""

_LOG_LEVEL_MAX, _BISECTIONS = 30.0, 36
_FIRST_ADDRESS = ipaddress.IPv4Address("10.0.0.1")


@dataclass(frozen=True, slots=True)
class MachineErrors:
    """How a simulated machine departs from a perfect one. The errors are standard deviations."""

    noise: float = 0.0
    """The relative error of each measured usage and demand, drawn anew each period."""
    inexactness: float = 0.0
    """The relative error with which a kernel applies each class's weight, drawn once."""
    per_thread: bool = False
    """Whether the kernel multiplies a weight by the class's runnable threads, as Linux 7.3 does."""


@dataclass(slots=True)
class _Cgroup:
    """One class on one machine. `rate` is the CPUs that it gets; later fields are CPU-seconds."""

    bias: float
    """The factor by which this machine's kernel mistakes the class's weight."""
    demand: float = 0.0
    threads: float = 0.0
    duty: float = 1.0
    """The part of the time in which each thread wants to run, if it never has to wait."""
    weight: int = DEFAULT_WEIGHT
    quota: float | None = None
    rate: float = 0.0
    used: float = 0.0
    used_when_measured: float = 0.0
    wanted_since_measured: float = 0.0
    throttled_since_measured: float = 0.0
    runnable_since_measured: float = 0.0

    def runnable(self, cpus: float) -> float:
        """The threads that aren't asleep, up to `cpus`. Each sleeps in proportion as it runs."""
        return min(cpus, self.threads - self.rate * (1 / self.duty - 1))

    def rate_per_thread(self, level: float, cpus: float) -> float:
        """The rate at which each runnable thread gets `level` CPUs for each unit of weight."""
        each = level * self.weight * self.bias
        rate = min(each * max(1.0, cpus), each * self.threads / (1 + each * (1 / self.duty - 1)))
        return min(max(rate, each), self.limit)

    @property
    def limit(self) -> float:
        return self.demand if self.quota is None else min(self.demand, self.quota)


class SimMachine:
    """One simulated host's CPUs, shared by integer weights. None idles while a class wants it."""

    __slots__ = ("_advanced_at", "_cgroups", "_errors", "_measured_at", "_rng", "_stale", "cpus")

    def __init__(self, cpus: float, errors: MachineErrors, rng: random.Random) -> None:
        self.cpus, self._errors, self._rng = cpus, errors, rng
        self._cgroups: dict[str, _Cgroup] = {}
        self._advanced_at = self._measured_at = 0.0
        self._stale = False

    def demand(self) -> dict[str, float]:
        return {name: cgroup.demand for name, cgroup in self._cgroups.items()}

    def used(self, now: float) -> dict[str, float]:
        """Each class's CPU-seconds so far."""
        self._advance(now)
        return {name: cgroup.used for name, cgroup in self._cgroups.items()}

    def weights(self) -> dict[str, float]:
        return {name: cgroup.weight for name, cgroup in self._cgroups.items()}

    def set_demand(self, now: float, name: str, cpus: float, threads: float = 0.0) -> bool:
        """Sets the CPUs that a class wants, and returns whether the class is new here.

        By default the class has as many threads as it wants CPUs, and they never sleep.
        """
        self._advance(now)
        is_new = name not in self._cgroups
        if is_new:
            spread = self._errors.inexactness
            self._cgroups[name] = _Cgroup(self._rng.lognormvariate(0, spread) if spread else 1.0)
        cgroup = self._cgroups[name]
        cgroup.demand, cgroup.threads = min(cpus, self.cpus), max(threads, cpus) if cpus else 0.0
        # Threads that want the whole machine would want more of a larger one.
        cgroup.duty = cpus / cgroup.threads if 0 < cpus < self.cpus else 1.0
        self._stale = True
        return is_new

    def remove(self, name: str) -> None:
        """Removes an idle class's cgroup, and its counters."""
        del self._cgroups[name]

    def enforce(self, now: float, controls: Controls | None) -> None:
        """Applies weights and quotas as an agent would. None restores the kernel's defaults."""
        self._advance(now)
        if controls is None:
            for cgroup in self._cgroups.values():
                cgroup.weight, cgroup.quota, self._stale = DEFAULT_WEIGHT, None, True
            return
        for name, weight in scale_weights(controls, *WEIGHT_RANGE).items():
            if name not in self._cgroups:
                continue  # It was removed after the last measurement.
            cgroup = self._cgroups[name]
            if worth_writing(cgroup.weight, weight):
                cgroup.weight, self._stale = weight, True
            quota = controls.quotas.get(name, controls.ceilings.get(name))
            quota = None if quota is None else max(quota, QUOTA_CPUS_MIN)
            if quota != cgroup.quota and (quota is None or worth_writing(cgroup.quota, quota)):
                cgroup.quota, self._stale = quota, True

    def measure(self, now: float) -> Measurement:
        """Measures the time since the last measurement."""
        self._advance(now)
        elapsed, self._measured_at = now - self._measured_at or 1.0, now
        readings = {}
        for name, cgroup in self._cgroups.items():
            usage = (cgroup.used - cgroup.used_when_measured) / elapsed
            demand = cgroup.wanted_since_measured / elapsed
            reading = readings[name] = ClassReading(
                usage,
                max(usage, demand),
                needy=usage < demand * (1 - 1e-6),
                starved=usage < demand * STARVED_BELOW,
                throttled=cgroup.throttled_since_measured / elapsed,
                runnable=cgroup.runnable_since_measured / elapsed,
            )
            if noise := self._errors.noise:
                reading.usage *= max(0.0, self._rng.gauss(1, noise))
                noisy_demand = min(self.cpus, demand * self._rng.gauss(1, noise))
                reading.demand = max(reading.usage, noisy_demand)
            cgroup.used_when_measured = cgroup.used
            cgroup.wanted_since_measured = cgroup.throttled_since_measured = 0.0
            cgroup.runnable_since_measured = 0.0
        return Measurement(self.cpus, readings)

    def _advance(self, now: float) -> None:
        elapsed = now - self._advanced_at
        if elapsed <= 0:
            return
        self._advanced_at = now
        cgroups = self._cgroups.values()
        if self._stale:
            self._stale = False
            for cgroup, rate in zip(cgroups, self._rates(), strict=True):
                cgroup.rate = rate
        for cgroup in cgroups:
            cgroup.used += cgroup.rate * elapsed
            cgroup.wanted_since_measured += cgroup.demand * elapsed
            cgroup.runnable_since_measured += cgroup.runnable(self.cpus) * elapsed
            if cgroup.rate == cgroup.quota:
                cgroup.throttled_since_measured += (cgroup.demand - cgroup.rate) * elapsed

    def _rates(self) -> list[float]:
        cgroups = self._cgroups.values()
        if not self._errors.per_thread or sum([g.limit for g in cgroups]) <= self.cpus:
            return water_fill(self.cpus, [(g.weight * g.bias, 0.0, g.limit) for g in cgroups])
        # A class that gets less has more runnable threads, so the level has no closed form.
        low, high = -_LOG_LEVEL_MAX, _LOG_LEVEL_MAX
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            rates = [g.rate_per_thread(math.exp(middle), self.cpus) for g in cgroups]
            low, high = (low, middle) if sum(rates) > self.cpus else (middle, high)
        return rates


@dataclass(slots=True, eq=False)
class SimHost:
    """One simulated host: its name and place, its CPUs, and its network link."""

    name: str
    location: str
    address: str
    machine: SimMachine
    manager_only: bool = False
    link: SimLink = field(default_factory=SimLink)


class World:
    """All the hosts of one simulation, with their clock, their network and the random seed."""

    def __init__(self, seed: int, conditions: NetworkConditions, errors: MachineErrors) -> None:
        self.seed = seed
        self.clock = SimClock()
        self.network = SimNetwork(self.clock, conditions, self.rng("network"))
        self.hosts: dict[str, SimHost] = {}
        self._errors = errors
        self._machines_rng = self.rng("machines")

    def rng(self, purpose: str) -> random.Random:
        """A generator for one purpose, so that more draws for one purpose don't affect another."""
        return random.Random(f"{self.seed} {purpose}")

    def add(self, name: str, location: str, cpus: float, *, manager_only: bool = False) -> SimHost:
        address = join_address(str(_FIRST_ADDRESS + len(self.hosts)), DEFAULT_PORT)
        machine = SimMachine(0.0 if manager_only else cpus, self._errors, self._machines_rng)
        host = self.hosts[name] = SimHost(name, location, address, machine, manager_only)
        return host

    def used(self) -> dict[str, float]:
        """Each class's CPU-seconds so far, in the cgroups that it has over the cluster."""
        totals: dict[str, float] = {}
        for host in self.hosts.values():
            for name, seconds in host.machine.used(self.clock.now).items():
                totals[name] = totals.get(name, 0.0) + seconds
        return totals
