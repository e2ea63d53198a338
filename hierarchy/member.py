"""One member of a cluster, as a state machine: `handle(now, event) -> effects`.

A member has no socket, clock, file or random source, and doesn't know whether the agent or the
simulator drives it. This module builds the member's parts, and routes each event to its part.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import assert_never

from rackbank.common.codec import Malformed
from rackbank.hierarchy import events
from rackbank.hierarchy.documents.distribution import DocumentSync
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.event_log import EventLog
from rackbank.hierarchy.event_replication import EventReplicator
from rackbank.hierarchy.handlers import handler_table
from rackbank.hierarchy.inventory import InventoryRegistry
from rackbank.hierarchy.ledger_replication import LedgerReplicator
from rackbank.hierarchy.memory_events import OverMemoryRecorder
from rackbank.hierarchy.node import LocalNode
from rackbank.hierarchy.notices.service import NoticeService
from rackbank.hierarchy.outbox import RELAYED_BYTES_MAX, MemberOutbox
from rackbank.hierarchy.queries.totals import CountWork
from rackbank.hierarchy.rpc import MemberRunner
from rackbank.hierarchy.settings import MemberClock, MemberSettings, Timing
from rackbank.hierarchy.tree.maintenance import SeatMaintenance
from rackbank.hierarchy.tree.manager import Seat
from rackbank.hierarchy.tree.membership import Membership
from rackbank.hierarchy.tree.merge import MergeProber
from rackbank.hierarchy.tree.pacing import Pacer
from rackbank.hierarchy.tree.uplink import ReportBuilder
from rackbank.hierarchy.tree.view import TreeView
from rackbank.hierarchy.wire import messages
from rackbank.hierarchy.wire.codec import DATAGRAMS
from rackbank.hierarchy.wire.requests import ClusterEvent, StoredLedger
from rackbank.topology.inventory import Inventory

PAUSE_PERIODS = 1.0
"""A timer that is this late shows that the member itself wasn't running."""


class Member:
    """The protocol logic of one `rackbank agent`: a node, and the manager of any number of domains.

    Each piece of state belongs to one part, and the other parts only read it or call its methods.
    """

    def __init__(
        self,
        info: messages.MemberInfo,
        timing: Timing,
        documents: DocumentStore,
        seeds: Iterable[str],
        saved: events.SaveState,
        inventory: Inventory,
        stored_events: Iterable[ClusterEvent] = (),
        stored_ledger: StoredLedger | None = None,
    ) -> None:
        """The arguments from `saved` on are what the member's last run left on disk."""
        settings = self._settings = MemberSettings.of(info, timing)
        clock = self._clock = MemberClock()
        outbox = self._outbox = MemberOutbox(settings, clock)
        self.documents = documents
        view = self._view = TreeView(settings, clock, outbox, info, seeds, saved)
        event_log = self.event_log = EventLog(info.name, clock, stored_events)
        self._over_memory = OverMemoryRecorder(info.name, clock, event_log)
        node = self._node = LocalNode(settings, clock, outbox, documents)
        reports = ReportBuilder(view.ancestors, documents, node, lambda: self.inventory.digest)
        membership = self._membership = Membership(
            view, clock, outbox, documents, event_log, reports, lambda: node.wake_at
        )
        self._prober = MergeProber(view, clock, outbox, membership, event_log)
        self._pacer = Pacer(settings, clock, outbox, self.children)
        sync = self._sync = DocumentSync(settings, clock, outbox, documents, membership)
        registry = self._registry = InventoryRegistry(view, clock, membership, inventory)
        replicator = self._replicator = EventReplicator(view, clock, event_log, membership)
        ledger = self._ledger = LedgerReplicator(view, clock, documents, membership, stored_ledger)
        parts = membership, sync, registry, replicator, ledger
        self.count_work: CountWork = dict
        """The scheduler sets this, where jobs are on."""
        handlers = handler_table(view, documents, event_log, *parts, self._count_work)
        runner = self._runner = MemberRunner(settings.address, clock, outbox, handlers)
        self._maintenance = SeatMaintenance(view, clock, outbox, documents, membership, runner)
        self._notices = NoticeService(view, clock, documents, event_log, replicator)
        self._wake_at = math.inf
        self._wall_offset_s: float | None = None

    @property
    def info(self) -> messages.MemberInfo:
        return self._view.member

    @property
    def period_s(self) -> float:
        return self._settings.period_s

    @property
    def measures_every_s(self) -> float:
        """The period, or longer while a manager has slowed this member's reports."""
        return self._node.period_s

    @property
    def inventory(self) -> Inventory:
        return self._registry.inventory

    @property
    def in_tree(self) -> bool:
        return self._membership.search is None

    @property
    def cluster_capacity(self) -> float:
        """The cluster's CPUs, according to the last grant; 0 before the first."""
        return self._node.cluster_capacity

    @property
    def granted_shares(self) -> dict[str, tuple[float, float]]:
        """Each class's fraction and `node_min` in the last grant, if those follow who is busy."""
        return self._node.granted_shares

    @property
    def manager(self) -> str | None:
        """The address that this member reports to."""
        return self._membership.uplink.address if self._membership.uplink else None

    @property
    def root(self) -> str | None:
        """The address of the cluster's manager, as last heard."""
        return self._membership.manager_of(0)

    @property
    def cluster_members(self) -> int:
        """How many members are alive, if this member is the root; otherwise 0."""
        root = self._membership.seats.get(0)
        return root.children.members() if root else 0

    @property
    def joins_received(self) -> int:
        """How many `Join`s have arrived, including those that were redirected."""
        return self._membership.joins_received

    @property
    def seats(self) -> dict[str, Seat]:
        """The seats that this member holds, by domain."""
        return {seat.domain: seat for seat in self._membership.seats.values()}

    def children(self) -> int:
        """How many other members report to this member."""
        return len(self._membership.children())

    def unsaved_ledger(self) -> StoredLedger | None:
        """What the driver should write to disk once the member has stopped."""
        return self._ledger.unsaved()

    def handle(self, now: float, *batch: events.Event) -> list[events.Effect]:
        """Handles events that came together. Returns the effects to perform, in order."""
        outbox, membership = self._outbox, self._membership
        self._clock.now = now
        if self._wall_offset_s is not None:
            self._clock.wall_now = now + self._wall_offset_s
        if now - self._wake_at > PAUSE_PERIODS * self._settings.period_s:
            outbox.log("paused", warning=True, seconds=round(now - self._wake_at, 3))
            membership.on_pause()
            self._on_timer()
        for event in batch:
            self._on_event(event)
            if outbox.loopback:
                self._settle()
        self._settle()
        self._prober.check_role()
        node, prober = self._node, self._prober
        wake_at = min(node.wake_at, membership.wake_at, prober.wake_at, self._runner.wake_at)
        if wake_at != self._wake_at:
            self._wake_at = wake_at
            outbox.emit(events.WakeAt(wake_at))
        return outbox.drain()

    def _settle(self) -> None:
        """Handles the messages between this member's own parts, and what its seats left to do."""
        loopback = self._outbox.loopback
        while True:
            while loopback:
                self._on_message(self._settings.address, loopback.pop(0))
            if self._membership.seats:
                self._maintenance.run()
            if not loopback:
                return

    def _count_work(self) -> dict[str, tuple[int, int]]:
        return self.count_work()

    def _on_event(self, event: events.Event) -> None:
        match event:
            case events.Received():
                self._clock.received_at = self._clock.now
                self._pacer.on_received(event)
                if self._outbox.routes.by_peer:
                    self._outbox.routes.on_direct(event.address)
                self._on_message(event.address, event.message)
            case events.TimerFired():
                self._wake_at = math.inf
                self._on_timer()
            case events.Measured():
                if event.measurement.cpus not in (0, self.info.cpus):
                    self._resize(event.measurement.cpus)
                self._node.on_measured(event.measurement, self._membership.report_up)
                if self._sync.should_retry_store():
                    self._runner.start(self._sync.retry_store())
                self._registry.drop_abandoned_blocks()
                self._send_summary_if_due()
                for coroutine in self._ledger.due_coroutines():
                    self._runner.start(coroutine)
                if event.wall_offset_s is not None:
                    self._wall_offset_s = event.wall_offset_s
                    for coroutine in self._notices.due_coroutines(self._membership.seats.get(0)):
                        self._runner.start(coroutine)
                    for coroutine in self._replicator.due_coroutines():
                        self._runner.start(coroutine)
            case events.Completed():
                self._runner.on_completed(event.id, event.reply)
            case events.RequestReceived(request_id, request):
                emit = self._outbox.emit
                self._runner.serve(request, lambda reply: emit(events.SendReply(request_id, reply)))
            case events.WorkArrived():
                self._node.on_work_arrived(event.name)
            case events.InventoryChanged():
                self._registry.on_changed(event)
                if event.vms is not None:
                    self._send_summary_if_due()
            case events.OverMemoryLimit():
                self._over_memory.on_over(event)
            case events.KilledForMemory(name, count):
                self._outbox.log("killed_for_memory", service_class=name, count=count)
                self._notices.on_kill_or_failure(event)
            case events.DeliveryFailed():
                self._notices.on_kill_or_failure(event)
            case events.SeedsResolved():
                self._view.seeds = event.seeds
                self._prober.restart()
            case events.Started():
                self._clock.started_at = self._clock.received_at = self._clock.now
                self._wall_offset_s = event.wall_offset_s
                if event.wall_offset_s is not None:
                    self._clock.wall_now = self._clock.now + event.wall_offset_s
                self._ledger.start()
                self._node.start()
                self._membership.start_search()
            case events.Stopped():
                self._membership.leave()
            case _:
                assert_never(event)

    def _resize(self, cpus: float) -> None:
        """Records that the node's CPUs have changed, here and at its rack's manager."""
        membership = self._membership
        self._outbox.log("resized", cpus=cpus, before=self.info.cpus)
        self._view.member = replace(self.info, cpus=cpus)
        for seat in membership.seats.values():
            if own := seat.children.by_address.get(self._settings.address):
                own.member = self.info
                seat.children.revision += 1
        if membership.uplink and not membership.seats:
            membership.start_search([membership.uplink.address])  # Only a join carries the size.

    def _on_timer(self) -> None:
        self._pacer.on_timer()
        self._node.on_timer()
        self._membership.on_timer()
        self._prober.on_timer()
        self._runner.expire(self._clock.now)
        if self._outbox.routes.by_peer:
            self._outbox.routes.prune()

    def _on_message(self, sender: str, message: messages.Message) -> None:
        membership = self._membership
        match message:
            case messages.StandbyReport():
                membership.on_standby_report(sender, message)
            case messages.Report():
                membership.on_report(sender, message)
                self._fetch_if_behind(sender, message.document_versions)
            case messages.Grant():
                if membership.accepts_grant(sender, message):
                    (membership.seats.get(message.depth + 1) or self._node).on_grant(message)
                self._fetch_if_behind(sender, message.document_versions)
            case messages.AncestorManagers():
                membership.on_ancestors(sender, message)
            case messages.Join():
                membership.on_join(sender, message)
            case messages.JoinAccepted():
                membership.on_join_accepted(sender, message)
            case messages.Redirect():
                membership.on_redirect(sender, message)
            case messages.NameTaken():
                if membership.search:
                    self._give_up_name(message.owner)
            case messages.NameConflict():
                self._on_name_conflict(message)
            case messages.SiblingList():
                self._view.add_peers([*self._view.ancestors.above(membership.top), *message.peers])
            case messages.StaleTerm():
                if seat := membership.seat_of(message.domain):
                    seat.raise_term(message.term_floor)
            case messages.Ping():
                if message.is_reply:
                    self._runner.on_ping_reply(message.id)
                else:
                    self._outbox.send(sender, messages.Ping(message.id, is_reply=True))
            case messages.Relay():
                self._on_relay(sender, message)
            case messages.StepDown():
                membership.on_step_down(sender, message)
            case messages.Leave():
                membership.on_leave(sender, message)
            case messages.Probe():
                self._prober.on_probe(sender, message)
            case messages.DocumentsChanged():
                membership.on_documents_changed(sender, message)
                self._fetch_if_behind(sender, message.document_versions)
            case _:
                assert_never(message)

    def _send_summary_if_due(self) -> None:
        if self._registry.is_summary_due():
            self._runner.start(self._registry.send_summary())

    def _fetch_if_behind(self, sender: str, versions: tuple[int, ...]) -> None:
        if versions != self.documents.versions and self._sync.should_fetch(sender, versions):
            self._runner.start(self._sync.fetch(sender, versions))

    def _on_relay(self, sender: str, relay: messages.Relay) -> None:
        """Forwards a message between two other members, or unwraps a message for this member."""
        if relay.peer == self._settings.address or len(relay.payload) > RELAYED_BYTES_MAX:
            return
        if not relay.forwarded:
            forwarded = messages.Relay(sender, relay.payload, relay.heard, forwarded=True)
            self._outbox.emit(events.Send(relay.peer, forwarded))
            return
        try:
            message = DATAGRAMS.decode(relay.payload)
        except Malformed:
            return
        if not isinstance(message, messages.Relay):
            self._outbox.routes.on_relayed(sender, relay)
            self._on_message(relay.peer, message)

    def _on_name_conflict(self, conflict: messages.NameConflict) -> None:
        """Two members with one name exchange uptimes, and the member that started later quits."""
        own, other, period_s = self._settings.address, conflict.other, self._settings.period_s
        if other == own or conflict.name != self._settings.name:
            return
        uptime_s = self._clock.now - self._clock.started_at
        if conflict.uptime_s is None:
            self._outbox.send(other, messages.NameConflict(conflict.name, own, uptime_s))
        # The margin breaks ties by address, so that no delay can make both members quit.
        elif uptime_s - conflict.uptime_s < (period_s if own > other else -period_s):
            self._give_up_name(other)

    def _give_up_name(self, owner: str) -> None:
        self._membership.leave()
        reason = (
            f'the name "{self._settings.name}" belongs to a live member at {owner}, '
            f"so the one at {self._settings.address} can't use it; give it another with --name"
        )
        self._outbox.emit(events.Quit(reason))
