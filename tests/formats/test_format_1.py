"""Stored format 1 and wire version 1, as released."""

import json

import pytest

from rackbank.agents.adoption import ledger
from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.agents.state import State
from rackbank.banking.policy.tree import Amount
from rackbank.hierarchy.signed.history import revisions
from rackbank.hierarchy.signed.mode import Modes
from rackbank.hierarchy.wire.codec import DATAGRAMS
from rackbank.hierarchy.wire.sealing import Sealer
from rackbank.topology.blocks.holdings import Held
from tests.formats.frozen import frozen, unpack_frozen


@pytest.fixture
def folder(tmp_path):
    unpack_frozen("format-1.json", tmp_path)
    return ClusterFolder.open(tmp_path / "cluster")


def test_the_cluster_folder_and_a_members_state_open_whole(folder, tmp_path):
    assert folder.configuration.seeds == ["head1", "10.0.0.2:7441"]
    state = State(tmp_path / "state", folder.configuration.id)
    assert (state.record.incarnation, state.record.peers) == (2, ("10.0.0.3:7440",))
    shelf = folder.shelf()
    state.fill(shelf)
    assert (shelf.modes, shelf.policy.classes["web"].max) == (
        Modes("static"),
        Amount(0.5, relative=True),
    )
    assert shelf.add(folder.sign("policy", 3, "[classes.next]"))


def test_its_datagrams_are_understood(folder):
    receiver = Sealer([folder.cluster_key()], b"b" * 16)
    payloads = [
        receiver.open("a", bytes.fromhex(each))[0] for each in frozen("format-1.json")["datagrams"]
    ]
    report, grant, join = map(DATAGRAMS.decode, payloads)
    assert (report.capacity, report.loads["web"], report.capped["web"][0]) == (8, (1, 2, 1.5), 1.5)
    assert (grant.wait_s, grant.tickets, grant.quotas["web"][0]) == (0.5, {"web": 1.5}, 2)
    assert (join.claim.card.name, join.top) == ("n1", 2)


def test_a_cluster_whose_keys_were_rotated_opens_whole(tmp_path):
    unpack_frozen("format-1-rotated.json", tmp_path)
    folder = ClusterFolder.open(tmp_path / "cluster")
    state = State(tmp_path / "state", folder.configuration.id)
    state.fill(shelf := folder.shelf())
    assert state.record.terms == {"/": 1, "/r1": 1}
    assert [(each.document.version, each.lost) for each in revisions(shelf.history)] == [
        (version, False) for version in (3, 2, 1)
    ]
    assert (shelf.keyring.keys, len(shelf.keyring.retired)) == ((folder.cluster_key(),), 1)
    assert len(shelf.authority.public_keys) == 2
    holdings = state.holdings()
    assert holdings.blocks == (Held("/data/p", 0, 12, "replicated", 0),)
    assert [(guest.name, guest.aliases) for guest in holdings.guests] == [("vm", ("10.8.0.1",))]
    assert shelf.add(folder.sign("policy", 4, "[classes.next]"))


def test_a_cluster_in_mid_rollout_with_a_recovered_key_opens_whole(tmp_path, monkeypatch):
    unpack_frozen("format-1-rollout.json", tmp_path)
    folder = ClusterFolder.open(tmp_path / "cluster")
    state = State(tmp_path / "state", folder.configuration.id)
    state.fill(shelf := folder.shelf())
    assert shelf.modes == Modes("observe", {"n1": "static", "n2": "static"}, frozenset({"n1"}))
    assert [each.document.version for each in revisions(shelf.history)] == [3, 2, 1]
    assert state.happenings()[1].text == "policy version 2: a share 3 -> 4"
    boot_id = json.loads((state.path / ledger.ORIGINALS).read_text())["boot_id"]
    monkeypatch.setattr(ledger, "_boot_id", lambda: boot_id)
    (saved := ledger.Ledger(state.path)).refresh()
    assert [(each.knob, each.value) for each in saved.originals.values()] == [
        ("weight", 300),
        ("weight", 1024),
    ]
