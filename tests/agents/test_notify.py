"""Readiness and watchdog messages, sent to a socket that stands in for systemd's."""

import os
import socket
import subprocess

import pytest
import trio

from rackbank.agents.daemon.startup import SystemdNotifier
from rackbank.clients import Cluster
from tests.real import COMMAND, free_port, in_process


@pytest.fixture(params=["path", "abstract"])
def systemd(request, tmp_path_factory, monkeypatch):
    path = str(tmp_path_factory.mktemp("n") / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(path if request.param == "path" else "\0" + path)
        listener.settimeout(30)
        monkeypatch.setenv("NOTIFY_SOCKET", path if request.param == "path" else "@" + path)
        monkeypatch.setenv("WATCHDOG_USEC", "300000")
        yield listener


def test_an_agent_answers_once_it_says_that_it_is_ready_and_then_pings_the_watchdog(
    systemd, tmp_path
):
    in_process("init", "--cluster", tmp_path / "cluster", "--period", 0.1)
    flags = [f"--cluster={tmp_path}/cluster", f"--state={tmp_path}/state", "--manager-only"]
    agent = subprocess.Popen([*COMMAND, "agent", *flags, f"--address=127.0.0.1:{free_port()}"])
    try:
        assert systemd.recv(100) == b"READY=1"
        assert Cluster(tmp_path / "cluster").policy()["version"] == 1
        assert [systemd.recv(100) for _ in range(3)] == [b"WATCHDOG=1"] * 3
    finally:
        agent.terminate()
        assert agent.wait(30) == 0


def test_children_inherit_none_of_systemds_variables(systemd, monkeypatch):
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid()))
    SystemdNotifier()
    inherited = subprocess.check_output(["env"], text=True)
    assert "NOTIFY_SOCKET=" not in inherited
    assert "WATCHDOG_" not in inherited


@pytest.mark.parametrize(
    ("name", "value"), [("WATCHDOG_PID", "1"), ("WATCHDOG_USEC", "0"), ("WATCHDOG_USEC", "soon")]
)
async def test_no_ping_unless_it_is_asked_of_this_process(
    systemd, monkeypatch, autojump_clock, name, value
):
    monkeypatch.setenv(name, value)
    with trio.move_on_after(1):
        await SystemdNotifier().run()
    systemd.setblocking(False)
    assert systemd.recv(100) == b"READY=1"
    with pytest.raises(BlockingIOError):
        systemd.recv(100)
