"""Chooses the nodes for a request's leases."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from rackbank.common.errors import Failure
from rackbank.scheduling import limits
from rackbank.scheduling.allocator.pool import NodePool, PoolNode
from rackbank.scheduling.allocator.requests import LeaseRequest
from rackbank.scheduling.leases.messages import ResourceRequest
from rackbank.scheduling.resources import Resources
from rackbank.topology.location import ROOT, domains

_REPLICA_SAMPLE = 32


def named_nodes(pool: NodePool, need: ResourceRequest) -> list[PoolNode]:
    if len(need.places) == 1:
        return pool.in_place(need.places[0])
    return list(dict.fromkeys(node for place in need.places for node in pool.in_place(place)))


def allowed_nodes(pool: NodePool, need: ResourceRequest) -> list[PoolNode]:
    return named_nodes(pool, need) if need.strict else pool.in_place(ROOT)


def might_run_on(pool: NodePool, request: LeaseRequest) -> Callable[[str], bool]:
    """Whether a node would do, once it has room."""
    need = request.latest.resources
    named = {node.name for node in named_nodes(pool, need)} if need.strict else pool.nodes

    def would_do(name: str) -> bool:
        node = pool.nodes[name]
        fits = name in named and need.size.fits(node.heartbeat.spec.capacity)
        return fits and request.may_use(node)

    return would_do


def candidate_nodes(pool: NodePool, request: LeaseRequest) -> Iterator[PoolNode]:
    """A node for each lease in turn: one held for it, one that it names, their racks, then any.

    Each is to be booked before the next is asked for.
    """
    need = request.latest.resources

    def has_room(node: PoolNode) -> bool:
        return need.size.fits(node.free) and request.may_use(node)

    named = named_nodes(pool, need)
    racks = (
        () if need.strict else {pool.nodes[p].location: 0 for p in need.places if p in pool.nodes}
    )
    nearby = (node for rack in racks if rack not in need.places for node in pool.in_place(rack))
    for node in itertools.chain(request.reserved, named, nearby):
        while node.free.millicores and has_room(node):
            yield node
    while not need.strict and (
        found := next(filter(has_room, pool.with_room(need.size, need.labels)), None)
    ):
        while has_room(found):
            yield found


def fits_anywhere(pool: NodePool, size: Resources) -> bool:
    return any(size.fits(node.free) for node in pool.with_room(size, ()))


def gang_nodes(pool: NodePool, request: LeaseRequest) -> list[PoolNode]:
    """A node for every lease, or none."""
    need, count = request.latest.resources, request.outstanding
    choices = [named_nodes(pool, need)]
    if not need.strict:
        choices.append([*request.reserved, *pool.with_room(need.size, need.labels)])
    for nodes in choices:
        room = {node: need.size.count_in(node.free) for node in nodes if request.may_use(node)}
        if packed := pack(room, count):
            return packed
    return []


def pack(room: Mapping[PoolNode, int], count: int) -> list[PoolNode]:
    """Puts so many leases as close together as the room on each node allows.

    The greatest distance between two of them is set by the smallest domain that holds them all, so
    the deepest one with room is taken. Within it, the fullest racks and nodes make the fewest hops.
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
    """Members with their addresses: in different racks, where there are enough."""
    nodes = pool.node_list
    for count in (min(len(nodes), _REPLICA_SAMPLE), len(nodes)):
        sample = [n for n in rng.sample(nodes, count) if not (n.is_silent or n.name in avoid)]
        if len(sample) >= limits.REPLICAS:
            break
    chosen: list[PoolNode] = []
    for _ in range(min(limits.REPLICAS, len(sample))):
        taken = {node.location for node in chosen}
        chosen.append(best := min(sample, key=lambda n: (not n.is_open, n.location in taken)))
        sample.remove(best)
    if not chosen:
        raise Failure("no member could store it; see that their disks have room")
    return {node.name: node.address for node in chosen}
