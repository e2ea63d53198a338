"""The weights that are written, judged by a kernel that shares CPU level by level."""

import gc
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbank.banking.adoption.reuse import ReusingPlanner
from rackbank.banking.adoption.units import CgroupClaim, CgroupState, UnitDemand
from rackbank.banking.bandwidth import Bandwidth
from rackbank.banking.water_filling import water_fill
from rackbank.banking.weights import Controls
from rackbank.policy.matching import cgroup_contains, cgroup_parent

SHARES = {"web": 0.6, "batch": 0.3, "research": 0.1}
PERIOD = 0.5


class Kernel:
    def __init__(self, units, cpus=1.0, originals=None):
        """`units` maps paths to a class and a demand."""
        self.units, self.cpus, self.now, self.writes = dict(units), cpus, 0.0, 0
        self.planner = ReusingPlanner("/", None, cpus, 100, (1, 10_000))
        self.settings = {}
        for path in units:
            while path != "/":
                self.settings[path] = CgroupState((originals or {}).get(path, 100))
                path = cgroup_parent(path)

    def weight(self, path):
        return self.settings[path].weight or self.settings[path].original_weight

    def demand(self, path):
        if path not in self.units:
            return sum(self.demand(each) for each in self.units if cgroup_contains(path, each))
        quota = self.settings[path].quota
        return min(self.units[path][1], quota.cpus if quota else self.cpus)

    def usage(self, path="/", cpus=None):
        if path in self.units:
            return {path: cpus}
        children = [each for each in self.settings if cgroup_parent(each) == path]
        bids = [(self.weight(each), 0.0, self.demand(each)) for each in children]
        parts = zip(children, water_fill(self.cpus if cpus is None else cpus, bids), strict=True)
        return {unit: got for each, part in parts for unit, got in self.usage(each, part).items()}

    def by_class(self):
        totals = Counter()
        for path, cpus in self.usage().items():
            totals[self.units[path][0]] += cpus
        return totals

    def step(self, weights=SHARES, quotas=None, ceilings=None, **options):
        usage = self.usage()
        work = [UnitDemand(path, *stated, usage[path]) for path, stated in self.units.items()]
        capacity = self.cpus - self.by_class()[None]
        self.now += PERIOD
        controls = Controls(weights, quotas or {}, ceilings or {})
        plan = self.planner.plan(self.now, controls, capacity, work, self.settings, **options)
        for path, setting in self.settings.items():
            setting.weight = plan.weights.get(
                path, setting.weight if path in plan.governed else None
            )
            setting.quota = plan.quotas.get(path, setting.quota if path in plan.capped else None)
        self.writes += len(plan.weights) + len(plan.quotas)
        return plan


def crowd(demand=lambda _: 1.0):
    names = [*["web"] * 100, *["batch"] * 70, *["research"] * 30]
    units = {f"/system.slice/u{i}.service": (name, demand(i)) for i, name in enumerate(names)}
    return units | {"/system.slice/ssh.service": (None, 0.0)}


places = st.lists(st.sampled_from(["a.slice", "b.slice", "c.slice"]), max_size=3)
unit = st.tuples(
    places, st.sampled_from([*SHARES]), st.sampled_from([0.0, 0.02, 0.3, 8.0]), st.integers(50, 400)
)


@given(st.lists(unit, min_size=1, max_size=12), st.sampled_from([1.0, 8.0]))
def test_nested_units_get_what_flat_classes_would(drawn, cpus):
    paths = ["/" + "/".join([*place, f"u{i}.scope"]) for i, (place, *_) in enumerate(drawn)]
    units = {
        path: (name, min(demand, cpus))
        for path, (_, name, demand, _) in zip(paths, drawn, strict=True)
    }
    kernel = Kernel(units, cpus, {path: each[3] for path, each in zip(paths, drawn, strict=True)})
    kernel.step()
    demands = {name: sum(d for c, d in units.values() if c == name) for name in SHARES}
    flat = dict(
        zip(SHARES, water_fill(cpus, [(SHARES[n], 0.0, demands[n]) for n in SHARES]), strict=True)
    )
    assert {name: kernel.by_class()[name] for name in SHARES} == pytest.approx(
        flat, abs=0.015 * cpus
    )
    for parent in {cgroup_parent(path) for path in kernel.settings}:
        siblings = [each for path, each in kernel.settings.items() if cgroup_parent(path) == parent]
        written = sum(each.weight or each.original_weight for each in siblings)
        assert written <= 1.02 * sum(each.original_weight for each in siblings) + len(siblings)


def test_busy_units_keep_their_sum_and_their_proportions_within_a_class():
    units = {"/s/a": ("web", 1), "/s/b": ("web", 1), "/s/c": ("batch", 1), "/s/sshd": (None, 0)}
    kernel = Kernel(units, originals={"/s/a": 200, "/s/c": 150})
    kernel.step()
    assert [kernel.weight(path) for path in units] == [200, 100, 150, 100]
    kernel.step({"web": 0.2, "batch": 0.8})
    assert [kernel.weight(path) for path in units] == [60, 30, 360, 100]


def test_one_busy_unit_among_many_idle_ones_cannot_crowd_out_sshd():
    kernel = Kernel(crowd(lambda i: float(i == 0)))
    kernel.step({"web": 0.98, "batch": 0.01, "research": 0.01})
    kernel.units["/system.slice/ssh.service"] = None, 1.0
    assert kernel.by_class()[None] > 0.4


def test_a_slice_with_a_small_class_still_has_room_for_its_system_services():
    kernel = Kernel({"/system/x": ("research", 1), "/system/sshd": (None, 0), "/vm/y": ("web", 1)})
    kernel.step({"web": 1.0, "research": 1e-9})
    kernel.units["/system/sshd"] = None, 0.08
    assert kernel.by_class()[None] > 0.009
    for _ in range(2):
        kernel.step({"web": 1.0, "research": 1e-9})
    assert kernel.by_class()[None] > 0.035


def test_an_idle_service_has_its_weight_before_a_request_comes():
    kernel = Kernel({"/s/web": ("web", 0), "/s/batch": ("batch", 1)})
    kernel.step()
    kernel.units["/s/web"] = "web", 1
    assert kernel.by_class()["web"] == pytest.approx(2 / 3, abs=0.01)


@pytest.mark.parametrize("quotas", [{}, {"web": 12.0}])
def test_two_hundred_units_under_noise_cost_under_a_write_a_second(quotas):
    rng = random.Random(1)
    kernel = Kernel(crowd(lambda i: 1.0 if i % 3 else 0.02), cpus=32.0)
    kernel.step(quotas=quotas)
    kernel.writes, errors = 0, []
    for _ in range(60):
        for path, (name, demand) in kernel.units.items():
            if 0 < demand < 0.5:
                kernel.units[path] = name, rng.uniform(0.01, 0.03)
        kernel.step({name: each * rng.gauss(1, 0.02) for name, each in SHARES.items()}, quotas)
        errors.append(kernel.by_class()["web"] - quotas.get("web", 0.6 * 32))
    assert kernel.writes / (60 * PERIOD) < 1
    assert abs(sum(errors) / 60) < 0.01 * 32


def test_a_small_change_moves_a_few_units_and_a_large_one_is_never_put_off():
    kernel = Kernel(crowd())
    kernel.step()
    kernel.writes = 0
    for _ in range(2):
        kernel.step({"web": 0.58, "batch": 0.32, "research": 0.1})
    assert kernel.writes < 45
    assert kernel.by_class()["web"] == pytest.approx(0.58, abs=0.003)
    for web in (0.2, 0.7, 0.3):
        kernel.step({"web": web, "batch": 0.9 - web, "research": 0.1})
        assert kernel.by_class()["web"] == pytest.approx(web, abs=0.01)


def test_a_cap_is_divided_by_need_and_never_loosens_a_units_own():
    kernel = Kernel({"/a": ("web", 4), "/b": ("web", 4), "/c": ("web", 0.1)}, cpus=8.0)
    kernel.settings["/b"].original_quota = kernel.units["/b"][1] / 8
    kernel.units["/b"] = "web", 0.5
    plan = kernel.step(quotas={"web": 2.0})
    assert "/b" not in plan.capped
    assert kernel.by_class()["web"] == pytest.approx(2.0)
    assert kernel.step().capped == set()


def test_a_ceiling_is_on_each_unit_undivided_and_is_seldom_rewritten():
    kernel = Kernel({"/a": ("web", 0.3), "/b": ("web", 0), "/own": ("web", 0)}, cpus=8.0)
    kernel.settings["/own"].original_quota = 1.0
    assert kernel.step(ceilings={"web": 2.0}).quotas == dict.fromkeys(
        ["/a", "/b"], Bandwidth(2.0, 1_000_000)
    )
    for cpus in (1.9, 2.02, 1.85):
        assert not kernel.step(ceilings={"web": cpus}).quotas
    assert kernel.step(ceilings={"web": 2.2}).quotas["/a"].cpus == 2.2
    assert kernel.step(ceilings={"web": 8.0}).capped == set()


def test_idle_units_keep_their_ceiling_and_cost_a_binding_quota_nothing():
    kernel = Kernel({f"/u{i}": ("web", 4 * (i == 0)) for i in range(50)}, cpus=8.0)
    kernel.step(ceilings={"web": 3.0})
    assert list(kernel.step(quotas={"web": 0.5}).quotas) == ["/u0"]
    assert kernel.by_class()["web"] == pytest.approx(0.5)
    assert kernel.settings["/u1"].quota == Bandwidth(3.0, 1_000_000)

    kernel.units["/u1"] = "web", 1
    kernel.step(quotas={"web": 0.5})
    assert [kernel.usage()[path] for path in ("/u0", "/u1")] == pytest.approx([0.25, 0.25])


def test_a_unit_that_works_in_bursts_keeps_its_quota_between_them():
    kernel = Kernel({"/steady": ("web", 1), "/bursts": ("web", 1)}, cpus=8.0)
    for step in range(40):
        kernel.units["/bursts"] = "web", step % 8 == 0
        kernel.step(quotas={"web": 0.5})
        assert kernel.settings["/bursts"].quota.period_usec < 100_000
    for _ in range(20):
        kernel.step(quotas={"web": 0.5})
    assert kernel.settings["/bursts"].quota.period_usec == 1_000_000


@pytest.mark.parametrize("cpus", [0.002, 0.0025, 0.05])
def test_a_small_quota_is_exact_and_isnt_rewritten_for_a_wobble(cpus):
    kernel = Kernel({"/a": ("web", 1)}, cpus=8.0)
    kernel.step(quotas={"web": cpus})
    for step in range(60):
        assert not kernel.step(quotas={"web": cpus * (1.03, 0.97)[step % 2]}).quotas
    assert kernel.by_class()["web"] == pytest.approx(cpus)


def test_root_can_log_in_even_where_no_agent_is_left_to_make_room():
    kernel = Kernel({"/user.slice/user-9.slice": ("research", 1), "/vm/y": ("web", 1)})
    kernel.step({"web": 1.0, "research": 1e-9})
    assert kernel.weight("/user.slice") / kernel.weight("/vm") >= 0.02


def test_a_plan_for_many_steady_units_serves_four_periods():
    kernel = Kernel(crowd(lambda number: float(number % 10 == 0)))
    assert [kernel.step().is_reused for _ in range(8)] == [False, True, True, True] * 2
    few = Kernel({"/s/a": ("web", 1), "/s/b": ("batch", 1)})
    assert not any(few.step().is_reused for _ in range(3))


@pytest.mark.parametrize("change", ["woken", "weights", "quota", "ceiling", "reset", "policy"])
def test_a_change_among_many_units_is_planned_for_at_once(change):
    kernel, path = Kernel(crowd(lambda number: float(number % 10 == 0))), "/system.slice/u1.service"
    kernel.step()
    assert kernel.step().is_reused
    if change == "woken":
        kernel.units[path] = "web", 1.0
    if change == "reset":
        kernel.settings[path].weight = None
    options = {
        "weights": {"weights": SHARES | {"web": 0.65}},
        "quota": {"quotas": {"web": 0.3}},
        "ceiling": {"ceilings": {"web": 0.7}},
        "policy": {"exactly": True},
    }
    assert not kernel.step(**options.get(change, {})).is_reused


def test_planning_leaves_nothing_for_the_garbage_collector():
    kernel = Kernel({"/s/a": ("web", 1), "/s/b": ("batch", 1)})
    gc.disable()
    try:
        claims = sum(type(each) is CgroupClaim for each in gc.get_objects(0))
        kernel.step()
        assert sum(type(each) is CgroupClaim for each in gc.get_objects(0)) == claims
    finally:
        gc.enable()


@pytest.mark.parametrize("woken", [0.025, 1.0])
def test_a_user_who_wakes_among_many_gets_a_weight_in_the_same_period(woken):
    paths = {f"u{n}": f"/user.slice/user-{n}.slice" for n in range(30)}
    states = {path: CgroupState(100) for path in ["/user.slice", *paths.values()]}
    planner = ReusingPlanner("/", None, 8.0, 100, (1, 10_000))
    controls = Controls(dict.fromkeys(paths, 1 / 30), {})

    def step(now, first):
        demands = dict.fromkeys(paths, 1.0) | {"u0": first}
        work = [UnitDemand(paths[n], n, cpus, cpus, 1.0, True) for n, cpus in demands.items()]
        plan = planner.plan(now, controls, 8.0, work, states)
        for path, weight in plan.weights.items():
            states[path].weight = weight
        return plan

    assert paths["u0"] not in step(0.0, 0.01).weights
    assert step(PERIOD, 0.01).is_reused
    assert paths["u0"] in step(2 * PERIOD, woken).weights
