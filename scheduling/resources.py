"""Amounts of CPU and memory. They are whole numbers, so that sums are exact."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

MEMORY_MIN = 16 << 20
"""The smallest lease, in bytes. The lease's runner process has to fit in it too."""

_new = tuple.__new__  # Half the cost of a named tuple's own, on the allocator's busiest path.


class Resources(NamedTuple):
    """An amount of CPU, in thousandths of a CPU, and of memory, in bytes."""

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
        """How many times this amount fits in `room`."""
        return max(0, min(room.millicores // self.millicores, room.memory // self.memory))

    def dominant_share(self, total: "Resources") -> float:
        """The greater of this amount's fractions of the total CPU and of the total memory."""
        return max(self.millicores / (total.millicores or 1), self.memory / (total.memory or 1))

    def __str__(self) -> str:
        return f"{format_cpus(self.millicores)} and {format_bytes(self.memory)}"


NO_RESOURCES = Resources(0, 0)


class ResourceCounter(dict[str, Resources]):
    """Running totals of resources by name. As in a `Counter`, a missing name counts as zero."""

    def __missing__(self, name: str) -> Resources:
        return NO_RESOURCES

    def add(self, name: str, amount: Resources) -> None:
        self[name] = self[name].plus(amount)


def total_of(amounts: Iterable[Resources]) -> Resources:
    return reduce(Resources.plus, amounts, NO_RESOURCES)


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
