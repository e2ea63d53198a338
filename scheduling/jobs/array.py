"""Which of a job's tasks wait, run or are done. Each takes one byte."""

from collections import Counter
from dataclasses import dataclass, replace

from rackbank.scheduling.jobs.journal import Counted, Heard, Outrun, Retried, in_words
from rackbank.scheduling.node.task_queue import Ended
from rackbank.scheduling.wire.jobs import Progress

LOSSES_MAX = 10
"""A task that has gone down with its node this often may well be the cause."""

_WAITING, _ASSIGNED, _WRITING, _DONE = range(4)
_BLAMELESS = ("killed", "preempted", "withdrawn")


class Array:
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
    def writing(self) -> int:
        """Tasks that have succeeded, and whose outputs are being written back."""
        return self._counts[_WRITING]

    @property
    def under_way(self) -> int:
        return self._counts[_ASSIGNED] + self._counts[_WRITING]

    @property
    def is_done(self) -> bool:
        return self._counts[_DONE] == len(self._states)

    def wants(self, task: int) -> bool:
        return 0 <= task < len(self._states) and self._states[task] < _WRITING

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

    def set_writing(self, task: int) -> None:
        self._set(task, _WRITING)

    def adopt(self, task: int) -> None:
        self._set(task, _ASSIGNED)

    def put_back(self, task: int) -> None:
        if self.wants(task):
            self._set(task, _WAITING)
            self._first_waiting = min(self._first_waiting, task)

    def judge(self, ended: Ended) -> Counted | Retried | None:
        """Applies the end of an attempt. None is for one that leaves no mark."""
        if not self.wants(ended.task) or ended.outcome == "withdrawn":
            self.put_back(ended.task)
            return None
        is_lost = ended.outcome == "lost"
        allowed = LOSSES_MAX if is_lost else self._retries
        is_final = ended.succeeded or self._setbacks[ended.task, is_lost] >= allowed
        item = Counted(ended) if is_final and ended.outcome not in _BLAMELESS else Retried(ended)
        self.apply(item)
        return item

    def apply(self, item: Counted | Retried) -> None:
        ended = item.ended
        if isinstance(item, Counted):
            self._set(ended.task, _DONE)
            self.has_failure |= not ended.succeeded
            if self._setbacks:
                del self._setbacks[ended.task, True], self._setbacks[ended.task, False]
            return
        if ended.outcome not in _BLAMELESS:
            self._setbacks[ended.task, ended.outcome == "lost"] += 1
        self.put_back(ended.task)

    def _set(self, task: int, state: int) -> None:
        self._counts[self._states[task]] -= 1
        self._counts[state] += 1
        self._states[task] = state


@dataclass(slots=True)
class Tally:
    """Of the results that are stored."""

    succeeded: int = 0
    failed: int = 0
    cpu_s: float = 0.0
    peak_bytes: int = 0
    failure: str = ""

    def add(self, heard: Heard) -> None:
        for item in heard.items:
            if isinstance(item, Counted | Retried | Outrun):
                self.cpu_s += item.ended.cpu_s
                self.peak_bytes = max(self.peak_bytes, item.ended.peak_bytes)
            if isinstance(item, Counted) and item.ended.succeeded:
                self.succeeded += 1
            elif isinstance(item, Counted):
                self.failed += 1
                text = f"task {item.ended.task} on {heard.node} {in_words(item.ended)}"
                self.failure = self.failure or text[:1000]

    def into(self, progress: Progress) -> Progress:
        return replace(progress, **{name: getattr(self, name) for name in self.__slots__})
