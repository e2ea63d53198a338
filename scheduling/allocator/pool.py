"""The allocator's picture of the cluster: each node's capacity, and the leases on each node."""

import math
import random
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from rackbank.common.errors import Failure
from rackbank.policy.classes import ancestry
from rackbank.scheduling.leases.messages import Lease, NodeHeartbeat, NodeSpec, ResourceRequest
from rackbank.scheduling.limits import LEASES_PER_NODE_MAX, REPLICAS
from rackbank.scheduling.resources import NO_RESOURCES, ResourceCounter, Resources
from rackbank.topology.location import ROOT, domains

_REPLICA_SAMPLE = 32
_BucketKey = tuple[int, int, tuple[str, ...]]
"""Free millicores, the bit length of the free memory, and labels."""


@dataclass(slots=True, eq=False)
class PoolLease:
    """A lease or an offer, as the allocator knows it."""

    lease: Lease
    state: Literal["offered", "creating", "resizing", "held"]
    since: float
    """When the lease was offered, created or last resized."""
    is_evicted: bool = False


@dataclass(slots=True, eq=False)
class PoolNode:
    """A member, as the allocator knows it."""

    name: str
    heartbeat: NodeHeartbeat
    last_heartbeat_at: float
    leases: dict[str, PoolLease] = field(default_factory=dict)
    used: Resources = NO_RESOURCES
    free: Resources = NO_RESOURCES
    is_silent: bool = False
    backoff_until: float = -math.inf
    """Set when the node refuses a lease or doesn't answer, and cleared by a later heartbeat."""
    reserved_for: str | None = None
    """The only owner that may get new leases here, if the node is reserved."""
    _bucket: _BucketKey | None = None
    _open_spec: NodeSpec | None = None

    @property
    def address(self) -> str:
        return self.heartbeat.member.address

    @property
    def location(self) -> str:
        return self.heartbeat.member.location

    @property
    def spec(self) -> NodeSpec:
        return self.heartbeat.spec

    @property
    def is_release_0_5(self) -> bool:
        return self.heartbeat.member.release.startswith("0.5.")

    @property
    def is_open(self) -> bool:
        return not (self.is_silent or self.heartbeat.closed_reason)

    @property
    def accepts_leases(self) -> bool:
        return self.is_open and self.backoff_until == -math.inf


def _index_keys(heartbeat: NodeHeartbeat) -> tuple[object, ...]:
    return heartbeat.member.location, heartbeat.closed_reason, heartbeat.spec


def _decrement(counts: Counter[NodeSpec], spec: NodeSpec) -> None:
    counts[spec] -= 1
    if not counts[spec]:
        del counts[spec]


class NodePool:
    """Every member, with indexes by domain and by free room, and totals by class and by owner."""

    def __init__(self) -> None:
        self.nodes: dict[str, PoolNode] = {}
        """Includes members that have no CPUs."""
        self.node_list: list[PoolNode] = []
        """The values of `nodes`, for random sampling."""
        self.by_domain: dict[str, dict[str, PoolNode]] = {}
        self.open_specs, self.all_specs = Counter[NodeSpec](), Counter[NodeSpec]()
        self.total = NO_RESOURCES
        """The capacity of the nodes that aren't silent."""
        self.by_owner: dict[str, dict[str, PoolLease]] = {}
        self.used_by_class, self.used_by_owner = ResourceCounter(), ResourceCounter()
        """A lease counts towards its class and all that class's ancestors."""
        self._reserved: set[PoolNode] = set()
        self._capacities = ResourceCounter()
        self._buckets: dict[_BucketKey, OrderedDict[str, PoolNode]] = {}
        """The nodes with room, by how much, so that one is found quickly among thousands."""

    @property
    def has_room(self) -> bool:
        return bool(self._buckets or self._reserved)

    def on_heartbeat(self, heartbeat: NodeHeartbeat, now: float) -> PoolNode:
        name = heartbeat.member.name
        if (node := self.nodes.get(name)) is None:
            node = self.nodes[name] = PoolNode(name, heartbeat, now)
            self.node_list.append(node)
        elif node.accepts_leases and _index_keys(heartbeat) == _index_keys(node.heartbeat):
            node.heartbeat, node.last_heartbeat_at = heartbeat, now
            return node
        else:
            self._remove_from_indexes(node)
        node.heartbeat, node.last_heartbeat_at, node.is_silent = heartbeat, now, False
        self.all_specs[node.spec] += 1
        for domain in domains(node.location):
            self.by_domain.setdefault(domain, {})[name] = node
        if node.backoff_until <= now:
            node.backoff_until = -math.inf
        self.reindex(node)
        return node

    def forget(self, node: PoolNode) -> None:
        """Removes a node, which must be silent and have no leases."""
        self._remove_from_indexes(node)
        self.node_list.remove(node)
        del self.nodes[node.name], self._capacities[node.name]

    def add(self, node: PoolNode, entry: PoolLease) -> None:
        node.leases[entry.lease.id] = entry
        self.by_owner.setdefault(entry.lease.owner, {})[entry.lease.id] = entry
        self._charge(node, entry.lease, entry.lease.size)

    def remove(self, node: PoolNode, entry: PoolLease) -> None:
        lease = entry.lease
        del node.leases[lease.id], self.by_owner[lease.owner][lease.id]
        self._charge(node, lease, NO_RESOURCES.minus(lease.size))
        if not self.by_owner[lease.owner]:
            del self.by_owner[lease.owner], self.used_by_owner[lease.owner]

    def change(self, node: PoolNode, entry: PoolLease, lease: Lease) -> None:
        self._charge(node, lease, lease.size.minus(entry.lease.size))
        entry.lease = lease

    def reserve(self, node: PoolNode, owner: str | None) -> None:
        node.reserved_for = owner
        (self._reserved.add if owner else self._reserved.discard)(node)
        self._rebucket(node)

    def reindex(self, node: PoolNode) -> None:
        """Call this after any change to a node, other than to its leases."""
        spec = node.spec
        size = NO_RESOURCES if node.is_silent else spec.capacity
        self.total = self.total.plus(size).minus(self._capacities[node.name])
        self._capacities[node.name] = size
        if (open_spec := spec if node.is_open else None) != node._open_spec:
            if node._open_spec:
                _decrement(self.open_specs, node._open_spec)
            self.open_specs.update([open_spec] if open_spec else [])
            node._open_spec = open_spec
        self._rebucket(node)

    def with_room(self, size: Resources, labels: tuple[str, ...]) -> Iterator[PoolNode]:
        """Yields the fullest nodes first. Memory is bucketed coarsely, so check each node's."""
        bits = size.memory.bit_length()
        buckets = [
            (bucket[1] == bits, bucket)
            for bucket in self._buckets
            if bucket[0] >= size.millicores and bucket[1] >= bits
            if not labels or set(labels) <= set(bucket[2])
        ]
        for _, bucket in sorted(buckets):
            yield from self._buckets[bucket].values()

    def in_place(self, place: str) -> list[PoolNode]:
        """The nodes in a domain, or the one node that has this name."""
        if place in self.by_domain:
            return list(self.by_domain[place].values())
        return [self.nodes[place]] if place in self.nodes else []

    def named_nodes(self, resources: ResourceRequest) -> list[PoolNode]:
        """The nodes in a request's `places`."""
        if len(places := resources.places) == 1:
            return self.in_place(places[0])
        return list(dict.fromkeys(node for place in places for node in self.in_place(place)))

    def allowed_nodes(self, resources: ResourceRequest) -> list[PoolNode]:
        return self.named_nodes(resources) if resources.strict else self.in_place(ROOT)

    def has_room_for(self, size: Resources) -> bool:
        return any(size.fits(node.free) for node in self.with_room(size, ()))

    def _charge(self, node: PoolNode, lease: Lease, size: Resources) -> None:
        node.used = node.used.plus(size)
        self.used_by_owner.add(lease.owner, size)
        for name in ancestry(lease.service_class):
            self.used_by_class.add(name, size)
            if not any(self.used_by_class[name]):
                del self.used_by_class[name]
        self._rebucket(node)

    def _rebucket(self, node: PoolNode) -> None:
        is_full, bucket = len(node.leases) >= LEASES_PER_NODE_MAX, None
        free = node.free = NO_RESOURCES if is_full else node.spec.capacity.minus(node.used)
        if min(free) > 0 and node.accepts_leases and not node.reserved_for:
            bucket = free.millicores, free.memory.bit_length(), node.spec.labels
        if bucket == node._bucket:
            return
        if node._bucket:
            del self._buckets[node._bucket][node.name]
            if not self._buckets[node._bucket]:
                del self._buckets[node._bucket]
        if bucket:
            self._buckets.setdefault(bucket, OrderedDict())[node.name] = node
        node._bucket = bucket

    def _remove_from_indexes(self, node: PoolNode) -> None:
        _decrement(self.all_specs, node.spec)
        for domain in domains(node.location):
            del self.by_domain[domain][node.name]
            if not self.by_domain[domain]:
                del self.by_domain[domain]


def pack(room: Mapping[PoolNode, int], count: int) -> list[PoolNode]:
    """Places `count` leases as close together as possible. `room` gives each node's free slots.

    The greatest distance between two leases is set by the smallest domain that holds them all, so
    the deepest domain with room is taken. Its racks and nodes with most slots are filled first.
    """
    if sum(room.values()) < count:
        return []
    paths = {node: (*domains(node.location), node.name) for node, slots in room.items() if slots}
    slots_in: Counter[str] = Counter()
    height: Counter[str] = Counter()
    for node, path in paths.items():
        for depth, place in enumerate(path):
            slots_in[place] += room[node]
            height[place] = max(height[place], len(path) - depth)
    best = min(
        (place for place, slots in slots_in.items() if slots >= count),
        key=lambda place: (height[place], slots_in[place], place),
    )
    inside = [node for node, path in paths.items() if best in path]
    inside.sort(key=lambda node: [(-slots_in[place], place) for place in paths[node]])
    packed: list[PoolNode] = []
    for node in inside:
        packed += [node] * min(room[node], count - len(packed))
    return packed


def spread_replicas(pool: NodePool, rng: random.Random, avoid: tuple[str, ...]) -> dict[str, str]:
    """Picks members to store a record, in different racks if possible. Gives their addresses."""
    nodes = pool.node_list
    for count in (min(len(nodes), _REPLICA_SAMPLE), len(nodes)):
        sample = [n for n in rng.sample(nodes, count) if not (n.is_silent or n.name in avoid)]
        if len(sample) >= REPLICAS:
            break
    chosen: list[PoolNode] = []
    for _ in range(min(REPLICAS, len(sample))):
        taken = {node.location for node in chosen}
        chosen.append(best := min(sample, key=lambda n: (not n.is_open, n.location in taken)))
        sample.remove(best)
    if not chosen:
        raise Failure("no member could store it; see that their disks have room")
    return {node.name: node.address for node in chosen}
