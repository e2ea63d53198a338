"""`explain`, and shares by rack and node, through the whole protocol."""

import pytest
from pytest import approx  # noqa: PT013

from rackbank.hierarchy.documents.modes import Modes
from rackbank.hierarchy.wire.local import Explain, GetBreakdown, GetShares
from tests.simulated import POLICY, racks, rows, settled

FREE = "".join(
    f"[classes.{c}]\nshare = {s}\nnode_min = 0\n" for c, s in [("a", 50), ("b", 20), ("c", 30)]
)
NESTED = POLICY + 'max = "4%"\n[classes."c/x"]\n[classes."c/y"]'
ONE_CAPPED = POLICY + '[classes."c/x"]\nmax = 2\n[classes."c/y"]'
ALL_CAPPED = POLICY + "".join(f'[classes."c/{name}"]\nmax = 2\n' for name in "xyz")
TWO_LEAVES = '[classes."c/x"]\n[classes."c/y"]'
CROWDED = {"c": (8, "r1n[1-7]"), "b": (8, "r1n[1-7]")}


def loaded(policy=POLICY, layout=None, mode="banking", **placed):
    """Twenty nodes of 8 CPUs. A class is busy on all, unless given (CPUs, hostlist)."""
    cluster = settled(layout or racks(2, 10), policy=policy, encrypted=False)
    cluster.publish(cluster.running()[0], "mode", 1, Modes(mode).text())
    for name in cluster.policy.leaves:
        cluster.demand(name, *placed.get(name, (8,)))
    cluster.run(20)
    return cluster


def explained(cluster, name):
    return cluster.ask("r2n7", Explain(name)).data


@pytest.mark.parametrize(
    ("policy", "placed", "name", "limit", "said"),
    [
        (POLICY, {}, "b", "none", "48.00 CPUs (30.0%)"),
        (POLICY, {"c": (8, "r1n[1-6]")}, "c", "none", "(10.0%)"),
        (POLICY, {"c": (0,)}, "c", "demand", "idle. It could have 16.00 CPUs"),
        (POLICY, {"a": (1,)}, "a", "demand", "could have 96.00 CPUs"),
        (POLICY, {"a": (1,)}, "b", "none", "(65.6%)"),
        (POLICY, {"b": (0,), "c": (0,)}, "a", "none", "add nodes"),
        (FREE, {"c": (8, "r1n[1-2]")}, "c", "placement", "only 2 nodes, which it fills"),
        (FREE, CROWDED, "c", "placement", "need too"),
        (POLICY, {"b": (8, "r1n1")}, "b", "placement", "only one node"),
        (POLICY, {"c": (8, "r1n[1-2]")}, "c", "node_min", "(a 30%, b 15%)"),
        (POLICY + 'node_min = "60%"', {}, "a", "node_min", "c 60%"),
        (FREE.removesuffix("0\n") + '"70%"', {}, "a", "node_min", "c 70%"),
        (POLICY + "max = 4", {}, "c", "max", "its max of 4 "),
        (POLICY + "max = 100", {}, "c", "none", "16.00 CPUs"),
        (POLICY + "max = 4", {"c": (0.1,)}, "c", "demand", "2.00 CPUs"),
        (NESTED, {}, "c/x", "max", "c's max of 4%"),
        (NESTED, {}, "c", "max", "its max of 4%"),
        (POLICY + "max = 17", {}, "c", "none", "raise its share"),
        (POLICY + "max = 100", dict.fromkeys("ab", (8, "r1n[1-5]")), "c", "max", "max of 100"),
        (ONE_CAPPED, {}, "c", "none", "(10.0%)"),
        (ONE_CAPPED, {"c/y": (0.1,)}, "c", "max", "c/x's max of 2 "),
        (ALL_CAPPED, {f"c/{name}": (0.5,) for name in "xyz"}, "c", "max", "'s max of 2 "),
        (POLICY + 'node_min = "80%"', {"a": (4, "r1n1"), "b": (0,)}, "a", "node_min", "c 80%"),
        (
            FREE + '[classes.d]\nnode_min = "30%"',
            CROWDED | {"d": (0.1, "r2n1")},
            "c",
            "placement",
            "need too",
        ),
        (
            FREE + '[classes."c/x"]\n[classes."c/y"]',
            {"c/x": (8, "r1n[1-2]"), "c/y": (8, "r2n[1-2]")},
            "c",
            "placement",
            "too few nodes",
        ),
        (
            POLICY + TWO_LEAVES,
            dict.fromkeys(["c/x", "c/y"], (8, "r1n[1-2]")),
            "c",
            "node_min",
            "a 30%",
        ),
        (
            POLICY + TWO_LEAVES,
            dict.fromkeys(["c/x", "c/y"], (4, "r1n[1-2]")),
            "c",
            "node_min",
            "a 30%",
        ),
        (
            FREE + TWO_LEAVES,
            dict.fromkeys(["c/x", "c/y"], (8, "r1n[1-2]")),
            "c",
            "placement",
            "few",
        ),
        (POLICY + '[classes."c/x"]', {}, "c/x", "none", "raise c's share"),
    ],
)
def test_each_limit_is_told_from_the_others(policy, placed, name, limit, said):
    found = explained(loaded(policy, **placed), name)
    assert found["limit"] == limit, found
    assert said in found["text"]


@pytest.mark.parametrize(
    ("mode", "name", "limit"), [("static", "c", "placement"), ("observe", "a", "none")]
)
def test_a_mode_that_is_the_cause_is_named(mode, name, limit):
    found = explained(loaded(mode=mode, c=(8, "r1n[1-6]")), name)
    assert (found["limit"], "mode banking" in found["text"]) == (limit, True)


def test_observe_mode_is_not_passed_off_as_the_policy():
    cluster = loaded(POLICY + "max = 4", mode="observe")
    assert "is due 4.00 CPUs (2.5%); the mode is observe" in explained(cluster, "c")["text"]
    assert explained(cluster, "a")["losses"].keys() == {"mode"}


def test_a_cap_costs_only_what_the_class_would_get_without_it():
    assert explained(loaded(POLICY + "max = 4"), "c")["losses"] == approx({"max": 12}, abs=0.1)


def test_unmanaged_work_is_blamed_only_by_the_classes_that_it_holds_back():
    cluster = loaded(c=(0.1,))
    for host in cluster.hosts.values():
        host.machine.cpus = 4.0  # The other half of what its agent knows it to have is taken.
    cluster.run(12)
    found = explained(cluster, "a")
    assert (found["limit"], explained(cluster, "c")["limit"]) == ("unmanaged", "demand")
    assert "takes 80.00 CPUs of the 20 nodes" in found["text"]


def test_a_class_that_does_not_exist_is_bad_input():
    problem = loaded().ask("r1n1", Explain("bb"))
    assert (problem.is_bad_input, 'did you mean "b"' in problem.text) == (True, True)


def test_racks_and_nodes_add_up_to_the_cluster():
    cluster = loaded(layout=rows() | {"/w1": "spare,m1"}, c=(8, "w2r1n[1-4]"))

    def shares(of):
        data = cluster.ask("w1r2n3", GetShares(of)).data
        return data["capacity"], {e["name"]: (e["target"], e["usage"]) for e in data["classes"]}

    capacity, whole = shares("/")
    for by, count in (("rack", 5), ("node", 17)):
        found = cluster.ask("w1r2n3", GetBreakdown(by)).data["rows"]
        assert (len(found), sum(row["capacity"] for row in found)) == (count, capacity)
        for name, amounts in whole.items():
            sums = [sum(row[key].get(name, 0) for row in found) for key in ("target", "usage")]
            assert sums == approx(amounts, abs=0.05)
    assert shares("/w2/r1")[1]["c"] == approx(whole["c"], abs=0.05)
    assert (shares("/w1")[0], shares("/w1")[1]["c"]) == (72, (0, 0))
    assert shares("w2r1n2")[1]["c"] == approx([each / 4 for each in whole["c"]], abs=0.05)
    within = cluster.ask("spare", GetBreakdown("node", "/w2/r2")).data["rows"]
    assert [row["name"] for row in within] == [f"w2r2n{n}" for n in range(1, 5)]
    assert all(
        cluster.ask("spare", GetShares(of)).is_bad_input for of in ("/w3", "/w1/r9", "nobody")
    )


@pytest.mark.parametrize("is_dead", [False, True])
def test_a_silent_rack_is_named_and_left_out(is_dead):
    cluster = loaded()
    for name in [cluster.manager("/r2"), *(cluster.seatless("/r2") if is_dead else ())]:
        cluster.members.kill(name)
    cluster.run(40 if is_dead else 0.01)
    data = cluster.ask("r1n5", GetBreakdown("rack")).data
    assert ([row["name"] for row in data["rows"]], data["unreached"]) == (["/r1"], ["/r2"])
    assert cluster.ask("r1n5", GetBreakdown("node", "/r1")).data["unreached"] == []


def test_a_class_that_pays_back_an_overrun_is_told_so():
    cluster = loaded(POLICY + "max = 4", a=(0,), b=(0,), c=(0,))
    cluster.demand("c", 8)
    cluster.run(4)
    found = explained(cluster, "c")
    assert (found["limit"], found["usage"] < 2) == ("max", True)
    assert "an overrun is paid back" in found["text"]
