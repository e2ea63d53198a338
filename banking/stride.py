"""Stride scheduling (Waldspurger and Weihl, 1995), for a node whose cgroups can't be written.

The agent enforces its decisions by stopping and continuing processes. Each class has a *pass*,
which advances by the CPU time that the class uses divided by its weight. Of the classes that want
CPU, those with the lowest pass run, and the others are stopped. A sleeping class is never stopped
for its pass, so that it can wake without waiting for a time slice.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from rackbank.banking.bandwidth import PERIOD_USEC_MAX
from rackbank.banking.water_filling import clamp
from rackbank.banking.weights import QUOTA_CPUS_MIN, Controls

BURST_S = 0.05
"""The seconds of unused quota that a class, or the whole node, may save up."""
CEILING_BURST_S = PERIOD_USEC_MAX / 1e6
"""The same for a ceiling, as under the kernel's longest period."""
WEIGHT_MIN = 1e-4


@dataclass(slots=True)
class _ClassState:
    """One class's pass, and the CPU-seconds left in its quota's token bucket."""

    pass_value: float
    credit_s: float = math.inf


@dataclass(frozen=True, slots=True)
class TimeSlice:
    """The scheduler's decision for the next time slice: which classes are stopped, and why."""

    stopped: frozenset[str] = frozenset()
    throttled: frozenset[str] = frozenset()
    """The classes that are stopped by their own quotas or ceilings."""
    node_paused: bool = False
    """Whether every class is stopped because the node as a whole has used up its CPUs."""


class StrideScheduler:
    """Decides which classes may run in each time slice, so that usage follows `controls`."""

    def __init__(self, cpus: float) -> None:
        self._cpus = cpus
        self._classes: dict[str, _ClassState] = {}
        self._global_pass = 0.0
        self._credit_s = 0.0
        self.controls = Controls({}, {})

    def next_slice(
        self, elapsed_s: float, used_s: Mapping[str, float], wanted: Mapping[str, int]
    ) -> TimeSlice:
        """Decides the next slice. By class, `used_s` is the CPU time used in the last slice, and
        `wanted` is the number of CPUs that the class could use."""
        self._credit_s = _refill(self._credit_s, self._cpus, elapsed_s, sum(used_s.values()))
        throttled = set()
        for name, seconds in used_s.items():
            state = self._classes.setdefault(name, _ClassState(self._global_pass))
            weight = max(self.controls.weights.get(name, 1.0), WEIGHT_MIN)
            # A class that slept may catch up a little, but not on all the time that it missed.
            # A class whose weight has risen must not pay for long at its old weight.
            pass_window = BURST_S / weight
            low, high = self._global_pass - pass_window, self._global_pass + 2 * pass_window
            state.pass_value = clamp(state.pass_value + seconds / weight, low, high)
            cpus = self.controls.quotas.get(name, self.controls.ceilings.get(name))
            if cpus is None:
                state.credit_s = math.inf
                continue
            burst_s = BURST_S if name in self.controls.quotas else CEILING_BURST_S
            cpus = max(cpus, QUOTA_CPUS_MIN)
            state.credit_s = _refill(state.credit_s, cpus, elapsed_s, seconds, burst_s)
            if state.credit_s < 0:
                throttled.add(name)
        if self._credit_s < 0:
            return TimeSlice(frozenset(used_s), frozenset(throttled), node_paused=True)

        queue = [name for name in used_s if wanted[name] and name not in throttled]
        queue.sort(key=lambda name: self._classes[name].pass_value)
        if queue:
            self._global_pass = max(self._global_pass, self._classes[queue[0]].pass_value)
        stopped, free = set(throttled), math.ceil(self._cpus)
        for name in queue:
            if free <= 0:
                stopped.add(name)
            free -= wanted[name]
        return TimeSlice(frozenset(stopped), frozenset(throttled))


def _refill(
    credit_s: float, cpus: float, elapsed_s: float, used_s: float, burst_s: float = BURST_S
) -> float:
    return min(credit_s + cpus * elapsed_s - used_s, cpus * burst_s)
