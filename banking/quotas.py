"""A node's part in enforcing `max`: what it claims of a class's cap, and the quota that it sets.

A cap is divided among nodes in proportion to their claims, which are a little above their usage.
That alone would leave a capped class wherever it began, even on the one node that another class
depends on. So each node has a *cost*, which says how much other classes want its CPU. Where a class
is throttled, its claim moves from nodes that cost more than the class's mean to nodes that cost
less. The moves sum to zero.
"""

from collections.abc import Mapping

from rackbank.banking.measure import IDLE_CPUS, ClassReading, Measurement
from rackbank.banking.reports import Allocation, QuotaClaim, QuotaGrant
from rackbank.banking.tickets import ask_for
from rackbank.banking.water_filling import clamp

CLAIM_MARGIN = 0.05
"""The part of its usage by which every claim exceeds that usage. A fixed margin would even out the
nodes, and undo the moves."""
HEADROOM = 0.005
"""The further part of a node that a class claims where it isn't throttled."""
THROTTLED_HEADROOM = 0.002
"""The further part of a node that a throttled class claims, so that a claim can grow from zero."""
MOVABLE_MIN = 0.03
"""The part of a node that always counts as movable. Without it, the end of a move would be slow."""
MOVE_GAIN = 1.25
"""A higher gain moves a cap sooner, and oscillates when grants are late."""
PAYBACK = 0.7
"""The part of a period's overrun that is taken off the quota."""


class QuotaController:
    """Computes one node's claims and quotas for the classes that are under a `max`."""

    __slots__ = ("_cost", "_cpus_at_cost", "_granted", "_overrun")

    def __init__(self) -> None:
        self._granted: Mapping[str, QuotaGrant] = {}
        self._overrun: dict[str, float] = {}
        self._cost = 0.0
        """How much others want this node's CPU: 0 if it is idle, ½ if they are at their budgets."""
        self._cpus_at_cost = 0.0
        """The CPUs to which that cost applies, which limit how much of a claim may move."""

    def observe(self, measurement: Measurement) -> None:
        """Tracks how far each class overran its quota, which the kernel refills at every write."""
        before = self._overrun
        self._overrun = {
            name: clamp(before.get(name, 0.0) + PAYBACK * (reading.usage - cpus), 0, cpus / 2)
            for name, (cpus, _) in self._granted.items()
            if (reading := measurement.readings.get(name))
        }

    def apply_grant(self, allocation: Allocation, answered: Measurement, *, banking: bool) -> None:
        """Takes a grant's quotas, and updates this node's cost from the grant's tickets."""
        self._granted = allocation.quotas
        self._cost, self._cpus_at_cost = 0.0, answered.capacity * banking
        if allocation.quotas and banking:
            # The needy class with the most tickets for its ask would get any CPU that is freed.
            competitors = [
                (tickets / (tickets + ask_for(each.usage, True, answered.capacity)), each.usage)
                for name, each in answered.readings.items()
                if each.needy and not each.throttled and (tickets := allocation.tickets.get(name))
            ]
            # Without a needy class, only idle CPU is free: taking more would make a class needy.
            idle = answered.capacity - sum(each.usage for each in answered.readings.values())
            self._cost, self._cpus_at_cost = max(competitors, default=(0.0, max(idle, IDLE_CPUS)))

    def claim(
        self, name: str, reading: ClassReading, capacity: float, node_min_cpus: float
    ) -> QuotaClaim:
        """A class's claim. `node_min_cpus` is its `node_min` here, which never moves away."""
        if not reading.throttled:
            # A trace is always movable, so that the mean cost is defined from the start.
            movable = capacity * 1e-5
            claim = (1 + CLAIM_MARGIN) * reading.usage + HEADROOM * capacity
        else:
            spare = max(0.0, reading.usage - node_min_cpus)
            movable = min(spare, self._cpus_at_cost) + MOVABLE_MIN * capacity
            if self._cpus_at_cost and name in self._granted:
                _, mean_cost = self._granted[name]
                spare = max(0.0, spare + MOVE_GAIN * (mean_cost - self._cost) * movable)
            claim = (1 + CLAIM_MARGIN) * (node_min_cpus + spare) + THROTTLED_HEADROOM * capacity
        return min(reading.demand, claim), reading.throttled, movable, movable * self._cost

    def quota(self, name: str, reading: ClassReading) -> float:
        """The CPUs that the class may use here: its grant, less its recent overruns."""
        if name not in self._granted:
            return reading.usage  # Until a new `max` has been divided, its class is held as it is.
        cpus = self._granted[name][0]
        return max(cpus / 2, cpus - self._overrun.get(name, 0.0))
