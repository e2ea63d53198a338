"""Seals one request and its reply over TCP.

    caller:   version (1) | key id (4) | nonce (16) | proof that it has the key (16)
    answerer: nonce (16)
    each, in turn: length (4) | ChaCha20-Poly1305 of the payload

Both nonces go into each direction's key, so a recorded exchange can't be played again. A caller
without the key is told nothing. On a link, the caller then goes on sending frames.
"""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from rackbank.hierarchy.wire.sealing import ClusterKey, Rejected, by_prefix

NONCE_BYTES = 16
GREETING_BYTES = 5 + NONCE_BYTES + 16
LENGTH_BYTES = 4
FRAME_BYTES_MAX = 16 * 1024 * 1024


def greeting(key: ClusterKey, nonce: bytes) -> bytes:
    return key.prefix + nonce + key.derive(b"greeting", nonce, length=16)


def check_greeting(keys: Mapping[bytes, ClusterKey], received: bytes) -> tuple[ClusterKey, bytes]:
    """The caller's key and nonce."""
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


@dataclass(frozen=True)
class OneFrame:
    """One direction of one exchange. Its key seals a single frame, so the nonce is constant."""

    cipher: ChaCha20Poly1305

    def seal(self, payload: bytes) -> bytes:
        sealed = self.cipher.encrypt(bytes(12), payload, None)
        return len(sealed).to_bytes(LENGTH_BYTES) + sealed

    def open(self, sealed: bytes) -> bytes:
        try:
            return self.cipher.decrypt(bytes(12), sealed, None)
        except InvalidTag:
            raise Rejected("forged") from None


class ManyFrames:
    """One end of a link. The nonce counts its frames, so none can be dropped or repeated."""

    def __init__(self, key: ClusterKey, caller: bytes, answerer: bytes) -> None:
        self.key = key
        self._cipher = ChaCha20Poly1305(key.derive(b"link", caller + answerer))
        self._count = 0

    def seal(self, payload: bytes) -> bytes:
        self._count += 1
        sealed = self._cipher.encrypt(self._count.to_bytes(12), payload, None)
        return len(sealed).to_bytes(LENGTH_BYTES) + sealed

    def open(self, sealed: bytes) -> bytes:
        self._count += 1
        try:
            return self._cipher.decrypt(self._count.to_bytes(12), sealed, None)
        except InvalidTag:
            raise Rejected("forged") from None


def exchange(key: ClusterKey, caller: bytes, answerer: bytes) -> tuple[OneFrame, OneFrame]:
    """The seals of the request and of the reply, from the two nonces."""
    keys = key.derive(b"stream", caller + answerer, length=64)
    return OneFrame(ChaCha20Poly1305(keys[:32])), OneFrame(ChaCha20Poly1305(keys[32:]))
