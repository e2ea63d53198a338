"""The guest's CPUs, and the threads that keep them busy."""

import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from tests.guest.system import CGROUPS, run

FILES = Path("/share/files")
LOAD = "/usr/local/bin/load"
CPUS = Path("/sys/devices/system/cpu")


@dataclass(frozen=True)
class Threads:
    """The arguments of load.c."""

    count: int
    pattern: str = "busy"
    work_ms: int = 0
    cycle_ms: int = 0

    @property
    def demand(self):
        return self.count * (self.work_ms / self.cycle_ms if self.cycle_ms else 1)

    def start(self, cleanup, prefix=(), before_exec=None):
        times_us = [1000 * self.work_ms, 1000 * self.cycle_ms] if self.cycle_ms else []
        command = [*prefix, LOAD, self.pattern, *map(str, [self.count, *times_us])]
        child = subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=before_exec)
        cleanup.enter_context(child)
        cleanup.callback(child.kill)
        assert child.stdout.readline(), f"{command} didn't start"
        return child.pid


def prepare():
    """Returns the number of CPUs, all of which are then on line."""
    run("insmod", FILES / "halt.ko")
    Path("/dev/halt").chmod(0o444)
    run("cp", FILES / "load", LOAD)
    cpus = len(list(CPUS.glob("cpu[0-9]*")))
    set_online(range(1, cpus), True)
    os.sched_setaffinity(0, range(cpus))
    return cpus


def running_kernel():
    """The name that `run` has for this kernel, going by what it does."""
    if not list(CGROUPS.glob("cgroup.controllers")) + list(CGROUPS.glob("unified/*")):
        return "v1"
    return "v2" if Path("/proc/pressure/cpu").exists() else "no-pressure"


def set_online(cpu_ids, is_online):
    for cpu in cpu_ids:
        (CPUS / f"cpu{cpu}/online").write_text(str(int(is_online)))


class UsageMeter:
    """The CPUs that processes have used since it was made. It reads their CPU clocks, which are
    the same under every kernel, and are not the counters that the agent reads."""

    def __init__(self, pids):
        self._started_at = time.monotonic()
        self._before = {pid: self._used_s(pid) for pid in pids}

    def cpus(self):
        used_s = {pid: self._used_s(pid) - before for pid, before in self._before.items()}
        elapsed_s = time.monotonic() - self._started_at
        return {pid: each / elapsed_s for pid, each in used_s.items()}

    @staticmethod
    def _used_s(pid):
        return time.clock_gettime(~pid << 3 | 2)  # Python lacks clock_getcpuclockid(3).
