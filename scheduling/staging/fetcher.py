"""Gets task inputs into a node's cache, and reports the cache's contents to the root.

A file is downloaded once, however many tasks wait for it. Before every use its source is *checked*
as the task's user, which proves that the user may read the file and that the cached copy is
current.
"""

import math
import random
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from rackbank.common.errors import listed
from rackbank.common.rpc import Coroutine, ErrorReply, Signal
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.resources import format_bytes
from rackbank.scheduling.rpc import Call, SchedulerRpc, Wait, new_id
from rackbank.scheduling.staging import io_requests, messages
from rackbank.scheduling.staging.cache import CachedFile, FileCache
from rackbank.scheduling.staging.inputs import BY_LINES, UNVERSIONED, TaskInput, location_path
from rackbank.scheduling.staging.io_requests import FromPeer, FromSource, IoFailure
from rackbank.scheduling.staging.messages import Credentials, FileSources, FindFileSource
from rackbank.scheduling.staging.outages import Outages, StorageBackoff
from rackbank.scheduling.staging.prices import URGENT, Transfer, TransferThrottle
from rackbank.topology.inventory import CACHED

ROUNDS_MAX = 10
PEER_TIMEOUT_S = 10.0


class CheckedInput(NamedTuple):
    """The present state of an input that the user may read."""

    length: int
    fingerprint: str
    origin: FromSource | None = None
    """Set if this node can open the source itself."""
    is_in_place: bool = False
    """Whether the input is a whole file on this node's own disk, and so needs no copy."""
    shift: int = 0
    """How far into its block the input starts, if it is cut at line ends."""


_Checked = CheckedInput | IoFailure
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
            checked = yield from self._check(fetch, known.fingerprint if known else "")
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

    def _check(self, fetch: _Fetch, fingerprint: str) -> Coroutine[_Checked]:
        """Checks an input. Only the home named in a cached copy's `fingerprint` can confirm it."""
        name, credentials, file = self._member.name, fetch.credentials, fetch.input
        if not file.is_registered:
            return (yield from self._check_shared(credentials, file))
        if name in file.homes:
            here = yield from self.check_at_home(credentials, file)
            if isinstance(here, CheckedInput) or len(file.homes) == 1:
                return here
        request = FindFileSource(name, fetch.key, file.homes, only_homes=True)
        if isinstance(sources := (yield from self._find_sources(request)), IoFailure):
            return sources
        fault = IoFailure(f"none of the nodes that have it answers ({listed(file.homes)})")
        first = fingerprint.partition(" ")[0]
        for _, address in sorted(sources.peers.items(), key=lambda home: home[0] != first):
            match (yield Call(address, messages.CheckAccess(file, credentials), 5.0)):
                case messages.AccessGranted(length, found, shift):
                    return CheckedInput(length, found, shift=shift)
                case ErrorReply(text):
                    fault = IoFailure(text, is_permanent=True)
        return fault

    def check_at_home(self, credentials: Credentials, file: TaskInput) -> Coroutine[_Checked]:
        """Checks a registered input that is on this node's own disk."""
        name, timeout_s = self._member.name, self._member.policy.jobs.archive_timeout
        inventory, length = self._member.inventory, file.length
        if file.offset is None:  # A file that can't be split may be registered in several blocks.
            firsts = inventory.overlapping(file.source, 0, 1)
            length = next((each.length for each in firsts if each.encoding != CACHED), length)
        block = inventory.find_block(file.source, file.offset or 0, length)
        if block is None:
            return IoFailure(f"{name} no longer has it registered", is_permanent=True)
        # Without this check, any user could plant another user's input.
        if block.local and block.owner not in (0, credentials.user.uid):
            return IoFailure(f"on {name} that is another user's name for a file", is_permanent=True)
        path, start = block.on_disk
        extent = (start, file.length) if file.version == BY_LINES else None
        stat = yield io_requests.StatSource(credentials, path, timeout_s, extent)
        if isinstance(stat, IoFailure):
            return IoFailure(f"on {name}: {stat.text}", stat.is_permanent)
        has_grown = file.offset is None and stat.length > file.length
        if has_grown or stat.length < start + file.length:
            change = f"on {name} its size isn't what was registered; run `rackbank blocks add`"
            return IoFailure(change, is_permanent=True)
        first, length = stat.lines or (start, file.length)
        origin = FromSource(credentials, path, first, stat.fingerprint)
        is_whole = stat.length == length
        return CheckedInput(length, f"{name} {stat.fingerprint}", origin, is_whole, first - start)

    def _check_shared(self, credentials: Credentials, file: TaskInput) -> Coroutine[_Checked]:
        """Checks an input that any node can open: a URL, or a path on a shared file system."""
        timeout_s = self._member.policy.jobs.archive_timeout
        stat = yield io_requests.StatSource(credentials, file.source, timeout_s)
        if isinstance(stat, IoFailure):
            return stat
        is_versioned = file.version and not file.version.startswith(UNVERSIONED)
        if is_versioned and stat.version != file.version:
            return IoFailure("it has changed since the job was submitted", is_permanent=True)
        start, length = file.offset or 0, stat.length if file.offset is None else file.length
        was_seen = file.length or is_versioned
        if stat.length < start + length or (was_seen and length != file.length):
            return IoFailure("its size has changed since the job was submitted", is_permanent=True)
        origin = FromSource(credentials, file.source, start, stat.fingerprint)
        return CheckedInput(length, stat.fingerprint, origin)

    def _find_sources(self, request: FindFileSource) -> Coroutine[FileSources | IoFailure]:
        """Keeps asking while the root says to retry, as when remote storage is busy."""
        clock, answered_at = self._clock, self._clock.now
        while not isinstance(reply := (yield Call(self._member.root, request)), FileSources):
            answered_at = clock.now if reply else answered_at
            if clock.now - answered_at > self._member.policy.jobs.archive_timeout:
                return IoFailure("the cluster's root didn't say where to get it")
            yield Wait(0.25)
        return reply

    def _fetch(self, fetch: _Fetch, checked: CheckedInput) -> Coroutine[IoFailure | None]:
        cache = self._cache
        if checked.length > cache.size:
            sizes = f"{format_bytes(checked.length)}, and the cache {format_bytes(cache.size)}"
            return IoFailure(f"it has {sizes}; start the agent with a larger --cache-size", True)
        self._downloading[fetch.key] = fetch
        self.wanted.add(fetch.key)
        no_room = "the node's cache is full of files that tasks are using"
        result: _Downloaded = IoFailure(no_room, is_node_fault=True)
        if (yield from self._make_room(fetch, checked.length)):
            result = yield from self._fetch_from_nearest(fetch, checked)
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
            if isinstance(sources := (yield from self._find_sources(request)), IoFailure):
                return sources
            fetch.transfer.is_off_rack = sources.is_off_rack
            if not sources.peers:
                break
            name, address = next(iter(sources.peers.items()))
            fetch.tried.append(name)
            result = yield from self._fetch_from_peer(fetch, checked, address)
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

    def _fetch_from_peer(self, fetch: _Fetch, checked: CheckedInput, address: str) -> _Download:
        token, bid, fingerprint = new_id(self._rng, 16), fetch.transfer.bid, checked.fingerprint
        request = messages.FetchFile(token, fetch.input, fetch.credentials, fingerprint, bid)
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
        self, fetch: _Fetch, token: str, checked: CheckedInput, origin: FromSource | FromPeer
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
