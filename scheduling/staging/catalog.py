"""The root's picture of the files that jobs want: who has each, and who is getting it."""

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass, field

from rackbank.scheduling.allocator.pool import NodePool, PoolNode
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.jobs.messages import RetryLater
from rackbank.scheduling.staging import messages
from rackbank.scheduling.staging.inputs import TaskInput
from rackbank.topology.location import common_depth, domains

UNCONFIRMED_HEARTBEATS = 3
"""What a cache hasn't confirmed for this long is taken to be untrue."""
BACKOFF_HEARTBEATS = 30
REMEMBERED_MAX = 100_000
THROTTLE_S_MAX = 10.0
_PEERS_MAX = 8


@dataclass(slots=True, eq=False)
class CatalogEntry:
    key: str
    input: TaskInput
    credentials: messages.Credentials
    popularity: int = 0
    """How many unfinished tasks read it."""
    references: int = 0
    """How many inputs of jobs stand for it."""
    copies: dict[str, float] = field(default_factory=dict)
    """By node: until when it is only assumed, or infinity once it is advertised."""
    incoming: dict[str, float] = field(default_factory=dict)
    """By node, until when that is believed."""
    backoff_until: float = -math.inf
    """After it couldn't be staged. Meanwhile tasks try for themselves, and so learn why."""
    expedited_at: float = -math.inf


class FileCatalog:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rng: random.Random,
        pool: NodePool,
    ) -> None:
        self._clock, self._outbox, self._member, self._rng = clock, outbox, member, rng
        self._pool = pool
        self.files: dict[str, CatalogEntry] = {}
        self.remote_reads: dict[str, tuple[str, float]] = {}
        """By key: the node that has a turn at the archive, and until when that is believed."""
        self._adverts: dict[str, messages.CacheReport] = {}
        self._once_on: dict[str, tuple[str, ...]] = {}
        """Where files were when they were last wanted."""
        self._to_ask: dict[str, list[str]] = {}
        self._began_at = clock.now

    def acquire(self, given: TaskInput, reader: messages.Credentials) -> CatalogEntry:
        key = messages.cache_key(given, reader.user.uid)
        if (file := self.files.get(key)) is None:
            file = self.files[key] = CatalogEntry(key, given, reader)
            if self._is_new():
                file.copies = {n: math.inf for n, a in self._adverts.items() if key in a.files}
        for name in (*given.cached_on, *self._once_on.pop(key, ())):
            if name in self._pool.nodes and name not in file.copies:
                file.copies[name] = self._believed_until()
                self._to_ask.setdefault(name, []).append(key)
                self._outbox.defer(self._ask)
        file.references += 1
        return file

    def release(self, file: CatalogEntry) -> None:
        file.references -= 1
        if not file.references:
            del self.files[file.key]
            self._remember(file.key, file.copies)

    def nodes_with(self, file: CatalogEntry) -> tuple[str, ...]:
        """The live nodes that have it, at home or in their caches."""
        nodes = self._pool.nodes
        names = (*file.input.homes, *file.copies) if file.copies else file.input.homes
        return tuple(name for name in names if name in nodes and not nodes[name].is_silent)

    def expect(self, file: CatalogEntry, node: PoolNode, *, from_archive: bool) -> None:
        file.incoming[node.name] = self._believed_until()
        if from_archive:
            self.remote_reads[file.key] = node.name, self._believed_until()

    def on_cache_report(self, address: str, advert: messages.CacheReport) -> None:
        name, files, now = advert.node, self.files, self._clock.now
        earlier, self._adverts[name] = self._adverts.get(name, messages.CacheReport(name)), advert
        gone = {*earlier.files} - {*advert.files} | {*advert.missing}
        over = {*earlier.incoming} - {*advert.incoming} | {*advert.failed, *advert.files}
        for key in gone & files.keys():
            files[key].copies.pop(name, None)
        for key in over:
            if file := files.get(key):
                file.incoming.pop(name, None)
                if key in advert.failed:
                    file.backoff_until = now + BACKOFF_HEARTBEATS * self._clock.heartbeat_s
            if self.remote_reads.get(key, ("",))[0] == name:
                del self.remote_reads[key]
        for key in filter(files.__contains__, advert.files):
            files[key].copies[name] = math.inf
        for key in {*advert.incoming} - {*advert.files}:
            if key in files:
                files[key].incoming[name] = self._believed_until()
            if key in advert.from_remote_storage or self.remote_reads.get(key, ("",))[0] == name:
                self.remote_reads[key] = name, self._believed_until()
        unwanted = tuple(key for key in (*advert.files, *advert.incoming) if key not in files)
        if unwanted and not self._is_new():
            for key in {*unwanted} & {*advert.files}:
                self._remember(key, [name])
            self._outbox.send(address, messages.WantedFiles(unwanted=unwanted))

    def find_sources(self, route: messages.FindFileSource) -> messages.FileSources | RetryLater:
        """The nearest peers; or else a turn at the archive, for one node at a time."""
        nodes, file = self._pool.nodes, self.files.get(route.key)
        if route.node not in nodes or (self._is_new() and not file):
            return RetryLater()
        names = (*route.homes, *(file.copies if file and not route.only_homes else ()))
        peers = [nodes[n] for n in names if n in nodes and n not in (route.node, *route.tried)]
        if peers := self._by_nearness(nodes[route.node], peers)[:_PEERS_MAX]:
            is_far = peers[0].location != nodes[route.node].location
            if is_far and route.awaited_bytes:
                self._clear_uplink(nodes[route.node], route.awaited_bytes)
            return messages.FileSources({peer.name: peer.address for peer in peers}, is_far)
        if not route.homes:
            reader, _ = self.remote_reads.get(route.key, (None, 0))
            if reader != route.node and (reader or not self.can_read_remote()):
                return RetryLater()
            self.remote_reads[route.key] = route.node, self._believed_until()
        return messages.FileSources()

    def can_read_remote(self) -> bool:
        return len(self.remote_reads) < self._member.policy.jobs.archive_reads

    def tick(self) -> None:
        now = self._clock.now
        self.remote_reads = {k: read for k, read in self.remote_reads.items() if read[1] > now}
        for file in self.files.values():
            for places in (file.copies, file.incoming):
                if places and min(places.values()) <= now:
                    for name in [name for name, until in places.items() if until <= now]:
                        del places[name]

    def _clear_uplink(self, asker: PoolNode, length: int) -> None:
        """Its neighbours share that with it, and can't see it fill."""
        seconds = min(8 * length / self._member.policy.jobs.core_rate, THROTTLE_S_MAX)
        for node in self._pool.in_place(asker.location):
            if (
                node is not asker
                and node.name in self._adverts
                and self._adverts[node.name].incoming
            ):
                self._outbox.send(node.address, messages.ThrottleUplink(seconds))

    def _by_nearness(self, asker: PoolNode, peers: Iterable[PoolNode]) -> list[PoolNode]:
        """Of equals, the cheapest, and then any, so that one copy doesn't serve all."""

        def distance(peer: PoolNode) -> tuple[int, float, float]:
            hops = len(domains(peer.location)) - 2 * common_depth(asker.location, peer.location)
            return hops, peer.heartbeat.price, self._rng.random()

        return sorted((peer for peer in peers if not peer.is_silent), key=distance)

    def _remember(self, key: str, names: Iterable[str]) -> None:
        if known := tuple(dict.fromkeys((*self._once_on.pop(key, ()), *names))):
            self._once_on[key] = known
        if len(self._once_on) > 2 * REMEMBERED_MAX:
            self._once_on = dict(list(self._once_on.items())[-REMEMBERED_MAX:])

    def _ask(self) -> None:
        to_ask, self._to_ask = self._to_ask, {}
        for name, keys in to_ask.items():
            address = self._pool.nodes[name].address
            self._outbox.send(address, messages.WantedFiles(tuple(keys)))

    def _believed_until(self) -> float:
        return self._clock.now + UNCONFIRMED_HEARTBEATS * self._clock.heartbeat_s

    def _is_new(self) -> bool:
        """Whether masters may have yet to say what they want."""
        return (
            self._clock.now - self._began_at < 2 * UNCONFIRMED_HEARTBEATS * self._clock.heartbeat_s
        )
