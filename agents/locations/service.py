"""`Locations`, the public interface to a cluster's topology, distances and block locations."""

import contextlib
import math
import os
import time
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rackbank.agents.folders import LOCATIONS, find_cluster
from rackbank.agents.locations.cluster import ClusterSnapshot, LatencyMetric, MoveWatcher, places_in
from rackbank.agents.network.local_client import ask
from rackbank.agents.storage.blocks import RegisteredBlocks, mounted_server
from rackbank.common.aliases import Json, PathLike
from rackbank.common.errors import BadInput, Failure, listed, quoted, suggestion
from rackbank.topology import blocks, readers
from rackbank.topology.blocks import Block, ByteRange, NoSuchFile, Storage, normalize_path
from rackbank.topology.changes import Positions
from rackbank.topology.distances import HopsMetric, Matrix, Metric, rank_by_distance
from rackbank.topology.inventory import ALIASES_MAX
from rackbank.topology.layout import Topology
from rackbank.topology.location import parse_member_name
from rackbank.topology.readers.builder import is_host

if TYPE_CHECKING:
    from rackbank.agents.locations.settings import LocationSettings


FRESH_S = 0.5
"""How long a snapshot of the cluster is used before asking the root whether it has changed."""


def read_topology(
    file: PathLike, *, labels: Sequence[str] = (), select: str | None = None
) -> Topology:
    """A Slurm, Hadoop or Kubernetes file, or a table of hosts and locations.

    `labels` are the Kubernetes labels to build locations from, the widest first. `select` names one
    of the topologies in a topology.yaml.
    """
    return readers.read_topology(Path(file), labels, select)


def open_storage(source: PathLike) -> Storage:
    """A saved `hdfs fsck` listing or WebHDFS reply, or a name node as `webhdfs://HOST:PORT`."""
    if "://" in os.fspath(source):
        from rackbank.agents.storage.webhdfs import WebHdfsClient

        return WebHdfsClient([os.fspath(source)])
    from rackbank.topology.hdfs import read_listing

    return read_listing(Path(source))


class Locations:
    """How far hosts are from each other, and which hold a file's bytes.

    It asks a member on this machine, of the cluster in `folder`. Given a `topology`, it needs no
    cluster. `settings` is a file to use in place of the cluster folder's `locations.toml`. Every
    method blocks, and raises `BadInput` or `Failure`.
    """

    def __init__(
        self,
        folder: PathLike | None = None,
        *,
        topology: Topology | PathLike | None = None,
        settings: PathLike | None = None,
    ) -> None:
        self._folder = find_cluster(folder)
        self._fixed = topology if isinstance(topology, Topology | None) else read_topology(topology)
        """The topology that the caller gave, which replaces the cluster's."""
        self.warnings: tuple[str, ...] = ()
        """Warnings about the last answer of `nearest` or `get_block_info`."""
        self._settings_path = Path(settings) if settings else None
        if not (settings or topology) and os.access(self._folder / LOCATIONS, os.F_OK):
            self._settings_path = self._folder / LOCATIONS
        self._registered = RegisteredBlocks(self._folder)
        self._snapshot: ClusterSnapshot | None = None
        self._revision: str | None = None
        self._stale_at = 0.0
        self._metrics: dict[str, Metric] = {}

    def topology(self) -> Topology:
        """The members, guests and other known hosts, as of a moment ago."""
        return self._fixed or self._fresh_snapshot().topology

    def get_metric(self, source: str, target: str, metric: str | Metric = "hops") -> float:
        """`metric` is `hops`, `latency`, `bandwidth`, one that the settings name, or your own."""
        topology = self._fixed or self.topology()
        if metric == "hops":
            return topology.hops(source, target)
        value = self._metric(metric).measure([topology.host(source)], [topology.host(target)])[0][0]
        if math.isnan(value):
            remedy = "see that both are live members" if metric == "latency" else "give it one"
            raise Failure(f"that metric has no value from {source} to {target}; {remedy}")
        return value

    def get_all_metrics(
        self, hosts: Iterable[str] | None = None, metric: str | Metric = "hops"
    ) -> Matrix:
        """Between every two of these hosts, or of all. A pair that has no value gets NaN."""
        topology = self.topology()
        hosts = topology.hosts if hosts is None else hosts
        return Matrix(topology, self._metric(metric), list(hosts))

    def nearest(
        self, candidates: Iterable[str], to: str, metric: str | Metric = "hops"
    ) -> list[tuple[str, float]]:
        """Each candidate's name and its value to that host: the nearest first, the dead last."""
        topology = self.topology()
        hosts = [topology.host(name) for name in candidates]
        ranked = rank_by_distance(self._metric(metric), hosts, topology.host(to))
        gone = self._snapshot.gone() if self._snapshot else set()
        named = [name for name, _ in ranked if name in gone]
        self.warnings = (f"dead or left, and so put last: {listed(named)}",) if named else ()
        return sorted(ranked, key=lambda pair: pair[0] in gone)

    def get_block_info(
        self, file: PathLike, byte_range: ByteRange | None = None, *, storage: Storage | None = None
    ) -> list[Block]:
        """The blocks that overlap (start, end), of a file or of each file in a folder.

        Without a `storage`, they are those that are registered, and those of the storage that the
        path is on. Nodes go by their names in the topology, where they are in it.
        """
        topology, file, found, missing = self.topology(), os.fspath(file), [], []
        sources = [storage] if storage else self._storage_of(normalize_path(file))
        for each in sources:
            try:
                found += each.get_block_info(file, byte_range)
            except NoSuchFile as error:
                missing.append(error)
        is_partial = self._registered in sources and not self._registered.is_complete
        self.warnings = ("some members didn't answer, so blocks may be missing",) * is_partial
        self.warnings += tuple(text for each in sources for text in getattr(each, "warnings", ()))
        if len(missing) == len(sources):
            raise missing[0] if missing else BadInput("no storage is known; name one with --from")
        canonical = cache(topology.canonical_name)
        return blocks.merge_replicas(b._replace(nodes=(*map(canonical, b.nodes),)) for b in found)

    def add_blocks(
        self,
        path: PathLike,
        *,
        name: str | None = None,
        offset: int | None = None,
        block_size: int | None = None,
        encoding: str = blocks.REPLICATED,
        node: str | None = None,
    ) -> Json:
        """Registers a file on this machine's disk, or each in a folder, under its path or `name`.

        With an `offset`, it is just that part of the named file. `node` picks among local members.
        """
        return self._registered.add(Path(path), name, offset, block_size, encoding, node)

    def remove_blocks(self, name: str, *, node: str | None = None) -> Json:
        """Unregisters this machine's blocks of a file or a folder. No file is touched."""
        return self._registered.remove(name, node)

    def add_guest(self, name: str, aliases: Sequence[str] = (), *, node: str | None = None) -> Json:
        """Registers a VM or container on this machine, or moves it here from another host."""
        aliases = [aliases] if isinstance(aliases, str) else list(aliases)
        if len(aliases) > ALIASES_MAX or not all(map(is_host, aliases)):
            raise BadInput(f"give a guest up to {ALIASES_MAX} aliases, each a host name or address")
        topology = self.topology()
        for each in (name, *aliases):
            other = topology.hosts.get(topology.canonical_name(each))
            if other and not (other.guest_of and other.name == name):
                raise BadInput(f"{quoted(each)} already stands for {other.name}; choose another")
        fields = {"name": parse_member_name(name), "aliases": aliases}
        return self._change("AddGuest", member=node, moved_at=time.time_ns() // 10**6, **fields)

    def remove_guest(self, name: str) -> Json:
        """Unregisters a guest, on whichever host it is."""
        name = parse_member_name(self.topology().canonical_name(name))
        return self._change("RemoveGuest", name=name)

    def watch(self, path: str | None = None, *, every_s: float = 5.0) -> MoveWatcher:
        """An iterator of each later `Move` of members, guests, and the blocks under `path`.

        Moves that members know of arrive within a few periods. Other storage is read every
        `every_s` seconds.
        """
        if self._fixed:
            raise BadInput("a topology file doesn't move; watch a cluster")
        has_other_storage = path is not None and len(self._storage_of(normalize_path(path))) > 1
        every_s = every_s if has_other_storage else math.inf
        return MoveWatcher(self._get_revision, lambda: self._positions(path), every_s)

    def _status(self) -> Json:
        """The cluster status behind the last `topology()`. A topology file has no members."""
        return self._snapshot.status if self._snapshot else {"members": [], "managers": []}

    def _configured_storage(self, path: str) -> Storage | None:
        return self._settings.storage_of(path) if self._settings else None

    def _positions(self, path: str | None) -> Positions | None:
        """Where everything is now. None if some members didn't answer, and might seem gone."""
        self._snapshot = None
        snapshot, found = self._fresh_snapshot(), []
        if path is not None:
            with contextlib.suppress(NoSuchFile):
                found = self.get_block_info(path)
        is_complete = snapshot.is_complete and (path is None or self._registered.is_complete)
        return places_in(snapshot, found) if is_complete else None

    def _fresh_snapshot(self) -> ClusterSnapshot:
        if self._snapshot is None or time.monotonic() >= self._stale_at:
            revision = self._get_revision()
            if self._snapshot is None or revision is None or revision != self._revision:
                self._snapshot = ClusterSnapshot(self._folder, self._other_hosts)
                self._metrics.clear()
            self._revision = revision if self._snapshot.is_complete else None
            self._stale_at = time.monotonic() + FRESH_S
        return self._snapshot

    def _get_revision(self) -> str | None:
        revision: str | None = ask(self._folder, "GetRevision")["revision"]
        return revision

    def _change(self, request: str, **fields: Any) -> Json:
        reply: Json = ask(self._folder, request, **fields)
        self._snapshot = None
        return reply

    def _metric(self, metric: str | Metric) -> Metric:
        if not isinstance(metric, str):
            return metric
        if metric == "hops":
            return HopsMetric()
        if metric == "latency":
            if self._fixed:
                raise BadInput("latency is measured between live members; leave out the topology")
            return LatencyMetric(self._folder)
        known = self._settings.metrics if self._settings else []
        if not (self._settings and metric in known):
            remedy = suggestion(metric, ["hops", "latency", *known])
            if metric == "bandwidth":
                remedy = f"give the links' speeds under [bandwidth] in {LOCATIONS}"
            raise BadInput(f"there is no metric {quoted(metric)}; {remedy}")
        if metric not in self._metrics:
            self._metrics[metric] = self._settings.metric(metric, self.topology())
        return self._metrics[metric]

    def _storage_of(self, path: str) -> list[Storage]:
        configured = self._configured_storage(path)
        candidates = configured or mounted_server(path), None if self._fixed else self._registered
        return [each for each in candidates if each]

    @cached_property
    def _settings(self) -> "LocationSettings | None":
        if self._settings_path is None:
            return None
        from rackbank.agents.locations.settings import LocationSettings  # Slow: pydantic.

        return LocationSettings(self._settings_path)

    @cached_property
    def _other_hosts(self) -> Topology | None:
        settings = self._settings
        if settings is None or settings.topology is None:
            return None
        return read_topology(settings.topology, labels=settings.labels)
