"""A pod, reduced to what decides its class and its CPU.

Requests add up as the kubelet adds them for the pod's cgroup. See "Resource sharing
within containers" in Kubernetes' pages on sidecar containers.
"""

import math
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rackbank.common.aliases import Json

_QUANTITY = re.compile(r"(\+?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?)([a-zA-Z]*)")
_SUFFIXES = {
    suffix: 1000.0**power for power, suffix in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)
}
_SUFFIXES |= {f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTPE", 1)}
_MIRROR = "kubernetes.io/config.mirror"


@dataclass(frozen=True, slots=True)
class PodRecord:
    """One pod. If only its log folder has been seen, all but its names are None."""

    uid: str
    namespace: str
    name: str
    labels: Mapping[str, str] | None = None
    cpu_request: float | None = None
    """In CPUs, with the runtime's overhead. It is 0 if the pod requests none."""
    config_hash: str | None = None
    """A static pod's UID on its node. `uid` is then that of its mirror in the API."""

    @property
    def cgroup_uid(self) -> str:
        """The UID in the names of the pod's cgroup and log folder."""
        return self.config_hash or self.uid


def parse_pod(item: Json) -> PodRecord:
    """Reads a pod as the API gives it. Raises `ValueError` if it is malformed."""
    try:
        meta, spec, status = item["metadata"], item["spec"], item.get("status") or {}
        uid, namespace, name = map(sys.intern, (meta["uid"], meta["namespace"], meta["name"]))
        labels = {sys.intern(k): sys.intern(v) for k, v in (meta.get("labels") or {}).items()}
        request = (_request(spec, status) or _total(spec, status)) + _cpu(spec, "overhead")
        # Anyone may annotate a pod, but the kubelet also makes the node the owner of a mirror.
        is_mirror = any(each["kind"] == "Node" for each in meta.get("ownerReferences") or ())
        config_hash = str((meta.get("annotations") or {}).get(_MIRROR, "")) if is_mirror else ""
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"malformed pod: {error!r}") from None
    return PodRecord(uid, namespace, name, labels, request / 1000, config_hash or None)


def parse_log_folder(name: str) -> PodRecord | None:
    """Reads the name of a folder in /var/log/pods. No namespace or pod has `_` in its name."""
    match name.split("_"):
        case [namespace, pod, uid] if namespace and pod and uid:
            return PodRecord(uid, namespace, pod)
    return None


def millicores(quantity: object) -> int:
    """A quantity such as "250m", "1.5" or "2e-1", rounded up as Kubernetes rounds it."""
    found = _QUANTITY.fullmatch(str(quantity)[:64])
    if not found or found[2] not in _SUFFIXES:
        raise ValueError(f"malformed quantity: {str(quantity)[:64]!r}")
    return math.ceil(round(float(found[1]) * _SUFFIXES[found[2]] * 1000, 6))


def _total(spec: Json, status: Json) -> float:
    """The most that runs at once: the containers, or one init container, with the sidecars."""
    kinds = "containerStatuses", "initContainerStatuses"
    statuses = {each["name"]: each for kind in kinds for each in status.get(kind) or ()}

    def of(container: Json) -> float:
        return _request(container, statuses.get(container["name"], {}))

    sidecars = peak = 0.0
    for container in spec.get("initContainers") or ():
        peak = max(peak, sidecars + of(container))
        if container.get("restartPolicy") == "Always":
            sidecars += of(container)
    return max(peak, sidecars + sum(map(of, spec["containers"])))


def _request(spec: Json, status: Json) -> float:
    """A request in millicores. The status wins, as a resize in the spec may never be granted."""
    granted = max(_cpu(status, "allocatedResources"), _cpu(status, "resources", "requests"))
    asked = _cpu(spec, "resources", "requests")
    return granted or asked if asked else 0


def _cpu(table: Any, *keys: str) -> int:
    for key in keys:
        table = table.get(key) or {}
    return millicores(table.get("cpu", 0))
