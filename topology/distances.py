"""Metrics of how near hosts are: hops, nominal bandwidth, or the operator's own table.

Tashi calls this the Resource Telemetry Service. `agents/locations/` picks a metric by name.
"""

import functools
import math
import re
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from rackbank.common.errors import BadInput, quoted
from rackbank.common.tables import read_table
from rackbank.common.text import Diagnostics, read_text
from rackbank.topology.layout import Host, Topology
from rackbank.topology.location import DEPTH_MAX, common_depth, domains

PAIRS_MAX = 100_000_000
FILE_BYTES_MAX = 64 * 1024 * 1024
_NUMBER = re.compile(r"[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?|inf")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")


class Metric(Protocol):
    """A measure of how near one host is to another. It need not be symmetric."""

    @property
    def more_is_nearer(self) -> bool:
        """True for a bandwidth, and false for a distance or a cost."""

    def measure(self, sources: Sequence[Host], targets: Sequence[Host]) -> list[Sequence[float]]:
        """A row for each source, with its value to each target; NaN where there is none."""


class Matrix:
    """A metric's values between all pairs of some hosts.

    `matrix[a, b]` is the value from host a to host b, as is `rows[i][j]` in the order of `hosts`.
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


def rank_by_distance(metric: Metric, hosts: Sequence[Host], to: Host) -> list[tuple[str, float]]:
    """Each host's name and value, nearest to `to` first. Ties keep their order, and NaN is last."""
    sign = -1 if metric.more_is_nearer else 1
    values = [row[0] for row in metric.measure(hosts, [to])]
    pairs = zip((host.name for host in hosts), values, strict=True)
    return sorted(pairs, key=lambda pair: (math.isnan(pair[1]), sign * pair[1]))


class HopsMetric:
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


class LinkSpeed(NamedTuple):
    """The bits per second, each way, between a machine or a domain and the switch above it."""

    up: float = math.inf
    down: float = math.inf


@dataclass(frozen=True)
class BandwidthMetric:
    """Nominal bandwidth: the speed of the slowest link between two hosts, in bits per second."""

    node: LinkSpeed
    uplink: LinkSpeed
    links: Mapping[str, LinkSpeed] = field(default_factory=dict)
    """The links that differ from `node` and `uplink`, keyed by machine or domain."""
    more_is_nearer = True

    def measure(self, sources: Sequence[Host], targets: Sequence[Host]) -> list[Sequence[float]]:
        locations = {host.location for host in targets}
        links, node = self.links, self.node
        downs = [(h.machine, h.location, links.get(h.machine, node).down) for h in targets]
        between: dict[str, dict[str, float]] = {}
        rows: list[Sequence[float]] = []
        for host in sources:
            if host.location not in between:
                between[host.location] = {to: self._between(host.location, to) for to in locations}
            own, across = host.machine, between[host.location]
            up = links.get(own, node).up
            row = [math.inf if m == own else min(up, across[to], down) for m, to, down in downs]
            rows.append(row)
        return rows

    def _between(self, source: str, target: str) -> float:
        below = common_depth(source, target) + 1
        ups = [self.links.get(domain, self.uplink).up for domain in domains(source)[below:]]
        downs = [self.links.get(domain, self.uplink).down for domain in domains(target)[below:]]
        return min(ups + downs, default=math.inf)


class TableMetric:
    """The operator's own metric, read from a table of from, to and a value.

    Either end of a row may be a host or a domain. The row with the most specific ends wins. A row
    also applies in the other direction, unless an equally specific row says otherwise.
    """

    def __init__(self, file: Path, topology: Topology, *, more_is_nearer: bool = False) -> None:
        self.more_is_nearer = more_is_nearer
        self._values: dict[tuple[str, str], float] = {}
        diagnostics = Diagnostics(str(file))
        for row in read_table(read_text(file, FILE_BYTES_MAX), str(file)).rows:
            if self._values or not _is_title(row.cells):
                with diagnostics.at(row.line):
                    self._add(row.cells, topology)
        if not self._values:
            raise BadInput(f"{file}: has no row of from, to and a number; write some")

    def measure(self, sources: Sequence[Host], targets: Sequence[Host]) -> list[Sequence[float]]:
        return [[self._between(source, target) for target in targets] for source in sources]

    def _add(self, cells: list[str], topology: Topology) -> None:
        if len(cells) != 3 or not _NUMBER.fullmatch(cells[2]):
            raise BadInput(f"{quoted(' '.join(cells))} won't do; write from, to and a number")
        if _THOUSANDS.fullmatch(cells[2]):
            problem = "may be thousands or decimals; write it without a comma"
            raise BadInput(f"{quoted(cells[2])} {problem}")
        source, target = (topology.resolve_host_or_domain(end) for end in cells[:2])
        value = float(cells[2].replace(",", "."))
        if self._values.setdefault((source, target), value) != value:
            raise BadInput(f"{source} to {target} has another value above; give it one")

    def _between(self, source: Host, target: Host) -> float:
        best, value = (-1, False), math.nan
        if source.machine == target.machine:
            best, value = (2 * DEPTH_MAX + 1, False), math.inf if self.more_is_nearer else 0.0
        for ours, specificity in _names_for(source):
            for theirs, their_specificity in _names_for(target):
                for pair, is_forward in (((ours, theirs), True), ((theirs, ours), False)):
                    rank = specificity + their_specificity, is_forward
                    if rank > best and pair in self._values:
                        best, value = rank, self._values[pair]
        return value


def _is_title(cells: list[str]) -> bool:
    """Whether a row is a title or a header. A value with a digit in it was meant as a number."""
    value = "".join(cells[2:3])
    return not (_NUMBER.fullmatch(value) or any(map(str.isdigit, value)))


def _names_for(host: Host) -> list[tuple[str, int]]:
    """The names by which a row can refer to a host, each with how specific it is."""
    named = [(host.name, DEPTH_MAX + 2)] if host.guest_of else []
    wider = [(domain, depth) for depth, domain in enumerate(domains(host.location))]
    return [*named, (host.machine, DEPTH_MAX + 1), *reversed(wider)]
