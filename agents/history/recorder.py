"""Sums each period's measurement in memory, until it is taken away to be saved."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

from rackbank.agents.history import records
from rackbank.agents.history.counting import Look, Stretch, used_between
from rackbank.agents.history.records import Record, add_to
from rackbank.agents.work import Enforcer
from rackbank.banking.budgets import NodeShare, node_shares
from rackbank.banking.manager import largest_few
from rackbank.banking.node.measuring import Measurement
from rackbank.banking.node.rule import Controls
from rackbank.banking.node.strays import heir_of
from rackbank.banking.policy.tree import Policy
from rackbank.hierarchy.wire.messages import Card

MINUTES_HELD = 30
"""Minutes kept in memory while the disk is stalled. Older ones reach only the hourly records."""
_LONGEST_PERIOD_S = 120.0
"""After a longer pause, one mean says nothing about each of the minutes."""
_UPTIME = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


@dataclass(frozen=True)
class Batch:
    """Usage that is ready to be saved, with the policy that was in force when it was taken."""

    stretch: Stretch
    minutes: dict[int, Record]
    policy: Policy
    cluster_capacity: float

    def classify(self, name: str) -> tuple[str, float]:
        leaf, share = self._share_of(name)
        return leaf, share.fraction

    def finished_minutes(self) -> dict[int, Record]:
        """The minute records by leaf class, with each leaf's fraction and `node_min` added."""
        for record in self.minutes.values():
            measured, record.classes = record.classes, {}
            for name, amounts in measured.items():
                record.count(self._share_of(name)[0], amounts)
            for name, amounts in record.classes.items():
                share = self._share_of(name)[1]
                active_s = amounts[records.ACTIVE] = min(amounts[records.ACTIVE], record.seconds)
                amounts += share.fraction * active_s, share.node_min * active_s
        return self.minutes

    def _share_of(self, name: str) -> tuple[str, NodeShare]:
        leaf = heir_of(self.policy, name)
        return leaf, node_shares(self.policy, self.cluster_capacity).get(leaf, NodeShare(0.0, 0.0))


class Recorder:
    """Sums each period's measurement in memory, until `take` removes the sums for saving."""

    def __init__(self, card: Card, enforcer: Enforcer) -> None:
        self._card, self._enforcer = card, enforcer
        self._boot = ""
        with contextlib.suppress(OSError):
            self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self.first = self._snapshot()
        self.stretch = Stretch(1, self.first.uptime_s, self.first)
        self._minutes: dict[int, Record] = {}

    @property
    def unsaved_s(self) -> float:
        return self.stretch.end.uptime_s - self.stretch.began_uptime_s

    def note(self, measurement: Measurement, controls: Controls | None, mode: str) -> None:
        """Adds one period. `controls` are the weights that were in force during the period."""
        interval, snapshot = self.stretch, self._snapshot()
        elapsed_s = snapshot.uptime_s - interval.end.uptime_s
        add_to(interval.used_s, used_between(interval.end.counters, snapshot.counters))
        interval.capacity_s += measurement.capacity * elapsed_s
        interval.end = snapshot
        start_at = snapshot.at - min(elapsed_s, _LONGEST_PERIOD_S)
        for minute, start, end in records.slots(start_at, snapshot.at, 60):
            if end > start:
                self._add_to_minute(minute, end - start, measurement, controls, mode)

    def take(self, policy: Policy, cluster_capacity: float) -> Batch:
        batch = Batch(self.stretch, self._minutes, policy, cluster_capacity)
        end = self.stretch.end
        self.stretch, self._minutes = Stretch(self.stretch.serial + 1, end.uptime_s, end), {}
        return batch

    def _snapshot(self) -> Look:
        return Look(time.time(), time.clock_gettime(_UPTIME), self._boot, self._enforcer.counters())

    def _add_to_minute(
        self,
        minute: int,
        seconds: float,
        measurement: Measurement,
        controls: Controls | None,
        mode: str,
    ) -> None:
        if (record := self._minutes.get(minute)) is None:
            record = self._minutes[minute] = Record(self._card.location)
            if len(self._minutes) > MINUTES_HELD:
                del self._minutes[next(iter(self._minutes))]
        record.seconds += seconds
        record.cpus += self._card.cpus * seconds
        record.capacity += measurement.capacity * seconds
        record.modes[mode] = record.modes.get(mode, 0.0) + seconds
        add_to(record.unmanaged, largest_few(measurement.unmanaged), seconds)
        active = {name: each for name, each in measurement.readings.items() if each.active}
        weights = controls.weights if controls else {}
        # A weight means something only relative to the other classes that want the CPU.
        total = sum([weights.get(name, 0.0) for name in active]) or 1.0
        for name, each in active.items():
            weight = weights.get(name, 0.0) / total
            rates = each.usage, each.demand, each.waiting, each.throttled, 1.0, weight
            record.count(name, [rate * seconds for rate in rates])
