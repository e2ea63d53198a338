"""The root's directory of jobs, which it builds from what the jobs' replicas report.

The directory lists jobs for users, enforces the limits on unfinished jobs, and lets one replica at
a time campaign to be a job's master.
"""

import heapq
import math
import random
from collections import Counter, OrderedDict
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
class JobEntry:
    """The latest summary of one job, and the copy of each member that reports storing the job."""

    summary: messages.JobSummary
    copies: dict[str, messages.ReplicaState | None] = field(default_factory=dict)
    master_seen_at: float = -math.inf
    permitted_at: float = -math.inf
    is_cancelled: bool = False
    """Whether a replica has cancelled the job provisionally."""
    dropped_by: tuple[str, ...] = ()
    """The members that have dropped the job, or declined it, for want of room."""


class JobDirectory:
    """Every job that some member stores."""

    def __init__(self, clock: SchedulerClock, rng: random.Random, pool: NodePool) -> None:
        self._clock, self._rng, self._pool = clock, rng, pool
        self.entries: dict[str, JobEntry] = {}
        self.to_review: OrderedDict[str, None] = OrderedDict()
        """The jobs whose copies have changed, for `JobRepair`."""
        self._unfinished: Counter[int] = Counter()
        self.sync = SyncReceiver()

    def on_sync(self, sync: messages.JobSync) -> None:
        replica, ids = sync.member, (summary.id for summary in sync.summaries)
        for summary in sync.summaries:
            self._record(replica, summary)
        for declined in filter(None, map(self.entries.get, sync.dropped)):
            if replica not in (*declined.copies, *declined.dropped_by):
                declined.dropped_by += (replica,) * declined.summary.progress.is_final
        for job in self.sync.apply(replica, sync.serial, ids, sync.dropped, whole=sync.whole):
            del (entry := self.entries[job]).copies[replica]
            if not sync.whole and entry.summary.progress.is_final:
                entry.dropped_by += (replica,) * (replica in entry.summary.replicas)
            self.to_review[job] = None
            if not entry.copies:
                self._count_unfinished(self.entries.pop(job).summary, -1)

    def find(self, request: messages.FindJobs) -> tuple[messages.JobSummary, ...]:
        """Finds one job, or lists jobs up to a limit: unfinished jobs first, then the latest."""
        if request.job:
            entries = [self.entries[request.job]] if request.job in self.entries else []
        else:
            entries = heapq.nlargest(
                request.limit,
                (each for each in self.entries.values() if request.matches(each.summary)),
                key=lambda each: (not each.summary.progress.is_final, each.summary.submitted_at),
            )
        return tuple(map(self._current, entries))

    def unfinished(self) -> list[messages.JobSummary]:
        return [e.summary for e in self.entries.values() if not e.summary.progress.is_final]

    def permit_election(self, request: messages.RequestElection) -> messages.ElectionPermit:
        """Permits one candidate at a time, to avoid split votes. Safety doesn't depend on this."""
        now, entry = self._clock.now, self.entries.get(request.job)
        granted = entry is None or now - entry.permitted_at >= self._clock.heartbeat_s
        if entry and request.candidate not in entry.summary.replicas:
            granted = False  # It has been replaced.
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
        if (entry := self.entries.get(summary.id)) is None:
            entry = self.entries[summary.id] = JobEntry(summary, master_seen_at=self._clock.now)
            self._count_unfinished(summary, 1)
        if entry.copies.get(replica, False) != summary.copy:
            entry.copies[replica], self.to_review[summary.id] = summary.copy, None
            entry.dropped_by = tuple(name for name in entry.dropped_by if name != replica)
        known, is_master = entry.summary, summary.progress.master == replica
        entry.is_cancelled |= _is_provisional(summary) and summary.progress.state == "cancelled"
        if _supersedes(summary, known, is_master=is_master):
            self._count_unfinished(known, -1)
            self._count_unfinished(summary, 1)
            entry.summary = summary
            if summary.queue != known.queue:
                self.to_review[summary.id] = None
            entry.master_seen_at = self._clock.now if is_master else entry.master_seen_at

    def _count_unfinished(self, summary: messages.JobSummary, change: int) -> None:
        self._unfinished[summary.uid] += 0 if summary.progress.is_final else change

    def _current(self, entry: JobEntry) -> messages.JobSummary:
        replicas = entry.summary.replicas
        summary = replace(entry.summary, replicas=replicas | self._addresses(tuple(replicas)))
        silence_s = self._clock.now - entry.master_seen_at
        has_master = silence_s < MASTERLESS_HEARTBEATS * self._clock.heartbeat_s
        parked = (name for name, copy in entry.copies.items() if copy and copy.is_parked)
        is_parked = 2 * sum(map(self._is_heard, parked)) > len(replicas)
        if (has_master and not (is_parked and summary.queue)) or summary.progress.is_final:
            return summary
        return without_master(summary, is_parked=is_parked)

    def _is_heard(self, name: str) -> bool:
        return name in self._pool.nodes and not self._pool.nodes[name].is_silent


def _is_provisional(summary: messages.JobSummary) -> bool:
    return bool(summary.copy and summary.copy.is_provisional)


def _may_be_guess(summary: messages.JobSummary) -> bool:
    """Whether one replica may have failed the job alone. Release 0.5 doesn't say if it did."""
    return summary.progress.state == "failed" and (not summary.copy or summary.copy.is_provisional)


def _supersedes(new: messages.JobSummary, known: messages.JobSummary, *, is_master: bool) -> bool:
    """Whether a replica's summary says more than the one that the directory has."""
    new_serial, known_serial = (each.copy.serial if each.copy else 0 for each in (new, known))
    if new.progress.is_final and known.progress.is_final:
        if _is_provisional(new) != _is_provisional(known):
            return _is_provisional(known)
        is_better = bool(new.copy and known.copy and new.copy.rank > known.copy.rank)
        return (new_serial, is_better) > (known_serial, False)
    # A replica that was replaced long ago finds the others gone, and wrongly fails the job.
    if new.progress.is_final:
        return not _may_be_guess(new) or new_serial >= known_serial
    if known.progress.is_final:
        is_wrong = _may_be_guess(known) and new_serial > known_serial
        return is_wrong or (_is_provisional(known) and is_master)
    return (is_master and new.epoch >= known.epoch) or (new.epoch, new_serial) > (
        known.epoch,
        known_serial,
    )


def without_master(summary: messages.JobSummary, *, is_parked: bool) -> messages.JobSummary:
    names = ", ".join(summary.replicas)
    reason = f"it has no master, and gets one once most of its replicas ({names}) reach each other"
    if is_parked:
        reason = "it waits behind its user's earlier jobs, which ask for the same"
    progress = replace(summary.progress, state="waiting", running=0, reason=reason, master="")
    return replace(summary, progress=progress)
