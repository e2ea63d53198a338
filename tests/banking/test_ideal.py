"""The ideal allocation, against placements worked out by hand, and against a linear programme."""

import random

import numpy as np
import pytest
from hypothesis import given
from pytest import approx  # noqa: PT013
from scipy.optimize import linprog

from rackbank.banking.budgets import entitlements, node_shares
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


@pytest.mark.parametrize("seed", range(30))
def test_a_linear_programme_confirms_that_the_ideal_is_feasible_and_max_min_fair(seed):
    """The `reserves` baselines and the judge share the ideal's solver, so it needs its own check.

    No class can get more, unless it takes from a class that is no better off for its budget.
    """
    rng, names = random.Random(seed), "abcde"
    text = "".join(f"[classes.{name}]\nshare = {rng.randint(1, 10)}\n" for name in names)
    policy = parse_policy(text + f'max = "{rng.randint(5, 40)}%"', "test")
    cpus = np.array([rng.choice([2, 8, 32]) for _ in range(8)], float)
    demand = cpus * [[rng.choice([0, 0, rng.random(), 1]) for _ in cpus] for _ in names]
    nodes = [(size, dict(zip(names, demand[:, i], strict=True))) for i, size in enumerate(cpus)]
    found = np.array([*ideal_allocation(policy, nodes).values()])

    entitled = entitlements(policy, cpus.sum(), dict(zip(names, demand.sum(1), strict=True)))
    for_budget = found / [entitled[name].budget for name in names]
    node_mins = [share.node_min for share in node_shares(policy, cpus.sum()).values()]
    # One variable for each class on each node.
    bounds = np.column_stack([np.minimum(demand, np.outer(node_mins, cpus)).flat, demand.flat])
    by_class = np.kron(np.eye(len(names)), np.ones(len(cpus)))
    limited = np.vstack([np.kron(np.ones(len(names)), np.eye(len(cpus))), by_class[-1]])
    limits = [*cpus, policy.classes["e"].cap(cpus.sum())]

    def most_for(index, protected):
        rows = np.vstack([limited, -by_class[protected]])
        result = linprog(-by_class[index], rows, [*limits, *1e-7 - found[protected]], bounds=bounds)
        assert result.success
        return -result.fun

    most_for(0, found >= 0)  # All the totals fit at once.
    for index, cpus_found in enumerate(found):
        no_better_off = for_budget <= for_budget[index] + 1e-9
        assert most_for(index, no_better_off) == approx(cpus_found, abs=1e-5)
