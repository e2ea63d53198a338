"""Every change of a member's place in the tree: joining, taking seats, and giving them up.

A member is in one of three states:

    searching   `search` is set    it looks for the manager at depth `top − 1`
    attached    `uplink` is set    it reports to that manager
    root        neither is set     `top` is 0
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rackbank.banking.ledger import PastUseLedger
from rackbank.banking.reports import UsageReport
from rackbank.banking.root import BudgetController
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.event_log import EventLog
from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.settings import MemberClock
from rackbank.hierarchy.tree.children import LINGER_PERIODS, ChildTable, merge_report
from rackbank.hierarchy.tree.election import ManagerSearch, Vacancy, admit
from rackbank.hierarchy.tree.manager import RoundSchedule, Seat
from rackbank.hierarchy.tree.uplink import LOST_PERIODS, ReportBuilder, Uplink
from rackbank.hierarchy.tree.view import TreeView, next_count
from rackbank.hierarchy.wire import messages as wire
from rackbank.hierarchy.wire.requests import MemberListCopy
from rackbank.topology.location import common_depth, domains

OUTDATED_GRANTS_MAX = 20
"""A root that still lacks a child's policy after this many grants can't read it."""
CLAIM_PERIODS = 6


@dataclass(eq=False)
class Membership:
    """The seats that a member holds, and its link to the manager above or its search for one."""

    _view: TreeView
    _clock: MemberClock
    _outbox: MemberOutbox
    _documents: DocumentStore
    _event_log: EventLog
    _reports: ReportBuilder
    _next_report_at: Callable[[], float]

    def __post_init__(self) -> None:
        self.settings, self.pace = self._view.settings, self._clock.pace
        self.top = len(self.settings.domains)
        """The depth of the member's highest seat; without a seat, one more than its rack's."""
        self.seats: dict[int, Seat] = {}
        """By depth."""
        self.uplink: Uplink | None = None
        self.search: ManagerSearch | None = None
        self.standby_lists: dict[str, MemberListCopy] = {}
        """By domain, the member lists of the managers that this member may have to succeed."""
        self._standby_usage: dict[str, tuple[float, UsageReport]] = {}
        """By domain, the usage that such a manager last reported to itself, and when it came."""
        self._inherited_boosts: dict[str, float] = {}
        """The min boosts that came with the last seat, until this member takes the root's."""
        self.ledger = PastUseLedger()
        """The classes' past use, if this member is the root, or has been it or its successor."""
        self._resignation = "", -math.inf
        """The last manager that resigned a seat which this member then took, and when."""
        self._claim_ends_at = -math.inf
        self.joins_received = 0

    @property
    def wake_at(self) -> float:
        link = self.uplink or self.search
        at = link.wake_at if link else math.inf
        for seat in self.seats.values():
            at = min(at, seat.wake_at)
        return at

    def candidacy(self) -> wire.Candidacy:
        """A member that hears nobody claims no members, since it couldn't hear that it had won."""
        seat = self.seats.get(self.top)
        term, members = (seat.term, seat.children.members()) if seat else (0, 1)
        if self.top == 0 and self._clock.now < self._claim_ends_at:  # See `_replace_root`.
            members = wire.COUNT_MAX
        silence_s = self._clock.now - self._clock.received_at
        period_s = self.settings.timing.link_period_s(True) * self.pace.slowest
        hears = silence_s < LOST_PERIODS * period_s
        return wire.Candidacy(self._view.member, term, members if hears else 0)

    def seat_of(self, domain: str) -> Seat | None:
        return next((seat for seat in self.seats.values() if seat.domain == domain), None)

    def manager_of(self, depth: int) -> str | None:
        """The address of the manager of this member's domain at a depth, unless that is stale."""
        manager = self._view.ancestors.manager(depth)
        is_stale = depth < self.top and manager in (self._lost_manager(), self.settings.address)
        return None if is_stale else manager

    def children(self) -> list[str]:
        """The addresses of the other members that report to this member."""
        return [c.member.address for seat in self.seats.values() for c in seat.children.others()]

    def neighbours(self) -> list[str]:
        return [self.uplink.address, *self.children()] if self.uplink else self.children()

    def leave(self) -> None:
        self._resign(self.settings.rack_depth)

    def on_pause(self) -> None:
        """This member wasn't running, so it blames nobody else for the silence."""
        if self.uplink:
            self.uplink.renew()
        elif self.search:
            self.start_search(self._view.ancestors.addresses(self.top - 1))
        for seat in self.seats.values():
            seat.children.on_pause()

    def on_timer(self) -> None:
        now = self._clock.now
        for seat in list(self.seats.values()):
            seat.on_timer()
        if self.uplink and now >= self.uplink.lost_at:
            self._outbox.log("manager_silent", warning=True, manager=self.uplink.address)
            self._start_failover(self.uplink.address, resigned=False)
        elif self.uplink and self.uplink.outdated_grants > OUTDATED_GRANTS_MAX:
            self._replace_root(self.uplink.address)
        elif self.uplink:
            self.uplink.on_timer()
        elif self.search and now >= self.search.wake_at:
            self._continue_search(self.search)

    def report_up(self, depth: int, usage: UsageReport) -> int:
        """Sends usage to the manager at a depth, which may be this member. Returns the serial."""
        report = self._reports.build(depth, usage, self.seats.get(depth + 1))
        if depth >= self.top:
            self._outbox.send(self.settings.address, report)
        elif self.uplink:
            self.uplink.send(report)
            for level, manager in self._view.ancestors.take_stale():
                floor = self._view.ancestors.term_floor(level, manager)
                self._outbox.send(manager, wire.StaleTerm(self.settings.domains[level], floor))
        return report.serial

    def on_report(self, sender: str, report: wire.Report) -> None:
        if self._uplink_to(sender) and report.depth == self.top - 1:
            # The manager has resigned, and its last report has overtaken its `Leave`.
            self._start_failover(sender, resigned=True)
        seat = self.seats.get(report.depth)
        child = seat.children.by_address.get(sender) if seat else None
        if seat and child and child.joined_at is not None and child.gone != "left":
            seat.on_report(child, report)
        elif sender != self.settings.address and report.depth <= self.settings.rack_depth:
            if child and report.serial >= child.serial:
                child.record_report(self._clock.now, report)
            self._outbox.send(sender, wire.Leave(report.depth, self.manager_of(report.depth)))

    def accepts_grant(self, sender: str, grant: wire.Grant) -> bool:
        """Whether a grant comes from the present manager. A replaced manager's can arrive late."""
        if sender == self.settings.address:
            return grant.depth >= self.top
        uplink = self._uplink_to(sender)
        if uplink is None or grant.depth != self.top - 1:
            return False
        is_outdated = grant.document_versions[:1] < self._documents.versions[:1]
        if not (is_outdated and sender == self.manager_of(0)):
            uplink.outdated_grants = 0
        elif not (grant.span and grant.span[1]):  # The parts of a large grant count once.
            uplink.outdated_grants += 1
        return uplink.accepts(grant)

    def on_ancestors(self, sender: str, message: wire.AncestorManagers) -> None:
        if not self._uplink_to(sender):
            return
        own, ancestors = self.settings.address, self._view.ancestors
        for depth, manager in zip(range(message.start, self.top), message.managers, strict=False):
            before = ancestors.addresses(depth)
            self._view.set_manager(depth, manager)
            was_dropped = own in before and own not in ancestors.addresses(depth)
            if was_dropped and before[0] == ancestors.manager(depth):
                # The list would go stale, and might one day bring back forgotten members.
                self.standby_lists.pop(self.settings.domains[depth], None)
        self._view.add_peers(ancestors.above(self.top))

    def keep_standby_list(self, copy: MemberListCopy) -> MemberListCopy | None:
        """Keeps a manager's member list for a takeover, and returns the list that it replaces."""
        earlier = self.standby_lists.get(copy.domain)
        self.standby_lists[copy.domain] = copy
        return earlier

    def on_standby_report(self, sender: str, report: wire.StandbyReport) -> None:
        if self._uplink_to(sender) and report.depth == self.top - 1:
            domain = self.settings.domains[report.depth]
            _, known = self._standby_usage.get(domain, (0.0, None))
            self._standby_usage[domain] = self._clock.now, merge_report(known, report)

    def on_join(self, sender: str, join: wire.Join) -> None:
        joiner = join.candidacy.member
        if joiner.address != sender or not 0 < join.top <= len(domains(joiner.location)):
            return
        self.joins_received += 1
        depth = min(common_depth(self._view.member.location, joiner.location), join.top - 1)
        if depth >= self.top:
            admit(self._view, self._clock, self._outbox, self.seats[depth], join)
            return
        pace = max(self.pace.above, self.pace.for_joiners)
        self._outbox.send(sender, wire.Redirect(self.manager_of(depth), pace))
        if self.search and self.search.vacancy and depth + 1 == self.top == join.top:
            self.search.vacancy.add_witness(sender, join)
            self._take_over_if_due(self.search)

    def on_join_accepted(self, sender: str, accepted: wire.JoinAccepted) -> None:
        depth = accepted.depth
        if self.search is None or depth >= self.top:
            if not (self._uplink_to(sender) and depth == self.top - 1):
                self._outbox.send(sender, wire.Leave(depth))  # Or it would wait for this member.
            return
        self._view.raise_incarnation(accepted.incarnation)
        self._take_seats(depth + 1, accepted.child_term)
        if seat := self.seats.get(self.top):
            seat.raise_term(accepted.child_term)
        self.search, self.pace.above = None, accepted.pace
        timing = self.settings.timing
        self.uplink = Uplink(self._clock, self._outbox, timing, sender, has_seat=bool(self.seats))
        self._view.set_manager(depth, accepted.manager)
        self._view.add_peers([sender, *accepted.peers])
        self._outbox.log("joined", domain=self.settings.domains[depth], manager=sender)
        if report := self._reports.latest.get(depth):
            self.uplink.send(replace(report, term=seat.term if seat else 0))

    def on_redirect(self, sender: str, redirect: wire.Redirect) -> None:
        if self.search:
            self.pace.above = max(self.pace.above, redirect.pace)
            self.search.on_redirect(sender, redirect.to)
            self._take_over_if_due(self.search)

    def on_documents_changed(self, sender: str, message: wire.DocumentsChanged) -> None:
        for seat in self.seats.values():
            if child := seat.children.by_address.get(sender):
                child.document_versions = message.document_versions

    def on_step_down(self, sender: str, order: wire.StepDown) -> None:
        resigned, resigned_at = self._resignation
        if order.winner == resigned and self._clock.now - resigned_at < self.settings.period_s:
            return  # This member's `Join` has overtaken the resigning manager's `Leave`.
        is_from_above = self.search is not None or self._uplink_to(sender) is not None
        if is_from_above and order.depth == self.top and self.top in self.seats:
            self.step_down(order.winner, order.term)

    def on_leave(self, sender: str, leave: wire.Leave) -> None:
        seat = self.seats.get(leave.depth)
        child = seat.children.by_address.get(sender) if seat else None
        if seat and child and not child.gone:
            seat.children.mark(child, "left")
        elif self._uplink_to(sender) and leave.depth == self.top - 1:
            if leave.to is None or leave.to == self.settings.address:
                self._start_failover(sender, resigned=True)
            else:
                self.start_search([leave.to])

    def step_down(self, winner: str, winner_term: int) -> None:
        """Gives up the top seat after a merge, and sends the seat's children to the winner."""
        seat = self._drop_top_seat(winner)
        # As if this member had held the higher term, so that the winner continues above both.
        highest = wire.ManagerInfo(self.settings.address, max(seat.term, winner_term))
        self._view.set_manager(seat.depth, highest)
        self._view.set_manager(seat.depth, wire.ManagerInfo(winner, winner_term))
        self.start_search([winner])

    def hand_over(self, seat: Seat) -> None:
        """Gives this seat, and the seats above it, to their successors, and joins as a child."""
        self._resign(seat.depth)
        self._start_failover(self.settings.address, resigned=True)

    def _replace_root(self, root: str) -> None:
        """Takes over from a root that divides the cluster by an old policy, and tells it so.

        The root yields only to a larger tree, so for a while this member claims the largest. If
        the root hears none of that, this member loses the merge, joins again, and tries once more.
        """
        self._outbox.log("root_outdated", warning=True, root=root)
        self.uplink = None
        self._take_seats(0)
        self.pace.above = self.pace.timeout_factor = 1
        claim_s = CLAIM_PERIODS * self.settings.period_s * self.pace.slowest
        self._claim_ends_at = self._clock.now + claim_s
        probe = wire.Probe(self.settings.address, self.candidacy(), heard=True, pace=self.pace.own)
        self._outbox.send(root, probe)

    def _resign(self, depth: int) -> None:
        """Gives up the link upward, and the seats from the top down to this depth.

        Each seat's first successor is sent this member's last report, as the work keeps running.
        """
        if self.uplink:
            self._outbox.send(self.uplink.address, wire.Leave(self.top - 1))
        while self.top <= depth:
            seat = self._drop_top_seat(None)
            if seat.info.successors and (report := self._reports.latest.get(seat.depth)):
                self._outbox.send(seat.info.successors[0], report)

    def _uplink_to(self, address: str) -> Uplink | None:
        return self.uplink if self.uplink and self.uplink.address == address else None

    def _lost_manager(self) -> str | None:
        return self.search.lost_manager if self.search else None

    def start_search(self, likely: Sequence[str] = (), vacancy: Vacancy | None = None) -> None:
        self.uplink = None
        self.search = ManagerSearch(
            self._view, self._clock, self._outbox, self.top - 1, self._join_for, likely, vacancy
        )
        self._continue_search(self.search)

    def _start_failover(self, manager: str, *, resigned: bool) -> None:
        """Searches for the successor of the manager above, which may be this member."""
        vacancy = Vacancy(self._view, self._clock, self.top - 1, manager, resigned=resigned)
        self.start_search(vacancy=vacancy)

    def _join_for(self, address: str) -> wire.Join:
        floor = self._view.ancestors.term_floor(self.top - 1, address)
        return wire.Join(self.candidacy(), self.top, floor, self._lost_manager(), paced=True)

    def _continue_search(self, search: ManagerSearch) -> None:
        if not self._take_over_if_due(search):
            search.send_round()

    def _take_over_if_due(self, search: ManagerSearch) -> bool:
        """Takes the vacant seat if it is this member's turn, or all seats if there is no tree."""
        view, clock, depth, vacancy = self._view, self._clock, self.top - 1, search.vacancy
        if vacancy and vacancy.is_own_turn():
            # The children keep the lost manager's pace, and this link may well be no faster.
            clock.pace.own, clock.pace.set_at = max(clock.pace.own, clock.pace.above), clock.now
            self._take_seats(depth)
            if vacancy.resigned:
                self._resignation = vacancy.manager, clock.now
        elif search.has_timed_out:
            if view.contacts() and clock.received_at == clock.started_at:
                check = "seeds, ports and cluster.key"
                self._outbox.log("nobody_answers", warning=True, check=check)
            self._take_seats(0)
        else:
            return False
        self.search = None
        if self.top == 0:
            clock.pace.above = clock.pace.timeout_factor = 1
        for join in vacancy.witnesses.values() if vacancy else ():
            admit(view, clock, self._outbox, self.seats[depth], join)
        # The lost manager's higher seats are refilled at the same time, by their own successors.
        if self.top and vacancy and view.ancestors.manager(self.top - 1) == vacancy.manager:
            self._start_failover(vacancy.manager, resigned=vacancy.resigned)
        elif self.top:
            self.start_search(view.ancestors.addresses(self.top - 1))
        return True

    def _take_seats(self, top: int, top_term: int = 0) -> None:
        """Takes every seat up to depth `top`, and that seat at a term of at least `top_term`."""
        settings, view, clock, outbox = self.settings, self._view, self._clock, self._outbox
        documents = self._documents
        while self.top > top:
            self.top -= 1
            floor = top_term if self.top == top else 0
            term = max(next_count(view.ancestors.highest_term(self.top)), floor)
            once_known = settings.others([*view.ancestors.addresses(self.top), *view.peers])
            children = ChildTable(settings, clock, outbox, documents, self._event_log, self.top)
            rounds = RoundSchedule(settings.timing, clock, children, self._next_report_at())
            seat = Seat(view, clock, outbox, documents, children, rounds, term, self.report_up)
            self.seats[self.top] = seat
            copy = self.standby_lists.pop(seat.domain, None)
            if copy:
                self._inherited_boosts = copy.min_boosts
            if self.top == 0:
                seat.budget_controller = BudgetController(self._inherited_boosts, self.ledger)
                self._inherited_boosts = {}
            if copy:
                self._inherit(seat, copy)
            elif self.top == 0:
                children.missing = tuple(once_known)
            own = children.new_child(view.member)
            children.add(own)
            rounds.expect(own)
            outbox.log("seat_taken", domain=seat.domain, term=term)
            if floor > 1 or (self.search and self.search.vacancy):
                text = f"{settings.name} took over {seat.domain}, at term {term}"
                self._event_log.record("takeover", seat.domain, text)

    def _inherit(self, seat: Seat, copy: MemberListCopy) -> None:
        seat.children.inherit(copy.entries)
        seat.children.missing = copy.missing
        vacancy = self.search.vacancy if self.search else None
        lost = seat.children.by_address.get(vacancy.manager) if vacancy else None
        received_at, usage = self._standby_usage.pop(seat.domain, (-math.inf, None))
        if lost and self._clock.now - received_at < LINGER_PERIODS * lost.period_s:
            lost.usage = usage
        # A domain that has other members is waited for, as they are refilling its seat right now.
        if vacancy and lost and not lost.gone and (lost.domain is None or lost.members <= 1):
            lost.gone = "left" if vacancy.resigned else "dead"
            if not vacancy.resigned:  # A manager that resigns may only be handing over.
                self._event_log.record_child(lost.member.name, "dead")

    def _drop_top_seat(self, successor: str | None) -> Seat:
        seat = self.seats.pop(self.top)
        self.top += 1
        for child in seat.children.others():
            self._outbox.send(child.member.address, wire.Leave(seat.depth, successor))
        self._outbox.log("seat_given_up", domain=seat.domain, term=seat.term)
        return seat
