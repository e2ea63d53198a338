"""Which tasks to back up: the Longest Approximate Time to End (Zaharia et al., OSDI 2008)."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import median_high
from typing import NamedTuple

SLOW_TASK = SLOW_NODE = 0.25
"""Percentiles: of tasks' rates of progress, and of nodes'."""
CAP = 0.2
"""Backups at once, as a part of the job's slots."""
RUN_S_MIN = 1.0
"""No rate is believed sooner. Hadoop waits a minute, which is longer than many whole jobs."""
REPORT_AGE_S = 0.5
"""A report may be this old, which makes a young task look slow."""
OVERDUE = 1.5
"""A task that reports nothing is slow once it has taken this many times the usual."""
_LAGGING = 0.8
"""Where all nodes are alike, a quarter are still below the percentile. These are truly slower."""


class Attempt(NamedTuple):
    task: int
    node: str
    elapsed_s: float
    progress: float | None
    """From 0 to 1, if it has said."""
    may_be_backed_up: bool = True


class Race(NamedTuple):
    running: Sequence[Attempt]
    finished_s: Collection[float]
    """How long the latest that succeeded took."""
    finished: int
    speeds: Mapping[str, float]
    """By node: the progress that its attempts have made, for each second of theirs."""
    slots: int
    backups: int
    """That are running."""


class Advice(NamedTuple):
    tasks: Sequence[int] = ()
    """The most pressing first."""
    slow_nodes: Collection[str] = ()


Rule = Callable[[Race], Advice]


def longest_time_to_end(race: Race) -> Advice:
    rates = [1 / max(seconds, 1e-3) for seconds in race.finished_s]
    rates += [a.progress / a.elapsed_s for a in race.running if a.progress and a.elapsed_s]
    if not rates:
        return Advice()
    usual_s, slow_rate = 1 / median_high(rates), _percentile(rates, SLOW_TASK)
    backup_s = 1 / _percentile(rates, 1 - SLOW_TASK)

    def time_left(each: Attempt) -> float:
        """0 for one that needs no backup."""
        if not each.may_be_backed_up or each.elapsed_s < RUN_S_MIN:
            return 0.0
        if not each.progress:
            is_slow = each.elapsed_s > OVERDUE * usual_s and 1 / each.elapsed_s <= slow_rate
            return each.elapsed_s if is_slow else 0.0  # Stragglers' times have a long tail.
        rate = each.progress / each.elapsed_s
        # A backup starts from nothing, so it can't win against one that is nearly done.
        least_left_s = (1 - each.progress) / each.progress * (each.elapsed_s - REPORT_AGE_S)
        return (1 - each.progress) / rate if rate <= slow_rate and least_left_s > backup_s else 0.0

    left_s: dict[int, float] = {}
    for each in race.running:
        left_s[each.task] = min(time_left(each), left_s.get(each.task, math.inf))
    allowed = max(1, int(CAP * race.slots)) - race.backups
    tasks = sorted(filter(left_s.__getitem__, left_s), key=lambda task: -left_s[task])
    return Advice(tasks[: max(0, allowed)], _slow_nodes(race.speeds))


def _slow_nodes(speeds: Mapping[str, float]) -> list[str]:
    if not speeds:
        return []
    threshold, usual = _percentile(speeds.values(), SLOW_NODE), median_high(speeds.values())
    return sorted(
        n for n, speed in speeds.items() if speed <= threshold and speed < _LAGGING * usual
    )


def _percentile(values: Collection[float], part: float) -> float:
    return sorted(values)[int(part * len(values))]
