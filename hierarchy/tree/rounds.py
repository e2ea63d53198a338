"""The timing of one manager's rounds: who is due when, and who has yet to report.

Delay multiplies the settling time, so the whole tree makes one wave a period. Nodes report at
`due_at`. A round closes as soon as all have, or at a deadline that is later the higher the seat.
"""

import math

from rackbank.hierarchy.context import Context
from rackbank.hierarchy.tree.roster import Child, Roster

# Moments of a round, in periods after `due_at`. A child asks again only after all of them.
OPENS_PERIODS = -0.1
ROOT_DEADLINE_PERIODS = 0.3
DEADLINE_PER_LEVEL = 0.8
GRANT_DEADLINE_PERIODS = 0.4


class Rounds:
    __slots__ = (
        "_awaited",
        "_context",
        "_due_at",
        "_managers_due_at",
        "_roster",
        "_slack_s",
        "has_begun",
    )

    def __init__(self, context: Context, roster: Roster, depth: int, due_at: float) -> None:
        self._context = context
        self._roster = roster
        self._slack_s = context.period_s * ROOT_DEADLINE_PERIODS * DEADLINE_PER_LEVEL**depth
        self._due_at = self._managers_due_at = due_at
        self._open()

    @property
    def closes_at(self) -> float:
        return self._due_at + self._slack_s

    @property
    def grants_due_at(self) -> float:
        return self._due_at + GRANT_DEADLINE_PERIODS * self._context.period_s

    @property
    def is_complete(self) -> bool:
        return not self._awaited

    @property
    def managers_are_due(self) -> bool:
        return self._managers_due_at - self._due_at < self._context.period_s / 2

    def is_due(self, child: Child) -> bool:
        return child.domain is None or self.managers_are_due

    def wait_s(self, child: Child) -> float:
        """Until the child's next report."""
        due_at = self._managers_due_at if child.domain else self._due_at
        return max(0.0, due_at - self._context.now)

    def expect(self, child: Child) -> None:
        if self.is_due(child):
            self._awaited.add(child)

    def takes_report(self, child: Child) -> bool:
        """Whether a report that comes now belongs to the open round."""
        context = self._context
        if context.now < self._due_at + OPENS_PERIODS * context.period_s or not self.is_due(child):
            return False
        self.has_begun = True
        self._awaited.discard(child)
        return True

    def advance(self) -> None:
        context = self._context
        missed = math.ceil((context.now - self._due_at) / context.period_s)
        self._due_at += context.period_s * max(1, missed)
        while self._managers_due_at < self._due_at - context.period_s / 2:
            self._managers_due_at += context.timing.link_period_s(True)
        self._open()

    def follow(self, wait_s: float) -> None:
        """Falls into the phase of the manager above, which wants a report after `wait_s`."""
        timing = self._context.timing
        rounds_between = min(timing.manager_rounds - 1, int(wait_s / timing.period_s))
        self._managers_due_at = self._context.now + wait_s
        self._due_at = self._managers_due_at - rounds_between * timing.period_s
        self._open()

    def _open(self) -> None:
        self.has_begun = False
        self._awaited = set(filter(self.is_due, self._roster.present()))
