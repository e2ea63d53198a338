"""Adds nodes' hours up, with each class's own share apart from what it borrowed.

In each UTC hour a class is entitled to its fraction of the whole cluster's capacity. Usage up to
that is its own, on whichever nodes it ran, and the rest is borrowed. Each node's usage is split in
the same proportion, so the figures add up over classes, nodes, racks and hours alike.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from rackbank.agents.history import records
from rackbank.agents.history.hours import Row
from rackbank.agents.history.records import Damaged, Record
from rackbank.topology.location import natural_order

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


class Accounts:
    """Sums nodes' hourly records by class, node or rack, and splits usage into own and borrowed.

    In each UTC hour a class is entitled to its fraction of the whole cluster's capacity. Usage up
    to that amount is the class's own, on whichever nodes it ran, and the rest is borrowed. Each
    node's usage is split in the same proportion, so the figures add up over classes, nodes, racks
    and hours alike.
    """

    def __init__(self, by: str) -> None:
        self._by = by
        self._used_s: defaultdict[str, float] = defaultdict(float)
        self._own_s: defaultdict[str, float] = defaultdict(float)
        self._spans: defaultdict[str, list[records.Span]] = defaultdict(list)

    @property
    def nodes(self) -> set[str]:
        return set(self._spans)

    def enter(self, rows: Iterable[Row]) -> None:
        """Adds all rows of some hours, in any order. Of a row's copies, the best one counts."""
        best: defaultdict[int, dict[tuple[str, str], Row]] = defaultdict(dict)
        for row in rows:
            known = best[row.time].setdefault((row.node, row.volume), row)
            # Of two copies of one revision, the longer has had fewer classes merged into (other).
            if (row.revision, len(row.data)) > (known.revision, len(known.data)):
                best[row.time][row.node, row.volume] = row
        for hour in sorted(best):
            self._add_hour(hour, [*_decode_rows(best.pop(hour).values())])

    def rows(self) -> list[dict[str, object]]:
        names = sorted(self._used_s, key=lambda name: (name == records.OTHER, natural_order(name)))
        return [{"name": n, **_in_hours(self._used_s[n], self._own_s[n])} for n in names]

    def total(self) -> dict[str, float]:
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

    def _add_hour(self, hour: int, found: list[tuple[str, Record]]) -> None:
        capacity_s = sum(record.capacity for _, record in found)
        used_s, by_fraction = defaultdict[str, float](float), defaultdict[str, float](float)
        for _, record in found:
            for name, amounts in record.classes.items():
                used_s[name] += amounts[records.USAGE]
                by_fraction[name] += amounts[records.USAGE_BY_FRACTION]
        # The fraction is a mean, weighted by usage, in case the policy changed within the hour.
        own_part = {
            name: min(1.0, by_fraction[name] / total_s * capacity_s / total_s)
            for name, total_s in used_s.items()
            if total_s and name != records.OTHER
        }
        for node, record in found:
            place = node if self._by == "node" else record.location
            for name, amounts in record.classes.items():
                key = name if self._by == "class" else place
                self._used_s[key] += amounts[records.USAGE]
                self._own_s[key] += amounts[records.USAGE] * own_part.get(name, 1.0)
            spans = self._spans[node]
            for start, end, kind in record.spans:
                records.append_span(spans, hour + start, hour + end, kind)


def _decode_rows(rows: Iterable[Row]) -> Iterator[tuple[str, Record]]:
    for row in rows:
        try:
            yield row.node, Record.decode(row.data)
        except Damaged:
            continue  # The hour will be listed as a gap.


def _in_hours(used_s: float, own_s: float) -> dict[str, float]:
    used, own = round(used_s / 3600, 9), round(own_s / 3600, 9)
    return {"cpu_hours": used, "own": own, "borrowed": round(max(0.0, used - own), 9)}


def _gap(node: str, since: float, until: float, reason: str, counted: bool) -> dict[str, object]:
    span = {"since": round(since, 3), "until": round(until, 3)}
    return {"node": node, **span, "counted": counted, "reason": reason}
