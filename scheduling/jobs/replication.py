"""Replication of a job's journal: `JobReplica` is each copy, and `JournalReplicator` is the master.

The rules are Raft's (Ongaro and Ousterhout, 2014), with "epoch" for term and a byte offset for an
entry's index. An entry is committed once a majority of replicas has it on disk. A master needs the
votes of a majority, and gets none from a replica whose journal is ahead of its own. So every
committed entry is in the journal of every later master.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import InitVar, dataclass, replace
from functools import partial

from rackbank.common.rpc import Coroutine, Signal
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.events import ReadJournal, SaveJob, StoredJob, WriteJournal
from rackbank.scheduling.jobs import journal, messages
from rackbank.scheduling.jobs.messages import AppendEntries, AppendFault, JobProgress
from rackbank.scheduling.rpc import Call, SchedulerRpc

MASTER_TIMEOUT_HEARTBEATS = 4
"""A master steps down after this long without a majority. Until then, replicas refuse to vote."""

_TAIL_BYTES_MAX = 4 << 20
"""How much of the journal stays in memory for a slow replica. Older parts are read from disk."""


def common_length(ours: messages.EpochStarts, length: int, theirs: messages.EpochStarts) -> int:
    """The length of the prefix that two journals share. Each epoch has a single writer."""
    common, their_ends = 0, dict(zip(theirs, [*(s[1] for s in theirs[1:]), length], strict=False))
    for start, end in zip(ours, [*(s[1] for s in ours[1:]), length], strict=False):
        if start not in their_ends:
            break
        common = min(end, their_ends[start])
    return common


@dataclass(eq=False)
class JobReplica:
    """One member's copy of a job: the record, the journal and the vote. Raft's follower."""

    _clock: SchedulerClock
    _outbox: SchedulerOutbox
    _member: MemberView
    _rpc: SchedulerRpc
    stored: InitVar[StoredJob]
    _on_finished: Callable[["JobReplica"], None]

    def __post_init__(self, stored: StoredJob) -> None:
        self.record, self.epoch_starts, self.length = stored
        self.job = self.record.job
        self.addresses = dict(self.job.replicas) | {self._member.name: self._member.address}
        self.progress = self.record.final or JobProgress()
        self.committed = self.length if self.record.final else 0
        self.created_at, self.heard_at = self._clock.now, -math.inf
        """`heard_at` is the last contact with a master, or a candidate that was voted for."""
        self.changed, self._is_busy = Signal(), False

    @property
    def position(self) -> tuple[int, int]:
        return self.epoch_starts[-1][0] if self.epoch_starts else 0, self.length

    @property
    def has_live_master(self) -> bool:
        return self._clock.now - self.heard_at < MASTER_TIMEOUT_HEARTBEATS * self._clock.heartbeat_s

    def summary(self) -> messages.JobSummary:
        job, spec = self.job, self.job.spec
        return messages.JobSummary(
            job.id,
            spec.name,
            job.user.uid,
            job.user.name,
            spec.resources.service_class,
            spec.tasks,
            job.submitted_at,
            dict(self.addresses),
            self.progress,
            self.record.promised,
            spec.command.is_watched,
        )

    def read(self, offset: int, end: int) -> Coroutine[bytes]:
        """Reads whole journal entries, at most one chunk of them."""
        if offset >= end:
            return b""
        data = yield ReadJournal(self.job.id, offset, min(end - offset, journal.CHUNK_BYTES))
        return journal.whole_entries(data or b"")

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

        def send(data: bytes) -> None:
            if data or offset is None:
                header = self.job.id, self._member.name, self.record.promised, self.epoch_starts
                append = AppendEntries(*header, start, self.length, self.progress, data)
                self._outbox.send(self.addresses[name], append)

        self._rpc.start(self.read(start, self.length), send)

    def vote(self, request: messages.RequestVote) -> Coroutine[messages.VoteReply]:
        if self.record.final:
            self.send_finished_journal(request.candidate, None)
        is_own = request.candidate == self._member.name
        if (
            self.record.final
            or self._is_busy
            or self.has_live_master
            or request.epoch <= self.record.promised
            or self.length < self.record.catch_up_length
            or (request.position != self.position if is_own else request.position < self.position)
        ):
            return messages.VoteReply(False, self.record.promised)
        self._is_busy = True
        granted = yield from self._save(replace(self.record, promised=request.epoch))
        self._is_busy = False
        self.heard_at = self._clock.now if granted else self.heard_at
        return messages.VoteReply(granted, self.record.promised)

    def finish(self, final: JobProgress) -> Coroutine[None]:
        """Marks the job as over, even if the disk fails to store that."""
        spec = self.job.spec  # The environment may hold secrets, and is no longer needed.
        spec = replace(spec, command=spec.command._replace(environment={}))
        self.job = replace(self.job, spec=spec)
        record = replace(self.record, job=self.job, final=final, epoch_starts=self.epoch_starts)
        yield SaveJob(record)
        self.record, self.progress, self.committed = record, final, self.length
        self._on_finished(self)
        self.changed.fire()

    def _append(self, append: AppendEntries) -> Coroutine[None]:
        self._is_busy = True
        is_stored = yield from self._store(append)
        if is_stored and append.progress.is_final and self.length == append.committed:
            yield from self.finish(append.progress)
            return
        self._is_busy = False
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
        if append.epoch > self.record.promised:  # noqa: SIM102
            if not (yield from self._save(replace(self.record, promised=append.epoch))):
                return False
        common = common_length(self.epoch_starts, self.length, append.epoch_starts)
        data = append.data if append.offset == common else b""
        is_stored = True
        if data or common < self.length:
            is_stored = (yield WriteJournal(self.job.id, common, data)) is not None
        self.length = common + len(data) * is_stored
        self.epoch_starts = tuple(start for start in append.epoch_starts if start[1] < self.length)
        return is_stored

    def _save(self, record: messages.JobRecord) -> Coroutine[bool]:
        if is_saved := (yield SaveJob(record)) is not None:
            self.record = record
        return is_saved

    def _reply(self, to: str, epoch: int, length: int | None, fault: AppendFault = "") -> None:
        reply = messages.AppendEntriesReply(self.job.id, self._member.name, epoch, length, fault)
        self._outbox.send(self.addresses[to], reply)


@dataclass(slots=True)
class _Follower:
    """The master's view of one replica. `length` is how much of the journal it has, if known."""

    name: str
    heard_at: float
    length: int | None = None
    sent_at: float = -math.inf
    is_awaited: bool = False
    sent_state: tuple[int, JobProgress] | None = None
    missing_since: float = math.inf


@dataclass(eq=False)
class JournalReplicator:
    """Sends a master's entries to every replica, its own included, and commits them. Raft's leader.

    Each replica has one batch in flight at a time, so batches grow with the load.
    """

    _clock: SchedulerClock
    _outbox: SchedulerOutbox
    _member: MemberView
    _rpc: SchedulerRpc
    _replica: JobReplica
    _epoch: int
    _progress: Callable[[], JobProgress]

    def __post_init__(self) -> None:
        self._base = self._epoch_start = self._replica.length
        self._starts = (*self._replica.epoch_starts, (self._epoch, self._base))
        self._tail = bytearray()
        """The journal from offset `_base` onwards."""
        self._committed, self._is_deposed = 0, False
        self._uncommitted: deque[tuple[int, Callable[[], None]]] = deque()
        self._peers = {n: _Follower(n, self._clock.now) for n in self._replica.job.replicas}
        self._own = self._peers[self._member.name]

    @property
    def _length(self) -> int:
        return self._base + len(self._tail)

    @property
    def must_step_down(self) -> bool:
        heard = sorted((peer.heard_at for peer in self._peers.values()), reverse=True)
        majority_heard_at = heard[self._replica.job.quorum - 1]
        is_superseded = self._replica.record.promised > self._epoch or self._is_deposed
        return is_superseded or self._clock.has_passed(MASTER_TIMEOUT_HEARTBEATS, majority_heard_at)

    def append(self, entry: journal.JournalEntry, on_committed: Callable[[], None]) -> None:
        self._tail += journal.encode(entry)
        self._uncommitted.append((self._length, on_committed))
        self._outbox.defer(self.push)

    def stop(self) -> None:
        self._is_deposed = True
        # Break the reference cycles with the master, so that its memory is freed at once.
        self._progress = JobProgress
        self._uncommitted.clear()

    def push(self) -> None:
        """Sends each replica whatever is due: new entries, a heartbeat, or a repeat."""
        clock, state = self._clock, (self._committed, self._progress())
        for peer in () if self._is_deposed else self._peers.values():
            offset = max(self._base, self._epoch_start) if peer.length is None else peer.length
            # Other replicas learn the commit offset with the next batch, unless the job has ended.
            is_stale = peer.sent_state != state and (peer is self._own or state[1].is_final)
            is_due = clock.now - peer.sent_at >= clock.heartbeat_s
            if not is_due and (peer.is_awaited or not (offset < self._length or is_stale)):
                continue
            is_repeat = peer.is_awaited
            peer.sent_at, peer.is_awaited, peer.sent_state = clock.now, True, state
            if is_repeat:  # The peer may be dead, so it gets no data until it answers.
                self._send(peer, offset, b"")
            elif offset >= self._base:
                start = offset - self._base
                chunk = bytes(self._tail[start : start + journal.CHUNK_BYTES])
                is_cut = len(chunk) == journal.CHUNK_BYTES
                self._send(peer, offset, journal.whole_entries(chunk) if is_cut else chunk)
            else:
                reading = self._replica.read(offset, self._replica.length)
                self._rpc.start(reading, partial(self._send_read, peer, offset))

    def on_reply(self, reply: messages.AppendEntriesReply) -> None:
        peer, now = self._peers[reply.sender], self._clock.now
        if reply.epoch > self._epoch or (reply.fault and peer is self._own):
            self._is_deposed = True
        if reply.epoch != self._epoch or self._is_deposed:
            return
        if reply.length is None or reply.length > self._length:
            peer.length = None
            if reply.fault == "missing":
                self._restore(peer)
            return
        peer.length, peer.heard_at, peer.is_awaited = reply.length, now, False
        peer.missing_since = math.inf
        self._commit()
        self._outbox.defer(self.push)

    def _send_read(self, peer: _Follower, offset: int, data: bytes) -> None:
        self._is_deposed |= not data  # This member's disk has failed.
        self._send(peer, offset, data)

    def _send(self, peer: _Follower, offset: int, data: bytes) -> None:
        if not self._is_deposed:
            header = self._replica.job.id, self._member.name, self._epoch, self._starts
            append = AppendEntries(*header, offset, self._committed, self._progress(), data)
            self._outbox.send(self._replica.addresses[peer.name], append)

    def _commit(self) -> None:
        lengths = sorted((peer.length or 0 for peer in self._peers.values()), reverse=True)
        # Earlier epochs' entries commit only with one of this epoch (Raft, section 5.4.2).
        if (stored := lengths[self._replica.job.quorum - 1]) > self._epoch_start:
            self._committed = max(self._committed, stored)
        while self._uncommitted and self._uncommitted[0][0] <= self._committed:
            self._uncommitted.popleft()[1]()
        keep_from = min(self._own.length or 0, max(lengths[-1], self._length - _TAIL_BYTES_MAX))
        if keep_from > self._base:
            del self._tail[: keep_from - self._base]
            self._base = keep_from

    def _restore(self, peer: _Follower) -> None:
        """A replica that lost its disk lost its votes too, so all others must answer first."""
        clock = self._clock
        peer.missing_since = min(peer.missing_since, clock.now)
        others = (each for each in self._peers.values() if each is not peer)
        if all(each.heard_at > peer.missing_since + clock.heartbeat_s for each in others):
            peer.missing_since = clock.now
            job, address = self._replica.job, self._replica.addresses[peer.name]
            record = messages.JobRecord(job, self._epoch, catch_up_length=self._length)
            self._rpc.submit(Call(address, messages.StoreJob(record)))
