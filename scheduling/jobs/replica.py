"""One member's copy of a job: its record, its journal and its vote. See `replication.py`."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from rackbank.common.rpc import Coroutine, Signal
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.events import (
    RECORD_LOST,
    ReadJournal,
    ReadSpec,
    SaveJob,
    StoredJob,
    UpdateJob,
    WriteJournal,
)
from rackbank.scheduling.jobs import dependencies, journal, messages
from rackbank.scheduling.jobs.interning import shared, shared_addresses
from rackbank.scheduling.jobs.lost_records import RecordLoss, find_record
from rackbank.scheduling.jobs.messages import AppendEntries, AppendFault, JobProgress, ReplicaSet
from rackbank.scheduling.jobs.orders import FetchJob, FetchRecord, JobChunk, UndoReplacement
from rackbank.scheduling.jobs.tasks import ResultTotals
from rackbank.scheduling.links import PeerReply
from rackbank.scheduling.rpc import Call, SchedulerRpc

MASTER_TIMEOUT_HEARTBEATS = 4
"""A master steps down after this long without a majority. Until then, replicas refuse to vote."""
NOT_STARTED, _NEVER = JobProgress(), -math.inf


class JobReplica:
    """One member's copy of a job: the record, the journal and the vote. Raft's follower.

    The record in memory is abridged, and `read_spec` gives the rest.
    """

    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rpc: SchedulerRpc,
        stored: StoredJob,
        on_change: Callable[["JobReplica"], None],
    ) -> None:
        """`on_change` is called when the `state` changes, as when the job finishes."""
        self._clock, self._outbox, self._member, self._rpc = clock, outbox, member, rpc
        self.record, self.epoch_starts, self.length = stored
        self.job = self.record.job
        self.addresses = self.job.replicas
        self.note_addresses({member.name: member.address})
        self.progress = self.record.final or NOT_STARTED
        self.committed = _final_length(self.record, self.length) if self.record.final else 0
        self.created_at, self.heard_at = clock.now, _NEVER
        """`heard_at` is the last contact with a master, or a candidate that was voted for."""
        self.changed, self._is_busy, self._on_change = Signal(), False, on_change
        self.is_parked, self.woken_at = False, _NEVER
        self.led_epoch = 0
        self.record_loss: RecordLoss = ""

    @property
    def position(self) -> tuple[int, int]:
        return self.epoch_starts[-1][0] if self.epoch_starts else 0, self.length

    @property
    def replica_set(self) -> ReplicaSet:
        return self.record.replica_set or ReplicaSet(self.job.replicas)

    @property
    def peer_addresses(self) -> list[str]:
        return [address for name, address in self.addresses.items() if name != self._member.name]

    @property
    def is_sound(self) -> bool:
        record = self.record
        return self.length >= self.committed if record.final else record.is_caught_up(self.position)

    @property
    def was_master(self) -> bool:
        """Whether this is one of two replicas, and the later master. Both can't be."""
        return self.led_epoch == self.record.promised and len(self.addresses) == 2

    @property
    def state(self) -> messages.ReplicaState:
        final = (True, self.record.is_provisional, *self.position) if self.record.final else ()
        state = messages.ReplicaState(self.replica_set.serial, self.is_sound, *final)
        if final or not (self.is_parked or self.job.spec.after or self.was_master):
            return state
        awaited, was_master = len(self.awaited), self.was_master
        return replace(state, is_parked=self.is_parked, was_master=was_master, awaited=awaited)

    @property
    def is_queued(self) -> bool:
        """Whether the job has yet to start anything."""
        is_waiting = self.progress.state == "waiting"
        return is_waiting and self._entry_bytes in (0, dependencies.SUCCESS_BYTES)

    @property
    def _entry_bytes(self) -> int:
        """The length of the journal, without the entries that only start an epoch."""
        return self.length - _start_bytes(self.epoch_starts)

    @property
    def awaited(self) -> tuple[str, ...]:
        """The jobs that must yet succeed before this one starts."""
        return self.job.spec.after if self.is_queued and not self._entry_bytes else ()

    @property
    def has_live_master(self) -> bool:
        return self._clock.now - self.heard_at < MASTER_TIMEOUT_HEARTBEATS * self._clock.heartbeat_s

    def note_addresses(self, addresses: Mapping[str, str]) -> None:
        """Takes in replicas' present addresses."""
        known = self.addresses
        if any(known.get(name, at) != at for name, at in addresses.items()):
            self.addresses = shared_addresses({n: addresses.get(n, at) for n, at in known.items()})

    def park(self) -> None:
        self.is_parked, self.progress = True, NOT_STARTED
        self.heard_at = _NEVER  # So that it can vote as soon as the job is woken.

    def await_only(self, jobs: Collection[str]) -> Coroutine[None]:
        """Stores that the job's other dependencies have succeeded, as they may be forgotten."""
        spec = self.job.spec
        after = shared(tuple(each for each in spec.after if each in jobs))
        if after != spec.after and not self.record.final:
            record = replace(self.record, job=replace(self.job, spec=replace(spec, after=after)))
            yield from self._exclusively(self._save(record))

    def read_spec(self) -> Coroutine[messages.JobSpec | None]:
        """The job's whole spec, from another replica if need be, or None if it can't be had."""
        if (spec := (yield ReadSpec(self.job.id))) != RECORD_LOST:
            return spec if isinstance(spec, messages.JobSpec) else None
        found = yield from self._find_record(self.record)
        return found.job.spec if found else None

    def give_record(self, _: FetchRecord) -> Coroutine[PeerReply]:
        """Asks no other replica, since the one that is asking would ask again in turn."""
        if (spec := (yield ReadSpec(self.job.id))) == RECORD_LOST:
            self._note_loss(self.record_loss or "restorable")
            return JobChunk()
        return JobChunk(self.record.with_spec(spec)) if spec else messages.RetryLater()

    def restore_record(self) -> Coroutine[None]:
        """Writes a lost record again, and checks that the journal wasn't lost with it."""

        def restore() -> Coroutine[None]:
            if (yield from self._update(self.record)):
                self.record_loss = ""
                yield from self._verify()

        yield from self._exclusively(restore())

    def spec_for(self, watch: messages.WatchJob) -> Coroutine[messages.JobSpec | None]:
        """Arguments may hold secrets, so only the owner sees the spec."""
        if not watch.detail or watch.uid != self.job.user.uid:
            return None
        if (spec := (yield from self.read_spec())) is None:
            return None
        spec = self.record.with_spec(spec).job.spec
        bare = spec.command._replace(environment={})
        return spec if watch.detail == "spec" else replace(spec, command=bare, inputs=(), lines=())

    def predates(self, theirs: ReplicaSet | None) -> bool:
        """Whether this copy is left from before its member was removed and then added again."""
        joined = theirs.joined.get(self._member.name, 0) if theirs else 0
        return not self.record.final and joined > self.replica_set.serial

    def knows(self, name: str, theirs: ReplicaSet | None) -> bool:
        """Whether a sender is a replica, here or in a later set that it has sent."""
        is_later = theirs is not None and theirs.version > self.replica_set.version
        return name in self.addresses or (is_later and not self.record.final)

    def is_copy_of(self, record: messages.JobRecord) -> bool:
        """Whether a record is of the same finished journal as this one."""
        ours = self.record.final, self.epoch_starts, self.committed, self.record.is_provisional
        return ours == (
            record.final,
            record.epoch_starts,
            record.final_length,
            record.is_provisional,
        )

    def close(self) -> bool:
        """Ends all writing, so that the files can be erased. False while a write is under way."""
        was_busy, self._is_busy = self._is_busy, True
        return not was_busy

    def read(self, offset: int, end: int) -> Coroutine[bytes]:
        """Reads whole journal entries, at most one chunk of them."""
        if offset >= end:
            return b""
        data = yield ReadJournal(self.job.id, offset, min(end - offset, journal.CHUNK_BYTES))
        whole = journal.whole_entries(data or b"")
        if data is not None and not whole:
            self._rpc.start(self._exclusively(self._verify()))
        return whole

    def on_append(self, append: AppendEntries) -> None:
        if self.record.final:
            if not append.progress.is_final:
                self.send_finished_journal(append.sender, None)
        elif append.epoch < self.record.promised and not append.progress.is_final:
            self._reply(append.sender, self.record.promised, None)
        else:
            self.heard_at = self._clock.now
            if not self._is_busy:
                self._rpc.start(self._append(append))

    def send_finished_journal(self, name: str, offset: int | None) -> None:
        """Sends a chunk to a replica that missed the job's end. With no offset, sends no data."""
        start = self.length if offset is None else offset
        if self.record.is_provisional or not self.is_sound or name not in self.addresses:
            return

        def send(data: bytes) -> None:
            if (data or offset is None) and self.is_sound and name in self.addresses:
                header = self.job.id, self._member.name, self.record.promised, self.epoch_starts
                append = AppendEntries(*header, start, self.length, self.progress, data)
                self._outbox.send(self.addresses[name], append)

        self._rpc.start(self.read(start, self.length), send)

    def vote(self, request: messages.RequestVote) -> Coroutine[messages.VoteReply]:
        if self.record.final:
            self.send_finished_journal(request.candidate, None)
        is_own, ours = request.candidate == self._member.name, self.replica_set
        lost = self.record.lost_position  # A damaged copy votes as it would have when whole.
        theirs = request.replica_set or ReplicaSet(ours.addresses)
        if self.record.final or self._is_busy or self.has_live_master:
            return messages.VoteReply(False, self.record.promised, ours)
        if (
            request.epoch <= self.record.promised
            or not (self.is_sound or request.is_furthest or (lost and request.position >= lost))
            or (ours.serial + theirs.serial and theirs.version < ours.version)
            or (request.position != self.position if is_own else request.position < self.position)
        ):
            return messages.VoteReply(False, self.record.promised, ours, self.position)
        self._is_busy = True
        granted = yield from self._save(replace(self.record, promised=request.epoch))
        self._is_busy = False
        self.heard_at = self._clock.now if granted else self.heard_at
        return messages.VoteReply(granted, self.record.promised)

    def adopt(self, theirs: ReplicaSet) -> Coroutine[None]:
        """Takes a later set from another replica, which may have refused its vote for that."""
        is_member = self._member.name in theirs.addresses and not self.predates(theirs)
        if is_member and theirs.version > self.replica_set.version and not self.record.final:
            yield from self._exclusively(self._save(with_replicas(self.record, theirs)))

    def go_on_alone(self) -> Coroutine[None]:
        """Makes this the only replica. It was one of two, so it has every committed entry."""
        name, epoch, ours = self._member.name, self.record.promised + 1, self.replica_set
        alone = ReplicaSet({name: self._member.address}, epoch, ours.serial + 1)
        if self.is_sound:
            record = replace(with_replicas(self.record, alone), promised=epoch)
            yield from self._exclusively(self._save(record))

    def undo_replacement(self, order: UndoReplacement) -> Coroutine[None]:
        if earlier := self.replica_set.before_joining(order.new, order.old, order.address):
            yield from self._exclusively(self._save(with_replicas(self.record, earlier)))

    def abandon(self, state: messages.JobState, failure: str = "") -> Coroutine[None]:
        """Ends the job provisionally, with the results that this journal has."""
        if not self.record.final:
            yield from self._exclusively(self._abandon(state, failure))

    def rename_replicas(self, theirs: ReplicaSet) -> Coroutine[None]:
        """Notes which members now keep a finished job."""
        if theirs.serial > self.replica_set.serial:
            yield from self._exclusively(self._save(with_replicas(self.record, theirs)))

    def fetch(self, request: FetchJob) -> Coroutine[JobChunk]:
        if self.record.final and request.offset is None:
            spec = yield from self.read_spec()
            record = replace(self.record, final_length=self.committed)
            return JobChunk(record.with_spec(spec) if spec else None)
        if request.offset is None or request.epoch_starts != self.epoch_starts:
            return JobChunk()
        return JobChunk(data=(yield from self.read(request.offset, self.length)))

    def refill(self, source: str, timeout_heartbeats: float) -> Coroutine[None]:
        """Completes a finished job's journal from another member's."""
        yield from self._exclusively(self._refill(source, timeout_heartbeats))

    def _refill(self, source: str, timeout_heartbeats: float) -> Coroutine[None]:
        yield from self._verify()
        while self.length < self.committed:
            request = FetchJob(self.job.id, self.length, self.epoch_starts)
            reply = yield Call(source, request, timeout_heartbeats)
            data = reply.data if isinstance(reply, JobChunk) else b""
            if not data or (yield WriteJournal(self.job.id, self.length, data)) is None:
                break
            self.length += len(data)
        self._on_change(self)

    def _exclusively(self, work: Coroutine[Any]) -> Coroutine[None]:
        """Does work on the files, unless other work is under way. Callers try again later."""
        if not self._is_busy:
            self._is_busy = True
            yield from work
            self._is_busy = False

    def _update(self, record: messages.JobRecord) -> Coroutine[bool]:
        update = UpdateJob(record)
        if (result := (yield update)) == RECORD_LOST:
            found = yield from self._find_record(record)
            result = (yield SaveJob(update.applied_to(found), True)) if found else None
        return result is not None

    def _find_record(self, ours: messages.JobRecord) -> Coroutine[messages.JobRecord | None]:
        found = yield from find_record(ours, self.peer_addresses)
        self._note_loss(found if isinstance(found, str) else "restorable")
        return None if isinstance(found, str) else found

    def _note_loss(self, loss: RecordLoss) -> None:
        self.record_loss = loss
        self._on_change(self)

    def _scan(self, totals: ResultTotals | None = None) -> Coroutine[int | None]:
        """The length of the journal's undamaged start, or None if the disk can't be read now."""
        offset = 0
        while offset < self.length:
            count = min(self.length - offset, journal.CHUNK_BYTES)
            if (data := (yield ReadJournal(self.job.id, offset, count))) is None:
                return None
            if not (data := journal.whole_entries(data)):
                break
            offset += len(data)
            for _, entry in journal.entries(data) if totals else ():
                if totals and isinstance(entry, journal.UpdatesReceived):
                    totals.add(entry)
        return offset

    def _verify(self) -> Coroutine[None]:
        """Cuts the journal at its first damaged entry, so that the rest is fetched again."""
        if (length := (yield from self._scan())) is None or length == self.length:
            return
        self._outbox.log("journal_damaged", warning=True, job=self.job.id, at=length)
        if not self.record.final:
            self.record = self.record.after_loss(self.position)  # It vouched for those entries.
            yield from self._update(self.record)
            self.committed = min(self.committed, length)
            self.epoch_starts = tuple(start for start in self.epoch_starts if start[1] < length)
        self.length = length
        self._on_change(self)

    def _abandon(self, state: messages.JobState, failure: str) -> Coroutine[None]:
        yield from self._verify()
        yield from self._scan(totals := ResultTotals())
        totals.failure = failure or totals.failure
        yield from self._finish(JobProgress(state, **vars(totals)), is_provisional=True)

    def _finish(self, final: JobProgress, *, is_provisional: bool = False) -> Coroutine[None]:
        """Marks the job as over, even if the disk fails to store that."""
        record = replace(self.record, final=final, epoch_starts=self.epoch_starts)
        record = replace(record, final_length=self.length, finished_at=self._clock.wall_s)
        record = replace(record, is_provisional=is_provisional)
        if not (yield from self._update(record)):
            self.record_loss = self.record_loss or "unsaved"
        self.record, self.progress, self.committed = record, final, self.length
        self._on_change(self)
        self.changed.fire()

    def _append(self, append: AppendEntries) -> Coroutine[None]:
        self._is_busy, was_sound = True, self.is_sound
        is_stored = yield from self._store(append)
        if is_stored and append.progress.is_final and self.length == append.committed:
            yield from self._finish(append.progress)
            self._is_busy = False
            return
        if (
            not is_stored
            and self.length
            and (yield ReadJournal(self.job.id, self.length - 1, 1)) == b""
        ):
            yield from self._verify()  # The file has been cut short.
        self._is_busy = False
        if self.is_sound != was_sound:
            self._on_change(self)
        if not is_stored:
            self._reply(append.sender, append.epoch, None, "disk")
            return
        progress = self.progress if append.progress.is_final else append.progress
        committed = max(self.committed, min(self.length, append.committed))
        if (progress, committed) != (self.progress, self.committed):
            self.progress, self.committed = progress, committed
            self.changed.fire()
        self._reply(append.sender, append.epoch, self.length)

    def _store(self, append: AppendEntries) -> Coroutine[bool]:
        record, theirs = self.record, append.replica_set
        if append.epoch > record.promised:
            record = replace(record, promised=append.epoch)
        if theirs and theirs.version > self.replica_set.version:
            record = with_replicas(record, theirs)
        if record is not self.record and not (yield from self._save(record)):
            return False
        common = journal.common_length(self.epoch_starts, self.length, append.epoch_starts)
        data = append.data if append.offset == common else b""
        is_stored = True
        if data or common < self.length:
            end = common + len(data)
            position = max((e for e, at in append.epoch_starts if at < end), default=0), end
            noted = max(position, self.record.lost_position or position)
            is_stored = (yield WriteJournal(self.job.id, common, data, noted)) is not None
        self.length = common + len(data) * is_stored
        starts = tuple(start for start in append.epoch_starts if start[1] < self.length)
        self.epoch_starts = self.epoch_starts if starts == self.epoch_starts else shared(starts)
        return is_stored

    def _save(self, record: messages.JobRecord) -> Coroutine[bool]:
        if is_saved := (yield from self._update(record)):
            earlier, after = self.replica_set, self.job.spec.after
            self.record, self.job = record, record.job
            names, serial = record.job.replicas.keys(), self.replica_set.serial
            if (names, serial) != (earlier.addresses.keys(), earlier.serial):
                self.addresses = {n: self.addresses.get(n, record.job.replicas[n]) for n in names}
                self._on_change(self)
            elif after != self.job.spec.after:
                self._on_change(self)
        return is_saved

    def _reply(self, to: str, epoch: int, length: int | None, fault: AppendFault = "") -> None:
        header, version = (self.job.id, self._member.name), self.replica_set.version
        if to in self.addresses:
            reply = messages.AppendEntriesReply(*header, epoch, length, fault, version)
            self._outbox.send(self.addresses[to], reply)


def with_replicas(record: messages.JobRecord, replica_set: ReplicaSet) -> messages.JobRecord:
    job = replace(record.job, replicas=replica_set.addresses)
    return replace(record, job=job, replica_set=replica_set)


@lru_cache(256)
def _start_bytes(starts: messages.EpochStarts) -> int:
    return sum(len(journal.encode(journal.EpochStarted(epoch))) for epoch, _ in starts)


def _final_length(record: messages.JobRecord, length: int) -> int:
    """For a record of release 0.5, all that is known is that its last epoch wrote something."""
    return record.final_length or max([length, *(at + 1 for _, at in record.epoch_starts)])
