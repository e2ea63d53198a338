"""One member's whole part in VMs. It routes each message and question to its piece."""

from collections.abc import Iterable
from functools import partial
from typing import assert_never

from rackbank.hierarchy.wire.local import Result
from rackbank.hierarchy.wire.requests import Done, Problem
from rackbank.scheduling.context import Context
from rackbank.scheduling.desk.vms import Json, VmDesk
from rackbank.scheduling.errands import Errand, Errands
from rackbank.scheduling.node.ledger import Ledger
from rackbank.scheduling.staging.chores import Fault
from rackbank.scheduling.vms import chores
from rackbank.scheduling.vms.garage import Garage
from rackbank.scheduling.vms.keeper import Keeper
from rackbank.scheduling.vms.moving import Mover
from rackbank.scheduling.vms.undertakings import Undertakings
from rackbank.scheduling.wire import links, local, vms
from rackbank.scheduling.wire.jobs import Missing, NotNow
from rackbank.scheduling.wire.leases import User


class Office:
    def __init__(self, context: Context, errands: Errands, ledger: Ledger) -> None:
        self._context = context
        self.garage = garage = Garage(context, errands, ledger)
        self.cabinet, mover = garage.cabinet, Mover(context, errands, garage)
        self.seekers = mover.seekers.by_owner
        self._keeper = Keeper(context, errands, garage, mover)
        self._desk = VmDesk(context, garage, mover)
        self._for_members = Undertakings[links.Reply](context, errands)
        self._for_users = Undertakings[Json](context, errands)

    def recover(self, kept: Iterable[vms.Papers]) -> None:
        self.cabinet.recover(kept)
        self.garage.recover()

    def tick(self) -> None:
        self.garage.tick()
        self._keeper.tick()

    def on_message(self, message: links.ToOffice) -> None:
        match message:
            case vms.Update():
                self.cabinet.note(message.vm)
            case vms.Forget():
                if message.id not in self.garage.busy:
                    self.cabinet.forget(message)
            case vms.Rehold():
                self._keeper.on_rehold(message)
            case _:
                assert_never(message)

    def answer(self, question: links.AskedOfOffice) -> Errand[links.Reply]:
        attend, garage = self._for_members.attend, self.garage
        match question:
            case vms.Promise():
                return (yield from self.cabinet.promise(question))
            case vms.Accept():
                return (yield from self.cabinet.accept(question.vm))
            case vms.Obey():
                return (yield from attend(question, partial(self._keeper.obey, question)))
            case vms.Prepare():
                return (yield from attend(question, partial(garage.prepare, question)))
            case vms.Load():
                return (yield from attend(question, partial(garage.load, question)))
            case vms.Bequeath() if question.lease.node != self._context.name:
                return Missing()  # This member has taken over the heir's address.
            case vms.Bequeath():  # Whichever comes first for a lease decides.
                once = vms.Lasting(question.lease.id, False)
                return (yield from attend(once, partial(garage.inherit, question)))
            case vms.Bury():
                self.cabinet.note(question.vm)
                fault = yield from garage.bury(question.vm)
                return Problem(fault.text) if fault else Done()
            case vms.Peek():
                found: vms.Excerpt | Fault = yield chores.ReadConsole(question.vm, question.cursor)
                return Problem(found.text) if isinstance(found, Fault) else found
            case _:
                assert_never(question)

    def serve(self, user: User, request: local.VmRequest) -> Errand[Result | Problem]:
        desk = self._desk
        match request:
            case local.ListVms():
                return Result((yield from desk.page(user, request)))
            case local.ReadConsole():
                return Result((yield from desk.console(user, request)))
            case local.CreateVm():
                work = partial(desk.create, user, request)
            case local.OperateVm():
                work = partial(desk.operate, user, request)
            case _:
                assert_never(request)
        own = vms.Lasting(f"{user.uid}-{request.token}", request.is_repeat)
        reply = yield from self._for_users.attend(own, work)
        if isinstance(reply, NotNow):
            return Result({"pending_at": self._context.name})
        return reply if isinstance(reply, Problem) else Result(reply)
