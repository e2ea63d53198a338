"""The allocator's picture of the nodes: what each has, and who holds it."""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from rackbank.policy.classes import ancestry
from rackbank.scheduling.leases.messages import Lease, NodeHeartbeat, NodeSpec
from rackbank.scheduling.limits import LEASES_PER_NODE_MAX
from rackbank.scheduling.resources import NO_RESOURCES, Resources
from rackbank.topology.location import domains

_BucketKey = tuple[int, int, tuple[str, ...]]
"""Free millicores, the bits in the free memory, and labels."""


@dataclass(slots=True, eq=False)
class PoolLease:
    """Some of a node, set aside for one owner."""

    lease: Lease
    state: Literal["offered", "booking", "resizing", "held"]
    since: float
    is_evicted: bool = False


@dataclass(slots=True, eq=False)
class PoolNode:
    name: str
    heartbeat: NodeHeartbeat
    last_heartbeat_at: float
    leases: dict[str, PoolLease] = field(default_factory=dict)
    used: Resources = NO_RESOURCES
    free: Resources = NO_RESOURCES
    is_silent: bool = False
    backoff_until: float = -math.inf
    """After it refused a booking, or didn't answer."""
    reserved_for: str | None = None
    _shelf: _BucketKey | None = None
    _counted: NodeSpec | None = None

    @property
    def address(self) -> str:
        return self.heartbeat.member.address

    @property
    def location(self) -> str:
        return self.heartbeat.member.location

    @property
    def is_open(self) -> bool:
        return not (self.is_silent or self.heartbeat.closed_reason)

    @property
    def accepts_leases(self) -> bool:
        return self.is_open and self.backoff_until == -math.inf


def _index_keys(stock: NodeHeartbeat) -> tuple[object, ...]:
    return stock.member.location, stock.closed_reason, stock.spec


def _decrement(counts: Counter[NodeSpec], supply: NodeSpec) -> None:
    counts[supply] -= 1
    if not counts[supply]:
        del counts[supply]


class NodePool:
    def __init__(self) -> None:
        self.nodes: dict[str, PoolNode] = {}
        """Every member, those without CPUs too."""
        self.by_domain: dict[str, dict[str, PoolNode]] = {}
        self.open_specs: Counter[NodeSpec] = Counter()
        """Of the nodes that are open."""
        self.all_specs: Counter[NodeSpec] = Counter()
        self.node_list: list[PoolNode] = []
        """The same as `nodes`, to draw from at random."""
        self.total = NO_RESOURCES
        """Of the nodes that answer."""
        self.used_by_class: dict[str, Resources] = {}
        """By class, parents included."""
        self.by_owner: dict[str, dict[str, PoolLease]] = {}
        self.used_by_owner: dict[str, Resources] = {}
        self._reserved: set[PoolNode] = set()
        self._sizes: dict[str, Resources] = {}
        self._shelves: dict[_BucketKey, OrderedDict[str, PoolNode]] = {}
        """Nodes with room, by how much, so that one is found at once among thousands."""

    @property
    def has_room(self) -> bool:
        return bool(self._shelves or self._reserved)

    def lease_count(self, owner: str) -> int:
        return len(self.by_owner.get(owner, ()))

    def on_heartbeat(self, stock: NodeHeartbeat, now: float) -> PoolNode:
        name = stock.member.name
        if (node := self.nodes.get(name)) is None:
            node = self.nodes[name] = PoolNode(name, stock, now)
            self.node_list.append(node)
        elif node.accepts_leases and _index_keys(stock) == _index_keys(node.heartbeat):
            node.heartbeat, node.last_heartbeat_at = stock, now
            return node
        else:
            self._unlocate(node)
        node.heartbeat, node.last_heartbeat_at, node.is_silent = stock, now, False
        self._locate(node)
        if node.backoff_until <= now:
            node.backoff_until = -math.inf
        self.reindex(node)
        return node

    def forget(self, node: PoolNode) -> None:
        """It must be silent, and have no parts."""
        self._unlocate(node)
        self.node_list.remove(node)
        del self.nodes[node.name], self._sizes[node.name]

    def add(self, node: PoolNode, part: PoolLease) -> None:
        node.leases[part.lease.id] = part
        self.by_owner.setdefault(part.lease.owner, {})[part.lease.id] = part
        self._charge(node, part.lease, part.lease.size)

    def remove(self, node: PoolNode, part: PoolLease) -> None:
        lease = part.lease
        del node.leases[lease.id], self.by_owner[lease.owner][lease.id]
        self._charge(node, lease, NO_RESOURCES.minus(lease.size))
        if not self.by_owner[lease.owner]:
            del self.by_owner[lease.owner], self.used_by_owner[lease.owner]

    def change(self, node: PoolNode, part: PoolLease, lease: Lease) -> None:
        self._charge(node, lease, lease.size.minus(part.lease.size))
        part.lease = lease

    def reserve(self, node: PoolNode, owner: str | None) -> None:
        node.reserved_for = owner
        (self._reserved.add if owner else self._reserved.discard)(node)
        self._shelve(node)

    def reindex(self, node: PoolNode) -> None:
        """After anything about it has changed, but for its parts."""
        supply = node.heartbeat.spec
        size = NO_RESOURCES if node.is_silent else supply.capacity
        self.total = self.total.plus(size).minus(self._sizes.get(node.name, NO_RESOURCES))
        self._sizes[node.name] = size
        if (counted := supply if node.is_open else None) != node._counted:
            if node._counted:
                _decrement(self.open_specs, node._counted)
            self.open_specs.update([counted] if counted else [])
            node._counted = counted
        self._shelve(node)

    def with_room(self, size: Resources, labels: tuple[str, ...]) -> Iterator[PoolNode]:
        """The tightest first, which leaves large gaps for large requests. Some may lack memory."""
        bits = size.memory.bit_length()
        shelves = [
            (shelf[1] == bits, shelf)
            for shelf in self._shelves
            if shelf[0] >= size.millicores and shelf[1] >= bits
            if not labels or set(labels) <= set(shelf[2])
        ]
        for _, shelf in sorted(shelves):
            yield from self._shelves[shelf].values()

    def in_place(self, place: str) -> list[PoolNode]:
        if place in self.by_domain:
            return list(self.by_domain[place].values())
        return [self.nodes[place]] if place in self.nodes else []

    def _charge(self, node: PoolNode, lease: Lease, size: Resources) -> None:
        node.used = node.used.plus(size)
        self.used_by_owner[lease.owner] = self.used_by_owner.get(lease.owner, NO_RESOURCES).plus(
            size
        )
        for name in ancestry(lease.service_class):
            self.used_by_class[name] = self.used_by_class.get(name, NO_RESOURCES).plus(size)
        self._shelve(node)

    def _shelve(self, node: PoolNode) -> None:
        is_full, shelf = len(node.leases) >= LEASES_PER_NODE_MAX, None
        free = node.free = (
            NO_RESOURCES if is_full else node.heartbeat.spec.capacity.minus(node.used)
        )
        if min(free) > 0 and node.accepts_leases and not node.reserved_for:
            shelf = free.millicores, free.memory.bit_length(), node.heartbeat.spec.labels
        if shelf == node._shelf:
            return
        if node._shelf:
            del self._shelves[node._shelf][node.name]
            if not self._shelves[node._shelf]:
                del self._shelves[node._shelf]
        if shelf:
            self._shelves.setdefault(shelf, OrderedDict())[node.name] = node
        node._shelf = shelf

    def _locate(self, node: PoolNode) -> None:
        self.all_specs[node.heartbeat.spec] += 1
        for domain in domains(node.location):
            self.by_domain.setdefault(domain, {})[node.name] = node

    def _unlocate(self, node: PoolNode) -> None:
        _decrement(self.all_specs, node.heartbeat.spec)
        for domain in domains(node.location):
            del self.by_domain[domain][node.name]
            if not self.by_domain[domain]:
                del self.by_domain[domain]
