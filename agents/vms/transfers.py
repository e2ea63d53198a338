"""Moves a guest's memory between QEMU and a peer or a file, and starts the proxies for VM files.

QEMU is given one end of a socket pair, so it listens on no port. Between nodes, the stream goes
over an encrypted connection, which only a member that knows the migration's token can open.
"""

import contextlib
import math
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import trio

from rackbank.agents.jobs.children import ChildConnection, ProxyPool, Spawner, stream_of
from rackbank.agents.jobs.peers import PeerTransfers, RateLimiter
from rackbank.agents.network.connections import CONNECTION_ERRORS
from rackbank.agents.vms.monitor import QemuMonitor
from rackbank.common.errors import OperationError
from rackbank.common.serialization import as_dict
from rackbank.scheduling.vms.messages import VmRecord

PROXIES_PER_USER_MAX = 32
OPERATION_TIMEOUT_S = 60.0
STALL_S = 10.0
"""The sender's timeout. It is short, since the guest is stopped near the end of a migration."""
TRANSFER_TIMEOUT_S = 3600.0
_CHUNK_BYTES = 1 << 20
_CANCEL_DELAY_S = 0.5


def child_spec(vm: VmRecord, role: str, **more: object) -> dict[str, object]:
    """The spec of a VM's launcher or proxy. "vm" is the record, by its serialized keys."""
    return {"role": role, "vm": as_dict(vm), "folder": vm.folder, **more}


async def result_of(child: ChildConnection) -> Any:
    """The reply of a VM's launcher or proxy. Raises `OperationError`."""
    try:
        return await child.result()
    except EOFError:
        raise OperationError("the process that acts for its user ended") from None


class VmProxies:
    """Performs each operation in a new VM proxy. Raises `OperationError` or `OSError`."""

    def __init__(self, spawner: Spawner) -> None:
        self._pool = ProxyPool(spawner, PROXIES_PER_USER_MAX)

    async def perform(self, vm: VmRecord, operation: str, **more: object) -> Any:
        with trio.move_on_after(OPERATION_TIMEOUT_S):
            async with self.start(vm, operation, None, **more) as proxy:
                return await result_of(proxy)
        raise OperationError(f"{vm.folder} doesn't answer")

    @contextlib.asynccontextmanager
    async def start(
        self, vm: VmRecord, operation: str, stream: socket.socket | None = None, **more: object
    ) -> AsyncIterator[ChildConnection]:
        """`stream`, a socket for the guest's memory, is passed to the proxy and closed here."""
        spec = child_spec(vm, "vm_proxy", operation=operation, **more)
        async with self._pool.start(vm.user, spec) as proxy:
            if stream:
                with stream:
                    await proxy.send("stream", passed=stream)
            yield proxy


async def _together(*parts: Callable[[], Awaitable[None]]) -> None:
    """Runs the parts concurrently, and raises the error of the first part listed that failed.

    One failure soon causes another, so the other parts get a moment to report a better reason.
    """
    errors: dict[int, OperationError] = {}

    async def run(index: int) -> None:
        try:
            await parts[index]()
            return
        except OperationError as error:
            errors[index] = error
        except CONNECTION_ERRORS:
            errors[len(parts)] = OperationError("its monitor hung up")
        nursery.cancel_scope.relative_deadline = _CANCEL_DELAY_S

    with trio.move_on_after(TRANSFER_TIMEOUT_S) as timeout:
        async with trio.open_nursery() as nursery:
            for index in range(len(parts)):
                nursery.start_soon(run, index)
    if errors or timeout.cancelled_caught:
        raise errors[min(errors)] if errors else OperationError("it took more than an hour")


async def send_guest(monitor: QemuMonitor, peers: PeerTransfers, token: str) -> None:
    async def relay() -> None:
        unlimited = RateLimiter(math.inf)
        async with stream_of(ours) as stream, peers.sending(token, unlimited, STALL_S) as sink:
            has_connected.set()
            while chunk := await stream.receive_some(_CHUNK_BYTES):
                await sink(chunk)

    async def send() -> None:
        await has_connected.wait()
        await monitor.send_guest(theirs, is_live=True)

    (ours, theirs), has_connected = socket.socketpair(), trio.Event()
    with ours, theirs:
        await _together(relay, send)


async def fetch_guest(monitor: QemuMonitor, peers: PeerTransfers, token: str, address: str) -> None:
    async def relay() -> None:
        async def sink(chunk: bytes) -> None:
            # QEMU may close its end once it has all that it needs, and reports that by QMP.
            with contextlib.suppress(trio.BrokenResourceError):
                await stream.send_all(chunk)

        async with stream_of(ours) as stream:
            await peers.receive(address, token, RateLimiter(math.inf), 3 * STALL_S, sink)

    ours, theirs = socket.socketpair()
    with ours, theirs:
        await _together(relay, lambda: monitor.receive_guest(theirs))


async def save_memory(monitor: QemuMonitor, proxies: VmProxies, vm: VmRecord) -> None:
    async def send() -> None:
        await monitor.send_guest(theirs, is_live=False)
        await proxy.send("continue")

    ours, theirs = socket.socketpair()
    with ours, theirs:
        async with proxies.start(vm, "save_memory", ours) as proxy:
            await _together(lambda: result_of(proxy), send)


async def restore_memory(monitor: QemuMonitor, proxies: VmProxies, vm: VmRecord) -> None:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        async with proxies.start(vm, "restore_memory", ours) as proxy:
            await _together(lambda: result_of(proxy), lambda: monitor.receive_guest(theirs))
