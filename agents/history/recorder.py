"""Turns a node's measurements and cgroup counters into minute and hour records.

`UsageRecorder` sums each period in memory. Every so often the service takes the sums as a
`UsageBatch`, and a disk thread stores them. `HourWriter` counts usage exactly once: it saves the
counters' values in the same transaction as the hours that they were turned into, so after a crash
the next agent continues from exactly where the hours end.
"""

import contextlib
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rackbank.agents.cgroups.enforcer import CpuCounters, Enforcer
from rackbank.agents.history import records
from rackbank.agents.history.database import read_metadata, write_metadata
from rackbank.agents.history.hours import HOURS_KEPT, OWN_BYTES_MAX, HourRow, HourStore
from rackbank.agents.history.records import UsageRecord, add_to
from rackbank.banking.budgets import NodeShare, node_shares
from rackbank.banking.measure import Measurement
from rackbank.banking.reports import largest_unmanaged
from rackbank.banking.weights import Controls
from rackbank.common.serialization import as_dict
from rackbank.hierarchy.wire.messages import MemberInfo
from rackbank.policy.classes import Policy, effective_leaf

MINUTES_HELD = 30
"""Minutes kept in memory while the disk is stalled. Older ones reach only the hourly records."""
_LONGEST_PERIOD_S = 120.0
"""After a longer pause, one mean says nothing about each of the minutes."""
_UPTIME = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)

LATE_S = 300.0
"""An interval longer than this is marked "late": it wasn't saved when it should have been."""

_Weights = Mapping[str, float]
Classifier = Callable[[str], tuple[str, float]]
"""Maps a cgroup's class to the leaf that it counts as, and that leaf's fraction."""


@dataclass(frozen=True, slots=True)
class CounterSnapshot:
    """The kernel's cumulative CPU counters at one moment. The field names are stored keys."""

    at: float
    """Wall-clock time, which is used only to choose the hour that usage belongs to."""
    uptime_s: float
    boot: str
    """The kernel's boot id."""
    counters: dict[str, CpuCounters]


@dataclass(slots=True)
class UsageInterval:
    """The usage between two snapshots. An agent numbers its intervals from 1, by `serial`."""

    serial: int
    began_uptime_s: float
    end: CounterSnapshot
    capacity_s: float = 0.0
    used_s: dict[str, float] = field(default_factory=dict)

    def extend(self, later: "UsageInterval") -> None:
        self.serial, self.end = later.serial, later.end
        self.capacity_s += later.capacity_s
        add_to(self.used_s, later.used_s)


def used_between(before: dict[str, CpuCounters], after: dict[str, CpuCounters]) -> dict[str, float]:
    """CPU-seconds by class between two snapshots of the counters.

    A cgroup that is missing from `before` counts in full only if it was created since then. An
    older cgroup has just been given a class, and its earlier usage belongs to no class.
    """
    used_s: dict[str, float] = {}
    for source, now in after.items():
        if earlier := before.get(source):
            for inode, (name, total_s) in now.totals.items():
                uncounted_s = 0.0 if inode > earlier.newest else total_s
                if (gained_s := total_s - earlier.totals.get(inode, (name, uncounted_s))[1]) > 0:
                    used_s[name] = used_s.get(name, 0.0) + gained_s
    return used_s


def is_complete(before: dict[str, CpuCounters], after: dict[str, CpuCounters]) -> bool:
    """Whether every counter still exists, so that no usage in between is missed."""
    return all(
        source in after and each.totals.keys() <= after[source].totals.keys()
        for source, each in before.items()
    )


@dataclass(frozen=True)
class UsageBatch:
    """Usage that is ready to be saved, with the policy that was in force when it was taken."""

    interval: UsageInterval
    minutes: dict[int, UsageRecord]
    policy: Policy
    cluster_capacity: float

    def classify(self, name: str) -> tuple[str, float]:
        leaf, share = self._share_of(name)
        return leaf, share.fraction

    def finished_minutes(self) -> dict[int, UsageRecord]:
        """The minute records by leaf class, with each leaf's fraction and `node_min` added."""
        for record in self.minutes.values():
            measured, record.classes = record.classes, {}
            for name, amounts in measured.items():
                record.add_class(self._share_of(name)[0], amounts)
            for name, amounts in record.classes.items():
                share = self._share_of(name)[1]
                active_s = amounts[records.ACTIVE] = min(amounts[records.ACTIVE], record.seconds)
                amounts += share.fraction * active_s, share.node_min * active_s
        return self.minutes

    def _share_of(self, name: str) -> tuple[str, NodeShare]:
        leaf = effective_leaf(self.policy, name)
        return leaf, node_shares(self.policy, self.cluster_capacity).get(leaf, NodeShare(0.0, 0.0))


class UsageRecorder:
    """Sums each period's measurement in memory, until `take` removes the sums for saving."""

    def __init__(self, info: MemberInfo, enforcer: Enforcer) -> None:
        self._info, self._enforcer = info, enforcer
        self._boot = ""
        with contextlib.suppress(OSError):
            self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self.first = self._snapshot()
        self.interval = UsageInterval(1, self.first.uptime_s, self.first)
        self._minutes: dict[int, UsageRecord] = {}

    @property
    def unsaved_s(self) -> float:
        return self.interval.end.uptime_s - self.interval.began_uptime_s

    def record(self, measurement: Measurement, controls: Controls | None, mode: str) -> None:
        """Adds one period. `controls` are the weights that were in force during the period."""
        interval, snapshot = self.interval, self._snapshot()
        elapsed_s = snapshot.uptime_s - interval.end.uptime_s
        add_to(interval.used_s, used_between(interval.end.counters, snapshot.counters))
        interval.capacity_s += measurement.capacity * elapsed_s
        interval.end = snapshot
        start_at = snapshot.at - min(elapsed_s, _LONGEST_PERIOD_S)
        weights = controls.weights if controls else {}
        for minute, start, end in records.time_buckets(start_at, snapshot.at, 60):
            if end > start:
                self._add_to_minute(minute, end - start, measurement, weights, mode)

    def take(self, policy: Policy, cluster_capacity: float) -> UsageBatch:
        batch = UsageBatch(self.interval, self._minutes, policy, cluster_capacity)
        end = self.interval.end
        self.interval = UsageInterval(self.interval.serial + 1, end.uptime_s, end)
        self._minutes = {}
        return batch

    def _snapshot(self) -> CounterSnapshot:
        now, uptime_s = time.time(), time.clock_gettime(_UPTIME)
        return CounterSnapshot(now, uptime_s, self._boot, self._enforcer.counters())

    def _add_to_minute(
        self, minute: int, seconds: float, measured: Measurement, weights: _Weights, mode: str
    ) -> None:
        if (record := self._minutes.get(minute)) is None:
            record = self._minutes[minute] = UsageRecord(self._info.location)
            if len(self._minutes) > MINUTES_HELD:
                del self._minutes[next(iter(self._minutes))]
        record.seconds += seconds
        record.cpus += self._info.cpus * seconds
        record.capacity += measured.capacity * seconds
        record.modes[mode] = record.modes.get(mode, 0.0) + seconds
        add_to(record.unmanaged, largest_unmanaged(measured.unmanaged), seconds)
        active = {name: each for name, each in measured.readings.items() if each.active}
        # A weight means something only relative to the other classes that want the CPU.
        total = sum([weights.get(name, 0.0) for name in active]) or 1.0
        for name, each in active.items():
            weight = weights.get(name, 0.0) / total
            rates = each.usage, each.demand, each.waiting, each.throttled, 1.0, weight
            record.add_class(name, [rate * seconds for rate in rates])


@dataclass(frozen=True, slots=True)
class _UniformUsage:
    """Usage that is assumed to be spread evenly over a span of time."""

    end_at: float
    seconds: float
    kind: str
    capacity_s: float
    used_s: Mapping[str, float]


class HourWriter:
    """Adds intervals of usage to the node's own file, `hours.db`. Every call blocks."""

    def __init__(
        self, folder: Path, info: MemberInfo, first: CounterSnapshot, bytes_max: int = OWN_BYTES_MAX
    ) -> None:
        """`first` is the snapshot from which this run of the agent counts."""
        self.hours = HourStore(folder / "hours.db", bytes_max)
        self.volume: str | None = None
        """The file's volume, as of the last write."""
        self._info, self._first = info, first
        self._run_id = secrets.token_hex(8)
        self._unsaved: list[UsageInterval] = []
        """The first interval may be on disk after all, if its commit failed late."""

    def write(self, interval: UsageInterval, classify: Classifier) -> None:
        """Stores an interval. If the database is unavailable, the next call stores it too."""
        if len(self._unsaved) < 2:
            self._unsaved.append(interval)
        else:
            self._unsaved[-1].extend(interval)
        with self.hours.database.transaction() as sql:
            saved = read_metadata(sql, "counters")
            is_this_run = saved.get("start") == self._run_id
            saved_serial = saved["serial"] if is_this_run else 0
            merged, *later = (s for s in self._unsaved if s.serial > saved_serial)
            for each in later:
                merged.extend(each)
            self._unsaved = [merged]
            volume = saved.get("volume") or secrets.token_hex(8)
            for usage in self._spans(merged, _snapshot_from(saved) if saved else None, is_this_run):
                self.hours.put(sql, self._rows(sql, volume, usage, classify))
            position = {"volume": volume, "start": self._run_id, "serial": merged.serial}
            write_metadata(sql, "counters", position | as_dict(merged.end))
        self._unsaved, self.volume = [], volume

    def _spans(
        self, interval: UsageInterval, saved: CounterSnapshot | None, is_this_run: bool
    ) -> Iterator[_UniformUsage]:
        end = interval.end
        seconds = end.uptime_s - interval.began_uptime_s
        if saved and not is_this_run and (downtime := self._downtime(saved, end.at - seconds)):
            yield downtime
        if saved and saved.boot == end.boot:
            step_s = (end.at - saved.at) - (end.uptime_s - saved.uptime_s)
            if abs(step_s) > records.JOINED_S:
                kind = "clock_forward" if step_s > 0 else "clock_back"
                yield _UniformUsage(end.at - seconds, 0.0, kind, 0.0, {})
        kind = records.MEASURED if seconds < LATE_S else "late"
        yield _UniformUsage(end.at, seconds, kind, interval.capacity_s, interval.used_s)

    def _downtime(self, saved: CounterSnapshot, end_at: float) -> _UniformUsage | None:
        """The usage between the previous agent's last write and this agent's start."""
        first, before = self._first, saved.counters
        if saved.boot == first.boot and saved.uptime_s <= first.uptime_s:
            seconds = first.uptime_s - saved.uptime_s
            kind = "down" if is_complete(before, first.counters) else "down_in_part"
        elif end_at - first.uptime_s >= saved.at:
            seconds, kind = first.uptime_s, "booting"
            before = {source: CpuCounters({}, 0) for source in before}
        else:
            return None  # The counters may include time already stored, as on another machine.
        used_s = used_between(before, first.counters)
        return _UniformUsage(end_at, seconds, kind, self._info.cpus * seconds, used_s)

    def _rows(
        self, sql: sqlite3.Connection, volume: str, usage: _UniformUsage, classify: Classifier
    ) -> Iterator[HourRow]:
        info = self._info
        used = [(*classify(name), used_s) for name, used_s in usage.used_s.items()]
        start_at = usage.end_at - min(usage.seconds, HOURS_KEPT * 3600)
        for hour, start, end in records.time_buckets(start_at, usage.end_at, 3600):
            # The wall clock's floats are too coarse to divide a very short span by.
            part = 1.0 if end - start >= usage.seconds - 1e-3 else (end - start) / usage.seconds
            added = UsageRecord(info.location, end - start, info.cpus * (end - start))
            added.capacity, added.spans = usage.capacity_s * part, [(start, end, usage.kind)]
            for name, fraction, used_s in used:
                added.add_class(name, (used_s * part, used_s * part * fraction))
            known = self.hours.find(sql, hour, info.name, volume)
            record = UsageRecord.decode(known.data) if known else UsageRecord()
            record.add(added)
            # By the clock too, so that a file restored from a backup overtakes its copy.
            revision = max(known.revision + 1 if known else 0, int(usage.end_at * 1000))
            yield HourRow(hour, info.name, volume, revision, record.encode())


def _snapshot_from(saved: dict[str, Any]) -> CounterSnapshot:
    counters = {source: CpuCounters(*each) for source, each in saved["counters"].items()}
    return CounterSnapshot(saved["at"], saved["uptime_s"], saved["boot"], counters)
