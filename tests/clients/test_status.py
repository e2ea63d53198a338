"""`shares`, `explain`, `events` and `top`, on real agents and real load."""

import contextlib
import os
import pty
import subprocess
import time
from datetime import datetime, timedelta

import pytest

from rackbank.clients import Cluster
from tests.real import COMMAND, all_alive, as_json, eventually, rackbank, root

pytestmark = pytest.mark.slow

POLICY = """
[classes.web]
share = 45
[classes.capped]
share = 5
max = "2%"
[classes.confined]
share = 45
[classes.idle]
share = 5
"""


def test_explain_shares_and_events_show_what_limits_a_class_and_what_happened(up, tmp_path):
    (policy := tmp_path / "policy.toml").write_text(POLICY)
    _, loads = up("--racks", 2, "--nodes", 2, "--policy", policy, "--cpus", 0.2)
    for node in ("r1n1", "r1n2", "r2n1", "r2n2"):
        loads.start("web", node)
    loads.start("capped", "r2n2")
    loads.start("confined", "r1n1")
    loads.wait_until_running()
    eventually(lambda: all(row["usage"].get("web") for row in Cluster().breakdown("node")["rows"]))
    for name, limit in {"capped": "max", "confined": "placement", "idle": "demand"}.items():
        eventually(lambda name=name, limit=limit: Cluster().explain(name)["limit"] == limit)
    assert "is idle" in rackbank("explain", "idle").stdout
    assert 'did you mean "web"' in rackbank("explain", "wbe", expect=2).stderr

    in_rack = {each["name"]: each["usage"] for each in as_json("shares", "--of=/r2/")["classes"]}
    assert in_rack["web"] > 0 == in_rack["confined"]
    lines = rackbank("shares", "--by=node").stdout.splitlines()
    assert [line.split()[0] for line in lines if "confined" in line] == ["r1n1"]
    assert "no live node" in rackbank("shares", "--node=r9n9", expect=2).stderr
    assert rackbank("top").stdout.splitlines()[2].startswith("web ")

    rackbank("policy", "set", "web", "--share=50", env=os.environ | {"SUDO_USER": "a\x1b[2J\n[b]"})
    rackbank("dev", "kill", dead := root())
    eventually(lambda: all_alive(but=[dead]))
    eventually(lambda: any(each["kind"] == "takeover" for each in Cluster().events()["events"]))
    for since in ("1h", datetime.now().astimezone() - timedelta(hours=1), time.time() - 3600):
        assert "takeover" in {each["kind"] for each in Cluster().events(since)["events"]}
    assert not Cluster().events(datetime.now().astimezone() + timedelta(hours=1))["events"]
    assert Cluster().rollback("1", check_version=str(Cluster().policy()["version"]))["changed"]
    listing = rackbank("events", "--since=1h").stdout
    assert all(
        text in listing for text in ("r2n2 joined at /r2", "web share 45 -> 50", "took over /")
    )
    assert "a\\x1b[2J\\n[b]@" in listing


def test_top_draws_on_a_terminal_until_q_even_if_its_node_goes(up):
    up("--racks", 1, "--nodes", 2)
    (node,) = {"r1n1", "r1n2"} - {root()}
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [*COMMAND, "top", "--interval=0.1", f"--of={node}"],
        stdin=theirs,
        stdout=theirs,
        env=environment,
    ) as top:
        os.close(theirs)
        drawn = b""
        while drawn.count(b"q quits") < 2:
            drawn += os.read(ours, 65536)
        rackbank("dev", "kill", node)
        while b"STALE: no live node" not in drawn:
            drawn += os.read(ours, 65536)
        os.write(ours, b"q")
        with contextlib.suppress(OSError):
            while os.read(ours, 65536):
                pass
        assert top.wait(30) == 0
    os.close(ours)
    assert b"research" in drawn
