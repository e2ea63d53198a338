"""An owner's side of its leases: it asks for them, renews them, and hears of their tasks.

The built-in job master and users' own masters both work through this. One of a later epoch takes
up the leases of the one before, with whatever runs in them.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.leases import messages, task_queue
from rackbank.scheduling.limits import LEASES_MAX
from rackbank.scheduling.links import ToOwner
from rackbank.scheduling.resources import Resources
from rackbank.scheduling.staging.inputs import StagingRequest

RENEWALS_PER_TIMEOUT = 5
AVOID_HEARTBEATS = 30
"""How long a node that couldn't start a lease or a task is passed over."""
_REMEMBERED_MAX = 20_000


@dataclass(slots=True, eq=False)
class OwnedLease:
    """One lease, as its owner knows it."""

    lease: messages.Lease
    granted_at: float
    last_status_at: float
    received: int = 0
    stored: int = 0
    """Both count the lease's news."""
    orders: dict[int, task_queue.TaskOrder] = field(default_factory=dict)
    command: task_queue.TaskCommand | None = None
    command_from: int = 0
    """The attempt that brought the command, until the runner is known to have that."""
    renewed_at: float = -math.inf
    has_reported: bool = False
    is_ready: bool = False
    is_evicted: bool = False
    progress: task_queue.TaskProgress | None = None


class LeaseListener(Protocol):
    def on_ready(self, slot: OwnedLease) -> None:
        """Its orders are those that an earlier owner left open."""

    def on_updates(self, slot: OwnedLease, news: tuple[task_queue.TaskUpdate, ...]) -> None:
        """Each comes once. It is to be passed to `mark_stored`, when that is true."""

    def on_lost(self, slot: OwnedLease, outcome: task_queue.TaskOutcome, reason: str) -> None: ...

    def on_change(self, slot: OwnedLease | None) -> None:
        """Of a lease's size or eviction, or without one, of the verdict."""


class LeaseClient:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        ask: messages.AllocateRequest,
        tenant: LeaseListener,
        heard: Mapping[str, int] = {},
    ) -> None:
        """`heard` says how many news of each lease an earlier owner has stored."""
        self._clock, self._outbox, self._member, self._ask = clock, outbox, member, ask
        self._tenant, self._heard = tenant, dict(heard)
        self._born_at = clock.now - ask.age_s
        self._attempts = itertools.count(ask.epoch << 32)
        self.leases: dict[str, OwnedLease] = {}
        self.response = messages.AllocateResponse(ask.owner, is_warm=False)
        self.recalled: frozenset[str] = frozenset()
        self.is_recovering = ask.epoch > 1
        """Until it knows what runs already."""
        self.last_fault = ""
        self.backlog_serial = ask.backlog_serial
        self._unwelcome: tuple[str, ...] = ()
        self._more = 0
        self._seen: list[str] = []
        self._avoid: dict[str, float] = {}
        self._resizes: dict[str, Resources] = {}
        self._asked_at, self._asked_root = -math.inf, member.root
        self._settled_at = math.inf
        self._changed: dict[OwnedLease, None] = {}
        self._is_closed = False
        outbox.defer(self._send_ask)

    def request_more(self, more: int) -> None:
        self._more = more = max(0, min(more, LEASES_MAX))
        # A long queue shrinks with every task, and the allocator needn't hear of each.
        assumed = max(0, self._ask.more - len(self._seen))
        if more != assumed and (self._ask.resources.together or 8 * abs(more - assumed) > more):
            self._outbox.defer(self._send_ask)

    def set_avoided(self, nodes: tuple[str, ...]) -> None:
        if nodes != self._unwelcome:
            self._unwelcome = nodes
            self._outbox.defer(self._send_ask)

    def avoid_faulty(self, node: str, fault: str) -> None:
        self._avoid[node] = self._clock.now + AVOID_HEARTBEATS * self._clock.heartbeat_s
        self.last_fault = f"node {node} {fault}"
        self._outbox.defer(self._send_ask)

    def run_tasks(
        self,
        slot: OwnedLease,
        tasks: Iterable[int],
        command: task_queue.TaskCommand,
        provision: StagingRequest | None = None,
    ) -> None:
        for task in tasks:
            attempt = next(self._attempts)
            slot.orders[attempt] = task_queue.TaskOrder(attempt, task, "run", provision)
            if command is not slot.command:
                slot.command, slot.command_from = command, attempt
            self._touch(slot)

    def set_action(
        self, slot: OwnedLease, attempts: Iterable[int], wish: task_queue.OrderAction
    ) -> None:
        for attempt in attempts:
            if slot.orders[attempt].action not in (wish, "kill"):
                slot.orders[attempt] = slot.orders[attempt]._replace(action=wish)
                self._touch(slot)

    def mark_stored(self, slot: OwnedLease, count: int) -> None:
        if count > slot.stored:
            slot.stored = count
            self._touch(slot)

    def resize(self, slot: OwnedLease, size: Resources) -> None:
        self._resizes[slot.lease.id] = size
        self._outbox.defer(self._send_ask)

    def release(self, slot: OwnedLease) -> None:
        self._drop(slot)
        self._release(slot.lease)

    def close(self) -> None:
        self._outbox.send_to_root(messages.WithdrawRequest(self._ask.owner, self._ask.epoch))
        for slot in list(self.leases.values()):
            self.release(slot)
        self.abandon()

    def abandon(self) -> None:
        """Leaves the leases for another owner to take up."""
        self._is_closed = True

    def tick(self) -> None:
        clock, now = self._clock, self._clock.now
        lost_after = max(self._member.policy.jobs.lost_after, 3 * clock.heartbeat_s)
        renew_s = min(lost_after, self._ask.lifetime_s) / RENEWALS_PER_TIMEOUT
        for slot in list(self.leases.values()):
            if slot.lease.id not in self.leases:
                continue
            if now - slot.last_status_at > lost_after:
                self.release(slot)
                self._tenant.on_lost(slot, "lost", f"node {slot.lease.node} stopped answering")
            elif now - slot.renewed_at >= (renew_s if slot.has_reported else 0):
                self._renew(slot)
        self._avoid = {node: until for node, until in self._avoid.items() if until > now}
        self.last_fault = self.last_fault if self._avoid else ""
        if now - self._asked_at >= clock.heartbeat_s or self._member.root != self._asked_root:
            self._send_ask(repeat=True)
        self._end_adoption()

    def on_message(self, message: ToOwner) -> None:
        if isinstance(message, messages.AllocateResponse):
            self._on_verdict(message)
        elif (slot := self.leases.get(message.lease)) is None:
            return
        elif isinstance(message, messages.LeaseStatus):
            self._on_account(slot, message)
        else:
            self._drop(slot)
            if not slot.has_reported and not self.is_recovering:
                self.avoid_faulty(slot.lease.node, f"couldn't start a lease: {message.reason}")
            self._tenant.on_lost(slot, message.outcome, message.reason)
        self._end_adoption()

    def _on_verdict(self, verdict: messages.AllocateResponse) -> None:
        now = self._clock.now
        self.response, self.recalled = verdict, frozenset(verdict.recalled)
        if verdict.is_warm:
            self._settled_at = min(self._settled_at, now)
        self._seen += [lease.id for lease in verdict.leases]
        new = [lease for lease in verdict.leases if lease.id not in self.leases]
        ask = self._ask
        # Otherwise the next ask will do: the allocator takes what it has told of from the last.
        if self._seen and (
            ask.resources.together or ask.is_framework or len(new) < len(verdict.leases)
        ):
            self._outbox.defer(self._send_ask)
        if ask.resources.together and not self.is_recovering and len(new) != self._more:
            for lease in new:  # A node refused its part, or the root died midway.
                self._release(lease)
        else:
            if not self._ask.is_framework:
                self._more = max(0, self._more - len(new))
            for lease in new:
                heard = self._heard.pop(lease.id, 0)
                self.leases[lease.id] = slot = OwnedLease(lease, now, now, heard)
                self._renew(slot)
        self._tenant.on_change(None)

    def _on_account(self, slot: OwnedLease, account: messages.LeaseStatus) -> None:
        slot.last_status_at = self._clock.now
        if account.size != slot.lease.size or account.evicted > slot.is_evicted:
            slot.lease = replace(slot.lease, size=account.size)
            slot.is_evicted |= account.evicted
            self._tenant.on_change(slot)
        if self._resizes.get(account.lease) == account.size:
            del self._resizes[account.lease]
        if (tidings := account.updates) is None or account.lease not in self.leases:
            return
        is_first = not slot.has_reported
        if tidings.progress and 0 <= tidings.progress.fraction <= 1:
            slot.progress = tidings.progress
        if is_first:
            if tidings.open_orders is None:
                return
            slot.has_reported, slot.received = True, max(slot.received, tidings.first_index)
            slot.stored, slot.orders = slot.received, {o.attempt: o for o in tidings.open_orders}
        if tidings.last_attempt >= slot.command_from:
            slot.command_from = 0
        if tidings.first_index > slot.received:
            self._renew(slot)
        elif news := tidings.items[slot.received - tidings.first_index :]:
            slot.received += len(news)
            for each in news:
                if isinstance(each, task_queue.TaskEnded) and (
                    order := slot.orders.pop(each.attempt, None)
                ):
                    # The runner remembers an eviction that its restarted agent has forgotten.
                    slot.is_evicted |= each.outcome == "withdrawn" and order.action == "run"
            self._tenant.on_updates(slot, news)
        if is_first:
            self._announce(slot)

    def _announce(self, slot: OwnedLease) -> None:
        slots = [slot]
        if self._ask.resources.together and not self.is_recovering:
            slots = list(self.leases.values())
            if not all(each.has_reported for each in slots):
                return
        for each in slots:
            if not each.is_ready and each.lease.id in self.leases:
                each.is_ready = True
                self._tenant.on_ready(each)

    def _end_adoption(self) -> None:
        if self.is_recovering and (waited_s := self._clock.now - self._settled_at) >= 0:
            has_all = all(slot.has_reported for slot in self.leases.values())
            # A silent node may be restarting, and a gang can't go on without knowing.
            if has_all or (
                waited_s > 3 * self._clock.heartbeat_s and not self._ask.resources.together
            ):
                self.is_recovering = False
                self._tenant.on_change(None)

    def _drop(self, slot: OwnedLease) -> None:
        self.leases.pop(slot.lease.id, None)
        self._resizes.pop(slot.lease.id, None)
        if self._seen:
            self._outbox.defer(self._send_ask)
        # Its node may not hear that it is over. Should it come back, it will repeat its news.
        self._heard[slot.lease.id] = slot.received
        if len(self._heard) > 2 * _REMEMBERED_MAX:
            self._heard = dict(list(self._heard.items())[-_REMEMBERED_MAX:])

    def _release(self, lease: messages.Lease) -> None:
        self._outbox.send(
            lease.address, messages.ReleaseLease(lease.id, lease.owner, self._ask.epoch)
        )

    def _touch(self, slot: OwnedLease) -> None:
        self._changed[slot] = None
        self._outbox.defer(self._direct_changed)

    def _direct_changed(self) -> None:
        changed, self._changed = self._changed, {}
        for slot in changed:
            if slot.lease.id in self.leases and not self._is_closed:
                self._direct(slot)

    def _renew(self, slot: OwnedLease) -> None:
        slot.renewed_at = self._clock.now
        self._direct(slot, repeat=True)

    def _direct(self, slot: OwnedLease, *, repeat: bool = False) -> None:
        orders, command = tuple(slot.orders.values()), slot.command if slot.command_from else None
        epoch, lease = self._ask.epoch, slot.lease
        instruction = task_queue.RunnerInstruction(
            epoch, slot.received, slot.stored, orders, command, repeat
        )
        self._outbox.send(lease.address, messages.RenewLease(lease.id, lease.owner, instruction))

    def _send_ask(self, *, repeat: bool = False) -> None:
        if self._is_closed:
            return
        self._ask = replace(
            self._ask,
            more=self._more,
            age_s=self._clock.now - self._born_at,
            seen=tuple(self._seen),
            avoid=(*self._avoid, *(n for n in self._unwelcome if n not in self._avoid)),
            backlog_serial=self.backlog_serial,
            resizes=dict(self._resizes),
            repeat=repeat,
        )
        self._seen = []
        if repeat:
            self._asked_at, self._asked_root = self._clock.now, self._member.root
        self._outbox.send_to_root(self._ask)
