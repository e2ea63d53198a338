"""Finds other trees of the same cluster, so that they become one.

A root keeps probing its seeds, the peers that it remembers and its dead children. A member that
stops being a root goes on probing, ever more rarely, until each of its contacts is known to be in
its tree: it may be the only one with that address. When two roots meet, the lesser claim yields;
their racks then meet at the winner, which judges between any two managers of one domain.
"""

import heapq
import math

from rackbank.hierarchy.context import Context
from rackbank.hierarchy.tree.position import Position
from rackbank.hierarchy.wire.messages import Probe

PROBES_PER_TURN = 4
"""Or for a root, all in two turns, as that sets how soon a partition is mended."""
DEAD_PROBED_MAX = 32
SLOWEST_TURN_PERIODS = 32
WARY_PERIODS = 120
"""For this long, a root yields again to the same winner only if that has heard its probe."""


class Prober:
    __slots__ = (
        "_context",
        "_position",
        "_turn_periods",
        "_unconfirmed",
        "_was_root",
        "_yielded",
        "wake_at",
    )

    def __init__(self, context: Context, position: Position) -> None:
        self._context = context
        self._position = position
        self._unconfirmed: list[str] = []
        self._was_root = False
        self._yielded = "", 0.0
        """To whom this member last yielded the root, and when."""
        self._turn_periods = 1
        self.wake_at = math.inf

    def notice_root(self) -> None:
        """Starts afresh if this member has just become a root, or ceased to be one."""
        if (self._position.top == 0) != self._was_root:
            self._was_root = not self._was_root
            self.start_afresh()

    def start_afresh(self) -> None:
        self._unconfirmed = self._context.contacts()
        self._turn_periods = 1
        self._take_turn(len(self._unconfirmed) if self._was_root else 0)

    def on_timer(self) -> None:
        if self._context.now >= self.wake_at:
            self._take_turn(PROBES_PER_TURN)

    def on_probe(self, address: str, probe: Probe) -> None:
        context, position = self._context, self._position
        root = position.manager_of(0)
        if probe.root == root:
            if probe.step == "echo" and address in self._unconfirmed:
                self._unconfirmed.remove(address)
            elif probe.step == "first" and probe.claim is None:
                context.send(address, Probe(root, step="echo"))
        elif probe.root == context.address or probe.step == "echo":
            return  # The sender hasn't yet heard of a change of root.
        elif position.top == 0:
            rival = probe.claim if address == probe.root else None
            if rival and rival.beats(position.claim()):
                self._yield_to(address, rival.term, heard=probe.heard)
            else:
                if probe.step == "forwarded":  # The two roots may not reach each other.
                    context.detours.take(context.now, probe.root, address)
                context.send(probe.root, Probe(context.address, position.claim(), heard=True))
        elif root is not None and probe.step == "first":
            context.send(root, Probe(probe.root, step="forwarded"))

    def _yield_to(self, winner: str, term: int, *, heard: bool) -> None:
        """Being a root again so soon after yielding to it, this member may be one it can't hear."""
        context = self._context
        last_winner, yielded_at = self._yielded
        in_vain = (
            winner == last_winner and context.now < yielded_at + WARY_PERIODS * context.period_s
        )
        if heard or not in_vain:
            self._yielded = winner, context.now
            context.remember([winner])
            self._position.yield_to(winner, term)

    def _take_turn(self, count: int) -> None:
        context, position = self._context, self._position
        claim = None
        if position.top == 0:
            claim = position.claim()
            if self._unconfirmed:
                count = len(self._unconfirmed)
            else:
                self._unconfirmed = self._strangers()
                count = max(count, len(self._unconfirmed) // 2)
            targets, self._unconfirmed = self._unconfirmed[:count], self._unconfirmed[count:]
        else:
            targets = self._unconfirmed[:count]
            self._unconfirmed = self._unconfirmed[count:] + targets
            self._turn_periods = min(2 * self._turn_periods, SLOWEST_TURN_PERIODS)
        if root := position.manager_of(0):
            for address in targets:
                context.send(address, Probe(root, claim))
        more = claim or self._unconfirmed
        self.wake_at = context.now + self._turn_periods * context.period_s if more else math.inf

    def _strangers(self) -> list[str]:
        """Those that it knows of, and that aren't reporting to this member anyway."""
        context, seats = self._context, self._position.seats.values()
        now = context.now
        dead = [c for seat in seats for c in seat.roster.children.values() if c.gone == "dead"]
        latest = heapq.nlargest(DEAD_PROBED_MAX, dead, key=lambda child: child.heard_at)
        return [
            address
            for address in context.others([*context.contacts(), *(c.card.address for c in latest)])
            if not any(
                (child := seat.roster.by_address.get(address)) and child.state(now) == "alive"
                for seat in seats
            )
        ]
