"""Stores hourly usage: a node's own, and the replicas that a member keeps for other nodes.

A *volume* is one lifetime of a node's own file, and has a random name. A new volume counts only
usage after its creation, so a node's volumes never overlap and can be added up. Two rows with the
same node, volume and hour are the same record, and the higher revision wins. So rows can be
replicated, restored and read any number of times without being counted twice.

Every call blocks.
"""

import base64
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from rackbank.agents.history import coarsening, queries
from rackbank.agents.history.database import (
    HistoryDatabase,
    bytes_used,
    read_metadata,
    write_metadata,
)
from rackbank.agents.history.records import RECORD_BYTES_MAX, DamagedRecord, UsageRecord, unpack

HOURS_KEPT = 430 * 24
"""Thirteen whole months and the present one have at most 428 days, and time zones add two."""
COARSENED_AT_BYTES = 7_000_000
"""A node keeps its own file to this size if it can do so with months that are exact in any zone."""
OWN_BYTES_MAX = 30_000_000
REPLICAS_BYTES_MAX = 200_000_000
"""Generous, since only a row's own node can coarsen it, and a lost node's rows stay as they are."""
HOURS_SPARED = 48
"""The number of latest hours that are never made coarser."""
REPLICATED_NODES_MAX = 3
"""How many nodes one member keeps replicas for, not counting those silent for a day."""
_SILENT_S = 86_400
_SUM_BYTES_MAX = 4_000_000
_COLUMNS = (
    "serial INTEGER PRIMARY KEY AUTOINCREMENT, time INTEGER NOT NULL, node TEXT NOT NULL, "
    "volume TEXT NOT NULL, revision INTEGER NOT NULL, data BLOB NOT NULL, "
    "UNIQUE (time, node, volume)"
)
_FIELDS = "time, node, volume, revision, data"
_REPLACE = f"REPLACE INTO records ({_FIELDS}) VALUES (?, ?, ?, ?, ?)"


class HourRow(NamedTuple):
    """One node's usage in one hour. `data` is an encoded usage record."""

    time: int
    node: str
    volume: str
    revision: int
    data: bytes

    def to_json(self) -> list[object]:
        return [*self[:-1], base64.b64encode(self.data).decode()]

    @classmethod
    def from_json(cls, row: list[Any]) -> Self:
        hour, node, volume, revision, text = row
        return cls(int(hour), str(node), str(volume), int(revision), base64.b64decode(text))


class HourStore:
    """A file of hourly rows. Each write gives its row a higher *serial*, for replication."""

    def __init__(self, path: Path, bytes_max: int) -> None:
        self.database = HistoryDatabase(path, _COLUMNS, bytes_max, HOURS_KEPT)

    def find(self, sql: sqlite3.Connection, hour: int, node: str, volume: str) -> HourRow | None:
        query = f"SELECT {_FIELDS} FROM records WHERE time = ? AND node = ? AND volume = ?"
        row = sql.execute(query, (hour, node, volume)).fetchone()
        return _checked(row) if row else None

    def put(self, sql: sqlite3.Connection, rows: Iterable[HourRow]) -> None:
        """Stores the rows that are newer than the stored ones. Each gets a new serial."""
        has_grown = False
        for row in rows:
            known = self.find(sql, row.time, row.node, row.volume)
            has_grown = has_grown or not known
            if not known or row.revision > known.revision:
                sql.execute(_REPLACE, row)
                self._make_room(sql, row.time, is_new=not known)
        if has_grown:
            self.database.expire(sql)

    def _make_room(self, sql: sqlite3.Connection, hour: int, *, is_new: bool) -> None:
        """Keeps the file within its limit. It is called after each row is written."""
        self.database.make_room(sql)

    def between(self, since: int, until: int, node: str | None) -> tuple[list[HourRow], int]:
        """One page of complete hours, and the time at which the page ends."""
        rows: list[HourRow] = []
        if not self.database.path.exists():
            return rows, until
        with self.database.transaction() as sql:
            query = (
                f"SELECT {_FIELDS} FROM records "
                "WHERE time >= ? AND time < ? AND node = coalesce(?, node) ORDER BY time"
            )
            size = 0
            for row in map(_checked, sql.execute(query, (since, until, node))):
                if size > queries.PAGE_BYTES // 2 and row.time > rows[-1].time:
                    return rows, row.time
                rows.append(row)
                size += _size_of(row)
        return rows, until

    def volumes(self, since: int) -> list[list[Any]]:
        """Each node and volume, with its rows' count, sum of revisions, and first and last hour."""
        if not self.database.path.exists():
            return []
        with self.database.transaction() as sql:
            query = (
                "SELECT node, volume, count(*), sum(revision % (1 << 48)), min(time), max(time) "
                "FROM records WHERE time >= ? GROUP BY node, volume"
            )
            found = [*map(list, sql.execute(query, (since,)))]
            if any([*map(type, each)] != [str, str, int, int, int, int] for each in found):
                raise DamagedRecord
        return found

    def metadata(self, name: str) -> dict[str, Any]:
        if not self.database.path.exists():
            return {}
        with self.database.transaction() as sql:
            return read_metadata(sql, name)

    def changed_after(self, serial: int) -> tuple[list[HourRow], int]:
        """One page of rows above a serial, and the last serial that the page covers."""
        rows: list[HourRow] = []
        with self.database.transaction() as sql:
            (latest,) = sql.execute("SELECT coalesce(max(serial), 0) FROM records").fetchone()
            query = f"SELECT serial, {_FIELDS} FROM records WHERE serial > ? ORDER BY serial"
            size = 0
            for last, *row in sql.execute(query, (serial,)):
                rows.append(_checked(row))
                size += _size_of(rows[-1])
                # A replica that had the emptied rows without their sum would lack their usage.
                if size > (_SUM_BYTES_MAX if _awaits_sum(rows[-1]) else queries.PAGE_BYTES):
                    return rows, last
        return rows, latest


class OwnHourStore(HourStore):
    """The file `hours.db`, with a node's own hours. When it fills, old ones are made coarser.

    Only a row's own node may do that, since each revision of a row must have one meaning.
    """

    def __init__(self, folder: Path, scale: float = 1.0) -> None:
        """`scale` multiplies the limits on size."""
        super().__init__(folder / "hours.db", int(OWN_BYTES_MAX * scale))
        self._coarsened_at_bytes = COARSENED_AT_BYTES * scale

    def _make_room(self, sql: sqlite3.Connection, hour: int, *, is_new: bool) -> None:
        """Sums one run of old hours for each new one: ahead of growth, in short transactions."""
        if is_new and hour < max(done := _coarsened_until(sql)):  # As when a replica gave it back.
            write_metadata(sql, "coarsened", {"until": [min(hour, each) for each in done]})
        if is_new and bytes_used(sql) > self._coarsened_at_bytes:
            self._coarsen(sql, coarsening.STAGES_FOR_ANY_ZONE)
        while self.database.is_full(sql) and self._coarsen(sql):
            pass
        self.database.make_room(sql)

    def _coarsen(self, sql: sqlite3.Connection, stages: int | None = None) -> bool:
        """Sums the oldest run of hours in the first stage that has one. False if none has.

        `stages` is how many of them to try, if not all.
        """
        query = "SELECT DISTINCT time FROM records ORDER BY time DESC LIMIT 1 OFFSET ?"
        (spared,) = sql.execute(query, (HOURS_SPARED - 1,)).fetchone() or (0,)
        done, has_summed = _coarsened_until(sql), False
        for index, stage in enumerate(coarsening.STAGES[:stages]):
            while not has_summed:
                query = "SELECT min(time) FROM records WHERE time >= ? AND time < ?"
                (first,) = sql.execute(query, (done[index], spared)).fetchone()
                if first is None or (end := coarsening.end_of_run(first, stage)) > spared:
                    break
                done[index], has_summed = end, _sum_run(sql, first, end)
        write_metadata(sql, "coarsened", {"until": done})
        return has_summed


class HourReplicaStore(HourStore):
    """The file `copies.db`, with the replicas of other nodes' hours."""

    def __init__(self, folder: Path, bytes_max: int = REPLICAS_BYTES_MAX) -> None:
        super().__init__(folder / "copies.db", bytes_max)

    def store(
        self, node: str, volume: str, rows: list[HourRow], after: int, last: int
    ) -> int | None:
        """Stores a volume's changes with serials above `after`, up to `last`.

        Returns the serial up to which the replica is complete, or None if this member already has
        replicas for too many nodes.
        """
        now = time.time()
        with self.database.transaction() as sql:
            sources = read_metadata(sql, "wards")  # The stored name for the replicated nodes.
            sources = {name: w for name, w in sources.items() if abs(now - w["at"]) < _SILENT_S}
            if node not in sources and len(sources) >= REPLICATED_NODES_MAX:
                return None
            source = sources.get(node, {})
            complete_to: int = source["serial"] if source.get("volume") == volume else 0
            if after <= complete_to:
                self.put(sql, rows)
                complete_to = last
            sources[node] = {"volume": volume, "serial": complete_to, "at": now}
            write_metadata(sql, "wards", sources)
        return complete_to

    def store_retired_nodes(self, retired: queries.StoreRetiredNodes) -> None:
        with self.database.transaction() as sql:
            queries.widen_spans(spans := read_metadata(sql, "retired"), retired.spans)
            write_metadata(sql, "retired", queries.latest_spans(spans, retired.since))
            sources = read_metadata(sql, "wards").items()
            write_metadata(sql, "wards", {n: w for n, w in sources if n not in retired.gone})

    def drop(self, volume: str) -> None:
        with self.database.transaction() as sql:
            sql.execute("DELETE FROM records WHERE volume = ?", (volume,))
            sources = read_metadata(sql, "wards")
            others = {name: each for name, each in sources.items() if each["volume"] != volume}
            write_metadata(sql, "wards", others)


def _coarsened_until(sql: sqlite3.Connection) -> list[int]:
    """For each stage, the hour before which it has nothing left to sum."""
    return list(read_metadata(sql, "coarsened").get("until", [0] * len(coarsening.STAGES)))


def _sum_run(sql: sqlite3.Connection, since: int, until: int) -> bool:
    """Returns whether any row has changed."""
    query = f"SELECT {_FIELDS} FROM records WHERE time >= ? AND time < ? ORDER BY time"
    volumes: dict[tuple[str, str], dict[int, HourRow]] = {}
    for row in map(_checked, sql.execute(query, (since, until)).fetchall()):
        volumes.setdefault((row.node, row.volume), {})[row.time] = row
    has_changed = False
    for rows in volumes.values():
        for hour, data in coarsening.coarsened([(t, row.data) for t, row in rows.items()]):
            # Not by the clock: a file from a backup must repeat the revisions that its copy has.
            sql.execute(_REPLACE, rows[hour]._replace(revision=rows[hour].revision + 1, data=data))
            has_changed = True
    return has_changed


def valid_rows(rows: list[list[Any]]) -> Iterator[HourRow]:
    """Filters the rows that a peer sent. One bad row would get the whole file set aside."""
    for row in map(HourRow.from_json, rows):
        try:
            UsageRecord.decode(row.data)
        except DamagedRecord:
            continue
        if _size_of(row) < 2 * RECORD_BYTES_MAX:
            yield row


def _checked(stored: Sequence[Any]) -> HourRow:
    """Detects damage on reading, where it can be repaired, before it spreads to a replica."""
    if [*map(type, stored)] != [int, str, str, int, bytes]:
        raise DamagedRecord
    unpack(stored[-1])
    return HourRow(*stored)


def _awaits_sum(row: HourRow) -> bool:
    return "summed_in" in unpack(row.data)


def _size_of(row: HourRow) -> int:
    return len(row.data) + len(row.node) + len(row.volume) + 32
