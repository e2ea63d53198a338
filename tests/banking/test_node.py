"""One node's controller: its demand estimates, reports, weights and quotas."""

import random

import pytest
from hypothesis import given
from pytest import approx  # noqa: PT013

from rackbank.banking.budgets import node_shares
from rackbank.banking.measure import ClassReading, Measurement
from rackbank.banking.node import NodeController
from rackbank.banking.quotas import OVERRUN_MAX
from rackbank.banking.reports import Allocation, sum_reports
from rackbank.banking.root import BudgetController
from rackbank.banking.tickets import divide_allocation
from rackbank.banking.weights import Controls, scale_weights, worth_writing
from rackbank.policy.file import parse_policy
from rackbank.sims.cluster.world import MachineErrors, SimMachine
from tests.banking import strategies
from tests.simulated import POLICY

ABC = parse_policy(POLICY, "test")


def starved(usage):
    return ClassReading(usage, 10, needy=True, starved=True)


def period(node, tickets, policy=ABC, **readings):
    """Runs one period on a node of 10 CPUs that is granted these tickets; returns the weights."""
    _, basis = node.report(policy, Measurement(10, readings))
    node.apply_grant(policy, Allocation(100, tickets), basis)
    return node.controls(policy).weights


def weights_after(tickets, **readings):
    return period(NodeController(10), tickets, **readings)


def test_an_idle_class_keeps_the_weight_that_it_earned_until_the_policy_changes():
    node = NodeController(10)
    period(node, {"a": 3, "c": 7}, a=starved(3), c=starved(7))
    for policy, weight in [(ABC, 0.7), (parse_policy(POLICY + "node_min = 0", "new"), 0.1)]:
        assert period(node, {}, policy, a=ClassReading(0, 0), c=ClassReading(0, 0))["c"] == approx(
            weight
        )


def rounds(policy, nodes, count):
    """Banks among the nodes directly, and yields each round's measurements."""
    machines = [SimMachine(cpus, MachineErrors(), random.Random(0)) for cpus, _ in nodes]
    for machine, (_, demand) in zip(machines, nodes, strict=True):
        for name, cpus in demand.items():
            machine.set_demand(0, name, cpus)
    controllers, root = [NodeController(cpus) for cpus, _ in nodes], BudgetController()
    for now in range(1, count + 1):
        measurements = [machine.measure(now) for machine in machines]
        yield measurements
        sent = [each.report(policy, m) for each, m in zip(controllers, measurements, strict=True)]
        reports, bases = zip(*sent, strict=True)
        parts = divide_allocation(root.allocate(policy, sum_reports(reports)), reports)
        for node, machine, basis, part in zip(controllers, machines, bases, parts, strict=True):
            node.apply_grant(policy, part, basis)
            controls = node.controls(policy)
            assert all(0 <= weight <= 1 for weight in controls.weights.values())
            assert controls.quotas.keys().isdisjoint(controls.ceilings)
            assert {*controls.quotas, *controls.ceilings} == policy.capped & controls.weights.keys()
            machine.enforce(now, controls)


@given(strategies.policies(caps=False), strategies.nodes)
def test_no_cpu_idles_while_a_class_is_needy(policy, nodes):
    for measurements in rounds(policy, nodes, 6):
        for each in measurements:
            if any(reading.needy for reading in each.readings.values()):
                assert sum(r.usage for r in each.readings.values()) == approx(each.capacity)


@given(strategies.policies(caps=False), strategies.nodes)
def test_every_class_gets_its_node_min_whenever_it_wants_it(policy, nodes):
    shares = node_shares(policy, sum(cpus for cpus, _ in nodes))
    *_, last = rounds(policy, nodes, 12)
    for each in last:
        for name, reading in each.readings.items():
            kept = min(reading.demand, shares[name].node_min * each.capacity)
            assert reading.usage >= kept - 0.01 * each.capacity


@given(strategies.policies(), strategies.nodes)
def test_a_max_is_passed_by_no_more_than_the_kernels_least_quotas(policy, nodes):
    capacity = sum(cpus for cpus, _ in nodes)
    _, _, _, *moving, settled = rounds(policy, nodes, 12)
    for last, over in [*((each, OVERRUN_MAX) for each in moving), (settled, 0.006)]:
        total = sum_reports(
            [NodeController(each.capacity).report(policy, each)[0] for each in last]
        )
        usage = policy.roll_up({name: load[0] for name, load in total.loads.items()})
        for name, each in policy.classes.items():
            least = 0.01 * len(nodes) * len(policy.leaves_of(name))
            assert usage[name] <= each.cap(capacity) * (1 + over) + least + 1e-9


def test_a_crowding_class_leaves_each_other_its_node_min():
    weights = weights_after({"a": 1, "b": 1, "c": 500}, a=starved(3), b=starved(2), c=starved(5))
    assert weights == approx({"a": 0.3, "b": 0.15, "c": 0.55})


def test_an_idle_or_light_class_keeps_its_whole_fraction():
    weights = weights_after(
        {"b": 0.1, "c": 500}, a=ClassReading(0, 0), b=ClassReading(0.2, 0.2), c=starved(9)
    )
    assert weights["a"] / weights["c"] == approx(0.6 / 0.98)
    assert weights["b"] / weights["c"] >= 0.3 / 0.98


def test_the_integral_correction_makes_up_for_a_kernel_that_shorts_a_class():
    node = NodeController(10)
    period(node, {"a": 5, "b": 5}, a=starved(5), b=starved(5))
    node.report(ABC, Measurement(10, {"a": starved(4), "b": starved(6)}))
    weights = node.controls(ABC).weights
    assert weights["a"] / weights["b"] == approx(1.2 ** (2 * 0.15))


def test_without_a_manager_weights_decay_to_plain():
    node, measured = NodeController(10), Measurement(10, {"a": starved(3), "c": starved(7)})
    period(node, {"a": 3, "c": 7}, **measured.readings)
    node.report(ABC, measured, grants_overdue=True)
    assert 0.5 < node.controls(ABC).weights["c"] < 0.7
    for _ in range(50):
        node.report(ABC, measured, grants_overdue=True)
    assert node.controls(ABC).weights == approx({"a": 0.6, "c": 0.1}, abs=1e-4)


def test_work_whose_class_has_left_the_policy_runs_on_as_unmanaged():
    measured = Measurement(10, {"a": starved(7), "gone": starved(3)})
    node = NodeController(10)
    report, _ = node.report(ABC, measured)
    assert (report.capacity, list(report.loads)) == (7, ["a"])
    assert node.controls(ABC).weights["gone"] == 0.01


@pytest.mark.parametrize("kernel", [(1, 10_000), (2, 262_144)])
def test_weights_span_each_kernels_own_range(kernel):
    assert tuple(scale_weights(Controls({"none": 0.0, "all": 1.0}, {}), *kernel).values()) == kernel


def test_a_tiny_change_is_not_written():
    assert not worth_writing(6000, 6010)
    assert worth_writing(6000, 6100)
    assert worth_writing(1, 2)


def test_a_class_within_its_node_min_has_the_weight_ratio_that_plain_weights_give():
    weights = weights_after(
        {"a": 0.1, "c": 500}, a=ClassReading(2.5, 3.5, needy=True), c=starved(7.5)
    )
    assert weights["a"] / weights["c"] == approx(6)


def test_one_period_over_node_min_keeps_the_latency_boost_and_a_lasting_rise_loses_it():
    node, boosted = NodeController(10), []
    for usage in (2.5, 2.5, 3.2, 2.5, 3.3, 3.3, 3.3):
        weights = period(
            node, {"a": 0.1, "c": 500}, a=ClassReading(usage, usage), c=starved(10 - usage)
        )
        boosted.append(weights["a"] > weights["c"])
    assert boosted == [True] * 5 + [False] * 2
