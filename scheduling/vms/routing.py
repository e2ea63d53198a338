"""Routes each message, question and request about VMs to the part that does the work."""

import random
from collections.abc import Iterable
from functools import partial
from typing import assert_never

from rackbank.common.aliases import Json
from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.wire.local import Result
from rackbank.hierarchy.wire.requests import Done, Problem
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.directory_sync import SyncSender
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.errands import SchedulerRpc
from rackbank.scheduling.local.vms import LocalVms
from rackbank.scheduling.node.ledger import Ledger
from rackbank.scheduling.staging.chores import Fault
from rackbank.scheduling.vms import chores
from rackbank.scheduling.vms.instances import Instances
from rackbank.scheduling.vms.keeper import Keeper
from rackbank.scheduling.vms.lasting import LastingWork
from rackbank.scheduling.vms.moving import Mover
from rackbank.scheduling.wire import links, local, vms
from rackbank.scheduling.wire.jobs import Missing, NotNow
from rackbank.scheduling.wire.leases import User


class VmRouter:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        permissions: AccessControl,
        rng: random.Random,
        rpc: SchedulerRpc,
        ledger: Ledger,
        sync: SyncSender,
    ) -> None:
        self._member = member
        self.instances = instances = Instances(clock, outbox, member, rng, rpc, ledger, sync)
        self.records, mover = instances.records, Mover(clock, outbox, member, rng, rpc, instances)
        self.seekers = mover.seekers.by_owner
        self._keeper = Keeper(clock, outbox, member, rng, rpc, instances, mover)
        self._local = LocalVms(clock, outbox, member, permissions, rng, instances, mover)
        self._for_members = LastingWork[links.Reply](outbox, member, rpc)
        self._for_users = LastingWork[Json](outbox, member, rpc)

    def recover(self, kept: Iterable[vms.Papers]) -> None:
        self.records.recover(kept)
        self.instances.recover()

    def tick(self) -> None:
        self.instances.tick()
        self._keeper.tick()

    def on_message(self, message: links.ToVmRouter) -> None:
        match message:
            case vms.Update():
                self.records.note(message.vm)
            case vms.Forget():
                if message.id not in self.instances.busy:
                    self.records.forget(message)
            case vms.Rehold():
                self._keeper.on_rehold(message)
            case _:
                assert_never(message)

    def answer(self, question: links.AskedOfVmRouter) -> Coroutine[links.Reply]:
        attend, instances = self._for_members.attend, self.instances
        match question:
            case vms.Promise():
                return (yield from self.records.promise(question))
            case vms.Accept():
                return (yield from self.records.accept(question.vm))
            case vms.Obey():
                return (yield from attend(question, partial(self._keeper.obey, question)))
            case vms.Prepare():
                return (yield from attend(question, partial(instances.prepare, question)))
            case vms.Load():
                return (yield from attend(question, partial(instances.load, question)))
            case vms.Bequeath() if question.lease.node != self._member.name:
                return Missing()  # This member has taken over the heir's address.
            case vms.Bequeath():  # Whichever comes first for a lease decides.
                once = vms.Lasting(question.lease.id, False)
                return (yield from attend(once, partial(instances.inherit, question)))
            case vms.Bury():
                self.records.note(question.vm)
                fault = yield from instances.bury(question.vm)
                return Problem(fault.text) if fault else Done()
            case vms.Peek():
                found: vms.Excerpt | Fault = yield chores.ReadConsole(question.vm, question.cursor)
                return Problem(found.text) if isinstance(found, Fault) else found
            case _:
                assert_never(question)

    def serve(self, user: User, request: local.VmRequest) -> Coroutine[Result | Problem]:
        match request:
            case local.ListVms():
                return Result((yield from self._local.page(user, request)))
            case local.ReadConsole():
                return Result((yield from self._local.console(user, request)))
            case local.CreateVm():
                work = partial(self._local.create, user, request)
            case local.OperateVm():
                work = partial(self._local.operate, user, request)
            case _:
                assert_never(request)
        own = vms.Lasting(f"{user.uid}-{request.token}", request.is_repeat)
        reply = yield from self._for_users.attend(own, work)
        if isinstance(reply, NotNow):
            return Result({"pending_at": self._member.name})
        return reply if isinstance(reply, Problem) else Result(reply)
