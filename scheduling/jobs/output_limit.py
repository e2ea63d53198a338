"""Holds a job's stored output to its limit, and beyond it keeps only failures' last errors."""

from collections.abc import Iterator

from rackbank.scheduling import limits
from rackbank.scheduling.jobs.journal import JobNote, JournalItem
from rackbank.scheduling.leases.task_queue import TaskEnded, TaskOutput
from rackbank.scheduling.resources import format_bytes

TAIL_BYTES, TAILS_BYTES_MAX = 4 << 10, 16 << 20
"""What is kept beyond the limit of the stderr of each attempt that fails, and of all of them."""


class OutputLimit:
    """Decides which of a job's output goes into its journal."""

    def __init__(self) -> None:
        self.stored_bytes = 0
        self._tails: dict[int, bytes] = {}

    def admit(self, output: TaskOutput) -> Iterator[JournalItem]:
        limit = limits.JOB_OUTPUT_BYTES_MAX
        if self.stored_bytes < limit:
            self.stored_bytes += len(output.data)
            yield output
            if self.stored_bytes >= limit:
                rest = "the rest is dropped, but for the last errors of tasks that fail"
                yield JobNote(f"the job's output reached {format_bytes(limit)}; {rest}")
        elif output.stream == 2 and len(self._tails) * TAIL_BYTES <= TAILS_BYTES_MAX:
            tail = self._tails.get(output.attempt, b"") + output.data
            self._tails[output.attempt] = tail[-TAIL_BYTES:]

    def kept_tail(self, ended: TaskEnded) -> list[TaskOutput]:
        """The dropped output that is to be stored after all, now that its attempt has ended."""
        tail = self._tails.pop(ended.attempt, b"")
        room = limits.JOB_OUTPUT_BYTES_MAX + TAILS_BYTES_MAX - self.stored_bytes
        if not tail or ended.succeeded or len(tail) > room:
            return []
        self.stored_bytes += len(tail)
        return [TaskOutput(ended.attempt, ended.task, 2, tail)]
