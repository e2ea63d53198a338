"""Replication of a job's journal by its master, to each `JobReplica`.

The rules are Raft's (Ongaro and Ousterhout, 2014), with "epoch" for term and a byte offset for an
entry's index. An entry is committed once a majority of replicas has it on disk. A master needs the
votes of a majority, and gets none from a replica whose journal is ahead of its own. So every
committed entry is in the journal of every later master.

The master changes one replica at a time. The set is stored beside the journal, under the master's
epoch and a serial, and a candidate gets no vote from a replica whose set is later. A new replica
gets its copy only once all the others have the new set, so that no majority of the old set is left,
and it can't vote until its journal has caught up.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.wire.requests import Done
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.jobs import journal, messages
from rackbank.scheduling.jobs.messages import AppendEntries, JobProgress, ReplicaSet
from rackbank.scheduling.jobs.orders import ReplaceReplica
from rackbank.scheduling.jobs.replica import MASTER_TIMEOUT_HEARTBEATS, JobReplica, with_replicas
from rackbank.scheduling.rpc import Call, SchedulerRpc

_TAIL_BYTES_MAX = 4 << 20
"""How much of the journal stays in memory for a slow replica. Older parts are read from disk."""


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
    set_version: tuple[int, int] | None = None
    is_new: bool = False
    """Whether this master added the replica, and has yet to give it a copy."""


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
        self._set = replace(self._replica.replica_set, epoch=self._epoch)
        self._change: tuple[ReplaceReplica, int] | None = None
        """An order, which waits until the replicas that stay have this much of the journal."""

    @property
    def _length(self) -> int:
        return self._base + len(self._tail)

    @property
    def must_step_down(self) -> bool:
        heard = sorted((peer.heard_at for peer in self._peers.values()), reverse=True)
        majority_heard_at = heard[len(heard) // 2]
        is_superseded = self._replica.record.promised > self._epoch or self._is_deposed
        return is_superseded or self._clock.has_passed(MASTER_TIMEOUT_HEARTBEATS, majority_heard_at)

    @property
    def is_settled(self) -> bool:
        """Whether this epoch has begun, and its own replica knows every entry to be committed."""
        return self._replica.committed == self._length > self._epoch_start

    def append(self, entry: journal.JournalEntry, on_committed: Callable[[], None]) -> None:
        self._tail += journal.encode(entry)
        self._uncommitted.append((self._length, on_committed))
        self._outbox.defer(self.push)

    def replace_replica(self, order: ReplaceReplica) -> None:
        is_valid = order.new not in self._peers and order.old in ("", *self._peers)
        is_pending = self._change is not None and self._change[0] == order
        if is_valid and order.serial == self._set.serial and not is_pending:
            self._change = order, self._committed
            for peer in self._peers.values():  # One may have failed since it last answered.
                peer.set_version, peer.sent_at = None, -math.inf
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
        if (peer := self._peers.get(reply.sender)) is None:
            return
        now = self._clock.now
        if reply.epoch > self._epoch or (reply.fault and peer is self._own):
            self._is_deposed = True
        if reply.epoch != self._epoch or self._is_deposed:
            return
        if reply.length is None or reply.length > self._length:
            peer.length = peer.set_version = None
            if reply.fault == "missing":
                self._restore(peer)
            return
        peer.length, peer.heard_at, peer.is_awaited = reply.length, now, False
        peer.missing_since, peer.set_version, peer.is_new = math.inf, reply.set_version, False
        self._commit()
        self._try_change()
        for new in (each for each in self._peers.values() if each.is_new):
            self._restore(new)
        self._outbox.defer(self.push)

    def _send_read(self, peer: _Follower, offset: int, data: bytes) -> None:
        self._is_deposed |= not data  # This member's disk has failed.
        self._send(peer, offset, data)

    def _send(self, peer: _Follower, offset: int, data: bytes) -> None:
        if not self._is_deposed and (address := self._replica.addresses.get(peer.name)):
            if self._peers.get(peer.name) is not peer:
                return
            unknown = None if peer.set_version == self._set.version else self._set
            header = self._replica.job.id, self._member.name, self._epoch, self._starts
            append = AppendEntries(
                *header, offset, self._committed, self._progress(), data, unknown
            )
            self._outbox.send(address, append)

    def _commit(self) -> None:
        lengths = sorted((peer.length or 0 for peer in self._peers.values()), reverse=True)
        # Earlier epochs' entries commit only with one of this epoch (Raft, section 5.4.2).
        if (stored := lengths[len(lengths) // 2]) > self._epoch_start:
            self._committed = max(self._committed, stored)
        while self._uncommitted and self._uncommitted[0][0] <= self._committed:
            self._uncommitted.popleft()[1]()
        keep_from = min(self._own.length or 0, max(lengths[-1], self._length - _TAIL_BYTES_MAX))
        if keep_from > self._base:
            del self._tail[: keep_from - self._base]
            self._base = keep_from

    def _try_change(self) -> None:
        if not self._change or self._is_deposed or self._committed <= self._epoch_start:
            return
        (order, length), ours = self._change, self._set
        kept = [peer for peer in self._peers.values() if peer.name != order.old]
        if all(p.set_version == ours.version and (p.length or 0) >= length for p in kept):
            self._change, serial = None, ours.serial + 1
            addresses = {peer.name: self._replica.addresses[peer.name] for peer in kept}
            joined = {name: at for name, at in ours.joined.items() if name in addresses}
            addresses[order.new], joined[order.new] = order.address, serial
            later = ReplicaSet(addresses, self._epoch, serial, joined)
            if len(kept) == 1:
                self._rpc.start(self._add_second(order, later))
            else:
                self._use(order, later)

    def _add_second(self, order: ReplaceReplica, later: ReplicaSet) -> Coroutine[None]:
        """Nothing commits without the second of two, so it must first show that it can store."""
        reply = yield from self._store_at(order.address, later)
        if reply == Done() and self._set.serial == order.serial and not self._is_deposed:
            self._use(order, later)

    def _use(self, order: ReplaceReplica, later: ReplicaSet) -> None:
        self._outbox.log("replica_replaced", job=order.job, old=order.old, new=order.new)
        self._set, self._change = later, None
        self._peers.pop(order.old, None)
        self._peers[order.new] = _Follower(order.new, self._clock.now, is_new=True)
        for peer in self._peers.values():
            peer.sent_at = -math.inf
        self._outbox.defer(self.push)

    def _restore(self, peer: _Follower) -> None:
        """A replica that lost its disk lost its votes too, so all others must answer first."""
        clock = self._clock
        peer.missing_since = min(peer.missing_since, clock.now)
        others = [each for each in self._peers.values() if each is not peer]
        if self._set.serial and any(each.set_version != self._set.version for each in others):
            return
        if peer.is_new or all(e.heard_at > peer.missing_since + clock.heartbeat_s for e in others):
            peer.missing_since, peer.is_new = clock.now, False
            storing = self._store_at(self._replica.addresses[peer.name], self._set)
            self._rpc.start(storing, partial(self._on_stored, peer))

    def _on_stored(self, peer: _Follower, reply: object) -> None:
        if reply == Done():
            peer.sent_at = -math.inf
            self.push()

    def _store_at(self, address: str, replica_set: ReplicaSet) -> Coroutine[object]:
        record = messages.JobRecord(self._replica.job, self._epoch, catch_up_length=self._length)
        if (spec := (yield from self._replica.read_spec())) is None or self._is_deposed:
            return None
        request = messages.StoreJob(with_replicas(record.with_spec(spec), replica_set))
        return (yield Call(address, request))
