"""A node's part in one banking period: it reports its usage, and turns the grant into controls.

`NodeController` is the one implementation of this step. Members run it with timers and messages
around it, and predictions run it in a plain loop.

An *orphaned class* still has work on the node but is no longer a leaf of the policy. Its cgroup
stays as it is, since moving work is costly. If the class has gained children, or was removed from a
parent that remains, its work counts as the first leaf beneath that class or parent. The work shares
that leaf's weight and quota, so it can't escape a `max`. If none of its path remains, the work runs
on as unmanaged work, at a small weight.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from rackbank.banking.budgets import NodeShare, node_shares
from rackbank.banking.measure import ClassReading, Measurement, combine_readings
from rackbank.banking.quotas import QuotaController
from rackbank.banking.reports import Allocation, Contention, UsageReport, largest_unmanaged
from rackbank.banking.tickets import ask_for
from rackbank.banking.weights import Controls, WeightController
from rackbank.policy.classes import Policy, effective_leaf

FILLS_NODE_PART = 0.9
"""A class that wants this part of a node would also use any more CPU that the node had."""


class ReportBasis(NamedTuple):
    """What a node must remember of a report in order to apply the grant that answers it."""

    measurement: Measurement
    asked_for_tickets: bool


class NodeController:
    """Decides one node's weights and quotas.

    In each period, call `report` with a new measurement, `apply_grant` with the manager's answer,
    and `controls` for what to enforce.
    """

    __slots__ = ("_cluster_capacity", "_cpus", "_latest", "_quotas", "_weights")

    def __init__(self, cpus: float) -> None:
        self._cpus = cpus
        self._latest = Measurement(cpus, {})
        self._cluster_capacity = 0.0
        self._weights, self._quotas = WeightController(), QuotaController()

    def report(
        self,
        policy: Policy,
        measurement: Measurement,
        *,
        wants_tickets: bool = True,
        wants_quotas: bool = True,
        with_contention: bool = True,
        grants_overdue: bool = False,
    ) -> tuple[UsageReport, ReportBasis]:
        """Learns from one period's measurement, and returns the report to send up the tree.

        A node that would ignore its tickets or quotas asks for none, which leaves them to the
        other nodes. While grants are overdue, each call moves the weights towards plain weights.
        """
        self._latest = measurement
        measurement = merge_orphans(policy, measurement)
        if grants_overdue:
            self._weights.decay_to_plain(self._shares(policy), measurement)
        else:
            self._weights.observe(measurement)
            self._quotas.observe(measurement)

        capacity = measurement.capacity
        report = UsageReport(capacity, unmanaged=largest_unmanaged(measurement.unmanaged))
        for name, reading in measurement.readings.items():
            if name not in policy.leaves:  # No class inherits this work, so it is unmanaged.
                report.capacity = max(0.0, report.capacity - reading.usage)
            elif reading.active:
                ask = ask_for(reading.usage, reading.needy, capacity) if wants_tickets else 0.0
                report.loads[name] = reading.usage, reading.demand, ask
                if wants_quotas and name in policy.capped:
                    reserved = self._shares(policy)[name].node_min * capacity
                    claim = self._quotas.claim(name, reading, capacity, reserved)
                    report.quota_claims[name] = claim
        if with_contention and report.loads:
            shares = self._shares(policy)
            report.contention = measure_contention(shares, measurement, report.capacity, self._cpus)
        return report, ReportBasis(measurement, wants_tickets)

    def apply_grant(
        self, policy: Policy, allocation: Allocation, basis: ReportBasis, *, banking: bool = True
    ) -> None:
        """Applies the answer to a report. Without `banking`, only its quotas take effect."""
        use_tickets = banking and basis.asked_for_tickets
        self._cluster_capacity = allocation.cluster_capacity
        self._quotas.apply_grant(allocation, basis.measurement, banking=use_tickets)
        if use_tickets:
            self._weights.apply_tickets(policy, self._shares(policy), allocation, basis.measurement)
        else:
            self._weights.reset()

    def add_class(self, name: str) -> None:
        """Includes in `controls` a class whose first work arrived after the last measurement."""
        readings = self._latest.readings
        if name not in readings:
            self._latest = replace(self._latest, readings=readings | {name: ClassReading(0.0, 0.0)})

    def controls(self, policy: Policy) -> Controls:
        """The weights and quotas for every class that has a cgroup on this node."""
        return split_among_orphans(policy, self.leaf_controls(policy), self._latest.readings)

    def leaf_controls(self, policy: Policy) -> Controls:
        """Like `controls`, but with each orphaned class counted in the leaf that inherits it."""
        readings = merge_orphans(policy, self._latest).readings
        quotas = {n: self._quotas.quota(n, r) for n, r in readings.items() if n in policy.capped}
        return Controls(self._weights.weights(self._shares(policy), readings), quotas)

    def _shares(self, policy: Policy) -> Mapping[str, NodeShare]:
        return node_shares(policy, self._cluster_capacity)


def measure_contention(
    shares: Mapping[str, NodeShare], measurement: Measurement, capacity: float, cpus: float
) -> dict[str, Contention]:
    """The figures from which `explain` can tell why a class is short of CPU on this node.

    `cpus` is what the node has when no unmanaged work runs, and `capacity` is what it has now.
    """
    active = [(n, each) for n, each in measurement.readings.items() if n in shares and each.active]
    reserved = {name: min(each.usage, shares[name].node_min * capacity) for name, each in active}
    unreserved = capacity - sum(reserved.values())
    contention = {}
    for name, each in active:
        fills_node = each.demand >= FILLS_NODE_PART * capacity
        if each.needy or fills_node:
            denied = max(0.0, each.demand - unreserved - reserved[name])
            contention[name] = 1.0, each.demand * fills_node, max(0.0, cpus - capacity), denied
    return contention


def merge_orphans(policy: Policy, measurement: Measurement) -> Measurement:
    """The measurement, with each orphaned class counted in the leaf that inherits its work."""
    if measurement.readings.keys() <= policy.leaves.keys():
        return measurement
    readings: dict[str, ClassReading] = {}
    for name, reading in measurement.readings.items():
        known = readings.get(leaf := effective_leaf(policy, name), ClassReading(0.0, 0.0))
        readings[leaf] = combine_readings(known, reading, measurement.capacity)
    return replace(measurement, readings=readings)


def split_among_orphans(
    policy: Policy, controls: Controls, readings: Mapping[str, ClassReading]
) -> Controls:
    """Divides each leaf's weight and quota among the classes that count as that leaf, by demand."""
    if readings.keys() <= policy.leaves.keys():
        return controls
    leaves = {name: effective_leaf(policy, name) for name in readings}
    wanted = {name: reading.demand + 0.01 for name, reading in readings.items()}
    totals = dict.fromkeys(leaves.values(), 0.0)
    for name, leaf in leaves.items():
        totals[leaf] += wanted[name]

    def divided(amounts: Mapping[str, float]) -> dict[str, float]:
        present = ((name, leaf) for name, leaf in leaves.items() if leaf in amounts)
        return {name: amounts[leaf] * wanted[name] / totals[leaf] for name, leaf in present}

    return Controls(divided(controls.weights), divided(controls.quotas))


def plain_controls(policy: Policy, measurement: Measurement) -> Controls:
    """Plain weights, which are each class's fraction, and no quotas."""
    leaves = merge_orphans(policy, measurement).readings
    weights = WeightController().weights(node_shares(policy, 0.0), leaves)
    return split_among_orphans(policy, Controls(weights, {}), measurement.readings)
