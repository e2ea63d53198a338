"""Reads `locations.toml`: the hosts, link speeds and storage that members can't discover."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from rackbank.agents.storage.blocks import CentralServer
from rackbank.agents.storage.webhdfs import WebHdfsClient, split_url
from rackbank.common.errors import BadInput
from rackbank.common.text import parse_toml, read_text
from rackbank.common.validation import Rate, TomlTable, checked_by, key_path, validate
from rackbank.topology.blocks import Storage, is_within, normalize_path
from rackbank.topology.distances import BandwidthMetric, LinkSpeed, Metric, TableMetric
from rackbank.topology.hdfs import read_listing
from rackbank.topology.hostlist import expand_hostlist
from rackbank.topology.layout import Topology


def _checked_url(url: str) -> str:
    split_url(url)
    return url


class _Speeds(TomlTable):
    """A link's speed in each direction. A single value in the file sets both."""

    up: Annotated[Rate, Field(gt=0)]
    down: Annotated[Rate, Field(gt=0)]

    def speed(self) -> LinkSpeed:
        return LinkSpeed(self.up, self.down)


_Link = Annotated[
    _Speeds, BeforeValidator(lambda v: v if isinstance(v, dict) else {"up": v, "down": v})
]


class _BandwidthTable(TomlTable):
    """`[bandwidth]`: the default speeds of node links and uplinks, and the exceptions."""

    node: _Link
    uplink: _Link | None = None
    links: dict[str, _Link] = Field(default_factory=dict)


class _MetricTable(TomlTable):
    """`[metrics.NAME]`: a metric whose values are in a file."""

    file: str
    more_is_nearer: bool = False


class _StorageTable(TomlTable):
    """`[storage."PREFIX"]`: the storage that holds the paths under a prefix."""

    webhdfs: Annotated[
        list[Annotated[str, checked_by(_checked_url)]],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = Field(default_factory=list, max_length=8)
    user: str | None = None
    listing: str | None = None
    server: str | None = None

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if sum(map(bool, (self.webhdfs, self.listing, self.server))) != 1:
            raise ValueError("give just one of webhdfs, listing and server")
        return self


class _SettingsFile(TomlTable):
    """The top level of the file."""

    topology: str | None = None
    labels: list[str] = Field(default_factory=list)
    bandwidth: _BandwidthTable | None = None
    metrics: dict[str, _MetricTable] = Field(default_factory=dict)
    storage: dict[str, _StorageTable] = Field(default_factory=dict)


class LocationSettings:
    """A validated `locations.toml`. The files that it names are relative to its own folder."""

    def __init__(self, path: Path) -> None:
        self._path = path
        data = parse_toml(read_text(path), str(path))
        file = self._file = validate(_SettingsFile, data, str(path))
        self.topology = path.parent / file.topology if file.topology else None
        self.labels = file.labels
        self.metrics = [*(["bandwidth"] if file.bandwidth else []), *file.metrics]
        self.name_node_sets = [each.webhdfs for each in file.storage.values() if each.webhdfs]
        self._opened: dict[str, tuple[object, Storage]] = {}
        try:
            self._storage = {normalize_path(prefix): each for prefix, each in file.storage.items()}
        except BadInput as error:
            raise BadInput(f"{path}: storage: {error}") from None
        if taken := {"hops", "latency", "bandwidth"} & file.metrics.keys():
            raise BadInput(f"{path}: {key_path('metrics', min(taken))}: is built in; rename it")

    def metric(self, name: str, topology: Topology) -> Metric:
        if table := self._file.metrics.get(name):
            file = self._path.parent / table.file
            return TableMetric(file, topology, more_is_nearer=table.more_is_nearer)
        configured = self._file.bandwidth
        assert configured, "the name is one of `metrics`"
        links: dict[str, LinkSpeed] = {}
        for key, speeds in configured.links.items():
            try:
                for end in [key] if key.startswith("/") else expand_hostlist(key):
                    links[topology.resolve_host_or_domain(end)] = speeds.speed()
            except BadInput as error:
                raise BadInput(f"{self._path}: bandwidth.links: {error}") from None
        uplink = configured.uplink.speed() if configured.uplink else LinkSpeed()
        return BandwidthMetric(configured.node.speed(), uplink, links)

    def storage_of(self, path: str) -> Storage | None:
        """The storage of the longest matching prefix. A listing is reread if it has changed."""
        if not (prefixes := [each for each in self._storage if is_within(path, each)]):
            return None
        table = self._storage[prefix := max(prefixes, key=len)]
        if table.server:
            return CentralServer(table.server)
        listing = self._path.parent / table.listing if table.listing else None
        version = listing.stat().st_mtime_ns if listing and listing.exists() else None
        if prefix not in self._opened or self._opened[prefix][0] != version:
            opened = read_listing(listing) if listing else WebHdfsClient(table.webhdfs, table.user)
            self._opened[prefix] = version, opened
        return self._opened[prefix][1]
