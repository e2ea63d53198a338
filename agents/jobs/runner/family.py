"""All the processes beneath a runner, wherever they have tried to go."""

import contextlib
import ctypes
import os
import sys

_PR_SET_CHILD_SUBREAPER = 36
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_LIBC = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """So that a daemon that forks twice is still a descendant."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def descendants() -> dict[int, int]:
    """Each with its resident bytes."""
    children: dict[int, list[tuple[int, int]]] = {}
    for name in os.listdir("/proc") if sys.platform == "linux" else ():  # noqa: PTH208
        with contextlib.suppress(OSError, ValueError, IndexError):
            pid = int(name)
            with open(f"/proc/{pid}/stat", "rb") as file:  # noqa: PTH123
                fields = file.read().rpartition(b") ")[2].split()
            children.setdefault(int(fields[1]), []).append((pid, int(fields[21]) * _PAGE_BYTES))
    found: dict[int, int] = {}
    pending = [os.getpid()]
    while pending:
        for pid, resident in children.pop(pending.pop(), ()):
            found[pid] = resident
            pending.append(pid)
    return found


def signal_all(group: int, number: int) -> None:
    """Once each. Without /proc, only the task's own process group can be found."""
    pids = descendants()
    for pid in pids if sys.platform == "linux" else [-group]:
        with contextlib.suppress(OSError):
            os.kill(pid, number)
