"""What a local user asks about VMs. Orders for a live one go to its keeper."""

import random
from dataclasses import replace

from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, RackbankError, quoted
from rackbank.common.rpc import Coroutine, raise_if_error
from rackbank.hierarchy.wire.requests import Done
from rackbank.scheduling import DRAIN_FAILED_PREFIX, local_requests
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.leases.messages import User
from rackbank.scheduling.rpc import Call, Wait, call_root, new_id
from rackbank.scheduling.vms import messages, records
from rackbank.scheduling.vms.handover import HandoverCoordinator, admit_vm, in_doubt_message
from rackbank.scheduling.vms.instances import VmInstances
from rackbank.scheduling.vms.messages import VmAction, VmRecord, VmResult
from rackbank.scheduling.vms.primary import require_owner
from rackbank.scheduling.vms.records import inactive_record

ROUNDS_MAX = 6
_BURYING_BEATS = 20
_TERMS_OUTBID = 1000


class VmFrontend:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        permissions: AccessControl,
        rng: random.Random,
        instances: VmInstances,
        mover: HandoverCoordinator,
    ) -> None:
        self._clock, self._outbox, self._member = clock, outbox, member
        self._permissions, self._rng, self._instances = permissions, rng, instances
        self._mover = mover
        self._records = instances.records

    def create(self, user: User, create: local_requests.CreateVm) -> Coroutine[Json]:
        clock, member, design = self._clock, self._member, create.spec
        vm_id = new_id(self._rng, 10)
        self._permissions.check(user, design.service_class)
        need = yield from admit_vm(clock, member, user, design, create.action)
        enrolled = yield from call_root(
            clock, member, messages.RegisterVm(vm_id, design.name, user), messages.VmRegistered
        )
        vm = VmRecord(vm_id, design, user, clock.wall_s, enrolled.replicas, member.name)
        with self._instances.working_on(vm_id):
            self._records.update(vm)
            try:
                vm = yield from self._mover.move(vm, "create", create.action, need)
            except RackbankError:
                if (vm := self._records.by_id[vm_id]).state == "starting" and not vm.heir:
                    self._records.update(inactive_record(clock, member, vm, "destroyed"))
                raise
        return self._done(user, VmResult(vm))

    def page(self, user: User, request: local_requests.ListVms) -> Coroutine[Json]:
        found = yield from call_root(
            self._clock, self._member, messages.FindVms(None, request.after), messages.VmsFound
        )
        listed = [describe_vm(vm, user, found.addresses) for vm in found.vms]
        return {"vms": listed, "more": found.has_more}

    def console(self, user: User, request: local_requests.ReadConsole) -> Coroutine[Json]:
        vm, addresses = yield from self._find(user, request.name)
        # Its folder may be shared, and so be here too.
        address = addresses.get(vm.node, self._member.address)
        raise_if_error(
            reply := (yield Call(address, messages.ReadConsoleLog(vm, request.cursor), 5.0))
        )
        if not isinstance(reply, messages.ConsoleChunk):
            raise Failure(f"{vm.node} doesn't answer; see `rackbank status`")
        page: Json = {"data": reply.data, "cursor": reply.cursor, "more": reply.has_more}
        return page | {"is_live": not vm.is_inactive}

    def operate(self, user: User, request: local_requests.OperateVm) -> Coroutine[Json]:
        order, name = request.action, request.name
        if order.verb == "start" and order.force and not self._permissions.is_operator(user):
            raise Failure("only root may force a VM to start, as it may still be running")
        for _ in range(ROUNDS_MAX):
            vm, addresses = yield from self._find(user, name)
            if vm.is_inactive:
                outcome = yield from self._at_rest(vm, order, addresses)
            elif vm.primary in addresses:
                outcome = yield from self._ask_keeper(user, vm, order, addresses)
            elif order.force and order.verb in ("start", "destroy"):
                outcome = yield from self._take_over(vm, order, addresses)
            else:
                raise Failure(_unreachable(vm))
            if outcome:
                return self._done(user, outcome, is_call=order.verb == "call")
            name = vm.id
            yield Wait(0.25)  # The root's record is about to be replaced.
        raise Failure(f"{request.name} keeps changing hands; try again")

    def _find(self, user: User, name: str) -> Coroutine[tuple[VmRecord, dict[str, str]]]:
        found = yield from call_root(
            self._clock, self._member, messages.FindVms(name), messages.VmsFound
        )
        if not found.vms:
            raise BadInput(f"there is no VM {quoted(name)}; see `rackbank vm list`")
        if found.vms[1:]:  # Each side of a partition made one.
            ids = ", ".join(vm.id for vm in found.vms)
            raise BadInput(f"several VMs are called {quoted(name)}; name one by its id: {ids}")
        require_owner(found.vms[0], user.uid)
        return found.vms[0], found.addresses

    def _done(self, user: User, outcome: VmResult, *, is_call: bool = False) -> Json:
        self._outbox.send_to_root(messages.VmChanged(outcome.vm))
        if is_call:
            return {"reply": outcome.text}
        return describe_vm(outcome.vm, user) | {"warnings": [outcome.text] if outcome.text else []}

    def _ask_keeper(
        self, user: User, vm: VmRecord, order: VmAction, addresses: dict[str, str]
    ) -> Coroutine[VmResult | None]:
        if order.verb == "start" and vm.heir and vm.heir.node in addresses:
            raise Failure(f"{vm.name} is on its way to {vm.heir.node}; see `rackbank vm list`")
        obey = messages.VmCommand(new_id(self._rng, 16), False, vm.id, user.uid, order)
        raise_if_error(reply := (yield Call(addresses[vm.primary], obey, until_done=True)))
        if reply is None:
            raise Failure(f"{vm.primary} stopped answering; see `rackbank vm list` for the outcome")
        if not isinstance(reply, VmResult):
            return None
        if order.verb == "start" and not reply.vm.is_live:  # Its own instance had gone too.
            self._outbox.send_to_root(messages.VmChanged(reply.vm))
            return None
        return reply

    def _at_rest(
        self, vm: VmRecord, order: VmAction, addresses: dict[str, str]
    ) -> Coroutine[VmResult | None]:
        if (order.verb, vm.state) in (("suspend", "suspended"), ("shutdown", "stopped")):
            return VmResult(vm)
        verb = {"suspended": "resume", "stopped": "start"}.get(vm.state)
        is_dropping_memory = order.force and order.verb in ("start", "shutdown") and verb
        if not (order.verb in (verb, "destroy") or is_dropping_memory):
            hint = f"; use `rackbank vm {verb}`" if verb else "; wait until it runs"
            raise Failure(f"{vm.name} is {vm.state}{hint}")
        return (yield from self._take_over(vm, order, addresses))

    def _take_over(
        self, vm: VmRecord, order: VmAction, addresses: dict[str, str]
    ) -> Coroutine[VmResult | None]:
        known = vm
        if vm.id in self._instances.busy and order.verb != "destroy":
            raise Failure(f"{vm.name} is starting; wait until it runs")
        with self._instances.working_on(vm.id):
            try:
                vm = yield from records.win_term(vm)
            except Failure:
                if not (order.verb == "destroy" and order.force):
                    raise
                # Its holders may be gone for good, and ending it can't make it run twice.
                tombstone = inactive_record(
                    self._clock, self._member, vm, "destroyed", term=vm.term + _TERMS_OUTBID
                )
                self._records.update(tombstone)
                return VmResult(tombstone, (yield from self._bury(tombstone, addresses)))
            if (vm.state, vm.primary, vm.heir) != (known.state, known.primary, known.heir):
                return None
            if order.verb in ("destroy", "shutdown"):
                return (yield from self._lay_to_rest(vm, order, addresses))
            if not order.places and vm.node in addresses:
                order = replace(order, places=(vm.node,))
            if order.verb == "resume":
                vm = replace(vm, image=order.file or vm.image)
                return VmResult((yield from self._mover.move(vm, "resume", order)))
            vm = inactive_record(self._clock, self._member, vm, "stopped")
            return VmResult((yield from self._mover.move(vm, "boot", order)))

    def _lay_to_rest(
        self, vm: VmRecord, order: VmAction, addresses: dict[str, str]
    ) -> Coroutine[VmResult]:
        last = inactive_record(
            self._clock, self._member, vm, "destroyed" if order.verb == "destroy" else "stopped"
        )
        if not (yield from records.replicate(last)):
            raise records.no_quorum_error(last)
        self._records.update(last)
        return VmResult(last, (yield from self._bury(last, addresses)))

    def _bury(self, vm: VmRecord, addresses: dict[str, str]) -> Coroutine[str]:
        """Returns a warning, if there is cause."""
        if not vm.node:
            return ""
        left = vm.folder if vm.state == "destroyed" else vm.image
        if vm.node not in addresses:
            return f"{vm.node} doesn't answer, so {left} stays until it is back, or is removed"
        reply = yield Call(addresses[vm.node], messages.DeleteVmFiles(vm), _BURYING_BEATS)
        cause = getattr(reply, "text", f"{vm.node} stopped answering")
        return "" if reply == Done() else f"{left} may be left: {cause}"


def _unreachable(vm: VmRecord) -> str:
    return (
        f"{vm.name} may be running on {vm.primary}, which doesn't answer; if that is gone for good, "
        "use `rackbank vm destroy --force`, or have the operator run `rackbank vm start --force`"
    )


def describe_vm(vm: VmRecord, user: User, addresses: dict[str, str] | None = None) -> Json:
    """Paths are shown only to its owner and to root."""
    design, state, reason = vm.spec, vm.task or vm.state, vm.reason
    if vm.heir:
        state = "migrating" if vm.is_live else "starting"
    if addresses is not None and not vm.is_inactive:
        if vm.primary not in addresses:
            state, reason = "unreachable", f"{vm.primary} doesn't answer"
        elif vm.heir and vm.heir.node not in addresses:
            reason = in_doubt_message(vm)
    is_own = user.uid in (0, vm.user.uid)
    if reason == vm.reason and not is_own:  # It may name paths too.
        reason = (
            f"{DRAIN_FAILED_PREFIX}it couldn't be moved"
            if reason.startswith(DRAIN_FAILED_PREFIX)
            else ""
        )
    file = vm.image if vm.state == "suspended" else None
    paths = {"disk": design.disk, "folder": vm.folder, "file": file}
    return {
        "name": vm.name,
        "node": vm.node or None,
        "state": state,
        "pid": vm.pid or None,
        "id": vm.id,
        "user": vm.user.name or str(vm.user.uid),
        "class": design.service_class,
        "cores": design.cores,
        "memory": design.memory,
        "ports": [{"node": outer, "guest": inner} for outer, inner in vm.ports],
        "accelerator": vm.traits.get("accelerator"),
        "holders": list(vm.holders),
        "created_at": vm.created_at,
        "reason": reason,
        **(paths if is_own else dict.fromkeys(paths)),
    }
