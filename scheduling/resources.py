"""Amounts of CPU and memory. They are whole numbers, so that sums are exact."""

from typing import NamedTuple

MEMORY_MIN = 16 << 20
"""A lease's runner lives within its limit too."""

_new = tuple.__new__  # Half the cost of a named tuple's own, on the allocator's busiest path.


class Size(NamedTuple):
    millicores: int
    memory: int

    def plus(self, other: "Size") -> "Size":
        return _new(Size, (self[0] + other[0], self[1] + other[1]))

    def minus(self, other: "Size") -> "Size":
        return _new(Size, (self[0] - other[0], self[1] - other[1]))

    def times(self, count: int) -> "Size":
        return Size(self.millicores * count, self.memory * count)

    def fits(self, room: "Size") -> bool:
        return self.millicores <= room.millicores and self.memory <= room.memory

    def times_in(self, room: "Size") -> int:
        return max(0, min(room.millicores // self.millicores, room.memory // self.memory))

    def share_of(self, total: "Size") -> float:
        """The dominant share: the greater of its two parts."""
        return max(self.millicores / (total.millicores or 1), self.memory / (total.memory or 1))

    def __str__(self) -> str:
        return f"{cpus_in_words(self.millicores)} and {bytes_in_words(self.memory)}"


NOTHING = Size(0, 0)


def millicores_of(cpus: float) -> int:
    """Rounded down, so that three thirds fit in one."""
    return int(cpus * 1000 + 1e-6)


def cpus_in_words(millicores: int) -> str:
    return f"{millicores / 1000:g} CPU" + ("" if millicores == 1000 else "s")


def bytes_in_words(count: float) -> str:
    for unit in ("", "K", "M", "G"):
        if count < 1024:
            return f"{count:.4g}{unit}"
        count /= 1024
    return f"{count:.4g}T"
