from dataclasses import replace
from functools import partial

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from rackbank.common.errors import BadInput
from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy.wire.local import Publish
from rackbank.hierarchy.wire.requests import Done, StoreDocument
from tests.simulated import Simulated, racks

NEW = "[classes.x]\n"


@pytest.fixture
def cluster():
    cluster = Simulated({f"/w{w}/r{r}": f"w{w}r{r}n[1-3]" for w in (1, 2) for r in (1, 2)})
    cluster.run(8.5)
    return cluster


def leaves(cluster):
    return {
        tuple(cluster.members.agents[n].member.documents.policy.leaves) for n in cluster.running()
    }


def test_a_policy_reaches_every_member_and_every_disk_without_waiting_for_a_round(cluster):
    assert cluster.publish("w2r2n3", "policy", 2, NEW).data["copies"] == 3
    cluster.run(0.2)
    assert leaves(cluster) == {("x",)}
    assert {agent.documents[-1].text for agent in cluster.members.agents.values()} == {NEW}


def test_a_member_that_was_away_catches_up(cluster):
    cluster.members.kill("w1r2n3")
    cluster.publish("w2r2n3", "policy", 2, NEW)
    cluster.run(2)
    cluster.members.start("w1r2n3")
    cluster.run(3)
    assert leaves(cluster) == {("x",)}


def test_a_policy_outlives_a_restart_of_the_whole_cluster_and_spreads_from_one_disk(cluster):
    cluster.hosts["w2r1n3"].link.side = 1
    cluster.run(16)
    assert cluster.publish("w2r1n3", "policy", 2, NEW).data["copies"] == 1
    for name in cluster.hosts:
        cluster.members.start(name)
    cluster.hosts["w2r1n3"].link.side = 0
    cluster.run(12)
    assert leaves(cluster) == {("x",)}


@pytest.mark.parametrize("through", [("w1r1n2", "w2r2n2", "w1r2n3"), ("w2r1n3",) * 3])
def test_of_policies_applied_at_once_one_succeeds_and_is_the_one_in_force(cluster, through):
    replies = {}
    for name, leaf in zip(through, "xyz", strict=True):
        document = cluster.members.sign("policy", 2, f"[classes.{leaf}]")
        cluster.members.request(name, Publish(document), partial(replies.__setitem__, leaf))
    cluster.run(3)
    (winner,) = (leaf for leaf in "xyz" if not isinstance(replies[leaf], ErrorReply))
    assert leaves(cluster) == {(winner,)}


def test_a_member_that_has_not_rejoined_applies_nothing(cluster):
    cluster.members.start("w1r2n3")
    assert "still looking" in cluster.publish("w1r2n3", "policy", 2, NEW).text


def test_of_two_policies_applied_across_a_partition_every_member_keeps_the_same(cluster):
    for name, host in cluster.hosts.items():
        host.link.side = name.startswith("w2")
    cluster.run(12)
    cluster.publish("w1r1n2", "policy", 2, NEW)
    cluster.publish("w2r2n2", "policy", 2, "[classes.y]")
    assert leaves(cluster) == {("x",), ("y",)}
    for host in cluster.hosts.values():
        host.link.side = 0
    cluster.run(10)
    assert leaves(cluster) in ({("x",)}, {("y",)})


def test_an_old_version_is_refused(cluster):
    assert "someone else" in cluster.publish("w1r1n1", "policy", 1, NEW).text
    assert leaves(cluster) == {("a", "b", "c")}


@pytest.mark.parametrize("way_in", [Publish, StoreDocument])
def test_only_what_the_operator_signed_is_obeyed(way_in):
    cluster = Simulated(racks(1, 1))
    genuine = cluster.members.sign("policy", 2, NEW)
    for forged in (
        genuine.signed("simulated", Ed25519PrivateKey.generate()),
        replace(genuine, text="[classes.y]\n"),
        replace(genuine, version=9),
        replace(genuine, kind="mode"),
    ):
        assert isinstance(cluster.ask("r1n1", way_in(forged)), ErrorReply)
    assert leaves(cluster) == {("a", "b", "c")}
    assert cluster.ask("r1n1", StoreDocument(genuine)) == Done()


@pytest.mark.parametrize("layout", [racks(1, 5), racks(2, 3), racks(4, 2)])
def test_a_root_that_cant_read_the_policy_is_replaced_once(layout):
    def refuse(_document):
        raise BadInput("this release doesn't know that key")

    cluster = Simulated(layout)
    cluster.run(12)
    old_root = cluster.manager("/")
    cluster.documents(old_root).add = refuse
    for name in set(cluster.running()) - {old_root}:
        cluster.documents(name).add(cluster.members.sign("policy", 2, NEW))
    cluster.run(40)
    cluster.assert_one_tree()
    assert cluster.manager("/") != old_root
    term = cluster.term("/")
    cluster.run(60)
    assert cluster.term("/") == term
