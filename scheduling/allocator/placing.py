"""Chooses the nodes for a request's leases."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from rackbank.scheduling.allocator.pool import Node, Pool
from rackbank.scheduling.allocator.requests import Request
from rackbank.scheduling.resources import Size
from rackbank.scheduling.wire.leases import Need
from rackbank.topology.location import ROOT, domains


def named_nodes(pool: Pool, need: Need) -> list[Node]:
    if len(need.places) == 1:
        return pool.in_place(need.places[0])
    return list(dict.fromkeys(node for place in need.places for node in pool.in_place(place)))


def allowed_nodes(pool: Pool, need: Need) -> list[Node]:
    return named_nodes(pool, need) if need.strict else pool.in_place(ROOT)


def might_run_on(pool: Pool, request: Request) -> Callable[[str], bool]:
    """Whether a node would do, once it has room."""
    need = request.ask.need
    named = {node.name for node in named_nodes(pool, need)} if need.strict else pool.nodes

    def would_do(name: str) -> bool:
        node = pool.nodes[name]
        fits = name in named and need.size.fits(node.stock.supply.capacity)
        return fits and request.may_use(node)

    return would_do


def one_by_one(pool: Pool, request: Request) -> Iterator[Node]:
    """A node for each lease in turn: one held for it, one that it names, their racks, then any.

    Each is to be booked before the next is asked for.
    """
    need = request.ask.need

    def has_room(node: Node) -> bool:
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


def fits_anywhere(pool: Pool, size: Size) -> bool:
    return any(size.fits(node.free) for node in pool.with_room(size, ()))


def all_at_once(pool: Pool, request: Request) -> list[Node]:
    """A node for every lease, or none."""
    need, count = request.ask.need, request.outstanding
    choices = [named_nodes(pool, need)]
    if not need.strict:
        choices.append([*request.reserved, *pool.with_room(need.size, need.labels)])
    for nodes in choices:
        room = {node: need.size.times_in(node.free) for node in nodes if request.may_use(node)}
        if packed := pack(room, count):
            return packed
    return []


def pack(room: Mapping[Node, int], count: int) -> list[Node]:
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
    packed: list[Node] = []
    for node in inside:
        packed += [node] * min(room[node], count - len(packed))
    return packed
