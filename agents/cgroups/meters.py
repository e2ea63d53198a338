"""A node's capacity: its CPUs, bounded by quotas and its cpuset, less what unmanaged work uses.

What a class's threads tell, where its cgroup doesn't.

Reading every thread costs 40 ms a thousand, so only a bounded sample is read.
"""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

from rackbank.agents.cgroups.cgroup import Cgroup, read, tightest_quota

CAPACITY_FRACTION_MIN = 0.05
"""Unmanaged work may fill an idle node, but classes would still win a part of it."""

SAMPLED_THREADS_MAX = 32


class CounterRate:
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


class CapacityMeter:
    """Works out capacity as what classes used plus what was left idle.

    The rest went to unmanaged work, to interrupts or to the hypervisor. Idle time is exact on a
    tickless kernel, while the busy columns of /proc/stat are only sampled.
    """

    def __init__(
        self, work: Cgroup, cpu_ids: frozenset[int], stat_path: str = "/proc/stat"
    ) -> None:
        self._idle = CounterRate(lambda: idle_s(cpu_ids, stat_path))
        self._cpu_count = len(cpu_ids)
        quota, limiter = tightest_quota(work)
        self.cpus = min(quota, float(len(cpu_ids)))
        self.is_under_quota = limiter is not None
        self._throttled = CounterRate(limiter.throttled_s) if limiter else None
        # Others may draw on a quota above, such as a container's.
        self._shared_quota, sharer = tightest_quota(work.parent())
        self._shared_usage = None
        if sharer:
            with contextlib.suppress(FileNotFoundError):  # v1 hierarchies need not match.
                self._shared_usage = CounterRate(sharer.usage_s)

    def capacity(self, used: float, elapsed_s: float) -> float:
        spare = self._idle.over(elapsed_s)
        if self._shared_usage:
            spare = min(spare, max(0.0, self._shared_quota - self._shared_usage.over(elapsed_s)))
        return max(CAPACITY_FRACTION_MIN * self.cpus, min(self.cpus, used + spare))

    def paused(self, elapsed_s: float) -> float:
        """The part of the time in which a quota stopped the whole node."""
        return min(1.0, self._throttled.over(elapsed_s) / self._cpu_count) if self._throttled else 0


@dataclass(slots=True)
class _ThreadSample:
    ran_s: float
    waited_s: float
    stands_for: float = 1.0


class WaitingSampler:
    """Estimates `cpu.pressure`'s `some` from `/proc/TID/schedstat`.

    Threads that were busy stay in the sample, up to half of it. The rest of it rotates through
    the other threads, and stands for them.
    """

    def __init__(self, proc: str = "/proc") -> None:
        self._proc = proc
        self._watched: dict[int, _ThreadSample] = {}
        self._cursor = 0

    def waiting(self, thread_ids: list[int], elapsed_s: float) -> float:
        """The part of the time since the last call in which some thread waited for a CPU."""
        total = 0.0
        fresh: dict[int, _ThreadSample] = {}
        busy = []
        for tid, before in self._watched.items():
            if (after := self._read(tid)) is None:
                continue
            fresh[tid] = after
            waited_s = after.waited_s - before.waited_s
            # The kernel adds waiting time only when the wait ends, which for the starved is late.
            if after.ran_s == before.ran_s and self._is_runnable(tid):
                waited_s = elapsed_s
            total += min(1.0, waited_s / elapsed_s) * before.stands_for
            if waited_s > 0 or after.ran_s > before.ran_s:
                busy.append(tid)

        present = set(thread_ids)
        kept = [tid for tid in busy if tid in present][: SAMPLED_THREADS_MAX // 2]
        others = sorted(present.difference(kept))
        start = self._cursor % (len(others) or 1)
        turn = (others[start:] + others[:start])[: SAMPLED_THREADS_MAX - len(kept)]
        self._cursor = start + len(turn)
        unseen = [tid for tid in turn if tid not in self._watched]
        self._watched = {tid: fresh[tid] for tid in kept}
        for tid in turn:
            if watched := fresh.get(tid) or self._read(tid):
                watched.stands_for = len(others) / len(turn)
                self._watched[tid] = watched
        # Work that is new, or too brief to be read twice, shows only as a queue at this instant.
        queued = sum(map(self._is_runnable, unseen))
        return min(1.0, max(total, 0.5 * queued))

    def _read(self, tid: int) -> _ThreadSample | None:
        try:
            ran_ns, waited_ns, _ = read(f"{self._proc}/{tid}/schedstat").split()
        except (OSError, ValueError):  # It has exited.
            return None
        return _ThreadSample(int(ran_ns) / 1e9, int(waited_ns) / 1e9)

    def _is_runnable(self, tid: int) -> bool:
        try:
            with open(f"{self._proc}/{tid}/task/{tid}/stat", "rb") as file:  # noqa: PTH123
                return file.read().rpartition(b") ")[2].startswith(b"R")
        except OSError:
            return False


def allowed_cpus(thread_ids: list[int], cpu_ids: frozenset[int]) -> int:
    """How many of the node's CPUs a cpuset or an affinity leaves to these threads."""
    masks = set()
    for tid in thread_ids[:: len(thread_ids) // SAMPLED_THREADS_MAX + 1]:
        with contextlib.suppress(OSError):
            masks.add(mask := cpu_ids.intersection(os.sched_getaffinity(tid)))
            if mask == cpu_ids:
                break
    if len(thread_ids) >= SAMPLED_THREADS_MAX and len(masks) > 1:
        return len(cpu_ids)  # Threads that are pinned one by one may cover more than the sample.
    return len(frozenset().union(*masks)) or len(cpu_ids)
