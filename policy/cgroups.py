from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

UNIT_SUFFIXES = (".service", ".scope", ".slice", ".socket", ".mount", ".swap")
LOGIN_SLICES = ("/system.slice", "/user.slice")
"""sshd and root's login start in these slices, so neither is ever weighted as a whole."""
_SELF_MANAGED = ("*slurmstepd.scope", "slurm", "slurm_*", "kubepods", "kubepods.slice")
"""Slurm and Kubernetes set the weights inside these cgroups, and run many users' work there."""


@dataclass(frozen=True, slots=True)
class CgroupOwner:
    """The user and the groups whose processes a cgroup holds, each by name and by id."""

    user: tuple[str, ...]
    groups: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class CgroupTree:
    """A cgroup as the agent found it, with the cgroups beneath it. Iterating visits them all."""

    path: str
    """As /proc/PID/cgroup gives it."""
    children: tuple["CgroupTree", ...] = ()
    """Empty for a systemd unit, which manages the cgroups inside it itself."""
    owner: CgroupOwner | None = None
    skip_reason: str | None = None
    """Why rackbank can't control the cgroup, whatever the policy says."""
    quota_on_children: bool = False
    """Whether quotas belong on the children: cgroup v1 refuses a child's quota above its parent's.
    """

    def __iter__(self) -> Iterator["CgroupTree"]:
        yield self
        for child in self.children:
            yield from child


def cgroup_name(path: str) -> str:
    """A path's last part, without the _ that systemd puts before a name like a kernel file's."""
    name = path.rpartition("/")[2]
    return name.removeprefix("_") if name.endswith(UNIT_SUFFIXES) else name


def cgroup_parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def cgroup_contains(outer: str, inner: str) -> bool:
    return f"{inner}/".startswith(outer.rstrip("/") + "/")


def is_self_managed(path: str) -> bool:
    """Whether another scheduler sets the weights inside the cgroup."""
    return any(fnmatchcase(cgroup_name(path), pattern) for pattern in _SELF_MANAGED)


def is_indivisible(path: str) -> bool:
    """Whether the cgroup and everything beneath it must belong to one class."""
    return is_self_managed(path) or (path.endswith(UNIT_SUFFIXES) and not path.endswith(".slice"))
