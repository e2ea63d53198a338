"""Rotating keys, in the simulator. `test_real_operations` does it by the command line."""

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from rackbank.agents.operator import absent_members
from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy.documents.keys import Keyring, encode_key, operator_document_text
from rackbank.hierarchy.wire.encryption import ClusterKey
from rackbank.hierarchy.wire.local import GetDocuments, LocalReply
from rackbank.hierarchy.wire.requests import StoreDocument
from rackbank.sims.cluster.members import CLUSTER_ID
from tests.simulated import racks, settled

NEW = ClusterKey(CLUSTER_ID, b"n" * 32)


def rotate(cluster, steps=3):
    old = cluster.members.folder_key
    rings = [Keyring((old, NEW)), Keyring((NEW, old)), Keyring((NEW,), (old.id,))]
    for version, ring in enumerate(rings[:steps], 1):
        assert isinstance(cluster.publish("r1n2", "keyring", version, ring.text()), LocalReply)
        cluster.run(2)


def test_a_rotation_drops_not_one_message():
    cluster = settled(racks(3, 4))
    rotate(cluster)
    cluster.run(10)
    assert cluster.members.transport.rejected == 0
    assert {tuple(a.cipher.keys.values()) for a in cluster.members.agents.values()} == {(NEW,)}
    cluster.assert_one_tree()


def test_a_member_restarts_with_the_stored_key_though_its_folder_has_the_retired_one():
    cluster = settled(racks(2, 3))
    rotate(cluster)
    cluster.members.start("r2n3")
    cluster.periods_until(cluster.is_one_tree, 2)


@pytest.mark.parametrize(("steps", "let_in"), [(1, True), (2, True), (3, False)])
def test_the_old_key_lets_a_member_in_until_it_is_retired(steps, let_in):
    cluster = settled(racks(2, 3))
    cluster.members.kill("r2n3")
    rotate(cluster, steps)
    cluster.members.start("r2n3")
    cluster.run(12)
    assert (cluster.states()["r2n3"] == "alive") == let_in
    assert (NEW in cluster.documents("r2n3").keyring.keys) == let_in


def test_a_member_that_was_locked_out_comes_back_with_the_new_cluster_key():
    cluster = settled(racks(2, 3))
    cluster.members.kill("r2n3")
    rotate(cluster)
    cluster.members.folder_key = NEW
    cluster.members.start("r2n3")
    cluster.periods_until(cluster.is_one_tree, 2)


def test_no_local_user_is_shown_a_key():
    cluster = settled(racks(1, 3))
    rotate(cluster)
    shown = repr([cluster.ask("r1n1", GetDocuments()), cluster.status()])
    assert NEW.id in shown
    assert encode_key(NEW.secret) not in shown


def rotate_operator_key(cluster, old_key=None, through="r1n1"):
    """Makes the signer's key a new one, and returns the document that says so."""
    members, documents = cluster.members, cluster.documents(through)
    versions = {
        kind: documents.full_version_of(kind) for kind in documents.in_force if kind != "operator"
    }
    before = None if old_key else documents.in_force.get("operator")
    old_key, members.operator_key = old_key or members.operator_key, Ed25519PrivateKey.generate()
    text = operator_document_text(
        CLUSTER_ID, before, old_key, members.operator_key, versions, documents.history
    )
    return "operator", before.version + 1 if before else 1, text


def test_a_member_that_missed_two_operator_keys_gets_all_that_each_signed():
    cluster = settled(racks(1, 4))
    cluster.members.wipe("r1n4")
    for version in (2, 3):
        cluster.publish("r1n1", "policy", version, f"[classes.v{version}]")
        assert isinstance(cluster.publish("r1n1", *rotate_operator_key(cluster)), LocalReply)
    cluster.publish("r1n1", "mode", 1, 'mode = "static"')
    for _ in range(2):
        cluster.members.start("r1n4")
        cluster.run(3)
        assert list(cluster.documents("r1n4")) == list(cluster.documents("r1n1"))
        assert len(cluster.documents("r1n4").history) == 3


def test_a_retired_operator_key_signs_nothing_and_endorses_no_other():
    cluster = settled(racks(1, 3))
    stolen = cluster.members.operator_key
    policy = cluster.members.sign("policy", 2, "[classes.thief]")
    cluster.publish("r1n1", *rotate_operator_key(cluster))
    cluster.run(1)
    genuine = cluster.documents("r1n2").authority
    assert isinstance(cluster.ask("r1n2", StoreDocument(policy)), ErrorReply)
    fork = cluster.members.sign(*rotate_operator_key(cluster, stolen))
    key, cluster.members.operator_key = cluster.members.operator_key, Ed25519PrivateKey.generate()
    longer = operator_document_text(
        CLUSTER_ID, fork, key, cluster.members.operator_key, {}, cluster.documents("r1n2").history
    )
    for document in (fork, cluster.members.sign("operator", 2, longer)):
        cluster.ask("r1n2", StoreDocument(document))
    assert cluster.documents("r1n2").authority == genuine


def test_what_the_old_key_signed_beyond_a_partition_is_void_once_it_heals():
    cluster = settled(racks(2, 3))
    cluster.partition(["r2n3"])
    cluster.run(14)
    cluster.publish("r2n3", "policy", 9, "[classes.thief]")
    cluster.publish("r1n1", *rotate_operator_key(cluster))
    cluster.heal()
    cluster.run(50)
    assert {cluster.documents(name).full_version_of("policy")[0] for name in cluster.hosts} == {1}


def test_a_rotation_that_would_void_a_policy_just_applied_is_turned_down():
    cluster = settled(racks(1, 3))
    policy = cluster.members.sign("policy", 2, "[classes.x]")
    late = rotate_operator_key(cluster)
    cluster.ask("r1n1", StoreDocument(policy))
    cluster.run(1)
    assert "someone else" in cluster.publish("r1n1", *late).text


def test_a_retired_operator_key_adds_nothing_to_the_history():
    cluster = settled(racks(1, 3))
    forged = cluster.members.sign("policy", 2, "[classes.thief]")
    for version in (2, 3):
        cluster.publish("r1n1", "policy", version, "[classes.x]")
    cluster.publish("r1n1", *rotate_operator_key(cluster))
    assert isinstance(cluster.ask("r1n1", StoreDocument(forged)), ErrorReply)
    assert len(cluster.documents("r1n1").history) == 3


def test_two_attempts_at_one_rotation_end_as_one():
    cluster = settled(racks(1, 3))
    kind, version, text = rotate_operator_key(cluster)
    for name, attempt in [("r1n1", text), ("r1n3", text + "#")]:
        cluster.members.request(
            name, StoreDocument(cluster.members.sign(kind, version, attempt)), id
        )
    cluster.run(3)
    assert len({cluster.documents(name).versions for name in cluster.hosts}) == 1


def test_a_keyring_that_is_voided_does_not_bring_a_retired_key_back():
    cluster = settled(racks(1, 3))
    old_key = cluster.members.operator_key
    document = cluster.members.sign(*rotate_operator_key(cluster))
    cluster.members.operator_key = old_key
    rotate(cluster)
    cluster.ask("r1n1", StoreDocument(document))
    cluster.run(3)
    assert {tuple(a.cipher.keys.values()) for a in cluster.members.agents.values()} == {(NEW,)}
    assert cluster.members.logged["document_voided"] == 3


@pytest.mark.parametrize("rack", ["r1", "r2", "r6"])
def test_every_side_of_a_partition_knows_that_members_are_away_until_it_heals(rack):
    cluster = settled(racks(6, 3))
    assert not absent_members(cluster.status())
    cluster.partition([name for name in cluster.hosts if name.startswith(rack)])
    cluster.run(20)
    assert all(absent_members(cluster.status(name)) for name in cluster.hosts)
    cluster.heal()
    cluster.run(12)
    assert not absent_members(cluster.status())


def test_a_rack_that_comes_back_alone_after_a_power_cut_knows_that_members_are_away():
    cluster = settled(racks(2, 2))
    for name in cluster.hosts:
        (cluster.members.start if name.startswith("r1") else cluster.members.kill)(name)
    cluster.run(12)
    assert absent_members(cluster.status())


def test_members_that_prefer_a_key_that_is_dropped_fall_back_on_one_that_is_kept():
    cluster = settled(racks(2, 3))
    rotate(cluster, 2)
    cluster.publish("r1n2", "keyring", 3, Keyring((cluster.members.folder_key,), (NEW.id,)).text())
    cluster.run(20)
    cluster.assert_one_tree()
    assert {cluster.documents(name).full_version_of("keyring")[0] for name in cluster.hosts} == {3}
