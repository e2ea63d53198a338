"""A node's measurement of one period: the CPU that each class used, and the CPU that it wanted.

The agent fills these records from cgroup counters, and the simulator from its model of a machine.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

IDLE_CPUS = 1e-6
"""A class that wants no more than this is idle."""
NEEDY_WAITING = 0.02
"""A class that lacks more than this part of the CPU that it wants is needy."""
STARVED_WAITING = 0.25
"""A class that lacks more than this part is also starved."""
ALWAYS_RUNNABLE = 0.95
"""Work that runs or waits for this part of the time counts as never sleeping."""
AT_LIMIT = 0.95
"""Work that uses this part of a quota has all that the quota gives."""
COMPETITION_PART_MIN = 0.001
"""Other classes that use less than this part of a node leave nothing to compete for."""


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
    number of CPUs that they may run on. For a class that didn't wait, it equals the usage."""
    by_rule: tuple[float, float] | None = None
    """For a class among adopted cgroups: the CPUs that the weights in force would give it if they
    were per cgroup, and if they were per thread (see `kernel_rule`)."""
    requested: float = 0.0
    """The CPUs that the class's pods request, up to their demand. No policy gives them less."""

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
    cpus: float = 0.0
    """What the node has when no unmanaged work runs, which can change. 0 if that isn't known."""
    is_quota: bool = False
    """Whether only a cgroup quota limits the node to `cpus` (see `node_quota`)."""
    found_weights: dict[str, float] = field(default_factory=dict, compare=False)
    """In an agent's first measurement: the classes' weights in the kernel, on any scale."""
    was_per_thread: bool = False
    """Whether the weights that were last enforced here had been divided by threads."""
    own_cores: dict[str, float] = field(default_factory=dict)
    """By class, the usage of Slurm jobs that have cores to themselves."""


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
        requested=one.requested + other.requested,
    )


class CpuRates(NamedTuple):
    """The raw CPU figures of some work, not yet limited by the node's size or others' quotas."""

    usage: float
    demand: float
    runnable: float
    waiting: float = 0.0
    throttled: float = 0.0


class NodeUse(NamedTuple):
    """How a whole node's CPUs were used over one period."""

    capacity: float
    used: float
    """By all classes."""
    busy: float = math.inf
    """By anything, unmanaged work included."""
    paused: float = 0.0
    """The part of the period in which a quota on the whole node stopped every class."""


def wanted_cpus(ran: float, waited: float, node_paused: float = 0.0) -> float:
    """The CPUs that work would use if it didn't wait, given the part of the time that it waited.

    `node_paused` is as in `NodeUse`. The kernel counts that time as waiting, but no weight would
    have shortened it.
    """
    available = max(1.0 - node_paused, 0.01)
    waited = min(max(0.0, waited - node_paused), available)
    stretched = ran * available / max(available - waited, 0.001)
    return max(stretched, ran + waited) if ran + waited > ALWAYS_RUNNABLE * available else stretched


def reading_of(rates: CpuRates, node: NodeUse, limit: float = math.inf) -> ClassReading:
    """A class's reading. `limit` is a quota that others have set on it."""
    usage, wanted = rates.usage, min(rates.demand, limit)
    most = node.capacity
    if not rates.throttled:
        # Threads that wait for each other aren't short of CPU. Only other work can have kept the
        # class waiting, and only for as long as that work ran.
        others = max(0.0, node.busy - usage)
        most = min(most, usage + others)
        if others + node.paused < 1:
            most = min(most, wanted_cpus(usage, others + node.paused, node.paused))
    demand = max(usage, min(wanted, most))
    # A class that has nearly all of a node is still short of the little that the others have.
    has_competition = node.used - usage > COMPETITION_PART_MIN * node.capacity
    has_room = usage < AT_LIMIT * limit and (usage < AT_LIMIT * most or has_competition)
    needy = has_room and usage < min(demand, (1 - NEEDY_WAITING) * wanted)
    starved = needy and usage < (1 - STARVED_WAITING) * demand
    reading = ClassReading(usage, demand, needy, starved, rates.throttled, waiting=rates.waiting)
    reading.runnable = rates.runnable
    return reading
