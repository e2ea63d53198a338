"""An error in reading a stored file, such as EMFILE, is not damage, and must lose nothing."""

import base64
import contextlib
import errno
import os
import sqlite3
import zlib
from pathlib import Path

import pytest

from rackbank.agents.adoption.settings import OriginalSetting, OriginalSettings, restore_all
from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.agents.history.database import DatabaseUnavailable, HistoryDatabase
from rackbank.agents.jobs.cache import CacheFolder
from rackbank.agents.jobs.leases import stored_leases
from rackbank.agents.jobs.records import RecordFiles
from rackbank.agents.state_folder import StateFolder
from rackbank.clients import Failure
from tests.formats.frozen import frozen, unpack_frozen
from tests.real import free_port, in_process, rackbank


@pytest.fixture(params=[errno.EMFILE, errno.EIO, errno.ENOMEM], ids=errno.errorcode.get)
def unreadable(request, monkeypatch, tmp_path):
    """Makes matching files fail to open, and checks that no file has changed afterwards."""

    def contents():
        files = (path for path in tmp_path.rglob("*") if path.is_file() and path.name != "lock")
        return {path: path.read_bytes() for path in files}

    @contextlib.contextmanager
    def unreadable(pattern):
        def failing_open(path, *arguments, **options):
            if path.match(pattern):
                raise OSError(request.param, os.strerror(request.param), str(path))
            return real_open(path, *arguments, **options)

        before, real_open = contents(), Path.open
        assert any(path.match(pattern) for path in before)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", failing_open)
            yield
        assert contents() == before

    return unreadable


@pytest.mark.parametrize("name", ["member.json", "holdings.json", "events.json", "policy-*.json"])
def test_an_agent_does_not_start_without_a_file_of_its_state(unreadable, tmp_path, name):
    def start():
        with contextlib.closing(StateFolder(tmp_path / "state", folder.configuration.id)) as state:
            state.load_documents(folder.load_documents())
            state.load_inventory()
            state.load_events()

    unpack_frozen("format-1.json", tmp_path)
    (tmp_path / "state/holdings.json").write_text('{"format": 1, "blocks": [], "guests": []}')
    (tmp_path / "state/events.json").write_text('{"format": 1, "happenings": []}')
    folder = ClusterFolder.open(tmp_path / "cluster")
    with unreadable(name), pytest.raises(Failure, match="try again"):
        start()
    start()


@pytest.mark.parametrize("pattern", ["*.job", "*.journal"])
def test_jobs_are_kept(unreadable, tmp_path, pattern):
    (tmp_path / "jobs").mkdir()
    for name, text in frozen("jobs-1.json")["zlib_base64"].items():
        (tmp_path / name).write_bytes(zlib.decompress(base64.b64decode(text)))
    with unreadable(pattern), pytest.raises(Failure):
        list(RecordFiles(tmp_path).load_jobs())


def test_vms_are_kept(unreadable, tmp_path):
    unpack_frozen("vms-1.json", tmp_path)
    with unreadable("vms/*.json"), pytest.raises(Failure):
        RecordFiles(tmp_path).load_vms()


def test_a_lease_keeps_its_socket(unreadable, tmp_path):
    for name in ("a-1.json", "a-1.sock"):
        (tmp_path / name).touch()
    with unreadable("a-1.json"), pytest.raises(Failure):
        list(stored_leases(tmp_path))


def test_a_cached_file_is_passed_over_until_the_next_start(unreadable, tmp_path):
    unpack_frozen("data-1.json", tmp_path)
    with unreadable("files/*.json"):
        assert CacheFolder(tmp_path / "cache").load_files() == ()
    assert len(CacheFolder(tmp_path / "cache").load_files()) == 1


def test_originals_are_not_given_up_for_lost(unreadable, tmp_path):
    OriginalSettings(tmp_path).add([OriginalSetting("/a", "weight", 2, str(tmp_path / "a"), 1, 50)])
    errors = []
    with unreadable("originals.json"):
        with pytest.raises(Failure):  # The agent replaces the file only after `CorruptFile`.
            OriginalSettings(tmp_path).refresh()
        assert restore_all(tmp_path, lambda what, _: errors.append(what)) == []
    assert errors == ["the originals can't be read"]


def test_an_intact_history_is_kept_although_sqlite_calls_it_corrupt(tmp_path):
    database = HistoryDatabase(tmp_path / "hours.db", "time INTEGER, data BLOB", 1 << 20, 10)
    with database.transaction() as sql:
        sql.execute("INSERT INTO records VALUES (1, x'00')")
    error = sqlite3.DatabaseError("database disk image is malformed")
    error.sqlite_errorcode = sqlite3.SQLITE_CORRUPT
    with pytest.raises(DatabaseUnavailable), database.transaction():
        raise error
    with database.transaction() as sql:
        assert sql.execute("SELECT time FROM records").fetchall() == [(1,)]


@pytest.mark.skipif(not Path("/proc/self/mem").exists(), reason="needs a file that gives EIO")
@pytest.mark.parametrize("name", ["member.json", "vms/a.json"])
def test_a_real_agent_exits_with_1_so_that_systemd_tries_again(tmp_path, name):
    in_process("init", "--cluster", folder := tmp_path / "cluster")
    (file := tmp_path / "state" / name).parent.mkdir(parents=True)
    file.symlink_to("/proc/self/mem")  # Reading its first page gives EIO.
    flags = [f"--cluster={folder}", f"--state={tmp_path / 'state'}", "--manager-only"]
    done = rackbank("agent", *flags, f"--address=127.0.0.1:{free_port()}", expect=1)
    assert f"{file}: Input/output error" in done.stderr
    assert file.is_symlink()
