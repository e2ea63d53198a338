"""Streams of bytes between two members, for cached files and for the memory of migrating VMs.

The receiver connects to the sender and presents a token that both were given. The sender then sends
encrypted frames. An empty frame says that the stream is complete and was read intact.
"""

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable

import trio

from rackbank.agents.network.connections import CONNECTION_ERRORS
from rackbank.agents.network.endpoint import LinkEnd, TcpTransport
from rackbank.common.errors import OperationError
from rackbank.hierarchy.wire import encryption
from rackbank.hierarchy.wire.encryption import Rejected

_SLACK_S = 0.05
_CHUNK_BYTES_MIN, _CHUNK_BYTES_MAX = 16 << 10, 1 << 20

CONNECT_TIMEOUT_S = 15.0
STALL_S = 60.0
"""The sender's timeout. It is long, since a throttled receiver takes seconds to make room."""

Sink = Callable[[bytes], Awaitable[None]]
"""Takes each chunk of a transfer, in order."""


class RateLimiter:
    """Holds one transfer to a rate, in bytes per second, that may change at any moment."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self.scope = trio.CancelScope()
        """Surrounds the whole transfer. A rate of 0 cancels it."""
        self.limited_bytes = 0
        """The bytes that were transferred while the rate was finite."""
        self._due_at = -math.inf
        self._pause = trio.CancelScope()

    @property
    def chunk_bytes(self) -> int:
        """A chunk size that is small enough to keep a slow transfer free of bursts."""
        return int(max(_CHUNK_BYTES_MIN, min(self._rate * _SLACK_S, _CHUNK_BYTES_MAX)))

    def set_rate(self, rate: float) -> None:
        if not rate:
            self.scope.cancel()
            return
        now = trio.current_time()
        owed_bytes = (self._due_at - now) * self._rate if self._due_at > now else 0.0
        self._rate = rate
        self._due_at = self._pause.deadline = now + owed_bytes / rate

    async def consume(self, count: int) -> None:
        """Waits for as long as `count` bytes take at the rate."""
        if self._rate < math.inf:
            self.limited_bytes += count
            self._due_at = max(self._due_at, trio.current_time() - _SLACK_S) + count / self._rate
            with trio.move_on_at(self._due_at) as self._pause:
                await trio.sleep_forever()


class PeerTransfers:
    """Sends and receives the streams. A transfer that fails raises `OperationError`."""

    def __init__(self, tcp: TcpTransport) -> None:
        self._tcp = tcp
        self._expected: dict[str, tuple[trio.Event, list[LinkEnd]]] = {}
        tcp.on_file_request = self._on_connection

    def expect(self, token: str) -> None:
        """Accepts one connection with this token. Call this before telling the receiver."""
        self._expected[token] = trio.Event(), []

    def forget(self, token: str) -> None:
        for stream, _ in self._expected.pop(token, (None, []))[1]:
            stream.socket.close()

    @contextlib.asynccontextmanager
    async def sending(
        self, token: str, limiter: RateLimiter, stall_s: float = STALL_S
    ) -> AsyncIterator[Sink]:
        """Waits for the receiver, and yields a sink. Leaving without an error ends the stream."""

        async def send(chunk: bytes) -> None:
            try:
                with trio.fail_after(stall_s):
                    await stream.send_all(cipher.encrypt(chunk))
            except (*CONNECTION_ERRORS, trio.TooSlowError):
                raise OperationError("its peer hung up") from None

        async def send_limited(chunk: bytes) -> None:
            while chunk:
                part, chunk = chunk[: limiter.chunk_bytes], chunk[limiter.chunk_bytes :]
                await send(part)
                await limiter.consume(len(part))

        has_connected, ends = self._expected[token]
        with trio.move_on_after(CONNECT_TIMEOUT_S):
            await has_connected.wait()
        if not ends:
            raise OperationError("its peer never called")
        stream, cipher = ends[0]
        yield send_limited
        await send(b"")

    async def receive(
        self, address: str, token: str, limiter: RateLimiter, timeout_s: float, sink: Sink
    ) -> None:
        async def receive_exactly(count: int) -> bytes:
            data = bytearray()
            while len(data) < count:
                wanted = min(count - len(data), limiter.chunk_bytes)
                try:
                    with trio.fail_after(timeout_s):
                        more = await stream.receive_some(wanted)
                except trio.TooSlowError:
                    raise OperationError("it sent nothing for too long") from None
                except CONNECTION_ERRORS:
                    more = b""
                if not (more and self._tcp.is_link_allowed(address, cipher)):
                    raise OperationError("it hung up")
                data += more
                await limiter.consume(len(more))
            return bytes(data)

        async def receive_frame() -> bytes:
            length = encryption.frame_length(await receive_exactly(encryption.LENGTH_BYTES))
            return cipher.decrypt(await receive_exactly(length))

        if (end := await self._tcp.open_link(address, timeout_s, token)) is None:
            raise OperationError("it didn't answer")
        stream, cipher = end
        async with stream:
            try:
                while chunk := await receive_frame():
                    await sink(chunk)
            except Rejected as error:
                self._tcp.record_drop(error, address)
                raise OperationError("what it sent was damaged on the way") from None

    def _on_connection(self, token: str, end: LinkEnd) -> None:
        has_connected, ends = self._expected.get(token, (None, []))
        if has_connected is None or ends:
            end[0].socket.close()
        else:
            ends.append(end)
            has_connected.set()
