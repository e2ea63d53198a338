"""Finds which of the host's users runs a cgroup. A container's ids are not the host's users'."""

import contextlib
import os
import re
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
            if not _is_contained(proc, tid, status, is_service=cgroup.cpu.endswith(".service")):
                uids.update(map(int, re.findall(rb"^Uid:\s+([0-9]+)", status, re.M)))
            is_empty = False
    return None if is_empty else uids


def sole_user(uids: set[int]) -> int | None:
    """Root counts only when alone, because a server's first process often stays root."""
    users = uids - {0} or uids
    return next(iter(users)) if len(users) == 1 else None


def _is_contained(proc: Path, tid: int, status: bytes, *, is_service: bool) -> bool:
    """Whether a thread has process ids of its own, or a root file system of its own.

    A service needs both, since systemd gives either to services that run as the host's users
    (`PrivatePIDs=`, `RootDirectory=`). Other namespaces say nothing about whose ids they are.
    """
    has_own_pids = bool(re.search(rb"^NSpid:\t[0-9]+\t[0-9]", status, re.M))
    if has_own_pids != is_service:
        return has_own_pids
    # A chroot alone, as for sftp, stays in the host's mount namespace.
    try:
        return not any(
            os.path.samefile(proc / f"{tid}/{name}", proc / f"self/{name}")  # noqa: PTH121
            for name in ("root", "ns/mnt")
        )
    except PermissionError:  # Only root may look, and anyone may run `adopt plan`.
        return False
