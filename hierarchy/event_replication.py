"""Gathers the cluster's events at the root, and answers `rackbank events` from there."""

from rackbank.common.rpc import Coroutine
from rackbank.common.serialization import as_dict
from rackbank.hierarchy.documents.distribution import events_for_documents
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.event_log import EVENTS_MAX, EventLog, by_time
from rackbank.hierarchy.queries.totals import offload_if_large
from rackbank.hierarchy.rpc import Call
from rackbank.hierarchy.settings import MemberClock
from rackbank.hierarchy.tree.membership import Membership
from rackbank.hierarchy.tree.view import TreeView
from rackbank.hierarchy.wire.local import GetEvents, LocalCoroutine, LocalReply
from rackbank.hierarchy.wire.messages import SUCCESSORS_MAX
from rackbank.hierarchy.wire.requests import ClusterEvent, EventList, PushEvents

FIRST_PUSH_MAX = 100
"""How many events a new manager is sent at first, since all its children push at once."""
STORE_PERIODS = 4
PUSH_RETRY_PERIODS = 40


class EventReplicator:
    """Pushes a member's new events to its manager, or at the root, to the root's successors.

    The root and its successors also store the events on disk.
    """

    def __init__(
        self, view: TreeView, clock: MemberClock, event_log: EventLog, membership: Membership
    ) -> None:
        self._view, self._clock, self._log, self._membership = view, clock, event_log, membership
        self._has_all = bool(event_log.entries)
        """Whether this member has, or once had, the whole cluster's events."""
        self._stored = event_log.added
        self._pushed: dict[str, int] = {}
        """By receiver, the sequence number of the first event that the receiver may lack."""
        self._push_at: dict[str, float] = {}
        self._store_at = 0.0
        self._has_joined = False

    def due_coroutines(self) -> list[Coroutine[None]]:
        """The pushes and the write that are due. Called once a period."""
        if not self._has_joined and self._membership.search is None:
            self._record_join()
        now, added = self._clock.now, self._log.added
        if not added:
            return []
        root, uplink = self._membership.seats.get(0), self._membership.uplink
        self._has_all |= root is not None and root.children.members() > 1
        receivers = self._successors() if root else [uplink.address] if uplink else []
        self._pushed = {address: self._pushed.get(address, 0) for address in receivers}
        self._push_at = {address: self._push_at.get(address, 0.0) for address in receivers}
        due = [
            self._push(address, store=root is not None)
            for address in receivers
            if self._pushed[address] < added and now >= self._push_at[address]
        ]
        if (root or self._has_all) and self._stored < added and now >= self._store_at:
            due.append(self._store())
        return due

    def flush(self) -> Coroutine[None]:
        """At the root, returns once its new events are on its disk, and sent to its successors."""
        successors = self._successors()
        pushes = (PushEvents((*self._log.since(self._pushed.get(a, 0)),), True) for a in successors)
        self._stored = self._log.added
        yield [*map(Call, successors, pushes), EventList(tuple(self._log.since(0)))]

    def on_push(self, push: PushEvents) -> EventList:
        log, before = self._log, self._log.added
        log.add(push.events)
        if push.store:  # The events came from the root, and needn't go back up.
            self._has_all = True
            self._pushed = {a: log.added if n == before else n for a, n in self._pushed.items()}
        return EventList(tuple(log.since(0)[-push.latest :]) if push.latest else ())

    def _successors(self) -> list[str]:
        """Those of the root's seat, then of its lower seats: one rack has only the rack's."""
        seats = sorted(self._membership.seats.values(), key=lambda seat: seat.depth)
        return [address for seat in seats for address in seat.info.successors][:SUCCESSORS_MAX]

    def _record_join(self) -> None:
        self._has_joined, member = True, self._view.member
        again = " again" if member.incarnation > 1 else ""
        text = f"{member.name} joined{again} at {member.location}, with {member.cpus:g} CPUs"
        self._log.record("join", member.name, text)

    def _push(self, address: str, *, store: bool) -> Coroutine[None]:
        added, events = self._log.added, self._log.since(self._pushed[address])
        if not (self._pushed[address] or store or self._has_all):
            events = events[-FIRST_PUSH_MAX:]
        self._push_at[address] = self._clock.now + PUSH_RETRY_PERIODS * self._view.settings.period_s
        if isinstance((yield Call(address, PushEvents(tuple(events), store))), EventList):
            self._pushed[address] = max(added, self._pushed.get(address, 0))
            self._push_at[address] = 0.0

    def _store(self) -> Coroutine[None]:
        self._stored = self._log.added
        self._store_at = self._clock.now + STORE_PERIODS * self._view.settings.period_s
        yield EventList(tuple(self._log.since(0)))


def get_events(
    view: TreeView, documents: DocumentStore, event_log: EventLog, request: GetEvents
) -> LocalCoroutine:
    """The root's events, or in its absence a successor's, merged with this member's own."""
    limit = min(request.limit, 2 * EVENTS_MAX)
    known, is_whole = set(event_log.entries), False
    for address in view.ancestors.addresses(0):
        reply = yield Call(address, PushEvents(latest=limit), view.settings.query_timeout_s)
        if isinstance(reply, EventList):
            known, is_whole = known.union(reply.events), True
            break
    # The documents themselves say who signed them and when, even if no event log does.
    logged = {(each.kind, each.subject, each.time) for each in known}
    signed = events_for_documents(documents)
    known.update(each for each in signed if (each.kind, each.subject, each.time) not in logged)
    return (yield from offload_if_large(len(known), _latest, known, request.since, limit, is_whole))


def _latest(known: set[ClusterEvent], since: float, limit: int, is_whole: bool) -> LocalReply:
    ordered = by_time(sorted(known, key=lambda each: (len(each.subject), each.subject, each.kind)))
    recent = [each for each in ordered if each.time >= since]
    events = [*map(_public_fields, recent[max(0, len(recent) - limit) :])]
    return LocalReply({"events": events, "whole": is_whole})


def _public_fields(event: ClusterEvent) -> dict[str, object]:
    """Any user may ask for events, and a kill's details may hold a command that /proc hides."""
    return {key: value for key, value in as_dict(event).items() if key != "notice"}
