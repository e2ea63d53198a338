"""Where inputs come from and outputs go: paths, web servers, HDFS, and whatever fsspec reaches.

All of it blocks, and runs as the user: in their own command, or in a proxy on a node. Each kind is
imported only when it is used.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

PIECE_BYTES = 256 << 10


class Refusal(Exception):
    def __init__(self, text: str, *, is_lasting: bool = False) -> None:
        super().__init__(text)
        self.is_lasting = is_lasting


class Look(NamedTuple):
    length: int
    version: str
    """The same for all true copies of it. Empty if the archive tells of no changes."""
    stamp: str
    """It differs after any change that the archive tells of."""


class Archive(Protocol):
    """Each method raises `Refusal` or `OSError`."""

    def look(self, source: str) -> Look:
        """It fails unless the caller may read the file."""

    def files(self, source: str) -> Iterable[tuple[str, Look | Refusal]]:
        """A file, or each beneath a folder, with any there that can't be looked into."""

    def read(self, source: str, start: int, length: int) -> Iterator[bytes]:
        """It may end early."""

    def write(self, target: str, pieces: Iterable[bytes]) -> None:
        """The target appears whole or not at all."""


def is_hdfs(url: str) -> bool:
    is_rest_url = url.startswith(("http://", "https://")) and "/webhdfs/v1" in url
    return is_rest_url or url.startswith(("webhdfs://", "swebhdfs://"))


def read_unchanged(
    archive: Archive, source: str, start: int, length: int, stamp: str
) -> Iterator[bytes]:
    """All of the range, from a file that has this stamp from first to last."""
    left = length
    if archive.look(source).stamp == stamp:
        for piece in archive.read(source, start, length) if length else ():
            left -= len(piece)
            yield piece
        if archive.look(source).stamp == stamp:
            if left:
                raise Refusal(f"it ended after {length - left:,} of {length:,} bytes")
            return
    raise Refusal("it changed while it was being read")


class _Readable(Protocol):
    def read(self, count: int, /) -> bytes: ...


def pieces_of(file: _Readable, length: int) -> Iterator[bytes]:
    """Each as soon as it has come, so that a slow source isn't taken for a silent one."""
    read = getattr(file, "read1", file.read)
    while length and (piece := read(min(length, PIECE_BYTES))):
        length -= len(piece)
        yield piece


@contextlib.contextmanager
def as_refusals() -> Iterator[None]:
    """Other people's libraries may raise anything."""
    try:
        yield
    except Refusal:
        raise
    except TimeoutError:
        raise Refusal("it didn't answer in time") from None
    except OSError as error:
        lasting = FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError
        text = error.strerror or f"{type(error).__name__}: {error}"
        raise Refusal(text, is_lasting=isinstance(error, lasting)) from None
    except Exception as error:
        raise Refusal(f"{type(error).__name__}: {error}"[:300]) from None
