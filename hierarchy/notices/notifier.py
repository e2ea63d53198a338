"""The root's part in notices: it finds who is to be told, records that, and has nodes deliver it.

A notice is recorded, on the root's successors too, before it is sent. Its event names the nodes
that are to send it, until they have confirmed taking it. Until then this root, or the next, offers
it again to the same nodes, which take it only once.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from rackbank.common.errors import listed
from rackbank.common.rpc import Coroutine, ErrorReply
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.event_log import EventLog
from rackbank.hierarchy.event_replication import EventReplicator
from rackbank.hierarchy.notices.episodes import EpisodeChange, EpisodeTracker
from rackbank.hierarchy.notices.messages import (
    CHANNELS,
    DELIVERIES,
    TOPIC,
    AvailableChannels,
    Channel,
    DeliverNotices,
    Notice,
)
from rackbank.hierarchy.notices.wording import NoticeWriter, event_text
from rackbank.hierarchy.queries.users import ProcessQuery, Viewer, ask_machines, sample_nodes
from rackbank.hierarchy.queries.walk import walk_tree
from rackbank.hierarchy.rpc import Call
from rackbank.hierarchy.settings import MemberClock
from rackbank.hierarchy.tree.manager import Seat
from rackbank.hierarchy.tree.view import TreeView
from rackbank.hierarchy.wire.messages import MemberInfo
from rackbank.hierarchy.wire.requests import (
    GONE,
    ClusterEvent,
    DomainTotals,
    GetTotals,
    NodeQuery,
    NodeReply,
)
from rackbank.policy.classes import NoticeRules
from rackbank.topology.location import natural_sort_key

BATCH_MAX = 50
"""How many beginnings and ends are told at a time."""
SENDERS_MAX = 3
"""How many nodes are asked in turn to send a mail, or to run the command."""
PAUSE_PERIODS = 2
PAUSE_S_PER_MEMBER = 0.01
"""Between batches, since each asks every node."""
RETRY_PERIODS = 20
SENDER_WAIT_S = 600.0
"""A node that fell silent may have sent its notices. Another is given them only after this long."""


@dataclass(eq=False)
class _Delivery:
    """The latest revision of one event, and what its users are told."""

    event: ClusterEvent
    notices: list[Notice]

    @property
    def senders(self) -> dict[str, str]:
        return dict(self.event.notice.senders if self.event.notice else ())


@dataclass(frozen=True)
class _Nodes:
    """The nodes that have just answered, with what each could deliver by."""

    members: Mapping[str, MemberInfo]
    channels: Mapping[str, AvailableChannels]

    def one_for_each_machine(self) -> list[MemberInfo]:
        return [*{e.terminals: self.members[name] for name, e in self.channels.items()}.values()]

    def senders(self, channel: Channel) -> list[str]:
        """Those that have the program. If none has, any will do to report that."""
        able = [name for name, each in self.channels.items() if channel in each.installed]
        return sorted(able or self.channels, key=natural_sort_key)


@dataclass(eq=False)
class Notifier:
    """Sends the notices that are due, a batch at a time, for as long as one root holds its seat."""

    _view: TreeView
    _clock: MemberClock
    _documents: DocumentStore
    _log: EventLog
    _replicator: EventReplicator
    _root: Seat
    _next_batch_at: float

    def __post_init__(self) -> None:
        self._episodes = EpisodeTracker(self._clock.now, self._view.settings.period_s)
        self._learnt = 0
        self._is_sending = False
        self._retry_at = 0.0
        self._silent_since: dict[tuple[Channel, str], float] = {}

    def due_coroutines(self) -> list[Coroutine[None]]:
        clock, rules, episodes = self._clock, self._rules(), self._episodes
        episodes.observe(clock.now, self._root.budget_controller.held_back() if rules else {})
        self._learn()
        if self._is_sending or clock.now < self._next_batch_at or clock.wall_now is None:
            return []
        if rules is None:
            for change in episodes.open_episodes():
                self._record(change, [], {})
            return []
        changes = episodes.changes(clock.wall_now, rules.after, self._root.children.members())
        if not (unsent := episodes.unsent(clock.wall_now)):
            self._silent_since.clear()
        if unsent and clock.now >= self._retry_at:
            return [self._send_batch([], unsent[:BATCH_MAX])]
        return [self._send_batch(changes[:BATCH_MAX], [])] if changes else []

    def _learn(self) -> list[ClusterEvent]:
        """Gives the episodes the log's new events, and returns those."""
        events = self._log.since(self._learnt) if self._learnt < self._log.added else []
        self._episodes.learn(events)
        self._learnt = self._log.added
        return events

    def _rules(self) -> NoticeRules | None:
        """None while notices are off, as they are when every node only observes."""
        modes = self._documents.modes
        enforces = {modes.default, *modes.overrides.values()} != {"observe"}
        return self._documents.policy.top.notices if enforces else None

    def _send_batch(
        self, changes: list[EpisodeChange], unsent: list[ClusterEvent]
    ) -> Coroutine[None]:
        """A batch has either new changes, or notices that were recorded earlier."""
        self._is_sending, period_s = True, self._view.settings.period_s
        yield from self._tell(changes, unsent)
        pause_s = PAUSE_PERIODS * period_s + PAUSE_S_PER_MEMBER * self._root.children.members()
        self._is_sending, self._next_batch_at = False, self._clock.now + pause_s
        if unsent:
            self._retry_at = self._next_batch_at + RETRY_PERIODS * period_s

    def _tell(self, changes: list[EpisodeChange], unsent: list[ClusterEvent]) -> Coroutine[None]:
        entries = (yield from walk_tree(self._view)).members()
        present = [e for e in entries if e.state not in GONE and not e.member.manager_only]
        nodes, modes = [e.member for e in present], self._documents.modes
        if all(e.released or modes.of(e.member.name) == "observe" for e in present):
            return
        every = [*changes, *map(_change_of, unsent)]
        beginning = tuple(each.service_class for each in every if each.details.state == "began")
        sampled = nodes if beginning else []
        by_node = yield from sample_nodes(sampled, ProcessQuery(Viewer(uid=0), beginning))
        channels = yield from ask_machines(nodes, NodeQuery(TOPIC), CHANNELS)
        totals = yield Call(self._view.settings.address, GetTotals())
        if not ((rules := self._rules()) and isinstance(totals, DomainTotals)):
            return  # Meanwhile notices were turned off, or another member became the root.
        if not channels:
            return  # No node answered. Nothing is recorded, so the next batch has these again.
        work = [(node, row) for node, rows in by_node.items() for row in rows]
        writer = NoticeWriter(self._documents.policy, totals, work)
        answering = _Nodes({each.name: each for each in nodes}, channels)
        if changes:
            self._learn()
            senders = _first_senders(rules, answering)
            for change in changes:
                self._record(change, writer.notices(change), senders)
            unsent = self._learn()
            yield from self._replicator.flush()
        deliveries = [_Delivery(event, _notices_of(event, writer)) for event in unsent]
        yield from self._deliver(deliveries, answering, is_new=bool(changes))

    def _record(
        self, change: EpisodeChange, notices: Sequence[Notice], senders: Mapping[Channel, str]
    ) -> None:
        told = tuple((each.user, each.uid) for each in notices)
        needed = tuple(each for each in senders.items() if _carried(each[0], notices))
        details = replace(change.details, told=told, senders=needed, revision=0)
        # The last root's clock may have been ahead, and the latest event says what holds now.
        after = change.previous.time if change.previous else 0.0
        text = event_text(change, notices)
        self._log.record("notice", change.service_class, text, details, after=after)

    def _deliver(self, batch: list[_Delivery], nodes: _Nodes, *, is_new: bool) -> Coroutine[None]:
        """Every machine writes to its terminals. One node mails, and one runs the command."""
        groups = defaultdict[tuple[Channel, str], list[_Delivery]](list)
        for channel in get_args(Channel):
            for each in batch:
                if channel in each.senders:
                    groups[channel, each.senders[channel]].append(each)
        for (channel, sender), group in groups.items():
            if channel == "terminal":
                yield from self._write_to_terminals(group, nodes)
            else:
                yield from self._ask_sender(group, channel, sender, nodes, is_new=is_new)
        if groups:
            yield from self._replicator.flush()

    def _write_to_terminals(self, group: list[_Delivery], nodes: _Nodes) -> Coroutine[None]:
        asked = nodes.one_for_each_machine()
        replies = yield from ask_machines(asked, _query(group, "terminal"), CHANNELS)
        if silent := [each.name for each in asked if each.name not in replies]:
            self._record_unconfirmed(silent, "terminal")
        self._set_sender(group, "terminal", None)

    def _ask_sender(
        self, group: list[_Delivery], channel: Channel, sender: str, nodes: _Nodes, *, is_new: bool
    ) -> Coroutine[None]:
        """Turns to the next node if the sender refuses its first offer, or has long been silent."""
        others = [name for name in nodes.senders(channel) if name != sender]
        for following in (*others[: SENDERS_MAX - 1], None):
            key = channel, sender
            reply: object = None
            if sender in nodes.channels:
                reply = yield Call(nodes.members[sender].address, _query(group, channel))
            if isinstance(reply, NodeReply):
                self._silent_since.pop(key, None)
                self._set_sender(group, channel, None)
                return
            if is_new or key not in self._silent_since:
                self._silent_since[key] = self._clock.now
                self._record_unconfirmed([sender], channel)
            is_refused = is_new and isinstance(reply, ErrorReply)
            is_overdue = self._clock.now - self._silent_since[key] >= SENDER_WAIT_S
            if following is None or not (is_refused or is_overdue):
                return
            sender, is_new = following, True
            self._set_sender(group, channel, sender)
            yield from self._replicator.flush()

    def _set_sender(self, group: list[_Delivery], channel: Channel, sender: str | None) -> None:
        """Revises the events. With no sender, the channel has taken their notices."""
        for each in group:
            senders = {**each.senders, channel: sender}
            left = tuple((name, node) for name, node in senders.items() if node is not None)
            details = _change_of(each.event).details
            details = replace(details, senders=left, revision=details.revision + 1)
            each.event = replace(each.event, notice=details)
        self._log.add(each.event for each in group)

    def _record_unconfirmed(self, nodes: Sequence[str], channel: Channel) -> None:
        text = f"{listed(nodes)} didn't confirm taking notices for delivery by {channel}"
        self._log.record("undelivered", nodes[0], text)


def _first_senders(rules: NoticeRules, nodes: _Nodes) -> dict[Channel, str]:
    used = [channel for channel in get_args(Channel) if getattr(rules, channel)]
    return {each: "" if each == "terminal" else nodes.senders(each)[0] for each in used}


def _change_of(event: ClusterEvent) -> EpisodeChange:
    assert event.notice
    return EpisodeChange(event.subject, event.notice)


def _notices_of(event: ClusterEvent, writer: NoticeWriter) -> list[Notice]:
    notice_id = " ".join(map(str, (event.time, *event.episode_key)))
    return [replace(each, id=notice_id) for each in writer.notices(_change_of(event))]


def _carried(channel: Channel, notices: Sequence[Notice]) -> tuple[Notice, ...]:
    """Only the command is told of work that is nobody's."""
    return tuple(e for e in notices if channel == "command" or e.user or e.uid is not None)


def _query(group: Sequence[_Delivery], channel: Channel) -> NodeQuery:
    notices = _carried(channel, [notice for each in group for notice in each.notices])
    return NodeQuery(TOPIC, DELIVERIES.dump_json(DeliverNotices(channel, notices)).decode())
