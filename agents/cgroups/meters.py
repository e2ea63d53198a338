"""Turns the kernel's counters into rates: a cgroup's usage and demand, and a node's capacity."""

import contextlib
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from rackbank.agents.cgroups.cgroup import Cgroup, read, tightest_quota
from rackbank.agents.cgroups.threads import (
    SAMPLE_SIZE,
    SEARCH_SAMPLE_SIZE,
    SamplingBudget,
    ThreadSampler,
)
from rackbank.banking.demand import ThreadEstimate, demand_from_pressure, estimate_demand
from rackbank.banking.measure import NEEDY_WAITING, CpuRates

CAPACITY_FRACTION_MIN = 0.05
"""The least capacity to report. Classes could win CPU from unmanaged work that fills a node."""
SAMPLED_CPUS_MIN = 0.002
"""The threads of a cgroup that uses and wants less aren't worth reading."""
STOPPED_CPUS = 1e-4
"""A cgroup that uses less has not run."""
LINGER_PERIODS = 3
"""Threads are followed for this long after they last waited, so that bursts are seen whole."""
QUIET_PERIODS = 8
"""Without pressure accounting, a cgroup that gets no CPU looks idle. So on a busy node its threads
are looked at once in this many periods."""


class CounterRate:
    """How fast a counter of seconds has risen since it was last read."""

    def __init__(self, counter: Callable[[], float]) -> None:
        self.counter = counter
        self.last = counter()

    def over(self, elapsed_s: float) -> float:
        before, self.last = self.last, self.counter()
        return max(0.0, self.last - before) / elapsed_s


@dataclass(eq=False)
class MeterContext:
    """What all the meters on a node share. The node's enforcer keeps it current."""

    cpu_ids: frozenset[int]
    use_pressure: bool = True
    proc: str = "/proc"
    node_paused: float = 0.0
    """The part of the last period in which a quota stopped the whole node."""
    is_busy: bool = False
    """Whether the node had enough work to starve a thread."""
    budget: SamplingBudget = field(default_factory=SamplingBudget)


class CgroupMeter:
    """Reads one cgroup's usage and demand.

    Pressure accounting is cheap, and says whether the cgroup waited. It can't say for how many
    CPUs, so the threads of a cgroup that waited are read too.
    """

    def __init__(
        self, cgroup: Cgroup, context: MeterContext, read: Callable[[str], str] = read
    ) -> None:
        self.cgroup, self._context, self._read = cgroup, context, read
        self.usage = CounterRate(partial(cgroup.usage_s, read))
        self._waited_s = cgroup.waiting_s() if context.use_pressure else []
        self._sampler: ThreadSampler | None = None
        self._estimate = ThreadEstimate(0.0, 0.0)
        self._allowed = math.inf
        """How many CPUs the threads may run on, if that is fewer than the node has."""
        self._unsampled_s = self._unsampled_usage_s = 0.0
        self._quiet_periods = LINGER_PERIODS
        self._was_throttled, self._uncounted_s = False, 0.0

    def rates(self, elapsed_s: float, throttled: float = 0.0) -> CpuRates:
        """The rates since the last call. `throttled` is the rate for rackbank's own quota."""
        rates = self._counted_rates(elapsed_s, throttled)
        # The kernel counts throttling only when it ends, which under a small quota takes seconds.
        if throttled:
            throttled = max(throttled - self._uncounted_s / elapsed_s, min(throttled, 1.0))
            self._uncounted_s = 0.0
        elif self._was_throttled and rates.usage < STOPPED_CPUS and rates.demand > NEEDY_WAITING:
            throttled = min(1.0, rates.demand)
            self._uncounted_s += throttled * elapsed_s
        self._was_throttled = throttled > 0
        return rates if throttled == rates.throttled else rates._replace(throttled=throttled)

    def _counted_rates(self, elapsed_s: float, throttled: float) -> CpuRates:
        usage, pressure = self.usage.over(elapsed_s), self._pressure(elapsed_s)
        cpu_count, paused = len(self._context.cpu_ids), self._context.node_paused
        if pressure:  # A wait on one CPU is averaged with the other CPUs.
            has_waited = pressure[0] * cpu_count > NEEDY_WAITING / 2
            may_lack = has_waited and (usage > SAMPLED_CPUS_MIN or pressure[0] > NEEDY_WAITING)
        else:
            may_lack = max(usage, self._estimate.demand) > SAMPLED_CPUS_MIN
        may_lack = may_lack or throttled > 0
        self._quiet_periods = 0 if may_lack else self._quiet_periods + 1
        is_due = self._quiet_periods % QUIET_PERIODS == 0 and self._context.is_busy and not pressure
        # On one CPU, the time in which all of a cgroup's tasks waited is exactly what it lacked.
        is_exact = cpu_count == 1 and len(pressure) == 2
        if not is_exact and (self._quiet_periods <= LINGER_PERIODS or is_due):
            self._sample(usage, elapsed_s)
        elif self._sampler:
            self._sampler, self._estimate = None, ThreadEstimate(0.0, 0.0)
        waiting = min(1.0, max(throttled, pressure[0] if pressure else 0.0))
        if not may_lack and (pressure or not self._sampler):
            return CpuRates(usage, usage, usage, max(0.0, waiting - paused))

        demand, runnable, _ = self._estimate
        # Time under our own quota is waiting, whether or not this kernel's pressure counts it.
        denied = max(throttled / max(1.0, runnable), pressure[-1] if pressure else 0.0)
        demand = max(demand, demand_from_pressure(usage, denied, paused))
        if not pressure and demand:
            waiting = max(waiting, paused + (1 - paused) * (1 - usage / demand))
        runnable = min(max(runnable, demand), self._allowed, cpu_count)
        demand = max(usage, min(demand, self._allowed))
        return CpuRates(usage, demand, runnable, max(0.0, waiting - paused), throttled)

    def _pressure(self, elapsed_s: float) -> list[float]:
        if not (before := self._waited_s):
            return before
        after = self._waited_s = self.cgroup.waiting_s(self._read)
        return [max(0.0, b - a) / elapsed_s for a, b in zip(before, after, strict=False)]

    def _sample(self, usage: float, elapsed_s: float) -> None:
        """Updates the estimate, unless the budget makes this cgroup wait its turn."""
        context = self._context
        if self._sampler is None:
            self._sampler = ThreadSampler(self.cgroup, context.proc)
            self._unsampled_s = self._unsampled_usage_s = 0.0
        self._unsampled_s += elapsed_s
        self._unsampled_usage_s += usage * elapsed_s
        size = context.budget.take(SEARCH_SAMPLE_SIZE if self._estimate.is_guess else SAMPLE_SIZE)
        if not size:
            return
        sample = self._sampler.sample(size, self._unsampled_s)
        context.budget.give_back(max(0, size - self._sampler.size))
        usage = self._unsampled_usage_s / self._unsampled_s
        self._estimate = estimate_demand(usage, sample, context.node_paused)
        self._unsampled_s = self._unsampled_usage_s = 0.0
        self._allowed = math.inf
        if self._estimate.runnable > 1:
            allowed = self._sampler.allowed_cpus(context.cpu_ids)
            self._allowed = allowed if allowed < len(context.cpu_ids) else math.inf


def idle_s(cpu_ids: frozenset[int], stat_path: str = "/proc/stat") -> float:
    """How long these CPUs have had nothing to run, in total."""
    ticks = 0
    for line in read(stat_path).split("\n")[1:]:
        if not line.startswith("cpu"):
            break
        name, _, _, _, idle, iowait, _ = line.split(" ", 6)
        if int(name[3:]) in cpu_ids:
            ticks += int(idle) + int(iowait)
    return ticks / os.sysconf("SC_CLK_TCK")


class CapacityMeter:
    """Measures a node's capacity: the CPUs that classes used, plus those that were idle.

    The rest went to unmanaged work, interrupts or the hypervisor. Quotas and the cpuset bound the
    result. Idle time is exact on a tickless kernel, while the busy columns of /proc/stat are only
    sampled.
    """

    def __init__(self, work: Cgroup, cpu_ids: frozenset[int], stat_path: str) -> None:
        self._idle = CounterRate(lambda: idle_s(cpu_ids, stat_path))
        self._cpu_count = len(cpu_ids)
        self.busy = 0.0
        """The CPUs that weren't idle, as of the last call of `capacity`."""
        quota, quota_cgroup = tightest_quota(work)
        self.cpus = min(quota, float(len(cpu_ids)))
        self._throttled = CounterRate(quota_cgroup.throttled_s) if quota_cgroup else None
        # Other work may share a quota above, such as a container's.
        self._shared_quota, shared_cgroup = tightest_quota(work.parent())
        self._shared_usage = None
        if shared_cgroup:
            with contextlib.suppress(FileNotFoundError):  # v1 hierarchies need not match.
                self._shared_usage = CounterRate(shared_cgroup.usage_s)

    def capacity(self, used: float, elapsed_s: float) -> float:
        spare = self._idle.over(elapsed_s)
        self.busy = max(0.0, self._cpu_count - spare)
        if self._shared_usage:
            spare = min(spare, max(0.0, self._shared_quota - self._shared_usage.over(elapsed_s)))
        return max(CAPACITY_FRACTION_MIN * self.cpus, min(self.cpus, used + spare))

    def paused(self, elapsed_s: float) -> float:
        """The part of the time in which a quota stopped the whole node."""
        return min(1.0, self._throttled.over(elapsed_s) / self._cpu_count) if self._throttled else 0
