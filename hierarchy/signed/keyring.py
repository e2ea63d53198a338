"""The `keyring` document: which cluster keys seal traffic, once the first has been rotated.

A rotation is three keyrings, each held by every live member before the next is signed:
[old, new], [new, old], [new]. So no member is ever sent a key that it lacks.

It is the one document that is secret. It travels only sealed, and no local user is shown it.
"""

import base64
import binascii
import contextlib
import json
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, Field

from rackbank.banking.policy.validation import Table, validate
from rackbank.hierarchy.wire.sealing import KEYS_MAX, ClusterKey
from rackbank.topology.text.inputs import parse_toml


def encode_key(key: bytes) -> str:
    return base64.b64encode(key).decode()


def decode_key(text: str) -> bytes:
    with contextlib.suppress(binascii.Error, ValueError):
        if len(key := base64.b64decode(text.strip(), validate=True)) == 32:
            return key
    raise ValueError("not a key of 32 bytes in base64; copy it again from where `init` ran")


EncodedKey = Annotated[str, AfterValidator(lambda text: encode_key(decode_key(text)))]


class _KeyringFile(Table):
    keys: list[EncodedKey] = Field(min_length=1, max_length=KEYS_MAX)
    retired: list[str]


@dataclass(frozen=True, slots=True)
class Keyring:
    keys: tuple[ClusterKey, ...] = ()
    """Members accept them all, and prefer the first. None, until the first rotation."""
    retired: tuple[str, ...] = ()
    """By id, so that a copy left in a cluster folder isn't used again."""

    def beside(self, folder_key: ClusterKey) -> tuple[ClusterKey, ...]:
        """The keys to use. One in the folder that this doesn't know is from a later rotation."""
        known = folder_key in self.keys or folder_key.id in self.retired
        return self.keys if known else (folder_key, *self.keys)

    def text(self) -> str:
        keys = [encode_key(key.secret) for key in self.keys]
        return f"keys = {json.dumps(keys)}\nretired = {json.dumps(self.retired)}\n"


def parse_keyring(text: str, source: str, cluster_id: str) -> Keyring:
    file = validate(_KeyringFile, parse_toml(text, source), source)
    keys = tuple(ClusterKey(cluster_id, decode_key(key)) for key in file.keys)
    return Keyring(keys, tuple(file.retired))
