"""A signed document: a text that the operator has signed, and that every member holds.

Members hold only the public half of the operator key, so a stolen node can sign nothing. Of two
documents of one kind, the document with the greater (version, hash) is in force.

Release 0.5 verifies a fixed list of fields, without `parents`, and discards a policy that fails. So
a policy's parents are signed through one of those fields: its author ends in a *parents tag*,
` parents:KEY:DIGEST`. Every release can verify and store such a policy, and nobody can remove the
tag. KEY names the signing key, so a tag is void if `keys recover` of release 0.5 signs it again.
"""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from typing import Annotated

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field

from rackbank.common.serialization import serialized_as
from rackbank.common.text import FILE_BYTES_MAX

KINDS = ("operator", "keyring", "policy", "mode")
"""In the order in which to adopt them, since the first kind says who may sign the others."""
PARENTS_MAX = 16

DocumentVersion = tuple[int, int]
"""A version number, and a hash of 63 bits that tells apart documents with the same number."""
NO_VERSION = (0, 0)
_PARENTS_TAG = re.compile(r" parents:([0-9a-f]{8}):([0-9a-f]{32})$")


@serialized_as(tagged_author="author")
@dataclass(frozen=True, slots=True)
class Document:
    """A text that the operator has signed: a policy, a mode, or a set of keys."""

    kind: Annotated[str, Field(pattern=r"^[a-z]{1,32}$")]
    version: Annotated[int, Field(ge=1, lt=2**31)]
    text: Annotated[str, Field(max_length=FILE_BYTES_MAX)]
    """TOML, as the operator wrote it."""
    tagged_author: Annotated[str, Field(max_length=512)]
    signed_at: Annotated[str, Field(max_length=64)]
    """An ISO 8601 time, for display. Nothing is ordered by it."""
    signature: Annotated[str, Field(pattern=r"^[0-9a-f]{128}$")] = ""
    parents: Annotated[
        tuple[Annotated[int, Field(ge=0, lt=2**63)], ...], Field(max_length=PARENTS_MAX)
    ] = ()
    """The hash of the document that this replaced, then those of the conflicts that it settled."""

    @property
    def author(self) -> str:
        return _PARENTS_TAG.sub("", self.tagged_author)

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
        key_id = operator_key.public_key().public_bytes_raw()[:4].hex()
        tag = f" parents:{key_id}:{self._parents_digest()}" if self.kind == "policy" else ""
        tagged = replace(self, tagged_author=self.author + tag)
        return replace(tagged, signature=operator_key.sign(tagged._signed_bytes(cluster_id)).hex())

    def is_signed_by(self, cluster_id: str, public_key: bytes) -> bool:
        tag = _PARENTS_TAG.search(self.tagged_author)
        if tag and tag[1] == public_key[:4].hex() and tag[2] != self._parents_digest():
            return False
        return is_valid_signature(public_key, self.signature, self._signed_bytes(cluster_id))

    def _parents_digest(self) -> str:
        return hashlib.sha256(json.dumps(self.parents).encode()).hexdigest()[:32]

    def _signed_bytes(self, cluster_id: str) -> bytes:
        fields = self.kind, self.version, self.text, self.tagged_author, self.signed_at
        signed = "rackbank document 1", cluster_id, *fields
        return json.dumps(signed, separators=(",", ":")).encode()


def is_valid_signature(public_key: bytes, signature: str, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(bytes.fromhex(signature), message)
    except InvalidSignature:
        return False
    return True
