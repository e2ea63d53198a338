"""Work whose class is no longer a leaf of the policy.

Its cgroup stays as it is, since moving work is costly. If the class has gained children, or was
removed from beneath a parent that remains, the work counts as the first leaf beneath that class
or parent, and shares its weight and quota; so it can't slip out from under a `max`. If nothing of
its path remains, it runs on as unmanaged work, at a small weight.
"""

from collections.abc import Mapping
from dataclasses import replace

from rackbank.banking.budgets import node_shares
from rackbank.banking.node.measuring import Measurement, Reading, combined
from rackbank.banking.node.rule import Controls, WeightRule
from rackbank.banking.policy.tree import Policy, ancestry


def heir_of(policy: Policy, name: str) -> str:
    """The leaf that the class's work counts as; the class itself, if there is none."""
    if name in policy.leaves:
        return name
    survivor = next((each for each in ancestry(name) if each in policy.classes), None)
    return policy.leaves_of(survivor)[0] if survivor else name


def fold(policy: Policy, measurement: Measurement) -> Measurement:
    """The measurement, with each orphaned class counted in the leaf that inherits its work."""
    if measurement.readings.keys() <= policy.leaves.keys():
        return measurement
    readings: dict[str, Reading] = {}
    for name, reading in measurement.readings.items():
        known = readings.get(leaf := heir_of(policy, name), Reading(0.0, 0.0))
        readings[leaf] = combined(known, reading, measurement.capacity)
    return replace(measurement, readings=readings)


def unfold(policy: Policy, controls: Controls, readings: Mapping[str, Reading]) -> Controls:
    """Divides each leaf's weight and quota among the classes that count as that leaf, by demand."""
    if readings.keys() <= policy.leaves.keys():
        return controls
    leaves = {name: heir_of(policy, name) for name in readings}
    wanted = {name: reading.demand + 0.01 for name, reading in readings.items()}
    totals = dict.fromkeys(leaves.values(), 0.0)
    for name, leaf in leaves.items():
        totals[leaf] += wanted[name]

    def divided(amounts: Mapping[str, float]) -> dict[str, float]:
        return {
            n: amounts[leaf] * wanted[n] / totals[leaf]
            for n, leaf in leaves.items()
            if leaf in amounts
        }

    return Controls(divided(controls.weights), divided(controls.quotas))


def plain_controls(policy: Policy, measurement: Measurement) -> Controls:
    """Plain weights, which are each class's fraction, and no quotas."""
    weights = WeightRule().weights(node_shares(policy, 0.0), fold(policy, measurement).readings)
    return unfold(policy, Controls(weights, {}), measurement.readings)
