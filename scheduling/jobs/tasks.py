"""A master's bookkeeping of tasks: their states, results, backlog of inputs, and gang starts."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from rackbank.scheduling.environment import SchedulerOutbox
from rackbank.scheduling.jobs import journal
from rackbank.scheduling.jobs.journal import AttemptRetried, AttemptSuperseded, TaskResult
from rackbank.scheduling.jobs.messages import LISTED_MAX, Job, JobSpec
from rackbank.scheduling.jobs.sweeps import unpack_numbers
from rackbank.scheduling.leases.client import LeaseClient, OwnedLease
from rackbank.scheduling.leases.task_queue import TaskEnded
from rackbank.scheduling.staging.messages import InputBacklog

LOSSES_MAX = 10
"""A task that has been lost with its node this often may be the cause, so it fails."""
INPUTS_REPORTED_MAX = 10_000
"""The most unfinished inputs that the root is told about at a time."""

_WAITING, _PAUSED, _RETRYING, _ASSIGNED, _WITHHELD, _UPLOADING, _DONE = range(7)
"""A retrying task waits for a lease on any node but the one on which it last failed."""
_FIRST_STATES = bytes.maketrans(b"10", bytes([_WAITING, _DONE]))
_FREE_RETRY_OUTCOMES = ("killed", "preempted", "withdrawn")


def uses_retry(ended: TaskEnded) -> bool:
    """Whether a failed attempt is held against its task."""
    return ended.outcome not in (*_FREE_RETRY_OUTCOMES, "lost")


class TaskArray:
    """The state of each task of a job, in one byte."""

    def __init__(self, tasks: int, retries: int, selected: bytes = b"") -> None:
        self._states, self._retries = bytearray(tasks), retries
        if selected:
            self._states[:] = unpack_numbers(selected, tasks).translate(_FIRST_STATES)
        self._counts = [self._states.count(state) for state in range(_DONE + 1)]
        self._first_waiting = 0
        self._failures: Counter[tuple[int, bool]] = Counter()
        """For unfinished tasks, by the task and by whether the attempt was lost."""
        self._last_node: dict[int, str] = {}
        """Where each paused or retrying task failed."""
        self.failed_on: dict[str, dict[int, None]] = {}
        """The retrying tasks, by that node."""
        self.failed = 0

    @property
    def waiting(self) -> int:
        return self._counts[_WAITING] + self._counts[_RETRYING]

    @property
    def paused(self) -> int:
        return self._counts[_PAUSED]

    @property
    def uploading(self) -> int:
        """The number of tasks that have succeeded, and whose outputs are being uploaded."""
        return self._counts[_UPLOADING]

    @property
    def unfinished(self) -> int:
        return len(self._states) - self._counts[_DONE]

    def needs_result(self, task: int) -> bool:
        return 0 <= task < len(self._states) and self._states[task] < _UPLOADING

    def take(self, count: int, node: str = "") -> list[int]:
        """Assigns waiting tasks to a node. Retries come first, unless they failed there."""
        taken = list(itertools.islice(self._retries_for(node), max(0, count)))
        for task in taken:
            self._set(task, _ASSIGNED)
        for _ in range(min(count - len(taken), self._counts[_WAITING])):
            self._first_waiting = task = self._states.index(_WAITING, self._first_waiting)
            self._set(task, _ASSIGNED)
            taken.append(task)
        return taken

    def take_among(self, tasks: range, node: str) -> list[int]:
        """Assigns the first waiting task in the range, if there is one."""
        if (task := self._states.find(_WAITING, tasks.start, tasks.stop)) < 0:
            task = next((each for each in self._retries_for(node) if each in tasks), -1)
        if task < 0:
            return []
        self._set(task, _ASSIGNED)
        return [task]

    def _retries_for(self, node: str) -> Iterator[int]:
        return (task for name, tasks in self.failed_on.items() if name != node for task in tasks)

    def unfinished_in(self, tasks: range) -> int:
        states = _WAITING, _RETRYING, _ASSIGNED
        return sum(self._states.count(each, tasks.start, tasks.stop) for each in states)

    def failures_of(self, task: int) -> int:
        """How many of an unfinished task's attempts have used up a retry."""
        return self._failures[task, False]

    def has_failed_before(self, task: int) -> bool:
        return (task, False) in self._failures or (task, True) in self._failures

    def pause(self, task: int, node: str) -> None:
        self._set(task, _PAUSED)
        self._last_node[task] = node

    def resume(self, task: int) -> None:
        if self._states[task] == _PAUSED:
            node = self._last_node[task]
            self._set(task, _RETRYING)
            self._last_node[task] = node
            self.failed_on.setdefault(node, {})[task] = None

    def allow_anywhere(self) -> None:
        """Lets the retrying tasks run where they failed."""
        for task in [task for tasks in self.failed_on.values() for task in tasks]:
            self.requeue(task)

    def set_uploading(self, task: int) -> None:
        self._set(task, _UPLOADING)

    def set_withheld(self, task: int) -> None:
        self._set(task, _WITHHELD)

    def set_assigned(self, task: int) -> None:
        self._set(task, _ASSIGNED)

    def requeue(self, task: int) -> None:
        if self.needs_result(task):
            self._set(task, _WAITING)
            self._first_waiting = min(self._first_waiting, task)

    def end_attempt(self, ended: TaskEnded) -> TaskResult | AttemptRetried | None:
        """Applies the end of an attempt, and returns the item to journal, if any."""
        if not self.needs_result(ended.task) or ended.outcome == "withdrawn":
            self.requeue(ended.task)
            return None
        is_lost = ended.outcome == "lost"
        allowed = LOSSES_MAX if is_lost else self._retries
        is_final = ended.succeeded or self._failures[ended.task, is_lost] >= allowed
        is_free = ended.outcome in _FREE_RETRY_OUTCOMES
        item = TaskResult(ended) if is_final and not is_free else AttemptRetried(ended)
        self.apply(item)
        return item

    def apply(self, item: TaskResult | AttemptRetried) -> None:
        ended = item.ended
        if isinstance(item, TaskResult):
            self._set(ended.task, _DONE)
            self.failed += not ended.succeeded
            if self._failures:
                del self._failures[ended.task, True], self._failures[ended.task, False]
            return
        if ended.outcome not in _FREE_RETRY_OUTCOMES:
            self._failures[ended.task, ended.outcome == "lost"] += 1
        self.requeue(ended.task)

    def _set(self, task: int, state: int) -> None:
        if self._last_node and (node := self._last_node.pop(task, None)) in self.failed_on:
            self.failed_on[node].pop(task, None)
            if not self.failed_on[node]:
                del self.failed_on[node]
        self._counts[self._states[task]] -= 1
        self._counts[state] += 1
        self._states[task] = state


@dataclass
class ResultTotals:
    """Totals over the committed results. The fields are those of `JobProgress`."""

    succeeded: int = 0
    failed: int = 0
    cpu_s: float = 0.0
    peak_bytes: int = 0
    failure: str = ""
    failed_tasks: tuple[int, ...] = ()

    def add(self, entry: journal.UpdatesReceived) -> None:
        for item in entry.items:
            if isinstance(item, TaskResult | AttemptRetried | AttemptSuperseded):
                self.cpu_s += item.ended.cpu_s
                self.peak_bytes = max(self.peak_bytes, item.ended.peak_bytes)
            if isinstance(item, TaskResult) and item.ended.succeeded:
                self.succeeded += 1
            elif isinstance(item, TaskResult):
                self.failed += 1
                self.failed_tasks = (*self.failed_tasks, item.ended.task)[:LISTED_MAX]
                outcome = journal.describe_outcome(item.ended)
                text = f"task {item.ended.task} on {entry.node} {outcome}"
                self.failure = self.failure or text[:1000]


@dataclass(eq=False)
class BacklogReporter:
    """Tells the root a job's *backlog*: how many leases each unfinished input can use."""

    _outbox: SchedulerOutbox
    _job: Job
    _epoch: int
    _array: TaskArray
    _access: dict[str, str]

    def __post_init__(self) -> None:
        self._inputs = self._job.spec.inputs
        self._tasks_each = self._job.spec.tasks // len(self._inputs)
        self.serial, self._next = 1, 0
        self._reported: dict[int, int] = {}
        self._changed, self._extra = set[int](), Counter[int]()

    def tasks_of(self, number: int | None) -> range:
        """Input i has N tasks, from task i·N."""
        if number is None or number >= len(self._inputs):
            return range(0)
        return range(number * self._tasks_each, (number + 1) * self._tasks_each)

    def mark_changed(self, task: int) -> None:
        self._changed.add(task // self._tasks_each)

    def send_changes(self, extra_tasks: Iterable[int]) -> None:
        """Each of `extra_tasks` needs one more lease, for a speculative attempt."""
        extra = Counter(task // self._tasks_each for task in extra_tasks)
        changed = self._changed | {n for n in extra | self._extra if extra[n] != self._extra[n]}
        self._changed, self._extra = set(), extra
        counts, new = {}, []
        for number in sorted(changed):
            if (count := self._count(number)) != self._reported.get(number, 0):
                new += [] if number in self._reported else [number]
                counts[number] = self._reported[number] = count
                if not count:
                    del self._reported[number]
        while len(self._reported) < INPUTS_REPORTED_MAX and self._next < len(self._inputs):
            if self._next not in self._reported and (count := self._count(self._next)):
                counts[self._next] = self._reported[self._next] = count
                new.append(self._next)
            self._next += 1
        if counts:
            self.serial += 1
            self._send(counts, new)

    def send_all(self) -> None:
        self._send(dict(self._reported), self._reported, is_whole=True)

    def _count(self, number: int) -> int:
        return self._array.unfinished_in(self.tasks_of(number)) + self._extra[number]

    def _send(self, counts: dict[int, int], new: Iterable[int], *, is_whole: bool = False) -> None:
        inputs = tuple((number, self._inputs[number]) for number in new)
        header = self._job.id, self._epoch, self.serial, (*counts.items(),)
        self._outbox.send_to_root(InputBacklog(*header, inputs, self._access if is_whole else None))


@dataclass(eq=False)
class Gang:
    """Gang scheduling, for `--together`: all unfinished tasks start at once, or all start again."""

    _array: TaskArray
    is_regrouping: bool = False
    """While set, tasks are killed and leases released. Then the master asks afresh."""

    def start_or_regroup(
        self, client: LeaseClient, ready: Collection[OwnedLease], spec: JobSpec, is_cancelled: bool
    ) -> list[OwnedLease]:
        """Starts all tasks if each has a lease, and returns the leases that were given one."""
        array, idle = self._array, [owned for owned in ready if not owned.orders]
        is_complete = len(idle) == len(client.leases) >= array.waiting
        is_forming = not ready and len(client.leases) >= array.waiting
        if array.waiting and client.leases and not (is_complete or is_forming):
            self.is_regrouping = True
        if self.is_regrouping:
            for owned in [each for each in client.leases.values() if each not in ready]:
                client.release(owned)
            return []
        if not (array.waiting and is_complete) or is_cancelled or array.failed or array.paused:
            return []
        nodes = ",".join(owned.lease.node for owned in idle).encode()
        environment = spec.command.environment | {b"RACKBANK_NODES": nodes}
        for owned, task in zip(idle, array.take(len(idle)), strict=False):
            command = spec.command_for(task)._replace(environment=environment)
            client.run_tasks(owned, [task], command)
        return idle
