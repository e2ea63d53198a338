"""One holder's copy of a job: its record, its journal, and its vote.

The rules are Raft's (Ongaro and Ousterhout, 2014), with a byte's offset for an entry's index. A
master needs the votes of most holders, and gets none from one whose journal is ahead of its own. So
whatever most holders have stored is in the journal of every later master.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from rackbank.common.rpc import Coroutine, Signal
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.errands import SchedulerRpc
from rackbank.scheduling.events import Kept, Read, Save, Write
from rackbank.scheduling.jobs.journal import CHUNK_BYTES, whole_entries
from rackbank.scheduling.wire.jobs import (
    Append,
    Appended,
    Claim,
    Progress,
    Record,
    Starts,
    Summary,
    Vote,
)

LOYAL_BEATS = 4
"""A master that hasn't heard most holders for this long resigns. Until then, they vote for none."""


def common_length(ours: Starts, length: int, theirs: Starts) -> int:
    """How much of our journal is also theirs. An epoch has one master, and so one text."""
    common, their_ends = 0, dict(zip(theirs, [*(s[1] for s in theirs[1:]), length], strict=False))
    for start, end in zip(ours, [*(s[1] for s in ours[1:]), length], strict=False):
        if start not in their_ends:
            break
        common = min(end, their_ends[start])
    return common


class Replica:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rpc: SchedulerRpc,
        kept: Kept,
        concluded: Callable[["Replica"], None],
    ) -> None:
        self._clock, self._outbox, self._member, self._rpc = clock, outbox, member, rpc
        self._concluded = concluded
        self.record, self.starts, self.length = kept
        self.job = self.record.job
        self.addresses = dict(self.job.holders) | {member.name: member.address}
        self.progress = self.record.final or Progress()
        self.committed = self.length if self.record.final else 0
        self.born_at = clock.now
        self.heard_at = -math.inf
        """From a master, or from a candidate that it voted for."""
        self.changed = Signal()
        self._is_busy = False

    @property
    def position(self) -> tuple[int, int]:
        return self.starts[-1][0] if self.starts else 0, self.length

    @property
    def is_loyal(self) -> bool:
        return self._clock.now - self.heard_at < LOYAL_BEATS * self._clock.heartbeat_s

    def summary(self) -> Summary:
        job, plan = self.job, self.job.plan
        return Summary(
            job.id,
            plan.name,
            job.user.uid,
            job.user.name,
            plan.need.service_class,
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
            (yield Read(self.job.id, offset, min(end - offset, CHUNK_BYTES))) or b""
        )

    def on_append(self, append: Append) -> None:
        if self.record.final:
            if not append.progress.is_final:
                self.share(append.sender, None)
        elif append.epoch < self.record.promised and not append.progress.is_final:
            self._tell(
                append.sender, Appended(self.job.id, self._member.name, self.record.promised, None)
            )
        else:
            self.heard_at = self._clock.now
            if not self._is_busy:
                self._rpc.start(self._append(append))

    def share(self, name: str, offset: int | None) -> None:
        """Passes a finished journal on, a chunk at a time, to a holder that missed its end."""

        def send(data: bytes) -> None:
            if data or offset is None:
                epoch, start = self.record.promised, self.length if offset is None else offset
                me, length = self._member.name, self.length
                self._tell(
                    name,
                    Append(self.job.id, me, epoch, self.starts, start, length, self.progress, data),
                )

        self._rpc.start(self.read(self.length if offset is None else offset, self.length), send)

    def vote(self, claim: Claim) -> Coroutine[Vote]:
        if self.record.final:
            self.share(claim.candidate, None)
        is_own = claim.candidate == self._member.name
        if (
            self.record.final
            or self._is_busy
            or self.is_loyal
            or claim.epoch <= self.record.promised
            or self.length < self.record.whole_at
            or (claim.position != self.position if is_own else claim.position < self.position)
        ):
            return Vote(False, self.record.promised)
        self._is_busy = True
        granted = yield from self._save(replace(self.record, promised=claim.epoch))
        self._is_busy = False
        self.heard_at = self._clock.now if granted else self.heard_at
        return Vote(granted, self.record.promised)

    def conclude(self, final: Progress) -> Coroutine[None]:
        """Even if the disk fails now, the job is over."""
        plan = self.job.plan  # Its environment may hold secrets, and is of no more use.
        plan = replace(plan, command=plan.command._replace(environment={}))
        self.job = replace(self.job, plan=plan)
        record = replace(self.record, job=self.job, final=final, starts=self.starts)
        yield Save(record)
        self.record, self.progress, self.committed = record, final, self.length
        self._concluded(self)
        self.changed.fire()

    def _append(self, append: Append) -> Coroutine[None]:
        self._is_busy = True
        is_stored = yield from self._store(append)
        if is_stored and append.progress.is_final and self.length == append.committed:
            yield from self.conclude(append.progress)
            return
        self._is_busy = False
        if is_stored:
            progress = self.progress if append.progress.is_final else append.progress
            committed = max(self.committed, min(self.length, append.committed))
            if (progress, committed) != (self.progress, self.committed):
                self.progress, self.committed = progress, committed
                self.changed.fire()
        reply = Appended(self.job.id, self._member.name, append.epoch, self.length)
        self._tell(append.sender, reply if is_stored else replace(reply, length=None, fault="disk"))

    def _store(self, append: Append) -> Coroutine[bool]:
        if append.epoch > self.record.promised:  # noqa: SIM102
            if not (yield from self._save(replace(self.record, promised=append.epoch))):
                return False
        common = common_length(self.starts, self.length, append.starts)
        data = append.data if append.offset == common else b""
        is_stored = True
        if data or common < self.length:
            is_stored = (yield Write(self.job.id, common, data)) is not None
        self.length = common + len(data) * is_stored
        self.starts = tuple(start for start in append.starts if start[1] < self.length)
        return is_stored

    def _save(self, record: Record) -> Coroutine[bool]:
        if is_saved := (yield Save(record)) is not None:
            self.record = record
        return is_saved

    def _tell(self, name: str, message: Append | Appended) -> None:
        self._outbox.send(self.addresses[name], message)
