"""A node's inventory: the blocks on its own disks, and its guests.

The node is the authority. Its manager keeps only a summary, which tells it which nodes a query must
ask: the sorted 32-bit hashes of every path and of each folder above it.
"""

import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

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
        entries = (*self.blocks, *self.guests, *self.cached, *self.vms)
        return sum(zlib.crc32(repr(each).encode()) + 1 for each in entries) % 2**32

    @cached_property
    def summary(self) -> bytes:
        paths = {GUESTS_PATH} if self.guests or self.vms else set()
        for block in (*self.blocks, *self.cached):
            path = block.file
            while path not in paths:
                paths.add(path)
                path = path.rpartition("/")[0] or "/"
        return b"".join(key.to_bytes(4) for key in sorted(map(summary_key, paths)))

    def overlapping(self, path: str, start: int, end: int) -> Iterator[Block]:
        return self._index.overlapping(path, start, end)

    def has(self, path: str) -> bool:
        return self._index.has(path)

    def find_block(self, file: str, offset: int, length: int) -> LocalBlock | None:
        return self._by_extent.get((file, offset, length))

    def with_blocks(self, added: tuple[LocalBlock, ...], user: int, *, whole_files: bool) -> Self:
        """Adds blocks in place of those that they overlap, or of their files' earlier blocks."""
        new, files = Inventory(added), {block.file for block in added}

        def is_replaced(block: LocalBlock) -> bool:
            if whole_files:
                return block.file in files
            return any(new.overlapping(block.file, block.offset, block.offset + block.length))

        blocks = (*self._without(is_replaced, user), *added)
        if len(blocks) > BLOCKS_MAX or sum(len(block.file) for block in blocks) > PATH_CHARS_MAX:
            raise Failure(f"a node holds up to {BLOCKS_MAX:,} blocks; remove some, or use larger")
        if user and sum(block.owner == user for block in blocks) > BLOCKS_PER_USER_MAX:
            raise Failure(f"a user has up to {BLOCKS_PER_USER_MAX:,} blocks on a node; remove some")
        return replace(self, blocks=blocks)

    def without_blocks(self, path: str, user: int) -> Self:
        return replace(self, blocks=self._without(lambda block: is_within(block.file, path), user))

    def with_guest(self, guest: Guest) -> Self:
        guests = (*self.without_guest(guest.name).guests, guest)
        if len(guests) > GUESTS_MAX:
            raise Failure(f"a node has up to {GUESTS_MAX:,} guests; remove some")
        return replace(self, guests=guests)

    def without_guest(self, name: str) -> Self:
        return replace(self, guests=tuple(guest for guest in self.guests if guest.name != name))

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
    def _by_extent(self) -> dict[tuple[str, int, int], LocalBlock]:
        return {(block.file, block.offset, block.length): block for block in self.blocks}

    @cached_property
    def _index(self) -> BlockIndex:
        held = (*self.blocks, *self.cached)
        return BlockIndex("", (Block(b.file, b.offset, b.length, b.encoding, ()) for b in held))
