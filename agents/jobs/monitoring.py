"""Monitors this node for the scheduler: its load, which sets its prices, and its health."""

import contextlib
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from subprocess import DEVNULL
from typing import NamedTuple

import psutil
import trio

from rackbank.agents.jobs.staging import StagingDriver
from rackbank.scheduling.events import HealthChecked, Utilization, UtilizationMeasured
from rackbank.scheduling.staging.prices import MEASURE_S, TransferThrottle, contended_utilization

IDLE_MEASURE_S = 2.0
"""The time between measurements while no file is being transferred."""
_RUNNABLE_PER_CPU_MAX = 2.0
"""The CPUs count as full at this many runnable threads each. A fully used CPU has about one."""
_FRAMING_FACTOR = 1.1
"""A byte of a transfer takes at most this many bytes on the network or on a disk."""

CHECK_S = 5.0
CHECK_TIMEOUT_S = 30.0
FREE_BYTES_MIN = 64 << 20
_SHOWN_BYTES_MAX = 200
_Handler = Callable[[UtilizationMeasured | HealthChecked], None]


class _Counter(NamedTuple):
    """The running totals of one disk, or of one direction of the network interface."""

    busy_s: float
    moved_bytes: int


class LoadMonitor:
    """Measures how full the CPUs, the memory, the busiest disk and the network interface are."""

    def __init__(self, host: str, staging: StagingDriver) -> None:
        self._staging = staging
        self._nic, self._nic_rate = _interface_of(host)
        self._measured_at, self._background_bytes = time.monotonic(), 0
        self._counters: dict[tuple[str, str], _Counter] = {}

    async def run(self, throttle: TransferThrottle, handle: _Handler) -> None:
        while True:
            await trio.sleep(MEASURE_S)
            if throttle.is_quiet:
                self._staging.has_work = trio.Event()
                with trio.move_on_after(IDLE_MEASURE_S - MEASURE_S):
                    await self._staging.has_work.wait()
            with contextlib.suppress(OSError, psutil.Error, NotImplementedError):
                handle(UtilizationMeasured(self._measure()))

    def _measure(self) -> Utilization:
        earlier, self._counters = self._counters, self._count()
        then, self._measured_at = self._measured_at, time.monotonic()
        before, self._background_bytes = self._background_bytes, self._staging.background_bytes
        busiest = {"disk": 0.0, "network": 0.0}
        for key, now in self._counters.items():
            last = earlier.get(key, now)
            usage = (now.busy_s - last.busy_s) / (self._measured_at - then)
            background = _FRAMING_FACTOR * (self._background_bytes - before)
            moved_bytes = max(0, now.moved_bytes - last.moved_bytes)
            usage = contended_utilization(usage, moved_bytes, background)
            busiest[key[0]] = max(busiest[key[0]], usage)
        memory = psutil.virtual_memory()
        cpu = _runnable() / (_RUNNABLE_PER_CPU_MAX * (os.cpu_count() or 1))
        return Utilization(cpu, 1 - memory.available / memory.total, **busiest)

    def _count(self) -> dict[tuple[str, str], _Counter]:
        counters = {
            ("disk", name): _Counter(
                getattr(disk, "busy_time", 0) / 1000, disk.read_bytes + disk.write_bytes
            )
            for name, disk in psutil.disk_io_counters(perdisk=True, nowrap=False).items()
        }
        if self._nic_rate and (nic := psutil.net_io_counters(pernic=True).get(self._nic)):
            for direction, moved in (("in", nic.bytes_recv), ("out", nic.bytes_sent)):
                counters["network", direction] = _Counter(moved / self._nic_rate, moved)
        return counters


def _interface_of(host: str) -> tuple[str, float]:
    """The name and bytes per second of the address's interface. A virtual one may report 0."""
    with contextlib.suppress(OSError, KeyError):
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == host for each in addresses):
                return name, psutil.net_if_stats()[name].speed * 1e6 / 8
    return "", 0.0


def _runnable() -> float:
    """The runnable threads, apart from the agent. The load average would lag by a minute."""
    try:
        return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1
    except OSError:
        return os.getloadavg()[0]


async def run_health_checks(state: Path, program: Path | None, handle: _Handler) -> None:
    """Reports regularly why the node is unfit for new work, or "" if it is fit."""
    while True:
        problem = _disk_problem(state) or (await _run_check_program(program) if program else "")
        handle(HealthChecked(problem))
        await trio.sleep(CHECK_S)


def _disk_problem(state: Path) -> str:
    try:
        return "its disk is nearly full" if shutil.disk_usage(state).free < FREE_BYTES_MIN else ""
    except OSError as error:
        return f"its state folder can't be read: {error.strerror}"


async def _run_check_program(program: Path) -> str:
    try:
        with tempfile.TemporaryFile() as output:
            process = await trio.lowlevel.open_process(
                [program], stdin=DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
            try:
                with trio.move_on_after(CHECK_TIMEOUT_S):
                    await process.wait()
            finally:
                if (code := process.poll()) is None:
                    with contextlib.suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
            printed = os.pread(output.fileno(), _SHOWN_BYTES_MAX, 0).decode(errors="replace")
    except OSError as error:
        return f"its health check couldn't run: {error.strerror}"
    if code is None:
        return f"its health check took over {CHECK_TIMEOUT_S:g} s"
    line = printed.strip().partition("\n")[0] or f"it exited with {code}"
    return f"its health check failed: {line}" if code else ""
