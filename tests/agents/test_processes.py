"""`top --by user`: sampling a made-up /proc, and then real processes on real agents."""

import json
import os
import shutil
import subprocess
import urllib.request
from types import SimpleNamespace

import pytest
import trio

from rackbank.agents.daemon.local_requests import LocalRequestHandlers
from rackbank.agents.daemon.options import AgentOptions
from rackbank.agents.network.local_server import Caller
from rackbank.agents.processes import procfs, sampler
from rackbank.agents.processes.procfs import ProcessTimes, ticks_between
from rackbank.agents.processes.sampler import ProcessSampler
from rackbank.clients import Cluster
from rackbank.hierarchy.queries.users import QUERIES, ROWS, ProcessQuery, Viewer
from rackbank.hierarchy.wire.local import LocalReply
from tests.real import COMMAND, as_json, eventually, free_port, rackbank

ANA, BO = os.geteuid() or 54001, 54002
HOST_ROOT = "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"


class Proc:
    def __init__(self, path, options="rw"):
        self.path = path
        mounts = HOST_ROOT + "21 20 0:5 / /proc rw - proc proc {}\n"
        self.add(1, "init", 0, mounts=mounts.format(options))
        (path / "self").mkdir()
        (path / "self/mountinfo").write_text(mounts.format("rw"))

    def add(self, pid, command, uid, *, cgroup="/x.scope", nspid="", mounts=HOST_ROOT, flags=0):
        (folder := self.path / str(pid)).mkdir()
        figures = f"S 1 0 0 0 0 {flags} 0 0 0 0 7 0 0 0 20 0 1 0 5"
        (folder / "stat").write_text(f"{pid} ({command}) {figures}\n")
        ids = "\t".join([str(uid)] * 4)
        memory = "RssAnon:\t  1 kB\nRssFile:\t 10 kB\nRssShmem:\t 0 kB"
        status = f"Name:\tx\nUid:\t{ids}\nGid:\t{ids}\nNSpid:\t{pid}{nspid}\n{memory}\n"
        (folder / "status").write_text(status)
        if os.geteuid() == 0:
            os.chown(folder / "status", uid, uid)
        (folder / "cgroup").write_text(f"0::{cgroup}\n")
        (folder / "mountinfo").write_text(mounts)

    def sampler(self):
        enforcer = SimpleNamespace(classes_by_pid=lambda: {10: ("bio/ana", False)})
        return ProcessSampler(AgentOptions(self.path, self.path, "n1"), enforcer, self.path)

    def rows(self, viewer=None):
        text = QUERIES.dump_json(ProcessQuery(viewer)) if viewer else ""
        return ROWS.validate_json(trio.run(self.sampler().answer, text).json)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(sampler, "WINDOW_S", 0.01)


@pytest.mark.parametrize(
    ("options", "viewer", "shown"),
    [
        ("rw", None, {"init", "anas", "bos"}),
        ("rw,hidepid=invisible", None, set()),
        ("rw,hidepid=2", Viewer(ANA, (ANA,)), {"anas"}),
        ("rw,hidepid=noaccess", Viewer(ANA, (7, ANA)), set()),
        ("rw,hidepid=invisible", Viewer(0, (0,)), {"init", "anas", "bos"}),
        ("rw,gid=9,hidepid=invisible", Viewer(ANA, (ANA, 9)), {"init", "anas", "bos"}),
        ("rw,gid=9,hidepid=ptraceable", Viewer(ANA, (ANA, 9)), {"anas"}),
    ],
)
def test_commands_are_withheld_as_inits_proc_would(tmp_path, quick, options, viewer, shown):
    proc = Proc(tmp_path, options)
    proc.add(10, "anas", ANA)
    proc.add(11, "bos", BO)
    rows = proc.rows(viewer)
    assert {each.command for row in rows for each in row.commands} - {None} == shown
    assert all(each.pid is None for row in rows for each in row.commands if not each.command)
    assert {(row.uid, row.service_class) for row in rows} == {
        (0, None),
        (ANA, "bio/ana"),
        (BO, None),
    }


def test_a_containers_ids_are_not_the_hosts_users(tmp_path, quick):
    proc, image = Proc(tmp_path), "90 89 0:50 / / rw - overlay overlay rw\n"
    proc.add(20, "docker", BO, cgroup="/system.slice/docker-1.scope", nspid="\t1", mounts=image)
    proc.add(21, "host-pids", BO, cgroup="/system.slice/docker-2.scope", mounts=image)
    login = f"/user.slice/user-{ANA}.slice/user@{ANA}.service/libpod-1.scope"
    proc.add(22, "rootless", 100_000, cgroup=login, nspid="\t1", mounts=image)
    proc.add(23, "kworker", 0, flags=0x00200000)
    rows = {row.uid: row for row in proc.rows()}
    assert {uid: row.processes for uid, row in rows.items()} == {0: 1, None: 2, ANA: 1}
    assert rows[None].memory == 12 * 1024


def test_a_command_may_be_called_anything(tmp_path, quick):
    proc = Proc(tmp_path)
    proc.add(10, "a) R 1\n\x1b[2J\x9b", ANA)
    (row,) = (row for row in proc.rows() if row.uid == ANA)
    assert row.commands[0].command == "a) R 1??[2J?"


def test_callers_share_a_sample(tmp_path, quick, monkeypatch):
    shared, readings, read_times = Proc(tmp_path).sampler(), [], procfs.read_times
    monkeypatch.setattr(sampler, "TTL_S_MIN", 1000)
    monkeypatch.setattr(procfs, "read_times", lambda p: readings.append(p) or read_times(p))

    async def crowd():
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(shared.answer, "")

    trio.run(crowd)
    assert len(readings) == 2


def test_children_that_have_ended_count_once_for_their_parent():
    def times(parent, own, reaped=0, started=0):
        return ProcessTimes("", parent, started, own, reaped)

    before = {
        2: times(1, 10, 500),
        3: times(2, 5),
        4: times(3, 100),
        5: times(1, 900),
        6: times(1, 0),
    }
    after = {2: times(1, 12, 645), 5: times(1, 7, started=9), 6: times(1, 0, reaped=10**6)}
    assert ticks_between(before, after, ticks_max=200) == {2: 42, 5: 7, 6: 0}


def test_a_caller_cannot_claim_to_be_root_and_http_is_nobody_at_all():
    async def answer(request):
        return LocalReply({"uid": request.uid, "gids": request.gids})

    handlers = LocalRequestHandlers("n1", None, None, None, {}, None, answer)
    claim = {"request": "GetUsers", "uid": 0, "gids": [0]}
    assert trio.run(handlers.serve, Caller(0, BO, BO), claim) == {"uid": BO, "gids": (BO,)}
    assert trio.run(handlers.ask, "GetUsers") == {"uid": None, "gids": ()}


@pytest.mark.slow
def test_top_by_user_shows_work_on_every_node_once(up, tmp_path):
    port = free_port()
    up("--racks=1", "--nodes=2", f"--http={port}")
    shutil.copy("/bin/sh", program := tmp_path / "\x1b[31m[red]hog")
    loop = [program, "-c", "while :; do :; done", "secret-argument"]
    hogs = [
        subprocess.Popen([*COMMAND, "exec", "--class=web", f"--node={node}", "--", *loop])
        for node in ("r1n1", "r1n2")
    ]
    try:

        def both():
            data = as_json("top", "--by=user")
            seen = {
                (e["command"], e["node"], e["pid"]) for u in data["users"] for e in u["commands"]
            }
            wanted = {("?[31m[red]hog", f"r1n{n}", hog.pid) for n, hog in enumerate(hogs, 1)}
            return seen == wanted and data

        (user,) = eventually(both)["users"]
        assert (user["class"], user["processes"]) == ("web", 2)
        assert user["usage"] > 0
        assert user["memory"] > 0
        shown = rackbank("top", "--by=user").stdout
        assert "?[31m[red]hog x2" in shown
        assert Cluster().users("r1n2")["users"][0]["nodes"] == ["r1n2"]
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/api/v1/users") as response:
            by_http = json.load(response)
        assert by_http["users"][0]["name"] == user["name"]
        assert "secret" not in f"{shown}{user}{by_http}"
        assert "no member" in rackbank("top", "--by=user", "--of=n9", expect=2).stderr
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
