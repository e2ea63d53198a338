"""Pods on a model of the kernel's nested weights and quotas, with the whole loop running."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest

from rackbank.banking.adoption.measure import UnitLoad, total_rates, update_means
from rackbank.banking.adoption.planner import WritePlan, WritePlanner
from rackbank.banking.adoption.pods import kubelet_weight, request_of
from rackbank.banking.adoption.units import CgroupState, UnitDemand, with_ancestors
from rackbank.banking.budgets import entitlements
from rackbank.banking.explanation import explain
from rackbank.banking.losses import ClusterTotals
from rackbank.banking.measure import CpuRates, Measurement, NodeUse, reading_of
from rackbank.banking.node import NodeController
from rackbank.banking.reports import sum_reports
from rackbank.banking.root import BudgetController
from rackbank.banking.tickets import divide_allocation
from rackbank.banking.water_filling import water_fill
from rackbank.policy.file import parse_policy
from rackbank.policy.matching import cgroup_parent

PERIOD = 0.5
PODS, BURSTABLE, BEST_EFFORT = "/kubepods", "/kubepods/burstable", "/kubepods/besteffort"
SYSTEM = "/system.slice"
V1, V2 = (1024, (2, 262_144)), (100, (1, 10_000))


def policy_of(**keys):
    shares = {"a": 60, "b": 30, "c": 10}
    tables = (f"[classes.{n}]\nshare = {s}\n{keys.get(n, '')}\n" for n, s in shares.items())
    return parse_policy("".join(tables), "test")


@dataclass
class Work:
    """A pod, or with a `path` a service."""

    name: str | None
    request: float = 0.0
    limit: float = math.inf
    wants: float = 1.0
    path: str = ""
    used: float = 0.0

    @property
    def parent(self):
        return PODS if self.request == self.limit else BURSTABLE if self.request else BEST_EFFORT


def pods(count, *arguments, **keywords):
    return [Work(*arguments, **keywords) for _ in range(count)]


class Node:
    def __init__(self, cpus, work, kernel=V2):
        self.cpus, self.default, self.work, self.writes = cpus, kernel[0], {}, 0
        self.states, self.loads, self.plan = {}, defaultdict(UnitLoad), WritePlan()
        self.planner, self.controller = WritePlanner("/", None, cpus, *kernel), NodeController(cpus)
        self.states[SYSTEM] = CgroupState(self.default)
        self.states[PODS] = CgroupState(kubelet_weight(cpus, self.default))
        for each in work:
            self.add(each)

    def add(self, each):
        path = each.path or f"{each.parent}/pod{len(self.work)}"
        weight = self.default if each.path else kubelet_weight(each.request, self.default)
        self.work[path] = each
        self.states[path] = CgroupState(weight, each.limit if each.limit < math.inf else None)
        self.loads[path].limit = each.limit
        self.sync()

    def sync(self):
        """What the kubelet does each minute."""
        for path in (BURSTABLE, BEST_EFFORT):
            requested = sum(each.request for each in self.work.values() if each.parent == path)
            self.states[path] = CgroupState(kubelet_weight(requested, self.default))

    def weight(self, path):
        return self.states[path].weight or self.states[path].original_weight

    def divide(self):
        wants = defaultdict(Counter)
        for path, each in self.work.items():
            quota = self.states[path].quota
            cpus = min(each.wants, each.limit, quota.cpus if quota else math.inf)
            while path != "/":
                wants[cgroup_parent(path)][path] += cpus
                path = cgroup_parent(path)
        given = {"/": self.cpus}
        for path in sorted(wants, key=len):
            bids = [(self.weight(child), 0, cpus) for child, cpus in wants[path].items()]
            given.update(zip(wants[path], water_fill(given[path], bids), strict=True))
        return given

    def measure(self):
        given, by_class, self.demands = self.divide(), defaultdict(list), []
        for path, each in self.work.items():
            quota, usage = self.states[path].quota, given[path]
            throttled = each.wants - usage if quota and usage >= quota.cpus - 1e-9 else 0.0
            waiting = float(usage < each.wants - 1e-9)
            self.loads[path].record(CpuRates(usage, each.wants, each.wants, waiting, throttled))
            by_class[each.name].append(self.loads[path])
        for loads in by_class.values():
            update_means(loads, self.cpus)
        for path, each in self.work.items():
            load, weight = self.loads[path], self.states[path].original_weight
            request = None if each.path else request_of(path, each.request, weight, self.default)
            means = load.mean_demand, load.mean_usage, load.mean_runnable
            self.demands.append(UnitDemand(path, each.name, *means, request=request))
        capacity = self.cpus - sum(load.usage for load in by_class.pop(None, []))
        use, readings = NodeUse(capacity, sum(e.usage for v in by_class.values() for e in v)), {}
        for name, loads in by_class.items():
            each = readings[name] = reading_of(total_rates(loads, self.cpus), use)
            each.dead_band_ratio = self.plan.dead_band_ratios.get(name, 1.0)
            each.requested = sum(e.floor for e in self.demands if e.service_class == name)
        return Measurement(capacity, readings)

    def steer(self, now, policy, capacity):
        controls = self.controller.controls(policy)
        plan = self.plan = self.planner.plan(now, controls, capacity, self.demands, self.states)
        for path in with_ancestors(self.demands) - {"/"}:
            state = self.states[path]
            state.weight = plan.weights.get(path, state.weight) if path in plan.governed else None
            state.quota = plan.quotas.get(path, state.quota) if path in plan.capped else None
        self.writes += len(plan.weights) + len(plan.quotas)


class Cluster:
    def __init__(self, policy, *nodes):
        self.policy, self.nodes, self.root, self.now = policy, nodes, BudgetController(), 0.0

    def run(self, seconds):
        """Returns each class's mean usage, and leaves each pod's in `used`."""
        periods, used = round(seconds / PERIOD), Counter()
        for node in self.nodes:
            for each in node.work.values():
                each.used = 0.0
        for _ in range(periods):
            self.now += PERIOD
            sent = []
            for node in self.nodes:
                if self.now % 60 == 0:
                    node.sync()
                sent.append(node.controller.report(self.policy, node.measure(), elapsed_s=PERIOD))
                for path, each in node.work.items():
                    each.used += node.loads[path].usage / periods
                    used[each.name] += node.loads[path].usage / periods
            reports = [report for report, _ in sent]
            self.total = sum_reports(reports)
            granted = self.root.allocate(self.policy, self.total, elapsed_s=PERIOD)
            grants = divide_allocation(granted, reports)
            for node, grant, (report, basis) in zip(self.nodes, grants, sent, strict=True):
                node.controller.apply_grant(self.policy, grant, basis)
                node.steer(self.now, self.policy, report.capacity)
        return dict(used)

    def settled(self, seconds=60):
        self.run(15)
        return self.run(seconds)

    def explain(self, name):
        total = self.total
        usage, demand = ({n: load[i] for n, load in total.loads.items()} for i in (0, 1))
        throttled = {n: claim[1] for n, claim in total.quota_claims.items()}
        figures = total.capacity, usage, demand, total.contention, {}, throttled
        return explain(
            self.policy, name, ClusterTotals(*figures, requests=total.requests), "banking"
        )


def points(used):
    total = sum(cpus for name, cpus in used.items() if name)
    return {name: 100 * cpus / total for name, cpus in used.items() if name}


def machine():
    """The kubelet, the agent's pod and kube-proxy."""
    kubelet = Work(None, wants=0.25, path=f"{SYSTEM}/kubelet.service")
    return [kubelet, Work(None, 0.1, wants=0.15), Work(None, wants=0.01)]


@pytest.mark.parametrize("kernel", [V1, V2])
@pytest.mark.parametrize("cpus", [1, 2, 8])
def test_a_best_effort_namespace_gets_its_share_through_the_kubelets_resets(cpus, kernel):
    def of(count, name, request=0.0):
        return pods(count, name, request, wants=cpus)

    first = Node(cpus, [*machine(), *of(3, "a"), *of(2, "b", 0.02), *of(1, "c", 0.03)], kernel)
    second = Node(cpus, [*machine(), *of(2, "a"), *of(1, "b", 0.02), *of(1, "b")], kernel)
    second.add(Work("b", 0.03, limit=0.03))
    cluster = Cluster(policy_of(), first, second)
    assert points(cluster.settled(120)) == pytest.approx({"a": 60, "b": 30, "c": 10}, abs=1)
    assert first.writes + second.writes < 2 * 135


@pytest.mark.parametrize("kernel", [V1, V2])
@pytest.mark.parametrize("keys", ["", "max = 0.2", "max = 0"])
def test_a_pod_gets_its_request_above_its_share_and_its_max(keys, kernel):
    large, small = Work("c", 1.2, wants=2), Work("b", 0.3, limit=0.3)
    node = Node(2, [*pods(4, "a"), *pods(3, "b"), small, large, Work("c")], kernel)
    cluster = Cluster(policy_of(c=keys), node)
    used = cluster.settled()
    assert large.used > 1.2
    assert small.used > 0.29
    assert used == pytest.approx({"a": 0.44, "b": 0.3, "c": 1.26}, abs=0.06)
    assert (cluster.explain("c").limit, cluster.explain("a").limit) == ("requests", "requests")
    assert "c 1.2" in cluster.explain("a").text
    assert not cluster.root.min_boosts()


def test_requests_above_a_max_leave_no_debt():
    large = Work("c", 1.0)
    cluster = Cluster(policy_of(c="max = 0.4"), node := Node(2, [large]))
    cluster.settled(200)
    large.wants = 0.0
    node.add(Work("c"))
    assert cluster.settled(20)["c"] == pytest.approx(0.4, rel=0.005)


def test_one_max_holds_over_nodes_whose_pods_request_different_amounts():
    large = Work("a", 0.7)
    nodes = Node(2, [large, *pods(2, "b")]), Node(2, [*pods(3, "a"), Work("a", 0.1)])
    used = Cluster(policy_of(a="max = 1"), *nodes).settled()
    assert used["a"] == pytest.approx(1, rel=0.03)
    assert large.used > 0.69


def test_nothing_is_throttled_below_a_max():
    nodes = Node(2, pods(2, "a", wants=0.35)), Node(2, pods(1, "a", 0.1, wants=0.2))
    assert Cluster(policy_of(a="max = 1"), *nodes).run(30)["a"] == pytest.approx(0.9)


@pytest.mark.parametrize("kernel", [V1, V2])
@pytest.mark.parametrize("request_", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("wants", [0.05, 2.0])
def test_a_pod_in_no_class_loses_nothing(wants, request_, kernel):
    other = Work(None, request_, wants=wants)
    node = Node(4, [other, *pods(4, "a", wants=2), *pods(2, "b", 0.25, wants=2)], kernel)
    (path,) = (path for path, each in node.work.items() if each is other)
    before, cluster = node.divide()[path], Cluster(policy_of(), node)
    used = cluster.settled()
    assert other.used >= 0.97 * before
    assert node.weight(path) >= node.states[path].original_weight
    assert 100 * used["a"] / (used["a"] + used["b"]) == pytest.approx(66.7, abs=1.5)


def test_a_pod_in_no_class_keeps_its_weight_where_the_others_can_be_scaled_down():
    node = Node(2, [Work(None, 0.25), *pods(2, "a", 0.1), *pods(2, "b", 0.1)], V1)
    Cluster(policy_of(), node).settled(5)
    assert [state.weight is None for p, state in node.states.items() if "/pod" in p] == [
        1,
        0,
        0,
        0,
        0,
    ]


def test_a_new_pod_has_about_its_request_before_anything_is_written():
    node = Node(8, [*pods(4, "a", wants=4), *pods(2, "b", 0.5, wants=4)])
    Cluster(policy_of(), node).settled(5)
    node.work[path := f"{PODS}/pod99"] = Work("c", 1.0, limit=1.0)
    node.states[path] = CgroupState(kubelet_weight(1.0, 100))
    assert node.divide()[path] > 0.85


def test_pods_gain_nothing_on_the_kubelet():
    kubelet = Work(None, wants=1.0, path=f"{SYSTEM}/kubelet.service")
    node = Node(2, [kubelet, Work("c", path=f"{SYSTEM}/cron.service"), *pods(4, "a")])
    before = node.divide()[kubelet.path]
    Cluster(policy_of(), node).settled(10)
    assert kubelet.used >= 0.999 * before
    assert node.weight(PODS) <= node.states[PODS].original_weight


def test_requests_come_before_another_class_min():
    demand = {"a": 4.0, "c": 4.0}
    entitled = entitlements(policy_of(a="min = 3"), 4, demand, {"c": 2.0})
    assert (entitled["a"].target, entitled["c"].target) == pytest.approx((2, 2))


@pytest.mark.parametrize(
    ("parent", "stated", "weight", "default", "expected"),
    [
        (BURSTABLE, 0.25, 10, 100, 0.25),
        (BURSTABLE, 2.0, 10, 100, 0.243),
        (BURSTABLE, None, 79, 100, 2.01),
        (BURSTABLE, None, 256, 1024, 0.25),
        (BURSTABLE, None, 2, 1024, 0),
        (BEST_EFFORT, None, 100, 100, 0),
    ],
)
def test_a_request_is_what_the_kubelet_has_applied(parent, stated, weight, default, expected):
    assert request_of(f"{parent}/pod1", stated, weight, default) == pytest.approx(
        expected, abs=1e-3
    )
