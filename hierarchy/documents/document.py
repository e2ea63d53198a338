"""A signed document: a text that the operator has signed, and that every member holds.

Members hold only the public half of the operator key, so a stolen node can sign nothing. Of two
documents of one kind, the document with the greater (version, hash) is in force.
"""

import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import Annotated

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field

from rackbank.common.text import FILE_BYTES_MAX

KINDS = ("operator", "keyring", "policy", "mode")
"""In the order in which to adopt them, since the first kind says who may sign the others."""
PARENTS_MAX = 16

DocumentVersion = tuple[int, int]
"""A version number, and a hash of 63 bits that tells apart documents with the same number."""
NO_VERSION = (0, 0)


@dataclass(frozen=True, slots=True)
class Document:
    """A text that the operator has signed: a policy, a mode, or a set of keys."""

    kind: Annotated[str, Field(pattern=r"^[a-z]{1,32}$")]
    version: Annotated[int, Field(ge=1, lt=2**31)]
    text: Annotated[str, Field(max_length=FILE_BYTES_MAX)]
    """TOML, as the operator wrote it."""
    author: Annotated[str, Field(max_length=512)]
    signed_at: Annotated[str, Field(max_length=64)]
    """An ISO 8601 time, for display. Nothing is ordered by it."""
    signature: Annotated[str, Field(pattern=r"^[0-9a-f]{128}$")] = ""
    parents: Annotated[
        tuple[Annotated[int, Field(ge=0, lt=2**63)], ...], Field(max_length=PARENTS_MAX)
    ] = field(default=(), compare=False)
    """The hash of the document that this replaced, then those of the conflicts that it settled. The
    hashes only label the history, and the signature doesn't cover them."""

    @property
    def hash(self) -> int:
        return int.from_bytes(hashlib.sha256(self.signature.encode()).digest()[:8]) >> 1

    @property
    def full_version(self) -> DocumentVersion:
        return self.version, self.hash

    @property
    def fingerprint(self) -> int:
        """Names the document in a fetch. The wire format mixes in whether it has parents."""
        return self.hash ^ bool(self.parents)

    @property
    def title(self) -> str:
        return f"{self.kind} version {self.version}"

    def signed(self, cluster_id: str, operator_key: Ed25519PrivateKey) -> "Document":
        return replace(self, signature=operator_key.sign(self._signed_bytes(cluster_id)).hex())

    def is_signed_by(self, cluster_id: str, public_key: bytes) -> bool:
        return is_valid_signature(public_key, self.signature, self._signed_bytes(cluster_id))

    def _signed_bytes(self, cluster_id: str) -> bytes:
        fields = self.kind, self.version, self.text, self.author, self.signed_at
        signed = "rackbank document 1", cluster_id, *fields
        return json.dumps(signed, separators=(",", ":")).encode()


def is_valid_signature(public_key: bytes, signature: str, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(bytes.fromhex(signature), message)
    except InvalidSignature:
        return False
    return True
