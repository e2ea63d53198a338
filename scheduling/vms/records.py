"""Stores VM records on a member, and agrees on them with the other replicas.

The agreement is Paxos over a single record. `VmRecordStore` is the acceptor, and the functions
after it are the proposer.
"""

import random
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rackbank.common.errors import Failure
from rackbank.common.rpc import Coroutine, Until
from rackbank.scheduling.directory_sync import SyncSender
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.events import EraseVm, SaveVm
from rackbank.scheduling.rpc import Call, SchedulerRpc, Wait
from rackbank.scheduling.vms import messages
from rackbank.scheduling.vms.messages import StoredVm, VmRecord, VmVote

FORMER_MEMBERS_MAX = 32
FORCED_TERM_JUMP = 1000
"""A record written without a quorum skips this many terms, so that it wins over any other."""
_RECORDS_PER_SYNC = 100
_SERIALS_SKIPPED = 1000
_ROUNDS_MAX = 4
_SAVE_RETRY_HEARTBEATS = 10
_INACTIVE = {"lease": "", "target": None, "pid": 0, "ports": (), "operation": "", "reason": ""}


@dataclass(eq=False)
class VmRecordStore:
    """The VM records that a member has, as primary or replica. It syncs them to the root."""

    _clock: SchedulerClock
    _outbox: SchedulerOutbox
    _member: MemberView
    _rng: random.Random
    _rpc: SchedulerRpc
    _sync: SyncSender
    on_change: Callable[[VmRecord, VmRecord], None] = field(init=False)
    """Set by `VmInstances`. It is called with each new record and the previous one."""
    by_id: dict[str, VmRecord] = field(default_factory=dict)
    _promised: dict[str, int] = field(default_factory=dict)
    incoming_leases: dict[str, str] = field(default_factory=dict)
    _unsaved: set[str] = field(default_factory=set)
    _saving: dict[str, VmRecord] = field(default_factory=dict)
    """Records on their way to the disk. Nobody may learn of them before they are stored."""

    def next_version(self, vm: VmRecord, **changes: Any) -> VmRecord:
        """The record that follows `vm`, with this member as its primary. Nothing is stored yet."""
        name, wall_s = self._member.name, self._clock.wall_s
        new = replace(vm, serial=vm.serial + 1, primary=name, changed_at=wall_s, **changes)
        target = vm.target.node if vm.target else vm.primary
        earlier = (*vm.former_members, *vm.replicas, vm.primary, target)
        former = dict.fromkeys(n for n in earlier if n != name and n not in new.replicas)
        return replace(new, former_members=tuple(former)[-FORMER_MEMBERS_MAX:])

    def next_inactive(self, vm: VmRecord, state: messages.VmState, **changes: Any) -> VmRecord:
        """Like `next_version`, for a VM that no longer has an instance."""
        return self.next_version(vm, state=state, **_INACTIVE | changes)

    def own(self, vm_id: str) -> VmRecord | None:
        """The VM's record, if this member is its primary."""
        vm = self.by_id.get(vm_id)
        return vm if vm and vm.primary == self._member.name else None

    def recover(self, recovered: Iterable[StoredVm]) -> None:
        """Skips serials, because peers may have seen later records than the disk has."""
        for stored in recovered:
            vm = stored.vm
            self.by_id[vm.id], self._promised[vm.id] = vm, stored.promised
            self.incoming_leases[vm.id] = stored.incoming_lease
            is_active = vm.is_live or vm.state == "starting"
            if is_active and vm.primary == self._member.name and not vm.target:
                skipped = self._rng.randrange(_SERIALS_SKIPPED, 2 * _SERIALS_SKIPPED)
                self.by_id[vm.id] = replace(vm, serial=vm.serial + skipped)
                self._rpc.start(self._save_until_stored(vm.id))
        if self.by_id:
            self.send_full_sync()

    def update(self, vm: VmRecord) -> None:
        """Takes in a record that a crash may lose without harm. An outdated record is ignored."""
        if self._is_newer(vm):
            self._saving.pop(vm.id, None)
            self._set(vm)
            self._rpc.start(self._save_until_stored(vm.id))

    def amend(self, vm_id: str, **changes: Any) -> None:
        """Changes fields of a VM's record, unless another member has become its primary."""
        if vm := self.own(vm_id):
            self.update(self.next_version(vm, **changes))

    def update_durably(self, vm: VmRecord) -> Coroutine[bool]:
        """True if the record is on disk and still the latest. Otherwise nobody has seen it."""
        if not self._is_newer(vm):
            return False
        self._saving[vm.id] = vm
        is_saved = (yield self._save(vm.id)) is not None
        if self._saving.get(vm.id) is not vm:
            return False
        del self._saving[vm.id]
        if is_saved:
            self._set(vm)
        else:
            self._rpc.submit(self._save(vm.id))
        return is_saved

    def promise(self, promise: messages.RequestPromise) -> Coroutine[VmVote]:
        """A member without the record refuses, as it may have lost its promises with the record."""
        stored = self._stored(promise.id)
        if stored is None or promise.term <= max(stored.promised, stored.vm.term):
            return VmVote(False, stored)
        self._promised[promise.id] = promise.term
        is_saved = (yield self._save(promise.id)) is not None
        return VmVote(is_saved, self._stored(promise.id))

    def accept(self, vm: VmRecord) -> Coroutine[VmVote]:
        stored = self._stored(vm.id)
        if stored and (vm.term < stored.promised or vm.version < stored.vm.version):
            return VmVote(False, stored)
        self.update(vm)
        return VmVote((yield self._save(vm.id)) is not None, self._stored(vm.id))

    def note_migration(self, vm: VmRecord, lease: str) -> Coroutine[bool]:
        """Stores that the VM is on its way here, to show later that the disk has lost nothing."""
        self.update(vm)
        self.incoming_leases[vm.id] = lease
        return (yield self._save(vm.id)) is not None

    def drop(self, message: messages.DropVmRecord) -> None:
        vm = self.by_id.get(message.id)
        if vm and vm.version == message.version and vm.id not in self._saving:
            del self.by_id[vm.id]
            self._promised.pop(vm.id, None)
            self.incoming_leases.pop(vm.id, None)
            self._rpc.submit(EraseVm(vm.id))
            self._send_sync(dropped=(vm.id,))

    def send_full_sync(self) -> None:
        records = tuple(self.by_id.values())
        for first in range(0, len(records) or 1, _RECORDS_PER_SYNC):
            end = first + _RECORDS_PER_SYNC
            self._send_sync(*records[first:end], whole=not first, has_more=end < len(records))

    def _save_until_stored(self, vm_id: str) -> Coroutine[None]:
        """The root counts this copy, so it must reach the disk once that has room again."""
        if (yield self._save(vm_id)) is None and vm_id not in self._unsaved:
            self._unsaved.add(vm_id)
            yield Wait(_SAVE_RETRY_HEARTBEATS)
            while (yield self._save(vm_id)) is None:
                yield Wait(_SAVE_RETRY_HEARTBEATS)
            self._unsaved.discard(vm_id)

    def _stored(self, vm_id: str) -> StoredVm | None:
        vm = self.by_id.get(vm_id)
        return StoredVm(vm, self._promised.get(vm_id, 0)) if vm else None

    def _is_newer(self, vm: VmRecord) -> bool:
        known = self._saving.get(vm.id) or self.by_id.get(vm.id)
        return known is None or vm.version > known.version

    def _set(self, vm: VmRecord) -> None:
        earlier, self.by_id[vm.id] = self.by_id.get(vm.id, vm), vm
        self._send_sync(vm)
        self.on_change(vm, earlier)

    def _save(self, vm_id: str) -> SaveVm | EraseVm:
        vm = self._saving.get(vm_id) or self.by_id.get(vm_id)
        promised, incoming = self._promised.get(vm_id, 0), self.incoming_leases.get(vm_id, "")
        return SaveVm(StoredVm(vm, promised, incoming)) if vm else EraseVm(vm_id)

    def _send_sync(
        self,
        *vms: VmRecord,
        dropped: tuple[str, ...] = (),
        whole: bool = False,
        has_more: bool = False,
    ) -> None:
        name, whole = self._member.name, whole or not self._sync.serial
        sync = messages.VmSync(name, self._sync.next_serial(), vms, dropped, whole, has_more)
        self._outbox.send_to_root(sync)


def _has_quorum(vm: VmRecord, replies: Collection[object]) -> bool:
    return sum(isinstance(each, VmVote) and each.granted for each in replies) >= vm.quorum


def _collect_votes(
    vm: VmRecord, request: messages.RequestPromise | messages.AcceptVmRecord
) -> Coroutine[list[VmVote]]:
    """Returns as soon as a quorum has agreed, so that a dead replica delays nothing."""
    calls = [Call(address, request) for address in vm.replicas.values()]
    replies = yield Until(calls, partial(_has_quorum, vm))
    return [each for each in replies if isinstance(each, VmVote)]


def _newest(vm: VmRecord, votes: list[VmVote]) -> VmRecord:
    return max((vm, *(v.stored.vm for v in votes if v.stored)), key=lambda each: each.version)


def no_quorum_error(vm: VmRecord) -> Failure:
    return Failure(
        f"{vm.quorum} of the members that hold {vm.name}'s record ({', '.join(vm.replicas)}) must "
        "agree, and didn't; see `rackbank status`, and try again"
    )


def win_term(vm: VmRecord) -> Coroutine[VmRecord]:
    """Paxos phase 1: the latest record, in a term that only this member may write."""
    term = vm.term + 1
    for _ in range(_ROUNDS_MAX):
        votes = yield from _collect_votes(vm, messages.RequestPromise(vm.id, term))
        newest = _newest(vm, votes)
        has_same_replicas = newest.replicas.keys() == vm.replicas.keys()
        if _has_quorum(vm, votes) and has_same_replicas and newest.term < term:
            return replace(newest, term=term, replicas=vm.replicas)
        if len(votes) < vm.quorum:
            break
        term = 1 + max(term, newest.term, *(v.stored.promised for v in votes if v.stored))
        addresses = {name: vm.replicas.get(name, at) for name, at in newest.replicas.items()}
        vm = replace(newest, replicas=addresses)
    raise no_quorum_error(vm)


def replicate(vm: VmRecord) -> Coroutine[bool]:
    """Paxos phase 2: whether a quorum has accepted the record."""
    return _has_quorum(vm, (yield from _collect_votes(vm, messages.AcceptVmRecord(vm))))


def read_latest(vm: VmRecord) -> Coroutine[VmRecord | None]:
    """The latest record that a quorum knows. Nobody promises term 0, so this only reads."""
    votes = yield from _collect_votes(vm, messages.RequestPromise(vm.id, 0))
    return _newest(vm, votes) if len(votes) >= vm.quorum else None
