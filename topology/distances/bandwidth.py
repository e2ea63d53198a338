"""Nominal bandwidth: the slowest link on the way, in bits a second."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rackbank.topology.layout import Host
from rackbank.topology.location import common_depth, domains


class Link(NamedTuple):
    """The bits per second, each way, between a machine or a domain and the switch above it."""

    up: float = math.inf
    down: float = math.inf


@dataclass(frozen=True)
class Bandwidth:
    """Nominal bandwidth: the speed of the slowest link between two hosts, in bits per second."""

    node: Link
    uplink: Link
    links: Mapping[str, Link] = field(default_factory=dict)
    """The links that differ from `node` and `uplink`, keyed by machine or domain."""
    more_is_nearer = True

    def measure(self, sources: Sequence[Host], targets: Sequence[Host]) -> list[Sequence[float]]:
        locations = {host.location for host in targets}
        downs = [(h.machine, h.location, self._link(h.machine, self.node).down) for h in targets]
        between: dict[str, dict[str, float]] = {}
        rows: list[Sequence[float]] = []
        for host in sources:
            if host.location not in between:
                between[host.location] = {to: self._between(host.location, to) for to in locations}
            up, across = self._link(host.machine, self.node).up, between[host.location]
            own = host.machine
            rows.append(
                [math.inf if m == own else min(up, across[to], down) for m, to, down in downs]
            )
        return rows

    def _between(self, source: str, target: str) -> float:
        below = common_depth(source, target) + 1
        ups = [self._link(domain, self.uplink).up for domain in domains(source)[below:]]
        downs = [self._link(domain, self.uplink).down for domain in domains(target)[below:]]
        return min(ups + downs, default=math.inf)

    def _link(self, name: str, default: Link) -> Link:
        return self.links.get(name, default)
