"""The member under examination: how it is to be started and, if it runs, what it says."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.agents.local.client import ask
from rackbank.agents.network.addresses import choose_address
from rackbank.topology.text.inputs import RackbankError


@dataclass(frozen=True)
class Subject:
    cluster: Path
    state: Path
    name: str
    is_named: bool = False
    """Otherwise the name is only the host's, and any local member of the right kind will do."""
    location: str | None = None
    topology: Path | None = None
    labels: tuple[str, ...] = ()
    address: str | None = None
    port: int | None = None
    join: tuple[str, ...] = ()
    manager_only: bool = False
    cgroup: str | None = None
    adopts: bool = True
    adopt_under: str | None = None

    @cached_property
    def folder(self) -> ClusterFolder:
        return ClusterFolder.open(self.cluster)

    @property
    def seeds(self) -> tuple[str, ...]:
        return (*self.join, *self.folder.configuration.seeds)

    @cached_property
    def own_address(self) -> str:
        if self.running:
            return str(self.running["address"])
        return choose_address(self.address, self.seeds, self.port or self.folder.configuration.port)

    @cached_property
    def greeting(self) -> dict[str, Any] | None:
        for name in [self.name] if self.is_named else [self.name, None]:
            try:
                greeting = ask(self.cluster, "Ping", member=name, node=not self.manager_only)
            except RackbankError:
                continue
            if greeting["node"] != self.manager_only:
                return dict(greeting)
        return None

    @cached_property
    def status(self) -> dict[str, Any]:
        if self.greeting is None:
            return {"members": []}
        return dict(ask(self.cluster, "GetStatus", member=self.greeting["name"]))

    @property
    def running(self) -> dict[str, Any] | None:
        """Its entry in `status`."""
        name = self.greeting and self.greeting["name"]
        alive = (each for each in self.status["members"] if each["state"] == "alive")
        return next((each for each in alive if each["name"] == name), None)
