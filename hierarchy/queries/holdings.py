"""Where registered blocks and guests are. The managers say which nodes to ask, and those answer."""

from collections.abc import Sequence
from itertools import islice

from rackbank.hierarchy.context import Context
from rackbank.hierarchy.errands import Call, Errand
from rackbank.hierarchy.queries.walk import walk
from rackbank.hierarchy.wire.local import Locate, Result
from rackbank.hierarchy.wire.messages import Card
from rackbank.hierarchy.wire.requests import GONE, Found, Look, Problem
from rackbank.topology.blocks.holdings import GUESTS, Guest, Held, key_of
from rackbank.topology.blocks.index import Block, merged
from rackbank.topology.location import ROOT, natural_order

BLOCKS_PER_REPLY = 2500
"""With the longest paths, they still fit a frame."""
ASKED_AT_ONCE = 32
REPLICAS_MAX = 200_000
"""In one answer, as the member that gathers them has reports to send too."""


def look(context: Context, request: Look) -> Found:
    holdings = context.holdings
    if request.path is None:
        return Found(guests=(*holdings.guests, *holdings.vms))
    blocks = holdings.overlapping(request.path, request.start, request.end)
    page = islice(blocks, request.skip, request.skip + BLOCKS_PER_REPLY)
    return Found(tuple(Held(*block[:4]) for block in page), has_path=holdings.has(request.path))


def locate(context: Context, request: Locate) -> Errand[Result | Problem]:
    to_ask, is_complete = yield from _worth_asking(context, request.path)
    pending = [(card, 0) for card in to_ask]
    blocks: list[Block] = []
    has_path = False
    while pending:
        batch, pending = pending[:ASKED_AT_ONCE], pending[ASKED_AT_ONCE:]
        replies = yield [
            Call(card.address, Look(request.path, request.start, request.end, skip))
            for card, skip in batch
        ]
        for (card, skip), reply in zip(batch, replies, strict=True):
            if not isinstance(reply, Found):
                is_complete = False
                continue
            has_path = has_path or reply.has_path
            nodes = (card.name,)
            blocks += [Block(b.file, b.offset, b.length, b.encoding, nodes) for b in reply.blocks]
            if len(reply.blocks) == BLOCKS_PER_REPLY:
                pending.append((card, skip + BLOCKS_PER_REPLY))
        if len(blocks) > REPLICAS_MAX:
            return Problem(f"that is more than {REPLICAS_MAX:,} replicas; ask for less at a time")
    return Result({"blocks": merged(blocks), "has_path": has_path, "complete": is_complete})


def find_guests(context: Context) -> Errand[tuple[list[tuple[Guest, Card]], bool]]:
    """Every record of a guest, with its host, the latest generation last; and if that's all."""
    to_ask, is_complete = yield from _worth_asking(context, GUESTS)
    replies = yield [Call(card.address, Look()) for card in to_ask]
    guests = [
        (guest, card)
        for card, reply in zip(to_ask, replies, strict=True)
        if isinstance(reply, Found)
        for guest in reply.guests
    ]
    guests.sort(key=lambda each: (each[0].generation, each[1].name))
    return guests, is_complete and None not in replies


def guests(context: Context) -> Errand[Result]:
    records, is_complete = yield from find_guests(context)
    latest = {
        guest.name: {"name": guest.name, "host": card.name, "aliases": guest.aliases}
        for guest, card in records
    }
    listed = [latest[name] for name in sorted(latest, key=natural_order)]
    return Result({"guests": listed, "complete": is_complete})


def _worth_asking(context: Context, path: str) -> Errand[tuple[Sequence[Card], bool]]:
    found = yield from walk(context, key_of(path))
    return [entry.card for entry in found.members() if entry.state not in GONE], ROOT in found.rolls
