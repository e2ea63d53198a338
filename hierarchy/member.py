"""One member of a cluster, as a machine: `handle(now, event) -> effects`.

It has no socket, clock, file or random source, and doesn't know whether the daemon or the
simulator drives it. This module routes events to the parts that do the work.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import assert_never

from rackbank.common.codec import Malformed
from rackbank.hierarchy import events
from rackbank.hierarchy.context import Context, Timing
from rackbank.hierarchy.errands import Errands
from rackbank.hierarchy.node import Node
from rackbank.hierarchy.queries.census import keeps_name
from rackbank.hierarchy.serving import serve
from rackbank.hierarchy.signed.shelf import Shelf
from rackbank.hierarchy.signed.spreading import Spreader
from rackbank.hierarchy.tree.detours import RELAYED_BYTES_MAX
from rackbank.hierarchy.tree.position import Position
from rackbank.hierarchy.tree.seat import Seat
from rackbank.hierarchy.upkeep.chronicler import Chronicler
from rackbank.hierarchy.upkeep.merging import Prober
from rackbank.hierarchy.upkeep.registrar import Registrar
from rackbank.hierarchy.upkeep.seats import SeatUpkeep
from rackbank.hierarchy.wire import messages
from rackbank.hierarchy.wire.codec import DATAGRAMS
from rackbank.hierarchy.wire.requests import Happening
from rackbank.topology.blocks.holdings import Holdings

PAUSE_PERIODS = 1.0
"""A timer that is this late shows that the member itself wasn't running."""


class Member:
    __slots__ = (
        "_chronicler",
        "_context",
        "_errands",
        "_node",
        "_position",
        "_prober",
        "_registrar",
        "_serve",
        "_spreader",
        "_upkeep",
        "_wake_at",
        "_wall_offset_s",
    )

    def __init__(
        self,
        card: messages.Card,
        timing: Timing,
        shelf: Shelf,
        seeds: Iterable[str],
        memory: events.Remember,
        holdings: Holdings,
        happenings: Iterable[Happening] = (),
    ) -> None:
        """`memory` is what an earlier start last asked to have kept."""
        context = self._context = Context(card, timing, shelf, seeds, memory, holdings, happenings)
        node = self._node = Node(context)
        position = self._position = Position(context, lambda: node.wake_at)
        self._prober = Prober(context, position)
        self._spreader = Spreader(context, position)
        self._registrar = Registrar(context, position)
        self._chronicler = Chronicler(context, position)
        self._serve = partial(
            serve, context, position, self._spreader, self._registrar, self._chronicler
        )
        self._errands = Errands(context, self._serve)
        self._upkeep = SeatUpkeep(context, position, self._errands)
        self._wake_at = math.inf
        self._wall_offset_s: float | None = None

    @property
    def card(self) -> messages.Card:
        return self._context.card

    @property
    def period_s(self) -> float:
        return self._context.period_s

    @property
    def shelf(self) -> Shelf:
        return self._context.shelf

    @property
    def holdings(self) -> Holdings:
        return self._context.holdings

    @property
    def in_tree(self) -> bool:
        return self._position.search is None

    @property
    def cluster_capacity(self) -> float:
        """As the last grant had it; 0 before the first."""
        return self._node.cluster_capacity

    @property
    def manager(self) -> str | None:
        """The address that this member reports to."""
        return self._position.uplink.address if self._position.uplink else None

    @property
    def root(self) -> str | None:
        """The address of the cluster's manager, as last heard."""
        return self._position.manager_of(0)

    @property
    def cluster_members(self) -> int:
        """How many are alive, if this member is the root; otherwise 0."""
        root = self._position.seats.get(0)
        return root.roster.members() if root else 0

    @property
    def joins_heard(self) -> int:
        """Requests to join, those that it referred elsewhere included."""
        return self._position.joins_heard

    @property
    def seats(self) -> dict[str, Seat]:
        """Those that this member holds, by domain."""
        return {seat.domain: seat for seat in self._position.seats.values()}

    def children(self) -> int:
        """How many other members report to this one."""
        return sum(1 for seat in self._position.seats.values() for _ in seat.roster.others())

    def handle(self, now: float, event: events.Event) -> list[events.Effect]:
        context = self._context
        context.now = now
        if self._wall_offset_s is not None:
            context.chronicle.wall_now = now + self._wall_offset_s
        if now - self._wake_at > PAUSE_PERIODS * context.period_s:
            context.log("paused", warning=True, seconds=round(now - self._wake_at, 3))
            self._position.on_pause()
            self._on_timer()
        self._on_event(event)
        while True:
            while context.loopback:
                received = context.loopback.pop(0)
                self._on_message(received.address, received.message)
            if self._position.seats:
                self._upkeep.tend()
            if not context.loopback:
                break
        self._prober.notice_root()
        wake_at = min(
            self._node.wake_at, self._position.wake_at, self._prober.wake_at, self._errands.wake_at
        )
        if wake_at != self._wake_at:
            self._wake_at = wake_at
            context.effects.append(events.WakeAt(wake_at))
        effects, context.effects = context.effects, []
        return effects

    def _advertise(self) -> None:
        if self._registrar.should_advertise():
            self._errands.start(self._registrar.advertise())

    def _on_event(self, event: events.Event) -> None:
        match event:
            case events.Received():
                context = self._context
                context.heard_at = context.now
                if context.detours.open:
                    context.detours.note_direct(context.now, event.address)
                self._on_message(event.address, event.message)
            case events.TimerFired():
                self._wake_at = math.inf
                self._on_timer()
            case events.Measured():
                self._node.on_measured(event.measurement, self._position.report_up)
                if self._spreader.should_store_again():
                    self._errands.start(self._spreader.store_again())
                self._advertise()
                if event.wall_offset_s is not None:
                    self._wall_offset_s = event.wall_offset_s
                    for errand in self._chronicler.due_errands():
                        self._errands.start(errand)
            case events.Completed():
                self._errands.on_completed(event.id, event.reply)
            case events.Asked(asked_id, request):
                self._errands.start(
                    self._serve(request),
                    lambda reply: self._context.effects.append(events.Answer(asked_id, reply)),
                )
            case events.WorkArrived():
                self._node.on_work_arrived(event.name)
            case events.HoldingsChanged():
                self._registrar.on_changed(event)
                if event.vms is not None:
                    self._advertise()
            case events.SeedsResolved():
                self._context.seeds = event.seeds
                self._prober.start_afresh()
            case events.Started():
                self._context.started_at = self._context.heard_at = self._context.now
                self._wall_offset_s = event.wall_offset_s
                self._node.start()
                self._position.start()
            case events.Stopped():
                self._position.leave()
            case _:
                assert_never(event)

    def _on_timer(self) -> None:
        self._node.on_timer()
        self._position.on_timer()
        self._prober.on_timer()
        self._errands.on_timer()
        if self._context.detours.open:
            self._context.detours.prune(self._context.now)

    def _on_message(self, address: str, message: messages.Message) -> None:
        position = self._position
        match message:
            case messages.Report():
                position.on_report(address, message)
                self._compare_stamps(address, message.stamps)
            case messages.Grant():
                if position.follows(address, message):
                    (position.seats.get(message.depth + 1) or self._node).on_grant(message)
                self._compare_stamps(address, message.stamps)
            case messages.Lineage():
                position.on_lineage(address, message)
            case messages.Join():
                position.on_join(address, message)
            case messages.Welcome():
                position.on_welcome(address, message)
            case messages.Refer():
                position.on_refer(address, message)
            case messages.Refuse():
                if position.search:
                    self._give_up_name(message.owner)
            case messages.Namesake():
                self._on_namesake(message)
            case messages.Introduction():
                self._context.remember([*self._context.posts.above(position.top), *message.peers])
            case messages.Outdated():
                if seat := position.seat_of(message.domain):
                    seat.raise_term(message.term_floor)
            case messages.Ping():
                if message.returning:
                    self._errands.on_pong(message.id)
                else:
                    self._context.send(address, messages.Ping(message.id, returning=True))
            case messages.Relay():
                self._on_relay(address, message)
            case messages.Yield():
                position.on_yield(address, message)
            case messages.Leave():
                position.on_leave(address, message)
            case messages.Probe():
                self._prober.on_probe(address, message)
            case messages.Announce():
                position.on_announce(address, message)
                self._compare_stamps(address, message.stamps)
            case _:
                assert_never(message)

    def _compare_stamps(self, address: str, stamps: tuple[int, ...]) -> None:
        if stamps != self._context.shelf.stamps and self._spreader.should_fetch(address, stamps):
            self._errands.start(self._spreader.fetch(address, stamps))

    def _on_relay(self, address: str, relay: messages.Relay) -> None:
        context = self._context
        if relay.peer == context.address or len(relay.payload) > RELAYED_BYTES_MAX:
            return
        if not relay.passed:
            passed = messages.Relay(address, relay.payload, relay.heard, passed=True)
            context.effects.append(events.Send(relay.peer, passed))
            return
        try:
            message = DATAGRAMS.decode(relay.payload)
        except Malformed:
            return
        if not isinstance(message, messages.Relay):
            context.detours.note_relayed(context.now, address, relay)
            self._on_message(relay.peer, message)

    def _on_namesake(self, namesake: messages.Namesake) -> None:
        context = self._context
        if namesake.rival == context.address or namesake.name != context.card.name:
            return
        if namesake.uptime_s is None:
            uptime_s = context.now - context.started_at
            context.send(
                namesake.rival, messages.Namesake(namesake.name, context.address, uptime_s)
            )
        elif not keeps_name(context, namesake.rival, namesake.uptime_s):
            self._give_up_name(namesake.rival)

    def _give_up_name(self, owner: str) -> None:
        card = self._context.card
        self._position.leave()
        reason = (
            f'the name "{card.name}" belongs to a live member at {owner}, '
            f"so the one at {card.address} can't use it; give it another with --name"
        )
        self._context.effects.append(events.Quit(reason))
