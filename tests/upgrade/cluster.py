"""A cluster of real agents in which each node has its own installation of rackbank.

Everything here goes through the command line, so that it works with any release.
"""

import compileall
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sysconfig
import venv
from pathlib import Path

from rackbank.clients import Failure
from tests.real import cgroups_of, eventually

CHECKOUT = Path(__file__).parents[2]
LOCATIONS = {"n1": "/r1", "n2": "/r1", "n3": "/r2"}


def build_package(source, target):
    """Copies a source tree's package as pip would install it, and returns the copy."""
    # The subpackages of src/rackbank are links, which this follows.
    shutil.copytree(source / "src/rackbank", target, ignore=shutil.ignore_patterns("__pycache__"))
    assert compileall.compile_dir(target, quiet=1)
    return target


def export_commit(commit, target):
    archive = subprocess.run(["git", "-C", CHECKOUT, "archive", commit], capture_output=True)
    assert not archive.returncode, f"commit {commit} is needed; run `git fetch --unshallow`"
    target.mkdir()
    subprocess.run(["tar", "-xC", target], input=archive.stdout, check=True)
    return target


class Installation:
    """A virtual environment with one version of rackbank, and the test run's other packages."""

    def __init__(self, path, package, cluster_folder):
        venv.create(path, symlinks=True)
        self.command = [path / "bin/python", "-P", "-m", "rackbank"]
        self.environment = os.environ | {"RACKBANK_CLUSTER": str(cluster_folder)}
        (self._site_packages,) = path.glob("lib/python*/site-packages")
        # The .pth files in that folder aren't read, so the editable checkout stays out of reach.
        (self._site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        self.install(package)

    def install(self, package):
        """Replaces the files in place, as `pip install --upgrade` does. Old modules vanish."""
        shutil.rmtree(self._site_packages / "rackbank", ignore_errors=True)
        shutil.copytree(package, self._site_packages / "rackbank")
        self.package = package

    def run(self, *arguments):
        """Runs a command, and returns its output."""
        return self._run(arguments).stdout

    def warnings(self, *arguments):
        return self._run(arguments).stderr

    def _run(self, arguments):
        done = subprocess.run(
            [*self.command, *map(str, arguments)],
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert "Traceback" not in done.stderr, done.stderr
        if done.returncode == 1:
            raise Failure(done.stderr)  # `eventually` tries again.
        assert done.returncode == 0, done.stderr
        return done

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json"))


class Node:
    """One agent, with its installation, state folder and log."""

    def __init__(self, name, address, path, package, cluster_folder):
        self.name, self.log = name, path / "agent.log"
        self.installation = Installation(path / "venv", package, cluster_folder)
        self._flags = [f"--name={name}", f"--location={LOCATIONS[name]}", f"--address={address}"]
        self._flags += [f"--state={path / 'state'}", "--no-adopt", "--cpus=0.5", "--memory=2G"]
        self.process = None

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*self.installation.command, "agent", *self._flags],
                env=self.installation.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                start_new_session=True,
            )

    def upgrade(self, package):
        """Replaces the files beneath the running agent and its work, and restarts the agent."""
        self.installation.install(package)
        self.stop()
        self.start()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0


class MixedCluster:
    """Three nodes that start on the package `old`, and a command line of each version.

    Commands reach n1's agent, since a command asks the first local member that is in the tree.
    """

    def __init__(self, path, old, new, policy_file):
        folder = path / "cluster"
        self.old_cli = Installation(path / "old-cli", old, folder)
        self.new_cli = Installation(path / "new-cli", new, folder)
        subnet = f"127.{random.randrange(1, 255)}.{random.randrange(256)}"
        addresses = {name: f"{subnet}.{number}" for number, name in enumerate(LOCATIONS, 1)}
        seeds = [f"--seed={address}" for address in addresses.values()]
        self.id = self.old_cli.json("init", f"--policy={policy_file}", *seeds)["id"]
        self.nodes = {n: Node(n, addresses[n], path / n, old, folder) for n in LOCATIONS}

    def __enter__(self):
        for node in self.nodes.values():
            node.start()
        return self

    def __exit__(self, *_):
        for node in self.nodes.values():
            node.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                node.process.wait(10)
            node.process.kill()
            node.process.wait()
            print(f"--- {node.name}\n{node.log.read_text()}")
        eventually(self._remove_cgroups)

    def _remove_cgroups(self):
        """Kills the work that the agents have left running. Returns whether all is gone."""
        for home in cgroups_of(self.id):
            for folder, _, _ in os.walk(home, topdown=False):
                with contextlib.suppress(OSError):
                    for pid in Path(folder, "cgroup.procs").read_text().split():
                        os.kill(int(pid), signal.SIGKILL)
                    Path(folder).rmdir()
        return not cgroups_of(self.id)
