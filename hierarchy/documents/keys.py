"""The cluster's keys, and the two documents that rotate them: `keyring` and `operator`.

The `keyring` document lists the cluster keys that encrypt traffic, once the first has been rotated.
A rotation is three keyrings, each held by every live member before the next is signed: [old, new],
[new, old], [new]. So no member is ever sent traffic under a key that it lacks. This is the only
secret document. It travels only encrypted, and no local user is shown it.

The `operator` document lists each operator key since the first, endorsed by the key before. It
holds the whole chain, so a member that has only the key in `cluster.toml` can verify it. A member
accepts only a chain that extends its own, so a retired key can't start another.
"""

import base64
import binascii
import contextlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import AfterValidator, Field

from rackbank.common.errors import BadInput
from rackbank.common.text import parse_toml
from rackbank.common.validation import TomlTable, validate
from rackbank.hierarchy.documents.document import Document, DocumentVersion, is_valid_signature
from rackbank.hierarchy.wire.encryption import KEYS_MAX, ClusterKey

EncodedKey = Annotated[str, AfterValidator(lambda text: encode_key(decode_key(text)))]

ROTATIONS_MAX = 100
OPERATOR_CHARS_MAX = 64 * 1024
"""The `operator` document is parsed before any signature can be checked, so it must be short."""


def encode_key(key: bytes) -> str:
    return base64.b64encode(key).decode()


def decode_key(text: str) -> bytes:
    with contextlib.suppress(binascii.Error, ValueError):
        if len(key := base64.b64decode(text.strip(), validate=True)) == 32:
            return key
    raise ValueError("not a key of 32 bytes in base64; copy it again from where `init` ran")


class _KeyringFile(TomlTable):
    """The schema of the `keyring` document."""

    keys: list[EncodedKey] = Field(min_length=1, max_length=KEYS_MAX)
    retired: list[str]


@dataclass(frozen=True, slots=True)
class Keyring:
    """The parsed `keyring` document: the cluster keys in use, and the retired keys' ids."""

    keys: tuple[ClusterKey, ...] = ()
    """Members accept all of these, and prefer the first. Empty until the first rotation."""
    retired: tuple[str, ...] = ()
    """Listed so that a copy of a retired key, left in a cluster folder, isn't used again."""

    def with_folder_key(self, folder_key: ClusterKey) -> tuple[ClusterKey, ...]:
        """The keys to use. A folder's key that isn't listed here is from a later rotation."""
        known = folder_key in self.keys or folder_key.id in self.retired
        return self.keys if known else (folder_key, *self.keys)

    def text(self) -> str:
        keys = [encode_key(key.secret) for key in self.keys]
        return f"keys = {json.dumps(keys)}\nretired = {json.dumps(self.retired)}\n"


def parse_keyring(text: str, source: str, cluster_id: str) -> Keyring:
    file = validate(_KeyringFile, parse_toml(text, source), source)
    keys = tuple(ClusterKey(cluster_id, decode_key(key)) for key in file.keys)
    return Keyring(keys, tuple(file.retired))


class BadSignature(BadInput):
    """The operator didn't sign the document. Other `BadInput` means that it can't be read."""


@dataclass(frozen=True, slots=True)
class Authority:
    """The operator's public keys, current and retired, against which documents are checked."""

    cluster_id: str
    public_keys: tuple[bytes, ...]
    """The key that `init` made, then each key that replaced the one before."""
    last_by_retired_keys: tuple[tuple[str, DocumentVersion], ...] = ()
    """By kind, the version in force at the last rotation. A retired key can sign nothing later."""
    policies_by_retired_keys: frozenset[int] = frozenset()
    """The hashes in the history at the last rotation, so that a retired key can't add to it."""
    trusted: tuple[Document, ...] = ()
    """Documents that need no signature: those that the Helm chart puts in the cluster folder."""

    def may_be_by_retired_key(self, document: Document) -> bool:
        if document.kind == "policy":
            return document.hash in self.policies_by_retired_keys
        last = dict(self.last_by_retired_keys).get(document.kind)
        return last is not None and document.full_version <= last

    def check(self, document: Document) -> None:
        if document in self.trusted:
            return
        keys = self.public_keys if self.may_be_by_retired_key(document) else self.public_keys[-1:]
        if not any(document.is_signed_by(self.cluster_id, key) for key in reversed(keys)):
            raise BadSignature(
                f"{document.title}: not signed by this cluster's operator key; "
                "use the cluster's own folder, as the last `keys rotate` left it"
            )


class _Successor(TomlTable):
    """An operator key, with the previous key's signature over it."""

    key: EncodedKey
    endorsement: str = Field(pattern=r"^[0-9a-f]{128}$")


class _InForce(TomlTable):
    """The document of one kind that was in force when the operator key was rotated."""

    version: int
    hash: int


class _OperatorFile(TomlTable):
    """The schema of the `operator` document."""

    successors: list[_Successor] = Field(min_length=1, max_length=ROTATIONS_MAX)
    in_force: dict[str, _InForce]
    policies: list[int]


def next_authority(held: Authority, document: Document) -> Authority:
    """Verifies an `operator` document, and returns the keys that count once it is adopted."""
    file = _parse_operator(document)
    keys = [held.public_keys[0]]
    for successor in file.successors:
        key = decode_key(successor.key)
        endorsed = _endorsed_bytes(held.cluster_id, len(keys), key)
        if not is_valid_signature(keys[-1], successor.endorsement, endorsed):
            break
        keys.append(key)
    is_whole = len(keys) - 1 == len(file.successors) == document.version
    extends = tuple(keys[: len(held.public_keys)]) == held.public_keys
    if not (is_whole and extends and document.is_signed_by(held.cluster_id, keys[-1])):
        raise BadSignature(
            f"{document.title}: not endorsed by the operator key that is in force here"
        )
    last = tuple((kind, (each.version, each.hash)) for kind, each in file.in_force.items())
    return Authority(held.cluster_id, tuple(keys), last, frozenset(file.policies), held.trusted)


def operator_document_text(
    cluster_id: str,
    before: Document | None,
    old_key: Ed25519PrivateKey,
    new_key: Ed25519PrivateKey,
    in_force: Mapping[str, DocumentVersion],
    policies: Iterable[int],
) -> str:
    """The document by which `new_key`, which is to sign it, takes over from `old_key`."""
    earlier = _parse_operator(before).successors if before else []
    chain = [(each.key, each.endorsement) for each in earlier]
    public_key = new_key.public_key().public_bytes_raw()
    endorsement = old_key.sign(_endorsed_bytes(cluster_id, len(chain) + 1, public_key))
    chain.append((encode_key(public_key), endorsement.hex()))
    tables = [f"policies = {sorted(set(policies))}\n"]
    tables += [f'[[successors]]\nkey = "{key}"\nendorsement = "{by}"\n' for key, by in chain]
    tables += [f"[in_force.{k}]\nversion = {v}\nhash = {h}\n" for k, (v, h) in in_force.items()]
    return "\n".join(tables)


def _parse_operator(document: Document) -> _OperatorFile:
    if len(document.text) > OPERATOR_CHARS_MAX:
        raise BadSignature(f"{document.title}: longer than any chain of keys can be")
    return validate(_OperatorFile, parse_toml(document.text, document.title), document.title)


def _endorsed_bytes(cluster_id: str, place: int, key: bytes) -> bytes:
    return json.dumps(["rackbank operator key 1", cluster_id, place, key.hex()]).encode()
