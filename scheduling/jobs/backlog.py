"""A job's *backlog*: the inputs that have unfinished tasks, as reported to the root."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from rackbank.scheduling.environment import SchedulerOutbox
from rackbank.scheduling.jobs.messages import Job
from rackbank.scheduling.jobs.tasks import TaskArray
from rackbank.scheduling.staging import messages

INPUTS_REPORTED_MAX = 10_000
"""The most unfinished inputs that the root is told about at a time."""


@dataclass(eq=False)
class BacklogReporter:
    """Tells the root how many leases each input can use. Input i has N tasks, from task i·N."""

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
            self._send(counts, new, None)

    def send_all(self) -> None:
        self._send(dict(self._reported), self._reported, self._access)

    def _count(self, number: int) -> int:
        return self._array.unfinished_in(self.tasks_of(number)) + self._extra[number]

    def _send(
        self, counts: dict[int, int], new: Iterable[int], access: dict[str, str] | None
    ) -> None:
        inputs = tuple((number, self._inputs[number]) for number in new)
        header = self._job.id, self._epoch, self.serial, (*counts.items(),)
        self._outbox.send_to_root(messages.InputBacklog(*header, inputs, access))
