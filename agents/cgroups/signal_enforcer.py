"""An enforcer without cgroups, for `dev` and `demo`: it sends SIGSTOP and SIGCONT.

Signals are coarser than weights, and processes can notice them, so a deployed agent never uses
this. It signals only processes that asked to join a class, and their descendants.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import psutil
import trio
from pydantic import PositiveInt, TypeAdapter

from rackbank.agents.cgroups.counters import CgroupCounter, CpuCounters
from rackbank.agents.cgroups.enforcer import WorkRecord
from rackbank.agents.cgroups.meters import CAPACITY_FRACTION_MIN, CounterRate, idle_s
from rackbank.agents.cgroups.resumer import Resumer
from rackbank.banking.measure import CpuRates, Measurement, NodeUse, reading_of, wanted_cpus
from rackbank.banking.stride import StrideScheduler, TimeSlice
from rackbank.banking.weights import Controls

SLICE_S = 0.01
"""A shorter slice follows the weights more closely, and costs the agent more CPU."""


def cpu_time_s(process: psutil.Process) -> float:
    """The CPU time of all of a process's threads. Raises `psutil.Error` if it has exited."""
    if sys.platform == "linux":
        # What clock_getcpuclockid(3) gives: nanoseconds, where /proc has only hundredths.
        with contextlib.suppress(OSError):
            return time.clock_gettime((~process.pid << 3) | 2)
    times = process.cpu_times()
    return times.user + times.system


def cpu_time_with_children_s(process: psutil.Process) -> float:
    """Adds the time of reaped children, which may be too brief ever to be seen."""
    times = process.cpu_times()
    return cpu_time_s(process) + times.children_user + times.children_system


def descendants(processes: Iterable[psutil.Process]) -> dict[psutil.Process, psutil.Process]:
    """Maps each descendant of these processes to its ancestor among them."""
    roots = {process.pid: process for process in processes}
    children: dict[int, list[psutil.Process]] = {}
    for process in psutil.process_iter(["ppid"]) if roots else ():
        children.setdefault(process.info["ppid"], []).append(process)
    found = {}
    for root in roots.values():
        pending = [root]
        while pending:
            for child in children.get(pending.pop().pid, ()):
                if child.pid not in roots and child.pid != os.getpid() and child not in found:
                    found[child] = root
                    pending.append(child)
    return found


def recorded_processes(record: WorkRecord) -> list[tuple[str, psutil.Process]]:
    """The processes that an earlier agent recorded and that still run, with their classes."""
    found, adapter = [], TypeAdapter(list[tuple[str, PositiveInt, float]])
    try:
        rows = adapter.validate_python(record["processes"])
    except (KeyError, ValueError):
        return []
    for name, pid, created_at in rows:
        with contextlib.suppress(psutil.Error):
            if abs((process := psutil.Process(pid)).create_time() - created_at) < 2:
                found.append((name, process))
    return found


@dataclass
class _ClassProcesses:
    """The processes of one class, each with its CPU time at the last count."""

    counted_s: dict[psutil.Process, float] = field(default_factory=dict)
    stopped: bool = False
    wanted_cpus: int = 0
    """How many CPUs the class could have used when it last ran."""
    carried_s: float = 0.0
    """Cancels exited processes' counted time, which later shows up again in their parents'."""
    used_s: float = 0.0
    total_s: float = 0.0
    waited_s: float = 0.0
    throttled_s: float = 0.0
    queued_s: float = 0.0
    """Like `waited_s`, summed over the CPUs that the class wanted, less the node's pauses."""

    def count_usage_s(self) -> float:
        """The CPU time used since the last count. Processes that have gone are dropped."""
        gained_s, runnable = 0.0, 0
        for process, before in list(self.counted_s.items()):
            try:
                with process.oneshot():
                    self.counted_s[process] = after = cpu_time_with_children_s(process)
                    runnable += process.status() == psutil.STATUS_RUNNING
            except psutil.Error:
                del self.counted_s[process]
                after = 0.0
            gained_s += after - before
        used_s = max(0.0, gained_s + self.carried_s)
        self.carried_s = min(0.0, gained_s)
        if not (self.stopped and self.counted_s):
            # The status is only the first thread's; the time shows the others, and children.
            self.wanted_cpus = max(runnable, int(used_s / SLICE_S + 0.25))
        self.used_s += used_s
        self.total_s += used_s
        return used_s

    def add(self, process: psutil.Process, *, is_new: bool = False) -> None:
        """All of a new process's time is counted, since it started in the class."""
        with contextlib.suppress(psutil.Error):
            self.counted_s[process] = 0.0 if is_new else cpu_time_with_children_s(process)
            self._signal(process)

    def set_stopped(self, stopped: bool) -> None:
        if stopped != self.stopped:
            self.stopped = stopped
            for process in self.counted_s:
                with contextlib.suppress(psutil.Error):
                    self._signal(process)

    def _signal(self, process: psutil.Process) -> None:
        # psutil checks first that the pid is still the same process.
        process.send_signal(signal.SIGSTOP if self.stopped else signal.SIGCONT)


class SignalEnforcer:
    """An `Enforcer` that stops and continues each class in time slices, by stride scheduling."""

    def __init__(
        self,
        cpus: float,
        pinned: frozenset[int] | None,
        earlier: WorkRecord,
        save_record: Callable[[WorkRecord], None],
    ) -> None:
        self.cpus, self._pinned, self._save_record = cpus, pinned, save_record
        self._scheduler = StrideScheduler(cpus)
        self._idle = CounterRate(lambda: idle_s(pinned)) if pinned else None
        self._groups: dict[str, _ClassProcesses] = {}
        self._slice = TimeSlice()
        self._paused_s = 0.0
        self._measured_at = time.monotonic()
        self._has_work = trio.Event()
        self._recorded: WorkRecord = {}
        self._resumer = Resumer()
        self._source = f"signals-{os.urandom(4).hex()}"
        """The key in `counters`. It is random, since the next agent's counts start from zero."""
        for name, process in recorded_processes(earlier):
            self.prepare(name)
            self._groups[name].add(process)
        self._resumer.watch(self._pids())
        self._record()

    def measure(self) -> Measurement:
        now = time.monotonic()
        elapsed_s, self._measured_at = max(now - self._measured_at, 1e-3), now
        owners = {process: group for group in self._groups.values() for process in group.counted_s}
        found = descendants(owners)
        self._resumer.watch(process.pid for process in (*owners, *found))
        for process, ancestor in found.items():
            owners[ancestor].add(process, is_new=True)
        self._record()
        readings, paused, self._paused_s = {}, self._paused_s / elapsed_s, 0.0
        used = sum(group.used_s for group in self._groups.values()) / elapsed_s
        capacity = self._capacity(used, elapsed_s)
        for name, group in self._groups.items():
            totals_s = group.used_s, group.waited_s, group.throttled_s, group.queued_s
            usage, waiting, throttled, queued = (seconds / elapsed_s for seconds in totals_s)
            demand = min(wanted_cpus(usage, waiting, paused), usage + queued)
            rates = CpuRates(usage, demand, usage + queued, max(0.0, waiting - paused), throttled)
            readings[name] = reading_of(rates, NodeUse(capacity, used))
            group.used_s = group.waited_s = group.throttled_s = group.queued_s = 0.0
        return Measurement(capacity, readings, cpus=self.cpus)

    def classes_by_pid(self) -> dict[int, tuple[str, bool]]:
        groups = self._groups.copy().items()
        return {each.pid: (name, True) for name, group in groups for each in group.counted_s.copy()}

    def counters(self) -> dict[str, CpuCounters]:
        totals = [CgroupCounter(name, group.total_s) for name, group in self._groups.items()]
        return {self._source: CpuCounters(dict(enumerate(totals, start=1)), len(totals))}

    def enforce(self, controls: Controls | None) -> None:
        self._scheduler.controls = controls or Controls(dict.fromkeys(self._groups, 1.0), {})

    def prepare(self, name: str) -> None:
        self._groups.setdefault(name, _ClassProcesses())

    async def add(self, name: str, pid: int) -> None:
        try:
            process = psutil.Process(pid)
        except psutil.Error:
            raise ProcessLookupError("the process has gone") from None
        os.kill(pid, 0)  # Raises unless this agent may signal it.
        if self._pinned:
            os.sched_setaffinity(pid, self._pinned)
        for group in self._groups.values():
            group.counted_s.pop(process, None)
        self._resumer.watch([pid, *self._pids()])
        self._groups[name].add(process)
        self._record()
        self._has_work.set()

    async def run(self) -> None:
        while True:
            began_at = time.monotonic()
            while any(group.counted_s for group in self._groups.values()):
                await trio.sleep(SLICE_S)
                elapsed_s, began_at = time.monotonic() - began_at, time.monotonic()
                self._run_slice(elapsed_s)
            self._has_work = trio.Event()
            await self._has_work.wait()
            self._slice = TimeSlice()
            self._run_slice(time.monotonic() - began_at)  # Quotas refill while nothing runs.

    def close(self) -> None:
        for group in self._groups.values():
            group.set_stopped(False)
        self._resumer.close()

    def _capacity(self, used: float, elapsed_s: float) -> float:
        """The node's CPUs, less what other programs kept from work that was free to run."""
        spare = self.cpus
        with contextlib.suppress(OSError):
            spare = self._idle.over(elapsed_s) if self._idle else spare
        if not any(each.wanted_cpus and not each.throttled_s for each in self._groups.values()):
            return self.cpus
        return max(CAPACITY_FRACTION_MIN * self.cpus, min(self.cpus, used + spare))

    def _pids(self) -> list[int]:
        return [process.pid for group in self._groups.values() for process in group.counted_s]

    def _run_slice(self, elapsed_s: float) -> None:
        self._paused_s += elapsed_s * self._slice.node_paused
        for name, group in self._groups.items():
            if group.stopped and group.wanted_cpus:
                group.waited_s += elapsed_s
                group.queued_s += elapsed_s * group.wanted_cpus * (not self._slice.node_paused)
                group.throttled_s += elapsed_s * (name in self._slice.throttled)
        used_s = {name: group.count_usage_s() for name, group in self._groups.items()}
        wanted = {name: group.wanted_cpus for name, group in self._groups.items()}
        self._slice = self._scheduler.next_slice(elapsed_s, used_s, wanted)
        for name, group in self._groups.items():
            group.set_stopped(name in self._slice.stopped)

    def _record(self) -> None:
        # The start time tells a process from a later process with the same pid.
        rows = [[n, p.pid, p.create_time()] for n, g in self._groups.items() for p in g.counted_s]
        record: WorkRecord = {"enforcer": "signals", "processes": rows}
        if record != self._recorded:
            self._recorded = record
            self._save_record(record)
