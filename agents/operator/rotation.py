"""Replaces the cluster key or the operator key, in steps that are each safe to stop after.

A new key is on this disk before any member hears of it, so no interruption can lose one.
"""

import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from rackbank.agents import stored
from rackbank.agents.cluster_folder import (
    CLUSTER_KEY,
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
from rackbank.agents.folders import write_file
from rackbank.agents.local.client import ask, await_tree, is_gone
from rackbank.agents.operator.signing import publish
from rackbank.common.serialization import as_dict
from rackbank.hierarchy.signed.documents import Document
from rackbank.hierarchy.signed.keyring import Keyring, parse_keyring
from rackbank.hierarchy.signed.operator_keys import next_authority, succession_text
from rackbank.hierarchy.wire.sealing import KEYS_MAX, ClusterKey
from rackbank.topology.text.inputs import Failure, listed

SPREAD_PERIODS = 40
"""How long to wait for every live member to report that it holds a keyring."""


class ClusterKeys:
    """The cluster's keyring, as far as the operator's folder has its secrets."""

    def __init__(self, path: Path) -> None:
        self._folder = folder = ClusterFolder.open(path)
        folder.operator_key("keys")
        held = _documents(path).get("keyring")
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
        return who_is_away(status, behind)

    def _is_behind(self, member: dict[str, Any]) -> bool:
        holds = (member["versions"] or {}).get("keyring", 0)
        return not is_gone(member) and holds < self._version

    def _saved(self) -> tuple[ClusterKey, ...]:
        path, cluster_id = self._folder.path / KEYRING, self._folder.configuration.id
        return parse_keyring(read_secret(path), str(path), cluster_id).keys if path.exists() else ()

    def _save(self, ring: Keyring) -> None:
        write_file(self._folder.path / KEYRING, ring.text(), 0o600)


def who_is_away(status: dict[str, Any], behind: Sequence[str] = ()) -> str:
    """Those that may lack, or lose, what the others are given."""
    members = status["members"]
    names = [each["name"] for each in members if is_gone(each) or each["disk_failing"]]
    has_root = any(manager["domain"] == "/" for manager in status["managers"])
    unnamed = ["members that can't be reached"] if status["unlisted"] or not has_root else []
    return listed(list(dict.fromkeys([*names, *behind, *unnamed])))


def rotate_operator_key(path: Path, *, force: bool) -> dict[str, Any]:
    folder = ClusterFolder.open(path)
    held = _documents(path)
    last = _document_from(held.pop("operator")) if "operator" in held else None
    warnings: list[str] = []
    if not (last and _finishes_earlier_rotation(folder, last)):
        old_key, cluster_id = folder.operator_key("operator key"), folder.configuration.id
        if not force and (away := who_is_away(ask(path, "GetStatus"))):
            raise Failure(
                f"this would void any later policy or key that {away} may hold; run it once they "
                "are back or forgotten, or now with --force"
            )
        if not (path / NEXT_OPERATOR_KEY).exists():
            write_key(path / NEXT_OPERATOR_KEY, Ed25519PrivateKey.generate().private_bytes_raw())
        new_key = _next_key(folder)
        stamps = {kind: tuple(each["stamp"]) for kind, each in held.items()}
        policies = [*folder.shelf().history, *held["policy"]["history"]]
        text = succession_text(cluster_id, last, old_key, new_key, stamps, policies)
        version = last.version + 1 if last else 1
        last = new_document("operator", version, text).signed(cluster_id, new_key)
        warnings = publish(path, last)["warnings"]
    stored.save(path / OPERATOR_KEYS, as_dict(last))
    (path / NEXT_OPERATOR_KEY).replace(path / OPERATOR_KEY)
    return {"rotations": last.version, "warnings": warnings}


def _documents(path: Path) -> dict[str, Any]:
    await_tree(path)
    held: dict[str, Any] = ask(path, "GetDocuments")
    return held


def _next_key(folder: ClusterFolder) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(read_key(folder.path / NEXT_OPERATOR_KEY))


def _finishes_earlier_rotation(folder: ClusterFolder, in_force: Document) -> bool:
    """Whether the cluster has accepted the successor that an interrupted run left here."""
    if not (folder.path / NEXT_OPERATOR_KEY).exists():
        return False
    accepted = next_authority(folder.shelf().authority, in_force).public_keys[-1]
    return accepted == _next_key(folder).public_key().public_bytes_raw()


def _document_from(told: dict[str, Any]) -> Document:
    fields = ("kind", "version", "text", "author", "signed_at", "signature")
    return Document(*(told[field] for field in fields))
