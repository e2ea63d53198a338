"""Chooses nodes: for a single lease, for a gang of leases, and for a job's or a VM's replicas."""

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


def named_nodes(pool: NodePool, resources: ResourceRequest) -> list[PoolNode]:
    """The nodes in the request's `places`."""
    if len(resources.places) == 1:
        return pool.in_place(resources.places[0])
    return list(dict.fromkeys(node for place in resources.places for node in pool.in_place(place)))


def allowed_nodes(pool: NodePool, resources: ResourceRequest) -> list[PoolNode]:
    return named_nodes(pool, resources) if resources.strict else pool.in_place(ROOT)


def might_run_on(pool: NodePool, request: LeaseRequest) -> Callable[[str], bool]:
    """Returns a test of whether the node with a given name would suit the request, if empty."""
    resources = request.resources
    names = {n.name for n in named_nodes(pool, resources)} if resources.strict else pool.nodes

    def would_suit(name: str) -> bool:
        node = pool.nodes[name]
        return name in names and resources.size.fits(node.spec.capacity) and request.may_use(node)

    return would_suit


def candidate_nodes(pool: NodePool, request: LeaseRequest) -> Iterator[PoolNode]:
    """Yields a node for each lease in turn. Create each lease before asking for the next node.

    Reserved nodes come first, then preferred nodes, then their racks. Then the fullest node with
    room is taken, which leaves large gaps for large requests.
    """
    resources, places, nodes = request.resources, request.resources.places, pool.nodes
    racks = () if resources.strict else {nodes[p].location: 0 for p in places if p in nodes}
    nearby = (node for rack in racks if rack not in places for node in pool.in_place(rack))
    for node in itertools.chain(request.reserved, named_nodes(pool, resources), nearby):
        while node.free.millicores and request.fits_on(node):
            yield node
    while not resources.strict:
        with_room = pool.with_room(resources.size, resources.labels)
        if (fullest := next(filter(request.fits_on, with_room), None)) is None:
            return
        while request.fits_on(fullest):
            yield fullest


def fits_anywhere(pool: NodePool, size: Resources) -> bool:
    return any(size.fits(node.free) for node in pool.with_room(size, ()))


def gang_nodes(pool: NodePool, request: LeaseRequest) -> list[PoolNode]:
    """A node for every lease of a gang, or no nodes if the gang doesn't fit."""
    resources, count = request.resources, request.outstanding
    choices = [named_nodes(pool, resources)]
    if not resources.strict:
        choices.append([*request.reserved, *pool.with_room(resources.size, resources.labels)])
    for nodes in choices:
        room = {node: resources.size.count_in(node.free) for node in nodes if request.may_use(node)}
        if packed := pack(room, count):
            return packed
    return []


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
