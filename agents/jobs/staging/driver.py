"""Takes each chore, and answers it. What may block is done in a thread or by a proxy."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import assert_never

import trio
from trio.to_thread import run_sync

from rackbank.agents.archives import PIECE_BYTES
from rackbank.agents.jobs.spawning import Spawner
from rackbank.agents.jobs.staging import Failed
from rackbank.agents.jobs.staging.pacing import Pacer
from rackbank.agents.jobs.staging.peers import Peers
from rackbank.agents.jobs.staging.proxies import Proxies, Sink
from rackbank.agents.jobs.staging.store import Store
from rackbank.scheduling.events import Completed, DoChore
from rackbank.scheduling.staging import chores
from rackbank.scheduling.staging.cache import Copy
from rackbank.scheduling.staging.chores import Fault
from rackbank.scheduling.wire.leases import User

_BATCH_BYTES = 1 << 20
_DISK_THREADS = 8
"""Of their own, so that a slow disk holds up nothing else that the agent does in threads."""
_CORRUPT = "its copy fails its checksum"


class StagingDriver:
    def __init__(
        self,
        store: Store,
        spawner: Spawner,
        peers: Peers,
        nursery: trio.Nursery,
        handle: Callable[[Completed], None],
    ) -> None:
        self._store, self._nursery, self._handle = store, nursery, handle
        self._proxies, self._peers = Proxies(spawner), peers
        self._on_disk = partial(run_sync, limiter=trio.CapacityLimiter(_DISK_THREADS))
        self._pacers: dict[str, Pacer] = {}
        self._checks = defaultdict[str, trio.Lock](trio.Lock)
        self._users: dict[int, User] = {}
        """Those who are known to reach their gates."""
        self._held_bytes = 0
        self.has_work = trio.Event()

    @property
    def background_bytes(self) -> int:
        return self._held_bytes + sum(pacer.held_bytes for pacer in self._pacers.values())

    def begin(self, order: DoChore) -> None:
        chore = order.chore
        if isinstance(chore, chores.Transfer):
            self._pacers[chore.token] = Pacer(chore.pace)
            self.has_work.set()
        if isinstance(chore, chores.Lend):
            self._peers.expect(chore.token)
        if isinstance(chore, chores.SetPace) and chore.token in self._pacers:
            self._pacers[chore.token].set(chore.pace)
        self._nursery.start_soon(self._answer, order)

    async def _answer(self, order: DoChore) -> None:
        try:
            outcome = await self._do(order.chore)
        except Failed as failure:
            outcome = failure.fault
        except OSError as error:
            outcome = Fault(f"the node's cache failed: {error.strerror or error}", is_nodes=True)
        self._handle(Completed(order.id, outcome))

    async def _do(self, chore: chores.Chore) -> object:
        match chore:
            case chores.Fetch() | chores.Lend() | chores.WriteBack():
                return await self._transfer(chore)
            case chores.Inspect():
                return await self._proxies.look(chore)
            case chores.HandOut():
                return await self._hand_out(chore)
            case chores.TakeBack():
                await self._take_back(chore)
            case chores.Remove():
                self._checks.pop(chore.copy.name, None)
                await self._on_disk(self._store.remove, chore.copy)
            case chores.SetPace():
                pass
            case _:
                assert_never(chore)
        return True

    async def _transfer(self, chore: chores.Transfer) -> object:
        pacer = self._pacers[chore.token]
        try:
            with pacer.scope:
                if isinstance(chore, chores.Fetch):
                    return await self._fetch(chore, pacer)
                if isinstance(chore, chores.Lend):
                    await self._lend(chore, pacer)
                else:
                    output = self._store.output_of(chore.reader.user.uid, chore.handout)
                    await self._proxies.write(chore, str(output), pacer)
                return True
            return Fault("it was given up")
        finally:
            self._held_bytes += self._pacers.pop(chore.token).held_bytes
            self._peers.forget(chore.token)

    async def _fetch(self, fetch: chores.Fetch, pacer: Pacer) -> Copy:
        async def store(piece: bytes) -> None:
            batch.extend(piece)
            if draft.length + len(batch) > copy.length:
                raise Failed("it is longer than it was said to be")
            if len(batch) >= _BATCH_BYTES or draft.length + len(batch) == copy.length:
                await self._on_disk(draft.write, batch)
                batch.clear()

        async def store_paced(piece: bytes) -> None:
            await store(piece)
            await pacer.spend(len(piece))

        copy, origin, batch = fetch.copy, fetch.origin, bytearray()
        draft = await self._on_disk(self._store.draft, copy)
        try:
            if isinstance(origin, chores.FromSource):
                await self._proxies.read(origin, copy.length, fetch.patience_s, store_paced)
            else:
                await self._peers.borrow(
                    origin.address, fetch.token, pacer, fetch.patience_s, store
                )
                if origin.checksum not in (None, draft.checksum):
                    raise Failed(_CORRUPT)
            if draft.length != copy.length:
                raise Failed("it was cut short")
            return await self._on_disk(self._store.keep, draft, copy)
        finally:
            with trio.CancelScope(shield=True):
                await self._on_disk(draft.discard)

    async def _lend(self, lend: chores.Lend, pacer: Pacer) -> None:
        async with self._peers.lending(lend.token, pacer) as sink:
            if isinstance(lend.origin, Copy):
                await self._read_copy(lend.origin, sink)
            else:
                await self._proxies.read(lend.origin, lend.length, lend.patience_s, sink)

    async def _read_copy(self, copy: Copy, sink: Sink) -> None:
        length = checksum = 0
        try:
            with await self._on_disk(self._store.path_of(copy).open, "rb") as file:
                while piece := await self._on_disk(file.read, 4 * PIECE_BYTES):
                    length, checksum = length + len(piece), zlib.crc32(piece, checksum)
                    await sink(piece)
        except OSError as error:
            raise Failed(f"its copy can't be read: {error.strerror}", is_lasting=True) from None
        if (length, checksum) != (copy.length, copy.checksum):
            raise Failed(_CORRUPT, is_lasting=True)

    async def _hand_out(self, chore: chores.HandOut) -> chores.Handed:
        store, user, path = self._store, chore.reader.user, ""
        if not await self._on_disk(store.make_gate, user.uid) or user.uid not in self._users:
            await self._open_gate(user)
        if copy := chore.copy:
            async with self._checks[copy.name]:
                if not await self._on_disk(store.is_sound, copy):
                    raise Failed(_CORRUPT)
            where = user.uid, chore.handout, copy, chore.file_name
            path = str(await self._on_disk(store.hand_out, *where))
        if not chore.has_output:
            return chores.Handed(path, "")
        output = await self._on_disk(store.make_room_for_output, user.uid, chore.handout)
        return chores.Handed(path, str(output))

    async def _open_gate(self, user: User) -> None:
        try:
            await self._proxies.do_locally(user, "open_gate", str(self._store.gate_of(user.uid)))
        except Failed as failure:
            raise Failed(failure.fault.text, is_lasting=True) from None
        self._users[user.uid] = user

    async def _take_back(self, chore: chores.TakeBack) -> None:
        take_back = partial(self._store.take_back, output_too=chore.output_too)
        for path in await self._on_disk(take_back, chore.uid, chore.handout):
            if user := self._users.get(chore.uid):
                await self._proxies.do_locally(user, "clear", str(path))
