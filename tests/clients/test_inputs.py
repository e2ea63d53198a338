"""The inputs that a submission makes of files in HDFS and on web servers."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbank.agents.locations.service import Locations
from rackbank.agents.storage import splits
from rackbank.agents.storage.backends import remote_storage_for
from rackbank.agents.storage.remote import MountedStorage, as_operation_errors
from rackbank.clients.work import inputs, splitting
from rackbank.common.errors import BadInput, OperationError
from rackbank.scheduling.leases.task_queue import TaskCommand
from rackbank.scheduling.staging.inputs import TaskInput, access_variables
from rackbank.topology.layout import Topology
from tests.name_node import fault, serving_hdfs
from tests.real import free_port
from tests.scheduling.web_server import serving

NUMBERS = "1000\n2000\n3000\n"
STANDBY = 403, fault("StandbyException")


@pytest.fixture
def pauses(monkeypatch):
    """The pauses of a submission, which take no real time."""
    taken = []
    clock = SimpleNamespace(sleep=taken.append, monotonic=lambda: sum(taken))
    monkeypatch.setattr(inputs, "time", clock)
    return taken


@pytest.fixture
def submit(monkeypatch, tmp_path, pauses):
    """Resolves inputs as for a cluster that has no blocks of its own."""
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(inputs._InputResolver, "_cluster_blocks", lambda *_: [])
    monkeypatch.setattr(Locations, "topology", lambda _: Topology([], ""))

    def submit(*sources, unchecked=False, **options):
        spec = {"tasks": 1, "command": TaskCommand((), {}, b"/")}
        warnings = inputs.add_data(tmp_path, spec, sources, None, unchecked=unchecked, **options)
        return SimpleNamespace(**spec, warnings=warnings)

    return submit


@pytest.fixture
def hdfs():
    with contextlib.ExitStack() as servers:
        yield lambda files: servers.enter_context(serving_hdfs(files=files, block=8))


def extents(job):
    return [(each.source.partition("/v1")[2], each.offset, each.length) for each in job.inputs]


def test_each_block_gets_whole_lines_unless_exact_blocks_are_asked_for(submit, hdfs):
    url = hdfs({"/n": NUMBERS}).url + "/webhdfs/v1/n"
    assert extents(job := submit(url)) == [("/n", 0, 10), ("/n", 10, 5)]
    assert [each.homes for each in job.inputs] == [("dn1",), ("dn1",)]
    assert extents(submit(url, exact_blocks=True)) == [("/n", 0, 8), ("/n", 8, 7)]


@given(st.lists(st.text("a\r", max_size=12), min_size=2), st.integers(1, 9))
def test_each_line_reaches_one_task_whole_by_either_way_of_cutting(lines, size):
    data = "\n".join(lines).encode()
    storage = SimpleNamespace(read=lambda _, start, length: [data[start : start + length]])
    spans = [(at, min(size, len(data) - at)) for at in range(0, len(data), size)]
    blocks = [TaskInput("/f", length, offset=at) for at, length in spans]
    starts = {
        each: splits.first_line_start(storage, "/f", each.offset, each.offset + each.length)
        for each in blocks
    }
    at_submission = [(each.offset, each.length) for each in splitting.at_line_ends(blocks, starts)]
    at_home = [splits.lines_of_block(storage, "/f", *span, len(data)) for span in spans]
    for cut in (at_submission, at_home):
        pieces = [data[at : at + length] for at, length in cut if length]
        assert (len(cut), b"".join(pieces)) == (len(spans), data)
        assert all(piece.endswith(b"\n") for piece in pieces[:-1])


@pytest.mark.parametrize("name", ["/n.txt.gz", "/n.bz2", "/part.snappy.parquet", "/N.ZST"])
def test_a_file_that_cant_be_read_in_pieces_goes_to_one_task_near_it(submit, hdfs, name):
    job = submit(hdfs({name: NUMBERS}).url + "/webhdfs/v1/")
    assert (extents(job), job.inputs[0].homes) == ([(name, None, 15)], ("dn1",))


def test_hidden_files_and_folders_are_left_out_at_every_level_unless_named(submit, hdfs):
    names = "n", "_SUCCESS", ".n.crc", "day/m", "day/_SUCCESS", "day/_temporary/0/m"
    url = hdfs({f"/_in/{name}": "1\n" for name in names}).url + "/webhdfs/v1/_in"
    job = submit(url)
    assert extents(job) == [("/_in/day/m", None, 2), ("/_in/n", None, 2)]
    (warning,) = job.warnings
    assert warning.endswith('no task for "/_in/day/_temporary"')
    assert extents(submit(f"{url}/_SUCCESS")) == [("/_in/_SUCCESS", None, 2)]


def test_a_mounted_file_that_a_listing_covers_is_read_as_hadoop_would(submit, tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "n").write_text(NUMBERS)
    (folder / "_SUCCESS").touch()
    blocks = "0. blk_1 len=8 repl=1 [10.0.0.1:1]\n1. blk_2 len=7 repl=1 [10.0.0.2:1]\n"
    (tmp_path / "fsck").write_text(f"{folder}/n 15 bytes, 2 block(s): OK\n{blocks}")
    (tmp_path / "locations.toml").write_text(f'[storage."{folder}"]\nlisting = "fsck"\n')
    assert [(each.offset, each.length) for each in submit(folder).inputs] == [(0, 10), (10, 5)]


def test_a_file_whose_lines_cant_be_found_is_left_whole(submit, hdfs):
    (server := hdfs({"/n": NUMBERS})).passing["OPEN"] = [(403, fault("AccessControlException"))]
    assert extents(job := submit(server.url + "/webhdfs/v1/n")) == [("/n", None, 15)]
    assert "isn't split" in job.warnings[0]


@pytest.mark.parametrize("op", ["GETFILESTATUS", "GETFILEBLOCKLOCATIONS", "OPEN"])
def test_a_submission_waits_for_an_active_name_node(submit, hdfs, op):
    (server := hdfs({"/n": NUMBERS})).passing[op] = [STANDBY, (503, ""), (429, "")]
    assert extents(submit(server.url + "/webhdfs/v1/n")) == [("/n", 0, 10), ("/n", 10, 5)]


@pytest.mark.parametrize("op", ["GETFILESTATUS", "GETFILEBLOCKLOCATIONS", "OPEN"])
def test_a_name_nodes_retry_after_is_obeyed_at_submission_and_on_nodes(submit, hdfs, pauses, op):
    busy = 429, "", {"Retry-After": "7"}
    (server := hdfs({"/n": NUMBERS})).passing[op] = [busy]
    submit(url := server.url + "/webhdfs/v1/n")
    assert pauses == [7]
    server.reply = busy
    with pytest.raises(OperationError) as caught:
        remote_storage_for(url, 9).stat(url)
    assert (caught.value.is_permanent, caught.value.retry_after_s) == (False, 7)


@pytest.mark.parametrize("is_url", [False, True])
def test_nodes_turn_to_the_other_name_node_of_a_set(submit, hdfs, tmp_path, monkeypatch, is_url):
    first, second = hdfs({"/d/n": NUMBERS}), hdfs({"/d/n": NUMBERS})
    settings = f'[storage."/d"]\nwebhdfs = ["{first.url}", "{second.url}"]\n'
    (tmp_path / "locations.toml").write_text(settings)
    job = submit(f"{first.url}/webhdfs/v1/d" if is_url else "/d")
    for name, value in access_variables(job.command.environment).items():
        monkeypatch.setenv(name, value)
    first.reply, source = STANDBY, job.inputs[0].source
    assert b"".join(remote_storage_for(source, 9).read(source, 5, 5)) == b"2000\n"


@pytest.mark.parametrize(
    ("reply", "is_permanent"),
    [
        (STANDBY, False),
        ((403, fault("SecurityException", "InvalidToken: StandbyException")), False),
        ((403, fault("RetriableException")), False),
        ((403, fault("AccessControlException")), True),
        ((404, fault("FileNotFoundException")), True),
    ],
)
def test_only_a_real_refusal_of_hdfs_is_permanent(submit, hdfs, reply, is_permanent):
    (server := hdfs({"/n": NUMBERS})).passing["OPEN"] = [reply]
    url = server.url + "/webhdfs/v1/n"
    with pytest.raises(OperationError) as caught, as_operation_errors():
        remote_storage_for(url, 9).stat(url)
    assert caught.value.is_permanent == is_permanent


def test_a_submission_waits_out_a_brief_outage_but_no_refusal(submit, pauses):
    with serving() as server:
        url, server.refusals = server.put("x", b"abc"), [503, 429, 502]
        assert [each.length for each in submit(url).inputs] == [3]
        server.refusals = [403]
        with pytest.raises(BadInput, match="HTTP 403"):
            submit(url)
    assert len(pauses) == 3
    with pytest.raises(BadInput, match="Connection refused"):
        submit(f"http://127.0.0.1:{free_port()}/x")
    assert sum(pauses[3:]) == inputs.OUTAGE_S


def test_a_version_counts_only_once_its_second_has_passed(submit, pauses, monkeypatch):
    with serving() as server:
        url, server.has_etags, server.changed_at = server.put("x", b"old"), False, 1e9
        assert submit(url).inputs[0].version == "Sun, 09 Sep 2001 01:46:40 GMT"
        assert pauses == [1.0]
        seconds = itertools.count(2e9)
        monkeypatch.setattr(
            inputs.time, "sleep", lambda _: setattr(server, "changed_at", next(seconds))
        )
        assert submit(url).inputs[0].version.startswith("once:")


def test_a_retry_reads_a_mended_file_unless_another_task_has_used_its_old_version(tmp_path):
    files = [tmp_path / name for name in ("mended", "same", "half done", "gone")]
    before = []
    for file in files:
        file.write_text("bad")
        before.append(TaskInput(str(file), 3, MountedStorage().stat(str(file)).version))
    for file in files[::2]:
        file.write_text("better")
    files[3].unlink()
    spec = {"tasks": 8, "inputs": [list(each) for each in before]}
    warnings = inputs.refresh_inputs(tmp_path, spec, [0, 1, 2, 3, 5, 6, 7])
    assert warnings == [f"the retry reads the present version of {files[0]}"]
    assert (spec["inputs"][0].length, spec["inputs"][1:]) == (6, before[1:])
    assert spec["inputs"][0].version != before[0].version
