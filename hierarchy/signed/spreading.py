"""Spreads signed documents to every member, and keeps them on its disk.

Reports and grants carry the stamps of the sender's documents, and whoever lacks one fetches. A
member that adopts one tells its neighbours at once, so a change crosses the tree in round trips
and not in periods.
"""

from collections.abc import Sequence
from itertools import islice

from rackbank.hierarchy.context import Context
from rackbank.hierarchy.errands import PATIENT_S, SILENCE_PERIODS, Call, Errand
from rackbank.hierarchy.events import UseKeys
from rackbank.hierarchy.signed.documents import Document
from rackbank.hierarchy.signed.history import open_conflicts
from rackbank.hierarchy.tree.position import Position
from rackbank.hierarchy.wire.messages import Announce
from rackbank.hierarchy.wire.requests import (
    DOCUMENTS_MAX,
    Documents,
    Done,
    Fetch,
    Keep,
    Overtaken,
    Problem,
)
from rackbank.topology.text.inputs import BadInput

FRUITLESS_PERIODS = 20
"""How long to leave off asking for the same, after an answer with nothing new and sound in it."""
STORE_AGAIN_PERIODS = 10
TRIED_MAX = 64


class Spreader:
    __slots__ = ("_context", "_fetch_at", "_position", "_store_at", "_tried")

    def __init__(self, context: Context, position: Position) -> None:
        self._context = context
        self._position = position
        self._fetch_at = self._store_at = 0.0
        self._tried: dict[tuple[str, tuple[int, ...]], float] = {}
        """Peers that had nothing more to give, with their stamps then, and when to ask again."""

    def should_fetch(self, address: str, stamps: tuple[int, ...]) -> bool:
        now, shelf = self._context.now, self._context.shelf
        lacks = shelf.is_behind(stamps) or shelf.may_lack_history_of(stamps)
        return lacks and now >= max(self._fetch_at, self._tried.get((address, stamps), now))

    def fetch(
        self, address: str, stamps: tuple[int, ...] = (), silence_s: float = PATIENT_S
    ) -> Errand[None]:
        context = self._context
        while True:
            self._fetch_at = context.now + context.period_s
            have = tuple(document.fingerprint for document in context.shelf)
            (reply,) = yield [Call(address, Fetch(have), silence_s)]
            if not isinstance(reply, Documents):
                return
            fresh, _ = self._adopt(reply.documents)
            if fresh or not stamps:
                self._fetch_at = context.now
            if fresh or len(self._tried) == TRIED_MAX:
                self._tried.clear()
            if not fresh:
                self._tried[address, stamps] = context.now + FRUITLESS_PERIODS * context.period_s
            yield from self._store(fresh)
            if not fresh or len(reply.documents) < DOCUMENTS_MAX:
                return

    def catch_up(self) -> Errand[None]:
        """So that a member that was away doesn't number a new document like an existing one."""
        if uplink := self._position.uplink:
            silence_s = SILENCE_PERIODS * self._context.period_s
            yield from self.fetch(uplink.address, silence_s=silence_s)

    def documents_for(self, fetch: Fetch) -> Documents:
        shelf = self._context.shelf
        return Documents(tuple(islice(shelf.others_than(set(fetch.have)), DOCUMENTS_MAX)))

    def keep(self, keep: Keep) -> Errand[Done | Overtaken | Problem]:
        """Adopts a document and stores it. It is in force even if the disk is full."""
        shelf, document = self._context.shelf, keep.document
        try:
            if keep.first and (
                shelf.stamp_of(document.kind)[0] >= document.version or shelf.would_void(document)
            ):
                return Overtaken()
        except BadInput as error:
            return Problem(str(error))
        _, fault = self._adopt([document])
        if fault or document != shelf.documents.get(document.kind):
            return fault or Overtaken()
        return (yield from self._store([document])) or Done()

    def should_store_again(self) -> bool:
        return bool(self._context.shelf.unstored) and self._context.now >= self._store_at

    def store_again(self) -> Errand[Problem | None]:
        context = self._context
        self._store_at = context.now + STORE_AGAIN_PERIODS * context.period_s
        return self._store(list(context.shelf.unstored))

    def _store(self, documents: Sequence[Document]) -> Errand[Problem | None]:
        outcomes = yield documents
        shelf = self._context.shelf
        failed = {d: o for d, o in zip(documents, outcomes, strict=True) if isinstance(o, Problem)}
        pending = [*(each for each in shelf.unstored if each not in documents), *failed]
        shelf.unstored = [each for each in pending if each in shelf]
        return next(iter(failed.values()), None)

    def _adopt(self, documents: Sequence[Document]) -> tuple[list[Document], Problem | None]:
        """Those that were new, and why the last bad one was refused."""
        context, shelf = self._context, self._context.shelf
        keyring, conflicts = shelf.keyring, len(open_conflicts(shelf.history))
        fresh, fault, before = [], None, list(shelf)
        for document in documents:
            try:
                if shelf.add(document):
                    fresh.append(document)
            except BadInput as error:
                context.log("document_refused", warning=True, reason=str(error))
                fault = Problem(str(error))
        for each in fresh:
            if shelf.documents.get(each.kind) is each:
                context.log(f"{each.kind}_adopted", version=each.version, author=each.author)
        if any(each.kind == "operator" for each in fresh):
            for each in (d for d in before if d not in shelf and d.kind != "operator"):
                context.log(
                    "document_voided", warning=True, document=each.title, author=each.author
                )
        if len(lost := open_conflicts(shelf.history)) > conflicts:
            context.log("policy_conflict", warning=True, lost=lost[0].id)
        if shelf.keyring != keyring:
            context.effects.append(UseKeys(shelf.keyring))
        for address in self._position.neighbours() if fresh else ():
            context.send(address, Announce(shelf.stamps))
        return fresh, fault
