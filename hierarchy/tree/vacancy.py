"""A vacant seat."""

from rackbank.hierarchy.clock import MemberClock
from rackbank.hierarchy.tree.lineage import TreeView
from rackbank.hierarchy.wire.messages import Join

WITNESSES_MAX = 256
DEFER_PERIODS = 2.0
"""The longest that live successors earlier in the list can delay this member's turn."""


class Vacancy:
    """A seat whose manager is gone, as one of its children sees it: whose turn is it to take over?

    The successors take turns in order, one period each, so there is no vote.
    """

    def __init__(
        self, view: TreeView, clock: MemberClock, depth: int, manager: str, *, resigned: bool
    ) -> None:
        """Unless the manager has `resigned`, it is only believed to be dead."""
        self._settings, self._clock = view.settings, clock
        self.manager = manager
        self.resigned = resigned
        self.successors = view.ancestors.addresses(depth)[1:]
        self.witnesses: dict[str, Join] = {}
        """The requests of siblings that have lost the same manager, by address."""
        self._noticed_at = self._deferral_ends_at = clock.now

    def is_own_turn(self) -> bool:
        own, period_s = self._settings.address, self._settings.period_s
        if not self.successors:
            return self.manager != own
        if own not in self.successors:
            return False
        turn = self.successors.index(own)
        # Unless a sibling confirms the loss, the fault may be this member's own.
        if not (self.resigned or self.witnesses or len(self.successors) == 1):
            turn += 1
        turn_at = self._noticed_at + turn * period_s
        latest_at = turn_at + DEFER_PERIODS * period_s
        return self._clock.now >= max(turn_at, min(self._deferral_ends_at, latest_at))

    def on_answer(self, address: str) -> None:
        """An earlier successor that is alive may have noticed later, and gets its full period."""
        own, successors = self._settings.address, self.successors
        if own in successors and address in successors[: successors.index(own)]:
            self._deferral_ends_at = self._clock.now + self._settings.period_s

    def add_witness(self, address: str, join: Join) -> None:
        if join.lost == self.manager and len(self.witnesses) < WITNESSES_MAX:
            self.witnesses[address] = join
