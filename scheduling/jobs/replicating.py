"""A master's side of the journal: it sends entries to every holder, its own member included.

An entry counts once most holders have it on disk. Each holder is sent one batch at a time, so
batches grow by themselves as the load does.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rackbank.common.rpc import Coroutine
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.errands import Call, SchedulerRpc
from rackbank.scheduling.jobs import journal
from rackbank.scheduling.jobs.replica import LOYAL_BEATS, Replica
from rackbank.scheduling.wire.jobs import Append, Appended, Hold, Progress, Record

_TAIL_BYTES_MAX = 4 << 20
"""Kept in memory for a slow holder. One that is further behind is served from the disk."""


@dataclass(slots=True)
class _Peer:
    name: str
    heard_at: float
    length: int | None = None
    sent_at: float = -math.inf
    is_awaited: bool = False
    told: tuple[int, Progress] | None = None
    missing_since: float = math.inf


class Replicator:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rpc: SchedulerRpc,
        replica: Replica,
        epoch: int,
        progress: Callable[[], Progress],
    ) -> None:
        self._clock, self._outbox, self._member, self._rpc = clock, outbox, member, rpc
        self._replica = replica
        self._epoch, self._progress = epoch, progress
        self._base = self._opened_at = replica.length
        self._starts = (*replica.starts, (epoch, replica.length))
        self._tail = bytearray()
        self._committed = 0
        self._waiting: deque[tuple[int, Callable[[], None]]] = deque()
        self._peers = {name: _Peer(name, clock.now) for name in replica.job.holders}
        self._own = self._peers[member.name]
        self._is_deposed = False

    @property
    def _length(self) -> int:
        return self._base + len(self._tail)

    @property
    def has_lost_post(self) -> bool:
        heard = sorted((peer.heard_at for peer in self._peers.values()), reverse=True)
        silence_s = self._clock.now - heard[self._replica.job.quorum - 1]
        is_overtaken = self._replica.record.promised > self._epoch or self._is_deposed
        return is_overtaken or silence_s > LOYAL_BEATS * self._clock.heartbeat_s

    def append(self, entry: journal.Entry, stored: Callable[[], None]) -> None:
        self._tail += journal.encode(entry)
        self._waiting.append((self._length, stored))
        self._outbox.defer(self.push)

    def stop(self) -> None:
        self._is_deposed = True
        # These refer back to the master, which would otherwise wait long for the collector.
        self._progress = Progress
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

    def on_appended(self, appended: Appended) -> None:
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

    def _send_read(self, peer: _Peer, offset: int, data: bytes) -> None:
        self._is_deposed |= not data  # Its own disk has failed.
        self._send(peer, offset, data)

    def _send(self, peer: _Peer, offset: int, data: bytes) -> None:
        if not self._is_deposed:
            job, state = self._replica.job.id, (self._committed, self._progress())
            append = Append(job, self._member.name, self._epoch, self._starts, offset, *state, data)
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

    def _restore(self, peer: _Peer) -> None:
        """A holder that lost its disk lost its promises too, so all the others must vouch anew."""
        clock = self._clock
        peer.missing_since = min(peer.missing_since, clock.now)
        others = (each for each in self._peers.values() if each is not peer)
        if all(each.heard_at > peer.missing_since + clock.heartbeat_s for each in others):
            peer.missing_since = clock.now
            self._rpc.start(self._hand_record(peer))

    def _hand_record(self, peer: _Peer) -> Coroutine[None]:
        record = Record(self._replica.job, self._epoch, whole_at=self._length)
        yield Call(self._replica.addresses[peer.name], Hold(record))
