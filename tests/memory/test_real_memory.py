"""The guard in a real agent, on cgroup v1. The guest's checks cover v2 and systemd."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rackbank.agents.cgroups.cgroup import find_folders
from rackbank.banking.memory import MIB
from rackbank.clients import Cluster
from tests.guest.memory_holder import holder_script
from tests.real import COMMAND, eventually, rackbank

pytestmark = pytest.mark.cgroups

POLICY = '[classes.free]\n[classes.small]\nnode_memory_max = "{}"\n'
HOLDER = holder_script(0.01)


@pytest.fixture
def own():
    folder = find_folders().get("memory")
    if not (folder and os.access(folder, os.W_OK)):
        pytest.skip("needs cgroup v1's memory hierarchy; the guest has v2")
    before = set(Path(folder).iterdir())
    yield Path(folder)
    assert not {each for each in set(Path(folder).iterdir()) - before if "-small" in each.name}


@pytest.fixture
def start(own, up, tmp_path):
    (tmp_path / "policy.toml").write_text(POLICY.format("400M"))
    up("--nodes=1", "--racks=1", "--policy", tmp_path / "policy.toml")
    children = []

    def start(megabytes):
        command = [*COMMAND, "exec", "--class=small", "--", sys.executable, "-c", HOLDER]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        children.append(child := subprocess.Popen(command, text=True, **pipes))
        assert holds(child, megabytes)
        return child

    yield start
    for child in children:
        child.kill()
        child.communicate()


def holds(child, megabytes):
    print(megabytes, file=child.stdin, flush=True)
    return child.stdout.readline() == "holding\n"


def test_a_lower_limit_kills_nothing_until_a_process_outgrows_it(start, tmp_path):
    large, small = start(150), start(1)
    folder = Path(find_folders(pid=large.pid)["memory"])

    def limit():
        return int((folder / "memory.limit_in_bytes").read_text()) / MIB

    def kills():
        return [e["text"] for e in Cluster().events()["events"] if e["kind"] == "killed"]

    assert limit() == 400
    (tmp_path / "policy.toml").write_text(POLICY.format("100M"))
    rackbank("policy", "apply", tmp_path / "policy.toml")
    eventually(lambda: 150 < limit() < 220)
    assert holds(large, 150)
    assert holds(large, 20)
    eventually(lambda: limit() == 100)
    assert not holds(large, 200)
    assert (large.wait(), holds(small, 2)) == (-9, True)
    (text,) = eventually(kills)
    assert text.startswith("small reached its node_memory_max of 100M")
    rackbank("release")
    assert limit() > 2**30


@pytest.mark.slow
def test_a_job_keeps_its_own_limit_within_its_classs(start):
    mount = find_folders(path="/")["memory"]
    show = f"cat {mount}$(grep :memory: /proc/self/cgroup | cut -d: -f3)/memory.stat"
    for asked, bound in (("64M", 64), ("600M", 400)):
        line = f"hierarchical_memory_limit {bound * MIB}"
        # The sleep gives the guard time to set a wrong limit, and the loop to set the right one.
        script = f"sleep 2; until {show} | grep -x '{line}'; do sleep 0.1; done"
        flags = "--class=small", f"--memory={asked}", "--time-limit=30"
        assert rackbank("run", *flags, "--", "sh", "-c", script).stdout == f"{line}\n"
