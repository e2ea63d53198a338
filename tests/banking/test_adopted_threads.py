"""Adopted work on 128 CPUs, under both of the kernel's rules, with the whole loop running."""

import random
from collections import Counter

import pytest

from rackbank.banking.adoption.measure import (
    UnitLoad,
    divide_by_each_rule,
    total_rates,
    update_means,
)
from rackbank.banking.adoption.planner import UNSHARED_S, WritePlan
from rackbank.banking.adoption.reuse import ReusingPlanner
from rackbank.banking.adoption.units import CgroupState, UnitDemand
from rackbank.banking.measure import CpuRates, Measurement, NodeUse, reading_of
from rackbank.banking.node import NodeController
from rackbank.banking.root import BudgetController
from rackbank.banking.tickets import divide_allocation
from rackbank.banking.water_filling import water_fill
from rackbank.banking.weights import scale_weights
from rackbank.policy.file import parse_policy
from rackbank.policy.matching import cgroup_contains, cgroup_parent

CPUS, PERIOD, OWN = 128, 0.5, "/rackbank"
SHARES = {"a": 60, "b": 30, "c": 10}
POLICY = parse_policy("".join(f"[classes.{n}]\nshare = {s}\n" for n, s in SHARES.items()), "test")
SSHD = {"/s/sshd": (None, 0)}


class Node:
    """An agent on a kernel that shares CPU level by level, among threads that never sleep."""

    def __init__(self, units, per_thread):
        """`units` maps paths to a class and a number of threads."""
        self.units, self.per_thread, self.now, self.writes = dict(units), per_thread, 0.0, 0
        self.states, self.loads, self.own_weights = {}, {}, {}
        self.planner, self.plan = ReusingPlanner("/", OWN, CPUS, 100, (1, 10_000)), WritePlan()
        self.controller, self.root = NodeController(CPUS), BudgetController()

    def weight(self, path):
        return self.own_weights.get(path) or self.states.get(path, CgroupState(100)).weight or 100

    def threads(self, path):
        return min(CPUS, sum(n for p, (_, n) in self.units.items() if cgroup_contains(path, p)))

    def effective(self, path):
        spread, shares = max(1, self.threads(path)), self.weight(path) * 10.24
        return spread * (shares if self.per_thread else max(2, shares // spread))

    def usage(self, path="/", cpus=CPUS):
        if path in self.units:
            return {path: cpus}
        depth = path.rstrip("/").count("/") + 2
        beneath = [p for p in self.units if cgroup_contains(path, p)]
        children = sorted({"/".join(p.split("/")[:depth]) for p in beneath})
        parts = water_fill(cpus, [(self.effective(p), 0, self.threads(p)) for p in children])
        pairs = zip(children, parts, strict=True)
        return {unit: got for child, part in pairs for unit, got in self.usage(child, part).items()}

    def measure(self):
        usage, by_class, work = self.usage(), {}, []
        for path, (name, _) in self.units.items():
            threads, load = self.threads(path), self.loads.setdefault(path, UnitLoad())
            load.record(CpuRates(usage[path], threads, threads, usage[path] < threads, 0.0))
            by_class.setdefault(name, []).append(load)
        for loads in by_class.values():
            update_means(loads, CPUS)
        for path, (name, _) in self.units.items():
            load = self.loads[path]
            work.append(
                UnitDemand(path, name, load.mean_demand, load.mean_usage, load.mean_runnable)
            )
            while path != "/":
                self.states.setdefault(path, CgroupState(100))
                path = cgroup_parent(path)
        capacity = CPUS - sum(load.usage for load in by_class.pop(None, []))
        weights = {path: self.weight(path) / 100 for path in self.states}
        by_rule, readings = divide_by_each_rule("/", capacity, work, weights), {}
        for name, loads in by_class.items():
            each = readings[name] = reading_of(
                total_rates(loads, CPUS), NodeUse(capacity, capacity)
            )
            each.dead_band_ratio = self.plan.dead_band_ratios.get(name, 1.0)
            each.by_rule = by_rule[name]
        return Measurement(capacity, readings), work

    def run(self, periods, **options):
        """Returns each class's mean usage."""
        used = Counter()
        for _ in range(periods):
            self.now += PERIOD
            measured, work = self.measure()
            used.update({name: each.usage / periods for name, each in measured.readings.items()})
            report, basis = self.controller.report(POLICY, measured)
            (grant,) = divide_allocation(self.root.allocate(POLICY, report), [report])
            self.controller.apply_grant(POLICY, grant, basis)
            self.controls = self.controller.controls(POLICY)
            plan = self.plan = self.planner.plan(
                self.now, self.controls, measured.capacity, work, self.states, **options
            )
            for path, weight in plan.weights.items():
                self.states[path].weight = weight
            own = scale_weights(plan.own, 1, 10_000)
            self.own_weights = {f"{OWN}/{name}": weight for name, weight in own.items()}
            self.writes += len(plan.weights)
        return dict(used)

    def due(self, points=1):
        wanted = [sum(n for each, n in self.units.values() if each == name) for name in SHARES]
        bids = [(share, 0, cpus) for share, cpus in zip(SHARES.values(), wanted, strict=True)]
        due = dict(zip(SHARES, water_fill(CPUS, bids), strict=True))
        return pytest.approx(due, abs=points * CPUS / 100)


def many(prefix, name, count, threads):
    return {f"{prefix}{name}{number}": (name, threads) for number in range(count)}


LAYOUTS = {
    "siblings": {"/s/a": ("a", 90), "/s/b": ("b", 2000), "/s/c": ("c", 16)},
    "beside sshd": {"/s/a": ("a", 90), "/s/b": ("b", 2000), "/s/c": ("c", 16)} | SSHD,
    "two threads": {"/s/a": ("a", 2), "/s/b": ("b", 200), "/s/c": ("c", 2000)} | SSHD,
    "at the top": {"/a": ("a", 100), "/b": ("b", 50), "/c": ("c", 2000)},
    "one unit and many": {"/s/c": ("c", 2000), "/s/b": ("b", 128)} | many("/s/", "a", 64, 2) | SSHD,
    "nested": {"/s/x/a": ("a", 60), "/s/x/b": ("b", 2), "/s/c": ("c", 2000), "/vm/a": ("a", 40)}
    | many("/vm/t/", "b", 8, 8)
    | SSHD,
    "with exec": {f"{OWN}/a": ("a", 90), f"{OWN}/c": ("c", 20), "/s/b": ("b", 2000)} | SSHD,
}
both_rules = pytest.mark.parametrize("per_thread", [False, True])


@both_rules
@pytest.mark.parametrize("layout", LAYOUTS)
def test_shares_hold_with_few_writes(layout, per_thread):
    node = Node(LAYOUTS[layout], per_thread)
    node.run(12)
    node.writes = 0
    # At the top, where weights can't be scaled up, the older rule rounds b's in steps of a fifth.
    assert node.run(24) == node.due(2 if (layout, per_thread) == ("with exec", False) else 1)
    assert node.writes < 24 * PERIOD
    if per_thread:
        assert node.plan.expected == pytest.approx(node.run(1), abs=0.1)
    else:
        assert not node.controls.threads


@pytest.mark.parametrize("layout", ["beside sshd", "one unit and many", "nested"])
def test_the_rule_is_learned_and_kept_until_it_is_switched(layout):
    node = Node(LAYOUTS[layout], per_thread=True)
    for node.per_thread in (True, False, True):
        node.run(16)
        for _ in range(10):
            node.run(1)
            assert bool(node.controls.threads) == node.per_thread
        assert node.run(12) == node.due()


def test_threads_that_come_and_go_cost_few_writes_and_a_jump_is_followed():
    rng, node = random.Random(1), Node(LAYOUTS["nested"], per_thread=True)
    node.run(12)
    node.writes, used = 0, Counter()
    for _ in range(60):
        for path, (name, threads) in LAYOUTS["nested"].items():
            node.units[path] = name, round(threads * rng.gauss(1, 0.1))
        used.update({name: cpus / 60 for name, cpus in node.run(1).items()})
    assert dict(used) == node.due()
    assert node.writes < 60 * PERIOD
    node.units = LAYOUTS["nested"] | {"/s/x/b": ("b", 500)}
    node.run(3)
    assert node.run(12) == node.due()


@both_rules
@pytest.mark.parametrize("layout", ["beside sshd", "two threads", "one unit and many", "nested"])
def test_sshd_keeps_its_share_among_its_siblings(layout, per_thread):
    node, untouched = Node(LAYOUTS[layout], per_thread), Node(LAYOUTS[layout], per_thread)
    node.run(20)
    busy = [p for p in node.states if cgroup_parent(p) == "/s" and node.threads(p)]
    assert sum(map(node.effective, busy)) <= 1.05 * sum(map(untouched.effective, busy))


def test_weights_are_scaled_up_only_while_that_takes_from_no_other_work():
    def total():
        return sum(map(node.weight, LAYOUTS["siblings"]))

    node = Node(LAYOUTS["siblings"], per_thread=False)
    node.run(4)
    assert total() == pytest.approx(16 * 300, rel=0.05)
    node.units |= SSHD
    node.run(1)
    assert total() == pytest.approx(300, rel=0.05)
    del node.units["/s/sshd"], node.states["/s/sshd"]
    node.run(4)
    assert total() == pytest.approx(300, rel=0.15)
    node.now += UNSHARED_S
    node.run(1)
    assert total() == pytest.approx(16 * 300, rel=0.05)
    node.run(1, shared=["/s"])
    assert total() == pytest.approx(300, rel=0.05)


@pytest.mark.parametrize("parent", ["", "/user.slice", "/system.slice"])
def test_weights_are_never_scaled_up_beside_kernel_threads_or_logins(parent):
    node = Node({f"{parent}/{name}": (name, 200) for name in SHARES}, per_thread=False)
    node.run(4)
    assert sum(map(node.weight, node.units)) == pytest.approx(300, rel=0.05)


def test_a_node_that_is_a_quota_takes_threads_for_no_rule():
    controller = NodeController(8)
    for _ in range(4):
        readings = {
            name: reading_of(CpuRates(threads / 10, threads, threads, 0.9, 0.0), NodeUse(8, 8))
            for name, threads in {"a": 4, "b": 76}.items()
        }
        controller.report(POLICY, Measurement(8, readings, is_quota=True))
        assert not controller.controls(POLICY).threads
