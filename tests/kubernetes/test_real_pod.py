"""The chart's agent, for real: in a cgroup namespace, on a node that is a tree of trial cgroups."""

import contextlib
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from rackbank.agents.cgroups.home import kill_all
from rackbank.agents.cleanup import dismiss_cleanup
from rackbank.clients import Cluster
from tests.adoption.existing import Machine
from tests.kubernetes.api_server import MockApiServer, pod_object
from tests.kubernetes.rendering import mount_chart_volume, render
from tests.real import COMMAND, eventually, free_port, rackbank

pytestmark = [pytest.mark.cgroups, pytest.mark.slow, pytest.mark.needs("helm")]
POLICY = '[classes.web]\nshare = 1\nmax = 0.05\nmatch.units = ["web"]\n'
ZONE = {"topology.kubernetes.io/zone": "eu-1a"}


class Node:
    """A node with one busy unit, on which the chart is installed."""

    def __init__(self, folder, api, machine):
        self.folder, self.api, self.machine = folder, api, machine
        self.values = {"period": 0.1, "port": free_port(), "policy": POLICY}
        self.objects, self.agent = render(**self.values), None
        self.unit = machine.cgroup("web.service")
        self.unit.set_quota(0.9, 50_000)
        self.container = machine.cgroup("pods/agent/container")
        machine.start("web.service")
        api.objects["/api/v1/nodes/n1"] = {"metadata": {"labels": ZONE}}
        api.put(pod_object("ops", "rackbank-1") | {"status": {"hostIP": "127.0.0.1"}})
        (folder / "run").mkdir()
        self.cluster = Cluster(folder / "cluster")
        self.flags = [f"--chart={folder}/chart", f"--kubeconfig={api.kubeconfig}"]
        self.flags += ["--kubernetes-node=n1", "--address=127.0.0.1"]
        self.flags += [f"--cluster={folder}/cluster", f"--state={folder}/state"]

    def in_container(self, *arguments):
        """Starts a command with no capabilities, that sees the trial's cgroups as its node's."""
        steps = [f"mount --bind {self.folder}/run /run"]
        for number, cgroup in enumerate(self.machine.root.folders):
            (place := self.folder / f"cgroup-{number}").mkdir(exist_ok=True)
            steps.append(f"mount --bind {cgroup} {place}")
        confined = ["setpriv", "--bounding-set=-all", "--no-new-privs", *COMMAND, *arguments]
        steps += ["umount -l /sys/fs/cgroup", f"exec {shlex.join(confined)}"]
        command = ["unshare", "--mount", "--cgroup", "sh", "-ec", "\n".join(steps)]
        return subprocess.Popen(command, preexec_fn=lambda: self.container.add(os.getpid()))

    def start(self):
        mount_chart_volume(self.objects, "DaemonSet", "rackbank", self.folder / "chart")
        self.agent = self.in_container("agent", *self.flags)
        self.machine.processes.append(self.agent)
        eventually((self.folder / "cluster/cluster.toml").exists, 60)
        eventually(lambda: self.agent.pid in [m["pid"] for m in self.members()], 60)
        eventually(self.cluster.shares, 60)

    def members(self):
        assert self.agent.poll() is None
        return self.cluster.status()["members"]

    def upgrade(self, **values):
        secrets = {key: each for key, each in self.objects.items() if key[0] == "Secret"}
        self.objects = render(**self.values | values) | secrets
        chart = mount_chart_volume(self.objects, "Job", "rackbank-apply", self.folder / "job-chart")
        return rackbank("chart", "apply", chart, "--cluster", self.folder / "job").stdout

    def is_capped(self):
        return self.unit.quota() < 0.9


@pytest.fixture
def node(tmp_path, monkeypatch):
    if "nsdelegate" in Path("/proc/self/mountinfo").read_text():
        pytest.skip("without systemd, nothing can leave a cgroup namespace here")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "run"))
    machine = Machine(min(os.sched_getaffinity(0)))
    with MockApiServer(tmp_path) as api, contextlib.closing(machine):
        yield Node(tmp_path, api, machine)
        dismiss_cleanup(tmp_path / "state")
        machine.root.child("rackbank-cleanup").remove()


def test_an_agents_pod_from_install_to_its_last_kill(node):
    originals = node.machine.settings()
    node.start()
    (member,) = node.members()
    assert (member["name"], member["location"], member["mode"]) == ("n1", "/eu-1a", "observe")
    assert node.in_container("doctor", *node.flags).wait() == 0

    assert "version 2 is in force, in mode banking" in node.upgrade(mode="banking")
    eventually(node.is_capped, 60)
    node.agent.terminate()
    assert node.agent.wait() == 0
    assert node.machine.settings() == originals

    node.api.go_down()
    node.start()
    assert node.members()[0]["location"] == "/eu-1a"
    pid_file = node.folder / "state/cleanup.pid"
    eventually(lambda: node.is_capped() and pid_file.exists() and pid_file.read_text(), 60)
    kill_all(node.container)
    eventually(lambda: node.machine.settings() == originals, 60)
    eventually(lambda: not pid_file.exists(), 60)
