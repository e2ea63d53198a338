"""Targets, budgets and node minimums, against published examples and invariants."""

import math

import pytest
from hypothesis import given
from pytest import approx  # noqa: PT013

from rackbank.banking.budgets import entitlements, node_shares
from rackbank.policy.classes import TOP, CpuAmount, Policy, ServiceClass
from rackbank.policy.file import parse_policy
from tests.banking import strategies

ALL = math.inf


def targets(text, capacity, **demand):
    policy = parse_policy(text, "test")
    wanted = {leaf: demand.get(leaf.replace("/", "_"), ALL) for leaf in policy.leaves}
    entitled = entitlements(policy, capacity, wanted)
    return [entitled[leaf].target for leaf in policy.leaves]


@pytest.mark.parametrize(
    ("capacity", "shares", "mins", "maxes", "demands", "expected"),
    [
        pytest.param(40, [1] * 4, None, [100, 50, 11, 3], None, [13, 13, 11, 3], id="YARN, max"),
        pytest.param(45, [2, 1, 1, 0.5], None, None, None, [20, 10, 10, 5], id="YARN, weights"),
        pytest.param(
            45, [2, 1, 1, 0.5], [20, 0, 5, 15], None, None, [20, 5, 5, 15], id="YARN, min"
        ),
        pytest.param(120, [1] * 3, None, None, [1000, 50, 10], [60, 50, 10], id="Doorman"),
        pytest.param(10, [1] * 4, None, None, [2, 2.6, 4, 5], [2, 2.6, 2.7, 2.7], id="Keshav"),
    ],
)
def test_published_examples(capacity, shares, mins, maxes, demands, expected):
    policy = Policy(
        ServiceClass(str(i), share, mins and CpuAmount(mins[i]), maxes and CpuAmount(maxes[i]))
        for i, share in enumerate(shares)
    )
    demand = dict(zip(policy.leaves, demands or [ALL] * len(shares), strict=True))
    entitled = entitlements(policy, capacity, demand)
    assert [each.target for each in entitled.values()] == approx(expected)


NESTED = '[classes.a]\n[classes.b]\n[classes."b/x"]\n[classes."b/y"]\n'


def test_unused_share_goes_to_siblings_first():
    assert targets(NESTED, 100, b_x=5) == approx([50, 5, 45])
    assert targets(NESTED, 100, b_x=5, b_y=10) == approx([85, 5, 10])


def test_a_share_of_zero_gets_only_what_others_leave():
    text = "[classes.a]\n[classes.b]\nshare = 0"
    assert targets(text, 100) == approx([100, 0], abs=1e-6)
    assert targets(text, 100, a=30) == approx([30, 70])


def test_shares_may_all_be_zero_or_huge():
    assert targets("[classes.a]\nshare = 0\n[classes.b]\nshare = 0", 10) == approx([5, 5])
    assert targets("[classes.a]\nshare = 1.5e308\n[classes.b]\nshare = 0.5e308", 8) == approx(
        [6, 2]
    )


def test_floors_that_exceed_the_budget_shrink_in_proportion():
    text = "[classes.a]\nmin = 150\n[classes.b]\nmin = 50\n[classes.c]"
    assert targets(text, 100) == approx([75, 25, 0], abs=1e-6)
    assert targets(text, 100, a=0) == approx([0, 50, 50])


def test_a_max_cuts_demand_and_not_the_budget():
    policy = parse_policy("[classes.a]\nmax = 10\n[classes.b]", "test")
    entitled = entitlements(policy, 100, {"a": ALL, "b": ALL})
    assert (entitled["a"].target, entitled["a"].budget) == approx((10, 90))


@given(strategies.policies(), strategies.demands)
def test_targets_use_all_that_is_wanted_and_nest(policy, demand):
    entitled = entitlements(policy, 50, demand)
    top = [entitled[name] for name in policy.children[TOP]]
    assert sum(e.target for e in top) == approx(min(50, sum(e.demand for e in top)), abs=1e-9)
    for name, each in entitled.items():
        assert min(each.floor, each.demand) <= each.target <= policy.classes[name].cap(50)
        if children := policy.children.get(name):
            assert sum(entitled[c].target for c in children) == approx(each.target, abs=1e-9)


def node_mins(text):
    return [share.node_min for share in node_shares(parse_policy(text, "test"), 100).values()]


def test_node_min_is_half_the_fraction_and_shrinks_to_fit_what_is_stated():
    assert node_mins(NESTED) == approx([0.25, 0.125, 0.125])
    assert node_mins(NESTED + "node_min = 0") == approx([0.25, 0.125, 0])
    assert node_mins(NESTED + 'node_min = "85%"') == approx([0.1, 0.05, 0.85])


def test_a_parents_node_min_goes_to_its_leaves():
    text = NESTED.replace("[classes.b]", '[classes.b]\nnode_min = "60%"')
    assert node_mins(text) == approx([0.25, 0.3, 0.3])
    assert node_mins(text + 'node_min = "10%"') == approx([0.25, 0.5, 0.1])


@given(strategies.policies())
def test_node_mins_fit_in_a_node(policy):
    assert sum(share.node_min for share in node_shares(policy, 50).values()) <= 1 + 1e-9
