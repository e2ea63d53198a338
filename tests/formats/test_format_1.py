"""Stored format 1 and wire version 1, as released."""

import json
from dataclasses import replace

import pytest
from pydantic import TypeAdapter

from rackbank.agents.adoption import settings
from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.agents.state_folder import StateFolder
from rackbank.hierarchy.documents.document import Document, is_valid_signature
from rackbank.hierarchy.documents.modes import Modes
from rackbank.hierarchy.documents.store import revisions
from rackbank.hierarchy.wire.codec import DATAGRAMS
from rackbank.hierarchy.wire.encryption import DatagramCipher
from rackbank.policy.classes import CpuAmount
from rackbank.topology.inventory import LocalBlock
from tests.formats.frozen import frozen, unpack_frozen


@pytest.fixture
def folder(tmp_path):
    unpack_frozen("format-1.json", tmp_path)
    return ClusterFolder.open(tmp_path / "cluster")


def test_the_cluster_folder_and_a_members_state_open_whole(folder, tmp_path):
    assert folder.configuration.seeds == ["head1", "10.0.0.2:7441"]
    state = StateFolder(tmp_path / "state", folder.configuration.id)
    assert (state.record.incarnation, state.record.peers) == (2, ("10.0.0.3:7440",))
    documents = folder.load_documents()
    state.load_documents(documents)
    assert (documents.modes, documents.policy.classes["web"].max) == (
        Modes("static"),
        CpuAmount(0.5, relative=True),
    )
    assert documents.add(folder.sign("policy", 3, "[classes.next]"))


def test_its_datagrams_are_understood(folder):
    receiver = DatagramCipher([folder.cluster_key()], b"b" * 16)
    payloads = [
        receiver.decrypt("a", bytes.fromhex(each))[0]
        for each in frozen("format-1.json")["datagrams"]
    ]
    report, grant, join = map(DATAGRAMS.decode, payloads)
    assert (report.capacity, report.loads["web"], report.quota_claims["web"][0]) == (
        8,
        (1, 2, 1.5),
        1.5,
    )
    assert (grant.wait_s, grant.tickets, grant.quotas["web"][0]) == (0.5, {"web": 1.5}, 2)
    assert (join.candidacy.member.name, join.top) == ("n1", 2)


def test_a_cluster_whose_keys_were_rotated_opens_whole(tmp_path):
    unpack_frozen("format-1-rotated.json", tmp_path)
    folder = ClusterFolder.open(tmp_path / "cluster")
    state = StateFolder(tmp_path / "state", folder.configuration.id)
    state.load_documents(documents := folder.load_documents())
    assert state.record.terms == {"/": 1, "/r1": 1}
    assert [(each.document.version, each.lost) for each in revisions(documents.history)] == [
        (version, False) for version in (3, 2, 1)
    ]
    assert (documents.keyring.keys, len(documents.keyring.retired)) == ((folder.cluster_key(),), 1)
    assert len(documents.authority.public_keys) == 2
    inventory = state.load_inventory()
    assert inventory.blocks == (LocalBlock("/data/p", 0, 12, "replicated", 0),)
    assert [(guest.name, guest.aliases) for guest in inventory.guests] == [("vm", ("10.8.0.1",))]
    assert documents.add(folder.sign("policy", 4, "[classes.next]"))


def test_a_cluster_in_mid_rollout_with_a_recovered_key_opens_whole(tmp_path, monkeypatch):
    unpack_frozen("format-1-rollout.json", tmp_path)
    folder = ClusterFolder.open(tmp_path / "cluster")
    state = StateFolder(tmp_path / "state", folder.configuration.id)
    state.load_documents(documents := folder.load_documents())
    assert documents.modes == Modes("observe", {"n1": "static", "n2": "static"}, frozenset({"n1"}))
    assert [each.document.version for each in revisions(documents.history)] == [3, 2, 1]
    assert state.load_events()[1].text == "policy version 2: a share 3 -> 4"
    boot_id = json.loads((state.path / settings.ORIGINALS).read_text())["boot_id"]
    monkeypatch.setattr(settings, "_boot_id", lambda: boot_id)
    (saved := settings.OriginalSettings(state.path)).refresh()
    assert [(each.kind, each.value) for each in saved.originals.values()] == [
        ("weight", 300),
        ("weight", 1024),
    ]


def test_a_policy_with_signed_parents_is_verified_with_them_and_as_release_0_5_does():
    sample = frozen("signed-parents-1.json")
    cluster_id, key = sample["cluster_id"], bytes.fromhex(sample["public_key"])
    policy = TypeAdapter(Document).validate_python(stored := sample["policy"])
    assert (policy.author, policy.is_signed_by(cluster_id, key)) == ("ann@head1", True)
    assert not replace(policy, parents=policy.parents[:1]).is_signed_by(cluster_id, key)
    fields = [stored[name] for name in ("kind", "version", "text", "author", "signed_at")]
    signed = json.dumps(["rackbank document 1", cluster_id, *fields], separators=(",", ":"))
    assert is_valid_signature(key, policy.signature, signed.encode())


def test_such_a_policy_is_accepted_after_release_0_5_has_signed_it_again_without_parents():
    sample = frozen("signed-parents-1.json")
    recovered = sample["recovered_by_0.5"]
    policy = TypeAdapter(Document).validate_python(recovered["policy"])
    assert policy.is_signed_by(sample["cluster_id"], bytes.fromhex(recovered["public_key"]))
