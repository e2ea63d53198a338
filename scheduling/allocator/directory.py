"""The root's list of jobs, which their holders keep it told of. It appoints their masters."""

import heapq
import math
import random
from collections import Counter
from dataclasses import dataclass, field, replace

from rackbank.scheduling import limits
from rackbank.scheduling.allocator.pool import Node, Pool
from rackbank.scheduling.directory_sync import SyncReceiver
from rackbank.scheduling.environment import (
    SchedulerClock,
)
from rackbank.scheduling.wire.jobs import Apply, Appointment, Find, Listing, Summary
from rackbank.topology.text.inputs import Failure

MASTERLESS_BEATS = 6
_SAMPLED = 32


@dataclass(slots=True)
class _Entry:
    summary: Summary
    holders: set[str] = field(default_factory=set)
    mastered_at: float = -math.inf
    appointed_at: float = -math.inf


class JobDirectory:
    def __init__(self, clock: SchedulerClock, rng: random.Random, pool: Pool) -> None:
        self._clock, self._rng, self._pool = clock, rng, pool
        self._entries: dict[str, _Entry] = {}
        self._unfinished: Counter[int] = Counter()
        self.sync = SyncReceiver()

    def on_listing(self, listing: Listing) -> None:
        holder, ids = listing.holder, (summary.id for summary in listing.summaries)
        for summary in listing.summaries:
            self._note(holder, summary)
        for job in self.sync.apply(
            holder, listing.serial, ids, listing.dropped, whole=listing.whole
        ):
            (entry := self._entries[job]).holders.discard(holder)
            if not entry.holders:
                self._count(self._entries.pop(job).summary, -1)

    def find(self, find: Find) -> tuple[Summary, ...]:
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

    def appoint(self, apply: Apply) -> Appointment:
        """One at a time, lest two spoil each other's votes. Safety rests on those alone."""
        now, entry = self._clock.now, self._entries.get(apply.job)
        granted = entry is None or now - entry.appointed_at >= self._clock.heartbeat_s
        if entry and granted:
            entry.appointed_at = now
        return Appointment(granted, self._addresses(apply.holders))

    def choose_holders(self, uid: int, avoid: tuple[str, ...]) -> dict[str, str]:
        if self._unfinished[uid] >= limits.UNFINISHED_JOBS_PER_USER_MAX:
            raise Failure(
                f"you have {self._unfinished[uid]:,} unfinished jobs, which is the limit; wait for "
                "some, or use --tasks to make one job of many"
            )
        if self._unfinished.total() >= limits.UNFINISHED_JOBS_MAX:
            raise Failure("the cluster has as many unfinished jobs as it may; try again later")
        return spread_holders(self._pool, self._rng, avoid)

    def _addresses(self, names: tuple[str, ...]) -> dict[str, str]:
        nodes = self._pool.nodes
        return {name: nodes[name].address for name in names if name in nodes}

    def _note(self, holder: str, summary: Summary) -> None:
        if (entry := self._entries.get(summary.id)) is None:
            entry = self._entries[summary.id] = _Entry(summary, mastered_at=self._clock.now)
            self._count(summary, 1)
        entry.holders.add(holder)
        known, is_master = entry.summary, summary.progress.master == holder
        if not known.progress.is_final and (
            summary.progress.is_final or (summary.epoch, is_master) > (known.epoch, False)
        ):
            self._count(known, -1)
            self._count(summary, 1)
            entry.summary = summary
            entry.mastered_at = self._clock.now if is_master else entry.mastered_at

    def _count(self, summary: Summary, change: int) -> None:
        self._unfinished[summary.uid] += 0 if summary.progress.is_final else change

    def _current(self, entry: _Entry) -> Summary:
        summary = entry.summary
        summary = replace(
            summary, holders=summary.holders | self._addresses(tuple(summary.holders))
        )
        is_mastered = (
            self._clock.now - entry.mastered_at < MASTERLESS_BEATS * self._clock.heartbeat_s
        )
        return summary if is_mastered or summary.progress.is_final else masterless(summary)


def spread_holders(pool: Pool, rng: random.Random, avoid: tuple[str, ...]) -> dict[str, str]:
    """Members with their addresses: in different racks, where there are enough."""
    nodes = pool.listing
    for count in (min(len(nodes), _SAMPLED), len(nodes)):
        sample = [n for n in rng.sample(nodes, count) if not (n.is_silent or n.name in avoid)]
        if len(sample) >= limits.COPIES:
            break
    chosen: list[Node] = []
    for _ in range(min(limits.COPIES, len(sample))):
        taken = {node.location for node in chosen}
        chosen.append(best := min(sample, key=lambda n: (not n.is_open, n.location in taken)))
        sample.remove(best)
    if not chosen:
        raise Failure("no member could store it; see that their disks have room")
    return {node.name: node.address for node in chosen}


def masterless(summary: Summary) -> Summary:
    names = ", ".join(summary.holders)
    reason = f"it has no master, and gets one once most of its holders ({names}) reach each other"
    progress = replace(summary.progress, state="waiting", running=0, reason=reason, master="")
    return replace(summary, progress=progress)
