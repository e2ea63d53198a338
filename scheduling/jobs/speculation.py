"""Speculative execution: starts a second attempt of the tasks that straggle.

`longest_time_to_end` chooses the tasks, by the LATE rule (Zaharia et al., OSDI 2008). A master's
`Speculator` collects the figures for the rule, and tracks the attempts.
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
"""The percentiles of progress rates below which a task, or a node, is slow."""
SPECULATIVE_CAP = 0.2
"""The most speculative attempts at once, as a part of the job's slots."""
RUN_S_MIN = 1.0
"""No rate is trusted sooner. Hadoop waits a minute, which is longer than many whole jobs."""
REPORT_AGE_S = 0.5
"""A progress report may be this old, which makes a young task look slow."""
OVERDUE = 1.5
"""A task that reports no progress is slow once it has taken this many times the usual time."""
_LAGGING = 0.8
"""A slow node must also be below this part of the median, as a percentile always catches some."""
SPECULATIVE_PER_TASK_MAX = 2
"""The second speculative attempt is for when the first fails, or straggles too."""
_FINISHED_MAX = 1000


class RunningAttempt(NamedTuple):
    """One running attempt. `progress` is from 0 to 1, or None if the task reports none."""

    task: int
    node: str
    elapsed_s: float
    progress: float | None
    may_speculate: bool = True


class SpeculationSnapshot(NamedTuple):
    """A job's state, as the input of a speculation rule."""

    running: Sequence[RunningAttempt]
    finished_s: Collection[float]
    """The durations of the latest successful attempts."""
    finished: int
    speeds: Mapping[str, float]
    """For each node, its attempts' progress per second."""
    slots: int
    speculative: int
    """The number of speculative attempts that are running."""


class SpeculationAdvice(NamedTuple):
    """A rule's output: the tasks to attempt again, most urgent first, and the nodes to avoid."""

    tasks: Sequence[int] = ()
    slow_nodes: Collection[str] = ()


SpeculationRule = Callable[[SpeculationSnapshot], SpeculationAdvice]


def longest_time_to_end(snapshot: SpeculationSnapshot) -> SpeculationAdvice:
    rates = [1 / max(seconds, 1e-3) for seconds in snapshot.finished_s]
    rates += [a.progress / a.elapsed_s for a in snapshot.running if a.progress and a.elapsed_s]
    if not rates:
        return SpeculationAdvice()
    usual_s, slow_rate = 1 / median_high(rates), _percentile(rates, SLOW_TASK)
    new_attempt_s = 1 / _percentile(rates, 1 - SLOW_TASK)

    def time_left(each: RunningAttempt) -> float:
        """The estimated seconds left, or 0 if another attempt wouldn't help."""
        if not each.may_speculate or each.elapsed_s < RUN_S_MIN:
            return 0.0
        if not each.progress:
            is_slow = each.elapsed_s > OVERDUE * usual_s and 1 / each.elapsed_s <= slow_rate
            return each.elapsed_s if is_slow else 0.0  # Stragglers' times have a long tail.
        rate = each.progress / each.elapsed_s
        # A new attempt starts from nothing, so it can't beat one that is nearly done.
        least_left_s = (1 - each.progress) / each.progress * (each.elapsed_s - REPORT_AGE_S)
        is_worthwhile = rate <= slow_rate and least_left_s > new_attempt_s
        return (1 - each.progress) / rate if is_worthwhile else 0.0

    left_s: dict[int, float] = {}
    for each in snapshot.running:
        left_s[each.task] = min(time_left(each), left_s.get(each.task, math.inf))
    allowed = max(1, int(SPECULATIVE_CAP * snapshot.slots)) - snapshot.speculative
    tasks = sorted(filter(left_s.__getitem__, left_s), key=lambda task: -left_s[task])
    return SpeculationAdvice(tasks[: max(0, allowed)], _slow_nodes(snapshot.speeds))


def _slow_nodes(speeds: Mapping[str, float]) -> list[str]:
    if not speeds:
        return []
    threshold, usual = _percentile(speeds.values(), SLOW_NODE), median_high(speeds.values())
    lagging = _LAGGING * usual
    return sorted(node for node, speed in speeds.items() if speed <= threshold and speed < lagging)


def _percentile(values: Collection[float], part: float) -> float:
    return sorted(values)[int(part * len(values))]


class _Attempt(NamedTuple):
    """Where and when a running attempt started."""

    owned: OwnedLease
    began_at: float


class Speculator:
    """Tracks a job's attempts, and lists in `wanted` the tasks that should get another."""

    def __init__(self, clock: SchedulerClock, rule: SpeculationRule) -> None:
        self._clock, self._rule = clock, rule
        self._attempts: dict[int, dict[int, _Attempt]] = {}
        """By task, then by attempt number."""
        self._speculated: Counter[int] = Counter()
        self._finished_s: deque[float] = deque(maxlen=_FINISHED_MAX)
        self._finished = self._slots = 0
        self._node_work: dict[str, tuple[float, float]] = {}
        """For each node, the total progress and seconds of its ended attempts."""
        self.wanted: list[int] = []
        self.avoid: tuple[str, ...] = ()
        self._slow_nodes: Container[str] = ()

    def extra_attempts(self) -> Counter[int]:
        """Each task's number of speculative attempts, running or wanted."""
        running = {task: len(attempts) - 1 for task, attempts in self._attempts.items()}
        return Counter(self.wanted) + Counter(running)

    def on_started(self, owned: OwnedLease, order: TaskOrder) -> None:
        self._attempts.setdefault(order.task, {})[order.attempt] = _Attempt(owned, self._clock.now)

    def on_ended(self, ended: TaskEnded) -> dict[int, OwnedLease]:
        """Records an attempt's end, and returns the task's other running attempts."""
        attempts = self._attempts.get(ended.task, {})
        if run := attempts.pop(ended.attempt, None):
            seconds = self._clock.now - run.began_at
            if ended.succeeded:
                self._finished_s.append(seconds)
                self._finished += 1
            if ended.succeeded or ended.outcome == "killed":
                progress = 1.0 if ended.succeeded else _progress_of(ended.attempt, run.owned) or 0.0
                done, spent_s = self._node_work.get(node := run.owned.lease.node, (0.0, 0.0))
                self._node_work[node] = done + progress, spent_s + seconds
        if ended.task in self.wanted:
            self.wanted.remove(ended.task)
        if not attempts:
            self._attempts.pop(ended.task, None)
            del self._speculated[ended.task]
        return {attempt: run.owned for attempt, run in attempts.items()}

    def review(self, *, is_due: bool) -> None:
        """Recomputes `wanted`. Speculation is due only once no task waits for a first attempt."""
        self._slots = max(self._slots, len(self._attempts))
        self.wanted, self.avoid = [], ()
        if is_due and self._attempts:
            tasks, self._slow_nodes = self._rule(self._snapshot())
            if tasks:
                self.wanted = list(tasks)
                self.avoid = tuple(dict.fromkeys((*self._nodes_of(tasks[0]), *self._slow_nodes)))

    def take(self, node: str, among: Container[int]) -> list[int]:
        """The task, if any, that should get a speculative attempt on this node."""
        for task in self.wanted if node not in self._slow_nodes else ():
            if task in among and node not in self._nodes_of(task):
                self.wanted.remove(task)
                self._speculated[task] += 1
                return [task]
        return []

    def _nodes_of(self, task: int) -> list[str]:
        return [run.owned.lease.node for run in self._attempts[task].values()]

    def _snapshot(self) -> SpeculationSnapshot:
        now, running, work = self._clock.now, [], dict(self._node_work)
        usual_s = sum(self._finished_s) / len(self._finished_s) if self._finished_s else 0.0
        for task, attempts in self._attempts.items():
            is_under_limit = self._speculated[task] < SPECULATIVE_PER_TASK_MAX
            for attempt, (owned, began_at) in attempts.items():
                node, elapsed_s = owned.lease.node, now - began_at
                progress, order = _progress_of(attempt, owned), owned.orders.get(attempt)
                may_speculate = is_under_limit and order is not None and order.action == "run"
                running.append(RunningAttempt(task, node, elapsed_s, progress, may_speculate))
                # An attempt that reports nothing says something about its node only once overdue.
                if progress or elapsed_s > usual_s > 0:
                    done, spent_s = work.get(node, (0.0, 0.0))
                    work[node] = done + (progress or 0.5), spent_s + elapsed_s
        speeds = {node: done / spent_s for node, (done, spent_s) in work.items() if spent_s}
        slots, extra = self._slots, len(running) - len(self._attempts)
        return SpeculationSnapshot(running, self._finished_s, self._finished, speeds, slots, extra)


def _progress_of(attempt: int, owned: OwnedLease) -> float | None:
    """Rounded, because a task may report any tiny number, and the rule divides by rates."""
    progress = owned.progress
    return round(progress.fraction, 9) if progress and progress.attempt == attempt else None
