"""What every part of a member may read: the member's fixed settings, and its clock."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from rackbank.hierarchy.wire.messages import MemberInfo
from rackbank.topology.location import domains

TIMEOUT_FACTOR_MAX = 4
QUERY_TIMEOUT_S_MIN = 0.25
"""However short the period, a busy manager may take this long to accept a call and answer it."""


@dataclass(frozen=True, slots=True)
class Timing:
    """The cluster's reporting intervals. Every timeout in the tree is a multiple of these."""

    period_s: float = 0.5
    """Shorter follows load and notices failures sooner, and costs more CPU and traffic."""
    manager_rounds: int = 1
    """Managers report up once in this many periods."""

    def link_period_s(self, from_manager: bool) -> float:
        """The time between the reports of a manager, or of a node."""
        return self.period_s * self.manager_rounds if from_manager else self.period_s


@dataclass(frozen=True, slots=True)
class MemberSettings:
    """A member's name, address and place in the network, and the cluster's timing."""

    name: str
    address: str
    cpus: float
    domains: tuple[str, ...]
    """The domains that contain the member, indexed by depth: `/` first, and its rack last."""
    period_s: float
    timing: Timing

    @classmethod
    def of(cls, member: MemberInfo, timing: Timing) -> Self:
        path = domains(member.location)
        return cls(member.name, member.address, member.cpus, path, timing.period_s, timing)

    @property
    def rack_depth(self) -> int:
        """The depth of the member's own location, whose manager gets the node's reports."""
        return len(self.domains) - 1

    @property
    def query_timeout_s(self) -> float:
        """How long a query waits for a manager before it turns to the successors."""
        return max(self.period_s / 2, QUERY_TIMEOUT_S_MIN)

    def others(self, addresses: Iterable[str]) -> list[str]:
        """The addresses in order, without repeats and without this member's own."""
        return [address for address in dict.fromkeys(addresses) if address != self.address]


@dataclass(slots=True)
class Pace:
    """How many periods pass between a child's reports. `tree/pacing.py` says when that isn't 1."""

    own: int = 1
    """For this member's children."""
    set_at: float = -math.inf
    bits_per_s: int | None = None
    """The rate of this member's link, when it was last found slow. None if it only lost reports."""
    for_joiners: int = 1
    """For the members that ask this one for a manager."""
    above: int = 1
    """For this member, as last heard from its manager or on the way to one."""
    timeout_factor: int = 1
    """The factor on this member's timeouts that its manager has asked for, whatever the pace."""

    @property
    def slowest(self) -> int:
        return max(self.own, self.above, self.timeout_factor)

    @property
    def children_timeout_factor(self) -> int:
        """The `timeout_factor` for this member's children.

        Under a slowed manager, a copy of that manager's member list can fill this member's link.
        """
        return min(self.above, TIMEOUT_FACTOR_MAX)


@dataclass(slots=True)
class MemberClock:
    """The current time, two moments that timeouts count from, and the pace that stretches them."""

    now: float = 0.0
    """When the current event arrived, in monotonic seconds. No two hosts share this clock."""
    wall_now: float | None = None
    """The same moment in Unix seconds, if the driver has a wall clock. It only dates events."""
    started_at: float = 0.0
    received_at: float = 0.0
    """When a datagram last came from anyone. Until the first, the same as `started_at`."""
    pace: Pace = field(default_factory=Pace)
