"""Files that every node has mounted."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from rackbank.agents.archives import Look, Refusal, as_refusals, pieces_of


def open_regular(path: str) -> BinaryIO:
    """A pipe or a device could block for ever, or give other bytes each time."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise Refusal("it is no ordinary file", is_lasting=True)
    return os.fdopen(descriptor, "rb", buffering=0)


def _look_of(status: os.stat_result) -> Look:
    version = f"{status.st_size}:{status.st_mtime_ns}"
    return Look(status.st_size, version, f"{version}:{status.st_ctime_ns}:{status.st_ino}")


def _entries_of(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return list(entries)


class Paths:
    def look(self, source: str) -> Look:
        with open_regular(source) as file:  # NFS checks a file afresh only when it is opened.
            return _look_of(os.fstat(file.fileno()))

    def files(self, source: str) -> Iterator[tuple[str, Look | Refusal]]:
        """Links to folders beneath aren't followed."""
        if not Path(source).is_dir():
            yield source, self.look(source)
            return
        pending = _entries_of(source)
        while pending:
            entry = pending.pop()
            try:
                with as_refusals():
                    if entry.is_dir(follow_symlinks=False):
                        pending += _entries_of(entry.path)
                    elif entry.is_file():
                        yield entry.path, _look_of(entry.stat())
            except Refusal as refusal:
                yield entry.path, refusal

    def read(self, source: str, start: int, length: int) -> Iterator[bytes]:
        with open_regular(source) as file:
            file.seek(start)
            yield from pieces_of(file, length)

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
