"""One holder's copy of a job: its record, its journal, and its vote.

The rules are Raft's (Ongaro and Ousterhout, 2014), with a byte's offset for an entry's index. A
master needs the votes of most holders, and gets none from one whose journal is ahead of its own. So
whatever most holders have stored is in the journal of every later master.

A master's side of the journal: it sends entries to every holder, its own member included.

An entry counts once most holders have it on disk. Each holder is sent one batch at a time, so
batches grow by themselves as the load does.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from rackbank.common.rpc import Coroutine, Signal
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.events import ReadJournal, SaveJob, StoredJob, WriteJournal
from rackbank.scheduling.jobs import journal
from rackbank.scheduling.jobs.journal import CHUNK_BYTES, whole_entries
from rackbank.scheduling.jobs.messages import (
    AppendEntries,
    AppendEntriesReply,
    EpochStarts,
    JobProgress,
    JobRecord,
    JobSummary,
    RequestVote,
    StoreJob,
    VoteReply,
)
from rackbank.scheduling.rpc import Call, SchedulerRpc

MASTER_TIMEOUT_HEARTBEATS = 4
"""A master that hasn't heard most holders for this long resigns. Until then, they vote for none."""

_TAIL_BYTES_MAX = 4 << 20
"""Kept in memory for a slow holder. One that is further behind is served from the disk."""


def common_length(ours: EpochStarts, length: int, theirs: EpochStarts) -> int:
    """How much of our journal is also theirs. An epoch has one master, and so one text."""
    common, their_ends = 0, dict(zip(theirs, [*(s[1] for s in theirs[1:]), length], strict=False))
    for start, end in zip(ours, [*(s[1] for s in ours[1:]), length], strict=False):
        if start not in their_ends:
            break
        common = min(end, their_ends[start])
    return common


class JobReplica:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rpc: SchedulerRpc,
        kept: StoredJob,
        concluded: Callable[["JobReplica"], None],
    ) -> None:
        self._clock, self._outbox, self._member, self._rpc = clock, outbox, member, rpc
        self._concluded = concluded
        self.record, self.epoch_starts, self.length = kept
        self.job = self.record.job
        self.addresses = dict(self.job.replicas) | {member.name: member.address}
        self.progress = self.record.final or JobProgress()
        self.committed = self.length if self.record.final else 0
        self.created_at = clock.now
        self.heard_at = -math.inf
        """From a master, or from a candidate that it voted for."""
        self.changed = Signal()
        self._is_busy = False

    @property
    def position(self) -> tuple[int, int]:
        return self.epoch_starts[-1][0] if self.epoch_starts else 0, self.length

    @property
    def has_live_master(self) -> bool:
        return self._clock.now - self.heard_at < MASTER_TIMEOUT_HEARTBEATS * self._clock.heartbeat_s

    def summary(self) -> JobSummary:
        job, plan = self.job, self.job.spec
        return JobSummary(
            job.id,
            plan.name,
            job.user.uid,
            job.user.name,
            plan.resources.service_class,
            plan.tasks,
            job.submitted_at,
            dict(self.addresses),
            self.progress,
            self.record.promised,
            plan.command.is_watched,
        )

    def read(self, offset: int, end: int) -> Coroutine[bytes]:
        """Whole entries, a chunk at most."""
        if offset >= end:
            return b""
        return whole_entries(
            (yield ReadJournal(self.job.id, offset, min(end - offset, CHUNK_BYTES))) or b""
        )

    def on_append(self, append: AppendEntries) -> None:
        if self.record.final:
            if not append.progress.is_final:
                self.send_finished_journal(append.sender, None)
        elif append.epoch < self.record.promised and not append.progress.is_final:
            self._tell(
                append.sender,
                AppendEntriesReply(self.job.id, self._member.name, self.record.promised, None),
            )
        else:
            self.heard_at = self._clock.now
            if not self._is_busy:
                self._rpc.start(self._append(append))

    def send_finished_journal(self, name: str, offset: int | None) -> None:
        """Passes a finished journal on, a chunk at a time, to a holder that missed its end."""

        def send(data: bytes) -> None:
            if data or offset is None:
                epoch, start = self.record.promised, self.length if offset is None else offset
                me, length = self._member.name, self.length
                self._tell(
                    name,
                    AppendEntries(
                        self.job.id,
                        me,
                        epoch,
                        self.epoch_starts,
                        start,
                        length,
                        self.progress,
                        data,
                    ),
                )

        self._rpc.start(self.read(self.length if offset is None else offset, self.length), send)

    def vote(self, claim: RequestVote) -> Coroutine[VoteReply]:
        if self.record.final:
            self.send_finished_journal(claim.candidate, None)
        is_own = claim.candidate == self._member.name
        if (
            self.record.final
            or self._is_busy
            or self.has_live_master
            or claim.epoch <= self.record.promised
            or self.length < self.record.catch_up_length
            or (claim.position != self.position if is_own else claim.position < self.position)
        ):
            return VoteReply(False, self.record.promised)
        self._is_busy = True
        granted = yield from self._save(replace(self.record, promised=claim.epoch))
        self._is_busy = False
        self.heard_at = self._clock.now if granted else self.heard_at
        return VoteReply(granted, self.record.promised)

    def finish(self, final: JobProgress) -> Coroutine[None]:
        """Even if the disk fails now, the job is over."""
        plan = self.job.spec  # Its environment may hold secrets, and is of no more use.
        plan = replace(plan, command=plan.command._replace(environment={}))
        self.job = replace(self.job, spec=plan)
        record = replace(self.record, job=self.job, final=final, epoch_starts=self.epoch_starts)
        yield SaveJob(record)
        self.record, self.progress, self.committed = record, final, self.length
        self._concluded(self)
        self.changed.fire()

    def _append(self, append: AppendEntries) -> Coroutine[None]:
        self._is_busy = True
        is_stored = yield from self._store(append)
        if is_stored and append.progress.is_final and self.length == append.committed:
            yield from self.finish(append.progress)
            return
        self._is_busy = False
        if is_stored:
            progress = self.progress if append.progress.is_final else append.progress
            committed = max(self.committed, min(self.length, append.committed))
            if (progress, committed) != (self.progress, self.committed):
                self.progress, self.committed = progress, committed
                self.changed.fire()
        reply = AppendEntriesReply(self.job.id, self._member.name, append.epoch, self.length)
        self._tell(append.sender, reply if is_stored else replace(reply, length=None, fault="disk"))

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

    def _save(self, record: JobRecord) -> Coroutine[bool]:
        if is_saved := (yield SaveJob(record)) is not None:
            self.record = record
        return is_saved

    def _tell(self, name: str, message: AppendEntries | AppendEntriesReply) -> None:
        self._outbox.send(self.addresses[name], message)


@dataclass(slots=True)
class _Follower:
    name: str
    heard_at: float
    length: int | None = None
    sent_at: float = -math.inf
    is_awaited: bool = False
    told: tuple[int, JobProgress] | None = None
    missing_since: float = math.inf


class JournalReplicator:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rpc: SchedulerRpc,
        replica: JobReplica,
        epoch: int,
        progress: Callable[[], JobProgress],
    ) -> None:
        self._clock, self._outbox, self._member, self._rpc = clock, outbox, member, rpc
        self._replica = replica
        self._epoch, self._progress = epoch, progress
        self._base = self._opened_at = replica.length
        self._starts = (*replica.epoch_starts, (epoch, replica.length))
        self._tail = bytearray()
        self._committed = 0
        self._waiting: deque[tuple[int, Callable[[], None]]] = deque()
        self._peers = {name: _Follower(name, clock.now) for name in replica.job.replicas}
        self._own = self._peers[member.name]
        self._is_deposed = False

    @property
    def _length(self) -> int:
        return self._base + len(self._tail)

    @property
    def must_step_down(self) -> bool:
        heard = sorted((peer.heard_at for peer in self._peers.values()), reverse=True)
        silence_s = self._clock.now - heard[self._replica.job.quorum - 1]
        is_overtaken = self._replica.record.promised > self._epoch or self._is_deposed
        return is_overtaken or silence_s > MASTER_TIMEOUT_HEARTBEATS * self._clock.heartbeat_s

    def append(self, entry: journal.JournalEntry, stored: Callable[[], None]) -> None:
        self._tail += journal.encode(entry)
        self._waiting.append((self._length, stored))
        self._outbox.defer(self.push)

    def stop(self) -> None:
        self._is_deposed = True
        # These refer back to the master, which would otherwise wait long for the collector.
        self._progress = JobProgress
        self._waiting.clear()

    def push(self) -> None:
        """Sends whatever is due: entries, a sign of life, or something that went unanswered."""
        clock, state = self._clock, (self._committed, self._progress())
        for peer in () if self._is_deposed else self._peers.values():
            offset = max(self._base, self._opened_at) if peer.length is None else peer.length
            # Other holders can wait for the next batch to hear what counts, unless it is the last.
            is_news = peer.told != state and (peer is self._own or state[1].is_final)
            is_due = clock.now - peer.sent_at >= clock.heartbeat_s
            if not is_due and (peer.is_awaited or not (offset < self._length or is_news)):
                continue
            is_repeat = peer.is_awaited
            peer.sent_at, peer.is_awaited, peer.told = clock.now, True, state
            if is_repeat:  # It may be dead, and is sent no data until it answers.
                self._send(peer, offset, b"")
            elif offset >= self._base:
                start = offset - self._base
                chunk = bytes(self._tail[start : start + journal.CHUNK_BYTES])
                is_cut = len(chunk) == journal.CHUNK_BYTES
                self._send(peer, offset, journal.whole_entries(chunk) if is_cut else chunk)
            else:
                reading = self._replica.read(offset, self._replica.length)
                self._rpc.start(reading, partial(self._send_read, peer, offset))

    def on_reply(self, appended: AppendEntriesReply) -> None:
        peer, now = self._peers[appended.sender], self._clock.now
        if appended.epoch > self._epoch or (appended.fault and peer is self._own):
            self._is_deposed = True
        if appended.epoch != self._epoch or self._is_deposed:
            return
        if appended.length is None or appended.length > self._length:
            peer.length = None
            if appended.fault == "missing":
                self._restore(peer)
            return
        peer.length, peer.heard_at, peer.is_awaited = appended.length, now, False
        peer.missing_since = math.inf
        self._commit()
        self._outbox.defer(self.push)

    def _send_read(self, peer: _Follower, offset: int, data: bytes) -> None:
        self._is_deposed |= not data  # Its own disk has failed.
        self._send(peer, offset, data)

    def _send(self, peer: _Follower, offset: int, data: bytes) -> None:
        if not self._is_deposed:
            job, state = self._replica.job.id, (self._committed, self._progress())
            append = AppendEntries(
                job, self._member.name, self._epoch, self._starts, offset, *state, data
            )
            self._outbox.send(self._replica.addresses[peer.name], append)

    def _commit(self) -> None:
        lengths = sorted((peer.length or 0 for peer in self._peers.values()), reverse=True)
        # Earlier masters' entries count only with one of this master's own (Raft, section 5.4.2).
        if (stored := lengths[self._replica.job.quorum - 1]) > self._opened_at:
            self._committed = max(self._committed, stored)
        while self._waiting and self._waiting[0][0] <= self._committed:
            self._waiting.popleft()[1]()
        keep_from = min(self._own.length or 0, max(lengths[-1], self._length - _TAIL_BYTES_MAX))
        if keep_from > self._base:
            del self._tail[: keep_from - self._base]
            self._base = keep_from

    def _restore(self, peer: _Follower) -> None:
        """A holder that lost its disk lost its promises too, so all the others must vouch anew."""
        clock = self._clock
        peer.missing_since = min(peer.missing_since, clock.now)
        others = (each for each in self._peers.values() if each is not peer)
        if all(each.heard_at > peer.missing_since + clock.heartbeat_s for each in others):
            peer.missing_since = clock.now
            self._rpc.start(self._hand_record(peer))

    def _hand_record(self, peer: _Follower) -> Coroutine[None]:
        record = JobRecord(self._replica.job, self._epoch, catch_up_length=self._length)
        yield Call(self._replica.addresses[peer.name], StoreJob(record))
