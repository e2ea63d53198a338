"""Turns the kernel's counters into rates: a cgroup's usage and waiting, and a node's capacity."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

from rackbank.agents.cgroups.cgroup import Cgroup, read, tightest_quota

CAPACITY_FRACTION_MIN = 0.05
"""The least capacity to report. Classes could win CPU from unmanaged work that fills a node."""

SAMPLED_THREADS_MAX = 32
"""Reading threads costs 40 ms a thousand, so only a sample is read."""


class CounterRate:
    """How fast a counter of seconds has risen since it was last read."""

    def __init__(self, counter: Callable[[], float]) -> None:
        self._counter = counter
        self.last = counter()

    def over(self, elapsed_s: float) -> float:
        before, self.last = self.last, self._counter()
        return max(0.0, self.last - before) / elapsed_s


class CgroupMeter:
    """Reads one cgroup's usage, and the part of the time in which it waited for a CPU."""

    def __init__(self, cgroup: Cgroup, use_pressure: bool) -> None:
        self.cgroup = cgroup
        self.usage = CounterRate(cgroup.usage_s)
        has_pressure = use_pressure and cgroup.waiting_s() is not None
        self._pressure = CounterRate(lambda: cgroup.waiting_s() or 0.0) if has_pressure else None
        self._sampler = WaitingSampler()

    def waiting(self, elapsed_s: float, *, may_sample: bool = True) -> float:
        if self._pressure:
            return self._pressure.over(elapsed_s)
        return self._sampler.waiting(self.cgroup.thread_ids(), elapsed_s) if may_sample else 0.0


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
    """Measures a node's capacity: the CPUs that classes used, plus those that were idle.

    The rest went to unmanaged work, interrupts or the hypervisor. Quotas and the cpuset bound the
    result. Idle time is exact on a tickless kernel, while the busy columns of /proc/stat are only
    sampled.
    """

    def __init__(self, work: Cgroup, cpu_ids: frozenset[int], stat_path: str) -> None:
        self._idle = CounterRate(lambda: idle_s(cpu_ids, stat_path))
        self._cpu_count = len(cpu_ids)
        quota, quota_cgroup = tightest_quota(work)
        self.cpus = min(quota, float(len(cpu_ids)))
        self.is_under_quota = quota_cgroup is not None
        self._throttled = CounterRate(quota_cgroup.throttled_s) if quota_cgroup else None
        # Other work may share a quota above, such as a container's.
        self._shared_quota, shared_cgroup = tightest_quota(work.parent())
        self._shared_usage = None
        if shared_cgroup:
            with contextlib.suppress(FileNotFoundError):  # v1 hierarchies need not match.
                self._shared_usage = CounterRate(shared_cgroup.usage_s)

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
    """One thread's cumulative times, and how many threads it represents in the estimate."""

    ran_s: float
    waited_s: float
    represents: float = 1.0


class WaitingSampler:
    """Estimates the `some` figure of `cpu.pressure` from `/proc/TID/schedstat`.

    Threads that were busy stay in the sample, and fill up to half of it. The rest of the sample
    rotates through the other threads, and represents them.
    """

    def __init__(self, proc: str = "/proc") -> None:
        self._proc = proc
        self._samples: dict[int, _ThreadSample] = {}
        self._cursor = 0

    def waiting(self, thread_ids: list[int], elapsed_s: float) -> float:
        """The part of the time since the last call in which some thread waited for a CPU."""
        total, busy = 0.0, []
        fresh: dict[int, _ThreadSample] = {}
        for tid, before in self._samples.items():
            if (after := self._read(tid)) is None:
                continue
            fresh[tid] = after
            waited_s = after.waited_s - before.waited_s
            # The kernel adds waiting time only when the wait ends, so late for a starved thread.
            if after.ran_s == before.ran_s and self._is_runnable(tid):
                waited_s = elapsed_s
            total += min(1.0, waited_s / elapsed_s) * before.represents
            if waited_s > 0 or after.ran_s > before.ran_s:
                busy.append(tid)

        present = set(thread_ids)
        kept = [tid for tid in busy if tid in present][: SAMPLED_THREADS_MAX // 2]
        others = sorted(present.difference(kept))
        start = self._cursor % (len(others) or 1)
        batch = (others[start:] + others[:start])[: SAMPLED_THREADS_MAX - len(kept)]
        self._cursor = start + len(batch)
        unseen = [tid for tid in batch if tid not in self._samples]
        self._samples = {tid: fresh[tid] for tid in kept}
        for tid in batch:
            if sample := fresh.get(tid) or self._read(tid):
                sample.represents = len(others) / len(batch)
                self._samples[tid] = sample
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
