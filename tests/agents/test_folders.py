"""The cluster folder and the state folder: permissions, damage and locking."""

import json
import os

import pytest

from rackbank.agents.cluster_folder import ClusterFolder, create_cluster_folder
from rackbank.agents.state_folder import StateFolder, running_pid
from rackbank.clients import BadInput, Failure
from rackbank.hierarchy.documents.document import Document
from rackbank.hierarchy.documents.keys import Keyring
from tests.formats.frozen import unpack_frozen

POLICY = "[classes.a]\n"


@pytest.fixture
def folder(tmp_path):
    return create_cluster_folder(tmp_path / "cluster", POLICY, ["head1", "[::1]:9"], 0.5)


def test_keys_are_private(folder):
    for name in ("cluster.key", "operator/operator.key", "operator"):
        assert (folder.path / name).stat().st_mode & 0o077 == 0
    (folder.path / "cluster.key").chmod(0o644)
    with pytest.raises(BadInput, match="chmod 600"):
        folder.cluster_key()


def test_a_cluster_folder_is_never_overwritten(folder):
    key = folder.cluster_key()
    with pytest.raises(BadInput, match="already holds"):
        create_cluster_folder(folder.path, POLICY, [], 0.5)
    assert folder.cluster_key() == key


def test_a_folder_that_went_through_a_windows_editor_opens(folder):
    before = folder.configuration, folder.cluster_key(), list(folder.load_documents())
    for path in filter(lambda path: path.is_file(), folder.path.iterdir()):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    again = ClusterFolder.open(folder.path)
    assert (again.configuration, again.cluster_key(), list(again.load_documents())) == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("period =", "peroid =", 'peroid: unknown key; did you mean "period"'),
        ("period = 0.5", "period = 0", "period: 0 won't do; write a number of at least 0.05"),
        ('"head1"', '"head 1"', r"seeds\[1\]: .* is not an address"),
        ('key = "', 'key = "x', "operator_public_key: not a key"),
        ("format = 1", "format = 2", "format 2 is from a later release"),
    ],
)
def test_a_wrong_configuration_names_the_key(folder, old, new, message):
    path = folder.path / "cluster.toml"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(BadInput, match=f"cluster.toml: {message}"):
        ClusterFolder.open(folder.path)


def test_the_greatest_sound_document_is_loaded_and_a_torn_one_set_aside(folder, tmp_path):
    state = StateFolder(tmp_path / "state", folder.configuration.id)
    documents = {version: folder.sign("policy", version, POLICY) for version in (9, 10, 11)}
    for document in documents.values():
        state.store(document)
    (torn,) = tmp_path.glob("state/documents/policy-11-*")
    torn.write_text(torn.read_text()[:50])
    documents = folder.load_documents()
    state.load_documents(documents)
    assert [document.version for document in documents] == [10, 9, 1]
    assert torn.with_suffix(".damaged").exists()


def test_a_state_folder_has_one_agent(folder, tmp_path):
    assert running_pid(tmp_path / "state") is None
    StateFolder(tmp_path / "state", folder.configuration.id)
    assert running_pid(tmp_path / "state") == os.getpid()
    with pytest.raises(Failure, match="another agent"):
        StateFolder(tmp_path / "state", folder.configuration.id)


@pytest.mark.parametrize(
    ("record", "message"),
    [({"format": 1, "cluster_id": "x"}, "another cluster"), ({"format": 2}, "later release")],
)
def test_state_that_is_not_ours_is_refused_and_left_alone(folder, tmp_path, record, message):
    (tmp_path / "member.json").write_text(json.dumps(record))
    with pytest.raises(BadInput, match=message):
        StateFolder(tmp_path, folder.configuration.id)
    assert json.loads((tmp_path / "member.json").read_text()) == record


def test_the_keyring_that_was_stored_last_is_the_only_one_kept(folder, tmp_path):
    state, text = (
        StateFolder(tmp_path, folder.configuration.id),
        Keyring((folder.cluster_key(),)).text(),
    )
    for version in (5, 2):
        state.store(folder.sign("keyring", version, text))
    state.load_documents(documents := folder.load_documents())
    assert documents.full_version_of("keyring")[0] == 2
    assert len(list(tmp_path.glob("documents/*"))) == 1


def test_a_keyring_whose_signer_is_no_longer_known_still_gives_its_keys(tmp_path):
    unpack_frozen("format-1-rotated.json", tmp_path)
    for path in tmp_path.glob("**/operator-*.json"):
        path.unlink()
    folder = ClusterFolder.open(tmp_path / "cluster")
    keyring = Document("keyring", 9, Keyring((folder.cluster_key(),)).text(), "", "", "0" * 128)
    (state := StateFolder(tmp_path / "state", folder.configuration.id)).store(keyring)
    state.load_documents(documents := folder.load_documents())
    assert (documents.keyring.keys, documents.full_version_of("keyring")) == (
        (folder.cluster_key(),),
        (0, 0),
    )
