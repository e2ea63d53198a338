from collections import Counter

import pytest

from rackbank.hierarchy.documents.modes import Modes
from rackbank.hierarchy.event_log import EVENTS_MAX, EventLog
from rackbank.hierarchy.settings import MemberClock
from rackbank.hierarchy.wire.local import GetEvents
from rackbank.topology.hostlist import expand_hostlist
from tests.simulated import POLICY, Simulated, racks


def started():
    cluster = Simulated(racks(3, 4), start=False)
    cluster.members.wall_offset_s = 1000.0
    start_all(cluster)
    return cluster


def start_all(cluster):
    for name in cluster.hosts:
        cluster.members.start(name)
    cluster.run(20)


def events(cluster, since=0.0):
    data = cluster.ask(cluster.seatless()[-1], GetEvents(since, 1000)).data
    assert data["whole"]
    return data["events"]


def test_each_join_death_and_takeover_is_listed_once_even_when_the_root_dies():
    cluster = started()
    assert Counter(e["subject"] for e in events(cluster) if e["kind"] == "join") == Counter(
        [*cluster.hosts]
    )
    before, began = events(cluster), 1000 + cluster.now
    root, node = cluster.manager("/"), cluster.seatless("/r3")[0]
    cluster.members.kill(root)
    cluster.members.stop(node)
    cluster.run(20)
    after = events(cluster, began)
    assert events(cluster) == before + after
    assert sorted((each["kind"], each["subject"]) for each in after) == [
        ("dead", root),
        ("left", node),
        ("takeover", "/"),
        ("takeover", cluster.hosts[root].location),
    ]
    assert [e["by"] for e in after if e["subject"] == "/"] == [cluster.manager("/")]


@pytest.mark.parametrize(
    "cut_off", ["r3n[1-4]", "r[1-2]n[1-4]", "r1n[1-4]", "r2n4", "r[1-3]n[1-2]"]
)
def test_a_partition_that_heals_is_listed(cut_off):
    cluster = started()
    cluster.partition(expand_hostlist(cut_off))
    cluster.run(40)
    cluster.heal()
    healed_at = 1000 + cluster.now
    cluster.run(60)
    assert [e["time"] > healed_at for e in events(cluster) if e["kind"] == "healed"] == [True]
    if cut_off in ("r3n[1-4]", "r2n4"):
        back = [each["subject"] for each in events(cluster) if each["kind"] == "back"]
        assert back == [{"r2n4": "r2n4"}.get(cut_off, "/r3")]


def test_a_member_that_restarts_has_joined_and_was_not_cut_off():
    cluster = started()
    cluster.members.kill(node := cluster.seatless()[0])
    cluster.run(20)
    began = 1000 + cluster.now
    cluster.members.start(node)
    cluster.run(20)
    assert [each["kind"] for each in events(cluster, began)] == ["join"]


def test_the_operators_changes_say_who_and_what_and_outlast_a_power_cut():
    cluster = started()
    cluster.publish("r3n3", "policy", 2, POLICY.replace("60", "70") + "[classes.d]")
    cluster.publish("r2n3", "mode", 1, Modes().with_override(["r1n1", "r1n2"], "observe").text())
    cluster.publish("r2n3", "mode", 2, Modes(drained=frozenset({"r3n4"})).text())
    cluster.run(12)
    for name in cluster.hosts:
        cluster.members.kill(name)
    start_all(cluster)
    assert {(e["text"], e["by"]) for e in events(cluster) if e["kind"] in ("policy", "mode")} == {
        ("policy version 1", "simulator"),
        ("policy version 2: a share 60 -> 70, d added", "simulator"),
        ("mode version 1: banking; observe on r1n[1-2]", "simulator"),
        ("mode version 2: banking; drained r3n4", "simulator"),
    }
    assert sum(each["kind"] == "join" for each in events(cluster)) == 2 * len(cluster.hosts)


def test_a_flood_of_joins_is_bounded_and_pushes_out_no_change_of_policy():
    clock = MemberClock(wall_now=1.0)
    log = EventLog("n1", clock)
    log.record("policy", "policy version 2", "")
    for number in range(EVENTS_MAX + 50):
        clock.wall_now += 1
        log.record("join", f"n{number}", "")
    kept = log.since(0)
    assert (len(kept), kept[0].kind, kept[1].subject) == (EVENTS_MAX + 1, "policy", "n50")
