"""The instances on one node: it prepares them, lets an heir run, and ends those that may not."""

import math
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from rackbank.common.rpc import Coroutine, Signal
from rackbank.hierarchy.events import InventoryChanged
from rackbank.hierarchy.wire.requests import Done
from rackbank.scheduling.directory_sync import SyncSender
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.events import RunnerEnded
from rackbank.scheduling.leases.table import LeaseTable
from rackbank.scheduling.rpc import SchedulerRpc, Wait
from rackbank.scheduling.staging.io_requests import IoFailure
from rackbank.scheduling.vms import io_requests, messages
from rackbank.scheduling.vms.messages import InstanceFailed, VmRecord, VmResult
from rackbank.scheduling.vms.records import VmRecordStore, next_record
from rackbank.topology.blocks.inventory import Guest

HANDOVER_TIMEOUT_HEARTBEATS = 20
"""For which an instance waits to be made the heir."""


@dataclass(slots=True, eq=False)
class VmInstance:
    lease: str
    vm_id: str = ""
    expires_at: float = math.inf
    launched: io_requests.InstanceLaunched | None = None
    is_loaded: bool = False
    is_authorized: bool = False
    """Whether a record has ever given it the right to run."""
    is_orphan: bool = False
    is_killed: bool = False
    is_running: bool | None = None
    """Unknown after the agent's restart."""


class VmInstances:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rng: random.Random,
        rpc: SchedulerRpc,
        ledger: LeaseTable,
        sync: SyncSender,
    ) -> None:
        self._clock, self._outbox, self._member, self._rpc = clock, outbox, member, rpc
        self._ledger = ledger
        self.records = VmRecordStore(clock, outbox, member, rng, rpc, sync, self._on_record)
        self.by_lease: dict[str, VmInstance] = {}
        self.exit_reasons: dict[str, str] = {}
        """By VM: why its instance ended, until its record says so."""
        self.busy: Counter[str] = Counter()
        """VMs that a coroutine here is working on."""
        self.changed = Signal()
        self._guests = member.inventory.vms

    @contextmanager
    def working_on(self, vm_id: str) -> Iterator[None]:
        self.busy[vm_id] += 1
        try:
            yield
        finally:
            self.busy -= Counter([vm_id])
            self._outbox.defer(self.changed.fire)

    def recover(self) -> None:
        """An instance whose record was damaged has a while for the root to give that back."""
        named = {vm.lease for vm in self.records.by_id.values()}
        for lease in (each.id for each in self._ledger.leases if each.is_vm):
            self.by_lease[lease] = VmInstance(lease, expires_at=self._deadline())
            self.by_lease[lease].is_orphan = lease not in named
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
        # Stored first, so that its files are never forgotten.
        if prepare.mode == "create" and not (yield from self.records.accept(vm)).granted:
            return InstanceFailed("its record couldn't be stored")
        if (booking := self._ledger.occupy(lease, vm.user.uid)) is None:
            return InstanceFailed("its lease had expired")
        instance = self.by_lease[lease] = VmInstance(lease, vm.id)
        outcome = yield io_requests.LaunchInstance(booking, vm, prepare.mode, prepare.marker)
        if isinstance(outcome, io_requests.InstanceLaunched):
            instance.launched = outcome
            outcome = (
                (yield io_requests.RestoreMemory(lease, vm)) if prepare.mode == "resume" else True
            )
        if isinstance(outcome, IoFailure):
            yield from self.kill(lease)
            if prepare.mode == "create":
                yield io_requests.RemoveVmFiles(vm)
            return InstanceFailed(outcome.text, outcome.is_permanent)
        instance.is_loaded, instance.expires_at = prepare.mode != "migrate", self._deadline()
        return Done()

    def receive_migration(
        self, load: messages.ReceiveMigration
    ) -> Coroutine[Done | InstanceFailed]:
        if (instance := self.by_lease.get(load.lease)) is None or not instance.launched:
            return InstanceFailed("its instance there has ended")
        instance.expires_at = math.inf
        outcome = yield io_requests.FetchGuest(load.lease, load.token, load.address)
        if isinstance(outcome, IoFailure):
            yield from self.kill(load.lease)
            return InstanceFailed(outcome.text)
        instance.is_loaded, instance.expires_at = True, self._deadline()
        return Done()

    def commit_handover(
        self, bequeath: messages.CommitHandover
    ) -> Coroutine[VmResult | InstanceFailed]:
        """After `InstanceFailed`, the instance has never run and never will."""
        records = self.records.by_id
        instance, vm = self.by_lease.get(bequeath.lease.id), bequeath.vm
        if vm and instance and instance.is_loaded and instance.launched and not instance.is_killed:
            instance.expires_at = math.inf
            pid, traits, ports = instance.launched
            own = next_record(
                self._clock,
                self._member,
                vm,
                node=self._member.name,
                lease=instance.lease,
                heir=None,
            )
            own = replace(own, pid=pid, traits=traits, ports=ports, task="", reason="")
            own = replace(own, state="paused" if vm.state == "paused" else "running", image=None)
            with self.working_on(vm.id):
                if (yield from self.records.update_durably(own)):
                    yield from self._set_going(own, instance)
                    if vm.image:  # Its disk has moved on, so that file would do harm.
                        yield io_requests.RemoveVmFiles(vm, only_image=True)
        if instance and not instance.is_authorized:
            yield from self.kill(instance.lease)
        if (known := records.get(bequeath.id)) and known.version > bequeath.version:
            return VmResult(known, self.exit_reasons.get(known.id, ""))
        return InstanceFailed("its instance had ended, or the node's disk is full")

    def set_run_state(self, vm: VmRecord, *, running: bool) -> Coroutine[IoFailure | None]:
        instance = self.by_lease.get(vm.lease)
        if instance is None or instance.is_killed or not instance.is_authorized:
            return IoFailure("its instance has ended")
        if isinstance(outcome := (yield io_requests.SetRunState(vm.lease, running)), IoFailure):
            return outcome
        instance.is_running = running
        return None

    def kill(self, lease: str) -> Coroutine[None]:
        if instance := self.by_lease.get(lease):
            instance.is_killed = True
            yield io_requests.KillInstance(lease)

    def delete_files(self, vm: VmRecord) -> Coroutine[IoFailure | None]:
        """Removes all that is left here of a VM that is destroyed; of another, its memory."""
        if is_destroyed := vm.state == "destroyed":
            for instance in [each for each in self.by_lease.values() if each.vm_id == vm.id]:
                yield from self.kill(instance.lease)
        outcome = yield io_requests.RemoveVmFiles(vm, only_image=not is_destroyed)
        return outcome if isinstance(outcome, IoFailure) else None

    def _clear_away(self, vm: VmRecord) -> Coroutine[None]:
        """A launch from before the agent's restart goes on, and may yet make this VM's folder."""
        yield from self.delete_files(vm)
        if self._has_strays():
            with self.working_on(vm.id):  # So that its record isn't forgotten meanwhile.
                while self._has_strays():
                    yield Wait(1.0, self.changed)
                yield from self.delete_files(vm)

    def _has_strays(self) -> bool:
        return any(not each.vm_id for each in self.by_lease.values())

    def _set_going(self, vm: VmRecord, instance: VmInstance) -> Coroutine[None]:
        if fault := (yield from self.set_run_state(vm, running=vm.state == "running")):
            yield from self.kill(instance.lease)
            self.exit_reasons[vm.id] = fault.text

    def _on_record(self, vm: VmRecord, earlier: VmRecord) -> None:
        if (own := self.by_lease.get(vm.lease)) and not (own.is_orphan and (vm.task or vm.heir)):
            own.vm_id, own.is_authorized, own.expires_at = vm.id, True, math.inf
            if own.is_orphan:  # Another's record may be old, so it is left as it is.
                own.is_orphan, own.is_running = False, vm.state == "running"
        if not (vm.is_live and vm.primary == self._member.name):
            self.exit_reasons.pop(vm.id, None)
        for each in list(self.by_lease.values()):
            if each.vm_id == vm.id and each.is_authorized and each.lease != vm.lease:
                self._rpc.start(self.kill(each.lease))
        if vm.state == "destroyed" and self._member.name in (vm.node, earlier.node):
            self._rpc.start(self._clear_away(vm))
        self._outbox.defer(self._list_guests)

    def _list_guests(self) -> None:
        """For the location services. The later version is believed."""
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

    def _deadline(self) -> float:
        return self._clock.now + HANDOVER_TIMEOUT_HEARTBEATS * self._clock.heartbeat_s
