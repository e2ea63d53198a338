"""Replication of member lists."""

import math

from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.clock import MemberClock
from rackbank.hierarchy.context import MemberSettings
from rackbank.hierarchy.errands import Call
from rackbank.hierarchy.tree.position import Position
from rackbank.hierarchy.tree.seat import Seat
from rackbank.hierarchy.wire.requests import (
    CopyRoll,
    Done,
    Entry,
    Forget,
    Problem,
    Roll,
    Sighting,
    Survey,
)
from rackbank.topology.location import domains

SAMPLE_MIN, SAMPLE_MAX = 8, 64
SAMPLED_MAX = 512
"""The total size of the samples that one manager keeps, unless each would be below `SAMPLE_MIN`."""
CHILDREN_PER_PERIOD = 100
"""A long list is copied less often, so that a changing rack costs no more than its reports do."""
BOOST_DEAD_BAND = 0.03


class RollCopier:
    """Keeps copies of a seat's member list where they are needed once the manager is gone.

    The successors get the whole list, so that the dead stay listed after a takeover and `status`
    has someone to ask. The manager above gets a sample, so that it can name the members of a
    domain that has died whole. A new manager that had no copy gets theirs in reply to its first.
    """

    def __init__(
        self, settings: MemberSettings, clock: MemberClock, membership: Position, seat: Seat
    ) -> None:
        self._period_s, self._clock = settings.period_s, clock
        self._membership, self._seat = membership, seat
        self._copied_state: tuple[int, object] | None = None
        self._copied_boosts: dict[str, float] = {}
        self._next_at = clock.now

    def is_due(self) -> bool:
        return self._clock.now >= self._next_at and (
            self._copied_state != self._state() or self._boosts_have_moved()
        )

    def replicate(self) -> Coroutine[None]:
        self._copied_state, self._copied_boosts = self._state(), self._seat.treasury.lifts()
        periods = 0.5 + len(self._seat.roster.children) / CHILDREN_PER_PERIOD
        self._next_at = self._clock.now + periods * self._period_s
        if not (yield from _send_copies(self._membership, self._seat)):
            self._copied_state = None

    def _state(self) -> tuple[int, object]:
        """The copies are out of date when the list changes, or the manager above does."""
        seat = self._seat
        return seat.roster.revision, seat.depth == self._membership.top and self._membership.uplink

    def _boosts_have_moved(self) -> bool:
        boosts, copied = self._seat.treasury.lifts(), self._copied_boosts
        return any(
            not math.isclose(boosts.get(name, 1), copied.get(name, 1), rel_tol=BOOST_DEAD_BAND)
            for name in boosts.keys() | copied.keys()
        )


def _send_copies(membership: Position, seat: Seat) -> Coroutine[bool]:
    """Returns whether every member that should have a copy answered."""
    children, own, successors = seat.roster, seat.post.holder, seat.post.successors
    entries, boosts = children.entries(), seat.treasury.lifts()
    whole = CopyRoll(seat.domain, own, entries, seat.tenure, boosts, children.missing)
    calls = [Call(successor, whole) for successor in successors]
    if seat.depth and (above := membership.manager_of(seat.depth - 1)):
        ordered = sorted(entries, key=lambda entry: entry.card.address not in successors)
        sample = tuple(Entry(entry.card, entry.state) for entry in ordered[:SAMPLE_MAX])
        calls.append(Call(above, CopyRoll(seat.domain, own, sample, seat.tenure)))
    replies = yield calls
    for reply in replies:
        if isinstance(reply, Roll):
            children.inherit(reply.entries)
    return None not in replies


def store_member_list(
    settings: MemberSettings, membership: Position, copy: CopyRoll
) -> Done | Roll:
    """Keeps a child's sample, or a manager's list. Replies with any from a previous manager."""
    seat = membership.seats.get(len(domains(copy.domain)) - 2)
    child = seat.roster.children.get(copy.domain) if seat else None
    earlier: tuple[Entry, ...] = ()
    if seat and child and child.card.address == copy.holder:
        if child.sample_tenure != copy.tenure:
            earlier = tuple(Entry(each.card, each.state) for each in child.sample)
        size = min(SAMPLE_MAX, max(SAMPLE_MIN, SAMPLED_MAX // len(seat.roster.children)))
        sample = tuple(Sighting(entry.card, entry.state) for entry in copy.entries[:size])
        seat.roster.revision += sample != child.sample
        child.sample, child.sample_tenure = sample, copy.tenure
    elif copy.domain in settings.domains:
        replaced = membership.keep_standby_list(copy)
        if replaced and (replaced.holder, replaced.tenure) != (copy.holder, copy.tenure):
            earlier = replaced.entries
    return Roll(None, 0, earlier) if earlier else Done()


def list_members(settings: MemberSettings, membership: Position, request: Survey) -> Roll:
    """What this member knows of a domain's children, as its manager or as a successor."""
    domain = request.domain
    if domain not in settings.domains:
        return Roll(None, 0, ())
    if seat := membership.seat_of(domain):
        entries = seat.roster.entries(with_documents=True, inventory_key=request.holding)
        return Roll(settings.address, seat.term, entries, seat.roster.missing)
    copy = membership.standby_lists.get(domain)
    manager = membership.manager_of(settings.domains.index(domain))
    return Roll(manager, 0, copy.entries if copy else ())


def forget_children(membership: Position, request: Forget) -> Coroutine[Done | Problem]:
    if (seat := membership.seat_of(request.domain)) is None:
        return Problem("this member no longer manages that domain")
    seat.roster.forget(request)
    yield from _send_copies(membership, seat)  # Or a takeover might bring the children back.
    return Done()
