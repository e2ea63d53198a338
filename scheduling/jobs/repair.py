"""The root's upkeep of jobs' replicas: it has lost, damaged and outdated copies made again.

The root only gives orders, and repeats them until the members' syncs show them done. An unfinished
job's master changes its replicas (`replication.py`). A finished job never changes, so any member
can copy it from another (`finished.py`).
"""

from collections import OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from rackbank.hierarchy.wire.messages import COUNT_MAX
from rackbank.scheduling.departures import Backoff, Departures
from rackbank.scheduling.environment import SchedulerClock, SchedulerOutbox
from rackbank.scheduling.jobs import messages
from rackbank.scheduling.jobs.directory import JobDirectory, JobEntry
from rackbank.scheduling.jobs.orders import (
    CopyJob,
    DropJob,
    ReplaceReplica,
    StopJob,
    UndoReplacement,
)
from rackbank.scheduling.jobs.parking import JobParking
from rackbank.scheduling.leases.messages import ReleaseLease
from rackbank.scheduling.limits import REPLICAS
from rackbank.scheduling.links import LinkMessage

CHANGES_PER_TICK, REVIEWED_PER_TICK = 3000, 1000
TRIES_PER_MEMBER = 6
"""After this many orders that came to nothing, another member is chosen."""

_Orders = list[tuple[str, LinkMessage]] | None
"""Messages, each with a member's name. None means that nothing can or need be done."""


@dataclass(eq=False)
class JobRepair:
    """Reviews the directory's jobs, a bounded number at a time, and orders their repair."""

    _clock: SchedulerClock
    _outbox: SchedulerOutbox
    _departures: Departures
    _directory: JobDirectory
    _backoffs: dict[str, Backoff] = field(default_factory=dict)
    _due: OrderedDict[str, None] = field(default_factory=OrderedDict)
    """The jobs to review. Those that have just changed come first."""
    _syncing: set[str] = field(default_factory=set)
    _changes: int = 0
    _reviews: int = 0

    def __post_init__(self) -> None:
        self._parking = JobParking(self._clock, self._outbox, self._departures, self._directory)

    def take_changes(self) -> None:
        """Runs on every tick, so that a new root has no long queue to take in at once."""
        changed = self._directory.changed
        for _ in range(CHANGES_PER_TICK):
            if not changed:
                break
            self._parking.on_change(job := changed.popitem(last=False)[0])
            self._review_first(job)
        for job in self._parking.tick():
            self._review_first(job)

    def tick(self) -> None:
        entries, due = self._directory.entries, self._due
        before, self._syncing = self._syncing, self._directory.syncing()
        if has_changed := self._changes != self._departures.changes:
            self._changes, self._backoffs = self._departures.changes, {}
        is_time, self._reviews = self._reviews != self._departures.reviews, self._departures.reviews
        has_others = len(self._departures.pool.nodes) > 1
        if (is_time and (has_changed or has_others)) or before - self._syncing:
            due.update(dict.fromkeys(entries))
        for job in [due.popitem(last=False)[0] for _ in range(min(len(due), REVIEWED_PER_TICK))]:
            if (entry := entries.get(job)) is None:
                self._backoffs.pop(job, None)
                continue
            # A member that is still listing its jobs would seem to have lost them.
            is_repairing = self._syncing.isdisjoint(entry.summary.replicas) and self._review(entry)
            is_parked = any(copy and copy.is_parked for copy in entry.copies.values())
            is_unsettled = self._parking.review(entry, self._syncing, needs_master=is_repairing)
            if not is_repairing or (is_parked and is_unsettled):  # No master could have obeyed.
                self._backoffs.pop(job, None)
            if is_repairing or is_unsettled:
                due[job] = None

    def unsettled(self, names: Collection[str]) -> int:
        """How many of these members' jobs are still being given other replicas."""
        return sum(
            self._review(entry) and self._lacks_copies(entry) for entry in self._naming(names)
        )

    def stranded(self, names: Collection[str]) -> list[str]:
        """Those of these members' unfinished jobs that have lost most of their replicas."""
        return [
            entry.summary.id
            for entry in self._naming(names)
            if not entry.summary.progress.is_final and len(replicas := entry.summary.replicas) > 1
            if 2 * sum(map(self._departures.is_forgotten, replicas)) >= len(replicas)
            if not self._may_go_on_alone(entry)
        ]

    def only_on(self, names: Collection[str]) -> list[str]:
        """The jobs of which only these members have a sound copy, and not because of a limit."""
        found = []
        for entry in self._naming(names):
            sound = [name for name, copy in entry.copies.items() if not copy or copy.is_sound]
            if sound and not entry.dropped_by and all(name in names for name in sound):
                found.append(entry.summary.id)
        return found

    def _review_first(self, job: str) -> None:
        self._due[job] = None
        self._due.move_to_end(job, last=False)

    def _naming(self, names: Collection[str]) -> Iterator[JobEntry]:
        wanted, entries = set(names), self._directory.entries.values()
        return (each for each in entries if not wanted.isdisjoint(each.summary.replicas))

    def _may_go_on_alone(self, entry: JobEntry) -> bool:
        """Whether one of two replicas is forgotten, and can't be going on alone elsewhere."""
        departures, replicas = self._departures, entry.summary.replicas
        if len(replicas) != 2 or sum(map(departures.is_forgotten, replicas)) != 1:
            return False
        survivor, lost = sorted(replicas, key=departures.is_forgotten)
        copy = entry.copies.get(survivor)
        return departures.is_stopped(lost) or bool(copy and copy.was_master)

    def _may_elect_master(self, running: list[str], replicas: Collection[str]) -> bool:
        """A replaced replica can't, unless another copy that hasn't ended may vote for it."""
        is_alone = len(running) == 1 and all(map(self._departures.is_up, replicas))
        return bool(running) and not (is_alone and running[0] not in replicas)

    def _lacks_copies(self, entry: JobEntry) -> bool:
        """False for a finished job that is only being offered to members that may lack room."""
        if not entry.summary.progress.is_final:
            return True
        is_short = len(entry.summary.replicas) < REPLICAS or bool(self._leaving(entry))
        return is_short and len(entry.dropped_by) <= REPLICAS

    def _leaving(self, entry: JobEntry) -> list[str]:
        """The replicas of a finished job to replace. One that has dropped it doesn't stay."""
        replicas = entry.summary.replicas
        needed = 1 + sum(map(self._departures.is_staying, replicas.keys() & entry.dropped_by))
        return self._departures.leaving(replicas, needed)

    def _review(self, entry: JobEntry) -> bool:
        """Sends the orders that are due. Returns whether a repair is under way."""
        summary, departures = entry.summary, self._departures
        copies = {n: copy for n, copy in entry.copies.items() if copy and departures.is_up(n)}
        backoff = self._backoffs.get(summary.id) or Backoff()
        running = [name for name, copy in copies.items() if not copy.is_final]
        is_provisional = bool(summary.copy and summary.copy.is_provisional)
        has_ended = summary.progress.is_final and not is_provisional
        if entry.is_cancelled and running and not has_ended:
            orders: _Orders = [(name, StopJob(summary.id)) for name in running]
        elif is_provisional and self._may_elect_master(running, summary.replicas):
            orders = None
        elif summary.progress.is_final:
            orders = self._for_finished(entry, copies, backoff.tries)
        else:
            orders = self._for_unfinished(entry, copies, backoff.tries)
        if is_provisional and entry.is_cancelled:  # No master will give its leases back.
            for held in departures.pool.by_owner.get(summary.id, {}).values():
                release = ReleaseLease(held.lease.id, summary.id, COUNT_MAX)
                self._outbox.send(held.lease.address, release)
        if orders and self._backoffs.setdefault(summary.id, backoff).take_turn(self._clock):
            for name, order in orders:
                self._outbox.send(departures.address(name), order)
        return orders is not None

    def _for_unfinished(
        self, entry: JobEntry, copies: dict[str, messages.ReplicaState], tries: int
    ) -> _Orders:
        summary, departures = entry.summary, self._departures
        replicas, job = summary.replicas, summary.id
        if not summary.copy:
            return None
        serial, quorum = summary.copy.serial, len(replicas) // 2 + 1
        up = [name for name in replicas if departures.is_up(name)]
        if any(entry.copies.get(name, True) is None for name in up):
            return None  # A replica of release 0.5 knows only the job's first replicas.
        if len(replicas) == 2 and len(up) == 1 and up[0] in copies:
            (lost,) = replicas.keys() - up
            alone = ReplaceReplica(job, serial, lost, is_stopped=departures.is_stopped(lost))
            return [(up[0], alone)] if self._may_go_on_alone(entry) else None
        whole = [n for n in up if n in copies and copies[n].is_sound and copies[n].serial == serial]
        lacking = [name for name in up if name not in whole]
        leaving = departures.leaving(replicas, quorum)
        leaving += lacking if tries >= TRIES_PER_MEMBER else []
        if len(up) < quorum:
            return None
        former = [n for n in copies.keys() - replicas.keys() if copies[n].serial == serial - 1]
        is_stuck = len(whole) == len(lacking) == 1 and lacking[0] not in entry.copies
        # A stopped replica can't make a majority with the new one any more.
        if is_stuck and len(former) == 1 and any(map(departures.is_stopped, replicas)):
            address = departures.address(former[0])
            return [(whole[0], UndoReplacement(job, serial, former[0], lacking[0], address))]
        if leaving or len(replicas) < REPLICAS:
            old = leaving[0] if len(replicas) == REPLICAS else ""
            seed, kept = f"{job} {tries // TRIES_PER_MEMBER}", replicas.keys() - {old}
            new = departures.choose(seed, kept, {*replicas, *entry.copies}, REPLICAS)
            # Two replicas stop when either does, so one alone waits until there can be three.
            if len(new) > (len(replicas) == 1 and not leaving):
                master, address = summary.progress.master, departures.address(new[0])
                order = ReplaceReplica(job, serial, old, new[0], address)
                return [(master, order)] if master in up else []
        if len(whole) < len(replicas):
            return [] if lacking and serial else None
        return [(n, DropJob(job, serial)) for n in copies if n not in replicas] or None

    def _for_finished(
        self, entry: JobEntry, copies: dict[str, messages.ReplicaState], tries: int
    ) -> _Orders:
        summary, departures = entry.summary, self._departures
        if not (ranks := {name: copy.rank for name, copy in copies.items() if copy.is_final}):
            return None
        source, job = max(ranks, key=ranks.__getitem__), summary.id
        good = [name for name in ranks if ranks[name] == ranks[source]]
        leaving = self._leaving(entry)
        # A member that never takes its copy, as with a full disk, is replaced like one that left.
        failing = [n for n in summary.replicas if n in copies and n not in good]
        leaving += failing if tries >= TRIES_PER_MEMBER else []
        kept = [name for name in summary.replicas if name not in leaving]
        added = [n for n in good if n not in summary.replicas and departures.is_staying(n)]
        if (wanted := REPLICAS - len(kept) - len(added)) > 0:
            seed, avoid = f"{job} {tries // TRIES_PER_MEMBER}", {*summary.replicas, *added}
            added += departures.choose(seed, kept, avoid.union(entry.dropped_by), wanted)
        names = [*kept, *added, *filter(departures.is_up, leaving)][:REPLICAS]
        serial = summary.copy.serial if summary.copy else 0
        if set(names) != summary.replicas.keys() or serial == entry.conflicting_serial:
            serial += 1 + tries
            # The others learn of the new list once one of these has shown that it took the job.
            due = [name for name in names if name in added]
            due = due or ([source] if source in names else [*filter(departures.is_up, names)])
        else:
            due = [
                name
                for name in names
                if departures.is_up(name) and entry.copies.get(name, True) is not None
                if name not in good or copies[name].serial < serial
                if name not in entry.dropped_by
            ]
        if due:
            at = {n: departures.address(n) if n in copies or n in due else "" for n in names}
            replicas = {name: at[name] or summary.replicas[name] for name in names}
            terms = departures.address(source), copies[source], replicas, serial
            return [(n, CopyJob(job, *terms, n not in added)) for n in due]
        spare = [name for name in copies if name not in names] if set(names) <= set(good) else []
        return [(name, DropJob(job, COUNT_MAX)) for name in spare] or None
