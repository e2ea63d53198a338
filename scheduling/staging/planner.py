"""Decides which files to copy to which caches, as the file scheduler of Condor and SRM did.

A cache's popularity is the number of unfinished tasks that read its files. Each missing file, and
each extra copy of a hot file, goes to the least popular cache.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rackbank.scheduling.allocator.pool import NodePool, PoolNode
from rackbank.scheduling.allocator.requests import LeaseRequest
from rackbank.scheduling.environment import SchedulerClock, SchedulerOutbox
from rackbank.scheduling.staging import messages, prices
from rackbank.scheduling.staging.catalog import CatalogEntry, FileCatalog, JobBacklog
from rackbank.scheduling.staging.turns import RemoteReader

HOT_TASKS_PER_COPY = 4
"""A file is hot while more than this many tasks wait for each of its copies."""
COPIES_PER_PASS = 16
_TRIES_PER_PASS = 64

Popularity = Mapping[str, float]
CacheChoice = Callable[[Sequence[PoolNode], Popularity, random.Random], PoolNode]


def least_popular(nodes: Sequence[PoolNode], popularity: Popularity, _: random.Random) -> PoolNode:
    return min(nodes, key=lambda node: (popularity.get(node.name, 0.0), node.heartbeat.price))


class InputShortage(NamedTuple):
    """The files that one job's waiting tasks lack."""

    request: LeaseRequest
    backlog: JobBacklog
    missing: list[CatalogEntry]
    hot: list[CatalogEntry]
    """The files that should have another copy."""
    spreading: list[CatalogEntry]
    """The files with extra copies on their way."""
    is_starved: bool
    """Whether a task of the job could start now if it had its input."""
    leaves_room_idle: bool
    """Whether the job has passed up free slots, which are waiting for its copies."""

    def reader_at(self, server: str) -> RemoteReader:
        return RemoteReader(self.backlog.job, self.backlog.credentials.user.uid, server)


@dataclass(eq=False)
class StagingPlanner:
    """Sends `StageFile` to caches, once in each placement pass at the root."""

    _clock: SchedulerClock
    _outbox: SchedulerOutbox
    _rng: random.Random
    _pool: NodePool
    _catalog: FileCatalog
    _choose: CacheChoice
    _popularity: dict[str, float] | None = None
    _filled: Counter[str] = field(default_factory=Counter)

    def plan(self, shortages: Sequence[InputShortage]) -> None:
        """Jobs take turns at remote storage, each with its most wanted file.

        Those that hold the fewest turns go first, and among them the starved.
        """
        catalog, turns, self._popularity = self._catalog, self._catalog.turns, None
        if any(each.is_starved for each in shortages):
            # Even other jobs' reads, because they occupy the slots for reading remote storage.
            for key, read in turns.reads.items():
                if file := catalog.files.get(key):
                    self._expedite(file, [read.node])
        for each in shortages:
            for file in each.spreading if each.leaves_room_idle else ():
                self._expedite(file, file.incoming)
        held = Counter(read.reader.job for read in turns.reads.values())
        jobs = sorted(
            (each for each in shortages if each.missing),
            key=lambda each: (held[each.backlog.job], not each.is_starved, each.backlog.staged_at),
        )
        queues = [(each, files) for each in jobs if (files := self._readable(each))]
        for turn in range(_TRIES_PER_PASS):
            for each, file in ((job, files[turn]) for job, files in queues if turn < len(files)):
                reader = each.reader_at(file.reader.server)
                if not file.incoming and turns.may_start(reader):
                    file.reader = reader
                    bid = prices.URGENT if each.is_starved else prices.READ_AHEAD_BID
                    self._copy(each, file, bid, is_remote=True)
        hot = [(file, each) for each in shortages for file in each.hot]
        hot.sort(key=lambda each: -each[0].popularity / (1 + len(each[0].copies)))
        for file, each in hot[:COPIES_PER_PASS]:
            bid = prices.URGENT if each.leaves_room_idle else prices.REPLICATION_BID
            self._copy(each, file, bid, is_remote=False)

    def _readable(self, job: InputShortage) -> list[CatalogEntry]:
        """The missing files at whose servers the job may have a turn, the most wanted first."""
        servers = {file.reader.server for file in job.missing}
        free = {each for each in servers if self._catalog.turns.may_start(job.reader_at(each))}
        files = (file for file in job.missing if file.reader.server in free)
        return sorted(files, key=lambda file: -file.popularity)

    def _expedite(self, file: CatalogEntry, names: Iterable[str]) -> None:
        """Makes downloads urgent. This is repeated each heartbeat, as the message may be lost."""
        clock = self._clock
        if clock.now - file.expedited_at >= clock.heartbeat_s:
            file.expedited_at = clock.now
            stage = messages.StageFile(file.input, file.credentials, prices.URGENT)
            for node in filter(None, map(self._pool.nodes.get, names)):
                self._outbox.send(node.address, stage)

    def _copy(self, job: InputShortage, file: CatalogEntry, bid: float, *, is_remote: bool) -> None:
        request, backlog = job.request, job.backlog
        clock, resources, length = self._clock, request.resources, file.input.length
        popularity = self._cache_popularity()
        named = [node for node in self._pool.named_nodes(resources) if request.may_use(node)]
        holding = (*file.copies, *file.incoming, *file.input.homes)
        able = [
            node
            for node in named or filter(request.may_use, self._pool.allowed_nodes(resources))
            if resources.size.fits(node.spec.capacity) and length <= node.spec.cache_bytes
            if node.name not in holding
        ]
        roomy = [n for n in able if self._filled[n.name] + length <= n.spec.cache_bytes]
        if is_remote and not able:
            file.backoff_until = clock.now + clock.heartbeat_s
        if not (choices := roomy or (able if bid >= prices.URGENT else [])):
            return
        node = self._choose(choices, popularity, self._rng)
        share = file.popularity / (1 + len(holding))
        popularity[node.name] = popularity.get(node.name, 0.0) + share
        self._filled[node.name] += length
        self._catalog.expect(file, node, is_remote=is_remote)
        file.credentials, backlog.staged_at = backlog.credentials, clock.now
        self._outbox.send(node.address, messages.StageFile(file.input, file.credentials, bid))

    def _cache_popularity(self) -> dict[str, float]:
        """Each cache's popularity. A file's tasks are divided among its copies."""
        if self._popularity is None:
            popularity, self._filled = dict[str, float](), Counter()
            for file in self._catalog.files.values():
                cached = (*file.copies, *file.incoming)
                for name in cached:
                    self._filled[name] += file.input.length
                for name in (places := (*cached, *file.input.homes)):
                    popularity[name] = popularity.get(name, 0.0) + file.popularity / len(places)
            self._popularity = popularity
        return self._popularity
