"""One manager's work in a period: collect the children's reports, report up, and grant down."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields

from rackbank.banking.reports import Allocation, UsageReport, sum_reports
from rackbank.banking.root import BudgetController
from rackbank.banking.tickets import divide_allocation
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.settings import MemberClock, Timing
from rackbank.hierarchy.tree.children import Child, ChildTable
from rackbank.hierarchy.tree.view import TreeView
from rackbank.hierarchy.wire.codec import is_last_part, merge_tables
from rackbank.hierarchy.wire.messages import Grant, ManagerInfo, Report, StandbyReport

# The moments of a round, in periods after the nodes are due. A child retries only after them all.
OPENS_PERIODS = -0.1
ROOT_DEADLINE_PERIODS = 0.3
DEADLINE_PER_LEVEL = 0.8
GRANT_DEADLINE_PERIODS = 0.4

LEARNING_PERIODS = 2.0
"""The longest that a new manager waits to hear from every child that it knows of. Until then its
sums would be wrong, and the nodes do better with the weights that they have."""
ROUND_PERIODS_MAX = 2.0
"""Reports say little of a longer gap between the root's rounds, so no more counts as debt."""
TIMED_EVERY = 5
"""One report in this many has its round trip timed. Timing each would only make grants longer."""
ANNOUNCE_PERIODS = 6
"""For this long after the pace changes, successors get a grant in every round, heard or not."""
ANNOUNCEMENTS_PER_TURN = 3
"""For each child that is due in a round, this many that report too often are told the pace."""

ReportUp = Callable[[int, UsageReport], int]
"""Sends usage to the manager at a depth, and returns the report's serial."""


class RoundSchedule:
    """When each of a manager's children is due to report, and which have yet to.

    Delay multiplies the time that banking takes to settle, so the whole tree reports in one wave a
    period. A round closes as soon as all children have reported, or else at a deadline that is
    later for a higher seat. At a pace above 1, each child reports in one of that many rounds.
    """

    def __init__(
        self, timing: Timing, clock: MemberClock, children: ChildTable, due_at: float
    ) -> None:
        self._timing, self._clock, self._children = timing, clock, children
        self._slack_s = timing.period_s * ROOT_DEADLINE_PERIODS * DEADLINE_PER_LEVEL**children.depth
        self._nodes_due_at = self._managers_due_at = due_at
        self._turns_given = 0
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
        if child.pace > 1 and not self._has_turn(child):
            return False
        return child.domain is None or self.managers_are_due

    def schedule(self, child: Child) -> float:
        """Decides when the child is next to report, and returns the time until then."""
        due_at = self._managers_due_at if child.domain else self._nodes_due_at
        if child.pace > 1:
            period_s = self._timing.link_period_s(child.domain is not None)
            if child.due_at is None:  # Turns are dealt out in order, so rounds are equally full.
                self._turns_given += 1
                child.due_at = self._turns_given * period_s + due_at % period_s
            due_at += round((child.due_at - due_at) / period_s) % child.pace * period_s
            child.due_at = due_at
            if not self._has_turn(child):
                self._awaited.discard(child)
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

    def _has_turn(self, child: Child) -> bool:
        half_s = self._timing.period_s / 2
        return child.due_at is not None and abs(child.due_at - self._nodes_due_at) < half_s

    def _open(self) -> None:
        self.has_begun = False
        self._awaited = set(filter(self.is_due, self._children.present()))


def merge_grant(known: Allocation | None, grant: Grant) -> Allocation | None:
    """The allocation that is known once this grant, or part of a grant, has arrived."""
    if grant.cluster_capacity is None:
        return known
    return Allocation(grant.cluster_capacity, **merge_tables(known, grant))


@dataclass(eq=False)
class Seat:
    """A member's role as the manager of one domain.

    When a round closes, the seat sums its children's usage and reports the sum up. When the grant
    comes down, the seat divides it among the children at once. If no grant comes, the seat divides
    the last one again. The root has no manager above, and computes the budgets itself.
    """

    _view: TreeView
    _clock: MemberClock
    _outbox: MemberOutbox
    _documents: DocumentStore
    children: ChildTable
    rounds: RoundSchedule
    term: int
    _report_up: ReportUp

    def __post_init__(self) -> None:
        settings = self._settings = self._view.settings
        self.depth = self.children.depth
        self.domain = settings.domains[self.depth]
        self.first_term = self.term
        """The term at which the seat was taken. A merge raises only `term`."""
        self.budget_controller = BudgetController()
        self.total: UsageReport | None = None
        """The sum of the children's usage, when the last round closed."""
        self._granted: Allocation | None = None
        """The latest allocation from above, or at the root, from the budget controller."""
        self.divided: Allocation | None = None
        """The allocation that the children's allocations are the parts of, which may be an earlier
        one. The simulated fault schedules check against it that no ticket is made or lost."""
        self._awaiting_grants: list[Child] = []
        self._grant_at = math.inf
        """When those children get their grants, even if nothing has come from above."""
        self._taken_at = self._allocated_at = self._clock.now
        self._pace = self._clock.pace.own
        """The pace that the children's timeouts allow for."""
        self.slowest_pace = self._pace
        """In this domain, when the last round closed."""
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

    def recent_use(self) -> dict[str, tuple[str, float, float]]:
        """At the root, the state of each class that has work (see `banking/class_states.py`)."""
        return self.budget_controller.recent_use(self._clock.now)

    def on_timer(self) -> None:
        if self._clock.now >= self._grant_at:
            self._grant_down()
        if self._clock.now >= self.rounds.closes_at:
            self._close_round()

    def on_report(self, child: Child, report: Report) -> None:
        if report.serial < child.serial:
            return
        is_own = child.member.address == self._settings.address
        if is_own and (child.pace == 1 or self.rounds.is_due(child)):
            self._copy_to_successor(report, child.usage)
        child.record_report(self._clock.now, report)
        if not is_last_part(report.span):
            return
        if child.gone:
            self.children.mark(child, None)
        # A child that takes turns has time to wait for the next close, whenever it reports.
        child.awaits_grant = child.pace > 1 and child.allocated_serial != child.serial
        if self.rounds.accept_report(child):
            child.awaits_grant = child.pace > 1
            if self.rounds.is_complete:
                self._close_round()
        elif not child.awaits_grant:
            self._send_grant(child)  # The child is out of phase, or its grant was lost.

    def on_grant(self, grant: Grant) -> None:
        self._granted = merge_grant(self._granted, grant)
        if not is_last_part(grant.span):
            return
        if self.rounds.has_begun:
            self._close_round()  # The manager above has gone on without this seat's report.
        period_s = self._settings.timing.link_period_s(True)
        self.rounds.align(grant.wait_s % period_s if grant.pace > 1 else grant.wait_s)
        self._grant_down()

    def _copy_to_successor(self, report: Report, before: UsageReport | None) -> None:
        """Sends on this member's own usage, unless it has been idle since the last report."""
        successor = self.children.by_address.get(next(iter(self.info.successors), ""))
        # A member that isn't paced doesn't know the message either, and would warn of it.
        if successor and successor.paced and (report.loads or (before and before.loads)):
            copy = StandbyReport(*(getattr(report, each.name) for each in fields(report)))
            self._outbox.send(successor.member.address, copy)

    def _close_round(self) -> None:
        now, rounds, timing = self._clock.now, self.rounds, self._settings.timing
        self.needs_maintenance = True
        pace = self._clock.pace.own
        if pace != self._pace:
            self._pace = pace
            for child in self.children.present():
                self.children.allow_time(child)
        self.children.refresh()
        if self.children.revision != self._info_revision:
            self._update_info()
        present = self.children.present()
        due = list(filter(rounds.is_due, present))
        # A child whose report was lost gets no grant, so that it sends the report again.
        self._awaiting_grants = [c for c in present if c.awaits_grant] + [
            c
            for c in due
            if c.pace == 1
            and (now - c.heard_at < timing.link_period_s(c.domain is not None) or not c.serial)
        ]
        managers_due, self._grant_at = rounds.managers_are_due, rounds.grants_due_at
        rounds.advance()
        if pace > 1:
            self._announce_pace(present)
        is_new = now < self._taken_at + LEARNING_PERIODS * pace * self._settings.period_s
        learning = is_new and any(c.usage is None for c in present)
        if (due or self._awaiting_grants) and not learning:
            self._add_up()
        if self.depth and managers_due and self.total and not learning:
            self._report_up(self.depth - 1, self.total)
        else:
            self._grant_down()

    def _announce_pace(self, present: list[Child]) -> None:
        """Tells the pace to children that might give up on this manager before they heard it.

        The link may be dropping most datagrams, so the successors, who could take over, go first.
        """
        now, pace, period_s = self._clock.now, self._clock.pace, self._settings.period_s
        is_recent = now < pace.set_at + ANNOUNCE_PERIODS * period_s
        unheard = (c for c in present if c.joined_at is not None and now - c.heard_at >= period_s)
        too_fast = [c for c in unheard if c.paced and 2 * c.pace <= pace.own]
        count = ANNOUNCEMENTS_PER_TURN * math.ceil(len(present) / pace.own)
        successors = self.children.successors() if is_recent else []
        for child in dict.fromkeys([*successors, *too_fast[:count]]):
            self._outbox.send(child.member.address, self._grant_for(child))

    def _add_up(self) -> None:
        self.total = sum_reports(list(self.children.usage_reports().values()))
        beneath = (c.report.slowest_pace for c in self.children.present() if c.domain and c.report)
        self.slowest_pace = max(self._pace, max(beneath, default=1))
        if self.depth == 0:
            elapsed_s, self._allocated_at = self._clock.now - self._allocated_at, self._clock.now
            longest_s = ROUND_PERIODS_MAX * self._settings.timing.link_period_s(True)
            modes = self._documents.modes
            self._granted = self.budget_controller.allocate(
                self._documents.policy,
                self.total,
                banking=modes.any_node_banks,
                observing=modes.default == "observe" and not modes.overrides,
                elapsed_s=min(elapsed_s, longest_s),
                # It takes one turn to tell every node, and another to hear from them all.
                lag=2 * self.slowest_pace - 1,
                now=self._clock.now,
            )
            self.budget_controller.update_states(self._clock.now)

    def _grant_down(self) -> None:
        awaiting, self._awaiting_grants, self._grant_at = self._awaiting_grants, [], math.inf
        if awaiting and self._granted and self.total and (reports := self.children.usage_reports()):
            allocations = divide_allocation(self._granted, list(reports.values()))
            for child, allocation in zip(reports, allocations, strict=True):
                child.allocation, child.allocated_serial = allocation, child.serial
            self.divided = self._granted
        for child in awaiting:
            if child.joined_at is not None:
                self._send_grant(child)

    def _grant_for(self, child: Child) -> Grant:
        """A grant without an allocation, which only says when to report."""
        if child.paced and child.pace != self._clock.pace.own:
            self.children.set_pace(child, self._clock.pace.own)
        wait_s, versions = self.rounds.schedule(child), self._documents.versions
        grant = Grant(self.depth, self.term, child.allocated_serial, wait_s, versions)
        grant.pace, grant.timeout_factor = child.pace, self._clock.pace.children_timeout_factor
        return grant

    def _send_grant(self, child: Child) -> None:
        address, ancestors = child.member.address, self._view.ancestors
        is_stale = child.ancestors_digest != ancestors.digest(self.depth)
        if is_stale and address != self._settings.address:
            self._outbox.send(address, ancestors.message(self.depth))
        grant, child.awaits_grant = self._grant_for(child), False
        if child.serial % TIMED_EVERY == 0 and child.allocated_serial == child.serial:
            grant.held_s = self._clock.now - child.heard_at
        if allocation := child.allocation:
            grant.cluster_capacity = allocation.cluster_capacity
            grant.tickets, grant.quotas = allocation.tickets, allocation.quotas
            grant.offsets, grant.quota_terms = allocation.offsets, allocation.quota_terms
            grant.shares = allocation.shares
        self._outbox.send(address, grant)

    def _update_info(self) -> None:
        """Picks the successors again, and records them with the term for the children to learn."""
        successors = tuple(child.member.address for child in self.children.successors())
        self.info = ManagerInfo(self._settings.address, self.term, successors)
        self._info_revision = self.children.revision
        self._view.set_manager(self.depth, self.info)
        self._view.add_peers(successors)
