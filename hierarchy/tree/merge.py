"""Finds other trees of the same cluster, so that they merge into one.

A root keeps probing its seeds, its remembered peers and its dead children. A member that stops
being a root goes on probing, ever more rarely, until each of its contacts is known to be in its
tree: no other member may have that address. When two roots meet, the weaker candidate steps down.
Its children then join the winner, which decides between any two managers of one domain.
"""

import heapq
import math

from rackbank.hierarchy.event_log import EventLog
from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.settings import MemberClock
from rackbank.hierarchy.tree.membership import Membership
from rackbank.hierarchy.tree.view import TreeView
from rackbank.hierarchy.wire.messages import Candidacy, Probe

PROBES_PER_ROUND = 4
"""A root sends more, to cover everyone in two rounds: that sets how soon a partition heals."""
DEAD_PROBED_MAX = 32
INTERVAL_PERIODS_MAX = 32
RETRY_STEP_DOWN_PERIODS = 120
"""For this long, a root steps down for the same winner again only if the winner has heard it."""


class MergeProber:
    """Sends and answers the `Probe`s by which two trees discover each other."""

    def __init__(
        self,
        view: TreeView,
        clock: MemberClock,
        outbox: MemberOutbox,
        membership: Membership,
        event_log: EventLog,
    ) -> None:
        self._view, self._clock, self._outbox, self._membership = view, clock, outbox, membership
        self._unconfirmed: list[str] = []
        """The addresses that are not known to be in this tree, in the order of probing."""
        self._event_log = event_log
        self._was_root = self._had_manager = False
        self._last_step_down = "", 0.0
        """The winner to which this member last gave up the root, and when."""
        self._interval_periods = 1
        self.wake_at = math.inf

    def check_role(self) -> None:
        """Restarts the probing if this member has just become a root, or ceased to be one."""
        self._had_manager |= self._membership.uplink is not None
        if (self._membership.top == 0) != self._was_root:
            self._was_root = not self._was_root
            self.restart()

    def restart(self) -> None:
        self._unconfirmed = self._view.contacts()
        self._interval_periods = 1
        self._send_round(len(self._unconfirmed) if self._was_root else 0)

    def on_timer(self) -> None:
        if self._clock.now >= self.wake_at:
            self._send_round(PROBES_PER_ROUND)

    def on_probe(self, sender: str, probe: Probe) -> None:
        own, membership, outbox = self._view.settings.address, self._membership, self._outbox
        root = membership.manager_of(0)
        if probe.root == root:
            if probe.step == "echo" and sender in self._unconfirmed:
                self._unconfirmed.remove(sender)
            elif probe.step == "first" and probe.candidacy is None:
                outbox.send(sender, Probe(root, step="echo"))
        elif probe.root == own or probe.step == "echo":
            return  # The sender hasn't yet heard of a change of root.
        elif membership.top == 0:
            other_root = probe.candidacy if sender == probe.root else None
            if other_root and other_root.beats(membership.candidacy()):
                self._step_down(sender, other_root, probe)
            else:
                if probe.step == "forwarded":  # The two roots may not reach each other directly.
                    outbox.routes.add(probe.root, via=sender)
                pace = self._clock.pace.own
                outbox.send(probe.root, Probe(own, membership.candidacy(), heard=True, pace=pace))
        elif root is not None and probe.step == "first":
            outbox.send(root, Probe(probe.root, step="forwarded"))

    def _step_down(self, winner: str, other_root: Candidacy, probe: Probe) -> None:
        # If this member is a root again soon after stepping down, the winner may not hear it.
        last_winner, stepped_down_at = self._last_step_down
        retry_at = stepped_down_at + RETRY_STEP_DOWN_PERIODS * self._view.settings.period_s
        if probe.heard or winner != last_winner or self._clock.now >= retry_at:
            self._last_step_down = winner, self._clock.now
            self._view.add_peers([winner])
            self._clock.pace.above = probe.pace
            self._record_healing(other_root)
            self._membership.step_down(winner, other_root.term)

    def _record_healing(self, other_root: Candidacy) -> None:
        """Trees also merge when a cluster starts, but then nobody has been cut off."""
        seats, name = self._membership.seats, self._view.settings.name
        children = (c for seat in seats.values() for c in seat.children.by_key.values())
        if self._had_manager or any(child.gone == "dead" for child in children):
            members = seats[0].children.members()
            side = f"{name} and {members - 1:,} more" if members > 1 else name
            text = f"a partition healed: {side} rejoined the tree of {other_root.member.name}"
            self._event_log.record("healed", "/", text)

    def _send_round(self, count: int) -> None:
        candidacy = None
        if self._membership.top == 0:
            candidacy = self._membership.candidacy()
            if self._unconfirmed:
                count = len(self._unconfirmed)
            else:
                self._unconfirmed = self._outsiders()
                count = max(count, len(self._unconfirmed) // 2)
            targets, self._unconfirmed = self._unconfirmed[:count], self._unconfirmed[count:]
        else:
            targets = self._unconfirmed[:count]
            self._unconfirmed = self._unconfirmed[count:] + targets
            self._interval_periods = min(2 * self._interval_periods, INTERVAL_PERIODS_MAX)
        if root := self._membership.manager_of(0):
            for address in targets:
                self._outbox.send(address, Probe(root, candidacy, pace=self._clock.pace.own))
        periods = self._interval_periods * self._clock.pace.slowest
        next_at = self._clock.now + periods * self._view.settings.period_s
        self.wake_at = next_at if candidacy or self._unconfirmed else math.inf

    def _outsiders(self) -> list[str]:
        """The known addresses that aren't reporting to this member."""
        now, seats = self._clock.now, self._membership.seats.values()
        dead = [c for seat in seats for c in seat.children.by_key.values() if c.gone == "dead"]
        latest = heapq.nlargest(DEAD_PROBED_MAX, dead, key=lambda child: child.heard_at)
        known = [*self._view.contacts(), *(child.member.address for child in latest)]
        return [
            address
            for address in self._view.settings.others(known)
            if not any(
                (child := seat.children.by_address.get(address)) and child.state(now) == "alive"
                for seat in seats
            )
        ]
