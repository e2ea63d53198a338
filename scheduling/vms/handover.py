"""Hands a VM over to a new instance. Creating, starting, resuming and migrating all work this way.

1. A target node grants a lease, and prepares an instance in it, which doesn't run yet.
2. In a migration the guest is sent to the target, which leaves the old instance paused.
3. The primary stores a record that names the target. Except in a migration, so does a quorum.
4. The target stores a record that names its own instance, and lets the instance run.

A failure before step 3 leaves the VM as it was. After step 3 the primary must find out whether the
target has run, and keeps the guest paused for as long as that takes.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from rackbank.common.errors import BadInput, Failure
from rackbank.common.rpc import Coroutine, Signal
from rackbank.hierarchy.wire.requests import Done
from rackbank.policy.access import present_class
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.jobs.messages import AdmissionReply, AdmissionRequest, RetryLater
from rackbank.scheduling.leases import messages as leases
from rackbank.scheduling.leases.messages import AllocateRequest, Lease, ResourceRequest, User
from rackbank.scheduling.resources import Resources, format_bytes
from rackbank.scheduling.rpc import TIMEOUTS_MAX, Call, SchedulerRpc, Wait, call_root, new_id
from rackbank.scheduling.staging.io_requests import IoFailure
from rackbank.scheduling.vms import io_requests, messages
from rackbank.scheduling.vms.instances import VmInstances
from rackbank.scheduling.vms.messages import InstanceFailed, LaunchMode, VmAction, VmRecord, VmSpec
from rackbank.scheduling.vms.records import VmRecordStore, no_quorum_error, read_latest, replicate

MONITOR_BYTES, BYTES_PER_CORE = 252 << 20, 4 << 20
"""QEMU's memory, on top of the guest's memory and a 256th of that for page tables."""
UNUSED_S = 30.0
"""A lease that no instance occupies expires after this long."""
_REASON_HEARTBEATS = 1.5
"""The shortest wait for a lease. By then the root has said why the request waits."""
NODES_MAX = 4
"""The most target nodes that one handover tries."""


@dataclass(slots=True)
class PendingLease:
    """The root's latest response to a request for a VM's lease."""

    response: leases.AllocateResponse
    decided: Signal = field(default_factory=Signal)

    def on_response(self, response: leases.AllocateResponse) -> None:
        if not self.response.leases:
            self.response = response
            if response.leases or response.has_no_node:
                self.decided.fire()


@dataclass(eq=False)
class HandoverCoordinator:
    """Runs handovers on the member that is the VM's primary, or has won a term for it."""

    _clock: SchedulerClock
    _outbox: SchedulerOutbox
    _member: MemberView
    _rng: random.Random
    _rpc: SchedulerRpc
    _instances: VmInstances
    _records: VmRecordStore
    pending_leases: dict[str, PendingLease] = field(default_factory=dict)

    def admit(self, user: User, spec: VmSpec, action: VmAction) -> Coroutine[ResourceRequest]:
        """Has the root admit the VM's lease, like any other lease."""
        memory = spec.memory * 257 // 256 + MONITOR_BYTES + BYTES_PER_CORE * spec.cores
        size = Resources(spec.millicores, memory >> 20 << 20)
        places, strict = action.places, action.strict
        leaf = present_class(self._member.policy, spec.service_class, user.owner)
        resources = ResourceRequest(leaf, size, places, strict, spec.labels)
        admit = AdmissionRequest(user, resources, 1, default_millicores=1000 * spec.cores)
        try:
            reply = yield from call_root(self._clock, self._member, admit, AdmissionReply)
            return reply.resources
        except BadInput as error:
            if format_bytes(size.memory) not in str(error):
                raise
            extra = format_bytes(size.memory - spec.memory)
            raise BadInput(f"with {extra} of memory for its monitor, {error}") from None

    def move(
        self, vm: VmRecord, mode: LaunchMode, action: VmAction, needs: ResourceRequest | None = None
    ) -> Coroutine[VmRecord]:
        """Finds a target and hands the VM over. Returns the record that the target wrote."""
        deadline = self._clock.now + action.wait_s
        resources = needs or (yield from self.admit(vm.user, vm.spec, action))
        faults: dict[str, str] = {}
        while len(faults) < NODES_MAX:
            avoid = (*faults, vm.node) if mode == "migrate" else tuple(faults)
            with self._lease_owner() as owner:
                request = AllocateRequest(
                    owner, 1, vm.user, resources, 1, UNUSED_S, avoid=avoid, is_vm=True
                )
                try:
                    lease = yield from self._acquire(request, vm, mode, deadline - self._clock.now)
                except Failure:
                    if not faults:
                        raise
                    break
                if mode == "create":
                    self._records.amend(vm.id, node=lease.node)
                    vm = self._still_own(vm)
                reply = yield from self._prepare(vm, lease, mode)
            if reply == Done():
                return (yield from self._hand_over(vm, lease, mode))
            if isinstance(reply, InstanceFailed) and reply.is_permanent:
                raise (BadInput if mode == "create" else Failure)(reply.text)
            self._rpc.submit(_abort_call(vm, lease))
            faults[lease.node] = _failure_text(reply)
            # A silent node may still create the folder or remove it, so no other node is tried.
            is_in_doubt = mode == "create" and not isinstance(reply, InstanceFailed)
            if is_in_doubt or (resources.strict and resources.places == (lease.node,)):
                break
        nodes_by_fault: dict[str, list[str]] = {}
        for node, fault in faults.items():
            nodes_by_fault.setdefault(fault, []).append(node)
        raise Failure("; ".join(f"on {', '.join(n)}: {f}" for f, n in nodes_by_fault.items()))

    def resolve(self, vm: VmRecord, *, is_sure: bool = False) -> Coroutine[None]:
        """Tries once to learn whether the target has run. If it hasn't by now, it never will.

        `is_sure` says that the target was never told to run, so no replica has a later record.
        """
        assert vm.target
        target, replicas = vm.target, vm.replicas
        found = None if is_sure else (yield Call(self._member.root, messages.FindVms(vm.id)))
        if isinstance(found, messages.VmsFound) and found.vms:  # Addresses may have changed.
            target = replace(target, address=found.addresses.get(target.node, target.address))
            replicas = {name: found.vms[0].replicas.get(name, a) for name, a in replicas.items()}
        reply = yield _abort_call(vm, target)
        if isinstance(reply, messages.VmResult):
            self._records.update(reply.vm)
        if not isinstance(reply, InstanceFailed):
            return
        # The target may have passed the VM on long ago and forgotten it, so ask the replicas.
        if newest := vm if is_sure else (yield from read_latest(replace(vm, replicas=replicas))):
            self._records.update(newest)
            yield from self._clear_target(vm, reply)

    @contextmanager
    def _lease_owner(self) -> Iterator[str]:
        """A new owner id. On exit its lease is given back, unless an instance occupies it."""
        owner = f"vm-{new_id(self._rng, 16)}"
        self.pending_leases[owner] = PendingLease(leases.AllocateResponse(owner))
        try:
            yield owner
        finally:
            del self.pending_leases[owner]
            self._outbox.send_to_root(leases.WithdrawRequest(owner, 1))

    def _acquire(
        self, request: AllocateRequest, vm: VmRecord, mode: LaunchMode, wait_s: float
    ) -> Coroutine[Lease]:
        clock, began_at, pending = self._clock, self._clock.now, self.pending_leases[request.owner]
        while not pending.response.leases:
            reason = pending.response.reason or "the root offers it no node"
            has_ended = mode == "migrate" and vm.lease not in self._instances.by_lease
            if has_ended or self._records.by_id.get(vm.id, vm).term > vm.term:
                raise Failure("it ended meanwhile")
            if pending.response.has_no_node:
                raise Failure(reason)
            waited_s = clock.now - began_at
            if waited_s > max(wait_s, _REASON_HEARTBEATS * clock.heartbeat_s):
                advice = "ask for less, or use --wait"
                raise Failure(f"it got no lease in {waited_s:.0f} s: {reason}; {advice}")
            self._outbox.send_to_root(replace(request, age_s=waited_s, repeat=waited_s > 0))
            yield Wait(0.5, pending.decided)
        return pending.response.leases[0]

    def _prepare(self, vm: VmRecord, lease: Lease, mode: LaunchMode) -> Coroutine[object]:
        marker = f"mark-{new_id(self._rng, 16)}" if mode == "migrate" else ""
        if marker and isinstance(fault := (yield io_requests.WriteMarker(vm, marker)), IoFailure):
            raise Failure(f"its folder can't be written: {fault.text}")
        prepare = messages.PrepareInstance(new_id(self._rng, 16), False, vm, lease.id, mode, marker)
        return (yield Call(lease.address, prepare, until_done=True))

    def _hand_over(self, vm: VmRecord, lease: Lease, mode: LaunchMode) -> Coroutine[VmRecord]:
        try:
            if mode == "migrate":
                yield from self._send_guest(vm, lease)
            if mode in ("create", "migrate"):
                vm = self._still_own(vm)
            handover = self._records.next_version(vm, target=lease)
            if not (yield from self._records.update_durably(handover)):
                raise Failure(f"{self._member.name} couldn't store its record; see its disk")
        except Failure:
            yield from self._roll_back(vm, lease, mode)
            raise
        if mode != "migrate" and not (yield from replicate(handover)):
            yield from self.resolve(handover, is_sure=True)
            raise no_quorum_error(handover)
        return (yield from self._commit(handover, lease))

    def _still_own(self, vm: VmRecord) -> VmRecord:
        current = self._records.by_id.get(vm.id)
        expected = vm.term, vm.primary, vm.state
        if current is None or (current.term, current.primary, current.state) != expected:
            raise Failure("it was destroyed or restarted meanwhile")
        return current

    def _send_guest(self, vm: VmRecord, lease: Lease) -> Coroutine[None]:
        token = new_id(self._rng, 16)
        receive = messages.ReceiveMigration(token, False, lease.id, self._member.address)
        send = io_requests.SendGuest(vm.lease, token)
        sent, received = yield [send, Call(lease.address, receive)]
        if not isinstance(sent, IoFailure) and isinstance(received, RetryLater | None):
            received = yield Call(lease.address, receive, until_done=True)
        if isinstance(sent, IoFailure) or received != Done():
            cause = received if isinstance(received, InstanceFailed) or sent is True else sent
            raise Failure(f"its migration to {lease.node} failed: {_failure_text(cause)}")

    def _roll_back(self, vm: VmRecord, lease: Lease, mode: LaunchMode) -> Coroutine[None]:
        """Resumes the guest first. The target doesn't have the disk, so it can't run."""
        current = self._records.by_id.get(vm.id)
        if mode == "migrate" and current and current.lease == vm.lease:
            yield from self._instances.restore_run_state(current)
        yield _abort_call(vm, lease)

    def _commit(self, handover: VmRecord, lease: Lease) -> Coroutine[VmRecord]:
        request = messages.CommitHandover(handover.id, lease, handover.version, handover)
        timeouts, commit = 0, Call(lease.address, request)
        while not isinstance(reply := (yield commit), messages.VmResult | InstanceFailed):
            if (timeouts := 0 if reply == RetryLater() else timeouts + 1) >= TIMEOUTS_MAX:
                raise Failure(in_doubt_message(handover))
        if isinstance(reply, InstanceFailed):
            yield from self._clear_target(handover, reply)
            raise Failure(f"on {lease.node}: {reply.text}")
        self._records.update(reply.vm)
        if handover.lease != reply.vm.lease:
            yield from self._instances.kill(handover.lease)
        if reply.text or reply.vm.lease != lease.id:
            raise Failure(f"on {lease.node}: {reply.text or 'it was destroyed or restarted'}")
        return reply.vm

    def _clear_target(self, handover: VmRecord, reply: InstanceFailed) -> Coroutine[None]:
        """Resumes the guest, or stops it if the target may have changed its disk since."""
        assert handover.target
        vm = self._records.next_version(handover, target=None, operation="")
        if vm.is_live and reply.may_have_run:
            reason = f"{handover.target.node} lost its state while it was taking the VM over"
            vm = self._records.next_inactive(handover, "stopped", reason=reason)
        if (yield from self._records.update_durably(vm)) and vm.is_live:
            yield from self._instances.restore_run_state(vm)


def _failure_text(reply: object) -> str:
    return getattr(reply, "text", "it stopped answering")


def _abort_call(vm: VmRecord, lease: Lease) -> Call:
    return Call(lease.address, messages.CommitHandover(vm.id, lease, vm.version))


def in_doubt_message(vm: VmRecord) -> str:
    assert vm.target
    return (
        f"{vm.target.node} fell silent while it was taking the VM over, which stands still until "
        "that answers; if it is gone for good, the operator can run `rackbank vm start --force`"
    )
