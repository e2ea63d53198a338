"""The root's choice of waiting jobs to *park*. A parked job has no master, and sends no messages.

Jobs of one user that ask for the same leases start in the order of their submission, so they form a
*queue*. Its head stays awake: enough jobs to fill the whole cluster, and some more. So the
allocator sees all the demand that it could meet. The jobs behind the head are parked.

Parking only stops a master and puts off elections, so a wrong or late order loses nothing.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from rackbank.scheduling.departures import Departures
from rackbank.scheduling.environment import SchedulerClock, SchedulerOutbox
from rackbank.scheduling.jobs.directory import JobDirectory, JobEntry
from rackbank.scheduling.jobs.messages import ParkJob, QueueKey

SPARE_JOBS, SPARE_JOBS_MIN = 100, 8
"""Jobs that stay awake beyond those that would fill the cluster: in all, and in each queue."""
PARKED_PER_TICK = 500
REPEAT_HEARTBEATS = 2

_Place = tuple[float, str]
"""A job's time of submission, and its id."""
_END: _Place = math.inf, ""


@dataclass(slots=True)
class _Queue:
    """The places of one queue's jobs, in order."""

    places: list[_Place] = field(default_factory=list)
    last_awake: _Place = _END


@dataclass(eq=False)
class JobParking:
    """Keeps the queues, and orders replicas to park and wake jobs. `JobRepair` drives it."""

    _clock: SchedulerClock
    _outbox: SchedulerOutbox
    _departures: Departures
    _directory: JobDirectory
    _queues: dict[QueueKey, _Queue] = field(default_factory=dict)
    _queued: dict[str, tuple[QueueKey, _Place]] = field(default_factory=dict)
    _orders: dict[str, tuple[ParkJob, float]] = field(default_factory=dict)
    """Each order that has yet to take effect, and when it was last sent."""
    _parked_this_tick: int = 0

    def tick(self, changed: Iterable[str]) -> None:
        """Takes in changes to jobs, and has the jobs that enter or leave a head reviewed."""
        self._parked_this_tick = 0
        for job in changed:
            self._requeue(job)
        spare = max(SPARE_JOBS_MIN, SPARE_JOBS // (len(self._queues) or 1))
        for key, queue in self._queues.items():
            places, last = queue.places, _END
            if len(places) > (count := spare + self._departures.pool.total.millicores // key[1]):
                last = next(islice(filter(self._can_elect, places), count - 1, None), _END)
            if last != queue.last_awake:
                start, end = sorted(bisect_right(places, each) for each in (last, queue.last_awake))
                self._directory.to_review.update({job: None for _, job in places[start:end]})
                queue.last_awake = last

    def review(self, entry: JobEntry, *, needs_master: bool) -> bool:
        """Sends the order that is due. Returns whether some replica has yet to follow it."""
        summary, departures = entry.summary, self._departures
        order = ParkJob(summary.id, not needs_master and self._should_park(entry))
        due = [
            name
            for name, copy in entry.copies.items()
            if copy and copy.is_parked != order.is_parked
            if departures.is_up(name)
        ]
        if not due:
            self._orders.pop(summary.id, None)
            return False
        sent, sent_at = self._orders.get(summary.id, (None, -math.inf))
        is_due = order != sent or self._clock.has_passed(REPEAT_HEARTBEATS, sent_at)
        if is_due and not (order.is_parked and self._parked_this_tick >= PARKED_PER_TICK):
            self._parked_this_tick += order.is_parked
            self._orders[summary.id] = order, self._clock.now
            for name in due:
                self._outbox.send(departures.address(name), order)
        return True

    def _should_park(self, entry: JobEntry) -> bool:
        job, copies = entry.summary.id, entry.copies
        if job not in self._queued or self._departures.pool.by_owner.get(job):
            return False
        key, place = self._queued[job]
        # Only a master can restore a lost copy, and a replica of release 0.5 would elect one.
        up = filter(self._departures.is_up, entry.summary.replicas)
        is_whole = all((copy := copies.get(name)) and copy.is_sound for name in up)
        return is_whole and place > self._queues[key].last_awake

    def _can_elect(self, place: _Place) -> bool:
        """A job that has lost most of its replicas must not hold up those behind it."""
        entry = self._directory.entries.get(place[1])
        replicas = entry.summary.replicas if entry else {}
        return 2 * sum(map(self._departures.is_up, replicas)) > len(replicas)

    def _requeue(self, job: str) -> None:
        entry, now = self._directory.entries.get(job), None
        if entry is None:
            self._orders.pop(job, None)
        elif entry.summary.queue:
            now = entry.summary.queue, (entry.summary.submitted_at, job)
        if (before := self._queued.get(job)) == now:
            return
        if before:
            places = self._queues[before[0]].places
            del places[bisect_left(places, before[1])], self._queued[job]
            if not places:
                del self._queues[before[0]]
        if now:
            insort(self._queues.setdefault(now[0], _Queue()).places, now[1])
            self._queued[job] = now
