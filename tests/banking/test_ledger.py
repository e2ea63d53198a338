"""The ledger of past use: its arithmetic, its merging and its bounds."""

import math
import random

import pytest
from pytest import approx  # noqa: PT013

from rackbank.banking import ledger
from rackbank.banking.ledger import PastUseLedger, UsageAccount
from rackbank.banking.past_use import PastUse
from rackbank.banking.reports import UsageReport
from rackbank.banking.root import BudgetController
from rackbank.policy.file import parse_policy

POLICY = parse_policy('half_life = 100\nclasses."{user}" = { max = 2, max_over = 50 }', "test")


def book(past, seconds, policy=POLICY, **usage):
    past.book(policy.with_instances(usage), 16, usage, seconds)


def amounts(of, now):
    later = {name: each.as_of(now) for name, each in of.accounts.items()}
    return [x for _, e in sorted(later.items()) for x in (e.used, e.spent_s, e.debt_s)]


def test_usage_decays_the_same_in_one_step_as_in_many():
    whole, steps = PastUse(), PastUse()
    book(whole, 100, ana=1)
    for _ in range(200):
        book(steps, 0.5, ana=1)
    expected = 100 / math.log(2) / 2
    assert [p.ledger.accounts["ana"].used for p in (whole, steps)] == approx([expected] * 2)
    assert whole.ledger.accounts["ana"].as_of(300).used == approx(expected / 4)


@pytest.mark.parametrize("seed", range(10))
def test_old_copies_in_any_order_merge_to_the_latest(seed):
    rng, past, copies = random.Random(seed), PastUse(), []
    for step in range(1, 60):
        book(past, 5, **{name: rng.uniform(0, 9) for name in rng.sample("abcd", 2)})
        copies.append((past.ledger.rows(5 * step), 5 * step))
    merged = PastUseLedger()
    for rows, now in rng.sample(2 * copies, 2 * len(copies)):
        merged.merge(rows, now)
    assert amounts(merged, 300) == approx(amounts(past.ledger, 300))


@pytest.mark.parametrize("seed", range(10))
def test_what_roots_book_at_once_is_added_and_nothing_counts_twice(seed):
    rng, whole, sides, copies = random.Random(seed), PastUse(), [PastUse(), PastUse()], []
    for step in range(1, 40):
        cpus = [rng.uniform(1, 9) for _ in sides]
        book(whole, 5, ana=sum(cpus))
        for number, side in enumerate(sides):
            side.ledger.root = 2 * (step // 10) + number + 1
            book(side, 5, ana=cpus[number])
            copies.append((side.ledger.rows(5 * step), 5 * step))
        if step % 10 == 9:
            for side in sides:
                for rows, now in rng.sample(copies, len(copies)):
                    side.ledger.merge(rows, now)
    truth = whole.ledger.accounts["ana"].used
    assert [side.ledger.accounts["ana"].used for side in sides] == approx([truth] * 2)
    assert len(sides[0].ledger.accounts["ana"].by_root) == ledger.ROOTS_MAX


@pytest.mark.parametrize(
    ("limit", "steps", "spent_s"),
    [
        ("2", [(10, 4, 6)], 10 + 40),
        ("2", [(10, 4, 1)], 10 + 15),
        ("2", [(100, 4, 6)], 100),
        ("2", [(10, 4, 4), (500, 0.5, 0.5)], 0),
        ("2", [(500, 0.5, 0.5), (10, 4, 4)], 30),
        ("2", [(10, 4, 0), (200, 0, 0), (10, 0, 6)], 20),
        ('"12.5%"', [(10, 4, 4)], 10 + 10),
    ],
)
def test_buckets_merge_as_if_one_root_had_seen_both_sides(limit, steps, spent_s):
    """Each step has its seconds, and the CPUs used on either side."""
    policy = parse_policy(f"classes.ana = {{ max = {limit}, max_over = 100 }}", "test")
    sides, now = [PastUse(), PastUse()], 10
    sides[0].ledger.root, sides[1].ledger.root = 1, 2
    book(sides[0], 10, policy, ana=4)
    sides[1].ledger.merge(sides[0].ledger.rows(now), now)
    for seconds, *cpus in steps:
        now += seconds
        for side, used in zip(sides, cpus, strict=True):
            side.book(policy, 16, {"ana": used}, seconds, now=now)
    for rows in 2 * [side.ledger.rows(now) for side in sides]:
        for side in sides:
            side.ledger.merge(rows, now)
    merged = [side.ledger.accounts["ana"].as_of(now).spent_s for side in sides]
    assert merged == approx([spent_s] * 2)


def test_usage_from_history_is_not_added_to_what_roots_booked():
    past, later = PastUse(), PastUseLedger()
    past.ledger.root = 1
    book(past, 5, ana=1)
    used = past.ledger.accounts["ana"].used
    later.merge({"ana": (0, 0, 100, 0, 0, used, 0, 0)}, 5)
    later.merge(past.ledger.rows(5), 5)
    assert later.accounts["ana"].used == approx(used)


def test_a_bucket_in_percent_is_as_full_when_the_capacity_has_fallen_and_come_back():
    policy = parse_policy('classes.a = { max = "10%", max_over = 100 }', "test")
    past = PastUse()
    past.book(policy, 100, {"a": 60}, 10)
    past.book(policy, 10, {"a": 1}, 10)
    assert past.allowances(policy, 100) == approx({"a": 500})


def test_a_shorter_max_over_refills_in_that_time():
    past, shorter = PastUse(), parse_policy('classes."{user}" = { max = 2, max_over = 10 }', "test")
    book(past, 50, ana=4)
    book(past, 5, shorter)
    assert past.allowances(shorter.with_instances(["ana"]), 16) == approx({"ana": 10})


def test_the_class_idle_for_longest_makes_room_and_empty_accounts_go(monkeypatch):
    monkeypatch.setattr(ledger, "ACCOUNTS_MAX", 2)
    kept = PastUseLedger()
    for name, used in [("a", 1), ("b", 1), ("a", 1), ("c", 1000)]:
        kept.put(name, UsageAccount(0, half_life=1, used=used))
    assert [*kept.rows(0)] == ["a", "c"]
    kept.prune(10)
    assert [*kept.rows(10)] == ["c"]


def test_a_class_whose_jobs_wait_has_its_factor_as_if_it_ran():
    root = BudgetController()
    root.allocate(POLICY, UsageReport(16, {"ana": (16, 16, 1)}), elapsed_s=1)
    assert root.factors() == approx({"ana": 1})
    assert root.factors(["bo"])["bo"] == 2


@pytest.mark.parametrize("capacity", [0.15, 0.8, 64])
def test_a_hog_yields_as_much_in_a_tiny_cluster_as_in_a_large_one(capacity):
    policy = parse_policy('half_life = "7d"\nclasses."{user}".share = 1', "test")
    tree, past = policy.with_instances(["hog", "new"]), PastUse()
    past.book(tree, capacity, {"hog": capacity}, 10)
    factors = past.factors(tree, capacity, dict.fromkeys(tree.leaves, capacity / 2))
    assert factors == approx({"hog": 0.5, "new": 2})
