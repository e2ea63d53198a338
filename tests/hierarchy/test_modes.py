"""Rolling out by stages, and draining, through the whole protocol."""

import pytest
from pytest import approx  # noqa: PT013

from rackbank.hierarchy.documents.modes import Modes, parse_modes
from rackbank.topology.hostlist import expand_hostlist
from tests.simulated import POLICY, racks, settled

FIRST_RACK = expand_hostlist("r1n[1-10]")


def busy(policy=POLICY):
    """Class c is on two nodes of the first rack."""
    cluster = settled(racks(2, 10), policy=policy, cpus=1, encrypted=False)
    for name in cluster.policy.leaves:
        cluster.demand(name, 1, "r1n[1-2]" if name == "c" else None)
    return cluster


def set_modes(cluster, modes):
    version = cluster.documents("r1n1").full_version_of("mode")[0] + 1
    return cluster.publish("r1n1", "mode", version, modes.text())


def usage_on(cluster, names):
    before = {name: cluster.hosts[name].machine.used(cluster.now) for name in names}
    cluster.run(2)
    after = {name: cluster.hosts[name].machine.used(cluster.now) for name in names}
    return {c: sum(after[n].get(c, 0) - before[n].get(c, 0) for n in names) for c in "abc"}


def test_modes_read_back_as_they_were_written():
    modes = Modes("observe", drained=frozenset({"n9", "n010", "db-1.x"}))
    modes = (
        modes.with_override(["n1", "n2", "n3"], "banking")
        .with_override(["n3", "a_b"], "static")
        .with_override(["n2"], "observe")
    )
    assert parse_modes(modes.text(), "test") == modes
    assert modes.hostlists() == {"static": "a_b,n3", "banking": "n1"}
    assert modes.everywhere("static") == Modes("static", {}, modes.drained)


def test_observing_takes_back_weights_and_quotas_and_goes_on_measuring():
    cluster = busy(POLICY + "max = 0.1")
    cluster.run(12)
    assert cluster.run(2)["c"] == approx(0.1, abs=0.01)
    set_modes(cluster, Modes("observe"))
    cluster.run(2)
    assert usage_on(cluster, ["r1n1"]) == approx(dict.fromkeys("abc", 1 / 3))
    assert cluster.seats(cluster.manager("/"))["/"].total.loads["c"][0] == approx(2 / 3)


@pytest.mark.parametrize(("others", "a_there"), [("observe", 5), ("static", 20 / 3)])
def test_the_nodes_that_bank_keep_the_policy_among_themselves(others, a_there):
    cluster = busy()
    set_modes(cluster, Modes(others).with_override(FIRST_RACK, "banking"))
    cluster.run(20)
    assert usage_on(cluster, FIRST_RACK) == approx({"a": 6, "b": 3, "c": 1}, abs=0.05)
    assert usage_on(cluster, expand_hostlist("r2n[1-10]"))["a"] == approx(a_there, abs=0.01)
    modes = {member["name"]: member["mode"] for member in cluster.status()["members"]}
    assert (modes["r1n3"], modes["r2n3"]) == ("banking", others)


@pytest.mark.parametrize("default", ["static", "banking"])
def test_a_min_is_met_whichever_way_a_rollout_was_staged(default):
    policy = "classes.web = { share = 20, min = 1.5, node_min = 0 }\n"
    policy += "classes.batch = { share = 80, node_min = 0 }"
    cluster = settled(racks(1, 5), policy=policy, cpus=1, encrypted=False)
    for name in cluster.policy.leaves:
        cluster.demand(name, 1, "r1n[2-3]")
    modes = Modes(default).with_override(expand_hostlist("r1n[1-3]"), "banking")
    set_modes(cluster, modes.with_override(expand_hostlist("r1n[4-5]"), "static"))
    cluster.run(40)
    assert cluster.run(4)["web"] == approx(1.5, abs=0.02)


def test_a_drained_member_hands_over_its_seats_and_is_the_last_to_succeed():
    cluster = settled(racks(2, 4))
    root = cluster.manager("/")
    drained = frozenset({root, "r1n2", "r2n1"})
    set_modes(cluster, Modes(drained=drained))
    cluster.periods_until(
        lambda: cluster.is_one_tree() and not any(map(cluster.seats, drained)), 30
    )
    cluster.run(6)
    cluster.members.kill(cluster.manager("/r1"))
    cluster.run(12)
    cluster.assert_one_tree()
    assert not any(map(cluster.seats, drained))
    assert {m["name"] for m in cluster.status()["members"] if m["drained"]} == drained


def test_a_rack_that_is_all_drained_keeps_its_manager():
    cluster = settled(racks(2, 3))
    seated = cluster.manager("/r2"), cluster.term("/r2")
    set_modes(cluster, Modes(drained=frozenset(expand_hostlist("r2n[1-3]"))))
    cluster.run(30)
    cluster.assert_one_tree()
    assert (cluster.manager("/r2"), cluster.term("/r2")) == seated
