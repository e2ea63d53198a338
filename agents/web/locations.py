"""The HTTP API's handlers for distances between hosts and the locations of blocks.

The agent's HTTP server and a VM's metadata server both serve them. Every handler blocks.
"""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from rackbank.agents.locations import answers
from rackbank.agents.locations.service import Locations
from rackbank.agents.network import local_client
from rackbank.agents.storage.blocks import CentralServer
from rackbank.agents.storage.webhdfs import WebHdfsClient
from rackbank.agents.web.queries import QueryParameters
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput
from rackbank.common.sizes import parse_range
from rackbank.topology.blocks import Storage
from rackbank.topology.hostlist import count_hostlist

CANDIDATES_MAX = 10_000
HDFS_ENTRIES_MAX = 1000


class _ConfinedLocations(Locations):
    """`Locations` that lists no local folder for a client, since the agent may run as root."""

    def _storage_of(self, path: str) -> list[Storage]:
        configured = self._configured_storage(path)
        if isinstance(configured, WebHdfsClient):
            configured.entries_max = HDFS_ENTRIES_MAX
        if configured is None or isinstance(configured, CentralServer):
            return [self._registered]
        return [configured, self._registered]


class LocationHandler(NamedTuple):
    """A function from a query to its JSON reply, and the names of the parameters that it takes."""

    handle: Callable[[QueryParameters], Json]
    parameters: tuple[str, ...] = ()


class LocationHandlers:
    """The handlers for one cluster, which share a `Locations` that is opened on first use."""

    def __init__(self, folder: Path) -> None:
        """`folder` is the cluster folder, by which a local agent's socket is found."""
        self._folder = folder

    def by_path(self) -> dict[str, LocationHandler]:
        return {
            "/api/v1/topology": LocationHandler(self._topology),
            "/api/v1/distance": LocationHandler(self._distance, ("from", "to", "metric")),
            "/api/v1/nearest": LocationHandler(self._nearest, ("candidates", "to", "metric")),
            "/api/v1/locate": LocationHandler(self._locate, ("path", "range")),
        }

    @cached_property
    def _locations(self) -> Locations:
        return _ConfinedLocations(self._folder)

    def _topology(self, _: QueryParameters) -> Json:
        # `Locations` caches the topology, so the members' states are fetched from the agent anew.
        topology, status = self._locations.topology(), local_client.ask(self._folder, "GetStatus")
        return answers.topology(topology, status)

    def _distance(self, query: QueryParameters) -> Json:
        arguments = query.text("from"), query.text("to"), query.text("metric", "hops")
        return answers.distance(*arguments, self._locations.get_metric(*arguments))

    def _nearest(self, query: QueryParameters) -> Json:
        hostlists = query.get_all("candidates") or [query.text("candidates")]
        to, metric = query.text("to"), query.text("metric", "hops")
        if sum(1 if ":" in each else count_hostlist(each) for each in hostlists) > CANDIDATES_MAX:
            raise BadInput(f"candidates: the limit is {CANDIDATES_MAX:,}; name fewer")
        ranked = self._locations.nearest(answers.hosts_in(hostlists), to, metric)
        return answers.nearest(to, metric, ranked) | {"warnings": self._locations.warnings}

    def _locate(self, query: QueryParameters) -> Json:
        span, path = query.text("range", ""), query.text("path")
        blocks = self._locations.get_block_info(path, parse_range(span) if span else None)
        return answers.blocks(blocks) | {"warnings": self._locations.warnings}
