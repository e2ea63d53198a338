"""Waits for the jobs that a job must run after, by asking the root how they stand."""

from collections import deque
from collections.abc import Callable, Collection

from rackbank.common.errors import listed
from rackbank.common.rpc import Coroutine
from rackbank.scheduling.environment import MemberView, SchedulerClock
from rackbank.scheduling.jobs.journal import JobNote, UpdatesReceived, encode
from rackbank.scheduling.jobs.messages import FindJobs, JobsFound
from rackbank.scheduling.rpc import Call, Wait

POLL_HEARTBEATS_MAX = 4.0
"""The time between questions grows to this, so that long chains of jobs cost the root little."""
UNKNOWN_S = 3600.0
"""A new root doesn't know a job whose replicas are all down, so they get this long to return."""
MARKER = "after"
"""In place of a lease's id, marks the journal's entry that says how the dependencies ended."""
SUCCESS_BYTES = len(encode(UpdatesReceived(MARKER, "", 0, ())))
"""The size of that entry if they all succeeded. No other entry has this size."""


def waiting_for(jobs: Collection[str]) -> str:
    return f"it waits for job{'s' * (len(jobs) > 1)} {listed(sorted(jobs))} to succeed"


def failure_in(entry: UpdatesReceived) -> str:
    return next((item.text for item in entry.items if isinstance(item, JobNote)), "")


class Dependencies:
    """The jobs that must still succeed before one job may start."""

    def __init__(
        self, clock: SchedulerClock, member: MemberView, awaited: Callable[[], Collection[str]]
    ) -> None:
        """`awaited` gives the jobs, less those that the root has said have succeeded."""
        self._clock, self._member, self._awaited = clock, member, awaited
        self._pending = deque(awaited())
        self._unknown_since: dict[str, float] = {}

    @property
    def reason(self) -> str:
        return waiting_for(self._pending)

    def wait(self, is_wanted: Callable[[], bool]) -> Coroutine[UpdatesReceived | None]:
        """Returns the journal's entry for the outcome, once it is known."""
        failure = yield from self._poll(is_wanted)
        notes = (JobNote(failure),) if failure else ()
        node = self._member.name if failure else ""
        return UpdatesReceived(MARKER, node, 0, notes) if is_wanted() else None

    def _poll(self, is_wanted: Callable[[], bool]) -> Coroutine[str]:
        """Returns "" once all have succeeded, or why one of them never will."""
        clock, pending, heartbeats = self._clock, self._pending, 0.25
        while pending and is_wanted():
            reply = yield Call(self._member.root, FindJobs(job := pending[0]))
            if job not in self._awaited():
                pending.popleft()
                continue
            if isinstance(reply, JobsFound) and reply.summaries:
                self._unknown_since.pop(job, None)
                if (progress := reply.summaries[0].progress).state == "succeeded":
                    pending.popleft()
                    continue
                if progress.is_final:
                    end = "failed" if progress.state == "failed" else "was cancelled"
                    return f"it didn't run, as job {job} {end}"
            elif isinstance(reply, JobsFound):
                unknown_s = clock.now - self._unknown_since.setdefault(job, clock.now)
                if unknown_s > UNKNOWN_S:
                    return f"it didn't run, as no member knows how job {job} ended"
            pending.rotate(-1)
            heartbeats = min(1.1 * heartbeats, POLL_HEARTBEATS_MAX)
            yield Wait(heartbeats / len(pending))
        return ""
