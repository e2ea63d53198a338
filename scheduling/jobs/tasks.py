"""Which of a job's tasks wait, run or are done. Each takes one byte.

Tasks that are to run together. They start together, or all start again.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

from rackbank.scheduling.jobs.journal import (
    AttemptRetried,
    AttemptSuperseded,
    TaskResult,
    UpdatesReceived,
    describe_outcome,
)
from rackbank.scheduling.jobs.messages import JobProgress
from rackbank.scheduling.leases.client import LeaseClient, OwnedLease
from rackbank.scheduling.leases.task_queue import TaskCommand, TaskEnded

LOSSES_MAX = 10
"""A task that has gone down with its node this often may well be the cause."""

_WAITING, _ASSIGNED, _UPLOADING, _DONE = range(4)
_FREE_RETRY_OUTCOMES = ("killed", "preempted", "withdrawn")


class TaskArray:
    def __init__(self, tasks: int, retries: int) -> None:
        self._states, self._retries = bytearray(tasks), retries
        self._counts = [tasks, 0, 0, 0]
        self._first_waiting = 0
        self._setbacks: Counter[tuple[int, bool]] = Counter()
        """Of tasks that aren't done, by whether they were lost or failed."""
        self.has_failure = False

    @property
    def waiting(self) -> int:
        return self._counts[_WAITING]

    @property
    def uploading(self) -> int:
        """Tasks that have succeeded, and whose outputs are being written back."""
        return self._counts[_UPLOADING]

    @property
    def in_progress(self) -> int:
        return self._counts[_ASSIGNED] + self._counts[_UPLOADING]

    @property
    def is_done(self) -> bool:
        return self._counts[_DONE] == len(self._states)

    def needs_result(self, task: int) -> bool:
        return 0 <= task < len(self._states) and self._states[task] < _UPLOADING

    def take(self, count: int) -> list[int]:
        taken = []
        for _ in range(min(count, self.waiting)):
            self._first_waiting = task = self._states.index(_WAITING, self._first_waiting)
            self._set(task, _ASSIGNED)
            taken.append(task)
        return taken

    def take_among(self, tasks: range) -> list[int]:
        """One, if any of them waits."""
        if (task := self._states.find(_WAITING, tasks.start, tasks.stop)) < 0:
            return []
        self._set(task, _ASSIGNED)
        return [task]

    def unfinished_in(self, tasks: range) -> int:
        return sum(self._states.count(s, tasks.start, tasks.stop) for s in (_WAITING, _ASSIGNED))

    def set_uploading(self, task: int) -> None:
        self._set(task, _UPLOADING)

    def set_assigned(self, task: int) -> None:
        self._set(task, _ASSIGNED)

    def requeue(self, task: int) -> None:
        if self.needs_result(task):
            self._set(task, _WAITING)
            self._first_waiting = min(self._first_waiting, task)

    def end_attempt(self, ended: TaskEnded) -> TaskResult | AttemptRetried | None:
        """Applies the end of an attempt. None is for one that leaves no mark."""
        if not self.needs_result(ended.task) or ended.outcome == "withdrawn":
            self.requeue(ended.task)
            return None
        is_lost = ended.outcome == "lost"
        allowed = LOSSES_MAX if is_lost else self._retries
        is_final = ended.succeeded or self._setbacks[ended.task, is_lost] >= allowed
        item = (
            TaskResult(ended)
            if is_final and ended.outcome not in _FREE_RETRY_OUTCOMES
            else AttemptRetried(ended)
        )
        self.apply(item)
        return item

    def apply(self, item: TaskResult | AttemptRetried) -> None:
        ended = item.ended
        if isinstance(item, TaskResult):
            self._set(ended.task, _DONE)
            self.has_failure |= not ended.succeeded
            if self._setbacks:
                del self._setbacks[ended.task, True], self._setbacks[ended.task, False]
            return
        if ended.outcome not in _FREE_RETRY_OUTCOMES:
            self._setbacks[ended.task, ended.outcome == "lost"] += 1
        self.requeue(ended.task)

    def _set(self, task: int, state: int) -> None:
        self._counts[self._states[task]] -= 1
        self._counts[state] += 1
        self._states[task] = state


@dataclass(slots=True)
class ResultTotals:
    """Of the results that are stored."""

    succeeded: int = 0
    failed: int = 0
    cpu_s: float = 0.0
    peak_bytes: int = 0
    failure: str = ""

    def add(self, heard: UpdatesReceived) -> None:
        for item in heard.items:
            if isinstance(item, TaskResult | AttemptRetried | AttemptSuperseded):
                self.cpu_s += item.ended.cpu_s
                self.peak_bytes = max(self.peak_bytes, item.ended.peak_bytes)
            if isinstance(item, TaskResult) and item.ended.succeeded:
                self.succeeded += 1
            elif isinstance(item, TaskResult):
                self.failed += 1
                text = f"task {item.ended.task} on {heard.node} {describe_outcome(item.ended)}"
                self.failure = self.failure or text[:1000]

    def apply_to(self, progress: JobProgress) -> JobProgress:
        return replace(progress, **{name: getattr(self, name) for name in self.__slots__})


class Gang:
    def __init__(self, array: TaskArray, command: TaskCommand) -> None:
        self._array, self._command = array, command
        self.is_regrouping = False
        """Then its tasks are killed and its leases given up, until it has none and asks anew."""

    def start_or_regroup(
        self, tenancy: LeaseClient, ready: Collection[OwnedLease], *, is_cancelled: bool
    ) -> list[OwnedLease]:
        """Starts all its tasks if each has a lease, and returns the slots that they are in."""
        array, idle = self._array, [slot for slot in ready if not slot.orders]
        is_whole = len(idle) == len(tenancy.leases) >= array.waiting
        is_forming = not ready and len(tenancy.leases) >= array.waiting
        if array.waiting and tenancy.leases and not (is_whole or is_forming):
            self.is_regrouping = True
        if self.is_regrouping:
            for slot in [each for each in tenancy.leases.values() if each not in ready]:
                tenancy.release(slot)
            return []
        if not (array.waiting and is_whole) or is_cancelled or array.has_failure:
            return []
        nodes = ",".join(slot.lease.node for slot in idle).encode()
        environment = self._command.environment | {b"RACKBANK_NODES": nodes}
        command = self._command._replace(environment=environment)
        for slot in idle:
            tenancy.run_tasks(slot, array.take(1), command)
        return idle
