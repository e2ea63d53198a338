"""The agent's end of each lease's runner: it starts one, passes words both ways, and clears up."""

import contextlib
import errno
import resource
import socket
from collections.abc import Callable
from dataclasses import replace
from typing import assert_never

import msgpack
import trio
from pydantic import TypeAdapter

from rackbank.agents.folders import short_path
from rackbank.agents.jobs.premises import Estate, Premises, forget, premises_in
from rackbank.agents.jobs.runner.family import kill_session
from rackbank.agents.jobs.runner.tasks import KILL_GRACE_S, count_oom_kills
from rackbank.agents.jobs.spawning import Spawner
from rackbank.agents.logs import log
from rackbank.agents.network.serving import BROKEN
from rackbank.agents.work import Enforcer
from rackbank.scheduling import events
from rackbank.scheduling.node.shift import Tidings
from rackbank.scheduling.wire.leases import Book, Lease

_TIDINGS = TypeAdapter(Tidings).validator.validate_python
_TIDINGS_BYTES_MAX = 8 << 20
_BACKLOG_BYTES_MAX = 8 << 20
"""For a runner that its user has stopped. Instructions are repeated, so more can be dropped."""
_DESCRIPTORS = 65536
_SHRINKS_MAX = 20


class _Line:
    """To one runner."""

    def __init__(self, booking: Book) -> None:
        self.booking = booking
        self.premises: Premises | None = None
        self.pid: int | None = None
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
        estate: Estate,
        spawner: Spawner,
        enforcer: Enforcer | None,
        pinned: frozenset[int] | None,
        nursery: trio.Nursery,
        handle: Callable[[events.Event], None],
        work_arrived: Callable[[str], None],
    ) -> None:
        self._estate, self._enforcer, self._pinned = estate, enforcer, pinned
        self._nursery, self._handle, self._work_arrived = nursery, handle, work_arrived
        self._lines: dict[str, _Line] = {}
        self._descriptors = _allow_more_descriptors()
        self._spawner = spawner
        if enforcer:
            with contextlib.suppress(OSError):  # The first lease will try again, and say why.
                spawner.start()

    def recover(self) -> tuple[Book, ...]:
        for premises in premises_in(self._estate.folder):
            self._open(premises.booking).premises = premises
        return tuple(line.booking for line in self._lines.values())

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
        if premises := line.premises:
            if line.pid and not premises.cgroup:
                await trio.to_thread.run_sync(kill_session, line.pid)
            if line.ended == events.RunnerEnded(lease) and count_oom_kills(premises.oom_file):
                line.ended = events.RunnerEnded(lease, "out_of_memory", "its runner was killed too")
            pause_s = 0.001
            while not premises.vacate():  # noqa: ASYNC110  # v1 has nothing to wait on.
                await trio.sleep(pause_s := min(2 * pause_s, 1.0))
        forget(self._estate.folder, lease)
        del self._lines[lease]
        self._handle(line.ended)

    async def _start(self, line: _Line) -> None:
        assert self._enforcer, "a member without CPUs has no room for a lease"
        lease, user = line.booking.lease, line.booking.user
        self._enforcer.prepare(lease.service_class)
        self._work_arrived(lease.service_class)
        premises = line.premises = self._estate.open(line.booking)
        terms: dict[str, object] = {
            "uid": user.uid,
            "gid": user.gid,
            "gids": user.gids,
            "pinned": sorted(self._pinned or ()),
            "descriptors": self._descriptors,
            "memory": lease.size.memory,
            "oom_file": premises.oom_file,
            "environment": {
                "RACKBANK_JOB": lease.owner,
                "RACKBANK_NODE": lease.node,
                "RACKBANK_LEASE": lease.id,
                "RACKBANK_CLASS": lease.service_class,
            },
        }
        draft = self._estate.socket(lease.id).with_suffix(".new")
        with socket.socket(socket.AF_UNIX) as listener, short_path(draft) as address:
            listener.bind(address)
            listener.listen(4)
            pid = line.pid = await self._spawner.spawn(terms, listener)
        if premises.cgroup:
            await trio.to_thread.run_sync(premises.add, pid)
        else:
            await self._enforcer.add(lease.service_class, pid)
        draft.rename(self._estate.socket(lease.id))

    async def _converse(self, line: _Line) -> None:
        async def speak() -> None:
            with contextlib.suppress(*BROKEN):
                while True:
                    await line.has_backlog.wait()
                    data, line.backlog, line.has_backlog = line.backlog, bytearray(), trio.Event()
                    await stream.send_all(data)

        lease = line.booking.lease.id
        with short_path(self._estate.socket(lease)) as address:
            stream = await trio.open_unix_socket(address)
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


def _allow_more_descriptors() -> int:
    """For links and runners. Returns the limit as it was, which is what tasks get."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return soft
