"""A node's measurement of one period: the CPU that each class used, and the CPU that it wanted.

The agent fills these records from cgroup counters, and the simulator from its model of a machine.
"""

from dataclasses import dataclass, field

IDLE_CPUS = 1e-6
"""A class that wants no more than this is idle."""
NEEDY_WAITING = 0.02
"""A class that waits for a CPU for more than this part of a period is needy."""
STARVED_WAITING = 0.25
"""A class that waits for more than this part is also starved."""


@dataclass(slots=True)
class ClassReading:
    """The CPU use of one class on one node, over one period. Amounts are CPUs."""

    usage: float
    demand: float
    """What the class would have used without competition. On a real node it is an estimate."""
    needy: bool = False
    """Whether the class would have used more CPU than it got."""
    starved: bool = False
    """Whether the class would have used much more."""
    throttled: float = 0.0
    """Seconds per second that the class's own quota held it back, summed over CPUs."""
    dead_band_ratio: float = 1.0
    """The CPUs that the written weights give the class, divided by those that the wanted weights
    would give. It is 1 unless small writes to adopted cgroups were skipped (see `dead_band`)."""
    waiting: float = field(default=0.0, compare=False)
    """The part of the period in which the class had a task waiting. Only history reads this."""
    runnable: float = 0.0
    """The mean number of the class's threads that were running or waiting for a CPU, up to the
    number of CPUs that they may run on. It is 0 where it wasn't measured."""

    @property
    def active(self) -> bool:
        return self.demand > IDLE_CPUS


@dataclass(slots=True)
class Measurement:
    """The readings of all classes on one node, over one period."""

    capacity: float
    """The CPUs that classes could really have had: the node's CPUs, less unmanaged work."""
    readings: dict[str, ClassReading]
    """By name, for every class that has a cgroup on this node, idle or not."""
    unmanaged: dict[str, float] = field(default_factory=dict)
    """The usage of work that is in no class, by name, as far as that is known."""
    released: bool = False
    """Whether `rackbank release` was run on this machine, so that the agent only observes."""


def combine_readings(one: ClassReading, other: ClassReading, capacity: float) -> ClassReading:
    """Adds the readings of two groups of processes that count as one class."""
    usage = one.usage + other.usage
    return ClassReading(
        usage,
        max(usage, min(one.demand + other.demand, capacity)),
        one.needy or other.needy,
        one.starved or other.starved,
        one.throttled + other.throttled,
        waiting=max(one.waiting, other.waiting),
        runnable=one.runnable + other.runnable,
    )


def estimate_reading(
    usage: float, waiting: float, limit: float, *, node_paused: float = 0.0, throttled: float = 0.0
) -> ClassReading:
    """Makes a reading from a class's counters.

    Demand is estimated to within a factor of about two, which is all that banking needs. `waiting`
    is the part of the period in which the class had a task waiting for a CPU. `limit` is the most
    that the class could use: the node's capacity, or a quota or cpuset that others set.
    `node_paused` is the part of the period in which a quota on the whole node stopped every class;
    the kernel counts that time as waiting, but no weight would have shortened it.
    """
    waited = max(0.0, min(waiting, 1.0) - node_paused)
    pressure = min(waited / max(1.0 - node_paused, 0.01), 0.999)
    demand = max(usage, min(limit, max(usage + waited, usage / (1.0 - pressure))))
    if usage >= 0.95 * limit:
        pressure = 0.0  # Its tasks wait only for each other, so more weight wouldn't help.
    needy, starved = pressure > NEEDY_WAITING, pressure > STARVED_WAITING
    return ClassReading(usage, demand, needy, starved, throttled, waiting=waited)
