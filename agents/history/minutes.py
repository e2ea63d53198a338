"""Stores and reads a node's last week of usage, by the minute. Every call blocks.

When the file fills, runs of old minutes are summed in the first of them, so that every class keeps
its own figures.
"""

import itertools
import math
import sqlite3
from array import array
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rackbank.agents.history import queries, records
from rackbank.agents.history.database import HistoryDatabase, read_metadata, write_metadata
from rackbank.agents.history.records import UsageRecord
from rackbank.banking.reports import largest_unmanaged

MINUTES_KEPT = 7 * 24 * 60 + 60
"""A week and a spare hour, so that "7d" is still complete by the time it has been fetched."""
BYTES_MAX = 14_000_000
SUMS_S = 300, 900, 3600
"""The lengths that old minutes are summed to. Each is used once those before it are done."""
SPARED_S = 900
"""The latest minutes are never summed."""
_COLUMNS = "time INTEGER PRIMARY KEY, data BLOB NOT NULL"
_BETWEEN = "SELECT time, data FROM records WHERE time >= ? AND time < ? ORDER BY time"
_PAGE_VALUES = queries.PAGE_BYTES // 4


class MinuteStore:
    """The file `minutes.db`, with one record for each minute, or run of old minutes."""

    def __init__(self, folder: Path, bytes_max: int = BYTES_MAX) -> None:
        self.database = HistoryDatabase(folder / "minutes.db", _COLUMNS, bytes_max, MINUTES_KEPT)

    def add(self, parts: Mapping[int, UsageRecord]) -> None:
        """Adds each partial record to its minute's stored record."""
        with self.database.transaction() as sql:
            for minute, part in parts.items():
                if known := _covering(sql, minute):
                    known[1].add(part)
                _put(sql, *(known or (minute, part)))
                while self.database.is_full(sql) and _coarsen(sql, minute - SPARED_S):
                    pass
                self.database.make_room(sql)
                if not known and minute % 600 == 0:  # Seldom, as expiry reads every page.
                    _expire(sql)

    def at(self, moment: int) -> dict[str, Any]:
        """The record that covers a minute, if any, and the nearest earlier and later records."""
        minute = moment // 60 * 60
        with self.database.transaction() as sql:
            minute, _ = _covering(sql, minute) or (minute, None)
            data, before, after = sql.execute(
                "SELECT (SELECT data FROM records WHERE time = :minute), "
                "(SELECT max(time) FROM records WHERE time < :minute), "
                "(SELECT min(time) FROM records WHERE time > :minute)",
                {"minute": minute},
            ).fetchone()
            record = data and records.unpack(data)
        return {"minute": minute, "record": record, "before": before, "after": after}

    def series(self, since: int, until: int) -> dict[str, Any]:
        """One page of time series, which starts at the first minute that has a record."""
        page: dict[str, Any] = {"since": since}
        capacity = array("f")
        usage: dict[str, array[float]] = {}
        demand: dict[str, array[float]] = {}
        with self.database.transaction() as sql:
            start, _ = _covering(sql, since) or (since, None)
            for first, data in sql.execute(_BETWEEN, (start, until)):
                record, minute = UsageRecord.decode(data), max(first, since)
                if not capacity:
                    page["since"] = minute
                index = (minute - page["since"]) // 60
                count = math.ceil((min(_end_of(first, record), until) - minute) / 60)
                if index * (1 + 2 * len(usage.keys() | record.classes)) > _PAGE_VALUES:
                    page["next"] = minute
                    break
                # Each minute of a sum gets its mean.
                _padded(capacity, index, math.nan).extend(
                    [record.capacity / record.seconds] * count
                )
                for name, amounts in record.classes.items():
                    for series, column in ((usage, records.USAGE), (demand, records.DEMAND)):
                        values = series.get(name) or series.setdefault(name, array("f"))
                        means = [amounts[column] / record.seconds] * count
                        _padded(values, index, 0.0).extend(means)
        for key, series in (("usage", usage), ("demand", demand)):
            page[key] = {
                name: queries.pack_series(_padded(values, len(capacity), 0.0))
                for name, values in series.items()
            }
        return page | {"capacity": queries.pack_series(capacity)}


def _end_of(first: int, record: UsageRecord) -> int:
    return first + 60 * (record.summed_minutes or 1)


def _covering(sql: sqlite3.Connection, minute: int) -> tuple[int, UsageRecord] | None:
    """The record that includes a minute, and its first minute."""
    query = "SELECT time, data FROM records WHERE time <= ? ORDER BY time DESC LIMIT 1"
    for first, data in sql.execute(query, (minute,)).fetchall():
        if minute < _end_of(first, record := UsageRecord.decode(data)):
            return first, record
    return None


def _put(sql: sqlite3.Connection, first: int, record: UsageRecord) -> None:
    record = replace(record, unmanaged=largest_unmanaged(record.unmanaged))
    sql.execute("REPLACE INTO records VALUES (?, ?)", (first, record.encode()))


def _coarsened_until(sql: sqlite3.Connection) -> list[int]:
    """For each length of sum, the minute before which it has nothing left to sum."""
    return list(read_metadata(sql, "coarsened").get("until", [0] * len(SUMS_S)))


def _coarsen(sql: sqlite3.Connection, before: int) -> bool:
    """Sums the oldest minutes to the first length that has any left. False if none has."""
    # A mark that lies ahead is from before the clock was set back.
    done = [each if each <= before + SPARED_S else 0 for each in _coarsened_until(sql)]
    for index, length_s in enumerate(SUMS_S):
        query = "SELECT min(time) FROM records WHERE time >= ?"
        (first,) = sql.execute(query, (done[index],)).fetchone()
        if first is not None and (end := (first // length_s + 1) * length_s) <= before:
            _sum_minutes(sql, first, end)
            done[index] = end
            write_metadata(sql, "coarsened", {"until": done})
            return True
    return False


def _sum_minutes(sql: sqlite3.Connection, since: int, until: int) -> None:
    """Sums the records of a span. A minute without a record ends a sum, so that it stays a gap."""
    sums: dict[int, UsageRecord] = {}
    began = ended = -1
    for first, data in sql.execute(_BETWEEN, (since, until)).fetchall():
        record = UsageRecord.decode(data)
        if first == ended:
            sums[began].add(record)
            sums[began].summed_minutes = (_end_of(first, record) - began) // 60
        else:
            sums[began := first] = record
        ended = _end_of(first, record)
    sql.execute("DELETE FROM records WHERE time >= ? AND time < ?", (since, until))
    for first, record in sums.items():
        _put(sql, first, record)


def _expire(sql: sqlite3.Connection) -> None:
    """Deletes old records by minutes covered, not by age, so a wrong clock erases nothing."""
    marks, kept_s = [*zip(_coarsened_until(sql), SUMS_S, strict=True)], 60
    times = [time for (time,) in sql.execute("SELECT time FROM records ORDER BY time DESC")]
    for later, time in itertools.pairwise(times):
        if kept_s >= 60 * MINUTES_KEPT:
            sql.execute("DELETE FROM records WHERE time <= ?", (time,))
            return
        longest_s = max([length_s for until, length_s in marks if time < until], default=60)
        kept_s += min(later - time, longest_s)


def _padded(values: "array[float]", length: int, filler: float) -> "array[float]":
    if len(values) < length:
        values.extend(array("f", [filler]) * (length - len(values)))
    return values
