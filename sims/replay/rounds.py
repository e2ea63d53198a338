"""Banking on steady demand, by the code that members run, without the network or the tree.

Sums nest, so one manager gives what a deep tree would.
"""

import random
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rackbank.banking.manager import Allotment, add_up, divide_down
from rackbank.banking.node.measuring import Measurement
from rackbank.banking.node.step import NodeController
from rackbank.banking.policy.tree import Policy
from rackbank.banking.root import Treasury
from rackbank.sims.cluster.machine import Flaws, Machine

ROUNDS = 40
"""A crowded `min`, or a `max` that must move to other nodes, takes up to thirty rounds to
settle."""
ROUNDS_AVERAGED = 8
"""The result is the mean of the last few rounds, as min boosts and quotas never quite rest."""


@dataclass(frozen=True, slots=True)
class Loaded:
    """The capacity and steady demand of one node, or of several similar nodes added up, in CPUs."""

    capacity: float
    demand: Mapping[str, float]
    """By leaf. Any other name is work that no class inherits."""
    static: bool = False
    """Whether the node is in static mode, and so keeps plain weights."""


def settle(policy: Policy, nodes: Sequence[Loaded]) -> dict[str, float]:
    """The cluster-wide usage at which banking settles, for each name that has demand."""
    rng, root = random.Random(0), Treasury()
    machines = [Machine(node.capacity, Flaws(), rng) for node in nodes]
    controllers = [NodeController(node.capacity) for node in nodes]
    # A grant that tells only the cluster's capacity starts every node on plain weights.
    empty_grant = Allotment(sum(node.capacity for node in nodes))
    for node, machine, controller in zip(nodes, machines, controllers, strict=True):
        for name, cpus in node.demand.items():
            machine.set_demand(0.0, name, cpus)
        _, basis = controller.report(policy, machine.measure(0.0))
        controller.apply_grant(policy, empty_grant, basis, banking=False)
        controls = controller.leaf_controls(policy)
        controls.quotas.clear()
        machine.enforce(0.0, controls)

    banking = not all(node.static for node in nodes)
    held: Sequence[Allotment | None] = [None] * len(nodes)
    latest: deque[list[Measurement]] = deque(maxlen=ROUNDS_AVERAGED)
    for now in range(1, ROUNDS + 1):
        latest.append(measured := [machine.measure(now) for machine in machines])
        sent = [
            controller.report(
                policy, each, wants_tickets=not (banking and node.static), with_contention=False
            )
            for node, controller, each in zip(nodes, controllers, measured, strict=True)
        ]
        reports = [report for report, _ in sent]
        total = root.issue(policy, add_up(reports), steering=banking)
        held = granted = divide_down(total, reports, held)
        for node, machine, controller, (_, basis), allocation in zip(
            nodes, machines, controllers, sent, granted, strict=True
        ):
            controller.apply_grant(policy, allocation, basis, banking=not node.static)
            machine.enforce(now, controller.leaf_controls(policy))

    usage: defaultdict[str, float] = defaultdict(float)
    for measured in latest:
        for measurement in measured:
            for name, reading in measurement.readings.items():
                usage[name] += reading.usage / len(latest)
    return dict(usage)
