"""Where inputs come from and outputs go: paths, web servers, HDFS, and whatever fsspec reaches.

All of it blocks, and runs as the user: in their own command, or in a proxy on a node. Each kind is
imported only when it is used.

Files that every node has mounted.
"""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

CHUNK_BYTES = 256 << 10


class OperationError(Exception):
    def __init__(self, text: str, *, is_lasting: bool = False) -> None:
        super().__init__(text)
        self.is_permanent = is_lasting


class FileStat(NamedTuple):
    length: int
    version: str
    """The same for all true copies of it. Empty if the archive tells of no changes."""
    fingerprint: str
    """It differs after any change that the archive tells of."""


class RemoteStorage(Protocol):
    """Each method raises `OperationError` or `OSError`."""

    def stat(self, source: str) -> FileStat:
        """It fails unless the caller may read the file."""

    def files(self, source: str) -> Iterable[tuple[str, FileStat | OperationError]]:
        """A file, or each beneath a folder, with any there that can't be looked into."""

    def read(self, source: str, start: int, length: int) -> Iterator[bytes]:
        """It may end early."""

    def write(self, target: str, pieces: Iterable[bytes]) -> None:
        """The target appears whole or not at all."""


def is_hdfs(url: str) -> bool:
    is_rest_url = url.startswith(("http://", "https://")) and "/webhdfs/v1" in url
    return is_rest_url or url.startswith(("webhdfs://", "swebhdfs://"))


def read_unchanged(
    archive: RemoteStorage, source: str, start: int, length: int, stamp: str
) -> Iterator[bytes]:
    """All of the range, from a file that has this stamp from first to last."""
    left = length
    if archive.stat(source).fingerprint == stamp:
        for piece in archive.read(source, start, length) if length else ():
            left -= len(piece)
            yield piece
        if archive.stat(source).fingerprint == stamp:
            if left:
                raise OperationError(f"it ended after {length - left:,} of {length:,} bytes")
            return
    raise OperationError("it changed while it was being read")


class _Readable(Protocol):
    def read(self, count: int, /) -> bytes: ...


def read_chunks(file: _Readable, length: int) -> Iterator[bytes]:
    """Each as soon as it has come, so that a slow source isn't taken for a silent one."""
    read = getattr(file, "read1", file.read)
    while length and (piece := read(min(length, CHUNK_BYTES))):
        length -= len(piece)
        yield piece


@contextlib.contextmanager
def as_operation_errors() -> Iterator[None]:
    """Other people's libraries may raise anything."""
    try:
        yield
    except OperationError:
        raise
    except TimeoutError:
        raise OperationError("it didn't answer in time") from None
    except OSError as error:
        lasting = FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError
        text = error.strerror or f"{type(error).__name__}: {error}"
        raise OperationError(text, is_lasting=isinstance(error, lasting)) from None
    except Exception as error:
        raise OperationError(f"{type(error).__name__}: {error}"[:300]) from None


def open_regular(path: str) -> BinaryIO:
    """A pipe or a device could block for ever, or give other bytes each time."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OperationError("it is no ordinary file", is_lasting=True)
    return os.fdopen(descriptor, "rb", buffering=0)


def _look_of(status: os.stat_result) -> FileStat:
    version = f"{status.st_size}:{status.st_mtime_ns}"
    return FileStat(status.st_size, version, f"{version}:{status.st_ctime_ns}:{status.st_ino}")


def _entries_of(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return list(entries)


class MountedStorage:
    def stat(self, source: str) -> FileStat:
        with open_regular(source) as file:  # NFS checks a file afresh only when it is opened.
            return _look_of(os.fstat(file.fileno()))

    def files(self, source: str) -> Iterator[tuple[str, FileStat | OperationError]]:
        """Links to folders beneath aren't followed."""
        if not Path(source).is_dir():
            yield source, self.stat(source)
            return
        pending = _entries_of(source)
        while pending:
            entry = pending.pop()
            try:
                with as_operation_errors():
                    if entry.is_dir(follow_symlinks=False):
                        pending += _entries_of(entry.path)
                    elif entry.is_file():
                        yield entry.path, _look_of(entry.stat())
            except OperationError as refusal:
                yield entry.path, refusal

    def read(self, source: str, start: int, length: int) -> Iterator[bytes]:
        with open_regular(source) as file:
            file.seek(start)
            yield from read_chunks(file, length)

    def write(self, target: str, pieces: Iterable[bytes]) -> None:
        path = Path(target)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.part")
        try:
            with draft.open("xb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
