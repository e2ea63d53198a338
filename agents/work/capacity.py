"""A node's capacity: its CPUs, bounded by quotas and its cpuset, less what unmanaged work uses."""

import contextlib
import math
import os
from collections.abc import Callable

from rackbank.agents.work.cgroup import Cgroup, read

LEAST_PART = 0.05
"""Unmanaged work may fill an idle node, but classes would still win a part of it."""


class Rate:
    """How fast a counter of seconds has risen since it was last read."""

    def __init__(self, counter: Callable[[], float]) -> None:
        self._counter = counter
        self.last = counter()

    def over(self, elapsed_s: float) -> float:
        before, self.last = self.last, self._counter()
        return max(0.0, self.last - before) / elapsed_s


def idle_s(cpu_ids: frozenset[int], stat_path: str = "/proc/stat") -> float:
    """How long these CPUs have had nothing to run, in total."""
    ticks = 0
    for line in read(stat_path).split("\n")[1:]:
        if not line.startswith("cpu"):
            break
        name, _, _, _, idle, iowait, _ = line.split(" ", 6)
        if int(name[3:]) in cpu_ids:
            ticks += int(idle) + int(iowait)
    return ticks / os.sysconf("SC_CLK_TCK")


def tightest_quota(cgroup: Cgroup) -> tuple[float, Cgroup | None]:
    """The least quota on this cgroup or any above it, and where it is set."""
    tightest: tuple[float, Cgroup | None] = math.inf, None
    while cgroup.exists():
        if (quota := cgroup.quota()) is not None and quota < tightest[0]:
            tightest = quota, cgroup
        cgroup = cgroup.parent()
    return tightest


class Gauge:
    """Works out capacity as what classes used plus what was left idle.

    The rest went to unmanaged work, to interrupts or to the hypervisor. Idle time is exact on a
    tickless kernel, while the busy columns of /proc/stat are only sampled.
    """

    def __init__(
        self, work: Cgroup, cpu_ids: frozenset[int], stat_path: str = "/proc/stat"
    ) -> None:
        self._idle = Rate(lambda: idle_s(cpu_ids, stat_path))
        self._cpu_count = len(cpu_ids)
        quota, limiter = tightest_quota(work)
        self.cpus = min(quota, float(len(cpu_ids)))
        self.is_under_quota = limiter is not None
        self._throttled = Rate(limiter.throttled_s) if limiter else None
        # Others may draw on a quota above, such as a container's.
        self._shared_quota, sharer = tightest_quota(work.parent())
        self._shared_usage = None
        if sharer:
            with contextlib.suppress(FileNotFoundError):  # v1 hierarchies need not match.
                self._shared_usage = Rate(sharer.usage_s)

    def capacity(self, used: float, elapsed_s: float) -> float:
        spare = self._idle.over(elapsed_s)
        if self._shared_usage:
            spare = min(spare, max(0.0, self._shared_quota - self._shared_usage.over(elapsed_s)))
        return max(LEAST_PART * self.cpus, min(self.cpus, used + spare))

    def paused(self, elapsed_s: float) -> float:
        """The part of the time in which a quota stopped the whole node."""
        return min(1.0, self._throttled.over(elapsed_s) / self._cpu_count) if self._throttled else 0
