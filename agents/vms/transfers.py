"""A guest's memory on its way between a monitor and a peer or a file.

A monitor is given one end of a socket pair, so it listens on no port. Between nodes the stream goes
over a sealed link, which only a member that knows the migration's token can open.
"""

import contextlib
import math
import socket
from collections.abc import Awaitable, Callable

import trio

from rackbank.agents.jobs.spawning import stream_of
from rackbank.agents.jobs.staging import Failed
from rackbank.agents.jobs.staging.pacing import Pacer
from rackbank.agents.jobs.staging.peers import Peers
from rackbank.agents.network.serving import BROKEN
from rackbank.agents.vms.monitor import Monitor
from rackbank.agents.vms.proxies import VmProxies, result_of
from rackbank.scheduling.wire.vms import Vm

STALL_S = 10.0
"""Near the end the guest is stopped, and a stall keeps it so for this long."""
TRANSFER_S = 3600.0
_PIECE_BYTES = 1 << 20
_AFTERMATH_S = 0.5


async def _together(*parts: Callable[[], Awaitable[None]]) -> None:
    """Raises the first `Failed`, in the order given. One fault soon brings the other about."""
    failures: dict[int, Failed] = {}

    async def run(place: int) -> None:
        try:
            await parts[place]()
            return
        except Failed as failure:
            failures[place] = failure
        except BROKEN:
            failures[len(parts)] = Failed("its monitor hung up")
        nursery.cancel_scope.relative_deadline = _AFTERMATH_S

    with trio.move_on_after(TRANSFER_S) as patience:
        async with trio.open_nursery() as nursery:
            for place in range(len(parts)):
                nursery.start_soon(run, place)
    if failures or patience.cancelled_caught:
        raise failures[min(failures)] if failures else Failed("it took more than an hour")


async def send_to_peer(monitor: Monitor, peers: Peers, token: str) -> None:
    async def relay() -> None:
        async with (
            stream_of(ours) as stream,
            peers.lending(token, Pacer(math.inf), STALL_S) as sink,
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


async def fetch_from_peer(monitor: Monitor, peers: Peers, token: str, address: str) -> None:
    async def relay() -> None:
        async def sink(piece: bytes) -> None:
            # A monitor may hang up once it has what it needs. It says itself whether it has.
            with contextlib.suppress(trio.BrokenResourceError):
                await stream.send_all(piece)

        async with stream_of(ours) as stream:
            await peers.borrow(address, token, Pacer(math.inf), 3 * STALL_S, sink)

    ours, theirs = socket.socketpair()
    with ours, theirs:
        await _together(relay, lambda: monitor.receive_guest(theirs))


async def freeze(monitor: Monitor, proxies: VmProxies, vm: Vm) -> None:
    async def send() -> None:
        await monitor.send_guest(theirs, is_live=False)
        await proxy.send("continue")

    ours, theirs = socket.socketpair()
    with ours, theirs:
        async with proxies.start(vm, "freeze", ours) as proxy:
            await _together(lambda: result_of(proxy), send)


async def thaw(monitor: Monitor, proxies: VmProxies, vm: Vm) -> None:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        async with proxies.start(vm, "thaw", ours) as proxy:
            await _together(lambda: result_of(proxy), lambda: monitor.receive_guest(theirs))
