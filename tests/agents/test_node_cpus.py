"""Which CPUs make up a node, on a fake /sys, and how a node that is only a quota is shared."""

import pytest
from pytest import approx  # noqa: PT013

from rackbank.agents.cgroups import cpus
from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.agents.cgroups.cpus import NodeCpus
from rackbank.banking.measure import ClassReading, Measurement
from rackbank.banking.node_quota import NodeQuotaDivider
from rackbank.banking.weights import Controls
from tests.agents.test_cgroup_files import Tree


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes the kernel's lists of CPUs."""
    monkeypatch.setattr(cpus, "SYSTEM_CPUS", str(tmp_path))
    monkeypatch.setattr(cpus, "find_folders", dict)

    def write(**lists):
        for name, text in lists.items():
            (tmp_path / name).write_text(f"{text}\n")

    write(possible="0-15", online="0-7", isolated="")
    return write


def test_the_node_is_the_cpus_that_are_on_line_and_not_isolated(system):
    system(isolated="6-7")
    node = NodeCpus()
    assert node.current() == set(range(6))
    system(online="0,2-9")
    assert node.current() == {0, 2, 3, 4, 5, 8, 9}
    assert node.affinity() == set(range(16)) - {6, 7}


def test_pinned_cpus_count_while_they_are_on_line_even_if_isolated(system):
    system(isolated="6-7")
    node = NodeCpus(pinned=frozenset({5, 6}))
    assert node.current() == node.affinity() == {5, 6}
    system(online="0-5")
    assert (node.current(), node.affinity()) == ({5}, {5, 6})
    system(online="0-1")
    assert node.current() == {0, 1}


def test_the_nearest_cpuset_above_the_work_bounds_the_node(system, tmp_path):
    (tmp_path / "pod/home").mkdir(parents=True)
    system(**{"cpuset.cpus.effective": "0-7", "pod/cpuset.cpus.effective": "2-3,6"})
    node = NodeCpus(Cgroup(2, *[str(tmp_path / "pod/home/work")] * 3))
    assert node.current() == {2, 3, 6}


def test_on_v1_the_agents_cpuset_bounds_the_node(system, tmp_path, monkeypatch):
    monkeypatch.setattr(cpus, "find_folders", lambda: {"cpuset": str(tmp_path)})
    system(**{"cpuset.effective_cpus": "4-5"})
    assert NodeCpus().current() == {4, 5}


def test_the_enforcer_follows_the_cpus_and_the_quota_above_it(system, tmp_path, monkeypatch):
    tree = Tree(tmp_path, 2, monkeypatch)
    enforcer = tree.enforcer()

    def size():
        measured = [tree.measure(enforcer) for _ in range(2)][-1]
        return measured.cpus, measured.is_quota

    system(online="0")
    assert size() == (1, False)
    system(online="0-7")
    assert size() == (2, False)
    tree.quota("", 150_000)
    assert size() == (1.5, True)


def divide(controls, is_quota=True, **demands):
    """The quotas on a node of 8 CPUs, and the classes that then count as throttled."""
    divider = NodeQuotaDivider()

    def measure():
        readings = {name: ClassReading(0, each, throttled=1) for name, each in demands.items()}
        divider.observe(measurement := Measurement(8, readings, is_quota=is_quota))
        return {name for name, each in measurement.readings.items() if each.throttled}

    measure()
    return divider.with_quotas(controls).quotas, measure()


WEIGHTS = {"a": 0.6, "b": 0.3, "c": 0.1}


def test_a_quota_is_divided_by_weight_among_the_classes_that_want_more_than_their_part():
    quotas, throttled = divide(Controls(WEIGHTS, {}), a=2, b=8, c=8)
    assert (quotas, throttled) == (approx({"b": 4.5, "c": 1.5}), {"a"})


def test_a_max_still_holds_and_what_it_denies_goes_to_the_others():
    quotas, throttled = divide(Controls(WEIGHTS, {"a": 1}), a=8, b=8, c=0)
    assert quotas == approx({"a": 1, "b": 7})
    assert "a" in throttled


def test_nothing_is_divided_without_contention_or_where_weights_work():
    assert divide(Controls(WEIGHTS, {}), a=4, b=3, c=0)[0] == {}
    assert divide(Controls(WEIGHTS, {}), a=0, b=0, c=8)[0] == {}
    assert divide(Controls(WEIGHTS, {}), is_quota=False, a=8, b=8, c=8)[0] == {}
