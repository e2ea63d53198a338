"""How a signed document is published, and how it then reaches every member's disk.

A member publishes a document for the operator in three steps. One member of each running release
checks that it can read the text. The root accepts the version, so that of two concurrent changes
one fails. Then members in different racks store copies.

From there the document spreads by gossip along the tree. Reports and grants carry the versions of
the sender's documents, and a member that lacks one fetches it. A member that adopts a document
tells its neighbours at once, so a change crosses the tree in round trips and not in periods.
"""

from collections.abc import Sequence
from itertools import islice

from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.clock import MemberClock
from rackbank.hierarchy.context import MemberSettings
from rackbank.hierarchy.errands import PATIENT_S, SILENCE_PERIODS, Call
from rackbank.hierarchy.events import UseKeys
from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.signed.documents import Document
from rackbank.hierarchy.signed.history import open_conflicts
from rackbank.hierarchy.signed.shelf import Shelf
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

BACKOFF_PERIODS = 20
"""How long not to repeat a fetch whose reply had no new and valid document."""
BACKOFFS_MAX = 64
STORE_RETRY_PERIODS = 10


class Spreader:
    """Fetches, adopts and stores documents. Nothing else changes a running member's documents."""

    def __init__(
        self,
        settings: MemberSettings,
        clock: MemberClock,
        outbox: MemberOutbox,
        documents: Shelf,
        membership: Position,
    ) -> None:
        self._period_s, self._clock, self._outbox = settings.period_s, clock, outbox
        self._documents, self._membership = documents, membership
        self._fetch_at = self._store_at = 0.0
        self._backoffs: dict[tuple[str, tuple[int, ...]], float] = {}
        """When to ask again each peer that had nothing new, by its address and its versions."""

    def should_fetch(self, address: str, versions: tuple[int, ...]) -> bool:
        now, documents = self._clock.now, self._documents
        lacks = documents.is_behind(versions) or documents.may_lack_history_of(versions)
        return lacks and now >= max(self._fetch_at, self._backoffs.get((address, versions), now))

    def fetch(
        self, address: str, versions: tuple[int, ...] = (), timeout_s: float = PATIENT_S
    ) -> Coroutine[None]:
        """Adopts and stores all the documents that a peer has and this member lacks."""
        clock = self._clock
        while True:
            self._fetch_at = clock.now + self._period_s
            have = tuple(document.fingerprint for document in self._documents)
            reply = yield Call(address, Fetch(have), timeout_s)
            if not isinstance(reply, Documents):
                return
            added, _ = self._adopt(reply.documents)
            if added or not versions:
                self._fetch_at = clock.now
            if added or len(self._backoffs) == BACKOFFS_MAX:
                self._backoffs.clear()
            if not added:
                self._backoffs[address, versions] = clock.now + BACKOFF_PERIODS * self._period_s
            yield from self._store(added)
            if not added or len(reply.documents) < DOCUMENTS_MAX:
                return

    def catch_up(self) -> Coroutine[None]:
        """Fetches from the manager, so that a member that was away doesn't reuse a version."""
        if uplink := self._membership.uplink:
            yield from self.fetch(uplink.address, timeout_s=SILENCE_PERIODS * self._period_s)

    def on_fetch(self, fetch: Fetch) -> Documents:
        return Documents(tuple(islice(self._documents.others_than(set(fetch.have)), DOCUMENTS_MAX)))

    def on_store(self, request: Keep) -> Coroutine[Done | Overtaken | Problem]:
        """Adopts a document and stores it. The document is in force even if the disk is full."""
        documents, new = self._documents, request.document
        try:
            if request.first and (
                documents.stamp_of(new.kind)[0] >= new.version or documents.would_void(new)
            ):
                return Overtaken()
        except BadInput as error:
            return Problem(str(error))
        _, refusal = self._adopt([new])
        if refusal or new != documents.documents.get(new.kind):
            return refusal or Overtaken()
        return (yield from self._store([new])) or Done()

    def should_retry_store(self) -> bool:
        return bool(self._documents.unstored) and self._clock.now >= self._store_at

    def retry_store(self) -> Coroutine[Problem | None]:
        self._store_at = self._clock.now + STORE_RETRY_PERIODS * self._period_s
        return self._store(list(self._documents.unstored))

    def _store(self, batch: list[Document]) -> Coroutine[Problem | None]:
        results, documents = (yield batch), self._documents
        failed = {d: r for d, r in zip(batch, results, strict=True) if isinstance(r, Problem)}
        pending = [*(each for each in documents.unstored if each not in batch), *failed]
        documents.unstored = [each for each in pending if each in documents]
        return next(iter(failed.values()), None)

    def _adopt(self, batch: Sequence[Document]) -> tuple[list[Document], Problem | None]:
        """Returns the documents that were new, and why the last invalid document was refused."""
        documents, outbox = self._documents, self._outbox
        keyring, conflicts = documents.keyring, len(open_conflicts(documents.history))
        added, refusal, before = [], None, list(documents)
        for document in batch:
            try:
                if documents.add(document):
                    added.append(document)
            except BadInput as error:
                outbox.log("document_refused", warning=True, reason=str(error))
                refusal = Problem(str(error))
        for each in added:
            if documents.documents.get(each.kind) is each:
                outbox.log(f"{each.kind}_adopted", version=each.version, author=each.author)
        if any(each.kind == "operator" for each in added):
            for each in (d for d in before if d not in documents and d.kind != "operator"):
                outbox.log("document_voided", warning=True, document=each.title, author=each.author)
        if len(lost := open_conflicts(documents.history)) > conflicts:
            outbox.log("policy_conflict", warning=True, lost=lost[0].id)
        if documents.keyring != keyring:
            outbox.emit(UseKeys(documents.keyring))
        for address in self._membership.neighbours() if added else ():
            outbox.send(address, Announce(documents.stamps))
        return added, refusal
