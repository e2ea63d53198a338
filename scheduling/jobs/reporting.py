"""A member's syncs to the root's directory of jobs. `directory_sync.py` has the protocol."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from rackbank.scheduling.directory_sync import SyncSender
from rackbank.scheduling.environment import SchedulerOutbox
from rackbank.scheduling.jobs.messages import JobSummary, JobSync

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

    def send_dropped(self, job: str) -> None:
        self._send(dropped=(job,))

    def begin_whole_sync(self, jobs: Iterable[str]) -> None:
        self._unlisted = deque(dict.fromkeys(jobs))
        self._per_tick = -(-len(self._unlisted) // (WHOLE_SYNC_TICKS * SUMMARIES_PER_MESSAGE))
        self._send_piece(whole=True)

    def tick(self) -> None:
        for _ in range(self._per_tick):
            if self._unlisted:
                self._send_piece()

    def _send_piece(self, *, whole: bool = False) -> None:
        count = min(len(self._unlisted), SUMMARIES_PER_MESSAGE)
        summaries = (self._summary_of(self._unlisted.popleft()) for _ in range(count))
        self._send(tuple(filter(None, summaries)), whole=whole)

    def _send(
        self,
        summaries: tuple[JobSummary, ...] = (),
        dropped: tuple[str, ...] = (),
        *,
        whole: bool = False,
    ) -> None:
        serial, has_more = self._sync.next_serial(), bool(self._unlisted)
        self._outbox.send_to_root(JobSync(self._name, serial, summaries, dropped, whole, has_more))
