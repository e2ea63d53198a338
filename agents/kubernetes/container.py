"""Moves the cleanup process out of the agent's container, so that it outlives the container.

A runtime ends a container by killing what its cgroups hold. The pod shares the host's process ids,
so a process that has left those cgroups lives on. See "Delegation" in the kernel's `cgroup-v2`.
"""

import contextlib
import os
import re
import time
from pathlib import Path

from rackbank.agents.adoption.agents_slice import SLICE
from rackbank.agents.adoption.systemd import Systemd
from rackbank.agents.cgroups.cgroup import find_folders, read, write
from rackbank.agents.cgroups.home import has_systemd
from rackbank.common.errors import BadInput, Failure

_CGROUP = "rackbank-cleanup"
_MOVE_TIMEOUT_S = 60.0
_DELEGATING_MOUNT = re.compile(r"^\S+ \S+ \S+ /\.\.\S* .* - cgroup2 .*\bnsdelegate\b", re.M)


def check_can_leave_container() -> None:
    """Refuses to start an agent whose quotas could outlive it."""
    if has_systemd():
        with contextlib.closing(Systemd()) as systemd:
            systemd.check()
    elif _DELEGATING_MOUNT.search(read("/proc/self/mountinfo")):
        raise BadInput(
            "this node has no systemd, and its cgroups are mounted with nsdelegate, so nothing "
            "could clean up after this agent; install the chart with --set privileged=true"
        )


def move_out_of_container(pid: int) -> None:
    """Raises `Failure` unless the process has left the cgroups that it shared with this one."""
    # On v1, systemd leaves some hierarchies alone, such as the freezer's.
    for root in set(find_folders(path="/").values()):
        with contextlib.suppress(OSError):
            _add(root, pid)
    if has_systemd():
        unit = f"{_CGROUP}-{os.urandom(4).hex()}.scope"
        with contextlib.closing(Systemd()) as systemd:
            systemd.start_scope(unit, pid, SLICE, "Cleanup after the rackbank agent's pod")
    deadline = time.monotonic() + (_MOVE_TIMEOUT_S if has_systemd() else 0)
    while shared := _shared_cgroups(pid):
        if time.monotonic() >= deadline:
            raise Failure(f"the cleanup process can't leave the container's cgroup {min(shared)}")
        time.sleep(0.05)


def _add(root: str, pid: int) -> None:
    try:
        write(f"{root}/cgroup.procs", pid)
    except OSError:
        if has_systemd():
            raise
        # On a node that is itself a container, the top cgroup takes no processes.
        Path(root, _CGROUP).mkdir(exist_ok=True)
        write(f"{root}/{_CGROUP}/cgroup.procs", pid)


def _shared_cgroups(pid: int) -> set[str]:
    theirs, roots = find_folders(pid=pid), find_folders(path="/")
    return {own for key, own in find_folders().items() if own == theirs.get(key) != roots.get(key)}
