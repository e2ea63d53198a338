"""Test loads for a dev cluster: real processes in its classes, and their CPU time."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from rackbank.agents.cgroups.signal_enforcer import cpu_time_s
from rackbank.agents.dev.cluster import DevCluster, FaultInjector, interruptible, uninterruptible
from rackbank.agents.dev.plan import DevPlan
from rackbank.agents.folders import DEFAULT_PERIOD_S, DEV_PLAN
from rackbank.common.errors import BadInput, Failure, quoted

SPIN = ("sh", "-c", "while kill -0 $PPID; do :; done")
"""A command that keeps one CPU busy until its parent exits."""
_SPIN_FOR_EVER = ("sh", "-c", "exec >/dev/null 2>&1; while :; do :; done")
_START_TIMEOUT_S = 60.0
_BEFORE_EXEC: list[list[str]] = [[], ["-m", "rackbank", "exec"]]


class _Load(NamedTuple):
    """One process that was started in a class."""

    service_class: str
    node: str
    child: subprocess.Popen[bytes]
    process: psutil.Process


class DevLoads:
    """Starts processes through `rackbank exec`, measures them, and kills them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._running: list[_Load] = []

    def start(self, service_class: str, node: str, command: Sequence[str] = SPIN) -> None:
        enter = [sys.executable, "-m", "rackbank", "exec", f"--cluster={self._folder}"]
        enter += [f"--class={service_class}", f"--node={node}", "--", *command]
        with uninterruptible():
            child = subprocess.Popen(enter, stdin=subprocess.DEVNULL, start_new_session=True)
            self._running.append(_Load(service_class, node, child, psutil.Process(child.pid)))

    def wait_until_running(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        for service_class, _, child, process in self._running:
            while child.poll() is None and process.cmdline()[1:4] in _BEFORE_EXEC:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.01)
            if child.poll() is not None or time.monotonic() > deadline:
                raise Failure(f'work in class "{service_class}" didn\'t start; see the error above')

    def all_running(self) -> bool:
        return all(load.child.poll() is None for load in self._running)

    def used_s(self, node: str | None = None) -> dict[str, float]:
        """Each class's CPU time so far, on one node or on all."""
        used: dict[str, float] = {}
        for name, load_node, _, process in self._running:
            if node in (None, load_node):
                used[name] = used.get(name, 0) + cpu_time_s(process)
        return used

    def stop(self) -> None:
        with uninterruptible():
            for load in self._running:
                load.child.kill()
            for load in self._running:
                load.child.wait()
            self._running.clear()


def keep_busy(cluster: DevCluster, service_class: str, target: str) -> list[str]:
    """Leaves a busy process on each of the target's running nodes, and returns their names."""
    members = map(cluster.member, FaultInjector(cluster).running(target))
    if not (nodes := [each.name for each in members if not each.manager_only]):
        raise BadInput(f"{quoted(target)} is manager-only; name a node")
    loads = DevLoads(cluster.folder)
    with interruptible():
        try:
            for node in nodes:  # In turn, so that a refusal is printed once.
                loads.start(service_class, node, _SPIN_FOR_EVER)
                loads.wait_until_running()
        except BaseException:
            loads.stop()
            raise
    return nodes


@contextlib.contextmanager
def scratch_cluster(
    plan: DevPlan, policy_text: str, period_s: float = DEFAULT_PERIOD_S
) -> Iterator[tuple[DevCluster, DevLoads]]:
    """A dev cluster that leaves no process, cgroup or file behind, however the block ends."""
    with interruptible():
        scratch = tempfile.TemporaryDirectory(prefix="rackbank-")
        dev = DevCluster(Path(scratch.name))
        loads = DevLoads(dev.folder)
        try:
            dev.up(plan, policy_text, period_s)
            yield dev, loads
        finally:
            with uninterruptible(), scratch:
                loads.stop()
                if (dev.folder / DEV_PLAN).exists():
                    dev.down()
