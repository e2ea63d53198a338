"""Links: long-lived TCP connections that carry the scheduler's messages between members.

A link goes one way. Its messages arrive in order or not at all. Messages that are queued when it
breaks are dropped, since the scheduler repeats what matters.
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
_CONNECT_TIMEOUT_S = 2.0
_RETRY_S = 0.1
_FRAME_BYTES = 1 << 20
_TURN_BYTES = 16 << 10
"""Messages beyond this size are delivered in turns, so that many links can't delay a period."""


class _SendQueue:
    """The encoded messages that are waiting to be sent to one peer."""

    def __init__(self) -> None:
        self.backlog: deque[bytes] = deque()
        self.bytes = 0
        self.has_backlog = trio.Event()

    def take_frame(self) -> bytes:
        payloads = _take(self.backlog, _FRAME_BYTES)
        self.bytes -= sum(map(len, payloads))
        frame: bytes = msgpack.packb(payloads)
        return frame


class Links:
    """A member's outgoing and incoming links. Each is opened on demand, and closed when idle."""

    def __init__(
        self, tcp: TcpTransport, nursery: trio.Nursery, deliver: Callable[[str, list[bytes]], None]
    ) -> None:
        self._tcp, self._nursery, self._deliver = tcp, nursery, deliver
        self._queues: dict[str, _SendQueue] = {}
        self._receivers: dict[str, trio.CancelScope] = {}
        self._turn = trio.StrictFIFOLock()
        tcp.on_link = lambda address, end: nursery.start_soon(self._receive, address, end)

    def send(self, address: str, payloads: list[bytes]) -> None:
        if (queue := self._queues.get(address)) is None:
            if len(self._queues) >= LINKS_MAX:
                return
            queue = self._queues[address] = _SendQueue()
            self._nursery.start_soon(self._send_backlog, address, queue)
        if queue.bytes < BACKLOG_BYTES_MAX:
            queue.backlog += payloads
            queue.bytes += sum(map(len, payloads))
            queue.has_backlog.set()

    async def _send_backlog(self, address: str, queue: _SendQueue) -> None:
        while queue.backlog:
            tried = len(queue.backlog)
            if end := await self._tcp.open_link(address, _CONNECT_TIMEOUT_S):
                async with end[0]:
                    with contextlib.suppress(*CONNECTION_ERRORS, trio.TooSlowError):
                        await self._send_frames(address, queue, end)
            else:
                queue.bytes -= sum(len(queue.backlog.popleft()) for _ in range(tried))
            await trio.sleep(_RETRY_S if end is None else _RETRY_S / 10)
        del self._queues[address]

    async def _send_frames(self, address: str, queue: _SendQueue, end: LinkEnd) -> None:
        stream, cipher = end
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Or stale data would arrive after a partition.
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * STALL_S))
        while True:
            if not queue.backlog:
                queue.has_backlog = trio.Event()
                with trio.fail_after(IDLE_S):
                    await queue.has_backlog.wait()
            # The peer never sends, so a readable socket means that the peer has closed it.
            if stream.socket.is_readable() or not self._tcp.is_link_allowed(address, cipher):
                return
            with trio.fail_after(4 * STALL_S):
                await stream.send_all(cipher.encrypt(queue.take_frame()))

    async def _receive(self, address: str, end: LinkEnd) -> None:
        async with end[0]:
            if earlier := self._receivers.pop(address, None):
                earlier.cancel()
            if len(self._receivers) >= LINKS_MAX:
                return
            with trio.CancelScope() as scope, contextlib.suppress(*CONNECTION_ERRORS):
                self._receivers[address] = scope
                try:
                    await self._read(address, end, scope)
                except (Rejected, Malformed) as error:
                    self._tcp.record_drop(error, address)
            if self._receivers.get(address) is scope:
                del self._receivers[address]

    async def _read(self, address: str, end: LinkEnd, scope: trio.CancelScope) -> None:
        (stream, cipher), data = end, bytearray()
        while True:
            scope.deadline = trio.current_time() + 2 * IDLE_S
            if not (chunk := await stream.receive_some(1 << 17)):
                return
            if scope.cancel_called or not self._tcp.is_link_allowed(address, cipher):
                return
            data += chunk
            payloads: list[bytes] = []
            while len(data) >= (header := encryption.LENGTH_BYTES):
                if len(data) < (size := header + encryption.frame_length(bytes(data[:header]))):
                    break
                payloads += _payloads(cipher.decrypt(bytes(data[header:size])))
                del data[:size]
            if sum(map(len, payloads)) > _TURN_BYTES:
                await self._deliver_in_turns(address, deque(payloads))
            elif payloads:
                self._deliver(address, payloads)

    async def _deliver_in_turns(self, address: str, payloads: deque[bytes]) -> None:
        while payloads:
            async with self._turn:
                self._deliver(address, _take(payloads, _TURN_BYTES))


def _take(payloads: deque[bytes], size: int) -> list[bytes]:
    """Removes the first messages, until they have reached a size."""
    taken = []
    while payloads and size > 0:
        taken.append(payloads.popleft())
        size -= len(taken[-1])
    return taken


def _payloads(frame: bytes) -> list[bytes]:
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(payloads := msgpack.unpackb(frame), list):
            return payloads
    raise Malformed("not a list of messages")
