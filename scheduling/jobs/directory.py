"""The root's directory of jobs, which it builds from what the jobs' replicas report.

The directory lists jobs for users, enforces the limits on unfinished jobs, and lets one replica at
a time campaign to be a job's master.
"""

import heapq
import math
import random
from collections import Counter
from dataclasses import dataclass, field, replace

from rackbank.common.errors import Failure
from rackbank.scheduling import limits
from rackbank.scheduling.allocator.pool import NodePool, spread_replicas
from rackbank.scheduling.directory_sync import SyncReceiver
from rackbank.scheduling.environment import SchedulerClock
from rackbank.scheduling.jobs import messages

MASTERLESS_HEARTBEATS = 6
"""A job is shown as having no master once its master has been silent for this long."""


@dataclass(slots=True)
class _JobEntry:
    """The latest summary of one job, and the members that report storing the job."""

    summary: messages.JobSummary
    replicas: set[str] = field(default_factory=set)
    master_seen_at: float = -math.inf
    permitted_at: float = -math.inf


class JobDirectory:
    """Every job that some member stores."""

    def __init__(self, clock: SchedulerClock, rng: random.Random, pool: NodePool) -> None:
        self._clock, self._rng, self._pool = clock, rng, pool
        self._entries: dict[str, _JobEntry] = {}
        self._unfinished: Counter[int] = Counter()
        self.sync = SyncReceiver()

    def on_sync(self, sync: messages.JobSync) -> None:
        replica, ids = sync.member, (summary.id for summary in sync.summaries)
        for summary in sync.summaries:
            self._record(replica, summary)
        for job in self.sync.apply(replica, sync.serial, ids, sync.dropped, whole=sync.whole):
            (entry := self._entries[job]).replicas.discard(replica)
            if not entry.replicas:
                self._count_unfinished(self._entries.pop(job).summary, -1)

    def find(self, request: messages.FindJobs) -> tuple[messages.JobSummary, ...]:
        """Finds one job, or lists jobs up to a limit: unfinished jobs first, then the latest."""
        if request.job:
            entries = [self._entries[request.job]] if request.job in self._entries else []
        else:
            entries = heapq.nlargest(
                request.limit,
                self._entries.values(),
                key=lambda each: (not each.summary.progress.is_final, each.summary.submitted_at),
            )
        return tuple(map(self._current, entries))

    def permit_election(self, request: messages.RequestElection) -> messages.ElectionPermit:
        """Permits one candidate at a time, to avoid split votes. Safety doesn't depend on this."""
        now, entry = self._clock.now, self._entries.get(request.job)
        granted = entry is None or now - entry.permitted_at >= self._clock.heartbeat_s
        if entry and granted:
            entry.permitted_at = now
        return messages.ElectionPermit(granted, self._addresses(request.replicas))

    def choose_replicas(self, uid: int, avoid: tuple[str, ...]) -> dict[str, str]:
        if self._unfinished[uid] >= limits.UNFINISHED_JOBS_PER_USER_MAX:
            raise Failure(
                f"you have {self._unfinished[uid]:,} unfinished jobs, which is the limit; wait for "
                "some, or use --tasks to make one job of many"
            )
        if self._unfinished.total() >= limits.UNFINISHED_JOBS_MAX:
            raise Failure("the cluster has as many unfinished jobs as it may; try again later")
        return spread_replicas(self._pool, self._rng, avoid)

    def _addresses(self, names: tuple[str, ...]) -> dict[str, str]:
        nodes = self._pool.nodes
        return {name: nodes[name].address for name in names if name in nodes}

    def _record(self, replica: str, summary: messages.JobSummary) -> None:
        if (entry := self._entries.get(summary.id)) is None:
            entry = self._entries[summary.id] = _JobEntry(summary, master_seen_at=self._clock.now)
            self._count_unfinished(summary, 1)
        entry.replicas.add(replica)
        known, is_master = entry.summary, summary.progress.master == replica
        if not known.progress.is_final and (
            summary.progress.is_final or (summary.epoch, is_master) > (known.epoch, False)
        ):
            self._count_unfinished(known, -1)
            self._count_unfinished(summary, 1)
            entry.summary = summary
            entry.master_seen_at = self._clock.now if is_master else entry.master_seen_at

    def _count_unfinished(self, summary: messages.JobSummary, change: int) -> None:
        self._unfinished[summary.uid] += 0 if summary.progress.is_final else change

    def _current(self, entry: _JobEntry) -> messages.JobSummary:
        replicas = entry.summary.replicas
        summary = replace(entry.summary, replicas=replicas | self._addresses(tuple(replicas)))
        silence_s = self._clock.now - entry.master_seen_at
        has_master = silence_s < MASTERLESS_HEARTBEATS * self._clock.heartbeat_s
        return summary if has_master or summary.progress.is_final else without_master(summary)


def without_master(summary: messages.JobSummary) -> messages.JobSummary:
    names = ", ".join(summary.replicas)
    reason = f"it has no master, and gets one once most of its replicas ({names}) reach each other"
    progress = replace(summary.progress, state="waiting", running=0, reason=reason, master="")
    return replace(summary, progress=progress)
