"""Performs the I/O of staging: downloading inputs, giving them to tasks, and uploading outputs.

scheduling/staging/ decides what to transfer. Disk I/O runs in threads, and remote storage is opened
only by storage proxies, which run as the job's user.
"""

import contextlib
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import assert_never

import trio
from trio.to_thread import run_sync

from rackbank.agents.jobs.cache import CacheFolder
from rackbank.agents.jobs.children import ChildConnection, ProxyPool, Spawner, result_in
from rackbank.agents.jobs.peers import PeerTransfers, RateLimiter, Sink
from rackbank.agents.storage.remote import CHUNK_BYTES
from rackbank.common.aliases import Json
from rackbank.common.errors import OperationError
from rackbank.scheduling.events import DoStagingIo, IoCompleted
from rackbank.scheduling.leases.messages import User
from rackbank.scheduling.staging import io_requests as io
from rackbank.scheduling.staging.cache import CachedFile
from rackbank.scheduling.staging.inputs import PartScan
from rackbank.scheduling.staging.io_requests import FromSource, IoFailure, TaskPaths
from rackbank.scheduling.staging.messages import Credentials

PROXIES_PER_USER_MAX = 128
_GRACE_S = 1.0
"""The agent waits this much longer than a proxy, so that the proxy can report its own timeout."""
_CACHE_TIMEOUT_S = 30.0
_BATCH_BYTES = 1 << 20
_DISK_THREADS = 8
"""A separate pool, so that a slow disk holds up none of the agent's other threads."""
_CORRUPT = "its copy fails its checksum"


class StorageProxies:
    """Performs each operation in a new storage proxy. Every method raises `OperationError`."""

    def __init__(self, spawner: Spawner) -> None:
        # Two pools, so that a task's check never queues behind slow transfers.
        self._transfers = ProxyPool(spawner, PROXIES_PER_USER_MAX)
        self._others = ProxyPool(spawner, PROXIES_PER_USER_MAX)

    async def stat(self, request: io.StatSource) -> io.SourceStat:
        spec = {"operation": "stat", "source": request.source}
        extents = {"block": request.block, "part": request.part}
        async with self._start(request.credentials, request.timeout_s, spec | extents) as proxy:
            stat = io.SourceStat(*await proxy.result())
        return replace(stat, scan=PartScan(*stat.scan)) if stat.scan else stat

    async def read(self, origin: FromSource, length: int, timeout_s: float, sink: Sink) -> None:
        spec = {"operation": "read", "source": origin.source, "fingerprint": origin.fingerprint}
        extent = {"start": origin.start, "length": length}
        async with self._start(origin.credentials, timeout_s, spec | extent) as proxy:
            while True:
                match await proxy.receive():
                    case ("data", bytes(chunk)):
                        await sink(chunk)
                    case reply:
                        result_in(reply)
                        return

    async def write(self, upload: io.Upload, output: Path, limiter: RateLimiter) -> None:
        spec = {"operation": "write", "source": upload.target, "output": str(output)}
        async with self._start(upload.credentials, upload.timeout_s, spec) as proxy:
            while True:
                match await proxy.receive():
                    case ("ready", int(count)) if 0 < count <= CHUNK_BYTES:
                        await proxy.send("continue")
                        await limiter.consume(count)
                    case reply:
                        result_in(reply)
                        return

    async def in_cache(self, user: User, operation: str, path: Path) -> None:
        """Performs "claim_folder" or "remove_folder" on a folder in the node's cache."""
        spec = {"operation": operation, "source": str(path)}
        async with self._start(Credentials(user, ""), _CACHE_TIMEOUT_S, spec) as proxy:
            await proxy.result()

    @contextlib.asynccontextmanager
    async def _start(
        self, credentials: Credentials, timeout_s: float, spec: Json
    ) -> AsyncIterator[ChildConnection]:
        spec |= {"role": "storage_proxy", "timeout_s": timeout_s, "environment": credentials.access}
        pool = self._transfers if spec["operation"] in ("read", "write") else self._others
        try:
            async with pool.start(credentials.user, spec, timeout_s + _GRACE_S) as proxy:
                yield proxy
        except trio.TooSlowError:
            raise OperationError("it didn't answer in time") from None
        except (EOFError, trio.BrokenResourceError):
            raise OperationError("the process that had opened it ended") from None


@dataclass(eq=False)
class StagingDriver:
    """Performs each `DoStagingIo` effect in a Trio task, and answers it with `IoCompleted`."""

    _cache: CacheFolder
    _spawner: Spawner
    _peers: PeerTransfers
    _nursery: trio.Nursery
    _handle: Callable[[IoCompleted], None]

    def __post_init__(self) -> None:
        self._proxies = StorageProxies(self._spawner)
        self._on_disk = partial(run_sync, limiter=trio.CapacityLimiter(_DISK_THREADS))
        self._limiters: dict[str, RateLimiter] = {}
        self._verify_locks = defaultdict[str, trio.Lock](trio.Lock)
        self._users: dict[int, User] = {}
        """The users who are known to be able to reach their folders in the cache, by uid."""
        self._limited_bytes = 0
        self.has_work = trio.Event()
        """Set when a transfer starts, to wake the `LoadMonitor`."""

    @property
    def background_bytes(self) -> int:
        """The total bytes that rate-limited transfers have moved."""
        return self._limited_bytes + sum(each.limited_bytes for each in self._limiters.values())

    def begin(self, effect: DoStagingIo) -> None:
        """Does at once whatever a later request or a peer may rely on, and starts the rest."""
        request = effect.request
        if isinstance(request, io.TransferIo):
            self._limiters[request.token] = RateLimiter(request.rate)
            self.has_work.set()
        if isinstance(request, io.SendToPeer):
            self._peers.expect(request.token)
        if isinstance(request, io.SetTransferRate) and request.token in self._limiters:
            self._limiters[request.token].set_rate(request.rate)
        self._nursery.start_soon(self._complete, effect)

    async def _complete(self, effect: DoStagingIo) -> None:
        try:
            result = await self._perform(effect.request)
        except OperationError as error:
            result = IoFailure(str(error), error.is_permanent, retry_after_s=error.retry_after_s)
        except OSError as error:
            reason = f"the node's cache failed: {error.strerror or error}"
            result = IoFailure(reason, is_node_fault=True)
        self._handle(IoCompleted(effect.id, result))

    async def _perform(self, request: io.StagingIo) -> object:
        match request:
            case io.Download() | io.SendToPeer() | io.Upload():
                return await self._transfer(request)
            case io.StatSource():
                return await self._proxies.stat(request)
            case io.CreateTaskFolder():
                return await self._create_task_folder(request)
            case io.CleanTaskFolder():
                await self._clean_task_folder(request)
            case io.RemoveCachedFile():
                self._verify_locks.pop(request.copy.name, None)
                await self._on_disk(self._cache.remove, request.copy)
            case io.SetTransferRate():
                pass
            case _:
                assert_never(request)
        return True

    async def _transfer(self, request: io.TransferIo) -> object:
        limiter = self._limiters[request.token]
        try:
            with limiter.scope:
                if isinstance(request, io.Download):
                    return await self._download(request, limiter)
                if isinstance(request, io.SendToPeer):
                    await self._send_to_peer(request, limiter)
                else:
                    output = self._cache.output_path(request.credentials.user.uid, request.folder)
                    await self._proxies.write(request, output, limiter)
                return True
            return IoFailure("it was given up")
        finally:
            self._limited_bytes += self._limiters.pop(request.token).limited_bytes
            self._peers.forget(request.token)

    async def _download(self, download: io.Download, limiter: RateLimiter) -> CachedFile:
        async def store(chunk: bytes) -> None:
            batch.extend(chunk)
            if part.length + len(batch) > cached.length:
                raise OperationError("it is longer than it was said to be")
            if len(batch) >= _BATCH_BYTES or part.length + len(batch) == cached.length:
                await self._on_disk(part.write, batch)
                batch.clear()

        async def store_limited(chunk: bytes) -> None:
            await store(chunk)
            await limiter.consume(len(chunk))

        cached, origin, batch = download.copy, download.origin, bytearray()
        timeout_s = download.timeout_s
        part = await self._on_disk(self._cache.create_partial, cached)
        try:
            if isinstance(origin, FromSource):
                await self._proxies.read(origin, cached.length, timeout_s, store_limited)
            elif isinstance(origin, io.FromParts):
                for piece, length in origin.pieces:
                    await self._read(piece, length, timeout_s, store_limited)
            else:
                await self._peers.receive(origin.address, download.token, limiter, timeout_s, store)
                if origin.checksum not in (None, part.checksum):
                    raise OperationError(_CORRUPT)
            if part.length != cached.length:
                raise OperationError("it was cut short")
            return await self._on_disk(self._cache.commit, part, cached)
        finally:
            with trio.CancelScope(shield=True):
                await self._on_disk(part.discard)

    async def _send_to_peer(self, request: io.SendToPeer, limiter: RateLimiter) -> None:
        async with self._peers.sending(request.token, limiter) as sink:
            await self._read(request.origin, request.length, request.timeout_s, sink)

    async def _read(
        self, origin: FromSource | CachedFile, length: int, timeout_s: float, sink: Sink
    ) -> None:
        if isinstance(origin, CachedFile):
            await self._read_cached(origin, sink)
        else:
            await self._proxies.read(origin, length, timeout_s, sink)

    async def _read_cached(self, cached: CachedFile, sink: Sink) -> None:
        length = checksum = 0
        try:
            with await self._on_disk(self._cache.path_of(cached).open, "rb") as file:
                while chunk := await self._on_disk(file.read, 4 * CHUNK_BYTES):
                    length, checksum = length + len(chunk), zlib.crc32(chunk, checksum)
                    await sink(chunk)
        except OSError as error:
            reason = f"its copy can't be read: {error.strerror}"
            raise OperationError(reason, is_permanent=True) from None
        if (length, checksum) != (cached.length, cached.checksum):
            raise OperationError(_CORRUPT, is_permanent=True)

    async def _create_task_folder(self, request: io.CreateTaskFolder) -> TaskPaths:
        cache, user, path = self._cache, request.credentials.user, ""
        if not await self._on_disk(cache.make_user_folder, user.uid) or user.uid not in self._users:
            try:
                await self._proxies.in_cache(user, "claim_folder", cache.user_folder(user.uid))
            except OperationError as error:
                raise OperationError(str(error), is_permanent=True) from None
            self._users[user.uid] = user
        if cached := request.copy:
            async with self._verify_locks[cached.name]:
                if not await self._on_disk(cache.is_intact, cached):
                    raise OperationError(_CORRUPT)
            where = user.uid, request.folder, cached, request.file_name
            path = str(await self._on_disk(cache.link_input, *where))
        if not request.has_output:
            return TaskPaths(path, "")
        output = await self._on_disk(cache.make_output_folder, user.uid, request.folder)
        return TaskPaths(path, str(output))

    async def _clean_task_folder(self, request: io.CleanTaskFolder) -> None:
        clean = partial(self._cache.clean_task_folder, remove_output=request.remove_output)
        for path in await self._on_disk(clean, request.uid, request.folder):
            if user := self._users.get(request.uid):
                await self._proxies.in_cache(user, "remove_folder", path)
