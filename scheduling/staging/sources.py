"""Finds out, as the user, whether an input may be read and how it stands now."""

from typing import NamedTuple

from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.wire.requests import Problem
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
)
from rackbank.scheduling.errands import Call, Wait
from rackbank.scheduling.staging.chores import Fault, FromSource, Inspect, Seen
from rackbank.scheduling.staging.inputs import UNVERSIONED, Input
from rackbank.scheduling.wire import data
from rackbank.topology.text.inputs import listed


class Sight(NamedTuple):
    length: int
    stamp: str
    origin: FromSource | None = None
    """If this node can open it."""
    is_in_place: bool = False
    """Whether it is a whole file on this node's own disk, and so needs no copy."""


def sight(
    clock: SchedulerClock, member: MemberView, reader: data.Reader, given: Input, stamp: str = ""
) -> Coroutine[Sight | Fault]:
    """`stamp` is that of a copy, if there is one. Only the home that it names can confirm it."""
    if not given.is_registered:
        return (yield from _sight_shared(member, reader, given))
    if member.name in given.homes:
        here = yield from sight_at_home(member, reader, given)
        if isinstance(here, Sight) or len(given.homes) == 1:
            return here
    route = data.Route(member.name, data.key_of(given, reader.user.uid), given.homes, (), True)
    if isinstance(directions := (yield from ask_for_directions(clock, member, route)), Fault):
        return directions
    fault = Fault(f"none of the nodes that have it answers ({listed(given.homes)})")
    homes = sorted(directions.peers.items(), key=lambda home: home[0] != stamp.partition(" ")[0])
    for _, address in homes:
        match (yield Call(address, data.Vouch(given, reader), 5.0)):
            case data.Sighting(length, found):
                return Sight(length, found)
            case Problem(text):
                fault = Fault(text, is_lasting=True)
    return fault


def sight_at_home(
    member: MemberView, reader: data.Reader, given: Input
) -> Coroutine[Sight | Fault]:
    held = member.inventory.holding(given.source, given.offset or 0, given.length)
    if held is None:
        return Fault(f"{member.name} no longer has it registered", is_lasting=True)
    if held.local and held.owner not in (0, reader.user.uid):  # Or anyone could plant an input.
        return Fault(f"on {member.name} that is another user's name for a file", is_lasting=True)
    path, start = held.on_disk
    seen = yield Inspect(reader, path, member.policy.jobs.archive_timeout)
    if not isinstance(seen, Seen):
        return Fault(f"on {member.name}: {seen.text}", seen.is_lasting)
    if seen.length < start + given.length or (given.offset is None and seen.length > given.length):
        change = f"on {member.name} its size isn't what was registered; run `rackbank blocks add`"
        return Fault(change, is_lasting=True)
    origin = FromSource(reader, path, start, seen.stamp)
    return Sight(given.length, f"{member.name} {seen.stamp}", origin, seen.length == given.length)


def ask_for_directions(
    clock: SchedulerClock, member: MemberView, route: data.Route
) -> Coroutine[data.Directions | Fault]:
    """It waits for as long as the root says to, which may be for a turn at the archive."""
    answered_at = clock.now
    while not isinstance(reply := (yield Call(member.root, route)), data.Directions):
        answered_at = clock.now if reply else answered_at
        if clock.now - answered_at > member.policy.jobs.archive_timeout:
            return Fault("the cluster's root didn't say where to get it")
        yield Wait(0.25)
    return reply


def _sight_shared(
    member: MemberView, reader: data.Reader, given: Input
) -> Coroutine[Sight | Fault]:
    seen = yield Inspect(reader, given.source, member.policy.jobs.archive_timeout)
    if isinstance(seen, Fault):
        return seen
    is_versioned = given.version and not given.version.startswith(UNVERSIONED)
    if is_versioned and seen.version != given.version:
        return Fault("it has changed since the job was submitted", is_lasting=True)
    start, length = given.offset or 0, seen.length if given.offset is None else given.length
    was_seen = given.length or is_versioned
    if seen.length < start + length or (was_seen and length != given.length):
        return Fault("its size has changed since the job was submitted", is_lasting=True)
    return Sight(length, seen.stamp, FromSource(reader, given.source, start, seen.stamp))
