"""Leases that have been told to go, for fairness or for a better placement."""

from rackbank.scheduling.allocator.pool import Part, Pool
from rackbank.scheduling.environment import (
    SchedulerOutbox,
)
from rackbank.scheduling.wire.leases import Evict


class Evictions:
    def __init__(self, outbox: SchedulerOutbox, pool: Pool) -> None:
        self._outbox, self._pool = outbox, pool
        self.pending: list[Part] = []

    def evict(self, part: Part) -> None:
        part.is_evicted = True
        self.pending.append(part)
        self._outbox.send(part.lease.address, Evict(part.lease.id))

    def repeat(self) -> None:
        """For those that haven't gone, as the word may be lost, or the node's agent restart."""
        owned = self._pool.owned
        self.pending = [p for p in self.pending if p.lease.id in owned.get(p.lease.owner, ())]
        for part in self.pending:
            self._outbox.send(part.lease.address, Evict(part.lease.id))
