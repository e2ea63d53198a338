"""The timing of one manager's rounds."""

import math

from rackbank.hierarchy.clock import MemberClock
from rackbank.hierarchy.context import Timing
from rackbank.hierarchy.tree.roster import Child, Roster

# The moments of a round, in periods after the nodes are due. A child retries only after them all.
OPENS_PERIODS = -0.1
ROOT_DEADLINE_PERIODS = 0.3
DEADLINE_PER_LEVEL = 0.8
GRANT_DEADLINE_PERIODS = 0.4


class Rounds:
    """When each of a manager's children is due to report, and which have yet to.

    Delay multiplies the time that banking takes to settle, so the whole tree reports in one wave a
    period. A round closes as soon as all children have reported, or else at a deadline that is
    later for a higher seat.
    """

    __slots__ = (
        "_awaited",
        "_children",
        "_clock",
        "_managers_due_at",
        "_nodes_due_at",
        "_slack_s",
        "_timing",
        "has_begun",
    )

    def __init__(self, timing: Timing, clock: MemberClock, children: Roster, due_at: float) -> None:
        self._timing, self._clock, self._children = timing, clock, children
        self._slack_s = timing.period_s * ROOT_DEADLINE_PERIODS * DEADLINE_PER_LEVEL**children.depth
        self._nodes_due_at = self._managers_due_at = due_at
        self._open()

    @property
    def closes_at(self) -> float:
        return self._nodes_due_at + self._slack_s

    @property
    def grants_due_at(self) -> float:
        return self._nodes_due_at + GRANT_DEADLINE_PERIODS * self._timing.period_s

    @property
    def is_complete(self) -> bool:
        return not self._awaited

    @property
    def managers_are_due(self) -> bool:
        """Whether managers report in this round too. They do once in `Timing.manager_rounds`."""
        return self._managers_due_at - self._nodes_due_at < self._timing.period_s / 2

    def is_due(self, child: Child) -> bool:
        return child.domain is None or self.managers_are_due

    def wait_s(self, child: Child) -> float:
        """The time until the child's next report."""
        due_at = self._managers_due_at if child.domain else self._nodes_due_at
        return max(0.0, due_at - self._clock.now)

    def expect(self, child: Child) -> None:
        if self.is_due(child):
            self._awaited.add(child)

    def accept_report(self, child: Child) -> bool:
        """Counts a report that has just come, if it belongs to the open round."""
        opens_at = self._nodes_due_at + OPENS_PERIODS * self._timing.period_s
        if self._clock.now < opens_at or not self.is_due(child):
            return False
        self.has_begun = True
        self._awaited.discard(child)
        return True

    def advance(self) -> None:
        """Opens the next round, skipping any that were missed."""
        period_s = self._timing.period_s
        missed = math.ceil((self._clock.now - self._nodes_due_at) / period_s)
        self._nodes_due_at += period_s * max(1, missed)
        while self._managers_due_at < self._nodes_due_at - period_s / 2:
            self._managers_due_at += self._timing.link_period_s(True)
        self._open()

    def align(self, wait_s: float) -> None:
        """Shifts into the phase of the manager above, which wants a report after `wait_s`."""
        timing = self._timing
        rounds_between = min(timing.manager_rounds - 1, int(wait_s / timing.period_s))
        self._managers_due_at = self._clock.now + wait_s
        self._nodes_due_at = self._managers_due_at - rounds_between * timing.period_s
        self._open()

    def _open(self) -> None:
        self.has_begun = False
        self._awaited = set(filter(self.is_due, self._children.present()))
