"""The agent's end of each proxy: a process of the user's that does one errand in an archive."""

import contextlib
import json
import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import trio

from rackbank.agents.archives import PIECE_BYTES
from rackbank.agents.jobs.spawning import Spawner
from rackbank.agents.jobs.staging import Failed
from rackbank.agents.jobs.staging.pacing import Pacer
from rackbank.agents.network.serving import receive_exactly
from rackbank.scheduling.staging import chores
from rackbank.scheduling.wire.leases import User

PROXIES_PER_USER_MAX = 128
_LENGTH_BYTES = 4
_OUTCOME_BYTES_MAX = 64 << 10
_GRACE_S = 1.0
"""A proxy that can still say why it gave up is let do so."""
_LOCAL_S = 30.0

Sink = Callable[[bytes], Awaitable[None]]


class _Call:
    def __init__(self, stream: trio.SocketStream, patience_s: float) -> None:
        self.stream, self._patience_s = stream, patience_s + _GRACE_S

    async def receive(self, count: int) -> bytes:
        with trio.fail_after(self._patience_s):
            return await receive_exactly(self.stream, count)

    async def next_length(self) -> int:
        if (length := int.from_bytes(await self.receive(_LENGTH_BYTES))) > PIECE_BYTES:
            raise EOFError
        return length

    async def outcome(self) -> Any:
        """After the last piece."""
        text = b""
        with trio.fail_after(self._patience_s):
            while len(text) < _OUTCOME_BYTES_MAX and (more := await self.stream.receive_some()):
                text += more
        try:
            outcome = json.loads(text)
        except ValueError:
            raise EOFError from None
        if "fault" in outcome:
            words = outcome["fault"].encode(errors="replace").decode()
            raise Failed(words, is_lasting=outcome["is_lasting"])
        return outcome["found"]


class Proxies:
    """Each method raises `Failed`."""

    def __init__(self, spawner: Spawner) -> None:
        self._spawner = spawner
        self._places = defaultdict[int, trio.Semaphore](
            lambda: trio.Semaphore(PROXIES_PER_USER_MAX)
        )

    async def look(self, inspect: chores.Inspect) -> chores.Seen:
        user, access = inspect.reader.user, inspect.reader.access
        async with self._call(user, access, "look", inspect.source, inspect.patience_s) as call:
            await call.next_length()
            return chores.Seen(*await call.outcome())

    async def read(
        self, origin: chores.FromSource, length: int, patience_s: float, sink: Sink
    ) -> None:
        user, access = origin.reader.user, origin.reader.access
        terms = {"start": origin.start, "length": length, "stamp": origin.stamp}
        async with self._call(user, access, "read", origin.source, patience_s, **terms) as call:
            while count := await call.next_length():
                await sink(await call.receive(count))
            await call.outcome()

    async def write(self, write: chores.WriteBack, output: str, pacer: Pacer) -> None:
        reader = write.reader
        async with self._call(
            reader.user, reader.access, "write", write.target, write.patience_s, output=output
        ) as call:
            while count := await call.next_length():
                await call.stream.send_all(b".")
                await pacer.spend(count)
            await call.outcome()

    async def do_locally(self, user: User, errand: str, path: str) -> None:
        async with self._call(user, {}, errand, path, _LOCAL_S) as call:
            await call.next_length()
            await call.outcome()

    @contextlib.asynccontextmanager
    async def _call(
        self,
        user: User,
        access: dict[str, str],
        errand: str,
        source: str,
        patience_s: float,
        **more: object,
    ) -> AsyncIterator[_Call]:
        terms = {"errand": errand, "source": source, "patience_s": patience_s, **more}
        terms["environment"] = access
        async with self._places[user.uid]:
            try:
                ours, theirs = socket.socketpair()
                async with trio.SocketStream(trio.socket.from_stdlib_socket(ours)) as stream:
                    with theirs:
                        await self._spawner.spawn(user, terms, theirs)
                    yield _Call(stream, patience_s)
            except trio.TooSlowError:
                raise Failed("it didn't answer in time") from None
            except (EOFError, trio.BrokenResourceError):
                raise Failed("the process that had opened it ended") from None
