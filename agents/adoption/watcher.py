"""inotify(7) watchers: for new cgroups, however briefly they live, and for writes to files."""

import contextlib
import ctypes
import os
import struct
from collections import Counter
from collections.abc import Mapping

WATCHES_MAX = 2000
"""All of root's programs share a limit, which may be as low as 8,192."""
_IN_CREATE, _IN_DELETE, _IN_Q_OVERFLOW, _IN_ISDIR = 0x100, 0x200, 0x4000, 0x4000_0000
_IN_MODIFY, _IN_MOVE = 0x2, 0xC0
_EVENT = struct.Struct("iIII")


class FileWatcher:
    """Watches a file in each of some cgroups. If the kernel refuses a watch, that one has none."""

    def __init__(self, events: int = _IN_MODIFY) -> None:
        self._libc, self._events = ctypes.CDLL(None), events
        self.descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        """Readable while there are events. It is negative without inotify."""
        self.watches: dict[int, int] = {}
        """The kernel's number for each watch, by the cgroup's inode."""

    def watch(self, paths: Mapping[int, str]) -> None:
        """Watches these paths, given by their cgroups' inodes, and no others."""
        for inode in self.watches.keys() - paths.keys():
            self._libc.inotify_rm_watch(self.descriptor, self.watches.pop(inode))
        for inode, path in paths.items():
            if inode not in self.watches and len(self.watches) < WATCHES_MAX:
                arguments = self.descriptor, os.fsencode(path), self._events
                if (number := self._libc.inotify_add_watch(*arguments)) >= 0:
                    self.watches[inode] = number

    def take_events(self) -> bytearray:
        """The events since the last call, as the kernel gives them."""
        data = bytearray()
        with contextlib.suppress(BlockingIOError):
            while self.descriptor >= 0:
                data += os.read(self.descriptor, 65536)
        return data

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)


class CgroupWatcher(FileWatcher):
    """Watches cgroups' folders for children that come or go."""

    def __init__(self) -> None:
        super().__init__(_IN_CREATE | _IN_DELETE | _IN_MOVE)
        self._created: Counter[tuple[int, str]] | None = Counter()
        self._has_events = False
        self._quiet: set[int] = set()

    def watch(self, paths: Mapping[int, str]) -> None:
        super().watch(paths)
        self._quiet &= paths.keys()

    def has_events(self) -> bool:
        """Whether a child has come or gone since the last call of `created`."""
        self._read_events()
        return self._has_events

    def quiet(self) -> set[int]:
        """The cgroups that have been watched since the last call, and have kept their children."""
        self._read_events()
        quiet, self._quiet = self._quiet, set(self.watches)
        return quiet

    def created(self) -> Counter[tuple[int, str]] | None:
        """The new children since the last call, by parent and name. None if some were missed."""
        self._read_events()
        created, self._created, self._has_events = self._created, Counter(), False
        return created

    def _read_events(self) -> None:
        data, offset = self.take_events(), 0
        inodes = {number: inode for inode, number in self.watches.items()} if data else {}
        while offset < len(data):
            number, mask, _, length = _EVENT.unpack_from(data, offset)
            offset, self._has_events = offset + _EVENT.size + length, True
            self._quiet.discard(inodes.get(number, 0))
            if mask & _IN_Q_OVERFLOW:
                self._created, self._quiet = None, set()
            if mask == _IN_CREATE | _IN_ISDIR and number in inodes and self._created is not None:
                name = bytes(data[offset - length : offset]).rstrip(b"\0")
                self._created[inodes[number], os.fsdecode(name)] += 1
