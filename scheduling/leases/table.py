"""The table of one node's leases, and the heartbeats that report them to the root.

The node is the authority on its leases. It checks each new lease's room and rights itself, so even
two roots can't overcommit it. A lease's resources stay taken until its last process has gone.
"""

import math
from dataclasses import dataclass, replace
from typing import assert_never

from rackbank.scheduling import events
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.directory_sync import SyncSender
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.leases import messages
from rackbank.scheduling.leases.task_queue import TaskOutcome, TaskUpdates
from rackbank.scheduling.limits import LEASES_PER_NODE_MAX
from rackbank.scheduling.links import ToNode
from rackbank.scheduling.resources import Resources, millicores_of, total_of
from rackbank.scheduling.staging.stager import Stager


@dataclass(slots=True)
class _NodeLease:
    """One lease, as its node knows it. `create` is the message that made or last resized it."""

    create: messages.CreateLease
    expires_at: float
    owner_address: str | None = None
    epoch: int = 0
    evict_at: float = math.inf
    ending: tuple[TaskOutcome, str] | None = None
    """The outcome and reason to report, once the runner has been told to stop."""


@dataclass(eq=False)
class LeaseTable:
    """Creates, renews, evicts and ends a node's leases, and relays between owners and runners."""

    clock: SchedulerClock
    outbox: SchedulerOutbox
    member: MemberView
    permissions: AccessControl
    spec: messages.NodeSpec
    stager: Stager
    job_sync: SyncSender
    vm_sync: SyncSender

    def __post_init__(self) -> None:
        self.fault = ""
        """Why the node's health check fails, if it does."""
        self._failed_programs: messages.FailedPrograms = ()
        self._entries: dict[str, _NodeLease] = {}
        self._answered: list[str] = []
        self._cpus = self.member.info.cpus
        self._interval_s = self.clock.heartbeat_s
        self._sent_at, self._sent = -math.inf, ("", "")
        """The time of the last heartbeat; and the root that it went to, and its `closed_reason`."""

    @property
    def leases(self) -> tuple[messages.Lease, ...]:
        return tuple(each.create.lease for each in self._entries.values())

    def recover(self, create: messages.CreateLease) -> None:
        """Takes back a lease from before the agent's restart."""
        self._add(create)
        self.occupy(create.lease.id, create.user.uid)

    def occupy(self, lease: str, uid: int) -> messages.CreateLease | None:
        """Gives a VM's lease to an instance, once. The lease then can't expire or be released."""
        entry = self._entries.get(lease)
        if not (entry and entry.create.lease.is_vm and entry.create.user.uid == uid):
            return None
        was_occupied, entry.expires_at = entry.expires_at == math.inf, math.inf
        return None if was_occupied else entry.create

    def tick(self) -> None:
        now = self.clock.now
        for entry in list(self._entries.values()):
            if now >= entry.evict_at:
                self._end(entry, "preempted", "it was preempted")
            elif now >= entry.expires_at:
                self._end(entry, "lost", "it expired, as nobody renewed it")
        has_changed = (self.member.root, self._closed_reason()) != self._sent
        if self.member.info.cpus != self._cpus:  # Leases that no longer fit run on to their end.
            self._cpus, has_changed = self.member.info.cpus, True
            capacity = Resources(millicores_of(self._cpus), self.spec.capacity.memory)
            self.spec = replace(self.spec, capacity=capacity)
        if has_changed or now - self._sent_at >= self._interval_s:
            self.outbox.defer(self.send_heartbeat)

    def on_response(self, response: messages.HeartbeatResponse) -> None:
        self._failed_programs = response.failed_programs
        if response.interval_s != self._interval_s:
            self._interval_s = response.interval_s
            self.outbox.defer(self.send_heartbeat)

    def on_health(self, fault: str) -> None:
        if fault != self.fault:
            self.fault = fault
            self.outbox.log("unhealthy" if fault else "healthy", warning=bool(fault), why=fault)
            self.outbox.defer(self.send_heartbeat)

    def on_message(self, address: str, message: ToNode) -> None:
        match message:
            case messages.CreateLease():
                self._answered.append(message.lease.id)
                confirm = self.send_heartbeat if message.resize else self._send_short_heartbeat
                self.outbox.defer(confirm)
                self._create(message)
            case messages.RenewLease():
                self._renew(address, message)
            case messages.ReleaseLease():
                entry = self._owned(message.lease, message.owner)
                if entry and message.epoch >= entry.epoch:
                    entry.owner_address = None
                    self._end(entry, "killed", "it was released")
            case messages.EvictLease():
                entry = self._entries.get(message.lease)
                if entry and entry.evict_at == math.inf and not entry.create.lease.is_vm:
                    self._evict(entry)
            case _:
                assert_never(message)

    def on_updates(self, lease: str, updates: TaskUpdates) -> None:
        self._send_status(self._entries[lease], updates)

    def on_runner_ended(self, ended: events.RunnerEnded) -> None:
        entry = self._entries.pop(ended.lease)
        self.stager.on_orders(entry.create, ())
        if entry.owner_address:
            outcome, reason = entry.ending or (ended.outcome, ended.reason)
            message = messages.LeaseEnded(ended.lease, entry.create.lease.owner, outcome, reason)
            self.outbox.send(entry.owner_address, message)
        self.outbox.defer(self._send_short_heartbeat)

    def send_heartbeat(self) -> None:
        heartbeat = messages.NodeHeartbeat(
            self.member.info,
            self.spec,
            self.leases,
            self._interval_s,
            self.job_sync.serial,
            tuple(self._answered),
            self._closed_reason(),
            round(self.stager.throttle.prices.highest, 2),
            self.vm_sync.serial,
            self._failed_programs,
        )
        self._answered, self._sent_at = [], self.clock.now
        self._sent = self.member.root or "", heartbeat.closed_reason
        self.outbox.send_to_root(heartbeat)

    def _send_short_heartbeat(self) -> None:
        leases, answered, self._answered = tuple(self._entries), tuple(self._answered), []
        self.outbox.send_to_root(messages.ShortHeartbeat(self.member.name, leases, answered))

    def _closed_reason(self) -> str:
        if self.member.is_drained:
            return "it is drained"
        return self.fault if self.permissions.jobs_enabled else "jobs are off"

    def _create(self, create: messages.CreateLease) -> None:
        outbox, lease = self.outbox, create.lease
        existing = self._owned(lease.id, lease.owner)
        if create.resize != (lease.id in self._entries) or (create.resize and not existing):
            return
        if refusal := self._refusal(create, existing):
            outbox.log("lease_refused", lease=lease.id, owner=lease.owner, why=refusal)
        elif existing:
            existing.create = create
            outbox.emit(events.ResizeRunner(lease))
            self._send_status(existing)
        else:
            self._add(create)
            if not lease.is_vm:
                outbox.emit(events.StartRunner(create))

    def _add(self, create: messages.CreateLease) -> None:
        self._entries[create.lease.id] = _NodeLease(create, self.clock.now + create.lifetime_s)

    def _refusal(self, create: messages.CreateLease, existing: _NodeLease | None) -> str:
        """Why the lease can't be created or resized, or "". Shrinking is always allowed."""
        lease = create.lease
        if existing and lease.size.fits(existing.create.lease.size):
            return ""
        others = (e.create.lease.size for e in self._entries.values() if e is not existing)
        if not total_of(others).plus(lease.size).fits(self.spec.capacity):
            return "there is no room"
        if not existing and len(self._entries) >= LEASES_PER_NODE_MAX:
            return "it has as many leases as it may"
        if lease.node != self.member.name:
            return "it is for another node"
        if self.spec.only_uid not in (None, create.user.uid):
            return "this agent can't become another user"
        return self._closed_reason() or self.permissions.denial(create.user, lease.service_class)

    def _owned(self, lease: str, owner: str) -> _NodeLease | None:
        entry = self._entries.get(lease)
        return entry if entry and entry.create.lease.owner == owner else None

    def _renew(self, address: str, renewal: messages.RenewLease) -> None:
        instruction = renewal.instruction
        if (entry := self._owned(renewal.lease, renewal.owner)) is None:
            reason = "the node no longer has it"
            ended = messages.LeaseEnded(renewal.lease, renewal.owner, "lost", reason)
            self.outbox.send(address, ended)
        elif instruction.epoch >= entry.epoch:
            entry.owner_address, entry.epoch = address, instruction.epoch
            entry.expires_at = self.clock.now + entry.create.lifetime_s
            if not entry.ending:
                self.outbox.emit(events.InstructRunner(renewal.lease, instruction))
                self.stager.on_orders(entry.create, instruction.orders)
            if instruction.repeat:  # The runner shares its class's CPU, and may be slow to answer.
                self._send_status(entry)

    def _send_status(self, entry: _NodeLease, updates: TaskUpdates | None = None) -> None:
        if entry.owner_address:
            lease, evicted = entry.create.lease, entry.evict_at < math.inf
            status = messages.LeaseStatus(lease.id, lease.owner, lease.size, updates, evicted)
            self.outbox.send(entry.owner_address, status)

    def _evict(self, entry: _NodeLease) -> None:
        lease, grace_s = entry.create.lease, self.member.policy.jobs.grace
        # One more interval lets the task's last output reach its owner.
        entry.evict_at = self.clock.now + grace_s + self.clock.heartbeat_s
        self.outbox.log("lease_preempted", lease=lease.id, owner=lease.owner)
        self.outbox.emit(events.EvictRunner(lease.id, grace_s))
        self._send_status(entry)

    def _end(self, entry: _NodeLease, outcome: TaskOutcome, reason: str) -> None:
        if entry.create.lease.is_vm:
            if entry.expires_at < math.inf:
                self.on_runner_ended(events.RunnerEnded(entry.create.lease.id))
        elif not entry.ending:
            entry.ending = outcome, reason
            self.outbox.emit(events.StopRunner(entry.create.lease.id))
