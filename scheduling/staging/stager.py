"""A node's part in staging: it supplies its own tasks, lends to peers, and writes outputs back."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import assert_never
from urllib.parse import unquote

from rackbank.common.rpc import Coroutine, Problem, Signal
from rackbank.hierarchy.events import InventoryChanged
from rackbank.hierarchy.wire.requests import Done
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.events import PassStagingResult
from rackbank.scheduling.jobs.messages import RetryLater
from rackbank.scheduling.leases.messages import CreateLease
from rackbank.scheduling.leases.task_queue import TaskOrder
from rackbank.scheduling.links import PeerReply, StagerRequest
from rackbank.scheduling.rpc import SchedulerRpc, Wait, new_id
from rackbank.scheduling.staging import io_requests, messages
from rackbank.scheduling.staging.cache import CachedFile, FileCache
from rackbank.scheduling.staging.fetcher import FAILURES_MAX, CheckedInput, Fetcher, check_at_home
from rackbank.scheduling.staging.inputs import StagingRequest, StagingResult, TaskInput
from rackbank.scheduling.staging.io_requests import IoFailure
from rackbank.scheduling.staging.prices import URGENT, write_back_bid
from rackbank.scheduling.staging.transfers import Transfer, TransferThrottle
from rackbank.topology.blocks.inventory import CACHED, LocalBlock

UNCLAIMED_S = 300.0
"""How long an attempt's output is kept for its master to ask for."""
_CORRUPTIONS_MAX = 2


@dataclass(slots=True, eq=False)
class _TaskFolder:
    """What one attempt has been given."""

    name: str
    uid: int
    has_output: bool
    key: str | None
    supplies: StagingResult | None = None
    copy: CachedFile | None = None
    is_over: bool = False


@dataclass(slots=True, eq=False)
class _OutputUpload:
    haul: Transfer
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
        self.cache = FileCache(
            cache_bytes, lambda copy: rpc.submit(io_requests.RemoveCachedFile(copy))
        )
        self.throttle = TransferThrottle(clock, member, rpc)
        self.fetcher = Fetcher(
            clock, outbox, member, permissions, rng, rpc, self.cache, self.throttle
        )
        self._handouts: dict[str, dict[int, _TaskFolder]] = {}
        """By lease and attempt."""
        self._loans: dict[str, Transfer] = {}
        self._deliveries: dict[str, _OutputUpload] = {}
        self._unclaimed: dict[tuple[int, str], float] = {}
        """Outputs, each with when it was last of interest."""
        self._listed = 0

    def recover(self, copies: Iterable[CachedFile], handouts: Iterable[tuple[int, str]]) -> None:
        for copy in copies:
            self.cache.used_bytes += copy.length
            self.cache.add(copy, self._clock.now)
        self.cache.make_room(0, (), may_evict_wanted=True)  # It may have been made smaller.
        self._unclaimed = dict.fromkeys(handouts, self._clock.now)

    def tick(self) -> None:
        cache = self.cache
        cache.expire(self._clock.now - self._member.policy.jobs.cache_lifetime, self.fetcher.wanted)
        self.fetcher.tick()
        if self._listed != cache.revision:
            self._listed = cache.revision
            held = tuple(
                LocalBlock(c.path, c.offset, c.length, CACHED) for c in cache.files.values()
            )
            self._outbox.emit(InventoryChanged(cached=held))
        for (uid, name), since in list(self._unclaimed.items()):
            if self._clock.now - since > UNCLAIMED_S:
                del self._unclaimed[uid, name]
                if delivery := self._deliveries.pop(name, None):
                    self.throttle.abandon(delivery.haul)
                self._rpc.submit(io_requests.CleanTaskFolder(uid, name, remove_output=True))

    def on_orders(self, booking: CreateLease, orders: Iterable[TaskOrder]) -> None:
        """All that are open in a lease. They are repeated, so a restarted agent learns of them."""
        lease = booking.lease
        earlier, current = self._handouts.pop(lease.id, {}), {}
        for order in orders:
            if provision := order.staging:
                if (handout := earlier.pop(order.attempt, None)) is None:
                    name = _folder_name(lease.owner, order.attempt)
                    key = provision.input and messages.cache_key(provision.input, booking.user.uid)
                    handout = _TaskFolder(name, booking.user.uid, provision.has_output, key)
                    self._unclaimed.pop((handout.uid, name), None)
                    self._rpc.start(self._supply(booking, order.attempt, provision, handout))
                elif handout.supplies:
                    self._outbox.emit(PassStagingResult(lease.id, order.attempt, handout.supplies))
                current[order.attempt] = handout
        if current:
            self._handouts[lease.id] = current
        for handout in earlier.values():
            self._take_back(handout)

    def on_wanted_files(self, interest: messages.WantedFiles) -> None:
        handouts = (each for lease in self._handouts.values() for each in lease.values())
        self.fetcher.on_wanted_files(
            interest, {h.key for h in handouts if h.key and not h.supplies}
        )

    def answer(self, question: StagerRequest) -> Coroutine[PeerReply]:
        reader = question.credentials
        if objection := self._permissions.denial(reader.user, reader.service_class):
            return Problem(objection)
        match question:
            case messages.CheckAccess():
                seen = yield from check_at_home(self._member, reader, question.input)
                return (
                    Problem(seen.text)
                    if isinstance(seen, IoFailure)
                    else messages.AccessGranted(*seen[:2])
                )
            case messages.FetchFile():
                return (yield from self._grant(question))
            case messages.UploadOutput():
                return (yield from self._deliver(question))
            case _:
                assert_never(question)

    def _supply(
        self, booking: CreateLease, attempt: int, provision: StagingRequest, handout: _TaskFolder
    ) -> Coroutine[None]:
        reader = messages.Credentials(booking.user, booking.lease.service_class, provision.access)
        outcome = yield from self._prepare(reader, provision.input, handout)
        if handout.is_over:
            self._take_back(handout)
            return
        if isinstance(outcome, IoFailure):
            about = f"its input {provision.input.redacted[-200:]}: " if provision.input else ""
            handout.supplies = StagingResult({}, about + outcome.text[:280], outcome.is_node_fault)
        else:
            handout.supplies = StagingResult(_variables(provision, outcome))
        self._outbox.emit(PassStagingResult(booking.lease.id, attempt, handout.supplies))

    def _prepare(
        self, reader: messages.Credentials, given: TaskInput | None, handout: _TaskFolder
    ) -> Coroutine[io_requests.TaskPaths | IoFailure]:
        for _ in range(_CORRUPTIONS_MAX + 1):
            got = (yield from self.fetcher.obtain(reader, given)) if given else None
            if isinstance(got, IoFailure):
                return got
            in_place = got.origin.source if isinstance(got, CheckedInput) and got.origin else ""
            if in_place and not handout.has_output:
                return io_requests.TaskPaths(in_place, "")
            if isinstance(got, CachedFile):
                self.cache.pin(got)
                handout.copy = got
            name = _file_name(given) if given else ""
            handed: io_requests.TaskPaths | IoFailure = yield io_requests.CreateTaskFolder(
                reader, handout.name, handout.copy, name, handout.has_output
            )
            if isinstance(handed, io_requests.TaskPaths):
                return io_requests.TaskPaths(in_place or handed.input, handed.output)
            if handed.is_permanent or handed.is_node_fault or not isinstance(got, CachedFile):
                break
            self._discard(got)
            self._unpin(handout)
        assert isinstance(handed, IoFailure)
        return handed

    def _take_back(self, handout: _TaskFolder) -> None:
        if handout.supplies or handout.is_over:  # Otherwise its coroutine comes back here.
            self._unpin(handout)
            self._rpc.submit(
                io_requests.CleanTaskFolder(handout.uid, handout.name, remove_output=False)
            )
            if handout.has_output:
                self._unclaimed[handout.uid, handout.name] = self._clock.now
        handout.is_over = True

    def _unpin(self, handout: _TaskFolder) -> None:
        if handout.copy:
            self.cache.unpin(handout.copy, self._clock.now)
        handout.copy = None

    def _discard(self, copy: CachedFile) -> None:
        self._outbox.log("cached_file_corrupt", warning=True, file=copy.path)
        self.cache.drop(copy)

    def _grant(self, borrow: messages.FetchFile) -> Coroutine[PeerReply]:
        given = borrow.input
        if borrow.is_repeat:
            if haul := self._loans.get(borrow.token):
                self.throttle.raise_bid(haul, borrow.bid)
            return Done()
        if given.is_registered and self._member.name in given.homes:
            seen = yield from check_at_home(self._member, borrow.credentials, given)
            if isinstance(seen, IoFailure):
                return Problem(seen.text)
            assert seen.origin
            self._rpc.start(self._lend(borrow, seen.origin, seen.length))
            return messages.FileInfo(seen.length, seen.fingerprint)
        copy = self.cache.files.get(messages.cache_key(given, borrow.credentials.user.uid))
        # A registered file's stamp is of one home, and the borrower will ask that one.
        if copy is None or not (given.is_registered or copy.fingerprint == borrow.fingerprint):
            return Problem("it has no current copy")
        self._rpc.start(self._lend(borrow, copy, copy.length))
        return messages.FileInfo(copy.length, copy.fingerprint, copy.checksum)

    def _lend(
        self, borrow: messages.FetchFile, origin: io_requests.FromSource | CachedFile, length: int
    ) -> Coroutine[None]:
        haul = self._loans[borrow.token] = Transfer(borrow.bid)
        timeout_s = self._member.policy.jobs.archive_timeout
        if isinstance(origin, CachedFile):
            self.cache.pin(origin)
        lend = partial(io_requests.SendToPeer, borrow.token, origin, length, timeout_s=timeout_s)
        outcome = yield from self.throttle.run(haul, borrow.token, lend)
        del self._loans[borrow.token]
        if isinstance(origin, CachedFile):
            if isinstance(outcome, IoFailure) and outcome.is_permanent:
                self._discard(origin)
            self.cache.unpin(origin, self._clock.now)

    def _deliver(self, deliver: messages.UploadOutput) -> Coroutine[PeerReply]:
        now, name = self._clock.now, _folder_name(deliver.job, deliver.attempt)
        self._unclaimed[deliver.credentials.user.uid, name] = now
        if (delivery := self._deliveries.get(name)) is None:
            bid = URGENT if deliver.is_urgent else write_back_bid(0)
            delivery = self._deliveries[name] = _OutputUpload(Transfer(bid), now)
            self._rpc.start(self._write_back(deliver, name, delivery))
        bid = URGENT if deliver.is_urgent else write_back_bid(now - delivery.began_at)
        self.throttle.raise_bid(delivery.haul, bid)
        if delivery.reply is None:
            yield Wait(0.5, delivery.done)
        return delivery.reply or RetryLater()

    def _write_back(
        self, deliver: messages.UploadOutput, name: str, delivery: _OutputUpload
    ) -> Coroutine[None]:
        reader = deliver.credentials
        timeout_s = self._member.policy.jobs.archive_timeout
        for _ in range(FAILURES_MAX):
            token = new_id(self._rng, 16)
            write = partial(
                io_requests.Upload, token, reader, name, deliver.target, timeout_s=timeout_s
            )
            outcome = yield from self.throttle.run(delivery.haul, token, write)
            if (
                not isinstance(outcome, IoFailure)
                or outcome.is_permanent
                or delivery.haul.is_abandoned
            ):
                break
        self._rpc.submit(io_requests.CleanTaskFolder(reader.user.uid, name, remove_output=True))
        delivery.reply = Problem(outcome.text) if isinstance(outcome, IoFailure) else Done()
        self._outbox.defer(delivery.done.fire)


def _folder_name(job: str, attempt: int) -> str:
    return f"{job}-{attempt}"


def _file_name(given: TaskInput) -> str:
    """Programs tell a file's kind by its name, so that is kept."""
    path = (
        unquote(given.redacted).replace("\0", "")
        if given.redacted[:4] == "http"
        else given.redacted
    )
    name = path.rstrip("/").rpartition("/")[2].encode()[-200:].decode(errors="ignore")
    return name if name.strip(".") else "input"


def _variables(provision: StagingRequest, handed: io_requests.TaskPaths) -> dict[str, str]:
    variables = {"RACKBANK_OUTPUT": handed.output} if provision.has_output else {}
    if given := provision.input:
        variables["RACKBANK_INPUT"] = handed.input
        variables["RACKBANK_SOURCE"] = given.source
        variables["RACKBANK_OFFSET"] = str(given.offset or 0)
    return variables
