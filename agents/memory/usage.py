"""Reads how much memory a cgroup uses, and how much of that it can give up.

Files in tmpfs, shared memory and locked pages are on none of the kernel's lists of file pages, so
they count as held. See the kernel's `admin-guide/cgroup-v2` and `admin-guide/cgroup-v1/memory`.
"""

import contextlib
from collections import Counter
from typing import NamedTuple

from rackbank.agents.cgroups.cgroup import Cgroup, read, write

RECLAIM_BYTES_MAX = 1 << 30
"""The most cache that one step drops, so that a new login doesn't wait long for its limit."""
_SLACK_BYTES = 16 << 20


class MemoryReading(NamedTuple):
    """A cgroup's memory, in bytes. `MemoryUse` explains `held` and `needed`."""

    usage: int = 0
    """All that it has in memory, caches included."""
    held: int = 0
    needed: int = 0


def counters_in(file: str) -> Counter[str]:
    """The contents of a file whose lines each have a name and a number."""
    words = read(file).split()
    return Counter(dict(zip(words[::2], map(int, words[1::2]), strict=True)))


def read_usage(cgroup: Cgroup) -> int:
    name = "memory.current" if cgroup.version == 2 else "memory.usage_in_bytes"
    return int(read(f"{cgroup.cpu}/{name}"))


def read_memory(cgroup: Cgroup) -> MemoryReading:
    stat, usage = counters_in(f"{cgroup.cpu}/memory.stat"), read_usage(cgroup)
    if cgroup.version == 1:
        # v1 doesn't say how much of the kernel's memory is cache, so it is needed but not held.
        lists = "total_active_anon", "total_inactive_anon", "total_unevictable", "total_swap"
        held = sum(stat[name] for name in lists)
        cache = stat["total_active_file"] + stat["total_inactive_file"]
        unwritten = stat["total_dirty"] + stat["total_writeback"]
        needed = max(held, usage - cache + stat["total_swap"]) + unwritten
        return MemoryReading(usage, held, needed)
    cache = stat["active_file"] + stat["inactive_file"] + stat["slab_reclaimable"]
    # The statistics lag a little, so neither way of counting is trusted alone.
    held = max(usage - cache, stat["anon"] + stat["shmem"])
    with contextlib.suppress(FileNotFoundError):  # Swap may not be accounted.
        held += max(0, int(read(f"{cgroup.cpu}/memory.swap.current")) - stat["swapcached"])
    return MemoryReading(usage, held, held + stat["file_dirty"] + stat["file_writeback"])


def make_room(cgroup: Cgroup, limit: int) -> int:
    """Drops cache towards a limit. Returns the nearest limit that is safe to set now.

    A limit below present use makes v2 kill if the cache won't go, and keeps systemd busy while it
    goes. So it goes first, on kernels that allow that. v1 refuses such a limit instead.
    """
    if (usage := read_usage(cgroup)) <= limit:
        return limit
    step = max(limit, (usage - RECLAIM_BYTES_MAX) >> 20 << 20)
    try:
        if cgroup.version == 2:
            write(f"{cgroup.cpu}/memory.reclaim", usage - step)
    except FileNotFoundError:  # It came with Linux 5.19.
        pass
    except BlockingIOError:  # Less would go than was asked.
        if (usage := read_usage(cgroup)) > step:
            return (usage + _SLACK_BYTES) >> 20 << 20
    return step
