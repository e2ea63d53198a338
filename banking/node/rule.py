"""A node's rule: readings become a report, and a grant's tickets become weights and quotas.

Weights are parts of the node until `scale_weights` makes integers of them. Four things stand
between tickets and weights: the stretch, which hastens settling; floors, which keep each class a
part of the node; shelter, which protects a light service's latency; and the trim, which corrects
a kernel that doesn't follow weights exactly.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rackbank.banking.budgets import NodeShare
from rackbank.banking.levels import clip, level_reaching
from rackbank.banking.manager import Allotment
from rackbank.banking.node.corrections import Stretch, Trim
from rackbank.banking.node.measuring import IDLE_CPUS, Measurement, Reading
from rackbank.banking.policy.tree import Policy

LIGHT_USE = 0.05
"""A class that uses less than this part of a node, and isn't starved, keeps its whole fraction."""
WITHIN = 0.95
"""A class gains a latency boost only below this part of its `node_min`. Closer to the `node_min`,
it may be a busy class that the others are holding down."""
SHELTER_MAX = 8.0
"""The largest boosted weight, in nodes. Weights are scaled to the largest, so a larger one would
make the others coarser."""
ORPHAN_PART = 0.01
"""The weight of work that no class of the policy inherits."""
EASING = 0.2
"""The part of the way to plain weights that a node goes in each period without a manager."""
LEAST_QUOTA_CPUS = 0.01
"""The kernel allows no less than 1 ms in its period of 100 ms."""
DEAD_BAND = 0.005
"""A smaller relative change of a weight or quota isn't worth a write."""


@dataclass(slots=True)
class Controls:
    """The weights and quotas that a node is to enforce, by class."""

    weights: dict[str, float]
    """Parts of the node, from 0 to 1."""
    quotas: dict[str, float]
    """CPUs. 0 stands for the least that the kernel allows. A class without an entry is uncapped."""


class WeightRule:
    """Computes one node's weights from its tickets. `NodeController` owns one."""

    __slots__ = ("_boosted", "_integral", "_intended", "_momentum", "_policy", "_when_needy")

    def __init__(self) -> None:
        self._intended: dict[str, float] = {}
        """Weights before the integral correction. A class without one has its plain weight."""
        self._when_needy: dict[str, float] = {}
        """The weight that each class had when it was last needy."""
        self._policy: Policy | None = None
        """The policy under which `_when_needy` was recorded."""
        self._boosted: dict[str, tuple[int, float]] = {}
        """For each class with a latency boost: the rounds that it has had it, and mean usage."""
        self._momentum, self._integral = Stretch(), Trim()

    def observe(self, measurement: Measurement) -> None:
        """Updates the integral correction from how the kernel followed the weights in force."""
        capacity = measurement.capacity
        # A throttled class gets what its quota says, and a light one what it wants.
        due = {
            name: min(self._intended[name] * reading.skew * capacity, reading.demand)
            for name, reading in measurement.readings.items()
            if reading.needy
            and name in self._intended
            and not (reading.throttled or name in self._boosted or _is_light(reading, capacity))
        }
        self._integral.update(due, measurement.readings)

    def steer(
        self,
        policy: Policy,
        shares: Mapping[str, NodeShare],
        allocation: Allotment,
        answered: Measurement,
    ) -> None:
        """Sets the weights from a grant. `answered` is the measurement that the grant answers."""
        capacity = max(answered.capacity, IDLE_CPUS)
        readings = {name: each for name, each in answered.readings.items() if name in shares}
        tickets = self._momentum.apply(allocation.tickets, answered.readings)
        bids = [
            (
                tickets[name],
                capacity * _floor(shares[name], reading, capacity),
                # What a quota denies to one class is there for the others.
                min(reading.demand, allocation.quotas.get(name, (reading.demand,))[0]),
            )
            for name, reading in readings.items()
        ]
        level = level_reaching(capacity, bids)
        if level is None:
            level = capacity / (sum(tickets.values()) or 1.0)

        contended = any(reading.needy for reading in readings.values())
        if policy is not self._policy:
            self._policy, self._when_needy = policy, {}
        self._when_needy = {n: weight for n, weight in self._when_needy.items() if n in readings}
        self._intended = {}
        for (name, reading), (held, floor, _) in zip(readings.items(), bids, strict=True):
            weight = clip(level * held, floor, capacity) / capacity
            if reading.needy:
                self._when_needy[name] = weight
            elif name in self._when_needy and not (contended and reading.active):
                # The weight has no effect until the class's load returns. Keeping it lets the
                # next burst start where the last one ended.
                weight = max(self._when_needy[name], floor / capacity)
            self._intended[name] = weight
        self._boost_latency(shares, readings, capacity)

    def stay_plain(self) -> None:
        """Returns to plain weights at once."""
        self._intended.clear()
        self._when_needy.clear()
        self._integral.factors.clear()

    def ease(self, shares: Mapping[str, NodeShare], latest: Measurement) -> None:
        """Takes one period's step towards plain weights."""
        self._integral.update({}, latest.readings)
        self._intended = {
            name: weight + EASING * (shares[name].fraction - weight)
            for name, weight in self._intended.items()
            if name in shares
        }

    def weights(self, shares: Mapping[str, NodeShare], names: Iterable[str]) -> dict[str, float]:
        """The weights of the named classes, from 0 to 1."""
        weights = {}
        for name in names:
            if name not in shares:
                weights[name] = ORPHAN_PART
            elif name in self._intended:
                weights[name] = self._intended[name] * self._integral.factors.get(name, 1.0)
            else:
                weights[name] = shares[name].fraction
        if (largest := max(weights.values(), default=0.0)) > 1:
            weights = {name: weight / largest for name, weight in weights.items()}
        return weights

    def _boost_latency(
        self, shares: Mapping[str, NodeShare], readings: Mapping[str, Reading], capacity: float
    ) -> None:
        """Raises a class within its `node_min` to its plain-weight ratio with the busy classes.

        A floor protects a class's throughput, but a server at 80% of its floor queues badly. More
        weight costs the others nothing while the class wants so little, and the boost ends soon
        after it wants more.
        """
        boosted, busy = {}, []
        for name, reading in readings.items():
            rounds, mean = self._boosted.get(name, (0, reading.usage))
            # Requests come at random, so one period over the line must not end the boost.
            mean = (mean + reading.usage) / 2
            limit = shares[name].node_min * capacity * (1.0 if rounds else WITHIN)
            if not reading.active:
                if rounds > 1:  # One such round may be only the tail of a burst.
                    boosted[name] = rounds, mean
            elif not reading.starved and mean < limit:
                boosted[name] = rounds + 1, mean
            else:
                busy.append(name)
        self._boosted = boosted
        if boosted and (plain := sum([shares[name].fraction for name in busy])):
            scale = sum([self._intended[name] for name in busy]) / plain
            for name in boosted:
                boost = min(scale * shares[name].fraction, SHELTER_MAX)
                self._intended[name] = max(self._intended[name], boost)


def scale_weights(weights: Mapping[str, float], lowest: int, highest: int) -> dict[str, int]:
    """Converts weights from 0 to 1 into integers in the kernel's range."""
    return {name: max(lowest, round(weight * highest)) for name, weight in weights.items()}


def worth_writing(written: float | None, wanted: float) -> bool:
    """Whether a weight or quota has changed by more than the dead band."""
    return written is None or abs(wanted - written) > DEAD_BAND * written


def _floor(share: NodeShare, reading: Reading, capacity: float) -> float:
    """The part of the node that a class keeps. Light or new work must not wait for a round."""
    return max(share.fraction, share.node_min) if _is_light(reading, capacity) else share.node_min


def _is_light(reading: Reading, capacity: float) -> bool:
    return reading.usage < LIGHT_USE * capacity and not reading.starved
