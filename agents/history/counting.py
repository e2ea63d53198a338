"""Turns a node's measurements and cgroup counters into minute and hour records.

`UsageRecorder` sums each period in memory. Every so often the service takes the sums as a
`UsageBatch`, and a disk thread stores them. `HourWriter` counts usage exactly once: it saves the
counters' values in the same transaction as the hours that they were turned into, so after a crash
the next agent continues from exactly where the hours end.
"""

from dataclasses import dataclass, field

from rackbank.agents.history.records import add_to
from rackbank.agents.work import Counters


@dataclass(frozen=True, slots=True)
class Look:
    """The kernel's cumulative CPU counters at one moment."""

    at: float
    """Wall-clock time, which is used only to choose the hour that usage belongs to."""
    uptime_s: float
    boot: str
    """The kernel's boot id."""
    counters: dict[str, Counters]


@dataclass(slots=True)
class Stretch:
    """The usage between two snapshots. An agent numbers its intervals from 1, by `serial`."""

    serial: int
    began_uptime_s: float
    end: Look
    capacity_s: float = 0.0
    used_s: dict[str, float] = field(default_factory=dict)

    def extend(self, later: "Stretch") -> None:
        self.serial, self.end = later.serial, later.end
        self.capacity_s += later.capacity_s
        add_to(self.used_s, later.used_s)


def used_between(before: dict[str, Counters], after: dict[str, Counters]) -> dict[str, float]:
    """CPU-seconds by class between two snapshots of the counters.

    A cgroup that is missing from `before` counts in full only if it was created since then. An
    older cgroup has just been given a class, and its earlier usage belongs to no class.
    """
    used_s: dict[str, float] = {}
    for source, now in after.items():
        if earlier := before.get(source):
            for inode, (name, total_s) in now.totals.items():
                if known := earlier.totals.get(inode):
                    gained_s = total_s - known[1]
                else:
                    gained_s = total_s if inode > earlier.newest else 0.0
                if gained_s > 0:
                    used_s[name] = used_s.get(name, 0.0) + gained_s
    return used_s


def is_complete(before: dict[str, Counters], after: dict[str, Counters]) -> bool:
    """Whether every counter still exists, so that no usage in between is missed."""
    return all(
        source in after and each.totals.keys() <= after[source].totals.keys()
        for source, each in before.items()
    )
