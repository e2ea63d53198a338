"""One manager's work in a period: collect the children's reports, report up, and grant down."""

import math
from collections.abc import Callable

from rackbank.banking.manager import Allotment, Tally, add_up, divide_down
from rackbank.banking.root import Treasury
from rackbank.hierarchy.clock import MemberClock
from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.signed.shelf import Shelf
from rackbank.hierarchy.tree.lineage import TreeView
from rackbank.hierarchy.tree.roster import Child, Roster
from rackbank.hierarchy.tree.rounds import Rounds
from rackbank.hierarchy.wire.codec import is_last_part, merge_part
from rackbank.hierarchy.wire.messages import Grant, Post, Report

LEARNING_PERIODS = 2.0
"""The longest that a new manager waits to hear from every child that it knows of. Until then its
sums would be wrong, and the nodes do better with the weights that they have."""
TIMED_EVERY = 5
"""One report in this many has its round trip timed. Timing each would only make grants longer."""

ReportUp = Callable[[int, Tally], int]
"""Sends usage to the manager at a depth, and returns the report's serial."""


def merge_grant(known: Allotment | None, grant: Grant) -> Allotment | None:
    """The allocation that is known once this grant, or part of a grant, has arrived."""
    if grant.cluster_capacity is None:
        return known
    return Allotment(
        grant.cluster_capacity,
        merge_part(known.tickets if known else {}, grant.tickets, grant.span),
        merge_part(known.quotas if known else {}, grant.quotas, grant.span),
    )


class Seat:
    """A member's role as the manager of one domain.

    When a round closes, the seat sums its children's usage and reports the sum up. When the grant
    comes down, the seat divides it among the children at once. If no grant comes, the seat divides
    the last one again. The root has no manager above, and computes the budgets itself.
    """

    def __init__(
        self,
        view: TreeView,
        clock: MemberClock,
        outbox: MemberOutbox,
        documents: Shelf,
        children: Roster,
        term: int,
        due_at: float,
        report_up: ReportUp,
    ) -> None:
        settings = self._settings = view.settings
        self._view, self._clock, self._outbox, self._documents = view, clock, outbox, documents
        self._report_up = report_up
        self.depth = children.depth
        self.domain = settings.domains[self.depth]
        self.term = self.tenure = term
        """The first term is the term at which the seat was taken. A merge raises only `term`."""
        self.roster = children
        self.rounds = Rounds(settings.timing, clock, children, due_at)
        self.treasury = Treasury()
        self.total: Tally | None = None
        """The sum of the children's usage, when the last round closed."""
        self._granted: Allotment | None = None
        """The latest allocation from above, or at the root, from the budget controller."""
        self.divided: Allotment | None = None
        """The allocation that the children's allocations are the parts of, which may be an earlier
        one. The simulated fault schedules check against it that no ticket is made or lost."""
        self._awaiting_grants: list[Child] = []
        self._grant_at = math.inf
        """When those children get their grants, even if nothing has come from above."""
        self._learning_ends_at = clock.now + LEARNING_PERIODS * settings.period_s
        self.needs_maintenance = False
        """Set when a round closes, and cleared by `SeatMaintenance`."""
        self._update_info()

    @property
    def wake_at(self) -> float:
        return min(self.rounds.closes_at, self._grant_at)

    def raise_term(self, floor: int) -> None:
        if floor > self.term:
            self.term = floor
            self._update_info()

    def on_timer(self) -> None:
        if self._clock.now >= self._grant_at:
            self._grant_down()
        if self._clock.now >= self.rounds.closes_at:
            self._close_round()

    def on_report(self, child: Child, report: Report) -> None:
        if report.serial < child.serial:
            return
        child.note(self._clock.now, report)
        if not is_last_part(report.span):
            return
        if child.gone:
            self.roster.mark(child, None)
        if not self.rounds.accept_report(child):
            self._send_grant(child)  # The child is out of phase, or its grant was lost.
        elif self.rounds.is_complete:
            self._close_round()

    def on_grant(self, grant: Grant) -> None:
        self._granted = merge_grant(self._granted, grant)
        if not is_last_part(grant.span):
            return
        if self.rounds.has_begun:
            self._close_round()  # The manager above has gone on without this seat's report.
        self.rounds.align(grant.wait_s)
        self._grant_down()

    def _close_round(self) -> None:
        now, rounds = self._clock.now, self.rounds
        self.needs_maintenance = True
        self.roster.refresh()
        if self.roster.revision != self._info_revision:
            self._update_info()
        present = self.roster.present()
        due = list(filter(rounds.is_due, present))
        # A child whose report was lost gets no grant, so that it sends the report again.
        self._awaiting_grants = [c for c in due if now - c.heard_at < c.period_s or not c.serial]
        managers_due, self._grant_at = rounds.managers_are_due, rounds.grants_due_at
        rounds.advance()
        learning = now < self._learning_ends_at and any(c.tally is None for c in present)
        if due and not learning:
            self._add_up()
        if self.depth and managers_due and self.total and not learning:
            self._report_up(self.depth - 1, self.total)
        else:
            self._grant_down()

    def _add_up(self) -> None:
        self.total = add_up(list(self.roster.tallies().values()))
        if self.depth == 0:
            policy, mode = self._documents.policy, self._documents.modes.usual
            self._granted = self.treasury.issue(policy, self.total, steering=mode == "banking")

    def _grant_down(self) -> None:
        awaiting, self._awaiting_grants, self._grant_at = self._awaiting_grants, [], math.inf
        if awaiting and self._granted and self.total and (reports := self.roster.tallies()):
            held = [child.allotment for child in reports]
            allocations = divide_down(self._granted, list(reports.values()), held)
            for child, allocation in zip(reports, allocations, strict=True):
                child.allotment, child.allotted_serial = allocation, child.serial
            self.divided = self._granted
        for child in awaiting:
            if child.joined_at is not None:
                self._send_grant(child)

    def _send_grant(self, child: Child) -> None:
        address, ancestors = child.card.address, self._view.ancestors
        if child.lineage != ancestors.digest(self.depth) and address != self._settings.address:
            self._outbox.send(address, ancestors.message(self.depth))
        wait_s = self.rounds.wait_s(child)
        grant = Grant(self.depth, self.term, child.allotted_serial, wait_s, self._documents.stamps)
        if child.serial % TIMED_EVERY == 0 and child.allotted_serial == child.serial:
            grant.held_s = self._clock.now - child.heard_at
        if allocation := child.allotment:
            grant.cluster_capacity = allocation.cluster_capacity
            grant.tickets, grant.quotas = allocation.tickets, allocation.quotas
        self._outbox.send(address, grant)

    def _update_info(self) -> None:
        """Picks the successors again, and records them with the term for the children to learn."""
        successors = tuple(child.card.address for child in self.roster.successors())
        self.post = Post(self._settings.address, self.term, successors)
        self._info_revision = self.roster.revision
        self._view.set_manager(self.depth, self.post)
        self._view.add_peers(successors)
