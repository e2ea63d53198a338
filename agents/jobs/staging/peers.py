"""Files between caches, and guests between monitors.

The borrower calls with a token, and is sent sealed frames.

An empty frame says that all has been sent, and that it was sound.
"""

import contextlib
from collections.abc import AsyncIterator

import trio

from rackbank.agents.jobs.staging import Failed
from rackbank.agents.jobs.staging.pacing import Pacer
from rackbank.agents.jobs.staging.proxies import Sink
from rackbank.agents.network.exchanges import Exchanges, LinkEnd
from rackbank.agents.network.serving import BROKEN
from rackbank.hierarchy.wire import streams
from rackbank.hierarchy.wire.sealing import Rejected

CALL_S = 15.0
STALL_S = 60.0
"""A borrower that is held to a trickle takes a few seconds to make room for more."""


class Peers:
    def __init__(self, exchanges: Exchanges) -> None:
        self._exchanges = exchanges
        self._expected: dict[str, tuple[trio.Event, list[LinkEnd]]] = {}
        exchanges.take_pull = self._on_pull

    def expect(self, token: str) -> None:
        """Before the borrower is told that it may call."""
        self._expected[token] = trio.Event(), []

    def forget(self, token: str) -> None:
        for stream, _ in self._expected.pop(token, (None, []))[1]:
            stream.socket.close()

    @contextlib.asynccontextmanager
    async def lending(
        self, token: str, pacer: Pacer, stall_s: float = STALL_S
    ) -> AsyncIterator[Sink]:
        async def send(piece: bytes) -> None:
            try:
                with trio.fail_after(stall_s):
                    await stream.send_all(frames.seal(piece))
            except (*BROKEN, trio.TooSlowError):
                raise Failed("its peer hung up") from None

        async def send_paced(piece: bytes) -> None:
            while piece:
                part, piece = piece[: pacer.piece_bytes], piece[pacer.piece_bytes :]
                await send(part)
                await pacer.spend(len(part))

        has_called, ends = self._expected[token]
        with trio.move_on_after(CALL_S):
            await has_called.wait()
        if not ends:
            raise Failed("its peer never called")
        stream, frames = ends[0]
        yield send_paced
        await send(b"")

    async def borrow(
        self, address: str, token: str, pacer: Pacer, patience_s: float, sink: Sink
    ) -> None:
        async def receive(count: int) -> bytes:
            data = bytearray()
            while len(data) < count:
                try:
                    with trio.fail_after(patience_s):
                        more = await stream.receive_some(min(count - len(data), pacer.piece_bytes))
                except trio.TooSlowError:
                    raise Failed("it sent nothing for too long") from None
                except BROKEN:
                    more = b""
                if not (more and self._exchanges.may_link(address, frames)):
                    raise Failed("it hung up")
                data += more
                await pacer.spend(len(more))
            return bytes(data)

        if (end := await self._exchanges.open_link(address, patience_s, token)) is None:
            raise Failed("it didn't answer")
        stream, frames = end
        async with stream:
            try:
                while piece := frames.open(
                    await receive(streams.frame_length(await receive(streams.LENGTH_BYTES)))
                ):
                    await sink(piece)
            except Rejected as fault:
                self._exchanges.note(fault, address)
                raise Failed("what it sent was damaged on the way") from None

    def _on_pull(self, token: str, end: LinkEnd) -> None:
        has_called, ends = self._expected.get(token, (None, []))
        if has_called is None or ends:
            end[0].socket.close()
        else:
            ends.append(end)
            has_called.set()
