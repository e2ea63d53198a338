"""The owner's side of the lease protocol: it requests leases, renews them, and runs tasks in them.

A job's master and a user's session each have one `LeaseClient`. A client with a later epoch takes
over the leases of the client before it, with whatever is running in them.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.leases import messages, task_queue
from rackbank.scheduling.leases.task_queue import OrderAction, TaskEnded, TaskOutcome
from rackbank.scheduling.limits import LEASES_MAX
from rackbank.scheduling.links import ToOwner
from rackbank.scheduling.resources import Resources
from rackbank.scheduling.staging.inputs import StagingRequest

RENEWALS_PER_TIMEOUT = 5
FAULTY_HEARTBEATS = 30
"""How long a node that couldn't start a lease or a task is avoided."""
_REMEMBERED_MAX = 20_000
"""How many ended leases' update counts are kept, so that no update is delivered twice."""


@dataclass(slots=True, eq=False)
class OwnedLease:
    """One lease, as its owner knows it."""

    lease: messages.Lease
    granted_at: float
    last_status_at: float
    received: int = 0
    stored: int = 0
    """The task updates received, and stored durably, since the lease began."""
    orders: dict[int, task_queue.TaskOrder] = field(default_factory=dict)
    """The orders that haven't ended, by attempt."""
    command: task_queue.TaskCommand | None = None
    command_from: int = 0
    """The first attempt that uses `command`, or 0 once the runner is known to have the command."""
    renewed_at: float = -math.inf
    has_reported: bool = False
    is_ready: bool = False
    is_evicted: bool = False
    progress: task_queue.TaskProgress | None = None


class LeaseListener(Protocol):
    """The callbacks through which a `LeaseClient` informs its owner."""

    def on_ready(self, owned: OwnedLease) -> None:
        """The lease can take tasks. Any orders in it were left open by an earlier owner."""

    def on_updates(self, owned: OwnedLease, updates: tuple[task_queue.TaskUpdate, ...]) -> None:
        """Each update is delivered once. Call `mark_stored` when the updates are stored."""

    def on_lost(self, owned: OwnedLease, outcome: TaskOutcome, reason: str) -> None: ...

    def on_change(self, owned: OwnedLease | None) -> None:
        """A lease was resized or evicted. With None, the client's own state has changed."""


class LeaseClient:
    """One owner's request to the allocator, and the leases that the request has been granted."""

    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        request: messages.AllocateRequest,
        listener: LeaseListener,
        stored: Mapping[str, int] = {},
    ) -> None:
        """`stored` says how many updates of each lease an earlier owner has stored."""
        self._clock, self._outbox, self._member, self._request = clock, outbox, member, request
        self._listener, self._earlier_updates = listener, dict(stored)
        self._created_at = clock.now - request.age_s
        self._is_gang = request.resources.together
        self._attempts = itertools.count(request.epoch << 32)
        self.leases: dict[str, OwnedLease] = {}
        self.response = messages.AllocateResponse(request.owner, is_warm=False)
        self.recalled: frozenset[str] = frozenset()
        self.is_recovering = request.epoch > 1
        """True until a client that replaces another knows which tasks are already running."""
        self.last_fault = ""
        self.backlog_serial = request.backlog_serial
        self._avoided: tuple[str, ...] = ()
        self._more = 0
        self._seen: list[str] = []
        """The new leases to acknowledge in the next request."""
        self._results: list[messages.NodeResult] = []
        self._faulty_until: dict[str, float] = {}
        self._resizes: dict[str, Resources] = {}
        self._repeated_at, self._repeated_to = -math.inf, member.root
        self._root_warm_at = math.inf
        self._changed: dict[OwnedLease, None] = {}
        self._is_closed = False
        outbox.defer(self._send_request)

    def request_more(self, more: int) -> None:
        self._more = more = max(0, min(more, LEASES_MAX))
        # A long queue shrinks with every task, so small changes wait for the next repeat.
        assumed = max(0, self._request.more - len(self._seen))
        if more != assumed and (self._is_gang or 8 * abs(more - assumed) > more):
            self._outbox.defer(self._send_request)

    def set_avoided(self, nodes: tuple[str, ...]) -> None:
        if nodes != self._avoided:
            self._avoided = nodes
            self._outbox.defer(self._send_request)

    def avoid_faulty(self, node: str, fault: str) -> None:
        self._faulty_until[node] = self._clock.after(FAULTY_HEARTBEATS)
        self.last_fault = f"node {node} {fault}"
        self._outbox.defer(self._send_request)

    def report(self, result: messages.NodeResult) -> None:
        """Tells the root of a failure at once, and of a success with the next request."""
        self._results.append(result)
        if result[1] != "succeeded":
            self._outbox.defer(self._send_request)

    def run_tasks(
        self,
        owned: OwnedLease,
        tasks: Iterable[int],
        command: task_queue.TaskCommand,
        staging: StagingRequest | None = None,
    ) -> None:
        for task in tasks:
            attempt = next(self._attempts)
            owned.orders[attempt] = task_queue.TaskOrder(attempt, task, "run", staging)
            if command is not owned.command:
                owned.command, owned.command_from = command, attempt
            self._mark_changed(owned)

    def set_action(self, owned: OwnedLease, attempts: Iterable[int], action: OrderAction) -> None:
        for attempt in attempts:
            if owned.orders[attempt].action not in (action, "kill"):
                owned.orders[attempt] = owned.orders[attempt]._replace(action=action)
                self._mark_changed(owned)

    def mark_stored(self, owned: OwnedLease, count: int) -> None:
        if count > owned.stored:
            owned.stored = count
            self._mark_changed(owned)

    def resize(self, owned: OwnedLease, size: Resources) -> None:
        self._resizes[owned.lease.id] = size
        self._outbox.defer(self._send_request)

    def release(self, owned: OwnedLease) -> None:
        self._drop(owned)
        self._send_release(owned.lease)

    def close(self) -> None:
        request, results = self._request, tuple(self._results)
        self._outbox.send_to_root(messages.WithdrawRequest(request.owner, request.epoch, results))
        for owned in list(self.leases.values()):
            self.release(owned)
        self.abandon()

    def abandon(self) -> None:
        """Stops acting, and leaves the leases for the next owner to take over."""
        self._is_closed = True

    def tick(self) -> None:
        clock, now = self._clock, self._clock.now
        lost_after = max(self._member.policy.jobs.lost_after, 3 * clock.heartbeat_s)
        renew_s = min(lost_after, self._request.lifetime_s) / RENEWALS_PER_TIMEOUT
        for owned in list(self.leases.values()):
            if owned.lease.id not in self.leases:
                continue
            if now - owned.last_status_at > lost_after:
                self.release(owned)
                self._listener.on_lost(owned, "lost", f"node {owned.lease.node} stopped answering")
            elif now - owned.renewed_at >= (renew_s if owned.has_reported else 0):
                self._renew(owned)
        self._faulty_until = {n: until for n, until in self._faulty_until.items() if until > now}
        self.last_fault = self.last_fault if self._faulty_until else ""
        if now - self._repeated_at >= clock.heartbeat_s or self._member.root != self._repeated_to:
            self._send_request(repeat=True)
        self._end_recovery()

    def on_message(self, message: ToOwner) -> None:
        if isinstance(message, messages.AllocateResponse):
            self._on_response(message)
        elif (owned := self.leases.get(message.lease)) is None:
            return
        elif isinstance(message, messages.LeaseStatus):
            self._on_status(owned, message)
        else:
            self._drop(owned)
            if not owned.has_reported and not self.is_recovering:
                self.avoid_faulty(owned.lease.node, f"couldn't start a lease: {message.reason}")
            self._listener.on_lost(owned, message.outcome, message.reason)
        self._end_recovery()

    def _on_response(self, response: messages.AllocateResponse) -> None:
        now, is_framework = self._clock.now, self._request.is_framework
        self.response, self.recalled = response, frozenset(response.recalled)
        if response.is_warm:
            self._root_warm_at = min(self._root_warm_at, now)
        self._seen += [lease.id for lease in response.leases]
        new = [lease for lease in response.leases if lease.id not in self.leases]
        # Other acknowledgements can wait, as the allocator subtracts its grants from `more` itself.
        if self._seen and (self._is_gang or is_framework or len(new) < len(response.leases)):
            self._outbox.defer(self._send_request)
        if self._is_gang and not self.is_recovering and len(new) != self._more:
            for lease in new:  # The gang is incomplete: a node refused, or the root died midway.
                self._send_release(lease)
        else:
            if not is_framework:
                self._more = max(0, self._more - len(new))
            for lease in new:
                received = self._earlier_updates.pop(lease.id, 0)
                self.leases[lease.id] = owned = OwnedLease(lease, now, now, received)
                self._renew(owned)
        self._listener.on_change(None)

    def _on_status(self, owned: OwnedLease, status: messages.LeaseStatus) -> None:
        owned.last_status_at = self._clock.now
        if status.size != owned.lease.size or status.evicted > owned.is_evicted:
            owned.lease = replace(owned.lease, size=status.size)
            owned.is_evicted |= status.evicted
            self._listener.on_change(owned)
        if self._resizes.get(status.lease) == status.size:
            del self._resizes[status.lease]
        if (batch := status.updates) is None or status.lease not in self.leases:
            return
        is_first = not owned.has_reported
        if batch.progress and 0 <= batch.progress.fraction <= 1:
            owned.progress = batch.progress
        if is_first:
            if batch.open_orders is None:
                return
            owned.has_reported, owned.received = True, max(owned.received, batch.first_index)
            owned.stored, owned.orders = owned.received, {o.attempt: o for o in batch.open_orders}
        if batch.last_attempt >= owned.command_from:
            owned.command_from = 0
        if batch.first_index > owned.received:
            self._renew(owned)
        elif updates := batch.items[owned.received - batch.first_index :]:
            owned.received += len(updates)
            for each in updates:
                if isinstance(each, TaskEnded) and (order := owned.orders.pop(each.attempt, None)):
                    # The runner remembers an eviction that its restarted agent has forgotten.
                    owned.is_evicted |= each.outcome == "withdrawn" and order.action == "run"
            self._listener.on_updates(owned, updates)
        if is_first:
            self._mark_ready(owned)

    def _mark_ready(self, owned: OwnedLease) -> None:
        """A gang's leases become ready together, once all their runners have reported."""
        group = [owned]
        if self._is_gang and not self.is_recovering:
            group = list(self.leases.values())
            if not all(each.has_reported for each in group):
                return
        for each in group:
            if not each.is_ready and each.lease.id in self.leases:
                each.is_ready = True
                self._listener.on_ready(each)

    def _end_recovery(self) -> None:
        if self.is_recovering and (waited_s := self._clock.now - self._root_warm_at) >= 0:
            has_all = all(owned.has_reported for owned in self.leases.values())
            # A silent node may be restarting, and a gang can't go on without knowing.
            if has_all or (waited_s > 3 * self._clock.heartbeat_s and not self._is_gang):
                self.is_recovering = False
                self._listener.on_change(None)

    def _drop(self, owned: OwnedLease) -> None:
        self.leases.pop(owned.lease.id, None)
        self._resizes.pop(owned.lease.id, None)
        if self._seen:
            self._outbox.defer(self._send_request)
        # The node may not learn that the lease is over, and may later repeat the lease's updates.
        self._earlier_updates[owned.lease.id] = owned.received
        if len(self._earlier_updates) > 2 * _REMEMBERED_MAX:
            self._earlier_updates = dict(list(self._earlier_updates.items())[-_REMEMBERED_MAX:])

    def _send_release(self, lease: messages.Lease) -> None:
        release = messages.ReleaseLease(lease.id, lease.owner, self._request.epoch)
        self._outbox.send(lease.address, release)

    def _mark_changed(self, owned: OwnedLease) -> None:
        self._changed[owned] = None
        self._outbox.defer(self._instruct_changed)

    def _instruct_changed(self) -> None:
        changed, self._changed = self._changed, {}
        for owned in changed:
            if owned.lease.id in self.leases and not self._is_closed:
                self._instruct(owned)

    def _renew(self, owned: OwnedLease) -> None:
        owned.renewed_at = self._clock.now
        self._instruct(owned, repeat=True)

    def _instruct(self, owned: OwnedLease, *, repeat: bool = False) -> None:
        lease, epoch = owned.lease, self._request.epoch
        command = owned.command if owned.command_from else None
        counts, orders = (owned.received, owned.stored), tuple(owned.orders.values())
        instruction = task_queue.RunnerInstruction(epoch, *counts, orders, command, repeat)
        self._outbox.send(lease.address, messages.RenewLease(lease.id, lease.owner, instruction))

    def _send_request(self, *, repeat: bool = False) -> None:
        if self._is_closed:
            return
        self._request = replace(
            self._request,
            more=self._more,
            age_s=self._clock.now - self._created_at,
            seen=tuple(self._seen),
            avoid=(*self._faulty_until, *(n for n in self._avoided if n not in self._faulty_until)),
            backlog_serial=self.backlog_serial,
            resizes=dict(self._resizes),
            repeat=repeat,
            results=tuple(self._results),
        )
        self._seen, self._results = [], []
        if repeat:
            self._repeated_at, self._repeated_to = self._clock.now, self._member.root
        self._outbox.send_to_root(self._request)
