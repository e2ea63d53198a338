"""The VM instances on one node: prepares them, lets a handover's target run, and kills the rest."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from rackbank.common.rpc import Coroutine, Signal
from rackbank.hierarchy.events import InventoryChanged
from rackbank.hierarchy.wire.requests import Done
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.events import RunnerEnded
from rackbank.scheduling.leases.table import LeaseTable
from rackbank.scheduling.rpc import SchedulerRpc, Wait
from rackbank.scheduling.staging.io_requests import IoFailure
from rackbank.scheduling.vms import io_requests, messages
from rackbank.scheduling.vms.messages import CommitHandover, InstanceFailed, VmRecord, VmResult
from rackbank.scheduling.vms.records import VmRecordStore
from rackbank.topology.inventory import Guest

HANDOVER_TIMEOUT_HEARTBEATS = 20
"""How long a prepared instance waits for the handover before it is killed."""


@dataclass(slots=True, eq=False)
class VmInstance:
    """One QEMU process, which is identified by its lease."""

    lease: str
    vm_id: str = ""
    expires_at: float = math.inf
    launched: io_requests.InstanceLaunched | None = None
    is_loaded: bool = False
    is_authorized: bool = False
    """Whether a record has ever given the instance the right to run."""
    is_orphan: bool = False
    """Whether the agent found the instance at its start, without a record."""
    is_killed: bool = False
    is_running: bool | None = None
    """None when unknown, after the agent restarts."""


@dataclass(eq=False)
class VmInstances:
    """A node's instances. Each new record decides which instance may run."""

    _clock: SchedulerClock
    _outbox: SchedulerOutbox
    _member: MemberView
    _rpc: SchedulerRpc
    _lease_table: LeaseTable
    records: VmRecordStore

    def __post_init__(self) -> None:
        self.records.on_change = self._on_record
        self.by_lease: dict[str, VmInstance] = {}
        self.exit_reasons: dict[str, str] = {}
        """Why each VM's instance ended, until the VM's record says so."""
        self.busy: Counter[str] = Counter()
        """The VMs that a coroutine on this member is working on."""
        self.changed = Signal()
        self._guests = self._member.inventory.vms

    @contextmanager
    def working_on(self, vm_id: str) -> Iterator[None]:
        self.busy[vm_id] += 1
        try:
            yield
        finally:
            self.busy -= Counter([vm_id])
            self._outbox.defer(self.changed.fire)

    def recover(self) -> None:
        """An instance whose record was damaged gets some time for the root to send that again."""
        named = {vm.lease for vm in self.records.by_id.values()}
        until = self._clock.after(HANDOVER_TIMEOUT_HEARTBEATS)
        for lease in (each.id for each in self._lease_table.leases if each.is_vm):
            self.by_lease[lease] = VmInstance(lease, expires_at=until, is_orphan=lease not in named)
        for vm in self.records.by_id.values():
            self._on_record(vm, vm)

    def tick(self) -> None:
        for instance in self.by_lease.values():
            if self._clock.now >= instance.expires_at and not instance.is_killed:
                self._rpc.start(self.kill(instance.lease))

    def on_ended(self, ended: RunnerEnded) -> None:
        if instance := self.by_lease.pop(ended.lease, None):
            vm = self.records.by_id.get(instance.vm_id)
            if vm and vm.lease == ended.lease:
                self.exit_reasons[vm.id] = ended.reason
            self._outbox.defer(self._list_guests)
            self._outbox.defer(self.changed.fire)

    def on_running(self, lease: str, is_running: bool) -> None:
        if (instance := self.by_lease.get(lease)) and instance.is_running is not None:
            instance.is_running = is_running

    def prepare(self, prepare: messages.PrepareInstance) -> Coroutine[Done | InstanceFailed]:
        vm, lease = prepare.vm, prepare.lease
        # The record is stored first, so that the VM's files are never forgotten.
        if prepare.mode == "create" and not (yield from self.records.accept(vm)).granted:
            return InstanceFailed("its record couldn't be stored")
        if (create := self._lease_table.occupy(lease, vm.user.uid)) is None:
            return InstanceFailed("its lease had expired")
        instance = self.by_lease[lease] = VmInstance(lease, vm.id)
        result = yield io_requests.LaunchInstance(create, vm, prepare.mode, prepare.marker)
        if isinstance(result, io_requests.InstanceLaunched):
            instance.launched = result
            if prepare.mode == "resume":
                result = yield io_requests.RestoreMemory(lease, vm)
            if prepare.mode == "migrate":
                is_noted = yield from self.records.note_migration(vm, lease)
                result = result if is_noted else IoFailure("its record couldn't be stored")
        if isinstance(result, IoFailure):
            yield from self.kill(lease)
            if prepare.mode == "create":
                yield io_requests.RemoveVmFiles(vm)
            return InstanceFailed(result.text, result.is_permanent)
        instance.is_loaded = prepare.mode != "migrate"
        instance.expires_at = self._clock.after(HANDOVER_TIMEOUT_HEARTBEATS)
        return Done()

    def receive(self, request: messages.ReceiveMigration) -> Coroutine[Done | InstanceFailed]:
        if (instance := self.by_lease.get(request.lease)) is None or not instance.launched:
            return InstanceFailed("its instance there has ended")
        instance.expires_at = math.inf
        result = yield io_requests.FetchGuest(request.lease, request.token, request.address)
        if isinstance(result, IoFailure):
            yield from self.kill(request.lease)
            return InstanceFailed(result.text)
        instance.is_loaded = True
        instance.expires_at = self._clock.after(HANDOVER_TIMEOUT_HEARTBEATS)
        return Done()

    def commit_handover(self, commit: CommitHandover) -> Coroutine[VmResult | InstanceFailed]:
        """After the reply `InstanceFailed`, the instance never runs, though it `may_have_run`."""
        instance, vm = self.by_lease.get(commit.lease.id), commit.vm
        if vm and instance and instance.is_loaded and instance.launched and not instance.is_killed:
            instance.expires_at = math.inf
            pid, traits, ports = instance.launched
            own = self.records.next_version(vm, node=self._member.name, lease=instance.lease)
            own = replace(own, target=None, pid=pid, traits=traits, ports=ports, image=None)
            state: messages.VmState = "paused" if vm.state == "paused" else "running"
            own = replace(own, state=state, operation="", reason="")
            with self.working_on(vm.id):
                if (yield from self.records.update_durably(own)):
                    if fault := (yield from self.restore_run_state(own)):
                        yield from self.kill(instance.lease)
                        self.exit_reasons[vm.id] = fault.text
                    if vm.image:  # The disk has moved on, so resuming that image would corrupt it.
                        yield io_requests.RemoveVmFiles(vm, only_image=True)
        if instance and not instance.is_authorized:
            yield from self.kill(instance.lease)
        if (known := self.records.by_id.get(commit.id)) and known.version > commit.version:
            return VmResult(known, self.exit_reasons.get(known.id, ""))
        is_unknown = self.records.incoming_leases.get(commit.id) != commit.lease.id
        text = "its instance had ended, or the node's disk is full"
        return InstanceFailed(text, may_have_run=is_unknown)

    def set_run_state(self, vm: VmRecord, *, running: bool) -> Coroutine[IoFailure | None]:
        instance = self.by_lease.get(vm.lease)
        if instance is None or instance.is_killed or not instance.is_authorized:
            return IoFailure("its instance has ended")
        if isinstance(result := (yield io_requests.SetRunState(vm.lease, running)), IoFailure):
            return result
        instance.is_running = running
        return None

    def restore_run_state(self, vm: VmRecord) -> Coroutine[IoFailure | None]:
        """Lets the VM's instance run, or keeps it paused, as the record says."""
        return self.set_run_state(vm, running=vm.state == "running")

    def kill(self, lease: str) -> Coroutine[None]:
        if instance := self.by_lease.get(lease):
            instance.is_killed = True
            yield io_requests.KillInstance(lease)

    def delete_files(self, vm: VmRecord) -> Coroutine[IoFailure | None]:
        """Removes all that is left here of a destroyed VM, or another VM's memory image."""
        if is_destroyed := vm.state == "destroyed":
            for instance in [each for each in self.by_lease.values() if each.vm_id == vm.id]:
                yield from self.kill(instance.lease)
        result = yield io_requests.RemoveVmFiles(vm, only_image=not is_destroyed)
        return result if isinstance(result, IoFailure) else None

    def _clean_up_destroyed(self, vm: VmRecord) -> Coroutine[None]:
        """A launch from before the agent's restart may still create the folder, so this waits."""
        yield from self.delete_files(vm)
        if self._has_unknown_instances():
            with self.working_on(vm.id):  # So that the record isn't dropped meanwhile.
                while self._has_unknown_instances():
                    yield Wait(1.0, self.changed)
                yield from self.delete_files(vm)

    def _has_unknown_instances(self) -> bool:
        return any(not each.vm_id for each in self.by_lease.values())

    def _on_record(self, vm: VmRecord, earlier: VmRecord) -> None:
        own = self.by_lease.get(vm.lease)
        if own and not (own.is_orphan and (vm.operation or vm.target)):
            own.vm_id, own.is_authorized, own.expires_at = vm.id, True, math.inf
            if own.is_orphan:  # A record from a peer may be old, so the instance is left as it is.
                own.is_orphan, own.is_running = False, vm.state == "running"
        if not (vm.is_live and vm.primary == self._member.name):
            self.exit_reasons.pop(vm.id, None)
        for each in list(self.by_lease.values()):
            if each.vm_id == vm.id and each.is_authorized and each.lease != vm.lease:
                self._rpc.start(self.kill(each.lease))
        if vm.state == "destroyed" and self._member.name in (vm.node, earlier.node):
            self._rpc.start(self._clean_up_destroyed(vm))
        self._outbox.defer(self._list_guests)

    def _list_guests(self) -> None:
        """Lists the VMs for the location services, which believe the later version."""
        records = self.records.by_id
        hosted = (records.get(each.vm_id) for each in self.by_lease.values() if each.is_authorized)
        here = {vm.name: vm for vm in hosted if vm and vm.lease in self.by_lease}
        known = {guest.name: guest for guest in self._guests}
        if here.keys() != known.keys():
            self._guests = tuple(
                known.get(name) or Guest(name, (), (vm.term << 24) + vm.serial)
                for name, vm in here.items()
            )
            self._outbox.emit(InventoryChanged(vms=self._guests))
