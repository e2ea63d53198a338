"""A manager's background work, which lets the tree recover when the manager is gone."""

from rackbank.hierarchy.clock import MemberClock
from rackbank.hierarchy.errands import MemberRunner
from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.queries.census import Census
from rackbank.hierarchy.signed.shelf import Shelf
from rackbank.hierarchy.tree.lineage import TreeView
from rackbank.hierarchy.tree.position import Position
from rackbank.hierarchy.tree.seat import Seat
from rackbank.hierarchy.upkeep.introductions import Introducer
from rackbank.hierarchy.upkeep.rolls import RollCopier
from rackbank.hierarchy.wire.messages import Card

HEALTHY_PERIODS = 6
"""How long a better child must stay healthy before it is handed the seat."""
STABLE_PERIODS = 1.5
"""Long enough for every child to have heard who the successors are."""


class SeatUpkeep:
    """Runs the background work of each of a member's seats, after the seat's round has closed.

    It hands the seat to a better successor if there is one. Otherwise it sends sibling lists,
    replicates the member list and, at the root, checks for duplicate names.
    """

    def __init__(
        self,
        view: TreeView,
        clock: MemberClock,
        outbox: MemberOutbox,
        documents: Shelf,
        membership: Position,
        runner: MemberRunner,
    ) -> None:
        self._view, self._clock, self._outbox, self._documents = view, clock, outbox, documents
        self._membership, self._runner = membership, runner
        self._by_depth: dict[int, tuple[Seat, RollCopier, Introducer]] = {}
        self._name_check = Census(view, clock, outbox)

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
        successor = seat.roster.by_address.get(next(iter(seat.post.successors), ""))
        if membership.search or not successor:
            return False
        if self._suitability(successor.card) <= self._suitability(view.member):
            return False
        # If a manager and its successors all handed over at once, nobody would take its seat.
        in_line = view.ancestors.addresses(membership.top - 1) if membership.top else ()
        turn = in_line.index(view.settings.address) if view.settings.address in in_line else 0
        stable_at = view.changed_at + (STABLE_PERIODS + turn) * view.settings.period_s
        healthy_at = (successor.joined_at or now) + (HEALTHY_PERIODS + turn) * successor.period_s
        return now >= max(stable_at, healthy_at) and successor.state(now) == "alive"

    def _suitability(self, member: Card) -> tuple[bool, bool]:
        return member.name not in self._documents.modes.drained, member.manager_only

    def _maintain(self, seat: Seat) -> None:
        if seat.depth not in self._by_depth or self._by_depth[seat.depth][0] is not seat:
            replicator = RollCopier(self._view.settings, self._clock, self._membership, seat)
            self._by_depth[seat.depth] = seat, replicator, Introducer(self._outbox, seat.roster)
        _, replicator, sibling_lists = self._by_depth[seat.depth]
        sibling_lists.send_some()
        if replicator.is_due():
            self._runner.start(replicator.replicate())
        if seat.depth == 0 and self._name_check.is_due(digest := seat.roster.digest()):
            self._runner.start(self._name_check.run(digest, seat.roster.members()))
