"""The finished jobs that one member keeps: which go at a limit, and how more are copied in."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rackbank.common.rpc import Coroutine
from rackbank.scheduling import limits
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.events import SaveJob, StoredJob
from rackbank.scheduling.jobs import messages
from rackbank.scheduling.jobs.orders import CopyJob, FetchJob, JobChunk
from rackbank.scheduling.jobs.replica import JobReplica
from rackbank.scheduling.rpc import Call, SchedulerRpc

FAILED_LIFETIMES = 4
"""A failed job is kept this many times as long as another, since its output says what to mend."""
LATEST_SPARED_S = 3600.0
"""For this long a user's latest job goes last, since they may not have read its output yet."""
COPIES_AT_ONCE = 4
FETCH_TIMEOUT_HEARTBEATS = 10.0


class KeptJob(NamedTuple):
    """What decides how much a finished job would be missed."""

    id: str
    uid: int
    length: int
    finished_at: float
    has_failed: bool

    @classmethod
    def of(cls, record: messages.JobRecord, length: int) -> "KeptJob":
        job, has_failed = record.job, bool(record.final and record.final.state == "failed")
        return cls(job.id, job.user.uid, length, record.finished_at or job.submitted_at, has_failed)


def least_missed(jobs: Collection[KeptJob], wall_s: float) -> Iterator[str]:
    """The jobs to drop, so that the rest are within the limits.

    The user who has most of what is short pays, so nobody can push out another's few jobs. That
    user's oldest job goes, or for want of bytes, the one with the most bytes times age.
    """
    left = list(jobs)
    while True:
        lacks_bytes = sum(each.length for each in left) > limits.FINISHED_BYTES_MAX
        if not lacks_bytes and len(left) <= limits.FINISHED_JOBS_MAX:
            return
        held, worst = Counter[int](), dict[int, tuple[bool, float, int]]()
        latest = {each.uid: each for each in sorted(left, key=lambda each: each.finished_at)}
        for index, each in enumerate(left):
            size = each.length if lacks_bytes else 1
            age_s = 1 + max(0.0, wall_s - each.finished_at)
            is_spared = each is latest[each.uid] and age_s < LATEST_SPARED_S
            cost = (
                not is_spared,
                size * age_s / (FAILED_LIFETIMES if each.has_failed else 1),
                -index,
            )
            held[each.uid] += size
            worst[each.uid] = max(cost, worst.get(each.uid, cost))
        heaviest = max(held, key=lambda uid: (worst[uid][0], held[uid], worst[uid]))
        yield left.pop(-worst[heaviest][2]).id


@dataclass(eq=False)
class JobCopier:
    """Carries out the root's `CopyJob` orders, a few at a time."""

    _clock: SchedulerClock
    _outbox: SchedulerOutbox
    _member: MemberView
    _rpc: SchedulerRpc
    _find: Callable[[str], JobReplica | None]
    _kept: Callable[[], list[KeptJob]]
    _remove: Callable[[JobReplica], bool]
    _add: Callable[[StoredJob], JobReplica]
    _decline: Callable[[str], None]
    _queue: dict[str, CopyJob] = field(default_factory=dict)
    active: set[str] = field(default_factory=set)

    def on_order(self, order: CopyJob) -> None:
        if order.job not in self.active and self._member.name in order.replicas:
            self._queue[order.job] = order
            self._outbox.defer(self._start_some)

    def _start_some(self) -> None:
        while self._queue and len(self.active) < COPIES_AT_ONCE:
            order = self._queue.pop(next(iter(self._queue)))
            self.active.add(order.job)
            self._rpc.start(self._run(order))

    def _run(self, order: CopyJob) -> Coroutine[None]:
        own = self._find(order.job)
        if not (own and own.record.final and own.state.rank >= order.best.rank):
            own = yield from self._fetch(order)
        if own:
            yield from own.rename_replicas(messages.ReplicaSet(order.replicas, serial=order.serial))
        self.active.discard(order.job)
        self._outbox.defer(self._start_some)

    def _fetch(self, order: CopyJob) -> Coroutine[JobReplica | None]:
        reply = yield Call(order.source, FetchJob(order.job), FETCH_TIMEOUT_HEARTBEATS)
        if not (isinstance(reply, JobChunk) and (record := reply.record)):
            return None
        own = self._find(order.job)
        if own and own.record.final and own.state.rank > order.best.rank:
            return own
        if not (own and own.is_copy_of(record)):
            if not own and not self._has_room(record, order):
                self._decline(order.job)
                return None
            if own and not self._remove(own):
                return None
            record = replace(record, catch_up_length=0)
            if (yield SaveJob(record)) is None:
                return None
            own = self._add(StoredJob(record, record.epoch_starts, 0))
        yield from own.refill(order.source, FETCH_TIMEOUT_HEARTBEATS)
        return own if own.length >= order.best.length else None

    def _has_room(self, record: messages.JobRecord, order: CopyJob) -> bool:
        """A copy that may have been dropped for want of room displaces no other."""
        jobs = [*self._kept(), KeptJob.of(record, record.final_length)]
        dropped = [*least_missed(jobs, self._clock.wall_s)]
        return not dropped or not (order.needs_room or order.job in dropped)
