"""Learns from inotify(7) of cgroups that are created, however briefly they live."""

import contextlib
import ctypes
import os
import select
import struct
from collections import Counter
from collections.abc import Mapping

WATCHES_MAX = 2000
"""All of root's programs share a limit, which may be as low as 8,192."""
_IN_CREATE, _IN_DELETE, _IN_Q_OVERFLOW, _IN_ISDIR = 0x100, 0x200, 0x4000, 0x4000_0000
_EVENT = struct.Struct("iIII")


class CgroupWatcher:
    """Watches cgroups for new children. If the kernel refuses a watch, that cgroup has none."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self.descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        """Readable once a child has come or gone. It is negative without inotify."""
        self.watches: dict[int, int] = {}
        """The kernel's number for each watch, by the cgroup's inode."""

    def watch(self, folders: Mapping[int, str]) -> None:
        """Watches these cgroups, given by inode, and no others."""
        for inode in self.watches.keys() - folders.keys():
            self._libc.inotify_rm_watch(self.descriptor, self.watches.pop(inode))
        for inode, folder in folders.items():
            if inode not in self.watches and len(self.watches) < WATCHES_MAX:
                arguments = self.descriptor, os.fsencode(folder), _IN_CREATE | _IN_DELETE
                if (number := self._libc.inotify_add_watch(*arguments)) >= 0:
                    self.watches[inode] = number

    def has_events(self) -> bool:
        if self.descriptor < 0:
            return False
        poller = select.poll()
        poller.register(self.descriptor, select.POLLIN)
        return bool(poller.poll(0))

    def created(self) -> Counter[tuple[int, str]] | None:
        """The new children since the last call, by parent and name. None if some were missed."""
        data = bytearray()
        with contextlib.suppress(BlockingIOError):
            while self.descriptor >= 0:
                data += os.read(self.descriptor, 65536)
        inodes = {number: inode for inode, number in self.watches.items()} if data else {}
        created, offset = Counter[tuple[int, str]](), 0
        while offset < len(data):
            number, mask, _, length = _EVENT.unpack_from(data, offset)
            offset += _EVENT.size + length
            if mask & _IN_Q_OVERFLOW:
                return None
            if mask == _IN_CREATE | _IN_ISDIR and number in inodes:
                name = bytes(data[offset - length : offset]).rstrip(b"\0")
                created[inodes[number], os.fsdecode(name)] += 1
        return created

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
