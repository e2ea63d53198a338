"""Work that outlasts a question's patience. The asker repeats the question until it is done.

Routes each message, question and request about VMs to the part that does the work.
"""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar, assert_never

from rackbank.common.aliases import Json
from rackbank.common.errors import RackbankError
from rackbank.common.rpc import Coroutine, Problem, Signal, error_reply
from rackbank.hierarchy.wire.local import LocalReply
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
from rackbank.scheduling.vms.primary import VmPrimary

REPLY_KEPT_HEARTBEATS = 60

Reply = TypeVar("Reply")


@dataclass(slots=True)
class _Operation(Generic[Reply]):
    reply: Reply | Problem | None = None
    done: Signal = field(default_factory=Signal)


class OperationTable(Generic[Reply]):
    def __init__(self, outbox: SchedulerOutbox, member: MemberView, rpc: SchedulerRpc) -> None:
        self._outbox, self._member, self._rpc = outbox, member, rpc
        self._known: dict[str, _Operation[Reply]] = {}

    def poll(
        self, question: messages.LongRunningOperation, begin: Callable[[], Coroutine[Reply]]
    ) -> Coroutine[Reply | Problem | RetryLater]:
        if (work := self._known.get(question.token)) is None:
            if question.is_repeat:
                name = self._member.name
                return Problem(f"{name}'s agent restarted meanwhile; see `rackbank vm list`")
            work = self._known[question.token] = _Operation()
            self._rpc.start(self._carry_out(question.token, work, begin()))
            if isinstance(
                question, messages.VmCommand
            ):  # So that after a restart it isn't done again.
                return RetryLater() if work.reply is None else work.reply
        if work.reply is None:
            yield Wait(1.0, work.done)
        return RetryLater() if work.reply is None else work.reply

    def _carry_out(
        self, token: str, work: _Operation[Reply], coroutine: Coroutine[Reply]
    ) -> Coroutine[None]:
        try:
            work.reply = yield from coroutine
        except RackbankError as error:
            work.reply = error_reply(error)
        self._outbox.defer(work.done.fire)
        yield Wait(REPLY_KEPT_HEARTBEATS)
        del self._known[token]


class VmServer:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        permissions: AccessControl,
        rng: random.Random,
        rpc: SchedulerRpc,
        ledger: LeaseTable,
        sync: SyncSender,
    ) -> None:
        self._member = member
        self.instances = instances = VmInstances(clock, outbox, member, rng, rpc, ledger, sync)
        self.records, mover = (
            instances.records,
            HandoverCoordinator(clock, outbox, member, rng, rpc, instances),
        )
        self.pending_leases = mover.pending_leases.by_owner
        self._keeper = VmPrimary(clock, outbox, member, rng, rpc, instances, mover)
        self._local = VmFrontend(clock, outbox, member, permissions, rng, instances, mover)
        self._for_members = OperationTable[links.PeerReply](outbox, member, rpc)
        self._for_users = OperationTable[Json](outbox, member, rpc)

    def recover(self, kept: Iterable[messages.StoredVm]) -> None:
        self.records.recover(kept)
        self.instances.recover()

    def tick(self) -> None:
        self.instances.tick()
        self._keeper.tick()

    def on_message(self, message: links.ToVmServer) -> None:
        match message:
            case messages.UpdateVmRecord():
                self.records.update(message.vm)
            case messages.DropVmRecord():
                if message.id not in self.instances.busy:
                    self.records.drop(message)
            case messages.ChangeReplicas():
                self._keeper.on_change_replicas(message)
            case _:
                assert_never(message)

    def answer(self, question: links.VmServerRequest) -> Coroutine[links.PeerReply]:
        attend, instances = self._for_members.poll, self.instances
        match question:
            case messages.RequestPromise():
                return (yield from self.records.promise(question))
            case messages.AcceptVmRecord():
                return (yield from self.records.accept(question.vm))
            case messages.VmCommand():
                return (yield from attend(question, partial(self._keeper.execute, question)))
            case messages.PrepareInstance():
                return (yield from attend(question, partial(instances.prepare, question)))
            case messages.ReceiveMigration():
                return (yield from attend(question, partial(instances.receive_migration, question)))
            case messages.CommitHandover() if question.lease.node != self._member.name:
                return NotFound()  # This member has taken over the heir's address.
            case messages.CommitHandover():  # Whichever comes first for a lease decides.
                once = messages.LongRunningOperation(question.lease.id, False)
                return (yield from attend(once, partial(instances.commit_handover, question)))
            case messages.DeleteVmFiles():
                self.records.update(question.vm)
                fault = yield from instances.delete_files(question.vm)
                return Problem(fault.text) if fault else Done()
            case messages.ReadConsoleLog():
                found: messages.ConsoleChunk | IoFailure = yield io_requests.ReadConsoleFile(
                    question.vm, question.cursor
                )
                return Problem(found.text) if isinstance(found, IoFailure) else found
            case _:
                assert_never(question)

    def serve(
        self, user: User, request: local_requests.VmRequest
    ) -> Coroutine[LocalReply | Problem]:
        match request:
            case local_requests.ListVms():
                return LocalReply((yield from self._local.page(user, request)))
            case local_requests.ReadConsole():
                return LocalReply((yield from self._local.console(user, request)))
            case local_requests.CreateVm():
                work = partial(self._local.create, user, request)
            case local_requests.OperateVm():
                work = partial(self._local.operate, user, request)
            case _:
                assert_never(request)
        own = messages.LongRunningOperation(f"{user.uid}-{request.token}", request.is_repeat)
        reply = yield from self._for_users.poll(own, work)
        if isinstance(reply, RetryLater):
            return LocalReply({"pending_at": self._member.name})
        return reply if isinstance(reply, Problem) else LocalReply(reply)
