"""Finds a process's cgroup, from `/proc`."""

import os
import re
from pathlib import Path, PurePosixPath

from rackbank.agents.work.cgroup import Cgroup
from rackbank.topology.text.inputs import Failure

_UNIFIED = ""
"""How `/proc/PID/cgroup` names the v2 hierarchy's controllers."""
_SELF = Path("/proc/self")


def find_cgroup(proc: Path = _SELF, path: str | None = None) -> Cgroup:
    """The cgroup of the process at `proc`; or the one at `path` in the same hierarchies."""
    folders = find_folders(proc, path)
    unified = folders.get(_UNIFIED)
    if "cpu" in folders and "cpuacct" in folders:
        usable = unified is not None and os.access(unified, os.W_OK)
        return Cgroup(1, folders["cpu"], folders["cpuacct"], unified if usable else None)
    if unified is not None and "cpu" not in folders:
        return Cgroup(2, unified, unified, unified)
    raise Failure("no cgroup hierarchy with the cpu controller is mounted; mount /sys/fs/cgroup")


def find_folders(proc: Path = _SELF, path: str | None = None) -> dict[str, str]:
    """By controller."""
    try:
        memberships = [line.split(":", 2) for line in (proc / "cgroup").read_text().splitlines()]
        mounts = _mounts((proc / "mountinfo").read_text(errors="replace"))
    except OSError:
        raise Failure("this system has no cgroups; an agent needs Linux") from None
    folders = {}
    for _, controllers, own_path in memberships:
        for controller in controllers.split(","):
            wanted = PurePosixPath(path or own_path)
            # In a container, a mount may show only a subtree.
            for root, mount_point in mounts.get(controller, ()):
                if wanted.is_relative_to(root) and ".." not in wanted.parts:
                    folders[controller] = str(mount_point / wanted.relative_to(root))
    return folders


def _mounts(mountinfo: str) -> dict[str, list[tuple[str, PurePosixPath]]]:
    """For each controller, the root and the mount point of each place where it is mounted."""
    mounts: dict[str, list[tuple[str, PurePosixPath]]] = {}
    for line in mountinfo.splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind in ("cgroup", "cgroup2"):
            root, mount_point = map(_unescape, mount.split(" ")[3:5])
            for controller in options.split(",") if kind == "cgroup" else [_UNIFIED]:
                mounts.setdefault(controller, []).append((root, PurePosixPath(mount_point)))
    return mounts


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)
