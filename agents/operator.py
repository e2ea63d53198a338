"""Hands a signed document to the cluster, through a member on this machine.

Replaces the cluster key or the operator key, in steps that are each safe to stop after.

A new key is on this disk before any member hears of it, so no interruption can lose one.

Gives a cluster folder a new operator key, when the old one is lost and can endorse none.

No member can be told of it, or anyone could tell them. Each trusts it once root there has put the
new folder in place. Until then, both kinds obey the same policy under different signatures.
"""

import contextlib
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from rackbank.agents import json_files
from rackbank.agents.cluster_folder import (
    CLUSTER_KEY,
    EARLIER_POLICIES,
    FIRST_MODE,
    FIRST_POLICY,
    KEYRING,
    NEXT_CLUSTER_KEY,
    NEXT_OPERATOR_KEY,
    OPERATOR_KEY,
    OPERATOR_KEYS,
    ClusterFolder,
    new_document,
    read_key,
    read_secret,
    write_key,
)
from rackbank.agents.folders import CONFIGURATION, write_file
from rackbank.agents.network.local_client import ask, await_tree, is_gone
from rackbank.common.errors import Failure, RackbankError, listed
from rackbank.common.serialization import as_dict
from rackbank.common.text import read_utf8
from rackbank.hierarchy.documents.distribution import COPIES
from rackbank.hierarchy.documents.document import Document
from rackbank.hierarchy.documents.keys import (
    Keyring,
    encode_key,
    next_authority,
    operator_document_text,
    parse_keyring,
)
from rackbank.hierarchy.wire.encryption import KEYS_MAX, ClusterKey

SPREAD_PERIODS = 40
"""How long to wait for every live member to report that it holds a keyring."""


def publish(folder: Path, document: Document) -> dict[str, Any]:
    """The `version`, how many `copies` are on disk, and any `warnings`."""
    reply = ask(folder, "Publish", document=as_dict(document))
    copies, warnings = reply["copies"], reply.get("faults", [])
    if copies < COPIES:
        members = "one member" if copies == 1 else f"{copies} members"
        warnings.append(f"stored at only {members}, as no more could be reached")
    return {"version": document.version, "copies": copies, "warnings": warnings}


class ClusterKeyRotation:
    """The cluster's keyring, as far as the operator's folder has its secrets."""

    def __init__(self, path: Path) -> None:
        self._folder = folder = ClusterFolder.open(path)
        folder.operator_key("keys")
        held = _fetch_documents(path).get("keyring")
        known = {key.id: key for key in (folder.cluster_key(), *self._saved())}
        self._version: int = held["version"] if held else 0
        self._ids: list[str] = held["ids"] if held else [folder.cluster_key().id]
        """Those in use. Some are unknown here, if another copy of the folder has rotated too."""
        self._keys = tuple(known[each] for each in self._ids if each in known)
        self._retired: tuple[str, ...] = tuple(held["retired"] if held else ())
        self._warnings: list[str] = []
        if not self._keys:
            raise Failure(
                f"the key was last rotated from another copy of {path}; bring its {CLUSTER_KEY} "
                "here, or the key in any member's documents/keyring-*.json"
            )

    def rotate(self, *, force: bool) -> dict[str, Any]:
        if len(self._keys) == KEYS_MAX:
            raise Failure(f"{KEYS_MAX} keys are in use already; first run `rackbank keys retire`")
        new = ClusterKey(self._folder.configuration.id, secrets.token_bytes(32))
        write_key(self._folder.path / NEXT_CLUSTER_KEY, new.secret)
        self._introduce(new, force=force)
        return self._settle_on(new, force=force, must=False)

    def retire(self, *, force: bool) -> dict[str, Any]:
        """It finishes a rotation that was interrupted, and never undoes one."""
        key, pending = self._folder.cluster_key(), self._folder.path / NEXT_CLUSTER_KEY
        if pending.exists():
            key = ClusterKey(key.cluster_id, read_key(pending))
            self._introduce(key, force=force)
        elif key not in self._keys:
            raise Failure("another rotation has overtaken the last one; run `rackbank keys rotate`")
        return self._settle_on(key, force=force, must=True)

    def _introduce(self, new: ClusterKey, *, force: bool) -> None:
        self._spread(tuple(dict.fromkeys((*self._keys, new))), force=force)
        write_key(self._folder.path / CLUSTER_KEY, new.secret)
        (self._folder.path / NEXT_CLUSTER_KEY).unlink()

    def _settle_on(self, key: ClusterKey, *, force: bool, must: bool) -> dict[str, Any]:
        if self._ids != [key.id]:
            others = (each for each in self._keys if each != key)
            away = self._spread((key, *others), force=force)
            if not away or force:
                self._spread((key,), force=True)
                self._warnings += [f"{away} will need the new {CLUSTER_KEY}"] if away else []
            else:
                reason = (
                    f"the old key still works, as {away} may lack the new one; once they have it "
                    "or are forgotten, run `rackbank keys retire`; --force locks them out"
                )
                if must:
                    raise Failure(reason)
                self._warnings.append(reason)
        retired = len(self._ids) == 1
        return {"key": key.id, "retired": retired, "warnings": list(dict.fromkeys(self._warnings))}

    def _spread(self, keys: tuple[ClusterKey, ...], *, force: bool) -> str:
        """Returns once every live member has these keys, with who may not have them on disk."""
        folder = self._folder
        if (ids := [key.id for key in keys]) != self._ids:
            ring = Keyring(keys, (*self._retired, *(each for each in self._ids if each not in ids)))
            self._save(Keyring(max(keys, self._keys, key=len)))
            result = publish(folder.path, folder.sign("keyring", self._version + 1, ring.text()))
            self._keys, self._ids, self._retired = keys, ids, ring.retired
            self._version = result["version"]
            self._warnings += result["warnings"]
            self._save(ring)
        period_s = folder.configuration.period
        deadline = time.monotonic() + SPREAD_PERIODS * period_s
        while True:
            time.sleep(period_s)  # A member says in its next report if its disk has failed.
            status = ask(folder.path, "GetStatus")
            behind = [each["name"] for each in status["members"] if self._is_behind(each)]
            if not behind or time.monotonic() > deadline:
                break
        if behind and not force:
            raise Failure(
                f"{listed(behind)} didn't take the new key in time, so the old one still works; "
                "see their logs, and run this again"
            )
        return absent_members(status, behind)

    def _is_behind(self, member: dict[str, Any]) -> bool:
        holds = (member["versions"] or {}).get("keyring", 0)
        return not is_gone(member) and holds < self._version

    def _saved(self) -> tuple[ClusterKey, ...]:
        path, cluster_id = self._folder.path / KEYRING, self._folder.configuration.id
        return parse_keyring(read_secret(path), str(path), cluster_id).keys if path.exists() else ()

    def _save(self, ring: Keyring) -> None:
        write_file(self._folder.path / KEYRING, ring.text(), 0o600)


def absent_members(status: dict[str, Any], behind: Sequence[str] = ()) -> str:
    """Those that may lack, or lose, what the others are given."""
    members = status["members"]
    names = [each["name"] for each in members if is_gone(each) or each["disk_failing"]]
    has_root = any(manager["domain"] == "/" for manager in status["managers"])
    unnamed = ["members that can't be reached"] if status["unlisted"] or not has_root else []
    return listed(list(dict.fromkeys([*names, *behind, *unnamed])))


def rotate_operator_key(path: Path, *, force: bool) -> dict[str, Any]:
    folder = ClusterFolder.open(path)
    held = _fetch_documents(path)
    last = _document_from(held.pop("operator")) if "operator" in held else None
    warnings: list[str] = []
    if not (last and _finishes_earlier_rotation(folder, last)):
        old_key, cluster_id = folder.operator_key("operator key"), folder.configuration.id
        if not force and (away := absent_members(ask(path, "GetStatus"))):
            raise Failure(
                f"this would void any later policy or key that {away} may hold; run it once they "
                "are back or forgotten, or now with --force"
            )
        if not (path / NEXT_OPERATOR_KEY).exists():
            write_key(path / NEXT_OPERATOR_KEY, Ed25519PrivateKey.generate().private_bytes_raw())
        new_key = _next_key(folder)
        stamps = {kind: tuple(each["stamp"]) for kind, each in held.items()}
        policies = [*folder.load_documents().history, *held["policy"]["history"]]
        text = operator_document_text(cluster_id, last, old_key, new_key, stamps, policies)
        version = last.version + 1 if last else 1
        last = new_document("operator", version, text).signed(cluster_id, new_key)
        warnings = publish(path, last)["warnings"]
    json_files.save(path / OPERATOR_KEYS, as_dict(last))
    (path / NEXT_OPERATOR_KEY).replace(path / OPERATOR_KEY)
    return {"rotations": last.version, "warnings": warnings}


def _fetch_documents(path: Path) -> dict[str, Any]:
    await_tree(path)
    held: dict[str, Any] = ask(path, "GetDocuments")
    return held


def _next_key(folder: ClusterFolder) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(read_key(folder.path / NEXT_OPERATOR_KEY))


def _finishes_earlier_rotation(folder: ClusterFolder, in_force: Document) -> bool:
    """Whether the cluster has accepted the successor that an interrupted run left here."""
    if not (folder.path / NEXT_OPERATOR_KEY).exists():
        return False
    accepted = next_authority(folder.load_documents().authority, in_force).public_keys[-1]
    return accepted == _next_key(folder).public_key().public_bytes_raw()


def _document_from(told: dict[str, Any]) -> Document:
    fields = ("kind", "version", "text", "author", "signed_at", "signature")
    return Document(*(told[field] for field in fields))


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
            json_files.save(
                path / name,
                signed(new_document(kind, held[kind]["version"] + 1, held[kind]["text"])),
            )
    earlier = [
        signed(Document("policy", each["version"], each["text"], each["author"], each["signed_at"]))
        for each in history
        if not each["conflict"]
    ]
    json_files.save(path / EARLIER_POLICIES, {"policies": earlier})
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
