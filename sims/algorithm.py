"""The interface between the simulator and a CPU-sharing algorithm: rackbank's, or a baseline.

The command line imports this module at start-up, so it must stay light.
"""

from dataclasses import dataclass
from typing import Protocol

ALGORITHMS = ("banking", "static", "stride", "reserves", "reserves-tree-1", "reserves-tree-2")


@dataclass(frozen=True, slots=True)
class ManagerChange:
    """A record that a member became the manager of a domain, at the simulated time `t`."""

    t: float
    domain: str
    member: str
    term: int


class Algorithm(Protocol):
    """A CPU-sharing algorithm, run by one agent on each simulated host. Hosts go by name."""

    manager_changes: list[ManagerChange]

    def start(self, name: str) -> None: ...

    def kill(self, name: str) -> None:
        """Ends the agent. Its machine's work runs on under the last weights."""

    def stop(self, name: str) -> None:
        """Like `kill`, but the agent may first announce that it is leaving."""

    def wipe(self, name: str) -> None:
        """Like `kill`, and the agent also loses all that it had stored."""

    def pause(self, name: str, seconds: float) -> None: ...

    def work_arrived(self, name: str, service_class: str) -> None:
        """Tells the agent that a class is new on its host, and has no weight yet."""

    def managers_of(self, domain: str) -> list[str]:
        """The hosts that manage the domain now. During a partition there may be several."""
