"""The root's directory of VMs, which is rebuilt from members' syncs and never stored."""

import heapq
import random
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from rackbank.common.errors import BadInput, Failure, quoted
from rackbank.scheduling import limits
from rackbank.scheduling.allocator.pool import spread_replicas
from rackbank.scheduling.departures import Backoff, Departures
from rackbank.scheduling.directory_sync import SyncReceiver
from rackbank.scheduling.environment import SchedulerClock, SchedulerOutbox
from rackbank.scheduling.vms import messages
from rackbank.scheduling.vms.messages import VmRecord

NAME_RESERVED_HEARTBEATS = 5
QUIET_HEARTBEATS = 5
"""Spare copies are dropped once a record is unchanged this long, so that all syncs are in."""
TOMBSTONE_S = 30 * 86400
"""The longest that a destroyed VM is remembered for a member that may still run it."""
PAGE_VMS = 200


@dataclass(slots=True)
class _VmEntry:
    """A VM's latest record, and in `copies` the version that each member has."""

    vm: VmRecord
    changed_at: float
    copies: dict[str, tuple[int, int]] = field(default_factory=dict)
    backoff: Backoff = field(default_factory=Backoff)


class VmDirectory:
    """Finds VMs by name, sends members the records that they lack, and replaces lost replicas."""

    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        rng: random.Random,
        departures: Departures,
    ) -> None:
        self._clock, self._outbox, self._rng, self._pool = clock, outbox, rng, departures.pool
        self._departures = departures
        self._is_up, self._address = departures.is_up, departures.address
        self._entries: dict[str, _VmEntry] = {}
        self._by_name: dict[str, dict[str, VmRecord]] = {}
        self._by_user: Counter[int] = Counter()
        """This count and `_by_name` leave out destroyed VMs."""
        self._dirty: dict[str, None] = {}
        self._reserved: dict[str, tuple[str, float]] = {}
        self._reviews = 0
        self.sync = SyncReceiver()

    def on_sync(self, sync: messages.VmSync) -> None:
        member, ids = sync.member, (vm.id for vm in sync.vms)
        for vm in sync.vms:
            if vm.id not in self._entries:
                self._entries[vm.id] = _VmEntry(vm, self._clock.now)
                self._index(vm)
            self._entries[vm.id].copies[member], self._dirty[vm.id] = vm.version, None
            self.on_changed(vm)
        for vm_id in self.sync.apply(
            member, sync.serial, ids, sync.dropped, whole=sync.whole, has_more=sync.has_more
        ):
            del self._entries[vm_id].copies[member]
            self._dirty[vm_id] = None

    def on_changed(self, vm: VmRecord) -> None:
        if (entry := self._entries.get(vm.id)) and vm.version > entry.vm.version:
            self._unindex(entry.vm)
            self._index(vm)
            entry.vm, entry.changed_at, self._dirty[vm.id] = vm, self._clock.now, None
            entry.backoff = Backoff()
            self._update_stale_copies(entry)

    def register(self, request: messages.RegisterVm) -> dict[str, str]:
        """Reserves a new VM's name, and returns its replicas."""
        clock, name = self._clock, request.name
        self._reserved = {n: r for n, r in self._reserved.items() if r[1] > clock.now}
        reserved_for = self._reserved.get(name, (request.id,))[0]
        is_reserved = reserved_for != request.id and reserved_for not in self._entries
        if is_reserved or self._by_name.get(name, {}).keys() - {request.id}:
            raise BadInput(f"there is already a VM called {quoted(name)}; choose another name")
        if name in self._pool.nodes:
            raise BadInput(f"a member is called {quoted(name)}; choose another name")
        if self._by_user[request.user.uid] >= limits.VMS_PER_USER_MAX:
            raise Failure(f"a user has up to {limits.VMS_PER_USER_MAX:,} VMs; destroy some")
        if self._by_user.total() >= limits.VMS_MAX:
            raise Failure(f"a cluster has up to {limits.VMS_MAX:,} VMs; destroy some")
        replicas = spread_replicas(self._pool, self._rng, ())
        self._reserved[name] = request.id, clock.after(NAME_RESERVED_HEARTBEATS)
        return replicas

    def find(self, request: messages.FindVms) -> messages.VmsFound:
        found: Collection[VmRecord]
        if request.name is None:
            all_vms = (vm for named in self._by_name.values() for vm in named.values())
            found = [vm for vm in all_vms if vm.id > request.after]
        elif (entry := self._entries.get(request.name)) and entry.vm.state != "destroyed":
            found = [entry.vm]
        else:
            found = self._by_name.get(request.name, {}).values()
        page = heapq.nsmallest(PAGE_VMS, found, key=lambda vm: vm.id)
        names = {name for vm in page for name in (vm.primary, vm.node)}
        names |= {vm.target.node for vm in page if vm.target}
        addresses = {name: self._address(name) for name in sorted(names) if self._is_up(name)}
        has_more = len(found) > PAGE_VMS
        stranded = tuple(vm.id for vm in page if self._is_stranded(vm))
        return messages.VmsFound(tuple(map(self._readdressed, page)), addresses, has_more, stranded)

    def unsettled(self, names: Collection[str]) -> int:
        """How many of these members' VMs are still being given other replicas."""
        return sum(map(self._repair_replicas, self._involving(names)))

    def stranded(self, names: Collection[str]) -> list[str]:
        vms = (entry.vm for entry in self._involving(names))
        return [vm.name for vm in vms if vm.state != "destroyed" and self._is_stranded(vm)]

    def only_on(self, names: Collection[str]) -> list[str]:
        """The VMs whose record only these members have."""
        entries = (e for e in self._involving(names) if e.copies and e.vm.state != "destroyed")
        return [each.vm.name for each in entries if all(name in names for name in each.copies)]

    def tick(self) -> None:
        clock = self._clock
        if self._reviews != self._departures.reviews:
            self._reviews = self._departures.reviews
            self._dirty.update(dict.fromkeys(self._entries))
        for vm_id in list(self._dirty):
            entry = self._entries[vm_id]
            is_quiet = clock.now - entry.changed_at >= QUIET_HEARTBEATS * clock.heartbeat_s
            if not entry.copies:
                self._unindex(entry.vm)
                del self._entries[vm_id], self._dirty[vm_id]
            elif self._update_stale_copies(entry) | self._repair_replicas(entry):
                continue
            elif is_quiet and not self._prune(entry):
                del self._dirty[vm_id]

    def _index(self, vm: VmRecord) -> None:
        if vm.state != "destroyed":
            self._by_name.setdefault(vm.name, {})[vm.id] = vm
            self._by_user[vm.user.uid] += 1

    def _unindex(self, vm: VmRecord) -> None:
        if vm.state != "destroyed":
            self._by_user[vm.user.uid] -= 1
            del self._by_name[vm.name][vm.id]
            if not self._by_name[vm.name]:
                del self._by_name[vm.name]

    def _is_synced(self, name: str) -> bool:
        if not self._is_up(name):
            return False
        # A sync may be a little ahead of the heartbeat. Serials from before a restart are far off.
        ahead = self.sync.serial_of(name) - self._pool.nodes[name].heartbeat.vm_sync_serial
        return 0 <= ahead < 1 << 20

    def _is_stranded(self, vm: VmRecord) -> bool:
        return sum(not self._departures.is_gone(name) for name in vm.replicas) < vm.quorum

    def _is_old(self, vm: VmRecord) -> bool:
        return vm.state == "destroyed" and self._clock.wall_s - vm.changed_at > TOMBSTONE_S

    def _involving(self, names: Collection[str]) -> list[_VmEntry]:
        wanted = set(names)
        return [
            each
            for each in self._entries.values()
            if not wanted.isdisjoint((*each.copies, *each.vm.replicas, *each.vm.former_members))
        ]

    def _readdressed(self, vm: VmRecord) -> VmRecord:
        moved = {name: self._address(name) for name in vm.replicas if name in self._pool.nodes}
        return replace(vm, replicas=vm.replicas | moved)

    def _members_needing(self, vm: VmRecord) -> tuple[str, ...]:
        return () if vm.state == "destroyed" else (*vm.replicas, vm.primary, vm.node)

    def _update_stale_copies(self, entry: _VmEntry) -> bool:
        """Sends the record to each member that is behind, and says whether any was."""
        vm, copies = entry.vm, entry.copies
        names = dict.fromkeys((*copies, *self._members_needing(vm)))
        behind = [n for n in names if copies.get(n, (0, 0)) < vm.version and self._is_up(n)]
        for name in behind:
            self._outbox.send(self._address(name), messages.UpdateVmRecord(vm))
        return bool(behind)

    def _prune(self, entry: _VmEntry) -> bool:
        """Drops spare copies once nobody can bring back an earlier record. True if any was."""
        vm = entry.vm
        involved = {*vm.replicas, *vm.former_members, *entry.copies, vm.primary, vm.node} - {""}
        if vm.operation or vm.target:  # A migration's target needs its copy.
            return False
        if not (self._is_old(vm) or all(map(self._is_synced, involved))):
            return False
        spare = [n for n in entry.copies if n not in self._members_needing(vm) and self._is_up(n)]
        for name in spare:
            self._outbox.send(self._address(name), messages.DropVmRecord(vm.id, vm.version))
        return bool(spare)

    def _repair_replicas(self, entry: _VmEntry) -> bool:
        """Takes the next step towards three replicas that stay. Returns whether there is one."""
        vm, departures = entry.vm, self._departures
        up = [name for name in vm.replicas if self._is_up(name)]
        writer = vm.primary if vm.is_live else max(up, key=departures.is_staying, default="")
        is_steady = vm.state not in ("starting", "destroyed") and not vm.target
        if not (is_steady and self._is_up(writer)):
            return self._add_spare_copies(entry)
        leaving, is_forced = departures.leaving(vm.replicas, vm.quorum), len(up) < vm.quorum
        if is_forced and not self._may_force(vm):
            return self._add_spare_copies(entry)
        if is_forced:
            names = up or [writer]
        elif not leaving and len(vm.replicas) == limits.REPLICAS:
            return any(entry.copies.get(name, (0, 0)) < vm.version for name in up)
        elif not (new := departures.choose(f"{vm.id} {vm.serial}", up, vm.replicas, 1)):
            return False
        elif len(vm.replicas) == limits.REPLICAS:
            names = [name for name in vm.replicas if name != leaving[0]]
        else:
            names = [*vm.replicas, *new]
        if all(map(self._is_up, names)) and entry.backoff.take_turn(self._clock):
            replicas = {name: self._address(name) for name in names}
            change = messages.ChangeReplicas(self._readdressed(vm), replicas, is_forced)
            self._outbox.send(self._address(writer), change)
        return True

    def _may_force(self, vm: VmRecord) -> bool:
        """Whether the writer surely has the latest record, though most replicas are forgotten.

        A live VM's primary has. So has one of two replicas, if no silent member may know better.
        The other must have stopped, or it could be doing the same beyond a partition.
        """
        unsure = () if vm.is_live else (*vm.former_members, vm.primary, *self._pool.nodes)
        is_forgotten = self._departures.is_forgotten
        is_heard = self._is_up if vm.is_live else self._is_synced
        is_last = len(vm.replicas) == 2 and any(map(self._departures.is_stopped, vm.replicas))
        return (vm.is_live or is_last) and all(
            is_forgotten(name) or is_heard(name) for name in (*vm.replicas, *unsure)
        )

    def _add_spare_copies(self, entry: _VmEntry) -> bool:
        """Keeps three copies of a record whose replicas can't be changed."""
        vm, departures = entry.vm, self._departures
        involved = (*vm.replicas, *vm.former_members, vm.primary)
        if self._is_old(vm) or not any(map(departures.is_gone, involved)):
            return False
        kept = [name for name in entry.copies if departures.is_staying(name)]
        added = departures.choose(vm.id, kept, kept, limits.REPLICAS - len(kept))
        for name in added:
            self._outbox.send(self._address(name), messages.UpdateVmRecord(vm))
        return bool(added)
