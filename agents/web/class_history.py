"""Each class's cluster-wide usage and due over the last hour, day and week, for the page's charts.

The nodes' own history would take a request to every node, and has no record of a class's due. So
an agent that serves the page sums its samples of the root's figures, and keeps them in `page.db`.
`backfill.py` fills in the usage of the hours before that.
"""

import math
import sqlite3
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import trio

from rackbank.agents.history import queries, records
from rackbank.agents.history.database import DatabaseUnavailable, HistoryDatabase
from rackbank.agents.logs import log
from rackbank.common.aliases import Json
from rackbank.common.errors import Failure


class Span(NamedTuple):
    """One chart: the length of its steps, and how many it has."""

    step_s: int
    steps: int


SPANS = {"hour": Span(60, 60), "day": Span(900, 96), "week": Span(3600, 168)}
BYTES_MAX = 64_000_000
CLASSES_MAX = 10_000
"""In one step. Of more classes than this, those that used least are left out."""
_COLUMNS = "step INTEGER, time INTEGER, data BLOB NOT NULL, PRIMARY KEY (step, time)"
_SINCE = "SELECT time, data FROM records WHERE step = ? AND time >= ?"
_Result = TypeVar("_Result")


@dataclass
class _Sums:
    """The sums over one step."""

    seconds: float = 0.0
    classes: defaultdict[str, list[float]] = field(
        default_factory=lambda: defaultdict(lambda: [0.0, 0.0])
    )
    """The CPU-seconds that each class used and was due. The due is NaN if it isn't known."""

    def add(self, seconds: float, classes: Iterable[tuple[str, Iterable[float]]]) -> None:
        self.seconds += seconds
        for name, (used, due) in classes:
            sums = self.classes[name]
            sums[0] += used
            sums[1] += due

    def encode(self) -> bytes:
        """Packs the names as one text and the sums as one array, so reading one class is cheap."""
        names = sorted(sorted(self.classes, key=lambda n: -self.classes[n][0])[:CLASSES_MAX])
        values = array("f", [value for name in names for value in self.classes[name]])
        content = {"names": "\n".join(names), "values": queries.pack_series(values)}
        return records.pack(content | {"seconds": self.seconds})


def _decode(data: bytes) -> tuple[float, list[str], str]:
    match records.unpack(data):
        case {"seconds": float(seconds), "names": str(names), "values": str(values)} if seconds:
            return seconds, names.split("\n") if names else [], values
    raise records.DamagedRecord


class ClassHistory:
    """Sums samples in memory, and adds them to the file when asked. Disk work runs in a thread."""

    def __init__(self, folder: Path) -> None:
        self._database = HistoryDatabase(folder / "page.db", _COLUMNS, BYTES_MAX, 0)
        self._unsaved = defaultdict[int, _Sums](_Sums)
        """By minute."""
        self._disk = trio.CapacityLimiter(1)

    def add(self, since: float, until: float, classes: Iterable[Json]) -> None:
        """Counts one sample of `shares` for this stretch of time."""
        busy = [each for each in classes if each["state"] != "idle"]
        for minute, start, end in records.time_buckets(since, until, 60):
            if (s := end - start) > 0:
                rows = ((e["name"], (e["recent_usage"] * s, e["due"] * s)) for e in busy)
                self._unsaved[minute].add(s, rows)
        for minute in sorted(self._unsaved)[: -SPANS["hour"].steps]:  # The disk hangs.
            del self._unsaved[minute]

    async def save(self) -> None:
        unsaved, self._unsaved = self._unsaved, defaultdict(_Sums)
        try:
            if unsaved:
                await self._on_disk(lambda sql: _store(sql, unsaved, SPANS.values()))
        except Failure as error:
            log.warning("storing_failed", kind="page", reason=str(error))

    async def read(self, name: str, span: str, now: float) -> Json:
        """A chart's points. Each is a mean over its step."""
        step_s, steps = SPANS[span]
        times = range((int(now) // step_s - steps + 1) * step_s, int(now) + 1, step_s)
        unsaved = [(m, e.seconds, [*e.classes.get(name, (0, 0))]) for m, e in self._unsaved.items()]
        sums = defaultdict[int, _Sums](_Sums)
        stored = await self._on_disk(lambda sql: _read(sql, name, step_s, times[0]))
        for at, seconds, values in (*stored, *unsaved):
            sums[at // step_s * step_s].add(seconds, [(name, values)])
        points = [(sums[at].seconds, *sums[at].classes[name]) for at in times]
        return {
            "span": span,
            "step_s": step_s,
            "times": [*times],
            "usage": [round(used / s, 6) if s else None for s, used, _ in points],
            "due": [
                None if not s or math.isnan(due) else round(due / s, 6) for s, _, due in points
            ],
            "cpu_hours": round(sum(used for _, used, _ in points) / 3600, 6),
        }

    async def missing_hours(self, since: int, until: int) -> list[int]:
        """The whole hours of which nothing is known."""
        await self.save()
        query = "SELECT time FROM records WHERE step = 3600"
        known = await self._on_disk(lambda sql: {at for (at,) in sql.execute(query)})
        return [hour for hour in range(since, until, 3600) if hour not in known]

    async def add_hour(self, hour: int, means: Mapping[str, float]) -> None:
        """Stores an hour for which only each class's mean usage is known."""
        s, sums = SPANS["day"].step_s, _Sums()
        sums.add(s, ((name, (usage * s, math.nan)) for name, usage in means.items()))
        steps = dict.fromkeys(range(hour, hour + 3600, s), sums)
        await self._on_disk(lambda sql: _store(sql, steps, [SPANS["day"], SPANS["week"]]))

    async def names(self, now: float) -> set[str]:
        """The classes that had work in the last week."""
        step_s, steps = SPANS["week"]

        def scan(sql: sqlite3.Connection) -> set[str]:
            rows = sql.execute(_SINCE, (step_s, now - step_s * steps))
            return set[str]().union(*(_decode(data)[1] for _, data in rows))

        unsaved = {name for sums in self._unsaved.values() for name in sums.classes}
        return unsaved | await self._on_disk(scan)

    async def _on_disk(self, function: Callable[[sqlite3.Connection], _Result]) -> _Result:
        def transact() -> _Result:
            with self._database.transaction() as sql:
                return function(sql)

        try:
            return await trio.to_thread.run_sync(
                transact, limiter=self._disk, abandon_on_cancel=True
            )
        except DatabaseUnavailable as error:
            raise Failure(str(error)) from None


def _store(sql: sqlite3.Connection, unsaved: dict[int, _Sums], spans: Iterable[Span]) -> None:
    for step_s, steps in spans:
        by_step = defaultdict[int, _Sums](_Sums)
        for minute, sums in unsaved.items():
            by_step[minute // step_s * step_s].add(sums.seconds, sums.classes.items())
        for at, sums in by_step.items():
            query = "SELECT data FROM records WHERE step = ? AND time = ?"
            for (data,) in sql.execute(query, (step_s, at)).fetchall():
                seconds, names, packed = _decode(data)
                values = queries.unpack_series(packed)
                sums.add(seconds, ((n, values[2 * i : 2 * i + 2]) for i, n in enumerate(names)))
            sql.execute("REPLACE INTO records VALUES (?, ?, ?)", (step_s, at, sums.encode()))
        # By count, so that a clock that is far ahead erases nothing.
        query = "SELECT time FROM records WHERE step = ? ORDER BY time DESC"
        for (at,) in sql.execute(query, (step_s,)).fetchall()[steps + 1 :]:
            sql.execute("DELETE FROM records WHERE step = ? AND time = ?", (step_s, at))


def _read(
    sql: sqlite3.Connection, name: str, step_s: int, since: int
) -> list[tuple[int, float, list[float]]]:
    found = []
    for at, data in sql.execute(_SINCE, (step_s, since)):
        seconds, names, packed = _decode(data)
        first = 2 * names.index(name) if name in names else None
        values = (0.0, 0.0) if first is None else queries.unpack_series(packed)[first : first + 2]
        found.append((at, seconds, [*values]))
    return found
