"""A manager's background work, and its replies to requests about its member list.

A manager keeps nothing on disk about its children. So it prepares other members for its own
failure, by copying its member list to its successors and telling its children about each other.
"""

import math
import zlib
from dataclasses import dataclass, field

from rackbank.common.rpc import Coroutine, ErrorReply
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.queries.members import remove_from_lists
from rackbank.hierarchy.queries.walk import walk_tree
from rackbank.hierarchy.rpc import Call, MemberRunner
from rackbank.hierarchy.settings import MemberClock
from rackbank.hierarchy.tree.children import ChildTable
from rackbank.hierarchy.tree.manager import Seat
from rackbank.hierarchy.tree.membership import Membership
from rackbank.hierarchy.tree.view import TreeView
from rackbank.hierarchy.wire import messages, requests
from rackbank.hierarchy.wire.requests import MemberEntry, MemberList, MemberListCopy, SampledMember
from rackbank.topology.location import domains

HEALTHY_PERIODS = 6
"""How long a better child must stay healthy before it is handed the seat."""
STABLE_PERIODS = 1.5
"""Long enough for every child to have heard who the successors are."""

SIBLING_LISTS_PER_ROUND = 16

SAMPLE_MIN, SAMPLE_MAX = 8, 64
SAMPLED_MAX = 512
"""The total size of the samples that one manager keeps, unless each would be below `SAMPLE_MIN`."""
CHILDREN_PER_PERIOD = 100
"""A long list is copied less often, so that a changing rack costs no more than its reports do."""
SLOWED_COPY_TURNS = 4
"""On a slow link, the copies take about as long as two reports from every child."""
BOOST_DEAD_BAND = 0.03
"""The relative change in a min boost that is worth a new copy."""

NAME_CHECK_PERIODS = 3
MEMBERS_PER_PERIOD = 50
"""A large cluster is checked less often, so that the root's work doesn't grow with its size."""


@dataclass(eq=False)
class SeatMaintenance:
    """Runs the background work of each of a member's seats, after the seat's round has closed.

    It hands the seat to a better successor if there is one. Otherwise it sends sibling lists,
    replicates the member list and, at the root, checks for duplicate names.
    """

    _view: TreeView
    _clock: MemberClock
    _outbox: MemberOutbox
    _documents: DocumentStore
    _membership: Membership
    _runner: MemberRunner

    def __post_init__(self) -> None:
        self._by_depth: dict[int, tuple[MemberListReplicator, SiblingListSender]] = {}
        self._name_check = DuplicateNameCheck(self._view, self._clock, self._outbox)

    def run(self) -> None:
        for seat in self._membership.seats.values():
            if seat.needs_maintenance:
                seat.needs_maintenance = False
                if self._should_hand_over(seat):
                    self._membership.hand_over(seat)
                    return
                self._maintain(seat)

    def _should_hand_over(self, seat: Seat) -> bool:
        """Whether the first successor is healthy, and suits the seat better than this member."""
        view, membership, now = self._view, self._membership, self._clock.now
        successor = seat.children.by_address.get(next(iter(seat.info.successors), ""))
        if membership.search or not successor or successor in seat.children.outdated:
            return False
        if self._suitability(successor.member) <= self._suitability(view.member):
            return False
        # If a manager and its successors all handed over at once, nobody would take its seat.
        in_line = view.ancestors.addresses(membership.top - 1) if membership.top else ()
        turn = in_line.index(view.settings.address) if view.settings.address in in_line else 0
        period_s = view.settings.period_s * self._clock.pace.slowest
        stable_at = view.changed_at + (STABLE_PERIODS + turn) * period_s
        healthy_at = (successor.joined_at or now) + (HEALTHY_PERIODS + turn) * successor.period_s
        return now >= max(stable_at, healthy_at) and successor.state(now) == "alive"

    def _suitability(self, member: messages.MemberInfo) -> tuple[bool, bool]:
        return member.name not in self._documents.modes.drained, member.manager_only

    def _maintain(self, seat: Seat) -> None:
        if seat.depth not in self._by_depth or self._by_depth[seat.depth][0].seat is not seat:
            period_s = self._view.settings.period_s
            replicator = MemberListReplicator(seat, period_s, self._clock, self._membership)
            self._by_depth[seat.depth] = replicator, SiblingListSender(self._outbox, seat.children)
        replicator, sibling_lists = self._by_depth[seat.depth]
        sibling_lists.send_some(math.ceil(SIBLING_LISTS_PER_ROUND / self._clock.pace.own))
        if replicator.is_due():
            self._runner.start(replicator.replicate())
        if seat.depth == 0 and self._name_check.is_due(digest := seat.children.digest()):
            self._runner.start(self._name_check.run(digest, seat.children.members()))


@dataclass(eq=False)
class SiblingListSender:
    """Tells a seat's children about each other, in case the manager dies with all its successors.

    The children are placed on a ring by hash, and each learns of the children 1, 2, 4, … places on.
    Such a graph stays connected when many die, and only one of two members need know the other.
    """

    _outbox: MemberOutbox
    _children: ChildTable
    _revision: int = -1
    _ring: list[str] = field(default_factory=list)
    _sent: int = 0

    def send_some(self, count: int) -> None:
        if self._sent >= len(self._ring) and self._revision != self._children.revision:
            self._revision = self._children.revision
            addresses = [child.member.address for child in self._children.others()]
            ring = sorted(addresses, key=lambda address: zlib.crc32(address.encode()))
            if ring != self._ring and len(ring) > messages.SUCCESSORS_MAX + 1:
                self._ring, self._sent = ring, 0
        ring = self._ring
        steps = [2**power for power in range(messages.SIBLINGS_MAX) if 2**power < len(ring)]
        for place in range(self._sent, min(len(ring), self._sent + count)):
            peers = tuple(ring[(place + step) % len(ring)] for step in steps)
            self._outbox.send(ring[place], messages.SiblingList(peers))
            self._sent += 1


class MemberListReplicator:
    """Keeps copies of a seat's member list where they are needed once the manager is gone.

    The successors get the whole list, so that the dead stay listed after a takeover and `status`
    has someone to ask. The manager above gets a sample, so that it can name the members of a
    domain that has died whole. A new manager that had no copy gets theirs in reply to its first.
    """

    def __init__(
        self, seat: Seat, period_s: float, clock: MemberClock, membership: Membership
    ) -> None:
        self.seat, self._period_s, self._clock, self._membership = seat, period_s, clock, membership
        self._copied_state: tuple[int, object] | None = None
        self._copied_boosts: dict[str, float] = {}
        self._next_at = clock.now

    def is_due(self) -> bool:
        return self._clock.now >= self._next_at and (
            self._copied_state != self._state() or self._boosts_have_moved()
        )

    def replicate(self) -> Coroutine[None]:
        self._copied_state = self._state()
        self._copied_boosts = _boosts_to_copy(self._membership, self.seat)
        periods = 0.5 + len(self.seat.children.by_key) / CHILDREN_PER_PERIOD
        if (pace := self._clock.pace.own) > 1:
            periods = max(periods, SLOWED_COPY_TURNS) * pace
        self._next_at = self._clock.now + periods * self._period_s
        if not (yield from _send_copies(self._membership, self.seat)):
            self._copied_state = None

    def _state(self) -> tuple[int, object]:
        """The copies are out of date when the list changes, or the manager above does."""
        is_top_seat = self.seat.depth == self._membership.top
        return self.seat.children.revision, is_top_seat and self._membership.uplink

    def _boosts_have_moved(self) -> bool:
        boosts, copied = _boosts_to_copy(self._membership, self.seat), self._copied_boosts
        return any(
            not math.isclose(boosts.get(name, 1), copied.get(name, 1), rel_tol=BOOST_DEAD_BAND)
            for name in boosts.keys() | copied.keys()
        )


def _boosts_to_copy(membership: Membership, seat: Seat) -> dict[str, float]:
    """The root's min boosts. In a cluster of one rack, only a lower seat has successors."""
    root = membership.seats.get(0)
    if root and (seat is root or not root.info.successors):
        return root.budget_controller.min_boosts()
    return {}


def _send_copies(membership: Membership, seat: Seat) -> Coroutine[bool]:
    """Returns whether every member that should have a copy answered."""
    children, own, successors = seat.children, seat.info.address, seat.info.successors
    entries, boosts = children.entries(), _boosts_to_copy(membership, seat)
    whole = MemberListCopy(seat.domain, own, entries, seat.first_term, boosts, children.missing)
    calls = [Call(successor, whole) for successor in successors]
    if seat.depth and (above := membership.manager_of(seat.depth - 1)):
        ordered = sorted(entries, key=lambda entry: entry.member.address not in successors)
        sample = tuple(MemberEntry(entry.member, entry.state) for entry in ordered[:SAMPLE_MAX])
        calls.append(Call(above, MemberListCopy(seat.domain, own, sample, seat.first_term)))
    replies = yield calls
    for reply in replies:
        if isinstance(reply, MemberList):
            children.inherit(reply.entries)
    return None not in replies


def store_member_list(membership: Membership, copy: MemberListCopy) -> requests.Done | MemberList:
    """Keeps a child's sample, or a manager's list. Replies with any from a previous manager."""
    seat = membership.seats.get(len(domains(copy.domain)) - 2)
    child = seat.children.by_key.get(copy.domain) if seat else None
    earlier: tuple[MemberEntry, ...] = ()
    if seat and child and child.member.address == copy.manager:
        if child.sample_first_term != copy.first_term:
            earlier = tuple(MemberEntry(each.member, each.state) for each in child.sample)
        size = min(SAMPLE_MAX, max(SAMPLE_MIN, SAMPLED_MAX // len(seat.children.by_key)))
        sample = tuple(SampledMember(entry.member, entry.state) for entry in copy.entries[:size])
        seat.children.revision += sample != child.sample
        child.sample, child.sample_first_term = sample, copy.first_term
    elif copy.domain in membership.settings.domains:
        replaced = membership.keep_standby_list(copy)
        if replaced and (replaced.manager, replaced.first_term) != (copy.manager, copy.first_term):
            earlier = replaced.entries
    return MemberList(None, 0, earlier) if earlier else requests.Done()


def list_members(membership: Membership, request: requests.ListMembers) -> MemberList:
    """What this member knows of a domain's children, as its manager or as a successor."""
    domain, settings = request.domain, membership.settings
    if domain not in settings.domains:
        return MemberList(None, 0, ())
    if seat := membership.seat_of(domain):
        entries = seat.children.entries(with_documents=True, inventory_key=request.inventory_key)
        pace = membership.pace
        slowed = (pace.own * settings.period_s, pace.bits_per_s) if pace.own > 1 else (None, None)
        return MemberList(settings.address, seat.term, entries, seat.children.missing, *slowed)
    copy = membership.standby_lists.get(domain)
    manager = membership.manager_of(settings.domains.index(domain))
    return MemberList(manager, 0, copy.entries if copy else ())


def forget_children(
    membership: Membership, request: requests.ForgetChildren
) -> Coroutine[requests.Done | ErrorReply]:
    if (seat := membership.seat_of(request.domain)) is None:
        return ErrorReply("this member no longer manages that domain")
    seat.children.forget(request)
    yield from _send_copies(membership, seat)  # Or a takeover might bring the children back.
    return requests.Done()


class DuplicateNameCheck:
    """The root's check that each name is in only one rack, which no rack's manager can tell.

    Reports carry a digest of the member lists beneath, so the root walks the tree only after a list
    has changed. Two live members with one name are told of each other, and the member that started
    later quits. A member that has moved is removed from its old rack's list.
    """

    def __init__(self, view: TreeView, clock: MemberClock, outbox: MemberOutbox) -> None:
        self._view, self._clock, self._outbox = view, clock, outbox
        self._checked_digest: int | None = None
        self._next_at = 0.0

    def is_due(self, members_digest: int) -> bool:
        return members_digest != self._checked_digest and self._clock.now >= self._next_at

    def run(self, members_digest: int, members: int) -> Coroutine[None]:
        periods = (NAME_CHECK_PERIODS + members / MEMBERS_PER_PERIOD) * self._clock.pace.own
        self._checked_digest = members_digest
        self._next_at = self._clock.now + periods * self._view.settings.period_s
        found = yield from walk_tree(self._view)
        for address, entry in found.duplicates.items():
            if first := found.member(entry.member.name):
                name, other = first.member.name, first.member.address
                self._outbox.send(address, messages.NameConflict(name, other))
                self._outbox.send(other, messages.NameConflict(name, address))
        # A member that has just come back may be marked as gone in a list read a moment earlier.
        # Removing it does nothing then, since a manager forgets only the children that are gone.
        yield from remove_from_lists(found, {member.name for member in found.alive()})
        if found.duplicates:
            self._checked_digest = None
