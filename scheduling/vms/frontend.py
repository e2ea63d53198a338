"""Serves a local user's requests to create, list and operate VMs."""

import random
from dataclasses import dataclass, replace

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
from rackbank.scheduling.vms.handover import HandoverCoordinator, in_doubt_message
from rackbank.scheduling.vms.instances import VmInstances
from rackbank.scheduling.vms.messages import FindVms, VmAction, VmRecord, VmResult, VmsFound
from rackbank.scheduling.vms.primary import require_owner

ROUNDS_MAX = 6
_DELETE_HEARTBEATS = 20

_Round = Coroutine[VmResult | None]
"""One try at a user's action. None means that the root's record was outdated, so try again."""
_Addresses = dict[str, str]
"""The addresses of the members that a VM's record names, by name, without any that is silent."""


@dataclass(eq=False)
class VmFrontend:
    """Sends a command for a live VM to its primary, and itself acts on a VM that is inactive."""

    _clock: SchedulerClock
    _outbox: SchedulerOutbox
    _member: MemberView
    _permissions: AccessControl
    _rng: random.Random
    _instances: VmInstances
    _records: records.VmRecordStore
    _handover: HandoverCoordinator

    def create(self, user: User, create: local_requests.CreateVm) -> Coroutine[Json]:
        clock, member, spec = self._clock, self._member, create.spec
        vm_id = new_id(self._rng, 10)
        spec = replace(spec, service_class=self._permissions.check(user, spec.service_class))
        resources = yield from self._handover.admit(user, spec, create.action)
        register = messages.RegisterVm(vm_id, spec.name, user)
        registered = yield from call_root(clock, member, register, messages.VmRegistered)
        vm = VmRecord(vm_id, spec, user, clock.wall_s, registered.replicas, member.name)
        with self._instances.working_on(vm_id):
            self._records.update(vm)
            try:
                vm = yield from self._handover.move(vm, "create", create.action, resources)
            except RackbankError:
                if (vm := self._records.by_id[vm_id]).state == "starting" and not vm.target:
                    self._records.update(self._records.next_inactive(vm, "destroyed"))
                raise
        return self._report(user, VmResult(vm))

    def page(self, user: User, request: local_requests.ListVms) -> Coroutine[Json]:
        find = FindVms(None, request.after)
        found = yield from call_root(self._clock, self._member, find, VmsFound)
        listed = [describe_vm(vm, user, found.addresses) for vm in found.vms]
        return {"vms": listed, "more": found.has_more}

    def console(self, user: User, request: local_requests.ReadConsole) -> Coroutine[Json]:
        vm, addresses = yield from self._find(user, request.name)
        # If the VM's node is silent, its folder may be on a shared file system, and so here too.
        address = addresses.get(vm.node, self._member.address)
        reply = yield Call(address, messages.ReadConsoleLog(vm, request.cursor), 5.0)
        raise_if_error(reply)
        if not isinstance(reply, messages.ConsoleChunk):
            raise Failure(f"{vm.node} doesn't answer; see `rackbank status`")
        page: Json = {"data": reply.data, "cursor": reply.cursor, "more": reply.has_more}
        return page | {"is_live": not vm.is_inactive}

    def operate(self, user: User, request: local_requests.OperateVm) -> Coroutine[Json]:
        action, name = request.action, request.name
        if action.verb == "start" and action.force and not self._permissions.is_operator(user):
            raise Failure("only root may force a VM to start, as it may still be running")
        for _ in range(ROUNDS_MAX):
            vm, addresses = yield from self._find(user, name)
            if vm.is_inactive:
                result = yield from self._operate_inactive(vm, action, addresses)
            elif vm.primary in addresses:
                result = yield from self._forward(user, vm, action, addresses)
            elif action.force and action.verb in ("start", "destroy"):
                result = yield from self._take_over(vm, action, addresses)
            else:
                raise Failure(
                    f"{vm.name} may be running on {vm.primary}, which doesn't answer; if that is "
                    "gone for good, use `rackbank vm destroy --force`, or have the operator run "
                    "`rackbank vm start --force`"
                )
            if result:
                return self._report(user, result, is_call=action.verb == "call")
            name = vm.id
            yield Wait(0.25)  # The root's record is about to be replaced.
        raise Failure(f"{request.name} keeps changing hands; try again")

    def _find(self, user: User, name: str) -> Coroutine[tuple[VmRecord, _Addresses]]:
        found = yield from call_root(self._clock, self._member, FindVms(name), VmsFound)
        if not found.vms:
            raise BadInput(f"there is no VM {quoted(name)}; see `rackbank vm list`")
        if found.vms[1:]:  # Each side of a partition created a VM of this name.
            ids = ", ".join(vm.id for vm in found.vms)
            raise BadInput(f"several VMs are called {quoted(name)}; name one by its id: {ids}")
        require_owner(found.vms[0], user.uid)
        return found.vms[0], found.addresses

    def _report(self, user: User, result: VmResult, *, is_call: bool = False) -> Json:
        self._outbox.send_to_root(messages.VmChanged(result.vm))
        if is_call:
            return {"reply": result.text}
        return describe_vm(result.vm, user) | {"warnings": [result.text] if result.text else []}

    def _forward(self, user: User, vm: VmRecord, action: VmAction, addresses: _Addresses) -> _Round:
        if action.verb == "start" and vm.target and vm.target.node in addresses:
            raise Failure(f"{vm.name} is on its way to {vm.target.node}; see `rackbank vm list`")
        command = messages.VmCommand(new_id(self._rng, 16), False, vm.id, user.uid, action)
        raise_if_error(reply := (yield Call(addresses[vm.primary], command, until_done=True)))
        if reply is None:
            raise Failure(f"{vm.primary} stopped answering; see `rackbank vm list` for the outcome")
        if not isinstance(reply, VmResult):
            return None
        if action.verb == "start" and not reply.vm.is_live:  # The primary's instance had ended too.
            self._outbox.send_to_root(messages.VmChanged(reply.vm))
            return None
        return reply

    def _operate_inactive(self, vm: VmRecord, action: VmAction, addresses: _Addresses) -> _Round:
        if (action.verb, vm.state) in (("suspend", "suspended"), ("shutdown", "stopped")):
            return VmResult(vm)
        verb = {"suspended": "resume", "stopped": "start"}.get(vm.state)
        is_dropping_memory = action.force and action.verb in ("start", "shutdown") and verb
        if not (action.verb in (verb, "destroy") or is_dropping_memory):
            hint = f"; use `rackbank vm {verb}`" if verb else "; wait until it runs"
            raise Failure(f"{vm.name} is {vm.state}{hint}")
        return (yield from self._take_over(vm, action, addresses))

    def _take_over(self, vm: VmRecord, action: VmAction, addresses: _Addresses) -> _Round:
        """Wins a new term for the VM, then starts, resumes, stops or destroys it."""
        known = vm
        if vm.id in self._instances.busy and action.verb != "destroy":
            raise Failure(f"{vm.name} is starting; wait until it runs")
        with self._instances.working_on(vm.id):
            try:
                vm = yield from records.win_term(vm)
            except Failure:
                vm = replace(vm, term=vm.term + records.FORCED_TERM_JUMP)
                # The replicas may be gone for good, and destroying a VM can't make it run twice.
                if action.verb == "destroy" and action.force:
                    vm = self._records.next_inactive(vm, "destroyed")
                    return (yield from self._deactivate(vm, addresses))
                if not (
                    action.verb == "start" and action.force and (yield from self._is_stranded(vm))
                ):
                    raise
                vm = replace(vm, replicas={self._member.name: self._member.address})
            if (vm.state, vm.primary, vm.target) != (known.state, known.primary, known.target):
                return None
            if action.verb in ("destroy", "shutdown"):
                state: messages.VmState = "destroyed" if action.verb == "destroy" else "stopped"
                vm = self._records.next_inactive(vm, state)
                if not (yield from records.replicate(vm)):
                    raise records.no_quorum_error(vm)
                return (yield from self._deactivate(vm, addresses))
            if not action.places and vm.node in addresses:
                action = replace(action, places=(vm.node,))
            if action.verb == "resume":
                vm = replace(vm, image=action.file or vm.image)
                return VmResult((yield from self._handover.move(vm, "resume", action)))
            vm = self._records.next_inactive(vm, "stopped")
            return VmResult((yield from self._handover.move(vm, "boot", action)))

    def _is_stranded(self, vm: VmRecord) -> Coroutine[bool]:
        found = yield from call_root(self._clock, self._member, FindVms(vm.id), VmsFound)
        return vm.id in found.stranded

    def _deactivate(self, vm: VmRecord, addresses: _Addresses) -> Coroutine[VmResult]:
        """Stores a stopped or destroyed record, and has the VM's last node delete its files."""
        self._records.update(vm)
        if not vm.node:
            return VmResult(vm)
        left = vm.folder if vm.state == "destroyed" else vm.image
        if vm.node not in addresses:
            warning = f"{vm.node} doesn't answer, so {left} stays until it is back, or is removed"
            return VmResult(vm, warning)
        reply = yield Call(addresses[vm.node], messages.DeleteVmFiles(vm), _DELETE_HEARTBEATS)
        cause = getattr(reply, "text", f"{vm.node} stopped answering")
        return VmResult(vm, "" if reply == Done() else f"{left} may be left: {cause}")


def describe_vm(vm: VmRecord, user: User, addresses: _Addresses | None = None) -> Json:
    """A VM as `rackbank vm list --json` shows it. Only its owner and root see paths."""
    spec, state, reason = vm.spec, vm.operation or vm.state, vm.reason
    if vm.target:
        state = "migrating" if vm.is_live else "starting"
    if addresses is not None and not vm.is_inactive:
        if vm.primary not in addresses:
            state, reason = "unreachable", f"{vm.primary} doesn't answer"
        elif vm.target and vm.target.node not in addresses:
            reason = in_doubt_message(vm)
    is_own = user.uid in (0, vm.user.uid)
    if reason == vm.reason and not is_own:  # The reason may name paths too.
        is_drain_failure = reason.startswith(DRAIN_FAILED_PREFIX)
        reason = f"{DRAIN_FAILED_PREFIX}it couldn't be moved" if is_drain_failure else ""
    file = vm.image if vm.state == "suspended" else None
    paths = {"disk": spec.disk, "folder": vm.folder, "file": file}
    return {
        "name": vm.name,
        "node": vm.node or None,
        "state": state,
        "pid": vm.pid or None,
        "id": vm.id,
        "user": vm.user.label,
        "class": spec.service_class,
        "cores": spec.cores,
        "memory": spec.memory,
        "ports": [{"node": outer, "guest": inner} for outer, inner in vm.ports],
        "accelerator": vm.traits.get("accelerator"),
        "holders": list(vm.replicas),
        "created_at": vm.created_at,
        "reason": reason,
        **(paths if is_own else dict.fromkeys(paths)),
    }
