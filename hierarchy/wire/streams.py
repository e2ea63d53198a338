"""TCP."""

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


@dataclass(frozen=True)
class OneFrame:
    """Encrypts a request or its reply. The key is used for one frame, so the nonce is constant."""

    cipher: ChaCha20Poly1305

    def seal(self, payload: bytes) -> bytes:
        ciphertext = self.cipher.encrypt(bytes(12), payload, None)
        return len(ciphertext).to_bytes(LENGTH_BYTES) + ciphertext

    def open(self, ciphertext: bytes) -> bytes:
        try:
            return self.cipher.decrypt(bytes(12), ciphertext, None)
        except InvalidTag:
            raise Rejected("forged") from None


class ManyFrames:
    """Encrypts one end of a link. The nonce counts frames, so none can be dropped or repeated."""

    def __init__(self, key: ClusterKey, caller: bytes, answerer: bytes) -> None:
        self.key = key
        self._cipher = ChaCha20Poly1305(key.derive(b"link", caller + answerer))
        self._count = 0

    def seal(self, payload: bytes) -> bytes:
        self._count += 1
        ciphertext = self._cipher.encrypt(self._count.to_bytes(12), payload, None)
        return len(ciphertext).to_bytes(LENGTH_BYTES) + ciphertext

    def open(self, ciphertext: bytes) -> bytes:
        self._count += 1
        try:
            return self._cipher.decrypt(self._count.to_bytes(12), ciphertext, None)
        except InvalidTag:
            raise Rejected("forged") from None


def exchange(key: ClusterKey, caller: bytes, answerer: bytes) -> tuple[OneFrame, OneFrame]:
    """The ciphers for a request and for its reply, from the two ends' nonces."""
    keys = key.derive(b"stream", caller + answerer, length=64)
    return OneFrame(ChaCha20Poly1305(keys[:32])), OneFrame(ChaCha20Poly1305(keys[32:]))
