"""The root's check that each name is on one roll, which no rack's manager can tell alone.

Reports carry a sum over the rolls beneath, so the root walks the tree only after one has changed.
Two live members of one name are introduced, and the one that started later stops. A member that
has moved is struck off where it was.
"""

from rackbank.hierarchy.context import Context
from rackbank.hierarchy.errands import Errand
from rackbank.hierarchy.queries.forgetting import strike_off
from rackbank.hierarchy.queries.walk import walk
from rackbank.hierarchy.wire.messages import Namesake

INTERVAL_PERIODS = 3
MEMBERS_PER_PERIOD = 50
"""A large cluster is walked less often, so that the root's work doesn't grow with it."""


class Census:
    __slots__ = ("_context", "_counted", "_next_at")

    def __init__(self, context: Context) -> None:
        self._context = context
        self._counted: int | None = None
        self._next_at = 0.0

    def is_due(self, rolls_digest: int) -> bool:
        return rolls_digest != self._counted and self._context.now >= self._next_at

    def take(self, rolls_digest: int, members: int) -> Errand[None]:
        context = self._context
        periods = INTERVAL_PERIODS + members / MEMBERS_PER_PERIOD
        self._counted, self._next_at = rolls_digest, context.now + periods * context.period_s
        found = yield from walk(context)
        for address, entry in found.namesakes.items():
            if other := found.member(entry.card.name):
                context.send(address, Namesake(entry.card.name, other.card.address))
                context.send(other.card.address, Namesake(entry.card.name, address))
        # One that is back where it was may be listed as gone there by a roll read a moment before.
        # Striking it off does nothing then, as only the gone are forgotten.
        yield from strike_off(found, {card.name for card in found.alive()})
        if found.namesakes:
            self._counted = None


def keeps_name(context: Context, rival: str, rivals_uptime_s: float) -> bool:
    """The one that started first does. The rule never tells both to stop, whatever the delay."""
    lead_s = context.now - context.started_at - rivals_uptime_s
    return lead_s >= (context.period_s if context.address > rival else -context.period_s)
