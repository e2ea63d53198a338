"""A seat whose manager is gone, and whether it is this member's turn to take it."""

from rackbank.hierarchy.context import Context
from rackbank.hierarchy.wire.messages import Join

WITNESSES_MAX = 256
DEFER_PERIODS = 2.0
"""The longest that live successors further up the list can put off this member's turn."""


class Vacancy:
    def __init__(self, context: Context, depth: int, manager: str, *, resigned: bool) -> None:
        """Unless it has `resigned`, the manager is only believed to be dead."""
        self._context = context
        self.manager = manager
        self.resigned = resigned
        self.successors = context.posts.addresses(depth)[1:]
        self.witnesses: dict[str, Join] = {}
        """Siblings that have lost the same manager."""
        self._noticed_at = context.now
        self._deferral_ends_at = context.now

    def is_own_turn(self) -> bool:
        """Each successor has one period."""
        context = self._context
        if not self.successors:
            return self.manager != context.address
        if context.address not in self.successors:
            return False
        turn = self.successors.index(context.address)
        # Unless others say the same, the fault may be this member's own.
        if not (self.resigned or self.witnesses or len(self.successors) == 1):
            turn += 1
        turn_at = self._noticed_at + turn * context.period_s
        latest_at = turn_at + DEFER_PERIODS * context.period_s
        return context.now >= max(turn_at, min(self._deferral_ends_at, latest_at))

    def note_answer(self, address: str) -> None:
        """One that is alive may have noticed later than this member, and gets its full period."""
        context, line = self._context, self.successors
        if context.address in line and address in line[: line.index(context.address)]:
            self._deferral_ends_at = context.now + context.period_s

    def note_witness(self, address: str, join: Join) -> None:
        if join.lost == self.manager and len(self.witnesses) < WITNESSES_MAX:
            self.witnesses[address] = join
