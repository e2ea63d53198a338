"""The root's part in notices: it finds who is to be told, records that, and has nodes deliver it.

A notice is recorded, on the root's successors too, before it is sent, and is never sent again. So a
root that dies between the two loses a notice, and none repeats one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rackbank.common.errors import listed
from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.event_log import EventLog
from rackbank.hierarchy.event_replication import EventReplicator
from rackbank.hierarchy.notices.episodes import EpisodeChange, EpisodeTracker
from rackbank.hierarchy.notices.messages import (
    CHANNELS,
    DELIVERIES,
    TOPIC,
    AvailableChannels,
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
from rackbank.hierarchy.wire.requests import GONE, DomainTotals, GetTotals, NodeQuery
from rackbank.policy.classes import NoticeRules
from rackbank.topology.location import natural_sort_key

BATCH_MAX = 50
"""How many beginnings and ends are told at a time."""
SENDERS_MAX = 3
"""How many nodes are asked in turn to send a mail, or to run the command."""
PAUSE_PERIODS = 2
PAUSE_S_PER_MEMBER = 0.01
"""Between batches, since each asks every node."""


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

    def due_coroutines(self) -> list[Coroutine[None]]:
        clock, rules, episodes = self._clock, self._rules(), self._episodes
        episodes.observe(clock.now, self._root.budget_controller.held_back() if rules else {})
        if self._learnt < self._log.added:
            episodes.learn(self._log.since(self._learnt))
            self._learnt = self._log.added
        if self._is_sending or clock.now < self._next_batch_at or clock.wall_now is None:
            return []
        if rules is None:
            for change in episodes.open_episodes():
                self._record(change, [])
            return []
        changes = episodes.changes(clock.wall_now, rules.after, self._root.children.members())
        self._is_sending = bool(changes)
        return [self._send_batch(changes[:BATCH_MAX])] if changes else []

    def _rules(self) -> NoticeRules | None:
        """None while notices are off, as they are when every node only observes."""
        modes = self._documents.modes
        enforces = {modes.default, *modes.overrides.values()} != {"observe"}
        return self._documents.policy.top.notices if enforces else None

    def _send_batch(self, changes: list[EpisodeChange]) -> Coroutine[None]:
        yield from self._tell(changes)
        pause_s = PAUSE_PERIODS * self._view.settings.period_s
        pause_s += PAUSE_S_PER_MEMBER * self._root.children.members()
        self._is_sending, self._next_batch_at = False, self._clock.now + pause_s

    def _tell(self, changes: list[EpisodeChange]) -> Coroutine[None]:
        entries = (yield from walk_tree(self._view)).members()
        present = [e for e in entries if e.state not in GONE and not e.member.manager_only]
        nodes, modes = [e.member for e in present], self._documents.modes
        if all(e.released or modes.of(e.member.name) == "observe" for e in present):
            return
        beginning = tuple(each.service_class for each in changes if each.details.state == "began")
        sampled = nodes if beginning else []
        by_node = yield from sample_nodes(sampled, ProcessQuery(Viewer(uid=0), beginning))
        channels = yield from ask_machines(nodes, NodeQuery(TOPIC), CHANNELS)
        totals = yield Call(self._view.settings.address, GetTotals())
        if not ((rules := self._rules()) and isinstance(totals, DomainTotals)):
            return  # Meanwhile notices were turned off, or another member became the root.
        if not channels:
            return  # No node answered. Nothing is recorded, so the next batch has these again.
        work = [(node, row) for node, rows in by_node.items() for row in rows]
        writer, notices = NoticeWriter(self._documents.policy, totals, work), []
        for change in changes:
            notices += (written := writer.notices(change))
            self._record(change, written)
        yield from self._replicator.flush()
        if notices:
            yield from self._deliver(rules, notices, {n.name: n for n in nodes}, channels)

    def _record(self, change: EpisodeChange, notices: Sequence[Notice]) -> None:
        told = tuple((each.user, each.uid) for each in notices)
        text, details = event_text(change, notices), replace(change.details, told=told)
        # The last root's clock may have been ahead, and the latest event says what holds now.
        after = change.previous.time if change.previous else 0.0
        self._log.record("notice", change.service_class, text, details, after=after)

    def _deliver(
        self,
        rules: NoticeRules,
        notices: Sequence[Notice],
        nodes: Mapping[str, MemberInfo],
        channels: Mapping[str, AvailableChannels],
    ) -> Coroutine[None]:
        """Every machine writes to its terminals. One node mails, and one runs the command."""
        to_users = tuple(each for each in notices if each.user or each.uid is not None)
        if rules.terminal and to_users:
            one_each = {each.terminals: nodes[name] for name, each in channels.items()}
            yield from self._ask([*one_each.values()], DeliverNotices("terminal", to_users))
        if rules.mail and to_users:
            yield from self._ask_one(nodes, channels, DeliverNotices("mail", to_users))
        if rules.command:
            yield from self._ask_one(nodes, channels, DeliverNotices("command", tuple(notices)))

    def _ask_one(
        self,
        nodes: Mapping[str, MemberInfo],
        channels: Mapping[str, AvailableChannels],
        deliver: DeliverNotices,
    ) -> Coroutine[None]:
        """Asks the nodes that have the program, in turn. If none has, the first reports that."""
        able = [name for name, each in channels.items() if deliver.channel in each.installed]
        for name in sorted(able or channels, key=natural_sort_key)[:SENDERS_MAX]:
            if (yield from self._ask([nodes[name]], deliver)):
                return

    def _ask(self, nodes: Sequence[MemberInfo], deliver: DeliverNotices) -> Coroutine[bool]:
        """Returns whether every node has taken the notices."""
        query = NodeQuery(TOPIC, DELIVERIES.dump_json(deliver).decode())
        replies = yield from ask_machines(nodes, query, CHANNELS)
        if silent := [each.name for each in nodes if each.name not in replies]:
            text = (
                f"{listed(silent)} didn't confirm taking notices for delivery by {deliver.channel}"
            )
            self._log.record("undelivered", silent[0], text)
        return not silent
