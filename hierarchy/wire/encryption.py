"""Encryption of all traffic between members, under the cluster key. There is no plaintext mode.

A UDP datagram is:

    version (1) | key id (4) | sender's boot id (16) | receiver's boot id (16) | counter (8)
    | ChaCha20-Poly1305 of the payload, with the header as associated data

Each start of an agent draws a random boot id. The sending key is HKDF(cluster key, cluster id, boot
id) and the nonce is the counter, so no nonce is ever used twice under one key. A datagram is
accepted only if it names the receiver's current boot id and its counter is new, so a replay fails
even across restarts, with nothing stored. An authentic datagram that names another boot id is
answered by a hello: an empty payload, which tells the sender the right boot id.

A TCP connection carries one request and its reply, or as a link, any number of the caller's frames:

    caller:   version (1) | key id (4) | nonce (16) | proof that it has the key (16)
    answerer: nonce (16)
    each, in turn: length (4) | ChaCha20-Poly1305 of the payload

Both nonces go into each direction's key, so a recorded exchange can't be replayed. A caller without
the cluster key is sent nothing.
"""

import hmac
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

WIRE_VERSION = 1
DATAGRAM_BYTES_MAX = 1200
"""Below the MTU of tunnels and VPNs, which silently drop larger datagrams."""
BOOT_ID_BYTES = 16
TAG_BYTES = 16

_HEADER = struct.Struct(">5s16s16s8s")
_HEADER_BYTES = _HEADER.size
OVERHEAD_BYTES = _HEADER_BYTES + TAG_BYTES
PAYLOAD_BYTES_MAX = DATAGRAM_BYTES_MAX - OVERHEAD_BYTES

KEYS_MAX = 8
PEERS_MAX = 65536
_QUEUED_PEERS_MAX = 256
_QUEUED_PAYLOADS_MAX = 4
_RECENT_MAX = 64
_LATE_MAX = 3
_UNKNOWN_BOOT = bytes(BOOT_ID_BYTES)

Value = TypeVar("Value")

NONCE_BYTES = 16
GREETING_BYTES = 5 + NONCE_BYTES + 16
LENGTH_BYTES = 4
FRAME_BYTES_MAX = 16 * 1024 * 1024


class Rejected(Exception):
    """Traffic that must be dropped unanswered. The message is a fixed word to count it under."""


@dataclass(frozen=True)
class ClusterKey:
    """The secret that all members share, from which every encryption key is derived."""

    cluster_id: str
    secret: bytes = field(repr=False)

    def derive(self, purpose: bytes, context: bytes = b"", length: int = 32) -> bytes:
        kdf = HKDF(SHA256(), length, self.cluster_id.encode(), b"rackbank " + purpose + context)
        return kdf.derive(self.secret)

    @cached_property
    def prefix(self) -> bytes:
        """The version and the key's id, which lead everything on the wire."""
        return bytes([WIRE_VERSION]) + self.derive(b"key id", length=4)

    @property
    def id(self) -> str:
        return self.prefix[1:].hex()


def by_prefix(known: Mapping[bytes, Value], prefix: bytes) -> Value:
    """Looks up a key by the version and key id that a peer sent."""
    try:
        return known[prefix]
    except KeyError:
        raise Rejected("other_cluster" if prefix[0] == WIRE_VERSION else "other_version") from None


@dataclass(slots=True)
class _Sender:
    """One run of a peer: its ciphers, and a sliding window over the counters that it has used."""

    boot_id: bytes
    ciphers: dict[bytes, ChaCha20Poly1305] = field(default_factory=dict)
    prefix: bytes | None = None
    """The prefix of the key in which to answer the peer."""
    others_in_a_row: int = 0
    """Consecutive datagrams not under the preferred key. The first few may only be late."""
    floor: int = 0
    highest: int = 0
    recent: list[int] = field(default_factory=list)

    def admit(self, counter: int) -> bool:
        """Whether a counter is new, in which case it is recorded."""
        if counter > self.highest:
            self.highest = counter
        elif counter <= self.floor or counter in self.recent:
            return False
        self.recent.append(counter)
        if len(self.recent) > _RECENT_MAX:
            self.recent.sort()
            self.floor = self.recent[_RECENT_MAX // 2]
            del self.recent[: _RECENT_MAX // 2 + 1]
        return True


class DatagramCipher:
    """Encrypts and decrypts all the datagrams of one agent, and rejects replays.

    While the cluster key is being rotated, an agent has several keys. It sends under the key that
    it prefers, except to a peer that keeps using another, and sends a hello under each.
    """

    def __init__(self, keys: Sequence[ClusterKey], boot_id: bytes) -> None:
        self._queued: dict[str, list[bytes]] = {}
        """Payloads for peers whose hello is awaited."""
        self._reset(keys, boot_id)

    def _reset(self, keys: Sequence[ClusterKey], boot_id: bytes) -> None:
        self._boot_id = boot_id
        self._counter = 0
        self._senders: dict[bytes, _Sender] = {}
        self._peers: dict[str, _Sender] = {}
        self.use_keys(keys)

    def use_keys(self, keys: Sequence[ClusterKey]) -> None:
        """Accepts only these keys from now on, and prefers the first."""
        self.keys = {key.prefix: key for key in keys}
        self._preferred = keys[0].prefix
        self._ciphers = {key.prefix: _cipher_of(key, self._boot_id) for key in keys}
        for sender in self._senders.values():
            sender.prefix, sender.others_in_a_row = None, 0
            sender.ciphers.clear()

    def key_for(self, address: str) -> ClusterKey:
        peer = self._peers.get(address)
        return self.keys[(peer and peer.prefix) or self._preferred]

    def encrypt(self, address: str, payload: bytes) -> list[bytes]:
        """The datagrams to send. A new peer is sent hellos, and the payload after it answers."""
        if peer := self._peers.get(address):
            return [self._encrypt(peer.prefix or self._preferred, peer.boot_id, payload)]
        queued = self._queued.pop(address, [])
        self._queued[address] = [*queued, payload][-_QUEUED_PAYLOADS_MAX:]
        if len(self._queued) > _QUEUED_PEERS_MAX:
            del self._queued[next(iter(self._queued))]
        return [self._encrypt(prefix, _UNKNOWN_BOOT, b"") for prefix in self.keys]

    def decrypt(self, address: str, datagram: bytes) -> tuple[bytes, list[bytes]]:
        """Returns the payload, which may be empty, and any datagrams to send back."""
        if not OVERHEAD_BYTES <= len(datagram) <= DATAGRAM_BYTES_MAX:
            raise Rejected("wrong_size")
        prefix, sender_id, receiver_id, counter = _HEADER.unpack_from(datagram)
        sender = self._senders.get(sender_id) or _Sender(sender_id)
        if (cipher := sender.ciphers.get(prefix)) is None:
            cipher = sender.ciphers[prefix] = _cipher_of(by_prefix(self.keys, prefix), sender_id)
        header, ciphertext = datagram[:_HEADER_BYTES], datagram[_HEADER_BYTES:]
        try:
            payload = cipher.decrypt(b"\0\0\0\0" + counter, ciphertext, header)
        except InvalidTag:
            raise Rejected("forged") from None
        if sender_id == self._boot_id:
            raise Rejected("own")
        if receiver_id != self._boot_id:
            return b"", [self._encrypt(prefix, sender_id, b"")]
        if not sender.admit(int.from_bytes(counter)):
            raise Rejected("repeated")
        sender.others_in_a_row = 0 if prefix == self._preferred else sender.others_in_a_row + 1
        if sender.prefix != self._preferred or sender.others_in_a_row > _LATE_MAX:
            sender.prefix = prefix
        if self._peers.get(address) is not sender:
            self._remember(address, sender)
        if address in self._queued:
            return payload, [self._encrypt(prefix, sender_id, p) for p in self._queued.pop(address)]
        return payload, []

    def _remember(self, address: str, sender: _Sender) -> None:
        self._senders[sender.boot_id] = self._peers[address] = sender
        if len(self._senders) > PEERS_MAX or len(self._peers) > PEERS_MAX:
            # Forgetting one window would let its datagrams be replayed. Under a new boot id,
            # none of the earlier datagrams is accepted.
            keys = list(self.keys.values())
            self._reset(keys, keys[0].derive(b"next boot", self._boot_id, BOOT_ID_BYTES))

    def _encrypt(self, prefix: bytes, receiver_id: bytes, payload: bytes) -> bytes:
        self._counter += 1
        counter = self._counter.to_bytes(8)
        header = prefix + self._boot_id + receiver_id + counter
        return header + self._ciphers[prefix].encrypt(b"\0\0\0\0" + counter, payload, header)


def _cipher_of(key: ClusterKey, boot_id: bytes) -> ChaCha20Poly1305:
    return ChaCha20Poly1305(key.derive(b"datagram", boot_id))


def greeting(key: ClusterKey, nonce: bytes) -> bytes:
    """The first bytes that a caller sends over TCP."""
    return key.prefix + nonce + key.derive(b"greeting", nonce, length=16)


def check_greeting(keys: Mapping[bytes, ClusterKey], received: bytes) -> tuple[ClusterKey, bytes]:
    """Verifies a greeting, and returns the caller's key and nonce."""
    key = by_prefix(keys, received[:5])
    nonce = received[5 : 5 + NONCE_BYTES]
    if not hmac.compare_digest(received, greeting(key, nonce)):
        raise Rejected("forged")
    return key, nonce


def frame_length(header: bytes) -> int:
    length = int.from_bytes(header)
    if length > FRAME_BYTES_MAX:
        raise Rejected("wrong_size")
    return length


class FrameCipher:
    """Encrypts a request or its reply. The key is used for one frame, so the nonce is constant."""

    def __init__(self, secret: bytes) -> None:
        self._cipher = ChaCha20Poly1305(secret)

    def encrypt(self, payload: bytes) -> bytes:
        ciphertext = self._cipher.encrypt(self._next_nonce(), payload, None)
        return len(ciphertext).to_bytes(LENGTH_BYTES) + ciphertext

    def decrypt(self, ciphertext: bytes) -> bytes:
        try:
            return self._cipher.decrypt(self._next_nonce(), ciphertext, None)
        except InvalidTag:
            raise Rejected("forged") from None

    def _next_nonce(self) -> bytes:
        return bytes(12)


class LinkCipher(FrameCipher):
    """Encrypts one end of a link. The nonce counts frames, so none can be dropped or repeated."""

    def __init__(self, key: ClusterKey, caller: bytes, answerer: bytes) -> None:
        super().__init__(key.derive(b"link", caller + answerer))
        self.key = key
        self._count = 0

    def _next_nonce(self) -> bytes:
        self._count += 1
        return self._count.to_bytes(12)


def exchange_ciphers(
    key: ClusterKey, caller: bytes, answerer: bytes
) -> tuple[FrameCipher, FrameCipher]:
    """The ciphers for a request and for its reply, from the two ends' nonces."""
    keys = key.derive(b"stream", caller + answerer, length=64)
    return FrameCipher(keys[:32]), FrameCipher(keys[32:])
