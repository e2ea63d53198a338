"""The signed documents that one member holds: those in force, and the history of policies.

Each policy names the policy that it replaced. The chain back from the policy in force is the main
line. Any other policy was applied in another partition, and lost. Such a conflict is open until a
later policy names the loser too, which shows that the operator could see it.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache

from rackbank.banking.policy.file import parse_policy
from rackbank.banking.policy.tree import Policy
from rackbank.hierarchy.signed.documents import KINDS, NO_STAMP, Authority, Document, Stamp
from rackbank.hierarchy.signed.history import with_policy
from rackbank.hierarchy.signed.keyring import Keyring, parse_keyring
from rackbank.hierarchy.signed.mode import Modes, parse_modes
from rackbank.hierarchy.signed.operator_keys import next_authority
from rackbank.topology.text.inputs import BadInput

_HISTORY = "history"
_VERSION_ORDER = ("policy", "mode", _HISTORY, "operator", "keyring")
"""The order of `DocumentVersions`, so a new kind goes last. The history's version is a count and a
sum of hashes."""


def read_content(cluster_id: str, kind: str, text: str, source: str) -> Policy | Modes | Keyring:
    """Parses a document's text. Raises `BadInput` if this release can't read the text."""
    if kind == "policy":
        return parse_policy(text, source)
    if kind == "mode":
        return parse_modes(text, source)
    if kind == "keyring":
        return parse_keyring(text, source, cluster_id)
    raise BadInput(f"{source}: unknown to this release; upgrade this member")


@lru_cache(maxsize=8)  # Simulated members share one process, and so parse a document once.
def open_document(authority: Authority, document: Document) -> Policy | Modes | Keyring | Authority:
    """A document's content. Raises `BadInput` unless the document is signed and readable."""
    if document.kind == "operator":
        return next_authority(authority, document)
    authority.check(document)
    return read_content(authority.cluster_id, document.kind, document.text, document.title)


def versions_in(numbers: tuple[int, ...]) -> dict[str, int]:
    """The version of each kind of document, from a `MemberEntry.versions`."""
    return {kind: dict(zip(_VERSION_ORDER, numbers, strict=False)).get(kind, 0) for kind in KINDS}


class Shelf:
    """A member's documents in memory, with the parsed policy, modes and keyring that are in
    force."""

    __slots__ = (
        "_first",
        "authority",
        "documents",
        "history",
        "keyring",
        "modes",
        "policy",
        "stamps",
        "unstored",
    )

    documents: dict[str, Document]
    """By kind."""
    history: dict[int, Document]
    """The latest policies by hash, the policy in force first."""
    policy: Policy
    modes: Modes
    keyring: Keyring
    stamps: tuple[int, ...]
    """The `DocumentVersions` that this member's reports and grants carry."""

    def __init__(self, authority: Authority, *first: Document) -> None:
        """`first` are the documents in the cluster folder, which include a policy."""
        self.authority = authority
        self._first = first
        self.keyring = Keyring()
        self.unstored: list[Document] = []
        """Documents that are held but aren't on disk, because writing them failed."""
        self._reload(())

    def __iter__(self) -> Iterator[Document]:
        """Every document, in an order in which they can be added."""
        yield from (self.documents[kind] for kind in KINDS if kind in self.documents)
        yield from list(self.history.values())[1:]

    def __contains__(self, document: Document) -> bool:
        return document in (self.documents.get(document.kind), self.history.get(document.stamp[1]))

    def stamp_of(self, kind: str) -> Stamp:
        return self.documents[kind].stamp if kind in self.documents else NO_STAMP

    def add(self, document: Document) -> bool:
        """Returns whether the document was new and is now held. Raises `BadInput` if invalid."""
        if document.stamp > self.stamp_of(document.kind):
            self._put_in_force(document)
        elif document.kind != "policy" or document.stamp[1] in self.history:
            return False
        else:
            self.authority.check(document)
        if document.kind == "policy":
            self.history = with_policy(self.history, document)
        self._update_versions()
        return document in self

    def load(self, documents: Iterable[Document]) -> None:
        """Adds the valid documents, and skips the rest."""
        for document in sorted(documents, key=lambda each: each.kind != "operator"):
            with contextlib.suppress(BadInput):
                self.add(document)

    def would_void(self, document: Document) -> bool:
        """Whether a document retires the key of a document in force that its author hadn't seen."""
        after = open_document(self.authority, document)
        if not isinstance(after, Authority):
            return False
        in_force = (each for each in self.documents.values() if each.kind != document.kind)
        return not all(map(after.may_be_by_retired_key, in_force))

    def borrow_keys(self, document: Document) -> None:
        """Uses a stored keyring that can't be verified: it may be the only way to reach a peer."""
        with contextlib.suppress(BadInput):
            self.keyring = parse_keyring(document.text, document.title, self.authority.cluster_id)

    def others_than(self, fingerprints: Collection[int]) -> Iterator[Document]:
        return (document for document in self if document.fingerprint not in fingerprints)

    def is_behind(self, versions: tuple[int, ...]) -> bool:
        return any(
            versions[2 * place : 2 * place + 2] > self.stamp_of(kind)
            for place, kind in enumerate(_VERSION_ORDER)
            if kind != _HISTORY
        )

    def may_lack_history_of(self, versions: tuple[int, ...]) -> bool:
        place = 2 * _VERSION_ORDER.index(_HISTORY)
        return versions[place : place + 2] not in ((), NO_STAMP, self.stamps[place : place + 2])

    def _put_in_force(self, document: Document) -> None:
        match content := open_document(self.authority, document):
            case Authority():
                self.authority = content
                self._reload([each for each in self if each.kind != document.kind])
            case Policy():
                self.policy = content
            case Keyring():
                self.keyring = content
            case _:
                self.modes = content
        self.documents[document.kind] = document

    def _reload(self, documents: Iterable[Document]) -> None:
        """Starts again from the first documents, plus those given that the authority accepts.

        The keys stay until another keyring comes, so that a retired key isn't used again.
        """
        self.documents, self.history = {}, {}
        self.modes = Modes()
        for document in self._first:
            self.add(document)
        self.load(documents)

    def _update_versions(self) -> None:
        total = sum(digest ^ bool(each.parents) for digest, each in self.history.items()) % 2**32
        history = (len(self.history) - 1, total) if len(self.history) > 1 else NO_STAMP
        pairs = [history if kind == _HISTORY else self.stamp_of(kind) for kind in _VERSION_ORDER]
        while len(pairs) > 2 and pairs[-1] == NO_STAMP:  # Every report and grant carries these.
            pairs.pop()
        self.stamps = tuple(number for pair in pairs for number in pair)
