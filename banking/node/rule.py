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
"""A class that uses less of a node than this, and isn't starved, keeps its whole fraction."""
WITHIN = 0.95
"""A class that uses more of its `node_min` than this may be held there by the others."""
SHELTER_MAX = 8.0
"""In nodes. Weights are scaled to the largest, so a larger one would coarsen the others."""
ORPHAN_PART = 0.01
"""The weight of work that no class of the policy inherits."""
EASING = 0.2
"""How much of the way to plain weights a node goes in each period without a manager."""
LEAST_QUOTA_CPUS = 0.01
"""The kernel allows no less than 1 ms in its period of 100."""
DEAD_BAND = 0.005
"""A smaller relative change of a weight or quota isn't worth a write."""


@dataclass(slots=True)
class Controls:
    """What a node is to enforce. A class without a quota is uncapped."""

    weights: dict[str, float]
    """Parts of the node, from 0 to 1."""
    quotas: dict[str, float]
    """CPUs. 0 stands for the least that the kernel allows."""


class WeightRule:
    """One node's weights, and the little that they depend on beside the latest grant."""

    __slots__ = ("_intended", "_modest", "_policy", "_stretch", "_trim", "_when_needy")

    def __init__(self) -> None:
        self._intended: dict[str, float] = {}
        """Weights before the trim. A class without one has its plain weight."""
        self._when_needy: dict[str, float] = {}
        self._policy: Policy | None = None
        """The one under which those weights were earned."""
        self._modest: dict[str, tuple[int, float]] = {}
        """For how many rounds each class has stayed within its `node_min`, and its mean usage."""
        self._stretch, self._trim = Stretch(), Trim()

    def observe(self, measurement: Measurement) -> None:
        """Learns how the kernel followed the controls that were in force meanwhile."""
        capacity = measurement.capacity
        # A throttled class gets what its quota says, and a light one what it wants.
        due = {
            name: min(self._intended[name] * reading.skew * capacity, reading.demand)
            for name, reading in measurement.readings.items()
            if reading.needy
            and name in self._intended
            and not (reading.throttled or name in self._modest or _is_light(reading, capacity))
        }
        self._trim.update(due, measurement.readings)

    def steer(
        self,
        policy: Policy,
        shares: Mapping[str, NodeShare],
        allotment: Allotment,
        answered: Measurement,
    ) -> None:
        """Follows a grant. `answered` is the measurement in the report that it answers."""
        capacity = max(answered.capacity, IDLE_CPUS)
        readings = {name: each for name, each in answered.readings.items() if name in shares}
        tickets = self._stretch.apply(allotment.tickets, answered.readings)
        bids = [
            (
                tickets[name],
                capacity * _floor(shares[name], reading, capacity),
                # What a quota denies to one class is there for the others.
                min(reading.demand, allotment.quotas.get(name, (reading.demand,))[0]),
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
                # Its weight decides nothing now, and will when load returns: bursts pick up
                # where they left off.
                weight = max(self._when_needy[name], floor / capacity)
            self._intended[name] = weight
        self._shelter(shares, readings, capacity)

    def stay_plain(self) -> None:
        """Returns to plain weights at once."""
        self._intended.clear()
        self._when_needy.clear()
        self._trim.factors.clear()

    def ease(self, shares: Mapping[str, NodeShare], latest: Measurement) -> None:
        """Takes one period's step towards plain weights."""
        self._trim.update({}, latest.readings)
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
                weights[name] = self._intended[name] * self._trim.factors.get(name, 1.0)
            else:
                weights[name] = shares[name].fraction
        if (largest := max(weights.values(), default=0.0)) > 1:
            weights = {name: weight / largest for name, weight in weights.items()}
        return weights

    def _shelter(
        self, shares: Mapping[str, NodeShare], readings: Mapping[str, Reading], capacity: float
    ) -> None:
        """Gives a class that stays within its `node_min` the standing that plain weights would.

        A floor protects its throughput, but a server at 80% of its floor queues badly. More weight
        costs the others nothing while it wants so little, and soon goes when it wants more.
        """
        modest, busy = {}, []
        for name, reading in readings.items():
            rounds, mean = self._modest.get(name, (0, reading.usage))
            # Requests come at random, so one period over the line must not cost the shelter.
            mean = (mean + reading.usage) / 2
            limit = shares[name].node_min * capacity * (1.0 if rounds else WITHIN)
            if not reading.active:
                if rounds > 1:  # One such round may be only the tail of a burst.
                    modest[name] = rounds, mean
            elif not reading.starved and mean < limit:
                modest[name] = rounds + 1, mean
            else:
                busy.append(name)
        self._modest = modest
        if modest and (plain := sum([shares[name].fraction for name in busy])):
            scale = sum([self._intended[name] for name in busy]) / plain
            for name in modest:
                sheltered = min(scale * shares[name].fraction, SHELTER_MAX)
                self._intended[name] = max(self._intended[name], sheltered)


def scale_weights(weights: Mapping[str, float], lowest: int, highest: int) -> dict[str, int]:
    """Weights in the kernel's own range."""
    return {name: max(lowest, round(weight * highest)) for name, weight in weights.items()}


def worth_writing(written: float | None, wanted: float) -> bool:
    return written is None or abs(wanted - written) > DEAD_BAND * written


def _floor(share: NodeShare, reading: Reading, capacity: float) -> float:
    """The part of the node that a class keeps. Light and new work must not wait for a round."""
    return max(share.fraction, share.node_min) if _is_light(reading, capacity) else share.node_min


def _is_light(reading: Reading, capacity: float) -> bool:
    return reading.usage < LIGHT_USE * capacity and not reading.starved
