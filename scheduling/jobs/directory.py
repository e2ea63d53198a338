"""The root's list of jobs, which their holders keep it told of. It appoints their masters."""

import heapq
import math
import random
from collections import Counter
from dataclasses import dataclass, field, replace

from rackbank.common.errors import Failure
from rackbank.scheduling import limits
from rackbank.scheduling.allocator.node_selection import spread_replicas
from rackbank.scheduling.allocator.pool import NodePool
from rackbank.scheduling.directory_sync import SyncReceiver
from rackbank.scheduling.environment import SchedulerClock
from rackbank.scheduling.jobs.messages import (
    ElectionPermit,
    FindJobs,
    JobSummary,
    JobSync,
    RequestElection,
)

MASTERLESS_HEARTBEATS = 6


@dataclass(slots=True)
class _JobEntry:
    summary: JobSummary
    replicas: set[str] = field(default_factory=set)
    mastered_at: float = -math.inf
    appointed_at: float = -math.inf


class JobDirectory:
    def __init__(self, clock: SchedulerClock, rng: random.Random, pool: NodePool) -> None:
        self._clock, self._rng, self._pool = clock, rng, pool
        self._entries: dict[str, _JobEntry] = {}
        self._unfinished: Counter[int] = Counter()
        self.sync = SyncReceiver()

    def on_sync(self, listing: JobSync) -> None:
        holder, ids = listing.member, (summary.id for summary in listing.summaries)
        for summary in listing.summaries:
            self._note(holder, summary)
        for job in self.sync.apply(
            holder, listing.serial, ids, listing.dropped, whole=listing.whole
        ):
            (entry := self._entries[job]).replicas.discard(holder)
            if not entry.replicas:
                self._count(self._entries.pop(job).summary, -1)

    def find(self, find: FindJobs) -> tuple[JobSummary, ...]:
        """Those that haven't finished come before the limit, then the latest."""
        if find.job:
            entries = [self._entries[find.job]] if find.job in self._entries else []
        else:
            entries = heapq.nlargest(
                find.limit,
                self._entries.values(),
                key=lambda each: (not each.summary.progress.is_final, each.summary.submitted_at),
            )
        return tuple(map(self._current, entries))

    def permit_election(self, apply: RequestElection) -> ElectionPermit:
        """One at a time, lest two spoil each other's votes. Safety rests on those alone."""
        now, entry = self._clock.now, self._entries.get(apply.job)
        granted = entry is None or now - entry.appointed_at >= self._clock.heartbeat_s
        if entry and granted:
            entry.appointed_at = now
        return ElectionPermit(granted, self._addresses(apply.replicas))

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

    def _note(self, holder: str, summary: JobSummary) -> None:
        if (entry := self._entries.get(summary.id)) is None:
            entry = self._entries[summary.id] = _JobEntry(summary, mastered_at=self._clock.now)
            self._count(summary, 1)
        entry.replicas.add(holder)
        known, is_master = entry.summary, summary.progress.master == holder
        if not known.progress.is_final and (
            summary.progress.is_final or (summary.epoch, is_master) > (known.epoch, False)
        ):
            self._count(known, -1)
            self._count(summary, 1)
            entry.summary = summary
            entry.mastered_at = self._clock.now if is_master else entry.mastered_at

    def _count(self, summary: JobSummary, change: int) -> None:
        self._unfinished[summary.uid] += 0 if summary.progress.is_final else change

    def _current(self, entry: _JobEntry) -> JobSummary:
        summary = entry.summary
        summary = replace(
            summary, replicas=summary.replicas | self._addresses(tuple(summary.replicas))
        )
        is_mastered = (
            self._clock.now - entry.mastered_at < MASTERLESS_HEARTBEATS * self._clock.heartbeat_s
        )
        return summary if is_mastered or summary.progress.is_final else without_master(summary)


def without_master(summary: JobSummary) -> JobSummary:
    names = ", ".join(summary.replicas)
    reason = f"it has no master, and gets one once most of its holders ({names}) reach each other"
    progress = replace(summary.progress, state="waiting", running=0, reason=reason, master="")
    return replace(summary, progress=progress)
