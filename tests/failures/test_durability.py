"""Policies through partitions, full disks and mixed releases, in the simulator."""

from dataclasses import replace

import pytest

from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy.documents import store
from rackbank.hierarchy.documents.distribution import DocumentPublisher
from rackbank.hierarchy.wire.local import GetDocuments, GetHistory, Publish, ValidatePolicy
from rackbank.hierarchy.wire.requests import StoreDocument, VersionConflict
from tests.simulated import racks, settled


def apply(cluster, through, leaf):
    """Signs and publishes a policy, as `rackbank policy apply` does."""
    held = cluster.ask(through, GetDocuments()).data["policy"]
    parents = (held["stamp"][1], *held["conflicts"])
    document = cluster.members.sign("policy", held["version"] + 1, f"[classes.{leaf}]", parents)
    return cluster.ask(through, Publish(document))


def lost(cluster, name):
    policies = cluster.ask(name, GetHistory()).data["policies"]
    return [(each["text"], each["settled"]) for each in policies if each["conflict"]]


def test_the_three_copies_are_in_different_racks():
    cluster = settled(racks(4, 3))
    through = cluster.seatless("/r2")[0]
    held_when_acknowledged = []
    document = cluster.members.sign("policy", 2, "[classes.x]")
    cluster.members.request(
        through,
        Publish(document),
        lambda _: held_when_acknowledged.extend(
            agent.host.location for agent in cluster.members.agents.values() if agent.documents
        ),
    )
    cluster.run(1)
    assert len(set(held_when_acknowledged)) >= 3


@pytest.mark.parametrize("seed", range(4))  # Either version 2 may have the greater hash.
def test_the_shorter_line_loses_a_conflict_and_is_flagged_everywhere_until_settled(seed):
    cluster = settled(racks(2, 3), seed=seed)
    cluster.partition(["r2n1", "r2n2", "r2n3"])
    cluster.run(14)
    for through, leaf in [("r1n2", "x"), ("r1n2", "y"), ("r2n2", "z")]:
        assert apply(cluster, through, leaf).data["copies"] == 3
    cluster.heal()
    cluster.run(12)
    for name in cluster.hosts:
        assert list(cluster.documents(name).policy.leaves) == ["y"]
        assert lost(cluster, name) == [("[classes.z]", False)]
    assert len(cluster.status()["policy"]["conflicts"]) == 1
    apply(cluster, "r2n3", "w")
    cluster.run(2)
    assert lost(cluster, "r1n1") == [("[classes.z]", True)]
    assert cluster.status()["policy"]["conflicts"] == []


@pytest.mark.parametrize("parents", [(), (1,), (2, 1), (1, 2, 3)])
def test_a_policy_whose_parents_were_stripped_or_changed_is_refused(parents):
    cluster = settled(racks(1, 3))
    genuine = cluster.members.sign("policy", 2, "[classes.x]", (1, 2))
    # Having verified the genuine policy must not let the others pass.
    store.verify_and_parse(cluster.documents("r1n1").authority, genuine)
    changed = replace(genuine, parents=parents)
    for forged in (changed, replace(changed, tagged_author=genuine.author)):
        assert "not signed" in cluster.ask("r1n1", StoreDocument(forged)).text
    assert cluster.ask("r1n1", Publish(genuine)).data["copies"] == 3
    assert cluster.ask("r1n2", GetDocuments()).data["policy"]["author"] == "simulator"


def test_a_long_history_reaches_a_member_that_missed_all_of_it():
    cluster = settled(racks(1, 4))
    cluster.members.kill("r1n4")
    for number in range(40):
        cluster.publish("r1n1", "policy", number + 2, f"[classes.v{number}]")
    cluster.members.start("r1n4")
    cluster.run(3)
    assert [each.version for each in cluster.documents("r1n4")] == list(range(41, 0, -1))
    assert lost(cluster, "r1n4") == []


def test_the_history_is_bounded_and_members_that_differ_in_it_seldom_ask(monkeypatch):
    monkeypatch.setattr(store, "HISTORY_CHARS_MAX", 200)
    cluster = settled(racks(1, 4))
    cluster.members.kill("r1n4")
    for version, padding in [(2, 0), (3, 170), (4, 30)]:
        cluster.publish("r1n1", "policy", version, "[classes.x]\n" + "#" * padding)
    cluster.members.start("r1n4")
    cluster.run(8)
    assert all(sum(len(d.text) for d in cluster.documents(n)) <= 200 for n in cluster.hosts)
    assert cluster.documents("r1n4").full_version_of("policy")[0] == 4
    link = cluster.hosts["r1n4"].link
    before = link.messages
    cluster.run(20)
    assert link.messages - before <= 2 * 20 + 4


def test_a_full_disk_is_named_obeys_the_policy_and_catches_up_once_freed():
    cluster = settled(racks(1, 5))
    agent = cluster.members.agents["r1n4"]
    agent.disk_full = True
    result = apply(cluster, "r1n4", "x").data
    assert (result["copies"], result["faults"]) == (3, ['member "r1n4" has a full disk'])
    cluster.run(2)
    assert list(cluster.documents("r1n4").policy.leaves) == ["x"]
    assert [m["name"] for m in cluster.status()["members"] if m["disk_failing"]] == ["r1n4"]
    agent.disk_full = False
    cluster.run(12)
    assert [document.version for document in agent.documents] == [2]
    assert not any(member["disk_failing"] for member in cluster.status()["members"])


def test_an_apply_that_no_disk_takes_fails():
    cluster = settled(racks(1, 3))
    for agent in cluster.members.agents.values():
        agent.disk_full = True
    assert "no member has the policy on disk" in apply(cluster, "r1n2", "x").text


def test_a_policy_that_a_live_members_release_cannot_read_is_refused(monkeypatch):
    def validate_as_each_release_would(publisher, request):
        is_old = publisher._view.member.release == "0.5.1" and "max" in request.text
        return ErrorReply("max: unknown key; mend it") if is_old else validate(publisher, request)

    validate = DocumentPublisher.validate
    monkeypatch.setattr(DocumentPublisher, "validate", validate_as_each_release_would)
    cluster = settled(racks(2, 3))
    cluster.members.agents["r2n3"].release = "0.5.1"
    cluster.members.start("r2n3")
    cluster.run(4)
    capped = "[classes.x]\nmax = 1"
    refusal = "release 0.5.1 can't read this (max: unknown key); first upgrade r2n3"
    assert cluster.ask("r1n1", ValidatePolicy(capped)).text == refusal
    assert cluster.publish("r1n1", "policy", 2, capped).text == refusal
    assert {cluster.documents(name).full_version_of("policy")[0] for name in cluster.hosts} == {1}
    cluster.members.kill("r2n3")
    cluster.run(6)
    assert cluster.publish("r1n1", "policy", 2, capped).data["copies"] == 3


def test_a_policy_that_goes_only_into_the_history_is_not_acknowledged():
    cluster = settled(racks(1, 5))
    policies = [cluster.members.sign("policy", 2, f"[classes.{leaf}]") for leaf in "xy"]
    loser, winner = sorted(policies, key=lambda policy: policy.full_version)
    cluster.ask("r1n3", StoreDocument(winner))
    assert cluster.ask("r1n3", StoreDocument(loser)) == VersionConflict()
