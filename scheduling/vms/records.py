"""The VMs' records that a member has, as a keeper or as a holder. It keeps the root told.

Votes among a VM's holders, as in Paxos.
"""

import random
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from rackbank.common.errors import Failure
from rackbank.common.rpc import Coroutine, Until
from rackbank.scheduling.directory_sync import SyncSender
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.events import EraseVm, SaveVm
from rackbank.scheduling.rpc import Call, SchedulerRpc
from rackbank.scheduling.vms import messages
from rackbank.scheduling.vms.messages import StoredVm, VmRecord, VmVote

FORMER_MEMBERS_MAX = 32
_RECORDS_PER_CENSUS = 100
_SKIPPED = 1000

_ROUNDS_MAX = 4


def next_record(
    clock: SchedulerClock, member: MemberView, vm: VmRecord, **changes: Any
) -> VmRecord:
    """The next record, as this member writes it."""
    new = replace(vm, serial=vm.serial + 1, primary=member.name, changed_at=clock.wall_s, **changes)
    earlier = (*vm.former_members, *vm.holders, vm.primary, vm.heir.node if vm.heir else vm.primary)
    formers = dict.fromkeys(n for n in earlier if n != new.primary and n not in new.holders)
    return replace(new, former_members=tuple(formers)[-FORMER_MEMBERS_MAX:])


def inactive_record(
    clock: SchedulerClock, member: MemberView, vm: VmRecord, state: messages.VmState, **changes: Any
) -> VmRecord:
    gone = {"lease": "", "heir": None, "pid": 0, "ports": (), "task": "", "reason": ""}
    return next_record(clock, member, vm, state=state, **gone | changes)


class VmRecordStore:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rng: random.Random,
        rpc: SchedulerRpc,
        sync: SyncSender,
        on_change: Callable[[VmRecord, VmRecord], None],
    ) -> None:
        """`on_change` is given each new record, and the one before."""
        self._clock, self._outbox, self._member, self._rng = clock, outbox, member, rng
        self._rpc, self._sync = rpc, sync
        self._on_change = on_change
        self.by_id: dict[str, VmRecord] = {}
        self._promised: dict[str, int] = {}
        self._unsure: dict[str, VmRecord] = {}
        """Records on their way to the disk, which nobody may hear of before."""

    def recover(self, kept: Iterable[StoredVm]) -> None:
        """Others may have heard of later records than its disk has, so it skips their serials."""
        for papers in kept:
            vm = papers.vm
            if (
                vm.primary == self._member.name
                and not vm.heir
                and (vm.is_live or vm.state == "starting")
            ):
                vm = replace(vm, serial=vm.serial + self._rng.randrange(_SKIPPED, 2 * _SKIPPED))
                self._rpc.submit(SaveVm(replace(papers, vm=vm)))
            self.by_id[vm.id], self._promised[vm.id] = vm, papers.promised
        if self.by_id:
            self.send_full_sync()

    def update(self, vm: VmRecord) -> None:
        """For a record that may be lost in a crash without harm. An outdated one is ignored."""
        if self._is_news(vm):
            self._unsure.pop(vm.id, None)
            self._set(vm)
            self._rpc.submit(self._save(vm.id))

    def amend(self, vm_id: str, **changes: Any) -> None:
        """Unless another member has become its keeper."""
        if (vm := self.by_id.get(vm_id)) and vm.primary == self._member.name:
            self.update(next_record(self._clock, self._member, vm, **changes))

    def update_durably(self, vm: VmRecord) -> Coroutine[bool]:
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

    def promise(self, promise: messages.RequestPromise) -> Coroutine[messages.VmVote]:
        """One that lacks the record may have lost its promises with it."""
        papers = self._papers(promise.id)
        if papers is None or promise.term <= max(papers.promised, papers.vm.term):
            return messages.VmVote(False, papers)
        self._promised[promise.id] = promise.term
        is_saved = (yield self._save(promise.id)) is not None
        return messages.VmVote(is_saved, self._papers(promise.id))

    def accept(self, vm: VmRecord) -> Coroutine[messages.VmVote]:
        papers = self._papers(vm.id)
        if papers and (vm.term < papers.promised or vm.version < papers.vm.version):
            return messages.VmVote(False, papers)
        self.update(vm)
        return messages.VmVote((yield self._save(vm.id)) is not None, self._papers(vm.id))

    def drop(self, forget: messages.DropVmRecord) -> None:
        vm = self.by_id.get(forget.id)
        if vm and vm.version == forget.version and vm.id not in self._unsure:
            del self.by_id[vm.id]
            self._promised.pop(vm.id, None)
            self._rpc.submit(EraseVm(vm.id))
            self._tell(dropped=(vm.id,))

    def send_full_sync(self) -> None:
        records = tuple(self.by_id.values())
        for first in range(0, len(records) or 1, _RECORDS_PER_CENSUS):
            self._tell(records[first : first + _RECORDS_PER_CENSUS], whole=not first)

    def _papers(self, vm_id: str) -> StoredVm | None:
        vm = self.by_id.get(vm_id)
        return StoredVm(vm, self._promised.get(vm_id, 0)) if vm else None

    def _is_news(self, vm: VmRecord) -> bool:
        known = self._unsure.get(vm.id) or self.by_id.get(vm.id)
        return known is None or vm.version > known.version

    def _set(self, vm: VmRecord) -> None:
        earlier, self.by_id[vm.id] = self.by_id.get(vm.id, vm), vm
        self._tell((vm,))
        self._on_change(vm, earlier)

    def _save(self, vm_id: str) -> SaveVm | EraseVm:
        vm = self._unsure.get(vm_id) or self.by_id.get(vm_id)
        return SaveVm(StoredVm(vm, self._promised.get(vm_id, 0))) if vm else EraseVm(vm_id)

    def _tell(
        self,
        records: tuple[VmRecord, ...] = (),
        dropped: tuple[str, ...] = (),
        *,
        whole: bool = False,
    ) -> None:
        whole = whole or not self._sync.serial
        serial = self._sync.next_serial()
        self._outbox.send_to_root(
            messages.VmSync(self._member.name, serial, records, dropped, whole)
        )


def _is_won(vm: VmRecord, replies: Collection[object]) -> bool:
    return sum(isinstance(each, VmVote) and each.granted for each in replies) >= vm.quorum


def _poll(
    vm: VmRecord, question: messages.RequestPromise | messages.AcceptVmRecord
) -> Coroutine[list[VmVote]]:
    """Returns as soon as it is won, so that a dead holder delays nothing."""
    calls = [Call(address, question) for address in vm.holders.values()]
    replies = yield Until(calls, partial(_is_won, vm))
    return [each for each in replies if isinstance(each, VmVote)]


def _newest(vm: VmRecord, ballots: list[VmVote]) -> VmRecord:
    return max((vm, *(b.stored.vm for b in ballots if b.stored)), key=lambda each: each.version)


def no_quorum_error(vm: VmRecord) -> Failure:
    return Failure(
        f"{vm.quorum} of the members that hold {vm.name}'s record ({', '.join(vm.holders)}) must "
        "agree, and didn't; see `rackbank status`, and try again"
    )


def win_term(vm: VmRecord) -> Coroutine[VmRecord]:
    """The latest record, in a term that is this member's alone. It writes nothing yet."""
    term = vm.term + 1
    for _ in range(_ROUNDS_MAX):
        ballots = yield from _poll(vm, messages.RequestPromise(vm.id, term))
        newest = _newest(vm, ballots)
        has_same_holders = newest.holders.keys() == vm.holders.keys()
        if _is_won(vm, ballots) and has_same_holders and newest.term < term:
            return replace(newest, term=term, holders=vm.holders)
        if len(ballots) < vm.quorum:
            break
        term = 1 + max(term, newest.term, *(b.stored.promised for b in ballots if b.stored))
        vm = replace(newest, holders={n: vm.holders.get(n, a) for n, a in newest.holders.items()})
    raise no_quorum_error(vm)


def replicate(vm: VmRecord) -> Coroutine[bool]:
    return _is_won(vm, (yield from _poll(vm, messages.AcceptVmRecord(vm))))


def read_latest(vm: VmRecord) -> Coroutine[VmRecord | None]:
    """As a quorum knows it. Nobody promises term 0, so this only reads."""
    ballots = yield from _poll(vm, messages.RequestPromise(vm.id, 0))
    return _newest(vm, ballots) if len(ballots) >= vm.quorum else None
