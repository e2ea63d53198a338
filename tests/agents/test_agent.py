"""Agents started by hand, from a folder that `init` wrote."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from rackbank.agents.folders import short_path, socket_folders
from rackbank.agents.network.local_server import Caller
from rackbank.clients import Cluster
from tests.real import COMMAND, cgroups_of, eventually, free_port, rackbank

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    rackbank("init", "--cluster", tmp_path / "cluster", "--period", 0.2, "--mode=banking")
    return tmp_path / "cluster"


@pytest.fixture
def start(folder, tmp_path):
    agents = []

    def start(name, *flags, cluster=folder):
        command = [*COMMAND, "agent", f"--cluster={cluster}", f"--state={tmp_path / name}"]
        agents.append(subprocess.Popen([*command, f"--name={name}", *flags]))
        return agents[-1]

    yield start
    for agent in agents:
        agent.terminate()
        assert agent.wait(30) == 0


def alive(folder):
    return [m["name"] for m in Cluster(folder).status()["members"] if m["state"] == "alive"]


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]", "localhost"])
def test_members_join_by_ipv4_ipv6_or_name_without_the_operator_key(folder, start, tmp_path, host):
    try:
        first, second = (f"{host}:{free_port(host.strip('[]'))}" for _ in range(2))
    except OSError:
        pytest.skip(f"this machine has no {host}")
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("operator"))
    start("a", "--manager-only", f"--address={first}", cluster=copy)
    start("b", "--manager-only", f"--address={second}", f"--join={first}", "--location=/x/y")
    eventually(lambda: alive(folder) == ["a", "b"])
    refused = rackbank("mode", "static", "--cluster", copy, expect=1).stderr
    assert "operator key" in refused
    assert "give --cluster" in refused
    stored = json.loads(rackbank("mode", "static", "--cluster", folder, "--json").stdout)
    assert (stored["copies"], stored["warnings"]) == (2, [])


def test_what_is_taken_is_refused_with_a_remedy(folder, start, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    start("a", "--manager-only", f"--address={address}")
    eventually(lambda: alive(folder))
    usual = {"--name": "b", "--state": tmp_path / "b", "--address": f"127.0.0.1:{free_port()}"}
    for flag, taken in {"--name": "a", "--state": tmp_path / "a", "--address": address}.items():
        flags = [f"{key}={value}" for key, value in (usual | {flag: taken}).items()]
        done = rackbank("agent", "--cluster", folder, "--manager-only", *flags, expect=1)
        assert flag in done.stderr
    assert alive(folder) == ["a"]


@pytest.mark.parametrize("line", [b"junk", b"[]", b'{"request": 7}', b'{"request": "Publish"}'])
def test_a_bad_local_request_gets_an_error_and_does_no_harm(folder, start, line):
    start("a", "--manager-only", f"--address=127.0.0.1:{free_port()}")
    eventually(lambda: alive(folder))
    (path,) = (path for each in socket_folders(folder) for path in each.glob("*.sock"))
    with socket.socket(socket.AF_UNIX) as connection, short_path(path) as address:
        connection.connect(address)
        connection.sendall(line + b"\n")
        assert b'"error"' in connection.makefile("rb").readlines()[1]
    assert alive(folder) == ["a"]


@pytest.mark.cgroups
def test_a_class_admits_only_its_users_and_a_clean_stop_leaves_no_cgroup(folder, start, tmp_path):
    agent = start("a", f"--address=127.0.0.1:{free_port()}")
    eventually(lambda: alive(folder))
    (tmp_path / "p.toml").write_text(
        "[classes.tasks]\nusers = [4321]\n[classes.theirs]\nusers = []"
    )
    rackbank("policy", "apply", tmp_path / "p.toml", "--cluster", folder)
    (path,) = socket_folders(folder)[0].glob("*.sock")

    def granted(request):
        """To a process of user 4321."""
        if (pid := os.fork()) == 0:
            try:
                os.setuid(4321)
                with socket.socket(socket.AF_UNIX) as connection:
                    connection.connect(str(path))
                    connection.sendall(json.dumps(request).encode() + b"\n")
                    os._exit(b'"error"' in connection.makefile("rb").readlines()[1])
            finally:
                os._exit(2)
        return {0: True, 1: False}[os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]

    assert granted({"request": "Enter", "service_class": "tasks"})
    assert not granted({"request": "Enter", "service_class": "theirs"})
    assert not granted({"request": "ForgetMembers", "domains": ["/"]})
    assert not granted({"request": "AddGuest", "name": "vm"})
    rackbank("blocks", "add", tmp_path / "p.toml", "--as", "/roots", "--cluster", folder)
    assert not granted({"request": "RemoveBlocks", "path": "/roots", "user": 0})
    assert granted({"request": "AddBlocks", "blocks": [["/own", 0, 1, "replicated"]]})
    assert granted({"request": "RemoveBlocks", "path": "/own"})
    assert cgroups_of(path.parent.name)
    agent.terminate()
    agent.wait(30)
    eventually(lambda: not cgroups_of(path.parent.name))
    assert not path.parent.exists()


@pytest.mark.cgroups
def test_an_agent_refuses_a_cgroup_that_is_not_there(folder, tmp_path):
    flags = ["--state", tmp_path / "s", "--address", f"127.0.0.1:{free_port()}"]
    done = rackbank("agent", "--cluster", folder, *flags, "--cgroup", "/no/such", expect=2)
    assert "there is no cgroup" in done.stderr
    assert not (tmp_path / "s").exists()


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_a_pid_that_is_no_longer_the_callers_is_not_moved():
    with subprocess.Popen(["true"]) as ended:
        ended.wait()
    assert Caller(os.getpid(), os.getuid(), 0).still_owns_pid()
    assert not Caller(os.getpid(), os.getuid() + 1, 0).still_owns_pid()
    assert not Caller(ended.pid, os.getuid(), 0).still_owns_pid()
