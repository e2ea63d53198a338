"""Reads a sample of a cgroup's threads from /proc, at a bounded cost.

`banking/demand.py` turns the sample into a demand. See the kernel's `scheduler/sched-stats`.
"""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.banking.demand import ThreadSample, ThreadUse
from rackbank.banking.measure import NEEDY_WAITING

SAMPLE_SIZE = 32
"""The threads of one cgroup that are followed through a period. One costs about 40 µs to read."""
SEARCH_SAMPLE_SIZE = 256
"""The same, while a cgroup's busy threads are still to be found."""
SAMPLE_SIZE_MIN = 4
"""If the budget leaves less than this for each cgroup, they take turns."""
NODE_THREADS_PER_CPU = 16
NODE_THREADS_RANGE = 128, 512
"""The threads that a whole node follows through a period, by its CPUs and within these bounds."""
LISTED_CGROUPS_PER_THREAD = 2
"""For each thread that a sample may have, this many of the cgroups beneath are listed again."""


class SamplingBudget:
    """Divides the threads that a node may read in a period among the cgroups that ask."""

    def __init__(self) -> None:
        self._period = self._askers = self._asked = 0
        self._total = self._left = NODE_THREADS_RANGE[0]

    def start_period(self, cpu_count: int) -> None:
        least, most = NODE_THREADS_RANGE
        self._total = self._left = min(max(least, NODE_THREADS_PER_CPU * cpu_count), most)
        self._period, self._askers, self._asked = self._period + 1, self._asked, 0

    def take(self, wanted: int) -> int:
        """How many threads the caller may follow now. It is 0 if this isn't the caller's turn."""
        self._asked += 1
        turns = math.ceil(self._askers * SAMPLE_SIZE_MIN / self._total) or 1
        if (self._asked + self._period) % turns or self._left < SAMPLE_SIZE_MIN:
            return 0
        part = max(SAMPLE_SIZE_MIN, self._total // max(self._askers, 1))
        granted = min(wanted, part, self._left)
        self._left -= granted
        return granted

    def give_back(self, unused: int) -> None:
        self._left += unused


class _ThreadCounters(NamedTuple):
    """One thread's cumulative counts, and whether it is running or waiting for a CPU now."""

    ran_s: float
    waited_s: float | None
    """None on a kernel that doesn't count it."""
    sleeps: int
    is_runnable: bool

    def since(self, before: "_ThreadCounters", elapsed_s: float) -> ThreadUse:
        ran = min(1.0, max(0.0, self.ran_s - before.ran_s) / elapsed_s)
        waited = max(0.0, (self.waited_s or 0.0) - (before.waited_s or 0.0)) / elapsed_s
        never_slept = before.is_runnable and self.is_runnable and self.sleeps == before.sleeps
        # The kernel books a wait only when it ends, which is late for a starved thread. But one
        # that mostly ran and hardly waited lost the rest to interrupts or a hypervisor.
        if never_slept and (self.waited_s is None or waited > NEEDY_WAITING or ran < 0.5):
            waited = 1.0
        return ThreadUse(ran, min(waited, 1.0 - ran))


class ThreadSampler:
    """Follows some of a cgroup's threads from each call of `sample` to the next.

    The busiest stay in the sample, and fill up to half of it. The rest of it rotates through the
    other threads.
    """

    def __init__(self, cgroup: Cgroup, proc: str = "/proc") -> None:
        self._cgroup, self._proc = cgroup, proc
        self._listed: dict[str, list[int]] = {}
        """The threads of each cgroup, as it was last listed."""
        self._walk: Iterator[tuple[str, list[int]]] = cgroup.threads_by_cgroup()
        self._walked: set[str] = set()
        self._is_all_listed = False
        self._present: set[int] = set()
        self._busiest: dict[int, _ThreadCounters] = {}
        self._others: dict[int, _ThreadCounters] = {}
        self._unread = 0.0
        self._has_all_busy = False
        self._last_in_turn = 0
        self._queue: float | None = None

    @property
    def size(self) -> int:
        """How much of the budget the last sample took."""
        return max(len(self._busiest) + len(self._others), len(self._listed) // 2, 1)

    def sample(self, size: int, elapsed_s: float) -> ThreadSample:
        """What the threads did in the `elapsed_s` since the last call. Chooses the next `size`."""
        fresh: dict[int, _ThreadCounters] = {}
        uses: dict[int, ThreadUse] = {}
        for tid, before in (self._busiest | self._others).items():
            if after := self._read(tid):
                fresh[tid], uses[tid] = after, after.since(before, elapsed_s)
        busiest = [tid for tid in self._busiest if tid in uses]
        others = [tid for tid in self._others if tid in uses]
        queue: float = sum(fresh[tid].is_runnable for tid in busiest)
        unread = self._unread
        queue += _scaled(sum(fresh[t].is_runnable for t in others), len(others), unread)

        known, self._present = self._present, self._list(size * LISTED_CGROUPS_PER_THREAD)
        new = list(self._present - known)
        looked_at = new[:: math.ceil(len(new) / size) or 1]
        read = {tid: counters for tid in looked_at if (counters := self._read(tid))}
        # A thread that has exited since it was listed must have been running.
        found = sum(tid not in read or read[tid].is_runnable for tid in looked_at)
        queue += _scaled(found, len(looked_at), len(new) - len(looked_at))

        self._choose(size, fresh | read, uses)
        if self._queue is None:
            unread, self._queue = self._unread, queue
        queue_before, self._queue = self._queue, queue
        by_kind = [uses[tid] for tid in busiest], [uses[tid] for tid in others]
        return ThreadSample(*by_kind, unread, queue, queue_before)

    def allowed_cpus(self, cpu_ids: frozenset[int]) -> int:
        """How many of the node's CPUs a cpuset or an affinity leaves to the threads."""
        # An idle thread's CPUs are of no use to the busy ones.
        return _allowed_cpus(list(self._busiest if self._has_all_busy else self._present), cpu_ids)

    def _list(self, cgroups_max: int) -> set[int]:
        """Lists the next few cgroups again, and returns the threads of all."""
        listed = dict(itertools.islice(self._walk, cgroups_max))
        self._listed |= listed
        self._walked.update(listed)
        if len(listed) < cgroups_max:
            self._listed = {folder: self._listed[folder] for folder in self._walked}
            self._walk, self._walked = self._cgroup.threads_by_cgroup(), set()
            self._is_all_listed = True
        return set().union(*self._listed.values())

    def _choose(
        self, size: int, fresh: dict[int, _ThreadCounters], uses: dict[int, ThreadUse]
    ) -> None:
        load = {t: sum(uses.get(t, ())) + each.is_runnable for t, each in fresh.items()}
        busy = sorted((t for t in self._present & load.keys() if load[t]), key=lambda t: -load[t])
        self._busiest = {tid: fresh[tid] for tid in busy[: size // 2]}
        rest = sorted(self._present.difference(self._busiest))
        later = [tid for tid in rest if tid > self._last_in_turn]
        batch = (later + rest[: len(rest) - len(later)])[: size - len(self._busiest)]
        self._last_in_turn = batch[-1] if batch else 0
        self._others = {t: each for t in batch if (each := fresh.get(t) or self._read(t))}
        self._unread = len(rest) - len(batch) if self._is_all_listed else math.inf
        self._has_all_busy = not self._unread and 0 < len(busy) <= size // 2

    def _read(self, tid: int) -> _ThreadCounters | None:
        """Returns None if the thread has exited."""
        folder = f"{self._proc}/{tid}/task/{tid}"
        try:
            status = _read_bytes(f"{folder}/status")
            sleeps = int(status.rpartition(b"\nvoluntary_ctxt_switches:")[2].split(None, 1)[0])
            is_runnable = b"\nState:\tR" in status
            with contextlib.suppress(FileNotFoundError):
                ran_ns, waited_ns, turns = map(int, _read_bytes(f"{folder}/schedstat").split())
                if turns:  # Some kernels show zeros unless their statistics are switched on.
                    return _ThreadCounters(ran_ns / 1e9, waited_ns / 1e9, sleeps, is_runnable)
            user, system = _read_bytes(f"{folder}/stat").rpartition(b") ")[2].split()[11:13]
        except (OSError, ValueError, IndexError):
            return None
        ran_s = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
        return _ThreadCounters(ran_s, None, sleeps, is_runnable)


def _read_bytes(path: str) -> bytes:
    """Bytes, since a thread's name need not be UTF-8."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 65536)
    finally:
        os.close(descriptor)


def _scaled(found: int, read: int, unread: float) -> float:
    """Extrapolates a count from the sample to all threads. The first hit may be chance."""
    return found + max(0, found - 1) * unread / read if found and unread < math.inf else found


def _allowed_cpus(thread_ids: Sequence[int], cpu_ids: frozenset[int]) -> int:
    masks = set()
    for tid in thread_ids[:: len(thread_ids) // SAMPLE_SIZE + 1]:
        with contextlib.suppress(OSError):
            masks.add(mask := cpu_ids.intersection(os.sched_getaffinity(tid)))
            if mask == cpu_ids:
                break
    if len(thread_ids) >= SAMPLE_SIZE and len(masks) > 1:
        return len(cpu_ids)  # Threads that are pinned one by one may cover more than the sample.
    return len(frozenset().union(*masks)) or len(cpu_ids)
