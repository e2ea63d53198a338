"""Tests of an operator's everyday commands on real agents: policy edits, modes, drains and keys."""

import os
import shutil
import subprocess

import pytest

from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.clients import Cluster
from rackbank.policy.changes import set_class_keys
from rackbank.policy.file import parse_policy
from tests.real import COMMAND, all_alive, as_json, eventually, managers, members, rackbank

SMALL = "--racks", 1, "--nodes", 3, "--period", 0.2


@pytest.mark.parametrize(
    "text",
    [
        "[classes.a]\nshare = 2 # Why.\nmax = 4\n\n[classes.b]",
        "classes.a.share = 2 # Why.\nclasses.a.max = 4\nclasses.b.share = 1\n",
        "[classes]\na = { share = 2, max = 4 } # Why.\nb = {}\n",
        "classes = { a = { share = 2, max = 4 }, b = {} } # Why.\n",
    ],
)
def test_a_class_is_edited_however_the_policy_is_laid_out(text):
    text = set_class_keys(text, "a", {"share": "7", "max": None, "min": " 5% "}, create=False)
    text = set_class_keys(text, "b/é.x", {"share": 0.5}, create=True)
    expected = '[classes.a]\nshare = 7\nmin = "5%"\n[classes.b]\n[classes."b/é.x"]\nshare = 0.5'
    assert parse_policy(text, "edited") == parse_policy(expected, "expected")
    assert "# Why." in text


@pytest.mark.slow
def test_policy_edits_modes_by_node_draining_and_release(up):
    up(*SMALL)
    assert "~ web: share 60 -> 70" in rackbank("policy", "set", "web", "--share", 70).stdout
    assert as_json("policy", "set", "web", "--share", 70)["changed"] is False
    for flags, message in [
        (["wbe", "--share=1"], 'did you mean "web"'),
        (["web", "--share=lots"], "classes.web.share"),
        (["web", "--max=120%"], "classes.web.max"),
        (['x"]\n[classes.y', "--create"], "not a class name"),
        (["web"], "nothing to set"),
    ]:
        assert message in rackbank("policy", "set", *flags, expect=2).stderr
    assert Cluster().policy()["version"] == 2

    assert "banking; observe on r1n[2-3]" in rackbank("mode", "observe", "--nodes=r1n[2-3]").stdout
    assert "did you mean" in rackbank("mode", "static", "--nodes=r1m2", expect=2).stderr
    root = managers()["/"]["member"]
    assert as_json("drain", root)["warnings"] == []
    assert root not in {each["member"] for each in managers().values()}
    rackbank("dev", "kill", root)
    rackbank("dev", "start", root)
    entering = "exec", "--class=web", f"--node={root}", "--", "true"
    assert "is drained" in rackbank(*entering, expect=1).stderr
    eventually(all_alive)
    rackbank("undrain", root)
    eventually(lambda: not members()[root]["drained"] and all_alive())
    rackbank(*entering)
    assert [each["mode"] for each in members().values()] == ["banking", "observe", "observe"]

    rackbank("release", "--node=r1n1")
    eventually(lambda: [each["released"] for each in members().values()] == [True, False, False])
    assert as_json("release", "--undo")["changed"] is True
    assert "dev down" in rackbank("uninstall", expect=2).stderr


@pytest.mark.slow
def test_a_lost_operator_key_is_replaced_and_the_history_kept(up):
    up(*SMALL)
    folder = Cluster().folder
    rackbank("keys", "rotate", "--operator")
    rackbank("keys", "rotate")
    rackbank("policy", "set", "web", "--share", 70)
    rackbank("mode", "static", "--nodes=r1n2")
    history = [(each["text"], each["signed_at"]) for each in Cluster().history()["policies"]]
    assert "isn't lost" in rackbank("keys", "recover", expect=1).stderr
    old_folder = ClusterFolder.open(
        shutil.copytree(folder, folder.parent / "old", ignore=shutil.ignore_patterns("run"))
    )

    shutil.rmtree(folder / "operator")
    assert as_json("keys", "recover")["version"] == 3
    for name in members():
        rackbank("dev", "kill", name)
        rackbank("dev", "start", name)
        eventually(all_alive)
    rackbank("policy", "set", "web", "--share", 80)
    rackbank("keys", "rotate")
    policies = Cluster().history()["policies"]
    assert [(each["text"], each["signed_at"]) for each in policies[:2]] == history
    assert [(each["version"], each["conflict"]) for each in policies] == [
        (v, False) for v in (1, 2, 3, 4)
    ]
    assert Cluster().modes()["nodes_by_mode"] == {"static": "r1n2"}
    assert (
        "not signed"
        in rackbank(
            "mode", "observe", "--cluster", _with_sockets(old_folder, folder), expect=1
        ).stderr
    )


def _with_sockets(copy, folder):
    (copy.path / "run").symlink_to(folder / "run")
    return copy.path


def test_bash_completes_commands_flags_and_classes(up, tmp_path):
    up("--racks", 1, "--nodes", 1)
    (program := tmp_path / "rackbank").write_text(f'#!/bin/sh\nexec {" ".join(COMMAND)} "$@"')
    program.chmod(0o755)
    script = """eval "$(rackbank completion bash)"
        COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _rackbank_completion rackbank; echo "${COMPREPLY[@]}"
    """
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    for typed, offered in [
        ("un", "undrain uninstall"),
        ("release --u", "--undo"),
        ("exec --class b", "batch"),
    ]:
        command = ["bash", "-c", script, "-", "rackbank", *typed.split()]
        assert subprocess.check_output(command, env=environment, text=True).strip() == offered
