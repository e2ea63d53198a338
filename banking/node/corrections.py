"""Two corrections that a node makes among the classes that contend for it."""

import math
from collections.abc import Mapping

from rackbank.banking.levels import clip
from rackbank.banking.node.measuring import Reading

STRETCH_POWER = 0.5
"""A higher gain settles sooner, and amplifies measuring noise more."""
STRETCH_MAX = 1.3
"""The largest factor by which momentum changes a class's tickets. A large step needs no help, and
with a larger factor a small class overshoots by several points."""
MOMENTUM = 0.8
"""The part of the last push that is added again, while steps keep the same direction."""
PERSISTENT = 0.4
"""A step smaller than this part of the last step shows that shares are settling unaided."""
RINGING = 0.1
"""A step back that is larger than this part of the last step shows an overshoot."""

TRIM_POWER = 0.3
"""A higher gain corrects for the kernel sooner, and amplifies measuring noise more."""
TRIM_MAX = 4.0
"""The largest factor by which the integral correction changes a weight."""
TRIM_FADING = 0.8
"""The power to which a correction is raised in each period that doesn't confirm it."""


class Stretch:
    """Pushes tickets further in the direction in which they are moving, so shares settle sooner.

    A class's *step* is its part of the competing classes' tickets over its part of their usage. A
    step measured against the earlier tickets would oscillate as soon as a grant came a period late.
    """

    __slots__ = ("_answered", "_before", "_last")

    def __init__(self) -> None:
        self._answered: object = None
        self._before: dict[str, tuple[float, float]] = {}
        self._last: dict[str, tuple[float, float]] = {}
        """The logarithms of each class's latest step and push."""

    def apply(
        self, granted: Mapping[str, float], readings: Mapping[str, Reading]
    ) -> dict[str, float]:
        """The granted tickets, with the push applied to the classes that compete for CPU."""
        if readings is not self._answered:  # A grant that comes twice must not count twice.
            self._answered, self._before = readings, self._last
        tickets = {name: granted.get(name, 0.0) for name in readings}
        competing = {
            name: each for name, each in readings.items() if each.needy and not each.throttled
        }
        self._last, limit = {}, math.log(STRETCH_MAX)
        # A gap that a dead band left isn't slow settling. Pushing on it would overshoot.
        expected = {name: tickets[name] * each.skew for name, each in competing.items()}
        for name, ratio in _ratios(expected, competing).items():
            step = math.log(max(ratio, 1e-30))
            step_before, push_before = self._before.get(name, (0.0, 0.0))
            trend = step / step_before if step_before else 0.0
            # Where classes share all their nodes, tickets alone are exact, and a push oscillates.
            push = 0.0 if trend < -RINGING else STRETCH_POWER * step
            push = clip(push + MOMENTUM * push_before * (trend > PERSISTENT), -limit, limit)
            self._last[name] = step, push
            tickets[name] *= math.exp(push)
        return tickets


class Trim:
    """Factors on the weights that integrate the error between intended and measured usage.

    They make up for a kernel that doesn't follow weights exactly, and for work that sleeps through
    part of its turn.
    """

    __slots__ = ("factors",)

    def __init__(self) -> None:
        self.factors: dict[str, float] = {}
        """By class. A class without an entry has the factor 1."""

    def update(self, due: Mapping[str, float], readings: Mapping[str, Reading]) -> None:
        """`due` is the CPUs that the weights in force should have given each competing class."""
        updated = {
            name: self.factors.get(name, 1.0) * clip(ratio, 1 / TRIM_MAX, TRIM_MAX) ** TRIM_POWER
            for name, ratio in _ratios(due, {name: readings[name] for name in due}).items()
        }
        # Other classes' factors decay towards 1, as nothing shows that they are still right.
        self.factors = {
            name: factor**TRIM_FADING
            for name, factor in self.factors.items()
            if name in readings and readings[name].active
        }
        if updated:
            # The competing classes keep their total weight, or they would drift against the
            # other classes' floors.
            scale = sum(due.values()) / sum(
                [due[name] * factor for name, factor in updated.items()]
            )
            for name, factor in updated.items():
                self.factors[name] = clip(factor * scale, 1 / TRIM_MAX, TRIM_MAX)


def _ratios(amounts: Mapping[str, float], competing: Mapping[str, Reading]) -> dict[str, float]:
    """For each competing class, its part of the amounts over its part of the usage."""
    if len(competing) < 2:
        return {}
    total = sum([amounts[name] for name in competing])
    used = sum([reading.usage for reading in competing.values()])
    if not (total and used):
        return {}
    return {
        name: amounts[name] / total / max(reading.usage / used, 1e-30)
        for name, reading in competing.items()
    }
