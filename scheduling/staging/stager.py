"""A node's part in staging: prepares tasks' files, sends files to peers, and uploads outputs.

A transfer's *bid* is its priority (`prices.py`). A *registered* file can be opened only on its
*homes*, the nodes that hold the original. The policy's `archive_timeout` covers sends to peers too.
"""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import unquote

from rackbank.common.rpc import Coroutine, ErrorReply, HandlerTable, Signal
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
from rackbank.scheduling.staging.checks import CheckedInput, InputChecker
from rackbank.scheduling.staging.fetcher import Fetcher
from rackbank.scheduling.staging.inputs import StagingRequest, StagingResult, TaskInput
from rackbank.scheduling.staging.io_requests import CleanTaskFolder, IoFailure, TaskPaths, Upload
from rackbank.scheduling.staging.messages import Credentials, FetchFile, UploadOutput
from rackbank.scheduling.staging.outages import Outages, StorageBackoff
from rackbank.scheduling.staging.prices import URGENT, Transfer, TransferThrottle, write_back_bid
from rackbank.topology.inventory import CACHED, LocalBlock

UNCLAIMED_TIMEOUT_S = 300.0
"""How long an attempt's output is kept while no master asks for its upload."""
_CORRUPTIONS_MAX = 2


@dataclass(slots=True, eq=False)
class _TaskFolder:
    """One attempt's folder, which holds its input and output. `copy` is pinned in the cache."""

    name: str
    uid: int
    has_output: bool
    key: str | None
    result: StagingResult | None = None
    copy: CachedFile | None = None
    is_over: bool = False

    def is_awaited(self) -> bool:
        return not self.is_over


@dataclass(slots=True, eq=False)
class _OutputUpload:
    """The upload of one attempt's output, and its reply once it has ended."""

    transfer: Transfer
    began_at: float
    reply: Done | ErrorReply | None = None
    done: Signal = field(default_factory=Signal)


class Stager:
    """Owns a node's cache, transfers and task folders, and answers the requests about them."""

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
        self.cache = FileCache(cache_bytes, lambda c: rpc.submit(io_requests.RemoveCachedFile(c)))
        self.throttle = throttle = TransferThrottle(clock, member, rpc)
        self._outages = outages = Outages(clock, member, rng)
        self._checker = checker = InputChecker(clock, member)
        self.fetcher = Fetcher(
            clock, outbox, member, permissions, rng, rpc, self.cache, throttle, outages, checker
        )
        self._folders: dict[str, dict[int, _TaskFolder]] = {}
        """By lease, then by attempt."""
        self._sending: dict[str, Transfer] = {}
        self._uploads: dict[str, _OutputUpload] = {}
        self._unclaimed: dict[tuple[int, str], float] = {}
        """When each kept output was last asked for, by user and folder name."""
        self._listed_revision = 0
        self._handlers = HandlerTable[PeerReply](
            StagerRequest,
            {
                messages.CheckAccess: self._on_check_request,
                FetchFile: self._on_fetch_request,
                UploadOutput: self._on_upload_request,
            },
        )

    def recover(self, copies: Iterable[CachedFile], folders: Iterable[tuple[int, str]]) -> None:
        for copy in copies:
            self.cache.used_bytes += copy.length
            self.cache.add(copy, self._clock.now)
        self.cache.make_room(0, (), may_evict_wanted=True)  # The cache may have been shrunk.
        self._unclaimed = dict.fromkeys(folders, self._clock.now)

    def tick(self) -> None:
        cache = self.cache
        cache.expire(self._clock.now - self._member.policy.jobs.cache_lifetime, self.fetcher.wanted)
        self.fetcher.tick()
        self._outages.expire()
        if self._listed_revision != cache.revision:
            self._listed_revision = cache.revision
            blocks = (LocalBlock(c.path, c.offset, c.length, CACHED) for c in cache.files.values())
            self._outbox.emit(InventoryChanged(cached=tuple(blocks)))
        for (uid, name), since in list(self._unclaimed.items()):
            if self._clock.now - since > UNCLAIMED_TIMEOUT_S:
                del self._unclaimed[uid, name]
                if upload := self._uploads.pop(name, None):
                    self.throttle.abandon(upload.transfer)
                self._rpc.submit(CleanTaskFolder(uid, name, remove_output=True))

    def on_orders(self, create: CreateLease, orders: Iterable[TaskOrder]) -> None:
        """Takes all of a lease's open orders. They are repeated, so a restarted agent sees them."""
        lease = create.lease
        earlier, current = self._folders.pop(lease.id, {}), {}
        for order in orders:
            if staging := order.staging:
                if (folder := earlier.pop(order.attempt, None)) is None:
                    name = _folder_name(job=lease.owner, attempt=order.attempt)
                    key = staging.input and messages.cache_key(staging.input, create.user.uid)
                    folder = _TaskFolder(name, create.user.uid, staging.has_output, key)
                    self._unclaimed.pop((folder.uid, name), None)
                    self._rpc.start(self._stage(create, order.attempt, staging, folder))
                elif folder.result:
                    self._outbox.emit(PassStagingResult(lease.id, order.attempt, folder.result))
                current[order.attempt] = folder
        if current:
            self._folders[lease.id] = current
        for folder in earlier.values():
            self._clean_up(folder)

    def on_wanted_files(self, message: messages.WantedFiles) -> None:
        folders = (each for lease in self._folders.values() for each in lease.values())
        awaited = {each.key for each in folders if each.key and not each.result}
        self.fetcher.on_wanted_files(message, awaited)

    def answer(self, request: StagerRequest) -> Coroutine[PeerReply]:
        credentials = request.credentials
        if denial := self._permissions.denial(credentials.user, credentials.service_class):
            return ErrorReply(denial)
        return (yield from self._handlers.dispatch(request))

    def _on_check_request(self, request: messages.CheckAccess) -> Coroutine[PeerReply]:
        checked = yield from self._checker.check_at_home(request.credentials, request.input)
        if isinstance(checked, IoFailure):
            return ErrorReply(checked.text)
        return messages.AccessGranted(
            checked.length, checked.fingerprint, checked.shift, checked.scan
        )

    def _stage(
        self, create: CreateLease, attempt: int, staging: StagingRequest, folder: _TaskFolder
    ) -> Coroutine[None]:
        credentials = Credentials(create.user, create.lease.service_class, staging.access)
        outcome = yield from self._prepare(credentials, staging.input, folder)
        if folder.is_over:
            self._clean_up(folder)
            return
        if isinstance(outcome, IoFailure):
            about = f"its input {staging.input.redacted[-200:]}: " if staging.input else ""
            folder.result = StagingResult({}, about + outcome.text[:280], outcome.is_node_fault)
        else:
            folder.result = StagingResult(_variables(staging, outcome, folder.copy))
        self._outbox.emit(PassStagingResult(create.lease.id, attempt, folder.result))

    def _prepare(
        self, credentials: Credentials, file: TaskInput | None, folder: _TaskFolder
    ) -> Coroutine[TaskPaths | IoFailure]:
        for _ in range(_CORRUPTIONS_MAX + 1):
            obtained = None
            if file:
                obtained = yield from self.fetcher.obtain(credentials, file, folder.is_awaited)
            if isinstance(obtained, IoFailure):
                return obtained
            origin = obtained.origin if isinstance(obtained, CheckedInput) else None
            in_place = origin.source if origin else ""
            if in_place and not folder.has_output:
                return TaskPaths(in_place, "")
            if isinstance(obtained, CachedFile):
                self.cache.pin(obtained)
                folder.copy = obtained
            name = _file_name(file) if file else ""
            paths: TaskPaths | IoFailure = yield io_requests.CreateTaskFolder(
                credentials, folder.name, folder.copy, name, folder.has_output
            )
            if isinstance(paths, TaskPaths):
                return TaskPaths(in_place or paths.input, paths.output)
            if paths.is_permanent or paths.is_node_fault or not isinstance(obtained, CachedFile):
                break
            self._discard(obtained)
            self._unpin(folder)
        assert isinstance(paths, IoFailure)
        return paths

    def _clean_up(self, folder: _TaskFolder) -> None:
        if folder.result or folder.is_over:  # Otherwise `_stage` is running, and calls this.
            self._unpin(folder)
            self._rpc.submit(CleanTaskFolder(folder.uid, folder.name, remove_output=False))
            if folder.has_output:
                self._unclaimed[folder.uid, folder.name] = self._clock.now
        folder.is_over = True

    def _unpin(self, folder: _TaskFolder) -> None:
        if folder.copy:
            self.cache.unpin(folder.copy, self._clock.now)
        folder.copy = None

    def _discard(self, copy: CachedFile) -> None:
        self._outbox.log("cached_file_corrupt", warning=True, file=copy.path)
        self.cache.drop(copy)

    def _on_fetch_request(self, request: FetchFile) -> Coroutine[PeerReply]:
        file = request.input
        if request.is_repeat:
            if transfer := self._sending.get(request.token):
                self.throttle.raise_bid(transfer, request.bid)
            return Done()
        if file.is_registered and self._member.name in file.homes:
            checked = yield from self._checker.check_at_home(request.credentials, file)
            if isinstance(checked, IoFailure):
                return ErrorReply(checked.text)
            assert checked.origin
            self._rpc.start(self._send_to_peer(request, checked.origin, checked.length))
            return messages.FileInfo(checked.length, checked.fingerprint)
        copy = self.cache.files.get(messages.cache_key(file, request.credentials.user.uid))
        # Each home fingerprints a registered file differently, so the peer checks this copy later.
        if copy is None or not (file.is_registered or copy.fingerprint == request.fingerprint):
            return ErrorReply("it has no current copy")
        self._rpc.start(self._send_to_peer(request, copy, copy.length))
        return messages.FileInfo(copy.length, copy.fingerprint, copy.checksum)

    def _send_to_peer(
        self, request: FetchFile, origin: io_requests.FromSource | CachedFile, length: int
    ) -> Coroutine[None]:
        transfer = self._sending[request.token] = Transfer(request.bid)
        timeout_s = self._member.policy.jobs.archive_timeout
        if isinstance(origin, CachedFile):
            self.cache.pin(origin)
        send = partial(io_requests.SendToPeer, request.token, origin, length, timeout_s=timeout_s)
        outcome = yield from self.throttle.run(transfer, request.token, send)
        del self._sending[request.token]
        if isinstance(origin, CachedFile):
            if isinstance(outcome, IoFailure) and outcome.is_permanent:
                self._discard(origin)
            self.cache.unpin(origin, self._clock.now)

    def _on_upload_request(self, request: UploadOutput) -> Coroutine[PeerReply]:
        now, name = self._clock.now, _folder_name(request.job, request.attempt)
        self._unclaimed[request.credentials.user.uid, name] = now
        waited_s = now - upload.began_at if (upload := self._uploads.get(name)) else 0
        bid = URGENT if request.is_urgent else write_back_bid(waited_s)
        if upload is None:
            upload = self._uploads[name] = _OutputUpload(Transfer(bid), now)
            self._rpc.start(self._upload(request, name, upload))
        self.throttle.raise_bid(upload.transfer, bid)
        if upload.reply is None:
            yield Wait(0.5, upload.done)
        return upload.reply or RetryLater()

    def _upload(self, request: UploadOutput, name: str, upload: _OutputUpload) -> Coroutine[None]:
        credentials, target, transfer = request.credentials, request.target, upload.transfer
        timeout_s = self._member.policy.jobs.archive_timeout
        backoff = StorageBackoff(self._outages, credentials.user.uid, TaskInput(target))
        while True:
            token = new_id(self._rng, 16)
            write = partial(Upload, token, credentials, name, target, timeout_s=timeout_s)
            outcome = yield from self.throttle.run(transfer, token, write)
            if not isinstance(outcome, IoFailure):
                backoff.on_answer()
                break
            if transfer.is_abandoned or not (yield from backoff.pause(outcome)):
                break
        self._rpc.submit(CleanTaskFolder(credentials.user.uid, name, remove_output=True))
        upload.reply = ErrorReply(outcome.text) if isinstance(outcome, IoFailure) else Done()
        self._outbox.defer(upload.done.fire)


def _folder_name(job: str, attempt: int) -> str:
    return f"{job}-{attempt}"


def _file_name(file: TaskInput) -> str:
    """Keeps the source's name, because programs tell a file's type by its name."""
    path = file.redacted
    if path.startswith("http"):
        path = unquote(path).replace("\0", "")
    name = path.rstrip("/").rpartition("/")[2].encode()[-200:].decode(errors="ignore")
    return name if name.strip(".") else "input"


def _variables(
    staging: StagingRequest, paths: TaskPaths, copy: CachedFile | None
) -> dict[str, str]:
    variables = {"RACKBANK_OUTPUT": paths.output} if staging.has_output else {}
    if file := staging.input:
        variables |= {"RACKBANK_INPUT": paths.input, "RACKBANK_SOURCE": file.source}
        variables["RACKBANK_OFFSET"] = str(copy.offset if copy else file.offset or 0)
    return variables
