"""Fake trees prove what is read and written, and not what the kernel does with it."""

import itertools
import os
import time
from pathlib import Path

import pytest
from pytest import approx  # noqa: PT013

from rackbank.agents.cgroups.cgroup import Cgroup, find_cgroup
from rackbank.agents.cgroups.cgroup_enforcer import CgroupEnforcer
from rackbank.agents.cgroups.home import HomeCgroup
from rackbank.banking.weights import Controls
from rackbank.clients import Failure

TICKS = os.sysconf("SC_CLK_TCK")


class Tree:
    """A node of two CPUs with two classes, whose counters move one second at a time."""

    def __init__(self, path, version, monkeypatch):
        self.path, self.version = path, version
        self.stat = path / "stat"
        for folder in ("", "home", "home/work", "home/work/class-a", "home/work/class-b:x"):
            (path / folder).mkdir(exist_ok=True)
            self.write(folder, {"cgroup.procs": "", "tasks": "", "cgroup.threads": ""})
            self.write(folder, {"cpu.weight": 100, "cpu.shares": 1024, "cpu.cfs_period_us": 100000})
            self.quota(folder, None)
            self.count(folder)
        self.idle(0)
        self.now = 0.0
        monkeypatch.setattr(time, "monotonic", lambda: self.now)

    def write(self, folder, files):
        for name, content in files.items():
            (self.path / folder / name).write_text(f"{content}\n")

    def read(self, name, file):
        return (self.path / "home/work" / f"class-{name}" / file).read_text().strip()

    def quota(self, folder, usec):
        self.write(folder, {"cpu.max": f"{usec or 'max'} 100000", "cpu.cfs_quota_us": usec or -1})

    def count(self, folder, used=0, waited=0, throttled=0):
        pressure = f"some avg10=0.00 total={waited * 1e6:.0f}"
        stat = f"usage_usec {used * 1e6:.0f}\nthrottled_usec {throttled * 1e6:.0f}"
        if self.version == 1:
            stat = f"nr_periods 3\nthrottled_time {throttled * 1e9:.0f}"
        files = {"cpu.pressure": pressure, "cpu.stat": stat, "cpuacct.usage": f"{used * 1e9:.0f}"}
        self.write(folder, files)

    def idle(self, seconds):
        lines = [f"cpu{i} 1 2 3 {seconds * TICKS / 2:.0f} 0 0 0 0" for i in range(3)]
        self.stat.write_text("\n".join(["cpu  9 9 9 9 9 9 9", *lines, "intr 1"]))

    def enforcer(self, cpus=None):
        home = HomeCgroup(Cgroup(self.version, *[str(self.path / "home")] * 3), is_scope=False)
        pinned = frozenset({0, 1})
        return CgroupEnforcer(
            home, cpus=cpus, pinned=pinned, use_pressure=True, stat_path=self.stat
        )

    def measure(self, enforcer):
        self.now += 1
        return enforcer.measure()


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def tree(request, tmp_path, monkeypatch):
    return Tree(tmp_path, request.param, monkeypatch)


def test_capacity_is_what_unmanaged_work_leaves(tree):
    enforcer = tree.enforcer()
    tree.count("home/work/class-a", used=0.5, waited=0.1)
    tree.count("home/work/class-b:x", used=0.25)
    tree.idle(0.5)
    measured = tree.measure(enforcer)
    assert measured.capacity == approx(1.25)
    a, b = measured.readings["a"], measured.readings["b/x"]
    assert (a.usage, a.demand, a.needy, a.starved) == (0.5, approx(0.5 / 0.9), True, False)
    assert (b.usage, b.demand, b.needy) == (0.25, 0.25, False)


def test_a_containers_quota_is_shared_and_its_throttling_makes_nobody_needy(tree):
    tree.quota("", 100_000)
    enforcer = tree.enforcer()
    tree.count("", used=1, throttled=1)
    tree.count("home/work/class-a", used=0.3, waited=0.5)
    tree.idle(1)
    measured = tree.measure(enforcer)
    assert (enforcer.cpus, measured.capacity) == (1, approx(0.3))
    assert not measured.readings["a"].needy


def test_a_quota_that_others_set_bounds_demand_and_is_left_alone(tree):
    enforcer = tree.enforcer()
    tree.quota("home/work/class-a", 50_000)
    tree.count("home/work/class-a", used=0.5, waited=0.5)
    tree.idle(1.5)
    reading = tree.measure(enforcer).readings["a"]
    assert (reading.demand, reading.needy) == (0.5, False)
    enforcer.enforce(Controls({"a": 0.5}, {}))
    assert tree.read("a", "cpu.max" if tree.version == 2 else "cpu.cfs_quota_us")[:5] == "50000"


def test_our_own_quota_does_not_bound_demand(tree):
    enforcer = tree.enforcer()
    enforcer.enforce(Controls({"a": 0.5}, {"a": 0.5}))
    tree.count("home/work/class-a", used=0.5, throttled=0.5)
    tree.idle(1.5)
    reading = tree.measure(enforcer).readings["a"]
    assert (reading.demand, reading.needy, reading.throttled) == (1, True, 0.5)


def test_what_unmanaged_work_takes_only_because_of_a_max_is_still_capacity(tree):
    enforcer = tree.enforcer()
    enforcer.enforce(Controls({"a": 0.5}, {"a": 0.2}))
    tree.count("home/work/class-a", used=0.2, waited=0.8, throttled=0.8)
    assert tree.measure(enforcer).capacity == approx(1)


def test_losing_the_whole_tree_is_a_clear_failure(tree):
    enforcer = tree.enforcer(cpus=0.5)
    (tree.path / "home/work").rename(tree.path / "elsewhere")
    with pytest.raises(Failure, match="start the agent again"):
        tree.measure(enforcer)


def test_weights_are_written_in_each_versions_own_range_and_repaired(tree):
    enforcer, file = tree.enforcer(), {1: "cpu.shares", 2: "cpu.weight"}[tree.version]
    for _ in range(2):
        enforcer.enforce(Controls({"a": 0.5, "b/x": 0.0}, {}))  # A tiny weight lifts the others.
        written = [tree.read(name, file) for name in ("a", "b:x")]
        assert written == {1: ["262144", "2"], 2: ["10000", "1"]}[tree.version]
        tree.write("home/work/class-a", {file: 77})


def test_a_quota_is_set_only_under_a_max_and_goes_with_it(tree):
    enforcer = tree.enforcer()
    cgroup = Cgroup(tree.version, *[str(tree.path / "home/work/class-a")] * 3)
    for quotas, expected in (({}, None), ({"a": 0.0}, 0.001), ({"a": 1.5}, 1.5), ({}, None)):
        enforcer.enforce(Controls({"a": 0.5}, quotas))
        assert cgroup.quota() == expected


def test_a_ceiling_has_the_longest_period_and_its_throttling_is_reported(tree):
    enforcer = tree.enforcer()
    cgroup = Cgroup(tree.version, *[str(tree.path / "home/work/class-a")] * 3)
    for cpus in (0.5, 0.47):
        enforcer.enforce(Controls({"a": 0.5}, {}, {"a": cpus}))
        assert (cgroup.quota(), cgroup.quota_period_usec()) == (0.5, 1_000_000)
    tree.count("home/work/class-a", used=0.5, throttled=0.5)
    assert tree.measure(enforcer).readings["a"].throttled == 0.5
    enforcer.enforce(Controls({"a": 0.5}, {"a": 0.5}))
    assert (cgroup.quota(), cgroup.quota_period_usec()) == (0.5, 50_000)
    enforcer.enforce(Controls({"a": 0.5}, {}, {"a": 2.0}))
    assert cgroup.quota() is None


def test_a_small_quota_is_rewritten_for_a_lasting_change_and_not_for_a_wobble(tree):
    enforcer = tree.enforcer()
    cgroup = Cgroup(tree.version, *[str(tree.path / "home/work/class-a")] * 3)

    def written_after(*quotas):
        for cpus in quotas:
            tree.now += 1
            enforcer.enforce(Controls({"a": 0.5}, {"a": cpus}))
        return cgroup.quota()

    assert written_after(0.002, *[0.0022, 0.0018] * 30) == 0.002
    assert written_after(*[0.003] * 6) == 0.003
    assert written_after(0.5) == 0.5
    assert written_after(0.1) == 0.1


def test_a_class_counts_as_throttled_before_the_kernel_has_counted_it(tree):
    enforcer = tree.enforcer()
    enforcer.enforce(Controls({"a": 0.5}, {"a": 0.002}))
    periods = (0.004, 1, 1), (0.004, 2, 1), (0.008, 3, 3), (0.008, 3, 3)
    throttled = []
    for used, waited, counted in periods:
        tree.count("home/work/class-a", used=used, waited=waited, throttled=counted)
        throttled.append(tree.measure(enforcer).readings["a"].throttled)
    assert throttled == approx([1, 1, 1, 0], abs=0.01)


def test_a_cgroup_that_vanishes_is_dropped(tree):
    enforcer = tree.enforcer()
    (tree.path / "home/work/class-a").rename(tree.path / "elsewhere")
    assert list(tree.measure(enforcer).readings) == ["b/x"]


def mount(kind, point, options, root="/"):
    return f"1 2 0:3 {root} {point} rw shared:4 - {kind} {kind} {options}"


@pytest.mark.parametrize(
    ("memberships", "mounts", "expected"),
    [
        (["0::/a.slice/b"], [mount("cgroup2", "/cg", "rw")], Cgroup(2, *["/cg/a.slice/b"] * 3)),
        (
            ["3:cpu,cpuacct:/x:y", "2:cpuset:/z", "0::/"],
            [
                mount("cgroup", "/cg/set", "rw,cpuset"),
                mount("cgroup", r"/c\040g", "rw,cpu,cpuacct"),
            ],
            Cgroup(1, "/c g/x:y", "/c g/x:y", None),
        ),
        (
            ["2:cpu:/docker/7/in", "1:cpuacct:/docker/7"],
            [mount("cgroup", f"/{name}", f"ro,{name}", "/docker/7") for name in ("cpu", "cpuacct")],
            Cgroup(1, "/cpu/in", "/cpuacct", None),
        ),
    ],
    ids=["v2", "v1", "v1 in a container"],
)
def test_a_processs_cgroup_is_found(tmp_path, memberships, mounts, expected):
    (tmp_path / "cgroup").write_text("\n".join(memberships))
    (tmp_path / "mountinfo").write_text(
        "\n".join(itertools.chain([mount("ext4", "/", "rw")], mounts))
    )
    assert find_cgroup(tmp_path) == expected


def test_a_system_without_cgroups_says_so(tmp_path):
    with pytest.raises(Failure, match="no cgroups"):
        find_cgroup(tmp_path)


def test_cgroups_that_a_user_nests_without_end_hide_no_thread_above_them(tmp_path, monkeypatch):
    cgroup, depth = Cgroup(2, *[str(tmp_path)] * 3), 2100  # Past Python's and Linux's limits.
    (tmp_path / "cgroup.threads").write_text("7\n")
    monkeypatch.chdir(tmp_path)
    for _ in range(depth):
        Path("a").mkdir()
        os.chdir("a")
    try:
        assert cgroup.thread_ids() == [7]
    finally:
        for _ in range(depth):
            os.chdir("..")
            Path("a").rmdir()
