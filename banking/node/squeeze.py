"""What a node adds to its report so that the root can say why a class is short."""

from collections.abc import Mapping

from rackbank.banking.budgets import NodeShare
from rackbank.banking.manager import Squeeze
from rackbank.banking.node.measuring import Measurement

FILLING = 0.9
"""A class that wants this part of a node would also use any more CPU that the node had."""


def squeezes(
    shares: Mapping[str, NodeShare], measurement: Measurement, capacity: float, cpus: float
) -> dict[str, Squeeze]:
    """The figures from which `explanation` can tell why a class is short of CPU on this node.

    `cpus` is what the node has when no unmanaged work runs, and `capacity` is what it has now.
    """
    readings = [
        (n, each) for n, each in measurement.readings.items() if n in shares and each.active
    ]
    if not readings:
        return {}
    reserved = {name: min(each.usage, shares[name].node_min * capacity) for name, each in readings}
    unreserved, unmanaged, full = (
        capacity - sum(reserved.values()),
        max(0.0, cpus - capacity),
        FILLING * capacity,
    )
    return {
        name: (
            1.0,
            each.demand * (each.demand >= full),
            unmanaged,
            max(0.0, each.demand - unreserved - reserved[name]),
        )
        for name, each in readings
        if each.needy or each.demand >= full
    }
