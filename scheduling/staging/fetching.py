"""Gets files into a node's cache, each once however many wait for it, and tells the root."""

import math
import random
from collections.abc import Container
from dataclasses import dataclass, field, replace
from functools import partial

from rackbank.common.rpc import Coroutine, Signal
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.asking import new_id
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.errands import Call, SchedulerRpc, Wait
from rackbank.scheduling.prices import URGENT
from rackbank.scheduling.resources import bytes_in_words
from rackbank.scheduling.staging.cache import Cache, Copy
from rackbank.scheduling.staging.chores import Fault, Fetch, FromPeer, FromSource
from rackbank.scheduling.staging.inputs import Input, located_as
from rackbank.scheduling.staging.sources import Sight, ask_for_directions, sight
from rackbank.scheduling.staging.traffic import Haul, Traffic
from rackbank.scheduling.wire import data

FAILURES_MAX = 2
"""Of the source itself, before a task is failed. Each peer has one try."""
ROUNDS_MAX = 10
PEER_SILENT_S = 10.0
CACHE_IS_FULL = Fault("the node's cache is full of files that tasks are using", is_nodes=True)


@dataclass(slots=True, eq=False)
class _Order:
    reader: data.Reader
    input: Input
    key: str
    haul: Haul
    tried: list[str] = field(default_factory=list)
    lender: tuple[str, data.Borrow] | None = None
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
        cache: Cache,
        traffic: Traffic,
    ) -> None:
        self._clock, self._outbox, self._member = clock, outbox, member
        self._permissions, self._rng, self._rpc, self._cache = permissions, rng, rpc, cache
        self._traffic = traffic
        self.wanted: set[str] = set()
        self._under_way: dict[str, _Order] = {}
        self._staging: dict[str, _Order] = {}
        self._lacking: list[str] = []
        self._failed: list[str] = []
        self._told: tuple[float, str | None, int] = -math.inf, None, 0

    def obtain(self, reader: data.Reader, given: Input) -> Coroutine[Copy | Sight | Fault]:
        """For a task: a copy that is current and that it may read, or the file in its place."""
        order = _Order(reader, given, data.key_of(given, reader.user.uid), Haul(URGENT))
        return (yield from self._obtain(order, FAILURES_MAX))

    def on_stage(self, stage: data.Stage) -> None:
        key = data.key_of(stage.input, stage.reader.user.uid)
        if order := self._under_way.get(key) or self._staging.get(key):
            self._hurry(order, stage.bid)
        else:
            order = self._staging[key] = _Order(stage.reader, stage.input, key, Haul(stage.bid))
            self._rpc.start(self._stage(order))

    def on_interest(self, interest: data.Interest, awaited: Container[str]) -> None:
        """What a task here waits for is wanted, though its job may be between masters."""
        self.wanted.update(key for key in interest.wanted if key in self._cache.copies)
        self._lacking += [key for key in interest.wanted if key not in self._cache.copies]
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

    def _stage(self, order: _Order) -> Coroutine[None]:
        reader = order.reader
        if objection := self._permissions.denial(reader.user, reader.service_class):
            outcome: object = Fault(objection)
        else:
            outcome = yield from self._obtain(order, 1)
        del self._staging[order.key]
        if isinstance(outcome, Fault) and not order.haul.is_abandoned:
            self._outbox.log(
                "staging_failed", warning=True, file=order.input.shown, why=outcome.text
            )
            self._failed.append(order.key)
        self._outbox.defer(self._advertise)

    def _obtain(self, order: _Order, failures_left: int) -> Coroutine[Copy | Sight | Fault]:
        """The source is looked at last, however long the copy took to come."""
        cache, key = self._cache, order.key
        fault = Fault("it kept changing")
        for _ in range(ROUNDS_MAX):
            while other := self._under_way.get(key):
                self._hurry(other, order.haul.bid)
                yield Wait(1.0, other.done)
            known = cache.copies.get(key)
            seen = yield from self._sight(order, known)
            if isinstance(seen, Sight):
                if seen.is_in_place:
                    return seen
                if (copy := cache.copies.get(key)) and copy.stamp == seen.stamp:
                    self.wanted.add(key)
                    return copy
                if key in self._under_way or copy is not known:
                    continue
                if copy:
                    cache.drop(copy)
                    order.shuns_copies = order.input.is_registered
                if order.haul.is_abandoned:
                    return Fault("no job wants it any more")
            failure = seen if isinstance(seen, Fault) else (yield from self._fetch(order, seen))
            if failure:
                fault, failures_left = failure, failures_left - 1
                if fault.is_lasting or fault.is_nodes or not failures_left:
                    break
                yield Wait(1.0)
        return fault

    def _sight(self, order: _Order, known: Copy | None) -> Coroutine[Sight | Fault]:
        """The copy is pinned meanwhile, or two tasks could keep evicting each other's."""
        if known is None:
            return (yield from sight(self._clock, self._member, order.reader, order.input))
        self._cache.pin(known)
        seen = yield from sight(self._clock, self._member, order.reader, order.input, known.stamp)
        self._cache.unpin(known, self._clock.now)
        return seen

    def _fetch(self, order: _Order, seen: Sight) -> Coroutine[Fault | None]:
        cache = self._cache
        if seen.length > cache.size:
            sizes = f"{bytes_in_words(seen.length)}, and the cache {bytes_in_words(cache.size)}"
            return Fault(f"it has {sizes}; start the agent with a larger --cache-size", True)
        self._under_way[order.key] = order
        self.wanted.add(order.key)
        outcome: Copy | Fault = CACHE_IS_FULL
        if (yield from self._make_room(order, seen.length)):
            outcome = yield from self._fetch_from_nearest(order, seen)
            if isinstance(outcome, Copy):
                cache.add(outcome, self._clock.now)
            else:
                cache.give_back(seen.length)
        del self._under_way[order.key]
        self._outbox.defer(order.done.fire)
        self._outbox.defer(self._advertise)
        return outcome if isinstance(outcome, Fault) else None

    def _make_room(self, order: _Order, length: int) -> Coroutine[bool]:
        deadline = self._clock.now + self._member.policy.jobs.archive_timeout
        while not self._cache.make_room(
            length, self.wanted, may_evict_wanted=order.haul.bid >= URGENT
        ):
            if self._clock.now >= deadline or order.haul.is_abandoned:
                return False
            yield Wait(0.25)
        return True

    def _fetch_from_nearest(self, order: _Order, seen: Sight) -> Coroutine[Copy | Fault]:
        given = order.input
        fault = Fault("none of the nodes that have it could send it")
        # What has homes is no archive's. Its own storage finds the nearest of them.
        while not (seen.origin and given.homes):
            homes = given.homes if given.is_registered else ()
            awaited = seen.length if order.haul.bid >= URGENT else 0
            route = data.Route(
                self._member.name, order.key, homes, tuple(order.tried), order.shuns_copies, awaited
            )
            if isinstance(
                directions := (yield from ask_for_directions(self._clock, self._member, route)),
                Fault,
            ):
                return directions
            order.haul.is_far = directions.is_far
            if not directions.peers:
                break
            name, address = next(iter(directions.peers.items()))
            order.tried.append(name)
            outcome = yield from self._borrow(order, seen, address)
            if isinstance(outcome, Copy) or order.haul.is_abandoned:
                return outcome
            fault = Fault(f"from {name}: {outcome.text}")
        if seen.origin is None:
            order.tried.clear()
            return fault
        order.is_from_archive = not given.homes
        outcome = yield from self._move(order, new_id(self._rng, 16), seen, seen.origin)
        order.is_from_archive = False
        return outcome

    def _borrow(self, order: _Order, seen: Sight, address: str) -> Coroutine[Copy | Fault]:
        token = new_id(self._rng, 16)
        borrow = data.Borrow(token, order.input, order.reader, seen.stamp, order.haul.bid)
        if not isinstance(loan := (yield Call(address, borrow, 5.0)), data.Loan):
            return Fault(getattr(loan, "text", "it didn't answer"))
        if loan.length != seen.length:
            return Fault("its copy has another size")
        order.lender = address, borrow
        self._hurry(order, order.haul.bid)
        origin = FromPeer(address, loan.checksum)
        outcome = yield from self._move(order, token, seen._replace(stamp=loan.stamp), origin)
        order.lender = None
        return outcome

    def _move(
        self, order: _Order, token: str, seen: Sight, origin: FromSource | FromPeer
    ) -> Coroutine[Copy | Fault]:
        if order.haul.is_abandoned:
            return Fault("no job wants it any more")
        given, timeout_s = order.input, self._member.policy.jobs.archive_timeout
        path, offset = located_as(given.source), given.offset or 0
        copy = Copy(token, order.key, path, offset, seen.length, seen.stamp)
        patience_s = PEER_SILENT_S if isinstance(origin, FromPeer) else timeout_s
        fetch = partial(Fetch, token, copy, origin, patience_s=patience_s)
        outcome = yield from self._traffic.move(order.haul, token, fetch)
        assert isinstance(outcome, Copy | Fault)
        return outcome

    def _hurry(self, order: _Order, bid: float) -> None:
        self._traffic.raise_bid(order.haul, bid)
        if order.lender and order.lender[1].bid < order.haul.bid:
            address, borrow = order.lender
            order.lender = address, replace(borrow, bid=order.haul.bid, is_repeat=True)
            self._rpc.submit(Call(*order.lender))

    def _advertise(self) -> None:
        copies = self._cache.copies
        coming = self._staging | self._under_way
        self.wanted = {key for key in self.wanted if key in copies or key in coming}
        advert = data.Advert(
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
