"""The manager, term and successors of each domain that holds a member."""

import zlib

from rackbank.hierarchy.wire.messages import COUNT_MAX, Lineage, Post

REMINDERS = 6
"""How often to tell a manager that its term is too low."""


def next_count(count: int) -> int:
    """The next term or incarnation, within what the wire carries."""
    return min(count + 1, COUNT_MAX)


class Posts:
    """One post for each depth, as last heard. This member's own seats keep theirs current."""

    __slots__ = ("_digests", "_highest", "_posts", "_reminders")

    def __init__(self, highest_terms: list[int]) -> None:
        self._posts: list[Post | None] = [None] * len(highest_terms)
        self._highest: list[tuple[int, str | None]] = [(term, None) for term in highest_terms]
        """Each with its holder, unless it is from an earlier start."""
        self._digests: list[int] = []
        self._reminders = 0

    def __getitem__(self, depth: int) -> Post | None:
        return self._posts[depth]

    def __setitem__(self, depth: int, post: Post | None) -> None:
        if post == self._posts[depth]:
            return
        self._posts[depth] = post
        self._digests.clear()
        if post and post.term >= self.term_floor(depth, post.holder):
            self._highest[depth] = post.term, post.holder
        elif post:
            self._reminders = REMINDERS

    def highest_term(self, depth: int) -> int:
        return self._highest[depth][0]

    def term_floor(self, depth: int, holder: str) -> int:
        """The least term at which that member may hold the seat, so that terms only rise."""
        term, last_holder = self._highest[depth]
        return term if last_holder in (None, holder) else next_count(term)

    def outdated(self) -> list[tuple[int, str]]:
        """The depths and holders of posts whose terms are too low. Asked once a period."""
        if not self._reminders:
            return []
        self._reminders -= 1
        return [
            (depth, post.holder)
            for depth, post in enumerate(self._posts)
            if post and post.term < self.term_floor(depth, post.holder)
        ]

    def holder(self, depth: int) -> str | None:
        post = self._posts[depth]
        return post.holder if post else None

    def addresses(self, depth: int) -> tuple[str, ...]:
        """The holder, then its successors."""
        post = self._posts[depth]
        return (post.holder, *post.successors) if post else ()

    def above(self, depth: int) -> list[str]:
        """Every address in the posts above this depth, the nearest first."""
        return [address for each in reversed(range(depth)) for address in self.addresses(each)]

    def digest(self, depth: int) -> int:
        """Of the posts from the root down to this depth."""
        if not self._digests:
            digest = 0
            for level, post in enumerate(self._posts):
                text = " ".join((str(post.term if post else 0), *self.addresses(level)))
                digest = zlib.crc32(text.encode(), digest)
                self._digests.append(digest)
        return self._digests[depth]

    def message(self, depth: int) -> Lineage:
        return Lineage(0, tuple(self._posts[: depth + 1]))
