"""Measures adopted units, at a cost that follows the busy ones.

A server may have hundreds of logins, pods or services, of which few ever work at once. A unit that
has been quiet for a while is *idle*, and each period only looks at whether its counter has moved.
An idle pod, or an idle unit of an instance, is also left out of the node's reports.
"""

import contextlib
import math
import os
import resource
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import repeat

from rackbank.agents.adoption.scanner import CgroupHandle
from rackbank.agents.cgroups.cgroup import Cgroup, read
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
"""Of the process's limit. Units' counters are kept open, as opening costs most of a read."""
_COUNTER_BYTES, _FILE_BYTES = 64, 4096


def _read_open(files: Mapping[str, int], file: str) -> str:
    return os.pread(files[file], _FILE_BYTES, 0).decode() if file in files else read(file)


class UnitMeter(CgroupMeter):
    """Reads one adopted unit's counters each period, into `load`."""

    def __init__(self, cgroup: Cgroup, context: MeterContext) -> None:
        self.files: dict[str, int] = {}
        """The descriptors of the files that `IdleUnits` keeps open for this meter."""
        super().__init__(cgroup, context, partial(_read_open, self.files))
        self.has_pressure = bool(self._waited_s)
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


def _first_periods(unit: CgroupUnit) -> int:
    """For how long a new unit is measured, even if it does nothing."""
    return CEILING_PERIODS * unit.is_capped if unit.may_idle else QUIET_PERIODS


class IdleUnits:
    """Tells the idle units from those that must be measured. One thread calls its methods."""

    def __init__(self) -> None:
        self.awake: Mapping[str, MeteredUnit] = {}
        """The units to measure, by path. A change replaces it, so other threads may look at it."""
        self.has_classes = False
        """Whether any idle unit is a pod, or has a class."""
        self.reported: Mapping[str | None, MeteredUnit] = {}
        """One idle unit of each class that stays in reports while idle, to give it a reading."""
        self._units: Mapping[str, MeteredUnit] = {}
        self._idle: dict[str, MeteredUnit] = {}
        self._periods_left: dict[str, int] = {}
        """For each unit that is awake, the quiet periods until it is idle."""
        self._descriptors: dict[str, int] = {}
        """The open counters of idle units, by path. `_texts` has what each last held."""
        self._texts: dict[str, bytes] = {}
        self._spare_files = int(resource.getrlimit(resource.RLIMIT_NOFILE)[0] * OPEN_FILES_PART)
        self._checked_at = -math.inf

    def update(self, units: Mapping[str, MeteredUnit]) -> None:
        """Call this once in each period, before reading the meters of those that are `awake`."""
        if has_changed := units is not self._units:
            self._set_units(units)
        for path, left in list(self._periods_left.items()):
            load = units[path].meter.load
            if not load.is_new and max(load.demand, load.throttled) >= QUIET_CPUS:
                self._periods_left[path] = QUIET_PERIODS
            elif left:
                self._periods_left[path] = left - 1
            else:
                self._mark_idle(path)
                has_changed = True
        newly_busy = self._newly_busy()
        for path in newly_busy:
            self._wake(path, QUIET_PERIODS)
        if has_changed or newly_busy:
            self._publish()
        self._checked_at = time.monotonic()

    def wake_capped(self) -> None:
        """Wakes the units that need a ceiling, since a new policy or mode may have changed it."""
        for path in [path for path, each in self._idle.items() if each.unit.is_capped]:
            self._wake(path, CEILING_PERIODS)
        self._publish()

    def close(self) -> None:
        """Closes the units' files. They are opened again if `update` is called."""
        if self._units:
            self._set_units({})
            self._publish()

    def _publish(self) -> None:
        self.awake = {path: each for path, each in self._units.items() if path not in self._idle}
        units = [each for each in self._idle.values() if each.unit.service_class]
        self.reported = {each.unit.service_class: each for each in units if not each.unit.may_idle}
        self.has_classes = bool(units) or any(each.unit.is_pod for each in self._idle.values())

    def _set_units(self, units: Mapping[str, MeteredUnit]) -> None:
        """Replaces the set of units. One that has changed is measured as a new one is."""
        before, self._units = self._units, units
        for path, each in before.items():
            if (now := units.get(path)) is not each:
                if path in self._idle:
                    self._forget(path).meter.resume(self._checked_at)
                if now is None:
                    self._periods_left.pop(path, None)
                self._close(each.meter, *each.meter.files)
        for path, each in units.items():
            if (known := before.get(path)) is not each:
                if not (known and known.unit.service_class and path in self._periods_left):
                    self._periods_left[path] = _first_periods(each.unit)
                self._open(each.meter, each.meter.cgroup.usage_file)
        for path in self._periods_left:
            self._open_pressure(units[path].meter)

    def _newly_busy(self) -> list[str]:
        """The idle units that have begun to work."""
        newly_busy = []
        for path in self._moved():
            usage = self._idle[path].meter.usage
            with contextlib.suppress(OSError):  # The next scan will see that it has gone.
                if (total_s := usage.counter()) - usage.last >= WAKING_S:
                    newly_busy.append(path)
                else:
                    usage.last = total_s
        return newly_busy

    def _moved(self) -> list[str]:
        """The idle units whose counters may have moved."""
        opened, before = self._descriptors, self._texts
        try:  # This is all that an idle unit costs, so the loop is left to C.
            texts = map(os.pread, opened.values(), repeat(_COUNTER_BYTES), repeat(0))
            self._texts = now = dict(zip(opened, texts, strict=True))
        except OSError:
            return list(self._idle)
        moved = [] if now == before else [p for p, text in now.items() if text != before.get(p)]
        if len(opened) < len(self._idle):
            moved += [path for path in self._idle if path not in opened]
        return moved

    def _mark_idle(self, path: str) -> None:
        del self._periods_left[path]
        self._idle[path] = self._units[path]
        meter = self._units[path].meter
        meter.load = UnitLoad(limit=meter.load.limit)
        self._close(meter, meter.cgroup.pressure_file)
        if (descriptor := self._open(meter, meter.cgroup.usage_file)) is not None:
            self._descriptors[path] = descriptor

    def _wake(self, path: str, periods: int) -> None:
        meter, self._periods_left[path] = self._forget(path).meter, periods
        meter.resume(self._checked_at)
        self._open_pressure(meter)

    def _forget(self, path: str) -> MeteredUnit:
        self._descriptors.pop(path, None)
        self._texts.pop(path, None)
        return self._idle.pop(path)

    def _open_pressure(self, meter: UnitMeter) -> None:
        if meter.has_pressure and (file := meter.cgroup.pressure_file):
            self._open(meter, file)

    def _open(self, meter: UnitMeter, file: str) -> int | None:
        if file not in meter.files and self._spare_files > 0:
            with contextlib.suppress(OSError):
                meter.files[file] = os.open(file, os.O_RDONLY)
                self._spare_files -= 1
        return meter.files.get(file)

    def _close(self, meter: UnitMeter, *files: str | None) -> None:
        for file in files:
            if file in meter.files:
                os.close(meter.files.pop(file))
                self._spare_files += 1
