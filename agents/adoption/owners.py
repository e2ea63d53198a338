"""Finds which of the host's users runs a cgroup. A container's ids are not the host's users'."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from rackbank.agents.cgroups.cgroup import Cgroup

_SAMPLED_THREADS_MAX = 16
_PROC = Path("/proc")


def uids_in(cgroup: Cgroup, proc: Path = _PROC) -> set[int] | None:
    """The host's users with processes in a cgroup, or None if it has no process at all."""
    tids, uids, is_empty = cgroup.thread_ids(), set[int](), True
    for tid in tids[:: len(tids) // _SAMPLED_THREADS_MAX + 1]:
        with contextlib.suppress(OSError):
            status = (proc / f"{tid}/status").read_bytes()
            if not is_contained(proc, tid, status, is_service=cgroup.cpu.endswith(".service")):
                uids.update(map(int, re.findall(rb"^Uid:\s+([0-9]+)", status, re.M)))
            is_empty = False
    return None if is_empty else uids


def sole_user(uids: set[int]) -> int | None:
    """The one user among these. Root counts only if alone, as a server's parent often is root."""
    users = uids - {0} or uids
    return next(iter(users)) if len(users) == 1 else None


def is_contained(proc: Path, tid: int, status: bytes, *, is_service: bool) -> bool:
    """Whether a thread has process ids of its own, or a root file system of its own.

    A service needs both, since systemd gives either to services that run as the host's users
    (`PrivatePIDs=`, `RootDirectory=`). Other namespaces say nothing about whose ids they are.
    """
    has_own_pids = bool(re.search(rb"^NSpid:\t[0-9]+\t[0-9]", status, re.M))
    if has_own_pids != is_service:
        return has_own_pids
    # /proc/PID/root would be simpler, but following it needs the right to trace the process.
    root = _root_of(proc / str(tid))
    if root == _root_of(proc / "self") or root == _root_of(proc / "1"):
        return False
    # A chroot alone, as for sftp, sees only mounts of the host's own mount namespace.
    ids = {mount[0] for mount in _mounts(proc / str(tid))}
    return bool(ids) and not any(m[0] in ids for pid in ("1", "self") for m in _mounts(proc / pid))


def _root_of(process: Path) -> list[bytes] | None:
    """The device, and the folder on it, that are mounted as a process's root."""
    return next((mount[2:4] for mount in _mounts(process) if mount[4] == b"/"), None)


def _mounts(process: Path) -> Iterator[list[bytes]]:
    """The fields of each mount that a process sees. See proc_pid_mountinfo(5)."""
    with contextlib.suppress(OSError), (process / "mountinfo").open("rb") as lines:
        yield from (line.split(b" ") for line in lines)
