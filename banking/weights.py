"""How a node turns its plan into cgroup weights.

A class's weight is the CPUs that it is planned, as a part of the node. Four adjustments apply:

- Floors keep each class its `node_min`, and an idle or light class its whole fraction.
- A class whose weight has no effect just now keeps the weight that it had when last needy.
- The latency boost gives more weight to a class that stays within its `node_min`.
- The integral correction makes up for a kernel that doesn't follow weights exactly.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from rackbank.banking.budgets import NodeShare
from rackbank.banking.measure import IDLE_CPUS, ClassReading, Measurement
from rackbank.banking.water_filling import clamp, water_fill
from rackbank.policy.classes import Policy

LIGHT_USAGE_PART = 0.05
"""A class that uses less than this part of a node, and isn't starved, keeps its whole fraction."""
LATENCY_BOOST_ENTRY_PART = 0.95
"""A class gains a latency boost only below this part of its `node_min`. Closer to the `node_min`,
it may be a busy class that the others are holding down."""
LATENCY_BOOST_MAX = 8.0
"""The largest boosted weight, where 1 is the whole node. Weights are scaled to the largest, so a
higher limit would make the other weights coarser."""
REMEMBERED_PART_MAX = 0.8
"""The most of a node that a class is given on returning, before it is measured again."""
ORPHAN_WEIGHT = 0.01
"""The weight of work that no class of the policy inherits."""
DECAY_PART = 0.2
"""The part of the way to plain weights that a node goes in each period without a manager."""
QUOTA_CPUS_MIN = 0.001
"""The kernel allows no less than 1 ms in its longest period, of 1 s."""
DEAD_BAND = 0.002
"""A smaller relative change of a weight or quota isn't worth a write."""
SMALLEST_WEIGHT = 0.05
"""The kernel's weights are integers, so all are scaled up while the smallest is below this."""

INTEGRAL_GAINS = 0.15, 0.3, 0.6
"""By the number of periods for which the error has had the same sign. A higher gain corrects for
the kernel sooner, and amplifies measuring noise more."""
INTEGRAL_ERROR_MAX = 1.2
"""A larger error counts as this factor. On many CPUs, the kernel takes seconds to move threads
after a large change, and a correction for that would have to be undone."""
INTEGRAL_MAX = 4.0
"""The largest factor by which the integral correction changes a weight."""
INTEGRAL_DECAY = 0.8
"""The power to which a correction is raised in each period that doesn't confirm it."""


@dataclass(slots=True)
class Controls:
    """The weights and quotas that a node is to enforce, by class."""

    weights: dict[str, float]
    """Parts of the node, from 0 to 1."""
    quotas: dict[str, float]
    """CPUs: this node's part of each `max` that binds. 0 stands for the least that can be set."""
    ceilings: dict[str, float] = field(default_factory=dict)
    """CPUs: the whole `max` of each capped class that has no quota because it is under that `max`.
    A ceiling only bounds a sudden start, so it isn't divided among the class's cgroups."""
    threads: dict[str, float] = field(default_factory=dict)
    """What to divide each weight by, if the kernel multiplies weights by runnable threads (see
    `kernel_rule`). Otherwise it is empty."""

    def written_weights(self) -> dict[str, float]:
        """The weights for a cgroup of each class, from 0 to 1."""
        weights = {name: each / self.threads.get(name, 1.0) for name, each in self.weights.items()}
        smallest, largest = min(weights.values(), default=0.0), max(weights.values(), default=0.0)
        if smallest >= SMALLEST_WEIGHT or not largest:
            return weights
        scale = 1 / max(largest, smallest / SMALLEST_WEIGHT)
        return {name: weight * scale for name, weight in weights.items()}


class WeightController:
    """Computes one node's weights from its plan. `NodeController` owns one."""

    __slots__ = ("_boosted", "_corrections", "_intended", "_policy", "_runs", "_when_needy")

    def __init__(self) -> None:
        self._intended: dict[str, float] = {}
        """Weights before the integral correction. A class without one has its plain weight."""
        self._when_needy: dict[str, float] = {}
        """The weight that each class had when it was last needy."""
        self._policy: Policy | None = None
        """The policy under which `_when_needy` was recorded."""
        self._boosted: dict[str, tuple[int, float]] = {}
        """For each class with a latency boost: the rounds that it has had it, and mean usage."""
        self._corrections: dict[str, float] = {}
        """The integral correction's factor on each weight. A class without an entry has 1."""
        self._runs: dict[str, int] = {}
        """For how many periods each class has had too little, or if negative, too much."""

    def observe(self, measurement: Measurement) -> None:
        """Updates the integral correction from how the kernel followed the weights in force."""
        capacity = measurement.capacity
        contended = any(each.needy for each in measurement.readings.values())
        due = {}
        for name, reading in measurement.readings.items():
            # A throttled class gets what its quota says, and a light one what it wants.
            if name in self._boosted or reading.throttled or _is_light(reading, capacity):
                continue
            cpus = self._intended.get(name, math.inf) * reading.dead_band_ratio * capacity
            # A class that isn't needy may have too much, or enough only by its correction.
            is_helped = reading.usage > cpus or self._corrections.get(name, 1.0) > 1
            if cpus < math.inf and (reading.needy or (contended and is_helped)):
                due[name] = min(cpus, reading.demand if reading.needy else reading.usage)
        self._correct(due, measurement.readings)

    def resume(self, found: Mapping[str, float], first: Measurement) -> None:
        """Recovers an earlier agent's corrections from the weights that it left, on any scale.

        A class's correction is what its weight should have given it, over what it got.
        """
        readings = {name: each for name, each in first.readings.items() if name in found}
        bids = [
            (found[name], 0.0, math.inf if each.needy and not each.throttled else each.usage)
            for name, each in readings.items()
        ]
        parts = water_fill(sum(each.usage for each in readings.values()), bids)
        due = {
            name: part
            for (name, each), part in zip(readings.items(), parts, strict=True)
            if each.needy and not (each.throttled or _is_light(each, first.capacity))
        }
        self._correct(due, readings, at_once=True)
        self._intended = {n: readings[n].usage / first.capacity for n in self._corrections}

    def apply_plan(
        self,
        policy: Policy,
        shares: Mapping[str, NodeShare],
        planned: Mapping[str, float],
        answered: Measurement,
        ending: Collection[str],
    ) -> None:
        """Sets the weights from a plan, in CPUs, that was made for the measurement `answered`.

        The classes that are `ending` used CPU for only a part of that time.
        """
        capacity = max(answered.capacity, IDLE_CPUS)
        readings = {name: each for name, each in answered.readings.items() if name in shares}
        contended = any(reading.needy for reading in readings.values())
        if policy.written is not self._policy:
            self._policy, self._when_needy = policy.written, {}
        self._when_needy = {n: weight for n, weight in self._when_needy.items() if n in readings}
        self._intended = {}
        for name, reading in readings.items():
            floor = floor_of(shares[name], reading, capacity)
            weight = clamp(planned.get(name, 0.0) / capacity, floor, 1.0)
            if name in ending and name in self._when_needy:
                weight = max(weight, self._when_needy[name])
            elif reading.needy:
                self._when_needy[name] = weight
            elif name in self._when_needy and not (contended and reading.active):
                # The weight has no effect until the class's load returns. Keeping it lets the
                # next burst start where the last one ended.
                weight = max(self._when_needy[name], floor)
            self._intended[name] = weight
        self._raise_idle_weights(shares, readings)
        self._boost_latency(shares, readings, capacity)

    def forget_corrections(self) -> None:
        self._corrections.clear()

    def reset(self) -> None:
        """Returns to plain weights at once."""
        self._intended.clear()
        self._when_needy.clear()
        self._corrections.clear()

    def decay_to_plain(self, shares: Mapping[str, NodeShare], latest: Measurement) -> None:
        """Takes one period's step towards plain weights."""
        self._correct({}, latest.readings)
        self._intended = {
            name: weight + DECAY_PART * (shares[name].fraction - weight)
            for name, weight in self._intended.items()
            if name in shares
        }

    def weights(self, shares: Mapping[str, NodeShare], names: Iterable[str]) -> dict[str, float]:
        """The weights of the named classes, from 0 to 1."""
        weights = {}
        for name in names:
            if name not in shares:
                weights[name] = ORPHAN_WEIGHT
            elif name in self._intended:
                weights[name] = self._intended[name] * self._corrections.get(name, 1.0)
            else:
                weights[name] = shares[name].fraction
        if (largest := max(weights.values(), default=0.0)) > 1:
            weights = {name: weight / largest for name, weight in weights.items()}
        return weights

    def _raise_idle_weights(
        self, shares: Mapping[str, NodeShare], readings: Mapping[str, ClassReading]
    ) -> None:
        """Raises each idle class's remembered weight to what would win that part of the node from
        the classes that have taken its place."""
        active = [name for name, each in readings.items() if each.active]
        competing = min(1.0, sum([self._intended[name] for name in active]))
        room = min(REMEMBERED_PART_MAX, 1 - sum([shares[name].node_min for name in active]))
        for name, remembered in self._when_needy.items():
            if not readings[name].active:
                part = min(remembered, room)
                self._intended[name] = max(self._intended[name], competing * part / (1 - part))

    def _correct(
        self,
        due: Mapping[str, float],
        readings: Mapping[str, ClassReading],
        *,
        at_once: bool = False,
    ) -> None:
        """Integrates the error between each competing class's `due` CPUs and its measured usage.

        The error comes from an inexact kernel, and from work that sleeps through part of its turn.
        """
        updated, runs, self._runs = {}, self._runs, {}
        for name, ratio in _ratios(due, {name: readings[name] for name in due}).items():
            run, sign = runs.get(name, 0), 1 if ratio > 1 else -1
            run = self._runs[name] = run + sign if run * sign > 0 else sign
            gain = INTEGRAL_GAINS[min(abs(run), len(INTEGRAL_GAINS)) - 1]
            step = clamp(ratio, 1 / INTEGRAL_ERROR_MAX, INTEGRAL_ERROR_MAX) ** gain
            updated[name] = self._corrections.get(name, 1.0) * (ratio if at_once else step)
        # Other classes' factors decay towards 1, as nothing shows that they are still right.
        self._corrections = {
            name: factor**INTEGRAL_DECAY
            for name, factor in self._corrections.items()
            if name in readings and readings[name].active
        }
        if updated:
            # The competing classes keep their total weight, or they would drift against the
            # other classes' floors.
            scale = sum(due.values()) / sum([due[name] * updated[name] for name in updated])
            self._corrections |= {n: _bounded(factor * scale) for n, factor in updated.items()}

    def _boost_latency(
        self, shares: Mapping[str, NodeShare], readings: Mapping[str, ClassReading], capacity: float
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
            limit = shares[name].node_min * capacity * (1.0 if rounds else LATENCY_BOOST_ENTRY_PART)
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
                boost = min(scale * shares[name].fraction, LATENCY_BOOST_MAX)
                self._intended[name] = max(self._intended[name], boost)


def scale_weights(controls: Controls, lowest: int, highest: int) -> dict[str, int]:
    """The controls' weights, as integers in the kernel's range."""
    weights = controls.written_weights()
    return {name: max(lowest, round(weight * highest)) for name, weight in weights.items()}


def worth_writing(written: float | None, wanted: float) -> bool:
    """Whether a weight or quota has changed by more than the dead band."""
    return written is None or abs(wanted - written) > DEAD_BAND * written


def floor_of(share: NodeShare, reading: ClassReading, capacity: float) -> float:
    """The part of the node that a class keeps. Light or new work must not wait for a round."""
    return max(share.fraction, share.node_min) if _is_light(reading, capacity) else share.node_min


def _is_light(reading: ClassReading, capacity: float) -> bool:
    return reading.usage < LIGHT_USAGE_PART * capacity and not reading.starved


def _bounded(factor: float) -> float:
    return clamp(factor, 1 / INTEGRAL_MAX, INTEGRAL_MAX)


def _ratios(
    amounts: Mapping[str, float], competing: Mapping[str, ClassReading]
) -> dict[str, float]:
    """For each competing class, its part of the amounts over its part of the usage."""
    if len(competing) < 2:
        return {}
    total = sum([amounts[name] for name in competing])
    used = sum([reading.usage for reading in competing.values()])
    if not (total and used):
        return {}
    return {n: amounts[n] / total / max(each.usage / used, 1e-30) for n, each in competing.items()}
