"""The index of one node's cache of task inputs. The driver keeps the files themselves."""

from collections import Counter
from collections.abc import Callable, Container
from itertools import takewhile

from rackbank.common.serialization import message
from rackbank.scheduling.limits import CACHED_FILES_MAX


@message(fingerprint="stamp")
class CachedFile:
    """A copy of one input in a node's cache."""

    name: str
    """The file's name on disk. It is never reused, so a late removal can't hit a newer copy."""
    key: str
    path: str
    """The path under which the data location service lists the copy."""
    offset: int
    length: int
    fingerprint: str
    checksum: int = 0


class FileCache:
    """An LRU cache that evicts files that no job wants first, and never evicts a pinned file."""

    def __init__(self, size: int, remove: Callable[[CachedFile], None]) -> None:
        self.size, self._remove = size, remove
        self.files: dict[str, CachedFile] = {}
        """By cache key, least recently used first."""
        self._used_at: dict[str, float] = {}
        self._pins: Counter[CachedFile] = Counter()
        self.used_bytes = 0
        """Includes reservations, and dropped files that are still pinned."""
        self.revision = 0

    def make_room(self, length: int, wanted: Container[str], *, may_evict_wanted: bool) -> bool:
        """Reserves space for `add` or `cancel_reservation`. On failure, evicts nothing."""
        short = self.used_bytes + length - self.size
        surplus = len(self.files) + 1 - CACHED_FILES_MAX
        victims = []
        if short > 0 or surplus > 0:
            unpinned = (copy for copy in self.files.values() if copy not in self._pins)
            for copy in sorted(unpinned, key=lambda copy: copy.key in wanted):
                if (short > 0 or surplus > 0) and (may_evict_wanted or copy.key not in wanted):
                    victims.append(copy)
                    short, surplus = short - copy.length, surplus - 1
        if short > 0 or surplus > 0:
            return False
        for copy in victims:
            self.drop(copy)
        self.used_bytes += length
        return True

    def cancel_reservation(self, length: int) -> None:
        self.used_bytes -= length

    def add(self, copy: CachedFile, now: float) -> None:
        if earlier := self.files.get(copy.key):
            self.drop(earlier)
        self.files[copy.key], self._used_at[copy.key] = copy, now
        self.revision += 1

    def drop(self, copy: CachedFile) -> None:
        """Removes a copy from the index. Its file stays until the last pin is released."""
        if self.files.get(copy.key) is copy:
            del self.files[copy.key], self._used_at[copy.key]
            self.revision += 1
            self._free_if_unused(copy)

    def pin(self, copy: CachedFile) -> None:
        self._pins[copy] += 1

    def unpin(self, copy: CachedFile, now: float) -> None:
        self._pins[copy] -= 1
        if not self._pins[copy]:
            del self._pins[copy]
        if self.files.get(copy.key) is copy:
            self.files[copy.key], self._used_at[copy.key] = self.files.pop(copy.key), now
        else:
            self._free_if_unused(copy)

    def expire(self, unused_since: float, wanted: Container[str]) -> None:
        old = takewhile(lambda copy: self._used_at[copy.key] <= unused_since, self.files.values())
        for copy in [each for each in old if each.key not in wanted and each not in self._pins]:
            self.drop(copy)

    def _free_if_unused(self, copy: CachedFile) -> None:
        if copy not in self._pins:
            self.used_bytes -= copy.length
            self._remove(copy)
