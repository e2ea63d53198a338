"""The entry point for everything about VMs on one member."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rackbank.common.aliases import Json
from rackbank.common.errors import RackbankError
from rackbank.common.rpc import Coroutine, ErrorReply, HandlerTable, Signal, error_reply
from rackbank.hierarchy.wire.requests import Done
from rackbank.scheduling import links, local_requests
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.directory_sync import SyncSender
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.jobs.messages import NotFound, RetryLater
from rackbank.scheduling.leases.messages import User
from rackbank.scheduling.leases.table import LeaseTable
from rackbank.scheduling.rpc import SchedulerRpc, Wait
from rackbank.scheduling.staging.io_requests import IoFailure
from rackbank.scheduling.vms import io_requests, messages
from rackbank.scheduling.vms.frontend import VmFrontend
from rackbank.scheduling.vms.handover import HandoverCoordinator
from rackbank.scheduling.vms.instances import VmInstances
from rackbank.scheduling.vms.messages import LongRunningOperation
from rackbank.scheduling.vms.primary import VmPrimary
from rackbank.scheduling.vms.records import VmRecordStore

REPLY_KEPT_HEARTBEATS = 60


@dataclass(slots=True)
class _Operation:
    """A long operation's reply, once it has one."""

    reply: object = None
    done: Signal = field(default_factory=Signal)


@dataclass(eq=False)
class OperationTable:
    """Runs each `LongRunningOperation` once, however often the caller repeats the request."""

    _outbox: SchedulerOutbox
    _member: MemberView
    _rpc: SchedulerRpc
    _by_token: dict[str, _Operation] = field(default_factory=dict)

    def poll(self, request: LongRunningOperation, work: Coroutine[object]) -> Coroutine[Any]:
        """Starts `work` if the token is new. Returns its reply, an error, or `RetryLater`."""
        if (operation := self._by_token.get(request.token)) is None:
            if request.is_repeat:
                name = self._member.name
                return ErrorReply(f"{name}'s agent restarted meanwhile; see `rackbank vm list`")
            operation = self._by_token[request.token] = _Operation()
            self._rpc.start(self._run(request.token, operation, work))
            # Reply at once, so that a command is marked as a repeat before any restart.
            if isinstance(request, messages.VmCommand):
                return operation.reply or RetryLater()
        if operation.reply is None:
            yield Wait(1.0, operation.done)
        return operation.reply or RetryLater()

    def _run(self, token: str, operation: _Operation, work: Coroutine[object]) -> Coroutine[None]:
        try:
            operation.reply = yield from work
        except RackbankError as error:
            operation.reply = error_reply(error)
        self._outbox.defer(operation.done.fire)
        yield Wait(REPLY_KEPT_HEARTBEATS)
        del self._by_token[token]


class VmServer:
    """Builds a member's VM parts, and routes messages and requests to them."""

    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        permissions: AccessControl,
        rng: random.Random,
        rpc: SchedulerRpc,
        lease_table: LeaseTable,
        sync: SyncSender,
    ) -> None:
        self._member = member
        self.records = records = VmRecordStore(clock, outbox, member, rng, rpc, sync)
        self.instances = instances = VmInstances(clock, outbox, member, rpc, lease_table, records)
        handover = HandoverCoordinator(clock, outbox, member, rng, rpc, instances, records)
        self.pending_leases = handover.pending_leases
        self._primary = VmPrimary(clock, outbox, member, rng, rpc, instances, records, handover)
        frontend = VmFrontend(clock, outbox, member, permissions, rng, instances, records, handover)
        self._for_users = OperationTable(outbox, member, rpc)
        self._poll = poll = OperationTable(outbox, member, rpc).poll
        self.answer = HandlerTable[links.PeerReply](
            links.VmServerRequest,
            {
                messages.RequestPromise: records.promise,
                messages.AcceptVmRecord: lambda request: records.accept(request.vm),
                messages.VmCommand: lambda each: poll(each, self._primary.execute(each)),
                messages.PrepareInstance: lambda each: poll(each, instances.prepare(each)),
                messages.ReceiveMigration: lambda each: poll(each, instances.receive(each)),
                messages.CommitHandover: self._commit_handover,
                messages.DeleteVmFiles: self._delete_files,
                messages.ReadConsoleLog: self._read_console,
            },
        ).dispatch
        self._user_handlers = HandlerTable[Json | ErrorReply](
            local_requests.VmRequest,
            {
                local_requests.ListVms: frontend.page,
                local_requests.ReadConsole: frontend.console,
                local_requests.CreateVm: partial(self._poll_for_user, frontend.create),
                local_requests.OperateVm: partial(self._poll_for_user, frontend.operate),
            },
        )

    def recover(self, stored: Iterable[messages.StoredVm]) -> None:
        self.records.recover(stored)
        self.instances.recover()

    def tick(self) -> None:
        self.instances.tick()
        self._primary.tick()

    def on_message(self, message: links.ToVmServer) -> None:
        if isinstance(message, messages.UpdateVmRecord):
            self.records.update(message.vm)
        elif isinstance(message, messages.ChangeReplicas):
            self._primary.on_change_replicas(message)
        elif message.id not in self.instances.busy:
            self.records.drop(message)

    def serve(self, user: User, request: local_requests.VmRequest) -> Coroutine[Json | ErrorReply]:
        return self._user_handlers.dispatch(request, user)

    def _commit_handover(self, request: messages.CommitHandover) -> Coroutine[Any]:
        if request.lease.node != self._member.name:
            return NotFound()  # This member has taken over the target's address.
        # The lease is the token, so whichever comes first decides: the commit or the abort.
        once = LongRunningOperation(request.lease.id, False)
        return (yield from self._poll(once, self.instances.commit_handover(request)))

    def _delete_files(self, request: messages.DeleteVmFiles) -> Coroutine[links.PeerReply]:
        self.records.update(request.vm)
        fault = yield from self.instances.delete_files(request.vm)
        return ErrorReply(fault.text) if fault else Done()

    def _read_console(self, request: messages.ReadConsoleLog) -> Coroutine[links.PeerReply]:
        found = yield io_requests.ReadConsoleFile(request.vm, request.cursor)
        return ErrorReply(found.text) if isinstance(found, IoFailure) else found

    def _poll_for_user(
        self, handler: Callable[..., Coroutine[Json]], user: User, request: LongRunningOperation
    ) -> Coroutine[Json | ErrorReply]:
        own = LongRunningOperation(f"{user.uid}-{request.token}", request.is_repeat)
        reply = yield from self._for_users.poll(own, handler(user, request))
        return {"pending_at": self._member.name} if isinstance(reply, RetryLater) else reply
