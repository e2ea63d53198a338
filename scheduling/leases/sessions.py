"""Holds leases for users' own masters and frameworks, which steer them by the local socket.

The user's program has all the state that matters. If this member restarts, the program opens its
session again at a later epoch, here or at another local member, and finds its leases still there.
"""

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
from rackbank.scheduling.limits import REQUESTS_PER_USER_MAX
from rackbank.scheduling.rpc import Wait, call_root

POLL_HEARTBEATS = 2.0
NOTICES_PER_POLL = 64


class LeaseSession:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        ask: AllocateRequest,
        count: int,
    ) -> None:
        self._clock, self._outbox, self.request, self._count = clock, outbox, ask, count
        self.lease_client = LeaseClient(clock, outbox, member, ask, self)
        self.polled_at = clock.now
        self._notices: list[tuple[Json, OwnedLease | None, int]] = []
        """Each with the news that is stored once the program has handled it."""
        self._handled = 0
        self._last_task: dict[str, int] = {}
        self._ready: set[str] = set()
        self._told: Json = {}
        self._changed = Signal()
        self._want()

    def poll(self, handled: int) -> Coroutine[Json]:
        self.polled_at = self._clock.now
        count = max(0, min(handled - self._handled, len(self._notices)))
        for _, slot, heard in self._notices[:count]:
            if slot:
                self.lease_client.mark_stored(slot, heard)
        del self._notices[:count]
        self._handled += count
        if not self._notices and self._state() == self._told:
            yield Wait(POLL_HEARTBEATS, self._changed)
        self._told = self._state()
        notices = [notice for notice, _, _ in self._notices[:NOTICES_PER_POLL]]
        is_partial = len(notices) < len(self._notices)
        return self._told | {"notices": notices, "partial": is_partial}

    def update(self, steer: local_requests.UpdateSession) -> None:
        tenancy, slots = self.lease_client, self.lease_client.leases
        self._count = self._count if steer.count is None else steer.count
        for lease, (task, command) in steer.runs.items():
            is_free = lease in self._ready and not slots[lease].orders
            if is_free and task > self._last_task.get(lease, -1):
                self._last_task[lease] = task
                tenancy.run_tasks(slots[lease], [task], command)
        for lease, task in steer.kills.items():
            if slot := slots.get(lease):
                tenancy.set_action(
                    slot, [a for a, o in slot.orders.items() if o.task == task], "kill"
                )
        for lease, size in steer.resizes.items():
            if slot := slots.get(lease):
                tenancy.resize(slot, size)
        for offer, (sizes, refuse_s) in steer.choices.items():
            self._outbox.send_to_root(OfferResponse(self.request.owner, offer, sizes, refuse_s))
        for lease in steer.releases:
            if slot := slots.get(lease):
                tenancy.release(slot)
                self._forget(lease)
        self._want()

    def close(self) -> None:
        self.lease_client.close()
        self._changed.fire()

    def on_ready(self, slot: OwnedLease) -> None:
        lease, ask = slot.lease, self.request
        if len(self._ready) >= self._count and not (
            ask.is_framework or self.lease_client.is_recovering
        ):
            self.lease_client.release(slot)  # It was on its way when the count was lowered.
            return
        self._ready.add(lease.id)
        self._note_tasks(lease.id, [order.task for order in slot.orders.values()])
        granted = {"lease": lease.id, "node": lease.node, "size": lease.size}
        self._notify({"kind": "granted", "busy": bool(slot.orders), **granted})

    def on_updates(self, slot: OwnedLease, news: tuple[TaskUpdate, ...]) -> None:
        self._note_tasks(slot.lease.id, [each.task for each in news])
        items = [(isinstance(each, TaskEnded), *each) for each in news]
        notice: Json = {
            "kind": "news",
            "lease": slot.lease.id,
            "heard": slot.received,
            "news": items,
        }
        self._notify(notice, slot)

    def on_lost(self, slot: OwnedLease, outcome: TaskOutcome, reason: str) -> None:
        self._forget(slot.lease.id)
        self._notify({"kind": "lost", "lease": slot.lease.id, "outcome": outcome, "why": reason})
        self._want()

    def on_change(self, slot: OwnedLease | None) -> None:
        if slot:
            lease, evicted = slot.lease, slot.is_evicted
            self._notify(
                {"kind": "changed", "lease": lease.id, "size": lease.size, "evicted": evicted}
            )
        elif refused := self.lease_client.response.refused:
            self._notify({"kind": "refused", "offers": refused})
        self._want()
        self._outbox.defer(self._wake_if_changed)

    def _note_tasks(self, lease: str, tasks: list[int]) -> None:
        self._last_task[lease] = max([self._last_task.get(lease, -1), *tasks])

    def _forget(self, lease: str) -> None:
        self._ready.discard(lease)
        self._last_task.pop(lease, None)

    def _want(self) -> None:
        held = 0 if self.request.is_framework else len(self.lease_client.leases)
        self.lease_client.request_more(0 if self.lease_client.is_recovering else self._count - held)

    def _notify(self, notice: Json, slot: OwnedLease | None = None) -> None:
        self._notices.append((notice, slot, slot.received if slot else 0))
        self._outbox.defer(self._changed.fire)

    def _wake_if_changed(self) -> None:
        if self._state() != self._told:
            self._changed.fire()

    def _state(self) -> Json:
        tenancy, verdict = self.lease_client, self.lease_client.response
        return {
            "offers": [as_dict(offer) for offer in verdict.offers],
            "due": verdict.fair_share,
            "recalled": verdict.recalled,
            "reason": tenancy.last_fault or verdict.reason,
            "leases": None if tenancy.is_recovering else list(tenancy.leases),
        }


class SessionTable:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        permissions: AccessControl,
    ) -> None:
        self._clock, self._outbox, self._member = clock, outbox, member
        self._permissions = permissions
        self.by_owner: dict[str, LeaseSession] = {}

    def open(self, user: User, request: local_requests.OpenSession) -> Coroutine[Json]:
        member, owner = self._member, _owner(user, request.token)
        self._permissions.check(user, request.resources.service_class)
        if request.is_framework and request.resources.together:
            raise BadInput("offers come one node at a time; ask for leases, to have them together")
        admit = AdmissionRequest(user, request.resources, max(1, request.count))
        need = (yield from call_root(self._clock, member, admit, AdmissionReply)).resources
        if earlier := self.by_owner.pop(owner, None):
            earlier.lease_client.abandon()
        if (
            sum(s.request.user.uid == user.uid for s in self.by_owner.values())
            >= REQUESTS_PER_USER_MAX
        ):
            raise Failure(
                f"you have {REQUESTS_PER_USER_MAX} requests open at this member, which is the "
                "limit; close some, or ask for more leases in one"
            )
        lifetime_s, is_framework = request.lifetime_s, request.is_framework
        ask = AllocateRequest(
            owner, request.epoch, user, need, 0, lifetime_s, is_framework=is_framework
        )
        self.by_owner[owner] = LeaseSession(self._clock, self._outbox, member, ask, request.count)
        return {"size": need.size, "member": member.name, "address": member.address}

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
        for owner, session in list(self.by_owner.items()):
            silence_s = (
                self._clock.now - session.polled_at - POLL_HEARTBEATS * self._clock.heartbeat_s
            )
            if silence_s > session.request.lifetime_s:
                self._outbox.log("request_expired", owner=owner)
                self.by_owner.pop(owner).close()
            else:
                session.lease_client.tick()


def _owner(user: User, token: str) -> str:
    """Nodes know a lease by its owner, so no user can name another's."""
    return f"{user.uid}-{token}"
