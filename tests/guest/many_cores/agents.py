"""A cluster of real agents in the guest, at shares of 60/30/10."""

import contextlib
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from rackbank.agents.cluster_folder import create_cluster_folder
from rackbank.clients import Cluster, Failure
from tests.guest.system import POLICY, RACKBANK, eventually

POLICY_TEXT = "".join(f"[classes.{name}]\nshare = {share}\n" for name, share in POLICY.items())
PORT = 7440


class Agents:
    """`flags` has each node's flags, by its name. `prefix` is a command to start agents through."""

    def __init__(self, cleanup, period_s, flags, prefix):
        self.flags, self.prefix = flags, prefix
        self._folder = Path(tempfile.mkdtemp())
        create_cluster_folder(self._folder / "cluster", POLICY_TEXT, ["127.0.0.1"], period_s, PORT)
        self.cluster = Cluster(self._folder / "cluster")
        self.children = [self._start(cleanup, *each) for each in enumerate(flags, PORT)]

    def wait_until_ready(self):
        eventually(self._all_report, seconds=300)

    def start_work(self, cleanup, service_class, node, threads):
        """As `rackbank exec` does, without the seconds that a new Python takes to start."""
        return threads.start(cleanup, before_exec=partial(self.cluster.enter, service_class, node))

    def logs(self):
        paths = sorted(self._folder.glob("*.log"))
        return [f"{p.stem}: {line}" for p in paths for line in p.read_text().splitlines()[-15:]]

    def _start(self, cleanup, port, node):
        command = [*self.prefix, *RACKBANK, "agent", f"--cluster={self.cluster.folder}"]
        command += [f"--name={node}", f"--port={port}", f"--state={self._folder / node}"]
        with (self._folder / f"{node}.log").open("w") as log:
            child = subprocess.Popen([*command, *self.flags[node]], stdout=log, stderr=log)
        cleanup.enter_context(child)
        cleanup.callback(child.terminate)
        return child

    def _all_report(self):
        assert all(child.poll() is None for child in self.children), "an agent has stopped"
        with contextlib.suppress(Failure):
            rows = self.cluster.breakdown("node")["rows"]
            return sum(row["capacity"] > 0 for row in rows) == len(self.flags)
        return False
