"""Lasting connections between members, for their messages about jobs.

A link goes one way. Its messages arrive in order or not at all: whatever waits when it breaks is
dropped, since the sender repeats what matters.
"""

import contextlib
import socket
from collections import deque
from collections.abc import Callable

import msgpack
import trio

from rackbank.agents.network.connections import CONNECTION_ERRORS
from rackbank.agents.network.endpoint import LinkEnd, TcpTransport
from rackbank.common.codec import Malformed
from rackbank.hierarchy.wire import encryption
from rackbank.hierarchy.wire.encryption import Rejected

LINKS_MAX = 20_000
"""In each direction."""
BACKLOG_BYTES_MAX = 32 << 20
IDLE_S = 30.0
STALL_S = 5.0
_CONNECT_S = 2.0
_RETRY_S = 0.1
_FRAME_BYTES = 1 << 20


class _SendQueue:
    def __init__(self) -> None:
        self.backlog: deque[bytes] = deque()
        self.bytes = 0
        self.has_backlog = trio.Event()

    def take_frame(self) -> bytes:
        payloads, size = [], 0
        while self.backlog and size < _FRAME_BYTES:
            payloads.append(self.backlog.popleft())
            size += len(payloads[-1])
        self.bytes -= size
        frame: bytes = msgpack.packb(payloads)
        return frame


class Links:
    def __init__(
        self,
        exchanges: TcpTransport,
        nursery: trio.Nursery,
        deliver: Callable[[str, list[bytes]], None],
    ) -> None:
        self._exchanges, self._nursery, self._deliver = exchanges, nursery, deliver
        self._outlets: dict[str, _SendQueue] = {}
        self._inlets: dict[str, trio.CancelScope] = {}
        exchanges.on_link = lambda address, end: nursery.start_soon(self._receive, address, end)

    def send(self, address: str, payloads: list[bytes]) -> None:
        if (outlet := self._outlets.get(address)) is None:
            if len(self._outlets) >= LINKS_MAX:
                return
            outlet = self._outlets[address] = _SendQueue()
            self._nursery.start_soon(self._keep_sending, address, outlet)
        if outlet.bytes < BACKLOG_BYTES_MAX:
            outlet.backlog += payloads
            outlet.bytes += sum(map(len, payloads))
            outlet.has_backlog.set()

    async def _keep_sending(self, address: str, outlet: _SendQueue) -> None:
        while outlet.backlog:
            tried = len(outlet.backlog)
            if end := await self._exchanges.open_link(address, _CONNECT_S):
                async with end[0]:
                    with contextlib.suppress(*CONNECTION_ERRORS, trio.TooSlowError):
                        await self._pump(address, outlet, end)
            else:
                outlet.bytes -= sum(len(outlet.backlog.popleft()) for _ in range(tried))
            await trio.sleep(_RETRY_S if end is None else _RETRY_S / 10)
        del self._outlets[address]

    async def _pump(self, address: str, outlet: _SendQueue, end: LinkEnd) -> None:
        stream, frames = end
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Or a partition's backlog would arrive stale.
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * STALL_S))
        while True:
            if not outlet.backlog:
                outlet.has_backlog = trio.Event()
                with trio.fail_after(IDLE_S):
                    await outlet.has_backlog.wait()
            # The peer never speaks, so a readable socket is one that it has closed.
            if stream.socket.is_readable() or not self._exchanges.is_link_allowed(address, frames):
                return
            with trio.fail_after(4 * STALL_S):
                await stream.send_all(frames.encrypt(outlet.take_frame()))

    async def _receive(self, address: str, end: LinkEnd) -> None:
        async with end[0]:
            if earlier := self._inlets.pop(address, None):
                earlier.cancel()
            if len(self._inlets) >= LINKS_MAX:
                return
            with trio.CancelScope() as scope, contextlib.suppress(*CONNECTION_ERRORS):
                self._inlets[address] = scope
                try:
                    await self._read(address, end, scope)
                except (Rejected, Malformed) as fault:
                    self._exchanges.record_drop(fault, address)
            if self._inlets.get(address) is scope:
                del self._inlets[address]

    async def _read(self, address: str, end: LinkEnd, scope: trio.CancelScope) -> None:
        (stream, frames), data = end, bytearray()
        while True:
            scope.deadline = trio.current_time() + 2 * IDLE_S
            if not (chunk := await stream.receive_some(1 << 17)):
                return
            if scope.cancel_called or not self._exchanges.is_link_allowed(address, frames):
                return
            data += chunk
            payloads: list[bytes] = []
            while len(data) >= (header := encryption.LENGTH_BYTES):
                if len(data) < (size := header + encryption.frame_length(bytes(data[:header]))):
                    break
                payloads += _payloads(frames.decrypt(bytes(data[header:size])))
                del data[:size]
            if payloads:
                self._deliver(address, payloads)


def _payloads(frame: bytes) -> list[bytes]:
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(payloads := msgpack.unpackb(frame), list):
            return payloads
    raise Malformed("not a list of messages")
