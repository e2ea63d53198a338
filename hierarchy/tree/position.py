"""Every change of a member's place in the tree: joining, taking seats, and giving them up.

A member is in one of three states:

    searching   `search` is set    it looks for the manager at depth `top − 1`
    attached    `uplink` is set    it reports to that manager
    root        neither            `top` is 0
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from rackbank.banking.manager import Tally
from rackbank.banking.root import Treasury
from rackbank.hierarchy.context import Context
from rackbank.hierarchy.tree.admission import admit
from rackbank.hierarchy.tree.lineage import next_count
from rackbank.hierarchy.tree.reporting import Reporter
from rackbank.hierarchy.tree.search import Search
from rackbank.hierarchy.tree.seat import Seat
from rackbank.hierarchy.tree.uplink import LOST_PERIODS, Uplink
from rackbank.hierarchy.tree.vacancy import Vacancy
from rackbank.hierarchy.wire import messages as wire
from rackbank.hierarchy.wire.requests import CopyRoll
from rackbank.topology.location import common_depth, domains


class Position:
    def __init__(self, context: Context, next_report_at: Callable[[], float]) -> None:
        self._context = context
        self._next_report_at = next_report_at
        self.top = len(context.domains)
        self.seats: dict[int, Seat] = {}
        self.uplink: Uplink | None = None
        self.search: Search | None = None
        self.spare_rolls: dict[str, CopyRoll] = {}
        """By domain, the rolls of managers that this member may have to succeed."""
        self.joins_heard = 0
        self._reporter = Reporter(context)

    @property
    def wake_at(self) -> float:
        link = self.uplink or self.search
        at = link.wake_at if link else math.inf
        for seat in self.seats.values():
            at = min(at, seat.wake_at)
        return at

    def claim(self) -> wire.Claim:
        """One that hears nobody claims no members, since it couldn't hear that it had won."""
        context, seat = self._context, self.seats.get(self.top)
        term, members = (seat.term, seat.roster.members()) if seat else (0, 1)
        hears = context.now - context.heard_at < LOST_PERIODS * context.timing.link_period_s(True)
        return wire.Claim(context.card, term, members if hears else 0)

    def seat_of(self, domain: str) -> Seat | None:
        return next((seat for seat in self.seats.values() if seat.domain == domain), None)

    def manager_of(self, depth: int) -> str | None:
        """Who to send others to for this member's domain at that depth."""
        holder = self._context.posts.holder(depth)
        lost = self.search.lost if self.search else None
        return None if depth < self.top and holder in (lost, self._context.address) else holder

    def neighbours(self) -> list[str]:
        """The manager above, and every child."""
        children = [c.card.address for seat in self.seats.values() for c in seat.roster.others()]
        return [self.uplink.address, *children] if self.uplink else children

    def start(self) -> None:
        self._seek()

    def leave(self) -> None:
        self._resign(len(self._context.domains) - 1)

    def on_pause(self) -> None:
        """This member was not running, so it accuses nobody of the silence."""
        if self.uplink:
            self.uplink.renew()
        elif self.search:
            self._seek(self._context.posts.addresses(self.top - 1))
        for seat in self.seats.values():
            seat.roster.note_pause()

    def on_timer(self) -> None:
        now = self._context.now
        for seat in list(self.seats.values()):
            seat.on_timer()
        if self.uplink and now >= self.uplink.lost_at:
            self._context.log("manager_silent", warning=True, manager=self.uplink.address)
            self._seek_successor_of(self.uplink.address, resigned=False)
        elif self.uplink:
            self.uplink.on_timer()
        elif self.search and now >= self.search.wake_at:
            self._pursue(self.search)

    def report_up(self, depth: int, tally: Tally) -> int:
        report = self._reporter.make(depth, tally, self.seats.get(depth + 1))
        if depth >= self.top:
            self._context.send(self._context.address, report)
        elif self.uplink:
            self.uplink.send(report)
            self._reporter.report_outdated_terms()
        return report.serial

    def on_report(self, address: str, report: wire.Report) -> None:
        if self._uplink_to(address) and report.depth == self.top - 1:
            # Its parting report has overtaken its `Leave`.
            self._seek_successor_of(address, resigned=True)
        seat = self.seats.get(report.depth)
        child = seat.roster.by_address.get(address) if seat else None
        if seat and child and child.joined_at is not None and child.gone != "left":
            seat.on_report(child, report)
        elif address != self._context.address and report.depth < len(self._context.domains):
            if child and report.serial >= child.serial:
                child.note(self._context.now, report)
            self._context.send(address, wire.Leave(report.depth, self.manager_of(report.depth)))

    def follows(self, address: str, grant: wire.Grant) -> bool:
        """Whether a grant comes from the present manager. A replaced one's can arrive late."""
        if address == self._context.address:
            return grant.depth >= self.top
        uplink = self._uplink_to(address)
        return uplink is not None and grant.depth == self.top - 1 and uplink.accepts(grant)

    def on_lineage(self, address: str, lineage: wire.Lineage) -> None:
        if self._uplink_to(address):
            context = self._context
            for depth, post in zip(range(lineage.start, self.top), lineage.posts, strict=False):
                before = context.posts.addresses(depth)
                context.note_post(depth, post)
                if context.address in before and before[0] == context.posts.holder(depth):
                    self._drop_spare_unless_successor(depth)
            context.remember(context.posts.above(self.top))

    def on_join(self, address: str, join: wire.Join) -> None:
        context, card = self._context, join.claim.card
        if card.address != address or not 0 < join.top <= len(domains(card.location)):
            return
        self.joins_heard += 1
        depth = min(common_depth(context.card.location, card.location), join.top - 1)
        if depth >= self.top:
            admit(context, self.seats[depth], join)
            return
        context.send(address, wire.Refer(self.manager_of(depth)))
        if self.search and self.search.vacancy and depth + 1 == self.top == join.top:
            self.search.vacancy.note_witness(address, join)
            self._settle(self.search)

    def on_welcome(self, address: str, welcome: wire.Welcome) -> None:
        context, depth = self._context, welcome.depth
        if self.search is None or depth >= self.top:
            if not (self._uplink_to(address) and depth == self.top - 1):
                context.send(address, wire.Leave(depth))  # Or it would keep the place for nothing.
            return
        if welcome.incarnation > context.card.incarnation:
            context.card = replace(context.card, incarnation=welcome.incarnation)
            context.save()
        self._take_seats(depth + 1, welcome.child_term)
        if seat := self.seats.get(self.top):
            seat.raise_term(welcome.child_term)
        self.search = None
        self.uplink = Uplink(context, address, from_manager=bool(self.seats))
        context.note_post(depth, welcome.post)
        context.remember([address, *welcome.peers])
        context.log("joined", domain=context.domains[depth], manager=address)
        if report := self._reporter.latest.get(depth):
            self.uplink.send(replace(report, term=seat.term if seat else 0))

    def on_refer(self, address: str, refer: wire.Refer) -> None:
        if self.search:
            self.search.on_referral(address, refer.to)
            self._settle(self.search)

    def on_announce(self, address: str, announce: wire.Announce) -> None:
        for seat in self.seats.values():
            if child := seat.roster.by_address.get(address):
                child.stamps = announce.stamps

    def on_yield(self, address: str, order: wire.Yield) -> None:
        heeded = self.search is not None or self._uplink_to(address) is not None
        if heeded and order.depth == self.top and self.top in self.seats:
            self.yield_to(order.winner, order.term)

    def on_leave(self, address: str, leave: wire.Leave) -> None:
        seat = self.seats.get(leave.depth)
        child = seat.roster.by_address.get(address) if seat else None
        if seat and child and not child.gone:
            seat.roster.mark(child, "left")
        elif self._uplink_to(address) and leave.depth == self.top - 1:
            if leave.to is None or leave.to == self._context.address:
                self._seek_successor_of(address, resigned=True)
            else:
                self._seek([leave.to])

    def yield_to(self, winner: str, winner_term: int) -> None:
        """Gives up the top seat after a merge, and sends its children to the winner."""
        seat = self._drop_top_seat(winner)
        # As if it had held the higher of the two terms, so that the winner goes on above both.
        context = self._context
        context.note_post(seat.depth, wire.Post(context.address, max(seat.term, winner_term)))
        context.note_post(seat.depth, wire.Post(winner, winner_term))
        self._seek([winner])

    def hand_over(self, seat: Seat) -> None:
        """Gives this seat, and those above it, to their successors, and joins as a child."""
        self._resign(seat.depth)
        self._seek_successor_of(self._context.address, resigned=True)

    def _resign(self, depth: int) -> None:
        """Gives up the link upward, and the seats from the top down to this depth.

        Each successor is sent this member's last report, as its work goes on running.
        """
        if self.uplink:
            self._context.send(self.uplink.address, wire.Leave(self.top - 1))
        while self.top <= depth:
            seat = self._drop_top_seat(None)
            if seat.post.successors and (report := self._reporter.latest.get(seat.depth)):
                self._context.send(seat.post.successors[0], report)

    def _uplink_to(self, address: str) -> Uplink | None:
        return self.uplink if self.uplink and self.uplink.address == address else None

    def _seek(self, leads: Sequence[str] = (), vacancy: Vacancy | None = None) -> None:
        self.uplink = None
        self.search = Search(self._context, self.top - 1, self._join_for, leads, vacancy)
        self._pursue(self.search)

    def _seek_successor_of(self, manager: str, *, resigned: bool) -> None:
        self._seek(vacancy=Vacancy(self._context, self.top - 1, manager, resigned=resigned))

    def _join_for(self, address: str) -> wire.Join:
        floor = self._context.posts.term_floor(self.top - 1, address)
        return wire.Join(self.claim(), self.top, floor, self.search.lost if self.search else None)

    def _pursue(self, search: Search) -> None:
        if not self._settle(search):
            search.ask_around()

    def _settle(self, search: Search) -> bool:
        """Takes one seat, or all, if the search has come to that."""
        context, depth, vacancy = self._context, self.top - 1, search.vacancy
        if vacancy and vacancy.is_own_turn():
            self._take_seats(depth)
        elif search.is_hopeless:
            if context.contacts() and context.heard_at == context.started_at:
                context.log("nobody_answers", warning=True, check="seeds, ports and cluster.key")
            self._take_seats(0)
        else:
            return False
        self.search = None
        for join in vacancy.witnesses.values() if vacancy else ():
            admit(context, self.seats[depth], join)
        # The lost member's higher seats are refilled at the same time, by their own successors.
        if self.top and vacancy and context.posts.holder(self.top - 1) == vacancy.manager:
            self._seek_successor_of(vacancy.manager, resigned=vacancy.resigned)
        elif self.top:
            self._seek(context.posts.addresses(self.top - 1))
        return True

    def _take_seats(self, top: int, top_term: int = 0) -> None:
        context = self._context
        while self.top > top:
            self.top -= 1
            floor = top_term if self.top == top else 0
            term = max(next_count(context.posts.highest_term(self.top)), floor)
            once_known = context.others([*context.posts.addresses(self.top), *context.peers])
            seat = Seat(context, self.top, term, self._next_report_at(), self.report_up)
            self.seats[self.top] = seat
            if roll := self.spare_rolls.pop(seat.domain, None):
                self._inherit(seat, roll)
            elif self.top == 0:
                seat.roster.missing = tuple(once_known)
            own = seat.roster.new_child(context.card)
            seat.roster.add(own)
            seat.rounds.expect(own)
            context.log("seat_taken", domain=seat.domain, term=term)
            if floor > 1 or (self.search and self.search.vacancy):
                text = f"{context.card.name} took over {seat.domain}, at term {term}"
                context.chronicle.note("takeover", seat.domain, text)

    def _inherit(self, seat: Seat, roll: CopyRoll) -> None:
        seat.roster.inherit(roll.entries)
        seat.roster.missing, seat.treasury = roll.missing, Treasury(roll.lifts)
        vacancy = self.search.vacancy if self.search else None
        lost = seat.roster.by_address.get(vacancy.manager) if vacancy else None
        # A domain that has other members is waited for, as they are refilling its seat right now.
        if vacancy and lost and not lost.gone and (lost.domain is None or lost.members <= 1):
            lost.gone = "left" if vacancy.resigned else "dead"
            if not vacancy.resigned:  # One that resigns may only be handing over.
                self._context.chronicle.note_child(lost.card.name, "dead")

    def _drop_spare_unless_successor(self, depth: int) -> None:
        """It would go stale, and might one day bring back members that have been forgotten."""
        context = self._context
        if context.address not in context.posts.addresses(depth):
            self.spare_rolls.pop(context.domains[depth], None)

    def _drop_top_seat(self, successor: str | None) -> Seat:
        seat = self.seats.pop(self.top)
        self.top += 1
        for child in seat.roster.others():
            self._context.send(child.card.address, wire.Leave(seat.depth, successor))
        self._context.log("seat_given_up", domain=seat.domain, term=seat.term)
        return seat
