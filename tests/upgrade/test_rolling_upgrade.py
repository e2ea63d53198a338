"""Upgrades a cluster from a release to this checkout, one agent at a time, with work running.

The cluster is checked before the first restart and after each one, by both versions of the
command line. At each release, add its commit to `RELEASES`.
"""

import json
import re
import shlex
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tests.real import eventually, is_running
from tests.upgrade.cluster import CHECKOUT, LOCATIONS, MixedCluster, build_package, export_commit
from tests.vms.guests import counts_in, write_counter

pytestmark = [pytest.mark.slow, pytest.mark.cgroups, pytest.mark.needs("qemu-system-x86_64")]

RELEASES = {"0.5.0": "2b8fa5407aa1f4cf7983353ae9dc481543eb81df"}
"""Each release that this checkout can be upgraded from, with its commit."""
UPGRADE_ORDER = "n2", "n1", "n3"
"""Commands reach n1, which is thus first an old agent in a mixed cluster, and then a new one."""

POLICY = """\
[jobs]
enabled = true
root = true
lost_after = 60

[classes.web]
share = 60

[classes.batch]
share = 30
"""


@pytest.mark.parametrize("release", RELEASES)
def test_a_rolling_upgrade_loses_nothing(release, tmp_path):
    old = build_package(export_commit(RELEASES[release], tmp_path / "source"), tmp_path / "old")
    new = build_package(CHECKOUT, tmp_path / "new")
    (policy := tmp_path / "policy.toml").write_text(POLICY)
    disk = write_counter(tmp_path / "disk.raw")
    with MixedCluster(tmp_path, old, new, policy) as cluster:
        old_cli, new_cli = cluster.old_cli, cluster.new_cli
        wait_for_one_tree(cluster, old_cli)
        records = ClusterRecords(old_cli, disk)
        job = LongJob(old_cli, tmp_path / "long-job")
        resident = Vm(old_cli, "resident", "n2", disk)
        migrant = Vm(old_cli, "migrant", "n1", disk)
        records.check(old_cli)

        for step, name in enumerate(UPGRADE_ORDER):
            print(f"upgrading {name}")
            cluster.nodes[name].upgrade(new)
            for cli in (old_cli, new_cli):
                wait_for_one_tree(cluster, cli)
                records.check(cli)
                job.check_running(cli)
                resident.check(cli)
                records.publish_policy(cli)
            cli = (new_cli, old_cli)[step % 2]
            run_job_on_every_node(cli, tmp_path / f"job-{step}")
            # From old to new, new to old, old to new; then, once all are upgraded, new to new.
            for target in (["n2", "n3"], ["n1"], ["n3"])[step]:
                migrant.migrate(cli, target)

        job.finish(new_cli)
        resident.migrate(new_cli, "n1")  # The old release started its QEMU.
        for vm in (resident, migrant):
            vm.shut_down(new_cli)
        records.check(new_cli)
    for node in cluster.nodes.values():
        assert not re.search("Traceback|file_set_aside|reason=malformed", node.log.read_text())


def wait_for_one_tree(cluster, cli):
    """Waits until n1 lists every current agent as alive, and one manager for each domain."""

    def has_formed():
        for node in cluster.nodes.values():
            assert node.process.poll() is None, f"the agent of {node.name} has stopped"
        status = cli.json("status")
        alive = {m["name"]: m["pid"] for m in status["members"] if m["state"] == "alive"}
        return (
            status["asked"]["name"] == "n1"
            and alive == {name: node.process.pid for name, node in cluster.nodes.items()}
            and sorted(manager["domain"] for manager in status["managers"]) == ["/", "/r1", "/r2"]
        )

    eventually(has_formed)


class ClusterRecords:
    """What the agents store for the operator: policies, modes, blocks, events and usage."""

    def __init__(self, cli, block_file):
        self._began_at = time.time()
        cli.run("mode", "banking")
        cli.run("mode", "static", "--nodes=n3")
        self._modes = cli.json("mode")
        self._block_file = block_file
        for name in LOCATIONS:
            cli.run("blocks", "add", block_file, "--node", name)
        self._blocks = cli.json("locate", block_file)
        self._policies = [POLICY]
        self._events, self._cpu_hours = [], {}
        self.publish_policy(cli)

    def publish_policy(self, cli):
        version = len(self._policies) + 1
        cli.run("policy", "set", "web", "--share", 60 + version)
        self._policies.append(POLICY.replace("share = 60", f"share = {60 + version}"))

        def versions():
            return [(m["versions"] or {}).get("policy") for m in cli.json("status")["members"]]

        eventually(lambda: versions() == [version] * len(LOCATIONS))

    def check(self, cli):
        history = sorted(cli.json("policy", "history")["policies"], key=lambda p: p["version"])
        assert [policy["text"] for policy in history] == self._policies
        assert history[-1]["in_force"]
        assert cli.json("mode") == self._modes
        eventually(lambda: cli.json("locate", self._block_file) == self._blocks)

        events = cli.json("events")["events"]
        assert [event for event in self._events if event not in events] == []
        self._events = events

        usage = eventually(lambda: len((u := cli.json("usage", "--by=node"))["rows"]) == 3 and u)
        assert (usage["unreached"], usage["warnings"]) == ([], [])
        # An agent that had lost its history would report a gap from the beginning to its restart.
        assert [g for g in usage["gaps"] if g["since"] < self._began_at < g["until"]] == []
        cpu_hours = {row["name"]: row["cpu_hours"] for row in usage["rows"]}
        assert all(cpu_hours[name] >= before for name, before in self._cpu_hours.items())
        self._cpu_hours = cpu_hours


class LongJob:
    """A job that spans the upgrade, with a task running on each node and as many tasks waiting.

    So the old release's runners both finish tasks and start new ones under upgraded agents.
    """

    TASKS = 2 * len(LOCATIONS)
    SCRIPT = """
        echo "$RACKBANK_TASK $RACKBANK_NODE $$" >>starts
        count=0
        until [ -e finish ]; do echo $((count += 1)); sleep 0.2; done
        echo "counted $count"
        echo "$count" >"$RACKBANK_OUTPUT"
    """

    def __init__(self, cli, folder):
        self._folder = folder
        folder.mkdir()
        (folder / "starts").touch()
        flags = [f"--tasks={self.TASKS}", f"--parallel={len(LOCATIONS)}", "--cpus=0.26"]
        flags += ["--memory=64M", f"--chdir={folder}", f"--output={folder / 'output'}"]
        self._id = cli.run("submit", "--class=batch", *flags, "sh", "-c", self.SCRIPT).strip()
        eventually(lambda: len(self._starts()) == len(LOCATIONS))
        self._first_starts = self._starts()
        assert {node for _, node, _ in self._first_starts} == set(LOCATIONS)

    def _starts(self):
        return [line.split() for line in (self._folder / "starts").read_text().splitlines()]

    def check_running(self, cli):
        assert self._starts() == self._first_starts
        assert all(is_running(int(pid)) for _, _, pid in self._first_starts)
        eventually(lambda: cli.json("jobs", self._id)["jobs"][0]["running"] == len(LOCATIONS))

    def finish(self, cli):
        """Lets the tasks end, and checks that each ran once and that no line of output is lost."""
        (self._folder / "finish").touch()
        cli.run("wait", self._id, "--timeout=60")
        tasks = list(range(self.TASKS))
        assert sorted(int(task) for task, _, _ in self._starts()) == tasks
        log = [json.loads(line) for line in cli.run("logs", self._id, "--json").splitlines()]
        results = [(e["task"], e["outcome"], e["code"]) for e in log if e["kind"] == "result"]
        assert sorted(results) == [(task, "exited", 0) for task in tasks]
        for task in tasks:
            count = int((self._folder / "output" / str(task)).read_text())
            output = "".join(e["text"] for e in log if (e["kind"], e["task"]) == ("output", task))
            assert output.splitlines() == [*map(str, range(1, count + 1)), f"counted {count}"]


def run_job_on_every_node(cli, folder):
    """Runs a job whose tasks meet on all the nodes, read one cached input and write outputs."""
    folder.mkdir()
    (folder / "input").write_text("data\n")
    script = """
        : >"node-$RACKBANK_NODE"
        until set -- node-*; [ $# = 3 ]; do sleep 0.05; done
        cp "$RACKBANK_INPUT" "$RACKBANK_OUTPUT" && echo "$RACKBANK_NODE"
    """
    flags = ["--tasks=3", "--cpus=0.13", "--memory=64M", "--time-limit=60", f"--chdir={folder}"]
    flags += [f"--input={folder / 'input'}", f"--output={folder / 'output'}"]
    nodes = cli.run("run", "--class=batch", *flags, "sh", "-c", script).split()
    assert sorted(nodes) == sorted(LOCATIONS)
    assert [file.read_text() for file in (folder / "output").iterdir()] == ["data\n"] * 3


class Vm:
    """A VM whose guest counts on its console."""

    def __init__(self, cli, name, node, disk):
        self._name, self._node = name, node
        flags = [f"--disk={disk}", f"--dir={disk.parent / 'vms'}", "--memory=32M", "--cpus=0.02"]
        cli.run("vm", "create", name, "--class=web", f"--node={node}", *flags)
        self._pid, self._count = self._listed(cli)["pid"], 0
        self.check(cli)

    def _listed(self, cli):
        (vm,) = cli.json("vm", "list", self._name)["vms"]
        return vm

    def check(self, cli):
        """Checks that the same QEMU runs, and that its console and metadata server answer."""
        vm = eventually(lambda: (vm := self._listed(cli))["state"] == "running" and vm)
        assert (vm["node"], vm["pid"]) == (self._node, self._pid)

        def counts():
            return counts_in(cli.run("vm", "console", self._name).encode())

        counted = eventually(lambda: len(now := counts()) > self._count and now)
        self._count = len(counted)
        assert counted == list(range(1, self._count + 1))
        assert self._get_metadata("self") == {"name": self._name, "host": self._node}

    def _get_metadata(self, route):
        """Starts the metadata server as QEMU does for a connection. This guest has no TCP stack."""
        qemu = psutil.Process(self._pid)
        command = re.search(r"guestfwd=[^,]*-cmd:([^,\0]*)", "\0".join(qemu.cmdline()))[1]
        guest, server = socket.socketpair()
        with guest:
            with server:
                guest.sendall(f"GET /api/v1/{route} HTTP/1.0\r\n\r\n".encode())
                streams = dict.fromkeys(("stdin", "stdout", "stderr"), server)
                subprocess.run(shlex.split(command), env=qemu.environ(), timeout=60, **streams)
            reply = guest.makefile("rb").read()
        assert reply.startswith(b"HTTP/1.0 200"), reply.decode()
        return json.loads(reply.partition(b"\r\n\r\n")[2])

    def migrate(self, cli, node):
        source_pid = self._pid
        cli.run("vm", "migrate", self._name, f"--to={node}", "--wait=30")
        self._node, self._pid = node, self._listed(cli)["pid"]
        eventually(lambda: not is_running(source_pid))
        self.check(cli)

    def shut_down(self, cli):
        cli.run("vm", "shutdown", self._name)
        vm = self._listed(cli)
        assert (vm["state"], is_running(self._pid)) == ("stopped", False)
        cli.run("vm", "destroy", self._name)
        assert not Path(vm["folder"]).exists()
