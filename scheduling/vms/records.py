"""The VMs' records that a member has, as a keeper or as a holder. It keeps the root told."""

import random
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from rackbank.common.rpc import Coroutine
from rackbank.scheduling.directory_sync import SyncSender
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.errands import SchedulerRpc
from rackbank.scheduling.events import EraseVm, SaveVm
from rackbank.scheduling.wire import vms
from rackbank.scheduling.wire.vms import Papers, Vm

FORMERS_MAX = 32
_RECORDS_PER_CENSUS = 100
_SKIPPED = 1000


def successor(clock: SchedulerClock, member: MemberView, vm: Vm, **changes: Any) -> Vm:
    """The next record, as this member writes it."""
    new = replace(vm, serial=vm.serial + 1, keeper=member.name, changed_at=clock.wall_s, **changes)
    earlier = (*vm.formers, *vm.holders, vm.keeper, vm.heir.node if vm.heir else vm.keeper)
    formers = dict.fromkeys(n for n in earlier if n != new.keeper and n not in new.holders)
    return replace(new, formers=tuple(formers)[-FORMERS_MAX:])


def at_rest(
    clock: SchedulerClock, member: MemberView, vm: Vm, state: vms.State, **changes: Any
) -> Vm:
    gone = {"lease": "", "heir": None, "pid": 0, "ports": (), "task": "", "reason": ""}
    return successor(clock, member, vm, state=state, **gone | changes)


class Records:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rng: random.Random,
        rpc: SchedulerRpc,
        sync: SyncSender,
        on_change: Callable[[Vm, Vm], None],
    ) -> None:
        """`on_change` is given each new record, and the one before."""
        self._clock, self._outbox, self._member, self._rng = clock, outbox, member, rng
        self._rpc, self._sync = rpc, sync
        self._on_change = on_change
        self.by_id: dict[str, Vm] = {}
        self._promised: dict[str, int] = {}
        self._unsure: dict[str, Vm] = {}
        """Records on their way to the disk, which nobody may hear of before."""

    def recover(self, kept: Iterable[Papers]) -> None:
        """Others may have heard of later records than its disk has, so it skips their serials."""
        for papers in kept:
            vm = papers.vm
            if (
                vm.keeper == self._member.name
                and not vm.heir
                and (vm.is_live or vm.state == "starting")
            ):
                vm = replace(vm, serial=vm.serial + self._rng.randrange(_SKIPPED, 2 * _SKIPPED))
                self._rpc.submit(SaveVm(replace(papers, vm=vm)))
            self.by_id[vm.id], self._promised[vm.id] = vm, papers.promised
        if self.by_id:
            self.tell_all()

    def note(self, vm: Vm) -> None:
        """For a record that may be lost in a crash without harm. An outdated one is ignored."""
        if self._is_news(vm):
            self._unsure.pop(vm.id, None)
            self._set(vm)
            self._rpc.submit(self._save(vm.id))

    def amend(self, vm_id: str, **changes: Any) -> None:
        """Unless another member has become its keeper."""
        if (vm := self.by_id.get(vm_id)) and vm.keeper == self._member.name:
            self.note(successor(self._clock, self._member, vm, **changes))

    def secure(self, vm: Vm) -> Coroutine[bool]:
        """Says whether it is on the disk, and still the latest. If not, nobody has heard of it."""
        if not self._is_news(vm):
            return False
        self._unsure[vm.id] = vm
        is_saved = (yield self._save(vm.id)) is not None
        if self._unsure.get(vm.id) is not vm:
            return False
        del self._unsure[vm.id]
        if is_saved:
            self._set(vm)
        else:
            self._rpc.submit(self._save(vm.id))
        return is_saved

    def promise(self, promise: vms.Promise) -> Coroutine[vms.Ballot]:
        """One that lacks the record may have lost its promises with it."""
        papers = self._papers(promise.id)
        if papers is None or promise.term <= max(papers.promised, papers.vm.term):
            return vms.Ballot(False, papers)
        self._promised[promise.id] = promise.term
        is_saved = (yield self._save(promise.id)) is not None
        return vms.Ballot(is_saved, self._papers(promise.id))

    def accept(self, vm: Vm) -> Coroutine[vms.Ballot]:
        papers = self._papers(vm.id)
        if papers and (vm.term < papers.promised or vm.version < papers.vm.version):
            return vms.Ballot(False, papers)
        self.note(vm)
        return vms.Ballot((yield self._save(vm.id)) is not None, self._papers(vm.id))

    def forget(self, forget: vms.Forget) -> None:
        vm = self.by_id.get(forget.id)
        if vm and vm.version == forget.version and vm.id not in self._unsure:
            del self.by_id[vm.id]
            self._promised.pop(vm.id, None)
            self._rpc.submit(EraseVm(vm.id))
            self._tell(dropped=(vm.id,))

    def tell_all(self) -> None:
        records = tuple(self.by_id.values())
        for first in range(0, len(records) or 1, _RECORDS_PER_CENSUS):
            self._tell(records[first : first + _RECORDS_PER_CENSUS], whole=not first)

    def _papers(self, vm_id: str) -> Papers | None:
        vm = self.by_id.get(vm_id)
        return Papers(vm, self._promised.get(vm_id, 0)) if vm else None

    def _is_news(self, vm: Vm) -> bool:
        known = self._unsure.get(vm.id) or self.by_id.get(vm.id)
        return known is None or vm.version > known.version

    def _set(self, vm: Vm) -> None:
        earlier, self.by_id[vm.id] = self.by_id.get(vm.id, vm), vm
        self._tell((vm,))
        self._on_change(vm, earlier)

    def _save(self, vm_id: str) -> SaveVm | EraseVm:
        vm = self._unsure.get(vm_id) or self.by_id.get(vm_id)
        return SaveVm(Papers(vm, self._promised.get(vm_id, 0))) if vm else EraseVm(vm_id)

    def _tell(
        self, records: tuple[Vm, ...] = (), dropped: tuple[str, ...] = (), *, whole: bool = False
    ) -> None:
        whole = whole or not self._sync.serial
        serial = self._sync.next_serial()
        self._outbox.send_to_root(vms.Census(self._member.name, serial, records, dropped, whole))
