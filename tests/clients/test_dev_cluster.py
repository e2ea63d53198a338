"""Tests of dev clusters, with real agents, real processes and the kernel's counters."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from click.testing import CliRunner
from pytest import approx  # noqa: PT013

from rackbank.agents.cluster_folder import EXAMPLE_POLICY, ClusterFolder
from rackbank.clients import Cluster
from rackbank.clients.cli.status import shares as show_shares
from tests.real import (
    COMMAND,
    as_json,
    cgroups_of,
    comes_to,
    eventually,
    is_running,
    members,
    rackbank,
    typical,
)

NODES = ["r1n1", "r1n2", "r2n1", "r2n2"]
CGROUPS = pytest.mark.cgroups


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param([], marks=CGROUPS),
        pytest.param(["--no-pressure"], marks=[CGROUPS, pytest.mark.slow]),
        pytest.param(["--signals"], marks=pytest.mark.slow),
    ],
    ids=["pressure", "schedstat", "signals"],
)
def test_shares_hold_on_real_processes(up, flags):
    started, loads = up(*flags)
    assert ("SIGSTOP" in started.stderr) == ("--signals" in flags)
    for node in NODES:
        loads.start("web", node), loads.start("batch", node)
    loads.start("research", "r2n2")
    loads.wait_until_running()
    comes_to(loads, {"web": 0.6, "batch": 0.3, "research": 0.1}, 0.02)

    def targets():
        shares = as_json("shares")
        return [each["target"] / shares["capacity"] for each in shares["classes"]]

    eventually(lambda: targets() == approx([0.6, 0.3, 0.1], abs=0.05))
    rackbank("mode", "static")
    # On two cores, the kernel splits a node between two weights only roughly, and with no banking
    # nothing makes up for that. What static mode must show is that research falls to a quarter.
    static = {"web": 0.65, "batch": 0.325, "research": 0.025}
    comes_to(loads, static, {"web": 0.05, "batch": 0.05, "research": 0.01})


@CGROUPS
@pytest.mark.slow
def test_a_max_holds_with_cpu_to_spare_and_a_share_of_zero_runs(up, tmp_path):
    policy = '[classes."cpu.weight"]\nshare = 1e300\nmax = "15%"\n[classes.tasks]\nshare = 0'
    (tmp_path / "p.toml").write_text(policy)
    _, loads = up("--racks", 1, "--nodes", 2, "--cpus", 0.4, "--policy", tmp_path / "p.toml")
    loads.start("cpu.weight", "r1n1"), loads.start("tasks", "r1n2")
    loads.wait_until_running()
    comes_to(loads, {"cpu.weight": 0.12 / 0.52, "tasks": 0.4 / 0.52}, 0.02)
    assert typical(lambda: Cluster().shares()["classes"][0]["throttled"]) > 0
    assert typical(lambda: Cluster().shares()["classes"][1]["throttled"]) == 0


def test_load_runs_until_down_and_set_saves_the_policy_unless_its_file_was_edited(up):
    started, _ = up("--racks", 1, "--nodes", 2, "--cpus", 0.05)
    file = Cluster().folder / "policy.toml"
    assert str(file) in started.stderr
    assert '"web"' in rackbank("dev", "load", "wbe", expect=2).stderr
    assert rackbank("dev", "load", "web").stderr == "web is busy on r1n1, r1n2.\n"
    eventually(lambda: Cluster().shares("r1n2")["classes"][0]["usage"] > 0)

    assert str(file) in rackbank("policy", "set", "batch", "--share", 130).stderr
    assert file.read_text() == Cluster().policy()["text"] == EXAMPLE_POLICY.replace("30", "130")
    file.write_text(edited := file.read_text() + "# not applied yet\n")
    assert Cluster().set_keys("web", {"share": 1})["file"] is None
    assert file.read_text() == edited
    stopped = "Stopped 2 agents, and 2 processes in their classes.\n"
    assert rackbank("dev", "down").stderr == stopped


@pytest.mark.parametrize(
    ("of", "capacity", "text"),
    [
        ("/", 1.29, "1.29 of 1.60 CPUs (work in no class takes the rest)"),
        ("/", 1.599, "1.60 CPUs"),
        ("/r1", 0.8, "0.80 CPUs"),
        ("r2n1", 0.3, "0.30 of 0.40 CPUs (work in no class takes the rest)"),
    ],
)
def test_shares_says_why_the_capacity_is_less_than_the_nodes_have(monkeypatch, of, capacity, text):
    states = dict.fromkeys(NODES, "alive") | {"r1n3": "dead"}
    rows = [{"name": n, "location": f"/{n[:2]}", "cpus": 0.4, "state": states[n]} for n in states]
    shares = {"of": of, "capacity": capacity, "cluster_nodes": 4, "classes": []}
    shares |= {"mode": "banking", "nodes_by_mode": {}}
    cluster = SimpleNamespace(shares=lambda _: shares, status=lambda: {"members": rows})
    monkeypatch.setattr("rackbank.clients.cli.status.Cluster", lambda _: cluster)
    assert f"capacity {text}, mode banking" in CliRunner().invoke(show_shares).stdout


def test_a_dev_cluster_from_up_to_down(up, tmp_path):
    up()
    rows = Cluster().breakdown("node")["rows"]
    assert [row["name"] for row in rows] == NODES
    status = as_json("status")
    assert [(m["name"], m["location"], m["state"]) for m in status["members"]] == [
        (name, f"/{name[:2]}", "alive") for name in NODES
    ]
    assert [manager["domain"] for manager in status["managers"]] == ["/", "/r1", "/r2"]
    assert "already up" in rackbank("dev", "up", expect=1).stderr
    assert "already running" in rackbank("dev", "start", "r1n1", expect=1).stderr

    # exec becomes the command, with its streams and its exit code.
    command = [*COMMAND, "exec", "--class", "web", "--", "sh", "-c", "echo $$; yes | true; exit 7"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        assert (*child.communicate(), child.wait()) == (b"%d\n" % child.pid, b"", 7)
    assert '"web"' in rackbank("exec", "--class", "wbe", "true", expect=2).stderr
    assert "r1n1" in rackbank("exec", "--class", "web", "--node", "r1n11", "true", expect=2).stderr

    policy = tmp_path / "p.toml"
    policy.write_bytes(b"\xef\xbb\xbf" + EXAMPLE_POLICY.replace("\n", "\r\n").encode())
    assert as_json("policy", "apply", policy)["changed"] is False
    policy.write_text(EXAMPLE_POLICY + "[classes.extra]\nshare = -1\n")
    rackbank("policy", "apply", policy, expect=2)
    policy.write_text(EXAMPLE_POLICY + "[classes.extra]\n")
    applied = as_json("policy", "apply", policy)
    assert (applied["version"], applied["changed"], applied["copies"]) == (2, True, 3)
    rackbank("mode", "static")
    folder = Cluster().folder
    eventually(lambda: len(list(folder.glob("members/*/documents/*.json"))) == 2 * len(NODES))

    # Work outlives its agent, and `down` still finds it.
    ignores_sigterm = "trap '' TERM; sleep 600 & trap - TERM; echo $!; wait"
    work = subprocess.Popen(
        [*COMMAND, "exec", "--class=extra", "--node=r2n2", "sh", "-c", ignores_sigterm],
        stdout=subprocess.PIPE,
    )
    grandchild = int(work.stdout.readline())
    time.sleep(1)
    for member in status["members"]:
        os.kill(member["pid"], signal.SIGKILL)
    rackbank("dev", "start", "r2n1")
    assert rackbank("policy", "show").stdout == policy.read_text()
    assert rackbank("mode").stdout == "static\n"
    assert is_running(grandchild)
    pid = members()["r2n1"]["pid"]
    rackbank("dev", "down")
    assert work.wait(10) == -signal.SIGTERM
    eventually(lambda: not (is_running(grandchild) or is_running(pid)))
    eventually(lambda: not cgroups_of(ClusterFolder.open(folder).configuration.id))


@pytest.mark.slow
def test_signals_count_and_hold_work_that_is_all_brief_children(up):
    _, loads = up("--racks", 1, "--nodes", 1, "--cpus", 0.2, "--signals")
    loads.start(
        "web",
        "r1n1",
        ["sh", "-c", "while :; do head -c 4000000 /dev/zero | cksum; done >/dev/null"],
    )
    loads.wait_until_running()
    (shell,) = (child for child in psutil.Process().children() if child.name() == "sh")

    def cpus():
        before = sum(shell.cpu_times()[:4])
        time.sleep(2)
        return (sum(shell.cpu_times()[:4]) - before) / 2

    eventually(lambda: cpus() == approx(0.2, abs=0.05))


@CGROUPS
@pytest.mark.slow
def test_down_finds_work_without_its_record_and_up_keeps_an_edited_policy(up):
    _, loads = up("--racks", 1, "--nodes", 1)
    loads.start("web", "r1n1", ["sleep", "600"])
    loads.wait_until_running()
    folder, pid = Cluster().folder, members()["r1n1"]["pid"]
    cluster_id = ClusterFolder.open(folder).configuration.id
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_running(pid))
    (folder / "members/r1n1/member.json").write_text("x")
    (folder / "policy.toml").write_text("[classes.mine]")
    assert rackbank("dev", "down").stdout == ""
    eventually(lambda: not cgroups_of(cluster_id))
    up("--racks", 1, "--nodes", 1)
    assert [path.read_text() for path in folder.glob("policy-*.toml")] == ["[classes.mine]"]


@pytest.mark.slow
def test_status_skips_a_stalled_local_member(up):
    up()
    stalled = members()["r1n1"]["pid"]
    os.kill(stalled, signal.SIGSTOP)
    assert as_json("status")["asked"]["name"] != "r1n1"


@pytest.mark.slow
def test_the_default_dev_cluster_is_found_without_a_flag(tmp_path):
    if Path("/etc/rackbank").exists():
        pytest.skip("this machine has a cluster of its own")
    rackbank("dev", "up", "--racks", 1, "--nodes", 1)
    try:
        assert list(members()) == ["r1n1"]
        assert Cluster().folder == tmp_path / "state-home/rackbank/dev"
    finally:
        rackbank("dev", "down")


@CGROUPS
@pytest.mark.slow
def test_where_cgroups_are_read_only_dev_falls_back_and_says_so(up):
    freeze = (
        'for m in $(findmnt -nlo TARGET -t cgroup,cgroup2); do mount -o remount,bind,ro "$m"; done'
    )
    hide_systemd = "mount -t tmpfs none /run"
    script = f'{freeze}; {hide_systemd}; exec "$@"'
    started, _ = up("--racks", 1, "--nodes", 1, prefix=["unshare", "-m", "sh", "-c", script, "-"])
    assert "SIGSTOP" in started.stderr


@pytest.mark.parametrize(
    ("line", "number"),
    [
        ("Starting", signal.SIGINT),
        ("Plain weights", signal.SIGINT),
        ("They formed", signal.SIGTERM),
    ],
)
@pytest.mark.slow
def test_an_interrupted_demo_leaves_nothing_behind(tmp_path, line, number):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(
        [*COMMAND, "demo"], stdout=subprocess.PIPE, text=True, env=environment
    ) as demo:
        next(each for each in demo.stdout if each.startswith(line))
        record = eventually(lambda: next(scratch.glob("*/members/*/member.json"), None))
        cluster_id = json.loads(record.read_text())["cluster_id"]
        children = psutil.Process(demo.pid).children()
        for _ in range(2):  # People press it twice.
            demo.send_signal(number)
            time.sleep(0.02)
        assert demo.wait(60) == 130
    assert children
    assert not any(is_running(child.pid) for child in children)
    assert list(scratch.iterdir()) == []
    eventually(lambda: not cgroups_of(cluster_id))
