"""Notices from real agents, by a command and a made-up sendmail."""

import json
import os
import signal
import subprocess

import pytest

from rackbank.clients import Cluster
from tests.real import COMMAND, eventually, members, root

POLICY = """
[classes."{user}"]
max = 0.1

[notices]
mail = "ops@example.org"
command = ["/bin/sh", "-c", "cat >>LINES"]
after = "1s"
"""


@pytest.mark.slow
def test_a_notice_is_sent_once_though_the_root_dies_and_the_mailer_fails(up, tmp_path, monkeypatch):
    (lines := tmp_path / "lines").touch()
    (tmp_path / "policy.toml").write_text(POLICY.replace("LINES", str(lines)))
    (tmp_path / "sendmail").write_text("#!/bin/sh\nexit 75\n")
    (tmp_path / "sendmail").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    up("--racks=1", "--nodes=3", f"--policy={tmp_path}/policy.toml")
    node = next(name for name in members() if name != root())

    def told():
        return [json.loads(line) for line in lines.read_text().splitlines()]

    def events():
        return [each["text"] for each in Cluster().events()["events"]]

    loop = ["sh", "-c", "while :; do :; done"]
    hog = subprocess.Popen([*COMMAND, "exec", "--class={user}", f"--node={node}", "--", *loop])
    try:
        (notice,) = eventually(told)
        assert (notice["reason"], notice["uid"], notice["nodes"]) == ("max", os.geteuid(), [node])
        assert notice["commands"][0]["command"] == "sh"
        eventually(lambda: any("sendmail exited with status 75" in each for each in events()))
        os.kill(members()[root()]["pid"], signal.SIGKILL)
    finally:
        hog.kill()
        hog.wait()
    eventually(lambda: told()[1:])
    assert [each["state"] for each in told()] == ["began", "ended"]
