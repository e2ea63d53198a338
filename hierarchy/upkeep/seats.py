"""What a member does for each of its seats when a round closes.

It hands the seat to a better successor, or else introduces the children, copies the roll and, at
the root, takes the census.
"""

from rackbank.hierarchy.context import Context
from rackbank.hierarchy.errands import Errands
from rackbank.hierarchy.queries.census import Census
from rackbank.hierarchy.tree.position import Position
from rackbank.hierarchy.tree.seat import Seat
from rackbank.hierarchy.upkeep.introductions import Introducer
from rackbank.hierarchy.upkeep.rolls import RollCopier
from rackbank.hierarchy.wire.messages import Card

STEADY_PERIODS = 6
"""How long a better child must stay healthy before it is handed the seat."""
CALM_PERIODS = 1.5
"""Long enough for every child to have heard who the successors are."""


class SeatUpkeep:
    __slots__ = ("_by_depth", "_census", "_context", "_errands", "_position")

    def __init__(self, context: Context, position: Position, errands: Errands) -> None:
        self._context, self._position, self._errands = context, position, errands
        self._by_depth: dict[int, tuple[Seat, RollCopier, Introducer]] = {}
        self._census = Census(context)

    def tend(self) -> None:
        for seat in self._position.seats.values():
            if seat.needs_upkeep:
                seat.needs_upkeep = False
                if self._is_outranked(seat):
                    self._position.hand_over(seat)
                    return
                self._tend(seat)

    def _is_outranked(self, seat: Seat) -> bool:
        """By a steady first successor that is `--manager-only`, or isn't drained as this is."""
        context, position = self._context, self._position
        successor = seat.roster.by_address.get(next(iter(seat.post.successors), ""))
        if (
            position.search
            or not successor
            or self._standing(successor.card) <= self._standing(context.card)
        ):
            return False
        # Were a manager and its successors to hand over together, nobody would take its seat.
        line = context.posts.addresses(position.top - 1) if position.top else ()
        turn = line.index(context.address) if context.address in line else 0
        calm_at = context.posts_changed_at + (CALM_PERIODS + turn) * context.period_s
        joined_at = successor.joined_at or context.now
        steady_at = joined_at + (STEADY_PERIODS + turn) * successor.period_s
        return context.now >= max(calm_at, steady_at) and successor.state(context.now) == "alive"

    def _standing(self, card: Card) -> tuple[bool, bool]:
        return card.name not in self._context.shelf.modes.drained, card.manager_only

    def _tend(self, seat: Seat) -> None:
        context = self._context
        if seat.depth not in self._by_depth or self._by_depth[seat.depth][0] is not seat:
            copier = RollCopier(context, self._position, seat)
            self._by_depth[seat.depth] = seat, copier, Introducer(context, seat.roster)
        _, copier, introducer = self._by_depth[seat.depth]
        introducer.take_turn()
        if copier.is_due():
            self._errands.start(copier.copy())
        if seat.depth == 0 and self._census.is_due(digest := seat.roster.digest()):
            self._errands.start(self._census.take(digest, seat.roster.members()))
