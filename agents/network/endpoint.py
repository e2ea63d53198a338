"""A member's encrypted sockets: UDP for datagrams, and TCP on the same port for requests."""

import contextlib
import errno
import os
import secrets
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import trio

from rackbank.agents.logs import log
from rackbank.agents.network import connections
from rackbank.agents.network.addresses import family_of, udp_socket
from rackbank.agents.network.connections import CONNECTION_ERRORS, receive_exactly
from rackbank.agents.network.faults import NetworkFaults
from rackbank.common.codec import Malformed
from rackbank.common.errors import Failure
from rackbank.hierarchy.documents.keys import Keyring
from rackbank.hierarchy.events import Received, Send
from rackbank.hierarchy.wire import encryption
from rackbank.hierarchy.wire.codec import DATAGRAMS, REPLIES, REQUESTS, encode_parts
from rackbank.hierarchy.wire.encryption import ClusterKey, DatagramCipher, Rejected
from rackbank.hierarchy.wire.local import LocalReply, Reply, Request
from rackbank.hierarchy.wire.messages import Message
from rackbank.hierarchy.wire.requests import Done, OpenLink, PeerReply, PeerRequest
from rackbank.topology.address import join_address, split_address

BUFFER_BYTES = 8 * 1024 * 1024
"""All of a manager's children report at once, and the kernel charges about 1 KB for each."""
BATCH_MAX = 512
"""Datagrams read in one batch, so that a flood can't keep timers and queries waiting."""
_SENT_TOGETHER = 64

# SO_RCVBUFFORCE and SO_SNDBUFFORCE let root exceed the system's limit. Python doesn't name them.
_FORCE_OPTIONS = {socket.SO_RCVBUF: 33, socket.SO_SNDBUF: 32}

CONNECTIONS_MAX = 256
"""In each direction. Together they stay under the usual limit of 1,024 descriptors."""
UNAUTHENTICATED_MAX = 128
"""Connections that have yet to prove the key. The oldest is closed, so they can't block members."""
GREETING_TIMEOUT_S = 2.0
EXCHANGE_TIMEOUT_S = 10.0

PeerRequestHandler = Callable[[Request], Awaitable[Reply]]
LinkEnd = tuple[trio.SocketStream, encryption.LinkCipher]
_Outcome = tuple[PeerReply | None, LinkEnd | None]
"""A call's reply, and the link that it opened."""


class DropCounter(Counter[str]):
    """Counts dropped traffic by reason, and logs it with exponential back-off."""

    def record(self, cause: Rejected | Malformed | str, address: str) -> None:
        reason = "malformed" if isinstance(cause, Malformed) else str(cause)
        self[reason] += 1
        count = self[reason]
        if count & (count - 1) == 0:  # The 1st, 2nd, 4th, 8th, …
            log.warning("traffic_dropped", reason=reason, peer=address, count=count)


@dataclass(eq=False)
class UdpTransport:
    """The UDP socket. It encrypts outgoing messages, and decrypts and validates incoming ones.

    Each stage runs over a whole batch before the next begins, which keeps its code in the CPU's
    caches.
    """

    _address: str
    _cipher: DatagramCipher
    _drops: DropCounter
    _faults: NetworkFaults | None = None

    def __post_init__(self) -> None:
        # A plain socket, drained after one wait, costs a third of what trio's does per datagram.
        self.socket = udp_socket(self._address)
        self.socket.setblocking(False)
        for option, forced in _FORCE_OPTIONS.items():
            for attempt in (option, forced):
                with contextlib.suppress(OSError):
                    self.socket.setsockopt(socket.SOL_SOCKET, attempt, BUFFER_BYTES)
        self.socket.bind(split_address(self._address))

    def send(self, address: str, message: Message) -> None:
        self.send_all([Send(address, message)])

    def send_all(self, sends: Sequence[Send]) -> None:
        encrypt = self._cipher.encrypt
        for start in range(0, len(sends), _SENT_TOGETHER):
            batch = sends[start : start + _SENT_TOGETHER]
            parts = [(each.address, part) for each in batch for part in encode_parts(each.message)]
            self._transmit([(address, encrypt(address, part)) for address, part in parts])

    def receive(self) -> list[Received]:
        """The messages that are waiting. It doesn't block."""
        received, decode = [], DATAGRAMS.decode
        for address, payload in self._decrypt(self._read()):
            try:
                size = len(payload) + encryption.OVERHEAD_BYTES
                received.append(Received(address, decode(payload), size))
            except Malformed as error:
                self._drops.record(error, address)
        return received

    def _read(self) -> list[tuple[bytes, tuple[str, int]]]:
        datagrams: list[tuple[bytes, tuple[str, int]]] = []
        read = self.socket.recvfrom
        with contextlib.suppress(OSError):  # Nothing more waits, or an earlier send has bounced.
            while len(datagrams) < BATCH_MAX:
                datagrams.append(read(encryption.DATAGRAM_BYTES_MAX + 1))
        return datagrams

    def _decrypt(self, datagrams: list[tuple[bytes, tuple[str, int]]]) -> list[tuple[str, bytes]]:
        """Returns each payload with its sender's address, and answers hellos."""
        payloads = []
        for datagram, source in datagrams:
            address = join_address(source[0], source[1])
            try:
                payload, replies = self._cipher.decrypt(address, datagram)
            except Rejected as error:
                self._drops.record(error, address)
                continue
            if replies:
                self._transmit([(address, replies)])
            if payload:
                payloads.append((address, payload))
        return payloads

    def _transmit(self, by_address: list[tuple[str, list[bytes]]]) -> None:
        faults, send = self._faults, self.socket.sendto
        for address, datagrams in by_address:
            try:
                for datagram in datagrams:
                    if not (faults and faults.drops(address)):
                        send(datagram, numeric_address(address))
            except OSError:
                self._drops.record("unsent", address)


@lru_cache(maxsize=encryption.PEERS_MAX)
def numeric_address(address: str) -> tuple[str, int]:
    """Splits an address. Raises `OSError` for a host name, whose look-up would block the agent."""
    host, port = split_address(address)
    socket.inet_pton(family_of(address), host)
    if not 0 < port < 65536:
        raise OSError(f"no such port: {port}")
    return host, port


def _link_end(stream: trio.SocketStream, key: ClusterKey, *nonces: bytes) -> LinkEnd:
    """Duplicates the socket, so that a link outlives its request and frees its connection slot."""
    return trio.SocketStream(stream.socket.dup()), encryption.LinkCipher(key, *nonces)


@dataclass(eq=False)
class TcpTransport:
    """The TCP client and server for requests between members, one request per connection.

    An `OpenLink` request instead turns its connection into a long-lived link. The datagram cipher
    is used only to learn which keys are in use, and which key a peer has.
    """

    _address: str
    _cipher: DatagramCipher
    _drops: DropCounter
    _faults: NetworkFaults | None = None

    def __post_init__(self) -> None:
        self._unauthenticated: dict[trio.CancelScope, None] = {}
        """An ordered set, the oldest connection first."""
        self._large_frames = trio.CapacityLimiter(connections.LARGE_FRAMES_MAX)
        self._calls = trio.CapacityLimiter(CONNECTIONS_MAX)
        address, family = split_address(self._address), family_of(self._address)
        self._listener = socket.create_server(address, family=family, backlog=4096)
        self.on_link: Callable[[str, LinkEnd], None] | None = None
        self.on_file_request: Callable[[str, LinkEnd], None] | None = None
        """Called with a transfer's token, as `on_link` is with the peer's address."""

    async def call(self, address: str, request: PeerRequest, timeout_s: float) -> PeerReply | None:
        """Returns the peer's reply, or None if it is silent, unreachable or in another cluster."""
        return (await self._try_call(address, request, timeout_s))[0]

    async def open_link(self, address: str, timeout_s: float, token: str = "") -> LinkEnd | None:
        return (await self._try_call(address, OpenLink(self._address, token), timeout_s))[1]

    def is_link_allowed(self, address: str, cipher: encryption.LinkCipher) -> bool:
        """Whether a link may stay open: its key is still in use, and no simulated fault cuts it."""
        is_cut = self._faults is not None and self._faults.blocks_calls(address)
        return cipher.key.prefix in self._cipher.keys and not is_cut

    async def _try_call(self, address: str, request: PeerRequest, timeout_s: float) -> _Outcome:
        async with self._calls:
            with trio.move_on_after(timeout_s) as scope, contextlib.suppress(*CONNECTION_ERRORS):
                try:
                    return await self._call(address, request, scope)
                except (Rejected, Malformed) as error:
                    self.record_drop(error, address)
        return None, None

    async def serve(self, answer: PeerRequestHandler) -> None:
        async def serve_one(stream: trio.SocketStream) -> None:
            address = join_address(*stream.socket.getpeername()[:2])
            with trio.move_on_after(GREETING_TIMEOUT_S) as scope:
                try:
                    await self._serve_request(stream, answer, scope)
                except (Rejected, Malformed) as error:
                    self.record_drop(error, address)

        await connections.serve_connections(self._listener, serve_one, CONNECTIONS_MAX)

    async def _call(self, address: str, request: PeerRequest, scope: trio.CancelScope) -> _Outcome:
        if self._faults and self._faults.blocks_calls(address):
            await trio.sleep_forever()
        key = self._cipher.key_for(address)
        with trio.socket.socket(family_of(self._address)) as connection:
            await connection.bind((split_address(self._address)[0], 0))
            await connection.connect(numeric_address(address))
            stream = trio.SocketStream(connection)
            nonce = secrets.token_bytes(encryption.NONCE_BYTES)
            await stream.send_all(encryption.greeting(key, nonce))
            their_nonce = await receive_exactly(stream, encryption.NONCE_BYTES)
            scope.deadline = trio.current_time() + EXCHANGE_TIMEOUT_S
            outward, inward = encryption.exchange_ciphers(key, nonce, their_nonce)
            await stream.send_all(outward.encrypt(REQUESTS.encode(request)))
            reply = REPLIES.decode(await self._read_frame(stream, inward))
            is_link = isinstance(request, OpenLink) and reply == Done()
            return reply, _link_end(stream, key, nonce, their_nonce) if is_link else None

    async def _serve_request(
        self, stream: trio.SocketStream, answer: PeerRequestHandler, scope: trio.CancelScope
    ) -> None:
        self._unauthenticated[scope] = None
        if len(self._unauthenticated) > UNAUTHENTICATED_MAX:
            oldest = next(iter(self._unauthenticated))
            del self._unauthenticated[oldest]
            oldest.cancel()
        try:
            greeting = await receive_exactly(stream, encryption.GREETING_BYTES)
        finally:
            self._unauthenticated.pop(scope, None)
        key, their_nonce = encryption.check_greeting(self._cipher.keys, greeting)
        scope.deadline = trio.current_time() + EXCHANGE_TIMEOUT_S
        nonce = secrets.token_bytes(encryption.NONCE_BYTES)
        await stream.send_all(nonce)
        inward, outward = encryption.exchange_ciphers(key, their_nonce, nonce)
        request = REQUESTS.decode(await self._read_frame(stream, inward))
        if isinstance(request, OpenLink) and (
            accept_link := self.on_file_request if request.token else self.on_link
        ):
            await stream.send_all(outward.encrypt(REPLIES.encode(Done())))
            end = _link_end(stream, key, their_nonce, nonce)
            accept_link(request.token or request.address, end)
            return
        reply = await answer(request)
        assert not isinstance(reply, LocalReply), "only local requests have results"
        await stream.send_all(outward.encrypt(REPLIES.encode(reply)))

    def record_drop(self, error: Rejected | Malformed, address: str) -> None:
        self._drops.record(error, address)

    async def _read_frame(self, stream: trio.SocketStream, cipher: encryption.FrameCipher) -> bytes:
        length = encryption.frame_length(await receive_exactly(stream, encryption.LENGTH_BYTES))
        is_large = length > connections.LARGE_BYTES
        async with self._large_frames if is_large else contextlib.nullcontext():
            return cipher.decrypt(await receive_exactly(stream, length))


class Endpoint:
    """A member's two transports, which share one address, keyring and drop counter."""

    def __init__(
        self, address: str, folder_key: ClusterKey, keyring: Keyring, faults: NetworkFaults | None
    ) -> None:
        self._folder_key = folder_key
        boot_id = secrets.token_bytes(encryption.BOOT_ID_BYTES)
        self._cipher = DatagramCipher(keyring.with_folder_key(folder_key), boot_id)
        self.drops = DropCounter()
        if folder_key.id in keyring.retired:
            log.warning("folder_key_retired", remedy="copy the operator's cluster.key here")
        try:
            self.udp = UdpTransport(address, self._cipher, self.drops, faults)
            self.tcp = TcpTransport(address, self._cipher, self.drops, faults)
        except OSError as error:
            raise Failure(listen_error_text(address, error)) from None

    def use_keys(self, keyring: Keyring) -> None:
        self._cipher.use_keys(keyring.with_folder_key(self._folder_key))


def listen_error_text(address: str, error: OSError) -> str:
    if error.errno == errno.EADDRINUSE:
        return f"{address} is in use; stop what listens there, or choose another with --address"
    reason = os.strerror(error.errno or 0)
    return f"can't listen on {address} ({reason}); give one of this machine's with --address"
