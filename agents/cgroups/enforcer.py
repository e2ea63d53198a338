"""The interface through which the daemon measures CPU use and applies weights and quotas."""

from typing import Protocol

from rackbank.agents.cgroups.counters import CpuCounters
from rackbank.banking.measure import Measurement
from rackbank.banking.weights import Controls

WorkRecord = dict[str, object]
"""Where an enforcer's work runs. It is stored, so that the next agent or `dev down` finds it."""


class Enforcer(Protocol):
    """Measures each class's CPU use on this node, and applies the node's weights and quotas.

    The implementations are `CgroupEnforcer`, `AdoptingEnforcer` and `SignalEnforcer`.
    """

    cpus: float
    """The node's capacity when no unmanaged work runs."""

    def measure(self) -> Measurement:
        """Measures the time since the last call."""

    def counters(self) -> dict[str, CpuCounters]:
        """The counters that the last measurement read, by kind of work."""

    def classes_by_pid(self) -> dict[int, tuple[str, bool]]:
        """Each process's class, and whether `exec` or a job put it there. Call it in a thread."""

    def enforce(self, controls: Controls | None) -> None:
        """Applies weights and quotas. None gives all work what it would have without rackbank."""

    def prepare(self, name: str) -> None:
        """Makes a class ready to take processes, as by creating its cgroup."""

    async def add(self, name: str, pid: int) -> None:
        """Puts a process, and whatever it starts from now on, in a prepared class."""

    async def run(self) -> None:
        """Does the background work between periods, until it is cancelled."""

    def close(self) -> None:
        """Leaves running work running, and removes what is no longer needed."""
