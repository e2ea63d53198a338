"""A node's leases. It is the authority on them, so nothing is booked twice, even by two roots.

A lease's CPUs and memory count as taken until its last process has gone.
"""

import math
from dataclasses import dataclass
from typing import assert_never

from rackbank.scheduling import events
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.directory_sync import SyncSender
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.leases import messages
from rackbank.scheduling.leases.task_queue import TaskOutcome, TaskUpdates
from rackbank.scheduling.limits import LEASES_PER_NODE_MAX
from rackbank.scheduling.links import ToNode
from rackbank.scheduling.resources import NO_RESOURCES
from rackbank.scheduling.staging.stager import Stager


@dataclass(slots=True)
class _NodeLease:
    grant: messages.CreateLease
    expires_at: float
    owner_address: str | None = None
    epoch: int = 0
    evict_at: float = math.inf
    ending: tuple[TaskOutcome, str] | None = None


class LeaseTable:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        permissions: AccessControl,
        supply: messages.NodeSpec,
        stager: Stager,
        job_sync: SyncSender,
        vm_sync: SyncSender,
    ) -> None:
        self._clock, self._outbox, self._member = clock, outbox, member
        self._permissions, self.spec, self._stager = permissions, supply, stager
        self._booked: dict[str, _NodeLease] = {}
        self._answered: list[str] = []
        self.fault = ""
        """Why the node is unfit for new work, if it is."""
        self._told_at, self._told = -math.inf, ("", "")
        self._pace_s = clock.heartbeat_s
        self._job_sync, self._vm_sync = job_sync, vm_sync

    @property
    def leases(self) -> tuple[messages.Lease, ...]:
        return tuple(each.grant.lease for each in self._booked.values())

    def recover(self, booking: messages.CreateLease) -> None:
        self._enter(booking)
        self.occupy(booking.lease.id, booking.user.uid)

    def occupy(self, lease: str, uid: int) -> messages.CreateLease | None:
        """Gives a VM's lease to an instance, once. From then on it can't expire or be taken."""
        booked = self._booked.get(lease)
        if not (booked and booked.grant.lease.is_vm and booked.grant.user.uid == uid):
            return None
        was_occupied, booked.expires_at = booked.expires_at == math.inf, math.inf
        return None if was_occupied else booked.grant

    def tick(self) -> None:
        clock = self._clock
        for booked in list(self._booked.values()):
            if clock.now >= booked.evict_at:
                self._end(booked, "preempted", "it was preempted")
            elif clock.now >= booked.expires_at:
                self._end(booked, "lost", "it expired, as nobody renewed it")
        if (self._member.root, self._why_closed()) != self._told or (
            clock.now - self._told_at >= self._pace_s
        ):
            self._outbox.defer(self.send_heartbeat)

    def set_interval(self, pace_s: float) -> None:
        if pace_s != self._pace_s:
            self._pace_s = pace_s
            self._outbox.defer(self.send_heartbeat)

    def on_health(self, fault: str) -> None:
        if fault != self.fault:
            self.fault = fault
            self._outbox.log("unhealthy" if fault else "healthy", warning=bool(fault), why=fault)
            self._outbox.defer(self.send_heartbeat)

    def on_message(self, address: str, message: ToNode) -> None:
        match message:
            case messages.CreateLease():
                self._answered.append(message.lease.id)
                self._outbox.defer(self.send_heartbeat if message.resize else self._tell_turnover)
                self._book(message)
            case messages.RenewLease():
                self._direct(address, message)
            case messages.ReleaseLease():
                booked = self._owned(message.lease, message.owner)
                if booked and message.epoch >= booked.epoch:
                    booked.owner_address = None
                    self._end(booked, "killed", "it was released")
            case messages.EvictLease():
                booked = self._booked.get(message.lease)
                if booked and booked.evict_at == math.inf and not booked.grant.lease.is_vm:
                    self._evict(booked)
            case _:
                assert_never(message)

    def on_updates(self, lease: str, tidings: TaskUpdates) -> None:
        self._account(self._booked[lease], tidings)

    def on_runner_ended(self, ended: events.RunnerEnded) -> None:
        booked = self._booked.pop(ended.lease)
        self._stager.on_orders(booked.grant, ())
        if booked.owner_address:
            outcome, reason = booked.ending or (ended.outcome, ended.reason)
            over = messages.LeaseEnded(ended.lease, booked.grant.lease.owner, outcome, reason)
            self._outbox.send(booked.owner_address, over)
        self._outbox.defer(self._tell_turnover)

    def send_heartbeat(self) -> None:
        closed = self._why_closed()
        answered, self._answered = tuple(self._answered), []
        self._told_at, self._told = self._clock.now, (self._member.root or "", closed)
        card, price = self._member.info, round(self._stager.throttle.prices.highest, 2)
        standing = card, self.spec, self.leases, self._pace_s, self._job_sync.serial
        self._outbox.send_to_root(
            messages.NodeHeartbeat(*standing, answered, closed, price, self._vm_sync.serial)
        )

    def _tell_turnover(self) -> None:
        answered, self._answered = tuple(self._answered), []
        self._outbox.send_to_root(
            messages.ShortHeartbeat(self._member.name, tuple(self._booked), answered)
        )

    def _why_closed(self) -> str:
        if self._member.is_drained:
            return "it is drained"
        return self.fault if self._permissions.jobs_enabled else "jobs are off"

    def _book(self, booking: messages.CreateLease) -> None:
        outbox, lease = self._outbox, booking.lease
        earlier = self._owned(lease.id, lease.owner)
        if booking.resize != (lease.id in self._booked) or (booking.resize and not earlier):
            return
        if objection := self._objection_to(booking, earlier):
            outbox.log("lease_refused", lease=lease.id, owner=lease.owner, why=objection)
        elif earlier:
            earlier.grant = booking
            outbox.emit(events.ResizeRunner(lease))
            self._account(earlier)
        else:
            self._enter(booking)
            if not lease.is_vm:
                outbox.emit(events.StartRunner(booking))

    def _enter(self, booking: messages.CreateLease) -> None:
        self._booked[booking.lease.id] = _NodeLease(booking, self._clock.now + booking.lifetime_s)

    def _objection_to(self, booking: messages.CreateLease, earlier: _NodeLease | None) -> str:
        lease = booking.lease
        if earlier and lease.size.fits(earlier.grant.lease.size):
            return ""
        taken = NO_RESOURCES
        for each in self._booked.values():
            taken = taken if each is earlier else taken.plus(each.grant.lease.size)
        if not taken.plus(lease.size).fits(self.spec.capacity):
            return "there is no room"
        if not earlier and len(self._booked) >= LEASES_PER_NODE_MAX:
            return "it has as many leases as it may"
        if lease.node != self._member.name:
            return "it is for another node"
        if self.spec.only_uid not in (None, booking.user.uid):
            return "this agent can't become another user"
        return self._why_closed() or self._permissions.denial(booking.user, lease.service_class)

    def _owned(self, lease: str, owner: str) -> _NodeLease | None:
        booked = self._booked.get(lease)
        return booked if booked and booked.grant.lease.owner == owner else None

    def _direct(self, address: str, direct: messages.RenewLease) -> None:
        instruction = direct.instruction
        if (booked := self._owned(direct.lease, direct.owner)) is None:
            reason = "the node no longer has it"
            self._outbox.send(
                address, messages.LeaseEnded(direct.lease, direct.owner, "lost", reason)
            )
        elif instruction.epoch >= booked.epoch:
            booked.owner_address, booked.epoch = address, instruction.epoch
            booked.expires_at = self._clock.now + booked.grant.lifetime_s
            if not booked.ending:
                self._outbox.emit(events.InstructRunner(direct.lease, instruction))
                self._stager.on_orders(booked.grant, instruction.orders)
            if instruction.repeat:  # The runner shares its class's CPU, and may be slow to speak.
                self._account(booked)

    def _account(self, booked: _NodeLease, tidings: TaskUpdates | None = None) -> None:
        if booked.owner_address:
            lease, evicted = booked.grant.lease, booked.evict_at < math.inf
            account = messages.LeaseStatus(lease.id, lease.owner, lease.size, tidings, evicted)
            self._outbox.send(booked.owner_address, account)

    def _evict(self, booked: _NodeLease) -> None:
        lease = booked.grant.lease
        grace_s = self._member.policy.jobs.grace
        # A beat more, for the task's last words to reach its owner.
        booked.evict_at = self._clock.now + grace_s + self._clock.heartbeat_s
        self._outbox.log("lease_preempted", lease=lease.id, owner=lease.owner)
        self._outbox.emit(events.EvictRunner(lease.id, grace_s))
        self._account(booked)

    def _end(self, booked: _NodeLease, outcome: TaskOutcome, reason: str) -> None:
        if booked.grant.lease.is_vm:
            if booked.expires_at < math.inf:
                self.on_runner_ended(events.RunnerEnded(booked.grant.lease.id))
        elif not booked.ending:
            booked.ending = outcome, reason
            self._outbox.emit(events.StopRunner(booked.grant.lease.id))
