"""Stores and reads a node's last week of usage, by the minute. Every call blocks."""

import math
from array import array
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rackbank.agents.history import queries, records
from rackbank.agents.history.database import HistoryDatabase
from rackbank.agents.history.records import UsageRecord
from rackbank.banking.reports import largest_unmanaged

MINUTES_KEPT = 7 * 24 * 60 + 60
"""A week and a spare hour, so that "7d" is still complete by the time it has been fetched."""
BYTES_MAX = 14_000_000
_COLUMNS = "time INTEGER PRIMARY KEY, data BLOB NOT NULL"
_PAGE_VALUES = queries.PAGE_BYTES // 4


class MinuteStore:
    """The file `minutes.db`, with one record for each minute."""

    def __init__(self, folder: Path, bytes_max: int = BYTES_MAX) -> None:
        self.database = HistoryDatabase(folder / "minutes.db", _COLUMNS, bytes_max, MINUTES_KEPT)

    def add(self, parts: Mapping[int, UsageRecord]) -> None:
        """Adds each partial record to its minute's stored record."""
        with self.database.transaction() as sql:
            for minute, part in parts.items():
                row = sql.execute("SELECT data FROM records WHERE time = ?", (minute,)).fetchone()
                record = UsageRecord.decode(row[0]) if row else UsageRecord()
                record.add(part)
                record.unmanaged = largest_unmanaged(record.unmanaged)
                sql.execute("REPLACE INTO records VALUES (?, ?)", (minute, record.encode()))
                self.database.make_room(sql)
                if not row and minute % 600 == 0:  # Seldom, as expiry reads every page.
                    self.database.expire(sql)

    def at(self, moment: int) -> dict[str, Any]:
        """The minute's record, if any, and the nearest earlier and later minutes with a record."""
        minute = moment // 60 * 60
        with self.database.transaction() as sql:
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
            query = "SELECT time, data FROM records WHERE time >= ? AND time < ? ORDER BY time"
            for minute, data in sql.execute(query, (since, until)):
                if not capacity:
                    page["since"] = minute
                record, index = UsageRecord.decode(data), (minute - page["since"]) // 60
                if index * (1 + 2 * len(usage.keys() | record.classes)) > _PAGE_VALUES:
                    page["next"] = minute
                    break
                _padded(capacity, index, math.nan).append(record.capacity / record.seconds)
                for name, amounts in record.classes.items():
                    for series, column in ((usage, records.USAGE), (demand, records.DEMAND)):
                        values = series.get(name) or series.setdefault(name, array("f"))
                        _padded(values, index, 0.0).append(amounts[column] / record.seconds)
        for key, series in (("usage", usage), ("demand", demand)):
            page[key] = {
                name: queries.pack_series(_padded(values, len(capacity), 0.0))
                for name, values in series.items()
            }
        return page | {"capacity": queries.pack_series(capacity)}


def _padded(values: "array[float]", length: int, filler: float) -> "array[float]":
    if len(values) < length:
        values.extend(array("f", [filler]) * (length - len(values)))
    return values
