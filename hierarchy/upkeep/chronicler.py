"""Passes what has happened up to the root, which stores it and copies it to its successors."""

from rackbank.hierarchy.context import Context
from rackbank.hierarchy.errands import Call, Errand
from rackbank.hierarchy.tree.position import Position
from rackbank.hierarchy.wire.requests import Tell, Told

RETOLD_MAX = 100
"""To a new manager, whom all its children tell at once."""
STORE_PERIODS = 4
TELL_AGAIN_PERIODS = 40
"""After the manager has failed to answer."""


class Chronicler:
    __slots__ = (
        "_context",
        "_has_all",
        "_has_joined",
        "_position",
        "_store_at",
        "_stored",
        "_tell_at",
        "_told",
    )

    def __init__(self, context: Context, position: Position) -> None:
        self._context, self._position = context, position
        self._has_all = bool(context.chronicle.entries)
        """Whether it has, or has had, the whole cluster's happenings."""
        self._stored = context.chronicle.added
        self._told: dict[str, int] = {}
        """By listener, how many happenings had been added when it was last told."""
        self._tell_at: dict[str, float] = {}
        self._store_at = 0.0
        self._has_joined = False

    def due_errands(self) -> list[Errand[None]]:
        """Once a period."""
        if not self._has_joined and self._position.search is None:
            self._note_joining()
        context, position, added = self._context, self._position, self._context.chronicle.added
        if not added:
            return []
        root = position.seats.get(0)
        self._has_all |= root is not None and root.roster.members() > 1
        listeners = (
            root.post.successors if root else [position.uplink.address] if position.uplink else []
        )
        self._told = {each: self._told.get(each, 0) for each in listeners}
        self._tell_at = {each: self._tell_at.get(each, 0.0) for each in listeners}
        due = [
            self._tell(each, keep=root is not None)
            for each in listeners
            if self._told[each] < added and context.now >= self._tell_at[each]
        ]
        if (root or self._has_all) and self._stored < added and context.now >= self._store_at:
            due.append(self._store())
        return due

    def hear(self, tell: Tell) -> Told:
        chronicle, before = self._context.chronicle, self._context.chronicle.added
        chronicle.add(tell.happenings)
        if tell.keep:  # It came from above, and needn't go back there.
            self._has_all = True
            self._told = {a: chronicle.added if n == before else n for a, n in self._told.items()}
        return Told(tuple(chronicle.since(0)[-tell.latest :]) if tell.latest else ())

    def _note_joining(self) -> None:
        self._has_joined, card = True, self._context.card
        again = " again" if card.incarnation > 1 else ""
        text = f"{card.name} joined{again} at {card.location}, with {card.cpus:g} CPUs"
        self._context.chronicle.note("join", card.name, text)

    def _tell(self, address: str, *, keep: bool) -> Errand[None]:
        context, added = self._context, self._context.chronicle.added
        news = context.chronicle.since(self._told[address])
        if not (self._told[address] or keep or self._has_all):
            news = news[-RETOLD_MAX:]
        self._tell_at[address] = context.now + TELL_AGAIN_PERIODS * context.period_s
        (reply,) = yield [Call(address, Tell(tuple(news), keep))]
        if isinstance(reply, Told):
            self._told[address] = max(added, self._told.get(address, 0))
            self._tell_at[address] = 0.0

    def _store(self) -> Errand[None]:
        context = self._context
        self._stored = context.chronicle.added
        self._store_at = context.now + STORE_PERIODS * context.period_s
        yield [Told(tuple(context.chronicle.since(0)))]
