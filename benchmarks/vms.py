"""A VM's creation and its migration, through rackbank and with bare QEMU, in turns.

    python -m benchmarks.vms [ROUNDS]     # as root, with QEMU

Both run the same command line, with the tiny Linux of the tests, on one CPU for each monitor.
Creation ends when the guest has been let run. Downtime is from the source's STOP event to the
target's RESUME, as QEMU stamps them; through rackbank, a second monitor socket receives those.
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import print_header, print_row
from rackbank.agents.vms.inside import DISK, disks, launcher
from rackbank.agents.vms.monitor import BANDWIDTH, DOWNTIME_MS
from rackbank.clients import VirtualMachines
from tests.real import eventually, rackbank
from tests.vms.guests import counts_on, write_counter

LINUX = Path(__file__).parent.parent / "tests/vms/linux"
MEMORY, APPEND, BOOT_S = 128 << 20, "console=ttyS0 quiet", 120


class QmpConnection:
    """A blocking QMP client, which keeps the events that it receives."""

    def __init__(self, path):
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(str(path))
        self._lines, self._events = self._socket.makefile("r"), []
        self.execute("qmp_capabilities")

    def execute(self, command, **arguments):
        self._socket.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
        while "return" not in (message := json.loads(self._lines.readline())):
            assert "error" not in message, message
            self._events.append(message)

    def time_of(self, event):
        while not (found := [each for each in self._events if each.get("event") == event]):
            self._events.append(json.loads(self._lines.readline()))
        return found[-1]["timestamp"]["seconds"] + found[-1]["timestamp"]["microseconds"] / 1e6


class BareVm:
    """A VM that is run directly, with the QEMU command line that rackbank uses."""

    def __init__(self, folder, disk, linux, cleanup):
        self._folder, self._cleanup = Path(tempfile.mkdtemp(dir=folder)), cleanup
        vm_spec = {"name": "bare", "cores": 1, "memory": MEMORY, "append": APPEND}
        self._vm, self._disk = {"id": "0123456789", "design": vm_spec | linux}, str(disk)

    def create(self):
        disks.create_overlay(self._folder / DISK, self._disk, disks.inspect_base(self._disk))
        for name in ("kernel", "initrd"):
            (self._folder / name).symlink_to(self._vm["design"][name])
        self._qmp, self._console = self._launch("create")
        self._qmp.execute("cont")

    def await_boot(self):
        eventually(lambda: b"0003" in self._console.recv(1 << 16, socket.MSG_PEEK), BOOT_S)

    def migrate(self):
        """Straight over TCP, to a target that runs as soon as it can."""
        source, (target, _) = self._qmp, self._launch("migrate")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            uri = f"tcp:127.0.0.1:{probe.getsockname()[1]}"
        target.execute("migrate-incoming", uri=uri)
        limits = {"max-bandwidth": BANDWIDTH, "downtime-limit": DOWNTIME_MS}
        source.execute("migrate-set-parameters", **limits)
        source.execute("migrate", uri=uri)
        return target.time_of("RESUME") - source.time_of("STOP")

    def _launch(self, mode):
        spec = {"vm": self._vm, "folder": self._folder, "mode": mode}
        path, (ours, theirs) = self._folder / mode, socket.socketpair()
        with socket.create_server(str(path), family=socket.AF_UNIX) as listener, theirs:
            passed = listener.fileno(), theirs.fileno()
            link = [self._cleanup.enter_context(end).fileno() for end in launcher.filtered_link()]
            command = [
                launcher.QEMU,
                *launcher.qemu_arguments(spec, launcher.host_traits({}), *passed),
                *launcher.network_arguments([], *link),
            ]
            if mode == "migrate":
                command.remove("-S")
            process = subprocess.Popen(command, pass_fds=[*passed, *link])
            self._cleanup.enter_context(process)
        os.sched_setaffinity(process.pid, {(mode == "migrate") % os.cpu_count()})
        self._cleanup.callback(process.kill)
        return QmpConnection(path), self._cleanup.enter_context(ours)


def timed(action):
    started_at = time.perf_counter()
    result = action()
    return time.perf_counter() - started_at, result


def bare_round(folder, disk, linux):
    with contextlib.ExitStack() as cleanup:
        vm = BareVm(folder, disk, linux, cleanup)
        creation_s, _ = timed(vm.create)
        vm.await_boot()
        return creation_s, *timed(vm.migrate)


def listening_qemu(folder):
    """A QEMU for the agents' PATH, which also has a socket for this program to receive events."""
    (folder / "bin").mkdir()
    (program := folder / "bin" / launcher.QEMU).write_text(
        f'#!/bin/sh\nexec {launcher.find_qemu()} "$@" '
        f"-qmp unix:{folder}/$RACKBANK_NODE.qmp,server=on,wait=off\n"
    )
    program.chmod(0o755)
    return os.environ | {"PATH": f"{folder}/bin:{os.environ['PATH']}"}


def our_round(folder, disk, linux):
    def connect_to_target():
        while not (folder / "r2n1.qmp").exists():
            time.sleep(0.002)
        time.sleep(0.01)
        return QmpConnection(folder / "r2n1.qmp")

    vms, keywords = VirtualMachines(), {"node": "r1n1", "memory": MEMORY, "append": APPEND}
    creation_s, _ = timed(lambda: vms.create("a", "web", disk, **keywords, **linux))
    counts_on("a", BOOT_S)
    source = QmpConnection(folder / "r1n1.qmp")
    with ThreadPoolExecutor(1) as pool:
        target = pool.submit(connect_to_target)
        migration_s, _ = timed(lambda: vms.migrate("a", "r2n1"))
    downtime_s = target.result().time_of("RESUME") - source.time_of("STOP")
    counts_on("a")
    vms.destroy("a")
    flags = [f"--{key}={value}" for key, value in (linux | keywords).items()]
    command_s, _ = timed(
        lambda: rackbank("vm", "create", "a", "--class=web", "--disk", disk, *flags)
    )
    vms.destroy("a")
    return creation_s, migration_s, downtime_s, command_s


def main(rounds):
    guest = subprocess.check_output([LINUX], text=True).strip()
    linux = {"kernel": f"{guest}/kernel", "initrd": f"{guest}/initrd"}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as cleanup:
        folder, bare, ours = Path(scratch), [], []
        disk, os.environ["RACKBANK_CLUSTER"] = write_counter(folder / "disk"), f"{folder}/dev"
        cleanup.callback(rackbank, "dev", "down")
        flags = "--racks=2", "--nodes=1", "--cpus=1"
        rackbank("dev", "up", *flags, env=listening_qemu(folder))
        for _ in range(rounds):
            bare.append(bare_round(folder, disk, linux))
            ours.append(our_round(folder, disk, linux))
    print_header("median (worst)", "bare QEMU", "rackbank", "added")
    rows = ["creation", "migration, in all", "downtime", "creation, with the command's start-up"]
    for index, row in enumerate(rows):
        both = [each[index % 3] for each in bare], [each[index] for each in ours]
        cells = (f"{1000 * statistics.median(e):.0f} ms ({1000 * max(e):.0f})" for e in both)
        added_ms = 1000 * (statistics.median(both[1]) - statistics.median(both[0]))
        print_row(row, *cells, f"{added_ms:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rounds", nargs="?", type=int, default=9)
    main(parser.parse_args().rounds)
