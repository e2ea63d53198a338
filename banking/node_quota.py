"""Shares out a node whose CPUs are only a cgroup quota, as with `--cpus` or in a container.

Weights decide only between threads that wait for the same CPU. On such a node each thread finds a
free CPU, and the class with the most threads takes the most of the quota. So while classes want
more than the node has, each that wants more than its weight gives it is held to that by a quota of
its own. Pinning the work would let weights decide, but neighbours would choose the same CPUs.
"""

import math
from dataclasses import replace

from rackbank.banking.measure import Measurement
from rackbank.banking.water_filling import water_level
from rackbank.banking.weights import Controls

WEIGHT_MIN = 1e-4
"""As in the kernel, a class without weight still gets what the others leave."""


class NodeQuotaDivider:
    """Turns weights into quotas on such a node, and hides their throttling from banking."""

    def __init__(self) -> None:
        self._latest = Measurement(0.0, {})
        self._held: set[str] = set()
        """The classes whose quota stands for a weight, and not for a `max`."""

    def observe(self, measurement: Measurement) -> None:
        """Clears, in place, the throttled time of each class whose quota stands for a weight."""
        self._latest = measurement
        for name in self._held & measurement.readings.keys():
            measurement.readings[name].throttled = 0.0

    def with_quotas(self, controls: Controls | None) -> Controls | None:
        """The controls, with the quotas that make their weights count."""
        self._held = set()
        if not (controls and self._latest.is_quota):
            return controls
        limits = controls.ceilings | controls.quotas
        readings = self._latest.readings
        wanted = {
            name: (max(weight, WEIGHT_MIN), min(readings[name].demand, limits.get(name, math.inf)))
            for name, weight in controls.weights.items()
            if name in readings and readings[name].active
        }
        bids = [(weight, 0.0, cpus) for weight, cpus in wanted.values()]
        level = water_level(self._latest.capacity, bids) if len(bids) > 1 else None
        if level is None:
            return controls
        parts = {n: level * weight for n, (weight, cpus) in wanted.items() if level * weight < cpus}
        self._held = set(parts)
        ceilings = {name: cpus for name, cpus in controls.ceilings.items() if name not in parts}
        return replace(controls, quotas=controls.quotas | parts, ceilings=ceilings)
