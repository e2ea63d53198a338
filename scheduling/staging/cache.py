"""What is in one node's cache, and what must go to make room. The driver keeps the files."""

from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass

from rackbank.scheduling.limits import CACHED_FILES_MAX


@dataclass(frozen=True, slots=True)
class Copy:
    name: str
    """Of its file. It is never used again, so a late removal can't hit a later copy."""
    key: str
    path: str
    """As the data location service lists it."""
    offset: int
    length: int
    stamp: str
    checksum: int = 0


class Cache:
    def __init__(self, size: int, remove: Callable[[Copy], None]) -> None:
        self.size, self._remove = size, remove
        self.copies: dict[str, Copy] = {}
        """By key, the longest unused first."""
        self._used_at: dict[str, float] = {}
        self._pins: Counter[Copy] = Counter()
        self.taken = 0
        """By copies, by those on their way, and by dropped ones that are still pinned."""
        self.revision = 0

    def make_room(self, length: int, wanted: Container[str], *, may_evict_wanted: bool) -> bool:
        """Sets that much aside, for `add` or `give_back`. It evicts nothing if that is in vain."""
        short, surplus = self.taken + length - self.size, len(self.copies) + 1 - CACHED_FILES_MAX
        victims = []
        if short > 0 or surplus > 0:
            unpinned = (copy for copy in self.copies.values() if copy not in self._pins)
            for copy in sorted(unpinned, key=lambda copy: copy.key in wanted):
                if (short > 0 or surplus > 0) and (may_evict_wanted or copy.key not in wanted):
                    victims.append(copy)
                    short, surplus = short - copy.length, surplus - 1
        if short > 0 or surplus > 0:
            return False
        for copy in victims:
            self.drop(copy)
        self.taken += length
        return True

    def give_back(self, length: int) -> None:
        self.taken -= length

    def add(self, copy: Copy, now: float) -> None:
        if earlier := self.copies.get(copy.key):
            self.drop(earlier)
        self.copies[copy.key], self._used_at[copy.key] = copy, now
        self.revision += 1

    def drop(self, copy: Copy) -> None:
        """Nobody is given it from now on. Those who have it keep it."""
        if self.copies.get(copy.key) is copy:
            del self.copies[copy.key], self._used_at[copy.key]
            self.revision += 1
            self._free_if_unused(copy)

    def pin(self, copy: Copy) -> None:
        self._pins[copy] += 1

    def unpin(self, copy: Copy, now: float) -> None:
        self._pins[copy] -= 1
        if not self._pins[copy]:
            del self._pins[copy]
        if self.copies.get(copy.key) is copy:
            self.copies[copy.key], self._used_at[copy.key] = self.copies.pop(copy.key), now
        else:
            self._free_if_unused(copy)

    def expire(self, unused_since: float, wanted: Container[str]) -> None:
        expired = []
        for key, copy in self.copies.items():
            if self._used_at[key] > unused_since:
                break
            if key not in wanted and copy not in self._pins:
                expired.append(copy)
        for copy in expired:
            self.drop(copy)

    def _free_if_unused(self, copy: Copy) -> None:
        if copy not in self._pins:
            self.taken -= copy.length
            self._remove(copy)
