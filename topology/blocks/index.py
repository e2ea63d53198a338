"""Blocks, the interface of every kind of storage, and an index of blocks in memory."""

import posixpath
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple, Protocol

from rackbank.topology.text.inputs import BadInput, Failure, quoted
from rackbank.topology.text.sizes import checked_range

REPLICATED = "replicated"
PATH_BYTES_MAX = 4096
ByteRange = tuple[int, int | None]
"""From the first byte up to, but not including, the second; or to the end, for None."""


class NoSuchFile(Failure):
    pass


class Block(NamedTuple):
    file: str
    offset: int
    length: int
    encoding: str
    """`replicated`: each node has all of it. `3 of 5`: any three of five parts give it."""
    nodes: tuple[str, ...]

    def overlaps(self, start: int, end: int) -> bool:
        return max(start, self.offset) < min(end, self.offset + self.length)


class Storage(Protocol):
    def get_block_info(self, file: str, byte_range: ByteRange | None = None) -> list[Block]:
        """The blocks that overlap the range, of a file or of each file in a folder, in order.

        Raises `Failure` if there is no such file.
        """


def normal_path(path: str) -> str:
    try:
        fits = len(path.encode()) <= PATH_BYTES_MAX and "\0" not in path
    except UnicodeEncodeError:
        fits = False
    if not (fits and path.startswith("/")):
        raise BadInput(
            f"{quoted(path)} won't do; give a path that starts with a slash, "
            f"in up to {PATH_BYTES_MAX:,} bytes of UTF-8"
        )
    return "/" + posixpath.normpath(path).lstrip("/")


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def erasure_coded(policy: str) -> str:
    """From the name of an HDFS policy, such as RS-6-3-1024k."""
    found = re.search(r"-([0-9]{1,3})-([0-9]{1,3})(?:-|$)", policy)
    return f"{found[1]} of {int(found[1]) + int(found[2])}" if found else "erasure-coded"


def parse_encoding(text: str) -> str:
    if text.strip().lower() == REPLICATED:
        return REPLICATED
    found = re.fullmatch(r"\s*([0-9]{1,3})[\s-]*of[\s-]*([0-9]{1,3})\s*", text, re.I)
    if not (found and 0 < int(found[1]) <= int(found[2])):
        raise BadInput(f'{quoted(text)} is not an encoding; write "replicated", or as in "3 of 5"')
    return f"{int(found[1])} of {int(found[2])}"


class BlockIndex:
    """A range is found by bisection, however many blocks there are."""

    def __init__(self, source: str, blocks: Iterable[Block], empty: Iterable[str] = ()) -> None:
        """`empty` are files and folders that are there, and have no block."""
        self._source = source
        self._blocks: dict[str, list[Block]] = {path: [] for path in empty}
        for block in blocks:
            self._blocks.setdefault(block.file, []).append(block)
        self._reach: dict[str, list[int]] = {}
        """By file, how far each block or any before it reaches, as blocks may overlap."""
        for file, each in self._blocks.items():
            each.sort(key=attrgetter("offset", "length"))
            self._reach[file] = list(accumulate((b.offset + b.length for b in each), max))
        self._files = sorted(self._blocks)

    def get_block_info(self, file: str, byte_range: ByteRange | None = None) -> list[Block]:
        path = normal_path(file)
        if not self.has(path):
            raise NoSuchFile(f"{self._source} has no {quoted(path)}; check the path")
        return list(self.overlapping(path, *checked_range(byte_range)))

    def has(self, path: str) -> bool:
        return any(self._within(path))

    def overlapping(self, path: str, start: int, end: int) -> Iterator[Block]:
        for file in self._within(path):
            blocks = self._blocks[file]
            first = bisect_right(self._reach[file], start)
            last = bisect_left(blocks, end, first, key=attrgetter("offset"))
            yield from (block for block in blocks[first:last] if block.overlaps(start, end))

    def _within(self, path: str) -> Iterator[str]:
        folder, files = path.rstrip("/") + "/", self._files
        if path != folder and path in self._blocks:
            yield path
        # "0" is the character after the slash.
        for at in range(bisect_left(files, folder), bisect_left(files, folder[:-1] + "0")):
            yield files[at]


def merged(blocks: Iterable[Block]) -> list[Block]:
    """In order, with the nodes of equal blocks gathered into one."""
    nodes: dict[tuple[str, int, int, str], set[str]] = {}
    for block in blocks:
        nodes.setdefault(block[:4], set()).update(block.nodes)
    return [Block(*key, tuple(sorted(nodes[key]))) for key in sorted(nodes)]
