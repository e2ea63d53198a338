"""The cache on a node's disk. All of it blocks.

    files/NAME, NAME.json      a copy, and what it is of. Only the agent can enter this folder.
    files/NAME.part            one that is on its way
    open/UID/                  a gate, which only that user can enter
    open/UID/HANDOUT/FILE      a hard link to a copy, for one attempt
    open/UID/HANDOUT.out/      that attempt's output, and whatever it leaves beside that

A gate is its user's to tamper with. So nothing in one is reached through a link, or removed by a
walk.
"""

import contextlib
import json
import math
import os
import re
import stat
import time
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rackbank.agents import json_files
from rackbank.agents.storage.remote import read_chunks
from rackbank.common.errors import BadInput
from rackbank.common.serialization import as_dict
from rackbank.scheduling.staging.cache import CachedFile

TRUSTED_S = 600.0
"""A copy that seems untouched is checked again only after this long."""
_HANDOUT = re.compile(r"([0-9a-f]+-[0-9]+)(\.out)?")
_HANDOUT_MODE = 0o755
_OUTPUT = "output"
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class PartialFile:
    """Nothing is synced, as every copy is checked before its first use after a start."""

    def __init__(self, path: Path) -> None:
        self.path, self.length, self.checksum = path, 0, 0
        self.file = path.open("xb")

    def write(self, data: bytearray) -> None:
        self.file.write(data)
        self.length, self.checksum = self.length + len(data), zlib.crc32(data, self.checksum)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()
        with contextlib.suppress(OSError):
            self.file.close()


class CacheFolder:
    def __init__(self, folder: Path) -> None:
        self._folder, self._files, self._open = folder, folder / "files", folder / "open"
        self._trusted: dict[str, tuple[tuple[int, int], float]] = {}

    def load_files(self) -> tuple[CachedFile, ...]:
        """Those of an earlier start, the oldest first. Whatever else is there is removed."""
        found = []
        for path in self._files.glob("*.json"):
            with contextlib.suppress(OSError, BadInput):
                copy, status = json_files.load(path, CachedFile), path.with_suffix("").stat()
                if (copy.name, copy.length) == (path.stem, status.st_size):
                    found.append((status.st_mtime, copy))
        kept = {name for _, copy in found for name in (copy.name, f"{copy.name}.json")}
        for path in self._files.glob("*"):
            if path.name not in kept:
                with contextlib.suppress(OSError):
                    path.unlink()
        return tuple(copy for _, copy in sorted(found, key=lambda each: each[0]))

    def task_folders(self) -> tuple[tuple[int, str], ...]:
        found = (
            (path.parent.name, _HANDOUT.fullmatch(path.name)) for path in self._open.glob("*/*")
        )
        return tuple({(int(uid), name[1]): None for uid, name in found if name and uid.isdecimal()})

    def create_partial(self, copy: CachedFile) -> PartialFile:
        self._make_folders()
        return PartialFile(self._files / f"{copy.name}.part")

    def commit(self, draft: PartialFile, copy: CachedFile) -> CachedFile:
        copy, path = replace(copy, checksum=draft.checksum), self._files / copy.name
        draft.file.close()
        draft.path.chmod(0o444)
        path.with_suffix(".json").write_text(
            json.dumps({"format": json_files.FORMAT, **as_dict(copy)})
        )
        draft.path.rename(path)
        self._trusted[copy.name] = self._state_of(copy), time.monotonic()
        return copy

    def path_of(self, copy: CachedFile) -> Path:
        return self._files / copy.name

    def is_intact(self, copy: CachedFile) -> bool:
        try:
            state, checksum = self._state_of(copy), 0
            known, since = self._trusted.get(copy.name, (None, -math.inf))
            if state == known and time.monotonic() - since < TRUSTED_S:
                return True
            with self.path_of(copy).open("rb", buffering=0) as file:
                for piece in read_chunks(file, copy.length):
                    checksum = zlib.crc32(piece, checksum)
        except OSError:
            return False
        if is_sound := (state[0], checksum) == (copy.length, copy.checksum):
            self._trusted[copy.name] = state, time.monotonic()
        return is_sound

    def remove(self, copy: CachedFile) -> None:
        self._trusted.pop(copy.name, None)
        for name in (f"{copy.name}.json", copy.name):
            (self._files / name).unlink(missing_ok=True)

    def user_folder(self, uid: int) -> Path:
        return self._open / str(uid)

    def make_user_folder(self, uid: int) -> bool:
        """Says whether it is the user's already."""
        self._make_folders()
        self.user_folder(uid).mkdir(0o700, exist_ok=True)
        return self.user_folder(uid).stat().st_uid == uid

    def output_path(self, uid: int, handout: str) -> Path:
        return self.user_folder(uid) / f"{handout}.out" / _OUTPUT

    def make_output_folder(self, uid: int, handout: str) -> Path:
        """The agent may have no right to give a folder away, and the gate keeps others out."""
        output = self.output_path(uid, handout)
        with _entered(self.user_folder(uid)) as gate:
            with contextlib.suppress(FileExistsError):
                os.mkdir(output.parent.name, _HANDOUT_MODE, dir_fd=gate)
            with _entered(output.parent.name, gate) as folder:
                if _is_ours(folder):
                    os.fchmod(folder, 0o777)
        return output

    def link_input(self, uid: int, handout: str, copy: CachedFile, file_name: str) -> Path:
        """After a restart it is done again, while the task may be reading."""
        with _entered(self.user_folder(uid)) as gate:
            with contextlib.suppress(FileExistsError):
                os.mkdir(handout, _HANDOUT_MODE, dir_fd=gate)
            with _entered(handout, gate) as folder:
                if not _is_ours(folder):
                    raise PermissionError(0, "its folder has been replaced")
                os.fchmod(folder, _HANDOUT_MODE)  # Whatever the umask.
                os.link(self.path_of(copy), draft := os.urandom(8).hex(), dst_dir_fd=folder)
                os.rename(draft, file_name, src_dir_fd=folder, dst_dir_fd=folder)
                with contextlib.suppress(FileNotFoundError):  # It stays if both were one file.
                    os.unlink(draft, dir_fd=folder)
        return self.user_folder(uid) / handout / file_name

    def clean_task_folder(self, uid: int, handout: str, *, output_too: bool) -> list[Path]:
        """Returns what only the user should remove."""
        names = [handout, f"{handout}.out"] if output_too else [handout]
        with contextlib.suppress(OSError), _entered(self.user_folder(uid)) as gate:
            with contextlib.suppress(OSError), _entered(handout, gate) as folder:
                if _is_ours(folder):
                    for name in os.listdir(folder):  # noqa: PTH208  # It is a descriptor.
                        os.unlink(name, dir_fd=folder)
                    os.rmdir(handout, dir_fd=gate)
            for name in names[1:]:
                with contextlib.suppress(OSError), _entered(name, gate) as folder:
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(_OUTPUT, dir_fd=folder)
                    os.rmdir(name, dir_fd=gate)
            for name in names:
                with contextlib.suppress(OSError):
                    os.unlink(name, dir_fd=gate)
        return [path for name in names if os.path.lexists(path := self.user_folder(uid) / name)]

    def _state_of(self, copy: CachedFile) -> tuple[int, int]:
        status = self.path_of(copy).stat()
        return status.st_size, status.st_mtime_ns

    def _make_folders(self) -> None:
        for folder, mode in ((self._folder, 0o711), (self._files, 0o700), (self._open, 0o711)):
            folder.mkdir(mode, exist_ok=True)
            folder.chmod(mode)


def _is_ours(folder: int) -> bool:
    """A user can move into a gate only a folder that they may write in."""
    status = os.fstat(folder)
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@contextlib.contextmanager
def _entered(folder: Path | str, within: int | None = None) -> Iterator[int]:
    descriptor = os.open(folder, _FOLDER, dir_fd=within)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
