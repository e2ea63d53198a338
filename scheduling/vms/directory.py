"""The root's list of VMs. It stores nothing, and passes the latest records on to who needs them."""

import heapq
import random
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from rackbank.common.errors import BadInput, Failure, quoted
from rackbank.scheduling import limits
from rackbank.scheduling.allocator.node_selection import spread_replicas
from rackbank.scheduling.allocator.pool import NodePool
from rackbank.scheduling.directory_sync import SyncReceiver
from rackbank.scheduling.environment import SchedulerClock, SchedulerOutbox
from rackbank.scheduling.vms import messages
from rackbank.scheduling.vms.messages import VmRecord

RESERVED_BEATS = 5
QUIET_BEATS = 5
"""A record is forgotten only once it has stood this long, and so every census has come."""
TOMBSTONE_S = 30 * 86400
"""A destroyed VM is remembered for a member that may still run it, but not for longer."""
HOLDER_SILENT_BEATS = 300
REVIEW_BEATS = 30
PAGE = 200


@dataclass(slots=True)
class _Entry:
    vm: VmRecord
    changed_at: float
    copies: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The version that each member has."""


class VmDirectory:
    def __init__(
        self, clock: SchedulerClock, outbox: SchedulerOutbox, rng: random.Random, pool: NodePool
    ) -> None:
        self._clock, self._outbox, self._rng, self._pool = clock, outbox, rng, pool
        self._entries: dict[str, _Entry] = {}
        self._by_name: dict[str, dict[str, VmRecord]] = {}
        self._by_user: Counter[int] = Counter()
        """Both are of those that aren't destroyed."""
        self._unsettled: dict[str, None] = {}
        self._reserved: dict[str, tuple[str, float]] = {}
        self._began_at = self._reviewed_at = clock.now
        self.sync = SyncReceiver()

    def _has_heard(self, name: str) -> bool:
        node = self._pool.nodes.get(name)
        if node is None or node.is_silent:
            return False
        # A census may be ahead of the stock, but one of another start is nowhere near.
        return 0 <= self.sync.serial_of(name) - node.heartbeat.vm_sync_serial < 1 << 20

    def on_sync(self, census: messages.VmSync) -> None:
        member, ids = census.member, (vm.id for vm in census.vms)
        for vm in census.vms:
            if vm.id not in self._entries:
                self._entries[vm.id] = _Entry(vm, self._clock.now)
                self._list(vm)
            self._entries[vm.id].copies[member], self._unsettled[vm.id] = vm.version, None
            self.on_changed(vm)
        for vm_id in self.sync.apply(
            member, census.serial, ids, census.dropped, whole=census.whole
        ):
            del self._entries[vm_id].copies[member]
            self._unsettled[vm_id] = None

    def on_changed(self, vm: VmRecord) -> None:
        if (entry := self._entries.get(vm.id)) and vm.version > entry.vm.version:
            self._unlist(entry.vm)
            self._list(vm)
            entry.vm, entry.changed_at, self._unsettled[vm.id] = vm, self._clock.now, None
            self._spread(entry)

    def register(self, enrol: messages.RegisterVm) -> dict[str, str]:
        """Its holders."""
        clock, name = self._clock, enrol.name
        self._reserved = {n: r for n, r in self._reserved.items() if r[1] > clock.now}
        holder = self._reserved.get(name, (enrol.id,))[0]
        is_reserved = holder != enrol.id and holder not in self._entries
        if is_reserved or self._by_name.get(name, {}).keys() - {enrol.id}:
            raise BadInput(f"there is already a VM called {quoted(name)}; choose another name")
        if name in self._pool.nodes:
            raise BadInput(f"a member is called {quoted(name)}; choose another name")
        if self._by_user[enrol.user.uid] >= limits.VMS_PER_USER_MAX:
            raise Failure(f"a user has up to {limits.VMS_PER_USER_MAX:,} VMs; destroy some")
        if self._by_user.total() >= limits.VMS_MAX:
            raise Failure(f"a cluster has up to {limits.VMS_MAX:,} VMs; destroy some")
        holders = spread_replicas(self._pool, self._rng, ())
        self._reserved[name] = enrol.id, clock.now + RESERVED_BEATS * clock.heartbeat_s
        return holders

    def find(self, search: messages.FindVms) -> messages.VmsFound:
        found: Collection[VmRecord]
        if search.name is None:
            everyones = (vm for named in self._by_name.values() for vm in named.values())
            found = [vm for vm in everyones if vm.id > search.after]
        elif (entry := self._entries.get(search.name)) and entry.vm.state != "destroyed":
            found = [entry.vm]
        else:
            found = self._by_name.get(search.name, {}).values()
        page = heapq.nsmallest(PAGE, found, key=lambda vm: vm.id)
        names = {n for vm in page for n in (vm.primary, vm.node, vm.heir.node if vm.heir else "")}
        addresses = {name: self._address(name) for name in sorted(names) if self._is_up(name)}
        return messages.VmsFound(tuple(map(self._current, page)), addresses, len(found) > PAGE)

    def tick(self) -> None:
        clock = self._clock
        if clock.now - self._reviewed_at >= REVIEW_BEATS * clock.heartbeat_s:
            self._reviewed_at = clock.now
            self._unsettled.update(dict.fromkeys(self._entries))
            for entry in self._entries.values():
                self._mend_holders(entry.vm)
        for vm_id in list(self._unsettled):
            entry = self._entries[vm_id]
            is_quiet = clock.now - entry.changed_at >= QUIET_BEATS * clock.heartbeat_s
            if not entry.copies:
                self._unlist(entry.vm)
                del self._entries[vm_id], self._unsettled[vm_id]
            elif not self._spread(entry) and is_quiet and not self._prune(entry):
                del self._unsettled[vm_id]

    def _list(self, vm: VmRecord) -> None:
        if vm.state != "destroyed":
            self._by_name.setdefault(vm.name, {})[vm.id] = vm
            self._by_user[vm.user.uid] += 1

    def _unlist(self, vm: VmRecord) -> None:
        if vm.state != "destroyed":
            self._by_user[vm.user.uid] -= 1
            del self._by_name[vm.name][vm.id]
            if not self._by_name[vm.name]:
                del self._by_name[vm.name]

    def _is_up(self, name: str) -> bool:
        return name in self._pool.nodes and not self._pool.nodes[name].is_silent

    def _address(self, name: str) -> str:
        return self._pool.nodes[name].address

    def _current(self, vm: VmRecord) -> VmRecord:
        moved = {name: self._address(name) for name in vm.holders if name in self._pool.nodes}
        return replace(vm, holders=vm.holders | moved)

    def _needers(self, vm: VmRecord) -> tuple[str, ...]:
        return () if vm.state == "destroyed" else (*vm.holders, vm.primary, vm.node)

    def _spread(self, entry: _Entry) -> bool:
        """Whether any was behind."""
        vm, copies = entry.vm, entry.copies
        names = dict.fromkeys((*copies, *self._needers(vm)))
        behind = [n for n in names if copies.get(n, (0, 0)) < vm.version and self._is_up(n)]
        for name in behind:
            self._outbox.send(self._address(name), messages.UpdateVmRecord(vm))
        return bool(behind)

    def _prune(self, entry: _Entry) -> bool:
        """Only once nobody could bring an earlier record back. Says whether any copy is spare."""
        vm = entry.vm
        involved = {*vm.holders, *vm.former_members, *entry.copies, vm.primary, vm.node} - {""}
        is_old = vm.state == "destroyed" and self._clock.wall_s - vm.changed_at > TOMBSTONE_S
        if not (is_old or all(map(self._has_heard, involved))):
            return False
        spare = [n for n in entry.copies if n not in self._needers(vm) and self._is_up(n)]
        for name in spare:
            self._outbox.send(self._address(name), messages.DropVmRecord(vm.id, vm.version))
        return bool(spare)

    def _mend_holders(self, vm: VmRecord) -> None:
        """One that has long been silent is dropped, and where there are too few, one is added."""
        nodes = self._pool.nodes
        up = {name: self._address(name) for name in vm.holders if self._is_up(name)}
        writer = vm.primary if vm.is_live else next(iter(up), "")
        is_steady = vm.state not in ("starting", "destroyed") and not vm.heir
        if not (is_steady and vm.quorum <= len(up) < limits.REPLICAS and self._is_up(writer)):
            return
        if not any(name not in up and self._is_up(name) for name in nodes):
            return
        if silent := [name for name in vm.holders if name not in up]:
            heard_at = nodes[silent[0]].last_heartbeat_at if silent[0] in nodes else self._began_at
            if self._clock.now - heard_at < HOLDER_SILENT_BEATS * self._clock.heartbeat_s:
                return
        else:
            name = next(iter(spread_replicas(self._pool, self._rng, tuple(up))))
            up[name] = self._address(name)
        self._outbox.send(self._address(writer), messages.ChangeReplicas(self._current(vm), up))
