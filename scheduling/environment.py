"""The three things through which the parts of a scheduler meet the outside world.

A part reads the time from the `SchedulerClock`, reads the policy and the tree from the
`MemberView`, and writes to the `SchedulerOutbox`. Each part is handed only the ones that it needs.
Only the `Scheduler` advances the clock and drains the outbox.
"""

from collections.abc import Callable, Collection, Mapping

from rackbank.banking.water_filling import clamp
from rackbank.hierarchy.event_log import EventLog
from rackbank.hierarchy.events import Log
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.wire.messages import MemberInfo
from rackbank.policy.classes import Policy
from rackbank.scheduling.events import SchedulerEffect, SendMessages
from rackbank.scheduling.links import LinkMessage
from rackbank.topology.inventory import Inventory

TIMER_SLACK_S = 1e-6
"""A timer may seem to fire this early, from rounding."""


class SchedulerClock:
    """The time of the event that is being handled, and the unit in which timeouts are counted."""

    def __init__(self, period_s: float) -> None:
        self.heartbeat_s = clamp(2 * period_s, 0.5, 2.0)
        """The interval at which messages are repeated. Most timeouts are a few heartbeats."""
        self.now = 0.0
        """Monotonic seconds, less `paused_s`, so that no peer is blamed for this member's pause."""
        self.paused_s = 0.0
        self.wall_s = 0.0
        """Unix seconds. This clock may step, so it dates records and sets no timer."""

    def after(self, heartbeats: float) -> float:
        """The time that is some heartbeat intervals from now."""
        return self.now + heartbeats * self.heartbeat_s

    def has_passed(self, heartbeats: float, since: float) -> bool:
        """Whether more than some heartbeat intervals have passed since a time."""
        return self.now - since > heartbeats * self.heartbeat_s

    def advance(self, driver_now: float, wall_s: float, tick_at: float) -> bool:
        """Returns whether the member was paused: the tick due at `tick_at` is a heartbeat late."""
        late_s = driver_now - self.paused_s - tick_at
        if was_paused := late_s > self.heartbeat_s:
            self.paused_s += late_s
        self.now, self.wall_s = max(self.now, driver_now - self.paused_s), wall_s
        return was_paused


class MemberView:
    """Read-only access to the member (`hierarchy/`) that a scheduler runs on top of."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self.name, self.address = member.info.name, member.info.address

    @property
    def info(self) -> MemberInfo:
        return self._member.info

    @property
    def policy(self) -> Policy:
        return self._member.documents.policy

    @property
    def drained(self) -> frozenset[str]:
        return self._member.documents.modes.drained

    @property
    def is_drained(self) -> bool:
        return self.name in self._member.documents.modes.drained

    @property
    def inventory(self) -> Inventory:
        return self._member.inventory

    @property
    def event_log(self) -> EventLog:
        return self._member.event_log

    @property
    def root(self) -> str | None:
        """The root's address, as last heard."""
        return self._member.root

    @property
    def root_term(self) -> int:
        """The root's term. Only the root itself may read this."""
        return self._member.seats["/"].term

    def past_use_factors(self, waiting: Collection[str]) -> Mapping[str, float]:
        """What past use multiplies shares by, if these leaves were busy too. For the root only."""
        root = self._member.seats.get("/")
        return root.budget_controller.factors(waiting) if root else {}

    def allowances(self, leaves: Collection[str]) -> Mapping[str, float]:
        """The CPU-seconds left under each `max_over`, at or above these leaves. For the root."""
        root = self._member.seats.get("/")
        return root.budget_controller.past_use(*leaves)[1] if root else {}

    @property
    def cluster_members(self) -> int:
        """The number of live members, if this member is the root; otherwise 0."""
        return self._member.cluster_members

    @property
    def joins_received(self) -> int:
        return self._member.joins_received


class SchedulerOutbox:
    """Collects the messages, effects and deferred calls that the handling of one event produces."""

    def __init__(self, member: MemberView) -> None:
        self._member = member
        self._effects: list[SchedulerEffect] = []
        self._messages: dict[str, list[LinkMessage]] = {}
        self._deferred: dict[Callable[[], None], None] = {}

    def emit(self, effect: SchedulerEffect) -> None:
        self._effects.append(effect)

    def log(self, event: str, *, warning: bool = False, **fields: object) -> None:
        self._effects.append(Log(event, fields, warning))

    def send(self, address: str, message: LinkMessage) -> None:
        self._messages.setdefault(address, []).append(message)

    def send_to_root(self, message: LinkMessage) -> None:
        """Drops the message if no root is known."""
        if root := self._member.root:
            self.send(root, message)

    def defer(self, action: Callable[[], None]) -> None:
        """Calls `action` once after the present event, however often it is deferred meanwhile."""
        self._deferred[action] = None

    def drain(self, receive: Callable[[str, LinkMessage], None]) -> list[SchedulerEffect]:
        """Makes the deferred calls, and returns all effects, with one `SendMessages` for each peer.

        Messages to this member's own address go straight to `receive`, as if from the network.
        """
        own, deferred = self._member.address, self._deferred
        while deferred or own in self._messages:
            for message in self._messages.pop(own, ()):
                receive(own, message)
            while deferred:
                del deferred[action := next(iter(deferred))]
                action()
        effects, self._effects = self._effects, []
        effects += [SendMessages(*each) for each in self._messages.items()]
        self._messages.clear()
        return effects
