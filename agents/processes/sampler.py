"""Measures this node's processes on demand, and sums them by user and class."""

import contextlib
import heapq
import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import trio

from rackbank.agents.cgroups.cgroup import find_cgroup
from rackbank.agents.cgroups.enforcer import Enforcer
from rackbank.agents.daemon.options import AgentOptions
from rackbank.agents.directory import directory
from rackbank.agents.processes import procfs
from rackbank.agents.processes.procfs import HidepidOptions, ProcessStatus, ProcessTimes
from rackbank.common.errors import Failure
from rackbank.hierarchy.queries import users
from rackbank.hierarchy.queries.users import ProcessQuery, ProcessUse, UserWork, Viewer
from rackbank.hierarchy.wire.requests import NodeReply
from rackbank.policy.classes import ancestry

WINDOW_S = 0.5
"""The time between two readings, when no recent one can serve as the first."""
WINDOW_S_MAX = 10.0
TTL_S_MIN = 0.9
"""Under the second for which `top` waits, so that each refresh is new."""
TTL_PER_COST = 20
"""A sample is reused for this many times its CPU time, so sampling takes at most 5% of a core."""
NAMES_S = 1.0
"""How long a sample waits for the directory to name users who are new to it."""
_PROC = Path("/proc")


class _Process(NamedTuple):
    """One process of a sample."""

    usage: float
    status: ProcessStatus
    pid: int
    command: str


@dataclass(frozen=True, slots=True)
class _Sample:
    """The processes of each user and class, and who may see them."""

    processes: Mapping[tuple[int | None, str | None], list[_Process]]
    hidepid: HidepidOptions


@dataclass(eq=False)
class ProcessSampler:
    """Answers queries about processes. All callers share one sample, which a thread takes."""

    _options: AgentOptions
    _enforcer: Enforcer
    _proc: Path = _PROC

    def __post_init__(self) -> None:
        self._lock = trio.Lock()
        self._times: dict[int, ProcessTimes] = {}
        self._on_host: set[tuple[int, int, str]] = set()
        """The processes that were found to be in no container, which is most of a sample's cost."""
        self._read_at = self._expires_at = -math.inf
        self._sample = _Sample({}, HidepidOptions())

    async def answer(self, text: str) -> NodeReply:
        """Answers a `ProcessQuery`. Any user can send an empty one, so that has no privileges."""
        query = users.QUERIES.validate_json(text) if text else ProcessQuery()
        async with self._lock:
            if time.monotonic() >= self._expires_at:
                if time.monotonic() - self._read_at > WINDOW_S_MAX:
                    await trio.to_thread.run_sync(self._read_times, abandon_on_cancel=True)
                    await trio.sleep(WINDOW_S)
                await trio.to_thread.run_sync(self._take_sample, abandon_on_cancel=True)
                await self._await_names()
            return await trio.to_thread.run_sync(self._reply, query, abandon_on_cancel=True)

    async def _await_names(self) -> None:
        uids = {uid for uid, _ in self._sample.processes if uid is not None}
        with trio.move_on_after(NAMES_S):
            for uid in [uid for uid in uids if directory.owner(uid) is None]:
                await directory.current(uid)

    def _read_times(self) -> None:
        began_at = time.monotonic()
        self._times = procfs.read_times(self._proc)
        self._read_at = (began_at + time.monotonic()) / 2

    def _take_sample(self) -> None:
        began_s, before, before_at = time.thread_time(), self._times, self._read_at
        self._read_times()
        cpu_ticks = (self._read_at - before_at) * procfs.TICKS_PER_S
        ticks = procfs.ticks_between(before, self._times, cpu_ticks * (os.cpu_count() or 1))
        classes, processes = self._enforcer.classes_by_pid(), defaultdict(list)
        known, self._on_host = self._on_host, set()
        for pid in self._own_pids(classes):
            name, was_placed = classes.get(pid, (None, False))
            identity = pid, self._times[pid].started, self._times[pid].command
            is_on_host = was_placed or identity in known
            if status := procfs.read_status(self._proc, pid, is_on_host=is_on_host):
                if status.is_on_host:
                    self._on_host.add(identity)
                process = _Process(ticks[pid] / cpu_ticks, status, pid, self._times[pid].command)
                processes[status.uid, name].append(process)
        self._sample = _Sample(processes, procfs.read_hidepid(self._proc))
        cost_s = time.thread_time() - began_s
        self._expires_at = time.monotonic() + max(TTL_S_MIN, TTL_PER_COST * cost_s)

    def _own_pids(self, classes: Mapping[int, object]) -> set[int]:
        """The processes to report: all, or only its own if the agent has a part of the machine."""
        options, pids = self._options, set(self._times)
        if not (options.adopt_under or options.no_adopt or options.cpus or options.pinned):
            return pids
        own = set(classes)
        if options.adopt_under:
            with contextlib.suppress(Failure):
                own.update(find_cgroup(path=options.adopt_under).all_thread_ids())
        return pids & own

    def _reply(self, query: ProcessQuery) -> NodeReply:
        sample, wanted = self._sample, set(query.classes)
        rows = [
            _sum_up(uid, name, sample, query.viewer)
            for uid, name in sample.processes
            if not wanted or wanted.intersection(ancestry(name or ""))
        ]
        rows = heapq.nlargest(users.ROWS_PER_NODE_MAX, rows, key=lambda r: (r.usage, r.memory))
        return NodeReply(users.ROWS.dump_json(rows, exclude_defaults=True).decode())


def _sum_up(uid: int | None, name: str | None, sample: _Sample, viewer: Viewer) -> UserWork:
    processes = sample.processes[uid, name]
    shown = processes
    if not sample.hidepid.shows_all_to(viewer):
        own = (viewer.uid, viewer.gids[0]) if viewer.gids else ()
        shown = [each for each in processes if each.status.tracer == own]
    busiest = heapq.nlargest(
        users.COMMANDS_MAX, shown, key=lambda each: (each.usage, each.status.private_bytes)
    )
    listed = [each for each in busiest if each.usage] or busiest[:1]
    commands = [ProcessUse(e.command, e.pid, round(e.usage, 3), _memory([e])) for e in listed]
    usage = sum(each.usage for each in processes)
    if len(shown) < len(processes):
        commands.append(ProcessUse(usage=round(usage - sum(each.usage for each in shown), 3)))
    counts, by_command = Counter[str](), defaultdict[str, float](float)
    for each in (each for each in shown if each.usage):
        counts[each.command] += 1
        by_command[each.command] += each.usage
    largest = heapq.nlargest(users.PROGRAMS_MAX, by_command, key=by_command.__getitem__)
    programs = {command: (counts[command], round(by_command[command], 3)) for command in largest}
    owner = None if uid is None else directory.owner(uid)
    user = procfs.plain_name(owner.user.name)[: users.NAME_CHARS_MAX] if owner else ""
    totals = round(usage, 3), _memory(processes), len(processes)
    return UserWork(uid, user, name, *totals, tuple(commands), programs)


def _memory(processes: list[_Process]) -> int:
    """Resident bytes. Files and shared memory count once, as most are the same in each process."""
    private = sum(each.status.private_bytes for each in processes)
    return private + max(each.status.shared_bytes for each in processes)
