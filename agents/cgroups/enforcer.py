"""Measures and governs the work on this machine."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from rackbank.banking.measure import Measurement
from rackbank.banking.weights import Controls

WorkRecord = dict[str, object]
"""What a later start, or `dev down`, needs in order to find the work again."""

SaveWorkRecord = Callable[[WorkRecord], None]


class CpuCounters(NamedTuple):
    """The kernel's cumulative counts for one kind of work."""

    totals: dict[int, tuple[str, float]]
    """Each cgroup's class and CPU-seconds, by its inode."""
    newest: int
    """The highest inode seen. The kernel numbers cgroups in turn, so any higher was made later."""


class Enforcer(Protocol):
    cpus: float
    """What the node has when nothing unmanaged runs."""

    def measure(self) -> Measurement:
        """Since the last measurement."""

    def counters(self) -> dict[str, CpuCounters]:
        """As the last measurement read them, by kind of work."""

    def enforce(self, controls: Controls | None) -> None:
        """None gives all work the weights and quotas that it would have without rackbank."""

    def prepare(self, name: str) -> None:
        """Gives a class a place here, if it has none."""

    async def add(self, name: str, pid: int) -> None:
        """Puts a process, and whatever it starts from now on, in a prepared class."""

    async def run(self) -> None:
        """Does whatever has to go on between periods."""

    def close(self) -> None:
        """Leaves running work running, and removes what is no longer needed."""
