"""One manager's work: gather the children's reports, report up, and grant down.

A silent child's last report counts until that child is dead. Grants flow down at once. If none
comes from above, the manager divides the last one again.
"""

import math
from collections.abc import Callable

from rackbank.banking.manager import Allotment, Tally, add_up, divide_down
from rackbank.banking.root import Treasury
from rackbank.hierarchy.context import Context
from rackbank.hierarchy.tree.roster import Child, Roster
from rackbank.hierarchy.tree.rounds import Rounds
from rackbank.hierarchy.wire.codec import is_last_part, merge_part
from rackbank.hierarchy.wire.messages import Grant, Post, Report

LEARNING_PERIODS = 2.0
"""The longest that a new manager waits to hear every child that it knows of. Until then its sums
would be wrong, and the nodes do better with the weights that they have."""
TIMED_EVERY = 5
"""Reports. Timing each would only make grants longer."""

ReportUp = Callable[[int, Tally], int]
"""Sends a tally to the manager at a depth, and returns the report's serial."""


def merge_grant(known: Allotment | None, grant: Grant) -> Allotment | None:
    """The allotment that is known once this grant, or part of one, has arrived."""
    if grant.cluster_capacity is None:
        return known
    return Allotment(
        grant.cluster_capacity,
        merge_part(known.tickets if known else {}, grant.tickets, grant.span),
        merge_part(known.quotas if known else {}, grant.quotas, grant.span),
    )


class Seat:
    def __init__(
        self, context: Context, depth: int, term: int, due_at: float, report_up: ReportUp
    ) -> None:
        self._context = context
        self._report_up = report_up
        self.depth = depth
        self.domain = context.domains[depth]
        self.term = self.tenure = term
        """The tenure stays the term at which the seat was taken, when a merge raises that."""
        self.roster = Roster(context, depth)
        self.rounds = Rounds(context, self.roster, depth, due_at)
        self.treasury = Treasury()
        self.total: Tally | None = None
        """The sum of the children's tallies, when the last round closed."""
        self._granted: Allotment | None = None
        """The latest from above, or at the root, from the treasury."""
        self.divided: Allotment | None = None
        """The grant of which the children's allotments are the parts, which may be an earlier one.
        The simulated fault schedules check against it that no ticket is made or lost."""
        self._owed: list[Child] = []
        """The children whose round has closed, and who wait for their grants."""
        self._grant_at = math.inf
        """When they are granted, even if nothing has come from above."""
        self._learning_ends_at = context.now + LEARNING_PERIODS * context.period_s
        self.needs_upkeep = False
        """Set when a round closes, and cleared by `SeatUpkeep`."""
        self._renew_post()

    @property
    def wake_at(self) -> float:
        return min(self.rounds.closes_at, self._grant_at)

    def raise_term(self, floor: int) -> None:
        if floor > self.term:
            self.term = floor
            self._renew_post()

    def on_timer(self) -> None:
        if self._context.now >= self._grant_at:
            self._grant_down()
        if self._context.now >= self.rounds.closes_at:
            self._close_round()

    def on_report(self, child: Child, report: Report) -> None:
        if report.serial < child.serial:
            return
        child.note(self._context.now, report)
        if not is_last_part(report.span):
            return
        if child.gone:
            self.roster.mark(child, None)
        if not self.rounds.takes_report(child):
            self._send_grant(child)  # It is out of phase, or its grant was lost.
        elif self.rounds.is_complete:
            self._close_round()

    def on_grant(self, grant: Grant) -> None:
        self._granted = merge_grant(self._granted, grant)
        if not is_last_part(grant.span):
            return
        if self.rounds.has_begun:
            self._close_round()  # The manager above has gone on without this one.
        self.rounds.follow(grant.wait_s)
        self._grant_down()

    def _close_round(self) -> None:
        context, rounds = self._context, self.rounds
        self.needs_upkeep = True
        self._review_roster()
        children = self.roster.present()
        due = list(filter(rounds.is_due, children))
        # A child whose report was lost gets no grant, so that it asks again and is heard.
        self._owed = [c for c in due if context.now - c.heard_at < c.period_s or not c.serial]
        managers_due, self._grant_at = rounds.managers_are_due, rounds.grants_due_at
        rounds.advance()
        learning = context.now < self._learning_ends_at and any(c.tally is None for c in children)
        if due and not learning:
            self._add_up()
        if self.depth and managers_due and self.total and not learning:
            self._report_up(self.depth - 1, self.total)
        else:
            self._grant_down()

    def _review_roster(self) -> None:
        self.roster.mark_silent_dead()
        self.roster.notice_drained()
        if self.roster.revision != self._posted_revision:
            self._renew_post()

    def _add_up(self) -> None:
        self.total = add_up(list(self.roster.tallies().values()))
        if self.depth == 0:
            shelf = self._context.shelf
            steering = shelf.modes.usual == "banking"
            self._granted = self.treasury.issue(shelf.policy, self.total, steering=steering)

    def _grant_down(self) -> None:
        owed, self._owed, self._grant_at = self._owed, [], math.inf
        if owed and self._granted and self.total and (tallies := self.roster.tallies()):
            held = [child.allotment for child in tallies]
            allotments = divide_down(self._granted, list(tallies.values()), held)
            for child, allotment in zip(tallies, allotments, strict=True):
                child.allotment, child.allotted_serial = allotment, child.serial
            self.divided = self._granted
        for child in owed:
            if child.joined_at is not None:
                self._send_grant(child)

    def _send_grant(self, child: Child) -> None:
        context, address = self._context, child.card.address
        if child.lineage != context.posts.digest(self.depth) and address != context.address:
            context.send(address, context.posts.message(self.depth))
        wait_s = self.rounds.wait_s(child)
        grant = Grant(self.depth, self.term, child.allotted_serial, wait_s, context.shelf.stamps)
        if child.serial % TIMED_EVERY == 0 and child.allotted_serial == child.serial:
            grant.held_s = context.now - child.heard_at
        if allotment := child.allotment:
            grant.cluster_capacity = allotment.cluster_capacity
            grant.tickets, grant.quotas = allotment.tickets, allotment.quotas
        context.send(address, grant)

    def _renew_post(self) -> None:
        successors = tuple(child.card.address for child in self.roster.successors())
        self.post = Post(self._context.address, self.term, successors)
        self._posted_revision = self.roster.revision
        self._context.note_post(self.depth, self.post)
        self._context.remember(successors)
