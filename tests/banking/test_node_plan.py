"""A node's asks and plan, the offsets that they rest on, and the root's debts."""

import math

import pytest
from hypothesis import given
from pytest import approx  # noqa: PT013

from rackbank.banking.kernel_rule import KernelRule
from rackbank.banking.measure import ClassReading, Measurement
from rackbank.banking.node import NodeController
from rackbank.banking.node_plan import Bid, ask_for, plan_node
from rackbank.banking.quotas import quota_line
from rackbank.banking.reports import Allocation, UsageReport, sum_reports
from rackbank.banking.root import BudgetController
from rackbank.banking.tickets import divide_allocation
from rackbank.policy.file import parse_policy
from tests.banking import strategies

CAPPED = parse_policy("[classes.a]\nmax = 8\n[classes.b]", "test")


def busy(usage, demand=16, **more):
    return ClassReading(usage, demand, needy=True, starved=True, **more)


def report_of(policy=CAPPED, wants_quotas=True, enforced=None, **readings):
    measured = Measurement(16, readings)
    node = NodeController(16)
    node.controls(enforced or policy)
    return node.report(policy, measured, wants_quotas=wants_quotas)[0]


def test_a_class_asks_for_most_where_it_can_move():
    free, content, at_floor = (
        ask_for(each, None, 1.0, 16).tickets for each in (busy(4), ClassReading(4, 4), busy(1))
    )
    assert free > 5 * max(content, at_floor) > 0


def test_what_the_dead_band_lets_pass_gains_no_momentum():
    shares, got, plans = {"web": 0.6, "batch": 0.4}, {"web": 0.59, "batch": 0.41}, {}
    for _ in range(10):
        bids = {}
        for name, share in shares.items():
            reading = busy(got[name], 1, dead_band_ratio=got[name] / share)
            ask = ask_for(reading, plans.get(name), 0.0, 1.0)
            bids[name] = Bid(ask, share, 0.0, 0.0, 1.0, None, reading.dead_band_ratio)
        plans = plan_node(bids, 1.0)
        assert [plan.momentum for plan in plans.values()] == approx([0, 0], abs=1e-9)


@given(strategies.policies(), strategies.nodes)
def test_offsets_nest_and_add_up_to_the_roots(policy, nodes):
    reports = []
    for cpus, demand in nodes:
        readings = {name: busy(want / 2, want) for name, want in demand.items()}
        reports.append(NodeController(cpus).report(policy, Measurement(cpus, readings))[0])
    granted = BudgetController().allocate(policy, sum_reports(reports))
    flat = divide_allocation(granted, reports)
    for name, offset in granted.offsets.items():
        assert math.fsum(each.offsets.get(name, 0) for each in flat) == approx(offset, abs=1e-6)
    _, rack = divide_allocation(granted, [reports[0], sum_reports(reports[1:])])
    for deep, expected in zip(divide_allocation(rack, reports[1:]), flat[1:], strict=True):
        assert deep.offsets == approx(expected.offsets, abs=1e-6)


def test_with_a_member_of_an_earlier_release_tickets_are_weights_and_every_cap_is_granted():
    earlier = UsageReport(16, {"a": (1.0, 1.0, 1.0)}, {"a": (1.1, 0.0, 1e-4, 0.0)})
    node, measured = NodeController(16), Measurement(16, {"a": busy(4, 5), "b": busy(12)})
    report, basis = node.report(CAPPED, measured)
    granted = BudgetController().allocate(CAPPED, sum_reports([earlier, report]))
    theirs, ours = divide_allocation(granted, [earlier, report])
    assert not granted.offsets
    assert theirs.quotas["a"][0] > 1
    node.apply_grant(CAPPED, ours, basis)
    assert node.report(CAPPED, measured)[0].loads["b"][2] == approx(12, rel=0.1)


def test_a_member_of_an_earlier_release_is_granted_a_max_of_nothing():
    policy = parse_policy("[classes.a]\nmax = 0", "test")
    earlier = UsageReport(16, {"a": (4.0, 16.0, 4.0)}, {"a": (4.2, 0.0, 1e-4, 0.0)})
    assert BudgetController().allocate(policy, earlier).quotas == {"a": (0, 0)}


def test_a_node_keeps_its_part_of_a_max_beside_a_member_of_an_earlier_release():
    policy = parse_policy("[classes.a]\nmax = 8\nnode_min = 0", "test")
    root, node, theirs, ours = BudgetController(), NodeController(16), 4.0, 4.0
    for _ in range(30):
        claim = 1.05 * theirs + 0.032, 16 - theirs, 1.0, 0.0
        earlier = UsageReport(16, {"a": (theirs, 16.0, theirs)}, {"a": claim})
        report, basis = node.report(policy, Measurement(16, {"a": busy(ours, throttled=16 - ours)}))
        granted = root.allocate(policy, sum_reports([earlier, report]), elapsed_s=0.5)
        their_part, our_part = divide_allocation(granted, [earlier, report])
        node.apply_grant(policy, our_part, basis)
        theirs, ours = their_part.quotas["a"][0], node.controls(policy).quotas["a"]
    assert ours == approx(4, rel=0.05)


def allowances(root, usages, **more):
    for usage in usages:
        reports = [report_of(a=busy(usage / 2)), report_of(a=busy(usage / 2)), *more.values()]
        yield root.allocate(CAPPED, sum_reports(reports), elapsed_s=0.5).quotas["a"][0]


def test_a_small_overrun_waits_and_a_large_one_is_paid_at_once():
    assert list(allowances(BudgetController(), [12, 8, 8])) == [8, 8, 8]
    cut, *_ = allowances(BudgetController(), [32])
    assert cut == approx(2)


def test_use_on_a_node_that_only_observes_is_no_debt():
    observing = report_of(wants_quotas=False, a=ClassReading(16, 16))
    assert list(allowances(BudgetController(), [8] * 5, observing=observing)) == [8] * 5


def test_use_on_an_observing_member_of_an_earlier_release_is_no_debt():
    observing = UsageReport(16, {"a": (16.0, 16.0, 0.0)})
    assert list(allowances(BudgetController(), [8] * 5, observing=observing)) == [8] * 5


@pytest.mark.parametrize("before", ["", "max = 16"])
def test_use_from_before_a_max_was_set_or_lowered_is_no_debt(before):
    report = report_of(enforced=parse_policy(f"[classes.a]\n{before}", "test"), a=busy(16))
    granted = BudgetController().allocate(CAPPED, sum_reports([report] * 3), elapsed_s=0.5)
    assert granted.quotas["a"][0] == 8


def test_a_max_that_a_class_is_far_from_reaching_sets_no_quota():
    policy = parse_policy("[classes.a]\nmax = 8\n[classes.b]\nshare = 7", "test")
    report = report_of(policy, a=busy(2), b=busy(14))
    assert not BudgetController().allocate(policy, report, elapsed_s=0.5).quotas


@pytest.mark.parametrize(("few_got", "per_thread"), [(1.0, True), (4.0, False), (7.0, False)])
def test_the_kernels_rule_is_told_from_what_few_threads_get(few_got, per_thread):
    rule = KernelRule()
    readings = {"few": busy(few_got, runnable=16), "many": busy(128 - few_got, 128, runnable=128)}
    rule.observe({"few": 0.05, "many": 0.95}, readings, 128)
    assert not rule.per_thread
    rule.observe({"few": 0.05, "many": 0.95}, readings, 128)
    assert rule.per_thread == per_thread


def test_a_wrong_rule_is_given_up_even_if_it_sates_the_class_that_it_favours():
    rule = KernelRule()
    rule.assume_per_thread()
    readings = {"few": ClassReading(8, 8, runnable=8), "many": busy(56, 64, runnable=64)}
    for _ in range(3):
        rule.observe({"few": 0.15, "many": 0.85}, readings, 64)
    assert not rule.per_thread


def test_a_class_that_has_too_few_threads_for_its_weight_says_nothing_of_the_rule():
    rule = KernelRule()
    readings = {"few": busy(2.8, 3, runnable=3), "many": busy(125.2, 128, runnable=128)}
    for _ in range(3):
        rule.observe({"few": 0.6, "many": 0.4}, readings, 128)
    assert not rule.per_thread


@pytest.mark.parametrize(("demand", "per_thread"), [(2.2, False), (16.0, True)])
def test_only_a_class_that_wants_much_more_shows_what_its_weight_gave_it(demand, per_thread):
    """Threads that wake together queue behind each other, though their weight would allow more."""
    readings = {
        "few": ClassReading(2.0, demand, needy=True, runnable=16.0),
        "many": ClassReading(30.0, 32.0, needy=True, runnable=32.0),
    }
    rule = KernelRule()
    for _ in range(8):
        rule.observe({"few": 0.14, "many": 1.0}, readings, 32.0)
    assert rule.per_thread == per_thread


def test_a_slight_cut_of_a_quota_falls_on_the_node_where_the_class_can_move():
    policy = parse_policy("classes.a.max = 8", "the policy")
    claims, asks = (6.4, 2.0), (39.9, 0.1)
    reports = [
        UsageReport(64, quota_claims={"a": (claim, 0.0, ask, 0.0)})
        for claim, ask in zip(claims, asks, strict=True)
    ]
    granted = Allocation(128, quotas={"a": (8.0, 0.0)}, quota_terms={"a": (0.0, 8.0, 0.0)})
    parts = zip(divide_allocation(granted, reports), claims, strict=True)
    quotas = [quota_line(policy, part, "a", 0.0, claim, 0.0).cpus for part, claim in parts]
    assert quotas == pytest.approx([6.001, 1.999])
