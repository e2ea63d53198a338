"""The interface to remote storage, where inputs come from and outputs go, and its simplest kind.

Remote storage is a mounted path, a web server, HDFS, or anything that fsspec reaches; `backends.py`
picks the implementation. It is only ever opened as the user: in the user's own command, or in a
storage proxy on a node.
"""

import contextlib
import errno
import os
import socket
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from rackbank.common.errors import OperationError
from rackbank.scheduling.staging.inputs import CUT_SHORT

CHUNK_BYTES = 256 << 10
RECENT_S = 2.0
_PERMANENT_ERRORS = (
    *(FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError),
    *(ValueError, TypeError, LookupError, ImportError, NotImplementedError),
)
"""A certificate that isn't trusted gives a `ValueError`."""
_PERMANENT_CODES = (
    *(errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL, errno.ENXIO, errno.EROFS, errno.EFBIG),
    *(errno.ENOSPC, errno.EDQUOT, socket.EAI_NONAME),
)


class FileStat(NamedTuple):
    """A file's length in bytes, and the two strings by which a change is detected."""

    length: int
    version: str
    """The same for all exact copies of the file. Empty if the storage doesn't report changes."""
    fingerprint: str
    """Differs after any change that the storage reports."""
    is_recent: bool = False
    """Whether the storage counts whole seconds, and the last change's second may not be over."""


class RemoteStorage(Protocol):
    """One kind of remote storage. Each method raises `OperationError` or `OSError`."""

    def stat(self, source: str) -> FileStat:
        """Fails unless the caller may read the file."""

    def files(self, source: str) -> Iterable[tuple[str, FileStat | OperationError]]:
        """The file, or each file beneath the folder, with its stat or the error that it gave."""

    def read(self, source: str, start: int, length: int) -> Iterator[bytes]:
        """Yields a range of the file, which may be shorter than `length`."""

    def write(self, target: str, chunks: Iterable[bytes]) -> None:
        """Writes the target, which appears complete or not at all."""


def is_hdfs(url: str) -> bool:
    is_rest_url = url.startswith(("http://", "https://")) and "/webhdfs/v1" in url
    return is_rest_url or url.startswith(("webhdfs://", "swebhdfs://"))


def read_unchanged(
    storage: RemoteStorage, source: str, start: int, length: int, fingerprint: str
) -> Iterator[bytes]:
    """Yields the whole range. Fails unless the file has this fingerprint both before and after."""
    left = length
    if storage.stat(source).fingerprint == fingerprint:
        for chunk in storage.read(source, start, length) if length else ():
            left -= len(chunk)
            yield chunk
        if storage.stat(source).fingerprint == fingerprint:
            if left:
                raise OperationError(f"{CUT_SHORT} {length - left:,} of {length:,} bytes")
            return
    raise OperationError("it changed while it was being read")


def read_chunks(file: BinaryIO, length: int) -> Iterator[bytes]:
    """Up to `length` bytes of the file, in chunks."""
    while length and (chunk := file.read(min(length, CHUNK_BYTES))):
        length -= len(chunk)
        yield chunk


@contextlib.contextmanager
def as_operation_errors() -> Iterator[None]:
    """Turns any exception into an `OperationError`, since storage libraries may raise anything."""
    try:
        yield
    except OperationError:
        raise
    except TimeoutError:
        raise OperationError("it didn't answer in time") from None
    except Exception as error:
        text = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        code = getattr(error, "errno", None)
        is_permanent = isinstance(error, _PERMANENT_ERRORS) or code in _PERMANENT_CODES
        raise OperationError(text[:300], is_permanent=is_permanent) from None


def open_regular(path: str) -> BinaryIO:
    """Opens only a regular file. A pipe or device could block, or give other bytes each time."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OperationError("it is no ordinary file", is_permanent=True)
    return os.fdopen(descriptor, "rb", buffering=0)


@contextlib.contextmanager
def writing_atomically(path: Path) -> Iterator[BinaryIO]:
    """A temporary file, which is synced and renamed to `path` if the block ends without error."""
    temp = path.with_name(f".{path.name}.{os.urandom(6).hex()}.part")
    try:
        with temp.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temp.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temp.unlink()


def _stat_of(status: os.stat_result) -> FileStat:
    version = f"{status.st_size}:{status.st_mtime_ns}"
    fingerprint = f"{version}:{status.st_ctime_ns}:{status.st_ino}"
    is_recent = status.st_ctime_ns % 10**9 == 0 and time.time() - status.st_ctime < RECENT_S
    return FileStat(status.st_size, version, fingerprint, is_recent)


class MountedStorage:
    """Files on a file system that every node has mounted."""

    def stat(self, source: str) -> FileStat:
        with open_regular(source) as file:  # NFS checks a file afresh only when it is opened.
            return _stat_of(os.fstat(file.fileno()))

    def files(self, source: str) -> Iterator[tuple[str, FileStat | OperationError]]:
        """Doesn't follow symbolic links to folders."""
        if not Path(source).is_dir():
            yield source, self.stat(source)
            return
        pending = list(os.scandir(source))
        while pending:
            entry = pending.pop()
            try:
                with as_operation_errors():
                    if entry.is_dir(follow_symlinks=False):
                        pending += list(os.scandir(entry.path))
                    elif entry.is_file():
                        yield entry.path, _stat_of(entry.stat())
            except OperationError as error:
                yield entry.path, error

    def read(self, source: str, start: int, length: int) -> Iterator[bytes]:
        with open_regular(source) as file:
            file.seek(start)
            yield from read_chunks(file, length)

    def write(self, target: str, chunks: Iterable[bytes]) -> None:
        path = Path(target)
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing_atomically(path) as file:
            file.writelines(chunks)
