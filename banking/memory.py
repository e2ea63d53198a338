"""Decides the memory limit of each cgroup on a node, from its classes' `node_memory_max`.

A class may be several cgroups, such as a login and the work that `exec` started, or all the logins
of a lab. The kernel can't limit their sum, so each may have what the others leave. Memory can't be
taken back, so no limit is put below what a cgroup needs. It tightens as the cgroup shrinks.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rackbank.policy.classes import Policy

MIB = 1 << 20
RESERVE_PARTS = 16
"""Whatever others hold, a cgroup may have one such part of a limit, or an equal part if that is
less. So a user's shell survives in a lab that is full."""
RESERVE_BYTES_MAX = 128 * MIB
"""The reserve is for a shell. A larger one would let work that is spread out exceed its limit."""
HEADROOM_PART, HEADROOM_BYTES_MIN = 1 / 8, 16 * MIB
"""The room that is left above a cgroup that is over, so that it survives its usual swings."""
DEAD_BAND_PART = 1 / 8
"""A limit is left as it is while it is off by less than this part of the cgroup's room."""


@dataclass(frozen=True, slots=True)
class MemoryLimit:
    """One class's `node_memory_max` on this node, in bytes."""

    service_class: str
    size: int


@dataclass(frozen=True, slots=True)
class MemoryUse:
    """What is known of one cgroup's memory, in bytes."""

    limits: tuple[MemoryLimit, ...]
    """Those of its class and of the classes above, the nearest first."""
    held: int
    """What counts against them: all but the caches that the kernel can drop. Swap counts."""
    needed: int
    """What it can't give up at once: `held`, and pages that are yet to be written to disk."""
    in_force: int | None = None
    """The limit that rackbank has set, if any."""
    original: int | None = None
    """The limit that it would have without rackbank, if any."""


@dataclass(frozen=True, slots=True)
class PlannedLimit:
    """The limit that one cgroup should have, and why."""

    size: int | None
    """None leaves the cgroup to its original limit, which is lower."""
    cause: MemoryLimit
    """The limit that leaves it the least."""


def memory_limits(
    policy: Policy, name: str, node_bytes: int, page_bytes: int = 4096
) -> tuple[MemoryLimit, ...]:
    """The limits on a class's work, the nearest first, in whole pages as the kernel keeps them."""
    return tuple(
        MemoryLimit(each.name, each.node_memory_max.size(node_bytes) // page_bytes * page_bytes)
        for each in policy.lineage(name)
        if each.node_memory_max
    )


def held_by_class(uses: Sequence[MemoryUse]) -> Counter[MemoryLimit]:
    """What counts against each limit."""
    held = Counter[MemoryLimit]()
    for use in uses:
        for limit in use.limits:
            held[limit] += use.held
    return held


def plan_limits(uses: Sequence[MemoryUse]) -> list[PlannedLimit]:
    """The limit for each cgroup. `uses` must have every cgroup that shares a limit with one."""
    held, counts = held_by_class(uses), Counter(limit for use in uses for limit in use.limits)

    def left_for(use: MemoryUse, limit: MemoryLimit) -> int:
        reserve = min(limit.size // max(RESERVE_PARTS, counts[limit]), RESERVE_BYTES_MAX)
        others = (held[limit] - use.held) // MIB * MIB
        return max(limit.size - others, _rounded_up(reserve))

    planned = []
    for use in uses:
        left = [left_for(use, limit) for limit in use.limits]
        size = _outside_dead_band(use, _without_killing(use, min(left)))
        is_needless = use.original is not None and use.original <= size
        planned.append(
            PlannedLimit(None if is_needless else size, use.limits[left.index(min(left))])
        )
    return planned


def _without_killing(use: MemoryUse, target: int) -> int:
    """Headroom never raises a limit, or a process that grows slowly would never reach it."""
    headroom = max(HEADROOM_PART * use.needed, HEADROOM_BYTES_MIN)
    if use.needed + headroom / 4 <= target:
        return target
    safe = _rounded_up(use.needed + headroom)
    return max(target, min(safe, use.in_force or safe))


def _outside_dead_band(use: MemoryUse, size: int) -> int:
    """A class's whole limit is always set exactly."""
    whole = min(limit.size for limit in use.limits)
    if use.in_force is None or size == whole or use.in_force > whole > size:
        return size
    is_close = abs(size - use.in_force) <= max(DEAD_BAND_PART * (size - use.needed), MIB)
    return use.in_force if is_close else size


def _rounded_up(size: float) -> int:
    return max(1, math.ceil(size / MIB)) * MIB
