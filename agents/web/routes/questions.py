"""The JSON API's questions about distances (RTS) and where data is (DLS). Each blocks."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from rackbank.agents.local.client import ask
from rackbank.agents.locations import answers
from rackbank.agents.locations.service import Locations
from rackbank.agents.storage.disks import CentralServer
from rackbank.agents.storage.webhdfs import WebHdfs
from rackbank.agents.web.queries import Query
from rackbank.common.aliases import Json
from rackbank.topology.blocks.index import Storage
from rackbank.topology.hostlist import count_hostlist
from rackbank.topology.text.inputs import BadInput
from rackbank.topology.text.sizes import parse_range

CANDIDATES_MAX = 10_000
HDFS_ENTRIES_MAX = 1000


class _Confined(Locations):
    """The agent may be root, so it lists no folder of this machine's for whoever asks."""

    def _storage_of(self, path: str) -> list[Storage]:
        stated = self._stated_storage(path)
        if isinstance(stated, WebHdfs):
            stated.entries_max = HDFS_ENTRIES_MAX
        if stated is None or isinstance(stated, CentralServer):
            return [self._registered]
        return [stated, self._registered]


class Question(NamedTuple):
    answer: Callable[[Query], Json]
    parameters: tuple[str, ...] = ()


class Questions:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def by_path(self) -> dict[str, Question]:
        return {
            "/api/v1/topology": Question(self._topology),
            "/api/v1/distance": Question(self._distance, ("from", "to", "metric")),
            "/api/v1/nearest": Question(self._nearest, ("candidates", "to", "metric")),
            "/api/v1/locate": Question(self._locate, ("path", "range")),
        }

    @cached_property
    def _locations(self) -> Locations:
        return _Confined(self._folder)

    def _topology(self, _: Query) -> Json:
        # Asked afresh: the topology is kept between requests, and so would its status be.
        return answers.topology(self._locations.topology(), ask(self._folder, "GetStatus"))

    def _distance(self, query: Query) -> Json:
        asked = query.text("from"), query.text("to"), query.text("metric", "hops")
        return answers.distance(*asked, self._locations.get_metric(*asked))

    def _nearest(self, query: Query) -> Json:
        hostlists = query.every("candidates") or [query.text("candidates")]
        to, metric = query.text("to"), query.text("metric", "hops")
        if sum(1 if ":" in each else count_hostlist(each) for each in hostlists) > CANDIDATES_MAX:
            raise BadInput(f"candidates: the limit is {CANDIDATES_MAX:,}; name fewer")
        ranked = self._locations.nearest(answers.hosts_in(hostlists), to, metric)
        return answers.nearest(to, metric, ranked) | {"warnings": self._locations.warnings}

    def _locate(self, query: Query) -> Json:
        span = query.text("range", "")
        found = self._locations.get_block_info(
            query.text("path"), parse_range(span) if span else None
        )
        return answers.blocks(found) | {"warnings": self._locations.warnings}
