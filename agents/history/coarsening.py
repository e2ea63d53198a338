"""Downsamples old hourly records to days and months, keeping every class's total. No I/O.

The classes' usage in a run of hours is summed in the last of them. The other records stay, with
their capacity and gaps, and point to that one. So to a replica this is only a new revision of each
row, and a report counts the sum if it includes the run's last hour. That is the rule for an hour
too: both ends of a report are rounded down, and two reports that meet share nothing.

A sum that has too many classes for one record is cut into *shards*, which the records just before
the last one hold. They point to the last one too, and are counted with it.
"""

import calendar
import itertools
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from rackbank.agents.history.records import UsageRecord, unpack

_HOUR_S = 3600
_ZONES_AHEAD_S, _ZONES_BEHIND_S = 14 * _HOUR_S, 12 * _HOUR_S
"""How far any time zone's midnight lies from UTC's."""

SHARDS_MAX = 12
"""A sum's shards lie within its last so many hours."""

StoredHour = tuple[int, bytes]
"""An hour and its encoded record. A month of decoded records could take tens of megabytes."""


def _local(hour: int) -> time.struct_time:
    """An hour's local time. If midnight falls within it, it belongs to the day that begins."""
    return time.localtime(hour + _HOUR_S - 1)


def _is_turn_of_month(hour: int) -> bool:
    """Whether the hour lies in one month or another, depending on the time zone."""
    year, month = time.gmtime(hour + _ZONES_AHEAD_S)[:2]
    return hour < calendar.timegm((year, month, 1, 0, 0, 0)) + _ZONES_BEHIND_S


def _day(hour: int) -> Hashable:
    return hour if _is_turn_of_month(hour) else _local(hour)[:3]


def _month_anywhere(hour: int) -> Hashable:
    return hour if _is_turn_of_month(hour) else time.gmtime(hour)[:2]


def _month_here_and_in_utc(hour: int) -> Hashable:
    return _local(hour)[:2], time.gmtime(hour)[:2]


STAGES: Sequence[Callable[[int], Hashable]] = _day, _month_anywhere, _month_here_and_in_utc
"""Each stage maps an hour to a key, and hours with one key are summed. Stages run in order."""
STAGES_FOR_ANY_ZONE = 2
"""The number of first stages that keep months exact in every time zone."""


def end_of_run(hour: int, stage: Callable[[int], Hashable]) -> int:
    """The first later hour that a stage keeps apart from this one."""
    first = stage(hour)
    return next(each for each in itertools.count(hour, _HOUR_S) if stage(each) != first)


def coarsened(run: Sequence[StoredHour]) -> Iterator[StoredHour]:
    """The records that change when one volume's run of hours is summed. A sum comes last."""
    # A node that moved keeps its usage in each rack.
    for _, in_one_place in itertools.groupby(run, key=lambda each: unpack(each[1])["location"]):
        yield from _summed([*in_one_place])


def _summed(run: Sequence[StoredHour]) -> Iterator[StoredHour]:
    total, emptied, sums = UsageRecord(), dict[int, UsageRecord](), set[int]()
    for hour, data in run:
        if (record := UsageRecord.decode(data)).classes:
            total.add_classes(record)
            emptied[hour] = replace(record, classes={}, owned={})
            sums.add(record.summed_in or hour)
    if len(sums) < 2:
        return
    last = max(emptied)
    since = min(record.summed_since or hour for hour, record in emptied.items())
    candidates = {
        hour: emptied.get(hour) or UsageRecord.decode(data)
        for hour, data in reversed(run)
        if 0 <= last - hour < SHARDS_MAX * _HOUR_S
    }
    if shards := _sharded(total, candidates):
        for hour, record in sorted((emptied | shards).items()):
            record.summed_since = since if hour in shards else record.summed_since
            record.summed_in = last if hour < last else record.summed_in
            yield hour, record.encode()
    else:
        middle = sorted(sums)[len(sums) // 2 - 1]
        yield from _summed([each for each in run if each[0] <= middle])
        yield from _summed([each for each in run if each[0] > middle])


def _sharded(total: UsageRecord, candidates: dict[int, UsageRecord]) -> dict[int, UsageRecord]:
    """Divides the classes among as few of the candidates as have room. Empty if all lack it."""
    names = sorted(total.classes)
    for count in range(1, len(candidates) + 1):
        shards = {}
        for index, (hour, record) in enumerate(itertools.islice(candidates.items(), count)):
            shards[hour] = replace(record, classes={}, owned={})
            own = names[len(names) * index // count : len(names) * (index + 1) // count]
            shards[hour].add_classes(total, names=own)
        if all(each.fits() for each in shards.values()):
            return shards
    return {}
