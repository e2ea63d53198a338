"""Operator keys."""

import json
from collections.abc import Iterable, Mapping

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import Field

from rackbank.banking.policy.validation import Table, validate
from rackbank.hierarchy.signed.documents import Authority, Document, Stamp, Unsigned, verifies
from rackbank.hierarchy.signed.keyring import EncodedKey, decode_key, encode_key
from rackbank.topology.text.inputs import parse_toml

ROTATIONS_MAX = 100
CHARS_MAX = 64 * 1024
"""The `operator` document is parsed before any signature can be checked, so it must be short."""


class _Successor(Table):
    """An operator key, with the previous key's signature over it."""

    key: EncodedKey
    endorsement: str = Field(pattern=r"^[0-9a-f]{128}$")


class _InForce(Table):
    """The document of one kind that was in force when the operator key was rotated."""

    version: int
    hash: int


class _OperatorFile(Table):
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
        if not verifies(
            keys[-1], successor.endorsement, _endorsed_bytes(held.cluster_id, len(keys), key)
        ):
            break
        keys.append(key)
    is_whole = len(keys) - 1 == len(file.successors) == document.version
    extends = tuple(keys[: len(held.public_keys)]) == held.public_keys
    if not (is_whole and extends and document.is_signed_by(held.cluster_id, keys[-1])):
        raise Unsigned(f"{document.title}: not endorsed by the operator key that is in force here")
    last = tuple((kind, (each.version, each.hash)) for kind, each in file.in_force.items())
    return Authority(held.cluster_id, tuple(keys), last, frozenset(file.policies))


def succession_text(
    cluster_id: str,
    before: Document | None,
    old_key: Ed25519PrivateKey,
    new_key: Ed25519PrivateKey,
    in_force: Mapping[str, Stamp],
    policies: Iterable[int],
) -> str:
    """The document by which `new_key`, which is to sign it, takes over from `old_key`."""
    chain = (
        [(each.key, each.endorsement) for each in _parse_operator(before).successors]
        if before
        else []
    )
    public_key = new_key.public_key().public_bytes_raw()
    endorsement = old_key.sign(_endorsed_bytes(cluster_id, len(chain) + 1, public_key))
    chain.append((encode_key(public_key), endorsement.hex()))
    tables = [f"policies = {sorted(set(policies))}\n"]
    tables += [f'[[successors]]\nkey = "{key}"\nendorsement = "{by}"\n' for key, by in chain]
    tables += [f"[in_force.{k}]\nversion = {v}\nhash = {h}\n" for k, (v, h) in in_force.items()]
    return "\n".join(tables)


def _parse_operator(document: Document) -> _OperatorFile:
    if len(document.text) > CHARS_MAX:
        raise Unsigned(f"{document.title}: longer than any chain of keys can be")
    return validate(_OperatorFile, parse_toml(document.text, document.title), document.title)


def _endorsed_bytes(cluster_id: str, place: int, key: bytes) -> bytes:
    return json.dumps(["rackbank operator key 1", cluster_id, place, key.hex()]).encode()
