"""The cluster folder: the configuration, keys and first policy that `rackbank init` writes.

Every member gets a copy of the folder, except for `operator/`.

cluster.toml            the cluster's id, period, port and seeds; the operator's public key
cluster.key             encrypts all traffic
first-policy.json       signed; members start from it, until they receive a later policy
first-mode.json         signed; likewise, if the cluster didn't start out banking
earlier-policies.json   signed; the history, if a lost operator key has been replaced
policy.toml             the first policy again, for the operator to edit and apply
operator-keys.json      signed; the public half of each operator key since the first, if any
operator/operator.key   signs policies. Agents never read it
"""

import contextlib
import os
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import Field

from rackbank.agents import folders, json_files
from rackbank.agents.folders import CONFIGURATION, PERIOD_S_MAX, PERIOD_S_MIN, write_file
from rackbank.common.errors import BadInput, Failure
from rackbank.common.serialization import as_dict
from rackbank.common.text import read_text
from rackbank.common.validation import TomlTable, checked_by, validate
from rackbank.hierarchy.documents.document import PARENTS_MAX, Document
from rackbank.hierarchy.documents.keys import (
    Authority,
    BadSignature,
    EncodedKey,
    decode_key,
    encode_key,
)
from rackbank.hierarchy.documents.modes import Mode, Modes
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.wire.encryption import ClusterKey
from rackbank.policy.file import parse_policy
from rackbank.topology.address import DEFAULT_PORT, check_address

SEEDS_MAX = 64
STANDALONE_SEED = "127.0.0.1"
"""The seed of a machine that is on its own. An agent listens only where it faces its seeds."""

CLUSTER_KEY = "cluster.key"
FIRST_POLICY = "first-policy.json"
FIRST_MODE = "first-mode.json"
EARLIER_POLICIES = "earlier-policies.json"
POLICY = "policy.toml"
OPERATOR_KEY = "operator/operator.key"
OPERATOR_KEYS = "operator-keys.json"
NEXT_OPERATOR_KEY = "operator/operator.key.next"
NEXT_CLUSTER_KEY = "operator/cluster.key.next"
KEYRING = "operator/keyring.toml"
_ADDED_LATER = EARLIER_POLICIES, OPERATOR_KEYS, NEXT_OPERATOR_KEY, NEXT_CLUSTER_KEY, KEYRING
FILES = (CLUSTER_KEY, OPERATOR_KEY, FIRST_POLICY, FIRST_MODE, POLICY, CONFIGURATION, *_ADDED_LATER)

EXAMPLE_POLICY = """\
# Edit this file, then: rackbank policy apply policy.toml

[classes.web]
share = 60

[classes.batch]
share = 30

[classes.research]
share = 10
"""


class ClusterConfig(TomlTable):
    """The contents of `cluster.toml`."""

    format: Literal[1]
    id: str = Field(pattern=folders.CLUSTER_ID_PATTERN)
    operator_public_key: EncodedKey
    period: float = Field(default=folders.DEFAULT_PERIOD_S, ge=PERIOD_S_MIN, le=PERIOD_S_MAX)
    port: int = Field(default=DEFAULT_PORT, ge=1, le=65535)
    seeds: list[Annotated[str, checked_by(check_address)]] = Field(
        default_factory=list, max_length=SEEDS_MAX
    )
    from_chart: bool = False
    """Whether the Helm chart wrote the folder. Its first documents then have no signature."""

    @property
    def names_other_machines(self) -> bool:
        return any(seed != STANDALONE_SEED for seed in self.seeds)


@dataclass(frozen=True)
class EarlierPolicies:
    """The contents of `earlier-policies.json`."""

    policies: tuple[Document, ...]


@dataclass(frozen=True)
class ClusterFolder:
    """An opened cluster folder, which reads its keys and signed documents on demand."""

    path: Path
    configuration: ClusterConfig

    @classmethod
    def open(cls, path: Path) -> "ClusterFolder":
        data = folders.read_configuration(path)
        json_files.check_format(data.get("format"), path / CONFIGURATION)
        return cls(path, validate(ClusterConfig, data, str(path / CONFIGURATION)))

    def cluster_key(self) -> ClusterKey:
        return ClusterKey(self.configuration.id, read_key(self.path / CLUSTER_KEY))

    def load_documents(self) -> DocumentStore:
        """The signed documents that a member starts with."""
        first_key = decode_key(self.configuration.operator_public_key)
        policy = _load_document(self.path / FIRST_POLICY, "policy")
        path = self.path / FIRST_MODE
        modes = [_load_document(path, "mode")] if path.exists() else []
        trusted = (policy, *modes) if self.configuration.from_chart else ()
        authority = Authority(self.configuration.id, (first_key,), trusted=trusted)
        try:
            path = self.path / FIRST_POLICY
            authority.check(policy)
            path = self.path / FIRST_MODE
            documents = DocumentStore(authority, policy, *modes)
            if (path := self.path / EARLIER_POLICIES).exists():
                documents.load(json_files.load(path, EarlierPolicies).policies)
            if (path := self.path / OPERATOR_KEYS).exists():
                documents.add(_load_document(path, "operator"))
        except BadSignature as error:
            raise BadInput(f"{path}: {error}") from None
        return documents

    def operator_key(self, purpose: str) -> Ed25519PrivateKey:
        """Reads the current operator key. `purpose` names what is to be changed, for the error."""
        path = self.path / OPERATOR_KEY
        if self.configuration.from_chart and not path.exists():
            raise Failure(
                f"changing the {purpose} needs the operator key, which no agent's pod has; "
                "set the policy and the mode with `helm upgrade`"
            )
        if not os.access(path, os.R_OK):
            raise Failure(
                f"changing the {purpose} needs the operator key, and {path} can't be read; "
                "give --cluster the folder that `init` wrote, as the user who ran it"
            )
        key = Ed25519PrivateKey.from_private_bytes(read_key(path))
        public_keys = self.load_documents().authority.public_keys
        if (public_key := key.public_key().public_bytes_raw()) in public_keys[:-1]:
            raise BadInput(
                f"{path}: this operator key has been retired; use the new one, or if "
                "`keys rotate --operator` was interrupted, run it again"
            )
        if public_key != public_keys[-1]:
            raise BadInput(f"{path}: another cluster's operator key; restore this one's")
        return key

    def sign(self, kind: str, version: int, text: str, parents: Sequence[int] = ()) -> Document:
        document = new_document(kind, version, text, parents)
        return document.signed(self.configuration.id, self.operator_key(kind))


def create_cluster_folder(
    path: Path,
    policy_text: str,
    seeds: Sequence[str],
    period_s: float,
    port: int = DEFAULT_PORT,
    mode: Mode = "banking",
) -> ClusterFolder:
    """Writes a new cluster's files. It overwrites none, and leaves none if it fails."""
    parse_policy(policy_text, POLICY)
    seeds = _checked_seeds(seeds)
    cluster_id, operator_key = secrets.token_hex(8), Ed25519PrivateKey.generate()
    public_key = encode_key(operator_key.public_key().public_bytes_raw())
    first = new_document("policy", 1, policy_text).signed(cluster_id, operator_key)
    configuration = _config_text(cluster_id, public_key, period_s, port, seeds)
    created: list[Path] = []
    try:
        present = [name for name in FILES if (path / name).exists()]
        # An operator may have written the policy first, in the place where it belongs.
        if POLICY in present and read_text(path / POLICY) == policy_text:
            present.remove(POLICY)
        if present:
            raise BadInput(f"{path} already holds {present[0]}; choose another folder")
        created = [path / name for name in FILES if not (path / name).exists()]
        path.mkdir(parents=True, exist_ok=True)
        (path / OPERATOR_KEY).parent.mkdir(mode=0o700, exist_ok=True)
        write_key(path / CLUSTER_KEY, secrets.token_bytes(32))
        write_key(path / OPERATOR_KEY, operator_key.private_bytes_raw())
        json_files.save(path / FIRST_POLICY, as_dict(first))
        if (modes := Modes(mode)) != Modes():
            first = new_document("mode", 1, modes.text()).signed(cluster_id, operator_key)
            json_files.save(path / FIRST_MODE, as_dict(first))
        if path / POLICY in created:
            write_file(path / POLICY, policy_text)
        write_file(path / CONFIGURATION, configuration)
    except OSError as error:
        for file in created:
            with contextlib.suppress(OSError):
                file.unlink()
        raise folders.folder_error(path, error, "--cluster") from None
    return ClusterFolder.open(path)


def set_seeds(path: Path, seeds: Sequence[str]) -> None:
    """Replaces the seeds in a folder's configuration, and keeps the rest as it is written."""
    import tomlkit

    config = tomlkit.parse(read_text(path / CONFIGURATION))
    config["seeds"] = _checked_seeds(seeds)
    write_file(path / CONFIGURATION, config.as_string())


def _checked_seeds(seeds: Sequence[str]) -> list[str]:
    if len(seeds) > SEEDS_MAX:
        raise BadInput(f"{len(seeds)} seeds are more than the limit of {SEEDS_MAX}; three will do")
    return [check_address(seed.strip()) for seed in seeds]


def _config_text(
    cluster_id: str, public_key: str, period_s: float, port: int, seeds: Sequence[str]
) -> str:
    import tomlkit  # The agent loads this module, and never writes TOML.

    config = tomlkit.document()
    config.update(format=json_files.FORMAT, id=cluster_id, operator_public_key=public_key)
    for key, value, comment in (
        ("period", period_s, "Seconds between reports. Every member needs the same."),
        ("port", port, "UDP and TCP, for any address that doesn't give one."),
        ("seeds", list(seeds), "Members that others join through. Any one that is up will do."),
    ):
        config.add(tomlkit.nl()).add(tomlkit.comment(comment)).add(key, value)
    return config.as_string()


def new_document(kind: str, version: int, text: str, parents: Sequence[int] = ()) -> Document:
    """An unsigned document, with this user as its author."""
    import getpass  # An agent loads this module, but writes no document.

    try:
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = str(os.getuid())
    author = f"{user}@{socket.gethostname()}".encode(errors="replace").decode()[:256]
    signed_at = datetime.now(UTC).isoformat(timespec="seconds")
    return Document(kind, version, text, author, signed_at, parents=tuple(parents[:PARENTS_MAX]))


def _load_document(path: Path, kind: str) -> Document:
    document = json_files.load(path, Document)
    if document.kind != kind:
        message = f"{path}: holds another kind of document; restore it from a copy"
        raise json_files.CorruptFile(message)
    return document


def write_key(path: Path, key: bytes) -> None:
    """Writes a private key file. A replaced file keeps its group's access, and its owner."""
    before = path.stat() if path.exists() else None
    write_file(path, encode_key(key) + "\n", 0o600)
    if before:
        with contextlib.suppress(PermissionError):
            os.chown(path, -1, before.st_gid)
            path.chmod(before.st_mode & 0o660)
            os.chown(path, before.st_uid, -1)  # Last, since only root may.


def read_key(path: Path) -> bytes:
    try:
        return decode_key(read_secret(path))
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None


def read_secret(path: Path) -> str:
    text = read_text(path)
    if path.stat().st_mode & 0o007:
        raise BadInput(f"{path}: every user here has access to this key; run chmod 600 on it")
    return text
