"""Turns at remote storage: which reads may start, so that `archive_reads` holds and is shared.

A read that lasts is *slow*. It still counts against its own job and its own server, but no longer
against anyone else. If slow reads hold all of a server's turns, a job that has none gets one more,
since to cancel a read would waste what it has fetched.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from rackbank.scheduling.environment import MemberView, SchedulerClock

SLOW_HEARTBEATS = 2
OVERRUN_MAX = 4
"""At this many times `archive_reads` at one server, only a user with no turn there gets one."""


class RemoteReader(NamedTuple):
    """For whom a file is read, and from where."""

    job: str = ""
    uid: int = -1
    server: str = ""


@dataclass(slots=True, eq=False)
class RemoteRead:
    """A node's turn at reading one file. It lapses at `until`, unless the node reports the read."""

    reader: RemoteReader
    node: str
    began_at: float
    until: float


class RemoteTurns:
    """The root's list of the reads from remote storage that are under way."""

    def __init__(self, clock: SchedulerClock, member: MemberView) -> None:
        self._clock, self._member = clock, member
        self.reads: dict[str, RemoteRead] = {}
        """By cache key."""

    def node_of(self, key: str) -> str | None:
        return self.reads[key].node if key in self.reads else None

    def may_start(self, reader: RemoteReader) -> bool:
        limit, reads = self._member.policy.jobs.archive_reads, self.reads.values()
        if len(reads) < limit:
            return True
        own = [read for read in reads if read.reader.job == reader.job]
        there = [read for read in reads if read.reader.server == reader.server]
        if len({*own, *there, *self._recent(reads)}) < limit:
            return True
        if own or len(there) < limit or self._recent(there):
            return False
        is_users_first = all(read.reader.uid != reader.uid for read in there)
        return is_users_first or len(there) < OVERRUN_MAX * limit

    def hold(self, key: str, reader: RemoteReader, node: str, until: float) -> None:
        """Starts a node's turn, or extends it."""
        if self.node_of(key) == node:
            self.reads[key].until = until
        else:
            self.reads[key] = RemoteRead(reader, node, self._clock.now, until)

    def expire(self) -> None:
        self.reads = {key: read for key, read in self.reads.items() if read.until > self._clock.now}

    def _recent(self, reads: Iterable[RemoteRead]) -> list[RemoteRead]:
        return [r for r in reads if not self._clock.has_passed(SLOW_HEARTBEATS, r.began_at)]
