"""What the operator key is used for: publishing documents, and replacing keys.

The functions run in a command, and reach the cluster through a local agent. Each rotation can be
interrupted at any step and run again. A new key is on this disk before any member receives it, so
an interruption can't lose a key.
"""

import contextlib
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from rackbank.agents import cluster_folder as files
from rackbank.agents import json_files
from rackbank.agents.cluster_folder import ClusterFolder, new_document, read_key, write_key
from rackbank.agents.folders import CONFIGURATION, write_file
from rackbank.agents.network.local_client import ask, await_tree, is_gone
from rackbank.common.aliases import Json
from rackbank.common.errors import Failure, RackbankError, listed
from rackbank.common.serialization import as_dict
from rackbank.common.text import read_text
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

KEYRING_WAIT_PERIODS = 40
"""How long to wait for every live member to report that it holds a keyring."""


def publish(folder: Path, document: Document) -> Json:
    """Sends a signed document to the cluster. Returns `version`, `copies` and `warnings`."""
    reply = ask(folder, "Publish", document=as_dict(document))
    copies, warnings = reply["copies"], reply.get("faults", [])
    if copies < COPIES and copies < _members_expected(folder):
        members = "one member" if copies == 1 else f"{copies} members"
        warnings.append(f"stored at only {members}, as no more could be reached")
    return {"version": document.version, "copies": copies, "warnings": warnings}


def _members_expected(folder: Path) -> int:
    """How many members the cluster has at least. One that is cut off may know only its seeds."""
    try:
        status, config = ask(folder, "GetStatus"), files.ClusterFolder.open(folder).configuration
    except Failure:  # The document is in force, so this is no reason to fail.
        return COPIES
    known: int = len(status["members"]) + status["unlisted"]
    return max(known, len(config.seeds), 2 if config.names_other_machines else 1)


class ClusterKeyRotation:
    """Replaces the cluster key, for `keys rotate` and `keys retire`.

    There are three steps, and each waits for all live members: add the new key to the keyring, put
    it first so that members encrypt with it, and drop the old keys.
    """

    def __init__(self, path: Path) -> None:
        self._folder = folder = ClusterFolder.open(path)
        folder.operator_key("keys")
        current = _fetch_documents(path).get("keyring")
        known = {key.id: key for key in (folder.cluster_key(), *self._saved_keys())}
        self._version: int = current["version"] if current else 0
        self._ids: list[str] = current["ids"] if current else [folder.cluster_key().id]
        """The keys in use. `_keys` lacks any that another copy of the folder added."""
        self._keys = tuple(known[each] for each in self._ids if each in known)
        self._retired: tuple[str, ...] = tuple(current["retired"] if current else ())
        self._warnings: list[str] = []
        if not self._keys:
            raise Failure(
                f"the key was last rotated from another copy of {path}; bring its "
                f"{files.CLUSTER_KEY} here, or the key in any member's documents/keyring-*.json"
            )

    def rotate(self, *, force: bool) -> Json:
        if len(self._keys) == KEYS_MAX:
            raise Failure(f"{KEYS_MAX} keys are in use already; first run `rackbank keys retire`")
        new = ClusterKey(self._folder.configuration.id, secrets.token_bytes(32))
        write_key(self._folder.path / files.NEXT_CLUSTER_KEY, new.secret)
        self._add_key(new, force=force)
        return self._switch_to(new, force=force, must_retire=False)

    def retire(self, *, force: bool) -> Json:
        """Finishes a rotation that was interrupted. It never undoes a rotation."""
        key, pending = self._folder.cluster_key(), self._folder.path / files.NEXT_CLUSTER_KEY
        if pending.exists():
            key = ClusterKey(key.cluster_id, read_key(pending))
            self._add_key(key, force=force)
        elif key not in self._keys:
            raise Failure("another rotation has overtaken the last one; run `rackbank keys rotate`")
        return self._switch_to(key, force=force, must_retire=True)

    def _add_key(self, new: ClusterKey, *, force: bool) -> None:
        self._distribute(tuple(dict.fromkeys((*self._keys, new))), force=force)
        write_key(self._folder.path / files.CLUSTER_KEY, new.secret)
        (self._folder.path / files.NEXT_CLUSTER_KEY).unlink()

    def _switch_to(self, key: ClusterKey, *, force: bool, must_retire: bool) -> Json:
        if self._ids != [key.id]:
            others = (each for each in self._keys if each != key)
            absent = self._distribute((key, *others), force=force)
            if not absent or force:
                self._distribute((key,), force=True)
                if absent:
                    self._warnings.append(f"{absent} will need the new {files.CLUSTER_KEY}")
            else:
                reason = (
                    f"the old key still works, as {absent} may lack the new one; once they have it "
                    "or are forgotten, run `rackbank keys retire`; --force locks them out"
                )
                if must_retire:
                    raise Failure(reason)
                self._warnings.append(reason)
        retired = len(self._ids) == 1
        return {"key": key.id, "retired": retired, "warnings": list(dict.fromkeys(self._warnings))}

    def _distribute(self, keys: tuple[ClusterKey, ...], *, force: bool) -> str:
        """Publishes a keyring and waits for every live member. Returns `absent_members`."""
        folder = self._folder
        if (ids := [key.id for key in keys]) != self._ids:
            ring = Keyring(keys, (*self._retired, *(each for each in self._ids if each not in ids)))
            path = folder.path / files.KEYRING  # Holds the old keys and the new while it publishes.
            write_file(path, Keyring(max(keys, self._keys, key=len)).text(), 0o600)
            result = publish(folder.path, folder.sign("keyring", self._version + 1, ring.text()))
            self._keys, self._ids, self._retired = keys, ids, ring.retired
            self._version = result["version"]
            self._warnings += result["warnings"]
            write_file(path, ring.text(), 0o600)
        period_s = folder.configuration.period
        deadline = time.monotonic() + KEYRING_WAIT_PERIODS * period_s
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

    def _is_behind(self, member: Json) -> bool:
        version = (member["versions"] or {}).get("keyring", 0)
        return not is_gone(member) and version < self._version

    def _saved_keys(self) -> tuple[ClusterKey, ...]:
        path, cluster_id = self._folder.path / files.KEYRING, self._folder.configuration.id
        if not path.exists():
            return ()
        return parse_keyring(files.read_secret(path), str(path), cluster_id).keys


def absent_members(status: Json, behind: Sequence[str] = ()) -> str:
    """Names the members that may not have a new document, or may not have it on disk."""
    members = status["members"]
    names = [each["name"] for each in members if is_gone(each) or each["disk_failing"]]
    has_root = any(manager["domain"] == "/" for manager in status["managers"])
    unnamed = ["members that can't be reached"] if status["unlisted"] or not has_root else []
    return listed(list(dict.fromkeys([*names, *behind, *unnamed])))


def rotate_operator_key(path: Path, *, force: bool) -> Json:
    """Replaces the operator key with a new key, which the old key endorses."""
    folder, pending = ClusterFolder.open(path), path / files.NEXT_OPERATOR_KEY
    current = _fetch_documents(path)
    fields = ("kind", "version", "text", "author", "signed_at", "signature")
    last = (found := current.pop("operator", None)) and Document(*(found[f] for f in fields))
    warnings: list[str] = []
    if not (last and pending.exists() and _finishes_earlier_rotation(folder, last)):
        old_key, cluster_id = folder.operator_key("operator key"), folder.configuration.id
        if not force and (absent := absent_members(ask(path, "GetStatus"))):
            raise Failure(
                f"this would void any later policy or key that {absent} may hold; run it once they "
                "are back or forgotten, or now with --force"
            )
        if not pending.exists():
            write_key(pending, Ed25519PrivateKey.generate().private_bytes_raw())
        new_key = _next_key(folder)
        versions = {kind: tuple(each["stamp"]) for kind, each in current.items()}
        policies = [*folder.load_documents().history, *current["policy"]["history"]]
        text = operator_document_text(cluster_id, last, old_key, new_key, versions, policies)
        version = last.version + 1 if last else 1
        last = new_document("operator", version, text).signed(cluster_id, new_key)
        warnings = publish(path, last)["warnings"]
    json_files.save(path / files.OPERATOR_KEYS, as_dict(last))
    pending.replace(path / files.OPERATOR_KEY)
    return {"rotations": last.version, "warnings": warnings}


def _fetch_documents(path: Path) -> Json:
    await_tree(path)
    return dict(ask(path, "GetDocuments"))


def _next_key(folder: ClusterFolder) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(read_key(folder.path / files.NEXT_OPERATOR_KEY))


def _finishes_earlier_rotation(folder: ClusterFolder, in_force: Document) -> bool:
    """Whether the cluster has accepted the new key that an interrupted run left here."""
    accepted = next_authority(folder.load_documents().authority, in_force).public_keys[-1]
    return accepted == _next_key(folder).public_key().public_bytes_raw()


def recover_operator_key(path: Path, *, force: bool) -> Json:
    """Gives a cluster folder a new operator key, when the old key is lost.

    The new key isn't sent to members, because anyone could then send them a key. A member trusts it
    once the new folder is installed there. Meanwhile, all members follow the same policy under
    different signatures.
    """
    import tomlkit  # No other command of this module needs it.

    folder = ClusterFolder.open(path)
    if not force and _has_operator_key(folder):
        raise Failure(
            f"{path / files.OPERATOR_KEY} is this cluster's key, so it isn't lost; replace it with "
            "`keys rotate --operator`, or if a thief has rotated first, add --force"
        )
    current, history = _fetch_documents(path), ask(path, "GetHistory")["policies"]
    key = Ed25519PrivateKey.generate()

    def signed(document: Document) -> dict[str, object]:
        return as_dict(document.signed(folder.configuration.id, key))

    (path / files.OPERATOR_KEY).parent.mkdir(mode=0o700, exist_ok=True)
    write_key(path / files.OPERATOR_KEY, key.private_bytes_raw())
    for kind, name in (("policy", files.FIRST_POLICY), ("mode", files.FIRST_MODE)):
        if kind in current:
            # A version higher, so that `status` names the members that have yet to change over.
            document = new_document(kind, current[kind]["version"] + 1, current[kind]["text"])
            json_files.save(path / name, signed(document))
    earlier = [
        signed(Document("policy", each["version"], each["text"], each["author"], each["signed_at"]))
        for each in history
        if not each["conflict"]
    ]
    json_files.save(path / files.EARLIER_POLICIES, {"policies": earlier})
    for name in (files.OPERATOR_KEYS, files.NEXT_OPERATOR_KEY):
        (path / name).unlink(missing_ok=True)
    configuration = tomlkit.parse(read_text(path / CONFIGURATION))
    configuration["operator_public_key"] = encode_key(key.public_key().public_bytes_raw())
    write_file(path / CONFIGURATION, configuration.as_string())
    return {"version": current["policy"]["version"] + 1}


def _has_operator_key(folder: ClusterFolder) -> bool:
    with contextlib.suppress(RackbankError):
        return bool(folder.operator_key("operator key"))
    return False
