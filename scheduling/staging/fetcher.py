"""Finds out, as the user, whether an input may be read and how it stands now.

Gets files into a node's cache, each once however many wait for it, and tells the root.
"""

import math
import random
from collections.abc import Container
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from rackbank.common.errors import listed
from rackbank.common.rpc import Coroutine, Problem, Signal
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.resources import format_bytes
from rackbank.scheduling.rpc import Call, SchedulerRpc, Wait, new_id
from rackbank.scheduling.staging import messages
from rackbank.scheduling.staging.cache import CachedFile, FileCache
from rackbank.scheduling.staging.inputs import UNVERSIONED, TaskInput, location_path
from rackbank.scheduling.staging.io_requests import (
    Download,
    FromPeer,
    FromSource,
    IoFailure,
    SourceStat,
    StatSource,
)
from rackbank.scheduling.staging.prices import URGENT
from rackbank.scheduling.staging.transfers import Transfer, TransferThrottle

FAILURES_MAX = 2
"""Of the source itself, before a task is failed. Each peer has one try."""
ROUNDS_MAX = 10
PEER_TIMEOUT_S = 10.0
CACHE_IS_FULL = IoFailure(
    "the node's cache is full of files that tasks are using", is_node_fault=True
)


class CheckedInput(NamedTuple):
    length: int
    fingerprint: str
    origin: FromSource | None = None
    """If this node can open it."""
    is_in_place: bool = False
    """Whether it is a whole file on this node's own disk, and so needs no copy."""


def check_input(
    clock: SchedulerClock,
    member: MemberView,
    reader: messages.Credentials,
    given: TaskInput,
    stamp: str = "",
) -> Coroutine[CheckedInput | IoFailure]:
    """`stamp` is that of a copy, if there is one. Only the home that it names can confirm it."""
    if not given.is_registered:
        return (yield from _check_shared(member, reader, given))
    if member.name in given.homes:
        here = yield from check_at_home(member, reader, given)
        if isinstance(here, CheckedInput) or len(given.homes) == 1:
            return here
    route = messages.FindFileSource(
        member.name, messages.cache_key(given, reader.user.uid), given.homes, (), True
    )
    if isinstance(directions := (yield from find_sources(clock, member, route)), IoFailure):
        return directions
    fault = IoFailure(f"none of the nodes that have it answers ({listed(given.homes)})")
    homes = sorted(directions.peers.items(), key=lambda home: home[0] != stamp.partition(" ")[0])
    for _, address in homes:
        match (yield Call(address, messages.CheckAccess(given, reader), 5.0)):
            case messages.AccessGranted(length, found):
                return CheckedInput(length, found)
            case Problem(text):
                fault = IoFailure(text, is_permanent=True)
    return fault


def check_at_home(
    member: MemberView, reader: messages.Credentials, given: TaskInput
) -> Coroutine[CheckedInput | IoFailure]:
    held = member.inventory.find_block(given.source, given.offset or 0, given.length)
    if held is None:
        return IoFailure(f"{member.name} no longer has it registered", is_permanent=True)
    if held.local and held.owner not in (0, reader.user.uid):  # Or anyone could plant an input.
        return IoFailure(
            f"on {member.name} that is another user's name for a file", is_permanent=True
        )
    path, start = held.on_disk
    seen = yield StatSource(reader, path, member.policy.jobs.archive_timeout)
    if not isinstance(seen, SourceStat):
        return IoFailure(f"on {member.name}: {seen.text}", seen.is_permanent)
    if seen.length < start + given.length or (given.offset is None and seen.length > given.length):
        change = f"on {member.name} its size isn't what was registered; run `rackbank blocks add`"
        return IoFailure(change, is_permanent=True)
    origin = FromSource(reader, path, start, seen.fingerprint)
    return CheckedInput(
        given.length, f"{member.name} {seen.fingerprint}", origin, seen.length == given.length
    )


def find_sources(
    clock: SchedulerClock, member: MemberView, route: messages.FindFileSource
) -> Coroutine[messages.FileSources | IoFailure]:
    """It waits for as long as the root says to, which may be for a turn at the archive."""
    answered_at = clock.now
    while not isinstance(reply := (yield Call(member.root, route)), messages.FileSources):
        answered_at = clock.now if reply else answered_at
        if clock.now - answered_at > member.policy.jobs.archive_timeout:
            return IoFailure("the cluster's root didn't say where to get it")
        yield Wait(0.25)
    return reply


def _check_shared(
    member: MemberView, reader: messages.Credentials, given: TaskInput
) -> Coroutine[CheckedInput | IoFailure]:
    seen = yield StatSource(reader, given.source, member.policy.jobs.archive_timeout)
    if isinstance(seen, IoFailure):
        return seen
    is_versioned = given.version and not given.version.startswith(UNVERSIONED)
    if is_versioned and seen.version != given.version:
        return IoFailure("it has changed since the job was submitted", is_permanent=True)
    start, length = given.offset or 0, seen.length if given.offset is None else given.length
    was_seen = given.length or is_versioned
    if seen.length < start + length or (was_seen and length != given.length):
        return IoFailure("its size has changed since the job was submitted", is_permanent=True)
    return CheckedInput(
        length, seen.fingerprint, FromSource(reader, given.source, start, seen.fingerprint)
    )


@dataclass(slots=True, eq=False)
class _Fetch:
    reader: messages.Credentials
    input: TaskInput
    key: str
    haul: Transfer
    tried: list[str] = field(default_factory=list)
    lender: tuple[str, messages.FetchFile] | None = None
    is_from_archive: bool = False
    shuns_copies: bool = False
    """Once one copy has proved stale, the others probably are."""
    done: Signal = field(default_factory=Signal)


class Fetcher:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        permissions: AccessControl,
        rng: random.Random,
        rpc: SchedulerRpc,
        cache: FileCache,
        traffic: TransferThrottle,
    ) -> None:
        self._clock, self._outbox, self._member = clock, outbox, member
        self._permissions, self._rng, self._rpc, self._cache = permissions, rng, rpc, cache
        self._traffic = traffic
        self.wanted: set[str] = set()
        self._under_way: dict[str, _Fetch] = {}
        self._staging: dict[str, _Fetch] = {}
        self._lacking: list[str] = []
        self._failed: list[str] = []
        self._told: tuple[float, str | None, int] = -math.inf, None, 0

    def obtain(
        self, reader: messages.Credentials, given: TaskInput
    ) -> Coroutine[CachedFile | CheckedInput | IoFailure]:
        """For a task: a copy that is current and that it may read, or the file in its place."""
        order = _Fetch(reader, given, messages.cache_key(given, reader.user.uid), Transfer(URGENT))
        return (yield from self._obtain(order, FAILURES_MAX))

    def on_stage(self, stage: messages.StageFile) -> None:
        key = messages.cache_key(stage.input, stage.credentials.user.uid)
        if order := self._under_way.get(key) or self._staging.get(key):
            self._hurry(order, stage.bid)
        else:
            order = self._staging[key] = _Fetch(
                stage.credentials, stage.input, key, Transfer(stage.bid)
            )
            self._rpc.start(self._stage(order))

    def on_wanted_files(self, interest: messages.WantedFiles, awaited: Container[str]) -> None:
        """What a task here waits for is wanted, though its job may be between masters."""
        self.wanted.update(key for key in interest.wanted if key in self._cache.files)
        self._lacking += [key for key in interest.wanted if key not in self._cache.files]
        for key in (each for each in interest.unwanted if each not in awaited):
            self.wanted.discard(key)
            for order in filter(None, (self._under_way.get(key), self._staging.get(key))):
                self._traffic.abandon(order.haul)
        if interest.wanted:
            self._outbox.defer(self._advertise)

    def tick(self) -> None:
        (told_at, root, revision) = self._told
        is_due = self._clock.now - told_at >= self._clock.heartbeat_s or root != self._member.root
        has_any = self.wanted or self._under_way or self._staging
        if has_any and (is_due or revision != self._cache.revision):
            self._outbox.defer(self._advertise)

    def _stage(self, order: _Fetch) -> Coroutine[None]:
        reader = order.reader
        if objection := self._permissions.denial(reader.user, reader.service_class):
            outcome: object = IoFailure(objection)
        else:
            outcome = yield from self._obtain(order, 1)
        del self._staging[order.key]
        if isinstance(outcome, IoFailure) and not order.haul.is_abandoned:
            self._outbox.log(
                "staging_failed", warning=True, file=order.input.redacted, why=outcome.text
            )
            self._failed.append(order.key)
        self._outbox.defer(self._advertise)

    def _obtain(
        self, order: _Fetch, failures_left: int
    ) -> Coroutine[CachedFile | CheckedInput | IoFailure]:
        """The source is looked at last, however long the copy took to come."""
        cache, key = self._cache, order.key
        fault = IoFailure("it kept changing")
        for _ in range(ROUNDS_MAX):
            while other := self._under_way.get(key):
                self._hurry(other, order.haul.bid)
                yield Wait(1.0, other.done)
            known = cache.files.get(key)
            seen = yield from self._sight(order, known)
            if isinstance(seen, CheckedInput):
                if seen.is_in_place:
                    return seen
                if (copy := cache.files.get(key)) and copy.fingerprint == seen.fingerprint:
                    self.wanted.add(key)
                    return copy
                if key in self._under_way or copy is not known:
                    continue
                if copy:
                    cache.drop(copy)
                    order.shuns_copies = order.input.is_registered
                if order.haul.is_abandoned:
                    return IoFailure("no job wants it any more")
            failure = seen if isinstance(seen, IoFailure) else (yield from self._fetch(order, seen))
            if failure:
                fault, failures_left = failure, failures_left - 1
                if fault.is_permanent or fault.is_node_fault or not failures_left:
                    break
                yield Wait(1.0)
        return fault

    def _sight(
        self, order: _Fetch, known: CachedFile | None
    ) -> Coroutine[CheckedInput | IoFailure]:
        """The copy is pinned meanwhile, or two tasks could keep evicting each other's."""
        if known is None:
            return (yield from check_input(self._clock, self._member, order.reader, order.input))
        self._cache.pin(known)
        seen = yield from check_input(
            self._clock, self._member, order.reader, order.input, known.fingerprint
        )
        self._cache.unpin(known, self._clock.now)
        return seen

    def _fetch(self, order: _Fetch, seen: CheckedInput) -> Coroutine[IoFailure | None]:
        cache = self._cache
        if seen.length > cache.size:
            sizes = f"{format_bytes(seen.length)}, and the cache {format_bytes(cache.size)}"
            return IoFailure(f"it has {sizes}; start the agent with a larger --cache-size", True)
        self._under_way[order.key] = order
        self.wanted.add(order.key)
        outcome: CachedFile | IoFailure = CACHE_IS_FULL
        if (yield from self._make_room(order, seen.length)):
            outcome = yield from self._fetch_from_nearest(order, seen)
            if isinstance(outcome, CachedFile):
                cache.add(outcome, self._clock.now)
            else:
                cache.cancel_reservation(seen.length)
        del self._under_way[order.key]
        self._outbox.defer(order.done.fire)
        self._outbox.defer(self._advertise)
        return outcome if isinstance(outcome, IoFailure) else None

    def _make_room(self, order: _Fetch, length: int) -> Coroutine[bool]:
        deadline = self._clock.now + self._member.policy.jobs.archive_timeout
        while not self._cache.make_room(
            length, self.wanted, may_evict_wanted=order.haul.bid >= URGENT
        ):
            if self._clock.now >= deadline or order.haul.is_abandoned:
                return False
            yield Wait(0.25)
        return True

    def _fetch_from_nearest(
        self, order: _Fetch, seen: CheckedInput
    ) -> Coroutine[CachedFile | IoFailure]:
        given = order.input
        fault = IoFailure("none of the nodes that have it could send it")
        # What has homes is no archive's. Its own storage finds the nearest of them.
        while not (seen.origin and given.homes):
            homes = given.homes if given.is_registered else ()
            awaited = seen.length if order.haul.bid >= URGENT else 0
            route = messages.FindFileSource(
                self._member.name, order.key, homes, tuple(order.tried), order.shuns_copies, awaited
            )
            if isinstance(
                directions := (yield from find_sources(self._clock, self._member, route)),
                IoFailure,
            ):
                return directions
            order.haul.is_off_rack = directions.is_off_rack
            if not directions.peers:
                break
            name, address = next(iter(directions.peers.items()))
            order.tried.append(name)
            outcome = yield from self._borrow(order, seen, address)
            if isinstance(outcome, CachedFile) or order.haul.is_abandoned:
                return outcome
            fault = IoFailure(f"from {name}: {outcome.text}")
        if seen.origin is None:
            order.tried.clear()
            return fault
        order.is_from_archive = not given.homes
        outcome = yield from self._move(order, new_id(self._rng, 16), seen, seen.origin)
        order.is_from_archive = False
        return outcome

    def _borrow(
        self, order: _Fetch, seen: CheckedInput, address: str
    ) -> Coroutine[CachedFile | IoFailure]:
        token = new_id(self._rng, 16)
        borrow = messages.FetchFile(
            token, order.input, order.reader, seen.fingerprint, order.haul.bid
        )
        if not isinstance(loan := (yield Call(address, borrow, 5.0)), messages.FileInfo):
            return IoFailure(getattr(loan, "text", "it didn't answer"))
        if loan.length != seen.length:
            return IoFailure("its copy has another size")
        order.lender = address, borrow
        self._hurry(order, order.haul.bid)
        origin = FromPeer(address, loan.checksum)
        outcome = yield from self._move(
            order, token, seen._replace(fingerprint=loan.fingerprint), origin
        )
        order.lender = None
        return outcome

    def _move(
        self, order: _Fetch, token: str, seen: CheckedInput, origin: FromSource | FromPeer
    ) -> Coroutine[CachedFile | IoFailure]:
        if order.haul.is_abandoned:
            return IoFailure("no job wants it any more")
        given, timeout_s = order.input, self._member.policy.jobs.archive_timeout
        path, offset = location_path(given.source), given.offset or 0
        copy = CachedFile(token, order.key, path, offset, seen.length, seen.fingerprint)
        patience_s = PEER_TIMEOUT_S if isinstance(origin, FromPeer) else timeout_s
        fetch = partial(Download, token, copy, origin, timeout_s=patience_s)
        outcome = yield from self._traffic.run(order.haul, token, fetch)
        assert isinstance(outcome, CachedFile | IoFailure)
        return outcome

    def _hurry(self, order: _Fetch, bid: float) -> None:
        self._traffic.raise_bid(order.haul, bid)
        if order.lender and order.lender[1].bid < order.haul.bid:
            address, borrow = order.lender
            order.lender = address, replace(borrow, bid=order.haul.bid, is_repeat=True)
            self._rpc.submit(Call(*order.lender))

    def _advertise(self) -> None:
        copies = self._cache.files
        coming = self._staging | self._under_way
        self.wanted = {key for key in self.wanted if key in copies or key in coming}
        advert = messages.CacheReport(
            self._member.name,
            tuple(sorted(key for key in self.wanted if key in copies)),
            tuple(coming),
            tuple(key for key, order in coming.items() if order.is_from_archive),
            tuple(self._lacking),
            tuple(self._failed),
        )
        self._lacking, self._failed = [], []
        self._told = self._clock.now, self._member.root, self._cache.revision
        self._outbox.send_to_root(advert)
