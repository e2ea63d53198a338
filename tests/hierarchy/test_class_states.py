"""Which classes are short, capped or hogging, and that `explain` never says otherwise."""

import random

import pytest

from rackbank.banking.class_states import RecentUse
from rackbank.banking.explanation import explain
from rackbank.banking.losses import ClusterTotals
from rackbank.banking.reports import UsageReport
from rackbank.banking.root import BudgetController
from rackbank.hierarchy import events
from rackbank.hierarchy.documents.modes import Modes
from rackbank.hierarchy.wire.local import Explain, GetShares, GetStatus
from rackbank.policy.file import parse_policy
from tests.scheduling.cluster import JobCluster, Program, need
from tests.simulated import PERIOD, POLICY, racks, settled

USERS = '[classes."{user}"]\n'


def judged(policy, periods, capacity=100.0):
    """Each class's states, for periods in which each class has a (usage, demand)."""
    root, policy, states = BudgetController(), parse_policy(policy, "test"), {}
    for number, loads in enumerate(periods):
        root.allocate(policy, UsageReport(capacity, {n: (*e, 1.0) for n, e in loads.items()}))
        root.update_states(number * PERIOD)
        for name, (state, _, _) in root.recent_use(number * PERIOD).items():
            states.setdefault(name, []).append(state)
    return states


def states_in(cluster, member=None):
    classes = cluster.ask(member or cluster.running()[-1], GetShares()).data["classes"]
    return {each["name"]: each["state"] for each in classes}


def explained(cluster, name):
    return cluster.ask(cluster.running()[-1], Explain(name)).data


def test_a_tiny_class_is_short_of_its_own_due():
    policy = "[classes.big]\nshare = 99999\n[classes.tiny]\nshare = 1"
    assert judged(policy, [{"big": (100, 100), "tiny": (0.0003, 1)}])["tiny"] == ["short"]
    assert judged(policy, [{"big": (100, 100), "tiny": (0.001, 1)}])["tiny"] == ["ok"]


def test_a_shell_that_waits_its_turn_is_not_short():
    assert judged(USERS, [{"ana": (50, 50), "bo": (0.004, 0.012)}])["bo"] == ["ok"]


@pytest.mark.parametrize("part", [0.5, 0.75, 0.8, 0.87, 1.0])
def test_noise_changes_a_state_at_most_twice(part):
    rng = random.Random(1)
    periods = [
        {"ana": (50 * part * rng.uniform(0.8, 1.2), 100), "bo": (50, 100)} for _ in range(600)
    ]
    states = judged(USERS, periods)["ana"]
    assert sum(map(str.__ne__, states, states[1:])) <= 2
    assert states[-1] == {0.5: "short", 1.0: "ok"}.get(part, states[-1])


@pytest.mark.parametrize(("usage", "state"), [(50, "ok"), (10, "short")])
def test_bursts_have_the_state_that_steady_work_would(usage, state):
    periods = [{"ana": (usage, 100), "bo": (50, 100)}] * 3 + [{"bo": (100, 100)}] * 3
    assert set(judged(USERS, periods * 20)["ana"]) == {state}


def test_a_state_ends_soon_after_its_cause():
    short, served = ({"ana": (cpus, 100), "bo": (50, 100)} for cpus in (10, 50))
    assert judged(USERS, [short] * 20 + [served] * 30)["ana"][-1] == "ok"
    assert judged(USERS, [short] * 20 + [{"ana": (0.001, 0.001)}] * 12)["ana"][-1] == "ok"


@pytest.mark.parametrize(
    ("policy", "loads", "state"),
    [
        (USERS, {"a": (100, 100)}, "ok"),
        (USERS, {"a": (50, 100), "b": (50, 100)}, "ok"),
        (USERS, {"a": (90, 100), "b": (10, 100)}, "hogging"),
        (USERS, {"a": (97, 100), **dict.fromkeys("bcd", (1, 1))}, "hogging"),
        (USERS, {"a": (60, 60), **dict.fromkeys("bcd", (1, 1))}, "ok"),
        ("classes = {a = {}, b = {share = 9}}", {"a": (99, 100), "b": (1, 1)}, "ok"),
    ],
)
def test_a_hog_is_told_from_a_class_that_borrows_what_nobody_wants(policy, loads, state):
    assert judged(policy, [loads])["a"] == [state]


@pytest.mark.parametrize(
    ("others", "node_min", "state", "words"),
    [
        (8, '"40%"', "short", "of the 8.00 CPUs (12.5%) that it is due"),
        (8, 0, "ok", "of the 32.00 CPUs (50.0%) that it could have"),
        (0, 0, "ok", "of the 64.00 CPUs (100.0%) that it could have"),
    ],
)
def test_a_class_on_one_node_is_due_only_what_it_can_use_there(others, node_min, state, words):
    cluster = settled(racks(1, 8), policy=f"[classes.a]\nnode_min = {node_min}\n[classes.b]")
    cluster.demand("a", others)
    cluster.demand("b", 30, "r1n1")
    cluster.run(30)
    found = explained(cluster, "b")
    assert (found["state"], found["limit"]) == (state, "placement")
    assert found["due"] == pytest.approx(8)
    assert words in found["text"]
    assert "is busy on only one node" in found["text"]
    assert "Run it on more nodes" in found["text"]


def test_a_short_class_is_not_told_that_it_lacks_work():
    policy = parse_policy(USERS, "test").with_instances(["ana", "bo"])
    loads = {"ana": 10, "bo": 490}, {"ana": 24, "bo": 500}
    totals = ClusterTotals(500, *loads, {"ana": (1, 0, 0, 0)}, {}, {}, nodes=16)
    found = explain(policy, "ana", totals, "banking", RecentUse("short", 10, 24))
    assert "of the 24.00 CPUs (4.8%) that it is due" in found.text
    assert ("lack of work" in found.text, found.losses["demand"]) == (False, pytest.approx(226))


def test_every_member_gives_the_same_states_and_a_parents_cap_holds_its_users():
    policy = '[classes.lab]\nmax = 4\n[classes."lab/{user}"]\n[classes.web]\n[classes.spare]'
    cluster = settled(racks(2, 2), policy=policy)
    for name, cpus in {"lab/ana": 8, "lab/bo": 0.1, "web": 1}.items():
        cluster.demand(name, cpus)
    cluster.run(30)
    expected = {"lab": "capped", "lab/ana": "capped", "lab/bo": "ok", "web": "ok", "spare": "idle"}
    assert [states_in(cluster, name) for name in cluster.hosts] == [expected] * 4


def test_the_text_agrees_with_the_state_while_the_load_changes():
    cluster, rng, seen = settled(racks(1, 4)), random.Random(2), set()
    cluster.publish("r1n1", "mode", 1, Modes("observe").text())
    for _ in range(25):
        cluster.demand(rng.choice("abc"), rng.choice([0, 1, 8, 8, 8]))
        for _ in range(3):
            cluster.run(rng.choice([2, 9]))
            for found in (explained(cluster, name) for name in "abc"):
                seen.add(state := found["state"])
                text = found["text"]
                assert ("is hogging" in text) == (state == "hogging"), text
                assert ("is idle" in text) <= (state in ("idle", "ok")), text
                assert ("is short" in text or "that it is due, because" in text) >= (
                    state == "short"
                ), text
    assert seen == {"short", "hogging", "ok", "idle"}


@pytest.mark.parametrize("mode", ["banking", "static"])
@pytest.mark.parametrize("layout", [racks(1, 4), racks(2, 2) | {"/r3": "m1"}])
def test_a_class_on_every_node_is_not_told_to_run_on_more(mode, layout):
    policy = '[classes.a]\nshare = 90\nnode_min = 0\n[classes.b]\nshare = 10\nnode_min = "60%"'
    cluster = settled(layout, policy=policy)
    cluster.publish("r1n1", "mode", 1, Modes(mode).text())
    nodes = [name for name in cluster.hosts if name != "m1"]
    for name in "ab":
        cluster.demand(name, 8, ",".join(nodes))
    for _ in range(20):
        cluster.run(1)
        assert "more nodes" not in explained(cluster, "a")["text"]
    cluster.demand("a", 0, nodes[0])
    cluster.run(40)
    assert "more nodes" in explained(cluster, "a")["text"]


def test_a_class_with_a_little_work_on_every_node_is_told_to_spread_it():
    cluster = settled(racks(1, 4), policy="[classes.a]\nshare = 90\n[classes.b]\nshare = 10")
    for name, cpus, nodes in (("b", 8, None), ("a", 0.5, None), ("a", 8, "r1n1")):
        cluster.demand(name, cpus, nodes)
    cluster.run(30)
    text = explained(cluster, "a")["text"]
    assert "it wants more CPU on only one node" in text
    assert "Spread its work more evenly" in text


@pytest.mark.parametrize("mode", ["banking", "static"])
@pytest.mark.parametrize("node_min", [0, '"60%"'])
@pytest.mark.parametrize("loads", [(6, 0.5, 0.5, 0.5), (6, 6, 6, 1)])
def test_a_class_that_is_on_every_node_and_fills_none_is_not_told_to_run_on_more(
    mode, node_min, loads
):
    policy = f"[classes.a]\nnode_min = 0\n[classes.b]\nnode_min = {node_min}"
    cluster = settled(racks(1, 4), policy=policy)
    cluster.publish("r1n1", "mode", 1, Modes(mode).text())
    cluster.demand("b", 8, "r1n[1-3]")
    for node, cpus in zip(cluster.hosts, loads, strict=True):
        cluster.demand("a", cpus, node)
    for _ in range(4):
        cluster.run(4)
        assert "more nodes" not in explained(cluster, "a")["text"]


@pytest.mark.parametrize(
    ("usage", "state", "words"),
    [
        (70, "ok", "a pod always gets its request"),
        (70, "hogging", "a is hogging"),
        (70, "hogging", "lower the requests"),
        (10, "short", "of the 70.00 CPUs (70.0%) that it is due"),
    ],
)
def test_the_text_about_requests_agrees_with_the_state(usage, state, words):
    policy = parse_policy("[classes.a]\n[classes.b]\nshare = 9", "test")
    loads = {"a": usage, "b": 100 - usage}, {"a": 70, "b": 100}
    totals = ClusterTotals(100, *loads, {}, {}, {}, work={"a": (0, 2)}, requests={"a": 70})
    text = explain(policy, "a", totals, "banking", RecentUse(state, usage, 70)).text
    assert words in text
    assert "2 waiting to start" in text


def test_a_class_is_not_idle_while_its_jobs_or_leases_run_or_wait():
    cluster = JobCluster(racks(1, 1), POLICY + '[classes.lab]\n[classes."lab/{user}"]')
    Program(cluster, need("a", 8), 1)
    cluster.sleep(2)
    cluster.submit(need("lab", 4), 3)
    cluster.sleep(3)
    (own,) = (name for name in states_in(cluster) if name.startswith("lab/"))
    assert states_in(cluster) == {
        "a": "ok",
        "b": "idle",
        "c": "idle",
        "lab": "waiting",
        own: "waiting",
    }
    for name, counts in {
        "a": "1 running and 0",
        "lab": "0 running and 3",
        own: "0 running and 3",
    }.items():
        text = explained(cluster, name)["text"]
        assert counts in text
        assert "idle" not in text


def test_an_answer_about_many_classes_is_left_to_the_driver():
    cluster = settled(racks(1, 1), policy=USERS, cpus=64)
    for user in range(250):
        cluster.demand(f"u{user}", 1)
    cluster.run(3)
    member = cluster.members.agents["r1n1"].member
    for request in (GetShares(), Explain("u7"), GetStatus()):
        effects = member.handle(cluster.now, events.RequestReceived(-1, request))
        assert [type(each) for each in effects] == [events.Compute]
    assert len(states_in(cluster)) == 250


def test_a_due_follows_the_class_s_own_demand_and_the_others():
    cluster = settled(racks(1, 4), policy=USERS)
    for name, cpus in {"light": 0.5, "middling": 2, "ana": 8, "bo": 8}.items():
        cluster.demand(name, cpus)
    cluster.run(30)
    expected = pytest.approx({"light": 2, "middling": 8, "ana": 11, "bo": 11}, rel=0.02)
    classes = cluster.ask("r1n2", GetShares()).data["classes"]
    for key in ("due", "target", "usage"):
        assert {each["name"]: each[key] for each in classes} == expected
    assert {each["name"]: explained(cluster, each["name"])["due"] for each in classes} == expected
    assert {each["state"] for each in classes} == {"ok"}
    assert explained(cluster, "idle")["due"] == 0
