"""Decides which files go to which caches: Condor and SRM's file scheduler.

A cache's popularity is the number of unfinished tasks that read its files. Each missing file,
and each further copy of a hot one, goes to the cache where that is lowest.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from rackbank.scheduling.allocator import node_selection
from rackbank.scheduling.allocator.pool import NodePool, PoolNode
from rackbank.scheduling.allocator.requests import LeaseRequest
from rackbank.scheduling.environment import SchedulerClock, SchedulerOutbox
from rackbank.scheduling.placement.builder import JobBacklog
from rackbank.scheduling.staging import messages, prices
from rackbank.scheduling.staging.catalog import CatalogEntry, FileCatalog

HOT_TASKS_PER_COPY = 4
"""A file is hot while more than this many tasks wait for each copy of it."""
COPIES_PER_PASS = 16
_TRIES_PER_PASS = 64

CacheChoice = Callable[[Sequence[PoolNode], Mapping[str, float], random.Random], PoolNode]


def least_popular(
    nodes: Sequence[PoolNode], popularity: Mapping[str, float], _: random.Random
) -> PoolNode:
    return min(nodes, key=lambda node: (popularity.get(node.name, 0.0), node.heartbeat.price))


class InputShortage(NamedTuple):
    """The files that one job's waiting tasks lack."""

    request: LeaseRequest
    wants: JobBacklog
    missing: list[CatalogEntry]
    hot: list[CatalogEntry]
    """Those that should have another copy."""
    spreading: list[CatalogEntry]
    """Those of which further copies are on their way."""
    is_starved: bool
    """Whether a task of it could start, if only one had its input."""
    leaves_room_idle: bool
    """Whether it has passed up free slots, which are then waiting for its copies."""


class StagingPlanner:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        rng: random.Random,
        pool: NodePool,
        catalogue: FileCatalog,
        choose: CacheChoice,
    ) -> None:
        self._clock, self._outbox, self._rng, self._pool = clock, outbox, rng, pool
        self._catalogue, self._choose = catalogue, choose
        self._popularity: dict[str, float] | None = None
        self._filled: Counter[str] = Counter()

    def plan(self, shortages: Sequence[InputShortage]) -> None:
        """Jobs take turns at the archive, the starved first, each with its most wanted file."""
        catalogue, self._popularity = self._catalogue, None
        if any(each.is_starved for each in shortages):
            self._hurry_the_archive()
        for each in shortages:
            for file in each.spreading if each.leaves_room_idle else ():
                self._hurry(file, file.incoming)
        queues = [
            (each, sorted(each.missing, key=lambda file: -file.popularity))
            for each in sorted(shortages, key=lambda s: (not s.is_starved, s.wants.staged_at))
            if each.missing and catalogue.can_read_remote()
        ]
        for turn in range(_TRIES_PER_PASS):
            for each, files in queues:
                if turn < len(files) and not files[turn].incoming and catalogue.can_read_remote():
                    bid = prices.URGENT if each.is_starved else prices.READ_AHEAD_BID
                    self._send(each, files[turn], bid, from_archive=True)
        hot = [(file, each) for each in shortages for file in each.hot]
        hot.sort(key=lambda each: -each[0].popularity / (1 + len(each[0].copies)))
        for file, each in hot[:COPIES_PER_PASS]:
            bid = prices.URGENT if each.leaves_room_idle else prices.REPLICATION_BID
            self._send(each, file, bid, from_archive=False)

    def _hurry_the_archive(self) -> None:
        """Even others' reads, as those hold the archive's turns."""
        for key, (name, _) in self._catalogue.remote_reads.items():
            if file := self._catalogue.files.get(key):
                self._hurry(file, [name])

    def _hurry(self, file: CatalogEntry, names: Iterable[str]) -> None:
        """Once a beat, as the word may be lost."""
        clock = self._clock
        if clock.now - file.expedited_at >= clock.heartbeat_s:
            file.expedited_at, stage = (
                clock.now,
                messages.StageFile(file.input, file.credentials, prices.URGENT),
            )
            for node in filter(None, map(self._pool.nodes.get, names)):
                self._outbox.send(node.address, stage)

    def _send(
        self, shortage: InputShortage, file: CatalogEntry, bid: float, *, from_archive: bool
    ) -> None:
        request, wants = shortage.request, shortage.wants
        clock, need, length = self._clock, request.latest.resources, file.input.length
        popularity = self._weigh()
        named = [
            node for node in node_selection.named_nodes(self._pool, need) if request.may_use(node)
        ]
        able = [
            node
            for node in named
            or filter(request.may_use, node_selection.allowed_nodes(self._pool, need))
            if need.size.fits(node.heartbeat.spec.capacity)
            and length <= node.heartbeat.spec.cache_bytes
            if node.name not in (*file.copies, *file.incoming, *file.input.homes)
        ]
        roomy = [n for n in able if self._filled[n.name] + length <= n.heartbeat.spec.cache_bytes]
        if from_archive and not able:
            file.backoff_until = clock.now + clock.heartbeat_s
        if not (choices := roomy or (able if bid >= prices.URGENT else [])):
            return
        node = self._choose(choices, popularity, self._rng)
        share = file.popularity / (
            1 + len(file.copies) + len(file.incoming) + len(file.input.homes)
        )
        popularity[node.name] = popularity.get(node.name, 0.0) + share
        self._filled[node.name] += length
        self._catalogue.expect(file, node, from_archive=from_archive)
        file.credentials, wants.staged_at = wants.credentials, clock.now
        self._outbox.send(node.address, messages.StageFile(file.input, file.credentials, bid))

    def _weigh(self) -> dict[str, float]:
        """A file's tasks are shared among its copies."""
        if self._popularity is None:
            popularity, self._filled = dict[str, float](), Counter()
            for file in self._catalogue.files.values():
                cached = (*file.copies, *file.incoming)
                for name in cached:
                    self._filled[name] += file.input.length
                for name in (places := (*cached, *file.input.homes)):
                    popularity[name] = popularity.get(name, 0.0) + file.popularity / len(places)
            self._popularity = popularity
        return self._popularity
