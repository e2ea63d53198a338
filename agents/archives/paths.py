"""Files that every node has mounted."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from rackbank.agents.archives import Look, Refusal, pieces_of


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


class Paths:
    def look(self, source: str) -> Look:
        with open_regular(source) as file:  # NFS checks a file afresh only when it is opened.
            return _look_of(os.fstat(file.fileno()))

    def files(self, source: str) -> Iterator[tuple[str, Look]]:
        """Links to folders beneath aren't followed."""
        if not Path(source).is_dir():
            yield source, self.look(source)
            return
        pending = [source]
        while pending:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
                    elif entry.is_file():
                        yield entry.path, _look_of(entry.stat())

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
