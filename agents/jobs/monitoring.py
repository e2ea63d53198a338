"""Measures how full this machine's CPUs, memory, disks and network port are, for its prices.

Checks whether this node is fit to take new work.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
import trio

from rackbank.agents.jobs.staging import StagingDriver
from rackbank.scheduling.events import HealthChecked, UtilizationMeasured
from rackbank.scheduling.staging.prices import MEASURE_S, Utilization, contended_utilization
from rackbank.scheduling.staging.transfers import TransferThrottle

IDLE_MEASURE_S = 2.0
"""Between measurements, while nothing is being moved."""
_FULL_QUEUE = 2.0
"""Runnable threads for each CPU. One each is what a busy node should have."""
_FRAMING = 1.1
"""A byte of a transfer takes at most this many on a wire or a disk."""

CHECK_S = 5.0
CHECK_TIMEOUT_S = 30.0
FREE_BYTES_MIN = 64 << 20
_SHOWN_BYTES_MAX = 200


class _Counter(NamedTuple):
    busy_s: float
    moved: int


class LoadMonitor:
    def __init__(self, host: str, staging: StagingDriver) -> None:
        self._staging = staging
        self._port, self._port_rate = _port_of(host)
        self._at, self._background = time.monotonic(), 0
        self._counters: dict[tuple[str, str], _Counter] = {}

    async def run(
        self, traffic: TransferThrottle, tell: Callable[[UtilizationMeasured], None]
    ) -> None:
        while True:
            await trio.sleep(MEASURE_S)
            if traffic.is_quiet:
                self._staging.has_work = trio.Event()
                with trio.move_on_after(IDLE_MEASURE_S - MEASURE_S):
                    await self._staging.has_work.wait()
            with contextlib.suppress(OSError, psutil.Error, NotImplementedError):
                tell(UtilizationMeasured(self._measure()))

    def _measure(self) -> Utilization:
        earlier, self._counters = self._counters, self._count()
        then, self._at = self._at, time.monotonic()
        before, self._background = self._background, self._staging.background_bytes
        fullest = {"disk": 0.0, "network": 0.0}
        for key, now in self._counters.items():
            was = earlier.get(key, now)
            usage = (now.busy_s - was.busy_s) / (self._at - then)
            background = _FRAMING * (self._background - before)
            usage = contended_utilization(usage, max(0, now.moved - was.moved), background)
            fullest[key[0]] = max(fullest[key[0]], usage)
        memory = psutil.virtual_memory()
        cpu = _runnable() / (_FULL_QUEUE * (os.cpu_count() or 1))
        return Utilization(cpu, 1 - memory.available / memory.total, **fullest)

    def _count(self) -> dict[tuple[str, str], _Counter]:
        counters = {
            ("disk", name): _Counter(
                getattr(disk, "busy_time", 0) / 1000, disk.read_bytes + disk.write_bytes
            )
            for name, disk in psutil.disk_io_counters(perdisk=True, nowrap=False).items()
        }
        if self._port_rate and (port := psutil.net_io_counters(pernic=True).get(self._port)):
            for way, moved in (("in", port.bytes_recv), ("out", port.bytes_sent)):
                counters["network", way] = _Counter(moved / self._port_rate, moved)
        return counters


def _port_of(host: str) -> tuple[str, float]:
    """Its name, and its bytes a second; 0 where it doesn't say, as a virtual one may not."""
    with contextlib.suppress(OSError, KeyError):
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == host for each in addresses):
                return name, psutil.net_if_stats()[name].speed * 1e6 / 8
    return "", 0.0


def _runnable() -> float:
    """But for the agent itself. The load average would take a minute to follow."""
    try:
        return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1
    except OSError:
        return os.getloadavg()[0]


async def run_health_checks(
    state: Path, program: Path | None, tell: Callable[[HealthChecked], None]
) -> None:
    while True:
        tell(HealthChecked(_disk_fault(state) or (await _fault_of(program) if program else "")))
        await trio.sleep(CHECK_S)


def _disk_fault(state: Path) -> str:
    try:
        return "its disk is nearly full" if shutil.disk_usage(state).free < FREE_BYTES_MIN else ""
    except OSError as error:
        return f"its state folder can't be read: {error.strerror}"


async def _fault_of(program: Path) -> str:
    try:
        with tempfile.TemporaryFile() as output:
            process = await trio.lowlevel.open_process(
                [program],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                with trio.move_on_after(CHECK_TIMEOUT_S):
                    await process.wait()
            finally:
                if (code := process.poll()) is None:
                    with contextlib.suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
            said = os.pread(output.fileno(), _SHOWN_BYTES_MAX, 0).decode(errors="replace")
    except OSError as error:
        return f"its health check couldn't run: {error.strerror}"
    if code is None:
        return f"its health check took over {CHECK_TIMEOUT_S:g} s"
    line = said.strip().partition("\n")[0] or f"it exited with {code}"
    return f"its health check failed: {line}" if code else ""
