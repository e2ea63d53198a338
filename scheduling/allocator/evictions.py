"""Leases that have been told to go, for fairness or for a better placement."""

from rackbank.scheduling.allocator.pool import Part, Pool
from rackbank.scheduling.context import Context
from rackbank.scheduling.wire.leases import Evict


class Evictions:
    def __init__(self, context: Context, pool: Pool) -> None:
        self._context, self._pool = context, pool
        self.pending: list[Part] = []

    def evict(self, part: Part) -> None:
        part.is_evicted = True
        self.pending.append(part)
        self._context.send(part.lease.address, Evict(part.lease.id))

    def repeat(self) -> None:
        """For those that haven't gone, as the word may be lost, or the node's agent restart."""
        owned = self._pool.owned
        self.pending = [p for p in self.pending if p.lease.id in owned.get(p.lease.owner, ())]
        for part in self.pending:
            self._context.send(part.lease.address, Evict(part.lease.id))
