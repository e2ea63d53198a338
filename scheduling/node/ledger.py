"""A node's leases. It is the authority on them, so nothing is booked twice, even by two roots.

A lease's CPUs and memory count as taken until its last process has gone.
"""

import math
from dataclasses import dataclass
from typing import assert_never

from rackbank.scheduling import events
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.directory_sync import SyncSender
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.limits import LEASES_PER_NODE_MAX
from rackbank.scheduling.node.task_queue import Outcome, Tidings
from rackbank.scheduling.resources import NOTHING
from rackbank.scheduling.staging.stager import Stager
from rackbank.scheduling.wire import leases
from rackbank.scheduling.wire.links import ToNode


@dataclass(slots=True)
class _Booked:
    booking: leases.Book
    expires_at: float
    owner_address: str | None = None
    epoch: int = 0
    evict_at: float = math.inf
    ending: tuple[Outcome, str] | None = None


class Ledger:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        permissions: AccessControl,
        supply: leases.Supply,
        stager: Stager,
        job_sync: SyncSender,
        vm_sync: SyncSender,
    ) -> None:
        self._clock, self._outbox, self._member = clock, outbox, member
        self._permissions, self.supply, self._stager = permissions, supply, stager
        self._booked: dict[str, _Booked] = {}
        self._answered: list[str] = []
        self.fault = ""
        """Why the node is unfit for new work, if it is."""
        self._told_at, self._told = -math.inf, ("", "")
        self._pace_s = clock.heartbeat_s
        self._job_sync, self._vm_sync = job_sync, vm_sync

    @property
    def held(self) -> tuple[leases.Lease, ...]:
        return tuple(each.booking.lease for each in self._booked.values())

    def recover(self, booking: leases.Book) -> None:
        self._enter(booking)
        self.occupy(booking.lease.id, booking.user.uid)

    def occupy(self, lease: str, uid: int) -> leases.Book | None:
        """Gives a VM's lease to an instance, once. From then on it can't expire or be taken."""
        booked = self._booked.get(lease)
        if not (booked and booked.booking.lease.is_vm and booked.booking.user.uid == uid):
            return None
        was_occupied, booked.expires_at = booked.expires_at == math.inf, math.inf
        return None if was_occupied else booked.booking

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
            self._outbox.defer(self.tell_stock)

    def set_pace(self, pace_s: float) -> None:
        if pace_s != self._pace_s:
            self._pace_s = pace_s
            self._outbox.defer(self.tell_stock)

    def on_health(self, fault: str) -> None:
        if fault != self.fault:
            self.fault = fault
            self._outbox.log("unhealthy" if fault else "healthy", warning=bool(fault), why=fault)
            self._outbox.defer(self.tell_stock)

    def on_message(self, address: str, message: ToNode) -> None:
        match message:
            case leases.Book():
                self._answered.append(message.lease.id)
                self._outbox.defer(self.tell_stock if message.resize else self._tell_turnover)
                self._book(message)
            case leases.Direct():
                self._direct(address, message)
            case leases.Release():
                booked = self._owned(message.lease, message.owner)
                if booked and message.epoch >= booked.epoch:
                    booked.owner_address = None
                    self._end(booked, "killed", "it was released")
            case leases.Evict():
                booked = self._booked.get(message.lease)
                if booked and booked.evict_at == math.inf and not booked.booking.lease.is_vm:
                    self._evict(booked)
            case _:
                assert_never(message)

    def on_tidings(self, lease: str, tidings: Tidings) -> None:
        self._account(self._booked[lease], tidings)

    def on_runner_ended(self, ended: events.RunnerEnded) -> None:
        booked = self._booked.pop(ended.lease)
        self._stager.on_orders(booked.booking, ())
        if booked.owner_address:
            outcome, reason = booked.ending or (ended.outcome, ended.reason)
            over = leases.Over(ended.lease, booked.booking.lease.owner, outcome, reason)
            self._outbox.send(booked.owner_address, over)
        self._outbox.defer(self._tell_turnover)

    def tell_stock(self) -> None:
        closed = self._why_closed()
        answered, self._answered = tuple(self._answered), []
        self._told_at, self._told = self._clock.now, (self._member.root or "", closed)
        card, price = self._member.info, round(self._stager.traffic.prices.highest, 2)
        standing = card, self.supply, self.held, self._pace_s, self._job_sync.serial
        self._outbox.send_to_root(
            leases.Stock(*standing, answered, closed, price, self._vm_sync.serial)
        )

    def _tell_turnover(self) -> None:
        answered, self._answered = tuple(self._answered), []
        self._outbox.send_to_root(leases.Turnover(self._member.name, tuple(self._booked), answered))

    def _why_closed(self) -> str:
        if self._member.is_drained:
            return "it is drained"
        return self.fault if self._permissions.jobs_enabled else "jobs are off"

    def _book(self, booking: leases.Book) -> None:
        outbox, lease = self._outbox, booking.lease
        earlier = self._owned(lease.id, lease.owner)
        if booking.resize != (lease.id in self._booked) or (booking.resize and not earlier):
            return
        if objection := self._objection_to(booking, earlier):
            outbox.log("lease_refused", lease=lease.id, owner=lease.owner, why=objection)
        elif earlier:
            earlier.booking = booking
            outbox.emit(events.ResizeRunner(lease))
            self._account(earlier)
        else:
            self._enter(booking)
            if not lease.is_vm:
                outbox.emit(events.StartRunner(booking))

    def _enter(self, booking: leases.Book) -> None:
        self._booked[booking.lease.id] = _Booked(booking, self._clock.now + booking.lifetime_s)

    def _objection_to(self, booking: leases.Book, earlier: _Booked | None) -> str:
        lease = booking.lease
        if earlier and lease.size.fits(earlier.booking.lease.size):
            return ""
        taken = NOTHING
        for each in self._booked.values():
            taken = taken if each is earlier else taken.plus(each.booking.lease.size)
        if not taken.plus(lease.size).fits(self.supply.capacity):
            return "there is no room"
        if not earlier and len(self._booked) >= LEASES_PER_NODE_MAX:
            return "it has as many leases as it may"
        if lease.node != self._member.name:
            return "it is for another node"
        if self.supply.only_uid not in (None, booking.user.uid):
            return "this agent can't become another user"
        return self._why_closed() or self._permissions.denial(booking.user, lease.service_class)

    def _owned(self, lease: str, owner: str) -> _Booked | None:
        booked = self._booked.get(lease)
        return booked if booked and booked.booking.lease.owner == owner else None

    def _direct(self, address: str, direct: leases.Direct) -> None:
        instruction = direct.instruction
        if (booked := self._owned(direct.lease, direct.owner)) is None:
            reason = "the node no longer has it"
            self._outbox.send(address, leases.Over(direct.lease, direct.owner, "lost", reason))
        elif instruction.epoch >= booked.epoch:
            booked.owner_address, booked.epoch = address, instruction.epoch
            booked.expires_at = self._clock.now + booked.booking.lifetime_s
            if not booked.ending:
                self._outbox.emit(events.InstructRunner(direct.lease, instruction))
                self._stager.on_orders(booked.booking, instruction.orders)
            if instruction.repeat:  # The runner shares its class's CPU, and may be slow to speak.
                self._account(booked)

    def _account(self, booked: _Booked, tidings: Tidings | None = None) -> None:
        if booked.owner_address:
            lease, evicted = booked.booking.lease, booked.evict_at < math.inf
            account = leases.Account(lease.id, lease.owner, lease.size, tidings, evicted)
            self._outbox.send(booked.owner_address, account)

    def _evict(self, booked: _Booked) -> None:
        lease = booked.booking.lease
        grace_s = self._member.policy.jobs.grace
        # A beat more, for the task's last words to reach its owner.
        booked.evict_at = self._clock.now + grace_s + self._clock.heartbeat_s
        self._outbox.log("lease_preempted", lease=lease.id, owner=lease.owner)
        self._outbox.emit(events.EvictRunner(lease.id, grace_s))
        self._account(booked)

    def _end(self, booked: _Booked, outcome: Outcome, reason: str) -> None:
        if booked.booking.lease.is_vm:
            if booked.expires_at < math.inf:
                self.on_runner_ended(events.RunnerEnded(booked.booking.lease.id))
        elif not booked.ending:
            booked.ending = outcome, reason
            self._outbox.emit(events.StopRunner(booked.booking.lease.id))
