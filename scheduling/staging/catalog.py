"""The root's view of input files: which jobs want each, and which caches have it or will soon."""

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass, field

from rackbank.scheduling.allocator.pool import NodePool, PoolNode
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.jobs.messages import RetryLater
from rackbank.scheduling.staging import messages
from rackbank.scheduling.staging.inputs import TaskInput, server_of
from rackbank.scheduling.staging.turns import RemoteReader, RemoteTurns
from rackbank.topology.location import common_depth, domains

UNCONFIRMED_HEARTBEATS = 3
"""An assumption about a cache expires if the cache hasn't confirmed it in this time."""
BACKOFF_HEARTBEATS = 30
REMEMBERED_MAX = 100_000
THROTTLE_S_MAX = 10.0
_PEERS_MAX = 8


@dataclass(slots=True, eq=False)
class CatalogEntry:
    """One wanted file. `copies` and `incoming` map node names to the time at which they expire."""

    key: str
    input: TaskInput
    credentials: messages.Credentials
    reader: RemoteReader
    popularity: int = 0
    """The number of unfinished tasks that read the file."""
    references: int = 0
    """The number of job inputs that refer to the file."""
    copies: dict[str, float] = field(default_factory=dict)
    """A copy that the node has reported never expires."""
    incoming: dict[str, float] = field(default_factory=dict)
    backoff_until: float = -math.inf
    """Set after staging fails. Meanwhile tasks fetch the file themselves, and so learn why."""
    expedited_at: float = -math.inf


@dataclass(eq=False)
class FileCatalog:
    """Tracks the wanted files from caches' reports, and tells nodes where to fetch each from."""

    _clock: SchedulerClock
    _outbox: SchedulerOutbox
    _member: MemberView
    _rng: random.Random
    _pool: NodePool

    def __post_init__(self) -> None:
        self.files: dict[str, CatalogEntry] = {}
        self.turns = RemoteTurns(self._clock, self._member)
        self._reports: dict[str, messages.CacheReport] = {}
        self._last_seen_on: dict[str, tuple[str, ...]] = {}
        """The nodes that had each file when it was last wanted."""
        self._to_ask: dict[str, list[str]] = {}
        self._began_at = self._clock.now

    def acquire(
        self, task_input: TaskInput, credentials: messages.Credentials, job: str
    ) -> CatalogEntry:
        key = messages.cache_key(task_input, credentials.user.uid)
        if (file := self.files.get(key)) is None:
            reader = RemoteReader(job, credentials.user.uid, server_of(task_input))
            file = self.files[key] = CatalogEntry(key, task_input, credentials, reader)
            if self._is_warming_up():
                file.copies = {n: math.inf for n, r in self._reports.items() if key in r.files}
        for name in (*task_input.cached_on, *self._last_seen_on.pop(key, ())):
            if name in self._pool.nodes and name not in file.copies:
                file.copies[name] = self._expiry()
                self._to_ask.setdefault(name, []).append(key)
                self._outbox.defer(self._ask_caches)
        file.references += 1
        return file

    def release(self, file: CatalogEntry) -> None:
        file.references -= 1
        if not file.references:
            del self.files[file.key]
            self._remember(file.key, file.copies)

    def nodes_with(self, file: CatalogEntry) -> tuple[str, ...]:
        """The live nodes that have the file, on their own disks or in their caches."""
        nodes = self._pool.nodes
        names = (*file.input.homes, *file.copies) if file.copies else file.input.homes
        return tuple(name for name in names if name in nodes and not nodes[name].is_silent)

    def expect(self, file: CatalogEntry, node: PoolNode, *, is_remote: bool) -> None:
        file.incoming[node.name] = self._expiry()
        if is_remote:
            self._hold_turn(file.key, node.name)

    def on_cache_report(self, address: str, report: messages.CacheReport) -> None:
        name, files = report.node, self.files
        earlier, self._reports[name] = self._reports.get(name, messages.CacheReport(name)), report
        gone = {*earlier.files} - {*report.files} | {*report.missing}
        ended = {*earlier.incoming} - {*report.incoming} | {*report.failed, *report.files}
        for key in gone & files.keys():
            files[key].copies.pop(name, None)
        for key in ended:
            if file := files.get(key):
                file.incoming.pop(name, None)
                if key in report.failed:
                    file.backoff_until = self._clock.after(BACKOFF_HEARTBEATS)
            if self.turns.node_of(key) == name:
                del self.turns.reads[key]
        for key in filter(files.__contains__, report.files):
            files[key].copies[name] = math.inf
        for key in {*report.incoming} - {*report.files}:
            if key in files:
                files[key].incoming[name] = self._expiry()
            if key in report.from_remote_storage or self.turns.node_of(key) == name:
                self._hold_turn(key, name)
        unwanted = tuple(key for key in (*report.files, *report.incoming) if key not in files)
        if unwanted and not self._is_warming_up():
            for key in {*unwanted} & {*report.files}:
                self._remember(key, [name])
            self._outbox.send(address, messages.WantedFiles(unwanted=unwanted))

    def find_sources(self, request: messages.FindFileSource) -> messages.FileSources | RetryLater:
        """The nearest peers with the file. Without any, one node at a time reads remote storage."""
        nodes, file = self._pool.nodes, self.files.get(request.key)
        if request.node not in nodes or (self._is_warming_up() and not file):
            return RetryLater()
        names = (*request.homes, *(file.copies if file and not request.only_homes else ()))
        peers = [nodes[n] for n in names if n in nodes and n not in (request.node, *request.tried)]
        if peers := self._by_nearness(nodes[request.node], peers)[:_PEERS_MAX]:
            is_off_rack = peers[0].location != nodes[request.node].location
            if is_off_rack and request.awaited_bytes:
                self._throttle_neighbours(nodes[request.node], request.awaited_bytes)
            return messages.FileSources({peer.name: peer.address for peer in peers}, is_off_rack)
        if not request.homes:
            holder = self.turns.node_of(request.key)
            is_free = not holder and self.turns.may_start(file.reader if file else RemoteReader())
            if not (is_free or holder == request.node):
                return RetryLater()
            self._hold_turn(request.key, request.node)
        return messages.FileSources()

    def tick(self) -> None:
        now = self._clock.now
        self.turns.expire()
        for file in self.files.values():
            for places in (file.copies, file.incoming):
                if places and min(places.values()) <= now:
                    for name in [name for name, until in places.items() if until <= now]:
                        del places[name]

    def _hold_turn(self, key: str, node: str) -> None:
        reader = self.files[key].reader if key in self.files else RemoteReader()
        self.turns.hold(key, reader, node, self._expiry())

    def _throttle_neighbours(self, asker: PoolNode, length: int) -> None:
        """The asker's rack shares one uplink, and the other nodes can't see it fill."""
        seconds = min(8 * length / self._member.policy.jobs.core_rate, THROTTLE_S_MAX)
        for node in self._pool.in_place(asker.location):
            report = self._reports.get(node.name)
            if node is not asker and report and report.incoming:
                self._outbox.send(node.address, messages.ThrottleUplink(seconds))

    def _by_nearness(self, asker: PoolNode, peers: Iterable[PoolNode]) -> list[PoolNode]:
        """Ties go to the cheapest node, then at random, so that one copy doesn't serve everyone."""

        def distance(peer: PoolNode) -> tuple[int, float, float]:
            hops = len(domains(peer.location)) - 2 * common_depth(asker.location, peer.location)
            return hops, peer.heartbeat.price, self._rng.random()

        return sorted((peer for peer in peers if not peer.is_silent), key=distance)

    def _remember(self, key: str, names: Iterable[str]) -> None:
        if known := tuple(dict.fromkeys((*self._last_seen_on.pop(key, ()), *names))):
            self._last_seen_on[key] = known
        if len(self._last_seen_on) > 2 * REMEMBERED_MAX:
            self._last_seen_on = dict(list(self._last_seen_on.items())[-REMEMBERED_MAX:])

    def _ask_caches(self) -> None:
        to_ask, self._to_ask = self._to_ask, {}
        for name, keys in to_ask.items():
            self._outbox.send(self._pool.nodes[name].address, messages.WantedFiles(tuple(keys)))

    def _expiry(self) -> float:
        return self._clock.after(UNCONFIRMED_HEARTBEATS)

    def _is_warming_up(self) -> bool:
        """Whether this root is so new that masters may not have reported their inputs yet."""
        clock = self._clock
        return clock.now - self._began_at < 2 * UNCONFIRMED_HEARTBEATS * clock.heartbeat_s


@dataclass(slots=True)
class InputDemand:
    """One input of a job, and how many of the job's unfinished tasks read it."""

    file: CatalogEntry
    count: int = 0


class JobBacklog:
    """The root's copy of one job's unfinished inputs, kept current by `InputBacklog` messages."""

    def __init__(self, catalog: FileCatalog, credentials: messages.Credentials) -> None:
        self._catalog, self.credentials = catalog, credentials
        self.job, self.serial = "", 0
        self.by_input: dict[int, InputDemand] = {}
        self.waited_s = 0.0
        """Rises while the job passes up free slots to wait for nearer ones, and else falls."""
        self.is_waiting_for_locality = False
        self.staged_at = 0.0

    def apply(self, backlog: messages.InputBacklog) -> None:
        """A message that has `access` is a whole backlog. Any other lists only changes."""
        self.serial, counts, inputs = backlog.serial, dict(backlog.counts), dict(backlog.inputs)
        self.job = backlog.owner
        if backlog.access is not None:
            counts = dict.fromkeys(self.by_input, 0) | counts
        for number, count in counts.items():
            if number not in self.by_input and number in inputs:
                file = self._catalog.acquire(inputs[number], self.credentials, self.job)
                self.by_input[number] = InputDemand(file)
            if number in self.by_input:
                self._set(number, count)

    def clear(self) -> None:
        for number in list(self.by_input):
            self._set(number, 0)

    def _set(self, number: int, count: int) -> None:
        demand = self.by_input[number]
        demand.file.popularity += count - demand.count
        demand.count = count
        if not count:
            del self.by_input[number]
            self._catalog.release(demand.file)
