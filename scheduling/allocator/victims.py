"""Chooses the leases to preempt for a request: for room on nodes, and for room under a `max`."""

import math

from rackbank.policy.classes import Policy, ancestry
from rackbank.scheduling.allocator import drf
from rackbank.scheduling.allocator.pool import NodePool, PoolLease, PoolNode
from rackbank.scheduling.allocator.requests import LeaseRequest
from rackbank.scheduling.resources import ResourceCounter


class VictimChoice:
    """One choice of victims. The youngest leases go first, as they have the least work to lose."""

    def __init__(
        self,
        policy: Policy,
        pool: NodePool,
        request: LeaseRequest,
        kept: ResourceCounter,
        expected: ResourceCounter,
    ) -> None:
        """`expected` is what each class will hold, and `kept` what it can't be made to give up."""
        self._policy, self._pool, self._request, self._kept = policy, pool, request, kept
        self._class, self._size = request.resources.service_class, request.resources.size
        self.expected = ResourceCounter(expected)
        """What each class will hold without the victims."""
        self.victims: dict[PoolLease, None] = {}
        self.nodes: list[PoolNode] = []
        """Where the request's leases will fit."""

    def choose(self, count: int) -> int:
        """Makes room for up to `count` leases, and returns for how many it could."""
        count = self._clear_nodes(count)
        for name in self._headrooms():
            owned = (entry for each in self._pool.by_owner.values() for entry in each.values())
            inside = (entry for entry in owned if name in ancestry(entry.lease.service_class))
            lack = count * self._size.millicores - self._headrooms()[name]
            for entry in sorted(inside, key=lambda each: -each.since) if lack > 0 else ():
                if lack > 0 and self._evict(entry):
                    lack -= entry.lease.size.millicores
            count = max(0, min(count, int(self._headrooms()[name] // self._size.millicores)))
        return count

    def _headrooms(self) -> dict[str, float]:
        return drf.headrooms(self._policy, self._class, self._pool.total, self.expected)

    def _clear_nodes(self, wanted: int) -> int:
        size, request, count = self._size, self._request, wanted
        full = [n for n, left in self._headrooms().items() if left < wanted * size.millicores]

        def order(entry: PoolLease) -> tuple[int, float]:
            """Leases under a `max` that is in the way come first, as some must go anyway."""
            above = set(ancestry(entry.lease.service_class)) if full else set()
            return -len(above.intersection(full)), -entry.since

        def node_order(node: PoolNode) -> tuple[bool, tuple[int, float]]:
            first = min(map(order, node.leases.values()), default=(0, -math.inf))
            return not size.fits(node.free), first

        nodes = filter(request.may_use, self._pool.allowed_nodes(request.resources))
        for node in sorted(nodes, key=node_order):
            if count <= 0:
                break
            free, slots = node.free, size.count_in(node.free)
            tried: list[PoolLease] = []
            for entry in sorted(node.leases.values(), key=order):
                if slots < count and self._evict(entry):
                    free = free.plus(entry.lease.size)
                    tried.append(entry)
                    if size.count_in(free) > slots:
                        slots, tried = size.count_in(free), []
            for entry in tried:  # Evicting these would free no further slot.
                del self.victims[entry]
                drf.charge(self.expected, entry.lease.service_class, entry.lease.size)
            self.nodes += [node] if slots else []
            count -= slots
        return wanted - max(0, count)

    def _evict(self, entry: PoolLease) -> bool:
        """Adds a lease to the victims, if its class can spare it."""
        lease, total = entry.lease, self._pool.total
        if entry.state != "held" or entry.is_evicted or lease.is_vm or entry in self.victims:
            return False
        name = lease.service_class
        left = self.expected[name].minus(lease.size).dominant_share(total)
        if name == self._class or left < self._kept[name].dominant_share(total):
            return False
        self.victims[entry] = None
        drf.charge(self.expected, name, lease.size.times(-1))
        return True
