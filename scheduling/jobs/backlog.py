"""A master's inputs, and what it has told the root of them. Input i has N tasks, from i·N."""

from collections import Counter
from collections.abc import Iterable

from rackbank.scheduling.environment import (
    SchedulerOutbox,
)
from rackbank.scheduling.jobs.array import Array
from rackbank.scheduling.wire import data
from rackbank.scheduling.wire.jobs import Job

INPUTS_TOLD_MAX = 10_000
"""The root is told of this many unfinished inputs at a time."""


class Backlog:
    def __init__(
        self, outbox: SchedulerOutbox, job: Job, epoch: int, array: Array, access: dict[str, str]
    ) -> None:
        self._outbox, self._job, self._epoch, self._array = outbox, job, epoch, array
        self._inputs, self._access = job.plan.inputs, access
        self._tasks_each = job.plan.tasks // len(self._inputs)
        self.serial = 1
        self._told: dict[int, int] = {}
        self._next = 0
        self._touched: set[int] = set()
        self._extra: Counter[int] = Counter()

    def input_of(self, task: int) -> int:
        return task // self._tasks_each

    def tasks_of(self, number: int | None) -> range:
        if number is None or number >= len(self._inputs):
            return range(0)
        return range(number * self._tasks_each, (number + 1) * self._tasks_each)

    def touch(self, task: int) -> None:
        self._touched.add(self.input_of(task))

    def tell_changes(self, extra_tasks: Iterable[int]) -> None:
        """`extra_tasks` are those that need one more lease each, for a backup."""
        extra = Counter(map(self.input_of, extra_tasks))
        touched = self._touched | {n for n in extra | self._extra if extra[n] != self._extra[n]}
        self._touched, self._extra = set(), extra
        counts, new = {}, []
        for number in sorted(touched):
            if (count := self._count(number)) != self._told.get(number, 0):
                new += [] if number in self._told else [number]
                counts[number] = self._told[number] = count
                if not count:
                    del self._told[number]
        while len(self._told) < INPUTS_TOLD_MAX and self._next < len(self._inputs):
            if self._next not in self._told and (count := self._count(self._next)):
                counts[self._next] = self._told[self._next] = count
                new.append(self._next)
            self._next += 1
        if counts:
            self.serial += 1
            self._tell(counts, new, None)

    def tell_whole(self) -> None:
        self._tell(dict(self._told), self._told, self._access)

    def _count(self, number: int) -> int:
        return self._array.unfinished_in(self.tasks_of(number)) + self._extra[number]

    def _tell(
        self, counts: dict[int, int], new: Iterable[int], access: dict[str, str] | None
    ) -> None:
        inputs = tuple((number, self._inputs[number]) for number in new)
        self._outbox.send_to_root(
            data.Backlog(self._job.id, self._epoch, self.serial, (*counts.items(),), inputs, access)
        )
