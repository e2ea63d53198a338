"""A master's part in staging: reports the job's inputs to the root, and has outputs uploaded."""

from collections import Counter
from collections.abc import Callable, Iterable

from rackbank.common.rpc import Coroutine, ErrorReply
from rackbank.hierarchy.wire.requests import Done
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.jobs.messages import Job
from rackbank.scheduling.jobs.tasks import TaskArray
from rackbank.scheduling.leases.messages import Lease
from rackbank.scheduling.leases.task_queue import TaskEnded
from rackbank.scheduling.rpc import Call
from rackbank.scheduling.staging import messages

INPUTS_REPORTED_MAX = 10_000
"""The most unfinished inputs that the root is told about at a time."""


class BacklogReporter:
    """Tells the root how many leases each input can use. Input i has N tasks, from task i·N."""

    def __init__(
        self,
        outbox: SchedulerOutbox,
        job: Job,
        epoch: int,
        array: TaskArray,
        access: dict[str, str],
    ) -> None:
        self._outbox, self._job, self._epoch, self._array = outbox, job, epoch, array
        self._inputs, self._access = job.spec.inputs, access
        self._tasks_each = job.spec.tasks // len(self._inputs)
        self.serial = 1
        self._reported: dict[int, int] = {}
        self._next = 0
        self._changed: set[int] = set()
        self._extra: Counter[int] = Counter()

    def input_of(self, task: int) -> int:
        return task // self._tasks_each

    def tasks_of(self, number: int | None) -> range:
        if number is None or number >= len(self._inputs):
            return range(0)
        return range(number * self._tasks_each, (number + 1) * self._tasks_each)

    def mark_changed(self, task: int) -> None:
        self._changed.add(self.input_of(task))

    def send_changes(self, extra_tasks: Iterable[int]) -> None:
        """Each of `extra_tasks` needs one more lease, for a speculative attempt."""
        extra = Counter(map(self.input_of, extra_tasks))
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


def upload_output(
    clock: SchedulerClock,
    member: MemberView,
    job: Job,
    access: dict[str, str],
    lease: Lease,
    ended: TaskEnded,
    urgency: Callable[[], bool | None],
) -> Coroutine[TaskEnded]:
    """Has a node upload a successful attempt's output, and returns the attempt's final outcome.

    `urgency` returns None once the output is no longer needed.
    """
    credentials = messages.Credentials(job.user, lease.service_class, access)
    assert job.spec.output
    digits = len(str(job.spec.tasks - 1))
    target, heard_at = f"{job.spec.output.rstrip('/')}/{ended.task:0{digits}}", clock.now
    while (is_urgent := urgency()) is not None:
        request = messages.UploadOutput(job.id, ended.attempt, credentials, target, is_urgent)
        match (yield Call(lease.address, request)):
            case Done():
                return ended
            case ErrorReply(text):
                return ended._replace(outcome="unwritten", detail=text[:500])
            case None if clock.now - heard_at > member.policy.jobs.lost_after:
                detail = f"node {lease.node} stopped answering before its output was written"
                return ended._replace(outcome="lost", detail=detail)
            case reply if reply is not None:
                heard_at = clock.now
    return ended._replace(outcome="killed")
