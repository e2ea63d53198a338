"""What has been registered on one node: blocks on its own disks, and guests.

The node is the authority. Its manager holds only a summary, the sorted 32-bit hashes of every path
and of each folder above it, which says which nodes are worth asking.
"""

import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from rackbank.topology.blocks.index import Block, BlockIndex, is_within
from rackbank.topology.text.inputs import Failure, quoted

BLOCKS_MAX = 100_000
BLOCKS_PER_USER_MAX = BLOCKS_MAX // 4
"""But for root, so that no one user can fill the node."""
PATH_CHARS_MAX = 16 * 1024 * 1024
"""Of all blocks together."""
GUESTS_MAX = 1000
ALIASES_MAX = 16
CACHED = "cached"
"""The encoding of a copy in a node's cache."""
GUESTS = "guests"
"""Stands in a summary for any guest. No path is like it, as each starts with a slash."""


@dataclass(frozen=True, slots=True)
class Held:
    file: str
    offset: int
    length: int
    encoding: str
    owner: int = 0
    local: str = ""
    """The file on the node's disk, if that has another name."""
    base: int = 0
    """The offset at which that file starts."""

    @property
    def on_disk(self) -> tuple[str, int]:
        return self.local or self.file, self.offset - self.base


@dataclass(frozen=True, slots=True)
class Guest:
    name: str
    aliases: tuple[str, ...] = ()
    generation: int = 1
    """Rises at each move. If the old host missed the news, the higher is believed."""


def key_of(path: str) -> int:
    return zlib.crc32(path.encode(errors="replace"))


def may_hold(summary: bytes, key: int) -> bool:
    wanted, count = key.to_bytes(4), len(summary) // 4
    at = bisect_left(range(count), wanted, key=lambda place: summary[4 * place : 4 * place + 4])
    return summary[4 * at : 4 * at + 4] == wanted


@dataclass(frozen=True)
class Holdings:
    blocks: tuple[Held, ...] = ()
    guests: tuple[Guest, ...] = ()
    cached: tuple[Held, ...] = ()
    vms: tuple[Guest, ...] = ()
    """Those two aren't stored here. The scheduler lists them again when it starts."""

    title = "what is registered on it"

    @cached_property
    def stamp(self) -> int:
        """0 for none."""
        return (
            sum(
                zlib.crc32(repr(each).encode()) + 1
                for each in (*self.blocks, *self.guests, *self.cached, *self.vms)
            )
            % 2**32
        )

    @cached_property
    def summary(self) -> bytes:
        paths = {GUESTS} if self.guests or self.vms else set()
        for block in (*self.blocks, *self.cached):
            path = block.file
            while path not in paths:
                paths.add(path)
                path = path.rpartition("/")[0] or "/"
        return b"".join(key.to_bytes(4) for key in sorted(map(key_of, paths)))

    def overlapping(self, path: str, start: int, end: int) -> Iterator[Block]:
        return self._index.overlapping(path, start, end)

    def has(self, path: str) -> bool:
        return self._index.has(path)

    def holding(self, file: str, offset: int, length: int) -> Held | None:
        return self._by_extent.get((file, offset, length))

    def with_blocks(self, added: tuple[Held, ...], user: int, *, whole_files: bool) -> "Holdings":
        """They replace the blocks that they overlap, or with `whole_files`, all of their files'."""
        new = Holdings(added)

        def is_replaced(block: Held) -> bool:
            if whole_files:
                return block.file in new._files
            return any(new.overlapping(block.file, block.offset, block.offset + block.length))

        blocks = (*self._without(is_replaced, user), *added)
        if len(blocks) > BLOCKS_MAX or sum(len(block.file) for block in blocks) > PATH_CHARS_MAX:
            raise Failure(f"a node holds up to {BLOCKS_MAX:,} blocks; remove some, or use larger")
        if user and sum(block.owner == user for block in blocks) > BLOCKS_PER_USER_MAX:
            raise Failure(f"a user has up to {BLOCKS_PER_USER_MAX:,} blocks on a node; remove some")
        return replace(self, blocks=blocks)

    def without_blocks(self, path: str, user: int) -> "Holdings":
        return replace(self, blocks=self._without(lambda block: is_within(block.file, path), user))

    def with_guest(self, guest: Guest) -> "Holdings":
        guests = (*self.without_guest(guest.name).guests, guest)
        if len(guests) > GUESTS_MAX:
            raise Failure(f"a node has up to {GUESTS_MAX:,} guests; remove some")
        return replace(self, guests=guests)

    def without_guest(self, name: str) -> "Holdings":
        return replace(self, guests=tuple(guest for guest in self.guests if guest.name != name))

    def _without(self, goes: Callable[[Held], bool], user: int) -> tuple[Held, ...]:
        kept = []
        for block in self.blocks:
            if not goes(block):
                kept.append(block)
            elif user not in (0, block.owner):
                raise Failure(
                    f"another user registered {quoted(block.file)} here; ask them or root"
                )
        return tuple(kept)

    @cached_property
    def _files(self) -> set[str]:
        return {block.file for block in self.blocks}

    @cached_property
    def _by_extent(self) -> dict[tuple[str, int, int], Held]:
        return {(block.file, block.offset, block.length): block for block in self.blocks}

    @cached_property
    def _index(self) -> BlockIndex:
        return BlockIndex(
            "",
            (
                Block(b.file, b.offset, b.length, b.encoding, ())
                for b in (*self.blocks, *self.cached)
            ),
        )
