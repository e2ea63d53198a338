"""The two documents by which keys are rotated: `keyring` and `operator`.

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

    def beside(self, folder_key: ClusterKey) -> tuple[ClusterKey, ...]:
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
