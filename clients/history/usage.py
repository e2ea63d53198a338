"""The implementation of `rackbank usage`: CPU-hours by class, node or rack, and any gaps.

Every member is asked for the hourly records that it stores, since any member may have the only copy
of a lost node's hours.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from rackbank.agents.cgroups.counters import UNKNOWN
from rackbank.agents.history import queries, records
from rackbank.agents.history.hours import HOURS_KEPT, HourRow
from rackbank.agents.history.records import DamagedRecord, UsageRecord
from rackbank.agents.network.local_client import ask, await_tree
from rackbank.clients.history.recordings import query_pages
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, quoted
from rackbank.common.times import TimeLike, describe_zone, to_datetime
from rackbank.topology.hostlist import compress_hostlist
from rackbank.topology.location import natural_sort_key

NODE_HOURS_AT_ONCE = 100_000
"""A longer span is fetched in parts, which bounds this process's memory."""
_LAG_S = 90.0
"""A healthy node's latest record may seem this old, because of its period and its clock."""
_JUST_NOW_S = 10.0

_GAP_REASONS = {
    "down": ("the agent was down, and the kernel's counters gave the total", True),
    "booting": ("the machine had just started, and the kernel's counters gave the total", True),
    "late": ("the agent couldn't save, and the kernel's counters gave the total", True),
    "down_in_part": ("the agent was down, and work that ended meanwhile isn't counted", False),
    "patchy": ("the agent stopped many times", False),
    "clock_forward": ("the clock was set forward, so no usage belongs to the time skipped", True),
    "clock_back": ("the clock was set back, so the time repeated has the usage of both", True),
}
"""By kind of gap: a description, and whether the usage is still counted in some hour."""
_NO_RECORD = "nothing was recorded, or the record is lost or out of reach", False
_SUMMED_LATER = "this usage is kept only in a sum that ends after the span does", False
_NOT_CLASSES = UNKNOWN, records.OTHER


def usage(folder: Path, since: TimeLike, until: TimeLike, by: str) -> Json:
    """Returns what `rackbank usage --json` prints."""
    if by not in ("class", "node", "rack"):
        raise BadInput(f"usage can't be summed by {quoted(by)}; use class, node or rack")
    now = time.time()
    began, ended = to_datetime(since, now), to_datetime(until, now)
    first, end = whole_hours(began, ended, now)
    await_tree(folder)
    status = ask(folder, "GetStatus")
    members, totals = status["members"], UsageTotals(by)
    unreached: dict[str, str] = {}
    faults: dict[str, str] = {}
    early: dict[str, str] = {}
    step_s = 3600 * max(1, NODE_HOURS_AT_ONCE // len(members))
    for start in range(first, end, step_s):
        rows: list[HourRow] = []
        asked = [each for each in members if each["name"] not in unreached]
        query = queries.GetHours(since=start, until=min(start + step_s, end))
        for name, page in query_pages(folder, asked, query):
            if "problem" in page:
                unreached[name] = page["problem"]
            else:
                rows += map(HourRow.from_json, page["rows"])
                faults |= {name: "; ".join(page["faults"])} if page["faults"] else {}
        totals.add(rows)
    nodes = {each["name"] for each in members if not each["manager_only"]}
    healthy = nodes - unreached.keys() - faults.keys()
    gaps = [
        gap
        for node in sorted(nodes | totals.nodes, key=natural_sort_key)
        for gap in totals.gaps(node, first, min(end, now))
        if not (node in healthy and _is_lag(gap, now))
    ]
    warnings = _warnings(unreached | faults, status["unlisted"])
    for node, moment in totals.summed_since.items():
        if moment < first:
            early[node] = (
                "its old hours are kept only as sums, so the figures include its usage from "
                f"{datetime.fromtimestamp(moment, began.tzinfo):%Y-%m-%d %H:%M %Z} on"
            )
    warnings += _warnings(early, 0)
    if ended.timestamp() < end <= now:
        warnings.append("the span lies within one hour, so the figures are for all of that hour")
    return {
        "since": first,
        "until": end,
        "zone": describe_zone(began),
        "by": by,
        "rows": totals.rows(),
        "total": totals.total(),
        "gaps": gaps,
        "unreached": sorted(unreached, key=natural_sort_key),
        "warnings": warnings,
    }


def whole_hours(since: datetime, until: datetime, now: float) -> tuple[int, int]:
    """Rounds a span to whole UTC hours, in Unix seconds.

    Both ends are rounded down, so two spans that meet never share an hour. A span that ends now
    includes the current hour, and every span has at least one hour.
    """
    start, stop = since.timestamp(), until.timestamp()
    if start >= stop:
        raise BadInput(
            f"the span would begin at {since:%Y-%m-%d %H:%M:%S %Z} and end at "
            f"{until:%Y-%m-%d %H:%M:%S %Z}; give a --since that is before --until"
        )
    this_hour = int(now // 3600)
    oldest = this_hour - HOURS_KEPT
    if stop < oldest * 3600:
        day = datetime.fromtimestamp(oldest * 3600, UTC)
        raise BadInput(f"hours are kept for 13 months; give an --until after {day:%Y-%m-%d}")
    first = max(int(start // 3600), oldest)
    # A caller's "now" is slightly in the past. But a time on the minute is where a span begins.
    ends_now = abs(now - stop) < _JUST_NOW_S and stop % 60
    end = math.ceil(stop / 3600) if ends_now else int(stop // 3600)
    return first * 3600, max(min(end, this_hour + HOURS_KEPT), first + 1) * 3600


def _is_lag(gap: Json, now: float) -> bool:
    """Whether a gap is only the time since the node last saved a record."""
    return bool(gap["until"] == round(now, 3) and gap["since"] > now - _LAG_S)


def _warnings(problems: dict[str, str], unlisted: int) -> list[str]:
    """One warning for each problem, with the members that have it as a hostlist."""
    names_by_text: dict[str, list[str]] = {}
    for name, text in problems.items():
        names_by_text.setdefault(text, []).append(name)
    warnings = [f"{compress_hostlist(names)}: {text}" for text, names in names_by_text.items()]
    if unlisted:
        warnings.append(f"members that can't be listed, and whose hours may be missing: {unlisted}")
    return warnings


@dataclass
class _Window:
    """The usage of one hour; or of several, if some node keeps those only as a sum."""

    first: int
    last: int
    since: int
    """Earlier than `first`, if a sum began before the hours that were asked for."""
    capacity_s: float = 0.0
    classes: UsageRecord = field(default_factory=UsageRecord)
    used_s: dict[tuple[str, str], float] = field(default_factory=dict)
    """By row and class."""


class UsageTotals:
    """Sums nodes' hourly records by class, node or rack, and splits usage into own and borrowed.

    In each UTC hour a class is entitled to its fraction of the whole cluster's capacity. Usage up
    to that amount is the class's own, on whichever nodes it ran, and the rest is borrowed. Each
    node's usage is split in the same proportion, so the figures add up over classes, nodes, racks
    and hours alike. Hours that are kept only as a sum are judged together.
    """

    def __init__(self, by: str) -> None:
        self._by = by
        self._used_s: defaultdict[str, float] = defaultdict(float)
        self._own_s: defaultdict[str, float] = defaultdict(float)
        self._spans: defaultdict[str, list[records.CoveredSpan]] = defaultdict(list)
        self._window: _Window | None = None
        self._moved: defaultdict[str, dict[int, int]] = defaultdict(dict)
        """For each node, the sums that are yet to come: each one's hour, and its first hour."""
        self.summed_since: dict[str, int] = {}
        """For each node, the first hour of the earliest sum that has been counted."""

    @property
    def nodes(self) -> set[str]:
        return set(self._spans)

    def add(self, rows: Iterable[HourRow]) -> None:
        """Adds all rows of the next hours, in any order. Of a row's copies, the best one counts."""
        best: defaultdict[int, dict[tuple[str, str], HourRow]] = defaultdict(dict)
        for row in rows:
            known = best[row.time].setdefault((row.node, row.volume), row)
            # Of two copies of one revision, the longer has had fewer classes merged into (other).
            if (row.revision, len(row.data)) > (known.revision, len(known.data)):
                best[row.time][row.node, row.volume] = row
        for hour in sorted(best):
            self._add_hour(hour, [*_decode_rows(best.pop(hour).values())])

    def rows(self) -> list[dict[str, object]]:
        self._close_window()
        names = sorted(self._used_s, key=lambda n: (n in _NOT_CLASSES, natural_sort_key(n)))
        return [{"name": n, **_in_hours(self._used_s[n], self._own_s[n])} for n in names]

    def total(self) -> dict[str, float]:
        self._close_window()
        return _in_hours(sum(self._used_s.values()), sum(self._own_s.values()))

    def gaps(self, node: str, since: float, until: float) -> Iterator[dict[str, object]]:
        """Yields each span of time in which a node's usage wasn't measured normally."""
        covered_to = since
        for start, end, kind in [*sorted(self._spans.get(node, ())), (until, until, "")]:
            if min(start, until) - covered_to > records.JOINED_S:
                yield _gap(node, covered_to, min(start, until), *_NO_RECORD)
            if kind not in ("", records.MEASURED):
                yield _gap(node, start, end, *_GAP_REASONS.get(kind, (kind, False)))
            covered_to = max(covered_to, end)
        if moved := [first for hour, first in self._moved[node].items() if hour >= until]:
            yield _gap(node, max(since, min(moved)), until, *_SUMMED_LATER)

    def _add_hour(self, hour: int, found: list[tuple[str, UsageRecord]]) -> None:
        if self._window and hour > self._window.last:
            self._close_window()
        window = self._window = self._window or _Window(hour, hour, hour)
        for node, record in found:
            since, moved = record.summed_since or hour, self._moved[node]
            moved.pop(hour, None)
            if record.summed_in:
                moved[record.summed_in] = min(since, moved.get(record.summed_in, since))
                window.last = max(window.last, record.summed_in)
            elif record.summed_since:
                self.summed_since[node] = min(since, self.summed_since.get(node, since))
                window.since = min(window.since, since)
            window.capacity_s += record.capacity
            place = node if self._by == "node" else record.location
            for name, amounts in record.classes.items():
                window.classes.add_class(name, amounts)
                key = name if self._by == "class" else place, name
                window.used_s[key] = window.used_s.get(key, 0.0) + amounts[records.USAGE]
            spans = self._spans[node]
            for start, end, kind in record.spans:
                records.append_span(spans, hour + start, hour + end, kind)

    def _close_window(self) -> None:
        if not (window := self._window):
            return
        self._window, end = None, window.last + 3600
        capacity_s = window.capacity_s * (end - window.since) / (end - window.first)
        # The fraction is a mean, weighted by usage, in case the policy changed meanwhile.
        own_part = {
            name: min(1.0, amounts[records.USAGE_BY_FRACTION] / total_s * capacity_s / total_s)
            for name, amounts in window.classes.classes.items()
            if (total_s := amounts[records.USAGE]) and name not in _NOT_CLASSES
        }
        for (key, name), used_s in window.used_s.items():
            self._used_s[key] += used_s
            self._own_s[key] += used_s * own_part.get(name, 1.0)


def _decode_rows(rows: Iterable[HourRow]) -> Iterator[tuple[str, UsageRecord]]:
    for row in rows:
        try:
            yield row.node, UsageRecord.decode(row.data)
        except DamagedRecord:
            continue  # The hour will be listed as a gap.


def _in_hours(used_s: float, own_s: float) -> dict[str, float]:
    used, own = round(used_s / 3600, 9), round(own_s / 3600, 9)
    return {"cpu_hours": used, "own": own, "borrowed": round(max(0.0, used - own), 9)}


def _gap(node: str, since: float, until: float, reason: str, counted: bool) -> dict[str, object]:
    span = {"since": round(since, 3), "until": round(until, 3)}
    return {"node": node, **span, "counted": counted, "reason": reason}
