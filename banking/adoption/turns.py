"""Evens out the usage of classes whose many units queue for a CPU.

The kernel runs each unit for a tick at a time, so a class of a hundred is often a good part of a
period ahead of its weights, or behind. Banking would chase that. What is ahead is held back here
and counted a little later, while a new weight still shows at once.
"""

from collections.abc import Mapping
from dataclasses import replace

from rackbank.banking.levels import clip
from rackbank.banking.node.measuring import Reading

TURN_S = 0.01
"""The longest tick that kernels are built with. At most one tick for each unit is deferred."""
RELEASE = 0.05
"""The part of the deferred usage that is counted in each period."""
QUEUED_WAITING = 0.5
"""A unit that waits for this part of a period counts as queued for a CPU."""
QUEUE_MIN = 4
"""Fewer queued units than this take turns too quickly to need smoothing."""


class Turns:
    """Smooths the measured usage of classes that have many units queued for a CPU.

    The kernel runs each unit for a tick at a time, so a class of a hundred units is often a good
    part of a period ahead of its weights, or behind. Banking would chase that noise. Usage that is
    ahead is deferred here and counted a little later, while the effect of a new weight still shows
    at once.
    """

    def __init__(self) -> None:
        self._deferred_s: dict[str, float] = {}

    def evened(
        self,
        readings: Mapping[str, Reading],
        expected: Mapping[str, float],
        queued: Mapping[str, int],
        seconds: float,
    ) -> dict[str, Reading]:
        """The readings of the last `seconds`, smoothed.

        By class, `expected` is the CPUs that the weights in force give, and `queued` is the number
        of units that were queued.
        """
        crowded = {
            name: each
            for name, each in readings.items()
            # A quota's overruns are paid back, so they must be seen as they are.
            if queued.get(name, 0) >= QUEUE_MIN and expected.get(name) and not each.throttled
        }
        deferred_s, self._deferred_s = self._deferred_s, {}
        used = sum(each.usage for each in crowded.values())
        if not (used and seconds):
            return dict(readings)
        per_expected = used / sum(expected[name] for name in crowded)
        owed = {
            name: each.usage + deferred_s.get(name, 0.0) / seconds for name, each in crowded.items()
        }
        parts = {}
        for name, cpus in owed.items():
            limit = queued[name] * TURN_S / seconds
            ahead = clip((1 - RELEASE) * (cpus - per_expected * expected[name]), -limit, limit)
            parts[name] = max(cpus - ahead, 1e-9)
        # Ticks only move time among these classes, so their total usage stays as measured.
        per_part = used / sum(parts.values())
        smoothed = dict(readings)
        for name, each in crowded.items():
            usage = per_part * parts[name]
            smoothed[name] = replace(each, usage=usage, demand=max(usage, each.demand))
            self._deferred_s[name] = (owed[name] - usage) * seconds
        return smoothed
