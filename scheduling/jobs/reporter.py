"""A member's syncs to the root's directory of jobs. `directory_sync.py` has the protocol."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from rackbank.scheduling.directory_sync import SyncSender
from rackbank.scheduling.environment import SchedulerOutbox
from rackbank.scheduling.jobs.messages import Job, JobSummary, JobSync, QueueKey
from rackbank.scheduling.jobs.replica import JobReplica
from rackbank.scheduling.staging.inputs import server_of

SUMMARIES_PER_MESSAGE = 200
WHOLE_SYNC_TICKS = 20
"""A whole sync is spread over up to this many ticks, as all members send one to a new root."""


@dataclass(eq=False)
class JobReporter:
    """Sends jobs' summaries to the root, in messages that are quick to build and to take in."""

    _outbox: SchedulerOutbox
    _name: str
    _sync: SyncSender
    _summary_of: Callable[[str], JobSummary | None]
    _unlisted: deque[str] = field(default_factory=deque)
    """The jobs that the whole sync under way has yet to list."""
    _per_tick: int = 0

    def send(self, *summaries: JobSummary) -> None:
        for start in range(0, len(summaries), SUMMARIES_PER_MESSAGE):
            self._send(summaries[start : start + SUMMARIES_PER_MESSAGE])

    def send_dropped(self, job: str, *, has_room: bool = False) -> None:
        self._send(dropped=(job,), has_room=has_room)

    def begin_whole_sync(self, jobs: Iterable[str], *, in_pieces: bool) -> None:
        self._unlisted = deque(dict.fromkeys(jobs))
        self._per_tick = -(-len(self._unlisted) // (WHOLE_SYNC_TICKS * SUMMARIES_PER_MESSAGE))
        self._send_piece(SUMMARIES_PER_MESSAGE if in_pieces else len(self._unlisted), whole=True)

    def tick(self) -> None:
        for _ in range(self._per_tick):
            if self._unlisted:
                self._send_piece(SUMMARIES_PER_MESSAGE)

    def _send_piece(self, count: int, *, whole: bool = False) -> None:
        count = min(len(self._unlisted), count)
        summaries = (self._summary_of(self._unlisted.popleft()) for _ in range(count))
        self._send(tuple(filter(None, summaries)), whole=whole)

    def _send(
        self,
        summaries: tuple[JobSummary, ...] = (),
        dropped: tuple[str, ...] = (),
        *,
        whole: bool = False,
        has_room: bool = False,
    ) -> None:
        serial, has_more = self._sync.next_serial(), bool(self._unlisted)
        sync = JobSync(self._name, serial, summaries, dropped, whole, has_more, has_room)
        self._outbox.send_to_root(sync)


def summarize(replica: JobReplica) -> JobSummary:
    job, spec = replica.job, replica.job.spec
    return JobSummary(
        job.id,
        spec.name,
        job.user.uid,
        job.user.name,
        spec.resources.service_class,
        spec.task_count,
        job.submitted_at,
        replica.addresses,
        replica.progress,
        replica.record.promised,
        spec.command.is_watched,
        spec.retry_of,
        copy=replica.state,
        queue=_queue_key(job) if replica.is_queued else None,
        after=replica.awaited,
    )


def _queue_key(job: Job) -> QueueKey:
    """Inputs from different servers are kept apart, so that a slow server holds up no others."""
    spec, user, asked = job.spec, job.user, job.spec.resources
    count = spec.task_count if asked.together else 1
    server = server_of(spec.inputs[0]) if spec.inputs else ""
    request = user.uid, user.gids, asked.service_class, asked.places, asked.strict, asked.labels
    millicores, memory = asked.size
    return zlib.crc32(repr((request, count, server)).encode()), max(1, count * millicores), memory
