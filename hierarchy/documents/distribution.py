"""How a signed document is published, and how it then reaches every member's disk.

A member publishes a document for the operator in three steps. One member of each running release
checks that it can read the text. The root accepts the version, so that of two concurrent changes
one fails. Then members in different racks store copies.

From there the document spreads by gossip along the tree. Reports and grants carry the versions of
the sender's documents, and a member that lacks one fetches it. A member that adopts a document
tells its neighbours at once, so a change crosses the tree in round trips and not in periods.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice

from rackbank.common.errors import BadInput, listed
from rackbank.common.rpc import Coroutine, ErrorReply
from rackbank.hierarchy.documents import store
from rackbank.hierarchy.documents.document import Document
from rackbank.hierarchy.documents.modes import Modes
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.event_log import EventLog
from rackbank.hierarchy.events import UseKeys
from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.queries.walk import walk_tree
from rackbank.hierarchy.rpc import CALL_TIMEOUT_S, Call
from rackbank.hierarchy.settings import MemberClock, MemberSettings
from rackbank.hierarchy.tree.membership import Membership
from rackbank.hierarchy.tree.view import TreeView
from rackbank.hierarchy.wire import requests
from rackbank.hierarchy.wire.local import LocalCoroutine, LocalReply, Publish, ValidatePolicy
from rackbank.hierarchy.wire.messages import DocumentsChanged, MemberInfo
from rackbank.hierarchy.wire.requests import ClusterEvent, Done, StoreDocument, VersionConflict
from rackbank.policy.changes import changes_between, describe_change
from rackbank.policy.classes import Policy
from rackbank.topology.hostlist import compress_hostlist

BACKOFF_PERIODS = 20
"""How long not to repeat a fetch whose reply had no new and valid document."""
BACKOFFS_MAX = 64
STORE_RETRY_PERIODS = 10

COPIES = 3
"""`apply` succeeds once this many members have the document on disk."""
CANDIDATES_MAX = 12
ASKED_PER_RELEASE = 3


@dataclass(eq=False)
class DocumentSync:
    """Fetches, adopts and stores documents. Nothing else changes a running member's documents."""

    _settings: MemberSettings
    _clock: MemberClock
    _outbox: MemberOutbox
    _documents: DocumentStore
    _membership: Membership
    _fetch_at: float = 0.0
    _store_at: float = 0.0
    _backoffs: dict[tuple[str, tuple[int, ...]], float] = field(default_factory=dict)
    """When to ask again each peer that had nothing new, by its address and its versions."""

    def should_fetch(self, address: str, versions: tuple[int, ...]) -> bool:
        now, documents = self._clock.now, self._documents
        lacks = documents.is_behind(versions) or documents.may_lack_history_of(versions)
        return lacks and now >= max(self._fetch_at, self._backoffs.get((address, versions), now))

    def fetch(
        self, address: str, versions: tuple[int, ...] = (), timeout_s: float = CALL_TIMEOUT_S
    ) -> Coroutine[None]:
        """Adopts and stores all the documents that a peer has and this member lacks."""
        clock, period_s = self._clock, self._settings.period_s
        while True:
            self._fetch_at = clock.now + period_s
            have = tuple(document.fingerprint for document in self._documents)
            reply = yield Call(address, requests.FetchDocuments(have), timeout_s)
            if not isinstance(reply, requests.DocumentList):
                return
            added, _ = self._adopt(reply.documents)
            if added or not versions:
                self._fetch_at = clock.now
            if added or len(self._backoffs) == BACKOFFS_MAX:
                self._backoffs.clear()
            if not added:
                self._backoffs[address, versions] = clock.now + BACKOFF_PERIODS * period_s
            yield from self._store(added)
            if not added or len(reply.documents) < requests.DOCUMENTS_MAX:
                return

    def catch_up(self) -> Coroutine[DocumentStore]:
        """Fetches from the manager, so that a member that was away doesn't reuse a version."""
        if uplink := self._membership.uplink:
            yield from self.fetch(uplink.address, timeout_s=self._settings.query_timeout_s)
        return self._documents

    def on_fetch(self, fetch: requests.FetchDocuments) -> requests.DocumentList:
        have = set(fetch.have)
        lacking = (each for each in self._documents if each.fingerprint not in have)
        return requests.DocumentList(tuple(islice(lacking, requests.DOCUMENTS_MAX)))

    def on_store(self, request: StoreDocument) -> Coroutine[Done | VersionConflict | ErrorReply]:
        """Adopts a document and stores it. The document is in force even if the disk is full."""
        documents, new = self._documents, request.document
        try:
            is_taken = documents.full_version_of(new.kind)[0] >= new.version
            if request.only_if_new and (is_taken or documents.would_invalidate(new)):
                return VersionConflict()
        except BadInput as error:
            return ErrorReply(str(error))
        _, refusal = self._adopt([new])
        if refusal or new != documents.in_force.get(new.kind):
            return refusal or VersionConflict()
        return (yield from self._store([new])) or Done()

    def should_retry_store(self) -> bool:
        return bool(self._documents.unstored) and self._clock.now >= self._store_at

    def retry_store(self) -> Coroutine[ErrorReply | None]:
        self._store_at = self._clock.now + STORE_RETRY_PERIODS * self._settings.period_s
        return self._store(list(self._documents.unstored))

    def _store(self, batch: list[Document]) -> Coroutine[ErrorReply | None]:
        results, documents = (yield batch), self._documents
        failed = {d: r for d, r in zip(batch, results, strict=True) if isinstance(r, ErrorReply)}
        pending = [*(each for each in documents.unstored if each not in batch), *failed]
        documents.unstored = [each for each in pending if each in documents]
        return next(iter(failed.values()), None)

    def _adopt(self, batch: Sequence[Document]) -> tuple[list[Document], ErrorReply | None]:
        """Returns the documents that were new, and why the last invalid document was refused."""
        documents, outbox = self._documents, self._outbox
        keyring, conflicts = documents.keyring, len(store.open_conflicts(documents.history))
        added, refusal, before = [], None, list(documents)
        for document in batch:
            try:
                if documents.add(document):
                    added.append(document)
            except BadInput as error:
                outbox.log("document_refused", warning=True, reason=str(error))
                refusal = ErrorReply(str(error))
        for each in added:
            if documents.in_force.get(each.kind) is each:
                outbox.log(f"{each.kind}_adopted", version=each.version, author=each.author)
        if any(each.kind == "operator" for each in added):
            for each in (d for d in before if d not in documents and d.kind != "operator"):
                outbox.log("document_voided", warning=True, document=each.title, author=each.author)
        if len(lost := store.open_conflicts(documents.history)) > conflicts:
            outbox.log("policy_conflict", warning=True, lost=lost[0].id)
        if documents.keyring != keyring:
            outbox.emit(UseKeys(documents.keyring))
        for address in self._membership.neighbours() if added else ():
            outbox.send(address, DocumentsChanged(documents.versions))
        return added, refusal


@dataclass(eq=False)
class DocumentPublisher:
    """Puts in force the document that an operator hands to this member."""

    _view: TreeView
    _documents: DocumentStore
    _event_log: EventLog
    _membership: Membership
    _sync: DocumentSync

    def publish(self, request: Publish) -> LocalCoroutine:
        document, kind = request.document, request.document.kind
        try:
            event = event_for_new_document(document, self._documents)
        except BadInput as error:
            return ErrorReply(str(error))
        if self._membership.search:
            return ErrorReply(
                "this member is still looking for the tree; try again in a few seconds"
            )
        walk = yield from walk_tree(self._view)
        alive = walk.alive()
        readers = yield from self._ask_each_release(alive, kind, document.text)
        if isinstance(readers, ErrorReply):
            return readers
        root = self._membership.manager_of(0) or self._view.settings.address
        replies = [(yield Call(root, StoreDocument(document, only_if_new=True)))]
        if replies == [VersionConflict()]:
            yield from self._sync.fetch(root)
            return ErrorReply(f"someone else has just changed the {kind}; look, and try again")
        candidates = [address for address in self._copy_candidates(alive) if address != root]
        while candidates and (wanted := COPIES - replies.count(Done())):
            batch, candidates = candidates[:wanted], candidates[wanted:]
            replies += yield [Call(address, StoreDocument(document)) for address in batch]
        if document in self._documents and self._event_log.is_recording:
            self._event_log.add([event])
        faults = [each.text for each in replies if isinstance(each, ErrorReply)]
        if copies := replies.count(Done()):
            faults += _unasked_warnings(walk.members(), readers) if kind == "policy" else []
            return LocalReply({"version": document.version, "copies": copies, "faults": faults})
        reason = faults[0] if faults else "try again"
        return ErrorReply(f"no member has the {kind} on disk, so it may not last: {reason}")

    def validate_policy(self, request: ValidatePolicy) -> LocalCoroutine:
        walk = yield from walk_tree(self._view)
        readers = yield from self._ask_each_release(walk.alive(), "policy", request.text)
        if isinstance(readers, ErrorReply):
            return readers
        return LocalReply({"warnings": _unasked_warnings(walk.members(), readers)})

    def validate(self, request: requests.ValidateDocument) -> Done | ErrorReply:
        """Whether this release can read a text. All releases read the operator's keys alike."""
        try:
            if request.kind != "operator":
                cluster_id = self._documents.authority.cluster_id
                store.parse_content(cluster_id, request.kind, request.text, f"the {request.kind}")
        except BadInput as error:
            return ErrorReply(str(error))
        return Done()

    def _ask_each_release(
        self, alive: list[MemberInfo], kind: str, text: str
    ) -> Coroutine[ErrorReply | set[str]]:
        """Has one member of each running release validate a text.

        Returns the first refusal, or else the releases that have read the text.
        """
        own = self._view.member
        readers = {own.release}
        by_release = {own.release: [own]}
        for member in alive:
            if member != own:
                by_release.setdefault(member.release, []).append(member)
        for release, members in sorted(by_release.items()):
            # If none answers, they count as dead, since the operator must not be kept waiting.
            for member in members[:ASKED_PER_RELEASE]:
                reply = yield Call(member.address, requests.ValidateDocument(kind, text))
                if isinstance(reply, ErrorReply) and reply.text:
                    return ErrorReply(
                        f"release {release} can't read this ({reply.text.partition(';')[0]}); "
                        f"first upgrade {listed([each.name for each in members])}"
                    )
                if reply is not None:
                    readers.add(release)
                    break
        return readers

    def _copy_candidates(self, alive: list[MemberInfo]) -> list[str]:
        """Whom to ask to store a copy: this member, then one in each other rack, then the rest."""
        own = self._view.member
        by_rack = {member.location: member.address for member in alive}
        by_rack.pop(own.location, None)
        known = [own.address, *by_rack.values(), *(member.address for member in alive)]
        known += [*self._membership.neighbours(), *self._view.peers]
        return list(dict.fromkeys(known))[:CANDIDATES_MAX]


def _unasked_warnings(members: list[requests.MemberEntry], readers: set[str]) -> list[str]:
    """Names the members whose release couldn't be asked to read a policy, as none of them is up."""
    unasked: dict[str, list[str]] = {}
    for member in (each.member for each in members):
        if member.release and member.release not in readers:
            unasked.setdefault(member.release, []).append(member.name)
    return [
        f"no member of release {release} is up to check this policy, and one that can't read it "
        f"keeps the old one; upgrade {listed(sorted(names))}"
        for release, names in sorted(unasked.items())
    ]


def event_for_new_document(document: Document, before: DocumentStore) -> ClusterEvent:
    """The cluster event for a document that is about to be put in force, with what it changes."""
    after, detail = store.verify_and_parse(before.authority, document), ""
    if isinstance(after, Policy):
        detail = listed([*map(describe_change, changes_between(before.policy, after))])
    elif isinstance(after, Modes):
        detail = _describe_modes(before.modes, after)
    return _event_for(document, detail)


def events_for_documents(documents: DocumentStore) -> list[ClusterEvent]:
    """A cluster event for each document that is held. What each changed is no longer known."""
    modes = _describe_modes(None, documents.modes)
    return [_event_for(each, modes if each.kind == "mode" else "") for each in documents]


def _event_for(document: Document, detail: str) -> ClusterEvent:
    time = 0.0
    with contextlib.suppress(ValueError, OverflowError):
        time = min(max(0.0, datetime.fromisoformat(document.signed_at).timestamp()), 2e11)
    kind = document.kind if document.kind in ("policy", "mode") else "keys"
    title = document.title.replace("operator", "operator key").replace("keyring", "cluster keys")
    text = f"{title}: {detail}" if detail else title
    return ClusterEvent(time, kind, title, document.author, text[: requests.EVENT_CHARS_MAX])


def _describe_modes(before: Modes | None, after: Modes) -> str:
    phrases: list[str] = []
    if not before or (before.default, before.overrides) != (after.default, after.overrides):
        phrases = [after.default]
        phrases += [f"{mode} on {names}" for mode, names in after.hostlists().items()]
    was = before.drained if before else frozenset[str]()
    for verb, names in (("drained", after.drained - was), ("undrained", was - after.drained)):
        phrases += [f"{verb} {compress_hostlist(names)}"] if names else []
    return "; ".join(phrases)
