"""Links that are too slow for every child to report in every period, in the simulator."""

import math
from dataclasses import replace

import pytest

from rackbank.hierarchy.tree.membership import Membership
from rackbank.sims.cluster import network
from rackbank.sims.cluster.network import NetworkConditions
from tests.simulated import PERIOD, Simulated, racks

TWO = "[classes.web]\nshare = 80\n[classes.batch]\nshare = 20\n"


def loaded(layout, rate=math.inf, policy=TWO, **conditions):
    """`batch` is busy on three nodes in eight, and every other class on all."""
    conditions = NetworkConditions(**{"jitter_s": 0.0001, "bits_per_s": rate, **conditions})
    cluster = Simulated(layout, policy, cpus=4, network=conditions, encrypted=False)
    names = list(cluster.hosts)
    for name in cluster.policy.leaves:
        cluster.demand(name, 4, ",".join(names[: len(names) * 3 // 8]) if name == "batch" else None)
    return cluster


def formed(*arguments):
    cluster = loaded(*arguments)
    cluster.periods_until(cluster.is_one_tree)
    return cluster


def flat(nodes):
    return {"/": f"n[001-{nodes:03}]"}


def set_rate(cluster, rate):
    links = cluster.world.network
    links.conditions = replace(links.conditions, bits_per_s=rate)


def pace(cluster):
    return max(child.pace for child in cluster.seats(cluster.manager("/"))["/"].children.present())


def assert_settles_with_no_takeover(cluster, periods):
    seatings = list(cluster.members.manager_changes)
    cluster.run(periods)
    assert max(cluster.error(pace(cluster)) for _ in range(3)) < 1
    assert cluster.members.manager_changes == seatings
    assert cluster.is_one_tree()


@pytest.mark.parametrize(
    ("nodes", "rate", "paces"),
    [(160, 500e3, (3, 5)), (160, 1e6, (2, 3)), (80, 250e3, (3, 5)), (60, 100e3, (6, 10))],
)
def test_reports_slow_down_to_what_the_managers_link_bears(nodes, rate, paces):
    cluster = formed(flat(nodes), rate)
    assert_settles_with_no_takeover(cluster, 10 * paces[1])
    assert paces[0] <= pace(cluster) <= paces[1]
    slowed = cluster.status()["managers"][0]["slowed"]
    assert slowed["every_s"] == pace(cluster) * PERIOD
    assert slowed["bits_per_s"] == pytest.approx(rate, rel=0.1)


@pytest.mark.parametrize(
    "conditions",
    [{"rate": 5e6}, {"loss": 0.2}, {"delay_s": 0.1}, {"delay_s": 0.05, "jitter_s": 0.05}],
    ids=str,
)
def test_loss_and_delay_on_a_fast_link_slow_nothing(conditions):
    cluster = loaded(flat(60), **conditions)
    cluster.run(40)
    assert not cluster.members.logged["reports_slowed"]
    assert "slowed" not in cluster.status()["managers"][0]


@pytest.mark.parametrize("queue_s", [1.0, 0.1])
def test_the_pace_follows_a_link_that_becomes_slow_and_recovers(queue_s, monkeypatch):
    monkeypatch.setattr(network, "QUEUE_S", queue_s)
    cluster = loaded(flat(80))
    cluster.run(16)
    set_rate(cluster, 200e3)
    assert_settles_with_no_takeover(cluster, 50)
    assert pace(cluster) > 3
    set_rate(cluster, math.inf)
    assert_settles_with_no_takeover(cluster, 30)
    assert pace(cluster) == 1


def test_reports_of_several_datagrams_take_longer_turns():
    policy = TWO + "".join(f"[classes.class{each}]\nshare = 3\n" for each in range(40))
    cluster = formed(flat(8), 150e3, policy)
    assert_settles_with_no_takeover(cluster, 120)
    assert pace(cluster) > 4


@pytest.mark.parametrize("limit", ["share = 5\nmin = 55", "share = 95\nmax = 15"])
def test_a_min_and_a_max_are_met_without_swinging(limit):
    policy = f"[classes.web]\nshare = 95\nnode_min = 0\n[classes.batch]\n{limit}\n"
    assert_settles_with_no_takeover(formed(flat(60), 150e3, policy), 200)


def test_a_slow_root_slows_its_racks_and_not_their_nodes():
    cluster = loaded(racks(40, 2))
    cluster.run(16)
    set_rate(cluster, 150e3)
    assert_settles_with_no_takeover(cluster, 40)
    slowed = {each["domain"] for each in cluster.status()["managers"] if "slowed" in each}
    assert slowed == set(cluster.seats(cluster.manager("/")))
    # A copy of the root's member list can fill a rack manager's link for longer than three periods.
    cluster.hosts[cluster.manager("/r10")].link.receiving_ends_at = cluster.now + 6 * PERIOD
    assert_settles_with_no_takeover(cluster, 16)


def test_a_dead_manager_is_replaced_within_a_few_turns_and_weights_hold_meanwhile():
    cluster = loaded(flat(60), 100e3)
    cluster.run(100)
    turn, seatings = pace(cluster), len(cluster.members.manager_changes)
    cluster.members.kill(cluster.manager("/"))
    assert max(cluster.error(turn) for _ in range(6)) < 1
    assert cluster.is_one_tree()
    assert len(cluster.members.manager_changes) == seatings + 1


def test_a_node_reports_the_mean_since_its_last_report():
    cluster = loaded(flat(60), 100e3)
    cluster.run(100)
    child = cluster.seats(cluster.manager("/"))["/"].children.by_key["n060"]
    serial, turn = child.serial, child.pace
    cluster.periods_until(lambda: child.serial > serial)
    cluster.run(turn / 2)
    cluster.demand("web", 0, "n060")
    cluster.periods_until(lambda: child.serial > serial + 1)
    assert child.usage.loads["web"][0] == pytest.approx(2, abs=0.3)


def test_a_member_that_knows_of_no_pace_is_asked_to_report_in_every_period(monkeypatch):
    join_for = Membership._join_for

    def as_release_0_5(self, address):
        return replace(join_for(self, address), paced=not self.settings.name.endswith("0"))

    monkeypatch.setattr(Membership, "_join_for", as_release_0_5)
    cluster = formed(flat(80), 250e3)
    assert_settles_with_no_takeover(cluster, 50)
    children = cluster.seats(cluster.manager("/"))["/"].children.present()
    assert all((child.pace == 1) == child.key.endswith("0") for child in children)
