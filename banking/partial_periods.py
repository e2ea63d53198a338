"""Makes up for load that began or ended in the middle of a period.

Such a period's averages describe no moment. A class that had half of a node for the last fifth of
the period seems to want a fifth and to use a tenth, and a plan made from that would starve it.
"""

from collections.abc import Mapping
from dataclasses import replace

from rackbank.banking.measure import ClassReading, Measurement
from rackbank.banking.water_filling import water_fill

STEADY_PART = 0.2
"""A period is steady if no class's demand changed by more than this part of the node."""
CHANGE_FACTOR = 1.25
"""A class whose demand fell by this factor may be ending."""
SCALE_MAX = 10.0
"""The most by which the figures of a class are multiplied, if its start isn't known."""
_PRESENT_MIN = 1e-6


def is_steady(before: Measurement, now: Measurement) -> bool:
    most = STEADY_PART * now.capacity
    changes = (each.demand - _demand(before, name) for name, each in now.readings.items())
    return not before.readings or all(abs(change) <= most for change in changes)


def ending_classes(before: Measurement, now: Measurement) -> set[str]:
    """The classes whose work may have ended during the period."""
    readings = now.readings.items()
    return {name for name, each in readings if each.demand * CHANGE_FACTOR < _demand(before, name)}


def rates_at_end(
    before: Measurement,
    now: Measurement,
    weights: Mapping[str, float],
    present: Mapping[str, float],
) -> Measurement:
    """The rates at the end of a period in which idle classes started, under these `weights`.

    `present` has the part of the period for which a class had work, where that is known. Otherwise
    only a starved class shows it: by how far it is from what its weight gives.
    """
    started = {
        name: 1 / max(present[name], _PRESENT_MIN) if name in present else SCALE_MAX
        for name, each in now.readings.items()
        if each.usage and not _demand(before, name) and (name in present or _is_denied(each))
    }
    if not (started and before.readings):
        return now
    active = {name: each for name, each in now.readings.items() if each.active}
    bids = []
    for name, each in active.items():
        most = each.usage if each.throttled else each.demand
        bids.append((weights.get(name, 0.0), 0.0, most * started.get(name, 1.0)))
    readings = dict(now.readings)
    for (name, each), cpus in zip(active.items(), water_fill(now.capacity, bids), strict=True):
        if name in started and cpus > each.usage:
            scale = started[name] if name in present else min(cpus / each.usage, SCALE_MAX)
            demand = min(now.capacity, each.demand * scale)
            readings[name] = replace(each, usage=min(cpus, demand), demand=demand)
        elif name not in started and each.needy and cpus < each.usage:
            readings[name] = replace(each, usage=cpus)
    return replace(now, readings=readings)


def _is_denied(reading: ClassReading) -> bool:
    return reading.starved and not reading.throttled


def _demand(measurement: Measurement, name: str) -> float:
    return reading.demand if (reading := measurement.readings.get(name)) else 0.0
