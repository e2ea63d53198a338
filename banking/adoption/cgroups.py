"""A machine's existing cgroups as plain data, and what their names say about them.

The agent scans the cgroup file system into a `CgroupTree`, and `matching.py` assigns its cgroups to
classes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

UNIT_KINDS = (".service", ".scope", ".slice", ".socket", ".mount", ".swap")
SLICES_TO_LOG_IN = ("/system.slice", "/user.slice")
"""sshd and root's login start in these slices, so neither is ever weighted as a whole."""
_SELF_MANAGED = ("*slurmstepd.scope", "slurm", "slurm_*", "kubepods", "kubepods.slice")
"""Slurm and Kubernetes set the weights inside these cgroups, and run many users' work there."""


@dataclass(frozen=True, slots=True)
class Owner:
    """The user and the groups whose processes a cgroup holds, each by name and by id."""

    user: tuple[str, ...]
    groups: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Found:
    """A cgroup as the agent found it, with the cgroups beneath it. Iterating visits them all."""

    path: str
    """As /proc/PID/cgroup gives it."""
    children: tuple["Found", ...] = ()
    """Empty for a systemd unit, which manages the cgroups inside it itself."""
    owner: Owner | None = None
    obstacle: str | None = None
    """Why rackbank can't control the cgroup, whatever the policy says."""
    caps_by_child: bool = False
    """Whether quotas belong on the children: cgroup v1 refuses a child's quota above its parent's.
    """

    def __iter__(self) -> Iterator["Found"]:
        yield self
        for child in self.children:
            yield from child


def name_of(path: str) -> str:
    """A path's last part, without the _ that systemd puts before a name like a kernel file's."""
    name = path.rpartition("/")[2]
    return name.removeprefix("_") if name.endswith(UNIT_KINDS) else name


def parent_of(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def holds(outer: str, inner: str) -> bool:
    return f"{inner}/".startswith(outer.rstrip("/") + "/")


def is_kept_whole(path: str) -> bool:
    """Whether another scheduler sets the weights inside the cgroup."""
    return any(fnmatchcase(name_of(path), pattern) for pattern in _SELF_MANAGED)


def is_closed(path: str) -> bool:
    """Whether the cgroup and everything beneath it must belong to one class."""
    return is_kept_whole(path) or (path.endswith(UNIT_KINDS) and not path.endswith(".slice"))
