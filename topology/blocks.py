"""Which nodes hold which bytes of a file. Tashi calls this the Data Location Service.

`Storage` is the interface that finds a file's blocks, and `BlockIndex` implements it in memory.
"""

import posixpath
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple, Protocol

from rackbank.common.errors import BadInput, Failure, quoted
from rackbank.common.sizes import checked_range

REPLICATED = "replicated"
PATH_BYTES_MAX = 4096
ByteRange = tuple[int, int | None]
"""A start offset and an exclusive end offset. An end of None means the end of the file."""


class NoSuchFile(Failure):
    """The storage has no file or folder at that path."""


class Block(NamedTuple):
    """A range of a file's bytes, and the nodes that store it."""

    file: str
    offset: int
    length: int
    encoding: str
    """`replicated`: each node has the whole block. `3 of 5`: any three of five parts rebuild it."""
    nodes: tuple[str, ...]

    def overlaps(self, start: int, end: int) -> bool:
        return max(start, self.offset) < min(end, self.offset + self.length)


class Storage(Protocol):
    """Anything that can say where a file's blocks are, such as HDFS or a saved listing."""

    def get_block_info(self, file: str, byte_range: ByteRange | None = None) -> list[Block]:
        """The blocks that overlap the range, of a file or of each file in a folder, in order.

        Raises `Failure` if there is no such file.
        """


def normalize_path(path: str) -> str:
    try:
        fits = len(path.encode()) <= PATH_BYTES_MAX and "\0" not in path
    except UnicodeEncodeError:
        fits = False
    if not (fits and path.startswith("/")):
        remedy = f"give a path that starts with a slash, in up to {PATH_BYTES_MAX:,} bytes of UTF-8"
        raise BadInput(f"{quoted(path)} won't do; {remedy}")
    return "/" + posixpath.normpath(path).lstrip("/")


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def parse_encoding(text: str) -> str:
    if text.strip().lower() == REPLICATED:
        return REPLICATED
    match = re.fullmatch(r"\s*([0-9]{1,3})[\s-]*of[\s-]*([0-9]{1,3})\s*", text, re.I)
    if not (match and 0 < int(match[1]) <= int(match[2])):
        raise BadInput(f'{quoted(text)} is not an encoding; write "replicated", or as in "3 of 5"')
    return f"{int(match[1])} of {int(match[2])}"


class BlockIndex:
    """A `Storage` in memory. It finds a byte range by binary search."""

    def __init__(self, source: str, blocks: Iterable[Block], empty: Iterable[str] = ()) -> None:
        """`empty` lists the files and folders that exist and have no blocks."""
        self._source = source
        self.warnings: tuple[str, ...] = ()
        """What the source says that it leaves out."""
        self._blocks: dict[str, list[Block]] = {path: [] for path in empty}
        for block in blocks:
            self._blocks.setdefault(block.file, []).append(block)
        self._max_ends: dict[str, list[int]] = {}
        """For each file, the running maximum of its blocks' end offsets, as blocks may overlap."""
        for file, each in self._blocks.items():
            each.sort(key=attrgetter("offset", "length"))
            self._max_ends[file] = list(accumulate((b.offset + b.length for b in each), max))
        self._files = sorted(self._blocks)

    def get_block_info(self, file: str, byte_range: ByteRange | None = None) -> list[Block]:
        path = normalize_path(file)
        if not self.has(path):
            raise NoSuchFile(f"{self._source} has no {quoted(path)}; check the path")
        return list(self.overlapping(path, *checked_range(byte_range)))

    def has(self, path: str) -> bool:
        return any(self._files_within(path))

    def overlapping(self, path: str, start: int, end: int) -> Iterator[Block]:
        for file in self._files_within(path):
            blocks = self._blocks[file]
            if (first := bisect_right(self._max_ends[file], start)) == len(blocks):
                continue
            last = bisect_left(blocks, end, first, key=attrgetter("offset"))
            yield from (block for block in blocks[first:last] if block.overlaps(start, end))

    def _files_within(self, path: str) -> Iterator[str]:
        folder, files = path.rstrip("/") + "/", self._files
        if path != folder and path in self._blocks:
            yield path
        # "0" is the character after the slash.
        for index in range(bisect_left(files, folder), bisect_left(files, folder[:-1] + "0")):
            yield files[index]


def merge_replicas(blocks: Iterable[Block]) -> list[Block]:
    """Sorts blocks, and combines those that differ only in their nodes."""
    nodes: dict[tuple[str, int, int, str], set[str]] = {}
    for block in blocks:
        nodes.setdefault(block[:4], set()).update(block.nodes)
    return [Block(*key, tuple(sorted(nodes[key]))) for key in sorted(nodes)]
