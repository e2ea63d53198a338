"""An owner's side of its leases: it asks for them, renews them, and hears of their tasks.

The built-in job master and users' own masters both work through this. One of a later epoch takes
up the leases of the one before, with whatever runs in them.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.limits import LEASES_MAX
from rackbank.scheduling.node import task_queue
from rackbank.scheduling.resources import Size
from rackbank.scheduling.staging.inputs import Provision
from rackbank.scheduling.wire import leases
from rackbank.scheduling.wire.links import ToOwner

RENEWALS_PER_TIMEOUT = 5
AVOID_BEATS = 30
"""How long a node that couldn't start a lease or a task is passed over."""
_REMEMBERED_MAX = 20_000


@dataclass(slots=True, eq=False)
class Slot:
    """One lease, as its owner knows it."""

    lease: leases.Lease
    granted_at: float
    heard_at: float
    heard: int = 0
    stored: int = 0
    """Both count the lease's news."""
    orders: dict[int, task_queue.Order] = field(default_factory=dict)
    command: task_queue.Command | None = None
    command_from: int = 0
    """The attempt that brought the command, until the runner is known to have that."""
    renewed_at: float = -math.inf
    has_spoken: bool = False
    is_ready: bool = False
    is_evicted: bool = False
    pulse: task_queue.Pulse | None = None


class Tenant(Protocol):
    def on_ready(self, slot: Slot) -> None:
        """Its orders are those that an earlier owner left open."""

    def on_news(self, slot: Slot, news: tuple[task_queue.News, ...]) -> None:
        """Each comes once. It is to be passed to `mark_stored`, when that is true."""

    def on_lost(self, slot: Slot, outcome: task_queue.Outcome, reason: str) -> None: ...

    def on_change(self, slot: Slot | None) -> None:
        """Of a lease's size or eviction, or without one, of the verdict."""


class Tenancy:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        ask: leases.Ask,
        tenant: Tenant,
        heard: Mapping[str, int] = {},
    ) -> None:
        """`heard` says how many news of each lease an earlier owner has stored."""
        self._clock, self._outbox, self._member, self._ask = clock, outbox, member, ask
        self._tenant, self._heard = tenant, dict(heard)
        self._born_at = clock.now - ask.age_s
        self._attempts = itertools.count(ask.epoch << 32)
        self.slots: dict[str, Slot] = {}
        self.verdict = leases.Verdict(ask.owner, settled=False)
        self.recalled: frozenset[str] = frozenset()
        self.is_adopting = ask.epoch > 1
        """Until it knows what runs already."""
        self.trouble = ""
        self.backlog = ask.backlog
        self._unwelcome: tuple[str, ...] = ()
        self._more = 0
        self._seen: list[str] = []
        self._avoid: dict[str, float] = {}
        self._resizes: dict[str, Size] = {}
        self._asked_at, self._asked_root = -math.inf, member.root
        self._settled_at = math.inf
        self._changed: dict[Slot, None] = {}
        self._is_closed = False
        outbox.defer(self._send_ask)

    def want(self, more: int) -> None:
        self._more = more = max(0, min(more, LEASES_MAX))
        # A long queue shrinks with every task, and the allocator needn't hear of each.
        assumed = max(0, self._ask.more - len(self._seen))
        if more != assumed and (self._ask.need.together or 8 * abs(more - assumed) > more):
            self._outbox.defer(self._send_ask)

    def keep_off(self, nodes: tuple[str, ...]) -> None:
        if nodes != self._unwelcome:
            self._unwelcome = nodes
            self._outbox.defer(self._send_ask)

    def shun(self, node: str, fault: str) -> None:
        self._avoid[node] = self._clock.now + AVOID_BEATS * self._clock.heartbeat_s
        self.trouble = f"node {node} {fault}"
        self._outbox.defer(self._send_ask)

    def order(
        self,
        slot: Slot,
        tasks: Iterable[int],
        command: task_queue.Command,
        provision: Provision | None = None,
    ) -> None:
        for task in tasks:
            attempt = next(self._attempts)
            slot.orders[attempt] = task_queue.Order(attempt, task, "run", provision)
            if command is not slot.command:
                slot.command, slot.command_from = command, attempt
            self._touch(slot)

    def wish(self, slot: Slot, attempts: Iterable[int], wish: task_queue.Wish) -> None:
        for attempt in attempts:
            if slot.orders[attempt].wish not in (wish, "kill"):
                slot.orders[attempt] = slot.orders[attempt]._replace(wish=wish)
                self._touch(slot)

    def mark_stored(self, slot: Slot, count: int) -> None:
        if count > slot.stored:
            slot.stored = count
            self._touch(slot)

    def resize(self, slot: Slot, size: Size) -> None:
        self._resizes[slot.lease.id] = size
        self._outbox.defer(self._send_ask)

    def release(self, slot: Slot) -> None:
        self._drop(slot)
        self._release(slot.lease)

    def close(self) -> None:
        self._outbox.send_to_root(leases.Withdraw(self._ask.owner, self._ask.epoch))
        for slot in list(self.slots.values()):
            self.release(slot)
        self.abandon()

    def abandon(self) -> None:
        """Leaves the leases for another owner to take up."""
        self._is_closed = True

    def tick(self) -> None:
        clock, now = self._clock, self._clock.now
        lost_after = max(self._member.policy.jobs.lost_after, 3 * clock.heartbeat_s)
        renew_s = min(lost_after, self._ask.lifetime_s) / RENEWALS_PER_TIMEOUT
        for slot in list(self.slots.values()):
            if slot.lease.id not in self.slots:
                continue
            if now - slot.heard_at > lost_after:
                self.release(slot)
                self._tenant.on_lost(slot, "lost", f"node {slot.lease.node} stopped answering")
            elif now - slot.renewed_at >= (renew_s if slot.has_spoken else 0):
                self._renew(slot)
        self._avoid = {node: until for node, until in self._avoid.items() if until > now}
        self.trouble = self.trouble if self._avoid else ""
        if now - self._asked_at >= clock.heartbeat_s or self._member.root != self._asked_root:
            self._send_ask(repeat=True)
        self._end_adoption()

    def on_message(self, message: ToOwner) -> None:
        if isinstance(message, leases.Verdict):
            self._on_verdict(message)
        elif (slot := self.slots.get(message.lease)) is None:
            return
        elif isinstance(message, leases.Account):
            self._on_account(slot, message)
        else:
            self._drop(slot)
            if not slot.has_spoken and not self.is_adopting:
                self.shun(slot.lease.node, f"couldn't start a lease: {message.reason}")
            self._tenant.on_lost(slot, message.outcome, message.reason)
        self._end_adoption()

    def _on_verdict(self, verdict: leases.Verdict) -> None:
        now = self._clock.now
        self.verdict, self.recalled = verdict, frozenset(verdict.recalled)
        if verdict.settled:
            self._settled_at = min(self._settled_at, now)
        self._seen += [lease.id for lease in verdict.leases]
        new = [lease for lease in verdict.leases if lease.id not in self.slots]
        ask = self._ask
        # Otherwise the next ask will do: the allocator takes what it has told of from the last.
        if self._seen and (ask.need.together or ask.is_framework or len(new) < len(verdict.leases)):
            self._outbox.defer(self._send_ask)
        if ask.need.together and not self.is_adopting and len(new) != self._more:
            for lease in new:  # A node refused its part, or the root died midway.
                self._release(lease)
        else:
            if not self._ask.is_framework:
                self._more = max(0, self._more - len(new))
            for lease in new:
                heard = self._heard.pop(lease.id, 0)
                self.slots[lease.id] = slot = Slot(lease, now, now, heard)
                self._renew(slot)
        self._tenant.on_change(None)

    def _on_account(self, slot: Slot, account: leases.Account) -> None:
        slot.heard_at = self._clock.now
        if account.size != slot.lease.size or account.evicted > slot.is_evicted:
            slot.lease = replace(slot.lease, size=account.size)
            slot.is_evicted |= account.evicted
            self._tenant.on_change(slot)
        if self._resizes.get(account.lease) == account.size:
            del self._resizes[account.lease]
        if (tidings := account.tidings) is None or account.lease not in self.slots:
            return
        is_first = not slot.has_spoken
        if tidings.pulse and 0 <= tidings.pulse.progress <= 1:
            slot.pulse = tidings.pulse
        if is_first:
            if tidings.unended is None:
                return
            slot.has_spoken, slot.heard = True, max(slot.heard, tidings.skipped)
            slot.stored, slot.orders = slot.heard, {o.attempt: o for o in tidings.unended}
        if tidings.highest >= slot.command_from:
            slot.command_from = 0
        if tidings.skipped > slot.heard:
            self._renew(slot)
        elif news := tidings.news[slot.heard - tidings.skipped :]:
            slot.heard += len(news)
            for each in news:
                if isinstance(each, task_queue.Ended) and (
                    order := slot.orders.pop(each.attempt, None)
                ):
                    # The runner remembers an eviction that its restarted agent has forgotten.
                    slot.is_evicted |= each.outcome == "withdrawn" and order.wish == "run"
            self._tenant.on_news(slot, news)
        if is_first:
            self._announce(slot)

    def _announce(self, slot: Slot) -> None:
        slots = [slot]
        if self._ask.need.together and not self.is_adopting:
            slots = list(self.slots.values())
            if not all(each.has_spoken for each in slots):
                return
        for each in slots:
            if not each.is_ready and each.lease.id in self.slots:
                each.is_ready = True
                self._tenant.on_ready(each)

    def _end_adoption(self) -> None:
        if self.is_adopting and (waited_s := self._clock.now - self._settled_at) >= 0:
            has_all = all(slot.has_spoken for slot in self.slots.values())
            # A silent node may be restarting, and a gang can't go on without knowing.
            if has_all or (waited_s > 3 * self._clock.heartbeat_s and not self._ask.need.together):
                self.is_adopting = False
                self._tenant.on_change(None)

    def _drop(self, slot: Slot) -> None:
        self.slots.pop(slot.lease.id, None)
        self._resizes.pop(slot.lease.id, None)
        if self._seen:
            self._outbox.defer(self._send_ask)
        # Its node may not hear that it is over. Should it come back, it will repeat its news.
        self._heard[slot.lease.id] = slot.heard
        if len(self._heard) > 2 * _REMEMBERED_MAX:
            self._heard = dict(list(self._heard.items())[-_REMEMBERED_MAX:])

    def _release(self, lease: leases.Lease) -> None:
        self._outbox.send(lease.address, leases.Release(lease.id, lease.owner, self._ask.epoch))

    def _touch(self, slot: Slot) -> None:
        self._changed[slot] = None
        self._outbox.defer(self._direct_changed)

    def _direct_changed(self) -> None:
        changed, self._changed = self._changed, {}
        for slot in changed:
            if slot.lease.id in self.slots and not self._is_closed:
                self._direct(slot)

    def _renew(self, slot: Slot) -> None:
        slot.renewed_at = self._clock.now
        self._direct(slot, repeat=True)

    def _direct(self, slot: Slot, *, repeat: bool = False) -> None:
        orders, command = tuple(slot.orders.values()), slot.command if slot.command_from else None
        epoch, lease = self._ask.epoch, slot.lease
        instruction = task_queue.Instruction(
            epoch, slot.heard, slot.stored, orders, command, repeat
        )
        self._outbox.send(lease.address, leases.Direct(lease.id, lease.owner, instruction))

    def _send_ask(self, *, repeat: bool = False) -> None:
        if self._is_closed:
            return
        self._ask = replace(
            self._ask,
            more=self._more,
            age_s=self._clock.now - self._born_at,
            seen=tuple(self._seen),
            avoid=(*self._avoid, *(n for n in self._unwelcome if n not in self._avoid)),
            backlog=self.backlog,
            resizes=dict(self._resizes),
            repeat=repeat,
        )
        self._seen = []
        if repeat:
            self._asked_at, self._asked_root = self._clock.now, self._member.root
        self._outbox.send_to_root(self._ask)
