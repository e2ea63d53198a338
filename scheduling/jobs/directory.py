"""The root's directory of jobs, which it builds from what the jobs' replicas report.

The directory lists jobs for users, enforces the limits on unfinished jobs, and lets one replica at
a time campaign to be a job's master.
"""

import heapq
import math
import random
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rackbank.common.errors import Failure, listed
from rackbank.scheduling import limits
from rackbank.scheduling.allocator.pool import NodePool, spread_replicas
from rackbank.scheduling.directory_sync import SyncReceiver
from rackbank.scheduling.environment import SchedulerClock
from rackbank.scheduling.jobs import messages
from rackbank.scheduling.jobs.dependencies import waiting_for
from rackbank.scheduling.jobs.interning import shared, shared_addresses
from rackbank.scheduling.jobs.search import search_jobs

MASTERLESS_HEARTBEATS = 6
"""A job is shown as having no master once its master has been silent for this long."""
JOBS_PER_PAGE = 500


@dataclass(slots=True)
class JobEntry:
    """The latest summary of one job, and the copy of each member that reports storing the job."""

    summary: messages.JobSummary
    copies: Mapping[str, messages.ReplicaState | None] = field(default_factory=dict)
    master_seen_at: float = -math.inf
    permitted_at: float = -math.inf
    is_cancelled: bool = False
    """Whether a replica has cancelled the job provisionally."""
    dropped_by: tuple[str, ...] = ()
    """The members that have dropped the job, or declined it, for want of room."""
    after: tuple[str, ...] | None = None
    """The jobs that it waits for, less those that anyone knows to have succeeded."""
    conflicting_serial: int = -1
    """A serial under which copies list different replicas, as after a partition."""


class JobDirectory:
    """Every job that some member stores."""

    def __init__(self, clock: SchedulerClock, rng: random.Random, pool: NodePool) -> None:
        self._clock, self._rng, self._pool = clock, rng, pool
        self.entries: dict[str, JobEntry] = {}
        self.changed: OrderedDict[str, None] = OrderedDict()
        """The jobs whose copies have changed, for `JobRepair`."""
        self.running, self.waiting = Counter[str](), Counter[str]()
        """Unfinished jobs' tasks, by class."""
        self._unfinished: Counter[int] = Counter()
        self.sync = SyncReceiver()

    def on_sync(self, sync: messages.JobSync) -> None:
        replica = shared(sync.member)
        ids = [self._record(replica, summary) for summary in sync.summaries]
        at_limit = () if sync.has_room else sync.dropped
        for declined in filter(None, map(self.entries.get, at_limit)):
            if replica not in (*declined.copies, *declined.dropped_by):
                declined.dropped_by += (replica,) * declined.summary.progress.is_final
        for job in self.sync.apply(
            replica, sync.serial, ids, sync.dropped, whole=sync.whole, has_more=sync.has_more
        ):
            entry = self.entries[job]
            entry.copies = {name: copy for name, copy in entry.copies.items() if name != replica}
            if job in at_limit and entry.summary.progress.is_final:
                entry.dropped_by += (replica,) * (replica in entry.summary.replicas)
            self.changed[job] = None
            if not entry.copies:
                self._count_unfinished(self.entries.pop(job).summary, -1)

    def syncing(self) -> set[str]:
        """The live members that store jobs, and have yet to list them all."""
        nodes = (node for node in self._pool.nodes.values() if node.heartbeat.job_sync_serial)
        return {n.name for n in nodes if not (n.is_silent or self.sync.is_complete(n.name))}

    def find(self, request: messages.FindJobs) -> messages.JobsFound:
        """Finds one job, or lists jobs up to a limit: unfinished jobs first, then the latest."""
        if request.job:
            entry = self.entries.get(request.job)
            return messages.JobsFound((self._current(entry),) if entry else ())
        if request.search:
            return self._search(request, request.search)
        count = min(request.limit, JOBS_PER_PAGE) if request.is_paged else request.limit
        summaries = (entry.summary for entry in reversed(self.entries.values()))
        if request.user or request.failed:
            summaries = (each for each in summaries if request.matches(each))
        places = ((not e.progress.is_final, e.submitted_at, e.id) for e in summaries)
        if cursor := request.cursor:
            places = (place for place in places if place < cursor)
        page = heapq.nlargest(count, places)
        found = tuple(self._current(self.entries[job]) for *_, job in page)
        has_more = len(page) == count < request.limit
        return messages.JobsFound(found, cursor=page[-1] if has_more else None)

    def _search(self, request: messages.FindJobs, search: messages.JobSearch) -> messages.JobsFound:
        """A running job that has lost its master is searched as it is shown, which is waiting."""
        jobs = (
            self._current(each) if each.summary.progress.state == "running" else each.summary
            for each in self.entries.values()
            if request.matches(each.summary)
        )
        page, total = search_jobs(jobs, search)
        found = tuple(self._current(self.entries[each.id]) for each in page)
        return messages.JobsFound(found, total=total)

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

    def _record(self, replica: str, summary: messages.JobSummary) -> str:
        """Returns the job's id, as the one string that the directory keeps."""
        entry = self.entries.get(summary.id)
        job = entry.summary.id if entry else summary.id
        if entry is None:
            entry = JobEntry(_compact(summary, job), master_seen_at=self._clock.now)
            self.entries[job] = entry
            self._count_unfinished(summary, 1)
        if entry.copies.get(replica, False) != summary.copy:
            entry.copies = shared_addresses({**entry.copies, replica: summary.copy})
            self.changed[job] = None
            entry.dropped_by = tuple(name for name in entry.dropped_by if name != replica)
        if summary.queue and entry.after != summary.after:
            awaited = set(summary.after if entry.after is None else entry.after)
            entry.after = shared(tuple(each for each in summary.after if each in awaited))
        known, is_master = entry.summary, summary.progress.master == replica
        entry.is_cancelled |= _is_provisional(summary) and summary.progress.state == "cancelled"
        is_same_serial = summary.copy and known.copy and summary.copy.serial == known.copy.serial
        if summary.copy and is_same_serial and summary.replicas.keys() != known.replicas.keys():
            entry.conflicting_serial = summary.copy.serial
        if _supersedes(summary, known, is_master=is_master):
            if summary != known:
                self._count_unfinished(known, -1)
                self._count_unfinished(summary, 1)
                entry.summary = _compact(summary, job)
            if summary.queue != known.queue or summary.progress.is_final:
                self.changed[job] = None
            entry.master_seen_at = self._clock.now if is_master else entry.master_seen_at
        return job

    def _count_unfinished(self, summary: messages.JobSummary, change: int) -> None:
        if not (done := summary.progress).is_final:
            waiting = max(0, summary.tasks - done.succeeded - done.failed - done.running)
            self._unfinished[summary.uid] += change
            self.running[summary.service_class] += change * done.running
            self.waiting[summary.service_class] += change * waiting

    def _current(self, entry: JobEntry) -> messages.JobSummary:
        replicas = entry.summary.replicas
        summary = replace(entry.summary, replicas=replicas | self._addresses(tuple(replicas)))
        silence_s = self._clock.now - entry.master_seen_at
        has_master = silence_s < MASTERLESS_HEARTBEATS * self._clock.heartbeat_s
        parked = (name for name, copy in entry.copies.items() if copy and copy.is_parked)
        is_parked = 2 * sum(map(self._is_heard, parked)) > len(replicas)
        if (has_master and not (is_parked and summary.queue)) or summary.progress.is_final:
            return summary
        summary = replace(summary, after=entry.after or ())
        return without_master(summary, is_parked=is_parked, reason=self._waiting_reason(entry))

    def _waiting_reason(self, entry: JobEntry) -> str:
        """Which silent replicas keep a job from having a master, and the remedy; or ""."""
        job, replicas = entry.summary.id, entry.summary.replicas
        silent = [name for name in replicas if not self._is_heard(name)]
        damaged = [
            name
            for name in replicas
            if name not in silent and (name in entry.copies or self.sync.is_complete(name))
            if name not in entry.copies or ((copy := entry.copies[name]) and not copy.is_sound)
        ]
        if not silent or 2 * len(silent + damaged) < len(replicas):
            return ""
        why = "most of its replicas must reach each other"
        if damaged:
            why = f"its copy on {listed(damaged)} is damaged or missing, and may lack results"
        return (
            f"it has no master, and waits for {listed(silent)}, as {why}; to stop waiting, run "
            f"`rackbank cancel {job}`, and then `rackbank retry {job}` for the tasks that are left"
        )

    def _is_heard(self, name: str) -> bool:
        return name in self._pool.nodes and not self._pool.nodes[name].is_silent


def _compact(summary: messages.JobSummary, job: str) -> messages.JobSummary:
    """An equal summary, which takes less memory if its job may wait in a long queue."""
    if not summary.queue:
        return summary
    names = "uid", "user", "service_class", "progress", "copy", "queue", "after"
    parts = {name: shared(getattr(summary, name)) for name in names}
    return replace(summary, id=job, replicas=shared_addresses(summary.replicas), **parts)


def _is_provisional(summary: messages.JobSummary) -> bool:
    return bool(summary.copy and summary.copy.is_provisional)


def _may_have_failed_alone(summary: messages.JobSummary) -> bool:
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
        return not _may_have_failed_alone(new) or new_serial >= known_serial
    if known.progress.is_final:
        is_wrong = _may_have_failed_alone(known) and new_serial > known_serial
        return is_wrong or (_is_provisional(known) and is_master)
    return (is_master and new.epoch >= known.epoch) or (new.epoch, new_serial) > (
        known.epoch,
        known_serial,
    )


def without_master(
    summary: messages.JobSummary, *, is_parked: bool, reason: str = ""
) -> messages.JobSummary:
    needs = f"most of its replicas ({', '.join(summary.replicas)}) reach each other"
    reason = reason or f"it has no master, and gets one once {needs}"
    if is_parked:
        reason = "it waits behind its user's earlier jobs, which ask for the same CPUs"
        reason = waiting_for(summary.after) if summary.after else reason
    progress = replace(summary.progress, state="waiting", running=0, reason=reason, master="")
    return replace(summary, progress=progress)
