"""How `policy set` and `keys rotate` replace files of the cluster folder that others use too."""

import errno
import os

import pytest

from rackbank.agents.cluster_folder import write_key
from rackbank.clients import policies

BEFORE = "[classes.web]\nshare = 100\n"


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "policy.toml").write_text(BEFORE)
    return path


@pytest.mark.parametrize("after", ["[classes.web]\n", BEFORE + "max = 4\n"])
def test_the_policy_stays_the_same_file_with_its_owner_and_links(file, after):
    (link := file.with_name("link")).hardlink_to(file)
    assert policies._update_file(file, BEFORE, after)
    assert link.samefile(file)
    assert link.read_text() == after


def test_a_write_that_fails_leaves_the_policy_as_it_was(file, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "fsync", fail)
    assert not policies._update_file(file, BEFORE, BEFORE + "max = 4\n")
    assert file.read_text() == BEFORE


def test_a_key_that_another_user_replaces_keeps_its_groups_access(file, monkeypatch):
    def chown(path, uid, gid):
        if uid != -1:
            raise PermissionError

    file.chmod(0o640)
    monkeypatch.setattr(os, "chown", chown)
    write_key(file, bytes(32))
    assert file.stat().st_mode & 0o777 == 0o640
