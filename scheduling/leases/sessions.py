"""Sessions, through which a member owns leases on behalf of a user's own master or framework.

The user's program polls its session for *notices* over the local socket, and sends it updates. The
program has all the state that matters. If this member restarts, the program opens its session
again at a later epoch, here or at another local member, and finds its leases still there.
"""

from dataclasses import dataclass, field, replace

from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure
from rackbank.common.rpc import Coroutine, Signal
from rackbank.common.serialization import as_dict
from rackbank.scheduling import local_requests
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.jobs.messages import AdmissionReply, AdmissionRequest
from rackbank.scheduling.leases.client import LeaseClient, OwnedLease
from rackbank.scheduling.leases.messages import AllocateRequest, OfferResponse, User
from rackbank.scheduling.leases.task_queue import TaskEnded, TaskOutcome, TaskUpdate
from rackbank.scheduling.limits import SESSIONS_PER_USER_MAX
from rackbank.scheduling.rpc import Wait, call_root

POLL_HEARTBEATS = 2.0
NOTICES_PER_POLL = 64


class LeaseSession:
    """One program's leases. It listens to a `LeaseClient`, and queues notices for the program."""

    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        request: AllocateRequest,
        count: int,
    ) -> None:
        self._clock, self._outbox, self.request, self._count = clock, outbox, request, count
        self.lease_client = LeaseClient(clock, outbox, member, request, self)
        self.polled_at = clock.now
        self._notices: list[tuple[Json, OwnedLease | None, int]] = []
        """Each is a notice, and a lease with the update count to mark stored once it is handled."""
        self._handled = 0
        self._last_task: dict[str, int] = {}
        self._ready: set[str] = set()
        self._last_state: Json = {}
        self._changed = Signal()
        self._update_request()

    def poll(self, handled: int) -> Coroutine[Json]:
        """Drops the notices that the program has handled, and waits for more or for a new state."""
        self.polled_at = self._clock.now
        count = max(0, min(handled - self._handled, len(self._notices)))
        for _, owned, received in self._notices[:count]:
            if owned:
                self.lease_client.mark_stored(owned, received)
        del self._notices[:count]
        self._handled += count
        if not self._notices and self._state() == self._last_state:
            yield Wait(POLL_HEARTBEATS, self._changed)
        self._last_state = self._state()
        notices = [notice for notice, _, _ in self._notices[:NOTICES_PER_POLL]]
        is_partial = len(notices) < len(self._notices)
        return self._last_state | {"notices": notices, "partial": is_partial}

    def update(self, update: local_requests.UpdateSession) -> None:
        client, leases = self.lease_client, self.lease_client.leases
        self._count = self._count if update.count is None else update.count
        for lease, (task, command) in update.runs.items():
            is_free = lease in self._ready and not leases[lease].orders
            if is_free and task > self._last_task.get(lease, -1):
                self._last_task[lease] = task
                client.run_tasks(leases[lease], [task], command)
        for lease, task in update.kills.items():
            if owned := leases.get(lease):
                attempts = [order.attempt for order in owned.orders.values() if order.task == task]
                client.set_action(owned, attempts, "kill")
        for lease, size in update.resizes.items():
            if owned := leases.get(lease):
                client.resize(owned, size)
        for offer, (sizes, refuse_s) in update.choices.items():
            self._outbox.send_to_root(OfferResponse(self.request.owner, offer, sizes, refuse_s))
        for lease in update.releases:
            if owned := leases.get(lease):
                client.release(owned)
                self._forget(lease)
        self._update_request()

    def close(self) -> None:
        self.lease_client.close()
        self._changed.fire()

    def on_ready(self, owned: OwnedLease) -> None:
        lease, client = owned.lease, self.lease_client
        is_surplus = len(self._ready) >= self._count
        if is_surplus and not (self.request.is_framework or client.is_recovering):
            client.release(owned)  # The lease was on its way when the count was lowered.
            return
        self._ready.add(lease.id)
        self._record_tasks(lease.id, [order.task for order in owned.orders.values()])
        granted = {"lease": lease.id, "node": lease.node, "size": lease.size}
        self._notify({"kind": "granted", "busy": bool(owned.orders), **granted})

    def on_updates(self, owned: OwnedLease, updates: tuple[TaskUpdate, ...]) -> None:
        lease, items = owned.lease.id, [(isinstance(each, TaskEnded), *each) for each in updates]
        self._record_tasks(lease, [each.task for each in updates])
        notice = {"kind": "news", "lease": lease, "heard": owned.received, "news": items}
        self._notify(notice, owned)

    def on_lost(self, owned: OwnedLease, outcome: TaskOutcome, reason: str) -> None:
        self._forget(owned.lease.id)
        self._notify({"kind": "lost", "lease": owned.lease.id, "outcome": outcome, "why": reason})
        self._update_request()

    def on_change(self, owned: OwnedLease | None) -> None:
        if owned:
            changed = {"lease": owned.lease.id, "size": owned.lease.size}
            self._notify({"kind": "changed", **changed, "evicted": owned.is_evicted})
        elif refused := self.lease_client.response.refused:
            self._notify({"kind": "refused", "offers": refused})
        self._update_request()
        self._outbox.defer(self._wake_if_changed)

    def _record_tasks(self, lease: str, tasks: list[int]) -> None:
        self._last_task[lease] = max([self._last_task.get(lease, -1), *tasks])

    def _forget(self, lease: str) -> None:
        self._ready.discard(lease)
        self._last_task.pop(lease, None)

    def _update_request(self) -> None:
        held = 0 if self.request.is_framework else len(self.lease_client.leases)
        self.lease_client.request_more(0 if self.lease_client.is_recovering else self._count - held)

    def _notify(self, notice: Json, owned: OwnedLease | None = None) -> None:
        self._notices.append((notice, owned, owned.received if owned else 0))
        self._outbox.defer(self._changed.fire)

    def _wake_if_changed(self) -> None:
        if self._state() != self._last_state:
            self._changed.fire()

    def _state(self) -> Json:
        client, response = self.lease_client, self.lease_client.response
        return {
            "offers": [as_dict(offer) for offer in response.offers],
            "due": response.fair_share,
            "recalled": response.recalled,
            "reason": client.last_fault or response.reason,
            "leases": None if client.is_recovering else list(client.leases),
        }


@dataclass(eq=False)
class SessionTable:
    """The sessions that are open at this member, and the handlers of users' requests about them."""

    clock: SchedulerClock
    outbox: SchedulerOutbox
    member: MemberView
    permissions: AccessControl
    by_owner: dict[str, LeaseSession] = field(default_factory=dict)

    def open(self, user: User, request: local_requests.OpenSession) -> Coroutine[Json]:
        member, owner, sessions = self.member, _owner(user, request.token), self.by_owner
        self.permissions.check(user, request.resources.service_class)
        if request.is_framework and request.resources.together:
            raise BadInput("offers come one node at a time; ask for leases, to have them together")
        admission = AdmissionRequest(user, request.resources, max(1, request.count))
        resources = (yield from call_root(self.clock, member, admission, AdmissionReply)).resources
        if earlier := sessions.pop(owner, None):
            earlier.lease_client.abandon()
        if sum(s.request.user.uid == user.uid for s in sessions.values()) >= SESSIONS_PER_USER_MAX:
            raise Failure(
                f"you have {SESSIONS_PER_USER_MAX} requests open at this member, which is the "
                "limit; close some, or ask for more leases in one"
            )
        first = AllocateRequest(owner, request.epoch, user, resources, 0, request.lifetime_s)
        first = replace(first, is_framework=request.is_framework, name=request.name)
        sessions[owner] = LeaseSession(self.clock, self.outbox, member, first, request.count)
        return {"size": resources.size, "member": member.name, "address": member.address}

    def poll(self, user: User, request: local_requests.PollSession) -> Coroutine[Json]:
        if session := self.by_owner.get(_owner(user, request.token)):
            return (yield from session.poll(request.handled))
        return {"unknown": True}

    def update(self, user: User, request: local_requests.UpdateSession) -> Json:
        if (session := self.by_owner.get(owner := _owner(user, request.token))) is None:
            return {"unknown": True}
        if request.close:
            self.by_owner.pop(owner).close()
        else:
            session.update(request)
        return {}

    def tick(self) -> None:
        now, poll_s = self.clock.now, POLL_HEARTBEATS * self.clock.heartbeat_s
        for owner, session in list(self.by_owner.items()):
            if now - session.polled_at - poll_s > session.request.lifetime_s:
                self.outbox.log("request_expired", owner=owner)
                self.by_owner.pop(owner).close()
            else:
                session.lease_client.tick()


def _owner(user: User, token: str) -> str:
    """The owner's id starts with the uid, so that no user can name another user's leases."""
    return f"{user.uid}-{token}"
