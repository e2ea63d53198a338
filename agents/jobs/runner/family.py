"""All the processes beneath a runner, wherever they have tried to go."""

import contextlib
import ctypes
import os
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_LIBC = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """So that a daemon that forks twice is still a descendant."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _pids() -> list[int]:
    names = os.listdir("/proc") if sys.platform == "linux" else ()  # noqa: PTH208
    return [int(name) for name in names if name.isdigit()]


def read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123  # pathlib is slow to import.
        return file.read(4096)


def descendants() -> dict[int, int]:
    """Each with its resident bytes."""
    children: dict[int, list[tuple[int, int]]] = {}
    for pid in _pids():
        with contextlib.suppress(OSError, IndexError):
            fields = read(f"/proc/{pid}/stat").rpartition(b") ")[2].split()
            children.setdefault(int(fields[1]), []).append((pid, int(fields[21]) * _PAGE_BYTES))
    found: dict[int, int] = {}
    pending = [os.getpid()]
    while pending:
        for pid, resident in children.pop(pending.pop(), ()):
            found[pid] = resident
            pending.append(pid)
    return found


def uses_more_than(limit: int) -> bool:
    """A page that several share counts once. That is slow to find out, so it is asked last."""
    resident = descendants()
    if sum(resident.values()) <= limit:
        return False
    for pid in resident:
        with contextlib.suppress(OSError, IndexError):
            kilobytes = read(f"/proc/{pid}/smaps_rollup").partition(b"\nPss:")[2].split()[0]
            resident[pid] = int(kilobytes) << 10
    return sum(resident.values()) > limit


def kill_session(leader: int) -> None:
    """For what a runner that was killed has left, where no cgroup holds that."""
    for pid in _pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)


def signal_all(group: int, number: int) -> None:
    """Once each. Without /proc, only the task's own process group can be found."""
    pids = descendants()
    for pid in pids if sys.platform == "linux" else [-group]:
        with contextlib.suppress(OSError):
            os.kill(pid, number)
