"""Enters a node's usage in its hours, exactly once. Everything here blocks.

The counters' values are saved in the same transaction as the hours that they were turned into.
So whenever the agent dies, the next one counts on from just where the hours end.
"""

import secrets
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rackbank.agents.history import records
from rackbank.agents.history.counting import Look, Stretch, is_complete, used_between
from rackbank.agents.history.database import read_note, write_note
from rackbank.agents.history.hours import HOURS_KEPT, OWN_BYTES_MAX, Hours, Row
from rackbank.agents.history.records import Record
from rackbank.agents.work import Counters
from rackbank.hierarchy.wire.messages import Card

LATE_S = 300.0
"""An interval longer than this is marked "late": it wasn't saved when it should have been."""

Classifier = Callable[[str], tuple[str, float]]
"""Maps a cgroup's class to the leaf that it counts as, and that leaf's fraction."""


@dataclass(frozen=True, slots=True)
class _Entry:
    """Usage that is assumed to be spread evenly over a span of time."""

    end_at: float
    seconds: float
    kind: str
    capacity_s: float
    used_s: Mapping[str, float]


class Books:
    """Adds intervals of usage to the node's own file, `hours.db`. Every call blocks."""

    def __init__(
        self, folder: Path, card: Card, first: Look, bytes_max: int = OWN_BYTES_MAX
    ) -> None:
        """`first` is the snapshot from which this run of the agent counts."""
        self.hours = Hours(folder / "hours.db", bytes_max)
        self.volume: str | None = None
        """The file's volume, as of the last write."""
        self._card, self._first = card, first
        self._run_id = secrets.token_hex(8)
        self._unsaved: list[Stretch] = []
        """The first interval may be on disk after all, if its commit failed late."""

    def enter(self, interval: Stretch, classify: Classifier) -> None:
        """Stores an interval. If the database is unavailable, the next call stores it too."""
        if len(self._unsaved) < 2:
            self._unsaved.append(interval)
        else:
            self._unsaved[-1].extend(interval)
        with self.hours.database.transaction() as sql:
            saved = read_note(sql, "counters")
            is_this_run = saved.get("start") == self._run_id
            merged, *later = (
                s for s in self._unsaved if not is_this_run or s.serial > saved["serial"]
            )
            for each in later:
                merged.extend(each)
            self._unsaved = [merged]
            volume = saved.get("volume") or secrets.token_hex(8)
            for usage in self._spans(merged, _snapshot_from(saved) if saved else None, is_this_run):
                self.hours.put(sql, self._rows(sql, volume, usage, classify))
            position = {"volume": volume, "start": self._run_id, "serial": merged.serial}
            write_note(sql, "counters", position | _fields_of(merged.end))
        self._unsaved, self.volume = [], volume

    def _spans(self, interval: Stretch, saved: Look | None, is_this_run: bool) -> Iterator[_Entry]:
        end = interval.end
        seconds = end.uptime_s - interval.began_uptime_s
        if saved and not is_this_run and (downtime := self._downtime(saved, end.at - seconds)):
            yield downtime
        if saved and saved.boot == end.boot:
            step_s = (end.at - saved.at) - (end.uptime_s - saved.uptime_s)
            if abs(step_s) > records.JOINED_S:
                kind = "clock_forward" if step_s > 0 else "clock_back"
                yield _Entry(end.at - seconds, 0.0, kind, 0.0, {})
        kind = records.MEASURED if seconds < LATE_S else "late"
        yield _Entry(end.at, seconds, kind, interval.capacity_s, interval.used_s)

    def _downtime(self, saved: Look, end_at: float) -> _Entry | None:
        """The usage between the previous agent's last write and this agent's start."""
        first, before = self._first, saved.counters
        if saved.boot == first.boot and saved.uptime_s <= first.uptime_s:
            seconds = first.uptime_s - saved.uptime_s
            kind = "down" if is_complete(before, first.counters) else "down_in_part"
        elif end_at - first.uptime_s >= saved.at:
            seconds, kind = first.uptime_s, "booting"
            before = {source: Counters({}, 0) for source in before}
        else:
            return None  # The counters may include time already stored, as on another machine.
        used_s = used_between(before, first.counters)
        return _Entry(end_at, seconds, kind, self._card.cpus * seconds, used_s)

    def _rows(
        self, sql: sqlite3.Connection, volume: str, usage: _Entry, classify: Classifier
    ) -> Iterator[Row]:
        card = self._card
        used = [(*classify(name), used_s) for name, used_s in usage.used_s.items()]
        start_at = usage.end_at - min(usage.seconds, HOURS_KEPT * 3600)
        for hour, start, end in records.slots(start_at, usage.end_at, 3600):
            # The wall clock's floats are too coarse to divide a very short stretch by.
            part = 1.0 if end - start >= usage.seconds - 1e-3 else (end - start) / usage.seconds
            added = Record(card.location, end - start, card.cpus * (end - start))
            added.capacity, added.spans = usage.capacity_s * part, [(start, end, usage.kind)]
            for name, fraction, used_s in used:
                added.count(name, (used_s * part, used_s * part * fraction))
            known = self.hours.find(sql, hour, card.name, volume)
            record = Record.decode(known.data) if known else Record()
            record.add(added)
            # By the clock too, so that a file restored from a backup overtakes its copy.
            revision = max(known.revision + 1 if known else 0, int(usage.end_at * 1000))
            yield Row(hour, card.name, volume, revision, record.encode())


def _fields_of(snapshot: Look) -> dict[str, Any]:
    return {
        "at": snapshot.at,
        "uptime_s": snapshot.uptime_s,
        "boot": snapshot.boot,
        "counters": snapshot.counters,
    }


def _snapshot_from(saved: dict[str, Any]) -> Look:
    counters = {source: Counters(*each) for source, each in saved["counters"].items()}
    return Look(saved["at"], saved["uptime_s"], saved["boot"], counters)
