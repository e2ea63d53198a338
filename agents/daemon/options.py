"""The options of an agent."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class AgentOptions:
    """The flags of `rackbank agent`, parsed."""

    cluster: Path
    state: Path
    name: str
    location: str | None = None
    address: str | None = None
    join: tuple[str, ...] = ()
    manager_only: bool = False
    cgroup: str | None = None
    cpus: float | None = None
    pinned: frozenset[int] | None = None
    use_pressure: bool = True
    signals: Literal["never", "fallback", "always"] = "never"
    topology: Path | None = None
    labels: tuple[str, ...] = ()
    """The Kubernetes labels for reading `topology`. Jobs ask for `node_labels` instead."""
    port: int | None = None
    adopt_under: str | None = None
    no_adopt: bool = False
    http: str | None = None
    http_token_file: Path | None = None
    memory: int | None = None
    cache_size: int | None = None
    node_labels: tuple[str, ...] = ()
    health_check: Path | None = None
    notice_user: str | None = None
    kubeconfig: Path | None = None
    kubernetes_node: str | None = None
    chart: Path | None = None
    """The folder that the Helm chart mounts, if the agent runs in one of its pods."""
    dev_uid: int | None = None
    """A dev cluster's owner, who may run jobs although the policy doesn't enable them."""
