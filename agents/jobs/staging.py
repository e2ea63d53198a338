"""The agent's end of each proxy: a process of the user's that does one errand in an archive.

Takes each chore, and answers it. What may block is done in a thread or by a proxy.
"""

import contextlib
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import assert_never

import trio
from trio.to_thread import run_sync

from rackbank.agents.jobs.cache import CacheFolder
from rackbank.agents.jobs.children import ChildConnection, ProxyPool, Spawner, result_in
from rackbank.agents.jobs.errors import IoRequestError
from rackbank.agents.jobs.peers import PeerTransfers, RateLimiter, Sink
from rackbank.agents.storage.remote import CHUNK_BYTES
from rackbank.scheduling.events import DoStagingIo, IoCompleted
from rackbank.scheduling.leases.messages import User
from rackbank.scheduling.staging import io_requests
from rackbank.scheduling.staging.cache import CachedFile
from rackbank.scheduling.staging.io_requests import IoFailure

PROXIES_PER_USER_MAX = 128
_GRACE_S = 1.0
"""A proxy that can still say why it gave up is let do so."""
_LOCAL_S = 30.0

_BATCH_BYTES = 1 << 20
_DISK_THREADS = 8
"""Of their own, so that a slow disk holds up nothing else that the agent does in threads."""
_CORRUPT = "its copy fails its checksum"


class StorageProxies:
    """Each method raises `IoRequestError`."""

    def __init__(self, spawner: Spawner) -> None:
        self._pool = ProxyPool(spawner, PROXIES_PER_USER_MAX)

    async def stat(self, inspect: io_requests.StatSource) -> io_requests.SourceStat:
        user, access = inspect.credentials.user, inspect.credentials.access
        async with self._call(user, access, "look", inspect.source, inspect.timeout_s) as call:
            return io_requests.SourceStat(*await call.result())

    async def read(
        self, origin: io_requests.FromSource, length: int, patience_s: float, sink: Sink
    ) -> None:
        user, access = origin.credentials.user, origin.credentials.access
        terms = {"start": origin.start, "length": length, "stamp": origin.fingerprint}
        async with self._call(user, access, "read", origin.source, patience_s, **terms) as call:
            while True:
                match await call.receive():
                    case ("data", bytes(chunk)):
                        await sink(chunk)
                    case reply:
                        result_in(reply)
                        return

    async def write(self, write: io_requests.Upload, output: str, pacer: RateLimiter) -> None:
        reader = write.credentials
        async with self._call(
            reader.user, reader.access, "write", write.target, write.timeout_s, output=output
        ) as call:
            while True:
                match await call.receive():
                    case ("ready", int(count)) if 0 < count <= CHUNK_BYTES:
                        await call.send("continue")
                        await pacer.consume(count)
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
            raise IoRequestError("it didn't answer in time") from None
        except (EOFError, trio.BrokenResourceError):
            raise IoRequestError("the process that had opened it ended") from None


class StagingDriver:
    def __init__(
        self,
        store: CacheFolder,
        spawner: Spawner,
        peers: PeerTransfers,
        nursery: trio.Nursery,
        handle: Callable[[IoCompleted], None],
    ) -> None:
        self._store, self._nursery, self._handle = store, nursery, handle
        self._proxies, self._peers = StorageProxies(spawner), peers
        self._on_disk = partial(run_sync, limiter=trio.CapacityLimiter(_DISK_THREADS))
        self._pacers: dict[str, RateLimiter] = {}
        self._checks = defaultdict[str, trio.Lock](trio.Lock)
        self._users: dict[int, User] = {}
        """Those who are known to reach their gates."""
        self._held_bytes = 0
        self.has_work = trio.Event()

    @property
    def background_bytes(self) -> int:
        return self._held_bytes + sum(pacer.limited_bytes for pacer in self._pacers.values())

    def begin(self, order: DoStagingIo) -> None:
        chore = order.request
        if isinstance(chore, io_requests.TransferIo):
            self._pacers[chore.token] = RateLimiter(chore.rate)
            self.has_work.set()
        if isinstance(chore, io_requests.SendToPeer):
            self._peers.expect(chore.token)
        if isinstance(chore, io_requests.SetTransferRate) and chore.token in self._pacers:
            self._pacers[chore.token].set_rate(chore.rate)
        self._nursery.start_soon(self._answer, order)

    async def _answer(self, order: DoStagingIo) -> None:
        try:
            outcome = await self._do(order.request)
        except IoRequestError as failure:
            outcome = failure.failure
        except OSError as error:
            outcome = IoFailure(
                f"the node's cache failed: {error.strerror or error}", is_node_fault=True
            )
        self._handle(IoCompleted(order.id, outcome))

    async def _do(self, chore: io_requests.StagingIo) -> object:
        match chore:
            case io_requests.Download() | io_requests.SendToPeer() | io_requests.Upload():
                return await self._transfer(chore)
            case io_requests.StatSource():
                return await self._proxies.stat(chore)
            case io_requests.CreateTaskFolder():
                return await self._hand_out(chore)
            case io_requests.CleanTaskFolder():
                await self._take_back(chore)
            case io_requests.RemoveCachedFile():
                self._checks.pop(chore.copy.name, None)
                await self._on_disk(self._store.remove, chore.copy)
            case io_requests.SetTransferRate():
                pass
            case _:
                assert_never(chore)
        return True

    async def _transfer(self, chore: io_requests.TransferIo) -> object:
        pacer = self._pacers[chore.token]
        try:
            with pacer.scope:
                if isinstance(chore, io_requests.Download):
                    return await self._fetch(chore, pacer)
                if isinstance(chore, io_requests.SendToPeer):
                    await self._lend(chore, pacer)
                else:
                    output = self._store.output_path(chore.credentials.user.uid, chore.folder)
                    await self._proxies.write(chore, str(output), pacer)
                return True
            return IoFailure("it was given up")
        finally:
            self._held_bytes += self._pacers.pop(chore.token).limited_bytes
            self._peers.forget(chore.token)

    async def _fetch(self, fetch: io_requests.Download, pacer: RateLimiter) -> CachedFile:
        async def store(piece: bytes) -> None:
            batch.extend(piece)
            if draft.length + len(batch) > copy.length:
                raise IoRequestError("it is longer than it was said to be")
            if len(batch) >= _BATCH_BYTES or draft.length + len(batch) == copy.length:
                await self._on_disk(draft.write, batch)
                batch.clear()

        async def store_paced(piece: bytes) -> None:
            await store(piece)
            await pacer.consume(len(piece))

        copy, origin, batch = fetch.copy, fetch.origin, bytearray()
        draft = await self._on_disk(self._store.create_partial, copy)
        try:
            if isinstance(origin, io_requests.FromSource):
                await self._proxies.read(origin, copy.length, fetch.timeout_s, store_paced)
            else:
                await self._peers.receive(
                    origin.address, fetch.token, pacer, fetch.timeout_s, store
                )
                if origin.checksum not in (None, draft.checksum):
                    raise IoRequestError(_CORRUPT)
            if draft.length != copy.length:
                raise IoRequestError("it was cut short")
            return await self._on_disk(self._store.commit, draft, copy)
        finally:
            with trio.CancelScope(shield=True):
                await self._on_disk(draft.discard)

    async def _lend(self, lend: io_requests.SendToPeer, pacer: RateLimiter) -> None:
        async with self._peers.sending(lend.token, pacer) as sink:
            if isinstance(lend.origin, CachedFile):
                await self._read_copy(lend.origin, sink)
            else:
                await self._proxies.read(lend.origin, lend.length, lend.timeout_s, sink)

    async def _read_copy(self, copy: CachedFile, sink: Sink) -> None:
        length = checksum = 0
        try:
            with await self._on_disk(self._store.path_of(copy).open, "rb") as file:
                while piece := await self._on_disk(file.read, 4 * CHUNK_BYTES):
                    length, checksum = length + len(piece), zlib.crc32(piece, checksum)
                    await sink(piece)
        except OSError as error:
            raise IoRequestError(
                f"its copy can't be read: {error.strerror}", is_lasting=True
            ) from None
        if (length, checksum) != (copy.length, copy.checksum):
            raise IoRequestError(_CORRUPT, is_lasting=True)

    async def _hand_out(self, chore: io_requests.CreateTaskFolder) -> io_requests.TaskPaths:
        store, user, path = self._store, chore.credentials.user, ""
        if not await self._on_disk(store.make_user_folder, user.uid) or user.uid not in self._users:
            await self._open_gate(user)
        if copy := chore.copy:
            async with self._checks[copy.name]:
                if not await self._on_disk(store.is_intact, copy):
                    raise IoRequestError(_CORRUPT)
            where = user.uid, chore.folder, copy, chore.file_name
            path = str(await self._on_disk(store.link_input, *where))
        if not chore.has_output:
            return io_requests.TaskPaths(path, "")
        output = await self._on_disk(store.make_output_folder, user.uid, chore.folder)
        return io_requests.TaskPaths(path, str(output))

    async def _open_gate(self, user: User) -> None:
        try:
            await self._proxies.do_locally(
                user, "open_gate", str(self._store.user_folder(user.uid))
            )
        except IoRequestError as failure:
            raise IoRequestError(failure.failure.text, is_lasting=True) from None
        self._users[user.uid] = user

    async def _take_back(self, chore: io_requests.CleanTaskFolder) -> None:
        take_back = partial(self._store.clean_task_folder, output_too=chore.remove_output)
        for path in await self._on_disk(take_back, chore.uid, chore.folder):
            if user := self._users.get(chore.uid):
                await self._proxies.do_locally(user, "clear", str(path))
