"""Measures a class of many units (adopted cgroups), and smooths the noise that so many cause."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rackbank.banking.adoption.units import UnitDemand
from rackbank.banking.kernel_rule import effective_weight
from rackbank.banking.measure import AT_LIMIT, ClassReading, CpuRates
from rackbank.banking.water_filling import clamp, water_fill
from rackbank.policy.matching import cgroup_parent

SMOOTHING = 0.15
"""The weight of each period in a unit's moving averages. Among hundreds of units, a busy one may
get no CPU in a period, and a light one may wait for all of it."""
UNIT_JUMP = 0.04
"""A unit that uses this part of a node skips the averaging when its demand halves or doubles."""
CLASS_JUMP = 0.15
"""So do a class's smaller units, when their total usage changes by this part of a node."""
RUNNABLE_JUMP = 1.5
"""A large unit's runnable threads skip the averaging when they change by this factor."""
ALWAYS_LACKING = 0.9
"""A unit that lacks more than this part of its demand, on average, is always waiting."""

TICK_S_MAX = 0.01
"""The longest tick that kernels are built with. At most one tick for each unit is deferred."""
CATCH_UP_PART = 0.05
"""The part of the deferred usage that is counted in each period."""
QUEUED_WAITING = 0.5
"""A unit that waits for this part of a period counts as queued for a CPU."""
QUEUE_MIN = 4
"""Fewer queued units than this take turns too quickly to need smoothing."""
QUEUED_CLASSES_MIN = 8
"""With this many classes queued, as users are, even one of a single unit needs smoothing."""


@dataclass(slots=True)
class UnitLoad:
    """One unit's CPU use: the last period's figures, as in `CpuRates`, and moving averages."""

    usage: float = 0.0
    demand: float = 0.0
    runnable: float = 0.0
    waiting: float = 0.0
    throttled: float = 0.0
    limit: float = float("inf")
    """The most CPUs that the unit could use, under the quotas that others have set."""
    mean_usage: float = 0.0
    mean_lacking: float = 0.0
    """The mean part of its demand that the unit didn't get."""
    mean_wanted: float = 0.0
    mean_runnable: float = 0.0
    is_new: bool = True

    def record(self, rates: CpuRates) -> None:
        self.usage, demand, self.runnable, self.waiting, self.throttled = rates
        self.demand = self.usage if self.usage >= AT_LIMIT * self.limit else min(demand, self.limit)

    @property
    def lacking(self) -> float:
        return 1.0 - self.usage / self.demand if self.demand else 0.0

    @property
    def mean_demand(self) -> float:
        """The mean of the demand itself counts only if the unit nearly always waits.

        Otherwise a hundred light services that each wait out a period now and then would look
        busy, and claim CPU that they can't use.
        """
        if self.mean_lacking > ALWAYS_LACKING:
            return self.mean_wanted
        return min(self.mean_wanted, self.mean_usage / (1.0 - self.mean_lacking))


def update_means(loads: Sequence[UnitLoad], cpus: float) -> None:
    """Adds the last period to the moving averages of one class's units."""
    has_shifted = abs(sum(each.usage - each.mean_usage for each in loads)) > CLASS_JUMP * cpus
    for each in loads:
        low, high = sorted((each.demand, each.mean_demand))
        is_large = max(each.usage, each.mean_usage) > min(UNIT_JUMP * cpus, 0.5)
        has_jumped = high > 2 * low and low < 1 and (has_shifted or is_large)
        part = 1.0 if each.is_new or has_jumped else SMOOTHING
        each.mean_usage += part * (each.usage - each.mean_usage)
        each.mean_lacking += part * (each.lacking - each.mean_lacking)
        each.mean_wanted += part * (each.demand - each.mean_wanted)
        low, high = sorted((each.runnable, each.mean_runnable))
        if high > RUNNABLE_JUMP * max(low, 1.0) and (has_shifted or is_large):
            part = 1.0
        each.mean_runnable += part * (each.runnable - each.mean_runnable)
        each.is_new = False


def total_rates(loads: Sequence[UnitLoad], cpu_count: int) -> CpuRates:
    """The rates of the class that these units make up, on a node of this many CPUs."""
    return CpuRates(
        sum(each.usage for each in loads),
        sum(each.demand for each in loads),
        min(sum(each.runnable for each in loads), cpu_count),
        max(each.waiting for each in loads),
        sum(each.throttled for each in loads),
    )


def divide_by_each_rule(
    root: str, capacity: float, work: Sequence[UnitDemand], weights: Mapping[str, float]
) -> dict[str, tuple[float, float]]:
    """`ClassReading.by_rule` for each class. `weights` are by path, as multiples of the default."""
    classes = {each.path: each.service_class for each in work if each.service_class}
    demands: defaultdict[str, dict[str, float]] = defaultdict(dict)
    runnable: defaultdict[str, float] = defaultdict(float)
    for each in work:
        path, wanted = each.path, each.demand if each.service_class else each.usage
        while path != root:
            runnable[path] += each.runnable
            siblings = demands[parent := cgroup_parent(path)]
            siblings[path] = siblings.get(path, 0.0) + wanted
            path = parent
    whole = capacity + sum(each.usage for each in work if not each.service_class)

    def divide(*, per_thread: bool) -> dict[str, float]:
        def weight(path: str) -> float:
            threads = min(runnable[path], whole)
            return effective_weight(weights.get(path, 1.0), threads, per_thread=per_thread)

        given = dict.fromkeys(classes.values(), 0.0)
        pending = [(root, whole)]
        while pending:
            path, cpus = pending.pop()
            if path in classes:
                given[classes[path]] += cpus
            elif children := demands.get(path):
                bids = [(weight(child), 0.0, demand) for child, demand in children.items()]
                pending += zip(children, water_fill(cpus, bids), strict=True)
        return given

    by_thread = divide(per_thread=True)
    return {name: (cpus, by_thread[name]) for name, cpus in divide(per_thread=False).items()}


class TickSmoother:
    """Smooths the measured usage of classes that have many units queued for a CPU.

    The kernel runs each unit for a tick at a time, so a class of a hundred units is often a good
    part of a period ahead of its weights, or behind. Banking would chase that noise. Usage that is
    ahead is deferred here and counted a little later, while the effect of a new weight still shows
    at once.
    """

    def __init__(self) -> None:
        self._deferred_s: dict[str, float] = {}

    def smooth(
        self,
        readings: Mapping[str, ClassReading],
        expected: Mapping[str, float],
        queued: Mapping[str, int],
        seconds: float,
    ) -> dict[str, ClassReading]:
        """The readings of the last `seconds`, smoothed.

        By class, `expected` is the CPUs that the weights in force give, and `queued` is the number
        of units that were queued.
        """
        least = 1 if sum(map(bool, queued.values())) >= QUEUED_CLASSES_MIN else QUEUE_MIN
        crowded = {
            name: each
            for name, each in readings.items()
            # A quota's overruns are paid back, so they must be seen as they are.
            if queued.get(name, 0) >= least and expected.get(name) and not each.throttled
        }
        deferred_s, self._deferred_s = self._deferred_s, {}
        used = sum(each.usage for each in crowded.values())
        if not (used and seconds):
            return dict(readings)
        per_expected = used / sum(expected[name] for name in crowded)
        owed = {
            name: each.usage + deferred_s.get(name, 0.0) / seconds for name, each in crowded.items()
        }
        parts = {}
        for name, cpus in owed.items():
            limit = queued[name] * TICK_S_MAX / seconds
            ahead = (1 - CATCH_UP_PART) * (cpus - per_expected * expected[name])
            parts[name] = max(cpus - clamp(ahead, -limit, limit), 1e-9)
        # Ticks only move time among these classes, so their total usage stays as measured.
        per_part = used / sum(parts.values())
        smoothed = dict(readings)
        for name, each in crowded.items():
            usage = per_part * parts[name]
            smoothed[name] = replace(each, usage=usage, demand=max(usage, each.demand))
            self._deferred_s[name] = (owed[name] - usage) * seconds
        return smoothed
