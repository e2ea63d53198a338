"""Partitions and one-way links, in the simulator."""

import random

import pytest

from tests.simulated import racks, rows, settled

NEW = "[classes.x]\n"


def test_a_member_that_was_cut_off_alone_does_not_depose_the_root():
    cluster = settled(racks(2, 4))
    root, loner = cluster.manager("/"), cluster.seatless()[0]
    cluster.partition([loner])
    cluster.run(20)
    assert sorted(cluster.members.managers_of("/")) == sorted([root, loner])
    cluster.heal()
    cluster.run(10)
    cluster.assert_one_tree()
    assert cluster.manager("/") == root


@pytest.mark.parametrize("seed", range(12))
def test_there_is_one_tree_within_ten_periods_of_a_partitions_end(seed):
    rng = random.Random(seed)
    cluster = settled(rows(2, 3, 5), seed=seed, encrypted=False)
    prefix = rng.choice(["w1", "w2r2", None])
    cluster.partition(
        [
            name
            for name in cluster.hosts
            if (name.startswith(prefix) if prefix else rng.random() < 0.5)
        ]
    )
    cluster.run(rng.uniform(2, 30))
    highest = max(cluster.seats(name)["/"].term for name in cluster.members.managers_of("/"))
    cluster.heal()
    cluster.run(10)
    cluster.assert_one_tree()
    assert cluster.term("/") >= highest


def test_each_side_of_a_partition_keeps_the_policy_on_its_own_capacity():
    cluster = settled(racks(2, 4))
    cluster.demand("a", 8)
    cluster.demand("b", 8)
    cluster.demand("c", 8, "r1n[1-2],r2n[1-2]")
    cluster.partition([name for name in cluster.hosts if name.startswith("r2")])
    cluster.run(25)
    assert len(cluster.members.managers_of("/")) == 2
    assert cluster.error(4) < 0.5


def link_of(cluster, kind):
    """A child and its manager."""
    if kind == "rack to root":
        rack = next(d for d in ("/r1", "/r2") if cluster.manager(d) != cluster.manager("/"))
        return cluster.manager(rack), cluster.manager("/")
    return cluster.seatless("/r2")[0 if kind == "successor" else -1], cluster.manager("/r2")


@pytest.mark.parametrize("kind", ["node", "successor", "rack to root"])
@pytest.mark.parametrize("direction", ["up", "down", "both"])
def test_a_broken_link_is_bypassed_and_costs_no_seat(kind, direction):
    cluster = settled(racks(3, 6))
    child, manager = link_of(cluster, kind)
    seatings = list(cluster.members.manager_changes)
    if direction != "down":
        cluster.cut([child], [manager])
    if direction != "up":
        cluster.cut([manager], [child])
    cluster.run(6)
    for _ in range(40):
        assert cluster.is_one_tree()
        cluster.run(1)
    assert cluster.members.manager_changes == seatings
    assert set(cluster.states(manager).values()) == set(cluster.states(child).values()) == {"alive"}
    cluster.publish(manager, "policy", 2, NEW)
    cluster.run(2)
    assert list(cluster.documents(child).policy.leaves) == ["x"]


def test_a_relay_route_expires_once_the_link_works():
    cluster = settled(racks(3, 6))
    child, manager = link_of(cluster, "node")
    cluster.cut([child], [manager])
    cluster.run(10)
    cluster.heal()
    cluster.run(10)
    link = cluster.hosts[child].link
    before = link.messages
    cluster.run(10)
    assert link.messages - before == 20


def test_a_member_that_starts_behind_a_broken_link_joins():
    cluster = settled(racks(2, 5))
    child, manager = link_of(cluster, "node")
    cluster.cut([manager], [child])
    cluster.members.start(child)
    cluster.run(6)
    cluster.assert_one_tree()


@pytest.mark.parametrize("layout", [racks(3, 5), racks(2, 2), racks(1, 3)], ids=str)
@pytest.mark.parametrize("fault", ["deaf", "mute"])
@pytest.mark.parametrize("who", ["root", "node"])
def test_a_member_that_only_sends_or_only_receives_does_not_disturb_the_rest(layout, fault, who):
    cluster = settled(layout)
    victim = cluster.manager("/") if who == "root" else cluster.seatless()[-1]
    rest = [name for name in cluster.hosts if name != victim]
    cluster.cut(*((rest, [victim]) if fault == "deaf" else ([victim], rest)))
    cluster.run(20)
    seatings = list(cluster.members.manager_changes)
    cluster.run(60)
    assert cluster.members.manager_changes == seatings
    assert {n for n, state in cluster.states(rest[0]).items() if state == "alive"} == set(rest)
    cluster.heal()
    cluster.periods_until(cluster.is_one_tree, 10)
