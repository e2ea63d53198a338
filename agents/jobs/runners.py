"""The agent's end of each lease's runner: it starts one, passes words both ways, and clears up."""

import contextlib
import errno
from collections.abc import Callable
from dataclasses import replace
from typing import assert_never

import trio
from pydantic import TypeAdapter

from rackbank.agents.children.protocol import encode
from rackbank.agents.children.tasks import KILL_GRACE_S, count_oom_kills
from rackbank.agents.jobs.children import ChildConnection
from rackbank.agents.jobs.leases import LeaseCgroups, LeaseProcess, LeaseProcesses
from rackbank.agents.logs import log
from rackbank.agents.network.connections import CONNECTION_ERRORS
from rackbank.scheduling import events
from rackbank.scheduling.leases.messages import CreateLease, Lease
from rackbank.scheduling.leases.task_queue import TaskUpdates

_TIDINGS = TypeAdapter(TaskUpdates).validator.validate_python
_TIDINGS_BYTES_MAX = 8 << 20
_BACKLOG_BYTES_MAX = 8 << 20
"""For a runner that its user has stopped. Instructions are repeated, so more can be dropped."""
_SHRINKS_MAX = 20


class _RunnerHandle(LeaseProcess):
    def __init__(self, booking: CreateLease) -> None:
        super().__init__(booking)
        self.is_over = False
        self.backlog = bytearray()
        self.has_backlog = trio.Event()
        self.scope = trio.CancelScope()
        self.ended = events.RunnerEnded(booking.lease.id)

    def say(self, *words: object) -> None:
        if len(self.backlog) < _BACKLOG_BYTES_MAX:
            self.backlog += encode(*words)
            self.has_backlog.set()

    def stop(self) -> None:
        self.say("stop")
        self.scope.deadline = min(self.scope.deadline, trio.current_time() + KILL_GRACE_S + 1)


class RunnerDriver:
    def __init__(
        self,
        processes: LeaseProcesses,
        nursery: trio.Nursery,
        handle: Callable[[events.SchedulerEvent], None],
    ) -> None:
        self._processes, self._leases = processes, processes.leases
        self._nursery, self._handle = nursery, handle
        self._by_lease: dict[str, _RunnerHandle] = {}

    def recover(self, cgroups: LeaseCgroups) -> None:
        self._open(cgroups.grant).cgroups = cgroups

    def perform(self, effect: events.RunnerEffect) -> None:
        match effect:
            case events.InstructRunner():
                self._by_lease[effect.lease].say("instruct", effect.instruction)
            case events.PassStagingResult():
                if runner := self._by_lease.get(effect.lease):
                    runner.say("supply", effect.attempt, effect.result)
            case events.StartRunner():
                self._open(effect.grant)
            case events.StopRunner():
                self._by_lease[effect.lease].stop()
            case events.EvictRunner():
                self._by_lease[effect.lease].say("evict", effect.grace_s)
            case events.ResizeRunner():
                self._resize(self._by_lease[effect.lease.id], effect.lease)
            case _:
                assert_never(effect)

    def _open(self, booking: CreateLease) -> _RunnerHandle:
        runner = self._by_lease[booking.lease.id] = _RunnerHandle(booking)
        self._nursery.start_soon(self._attend, runner)
        return runner

    async def _attend(self, runner: _RunnerHandle) -> None:
        lease = runner.grant.lease.id
        try:
            if runner.cgroups is None:
                await self._start(runner)
        except OSError as error:
            log.warning("lease_failed", lease=lease, reason=str(error))
            runner.ended = events.RunnerEnded(lease, "lost", str(error))
        else:
            with runner.scope, contextlib.suppress(*CONNECTION_ERRORS):
                await self._converse(runner)
        runner.is_over = True
        oom_file = runner.cgroups.oom_file if runner.cgroups else None
        if runner.ended == events.RunnerEnded(lease) and count_oom_kills(oom_file):
            runner.ended = events.RunnerEnded(lease, "out_of_memory", "its runner was killed too")
        await self._processes.clean_up(runner)
        del self._by_lease[lease]
        self._handle(runner.ended)

    async def _start(self, runner: _RunnerHandle) -> None:
        lease = runner.grant.lease
        variables = {"JOB": lease.owner, "NODE": lease.node, "LEASE": lease.id}
        variables["CLASS"] = lease.service_class
        environment = {f"RACKBANK_{name}": value for name, value in variables.items()}
        await self._processes.start(runner, {"role": "runner", "environment": environment})

    async def _converse(self, runner: _RunnerHandle) -> None:
        async def speak() -> None:
            with contextlib.suppress(*CONNECTION_ERRORS):
                while True:
                    await runner.has_backlog.wait()
                    data, runner.backlog, runner.has_backlog = (
                        runner.backlog,
                        bytearray(),
                        trio.Event(),
                    )
                    await stream.send_all(data)

        lease, stream = runner.grant.lease.id, await self._processes.connect(runner)
        async with stream, trio.open_nursery() as nursery:
            nursery.start_soon(speak)
            await self._listen(lease, stream)
            nursery.cancel_scope.cancel()

    async def _listen(self, lease: str, stream: trio.SocketStream) -> None:
        connection = ChildConnection(stream, bytes_max=_TIDINGS_BYTES_MAX)
        while True:
            try:
                updates = _TIDINGS(await connection.receive())
            except (*CONNECTION_ERRORS, ValueError):
                return
            self._handle(events.RunnerReported(lease, updates))

    def _resize(self, runner: _RunnerHandle, lease: Lease) -> None:
        runner.grant = replace(runner.grant, lease=lease)
        runner.say("resize", lease.size.memory)
        self._nursery.start_soon(self._limit_memory, runner)

    async def _limit_memory(self, runner: _RunnerHandle) -> None:
        """v2 kills to get beneath a lower limit. v1 refuses it, so the runner must kill."""
        for _ in range(_SHRINKS_MAX):
            if runner.cgroups is None or runner.is_over:
                return
            runner.cgroups = replace(runner.cgroups, grant=runner.grant)
            try:
                runner.cgroups.limit_memory(runner.grant.lease.size.memory)
                self._leases.save(runner.cgroups)
                return
            except OSError as error:
                reason = f"its memory limit couldn't be changed ({error.strerror})"
                if error.errno == errno.EBUSY:
                    runner.say("overrun")
            await trio.sleep(0.1)
        runner.ended = events.RunnerEnded(runner.grant.lease.id, "lost", reason)
        runner.stop()
