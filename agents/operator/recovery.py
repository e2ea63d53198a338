"""Gives a cluster folder a new operator key, when the old one is lost and can endorse none.

No member can be told of it, or anyone could tell them. Each trusts it once root there has put the
new folder in place. Until then, both kinds obey the same policy under different signatures.
"""

import contextlib
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from rackbank.agents import stored
from rackbank.agents.cluster_folder import (
    EARLIER_POLICIES,
    FIRST_MODE,
    FIRST_POLICY,
    NEXT_OPERATOR_KEY,
    OPERATOR_KEY,
    OPERATOR_KEYS,
    ClusterFolder,
    new_document,
    write_key,
)
from rackbank.agents.folders import CONFIGURATION, write_file
from rackbank.agents.local.client import ask, await_tree
from rackbank.common.serialization import as_dict
from rackbank.hierarchy.signed.documents import Document
from rackbank.hierarchy.signed.keyring import encode_key
from rackbank.topology.text.inputs import Failure, RackbankError, read_utf8


def recover_operator_key(path: Path, *, force: bool) -> dict[str, Any]:
    """It may be interrupted, and run again."""
    import tomlkit  # No other command of this module needs it.

    folder = ClusterFolder.open(path)
    if not force and _has_operator_key(folder):
        raise Failure(
            f"{path / OPERATOR_KEY} is this cluster's key, so it isn't lost; replace it with "
            "`keys rotate --operator`, or if a thief has rotated first, add --force"
        )
    await_tree(path)
    held, history = ask(path, "GetDocuments"), ask(path, "GetHistory")["policies"]
    key = Ed25519PrivateKey.generate()

    def signed(document: Document) -> dict[str, object]:
        return as_dict(document.signed(folder.configuration.id, key))

    (path / OPERATOR_KEY).parent.mkdir(mode=0o700, exist_ok=True)
    write_key(path / OPERATOR_KEY, key.private_bytes_raw())
    for kind, name in (("policy", FIRST_POLICY), ("mode", FIRST_MODE)):
        if kind in held:
            # A version higher, so that `status` names the members that have yet to change over.
            stored.save(
                path / name,
                signed(new_document(kind, held[kind]["version"] + 1, held[kind]["text"])),
            )
    earlier = [
        signed(Document("policy", each["version"], each["text"], each["author"], each["signed_at"]))
        for each in history
        if not each["conflict"]
    ]
    stored.save(path / EARLIER_POLICIES, {"policies": earlier})
    for name in (OPERATOR_KEYS, NEXT_OPERATOR_KEY):
        (path / name).unlink(missing_ok=True)
    configuration = tomlkit.parse(read_utf8(path / CONFIGURATION))
    configuration["operator_public_key"] = encode_key(key.public_key().public_bytes_raw())
    write_file(path / CONFIGURATION, configuration.as_string())
    return {"version": held["policy"]["version"] + 1}


def _has_operator_key(folder: ClusterFolder) -> bool:
    with contextlib.suppress(RackbankError):
        return bool(folder.operator_key("operator key"))
    return False
