"""The signed documents that one member holds: those in force, and the history of policies.

Each policy names the policy that it replaced. The chain back from the policy in force is the main
line. Any other policy was applied in another partition, and lost. Such a conflict is open until a
later policy names the loser too, which shows that the operator could see it.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from rackbank.common.errors import BadInput
from rackbank.hierarchy.documents.document import KINDS, NO_VERSION, Document, DocumentVersion
from rackbank.hierarchy.documents.keys import Authority, Keyring, next_authority, parse_keyring
from rackbank.hierarchy.documents.modes import Modes, parse_modes
from rackbank.policy.classes import Policy
from rackbank.policy.file import parse_policy

POLICIES_MAX = 1000
HISTORY_CHARS_MAX = 4 * 1024 * 1024
"""The total length of the texts in the history. Older policies stay on the disks that have them."""

_HISTORY = "history"
_VERSION_ORDER = ("policy", "mode", _HISTORY, "operator", "keyring")
"""The order of `DocumentVersions`, so a new kind goes last. The history's version is a count and a
sum of hashes."""


@dataclass(frozen=True, slots=True)
class PolicyRevision:
    """One policy in the history, with whether it lost a conflict and whether that is settled."""

    document: Document
    lost: bool
    settled: bool

    @property
    def id(self) -> str:
        """Tells apart two policies with the same version number."""
        return f"{self.document.version}-{self.document.hash >> 39:06x}"


def with_policy(history: dict[int, Document], policy: Document) -> dict[int, Document]:
    """The history with a policy added: by hash, the latest first, and trimmed to the limits."""
    entries = [*(history | {policy.hash: policy}).items()]
    entries.sort(key=lambda entry: (entry[1].version, entry[0]), reverse=True)
    sizes = accumulate(len(document.text) for _, document in entries[:POLICIES_MAX])
    return dict(entries[: sum(size <= HISTORY_CHARS_MAX for size in sizes)])


def revisions(history: dict[int, Document]) -> list[PolicyRevision]:
    """Labels each policy, by following parents back from the policy in force."""
    main_line = set(list(history)[:1])
    seen = set(main_line)
    for digest, document in history.items():
        named = [h for h in document.parents if h in history]
        if not named or named[0] != document.parents[0]:
            # The parent is unknown or was trimmed from the history: assume the version below.
            below = (h for h, other in history.items() if other.version < document.version)
            named = [next(below, digest), *named]
        if digest in main_line:
            main_line.add(named[0])
        if digest in seen:
            seen.update(named)
    return [PolicyRevision(each, h not in main_line, h in seen) for h, each in history.items()]


def open_conflicts(history: dict[int, Document]) -> list[PolicyRevision]:
    return [each for each in revisions(history) if not each.settled]


def parse_content(cluster_id: str, kind: str, text: str, source: str) -> Policy | Modes | Keyring:
    """Parses a document's text. Raises `BadInput` if this release can't read the text."""
    if kind == "policy":
        return parse_policy(text, source)
    if kind == "mode":
        return parse_modes(text, source)
    if kind == "keyring":
        return parse_keyring(text, source, cluster_id)
    raise BadInput(f"{source}: unknown to this release; upgrade this member")


@lru_cache(maxsize=8)  # Simulated members share one process, and so parse a document once.
def verify_and_parse(
    authority: Authority, document: Document
) -> Policy | Modes | Keyring | Authority:
    """A document's content. Raises `BadInput` unless the document is signed and readable."""
    if document.kind == "operator":
        return next_authority(authority, document)
    authority.check(document)
    return parse_content(authority.cluster_id, document.kind, document.text, document.title)


def versions_in(numbers: tuple[int, ...]) -> dict[str, int]:
    """The version of each kind of document, from a `MemberEntry.versions`."""
    return {kind: dict(zip(_VERSION_ORDER, numbers, strict=False)).get(kind, 0) for kind in KINDS}


class DocumentStore:
    """A member's documents in memory, with the parsed policy, modes and keyring in force."""

    in_force: dict[str, Document]
    """By kind."""
    history: dict[int, Document]
    """The latest policies by hash, the policy in force first."""
    policy: Policy
    modes: Modes
    keyring: Keyring
    versions: tuple[int, ...]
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
        yield from (self.in_force[kind] for kind in KINDS if kind in self.in_force)
        yield from list(self.history.values())[1:]

    def __contains__(self, document: Document) -> bool:
        return document in (self.in_force.get(document.kind), self.history.get(document.hash))

    def full_version_of(self, kind: str) -> DocumentVersion:
        return self.in_force[kind].full_version if kind in self.in_force else NO_VERSION

    def add(self, document: Document) -> bool:
        """Returns whether the document was new and is now held. Raises `BadInput` if invalid."""
        if document.full_version > self.full_version_of(document.kind):
            self._put_in_force(document)
        elif document.kind != "policy" or document.hash in self.history:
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

    def would_invalidate(self, document: Document) -> bool:
        """Whether a document retires the key of a document in force that its author hadn't seen."""
        after = verify_and_parse(self.authority, document)
        if not isinstance(after, Authority):
            return False
        in_force = (each for each in self.in_force.values() if each.kind != document.kind)
        return not all(map(after.may_be_by_retired_key, in_force))

    def use_unverified_keys(self, document: Document) -> None:
        """Uses a stored keyring that can't be verified: it may be the only way to reach a peer."""
        with contextlib.suppress(BadInput):
            self.keyring = parse_keyring(document.text, document.title, self.authority.cluster_id)

    def is_behind(self, versions: tuple[int, ...]) -> bool:
        """Whether a peer with these versions has a later document of any kind."""
        return any(
            versions[2 * place : 2 * place + 2] > self.full_version_of(kind)
            for place, kind in enumerate(_VERSION_ORDER)
            if kind != _HISTORY
        )

    def may_lack_history_of(self, versions: tuple[int, ...]) -> bool:
        place = 2 * _VERSION_ORDER.index(_HISTORY)
        return versions[place : place + 2] not in ((), NO_VERSION, self.versions[place : place + 2])

    def _put_in_force(self, document: Document) -> None:
        match content := verify_and_parse(self.authority, document):
            case Authority():
                self.authority = content
                self._reload([each for each in self if each.kind != document.kind])
            case Policy():
                self.policy = content
            case Keyring():
                self.keyring = content
            case _:
                self.modes = content
        self.in_force[document.kind] = document

    def _reload(self, documents: Iterable[Document]) -> None:
        """Starts again from the first documents, plus those given that the authority accepts.

        The keys stay until another keyring comes, so that a retired key isn't used again.
        """
        self.in_force, self.history = {}, {}
        self.modes = Modes()
        for document in self._first:
            self.add(document)
        self.load(documents)

    def _update_versions(self) -> None:
        total = sum(digest ^ bool(each.parents) for digest, each in self.history.items()) % 2**32
        history = (len(self.history) - 1, total) if len(self.history) > 1 else NO_VERSION
        pairs = [history if k == _HISTORY else self.full_version_of(k) for k in _VERSION_ORDER]
        while len(pairs) > 2 and pairs[-1] == NO_VERSION:  # Every report and grant carries these.
            pairs.pop()
        self.versions = tuple(number for pair in pairs for number in pair)
