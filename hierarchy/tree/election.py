"""How a member finds its manager, and how a vacant or contested seat gets one manager.

`ManagerSearch` is the joining member's side, and `admit` is the manager's. When a manager is lost,
`Vacancy` says which of its successors takes the seat. `Membership` drives all three.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice

from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.settings import MemberClock
from rackbank.hierarchy.tree.children import Child
from rackbank.hierarchy.tree.manager import Seat
from rackbank.hierarchy.tree.view import TreeView, next_count
from rackbank.hierarchy.wire.messages import Join, JoinAccepted, NameTaken, Redirect, StepDown

WITNESSES_MAX = 256
DEFER_PERIODS = 2.0
"""The longest that live successors earlier in the list can delay this member's turn."""

JOIN_RETRY_PERIODS = 0.25
ALONE_PERIODS = 3.0
"""Without a useful answer for this long, a member concludes that there is no tree to join."""
SEARCH_PERIODS_MAX = 8.0
"""The longest that answers can delay that conclusion, since redirects may lead nowhere."""
RELAY_TO_LOST_AFTER, RELAY_AFTER = 2, 8
"""How many joins go unanswered before a manager is also asked through a relay. Any manager but the
lost one may only be overloaded by a cold start, which relayed copies would make worse."""
FAN_OUT_MAX = 8

PEERS_OFFERED = 3
CHALLENGE_PERIODS = 4
"""A join under a taken name that comes this long after the first starts the dispute again."""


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
        own, period_s = self._settings.address, self._settings.period_s * self._clock.pace.slowest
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
            period_s = self._settings.period_s * self._clock.pace.slowest
            self._deferral_ends_at = self._clock.now + period_s

    def add_witness(self, address: str, join: Join) -> None:
        if join.lost_manager == self.manager and len(self.witnesses) < WITNESSES_MAX:
            self.witnesses[address] = join


class ManagerSearch:
    """Sends `Join`s in rounds, until a manager accepts this member or the search times out.

    The first rounds go only to the likely managers: the target of a redirect, or a lost manager's
    successors. Later rounds also cycle through every known address, twice as many each time until
    someone answers. Its times stretch as soon as an answer names a slower pace.
    """

    def __init__(
        self,
        view: TreeView,
        clock: MemberClock,
        outbox: MemberOutbox,
        depth: int,
        join_for: Callable[[str], Join],
        likely: Sequence[str],
        vacancy: Vacancy | None,
    ) -> None:
        settings = self._settings = view.settings
        self._view, self._clock, self._outbox, self._join_for = view, clock, outbox, join_for
        self.vacancy = vacancy
        self.lost_manager = vacancy.manager if vacancy else None
        self._likely = settings.others(view.ancestors.addresses(depth) if vacancy else likely)
        everyone = settings.others([*view.ancestors.above(depth), *view.contacts()])
        self._everyone, self._fan_out = cycle(everyone), 1
        self._likely_periods = len(vacancy.successors) if vacancy else 1 if likely else 0
        self._may_find_tree = bool(everyone or self._likely)
        self._began_at = self._round_at = self.wake_at = clock.now
        self._answered_at = -math.inf
        """When the last answer came that gives hope of a tree."""
        self._asked_this_round: set[str] = set()
        self._unanswered: Counter[str] = Counter()
        self._pace = clock.pace.slowest
        goes_first = settings.address == min(view.seeds, default=None) and not (likely or vacancy)
        self._unheard_seeds = set(settings.others(view.seeds)) if goes_first else set()
        """The first seed need not wait, once every other seed has said that it knows no tree."""

    @property
    def has_timed_out(self) -> bool:
        widen_at, period_s = self._widen_at, self._period_s
        alone_at = max(widen_at, self._answered_at) + ALONE_PERIODS * period_s
        give_up_at = min(alone_at, widen_at + SEARCH_PERIODS_MAX * period_s)
        return self._clock.now >= give_up_at or not self._may_find_tree

    @property
    def _period_s(self) -> float:
        """The first seed doesn't slow down, since in a cold start the others wait for it."""
        return self._settings.period_s * (1 if self._unheard_seeds else self._clock.pace.slowest)

    @property
    def _widen_at(self) -> float:
        return self._began_at + self._likely_periods * self._period_s

    def send_round(self) -> None:
        self._asked_this_round.clear()
        now = self._round_at = self._clock.now
        self.wake_at = now + JOIN_RETRY_PERIODS * self._period_s
        for address in self._likely:
            self._send_join(address)
        if now >= self._widen_at:
            for address in islice(self._everyone, self._fan_out):
                self._send_join(address)
            self._fan_out = min(2 * self._fan_out, FAN_OUT_MAX)

    def on_redirect(self, sender: str, to: str | None) -> None:
        del self._unanswered[sender]
        if self._clock.pace.slowest > self._pace:
            # The joins were lost to an overloaded link, which relayed copies would load further.
            self._unanswered.clear()
        self._pace = self._clock.pace.slowest
        self._fan_out = 1
        if self.vacancy:
            self.vacancy.on_answer(sender)
        if to is None:
            self._on_no_tree(sender)
            return
        self._unheard_seeds.clear()
        is_lost = to == self.lost_manager
        if not is_lost:
            self._extend_deadline()
        if to != self._settings.address:
            if self._unanswered[to] >= (RELAY_TO_LOST_AFTER if is_lost else RELAY_AFTER):
                self._outbox.routes.add(to, via=sender)
                self._outbox.send_relayed(to, self._join_for(to))
            self._send_join(to)

    def _on_no_tree(self, sender: str) -> None:
        """When all members start together, the seeds go first, which saves a merge per member."""
        if sender in self._unheard_seeds:
            self._unheard_seeds.remove(sender)
            if not self._unheard_seeds:
                self._may_find_tree = False
        for seed in sorted(self._unheard_seeds):
            self._send_join(seed)
        if self._settings.address not in self._view.seeds:
            if sender in self._view.seeds:
                self._extend_deadline()
            if not self._likely:
                self.wake_at = max(self.wake_at, self._round_at + self._period_s)

    def _extend_deadline(self) -> None:
        self._answered_at, self._may_find_tree = self._clock.now, True

    def _send_join(self, address: str) -> None:
        # Once a round, so that members that redirect to each other can't cause a storm.
        if address not in self._asked_this_round:
            self._asked_this_round.add(address)
            self._unanswered[address] += 1
            self._outbox.send(address, self._join_for(address))


def admit(view: TreeView, clock: MemberClock, outbox: MemberOutbox, seat: Seat, join: Join) -> None:
    """Answers a `Join` as the manager of a seat: accepts the sender as a child, or says why not."""
    own, joiner, children = view.settings.address, join.candidacy.member, seat.children
    child = children.new_child(joiner)
    incumbent = children.by_key.get(child.key)
    holds_seat = join.top == seat.depth + 1
    if incumbent and not incumbent.gone and incumbent.member.address != joiner.address:
        current = incumbent.member.address
        if child.domain is None:
            outbox.send(joiner.address, _dispute_name(own, clock.now, incumbent))
            return
        if not holds_seat:
            outbox.send(joiner.address, Redirect(current, clock.pace.own))
            return
        # Two managers of one domain. This member keeps its own, as its higher seats rest on it.
        wins = current != own and join.candidacy.beats(incumbent.candidacy(clock.now))
        winner, loser = (joiner.address, current) if wins else (current, joiner.address)
        term = max(incumbent.term, join.candidacy.term)
        outbox.send(loser, StepDown(seat.depth + 1, winner, term))
        if not wins:
            return
    if incumbent is None and not children.make_room():
        outbox.log("too_many_children", warning=True, domain=seat.domain, refused=joiner.name)
        return

    child.members = 0  # A seat that was only offered must not outweigh a seat that is held.
    if holds_seat:
        child.members, child.term = join.candidacy.members, join.candidacy.term
        seat.raise_term(join.term_floor)
    if incumbent:
        _carry_over(incumbent, child, holds_seat=holds_seat)
        # A member that has restarted records its own join.
        known = (incumbent.member, *(each.member for each in incumbent.sample))
        has_restarted = any(
            e.name == joiner.name and e.incarnation < child.member.incarnation for e in known
        )
        if incumbent.gone == "dead" and not has_restarted:
            children.record_return(child)
    peers = tuple(each.member.address for each in islice(children.others(), PEERS_OFFERED))
    child.paced = join.paced
    children.set_pace(child, clock.pace.own if join.paced else 1)
    children.add(child)
    child.ancestors_digest = view.ancestors.digest(seat.depth)
    incarnation = child.member.incarnation
    accepted = JoinAccepted(seat.depth, seat.info, child.term, peers, incarnation, child.pace)
    outbox.send(joiner.address, accepted)
    outbox.send(joiner.address, view.ancestors.message(seat.depth))


def _dispute_name(own_address: str, now: float, owner: Child) -> NameTaken | Redirect:
    """Answers a join under a live child's name, from another address.

    If the owner of the name reports again, the newcomer is a duplicate. Otherwise the owner has
    only moved, and the newcomer is told to retry until the old address counts as dead.
    """
    lasts_s = CHALLENGE_PERIODS * owner.period_s
    if owner.challenged_at is None or now - owner.challenged_at > lasts_s:
        owner.challenged_at = now
    if owner.member.address == own_address or owner.heard_at > owner.challenged_at:
        return NameTaken(owner.member.address)
    return Redirect(own_address)


def _carry_over(incumbent: Child, child: Child, *, holds_seat: bool) -> None:
    """Gives a child what is still true of the child that it replaces."""
    joiner = child.member
    child.usage = incumbent.usage  # The work keeps running while agents and seats change.
    child.summary = incumbent.summary
    if child.domain:
        kept_seat = holds_seat and incumbent.member.address == joiner.address
        child.term = max(child.term, incumbent.term if kept_seat else next_count(incumbent.term))
        child.sample, child.sample_first_term = incumbent.sample, incumbent.sample_first_term
    for known in (incumbent.member, *(each.member for each in incumbent.sample)):
        if known.name == joiner.name:
            is_same_process = (known.pid, known.address) == (joiner.pid, joiner.address)
            floor = known.incarnation if is_same_process else next_count(known.incarnation)
            child.member = replace(joiner, incarnation=max(floor, joiner.incarnation))
            return
