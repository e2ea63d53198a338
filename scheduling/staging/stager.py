"""A node's part in staging: it supplies its own tasks, lends to peers, and writes outputs back."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import assert_never
from urllib.parse import unquote

from rackbank.common.rpc import Coroutine, Signal
from rackbank.hierarchy.events import HoldingsChanged
from rackbank.hierarchy.wire.requests import Done, Problem
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.asking import new_id
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.errands import SchedulerRpc, Wait
from rackbank.scheduling.events import SupplyRunner
from rackbank.scheduling.node.task_queue import Order
from rackbank.scheduling.prices import URGENT, write_back_bid
from rackbank.scheduling.staging import chores
from rackbank.scheduling.staging.cache import Cache, Copy
from rackbank.scheduling.staging.chores import Fault
from rackbank.scheduling.staging.fetching import FAILURES_MAX, Fetcher
from rackbank.scheduling.staging.inputs import Input, Provision, Supplies
from rackbank.scheduling.staging.sources import Sight, sight_at_home
from rackbank.scheduling.staging.traffic import Haul, Traffic
from rackbank.scheduling.wire import data
from rackbank.scheduling.wire.jobs import NotNow
from rackbank.scheduling.wire.leases import Book
from rackbank.scheduling.wire.links import AskedOfStager, Reply
from rackbank.topology.blocks.holdings import CACHED, Held

UNCLAIMED_S = 300.0
"""How long an attempt's output is kept for its master to ask for."""
_CORRUPTIONS_MAX = 2


@dataclass(slots=True, eq=False)
class _Handout:
    """What one attempt has been given."""

    name: str
    uid: int
    has_output: bool
    key: str | None
    supplies: Supplies | None = None
    copy: Copy | None = None
    is_over: bool = False


@dataclass(slots=True, eq=False)
class _Delivery:
    haul: Haul
    began_at: float
    reply: Done | Problem | None = None
    done: Signal = field(default_factory=Signal)


class Stager:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        permissions: AccessControl,
        rng: random.Random,
        rpc: SchedulerRpc,
        cache_bytes: int,
    ) -> None:
        self._clock, self._outbox, self._member = clock, outbox, member
        self._permissions, self._rng, self._rpc = permissions, rng, rpc
        self.cache = Cache(cache_bytes, lambda copy: rpc.submit(chores.Remove(copy)))
        self.traffic = Traffic(clock, member, rpc)
        self.fetcher = Fetcher(
            clock, outbox, member, permissions, rng, rpc, self.cache, self.traffic
        )
        self._handouts: dict[str, dict[int, _Handout]] = {}
        """By lease and attempt."""
        self._loans: dict[str, Haul] = {}
        self._deliveries: dict[str, _Delivery] = {}
        self._unclaimed: dict[tuple[int, str], float] = {}
        """Outputs, each with when it was last of interest."""
        self._listed = 0

    def recover(self, copies: Iterable[Copy], handouts: Iterable[tuple[int, str]]) -> None:
        for copy in copies:
            self.cache.taken += copy.length
            self.cache.add(copy, self._clock.now)
        self.cache.make_room(0, (), may_evict_wanted=True)  # It may have been made smaller.
        self._unclaimed = dict.fromkeys(handouts, self._clock.now)

    def tick(self) -> None:
        cache = self.cache
        cache.expire(self._clock.now - self._member.policy.jobs.cache_lifetime, self.fetcher.wanted)
        self.fetcher.tick()
        if self._listed != cache.revision:
            self._listed = cache.revision
            held = tuple(Held(c.path, c.offset, c.length, CACHED) for c in cache.copies.values())
            self._outbox.emit(HoldingsChanged(cached=held))
        for (uid, name), since in list(self._unclaimed.items()):
            if self._clock.now - since > UNCLAIMED_S:
                del self._unclaimed[uid, name]
                if delivery := self._deliveries.pop(name, None):
                    self.traffic.abandon(delivery.haul)
                self._rpc.submit(chores.TakeBack(uid, name, output_too=True))

    def on_orders(self, booking: Book, orders: Iterable[Order]) -> None:
        """All that are open in a lease. They are repeated, so a restarted agent learns of them."""
        lease = booking.lease
        earlier, current = self._handouts.pop(lease.id, {}), {}
        for order in orders:
            if provision := order.provision:
                if (handout := earlier.pop(order.attempt, None)) is None:
                    name = _handout_name(lease.owner, order.attempt)
                    key = provision.input and data.key_of(provision.input, booking.user.uid)
                    handout = _Handout(name, booking.user.uid, provision.has_output, key)
                    self._unclaimed.pop((handout.uid, name), None)
                    self._rpc.start(self._supply(booking, order.attempt, provision, handout))
                elif handout.supplies:
                    self._outbox.emit(SupplyRunner(lease.id, order.attempt, handout.supplies))
                current[order.attempt] = handout
        if current:
            self._handouts[lease.id] = current
        for handout in earlier.values():
            self._take_back(handout)

    def on_interest(self, interest: data.Interest) -> None:
        handouts = (each for lease in self._handouts.values() for each in lease.values())
        self.fetcher.on_interest(interest, {h.key for h in handouts if h.key and not h.supplies})

    def answer(self, question: AskedOfStager) -> Coroutine[Reply]:
        reader = question.reader
        if objection := self._permissions.denial(reader.user, reader.service_class):
            return Problem(objection)
        match question:
            case data.Vouch():
                seen = yield from sight_at_home(self._member, reader, question.input)
                return Problem(seen.text) if isinstance(seen, Fault) else data.Sighting(*seen[:2])
            case data.Borrow():
                return (yield from self._grant(question))
            case data.Deliver():
                return (yield from self._deliver(question))
            case _:
                assert_never(question)

    def _supply(
        self, booking: Book, attempt: int, provision: Provision, handout: _Handout
    ) -> Coroutine[None]:
        reader = data.Reader(booking.user, booking.lease.service_class, provision.access)
        outcome = yield from self._prepare(reader, provision.input, handout)
        if handout.is_over:
            self._take_back(handout)
            return
        if isinstance(outcome, Fault):
            about = f"its input {provision.input.shown[-200:]}: " if provision.input else ""
            handout.supplies = Supplies({}, about + outcome.text[:280], outcome.is_nodes)
        else:
            handout.supplies = Supplies(_variables(provision, outcome))
        self._outbox.emit(SupplyRunner(booking.lease.id, attempt, handout.supplies))

    def _prepare(
        self, reader: data.Reader, given: Input | None, handout: _Handout
    ) -> Coroutine[chores.Handed | Fault]:
        for _ in range(_CORRUPTIONS_MAX + 1):
            got = (yield from self.fetcher.obtain(reader, given)) if given else None
            if isinstance(got, Fault):
                return got
            in_place = got.origin.source if isinstance(got, Sight) and got.origin else ""
            if in_place and not handout.has_output:
                return chores.Handed(in_place, "")
            if isinstance(got, Copy):
                self.cache.pin(got)
                handout.copy = got
            name = _file_name(given) if given else ""
            handed: chores.Handed | Fault = yield chores.HandOut(
                reader, handout.name, handout.copy, name, handout.has_output
            )
            if isinstance(handed, chores.Handed):
                return chores.Handed(in_place or handed.input, handed.output)
            if handed.is_lasting or handed.is_nodes or not isinstance(got, Copy):
                break
            self._discard(got)
            self._unpin(handout)
        assert isinstance(handed, Fault)
        return handed

    def _take_back(self, handout: _Handout) -> None:
        if handout.supplies or handout.is_over:  # Otherwise its coroutine comes back here.
            self._unpin(handout)
            self._rpc.submit(chores.TakeBack(handout.uid, handout.name, output_too=False))
            if handout.has_output:
                self._unclaimed[handout.uid, handout.name] = self._clock.now
        handout.is_over = True

    def _unpin(self, handout: _Handout) -> None:
        if handout.copy:
            self.cache.unpin(handout.copy, self._clock.now)
        handout.copy = None

    def _discard(self, copy: Copy) -> None:
        self._outbox.log("cached_file_corrupt", warning=True, file=copy.path)
        self.cache.drop(copy)

    def _grant(self, borrow: data.Borrow) -> Coroutine[Reply]:
        given = borrow.input
        if borrow.is_repeat:
            if haul := self._loans.get(borrow.token):
                self.traffic.raise_bid(haul, borrow.bid)
            return Done()
        if given.is_registered and self._member.name in given.homes:
            seen = yield from sight_at_home(self._member, borrow.reader, given)
            if isinstance(seen, Fault):
                return Problem(seen.text)
            assert seen.origin
            self._rpc.start(self._lend(borrow, seen.origin, seen.length))
            return data.Loan(seen.length, seen.stamp)
        copy = self.cache.copies.get(data.key_of(given, borrow.reader.user.uid))
        # A registered file's stamp is of one home, and the borrower will ask that one.
        if copy is None or not (given.is_registered or copy.stamp == borrow.stamp):
            return Problem("it has no current copy")
        self._rpc.start(self._lend(borrow, copy, copy.length))
        return data.Loan(copy.length, copy.stamp, copy.checksum)

    def _lend(
        self, borrow: data.Borrow, origin: chores.FromSource | Copy, length: int
    ) -> Coroutine[None]:
        haul = self._loans[borrow.token] = Haul(borrow.bid)
        timeout_s = self._member.policy.jobs.archive_timeout
        if isinstance(origin, Copy):
            self.cache.pin(origin)
        lend = partial(chores.Lend, borrow.token, origin, length, patience_s=timeout_s)
        outcome = yield from self.traffic.move(haul, borrow.token, lend)
        del self._loans[borrow.token]
        if isinstance(origin, Copy):
            if isinstance(outcome, Fault) and outcome.is_lasting:
                self._discard(origin)
            self.cache.unpin(origin, self._clock.now)

    def _deliver(self, deliver: data.Deliver) -> Coroutine[Reply]:
        now, name = self._clock.now, _handout_name(deliver.job, deliver.attempt)
        self._unclaimed[deliver.reader.user.uid, name] = now
        if (delivery := self._deliveries.get(name)) is None:
            bid = URGENT if deliver.is_urgent else write_back_bid(0)
            delivery = self._deliveries[name] = _Delivery(Haul(bid), now)
            self._rpc.start(self._write_back(deliver, name, delivery))
        bid = URGENT if deliver.is_urgent else write_back_bid(now - delivery.began_at)
        self.traffic.raise_bid(delivery.haul, bid)
        if delivery.reply is None:
            yield Wait(0.5, delivery.done)
        return delivery.reply or NotNow()

    def _write_back(self, deliver: data.Deliver, name: str, delivery: _Delivery) -> Coroutine[None]:
        reader = deliver.reader
        timeout_s = self._member.policy.jobs.archive_timeout
        for _ in range(FAILURES_MAX):
            token = new_id(self._rng, 16)
            write = partial(
                chores.WriteBack, token, reader, name, deliver.target, patience_s=timeout_s
            )
            outcome = yield from self.traffic.move(delivery.haul, token, write)
            if not isinstance(outcome, Fault) or outcome.is_lasting or delivery.haul.is_abandoned:
                break
        self._rpc.submit(chores.TakeBack(reader.user.uid, name, output_too=True))
        delivery.reply = Problem(outcome.text) if isinstance(outcome, Fault) else Done()
        self._outbox.defer(delivery.done.fire)


def _handout_name(job: str, attempt: int) -> str:
    return f"{job}-{attempt}"


def _file_name(given: Input) -> str:
    """Programs tell a file's kind by its name, so that is kept."""
    path = unquote(given.shown).replace("\0", "") if given.shown[:4] == "http" else given.shown
    name = path.rstrip("/").rpartition("/")[2].encode()[-200:].decode(errors="ignore")
    return name if name.strip(".") else "input"


def _variables(provision: Provision, handed: chores.Handed) -> dict[str, str]:
    variables = {"RACKBANK_OUTPUT": handed.output} if provision.has_output else {}
    if given := provision.input:
        variables["RACKBANK_INPUT"] = handed.input
        variables["RACKBANK_SOURCE"] = given.source
        variables["RACKBANK_OFFSET"] = str(given.offset or 0)
    return variables
