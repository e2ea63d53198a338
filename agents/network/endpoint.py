"""The UDP socket: messages are sealed on the way out, and opened and checked on the way in.

Requests between members: one to a TCP connection, on the same port as the datagrams.

A member's one address: its two sockets, and the keys that they share.
"""

import contextlib
import errno
import os
import secrets
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from functools import lru_cache

import trio

from rackbank.agents.logs import log
from rackbank.agents.network.addresses import family_of
from rackbank.agents.network.connections import (
    CONNECTION_ERRORS,
    LARGE_BYTES,
    LARGE_FRAMES_MAX,
    receive_exactly,
    serve_connections,
)
from rackbank.agents.network.faults import NetworkFaults
from rackbank.common.codec import Malformed
from rackbank.common.errors import Failure
from rackbank.hierarchy.documents.keys import Keyring
from rackbank.hierarchy.events import Received
from rackbank.hierarchy.wire import encryption
from rackbank.hierarchy.wire.codec import DATAGRAMS, REPLIES, REQUESTS, encode_parts
from rackbank.hierarchy.wire.encryption import (
    BOOT_ID_BYTES,
    DATAGRAM_BYTES_MAX,
    PEERS_MAX,
    ClusterKey,
    DatagramCipher,
    Rejected,
)
from rackbank.hierarchy.wire.local import LocalReply, Reply, Request
from rackbank.hierarchy.wire.messages import Message
from rackbank.hierarchy.wire.requests import Done, OpenLink, PeerReply, PeerRequest
from rackbank.topology.address import join_address, split_address

BUFFER_BYTES = 8 * 1024 * 1024
"""All of a manager's children report at once, and the kernel charges about 1 KB for each."""
BATCH_MAX = 512
"""Datagrams taken in one go, so that a flood can't keep timers and queries waiting."""

# Linux lets root pass the system's limit on buffers. Python has no names for these.
_FORCED = {socket.SO_RCVBUF: 33, socket.SO_SNDBUF: 32}

CONNECTIONS_MAX = 256
"""In each direction. Together they stay under the usual limit of 1,024 descriptors."""
UNAUTHENTICATED_MAX = 128
"""Of those, without the key as yet. The oldest makes way, so idle ones can't keep members out."""
GREETING_S = 2.0
EXCHANGE_S = 10.0

PeerRequestHandler = Callable[[Request], Awaitable[Reply]]
LinkEnd = tuple[trio.SocketStream, encryption.LinkCipher]
_OnLinkOpened = Callable[[LinkEnd], None]


class DropCounter(Counter[str]):
    """Traffic that was dropped, by reason."""

    def record(self, reason: str, address: str) -> None:
        self[reason] += 1
        count = self[reason]
        if count & (count - 1) == 0:  # The 1st, 2nd, 4th, 8th, …
            log.warning("traffic_dropped", reason=reason, peer=address, count=count)


class UdpTransport:
    def __init__(
        self,
        address: str,
        sealer: DatagramCipher,
        drops: DropCounter,
        faults: NetworkFaults | None = None,
    ) -> None:
        self._sealer = sealer
        self._drops = drops
        self._faults = faults
        # A plain socket, drained after one wait, costs a third of what trio's does per datagram.
        self.socket = socket.socket(family_of(address), socket.SOCK_DGRAM)
        self.socket.setblocking(False)
        for option, forced in _FORCED.items():
            for attempt in (option, forced):
                with contextlib.suppress(OSError):
                    self.socket.setsockopt(socket.SOL_SOCKET, attempt, BUFFER_BYTES)
        self.socket.bind(split_address(address))

    def send(self, address: str, message: Message) -> None:
        for payload in encode_parts(message):
            self._transmit(address, self._sealer.encrypt(address, payload))

    def receive(self) -> Iterator[Received]:
        """The messages that are waiting."""
        for _ in range(BATCH_MAX):
            try:
                datagram, source = self.socket.recvfrom(DATAGRAM_BYTES_MAX + 1)
            except OSError:  # Nothing is waiting, or an earlier send has bounced.
                return
            address = join_address(source[0], source[1])
            try:
                payload, replies = self._sealer.decrypt(address, datagram)
                if replies:
                    self._transmit(address, replies)
                if payload:
                    yield Received(address, DATAGRAMS.decode(payload))
            except Rejected as reason:
                self._drops.record(str(reason), address)
            except Malformed:
                self._drops.record("malformed", address)

    def _transmit(self, address: str, datagrams: list[bytes]) -> None:
        try:
            for datagram in datagrams:
                if not (self._faults and self._faults.drops(address)):
                    self.socket.sendto(datagram, numeric_address(address))
        except OSError:
            self._drops.record("unsent", address)


@lru_cache(maxsize=PEERS_MAX)
def numeric_address(address: str) -> tuple[str, int]:
    """Raises OSError for anything that would take a look-up, during which nothing else runs."""
    host, port = split_address(address)
    socket.inet_pton(family_of(address), host)
    if not 0 < port < 65536:
        raise OSError(f"no such port: {port}")
    return host, port


def _link_end(stream: trio.SocketStream, key: ClusterKey, *nonces: bytes) -> LinkEnd:
    """With a descriptor of its own, which outlives the exchange and its place among the limit."""
    return trio.SocketStream(stream.socket.dup()), encryption.LinkCipher(key, *nonces)


class TcpTransport:
    def __init__(
        self,
        address: str,
        sealer: DatagramCipher,
        drops: DropCounter,
        faults: NetworkFaults | None = None,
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
        self.on_link: Callable[[str, LinkEnd], None] | None = None
        self.on_file_request: Callable[[str, LinkEnd], None] | None = None
        """It is given the token, where `on_link` is given the caller's address."""

    async def call(self, address: str, request: PeerRequest, silence_s: float) -> PeerReply | None:
        """The peer's reply; None if it is silent, unreachable or not of this cluster."""
        return await self._try(address, request, silence_s, None)

    async def open_link(self, address: str, silence_s: float, token: str = "") -> LinkEnd | None:
        opened: list[LinkEnd] = []
        await self._try(address, OpenLink(self._address, token), silence_s, opened.append)
        return opened[0] if opened else None

    def is_link_allowed(self, address: str, frames: encryption.LinkCipher) -> bool:
        """Whether a link may go on: its key still holds, and no rehearsed fault cuts it."""
        is_cut = self._faults is not None and self._faults.blocks_calls(address)
        return frames.key.prefix in self._sealer.keys and not is_cut

    async def _try(
        self, address: str, request: PeerRequest, silence_s: float, keep: _OnLinkOpened | None
    ) -> PeerReply | None:
        async with self._calls:
            with trio.move_on_after(silence_s) as patience:
                try:
                    return await self._call(address, request, patience, keep)
                except CONNECTION_ERRORS:
                    pass
                except (Rejected, Malformed) as fault:
                    self.record_drop(fault, address)
        return None

    async def serve(self, answer: PeerRequestHandler) -> None:
        async def attend(stream: trio.SocketStream) -> None:
            address = join_address(*stream.socket.getpeername()[:2])
            with trio.move_on_after(GREETING_S) as patience:
                try:
                    await self._attend(stream, answer, patience)
                except (Rejected, Malformed) as fault:
                    self.record_drop(fault, address)

        await serve_connections(self._listener, attend, CONNECTIONS_MAX)

    async def _call(
        self,
        address: str,
        request: PeerRequest,
        patience: trio.CancelScope,
        keep: _OnLinkOpened | None,
    ) -> PeerReply:
        if self._faults and self._faults.blocks_calls(address):
            await trio.sleep_forever()
        key = self._sealer.key_for(address)
        with trio.socket.socket(family_of(self._address)) as connection:
            await connection.bind((split_address(self._address)[0], 0))
            await connection.connect(numeric_address(address))
            stream = trio.SocketStream(connection)
            nonce = secrets.token_bytes(encryption.NONCE_BYTES)
            await stream.send_all(encryption.greeting(key, nonce))
            their_nonce = await receive_exactly(stream, encryption.NONCE_BYTES)
            patience.deadline = trio.current_time() + EXCHANGE_S
            outward, inward = encryption.exchange_ciphers(key, nonce, their_nonce)
            await stream.send_all(outward.encrypt(REQUESTS.encode(request)))
            reply = REPLIES.decode(await self._receive_frame(stream, inward))
            if keep and reply == Done():
                keep(_link_end(stream, key, nonce, their_nonce))
            return reply

    async def _attend(
        self, stream: trio.SocketStream, answer: PeerRequestHandler, patience: trio.CancelScope
    ) -> None:
        self._strangers[patience] = None
        if len(self._strangers) > UNAUTHENTICATED_MAX:
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.cancel()
        try:
            greeting = await receive_exactly(stream, encryption.GREETING_BYTES)
        finally:
            self._strangers.pop(patience, None)
        key, their_nonce = encryption.check_greeting(self._sealer.keys, greeting)
        patience.deadline = trio.current_time() + EXCHANGE_S
        nonce = secrets.token_bytes(encryption.NONCE_BYTES)
        await stream.send_all(nonce)
        inward, outward = encryption.exchange_ciphers(key, their_nonce, nonce)
        request = REQUESTS.decode(await self._receive_frame(stream, inward))
        if isinstance(request, OpenLink) and (
            take := self.on_file_request if request.token else self.on_link
        ):
            await stream.send_all(outward.encrypt(REPLIES.encode(Done())))
            take(request.token or request.address, _link_end(stream, key, their_nonce, nonce))
            return
        reply = await answer(request)
        assert not isinstance(reply, LocalReply), "only local requests have results"
        await stream.send_all(outward.encrypt(REPLIES.encode(reply)))

    def record_drop(self, fault: Rejected | Malformed, address: str) -> None:
        self._drops.record(str(fault) if isinstance(fault, Rejected) else "malformed", address)

    async def _receive_frame(
        self, stream: trio.SocketStream, frame: encryption.FrameCipher
    ) -> bytes:
        length = encryption.frame_length(await receive_exactly(stream, encryption.LENGTH_BYTES))
        async with self._large_frames if length > LARGE_BYTES else contextlib.nullcontext():
            return frame.decrypt(await receive_exactly(stream, length))


class Endpoint:
    def __init__(
        self,
        address: str,
        folder_key: ClusterKey,
        keyring: Keyring,
        faults: NetworkFaults | None = None,
    ) -> None:
        self._folder_key = folder_key
        self._sealer = DatagramCipher(
            keyring.with_folder_key(folder_key), secrets.token_bytes(BOOT_ID_BYTES)
        )
        self.drops = DropCounter()
        if folder_key.id in keyring.retired:
            log.warning("folder_key_retired", remedy="copy the operator's cluster.key here")
        try:
            self.udp = UdpTransport(address, self._sealer, self.drops, faults)
            self.tcp = TcpTransport(address, self._sealer, self.drops, faults)
        except OSError as error:
            raise Failure(listen_error_text(address, error)) from None

    def use_keys(self, keyring: Keyring) -> None:
        self._sealer.use_keys(keyring.with_folder_key(self._folder_key))


def listen_error_text(address: str, error: OSError) -> str:
    if error.errno == errno.EADDRINUSE:
        return f"{address} is in use; stop what listens there, or choose another with --address"
    reason = os.strerror(error.errno or 0)
    return f"can't listen on {address} ({reason}); give one of this machine's with --address"
