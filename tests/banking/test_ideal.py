"""The ideal allocation, on placements that can be worked out by hand."""

from hypothesis import given
from pytest import approx  # noqa: PT013

from rackbank.banking.ideal import ideal_allocation
from rackbank.policy.file import parse_policy
from tests.banking import strategies
from tests.simulated import POLICY


def ideal(text, *placements):
    """Each placement is a node of 25 CPUs, and names the classes that are busy there."""
    nodes = [(25, dict.fromkeys(names.split(), 99)) for names in placements]
    return list(ideal_allocation(parse_policy(text, "test"), nodes).values())


def test_the_policy_is_met_where_placement_allows():
    assert ideal(POLICY, "a b", "a b", "a b", "a b c") == approx([60, 30, 10])


def test_a_class_on_one_node_gets_what_the_others_node_min_leaves_of_it():
    assert ideal(POLICY, "a b c", "b c", "b c", "b c") == approx([20, 60, 20])


def test_classes_that_crowd_one_node_share_it_by_their_budgets():
    assert ideal(POLICY, "a", "a", "a", "b c") == approx([75, 18.75, 6.25])


def test_a_min_comes_first_on_a_crowded_node_but_after_node_min():
    assert ideal(POLICY + "min = 15", "a", "a", "a", "b c") == approx([75, 10, 15])
    assert ideal(POLICY + "min = 40", "a", "a", "a", "b c") == approx([75, 2.5, 22.5])


def test_a_parents_max_bounds_its_leaves_together():
    text = '[classes.a]\nmax = 30\n[classes."a/x"]\nshare = 2\n[classes."a/y"]\n[classes.b]'
    assert ideal(text, *["a/x a/y"] * 4) == approx([20, 10, 0])


@given(strategies.policies(caps=False), strategies.nodes)
def test_the_ideal_leaves_no_cpu_idle_that_is_wanted(policy, nodes):
    allocation = ideal_allocation(policy, nodes)
    wanted = sum(min(cpus, sum(demand.values())) for cpus, demand in nodes)
    assert sum(allocation.values()) == approx(wanted, abs=1e-6)
    for name, cpus in allocation.items():
        assert cpus <= sum(min(size, demand.get(name, 0)) for size, demand in nodes) + 1e-6
