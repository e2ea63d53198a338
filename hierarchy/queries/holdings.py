"""Where registered blocks and guests are. The managers say which nodes to ask, and those answer."""

from collections.abc import Sequence

from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.errands import Call
from rackbank.hierarchy.queries.walk import walk
from rackbank.hierarchy.tree.lineage import TreeView
from rackbank.hierarchy.wire.local import GetGuests, Locate, Result
from rackbank.hierarchy.wire.messages import Card
from rackbank.hierarchy.wire.requests import GONE, Found, Look, Problem
from rackbank.topology.blocks.holdings import GUESTS, Guest, key_of
from rackbank.topology.blocks.index import Block, merged
from rackbank.topology.location import ROOT, natural_order

BLOCKS_PER_REPLY = 2500
"""With the longest paths, this many blocks still fit a frame."""
NODES_AT_ONCE = 32
REPLICAS_MAX = 200_000
"""The most block replicas in one answer, since the member that gathers them must keep reporting."""


def locate(view: TreeView, request: Locate) -> Coroutine[Result | Problem]:
    """Finds the registered blocks of a path, and the nodes that hold each block."""
    to_ask, is_complete = yield from _possible_hosts(view, request.path)
    pending = [(host, 0) for host in to_ask]
    blocks: list[Block] = []
    has_path = False
    while pending:
        batch, pending = pending[:NODES_AT_ONCE], pending[NODES_AT_ONCE:]
        replies = yield [
            Call(host.address, Look(request.path, request.start, request.end, skip))
            for host, skip in batch
        ]
        for (host, skip), reply in zip(batch, replies, strict=True):
            if not isinstance(reply, Found):
                is_complete = False
                continue
            has_path = has_path or reply.has_path
            nodes = (host.name,)
            blocks += [Block(b.file, b.offset, b.length, b.encoding, nodes) for b in reply.blocks]
            if len(reply.blocks) == BLOCKS_PER_REPLY:
                pending.append((host, skip + BLOCKS_PER_REPLY))
        if len(blocks) > REPLICAS_MAX:
            return Problem(f"that is more than {REPLICAS_MAX:,} replicas; ask for less at a time")
    return Result({"blocks": merged(blocks), "has_path": has_path, "complete": is_complete})


def find_guests(view: TreeView) -> Coroutine[tuple[list[tuple[Guest, Card]], bool]]:
    """Each guest record with its host, the latest generation last; and whether all answered."""
    to_ask, is_complete = yield from _possible_hosts(view, GUESTS)
    replies = yield [Call(host.address, Look()) for host in to_ask]
    guests = [
        (guest, host)
        for host, reply in zip(to_ask, replies, strict=True)
        if isinstance(reply, Found)
        for guest in reply.guests
    ]
    guests.sort(key=lambda each: (each[0].generation, each[1].name))
    return guests, is_complete and None not in replies


def get_guests(view: TreeView, _: GetGuests) -> Coroutine[Result]:
    records, is_complete = yield from find_guests(view)
    latest = {
        guest.name: {"name": guest.name, "host": host.name, "aliases": guest.aliases}
        for guest, host in records
    }
    listed = [latest[name] for name in sorted(latest, key=natural_order)]
    return Result({"guests": listed, "complete": is_complete})


def _possible_hosts(view: TreeView, path: str) -> Coroutine[tuple[Sequence[Card], bool]]:
    """The live nodes whose inventories may have the path; and whether the root answered."""
    found = yield from walk(view, key_of(path))
    return [entry.card for entry in found.members() if entry.state not in GONE], ROOT in found.rolls
