"""Which tasks to back up: the Longest Approximate Time to End (Zaharia et al., OSDI 2008).

A master's record of who runs each task and how fast, and the backups that it wants.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from statistics import median_high
from typing import NamedTuple

from rackbank.scheduling.environment import SchedulerClock
from rackbank.scheduling.leases.client import OwnedLease
from rackbank.scheduling.leases.task_queue import TaskEnded, TaskOrder

SLOW_TASK = SLOW_NODE = 0.25
"""Percentiles: of tasks' rates of progress, and of nodes'."""
SPECULATIVE_CAP = 0.2
"""Backups at once, as a part of the job's slots."""
RUN_S_MIN = 1.0
"""No rate is believed sooner. Hadoop waits a minute, which is longer than many whole jobs."""
REPORT_AGE_S = 0.5
"""A report may be this old, which makes a young task look slow."""
OVERDUE = 1.5
"""A task that reports nothing is slow once it has taken this many times the usual."""
_LAGGING = 0.8
"""Where all nodes are alike, a quarter are still below the percentile. These are truly slower."""

SPECULATIVE_PER_TASK_MAX = 2
"""The second is for when the first fails, or straggles too."""
_FINISHED_MAX = 1000


class RunningAttempt(NamedTuple):
    task: int
    node: str
    elapsed_s: float
    progress: float | None
    """From 0 to 1, if it has said."""
    may_speculate: bool = True


class SpeculationSnapshot(NamedTuple):
    running: Sequence[RunningAttempt]
    finished_s: Collection[float]
    """How long the latest that succeeded took."""
    finished: int
    speeds: Mapping[str, float]
    """By node: the progress that its attempts have made, for each second of theirs."""
    slots: int
    speculative: int
    """That are running."""


class SpeculationAdvice(NamedTuple):
    tasks: Sequence[int] = ()
    """The most pressing first."""
    slow_nodes: Collection[str] = ()


SpeculationRule = Callable[[SpeculationSnapshot], SpeculationAdvice]


def longest_time_to_end(race: SpeculationSnapshot) -> SpeculationAdvice:
    rates = [1 / max(seconds, 1e-3) for seconds in race.finished_s]
    rates += [a.progress / a.elapsed_s for a in race.running if a.progress and a.elapsed_s]
    if not rates:
        return SpeculationAdvice()
    usual_s, slow_rate = 1 / median_high(rates), _percentile(rates, SLOW_TASK)
    backup_s = 1 / _percentile(rates, 1 - SLOW_TASK)

    def time_left(each: RunningAttempt) -> float:
        """0 for one that needs no backup."""
        if not each.may_speculate or each.elapsed_s < RUN_S_MIN:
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
    allowed = max(1, int(SPECULATIVE_CAP * race.slots)) - race.speculative
    tasks = sorted(filter(left_s.__getitem__, left_s), key=lambda task: -left_s[task])
    return SpeculationAdvice(tasks[: max(0, allowed)], _slow_nodes(race.speeds))


def _slow_nodes(speeds: Mapping[str, float]) -> list[str]:
    if not speeds:
        return []
    threshold, usual = _percentile(speeds.values(), SLOW_NODE), median_high(speeds.values())
    return sorted(
        n for n, speed in speeds.items() if speed <= threshold and speed < _LAGGING * usual
    )


def _percentile(values: Collection[float], part: float) -> float:
    return sorted(values)[int(part * len(values))]


class _Run(NamedTuple):
    slot: OwnedLease
    began_at: float


class Speculator:
    def __init__(self, clock: SchedulerClock, rule: SpeculationRule) -> None:
        self._clock, self._rule = clock, rule
        self._runs: dict[int, dict[int, _Run]] = {}
        """By task and attempt."""
        self._made: Counter[int] = Counter()
        self._finished_s: deque[float] = deque(maxlen=_FINISHED_MAX)
        self._finished = self._slots = 0
        self._work: dict[str, tuple[float, float]] = {}
        """By node: the progress of its attempts that have ended, and their seconds."""
        self.wanted: list[int] = []
        self.avoid: tuple[str, ...] = ()
        self._slow_nodes: Container[str] = ()

    def extra_attempts(self) -> Counter[int]:
        """By task: its backups, running or wanted."""
        return Counter(self.wanted) + Counter({t: len(runs) - 1 for t, runs in self._runs.items()})

    def on_started(self, slot: OwnedLease, order: TaskOrder) -> None:
        self._runs.setdefault(order.task, {})[order.attempt] = _Run(slot, self._clock.now)

    def on_ended(self, ended: TaskEnded) -> dict[int, OwnedLease]:
        """The task's other attempts."""
        runs = self._runs.get(ended.task, {})
        if run := runs.pop(ended.attempt, None):
            seconds = self._clock.now - run.began_at
            if ended.succeeded:
                self._finished_s.append(seconds)
                self._finished += 1
            if ended.succeeded or ended.outcome == "killed":
                progress = 1.0 if ended.succeeded else _progress_of(ended.attempt, run.slot) or 0.0
                done, spent_s = self._work.get(node := run.slot.lease.node, (0.0, 0.0))
                self._work[node] = done + progress, spent_s + seconds
        if ended.task in self.wanted:
            self.wanted.remove(ended.task)
        if not runs:
            self._runs.pop(ended.task, None)
            del self._made[ended.task]
        return {attempt: run.slot for attempt, run in runs.items()}

    def review(self, *, is_due: bool) -> None:
        """Backups are due only once no task waits for its first attempt."""
        self._slots = max(self._slots, len(self._runs))
        self.wanted, self.avoid = [], ()
        if is_due and self._runs:
            tasks, self._slow_nodes = self._rule(self._race())
            if tasks:
                self.wanted = list(tasks)
                self.avoid = tuple(dict.fromkeys((*self._nodes_of(tasks[0]), *self._slow_nodes)))

    def take(self, node: str, among: Container[int]) -> list[int]:
        """The task to back up on that node, if any."""
        for task in self.wanted if node not in self._slow_nodes else ():
            if task in among and node not in self._nodes_of(task):
                self.wanted.remove(task)
                self._made[task] += 1
                return [task]
        return []

    def _nodes_of(self, task: int) -> list[str]:
        return [run.slot.lease.node for run in self._runs[task].values()]

    def _race(self) -> SpeculationSnapshot:
        now, running, work = self._clock.now, [], dict(self._work)
        usual_s = sum(self._finished_s) / len(self._finished_s) if self._finished_s else 0.0
        for task, runs in self._runs.items():
            is_open = self._made[task] < SPECULATIVE_PER_TASK_MAX
            for attempt, (slot, began_at) in runs.items():
                node, elapsed_s, progress = (
                    slot.lease.node,
                    now - began_at,
                    _progress_of(attempt, slot),
                )
                is_doomed = attempt not in slot.orders or slot.orders[attempt].action != "run"
                running.append(
                    RunningAttempt(task, node, elapsed_s, progress, is_open and not is_doomed)
                )
                # One that says nothing tells of its node only once it is late.
                if progress or elapsed_s > usual_s > 0:
                    done, spent_s = work.get(node, (0.0, 0.0))
                    work[node] = done + (progress or 0.5), spent_s + elapsed_s
        speeds = {node: done / spent_s for node, (done, spent_s) in work.items() if spent_s}
        backups = sum(len(runs) - 1 for runs in self._runs.values())
        return SpeculationSnapshot(
            running, self._finished_s, self._finished, speeds, self._slots, backups
        )


def _progress_of(attempt: int, slot: OwnedLease) -> float | None:
    """Rounded, as a task may say anything, and rates are divided by."""
    return (
        round(slot.progress.fraction, 9)
        if slot.progress and slot.progress.attempt == attempt
        else None
    )
