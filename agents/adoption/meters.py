"""Measures adopted units, at a cost that follows the busy ones.

A server may have hundreds of logins, pods or services, of which few ever work at once. A unit that
has been quiet for a while is *idle*, and each period only looks at whether its counter has moved.
If it is a pod or an instance's, banking doesn't hear of it either.
"""

import contextlib
import math
import os
import resource
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rackbank.agents.adoption.scanner import CgroupHandle
from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.agents.cgroups.meters import CgroupMeter, CounterRate, MeterContext
from rackbank.banking.adoption.measure import UnitLoad
from rackbank.policy.matching import CgroupUnit

WAKING_S = 0.0005
"""An idle unit that uses this much CPU time in a period has begun to work. It is less than any
turn that the kernel gives, and than the smallest quota."""
QUIET_CPUS = 0.001
QUIET_PERIODS = 20
"""A unit is idle once it has wanted under `QUIET_CPUS` for this long."""
CEILING_PERIODS = 6
"""A capped class's unit is measured for this long even if it does nothing, to get its ceiling."""
OPEN_FILES_PART = 1 / 3
"""Of the process's limit. Idle units' counters are kept open, as opening costs most of a read."""


class UnitMeter(CgroupMeter):
    """Reads one adopted unit's counters each period, into `load`."""

    def __init__(self, cgroup: Cgroup, context: MeterContext) -> None:
        super().__init__(cgroup, context)
        self._throttled: CounterRate | None = None
        self._read_at = time.monotonic()
        self.load = UnitLoad()

    def read(self, *, is_capped: bool) -> None:
        """`is_capped` says whether rackbank set a quota. Raises `OSError` if the unit has gone."""
        now, load = time.monotonic(), self.load
        elapsed_s, self._read_at = max(now - self._read_at, 1e-3), now
        if is_capped != bool(self._throttled):
            self._throttled = CounterRate(self.cgroup.throttled_s) if is_capped else None
        throttled = self._throttled.over(elapsed_s) if self._throttled else 0.0
        load.record(self.rates(elapsed_s, throttled))

    def resume(self, idle_until: float) -> None:
        """Makes the next reading cover only the time since the unit was last seen to be idle."""
        self._read_at, self.load.is_new = max(self._read_at, idle_until), True


@dataclass(frozen=True, slots=True)
class MeteredUnit:
    """A unit with its class, its cgroup and its meter."""

    unit: CgroupUnit
    handle: CgroupHandle
    meter: UnitMeter


@dataclass(slots=True)
class _IdleCounter:
    """An idle unit's counter: its open file, if there was one to spare, and what that last held."""

    metered: MeteredUnit
    descriptor: int | None
    text: bytes = b""


def _first_periods(unit: CgroupUnit) -> int:
    """For how long a new unit is measured, even if it does nothing."""
    return CEILING_PERIODS * unit.is_capped if unit.may_idle else QUIET_PERIODS


class IdleUnits:
    """Tells the idle units from those that must be measured. One thread calls its methods."""

    def __init__(self) -> None:
        self.awake: Mapping[str, MeteredUnit] = {}
        """The units to measure, by path. It is replaced, so other threads may look at it."""
        self._units: Mapping[str, MeteredUnit] = {}
        self._idle: dict[str, _IdleCounter] = {}
        self._reported: dict[str, MeteredUnit] = {}
        self._periods_left: dict[str, int] = {}
        """For each unit that is awake and can be idle, the quiet periods until it is idle."""
        self._spare_files = int(resource.getrlimit(resource.RLIMIT_NOFILE)[0] * OPEN_FILES_PART)
        self._looked_at = -math.inf

    def __bool__(self) -> bool:
        return bool(self._idle)

    def reported(self) -> Iterable[MeteredUnit]:
        """The idle units that keep their weights, and so stay in their classes' readings."""
        return self._reported.values()

    def update(self, units: Mapping[str, MeteredUnit]) -> None:
        """Call this once in each period, before reading the meters of those that are `awake`."""
        awake = dict(self.awake) if units is self._units else self._follow(units)
        for path, left in list(self._periods_left.items()):
            load = awake[path].meter.load
            if not load.is_new and max(load.demand, load.throttled) >= QUIET_CPUS:
                self._periods_left[path] = QUIET_PERIODS
            elif left:
                self._periods_left[path] = left - 1
            else:
                self._put_to_sleep(path, awake.pop(path))
        for path in self._stirred():
            awake[path] = self._wake(path, QUIET_PERIODS)
        self.awake, self._looked_at = awake, time.monotonic()

    def wake_capped(self) -> None:
        """Wakes the units that need a ceiling, since a new policy or mode may have changed it."""
        capped = [path for path, each in self._idle.items() if each.metered.unit.is_capped]
        self.awake = {**self.awake, **{path: self._wake(path, CEILING_PERIODS) for path in capped}}

    def close(self) -> None:
        for path in list(self._idle):
            self._forget(path)

    def _follow(self, units: Mapping[str, MeteredUnit]) -> dict[str, MeteredUnit]:
        """Takes up a new set of units, and returns those that are awake."""
        for path in [p for p, each in self._idle.items() if units.get(p) is not each.metered]:
            self._forget(path).meter.resume(self._looked_at)
        awake = {path: each for path, each in units.items() if path not in self._idle}
        self._periods_left = {
            path: self._periods_left.get(path, _first_periods(each.unit))
            for path, each in awake.items()
            if each.unit.may_idle or each.unit.service_class
        }
        self._units = units
        return awake

    def _stirred(self) -> list[str]:
        """The idle units that have begun to work."""
        stirred = []
        for path, each in self._idle.items():
            try:
                if each.descriptor is not None:
                    if (text := os.pread(each.descriptor, 64, 0)) == each.text:
                        continue
                    each.text = text
                usage, total_s = each.metered.meter.usage, each.metered.handle.cgroup.usage_s()
            except OSError:  # The next scan will see that it has gone.
                continue
            if total_s - usage.last >= WAKING_S:
                stirred.append(path)
            else:
                usage.last = total_s
        return stirred

    def _put_to_sleep(self, path: str, metered: MeteredUnit) -> None:
        del self._periods_left[path]
        counter = self._idle[path] = _IdleCounter(metered, None)
        if not metered.unit.may_idle:
            self._reported[path] = metered
        metered.meter.load = UnitLoad(limit=metered.meter.load.limit)
        if self._spare_files > 0:
            with contextlib.suppress(OSError):
                counter.descriptor = os.open(metered.handle.cgroup.usage_file, os.O_RDONLY)
                self._spare_files -= 1

    def _wake(self, path: str, periods: int) -> MeteredUnit:
        metered, self._periods_left[path] = self._forget(path), periods
        metered.meter.resume(self._looked_at)
        return metered

    def _forget(self, path: str) -> MeteredUnit:
        counter = self._idle.pop(path)
        self._reported.pop(path, None)
        if counter.descriptor is not None:
            os.close(counter.descriptor)
            self._spare_files += 1
        return counter.metered
