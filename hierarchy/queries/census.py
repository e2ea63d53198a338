"""The check for duplicate names."""

from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.clock import MemberClock
from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.queries.forgetting import remove_from_lists
from rackbank.hierarchy.queries.walk import walk
from rackbank.hierarchy.tree.lineage import TreeView
from rackbank.hierarchy.wire.messages import Namesake

NAME_CHECK_PERIODS = 3
MEMBERS_PER_PERIOD = 50
"""A large cluster is checked less often, so that the root's work doesn't grow with its size."""


class Census:
    """The root's check that each name is in only one rack, which no rack's manager can tell.

    Reports carry a digest of the member lists beneath, so the root walks the tree only after a list
    has changed. Two live members with one name are told of each other, and the member that started
    later quits. A member that has moved is removed from its old rack's list.
    """

    def __init__(self, view: TreeView, clock: MemberClock, outbox: MemberOutbox) -> None:
        self._view, self._clock, self._outbox = view, clock, outbox
        self._checked_digest: int | None = None
        self._next_at = 0.0

    def is_due(self, members_digest: int) -> bool:
        return members_digest != self._checked_digest and self._clock.now >= self._next_at

    def run(self, members_digest: int, members: int) -> Coroutine[None]:
        periods = NAME_CHECK_PERIODS + members / MEMBERS_PER_PERIOD
        self._checked_digest = members_digest
        self._next_at = self._clock.now + periods * self._view.settings.period_s
        found = yield from walk(self._view)
        for address, entry in found.namesakes.items():
            if other := found.member(entry.card.name):
                self._outbox.send(address, Namesake(entry.card.name, other.card.address))
                self._outbox.send(other.card.address, Namesake(entry.card.name, address))
        # A member that has just come back may be marked as gone in a list read a moment earlier.
        # Removing it does nothing then, since a manager forgets only the children that are gone.
        yield from remove_from_lists(found, {member.name for member in found.alive()})
        if found.namesakes:
            self._checked_digest = None
