"""Holds one transfer to a pace that may change at any moment.

Files between caches, and guests between monitors.

The borrower calls with a token, and is sent sealed frames.

An empty frame says that all has been sent, and that it was sound.
"""

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable

import trio

from rackbank.agents.jobs.errors import IoRequestError
from rackbank.agents.network.connections import CONNECTION_ERRORS
from rackbank.agents.network.endpoint import LinkEnd, TcpTransport
from rackbank.hierarchy.wire import encryption
from rackbank.hierarchy.wire.encryption import Rejected

_SLACK_S = 0.05
_PIECE_BYTES_MIN, _PIECE_BYTES_MAX = 16 << 10, 1 << 20

CONNECT_TIMEOUT_S = 15.0
STALL_S = 60.0
"""A borrower that is held to a trickle takes a few seconds to make room for more."""

Sink = Callable[[bytes], Awaitable[None]]


class RateLimiter:
    def __init__(self, pace: float) -> None:
        self._pace = pace
        self.scope = trio.CancelScope()
        """Around the whole transfer."""
        self.limited_bytes = 0
        """Those that moved while it had a limit."""
        self._due_at = -math.inf
        self._pause = trio.CancelScope()

    @property
    def chunk_bytes(self) -> int:
        """Little enough that a slow transfer comes in no bursts."""
        return int(max(_PIECE_BYTES_MIN, min(self._pace * _SLACK_S, _PIECE_BYTES_MAX)))

    def set_rate(self, pace: float) -> None:
        if not pace:
            self.scope.cancel()
            return
        now = trio.current_time()
        owed_bytes = (self._due_at - now) * self._pace if self._due_at > now else 0.0
        self._pace = pace
        self._due_at = self._pause.deadline = now + owed_bytes / pace

    async def consume(self, count: int) -> None:
        if self._pace < math.inf:
            self.limited_bytes += count
            self._due_at = max(self._due_at, trio.current_time() - _SLACK_S) + count / self._pace
            with trio.move_on_at(self._due_at) as self._pause:
                await trio.sleep_forever()


class PeerTransfers:
    def __init__(self, exchanges: TcpTransport) -> None:
        self._exchanges = exchanges
        self._expected: dict[str, tuple[trio.Event, list[LinkEnd]]] = {}
        exchanges.on_file_request = self._on_pull

    def expect(self, token: str) -> None:
        """Before the borrower is told that it may call."""
        self._expected[token] = trio.Event(), []

    def forget(self, token: str) -> None:
        for stream, _ in self._expected.pop(token, (None, []))[1]:
            stream.socket.close()

    @contextlib.asynccontextmanager
    async def sending(
        self, token: str, pacer: RateLimiter, stall_s: float = STALL_S
    ) -> AsyncIterator[Sink]:
        async def send(piece: bytes) -> None:
            try:
                with trio.fail_after(stall_s):
                    await stream.send_all(frames.encrypt(piece))
            except (*CONNECTION_ERRORS, trio.TooSlowError):
                raise IoRequestError("its peer hung up") from None

        async def send_paced(piece: bytes) -> None:
            while piece:
                part, piece = piece[: pacer.chunk_bytes], piece[pacer.chunk_bytes :]
                await send(part)
                await pacer.consume(len(part))

        has_called, ends = self._expected[token]
        with trio.move_on_after(CONNECT_TIMEOUT_S):
            await has_called.wait()
        if not ends:
            raise IoRequestError("its peer never called")
        stream, frames = ends[0]
        yield send_paced
        await send(b"")

    async def receive(
        self, address: str, token: str, pacer: RateLimiter, patience_s: float, sink: Sink
    ) -> None:
        async def receive(count: int) -> bytes:
            data = bytearray()
            while len(data) < count:
                try:
                    with trio.fail_after(patience_s):
                        more = await stream.receive_some(min(count - len(data), pacer.chunk_bytes))
                except trio.TooSlowError:
                    raise IoRequestError("it sent nothing for too long") from None
                except CONNECTION_ERRORS:
                    more = b""
                if not (more and self._exchanges.is_link_allowed(address, frames)):
                    raise IoRequestError("it hung up")
                data += more
                await pacer.consume(len(more))
            return bytes(data)

        if (end := await self._exchanges.open_link(address, patience_s, token)) is None:
            raise IoRequestError("it didn't answer")
        stream, frames = end
        async with stream:
            try:
                while piece := frames.decrypt(
                    await receive(encryption.frame_length(await receive(encryption.LENGTH_BYTES)))
                ):
                    await sink(piece)
            except Rejected as fault:
                self._exchanges.record_drop(fault, address)
                raise IoRequestError("what it sent was damaged on the way") from None

    def _on_pull(self, token: str, end: LinkEnd) -> None:
        has_called, ends = self._expected.get(token, (None, []))
        if has_called is None or ends:
            end[0].socket.close()
        else:
            ends.append(end)
            has_called.set()
