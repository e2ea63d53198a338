"""Gets task inputs into a node's cache, and reports the cache's contents to the root.

A file is downloaded once, however many tasks wait for it. Before every use its source is checked
(`checks.py`), which shows whether the cached copy is current.
"""

import math
import random
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from functools import partial

from rackbank.common.rpc import Coroutine, Signal
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.resources import format_bytes
from rackbank.scheduling.rpc import Call, SchedulerRpc, Wait, new_id
from rackbank.scheduling.staging import io_requests, messages
from rackbank.scheduling.staging.cache import CachedFile, FileCache
from rackbank.scheduling.staging.checks import CheckedInput, InputChecker
from rackbank.scheduling.staging.inputs import TaskInput, location_path
from rackbank.scheduling.staging.io_requests import FromParts, FromPeer, FromSource, IoFailure
from rackbank.scheduling.staging.messages import Credentials, FindFileSource
from rackbank.scheduling.staging.outages import Outages, StorageBackoff
from rackbank.scheduling.staging.prices import URGENT, Transfer, TransferThrottle

ROUNDS_MAX = 10
PEER_TIMEOUT_S = 10.0


_Downloaded = CachedFile | IoFailure
_Download = Coroutine[_Downloaded]
Obtained = CachedFile | CheckedInput | IoFailure


@dataclass(slots=True, eq=False)
class _Fetch:
    """One effort to get a file, for a task or at the root's request. `peer` is sending it."""

    credentials: Credentials
    input: TaskInput
    key: str
    transfer: Transfer
    tried: list[str] = field(default_factory=list)
    peer: tuple[str, messages.FetchFile] | None = None
    is_remote: bool = False
    only_homes: bool = False
    """Set once a cached copy has proved stale, because other copies probably are too."""
    done: Signal = field(default_factory=Signal)

    @property
    def is_urgent(self) -> bool:
        return self.transfer.bid >= URGENT


@dataclass(eq=False)
class Fetcher:
    """A node's downloads. `wanted` holds the cache keys of the files that some job still needs."""

    _clock: SchedulerClock
    _outbox: SchedulerOutbox
    _member: MemberView
    _permissions: AccessControl
    _rng: random.Random
    _rpc: SchedulerRpc
    _cache: FileCache
    _throttle: TransferThrottle
    _outages: Outages
    _checker: InputChecker
    wanted: set[str] = field(default_factory=set)
    _downloading: dict[str, _Fetch] = field(default_factory=dict)
    _staging: dict[str, _Fetch] = field(default_factory=dict)
    """The fetches that the root asked for, by cache key."""
    _missing: list[str] = field(default_factory=list)
    _failed: list[str] = field(default_factory=list)
    _last_report: tuple[float, str | None, int] = -math.inf, None, 0

    def obtain(
        self, credentials: Credentials, file: TaskInput, is_awaited: Callable[[], bool]
    ) -> Coroutine[Obtained]:
        """Gets a task's input: a current cached copy, or the file where it already is."""
        key = messages.cache_key(file, credentials.user.uid)
        fetch = _Fetch(credentials, file, key, Transfer(URGENT))
        backoff = StorageBackoff(self._outages, credentials.user.uid, file)
        while isinstance(result := (yield from self._obtain(fetch)), IoFailure):
            if fetch.transfer.is_abandoned or not (yield from backoff.pause(result)):
                return result
            if not is_awaited():
                return result
        backoff.on_answer()
        return result

    def on_stage(self, stage: messages.StageFile) -> None:
        key = messages.cache_key(stage.input, stage.credentials.user.uid)
        if fetch := self._downloading.get(key) or self._staging.get(key):
            self._raise_bid(fetch, stage.bid)
        else:
            self._staging[key] = _Fetch(stage.credentials, stage.input, key, Transfer(stage.bid))
            self._rpc.start(self._stage(self._staging[key]))

    def on_wanted_files(self, message: messages.WantedFiles, awaited: Container[str]) -> None:
        """A file that a task here awaits stays wanted, as its job may be between masters."""
        self.wanted.update(key for key in message.wanted if key in self._cache.files)
        self._missing += [key for key in message.wanted if key not in self._cache.files]
        for key in (each for each in message.unwanted if each not in awaited):
            self.wanted.discard(key)
            for fetch in filter(None, (self._downloading.get(key), self._staging.get(key))):
                self._throttle.abandon(fetch.transfer)
        if message.wanted:
            self._outbox.defer(self._send_report)

    def tick(self) -> None:
        clock, (reported_at, root, revision) = self._clock, self._last_report
        is_due = clock.now - reported_at >= clock.heartbeat_s or root != self._member.root
        has_any = self.wanted or self._downloading or self._staging
        if has_any and (is_due or revision != self._cache.revision):
            self._outbox.defer(self._send_report)

    def _stage(self, fetch: _Fetch) -> Coroutine[None]:
        credentials = fetch.credentials
        if denial := self._permissions.denial(credentials.user, credentials.service_class):
            result: object = IoFailure(denial)
        else:
            result = yield from self._obtain(fetch)
        del self._staging[fetch.key]
        if isinstance(result, IoFailure) and not fetch.transfer.is_abandoned:
            source = fetch.input.redacted
            self._outbox.log("staging_failed", warning=True, file=source, why=result.text)
            self._failed.append(fetch.key)
        self._outbox.defer(self._send_report)

    def _obtain(self, fetch: _Fetch) -> Coroutine[Obtained]:
        """Checks and downloads in turn, so the last step is a check however slow the download."""
        cache, key = self._cache, fetch.key
        for _ in range(ROUNDS_MAX):
            while other := self._downloading.get(key):
                self._raise_bid(other, fetch.transfer.bid)
                yield Wait(1.0, other.done)
            known = cache.files.get(key)
            if known:  # Or two tasks could keep evicting each other's copies.
                cache.pin(known)
            fingerprint = known.fingerprint if known else ""
            checked = yield from self._checker.check(
                fetch.credentials, fetch.input, key, fingerprint
            )
            if known:
                cache.unpin(known, self._clock.now)
            if isinstance(checked, IoFailure) or checked.is_in_place:
                return checked
            if (copy := cache.files.get(key)) and copy.fingerprint == checked.fingerprint:
                self.wanted.add(key)
                return copy
            if key in self._downloading or copy is not known:
                continue
            if copy:
                cache.drop(copy)
                fetch.only_homes = fetch.input.is_registered
            if fetch.transfer.is_abandoned:
                return IoFailure("no job wants it any more")
            if failure := (yield from self._fetch(fetch, checked)):
                return failure
        return IoFailure("it kept changing", is_permanent=True)

    def _fetch(self, fetch: _Fetch, checked: CheckedInput) -> Coroutine[IoFailure | None]:
        cache = self._cache
        # Parts from other nodes take room too, until they are joined.
        extra = sum(each.input.length for each in checked.parts or () if not each.checked.origin)
        if (room := checked.length + extra) > cache.size:
            sizes = f"{format_bytes(room)}, and the cache has {format_bytes(cache.size)}"
            return IoFailure(f"it needs {sizes}; start the agent with a larger --cache-size", True)
        self._downloading[fetch.key] = fetch
        self.wanted.add(fetch.key)
        no_room = "the node's cache is full of files that tasks are using"
        result: _Downloaded = IoFailure(no_room, is_node_fault=True)
        if (yield from self._make_room(fetch, room)):
            get = self._fetch_from_nearest if checked.parts is None else self._join_parts
            result = yield from get(fetch, checked)
            cache.cancel_reservation(extra)
            if isinstance(result, CachedFile):
                cache.add(result, self._clock.now)
            else:
                cache.cancel_reservation(checked.length)
        del self._downloading[fetch.key]
        self._outbox.defer(fetch.done.fire)
        self._outbox.defer(self._send_report)
        return result if isinstance(result, IoFailure) else None

    def _make_room(self, fetch: _Fetch, length: int) -> Coroutine[bool]:
        deadline = self._clock.now + self._member.policy.jobs.archive_timeout
        while not self._cache.make_room(length, self.wanted, may_evict_wanted=fetch.is_urgent):
            if self._clock.now >= deadline or fetch.transfer.is_abandoned:
                return False
            yield Wait(0.25)
        return True

    def _fetch_from_nearest(self, fetch: _Fetch, checked: CheckedInput) -> _Download:
        file = fetch.input
        fault = IoFailure("none of the nodes that have it could send it")
        # If this node can open a file that has homes, that storage finds the nearest one itself.
        while not (checked.origin and file.homes):
            homes = file.homes if file.is_registered else ()
            awaited = checked.length if fetch.is_urgent else 0
            tried, name = tuple(fetch.tried), self._member.name
            request = FindFileSource(name, fetch.key, homes, tried, fetch.only_homes, awaited)
            if isinstance(sources := (yield from self._checker.find_sources(request)), IoFailure):
                return sources
            fetch.transfer.is_off_rack = sources.is_off_rack
            if not sources.peers:
                break
            name, address = next(iter(sources.peers.items()))
            fetch.tried.append(name)
            result = yield from self._fetch_from_peer(fetch, file, checked, address)
            if isinstance(result, CachedFile) or fetch.transfer.is_abandoned:
                return result
            fault = IoFailure(f"from {name}: {result.text}")
        if checked.origin is None:
            fetch.tried.clear()
            return fault
        fetch.is_remote = not file.homes
        result = yield from self._download(fetch, new_id(self._rng, 16), checked, checked.origin)
        fetch.is_remote = False
        return result

    def _join_parts(self, fetch: _Fetch, checked: CheckedInput) -> _Download:
        pieces: list[tuple[FromSource | CachedFile, int]] = []
        result: _Downloaded
        for part, address, state in checked.parts or ():
            piece = state.origin or (yield from self._fetch_from_peer(fetch, part, state, address))
            if isinstance(piece, IoFailure):
                result = IoFailure(f"from {part.homes[0]}: {piece.text}")
                break
            pieces.append((piece, part.length))
        else:
            token = new_id(self._rng, 16)
            result = yield from self._download(fetch, token, checked, FromParts(tuple(pieces)))
        for copy in (each for each, _ in pieces if isinstance(each, CachedFile)):
            self._rpc.submit(io_requests.RemoveCachedFile(copy))
        return result

    def _fetch_from_peer(
        self, fetch: _Fetch, file: TaskInput, checked: CheckedInput, address: str
    ) -> _Download:
        token, bid, fingerprint = new_id(self._rng, 16), fetch.transfer.bid, checked.fingerprint
        request = messages.FetchFile(token, file, fetch.credentials, fingerprint, bid)
        if not isinstance(info := (yield Call(address, request, 5.0)), messages.FileInfo):
            return IoFailure(getattr(info, "text", "it didn't answer"))
        if info.length != checked.length:
            return IoFailure("its copy has another size")
        fetch.peer = address, request
        self._raise_bid(fetch, fetch.transfer.bid)
        checked = checked._replace(fingerprint=info.fingerprint)
        result = yield from self._download(fetch, token, checked, FromPeer(address, info.checksum))
        fetch.peer = None
        return result

    def _download(
        self, fetch: _Fetch, token: str, checked: CheckedInput, origin: io_requests.Origin
    ) -> _Download:
        if fetch.transfer.is_abandoned:
            return IoFailure("no job wants it any more")
        file, timeout_s = fetch.input, self._member.policy.jobs.archive_timeout
        path, offset = location_path(file.source), (file.offset or 0) + checked.shift
        copy = CachedFile(token, fetch.key, path, offset, checked.length, checked.fingerprint)
        timeout_s = PEER_TIMEOUT_S if isinstance(origin, FromPeer) else timeout_s
        download = partial(io_requests.Download, token, copy, origin, timeout_s=timeout_s)
        result = yield from self._throttle.run(fetch.transfer, token, download)
        assert isinstance(result, _Downloaded)
        return result

    def _raise_bid(self, fetch: _Fetch, bid: float) -> None:
        self._throttle.raise_bid(fetch.transfer, bid)
        if fetch.peer and fetch.peer[1].bid < fetch.transfer.bid:
            address, request = fetch.peer
            fetch.peer = address, replace(request, bid=fetch.transfer.bid, is_repeat=True)
            self._rpc.submit(Call(*fetch.peer))

    def _send_report(self) -> None:
        copies, incoming = self._cache.files, self._staging | self._downloading
        self.wanted = {key for key in self.wanted if key in copies or key in incoming}
        report = messages.CacheReport(
            self._member.name,
            tuple(sorted(key for key in self.wanted if key in copies)),
            tuple(incoming),
            tuple(key for key, fetch in incoming.items() if fetch.is_remote),
            tuple(self._missing),
            tuple(self._failed),
        )
        self._missing, self._failed = [], []
        self._last_report = self._clock.now, self._member.root, self._cache.revision
        self._outbox.send_to_root(report)
