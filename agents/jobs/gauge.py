"""Measures how full this machine's CPUs, memory, disks and network port are, for its prices."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
import trio

from rackbank.agents.jobs.staging.driver import StagingDriver
from rackbank.scheduling.events import Measured
from rackbank.scheduling.prices import MEASURE_S, Usage, contended
from rackbank.scheduling.staging.traffic import Traffic

RESTFUL_S = 2.0
"""Between measurements, while nothing is being moved."""
_FULL_QUEUE = 2.0
"""Runnable threads for each CPU. One each is what a busy node should have."""
_FRAMING = 1.1
"""A byte of a transfer takes at most this many on a wire or a disk."""


class _Counter(NamedTuple):
    busy_s: float
    moved: int


class Gauge:
    def __init__(self, host: str, staging: StagingDriver) -> None:
        self._staging = staging
        self._port, self._port_rate = _port_of(host)
        self._at, self._background = time.monotonic(), 0
        self._counters: dict[tuple[str, str], _Counter] = {}

    async def keep_measuring(self, traffic: Traffic, tell: Callable[[Measured], None]) -> None:
        while True:
            await trio.sleep(MEASURE_S)
            if traffic.is_quiet:
                self._staging.has_work = trio.Event()
                with trio.move_on_after(RESTFUL_S - MEASURE_S):
                    await self._staging.has_work.wait()
            with contextlib.suppress(OSError, psutil.Error, NotImplementedError):
                tell(Measured(self._measure()))

    def _measure(self) -> Usage:
        earlier, self._counters = self._counters, self._count()
        then, self._at = self._at, time.monotonic()
        before, self._background = self._background, self._staging.background_bytes
        fullest = {"disk": 0.0, "network": 0.0}
        for key, now in self._counters.items():
            was = earlier.get(key, now)
            usage = (now.busy_s - was.busy_s) / (self._at - then)
            background = _FRAMING * (self._background - before)
            usage = contended(usage, max(0, now.moved - was.moved), background)
            fullest[key[0]] = max(fullest[key[0]], usage)
        memory = psutil.virtual_memory()
        cpu = _runnable() / (_FULL_QUEUE * (os.cpu_count() or 1))
        return Usage(cpu, 1 - memory.available / memory.total, **fullest)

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
