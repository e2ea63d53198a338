"""Shares through the whole protocol, on simulated machines."""

import pytest
from pytest import approx  # noqa: PT013

from rackbank.hierarchy.documents.modes import Modes
from rackbank.hierarchy.wire.local import GetShares
from rackbank.sims.cluster.network import NetworkConditions
from rackbank.sims.cluster.world import MachineErrors
from tests.simulated import POLICY, Simulated, racks

THIRTY = "r1n[1-25],r2n[1-5]"


def loaded(policy=POLICY, c_on=THIRTY, **options):
    """A hundred one-CPU nodes, so that CPUs read as points."""
    cluster = Simulated(racks(4, 25), policy, cpus=1, encrypted=False, **options)
    cluster.run(8)
    for name in cluster.policy.leaves:
        cluster.demand(name, 1, c_on if name == "c" else None)
    return cluster


def test_plain_weights_give_a_class_on_thirty_nodes_three_points_and_banking_ten():
    cluster = loaded()
    cluster.publish("r1n9", "mode", 1, Modes("static").text())
    cluster.run(2)
    assert cluster.run(2)["c"] == approx(3, abs=0.01)
    cluster.publish("r4n9", "mode", 2, Modes("banking").text())
    cluster.run(8)
    assert cluster.run(2) == approx({"a": 60, "b": 30, "c": 10}, abs=0.2)


@pytest.mark.parametrize(
    "options",
    [
        {"network": NetworkConditions(loss=0.2, duplicate=0.1, delay_s=0.02, jitter_s=0.02)},
        {"flaws": MachineErrors(noise=0.05, inexactness=0.2)},
        {"manager_rounds": 3},
    ],
    ids=["bad network", "flawed machines", "slow managers"],
)
def test_shares_settle_in_spite_of(options):
    cluster = loaded(**options)
    cluster.run(24)
    assert cluster.error(10) < 0.5


def test_a_class_that_stops_lends_its_share_and_has_it_back_at_once():
    cluster = loaded()
    cluster.demand("a", 0)
    cluster.run(10)
    assert cluster.error() < 0.3
    cluster.demand("a", 1)
    assert cluster.run(0.5)["a"] > 35
    cluster.run(6)
    assert cluster.error() < 1


def test_a_min_is_met_on_crowded_nodes():
    cluster = loaded(POLICY + "min = 16")
    cluster.demand("b", 0)
    cluster.demand("b", 1, THIRTY)
    cluster.run(25)
    assert cluster.run(2)["c"] == approx(16, abs=0.3)


def test_a_max_holds_on_an_idle_cluster_and_its_throttling_is_shown():
    cluster = loaded("[classes.a]\n[classes.c]\nmax = 12")
    cluster.demand("a", 0)
    cluster.run(6)
    assert cluster.run(2)["c"] == approx(12, abs=0.1)
    rows = cluster.ask("r3n3", GetShares()).data["classes"]
    assert rows[0] == {
        "name": "a",
        "leaf": True,
        "template": None,
        "target": 0,
        "usage": 0,
        "demand": 0,
        "throttled": 0,
        "past_use_factor": 1,
        "past_use_s": 0,
        "allowance_s": None,
        "state": "idle",
        **dict.fromkeys(["due", "recent_usage", "running", "waiting"], 0),
    }
    assert [rows[1][key] for key in ("target", "usage", "demand", "throttled")] == approx(
        [12, 12, 30, 18], abs=0.1
    )


def test_a_parents_max_is_divided_by_its_childrens_shares():
    cluster = loaded('[classes.p]\nmax = "30%"\n[classes."p/x"]\nshare = 2\n[classes."p/y"]')
    cluster.run(10)
    assert cluster.run(2) == approx({"p/x": 20, "p/y": 10}, abs=0.2)


def test_a_max_that_does_not_bind_changes_nothing():
    capped, free = loaded(POLICY + "max = 25"), loaded()
    capped.run(12), free.run(12)
    assert capped.run(2) == approx(free.run(2), abs=0.05)


def test_a_new_max_does_not_stall_running_work():
    cluster = loaded()
    cluster.run(10)
    cluster.publish("r1n1", "policy", 2, POLICY + "max = 25")
    assert min(cluster.run(0.5)["c"] for _ in range(10)) > 9.5


def test_steady_load_gives_steady_shares():
    cluster = loaded()
    cluster.run(30)
    usage = [cluster.run(1)["c"] for _ in range(20)]
    assert max(usage) - min(usage) < 0.05


def test_hundreds_of_busy_classes_travel_in_parts():
    names = [f"department-of-something-{i}" for i in range(300)]
    cluster = Simulated(racks(2, 2), "".join(f"[classes.{name}]\n" for name in names), cpus=75)
    for index, name in enumerate(names):
        cluster.demand(name, 75, "r1n1,r1n2" if index % 3 == 0 else None)
    cluster.run(20)
    # Plain weights would give 0.5 and 1.25. What is left is k's bias: 0.03 points.
    assert cluster.run(2) == approx(dict.fromkeys(names, 1), abs=0.12)


def test_a_capped_class_makes_way_on_the_nodes_that_another_cannot_do_without():
    cluster = loaded(POLICY.replace("= 60", '= 60\nmax = "40%"'), c_on="r1n[1-25]")
    cluster.run(12)
    assert cluster.error(4) < 1  # It is 3, if the cap is left spread evenly.


@pytest.mark.parametrize("later", ['[classes."c/x"]\n[classes."c/y"]', ""], ids=["split", "joined"])
def test_running_work_stays_under_its_max_when_its_class_stops_being_a_leaf(later):
    policy, was = "[classes.c]\nmax = 5\n", "c" if later else "c/old"
    cluster = Simulated(racks(2, 2), policy + ("" if later else '[classes."c/old"]'))
    cluster.demand(was, 8)
    cluster.run(10)
    cluster.publish("r1n1", "policy", 2, policy + later)
    cluster.run(2)
    assert max(cluster.run(1)[was] for _ in range(10)) == approx(5, abs=0.1)
    assert cluster.ask("r1n1", GetShares()).data["classes"][0]["usage"] == approx(5, abs=0.1)
