"""Gets a VM its lease, by the same admission and fairness as any other.

Gives a VM a new instance. Creating, starting, resuming and migrating are all this.

1. A node grants a lease, and prepares an instance in it, which doesn't run.
2. In a migration the guest is sent there, which ends with its old instance stopped.
3. The keeper stores a record that names the heir. For a VM at rest, so does a quorum.
4. The heir's node stores a record that names the instance, and lets it run.

Up to 3, a failure leaves things as they were. After it, the keeper must first learn whether the
heir has run, and holds the guest still for as long as that takes.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from rackbank.common.errors import BadInput, Failure
from rackbank.common.rpc import Coroutine, Problem, Signal
from rackbank.hierarchy.wire.requests import Done
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.jobs.messages import AdmissionReply, AdmissionRequest, RetryLater
from rackbank.scheduling.leases import messages as leases_messages
from rackbank.scheduling.leases.messages import Lease, ResourceRequest
from rackbank.scheduling.resources import Resources, format_bytes
from rackbank.scheduling.rpc import TIMEOUTS_MAX, Call, SchedulerRpc, Wait, call_root, new_id
from rackbank.scheduling.staging.io_requests import IoFailure
from rackbank.scheduling.vms import io_requests
from rackbank.scheduling.vms import messages as vms_messages
from rackbank.scheduling.vms.instances import VmInstances
from rackbank.scheduling.vms.messages import (
    InstanceFailed,
    LaunchMode,
    VmAction,
    VmRecord,
    VmResult,
    VmSpec,
)
from rackbank.scheduling.vms.records import next_record, no_quorum_error, read_latest, replicate

MONITOR_BYTES, BYTES_PER_CORE = 252 << 20, 4 << 20
"""Beside the guest's memory, and a 256th of that for its page tables."""
UNUSED_S = 30.0
"""A lease that no instance has moved into expires after this long."""
_REASON_BEATS = 1.5
"""The root has said by then why a request waits."""

NODES_MAX = 4
"""That are tried in turn."""


class PendingLease:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        owner: str,
        is_wanted: Callable[[], bool],
    ) -> None:
        self._clock, self._outbox = clock, outbox
        self.owner, self.is_wanted = owner, is_wanted
        self.response, self.decided = leases_messages.AllocateResponse(owner), Signal()

    def on_response(self, verdict: leases_messages.AllocateResponse) -> None:
        if not self.response.leases:
            self.response = verdict
            if verdict.leases or verdict.has_no_node:
                self.decided.fire()

    def acquire(
        self,
        user: leases_messages.User,
        need: leases_messages.ResourceRequest,
        avoid: tuple[str, ...],
        wait_s: float,
    ) -> Coroutine[leases_messages.Lease]:
        clock, began_at = self._clock, self._clock.now
        ask = leases_messages.AllocateRequest(
            self.owner, 1, user, need, 1, UNUSED_S, avoid=avoid, is_vm=True
        )
        while not self.response.leases:
            reason = self.response.reason or "the root offers it no node"
            if not self.is_wanted():
                raise Failure("it ended meanwhile")
            if self.response.has_no_node:
                raise Failure(reason)
            if (waited_s := clock.now - began_at) > max(wait_s, _REASON_BEATS * clock.heartbeat_s):
                raise Failure(
                    f"it got no lease in {waited_s:.0f} s: {reason}; ask for less, or use --wait"
                )
            self._outbox.send_to_root(replace(ask, age_s=waited_s, repeat=waited_s > 0))
            yield Wait(0.5, self.decided)
        return self.response.leases[0]


class PendingLeases:
    def __init__(self, clock: SchedulerClock, outbox: SchedulerOutbox, rng: random.Random) -> None:
        self._clock, self._outbox, self._rng = clock, outbox, rng
        self.by_owner: dict[str, PendingLease] = {}

    @contextmanager
    def open(self, is_wanted: Callable[[], bool]) -> Iterator[PendingLease]:
        """At the end its lease is given back, unless an instance has moved in."""
        owner = f"vm-{new_id(self._rng, 16)}"
        seeker = self.by_owner[owner] = PendingLease(self._clock, self._outbox, owner, is_wanted)
        try:
            yield seeker
        finally:
            del self.by_owner[owner]
            self._outbox.send_to_root(leases_messages.WithdrawRequest(owner, 1))


def admit_vm(
    clock: SchedulerClock,
    member: MemberView,
    user: leases_messages.User,
    design: VmSpec,
    order: VmAction,
) -> Coroutine[leases_messages.ResourceRequest]:
    memory = design.memory * 257 // 256 + MONITOR_BYTES + BYTES_PER_CORE * design.cores
    size = Resources(design.millicores, memory >> 20 << 20)
    need = leases_messages.ResourceRequest(
        design.service_class, size, order.places, order.strict, design.labels
    )
    admit = AdmissionRequest(user, need, 1, default_millicores=1000 * design.cores)
    try:
        return (yield from call_root(clock, member, admit, AdmissionReply)).resources
    except BadInput as error:
        if format_bytes(size.memory) not in str(error):
            raise
        extra = format_bytes(size.memory - design.memory)
        raise BadInput(f"with {extra} of memory for its monitor, {error}") from None


def _why(reply: object) -> str:
    return (
        reply.text
        if isinstance(reply, InstanceFailed | Problem | IoFailure)
        else "it stopped answering"
    )


class HandoverCoordinator:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rng: random.Random,
        rpc: SchedulerRpc,
        instances: VmInstances,
    ) -> None:
        self._clock, self._member, self._rng, self._rpc = clock, member, rng, rpc
        self._instances, self._records = instances, instances.records
        self.pending_leases = PendingLeases(clock, outbox, rng)

    def move(
        self, vm: VmRecord, entry: LaunchMode, order: VmAction, need: ResourceRequest | None = None
    ) -> Coroutine[VmRecord]:
        """This member must be its keeper, or have claimed it."""

        def is_wanted() -> bool:
            has_ended = entry == "migrate" and vm.lease not in self._instances.by_lease
            return not has_ended and self._records.by_id.get(vm.id, vm).term <= vm.term

        deadline = self._clock.now + order.wait_s
        need = need or (yield from admit_vm(self._clock, self._member, vm.user, vm.spec, order))
        faults: dict[str, str] = {}
        while len(faults) < NODES_MAX:
            avoid = (*faults, *[vm.node] * (entry == "migrate"))
            with self.pending_leases.open(is_wanted) as seeker:
                try:
                    lease = yield from seeker.acquire(
                        vm.user, need, avoid, deadline - self._clock.now
                    )
                except Failure:
                    if not faults:
                        raise
                    break
                if entry == "create":
                    self._records.amend(vm.id, node=lease.node)
                    vm = self._still_own(vm)
                reply = yield from self._prepare(vm, lease, entry)
            if reply == Done():
                return (yield from self._hand_over(vm, lease, entry))
            if isinstance(reply, InstanceFailed) and reply.is_permanent:
                raise (BadInput if entry == "create" else Failure)(reply.text)
            self._rpc.submit(_recall(vm, lease))
            faults[lease.node] = _why(reply)
            # A node that is silent may yet make the folder, or remove it.
            is_unsettled = entry == "create" and not isinstance(reply, InstanceFailed)
            if is_unsettled or (need.strict and need.places == (lease.node,)):
                break
        nodes_by_fault: dict[str, list[str]] = {}
        for node, fault in faults.items():
            nodes_by_fault.setdefault(fault, []).append(node)
        raise Failure("; ".join(f"on {', '.join(n)}: {f}" for f, n in nodes_by_fault.items()))

    def resolve(self, vm: VmRecord, *, is_sure: bool = False) -> Coroutine[None]:
        """One try at learning what became of an heir. If it hasn't run by now, it never will."""
        assert vm.heir
        heir, holders = vm.heir, vm.holders
        found = None if is_sure else (yield Call(self._member.root, vms_messages.FindVms(vm.id)))
        if (
            isinstance(found, vms_messages.VmsFound) and found.vms
        ):  # Any of them may have a new address.
            heir = replace(heir, address=found.addresses.get(heir.node, heir.address))
            holders = {name: found.vms[0].holders.get(name, a) for name, a in holders.items()}
        reply = yield _recall(vm, heir)
        if isinstance(reply, VmResult):
            self._records.update(reply.vm)
        if not isinstance(reply, InstanceFailed):
            return
        # That node may have passed the VM on long ago, and forgotten it.
        if newest := vm if is_sure else (yield from read_latest(replace(vm, holders=holders))):
            self._records.update(newest)
            yield from self._disinherit(vm)

    def _prepare(self, vm: VmRecord, lease: Lease, entry: LaunchMode) -> Coroutine[object]:
        mark = f"mark-{new_id(self._rng, 16)}" if entry == "migrate" else ""
        if mark and isinstance(fault := (yield io_requests.WriteMarker(vm, mark)), IoFailure):
            raise Failure(f"its folder can't be written: {fault.text}")
        prepare = vms_messages.PrepareInstance(
            new_id(self._rng, 16), False, vm, lease.id, entry, mark
        )
        return (yield Call(lease.address, prepare, until_done=True))

    def _hand_over(self, vm: VmRecord, lease: Lease, entry: LaunchMode) -> Coroutine[VmRecord]:
        records = self._records
        try:
            if entry == "migrate":
                yield from self._send_guest(vm, lease)
            if entry in ("create", "migrate"):
                vm = self._still_own(vm)
            if not (
                yield from records.update_durably(
                    will := next_record(self._clock, self._member, vm, heir=lease)
                )
            ):
                raise Failure(f"{self._member.name} couldn't store its record; see its disk")
        except Failure:
            yield from self._go_back(vm, lease, entry)
            raise
        if entry != "migrate" and not (yield from replicate(will)):
            yield from self.resolve(will, is_sure=True)
            raise no_quorum_error(will)
        return (yield from self._bequeath(will, lease))

    def _still_own(self, vm: VmRecord) -> VmRecord:
        now = self._records.by_id.get(vm.id)
        if now is None or (now.term, now.primary, now.state) != (vm.term, vm.primary, vm.state):
            raise Failure("it was destroyed or restarted meanwhile")
        return now

    def _send_guest(self, vm: VmRecord, lease: Lease) -> Coroutine[None]:
        load = vms_messages.ReceiveMigration(
            new_id(self._rng, 16), False, lease.id, self._member.address
        )
        sent, loaded = yield [
            io_requests.SendGuest(vm.lease, load.token),
            Call(lease.address, load),
        ]
        if not isinstance(sent, IoFailure) and isinstance(loaded, RetryLater | None):
            loaded = yield Call(lease.address, load, until_done=True)
        if isinstance(sent, IoFailure) or loaded != Done():
            cause = _why(loaded if isinstance(loaded, InstanceFailed) or sent is True else sent)
            raise Failure(f"its migration to {lease.node} failed: {cause}")

    def _go_back(self, vm: VmRecord, lease: Lease, entry: LaunchMode) -> Coroutine[None]:
        """The guest comes first. The other instance doesn't have the disk, and can't run."""
        now = self._records.by_id.get(vm.id)
        if entry == "migrate" and now and now.lease == vm.lease:
            yield from self._instances.set_run_state(now, running=now.state == "running")
        yield _recall(vm, lease)

    def _bequeath(self, will: VmRecord, lease: Lease) -> Coroutine[VmRecord]:
        silences, bequeath = 0, vms_messages.CommitHandover(will.id, lease, will.version, will)
        while not isinstance(
            reply := (yield Call(lease.address, bequeath)), VmResult | InstanceFailed
        ):
            if (silences := 0 if reply == RetryLater() else silences + 1) >= TIMEOUTS_MAX:
                raise Failure(in_doubt_message(will))
        if not isinstance(reply, VmResult):
            yield from self._disinherit(will)
            raise Failure(f"on {lease.node}: {_why(reply)}")
        self._records.update(reply.vm)
        if will.lease != reply.vm.lease:
            yield from self._instances.kill(will.lease)
        if reply.text or reply.vm.lease != lease.id:
            raise Failure(f"on {lease.node}: {reply.text or 'it was destroyed or restarted'}")
        return reply.vm

    def _disinherit(self, will: VmRecord) -> Coroutine[None]:
        vm = next_record(self._clock, self._member, will, heir=None, task="")
        if (yield from self._records.update_durably(vm)) and vm.is_live:
            yield from self._instances.set_run_state(vm, running=vm.state == "running")


def _recall(vm: VmRecord, lease: Lease) -> Call:
    return Call(lease.address, vms_messages.CommitHandover(vm.id, lease, vm.version))


def in_doubt_message(vm: VmRecord) -> str:
    assert vm.heir
    return (
        f"{vm.heir.node} fell silent while it was taking the VM over, which stands still until "
        f"that answers; if it is gone for good, the operator can run `rackbank vm start --force`"
    )
