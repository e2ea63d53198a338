"""A node's part in one banking period: a measurement becomes a report, and a grant, controls.

`NodeController` is the one implementation of this step. Members run it with timers and messages
around it, and predictions run it in a plain loop.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from rackbank.banking.budgets import NodeShare, node_shares
from rackbank.banking.manager import Allotment, Tally, largest_few
from rackbank.banking.node.caps import QuotaRule
from rackbank.banking.node.measuring import Measurement, Reading
from rackbank.banking.node.rule import Controls, WeightRule
from rackbank.banking.node.squeeze import squeezes
from rackbank.banking.node.strays import fold, unfold
from rackbank.banking.policy.tree import Policy
from rackbank.banking.steps import ask_for


class ReportBasis(NamedTuple):
    """What a node must remember of a report in order to apply the grant that answers it."""

    measurement: Measurement
    asked_for_tickets: bool


class NodeController:
    """Decides one node's weights and quotas.

    In each period, call `report` with a new measurement, `apply_grant` with the manager's answer,
    and `controls` for what to enforce.
    """

    __slots__ = ("_cluster_capacity", "_cpus", "_latest", "_quota_rule", "_weight_rule")

    def __init__(self, cpus: float) -> None:
        self._cpus = cpus
        self._latest = Measurement(cpus, {})
        self._cluster_capacity = 0.0
        self._weight_rule, self._quota_rule = WeightRule(), QuotaRule()

    def report(
        self,
        policy: Policy,
        measurement: Measurement,
        *,
        wants_tickets: bool = True,
        wants_quotas: bool = True,
        with_contention: bool = True,
        grants_overdue: bool = False,
    ) -> tuple[Tally, ReportBasis]:
        """Learns from one period's measurement, and returns the report to send up the tree.

        A node that would ignore its tickets or quotas asks for none, which leaves them to the
        other nodes. While grants are overdue, each call moves the weights towards plain weights.
        """
        self._latest = measurement
        measurement = fold(policy, measurement)
        if grants_overdue:
            self._weight_rule.ease(self._shares(policy), measurement)
        else:
            self._weight_rule.observe(measurement)
            self._quota_rule.observe(measurement)

        capacity = measurement.capacity
        report = Tally(capacity, unmanaged=largest_few(measurement.unmanaged))
        for name, reading in measurement.readings.items():
            if name not in policy.leaves:  # No class inherits this work, so it is unmanaged.
                report.capacity = max(0.0, report.capacity - reading.usage)
            elif reading.active:
                ask = ask_for(reading.usage, reading.needy, capacity) if wants_tickets else 0.0
                report.loads[name] = reading.usage, reading.demand, ask
                if wants_quotas and name in policy.capped:
                    reserved = self._shares(policy)[name].node_min * capacity
                    report.capped[name] = self._quota_rule.claim(name, reading, capacity, reserved)
        if with_contention and report.loads:
            shares = self._shares(policy)
            report.squeezed = squeezes(shares, measurement, report.capacity, self._cpus)
        return report, ReportBasis(measurement, wants_tickets)

    def apply_grant(
        self, policy: Policy, allocation: Allotment, basis: ReportBasis, *, banking: bool = True
    ) -> None:
        """Applies the answer to a report. Without `banking`, only its quotas take effect."""
        use_tickets = banking and basis.asked_for_tickets
        self._cluster_capacity = allocation.cluster_capacity
        self._quota_rule.follow(allocation, basis.measurement, banking=use_tickets)
        if use_tickets:
            self._weight_rule.steer(policy, self._shares(policy), allocation, basis.measurement)
        else:
            self._weight_rule.stay_plain()

    def add_class(self, name: str) -> None:
        """Includes in `controls` a class whose first work arrived after the last measurement."""
        readings = self._latest.readings
        if name not in readings:
            self._latest = replace(self._latest, readings=readings | {name: Reading(0.0, 0.0)})

    def controls(self, policy: Policy) -> Controls:
        """The weights and quotas for every class that has a cgroup on this node."""
        return unfold(policy, self.leaf_controls(policy), self._latest.readings)

    def leaf_controls(self, policy: Policy) -> Controls:
        """Like `controls`, but with each orphaned class counted in the leaf that inherits it."""
        readings = fold(policy, self._latest).readings
        quotas = {
            name: self._quota_rule.quota(name, reading)
            for name, reading in readings.items()
            if name in policy.capped
        }
        return Controls(self._weight_rule.weights(self._shares(policy), readings), quotas)

    def _shares(self, policy: Policy) -> Mapping[str, NodeShare]:
        return node_shares(policy, self._cluster_capacity)
