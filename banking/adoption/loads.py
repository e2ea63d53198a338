"""What the counters of many units say about each, and about their class."""

from collections.abc import Sequence
from dataclasses import dataclass

from rackbank.banking.node.measuring import Reading, estimate

SMOOTHING = 0.15
"""The weight of each period in a unit's moving averages. Among hundreds of units, a busy one may
get no CPU in a period, and a light one may wait for all of it."""
UNIT_JUMP = 0.04
"""A unit that uses this part of a node skips the averaging when its demand halves or doubles."""
CLASS_JUMP = 0.15
"""So do a class's smaller units, when their total usage changes by this part of a node."""
ALWAYS_WAITING = 0.9


@dataclass(slots=True)
class Load:
    """One unit's CPU use: the last period's usage, waiting and throttling, and moving averages."""

    usage: float = 0.0
    waiting: float = 0.0
    throttled: float = 0.0
    limit: float = float("inf")
    """The most CPUs that the unit could use, under the quota and cpuset that others have set."""
    mean_usage: float = 0.0
    mean_waiting: float = 0.0
    is_new: bool = True

    def note(self, usage: float, waiting: float, throttled: float) -> None:
        self.usage, self.throttled = usage, throttled
        # Time throttled by our quota is waiting, whether or not this kernel's pressure counts it.
        self.waiting = min(1.0, max(waiting, throttled))

    @property
    def demand(self) -> float:
        return self._demand(self.usage, self.waiting)

    @property
    def mean_demand(self) -> float:
        return self._demand(self.mean_usage, self.mean_waiting)

    def _demand(self, usage: float, waiting: float) -> float:
        """Estimates demand. Waiting adds to it directly only if the unit nearly always waits.

        Otherwise a hundred light services that each wait a little would look busy, and claim CPU
        that they can't use.
        """
        demand = usage / max(1.0 - waiting, 0.001)
        if waiting > ALWAYS_WAITING:
            demand = max(demand, usage + waiting)
        return usage if usage >= 0.95 * self.limit else min(demand, self.limit)


def smooth(loads: Sequence[Load], cpus: float) -> None:
    """Adds the last period to the moving averages of one class's units."""
    has_shifted = abs(sum(each.usage - each.mean_usage for each in loads)) > CLASS_JUMP * cpus
    for each in loads:
        low, high = sorted((each.demand, each.mean_demand))
        is_large = max(each.usage, each.mean_usage) > min(UNIT_JUMP * cpus, 0.5)
        has_jumped = high > 2 * low and low < 1 and (has_shifted or is_large)
        part = 1.0 if each.is_new or has_jumped else SMOOTHING
        each.mean_usage += part * (each.usage - each.mean_usage)
        each.mean_waiting += part * (each.waiting - each.mean_waiting)
        each.is_new = False


def reading_of(loads: Sequence[Load], capacity: float) -> Reading:
    """The reading of the class that these units make up."""
    usage, demand = sum(each.usage for each in loads), sum(each.demand for each in loads)
    return estimate(
        usage,
        1.0 - usage / demand if demand else 0.0,
        min(capacity, sum(each.limit for each in loads)),
        throttled=sum(each.throttled for each in loads),
    )
