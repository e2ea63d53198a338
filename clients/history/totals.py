"""`UsageTotals`: sums nodes' hourly records into the rows of `usage`, and finds their gaps."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rackbank.agents.cgroups.counters import UNKNOWN
from rackbank.agents.history import records
from rackbank.agents.history.hours import HourRow
from rackbank.agents.history.records import DamagedRecord, UsageRecord
from rackbank.policy.classes import ancestry, parent_of
from rackbank.policy.owners import NO_OWNER, VARIABLES, decode_part
from rackbank.topology.location import natural_sort_key

_VARIABLES = {variable.strip("{}"): variable for variable in VARIABLES}
GROUPINGS = ("class", *_VARIABLES, "node", "rack")
"""What a row can sum. Each of the templates' variables is one."""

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
_NO_RECORD = "no agent ran there, or its record is lost or out of reach", False
_SUMMED_LATER = "this usage is kept only in a sum that ends after the span does", False
_NOT_CLASSES = UNKNOWN, records.OTHER
_ROUNDING = 1e-6
"""What 32-bit floats can leave of a class's usage once its owners have had their parts."""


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
    """Sums nodes' hourly records by one of `GROUPINGS`, and splits usage into own and borrowed.

    In each UTC hour a class is entitled to its fraction of the whole cluster's capacity. Usage up
    to that amount is the class's own, on whichever nodes it ran, and the rest is borrowed. Each
    node's usage is split in the same proportion, so the figures add up over classes, nodes, racks
    and hours alike. Hours that are kept only as a sum are judged together.
    """

    def __init__(self, by: str, since: int = 0) -> None:
        """`by` is a grouping. Of the hours before `since`, only the shards of later sums count."""
        self._by, self._since = by, since
        self._shards: defaultdict[tuple[int, str, str], UsageRecord] = defaultdict(UsageRecord)
        """By the hour, the node and the volume of the sum that they belong to."""
        self._used_s: defaultdict[str, float] = defaultdict(float)
        self._own_s: defaultdict[str, float] = defaultdict(float)
        self._spans: defaultdict[str, list[records.CoveredSpan]] = defaultdict(list)
        self._window: _Window | None = None
        self._moved: defaultdict[str, dict[int, int]] = defaultdict(dict)
        """For each node, the sums that are yet to come: each one's hour, and its first hour."""
        self._counted_to: dict[tuple[str, str], int] = {}
        """For each node and volume, the last hour whose classes have been counted."""
        self.retired: dict[str, list[int]] = {}
        """For each node that is gone, the first and the last time at which it may have run."""
        self.has_overlap = False
        """Whether a sum covers hours that were counted, as it was made between two reads."""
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
            found = [*self._with_shards(_decode_rows(best.pop(hour).values()))]
            if hour >= self._since:
                self._add_hour(hour, found)

    def rows(self) -> list[dict[str, object]]:
        self._close_window()
        names = self._owner_names() if self._by in _VARIABLES else {n: n for n in self._used_s}
        keys = sorted(names, key=lambda key: (key.startswith("("), natural_sort_key(names[key])))
        return [{"name": names[k], **_in_hours(self._used_s[k], self._own_s[k])} for k in keys]

    def subtotals(self) -> list[dict[str, object]]:
        """For each class that has rows beneath it, the sum of those and of any row of its own."""
        self._close_window()
        names = self._used_s if self._by == "class" else {}
        sums = {parent: [0.0, 0.0] for name in names for parent in ancestry(parent_of(name))}
        for name in names:
            for each in filter(None, map(sums.get, ancestry(name))):
                each[0] += self._used_s[name]
                each[1] += self._own_s[name]
        return [{"name": n, **_in_hours(*sums[n])} for n in sorted(sums, key=natural_sort_key)]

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

    def _owner_names(self) -> dict[str, str]:
        """Each row's name, decoded unless it would then clash with a row such as `(other)`."""
        names = {key: decode_part(key) for key in self._used_s}
        made_up = {name for key, name in names.items() if "~" in key or key.startswith("(")}
        return {
            key: key if name in made_up and "~" not in key else name for key, name in names.items()
        }

    def _with_shards(
        self, found: Iterable[tuple[HourRow, UsageRecord]]
    ) -> Iterator[tuple[str, UsageRecord]]:
        """Each row's node and record, with the classes of a shard moved to its sum."""
        for row, record in found:
            if shards := self._shards.pop((row.time, row.node, row.volume), None):
                record.add_classes(shards)
            if record.summed_in and record.classes:
                self._shards[record.summed_in, row.node, row.volume].add_classes(record)
                record.classes = {}
            elif record.classes and row.time >= self._since:
                counted_to = self._counted_to.get((row.node, row.volume), 0)
                self.has_overlap |= 0 < record.summed_since <= counted_to
                self._counted_to[row.node, row.volume] = row.time
            yield row.node, record

    def _divided(self, node: str, record: UsageRecord) -> Iterator[tuple[str, str, float]]:
        """A record's usage, as rows, classes and CPU-seconds."""
        variable = _VARIABLES.get(self._by, "")
        owned = [
            (pattern.split("/").index(variable), used_s)
            for pattern, used_s in record.owned.items()
            if variable in pattern.split("/")
        ]
        place = node if self._by == "node" else record.location
        for name, amounts in record.classes.items():
            rest_s = amounts[records.USAGE]
            if not variable:
                yield name if self._by == "class" else place, name, rest_s
                continue
            for depth, used_s in owned:
                if name in used_s and (part := name.split("/")[depth]) != NO_OWNER:
                    # A last ~ only sets an instance apart from an ordinary class of that name.
                    yield part.removesuffix("~"), name, used_s[name]
                    rest_s -= used_s[name]
            if rest_s > _ROUNDING * amounts[records.USAGE]:
                yield name if name in _NOT_CLASSES else f"(no {self._by})", name, rest_s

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
            for name, amounts in record.classes.items():
                window.classes.add_class(name, amounts)
            for key, name, used_s in self._divided(node, record):
                window.used_s[key, name] = window.used_s.get((key, name), 0.0) + used_s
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


def _decode_rows(rows: Iterable[HourRow]) -> Iterator[tuple[HourRow, UsageRecord]]:
    for row in rows:
        try:
            yield row, UsageRecord.decode(row.data)
        except DamagedRecord:
            continue  # The hour will be listed as a gap.


def _in_hours(used_s: float, own_s: float) -> dict[str, float]:
    used, own = round(used_s / 3600, 9), round(own_s / 3600, 9)
    return {"cpu_hours": used, "own": own, "borrowed": round(max(0.0, used - own), 9)}


def _gap(node: str, since: float, until: float, reason: str, counted: bool) -> dict[str, object]:
    span = {"since": round(since, 3), "until": round(until, 3)}
    return {"node": node, **span, "counted": counted, "reason": reason}
