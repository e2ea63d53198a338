"""The allocator's picture of the nodes: what each has, and who holds it."""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from rackbank.banking.policy.tree import ancestry
from rackbank.scheduling.limits import LEASES_PER_NODE_MAX
from rackbank.scheduling.resources import NOTHING, Size
from rackbank.scheduling.wire.leases import Lease, Stock, Supply
from rackbank.topology.location import domains

_Shelf = tuple[int, int, tuple[str, ...]]
"""Free millicores, the bits in the free memory, and labels."""


@dataclass(slots=True, eq=False)
class Part:
    """Some of a node, set aside for one owner."""

    lease: Lease
    state: Literal["offered", "booking", "resizing", "held"]
    since: float
    is_evicted: bool = False


@dataclass(slots=True, eq=False)
class Node:
    name: str
    stock: Stock
    heard_at: float
    parts: dict[str, Part] = field(default_factory=dict)
    taken: Size = NOTHING
    free: Size = NOTHING
    is_silent: bool = False
    shunned_until: float = -math.inf
    """After it refused a booking, or didn't answer."""
    reserved_for: str | None = None
    _shelf: _Shelf | None = None
    _counted: Supply | None = None

    @property
    def address(self) -> str:
        return self.stock.card.address

    @property
    def location(self) -> str:
        return self.stock.card.location

    @property
    def is_open(self) -> bool:
        return not (self.is_silent or self.stock.closed)

    @property
    def takes_bookings(self) -> bool:
        return self.is_open and self.shunned_until == -math.inf


def _standing(stock: Stock) -> tuple[object, ...]:
    return stock.card.location, stock.closed, stock.supply


def _count_out(counts: Counter[Supply], supply: Supply) -> None:
    counts[supply] -= 1
    if not counts[supply]:
        del counts[supply]


class Pool:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        """Every member, those without CPUs too."""
        self.by_domain: dict[str, dict[str, Node]] = {}
        self.supplies: Counter[Supply] = Counter()
        """Of the nodes that are open."""
        self.all_supplies: Counter[Supply] = Counter()
        self.listing: list[Node] = []
        """The same as `nodes`, to draw from at random."""
        self.total = NOTHING
        """Of the nodes that answer."""
        self.used: dict[str, Size] = {}
        """By class, parents included."""
        self.owned: dict[str, dict[str, Part]] = {}
        self.owned_size: dict[str, Size] = {}
        self._reserved: set[Node] = set()
        self._sizes: dict[str, Size] = {}
        self._shelves: dict[_Shelf, OrderedDict[str, Node]] = {}
        """Nodes with room, by how much, so that one is found at once among thousands."""

    @property
    def has_room(self) -> bool:
        return bool(self._shelves or self._reserved)

    def count_of(self, owner: str) -> int:
        return len(self.owned.get(owner, ()))

    def note(self, stock: Stock, now: float) -> Node:
        name = stock.card.name
        if (node := self.nodes.get(name)) is None:
            node = self.nodes[name] = Node(name, stock, now)
            self.listing.append(node)
        elif node.takes_bookings and _standing(stock) == _standing(node.stock):
            node.stock, node.heard_at = stock, now
            return node
        else:
            self._unlocate(node)
        node.stock, node.heard_at, node.is_silent = stock, now, False
        self._locate(node)
        if node.shunned_until <= now:
            node.shunned_until = -math.inf
        self.refile(node)
        return node

    def forget(self, node: Node) -> None:
        """It must be silent, and have no parts."""
        self._unlocate(node)
        self.listing.remove(node)
        del self.nodes[node.name], self._sizes[node.name]

    def add(self, node: Node, part: Part) -> None:
        node.parts[part.lease.id] = part
        self.owned.setdefault(part.lease.owner, {})[part.lease.id] = part
        self._charge(node, part.lease, part.lease.size)

    def remove(self, node: Node, part: Part) -> None:
        lease = part.lease
        del node.parts[lease.id], self.owned[lease.owner][lease.id]
        self._charge(node, lease, NOTHING.minus(lease.size))
        if not self.owned[lease.owner]:
            del self.owned[lease.owner], self.owned_size[lease.owner]

    def change(self, node: Node, part: Part, lease: Lease) -> None:
        self._charge(node, lease, lease.size.minus(part.lease.size))
        part.lease = lease

    def reserve(self, node: Node, owner: str | None) -> None:
        node.reserved_for = owner
        (self._reserved.add if owner else self._reserved.discard)(node)
        self._shelve(node)

    def refile(self, node: Node) -> None:
        """After anything about it has changed, but for its parts."""
        supply = node.stock.supply
        size = NOTHING if node.is_silent else supply.capacity
        self.total = self.total.plus(size).minus(self._sizes.get(node.name, NOTHING))
        self._sizes[node.name] = size
        if (counted := supply if node.is_open else None) != node._counted:
            if node._counted:
                _count_out(self.supplies, node._counted)
            self.supplies.update([counted] if counted else [])
            node._counted = counted
        self._shelve(node)

    def with_room(self, size: Size, labels: tuple[str, ...]) -> Iterator[Node]:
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

    def in_place(self, place: str) -> list[Node]:
        if place in self.by_domain:
            return list(self.by_domain[place].values())
        return [self.nodes[place]] if place in self.nodes else []

    def _charge(self, node: Node, lease: Lease, size: Size) -> None:
        node.taken = node.taken.plus(size)
        self.owned_size[lease.owner] = self.owned_size.get(lease.owner, NOTHING).plus(size)
        for name in ancestry(lease.service_class):
            self.used[name] = self.used.get(name, NOTHING).plus(size)
        self._shelve(node)

    def _shelve(self, node: Node) -> None:
        is_full, shelf = len(node.parts) >= LEASES_PER_NODE_MAX, None
        free = node.free = NOTHING if is_full else node.stock.supply.capacity.minus(node.taken)
        if min(free) > 0 and node.takes_bookings and not node.reserved_for:
            shelf = free.millicores, free.memory.bit_length(), node.stock.supply.labels
        if shelf == node._shelf:
            return
        if node._shelf:
            del self._shelves[node._shelf][node.name]
            if not self._shelves[node._shelf]:
                del self._shelves[node._shelf]
        if shelf:
            self._shelves.setdefault(shelf, OrderedDict())[node.name] = node
        node._shelf = shelf

    def _locate(self, node: Node) -> None:
        self.all_supplies[node.stock.supply] += 1
        for domain in domains(node.location):
            self.by_domain.setdefault(domain, {})[node.name] = node

    def _unlocate(self, node: Node) -> None:
        _count_out(self.all_supplies, node.stock.supply)
        for domain in domains(node.location):
            del self.by_domain[domain][node.name]
            if not self.by_domain[domain]:
                del self.by_domain[domain]
