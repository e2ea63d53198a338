"""Builds a pod's cluster folder from the Helm chart's files, in place of `rackbank init`.

The chart mounts one folder, from its ConfigMap and its Secrets:

    chart.json      a `ChartSettings`
    policy.toml     the policy in the values
    mode.toml       the mode document, from the values
    cluster.key
    operator.pem    the operator's public key, alone or in a certificate
    operator.key    only in the Job that applies the values
"""

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from rackbank.agents import cluster_folder as files
from rackbank.agents import json_files
from rackbank.agents.folders import CONFIGURATION, write_file
from rackbank.banking.policy_warnings import pod_memory_warnings
from rackbank.common.errors import BadInput
from rackbank.common.serialization import as_dict
from rackbank.common.text import read_text
from rackbank.hierarchy.documents.keys import decode_key, encode_key
from rackbank.hierarchy.documents.modes import Modes, parse_modes
from rackbank.policy.file import parse_policy
from rackbank.topology.location import (
    DEFAULT_LOCATION,
    LOCATION_BYTES_MAX,
    NAME_CHARS_MAX,
    parse_location,
)

_NO_SIGNATURE = "0" * 128
_DIGEST_CHARS = 10


@dataclass(frozen=True)
class ChartSettings:
    """The contents of `chart.json`."""

    period: float
    port: int
    namespace: str
    selector: str
    """The labels of the agents' pods."""
    topology_labels: tuple[str, ...]

    @classmethod
    def read(cls, chart: Path) -> "ChartSettings":
        return json_files.load(chart / "chart.json", cls)


def read_values(chart: Path) -> tuple[str, Modes]:
    """The policy's text and the modes. Raises `BadInput` if the chart's agents can't use them."""
    text = read_text(chart / files.POLICY)
    if (policy := parse_policy(text, "policy")).jobs.enabled:
        raise BadInput("policy: an agent in a pod runs no jobs; remove [jobs], or install on hosts")
    if unbound := pod_memory_warnings(policy):  # Helm shows no warning.
        raise BadInput(f"policy: {unbound[0]}")
    return text, parse_modes(read_text(chart / "mode.toml"), "mode and nodeModes")


def write_cluster_folder(chart: Path, path: Path) -> files.ClusterFolder:
    """Writes the cluster folder, which comes out the same in every pod.

    Helm can't sign, so the first policy and mode are trusted for being in the folder, as the
    operator's public key is. They have one version and hash whatever their text, so members never
    send them to each other, and any signed document replaces them.
    """
    settings, (policy, modes) = ChartSettings.read(chart), read_values(chart)
    public_key = _public_key(chart / "operator.pem")
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(0o755)  # Kubernetes lets every user write in a new volume.
    try:
        files.write_key(path / files.CLUSTER_KEY, decode_key(read_text(chart / files.CLUSTER_KEY)))
    except ValueError:
        remedy = "make one with `openssl rand -base64 32`"
        raise BadInput(f"the Secret's {files.CLUSTER_KEY} is malformed; {remedy}") from None
    if (private := chart / "operator.key").exists():
        (path / files.OPERATOR_KEY).parent.mkdir(mode=0o700, exist_ok=True)
        files.write_key(path / files.OPERATOR_KEY, _private_key(private))
    first = {files.FIRST_POLICY: ("policy", policy), files.FIRST_MODE: ("mode", modes.text())}
    for name, (kind, text) in first.items():
        document = files.new_document(kind, 1, text)
        document = replace(document, tagged_author="helm", signature=_NO_SIGNATURE)
        json_files.save(path / name, as_dict(document))
    lines = (
        f"format = {json_files.FORMAT}",
        f'id = "{hashlib.sha256(public_key).hexdigest()[:16]}"',
        f'operator_public_key = "{encode_key(public_key)}"',
        f"period = {settings.period}",
        f"port = {settings.port}",
        "from_chart = true\n",
    )
    write_file(path / CONFIGURATION, "\n".join(lines))
    return files.ClusterFolder.open(path)


def member_name(node: str) -> str:
    """The node's name, shortened if need be, as it may be twice as long as a member's."""
    return _shortened(node, NAME_CHARS_MAX)


def location_of(labels: dict[str, str], levels: Sequence[str]) -> str:
    """A node's location, with a level for each of these labels that it has."""
    parts = [labels[level] for level in levels if labels.get(level)]
    if len("".join(parts)) + len(parts) > LOCATION_BYTES_MAX:
        parts = [_shortened(part, LOCATION_BYTES_MAX // len(levels) - 1) for part in parts]
    return parse_location("/".join(parts) or DEFAULT_LOCATION)


def _shortened(name: str, chars_max: int) -> str:
    if len(name) <= chars_max:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:_DIGEST_CHARS]
    return f"{name[: chars_max - _DIGEST_CHARS - 1]}-{digest}"


def _public_key(path: Path) -> bytes:
    pem = read_text(path).encode()
    with contextlib.suppress(ValueError, UnsupportedAlgorithm):
        key: object
        if b"BEGIN CERTIFICATE" in pem:  # Helm has no other way to derive a public key.
            from cryptography import x509

            key = x509.load_pem_x509_certificate(pem).public_key()
        else:
            key = serialization.load_pem_public_key(pem)
        if isinstance(key, Ed25519PublicKey):
            return key.public_bytes_raw()
    raise _not_ed25519(path, "openssl pkey -pubout -in operator.key")


def _private_key(path: Path) -> bytes:
    with contextlib.suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = serialization.load_pem_private_key(read_text(path).encode(), None)
        if isinstance(key, Ed25519PrivateKey):
            return key.private_bytes_raw()
    raise _not_ed25519(path, "openssl genpkey -algorithm ed25519")


def _not_ed25519(path: Path, command: str) -> BadInput:
    return BadInput(f"the Secret's {path.name} isn't an Ed25519 key; make it with `{command}`")
