"""Policies, keys and disks, through the command line and real agents."""

import contextlib
import shutil
import subprocess

import pytest

from rackbank.agents import operator
from rackbank.clients import Cluster, Failure
from tests.real import (
    COMMAND,
    all_alive,
    as_json,
    comes_to,
    eventually,
    free_port,
    managers,
    members,
    rackbank,
    root,
    states,
)

pytestmark = pytest.mark.slow

QUICK = "--period", 0.2


@pytest.fixture
def policy(tmp_path):
    def write(text):
        (tmp_path / "new policy.toml").write_text(text)
        return tmp_path / "new policy.toml"

    return write


def versions(kind):
    return {(member["versions"] or {}).get(kind) for member in members().values()}


def test_plan_apply_history_and_rollback(up, policy):
    up("--racks", 1, "--nodes", 3, *QUICK)
    file = policy('[classes.web]\nshare = 30\nmax = "50%"\n[classes.batch]\nshare = 30')
    plan = as_json("policy", "plan", file)
    assert plan["changes"] == [
        {
            "class": "web",
            "change": "changed",
            "keys": {"share": {"before": 60, "after": 30}, "max": {"before": None, "after": "50%"}},
        },
        {
            "class": "research",
            "change": "removed",
            "keys": {"share": {"before": 10, "after": None}},
        },
    ]
    assert [plan["classes"][0][side]["fraction"] for side in ("before", "after")] == [0.6, 0.5]
    assert f"apply '{file}' --check-version 1" in rackbank("policy", "plan", file).stdout
    assert Cluster().policy()["version"] == 1

    assert as_json("policy", "apply", file, "--check-version", 1)["copies"] == 3
    stale = rackbank("policy", "apply", policy("[classes.x]"), "--check-version", 1, expect=1)
    assert "at version 2, not 1" in stale.stderr
    assert as_json("policy", "rollback", 1)["version"] == 3
    assert not as_json("policy", "rollback", 1)["changed"]
    assert "from 1 to 3" in rackbank("policy", "rollback", 7, expect=2).stderr
    assert Cluster().policy()["text"] == Cluster().policy(1)["text"]
    assert "in force, same as 1" in rackbank("policy", "history").stdout
    assert "50%" in rackbank("policy", "show", 2).stdout


def test_policies_applied_on_both_sides_of_a_partition_are_flagged_and_settled(up, policy):
    up("--racks", 2, "--nodes", 2, *QUICK)
    rackbank("dev", "partition", "/r2")
    eventually(lambda: states().get("r2n2") == "dead" and "/" in managers())
    Cluster().apply(policy("[classes.one]"))
    rackbank("dev", "stop", "/r1")
    eventually(lambda: root() in ("r2n1", "r2n2"))
    eventually(lambda: [states().get(name) for name in ("r2n1", "r2n2")] == ["alive"] * 2)
    assert "only 2 members" in rackbank("policy", "apply", policy("[classes.two]")).stderr
    rackbank("dev", "heal")
    for name in ("r1n1", "r1n2"):
        rackbank("dev", "start", name)
    (lost,) = eventually(lambda: all_alive() and Cluster().status()["policy"]["conflicts"])
    assert "lost a conflict" in rackbank("status").stderr
    text = Cluster().policy(lost)["text"]
    assert {text, Cluster().policy()["text"]} == {"[classes.one]", "[classes.two]"}
    Cluster().rollback(lost)
    assert (Cluster().policy()["text"], Cluster().status()["policy"]["conflicts"]) == (text, [])


def test_damaged_state_is_set_aside_and_fetched_again(up, policy):
    up("--racks", 1, "--nodes", 3, *QUICK)
    for leaf in "xyz":
        Cluster().apply(policy(f"[classes.{leaf}]"))
    state = Cluster().folder / "members/r1n1"
    files = eventually(lambda: len(f := sorted(state.glob("documents/*.json"))) == 3 and f)
    intact = [file.read_text() for file in files]
    rackbank("dev", "kill", "r1n1")
    files[0].write_text(intact[0][:70])
    files[1].write_bytes(bytes(len(intact[1])))
    files[2].write_text(intact[2].replace("classes.z", "classes.q"))
    (state / "member.json").write_text("")
    rackbank("dev", "start", "r1n1")
    eventually(lambda: [file.exists() and file.read_text() for file in files] == intact)
    assert len(list(state.glob("**/*.damaged"))) == 4


@pytest.mark.cgroups  # It needs root, to mount a small disk.
def test_an_agent_with_a_full_disk_starts_says_so_and_keeps_enforcing(up, policy):
    _, loads = up("--racks", 1, "--nodes", 2, *QUICK)
    state = Cluster().folder / "members/r1n1"
    rackbank("dev", "stop", "r1n1")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "small", state], check=True)
    try:
        (state / "lock").write_text("0")
        with pytest.raises(OSError, match="No space"):
            (state / "filler").write_bytes(bytes(1 << 20))
        rackbank("dev", "start", "r1n1")
        eventually(all_alive)
        applied = rackbank("policy", "apply", policy("[classes.x]\nshare = 3\n[classes.y]"))
        assert (
            """"r1n1" couldn't store policy version 2 (No space left on device)""" in applied.stderr
        )
        eventually(lambda: "r1n1 can't store" in rackbank("status").stderr)
        for name in "xy":
            loads.start(name, "r1n1")
        loads.wait_until_running()
        comes_to(loads, {"x": 0.75, "y": 0.25}, 0.02)
        (state / "filler").unlink()
        eventually(lambda: list(state.glob("documents/policy-2-*")))
        eventually(lambda: not members()["r1n1"]["disk_failing"])
    finally:
        loads.stop()
        rackbank("dev", "down")
        subprocess.run(["umount", state], check=True)


def test_the_cluster_key_rotates_with_no_gap_and_the_old_one_then_lets_nobody_in(up, tmp_path):
    up("--racks", 2, "--nodes", 2)
    folder, seats = Cluster().folder, managers()
    stale = shutil.copytree(
        folder, tmp_path / "stale", ignore=shutil.ignore_patterns("run", "dev.json")
    )
    assert as_json("keys", "rotate")["retired"]
    assert (folder / "cluster.key").read_text() != (stale / "cluster.key").read_text()
    assert (versions("keyring"), managers()) == ({3}, seats)
    logs = [path.read_text() for path in folder.glob("members/*/agent.log")]
    assert not any("traffic_dropped" in log or "silent" in log for log in logs)
    assert all(path.stat().st_mode & 0o077 == 0 for path in folder.glob("**/keyring*"))
    assert (
        "another copy"
        in rackbank("keys", "rotate", "--cluster", _beside(stale, folder), expect=1).stderr
    )

    flags = [f"--cluster={stale}", f"--state={tmp_path}/s", f"--address=127.0.0.1:{free_port()}"]
    with subprocess.Popen([*COMMAND, "agent", "--name=thief", "--manager-only", *flags]) as thief:
        try:
            eventually(lambda: Cluster().status()["asked"]["dropped"].get("other_cluster"))
            assert "thief" not in members()
        finally:
            thief.terminate()


def _beside(stale, folder):
    """A copy of the stale folder through which commands reach the dev cluster's agents."""
    copy = shutil.copytree(stale, stale.with_name("beside"))
    shutil.copy(folder / "dev.json", copy)
    (copy / "run").symlink_to(folder / "run")
    return copy


def test_a_rotation_stays_open_for_a_member_that_is_away_until_it_is_forgotten(up):
    up("--racks", 1, "--nodes", 3, *QUICK)
    rackbank("dev", "stop", "r1n3")
    eventually(lambda: all_alive(but=["r1n3"]))
    rotated = as_json("keys", "rotate")
    assert not rotated["retired"]
    assert "r1n3" in rotated["warnings"][-1]
    assert "keys retire" in rackbank("status").stderr
    assert "r1n3" in rackbank("keys", "retire", expect=1).stderr
    assert "is alive" in rackbank("members", "forget", "r1n[2-3]", expect=1).stderr
    assert as_json("members", "forget", "r1n3") == {"forgotten": ["r1n3"]}
    assert as_json("keys", "retire")["key"] == rotated["key"]
    assert not rackbank("status").stderr


def test_retire_finishes_a_rotation_that_was_interrupted(up, monkeypatch):
    up("--racks", 1, "--nodes", 2, *QUICK)
    old = (Cluster().folder / "cluster.key").read_text()
    with interrupted_after_publishing(monkeypatch):
        Cluster().rotate_key()
    assert Cluster().retire_keys()["retired"]
    assert (Cluster().folder / "cluster.key").read_text() != old
    assert versions("keyring") == {3}


@contextlib.contextmanager
def interrupted_after_publishing(monkeypatch):
    def publish_and_fail(*arguments):
        publish(*arguments)
        raise Failure("interrupted")

    publish = operator.publish
    with monkeypatch.context() as patched:
        patched.setattr(operator, "publish", publish_and_fail)
        with pytest.raises(Failure, match="interrupted"):
            yield


def test_the_operator_key_rotates_even_if_interrupted(up, policy, monkeypatch, tmp_path):
    up("--racks", 1, "--nodes", 3, *QUICK)
    folder = Cluster().folder
    old = _beside(
        shutil.copytree(folder, tmp_path / "old", ignore=shutil.ignore_patterns("run")), folder
    )
    Cluster().apply(policy("[classes.x]"))
    with interrupted_after_publishing(monkeypatch):
        Cluster().rotate_operator_key()
    assert as_json("keys", "rotate", "--operator")["rotations"] == 1
    refused = rackbank("policy", "apply", policy("[classes.y]"), "--cluster", old, expect=1)
    assert "not signed by this cluster's operator key" in refused.stderr
    assert Cluster().apply(policy("[classes.z]"))["version"] == 3
    rackbank("dev", "kill", "r1n1")
    rackbank("dev", "start", "r1n1", "--wipe")
    eventually(lambda: len(Cluster().history()["policies"]) == 3)
