"""Requests between members: one to a TCP connection, on the same port as the datagrams."""

import contextlib
import secrets
import socket
from collections.abc import Awaitable, Callable

import trio

from rackbank.agents.network.addresses import family_of
from rackbank.agents.network.datagrams import Drops, numeric_address
from rackbank.agents.network.faults import Faults
from rackbank.agents.network.serving import (
    BROKEN,
    LARGE_BYTES,
    LARGE_FRAMES_MAX,
    receive_exactly,
    serve,
)
from rackbank.common.codec import Malformed
from rackbank.hierarchy.wire import streams
from rackbank.hierarchy.wire.codec import REPLIES, REQUESTS
from rackbank.hierarchy.wire.local import Reply, Request, Result
from rackbank.hierarchy.wire.requests import Done, Link, PeerReply, PeerRequest
from rackbank.hierarchy.wire.sealing import ClusterKey, Rejected, Sealer
from rackbank.topology.address import join_address, split_address

CONNECTIONS_MAX = 256
"""In each direction. Together they stay under the usual limit of 1,024 descriptors."""
STRANGERS_MAX = 128
"""Of those, without the key as yet. The oldest makes way, so idle ones can't keep members out."""
GREETING_S = 2.0
EXCHANGE_S = 10.0

Answerer = Callable[[Request], Awaitable[Reply]]
LinkEnd = tuple[trio.SocketStream, streams.ManyFrames]
_Keep = Callable[[LinkEnd], None]


def _link_end(stream: trio.SocketStream, key: ClusterKey, *nonces: bytes) -> LinkEnd:
    """With a descriptor of its own, which outlives the exchange and its place among the limit."""
    return trio.SocketStream(stream.socket.dup()), streams.ManyFrames(key, *nonces)


class Exchanges:
    def __init__(
        self, address: str, sealer: Sealer, drops: Drops, faults: Faults | None = None
    ) -> None:
        """The sealer says which keys are in use, and which a peer has."""
        self._address = address
        self._sealer = sealer
        self._drops = drops
        self._faults = faults
        self._strangers: dict[trio.CancelScope, None] = {}
        """Connections that have yet to show the key, the oldest first."""
        self._large_frames = trio.CapacityLimiter(LARGE_FRAMES_MAX)
        self._calls = trio.CapacityLimiter(CONNECTIONS_MAX)
        self._listener = socket.create_server(
            split_address(address), family=family_of(address), backlog=4096
        )
        self.take_link: Callable[[str, LinkEnd], None] | None = None
        self.take_pull: Callable[[str, LinkEnd], None] | None = None
        """It is given the token, where `take_link` is given the caller's address."""

    async def call(self, address: str, request: PeerRequest, silence_s: float) -> PeerReply | None:
        """The peer's reply; None if it is silent, unreachable or not of this cluster."""
        return await self._try(address, request, silence_s, None)

    async def open_link(self, address: str, silence_s: float, token: str = "") -> LinkEnd | None:
        opened: list[LinkEnd] = []
        await self._try(address, Link(self._address, token), silence_s, opened.append)
        return opened[0] if opened else None

    def may_link(self, address: str, frames: streams.ManyFrames) -> bool:
        """Whether a link may go on: its key still holds, and no rehearsed fault cuts it."""
        is_cut = self._faults is not None and self._faults.blocks_calls(address)
        return frames.key.prefix in self._sealer.keys and not is_cut

    async def _try(
        self, address: str, request: PeerRequest, silence_s: float, keep: _Keep | None
    ) -> PeerReply | None:
        async with self._calls:
            with trio.move_on_after(silence_s) as patience:
                try:
                    return await self._call(address, request, patience, keep)
                except BROKEN:
                    pass
                except (Rejected, Malformed) as fault:
                    self.note(fault, address)
        return None

    async def serve(self, answer: Answerer) -> None:
        async def attend(stream: trio.SocketStream) -> None:
            address = join_address(*stream.socket.getpeername()[:2])
            with trio.move_on_after(GREETING_S) as patience:
                try:
                    await self._attend(stream, answer, patience)
                except (Rejected, Malformed) as fault:
                    self.note(fault, address)

        await serve(self._listener, attend, CONNECTIONS_MAX)

    async def _call(
        self, address: str, request: PeerRequest, patience: trio.CancelScope, keep: _Keep | None
    ) -> PeerReply:
        if self._faults and self._faults.blocks_calls(address):
            await trio.sleep_forever()
        key = self._sealer.key_for(address)
        with trio.socket.socket(family_of(self._address)) as connection:
            await connection.bind((split_address(self._address)[0], 0))
            await connection.connect(numeric_address(address))
            stream = trio.SocketStream(connection)
            nonce = secrets.token_bytes(streams.NONCE_BYTES)
            await stream.send_all(streams.greeting(key, nonce))
            their_nonce = await receive_exactly(stream, streams.NONCE_BYTES)
            patience.deadline = trio.current_time() + EXCHANGE_S
            outward, inward = streams.exchange(key, nonce, their_nonce)
            await stream.send_all(outward.seal(REQUESTS.encode(request)))
            reply = REPLIES.decode(await self._receive_frame(stream, inward))
            if keep and reply == Done():
                keep(_link_end(stream, key, nonce, their_nonce))
            return reply

    async def _attend(
        self, stream: trio.SocketStream, answer: Answerer, patience: trio.CancelScope
    ) -> None:
        self._strangers[patience] = None
        if len(self._strangers) > STRANGERS_MAX:
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.cancel()
        try:
            greeting = await receive_exactly(stream, streams.GREETING_BYTES)
        finally:
            self._strangers.pop(patience, None)
        key, their_nonce = streams.check_greeting(self._sealer.keys, greeting)
        patience.deadline = trio.current_time() + EXCHANGE_S
        nonce = secrets.token_bytes(streams.NONCE_BYTES)
        await stream.send_all(nonce)
        inward, outward = streams.exchange(key, their_nonce, nonce)
        request = REQUESTS.decode(await self._receive_frame(stream, inward))
        if isinstance(request, Link) and (
            take := self.take_pull if request.token else self.take_link
        ):
            await stream.send_all(outward.seal(REPLIES.encode(Done())))
            take(request.token or request.address, _link_end(stream, key, their_nonce, nonce))
            return
        reply = await answer(request)
        assert not isinstance(reply, Result), "only local requests have results"
        await stream.send_all(outward.seal(REPLIES.encode(reply)))

    def note(self, fault: Rejected | Malformed, address: str) -> None:
        self._drops.note(str(fault) if isinstance(fault, Rejected) else "malformed", address)

    async def _receive_frame(self, stream: trio.SocketStream, frame: streams.OneFrame) -> bytes:
        length = streams.frame_length(await receive_exactly(stream, streams.LENGTH_BYTES))
        async with self._large_frames if length > LARGE_BYTES else contextlib.nullcontext():
            return frame.open(await receive_exactly(stream, length))
