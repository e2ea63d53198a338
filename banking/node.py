"""A node's part in one banking period: it reports its usage, and turns the grant into controls.

`NodeController` is the one implementation of this step. Members run it with timers and messages
around it, and predictions run it in a plain loop.

An *orphaned class* still has work on the node but is no longer a leaf of the policy. Its cgroup
stays as it is, since moving work is costly. If the class has gained children, or was removed from a
parent that remains, its work counts as the first leaf beneath that class or parent. The work shares
that leaf's weight and quota, so it can't escape a `max`. If none of its path remains, the work runs
on as unmanaged work, at a small weight.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from rackbank.banking import partial_periods
from rackbank.banking.budgets import NodeShare, node_shares, with_requests
from rackbank.banking.kernel_rule import KernelRule, weighed_threads
from rackbank.banking.local_weights import local_plain_weights, raise_to_local_weights
from rackbank.banking.measure import ClassReading, Measurement, combine_readings
from rackbank.banking.node_plan import Ask, Bid, ClassPlan, ask_for, plan_node, plan_quota
from rackbank.banking.quotas import QuotaController, ceiling, cost_of, quota_gain, quota_line
from rackbank.banking.reports import Allocation, Contention, UsageReport, largest_unmanaged
from rackbank.banking.weights import Controls, WeightController, floor_of
from rackbank.policy.classes import ClassTree, Policy, ancestry, effective_leaf, parent_of

SMALL_ASK_MARGIN = 0.001
"""The paper's k, in a cluster with members of an earlier release. Without offsets, tickets are
weights, so asks must follow usage closely."""
CLAIM_MARGIN, CLAIM_HEADROOM = 0.05, 0.002
"""The parts of its usage and of its node that a member of an earlier release adds to a claim.
Among such members, a claim without them would lose some of its quota in every round."""
FILLS_NODE_PART = 0.9
"""A class that wants this part of a node would also use any more CPU that the node had."""


class ReportBasis(NamedTuple):
    """What a node must remember of a report in order to apply the grant that answers it."""

    measurement: Measurement
    asks: dict[str, Ask]
    ending: set[str]
    asked_for_tickets: bool


class NodeController:
    """Decides one node's weights and quotas.

    In each period, call `report` with a new measurement, `apply_grant` with the manager's answer,
    and `controls` for what to enforce.
    """

    def __init__(self, cpus: float) -> None:
        self._cpus = cpus
        self._latest = Measurement(cpus, {})
        self._cluster_capacity = 0.0
        self._weights, self._quotas = WeightController(), QuotaController()
        self._kernel = KernelRule()
        self._plans: dict[str, ClassPlan] = {}
        self._gets_offsets = True
        self._present: dict[str, float] = {}
        self._enforced: Controls | None = None
        """The controls that were asked for since the last report."""
        self._enforced_policy: Policy | None = None
        self._tree = ClassTree()
        self._granted_shares: Mapping[str, tuple[float, float]] = {}
        self._satisfied: set[str] = set()
        """The classes that had all they wanted, and that the last plan left that way."""

    def report(
        self,
        policy: Policy,
        measurement: Measurement,
        *,
        elapsed_s: float = 0.0,
        wants_tickets: bool = True,
        wants_quotas: bool = True,
        with_contention: bool = True,
        grants_overdue: bool = False,
        takes_turns: bool = False,
    ) -> tuple[UsageReport, ReportBasis]:
        """Learns from one period's measurement, and returns the report to send up the tree.

        A node that would ignore its tickets or quotas asks for none, which leaves them to the
        other nodes. While grants are overdue, each call moves the weights towards plain weights.
        Nodes that report in turns see each other's steps late, and would swing with momentum.
        """
        before, self._latest, self._cpus = self._latest, measurement, measurement.cpus or self._cpus
        enforced, self._enforced, policy = self._enforced, None, self._with_instances(policy)
        before, measurement = merge_orphans(policy, before), merge_orphans(policy, measurement)
        requests, capacity = _requests_of(measurement), measurement.capacity
        shares = with_requests(self._shares(policy), requests, capacity, _active(measurement))
        self._quotas.pass_time(elapsed_s)
        if not wants_quotas:
            self._enforced_policy = None
        is_steady = partial_periods.is_steady(before, measurement)
        if grants_overdue:
            self._weights.decay_to_plain(shares, measurement)
        elif measurement.found_weights:
            self._resume(measurement)
        elif is_steady:  # Otherwise usage differs from the weights through no fault of the kernel.
            self._learn(measurement, enforced)
        used = measurement.readings
        if enforced:
            measurement = partial_periods.rates_at_end(
                before, measurement, enforced.weights, self._present
            )
        self._present = {}

        report = UsageReport(capacity, unmanaged=largest_unmanaged(measurement.unmanaged))
        asks = {}
        for name, reading in measurement.readings.items():
            if name not in policy.leaves:  # No class inherits this work, so it is unmanaged.
                report.capacity = max(0.0, report.capacity - reading.usage)
            elif reading.active:
                floor = capacity * floor_of(shares[name], reading, capacity)
                if (plan := self._plans.get(name)) and takes_turns:
                    plan.momentum = 0.0
                ask = asks[name] = ask_for(reading, plan, floor, capacity, is_steady=is_steady)
                self._add_ask(
                    report, name, used[name].usage, reading, ask if wants_tickets else None
                )
                if name in requests:
                    report.requests[name] = requests[name]
                if name in policy.capped and wants_quotas:
                    claim = self._claim(ask, reading, shares[name], capacity)
                    asked = ask.tickets * quota_gain(ask.plan.steps if ask.plan else 0)
                    cost = _reported_cost(ask, measurement)
                    report.quota_claims[name] = claim, reading.throttled, asked, asked * cost
                if name in policy.capped and not self._was_capped(policy, name):
                    report.unenforced_usage[name] = used[name].usage
        if with_contention and report.loads:
            report.contention = measure_contention(shares, measurement, report.capacity, self._cpus)
            report.own_cores = {n: c for n, c in measurement.own_cores.items() if n in report.loads}
        ending = partial_periods.ending_classes(before, measurement)
        return report, ReportBasis(measurement, asks, ending, wants_tickets)

    def apply_grant(
        self, policy: Policy, allocation: Allocation, basis: ReportBasis, *, banking: bool = True
    ) -> None:
        """Applies the answer to a report. Without `banking`, only its quotas take effect."""
        policy = self._with_instances(policy)
        self._cluster_capacity = allocation.cluster_capacity
        self._granted_shares = allocation.shares
        if allocation.tickets:
            self._gets_offsets = bool(allocation.offsets)
        requests = _requests_of(answered := basis.measurement)
        shares = with_requests(self._shares(policy), requests, answered.capacity, _active(answered))
        bids = {
            name: _bid(policy, allocation, name, ask, shares[name], answered)
            for name, ask in basis.asks.items()
            if name in shares
        }
        if banking and basis.asked_for_tickets:
            unmanaged = [each.usage for n, each in answered.readings.items() if n not in shares]
            self._plans = plan_node(bids, answered.capacity - sum(unmanaged))
            planned = {name: plan.weight for name, plan in self._plans.items()}
            self._weights.apply_plan(policy, shares, planned, answered, basis.ending)
        else:
            self._plans = {name: plan_quota(bid) for name, bid in bids.items() if bid.quota}
            self._weights.reset()
        quotas = {name: plan.quota for name, plan in self._plans.items() if plan.quota is not None}
        self._quotas.apply_grant(allocation, quotas, bids)
        self._satisfied = {
            name
            for name, plan in (self._plans.items() if policy.fractions_vary and banking else ())
            if plan.cpus >= bids[name].demand and not answered.readings[name].needy
        }

    def add_class(self, name: str, period_left: float = 1.0) -> None:
        """Includes in `controls` a class whose work arrived with this part of the period left."""
        self._present.setdefault(name, period_left)
        readings = self._latest.readings
        if name not in readings:
            self._latest = replace(self._latest, readings=readings | {name: ClassReading(0.0, 0.0)})

    def controls(self, policy: Policy) -> Controls:
        """The weights and quotas for every class that has a cgroup on this node."""
        controls = self.leaf_controls(policy)
        return split_among_orphans(self._with_instances(policy), controls, self._latest.readings)

    def leaf_controls(self, policy: Policy) -> Controls:
        """Like `controls`, but with each orphaned class counted in the leaf that inherits it."""
        policy = self._with_instances(policy)
        readings = merge_orphans(policy, self._latest).readings
        weights = self._weights.weights(self._shares(policy), readings)
        if policy.fractions_vary:
            active = {n: each for n, each in readings.items() if each.active and n in policy.leaves}
            busy = [name for name in active if name not in self._satisfied]
            planned = dict.fromkeys(name for name in busy if name in self._granted_shares)
            raise_to_local_weights(weights, local_plain_weights(policy, busy), planned, active)
        capacity = self._latest.capacity
        controls = Controls(
            weights, *self._quotas.caps(policy, readings, capacity, self._cluster_capacity)
        )
        if self._kernel.per_thread:
            for name, weight in weights.items():
                controls.threads[name] = weighed_threads(readings[name].runnable, weight * capacity)
        self._enforced, self._enforced_policy = controls, policy
        return controls

    def _with_instances(self, policy: Policy) -> Policy:
        """The policy, with the instances that are on this node."""
        return self._tree.update(policy, self._latest.readings.keys())

    def _add_ask(
        self, report: UsageReport, name: str, usage: float, reading: ClassReading, ask: Ask | None
    ) -> None:
        if ask is None:
            report.loads[name] = usage, reading.demand, 0.0
            report.steps[name] = 0.0, 0.0, 0.0, 0.0
            return
        tickets = ask.tickets
        if not self._gets_offsets:
            tickets = ask.start + SMALL_ASK_MARGIN * report.capacity * reading.needy
        report.loads[name] = usage, reading.demand, tickets
        settled, level = (tickets, ask.plan.level) if ask.plan else (0.0, 0.0)
        report.steps[name] = ask.start, tickets * tickets, settled, settled * level

    def _was_capped(self, policy: Policy, name: str) -> bool:
        """Whether the class's present `max` was in force while it was measured."""
        before, capacity = self._enforced_policy, self._cluster_capacity
        if before is None or name not in before.capped:
            return False
        return before is policy or ceiling(before, name, capacity) == ceiling(
            policy, name, capacity
        )

    def _claim(self, ask: Ask, reading: ClassReading, share: NodeShare, capacity: float) -> float:
        """The CPUs that a class claims of its `max` for this node."""
        cpus = max(ask.start, share.node_min * capacity)
        if not self._gets_offsets:
            cpus += CLAIM_MARGIN * cpus + CLAIM_HEADROOM * capacity
        return min(cpus, reading.demand)

    def _resume(self, first: Measurement) -> None:
        """Takes up what an earlier agent knew of the kernel, so that a restart moves nothing."""
        found = {n: each for n, each in first.found_weights.items() if n in first.readings}
        if first.was_per_thread:
            self._kernel.assume_per_thread()
            for name, weight in found.items():
                each = first.readings[name]
                found[name] = each.by_rule[1] if each.by_rule else weight * max(1.0, each.runnable)
        self._weights.resume(found, first)

    def _learn(self, measurement: Measurement, enforced: Controls | None) -> None:
        """Learns how the kernel follows weights: first its rule, and then its lesser errors."""
        was_per_thread = self._kernel.per_thread
        # On a node that is a quota, threads decide under either rule (see `node_quota`).
        if enforced and not measurement.is_quota:
            self._kernel.observe(enforced.written_weights(), measurement.readings, self._cpus)
        if self._kernel.per_thread == was_per_thread:
            self._weights.observe(measurement)
        else:
            self._weights.forget_corrections()

    def _shares(self, policy: Policy) -> Mapping[str, NodeShare]:
        if not policy.fractions_vary:
            return node_shares(policy, self._cluster_capacity)
        # A class that no grant covers has its local plain weight instead (see `local_weights`).
        shares = dict.fromkeys(policy.leaves, NodeShare(0.0, 0.0))
        for name, each in policy.written.classes.items():
            if each.node_min and name in shares:
                shares[name] = NodeShare(0.0, each.node_min)
        granted = self._granted_shares.items()
        return shares | {name: NodeShare(*each) for name, each in granted if name in shares}


def _requests_of(measurement: Measurement) -> dict[str, float]:
    """What each class's pods request and want. Unmanaged work may leave too little for all."""
    readings = measurement.readings.items()
    wanted = {n: min(e.requested, e.demand) for n, e in readings if e.requested and e.active}
    part = min(1.0, measurement.capacity / (sum(wanted.values()) or 1.0))
    return {name: part * cpus for name, cpus in wanted.items()}


def _active(measurement: Measurement) -> Iterator[str]:
    return (name for name, each in measurement.readings.items() if each.active)


def _reported_cost(ask: Ask, measurement: Measurement) -> float:
    """The node's cost to a class. Without a plan, all that is known is whether classes compete."""
    if ask.plan:
        return ask.plan.cost
    competing = any(each.needy and not each.throttled for each in measurement.readings.values())
    return cost_of(1.0) if competing else 0.0


def _bid(
    policy: Policy,
    allocation: Allocation,
    name: str,
    ask: Ask,
    share: NodeShare,
    answered: Measurement,
) -> Bid:
    reading, capacity = answered.readings[name], answered.capacity
    floor = capacity * floor_of(share, reading, capacity)
    quota = None
    if name in allocation.quotas:
        cost = _reported_cost(ask, answered)
        quota = quota_line(policy, allocation, name, capacity * share.node_min, ask.start, cost)
    if not (tickets := allocation.tickets.get(name, 0.0)):
        floor = max(floor, ask.start)  # The root hasn't heard of the class yet.
    offset = allocation.offsets.get(name, 0.0) if tickets else 0.0
    is_new = reading.needy and not (ask.plan or reading.throttled)
    return Bid(ask, tickets, offset, floor, ask.demand, quota, reading.dead_band_ratio, is_new)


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
    if not contention:
        return {}
    beneath = defaultdict[str, list[tuple[float, float, float]]](list)
    for name, each in active:
        denied = contention[name][3] if name in contention else 0.0
        for parent in ancestry(parent_of(name)):
            beneath[parent].append((each.demand, each.demand - denied, reserved[name]))
    for parent, leaves in beneath.items():
        demand, within_reach, own = (sum(column) for column in zip(*leaves, strict=True))
        if len(leaves) > 1 and (overlap := within_reach - unreserved - own) > 0:
            contention[parent] = 0.0, max(0.0, demand - capacity), 0.0, overlap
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

    def whole(amounts: Mapping[str, float]) -> dict[str, float]:
        return {name: amounts[leaf] for name, leaf in leaves.items() if leaf in amounts}

    weights, quotas = divided(controls.weights), divided(controls.quotas)
    return Controls(weights, quotas, whole(controls.ceilings), divided(controls.threads))


def plain_controls(policy: Policy, measurement: Measurement) -> Controls:
    """Plain weights, which are each class's fraction, and no quotas."""
    leaves = merge_orphans(policy, measurement).readings
    policy = policy.with_instances(leaves)
    weights = WeightController().weights(node_shares(policy, 0.0), leaves)
    return split_among_orphans(policy, Controls(weights, {}), measurement.readings)
