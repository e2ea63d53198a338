"""History."""

from dataclasses import dataclass
from itertools import accumulate

from rackbank.hierarchy.signed.documents import Document

POLICIES_MAX = 1000
CHARS_MAX = 4 * 1024 * 1024
"""The total length of the texts in the history. Older policies stay on the disks that have them."""


@dataclass(frozen=True, slots=True)
class Revision:
    """One policy in the history, with whether it lost a conflict and whether that is settled."""

    document: Document
    lost: bool
    settled: bool

    @property
    def id(self) -> str:
        """Tells apart two policies with the same version number."""
        version, digest = self.document.stamp
        return f"{version}-{digest >> 39:06x}"


def with_policy(history: dict[int, Document], policy: Document) -> dict[int, Document]:
    """The history with a policy added: by hash, the latest first, and trimmed to the limits."""
    entries = [*(history | {policy.stamp[1]: policy}).items()]
    entries.sort(key=lambda entry: (entry[1].version, entry[0]), reverse=True)
    sizes = accumulate(len(document.text) for _, document in entries[:POLICIES_MAX])
    return dict(entry for entry, size in zip(entries, sizes, strict=False) if size <= CHARS_MAX)


def revisions(history: dict[int, Document]) -> list[Revision]:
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
    return [Revision(each, h not in main_line, h in seen) for h, each in history.items()]


def open_conflicts(history: dict[int, Document]) -> list[Revision]:
    return [each for each in revisions(history) if not each.settled]
