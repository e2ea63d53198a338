"""A node's decayed usage by class, from its hourly records, to seed the root's past use."""

import math

from rackbank.agents.history.hours import HourStore
from rackbank.agents.history.records import USAGE, UsageRecord

HALF_LIVES_READ = 8
"""Older usage would add under half a percent."""
_HOUR_S = 3600


def decayed_usage(hours: HourStore, half_life: float, now: float) -> dict[str, float]:
    """CPU-seconds by class. A record's usage is taken to be spread evenly over its hours."""
    used: dict[str, float] = {}
    rate = math.log(2) / half_life
    since, until = max(0, int(now - HALF_LIVES_READ * half_life) - _HOUR_S), int(now) + 1
    while since < until:
        rows, since = hours.between(since, until, None)
        for row in rows:
            record = UsageRecord.decode(row.data)
            end = min(row.time + _HOUR_S, now)
            span = rate * max(1.0, end - (record.summed_since or row.time))
            part = math.exp(-rate * (now - end)) * -math.expm1(-span) / span
            for name, amounts in record.classes.items():
                used[name] = used.get(name, 0.0) + amounts[USAGE] * part
    return used
