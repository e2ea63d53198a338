"""The six steps of ticket banking, and the division of an allocation down a tree."""

import math

from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from rackbank.banking import tickets
from rackbank.banking.reports import Allocation, UsageReport, sum_reports
from rackbank.banking.tickets import divide_allocation
from tests.banking.strategies import CPUS

NAMES = st.sampled_from("abc")
BUSY = st.floats(0.001, 64)
reports = st.lists(
    st.builds(
        UsageReport,
        CPUS,
        st.dictionaries(NAMES, st.tuples(CPUS, CPUS, BUSY)),
        st.dictionaries(NAMES, st.tuples(BUSY, CPUS, CPUS, CPUS)),
    ),
    min_size=1,
    max_size=12,
)
AMOUNTS = st.floats(1e-20, 1e20)
grants = st.builds(
    Allocation, CPUS, st.dictionaries(NAMES, AMOUNTS), st.dictionaries(NAMES, st.tuples(CPUS, CPUS))
)


def test_the_six_steps_on_a_worked_example():
    asks = [1.0, 5.0]
    account = tickets.deposit(granted=12, children=2)
    assert account == tickets.TicketAccount([0, 0], balance=12)
    tickets.reallocate(account, asks)
    assert account == tickets.TicketAccount([1, 5], balance=6)
    tickets.compare(account, granted=12)
    assert account == tickets.TicketAccount([1, 5], balance=6)
    tickets.settle(account, granted=12)
    assert account.balance == 6
    tickets.reward(account, asks, capacities=[8, 8])
    assert account.tickets == approx([2, 10])
    tickets.clear(account, granted=12)
    assert account.balance == 0


def test_when_over_allocated_every_child_gives_back_in_proportion():
    account = tickets.TicketAccount([2.0, 6.0])
    tickets.compare(account, granted=4)
    assert account == tickets.TicketAccount([1, 3], balance=4)


def test_tickets_that_nobody_asks_for_go_by_capacity():
    assert tickets.bank_tickets(8, [0, 0], capacities=[1, 3]) == [2, 6]


@given(AMOUNTS, st.lists(st.tuples(CPUS, CPUS, BUSY), min_size=1, max_size=12))
def test_tickets_follow_the_asks_alone_whatever_was_used(granted, loads):
    children = [UsageReport(8, {"a": load}) for load in loads]
    allocations = divide_allocation(Allocation(8, {"a": granted}), children)
    asked = sum(ask for _, _, ask in loads)
    expected = [granted * ask / asked for _, _, ask in loads]
    assert [each.tickets["a"] for each in allocations] == approx(expected, rel=1e-9, abs=0)


@given(grants, reports)
def test_tickets_are_conserved(granted, children):
    allocations = divide_allocation(granted, children)
    for name, total in granted.tickets.items():
        tickets = [allocation.tickets.get(name, 0.0) for allocation in allocations]
        assert math.fsum(tickets) == approx(total, rel=1e-9, abs=0)
        assert min(tickets) >= 0
    for name, (quota, _) in granted.quotas.items():
        claimed = any(name in child.quota_claims for child in children)
        assert sum(a.quotas.get(name, [0])[0] for a in allocations) == approx(quota * claimed)


@given(grants, reports, st.randoms(use_true_random=False))
def test_a_tree_gives_what_one_manager_gives(granted, nodes, rng):
    def through_a_tree(granted, nodes):
        if len(nodes) == 1:
            return [granted]
        cuts = sorted(rng.sample(range(1, len(nodes)), rng.randint(1, min(3, len(nodes) - 1))))
        groups = [nodes[low:high] for low, high in zip([0, *cuts], [*cuts, None], strict=True)]
        parts = divide_allocation(granted, [sum_reports(group) for group in groups])
        return [a for pair in zip(parts, groups, strict=True) for a in through_a_tree(*pair)]

    total = sum_reports(nodes)
    granted.tickets = {n: t for n, t in granted.tickets.items() if n in total.loads}
    granted.quotas = {n: q for n, q in granted.quotas.items() if n in total.quota_claims}
    for deep, flat in zip(
        through_a_tree(granted, nodes), divide_allocation(granted, nodes), strict=True
    ):
        assert deep.tickets == approx(flat.tickets, rel=1e-9, abs=0)
        assert deep.quotas == {name: approx(row) for name, row in flat.quotas.items()}


@given(grants, reports, st.randoms(use_true_random=False))
def test_the_order_of_children_does_not_matter(granted, children, rng):
    order = rng.sample(range(len(children)), len(children))
    shuffled = [children[index] for index in order]
    allocations = divide_allocation(granted, children)
    assert divide_allocation(granted, shuffled) == [allocations[index] for index in order]
    assert sum_reports(shuffled) == sum_reports(children)
