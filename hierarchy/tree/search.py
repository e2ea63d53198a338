"""A member's search for the manager above it."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import cycle, islice

from rackbank.hierarchy.clock import MemberClock
from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.tree.lineage import TreeView
from rackbank.hierarchy.tree.vacancy import Vacancy
from rackbank.hierarchy.wire.messages import Join

JOIN_RETRY_PERIODS = 0.25
ALONE_PERIODS = 3.0
"""Without a useful answer for this long, a member concludes that there is no tree to join."""
SEARCH_PERIODS_MAX = 8.0
"""The longest that answers can delay that conclusion, since redirects may lead nowhere."""
RELAY_TO_LOST_AFTER, RELAY_AFTER = 2, 8
"""How many joins go unanswered before a manager is also asked through a relay. Any manager but the
lost one may only be overloaded by a cold start, which relayed copies would make worse."""
FAN_OUT_MAX = 8


class Search:
    """Sends `Join`s in rounds, until a manager accepts this member or the search times out.

    The first rounds go only to the likely managers: the target of a redirect, or a lost manager's
    successors. Later rounds also cycle through every known address, twice as many each time until
    someone answers.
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
        likely_periods = len(vacancy.successors) if vacancy else 1 if likely else 0
        alone_periods = ALONE_PERIODS if everyone or self._likely else 0
        self._widen_at = clock.now + likely_periods * settings.period_s
        self._give_up_at = self._widen_at + alone_periods * settings.period_s
        self._round_at = self.wake_at = clock.now
        self._asked_this_round: set[str] = set()
        self._unanswered: Counter[str] = Counter()
        goes_first = settings.address == min(view.seeds, default=None) and not (likely or vacancy)
        self._unheard_seeds = set(settings.others(view.seeds)) if goes_first else set()
        """The first seed need not wait, once every other seed has said that it knows no tree."""

    @property
    def has_timed_out(self) -> bool:
        return self._clock.now >= self._give_up_at

    def send_round(self) -> None:
        self._asked_this_round.clear()
        now = self._round_at = self._clock.now
        self.wake_at = now + JOIN_RETRY_PERIODS * self._settings.period_s
        for address in self._likely:
            self._ask(address)
        if now >= self._widen_at:
            for address in islice(self._everyone, self._fan_out):
                self._ask(address)
            self._fan_out = min(2 * self._fan_out, FAN_OUT_MAX)

    def on_redirect(self, sender: str, to: str | None) -> None:
        del self._unanswered[sender]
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
            self._ask(to)

    def _on_no_tree(self, sender: str) -> None:
        """When all members start together, the seeds go first, which saves a merge per member."""
        if sender in self._unheard_seeds:
            self._unheard_seeds.remove(sender)
            if not self._unheard_seeds:
                self._give_up_at = self._clock.now
        for seed in sorted(self._unheard_seeds):
            self._ask(seed)
        if self._settings.address not in self._view.seeds:
            if sender in self._view.seeds:
                self._extend_deadline()
            if not self._likely:
                self.wake_at = max(self.wake_at, self._round_at + self._settings.period_s)

    def _extend_deadline(self) -> None:
        period_s = self._settings.period_s
        self._give_up_at = min(
            max(self._give_up_at, self._clock.now + ALONE_PERIODS * period_s),
            self._widen_at + SEARCH_PERIODS_MAX * period_s,
        )

    def _ask(self, address: str) -> None:
        # Once a round, so that members that redirect to each other can't cause a storm.
        if address not in self._asked_this_round:
            self._asked_this_round.add(address)
            self._unanswered[address] += 1
            self._outbox.send(address, self._join_for(address))
