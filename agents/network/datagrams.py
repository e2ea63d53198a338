"""The UDP socket: messages are sealed on the way out, and opened and checked on the way in."""

import contextlib
import socket
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from rackbank.agents.daemon.logs import log
from rackbank.agents.network.addresses import family_of
from rackbank.agents.network.faults import Faults
from rackbank.common.codec import Malformed
from rackbank.hierarchy.events import Received
from rackbank.hierarchy.wire.codec import DATAGRAMS, encode_parts
from rackbank.hierarchy.wire.messages import Message
from rackbank.hierarchy.wire.sealing import (
    DATAGRAM_BYTES_MAX,
    PEERS_MAX,
    Rejected,
    Sealer,
)
from rackbank.topology.address import join_address, split_address

BUFFER_BYTES = 8 * 1024 * 1024
"""All of a manager's children report at once, and the kernel charges about 1 KB for each."""
BATCH_MAX = 512
"""Datagrams taken in one go, so that a flood can't keep timers and queries waiting."""

# Linux lets root pass the system's limit on buffers. Python has no names for these.
_FORCED = {socket.SO_RCVBUF: 33, socket.SO_SNDBUF: 32}


class Drops(Counter[str]):
    """Traffic that was dropped, by reason."""

    def note(self, reason: str, address: str) -> None:
        self[reason] += 1
        count = self[reason]
        if count & (count - 1) == 0:  # The 1st, 2nd, 4th, 8th, …
            log.warning("traffic_dropped", reason=reason, peer=address, count=count)


class Datagrams:
    def __init__(
        self, address: str, sealer: Sealer, drops: Drops, faults: Faults | None = None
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
            self._transmit(address, self._sealer.seal(address, payload))

    def receive(self) -> Iterator[Received]:
        """The messages that are waiting."""
        for _ in range(BATCH_MAX):
            try:
                datagram, source = self.socket.recvfrom(DATAGRAM_BYTES_MAX + 1)
            except OSError:  # Nothing is waiting, or an earlier send has bounced.
                return
            address = join_address(source[0], source[1])
            try:
                payload, replies = self._sealer.open(address, datagram)
                if replies:
                    self._transmit(address, replies)
                if payload:
                    yield Received(address, DATAGRAMS.decode(payload))
            except Rejected as reason:
                self._drops.note(str(reason), address)
            except Malformed:
                self._drops.note("malformed", address)

    def _transmit(self, address: str, datagrams: list[bytes]) -> None:
        try:
            for datagram in datagrams:
                if not (self._faults and self._faults.drops(address)):
                    self.socket.sendto(datagram, numeric_address(address))
        except OSError:
            self._drops.note("unsent", address)


@lru_cache(maxsize=PEERS_MAX)
def numeric_address(address: str) -> tuple[str, int]:
    """Raises OSError for anything that would take a look-up, during which nothing else runs."""
    host, port = split_address(address)
    socket.inet_pton(family_of(address), host)
    if not 0 < port < 65536:
        raise OSError(f"no such port: {port}")
    return host, port
