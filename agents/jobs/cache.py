"""The files of a node's cache of inputs, and the folders through which tasks reach them.

    files/NAME, NAME.json      a cached file and its metadata. Only the agent can enter files/.
    files/NAME.part            a file that is being downloaded
    open/UID/                  a user's folder, which only that user can enter
    open/UID/ATTEMPT/FILE      a task folder, with a hard link to one attempt's input
    open/UID/ATTEMPT.out/      that attempt's output, and any other files that it leaves there

Users can tamper with their folders. So the agent follows no symbolic link in a user's folder, and
removes nothing there recursively. scheduling/staging/cache.py decides what is cached.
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
from rackbank.agents.folders import files_in
from rackbank.agents.storage.remote import read_chunks
from rackbank.common.errors import BadInput, Failure
from rackbank.common.serialization import as_dict
from rackbank.scheduling.staging.cache import CachedFile

VERIFIED_S = 600.0
"""The checksum of a file that seems untouched is verified again only after this long."""
_TASK_FOLDER = re.compile(r"([0-9a-f]+-[0-9]+)(\.out)?")
_TASK_FOLDER_MODE = 0o755
_OUTPUT = "output"
_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class PartialFile:
    """A download in progress. It isn't synced, as every file is verified again after a restart."""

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
    """A member's `cache/` folder. All methods block."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._files, self._users = folder, folder / "files", folder / "open"
        self._verified: dict[str, tuple[tuple[int, int], float]] = {}

    def load_files(self) -> tuple[CachedFile, ...]:
        """The files that were cached before the restart, oldest first. Removes all others."""
        found, kept = [], set[str]()
        for path in files_in(self._files, "*.json"):
            try:
                cached, status = json_files.load(path, CachedFile), path.with_suffix("").stat()
                if (cached.name, cached.length) != (path.stem, status.st_size):
                    continue
                found.append((status.st_mtime, cached))
            except (FileNotFoundError, BadInput):
                continue
            except (OSError, Failure):  # The file may be sound, so it stays for the next start.
                pass
            kept |= {path.name, path.stem}
        for path in self._files.glob("*"):
            if path.name not in kept:
                with contextlib.suppress(OSError):
                    path.unlink()
        return tuple(cached for _, cached in sorted(found, key=lambda each: each[0]))

    def task_folders(self) -> tuple[tuple[int, str], ...]:
        """The uid and name of each task folder that exists."""
        found = {
            (int(path.parent.name), name[1]): None
            for path in self._users.glob("*/*")
            if (name := _TASK_FOLDER.fullmatch(path.name)) and path.parent.name.isdecimal()
        }
        return tuple(found)

    def create_partial(self, cached: CachedFile) -> PartialFile:
        self._make_folders()
        return PartialFile(self._files / f"{cached.name}.part")

    def commit(self, partial: PartialFile, cached: CachedFile) -> CachedFile:
        """Gives a complete download its final name. Returns the file with its checksum."""
        cached, path = replace(cached, checksum=partial.checksum), self._files / cached.name
        partial.file.close()
        partial.path.chmod(0o444)
        metadata = {"format": json_files.FORMAT, **as_dict(cached)}
        path.with_suffix(".json").write_text(json.dumps(metadata))
        partial.path.rename(path)
        self._verified[cached.name] = self._size_and_mtime(cached), time.monotonic()
        return cached

    def path_of(self, cached: CachedFile) -> Path:
        return self._files / cached.name

    def is_intact(self, cached: CachedFile) -> bool:
        try:
            state, checksum = self._size_and_mtime(cached), 0
            known, since = self._verified.get(cached.name, (None, -math.inf))
            if state == known and time.monotonic() - since < VERIFIED_S:
                return True
            with self.path_of(cached).open("rb", buffering=0) as file:
                for chunk in read_chunks(file, cached.length):
                    checksum = zlib.crc32(chunk, checksum)
        except OSError:
            return False
        if is_intact := (state[0], checksum) == (cached.length, cached.checksum):
            self._verified[cached.name] = state, time.monotonic()
        return is_intact

    def remove(self, cached: CachedFile) -> None:
        self._verified.pop(cached.name, None)
        for name in (f"{cached.name}.json", cached.name):
            (self._files / name).unlink(missing_ok=True)

    def user_folder(self, uid: int) -> Path:
        return self._users / str(uid)

    def make_user_folder(self, uid: int) -> bool:
        """Creates the folder if it is missing. Returns whether the user already owns it."""
        self._make_folders()
        self.user_folder(uid).mkdir(0o700, exist_ok=True)
        return self.user_folder(uid).stat().st_uid == uid

    def output_path(self, uid: int, attempt: str) -> Path:
        return self.user_folder(uid) / f"{attempt}.out" / _OUTPUT

    def make_output_folder(self, uid: int, attempt: str) -> Path:
        """The folder is open to all, as `chown` may be forbidden. Its parent keeps others out."""
        output = self.output_path(uid, attempt)
        with self._open_or_create(uid, output.parent.name) as folder:
            if _is_ours(folder):
                os.fchmod(folder, 0o777)
        return output

    def link_input(self, uid: int, attempt: str, cached: CachedFile, file_name: str) -> Path:
        """Links atomically, since a restarted agent does this again while the task is reading."""
        with self._open_or_create(uid, attempt) as folder:
            if not _is_ours(folder):
                raise PermissionError(0, "its folder has been replaced")
            os.fchmod(folder, _TASK_FOLDER_MODE)  # Whatever the umask.
            os.link(self.path_of(cached), temp := os.urandom(8).hex(), dst_dir_fd=folder)
            os.rename(temp, file_name, src_dir_fd=folder, dst_dir_fd=folder)
            with contextlib.suppress(FileNotFoundError):  # It stays if both names were one file.
                os.unlink(temp, dir_fd=folder)
        return self.user_folder(uid) / attempt / file_name

    def clean_task_folder(self, uid: int, attempt: str, *, remove_output: bool) -> list[Path]:
        """Removes what the agent safely can. Returns the paths that only the user may remove."""
        names = [attempt, f"{attempt}.out"] if remove_output else [attempt]
        with contextlib.suppress(OSError), _open_no_follow(self.user_folder(uid)) as parent:
            with contextlib.suppress(OSError), _open_no_follow(attempt, parent) as folder:
                if _is_ours(folder):
                    for name in os.listdir(folder):  # noqa: PTH208  # It is a descriptor.
                        os.unlink(name, dir_fd=folder)
                    os.rmdir(attempt, dir_fd=parent)
            for name in names[1:]:
                with contextlib.suppress(OSError), _open_no_follow(name, parent) as folder:
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(_OUTPUT, dir_fd=folder)
                    os.rmdir(name, dir_fd=parent)
            for name in names:
                with contextlib.suppress(OSError):
                    os.unlink(name, dir_fd=parent)
        return [path for name in names if os.path.lexists(path := self.user_folder(uid) / name)]

    @contextlib.contextmanager
    def _open_or_create(self, uid: int, name: str) -> Iterator[int]:
        """A descriptor of a folder in the user's folder, which is created if it is missing."""
        with _open_no_follow(self.user_folder(uid)) as parent:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, _TASK_FOLDER_MODE, dir_fd=parent)
            with _open_no_follow(name, parent) as folder:
                yield folder

    def _size_and_mtime(self, cached: CachedFile) -> tuple[int, int]:
        status = self.path_of(cached).stat()
        return status.st_size, status.st_mtime_ns

    def _make_folders(self) -> None:
        for folder, mode in ((self._folder, 0o711), (self._files, 0o700), (self._users, 0o711)):
            folder.mkdir(mode, exist_ok=True)
            folder.chmod(mode)


def _is_ours(folder: int) -> bool:
    """Whether the agent made this folder. A user can move in only one that they can write to."""
    status = os.fstat(folder)
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@contextlib.contextmanager
def _open_no_follow(folder: Path | str, within: int | None = None) -> Iterator[int]:
    descriptor = os.open(folder, _FOLDER_FLAGS, dir_fd=within)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
