"""The agent's side of the runners: it starts them, relays their messages, and cleans up."""

import contextlib
import errno
from collections.abc import Callable
from dataclasses import dataclass, field, replace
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

_parse_updates = TypeAdapter(TaskUpdates).validator.validate_python
_UPDATES_BYTES_MAX = 8 << 20
_BACKLOG_BYTES_MAX = 8 << 20
"""A backlog grows if a user suspends a runner. The excess is dropped, as instructions repeat."""
_RESIZE_ATTEMPTS = 20


class _RunnerHandle(LeaseProcess):
    """One runner as the agent sees it: its unsent messages, and how its lease has ended."""

    def __init__(self, create: CreateLease) -> None:
        super().__init__(create)
        self.has_ended = False
        self.backlog = bytearray()
        self.has_backlog = trio.Event()
        self.scope = trio.CancelScope()
        self.ended = events.RunnerEnded(create.lease.id)

    def send(self, *message: object) -> None:
        if len(self.backlog) < _BACKLOG_BYTES_MAX:
            self.backlog += encode(*message)
            self.has_backlog.set()

    def stop(self) -> None:
        self.send("stop")
        self.scope.deadline = min(self.scope.deadline, trio.current_time() + KILL_GRACE_S + 1)


@dataclass(eq=False)
class RunnerDriver:
    """Performs the scheduler's `RunnerEffect`s, and turns what runners send into events."""

    _processes: LeaseProcesses
    _nursery: trio.Nursery
    _handle: Callable[[events.SchedulerEvent], None]
    _by_lease: dict[str, _RunnerHandle] = field(default_factory=dict)

    def recover(self, cgroups: LeaseCgroups) -> None:
        """Reconnects to a runner that was started before the agent restarted."""
        self._open(cgroups.grant).cgroups = cgroups

    def perform(self, effect: events.RunnerEffect) -> None:
        match effect:
            case events.InstructRunner():
                self._by_lease[effect.lease].send("instruct", effect.instruction)
            case events.PassStagingResult():
                if runner := self._by_lease.get(effect.lease):
                    runner.send("supply", effect.attempt, effect.result)
            case events.StartRunner():
                self._open(effect.create)
            case events.StopRunner():
                self._by_lease[effect.lease].stop()
            case events.EvictRunner():
                self._by_lease[effect.lease].send("evict", effect.grace_s)
            case events.ResizeRunner():
                self._resize(self._by_lease[effect.lease.id], effect.lease)
            case _:
                assert_never(effect)

    def _open(self, create: CreateLease) -> _RunnerHandle:
        runner = self._by_lease[create.lease.id] = _RunnerHandle(create)
        self._nursery.start_soon(self._supervise, runner)
        return runner

    async def _supervise(self, runner: _RunnerHandle) -> None:
        lease = runner.create.lease.id
        try:
            if runner.cgroups is None:
                await self._start(runner)
        except OSError as error:
            log.warning("lease_failed", lease=lease, reason=str(error))
            runner.ended = events.RunnerEnded(lease, "lost", str(error))
        else:
            with runner.scope, contextlib.suppress(*CONNECTION_ERRORS):
                await self._exchange(runner)
        runner.has_ended = True
        oom_file = runner.cgroups.oom_file if runner.cgroups else None
        if runner.ended == events.RunnerEnded(lease) and count_oom_kills(oom_file):
            runner.ended = events.RunnerEnded(lease, "out_of_memory", "its runner was killed too")
        await self._processes.clean_up(runner)
        del self._by_lease[lease]
        self._handle(runner.ended)

    async def _start(self, runner: _RunnerHandle) -> None:
        lease = runner.create.lease
        variables = {"JOB": lease.owner, "NODE": lease.node, "LEASE": lease.id}
        variables["CLASS"] = lease.service_class
        environment = {f"RACKBANK_{name}": value for name, value in variables.items()}
        spec = {"environment": environment, "conditions": runner.create.user.conditions}
        await self._processes.start(runner, {"role": "runner", **spec})

    async def _exchange(self, runner: _RunnerHandle) -> None:
        async def send_backlog() -> None:
            with contextlib.suppress(*CONNECTION_ERRORS):
                while True:
                    await runner.has_backlog.wait()
                    data, runner.backlog = runner.backlog, bytearray()
                    runner.has_backlog = trio.Event()
                    await stream.send_all(data)

        lease, stream = runner.create.lease.id, await self._processes.connect(runner)
        connection = ChildConnection(stream, bytes_max=_UPDATES_BYTES_MAX)
        async with stream, trio.open_nursery() as nursery:
            nursery.start_soon(send_backlog)
            while True:
                try:
                    updates = _parse_updates(await connection.receive())
                except (*CONNECTION_ERRORS, ValueError):
                    break
                self._handle(events.RunnerReported(lease, updates))
            nursery.cancel_scope.cancel()

    def _resize(self, runner: _RunnerHandle, lease: Lease) -> None:
        runner.create = replace(runner.create, lease=lease)
        runner.send("resize", lease.size.memory)
        self._nursery.start_soon(self._limit_memory, runner)

    async def _limit_memory(self, runner: _RunnerHandle) -> None:
        """If the task uses more, v2 kills it. v1 refuses the limit, so the runner kills it."""
        for _ in range(_RESIZE_ATTEMPTS):
            if runner.cgroups is None or runner.has_ended:
                return
            runner.cgroups = replace(runner.cgroups, grant=runner.create)
            try:
                runner.cgroups.limit_memory(runner.create.lease.size.memory)
                self._processes.leases.save(runner.cgroups)
                return
            except OSError as error:
                reason = f"its memory limit couldn't be changed ({error.strerror})"
                if error.errno == errno.EBUSY:
                    runner.send("overrun")
            await trio.sleep(0.1)
        runner.ended = events.RunnerEnded(runner.create.lease.id, "lost", reason)
        runner.stop()
