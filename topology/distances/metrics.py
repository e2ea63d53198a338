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
    """A measure of how near one host is to another. It need not be symmetric."""

    @property
    def more_is_nearer(self) -> bool:
        """True for a bandwidth, and false for a distance or a cost."""

    def measure(self, sources: Sequence[Host], targets: Sequence[Host]) -> list[Sequence[float]]:
        """A row for each source, with its value to each target; NaN where there is none."""


class Matrix:
    """A metric's values between all pairs of some hosts.

    `matrix[a, b]` is the value from host a to host b. `rows[i][j]` is the same, in the order of
    `hosts`.
    """

    def __init__(self, topology: Topology, metric: Metric, names: Sequence[str]) -> None:
        if len(names) ** 2 > PAIRS_MAX:
            limit = math.isqrt(PAIRS_MAX)
            raise BadInput(f"{len(names):,} hosts are more than the limit of {limit:,}; name fewer")
        hosts = [topology.host(name) for name in names]
        self._topology = topology
        self._indexes = {host.name: index for index, host in enumerate(hosts)}
        self.hosts: tuple[str, ...] = tuple(host.name for host in hosts)
        self.rows: list[Sequence[float]] = metric.measure(hosts, hosts)

    def __getitem__(self, pair: tuple[str, str]) -> float:
        source, target = (self._indexes.get(self._topology.host(name).name) for name in pair)
        if source is None or target is None:
            raise BadInput(f"{' or '.join(pair)} is not in this matrix; ask for one with both")
        return self.rows[source][target]


def by_nearness(
    metric: Metric, candidates: Sequence[Host], target: Host
) -> list[tuple[str, float]]:
    """Each candidate's name and value to the target, nearest first. Ties keep their order, and NaN
    comes last."""
    sign = -1 if metric.more_is_nearer else 1
    values = [row[0] for row in metric.measure(candidates, [target])]
    pairs = zip((host.name for host in candidates), values, strict=True)
    return sorted(pairs, key=lambda pair: (math.isnan(pair[1]), sign * pair[1]))


class Hops:
    """The number of switches between hosts: `Topology.hops`, for many pairs at once.

    The count is 1 + both hosts' depths − twice the depth of the smallest domain that holds both. So
    each row is assembled, from the root down, out of slices of a few precomputed rows.
    """

    more_is_nearer = False

    def measure(self, sources: Sequence[Host], targets: Sequence[Host]) -> list[Sequence[float]]:
        runs: dict[str, list[list[int]]] = {}
        on_machine: dict[str, list[int]] = {}
        for index, host in enumerate(targets):
            on_machine.setdefault(host.machine, []).append(index)
            for domain in domains(host.location):
                spans = runs.setdefault(domain, [])
                if spans and spans[-1][1] == index:
                    spans[-1][1] += 1
                else:
                    spans.append([index, index + 1])
        depths = [_depth(host) for host in targets]

        @functools.cache
        def depths_plus(extra: float) -> "array[float]":
            return array("f", [depth + extra for depth in depths])

        @functools.cache
        def partial_row(domain: str, depth: float) -> "array[float]":
            """The row of a host at this depth, counting only this domain and those above it."""
            path = domains(domain)
            within = depths_plus(1 + depth - 2 * (len(path) - 1))
            row = partial_row(path[-2], depth)[:] if path[1:] else within[:]
            for start, end in runs.get(domain, ()):
                row[start:end] = within[start:end]
            return row

        rows: list[Sequence[float]] = []
        for host in sources:
            rows.append(row := partial_row(host.location, _depth(host))[:])
            for index in on_machine.get(host.machine, ()):
                other = targets[index]
                is_same = other.name == host.name
                row[index] = 0.0 if is_same else host.hops_to_machine + other.hops_to_machine
        partial_row.cache_clear()  # It refers to itself, so it would outlive this call.
        return rows


def _depth(host: Host) -> float:
    return len(domains(host.location)) - 1 + host.hops_to_machine
