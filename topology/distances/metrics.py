"""The interface of every metric, and what can be asked of any."""

import functools
import math
from array import array
from collections.abc import Sequence
from typing import Protocol

from rackbank.topology.layout import Host, Topology
from rackbank.topology.location import domains
from rackbank.topology.text.inputs import BadInput

PAIRS_MAX = 100_000_000


class Metric(Protocol):
    """It need not be symmetric."""

    @property
    def more_is_nearer(self) -> bool:
        """True of a bandwidth, and false of a distance or a cost."""

    def measure(self, sources: Sequence[Host], targets: Sequence[Host]) -> list[Sequence[float]]:
        """A row for each source, with its value to each target; NaN where there is none."""


class Matrix:
    """`matrix[a, b]` is from host a to host b, and so is `rows[i][j]`, in the order of `hosts`."""

    def __init__(self, topology: Topology, metric: Metric, names: Sequence[str]) -> None:
        if len(names) ** 2 > PAIRS_MAX:
            limit = math.isqrt(PAIRS_MAX)
            raise BadInput(f"{len(names):,} hosts are more than the limit of {limit:,}; name fewer")
        hosts = [topology.host(name) for name in names]
        self._topology = topology
        self._places = {host.name: place for place, host in enumerate(hosts)}
        self.hosts: tuple[str, ...] = tuple(host.name for host in hosts)
        self.rows: list[Sequence[float]] = metric.measure(hosts, hosts)

    def __getitem__(self, pair: tuple[str, str]) -> float:
        source, target = (self._places.get(self._topology.host(name).name) for name in pair)
        if source is None or target is None:
            raise BadInput(f"{' or '.join(pair)} is not in this matrix; ask for one with both")
        return self.rows[source][target]


def by_nearness(
    metric: Metric, candidates: Sequence[Host], target: Host
) -> list[tuple[str, float]]:
    """Each candidate's name and its value to the target. Ties keep their order; NaN comes last."""
    sign = -1 if metric.more_is_nearer else 1
    values = [row[0] for row in metric.measure(candidates, [target])]
    pairs = zip((host.name for host in candidates), values, strict=True)
    return sorted(pairs, key=lambda pair: (math.isnan(pair[1]), sign * pair[1]))


class Hops:
    """As `Topology.hops`, for many pairs at once.

    Between two hosts there are 1 + both depths − twice that of the domain that they share. So a row
    is pieced together, from the root down, out of slices of a few ready-made ones.
    """

    more_is_nearer = False

    def measure(self, sources: Sequence[Host], targets: Sequence[Host]) -> list[Sequence[float]]:
        runs: dict[str, list[list[int]]] = {}
        on_machine: dict[str, list[int]] = {}
        for place, host in enumerate(targets):
            on_machine.setdefault(host.machine, []).append(place)
            for domain in domains(host.location):
                spans = runs.setdefault(domain, [])
                if spans and spans[-1][1] == place:
                    spans[-1][1] += 1
                else:
                    spans.append([place, place + 1])
        heights = [_height(host) for host in targets]

        @functools.cache
        def raised(by: float) -> "array[float]":
            return array("f", [height + by for height in heights])

        @functools.cache
        def pattern(domain: str, height: float) -> "array[float]":
            """The row of a host at that height in this domain, were that all that was known."""
            path = domains(domain)
            within = raised(1 + height - 2 * (len(path) - 1))
            row = pattern(path[-2], height)[:] if path[1:] else within[:]
            for start, end in runs.get(domain, ()):
                row[start:end] = within[start:end]
            return row

        rows: list[Sequence[float]] = []
        for host in sources:
            rows.append(row := pattern(host.location, _height(host))[:])
            for place in on_machine.get(host.machine, ()):
                other = targets[place]
                is_same = other.name == host.name
                row[place] = 0.0 if is_same else host.hops_to_machine + other.hops_to_machine
        pattern.cache_clear()  # It refers to itself, so it would outlive this call.
        return rows


def _height(host: Host) -> float:
    return len(domains(host.location)) - 1 + host.hops_to_machine
