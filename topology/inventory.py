"""A node's inventory: the blocks on its own disks, and its guests.

The node is the authority. Its manager keeps only a summary, which tells it which nodes a query must
ask: the sorted 32-bit hashes of every path and of each folder above it.
"""

import struct
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, Self

from rackbank.common.errors import Failure, quoted
from rackbank.common.serialization import message, serialized_as
from rackbank.topology.blocks import Block, BlockIndex, is_within

BLOCKS_MAX = 100_000
BLOCKS_PER_USER_MAX = BLOCKS_MAX // 4
"""So that no user can fill the node. It doesn't apply to root."""
PATH_CHARS_MAX = 16 * 1024 * 1024
"""The total length of all blocks' paths."""
GUESTS_MAX = 1000
ALIASES_MAX = 16
CACHED = "cached"
"""The encoding of a copy in a node's cache."""
GUESTS_PATH = "guests"
"""The entry in a summary that means "has guests". Real paths all start with a slash."""
_SEARCHES_MAX = 4
"""How many long searches are kept, so that each page resumes where the one before it ended."""


@message("Held")
class LocalBlock:
    """A block of a file that is stored on this node's disk."""

    file: str
    offset: int
    length: int
    encoding: str
    owner: int = 0
    """The id of the user who registered the block."""
    local: str = ""
    """The path on the node's disk, if it differs from `file`."""
    base: int = 0
    """The offset within `file` at which the file on disk starts."""

    @property
    def on_disk(self) -> tuple[str, int]:
        """The path on the node's disk, and the block's offset within that file."""
        return self.local or self.file, self.offset - self.base


@dataclass(frozen=True, slots=True)
class Guest:
    """A guest, such as a VM, that is registered on a node so that it has the node's location."""

    name: str
    aliases: tuple[str, ...] = ()
    generation: int = 1
    """Rises each time the guest moves. If two nodes list the guest, the higher generation wins."""


def summary_key(path: str) -> int:
    """The hash that stands for a path in a summary."""
    return zlib.crc32(path.encode(errors="replace"))


def summary_contains(summary: bytes, key: int) -> bool:
    """Whether a summary has the key. Hashes can collide, so True means only "ask that node"."""
    wanted, count = key.to_bytes(4), len(summary) // 4
    index = bisect_left(range(count), wanted, key=lambda at: summary[4 * at : 4 * at + 4])
    return summary[4 * index : 4 * index + 4] == wanted


def _checksum(entries: Iterable[LocalBlock | Guest]) -> int:
    return sum(zlib.crc32(repr(each).encode()) + 1 for each in entries)


class _IndexedBlocks:
    """What is derived from a list of blocks. It is slow to build, so inventories share it."""

    def __init__(self, blocks: tuple[LocalBlock, ...]) -> None:
        self.checksum = _checksum(blocks)
        self.index = BlockIndex(
            "", (Block(b.file, b.offset, b.length, b.encoding, ()) for b in blocks)
        )
        self.by_extent = {(block.file, block.offset, block.length): block for block in blocks}
        paths = set[str]()
        for block in blocks:
            path = block.file
            while path not in paths:
                paths.add(path)
                path = path.rpartition("/")[0] or "/"
        self.summary_keys = array("I", sorted(map(summary_key, paths)))
        self._searches: dict[tuple[str, int, int], tuple[list[Block], Iterator[Block]]] = {}

    def first(self, count: int, path: str, start: int, end: int) -> list[Block]:
        """The first blocks that overlap a range."""
        key = path, start, end
        found, rest = self._searches.pop(key, ([], self.index.overlapping(*key)))
        found += islice(rest, max(0, min(count, 2 * BLOCKS_MAX) - len(found)))
        if len(found) >= count:
            self._searches[key] = found, rest
        if len(self._searches) > _SEARCHES_MAX:
            del self._searches[next(iter(self._searches))]
        return found[:count]


@serialized_as("Holdings")
@dataclass(frozen=True)
class Inventory:
    """An immutable record of the blocks and guests on one node."""

    blocks: tuple[LocalBlock, ...] = ()
    guests: tuple[Guest, ...] = ()
    cached: tuple[LocalBlock, ...] = ()
    vms: tuple[Guest, ...] = ()
    """`cached` and `vms` aren't saved, as the scheduler lists them again when it starts."""

    title = "what is registered on it"
    """Names an inventory in the error if it can't be stored."""

    @cached_property
    def digest(self) -> int:
        """A checksum that shows a manager whether its summary is current. It is 0 when empty."""
        blocks = self._blocks_index.checksum + self._cached_index.checksum
        return (blocks + _checksum((*self.guests, *self.vms))) % 2**32

    @cached_property
    def summary(self) -> bytes:
        keys = [*self._blocks_index.summary_keys, *self._cached_index.summary_keys]
        keys += [summary_key(GUESTS_PATH)] if self.guests or self.vms else []
        return struct.pack(f">{len(keys)}I", *sorted(keys))

    def overlapping(self, path: str, start: int, end: int) -> Iterator[Block]:
        """The registered blocks in order, and then the cached ones."""
        parts = self._blocks_index, self._cached_index
        return chain.from_iterable(each.index.overlapping(path, start, end) for each in parts)

    def page(self, path: str, start: int, end: int, skip: int, count: int) -> list[Block]:
        """A slice of `overlapping`. Reading every page in turn searches only once."""
        found = self._blocks_index.first(skip + count, path, start, end)
        if lacking := skip + count - len(found):
            found += self._cached_index.first(lacking, path, start, end)
        return found[skip:]

    def has(self, path: str) -> bool:
        return self._blocks_index.index.has(path) or self._cached_index.index.has(path)

    def find_block(self, file: str, offset: int, length: int) -> LocalBlock | None:
        return self._blocks_index.by_extent.get((file, offset, length))

    def indexed(self) -> Self:
        """Indexes the registered blocks now, so that no later use has to."""
        _ = self._blocks_index
        return self

    def with_parts(self, **parts: Any) -> Self:
        """Replaces some fields, and keeps the indexes of the others."""
        changed = replace(self, **parts)
        for name in ("blocks", "cached"):
            if name not in parts and (index := vars(self).get(f"_{name}_index")):
                vars(changed)[f"_{name}_index"] = index
        return changed

    def with_blocks(self, added: tuple[LocalBlock, ...], user: int, *, whole_files: bool) -> Self:
        """Adds blocks in place of those that they overlap, or of their files' earlier blocks."""
        new, files = _IndexedBlocks(added).index, {block.file for block in added}

        def is_replaced(block: LocalBlock) -> bool:
            if whole_files or block.file not in files:
                return block.file in files
            return any(new.overlapping(block.file, block.offset, block.offset + block.length))

        blocks = (*self._without(is_replaced, user), *added)
        if len(blocks) > BLOCKS_MAX or sum(len(block.file) for block in blocks) > PATH_CHARS_MAX:
            raise Failure(f"a node holds up to {BLOCKS_MAX:,} blocks; remove some, or use larger")
        if user and sum(block.owner == user for block in blocks) > BLOCKS_PER_USER_MAX:
            raise Failure(f"a user has up to {BLOCKS_PER_USER_MAX:,} blocks on a node; remove some")
        return self.with_parts(blocks=blocks)

    def without_blocks(self, path: str, user: int) -> Self:
        return self.with_parts(blocks=self._without(lambda b: is_within(b.file, path), user))

    def with_guest(self, guest: Guest) -> Self:
        guests = (*self.without_guest(guest.name).guests, guest)
        if len(guests) > GUESTS_MAX:
            raise Failure(f"a node has up to {GUESTS_MAX:,} guests; remove some")
        return self.with_parts(guests=guests)

    def without_guest(self, name: str) -> Self:
        return self.with_parts(guests=tuple(guest for guest in self.guests if guest.name != name))

    def _without(self, is_gone: Callable[[LocalBlock], bool], user: int) -> tuple[LocalBlock, ...]:
        """The blocks that remain after a removal. Only a block's owner, or root, may remove it."""
        kept = []
        for block in self.blocks:
            if not is_gone(block):
                kept.append(block)
            elif user not in (0, block.owner):
                file = quoted(block.file)
                raise Failure(f"another user registered {file} here; ask them or root")
        return tuple(kept)

    @cached_property
    def _blocks_index(self) -> _IndexedBlocks:
        return _IndexedBlocks(self.blocks)

    @cached_property
    def _cached_index(self) -> _IndexedBlocks:
        return _IndexedBlocks(self.cached)
