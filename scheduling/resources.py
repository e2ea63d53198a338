"""Amounts of CPU and memory. They are whole numbers, so that sums are exact."""

from typing import NamedTuple

MEMORY_MIN = 16 << 20
"""A lease's runner lives within its limit too."""

_new = tuple.__new__  # Half the cost of a named tuple's own, on the allocator's busiest path.


class Resources(NamedTuple):
    millicores: int
    memory: int

    def plus(self, other: "Resources") -> "Resources":
        return _new(Resources, (self[0] + other[0], self[1] + other[1]))

    def minus(self, other: "Resources") -> "Resources":
        return _new(Resources, (self[0] - other[0], self[1] - other[1]))

    def times(self, count: int) -> "Resources":
        return Resources(self.millicores * count, self.memory * count)

    def fits(self, room: "Resources") -> bool:
        return self.millicores <= room.millicores and self.memory <= room.memory

    def count_in(self, room: "Resources") -> int:
        return max(0, min(room.millicores // self.millicores, room.memory // self.memory))

    def dominant_share(self, total: "Resources") -> float:
        """The dominant share: the greater of its two parts."""
        return max(self.millicores / (total.millicores or 1), self.memory / (total.memory or 1))

    def __str__(self) -> str:
        return f"{format_cpus(self.millicores)} and {format_bytes(self.memory)}"


NO_RESOURCES = Resources(0, 0)


def millicores_of(cpus: float) -> int:
    """Rounded down, so that three thirds fit in one."""
    return int(cpus * 1000 + 1e-6)


def format_cpus(millicores: int) -> str:
    return f"{millicores / 1000:g} CPU" + ("" if millicores == 1000 else "s")


def format_bytes(count: float) -> str:
    for unit in ("", "K", "M", "G"):
        if count < 1024:
            return f"{count:.4g}{unit}"
        count /= 1024
    return f"{count:.4g}T"
