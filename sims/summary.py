"""Summarises a run's result, as figures and as the JSON that `rackbank sim` prints.

A sample's *error* is the worst class's distance from the ideal, in points. A run has *settled* once
its error stays within one point until the load next changes.
"""

import bisect
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rackbank.common.serialization import as_dict
from rackbank.sims.run import PeriodSample, RunResult

SETTLED_POINTS = 1.0
FINAL_PART = 0.2


@dataclass(frozen=True, slots=True)
class RunSummary:
    """The headline figures of one run. Errors are in points, and the field names are JSON keys."""

    mean_error: float
    """The mean over the samples since the load began."""
    long_run_error: float
    """The error of the same samples' average: what a monthly bill would show."""
    final_error: float
    """The mean over the last fifth of the same samples."""
    settle_periods: int | None
    """The longest time to settle after a change of load or a fault. None if one never settled."""
    unsteadiness: float
    """The standard deviation of the worst class's distance from the ideal, over the last fifth."""
    utilisation: float
    """CPU used, as a part of what the ideal uses."""
    busiest_member: str
    messages_per_s: float
    bytes_per_s: float


def error_of(sample: PeriodSample, capacity: float) -> float:
    distance = max(abs(cpus - sample.ideal[name]) for name, cpus in sample.usage.items())
    return distance / capacity * 100


def errors_by_change(result: RunResult) -> list[list[float]]:
    """The errors after each change of load or fault, up to the next."""
    times = [sample.t for sample in result.samples]
    began = min(result.changed_at, default=math.inf)
    moments = [*result.changed_at, *(each.t for each in result.faults if each.t > began)]
    starts = sorted({bisect.bisect_right(times, at + 1e-9) for at in moments})
    errors = [error_of(sample, result.capacity) for sample in result.samples]
    return [errors[a:b] for a, b in itertools.pairwise([*starts, len(errors)]) if a < b]


def periods_to_settle(errors: Sequence[float]) -> int | None:
    """The number of periods until the errors stay within a point. None if they never do."""
    unsettled = [index for index, error in enumerate(errors, 1) if error > SETTLED_POINTS]
    return None if unsettled[-1:] == [len(errors)] else max(unsettled, default=0)


def summarise(result: RunResult) -> RunSummary:
    after_changes = errors_by_change(result)
    errors = [error for span in after_changes for error in span] or [0.0]
    samples = result.samples[-len(errors) :]
    last = max(1, round(FINAL_PART * len(errors)))
    distances = [
        [(each.usage[name] - each.ideal[name]) / result.capacity * 100 for each in samples]
        for name in samples[0].usage
    ]
    settles = [periods_to_settle(span) for span in after_changes]
    ideal = math.fsum(sum(each.ideal.values()) for each in samples)
    return RunSummary(
        statistics.fmean(errors),
        max(abs(statistics.fmean(each)) for each in distances),
        statistics.fmean(errors[-last:]),
        None if None in settles else max(filter(None, settles), default=0),
        max(statistics.pstdev(each[-last:]) for each in distances),
        math.fsum(sum(each.usage.values()) for each in samples) / ideal if ideal else 1.0,
        result.busiest.member,
        result.busiest.messages,
        result.busiest.bytes,
    )


def result_as_json(result: RunResult) -> dict[str, Any]:
    def rounded(values: dict[str, Any]) -> dict[str, Any]:
        return {k: round(v, 6) + 0.0 if isinstance(v, float) else v for k, v in values.items()}

    capacity = result.capacity
    samples = [
        {"t": s.t, "capacity": capacity, "usage": rounded(s.usage), "ideal": rounded(s.ideal)}
        for s in result.samples
    ]
    return {
        "samples": samples,
        "managers": [rounded(as_dict(change)) for change in result.manager_changes],
        "faults": [as_dict(fault) for fault in result.faults],
        "summary": rounded(as_dict(summarise(result))),
    } | ({"jobs": [job.as_json() for job in result.jobs]} if result.jobs else {})
