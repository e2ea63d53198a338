"""The agent's end of each proxy: a process of the user's that does one errand in an archive."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import trio

from rackbank.agents.archives import PIECE_BYTES
from rackbank.agents.jobs.spawning import ChildConnection, ProxyPool, Spawner, result_in
from rackbank.agents.jobs.staging import Failed
from rackbank.agents.jobs.staging.pacing import Pacer
from rackbank.scheduling.staging import chores
from rackbank.scheduling.wire.leases import User

PROXIES_PER_USER_MAX = 128
_GRACE_S = 1.0
"""A proxy that can still say why it gave up is let do so."""
_LOCAL_S = 30.0

Sink = Callable[[bytes], Awaitable[None]]


class Proxies:
    """Each method raises `Failed`."""

    def __init__(self, spawner: Spawner) -> None:
        self._pool = ProxyPool(spawner, PROXIES_PER_USER_MAX)

    async def look(self, inspect: chores.Inspect) -> chores.Seen:
        user, access = inspect.reader.user, inspect.reader.access
        async with self._call(user, access, "look", inspect.source, inspect.patience_s) as call:
            return chores.Seen(*await call.result())

    async def read(
        self, origin: chores.FromSource, length: int, patience_s: float, sink: Sink
    ) -> None:
        user, access = origin.reader.user, origin.reader.access
        terms = {"start": origin.start, "length": length, "stamp": origin.stamp}
        async with self._call(user, access, "read", origin.source, patience_s, **terms) as call:
            while True:
                match await call.receive():
                    case ("data", bytes(chunk)):
                        await sink(chunk)
                    case reply:
                        result_in(reply)
                        return

    async def write(self, write: chores.WriteBack, output: str, pacer: Pacer) -> None:
        reader = write.reader
        async with self._call(
            reader.user, reader.access, "write", write.target, write.patience_s, output=output
        ) as call:
            while True:
                match await call.receive():
                    case ("ready", int(count)) if 0 < count <= PIECE_BYTES:
                        await call.send("continue")
                        await pacer.spend(count)
                    case reply:
                        result_in(reply)
                        return

    async def do_locally(self, user: User, errand: str, path: str) -> None:
        async with self._call(user, {}, errand, path, _LOCAL_S) as call:
            await call.result()

    @contextlib.asynccontextmanager
    async def _call(
        self,
        user: User,
        access: dict[str, str],
        errand: str,
        source: str,
        patience_s: float,
        **more: object,
    ) -> AsyncIterator[ChildConnection]:
        terms = {"role": "storage_proxy", "operation": errand, "source": source, **more}
        terms |= {"timeout_s": patience_s, "environment": access}
        try:
            async with self._pool.start(user, terms, patience_s + _GRACE_S) as proxy:
                yield proxy
        except trio.TooSlowError:
            raise Failed("it didn't answer in time") from None
        except (EOFError, trio.BrokenResourceError):
            raise Failed("the process that had opened it ended") from None
