"""The agent's end of each proxy, and of a launcher's first words.

A guest's memory on its way between a monitor and a peer or a file.

A monitor is given one end of a socket pair, so it listens on no port. Between nodes the stream goes
over a sealed link, which only a member that knows the migration's token can open.
"""

import contextlib
import math
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import trio

from rackbank.agents.jobs.children import ChildConnection, ProxyPool, Spawner, stream_of
from rackbank.agents.jobs.errors import IoRequestError
from rackbank.agents.jobs.peers import PeerTransfers, RateLimiter
from rackbank.agents.network.connections import CONNECTION_ERRORS
from rackbank.agents.vms.monitor import VmMonitor
from rackbank.common.serialization import as_dict
from rackbank.scheduling.vms.messages import VmRecord

PROXIES_PER_USER_MAX = 32
OPERATION_TIMEOUT_S = 60.0

STALL_S = 10.0
"""Near the end the guest is stopped, and a stall keeps it so for this long."""
TRANSFER_S = 3600.0
_PIECE_BYTES = 1 << 20
_AFTERMATH_S = 0.5


def vm_spec(vm: VmRecord, role: str, **more: object) -> dict[str, object]:
    return {"role": role, "vm": as_dict(vm), "folder": vm.folder, **more}


async def result_of(child: ChildConnection) -> Any:
    """The reply of a VM's launcher or proxy. Raises `IoRequestError`."""
    try:
        return await child.result()
    except EOFError:
        raise IoRequestError("the process that acts for its user ended") from None


class VmProxies:
    """Each method raises `IoRequestError` or `OSError`."""

    def __init__(self, spawner: Spawner) -> None:
        self._pool = ProxyPool(spawner, PROXIES_PER_USER_MAX)

    async def do(self, vm: VmRecord, chore: str, **more: object) -> Any:
        with trio.move_on_after(OPERATION_TIMEOUT_S):
            async with self.start(vm, chore, None, **more) as proxy:
                return await result_of(proxy)
        raise IoRequestError(f"{vm.folder} doesn't answer")

    @contextlib.asynccontextmanager
    async def start(
        self, vm: VmRecord, chore: str, given: socket.socket | None = None, **more: object
    ) -> AsyncIterator[ChildConnection]:
        """`given` is passed on to it, and closed here."""
        terms = vm_spec(vm, "vm_proxy", operation=chore, **more)
        async with self._pool.start(vm.user, terms) as proxy:
            if given:
                with given:
                    await proxy.send("stream", passed=given)
            yield proxy


async def _together(*parts: Callable[[], Awaitable[None]]) -> None:
    """Raises the first `IoRequestError`, in the order given. One fault soon brings the other about."""
    failures: dict[int, IoRequestError] = {}

    async def run(place: int) -> None:
        try:
            await parts[place]()
            return
        except IoRequestError as failure:
            failures[place] = failure
        except CONNECTION_ERRORS:
            failures[len(parts)] = IoRequestError("its monitor hung up")
        nursery.cancel_scope.relative_deadline = _AFTERMATH_S

    with trio.move_on_after(TRANSFER_S) as patience:
        async with trio.open_nursery() as nursery:
            for place in range(len(parts)):
                nursery.start_soon(run, place)
    if failures or patience.cancelled_caught:
        raise failures[min(failures)] if failures else IoRequestError("it took more than an hour")


async def send_to_peer(monitor: VmMonitor, peers: PeerTransfers, token: str) -> None:
    async def relay() -> None:
        async with (
            stream_of(ours) as stream,
            peers.sending(token, RateLimiter(math.inf), STALL_S) as sink,
        ):
            has_called.set()
            while piece := await stream.receive_some(_PIECE_BYTES):
                await sink(piece)

    async def send() -> None:
        await has_called.wait()
        await monitor.send_guest(theirs, is_live=True)

    (ours, theirs), has_called = socket.socketpair(), trio.Event()
    with ours, theirs:
        await _together(relay, send)


async def fetch_from_peer(
    monitor: VmMonitor, peers: PeerTransfers, token: str, address: str
) -> None:
    async def relay() -> None:
        async def sink(piece: bytes) -> None:
            # A monitor may hang up once it has what it needs. It says itself whether it has.
            with contextlib.suppress(trio.BrokenResourceError):
                await stream.send_all(piece)

        async with stream_of(ours) as stream:
            await peers.receive(address, token, RateLimiter(math.inf), 3 * STALL_S, sink)

    ours, theirs = socket.socketpair()
    with ours, theirs:
        await _together(relay, lambda: monitor.receive_guest(theirs))


async def save_memory(monitor: VmMonitor, proxies: VmProxies, vm: VmRecord) -> None:
    async def send() -> None:
        await monitor.send_guest(theirs, is_live=False)
        await proxy.send("continue")

    ours, theirs = socket.socketpair()
    with ours, theirs:
        async with proxies.start(vm, "freeze", ours) as proxy:
            await _together(lambda: result_of(proxy), send)


async def restore_memory(monitor: VmMonitor, proxies: VmProxies, vm: VmRecord) -> None:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        async with proxies.start(vm, "thaw", ours) as proxy:
            await _together(lambda: result_of(proxy), lambda: monitor.receive_guest(theirs))
