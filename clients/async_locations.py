"""An asynchronous wrapper of `Locations`, for programs that run under Trio."""

from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Concatenate, ParamSpec, TypeVar

import trio

from rackbank.agents.locations.cluster import POLL_S, MoveWatcher
from rackbank.agents.locations.service import Locations
from rackbank.common.aliases import PathLike
from rackbank.topology.changes import Move
from rackbank.topology.layout import Topology

P = ParamSpec("P")
T = TypeVar("T")


def _in_thread(
    method: Callable[Concatenate[Locations, P], T],
) -> Callable[Concatenate["AsyncLocations", P], Awaitable[T]]:
    """Turns a blocking method of `Locations` into an async method that runs in a thread."""

    @wraps(method)
    async def call(self: "AsyncLocations", /, *args: P.args, **kwargs: P.kwargs) -> T:
        work = partial(method, self._locations, *args, **kwargs)
        return await trio.to_thread.run_sync(work, abandon_on_cancel=True)

    return call


class AsyncLocations:
    """`Locations` with methods to await. Each call runs in a thread, and may be cancelled."""

    def __init__(
        self,
        folder: PathLike | None = None,
        *,
        topology: Topology | PathLike | None = None,
        settings: PathLike | None = None,
    ) -> None:
        self._locations = Locations(folder, topology=topology, settings=settings)

    @property
    def warnings(self) -> tuple[str, ...]:
        return self._locations.warnings

    topology = _in_thread(Locations.topology)
    get_metric = _in_thread(Locations.get_metric)
    get_all_metrics = _in_thread(Locations.get_all_metrics)
    nearest = _in_thread(Locations.nearest)
    get_block_info = _in_thread(Locations.get_block_info)
    add_blocks = _in_thread(Locations.add_blocks)
    remove_blocks = _in_thread(Locations.remove_blocks)
    add_guest = _in_thread(Locations.add_guest)
    remove_guest = _in_thread(Locations.remove_guest)

    async def watch(self, path: str | None = None, *, every_s: float = 5.0) -> "AsyncWatch":
        """Subscribes to moves: `async for move in await locations.watch(): …`"""
        subscribe = partial(self._locations.watch, path, every_s=every_s)
        return AsyncWatch(await trio.to_thread.run_sync(subscribe, abandon_on_cancel=True))


class AsyncWatch:
    """The async iterator of `Move`s that `AsyncLocations.watch` returns."""

    def __init__(self, watch: MoveWatcher) -> None:
        self._watch = watch
        self._moves: list[Move] = []

    def __aiter__(self) -> "AsyncWatch":
        return self

    async def __anext__(self) -> Move:
        await trio.lowlevel.checkpoint()
        while not self._moves:
            # A cancellation waits for the poll, so that no move is lost.
            self._moves = (await trio.to_thread.run_sync(self._watch.poll))[::-1]
            if not self._moves:
                await trio.sleep(POLL_S)
        return self._moves.pop()
