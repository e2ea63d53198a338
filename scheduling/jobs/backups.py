"""A master's record of who runs each task and how fast, and the backups that it wants."""

from collections import Counter, deque
from collections.abc import Container
from typing import NamedTuple

from rackbank.scheduling.environment import (
    SchedulerClock,
)
from rackbank.scheduling.jobs.late import Attempt, Race, Rule
from rackbank.scheduling.node.task_queue import Ended, Order
from rackbank.scheduling.tenancy import Slot

BACKUPS_PER_TASK_MAX = 2
"""The second is for when the first fails, or straggles too."""
_FINISHED_MAX = 1000


class _Run(NamedTuple):
    slot: Slot
    began_at: float


class Backups:
    def __init__(self, clock: SchedulerClock, rule: Rule) -> None:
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

    def began(self, slot: Slot, order: Order) -> None:
        self._runs.setdefault(order.task, {})[order.attempt] = _Run(slot, self._clock.now)

    def ended(self, ended: Ended) -> dict[int, Slot]:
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

    def _race(self) -> Race:
        now, running, work = self._clock.now, [], dict(self._work)
        usual_s = sum(self._finished_s) / len(self._finished_s) if self._finished_s else 0.0
        for task, runs in self._runs.items():
            is_open = self._made[task] < BACKUPS_PER_TASK_MAX
            for attempt, (slot, began_at) in runs.items():
                node, elapsed_s, progress = (
                    slot.lease.node,
                    now - began_at,
                    _progress_of(attempt, slot),
                )
                is_doomed = attempt not in slot.orders or slot.orders[attempt].wish != "run"
                running.append(Attempt(task, node, elapsed_s, progress, is_open and not is_doomed))
                # One that says nothing tells of its node only once it is late.
                if progress or elapsed_s > usual_s > 0:
                    done, spent_s = work.get(node, (0.0, 0.0))
                    work[node] = done + (progress or 0.5), spent_s + elapsed_s
        speeds = {node: done / spent_s for node, (done, spent_s) in work.items() if spent_s}
        backups = sum(len(runs) - 1 for runs in self._runs.values())
        return Race(running, self._finished_s, self._finished, speeds, self._slots, backups)


def _progress_of(attempt: int, slot: Slot) -> float | None:
    """Rounded, as a task may say anything, and rates are divided by."""
    return round(slot.pulse.progress, 9) if slot.pulse and slot.pulse.attempt == attempt else None
