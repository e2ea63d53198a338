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
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rackbank.agents.cgroups.counters import CgroupCounter, CpuCounters, is_complete, used_between
from rackbank.agents.cgroups.enforcer import Enforcer
from rackbank.agents.history import records
from rackbank.agents.history.billing import BilledClass, Classifier, PolicyShares
from rackbank.agents.history.database import read_metadata, write_metadata
from rackbank.agents.history.hours import HOURS_KEPT, HourRow, OwnHourStore
from rackbank.agents.history.records import UsageRecord, add_to
from rackbank.banking.measure import Measurement
from rackbank.banking.reports import largest_unmanaged
from rackbank.banking.weights import Controls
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


@dataclass(frozen=True, slots=True)
class CounterSnapshot:
    """The kernel's cumulative CPU counters at one moment."""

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
    used: UsageRecord = field(default_factory=UsageRecord)
    """Only its classes are filled in, as in an hour's record."""

    def add(self, used_s: Mapping[str, float], classify: Classifier) -> None:
        for name, seconds in used_s.items():
            billed, fraction, pattern = classify(name)
            self.used.add_class(billed, (seconds, seconds * fraction))
            if pattern:
                add_to(self.used.owned.setdefault(pattern, {}), {billed: seconds})

    def extend(self, later: "UsageInterval") -> None:
        self.serial, self.end = later.serial, later.end
        self.capacity_s += later.capacity_s
        self.used.add(later.used)


@dataclass(frozen=True)
class UsageBatch:
    """Usage that is ready to be saved."""

    interval: UsageInterval
    minutes: dict[int, UsageRecord]
    classify: Classifier
    """By the policy with which the agent started, for what ran while no agent did."""


class UsageRecorder:
    """Sums each period's measurement in memory, until `take` removes the sums for saving."""

    def __init__(self, info: MemberInfo, enforcer: Enforcer, policy: Policy) -> None:
        self._shares = self._earlier_shares = PolicyShares(policy, 0.0)
        self._first_policy = policy
        self._orphans: dict[str, BilledClass] = {}
        """The instances that still had work when they left the policy."""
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

    def record(
        self, measurement: Measurement, controls: Controls | None, mode: str, shares: PolicyShares
    ) -> None:
        """Adds one period, in which `controls` were in force. `shares` apply from its end."""
        interval, snapshot = self.interval, self._snapshot()
        elapsed_s = snapshot.uptime_s - interval.end.uptime_s
        if shares.policy is self._shares.policy:
            self._shares = shares
        interval.add(used_between(interval.end.counters, snapshot.counters), self._classify)
        interval.capacity_s += measurement.capacity * elapsed_s
        interval.end = snapshot
        start_at = snapshot.at - min(elapsed_s, _LONGEST_PERIOD_S)
        weights = controls.weights if controls else {}
        for minute, start, end in records.time_buckets(start_at, snapshot.at, 60):
            if end > start:
                self._add_to_minute(minute, end - start, measurement, weights, mode)
        if shares.policy is not self._shares.policy:
            self._orphans = self._orphaned_by(shares.policy, measurement.readings)
        self._earlier_shares, self._shares = self._shares, shares

    def take(self) -> UsageBatch:
        first = PolicyShares(self._first_policy, self._shares.cluster_capacity)
        batch = UsageBatch(self.interval, self._minutes, first.classify)
        end = self.interval.end
        self.interval = UsageInterval(self.interval.serial + 1, end.uptime_s, end)
        self._minutes = {}
        return batch

    def _orphaned_by(self, policy: Policy, names: Iterable[str]) -> dict[str, BilledClass]:
        """The instances that `policy` lacks. Their work is still billed to its owner, by name."""
        billed = ((name, self._classify(name)) for name in names if not policy.find(name))
        return {name: each._replace(fraction=0.0) for name, each in billed if each.pattern}

    def _classify(self, name: str) -> BilledClass:
        """The class to bill. Adopted work keeps its old class for a new policy's first period."""
        if name in self._orphans:
            return self._orphans[name]
        is_outdated = not self._shares.policy.is_leaf(name)
        return (self._earlier_shares if is_outdated else self._shares).classify(name)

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
        record.cpus += (measured.cpus or self._info.cpus) * seconds
        record.capacity += measured.capacity * seconds
        record.modes[mode] = record.modes.get(mode, 0.0) + seconds
        add_to(record.unmanaged, largest_unmanaged(measured.unmanaged), seconds)
        active = {name: each for name, each in measured.readings.items() if each.active}
        # A weight means something only relative to the other classes that want the CPU.
        total = sum([weights.get(name, 0.0) for name in active]) or 1.0
        leaves = UsageRecord()
        for name, each in active.items():
            weight = weights.get(name, 0.0) / total
            rates = each.usage, each.demand, each.waiting, each.throttled, 1.0, weight
            leaves.add_class(effective_leaf(self._shares.policy, name), rates)
        for leaf, sums in leaves.classes.items():
            share, sums[records.ACTIVE] = self._shares.of_leaf(leaf), 1.0
            record.add_class(leaf, [s * seconds for s in (*sums, share.fraction, share.node_min)])


@dataclass(frozen=True, slots=True)
class _UniformUsage:
    """Usage that is assumed to be spread evenly over a span of time."""

    end_at: float
    seconds: float
    kind: str
    capacity_s: float
    used: UsageRecord


class HourWriter:
    """Adds intervals of usage to the node's own file, `hours.db`. Every call blocks."""

    def __init__(self, folder: Path, info: MemberInfo, first: CounterSnapshot) -> None:
        """`first` is the snapshot from which this run of the agent counts."""
        self.hours = OwnHourStore(folder)
        self.volume: str | None = None
        """The file's volume, as of the last write."""
        self._info, self._first = info, first
        self._run_id = secrets.token_hex(8)
        self._unsaved: list[UsageInterval] = []
        """The first interval may be on disk after all, if its commit failed late."""

    def write(self, interval: UsageInterval, classify: Classifier) -> None:
        """Stores an interval. If the database is unavailable, the next call stores it too.

        `classify` is for what ran before this agent started.
        """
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
            last = _snapshot_from(saved) if saved else None
            if last and not is_this_run and (downtime := self._downtime(last, merged, classify)):
                self.hours.put(sql, self._rows(sql, volume, downtime))
            for usage in _spans(merged, last):
                self.hours.put(sql, self._rows(sql, volume, usage))
            position = {"volume": volume, "start": self._run_id, "serial": merged.serial}
            write_metadata(sql, "counters", position | _stored(merged.end))
        self._unsaved, self.volume = [], volume

    def _downtime(
        self, saved: CounterSnapshot, following: UsageInterval, classify: Classifier
    ) -> _UniformUsage | None:
        """The usage between the previous agent's last write and this agent's start."""
        first, before = self._first, saved.counters
        end_at = following.end.at - (following.end.uptime_s - following.began_uptime_s)
        if saved.boot == first.boot and saved.uptime_s <= first.uptime_s:
            seconds = first.uptime_s - saved.uptime_s
            kind = "down" if is_complete(before, first.counters) else "down_in_part"
        elif end_at - first.uptime_s >= saved.at:
            seconds, kind = first.uptime_s, "booting"
            before = {source: CpuCounters({}, 0) for source in before}
        else:
            return None  # The counters may include time already stored, as on another machine.
        meanwhile = UsageInterval(0, saved.uptime_s, first)
        meanwhile.add(used_between(before, first.counters, seconds), classify)
        capacity_s = self._info.cpus * seconds
        return _UniformUsage(end_at, seconds, kind, capacity_s, meanwhile.used)

    def _rows(
        self, sql: sqlite3.Connection, volume: str, usage: _UniformUsage
    ) -> Iterator[HourRow]:
        info = self._info
        start_at = usage.end_at - min(usage.seconds, HOURS_KEPT * 3600)
        for hour, start, end in records.time_buckets(start_at, usage.end_at, 3600):
            # The wall clock's floats are too coarse to divide a very short span by.
            part = 1.0 if end - start >= usage.seconds - 1e-3 else (end - start) / usage.seconds
            added = UsageRecord(info.location, end - start, info.cpus * (end - start))
            added.capacity, added.spans = usage.capacity_s * part, [(start, end, usage.kind)]
            added.add_classes(usage.used, part)
            known = self.hours.find(sql, hour, info.name, volume)
            record = UsageRecord.decode(known.data) if known else UsageRecord()
            record.add(added)
            # By the clock too, so that a file restored from a backup overtakes its copy.
            revision = max(known.revision + 1 if known else 0, int(usage.end_at * 1000))
            yield HourRow(hour, info.name, volume, revision, record.encode())


def _spans(interval: UsageInterval, saved: CounterSnapshot | None) -> Iterator[_UniformUsage]:
    end = interval.end
    seconds = end.uptime_s - interval.began_uptime_s
    if saved and saved.boot == end.boot:
        step_s = (end.at - saved.at) - (end.uptime_s - saved.uptime_s)
        if abs(step_s) > records.JOINED_S:
            kind = "clock_forward" if step_s > 0 else "clock_back"
            yield _UniformUsage(end.at - seconds, 0.0, kind, 0.0, UsageRecord())
    kind = records.MEASURED if seconds < LATE_S else "late"
    yield _UniformUsage(end.at, seconds, kind, interval.capacity_s, interval.used)


def _stored(snapshot: CounterSnapshot) -> dict[str, Any]:
    """A snapshot's stored form. The format requires `counters`, but the data is in `trees`."""
    trees = {source: (each.totals, each.newest) for source, each in snapshot.counters.items()}
    moment = {"at": snapshot.at, "uptime_s": snapshot.uptime_s, "boot": snapshot.boot}
    return moment | {"counters": {}, "trees": trees}


def _snapshot_from(saved: dict[str, Any]) -> CounterSnapshot:
    counters = {
        source: CpuCounters({inode: CgroupCounter(*each) for inode, each in totals.items()}, newest)
        for source, (totals, newest) in saved.get("trees", saved["counters"]).items()
    }
    return CounterSnapshot(saved["at"], saved["uptime_s"], saved["boot"], counters)
