"""Round trips between members, as the sender of each times it.

A member knows the one to its manager from its reports and their grants. Any other is probed when
it is asked for. The least of several is taken, since all that disturbs a sample adds to it.
"""

import math

from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.errands import Call, Echo
from rackbank.hierarchy.queries.walk import walk
from rackbank.hierarchy.tree.lineage import TreeView
from rackbank.hierarchy.tree.position import Position
from rackbank.hierarchy.wire.local import GetLatency, Result
from rackbank.hierarchy.wire.requests import SOUNDED_MAX, Problem, Sound, Soundings

PINGS = 5
PAIRS_MAX = 10_000
SOURCES_AT_ONCE = 16


def measure_rtt(own_address: str, membership: Position, request: Sound) -> Coroutine[Soundings]:
    """Times this member's round trips to the targets.

    The round trip to the manager is known from reports and their grants. Any other target is pinged
    several times, and the shortest time counts, since whatever disturbs a sample lengthens it.
    """
    known = {own_address: 0.0}
    if membership.uplink and (passive := membership.uplink.round_trip_s()) is not None:
        known[membership.uplink.address] = passive
    to_ping = [address for address in request.targets if address not in known]
    for attempt in range(PINGS):
        for address, seconds in zip(to_ping, (yield [*map(Echo, to_ping)]), strict=True):
            if seconds is not None:
                known[address] = min(known.get(address, math.inf), seconds)
        if attempt:  # A target that has been silent twice is given up.
            to_ping = [address for address in to_ping if address in known]
    return Soundings(tuple(known.get(address) for address in request.targets))


def get_latency(view: TreeView, request: GetLatency) -> Coroutine[Result | Problem]:
    """A row of round trips for each source, with None for a pair that couldn't be measured."""
    if len(request.sources) * len(request.targets) > PAIRS_MAX:
        return Problem(f"latency is probed for up to {PAIRS_MAX:,} pairs at a time; name fewer")
    addresses = {each.name: each.address for each in (yield from walk(view)).alive()}
    sources, targets = (
        list(dict.fromkeys(addresses[name] for name in names if name in addresses))
        for names in (request.sources, request.targets)
    )
    seconds: dict[tuple[str | None, str | None], float | None] = {}
    for first_target in range(0, len(targets), SOUNDED_MAX):
        batch = tuple(targets[first_target : first_target + SOUNDED_MAX])
        for first_source in range(0, len(sources), SOURCES_AT_ONCE):
            asked = sources[first_source : first_source + SOURCES_AT_ONCE]
            replies = yield [Call(source, Sound(batch)) for source in asked]
            for source, reply in zip(asked, replies, strict=True):
                found = reply.seconds if isinstance(reply, Soundings) else ()
                seconds |= {(source, to): each for to, each in zip(batch, found, strict=False)}
    rows = [
        [seconds.get((addresses.get(source), addresses.get(to))) for to in request.targets]
        for source in request.sources
    ]
    return Result({"rows": rows})
