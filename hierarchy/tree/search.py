"""A member's search for the manager above it.

It asks its leads first: a member that it was referred to, or a lost manager's successors. After
that it asks everyone it knows of, and if that too gets it nowhere, it takes all its own seats and
becomes a root.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import cycle, islice

from rackbank.hierarchy.context import Context
from rackbank.hierarchy.tree.vacancy import Vacancy
from rackbank.hierarchy.wire.messages import Join

ASK_PERIODS = 0.25
ALONE_PERIODS = 3.0
"""Without a useful answer for this long, a member concludes that there is no tree to join."""
PATIENCE_PERIODS = 8.0
"""The longest that answers can put that off, since they may lead nowhere."""
DETOUR_TO_LOST_AFTER, DETOUR_AFTER = 2, 8
"""Unanswered asks, after which a manager is asked through whoever refers to it. Any but the one
that was lost may only be swamped by a cold start, which detours would make worse."""
FAN_OUT_MAX = 8


class _Patience:
    """When a search widens from its leads to everyone, and when it gives up."""

    def __init__(self, context: Context, lead_periods: float, alone_periods: float) -> None:
        self._context = context
        self.widen_at = context.now + lead_periods * context.period_s
        self.give_up_at = self.widen_at + alone_periods * context.period_s

    def extend(self) -> None:
        context = self._context
        self.give_up_at = min(
            max(self.give_up_at, context.now + ALONE_PERIODS * context.period_s),
            self.widen_at + PATIENCE_PERIODS * context.period_s,
        )


class _Sweep:
    """Goes round everyone that is known, twice as many in each turn until someone answers."""

    def __init__(self, addresses: list[str]) -> None:
        self._addresses = cycle(addresses)
        self._fan_out = 1

    def next_turn(self) -> list[str]:
        turn = list(islice(self._addresses, self._fan_out))
        self._fan_out = min(2 * self._fan_out, FAN_OUT_MAX)
        return turn

    def note_answer(self) -> None:
        self._fan_out = 1


class Search:
    def __init__(
        self,
        context: Context,
        depth: int,
        join_for: Callable[[str], Join],
        leads: Sequence[str],
        vacancy: Vacancy | None,
    ) -> None:
        self._context = context
        self._join_for = join_for
        self.vacancy = vacancy
        self.lost = vacancy.manager if vacancy else None
        self._leads = context.others(context.posts.addresses(depth) if vacancy else leads)
        everyone = context.others([*context.posts.above(depth), *context.contacts()])
        self._sweep = _Sweep(everyone)
        self._patience = _Patience(
            context,
            lead_periods=len(vacancy.successors) if vacancy else 1 if leads else 0,
            alone_periods=ALONE_PERIODS if everyone or self._leads else 0,
        )
        self._asked_at = self.wake_at = context.now
        self._asked: set[str] = set()
        """In this turn."""
        self._unanswered: Counter[str] = Counter()
        goes_first = context.address == min(context.seeds, default=None) and not (leads or vacancy)
        self._unheard_seeds = set(context.others(context.seeds)) if goes_first else set()
        """For the first seed: once every other has said that it knows no tree, it need not wait."""

    @property
    def is_hopeless(self) -> bool:
        return self._context.now >= self._patience.give_up_at

    def ask_around(self) -> None:
        context = self._context
        self._asked.clear()
        self._asked_at = context.now
        self.wake_at = context.now + ASK_PERIODS * context.period_s
        for address in self._leads:
            self._ask(address)
        if context.now >= self._patience.widen_at:
            for address in self._sweep.next_turn():
                self._ask(address)

    def on_referral(self, address: str, to: str | None) -> None:
        del self._unanswered[address]
        self._sweep.note_answer()
        if self.vacancy:
            self.vacancy.note_answer(address)
        if to is None:
            self._on_no_tree(address)
            return
        self._unheard_seeds.clear()
        if to != self.lost:
            self._patience.extend()
        if to != self._context.address:
            if self._unanswered[to] >= (DETOUR_TO_LOST_AFTER if to == self.lost else DETOUR_AFTER):
                self._ask_through(address, to)
            self._ask(to)

    def _on_no_tree(self, address: str) -> None:
        """When all start together, the seeds go first, which spares a merge for every member."""
        context = self._context
        if address in self._unheard_seeds:
            self._unheard_seeds.remove(address)
            if not self._unheard_seeds:
                self._patience.give_up_at = context.now
        for seed in sorted(self._unheard_seeds):
            self._ask(seed)
        if context.address not in context.seeds:
            if address in context.seeds:
                self._patience.extend()
            if not self._leads:
                self.wake_at = max(self.wake_at, self._asked_at + context.period_s)

    def _ask_through(self, via: str, address: str) -> None:
        context = self._context
        context.detours.take(context.now, address, via)
        context.effects += context.detours.copies(context.now, address, self._join_for(address))

    def _ask(self, address: str) -> None:
        # Once a turn, so that members who refer to each other can't make a storm.
        if address not in self._asked:
            self._asked.add(address)
            self._unanswered[address] += 1
            self._context.send(address, self._join_for(address))
