"""Finds which of the machine's CPUs make up the node.

The agent's own affinity plays no part, since it may be confined to a few housekeeping CPUs.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import PurePosixPath

from rackbank.agents.cgroups.cgroup import Cgroup, find_folders, read
from rackbank.common.errors import Failure

SYSTEM_CPUS = "/sys/devices/system/cpu"


class NodeCpus:
    """The CPUs that are on line, and that the cpuset above `work` allows.

    `pinned` narrows them. Without it, CPUs that were isolated at boot are left out, since the
    kernel moves no work to them.
    """

    def __init__(self, work: Cgroup | None = None, pinned: frozenset[int] | None = None) -> None:
        self.pinned = pinned
        self._cpuset_files = list(_cpuset_files(work))
        self._isolated = read_cpu_list(f"{SYSTEM_CPUS}/isolated")

    def usable(self) -> frozenset[int]:
        """The CPUs to which work could be pinned."""
        online = read_cpu_list(f"{SYSTEM_CPUS}/online") or frozenset(range(os.cpu_count() or 1))
        cpuset = next(filter(None, map(read_cpu_list, self._cpuset_files)), online)
        return online & cpuset or online

    def current(self) -> frozenset[int]:
        usable = self.usable()
        # When all of a task's CPUs go off line, the kernel lets it use any other.
        return (usable & self.pinned if self.pinned else usable - self._isolated) or usable

    def affinity(self) -> frozenset[int]:
        """The affinity for new work. It includes CPUs that may come on line later."""
        if self.pinned:
            return self.current() | self.pinned
        return self.current() | (read_cpu_list(f"{SYSTEM_CPUS}/possible") - self._isolated)


def _cpuset_files(work: Cgroup | None) -> Iterator[str]:
    """The files that may list the work's CPUs, nearest first."""
    folders: dict[str, str] = {}
    with contextlib.suppress(Failure):
        folders = find_folders()
    if "cpuset" in folders:  # On v1, rackbank moves nothing in this hierarchy.
        yield f"{folders['cpuset']}/cpuset.effective_cpus"
    elif folder := (work.unified if work else folders.get("")):
        # A cgroup has the file only if its parent has enabled the controller.
        for each in (PurePosixPath(folder), *PurePosixPath(folder).parents):
            yield f"{each}/cpuset.cpus.effective"


def read_cpu_list(path: str) -> frozenset[int]:
    """Reads the kernel's list format, such as 0-3,8. A missing file is an empty list."""
    try:
        ranges = [part.split("-") for part in read(path).replace(",", " ").split()]
        return frozenset(cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1))
    except (OSError, ValueError):
        return frozenset()
