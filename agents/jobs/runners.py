"""The agent's end of each lease's runner: it starts one, passes words both ways, and clears up."""

import contextlib
import errno
from collections.abc import Callable
from dataclasses import replace
from typing import assert_never

import msgpack
import trio
from pydantic import TypeAdapter

from rackbank.agents.daemon.logs import log
from rackbank.agents.jobs.landlord import Landlord, Lodger
from rackbank.agents.jobs.premises import Premises
from rackbank.agents.jobs.runner.tasks import KILL_GRACE_S, count_oom_kills
from rackbank.agents.network.serving import BROKEN
from rackbank.scheduling import events
from rackbank.scheduling.node.shift import Tidings
from rackbank.scheduling.wire.leases import Book, Lease

_TIDINGS = TypeAdapter(Tidings).validator.validate_python
_TIDINGS_BYTES_MAX = 8 << 20
_BACKLOG_BYTES_MAX = 8 << 20
"""For a runner that its user has stopped. Instructions are repeated, so more can be dropped."""
_SHRINKS_MAX = 20


class _Line(Lodger):
    """To one runner."""

    def __init__(self, booking: Book) -> None:
        super().__init__(booking)
        self.is_over = False
        self.backlog = bytearray()
        self.has_backlog = trio.Event()
        self.scope = trio.CancelScope()
        self.ended = events.RunnerEnded(booking.lease.id)

    def say(self, *words: object) -> None:
        if len(self.backlog) < _BACKLOG_BYTES_MAX:
            self.backlog += msgpack.packb(words)
            self.has_backlog.set()

    def stop(self) -> None:
        self.say("stop")
        self.scope.deadline = min(self.scope.deadline, trio.current_time() + KILL_GRACE_S + 1)


class Runners:
    def __init__(
        self,
        landlord: Landlord,
        nursery: trio.Nursery,
        handle: Callable[[events.Event], None],
    ) -> None:
        self._landlord, self._estate = landlord, landlord.estate
        self._nursery, self._handle = nursery, handle
        self._lines: dict[str, _Line] = {}

    def recover(self, premises: Premises) -> None:
        self._open(premises.booking).premises = premises

    def perform(self, effect: events.RunnerEffect) -> None:
        match effect:
            case events.InstructRunner():
                self._lines[effect.lease].say("instruct", effect.instruction)
            case events.SupplyRunner():
                if line := self._lines.get(effect.lease):
                    line.say("supply", effect.attempt, effect.supplies)
            case events.StartRunner():
                self._open(effect.booking)
            case events.StopRunner():
                self._lines[effect.lease].stop()
            case events.EvictRunner():
                self._lines[effect.lease].say("evict", effect.grace_s)
            case events.ResizeRunner():
                self._resize(self._lines[effect.lease.id], effect.lease)
            case _:
                assert_never(effect)

    def _open(self, booking: Book) -> _Line:
        line = self._lines[booking.lease.id] = _Line(booking)
        self._nursery.start_soon(self._attend, line)
        return line

    async def _attend(self, line: _Line) -> None:
        lease = line.booking.lease.id
        try:
            if line.premises is None:
                await self._start(line)
        except OSError as error:
            log.warning("lease_failed", lease=lease, reason=str(error))
            line.ended = events.RunnerEnded(lease, "lost", str(error))
        else:
            with line.scope, contextlib.suppress(*BROKEN):
                await self._converse(line)
        line.is_over = True
        oom_file = line.premises.oom_file if line.premises else None
        if line.ended == events.RunnerEnded(lease) and count_oom_kills(oom_file):
            line.ended = events.RunnerEnded(lease, "out_of_memory", "its runner was killed too")
        await self._landlord.move_out(line)
        del self._lines[lease]
        self._handle(line.ended)

    async def _start(self, line: _Line) -> None:
        lease = line.booking.lease
        variables = {"JOB": lease.owner, "NODE": lease.node, "LEASE": lease.id}
        variables["CLASS"] = lease.service_class
        environment = {f"RACKBANK_{name}": value for name, value in variables.items()}
        await self._landlord.move_in(line, {"environment": environment})

    async def _converse(self, line: _Line) -> None:
        async def speak() -> None:
            with contextlib.suppress(*BROKEN):
                while True:
                    await line.has_backlog.wait()
                    data, line.backlog, line.has_backlog = line.backlog, bytearray(), trio.Event()
                    await stream.send_all(data)

        lease, stream = line.booking.lease.id, await self._landlord.connect(line)
        async with stream, trio.open_nursery() as nursery:
            nursery.start_soon(speak)
            await self._listen(lease, stream)
            nursery.cancel_scope.cancel()

    async def _listen(self, lease: str, stream: trio.SocketStream) -> None:
        unpacker = msgpack.Unpacker(use_list=False, max_buffer_size=_TIDINGS_BYTES_MAX)
        while True:
            try:
                if not (data := await stream.receive_some(1 << 18)):
                    return
                unpacker.feed(data)
                heard = [_TIDINGS(each) for each in unpacker]
            except (*BROKEN, ValueError, msgpack.UnpackException):
                return
            for tidings in heard:
                self._handle(events.RunnerSpoke(lease, tidings))

    def _resize(self, line: _Line, lease: Lease) -> None:
        line.booking = replace(line.booking, lease=lease)
        line.say("resize", lease.size.memory)
        self._nursery.start_soon(self._limit_memory, line)

    async def _limit_memory(self, line: _Line) -> None:
        """v2 kills to get beneath a lower limit. v1 refuses it, so the runner must kill."""
        for _ in range(_SHRINKS_MAX):
            if line.premises is None or line.is_over:
                return
            line.premises = replace(line.premises, booking=line.booking)
            try:
                line.premises.limit_memory(line.booking.lease.size.memory)
                self._estate.save(line.premises)
                return
            except OSError as error:
                reason = f"its memory limit couldn't be changed ({error.strerror})"
                if error.errno == errno.EBUSY:
                    line.say("overrun")
            await trio.sleep(0.1)
        line.ended = events.RunnerEnded(line.booking.lease.id, "lost", reason)
        line.stop()
