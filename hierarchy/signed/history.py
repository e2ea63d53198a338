"""The latest policies, and which of them lost a conflict.

Each names the one that it replaced. The line back from the policy in force is the history proper;
any other was applied in another partition, and lost. A conflict is open until a later policy names
it too, which shows that the operator could see it.
"""

from dataclasses import dataclass
from itertools import accumulate

from rackbank.hierarchy.signed.documents import Document

POLICIES_MAX = 1000
CHARS_MAX = 4 * 1024 * 1024
"""Of all their texts together. Older ones stay on the disks that have them."""


@dataclass(frozen=True, slots=True)
class Revision:
    document: Document
    lost: bool
    settled: bool

    @property
    def id(self) -> str:
        """Tells apart two policies of one version."""
        version, digest = self.document.stamp
        return f"{version}-{digest >> 39:06x}"


def with_policy(history: dict[int, Document], policy: Document) -> dict[int, Document]:
    """A history is by hash, the greatest first, and as long as the limits allow."""
    entries = [*(history | {policy.stamp[1]: policy}).items()]
    entries.sort(key=lambda entry: (entry[1].version, entry[0]), reverse=True)
    sizes = accumulate(len(document.text) for _, document in entries[:POLICIES_MAX])
    return dict(entry for entry, size in zip(entries, sizes, strict=False) if size <= CHARS_MAX)


def revisions(history: dict[int, Document]) -> list[Revision]:
    on_line = set(list(history)[:1])
    seen = set(on_line)
    for digest, document in history.items():
        named = [h for h in document.parents if h in history]
        if not named or named[0] != document.parents[0]:
            # The parent is unknown or was trimmed from the history: assume the version below.
            below = (h for h, other in history.items() if other.version < document.version)
            named = [next(below, digest), *named]
        if digest in on_line:
            on_line.add(named[0])
        if digest in seen:
            seen.update(named)
    return [Revision(each, h not in on_line, h in seen) for h, each in history.items()]


def open_conflicts(history: dict[int, Document]) -> list[Revision]:
    return [each for each in revisions(history) if not each.settled]
