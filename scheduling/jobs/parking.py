"""The root's choice of waiting jobs to *park*. A parked job has no master, and sends no messages.

Jobs of one user that ask for the same leases, memory aside, form a *queue*. Its head stays awake:
enough of the oldest jobs to fill the whole cluster, together with the user's other heads, and some
more. So do as many of those that ask for least memory, since they may fit where the oldest don't.
So the allocator sees all the demand that it could meet. The other jobs are parked. A user's jobs
that wait for other jobs are in a queue of their own until those have ended.

Parking only stops a master and puts off elections, so a wrong or late order loses nothing.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import Literal, NamedTuple

from rackbank.scheduling.departures import Departures
from rackbank.scheduling.environment import SchedulerClock, SchedulerOutbox
from rackbank.scheduling.jobs.directory import JobDirectory, JobEntry
from rackbank.scheduling.jobs.interning import shared
from rackbank.scheduling.jobs.orders import ParkJob

SPARE_JOBS, SPARE_JOBS_MIN = 50, 2
"""Jobs that stay awake beyond those that would fill the cluster: in all, and in each queue."""
RECENT_EXITS_MAX, RECENT_EXITS_DECAY = 200, 0.9
"""Waking takes a second or two, so a head grows by the jobs that have lately left its queue."""
ORDERS_PER_TICK = 200
"""For parking, and again for waking."""
REPAIRS_PER_TICK = 20
"""How many jobs are woken only to be given a replica."""
REPEAT_HEARTBEATS = 2

_DependencyState = Literal["unfinished", "succeeded", "failed_or_unknown"]
_QueueId = tuple[int, int, int]
"""A uid, a hash, and the millicores that a job starts with. For jobs that await others, 0 and 0."""


class _Place(NamedTuple):
    """What decides a job's turn."""

    submitted_at: float
    job: str
    memory: int
    queue: _QueueId


_Rank = tuple[float, str] | tuple[int, float, str]


@dataclass(slots=True)
class _Ranking:
    """One queue's jobs in one order, and where the head ends."""

    rank: Callable[[_Place], _Rank]
    places: list[_Place] = field(default_factory=list)
    last_awake: _Place | None = None
    """None if all are awake."""

    def is_awake(self, place: _Place) -> bool:
        return not self.last_awake or self.rank(place) <= self.rank(self.last_awake)

    def end_head_at(self, last: _Place | None) -> list[_Place]:
        """Returns the jobs that have thereby entered or left the head."""
        places, before, self.last_awake = self.places, self.last_awake, last
        start, end = sorted(
            bisect_right(places, self.rank(each), key=self.rank) if each else len(places)
            for each in (before, last)
        )
        return places[start:end]


class _Queue:
    """One queue's jobs, by age and by size."""

    def __init__(self) -> None:
        by_age = _Ranking(attrgetter("submitted_at", "job"))
        self.rankings = by_age, _Ranking(attrgetter("memory", "submitted_at", "job"))
        self.recent_exits = 0.0


@dataclass(eq=False)
class JobParking:
    """Keeps the queues, and orders replicas to park and wake jobs. `JobRepair` drives it."""

    _clock: SchedulerClock
    _outbox: SchedulerOutbox
    _departures: Departures
    _directory: JobDirectory
    _queues: dict[_QueueId, _Queue] = field(default_factory=dict)
    _places: dict[str, _Place] = field(default_factory=dict)
    _awaited: dict[str, tuple[_DependencyState, set[str]]] = field(default_factory=dict)
    """For each job that others wait for: how it stood when they were queued, and their ids."""
    _orders: dict[str, tuple[ParkJob, float]] = field(default_factory=dict)
    """Each order that has yet to take effect, and when it was last sent."""
    _sent_this_tick: Counter[str] = field(default_factory=Counter)

    def on_change(self, job: str) -> None:
        state, dependents = self._awaited.get(job, (None, ()))
        if dependents and state != self._state_of(job):
            del self._awaited[job]
            self._directory.changed.update(dict.fromkeys(sorted(dependents)))
        if (entry := self._directory.entries.get(job)) is None:
            self._orders.pop(job, None)
        before, place = self._places.get(job), self._place_of(entry) if entry else None
        if before and before != place:
            self._leave(before)
        if place and before != place:
            self._places[place.job] = place
            queue = self._queues[place.queue] = self._queues.get(place.queue) or _Queue()
            for ranking in queue.rankings:
                insort(ranking.places, place, key=ranking.rank)

    def tick(self) -> Iterator[str]:
        """Yields the jobs that have entered or left a head."""
        self._sent_this_tick.clear()
        spare = max(SPARE_JOBS_MIN, SPARE_JOBS // (len(self._queues) or 1))
        capacity = self._departures.pool.total.millicores
        per_user = Counter(uid for uid, _, millicores in self._queues if millicores)
        for (uid, _, millicores), queue in self._queues.items():
            queue.recent_exits *= RECENT_EXITS_DECAY
            count = spare + int(queue.recent_exits)
            count += math.ceil(capacity // millicores / per_user[uid]) if millicores else 0
            for ranking in queue.rankings:
                able = filter(self._can_elect, ranking.places)
                is_long = len(ranking.places) > count
                last = next(islice(able, count - 1, None), None) if is_long else None
                yield from (place.job for place in ranking.end_head_at(last))

    def review(self, entry: JobEntry, syncing: Collection[str], *, needs_master: bool) -> bool:
        """Sends the order that is due. Returns whether some replica has yet to follow it."""
        job, departures, after = entry.summary.id, self._departures, entry.after or ()
        is_behind_head = self._is_behind_head(job)
        is_parked = is_behind_head and not needs_master and self._has_sound_copies(entry, syncing)
        due = [
            name
            for name, copy in entry.copies.items()
            if copy and (copy.is_parked != is_parked or copy.awaited > len(after))
            if departures.is_up(name) and name not in syncing
        ]
        if not due:
            self._orders.pop(job, None)
            return False
        order = ParkJob(job, is_parked, entry.after)
        sent, sent_at = self._orders.get(job, (None, -math.inf))
        kind = "park" if is_parked else "repair" if is_behind_head else "wake"
        limit = REPAIRS_PER_TICK if kind == "repair" else ORDERS_PER_TICK
        is_due = order != sent or self._clock.has_passed(REPEAT_HEARTBEATS, sent_at)
        if is_due and self._sent_this_tick[kind] < limit:
            self._sent_this_tick[kind] += 1
            self._orders[job] = order, self._clock.now
            for name in due:
                self._outbox.send(departures.address(name), order)
        return True

    def _is_behind_head(self, job: str) -> bool:
        if (place := self._places.get(job)) is None or self._departures.pool.by_owner.get(job):
            return False
        return not any(each.is_awake(place) for each in self._queues[place.queue].rankings)

    def _has_sound_copies(self, entry: JobEntry, syncing: Collection[str]) -> bool:
        """Only a master can restore a lost copy, and a replica of release 0.5 would elect one."""
        up = (n for n in entry.summary.replicas if self._departures.is_up(n) and n not in syncing)
        return all((copy := entry.copies.get(name)) and copy.is_sound for name in up)

    def _can_elect(self, place: _Place) -> bool:
        """A job that has lost most of its replicas must not hold up those behind it."""
        entry = self._directory.entries.get(place.job)
        replicas = entry.summary.replicas if entry else {}
        return 2 * sum(map(self._departures.is_up, replicas)) > len(replicas)

    def _state_of(self, job: str) -> _DependencyState:
        if (entry := self._directory.entries.get(job)) is None:
            return "failed_or_unknown"
        if not entry.summary.progress.is_final:
            return "unfinished"
        return "succeeded" if entry.summary.progress.state == "succeeded" else "failed_or_unknown"

    def _place_of(self, entry: JobEntry) -> _Place | None:
        """None for a job that needs its master, if only to fail because an earlier job has."""
        summary = entry.summary
        if not summary.queue:
            return None
        states = {job: self._state_of(job) for job in entry.after or ()}
        entry.after = shared(tuple(job for job in states if states[job] != "succeeded"))
        for job in entry.after:
            self._awaited.setdefault(job, (states[job], set()))[1].add(summary.id)
        if "failed_or_unknown" in states.values():
            return None
        request, millicores, memory = (0, 0, 0) if entry.after else summary.queue
        queue = shared((summary.uid, request, millicores))
        return _Place(summary.submitted_at, summary.id, memory, queue)

    def _leave(self, place: _Place) -> None:
        queue = self._queues[place.queue]
        queue.recent_exits = min(queue.recent_exits + 1, RECENT_EXITS_MAX)
        for each in queue.rankings:
            del each.places[bisect_left(each.places, each.rank(place), key=each.rank)]
        del self._places[place.job]
        if not queue.rankings[0].places:
            del self._queues[place.queue]
