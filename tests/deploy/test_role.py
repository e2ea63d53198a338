"""Parts of the Ansible role, run on scratch folders. tests/guest runs all of it."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from rackbank.agents import cluster_folder
from tests.real import eventually, rackbank

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]
ROLES = CHECKOUT / "deploy/ansible/roles"
FOR_THE_OPERATOR = ("operator/", cluster_folder.POLICY)


@pytest.fixture
def cluster(tmp_path):
    rackbank("init", "--cluster", folder := tmp_path / "the cluster")
    return folder


def copy(cluster, node, expect=0):
    variables = {"rackbank_cluster": str(cluster), "rackbank_folder": str(node)}
    return play("cluster_folder", variables, node.parent, expect)


def play(tasks, variables, folder, expect=0):
    task = {"import_role": {"name": "rackbank", "tasks_from": tasks}}
    playbook, scratch = folder / "playbook.json", str(folder / "ansible")
    playbook.write_text(json.dumps([{"hosts": "all", "gather_facts": False, "tasks": [task]}]))
    variables = variables | {"ansible_python_interpreter": sys.executable}
    done = subprocess.run(
        [
            Path(sys.executable).with_name("ansible-playbook"),
            *("--inventory=node,", "--connection=local", "--diff", "--verbose"),
            *("--extra-vars", json.dumps(variables), playbook),
        ],
        env=os.environ
        | {"ANSIBLE_ROLES_PATH": str(ROLES), "ANSIBLE_PIPELINING": "1", "LC_ALL": "C.UTF-8"}
        | {"ANSIBLE_HOME": scratch, "ANSIBLE_REMOTE_TMP": scratch},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == expect, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_a_node_gets_all_that_members_read_and_never_the_operator_key(cluster, tmp_path):
    for_members = {name for name in cluster_folder.FILES if not name.startswith(FOR_THE_OPERATOR)}
    for name in for_members | {"locations.toml"}:
        (cluster / name).touch()
    secret = (cluster / cluster_folder.OPERATOR_KEY).read_text().strip()
    for stray in ("operator.key", "backup.json", "cluster.key.old"):
        (cluster / stray).write_text(secret)

    output = copy(cluster, node := tmp_path / "node")

    copied = {str(path.relative_to(node)): path.read_text() for path in node.rglob("*")}
    assert copied.keys() == for_members | {"locations.toml"}
    assert not any(secret in text for text in (*copied.values(), output))
    assert copied["cluster.key"].strip() not in output
    assert stat.S_IMODE((node / "cluster.key").stat().st_mode) == 0o600


def test_a_folder_that_lacks_a_file_is_refused_before_anything_is_copied(cluster, tmp_path):
    (cluster / "cluster.key").unlink()
    assert "rackbank init" in copy(cluster, node := tmp_path / "node", expect=2)
    assert not node.exists()


@pytest.mark.parametrize(("pattern", "kept"), [("release-*", ["release-2"]), ("*", [])])
def test_a_release_stays_until_no_process_uses_it(tmp_path, pattern, kept):
    """As after an upgrade, and as with `absent`."""
    prefix = tmp_path / "opt"
    for name in ("release-1", "release-12", "release-2"):
        (prefix / name).mkdir(parents=True)
    variables = {"rackbank_prefix": str(prefix), "rackbank_pattern": pattern, "rackbank_kept": kept}

    def left_after_a_run():
        play("unused", variables, tmp_path)
        return sorted(path.name for path in prefix.glob("*"))

    like_qemu = ["sh", "-c", "read line", f"guestfwd=cmd:{prefix}/release-12/venv/bin/python -m x"]
    with subprocess.Popen(like_qemu, stdin=subprocess.PIPE):
        assert left_after_a_run() == ["release-12", *kept]
    assert left_after_a_run() == kept
    assert prefix.exists() == bool(kept)
    assert "changed=0" in play("unused", variables, tmp_path)


def test_what_it_installs_runs_jobs_over_data_and_replays(public_folder, monkeypatch):
    wheels, command = public_folder / "wheels", public_folder / "rackbank"
    subprocess.run(["make", "--silent", "-C", CHECKOUT, "wheels", f"WHEELS={wheels}"], check=True)
    paths = {"wheels": wheels, "prefix": public_folder / "opt", "command": command}
    variables = {f"rackbank_{name}": str(path) for name, path in paths.items()}
    play("command", variables | {"rackbank_python": sys.executable}, public_folder)
    monkeypatch.setattr("tests.real.COMMAND", [command])
    monkeypatch.setenv("RACKBANK_CLUSTER", str(public_folder / "dev"))
    monkeypatch.chdir(public_folder)

    modules = "rackbank.scheduling.placement.quincy, rackbank.clients.dask, scipy.optimize"
    subprocess.run([command.resolve().with_name("python"), "-c", f"import {modules}"], check=True)

    rackbank("dev", "up", "--racks=1", "--nodes=1")
    Path("input").write_text("staged")
    through_fsspec = f"--input=local://{Path.cwd()}/input", f"--output=local://{Path.cwd()}/out"
    copying = "sh", "-c", 'cat "$RACKBANK_INPUT" >"$RACKBANK_OUTPUT"'
    rackbank("run", "--class=batch", *through_fsspec, *copying)
    assert Path("out/0").read_text() == "staged"

    replay = "policy", "plan", "dev/policy.toml", "--replay=1d", "--json"
    assert json.loads(eventually(lambda: rackbank(*replay), 90).stdout)["replay"]["nodes"] == 1
