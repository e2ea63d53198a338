"""Hundreds of busy units each run for a tick, so a period's usage is off by up to 20 points.

The whole loop runs here: the node's controller, banking, and the dead band.
"""

import heapq
import random
from collections import Counter

import pytest

from rackbank.banking.adoption.measure import TICK_S_MAX, TickSmoother
from rackbank.banking.adoption.planner import WritePlan
from rackbank.banking.adoption.reuse import ReusingPlanner
from rackbank.banking.adoption.units import CgroupState, UnitDemand
from rackbank.banking.measure import ClassReading, Measurement
from rackbank.banking.node import NodeController
from rackbank.banking.reports import sum_reports
from rackbank.banking.root import BudgetController
from rackbank.banking.tickets import divide_allocation
from rackbank.policy.file import parse_policy
from tests.simulated import POLICY

ABC = parse_policy(POLICY, "test")
PERIOD, TICK = 0.5, 0.004


class Node:
    """One CPU, which gives each tick to the unit that has had least for its weight."""

    def __init__(self, counts, rng):
        self.work = [
            UnitDemand(f"/{name}{i}", name, 1.0, 0.0)
            for name in counts
            for i in range(counts[name])
        ]
        self.settings = {each.path: CgroupState(1024) for each in self.work}
        self.queue = [(0.0, each.path, each.service_class) for each in self.work]
        heapq.heapify(self.queue)
        self.controller = NodeController(1.0)
        self.planner = ReusingPlanner("/", None, 1.0, 1024, (2, 262_144))
        self.counts, self.rng, self.smoother, self.plan = counts, rng, TickSmoother(), WritePlan()
        self.used, self.writes = Counter(), 0

    def measure(self):
        ticks, ticks_run = round(PERIOD / TICK) + self.rng.randint(-3, 3), Counter()
        for _ in range(ticks):
            had, path, name = self.queue[0]
            ticks_run[name] += 1
            had += self.rng.gauss(1, 0.002) / (self.settings[path].weight or 1024)
            heapq.heapreplace(self.queue, (had, path, name))
        self.used += ticks_run
        readings = {
            name: ClassReading(
                ticks_run[name] / ticks,
                1.0,
                needy=True,
                starved=True,
                dead_band_ratio=self.plan.dead_band_ratios.get(name, 1),
            )
            for name in self.counts
        }
        return Measurement(
            1.0, self.smoother.smooth(readings, self.plan.expected, self.counts, PERIOD)
        )

    def report(self):
        report, self.basis = self.controller.report(ABC, self.measure())
        return report

    def follow(self, now, allocation):
        self.controller.apply_grant(ABC, allocation, self.basis)
        controls = self.controller.controls(ABC)
        plan = self.plan = self.planner.plan(now, controls, 1.0, self.work, self.settings)
        for path, weight in plan.weights.items():
            self.settings[path].weight = weight
        self.writes += len(plan.weights)


def run(places, seed, seconds=60):
    """The most writes a second on any node, and each class's part, once 15 s have passed."""
    rng, controller = random.Random(seed), BudgetController()
    nodes = [Node(counts, rng) for counts in places]
    for period in range(-round(15 / PERIOD), round(seconds / PERIOD)):
        if period == 0:
            for node in nodes:
                node.used, node.writes = Counter(), 0
        reports = [node.report() for node in nodes]
        grants = divide_allocation(controller.allocate(ABC, sum_reports(reports)), reports)
        for node, allocation in zip(nodes, grants, strict=True):
            node.follow(period * PERIOD, allocation)
    used = sum((node.used for node in nodes), Counter())
    parts = {name: ticks / used.total() for name, ticks in used.items()}
    return max(node.writes for node in nodes) / seconds, parts


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "places",
    [
        [{"a": 100, "b": 70, "c": 30}],
        [{"a": 67, "b": 67, "c": 66}],
        [{"a": 100, "b": 70, "c": 30}, {"a": 120, "b": 80}],
    ],
)
def test_shares_hold_at_under_a_write_a_second(places, seed):
    writes, parts = run(places, seed)
    assert writes < 1
    assert parts == pytest.approx({"a": 0.6, "b": 0.3, "c": 0.1}, abs=0.015)


def smoothed(smoother, usage, expected, queued=50, **options):
    readings = {
        name: ClassReading(cpus, 1.0, **options) for name, cpus in zip("ab", usage, strict=True)
    }
    expected, queued = dict(zip("ab", expected, strict=True)), dict.fromkeys("ab", queued)
    return [each.usage for each in smoother.smooth(readings, expected, queued, PERIOD).values()]


def test_a_new_weight_shows_at_once():
    smoother = TickSmoother()
    for parts in ([0.5, 0.5], [0.9, 0.1], [0.2, 0.8]):
        assert smoothed(smoother, parts, parts) == pytest.approx(parts)


def test_a_kernel_that_keeps_shorting_a_class_is_found_out_within_a_tick_for_each_unit():
    smoother = TickSmoother()
    counted = [smoothed(smoother, [0.3, 0.7], [0.5, 0.5], queued=10) for _ in range(40)]
    assert counted[-1] == pytest.approx([0.3, 0.7])
    assert [sum(each) for each in counted] == pytest.approx([1] * 40)
    assert sum(a - 0.3 for a, _ in counted) * PERIOD == pytest.approx(10 * TICK_S_MAX)


@pytest.mark.parametrize("options", [{"queued": 3}, {"throttled": 0.1}])
def test_a_short_queue_or_a_capped_class_is_read_as_it_is(options):
    assert smoothed(TickSmoother(), [0.3, 0.7], [0.5, 0.5], **options) == [0.3, 0.7]
