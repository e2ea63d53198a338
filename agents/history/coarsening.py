"""Makes old hourly records coarser in time, so that every class keeps its own total. No I/O.

The classes' usage in a run of hours is summed in the last of them. The other records stay, with
their capacity and gaps, and point to that one. So to a replica this is only a new revision of each
row, and a report counts the sum if it includes the run's last hour. That is the rule for an hour
too: both ends of a report are rounded down, and two reports that meet share nothing.
"""

import calendar
import itertools
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from rackbank.agents.history.records import UsageRecord

_HOUR_S = 3600
_ZONES_AHEAD_S, _ZONES_BEHIND_S = 14 * _HOUR_S, 12 * _HOUR_S
"""How far any time zone's midnight lies from UTC's."""

StoredHour = tuple[int, bytes]
"""An hour and its encoded record. A month of decoded records could take tens of megabytes."""


def _local(hour: int) -> time.struct_time:
    """Where midnight falls within an hour, reports give that hour to the day that begins."""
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
"""Each gives one value to the hours that it sums. A stage begins when those before it are done."""


def end_of_run(hour: int, stage: Callable[[int], Hashable]) -> int:
    """The first later hour that a stage keeps apart from this one."""
    first = stage(hour)
    return next(each for each in itertools.count(hour, _HOUR_S) if stage(each) != first)


def coarsened(run: Sequence[StoredHour]) -> Iterator[StoredHour]:
    """The records that change when one volume's run of hours is summed. A sum comes last."""
    decoded = ((each, UsageRecord.decode(each[1])) for each in run)
    busy = ((each, record.location) for each, record in decoded if record.classes)
    # A node that moved keeps its usage in each rack.
    for _, in_one_place in itertools.groupby(busy, key=lambda each: each[1]):
        yield from _summed([each for each, _ in in_one_place])


def _summed(run: Sequence[StoredHour]) -> Iterator[StoredHour]:
    if len(run) < 2:
        return
    *earlier, (last_hour, last) = run
    total, emptied = UsageRecord.decode(last), []
    for hour, data in earlier:
        record = UsageRecord.decode(data)
        for name, amounts in record.classes.items():
            total.add_class(name, amounts)
        total.summed_since = min(total.summed_since or hour, record.summed_since or hour)
        emptied.append((hour, replace(record, classes={}, summed_in=last_hour).encode()))
    if total.fits():
        yield from [*emptied, (last_hour, total.encode())]
    else:
        yield from _summed(run[: len(run) // 2])
        yield from _summed(run[len(run) // 2 :])
