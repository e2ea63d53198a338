"""Whether the root has heard enough to act. Until then, its picture may lack leases or members."""

from collections.abc import Iterable

from rackbank.scheduling.allocator.pool import Node, Pool
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
)

SETTLING_BEATS = 3
"""The longest that it waits to hear from all the tree's members."""
JOINING_BEATS = 10
"""The longest that a stream of requests to join puts refusals off."""


class Settling:
    def __init__(self, clock: SchedulerClock, member: MemberView, pool: Pool) -> None:
        self._clock, self._member, self._pool = clock, member, pool
        self._began_at = self._complete_at = clock.now
        self._is_settled = False
        self._joins_heard, self._joined_at, self._quiet_at = 0, clock.now, clock.now

    def tick(self) -> None:
        if self._has_heard_all():
            self._complete_at = self._clock.now
        if self._is_quiet():
            self._quiet_at = self._clock.now

    def may_refuse(self) -> bool:
        """A newcomer may be just what is asked for, and is counted only a round after it joins."""
        waited_s = self._clock.now - self._quiet_at
        is_quiet = self._is_quiet() or waited_s > JOINING_BEATS * self._clock.heartbeat_s
        return is_quiet and self.is_complete()

    def is_complete(self) -> bool:
        """Whether no member is still to be heard from, or none is worth waiting for."""
        waited_s = self._clock.now - self._complete_at
        return self._has_heard_all() or waited_s > SETTLING_BEATS * self._clock.heartbeat_s

    def is_settled(self) -> bool:
        """Once it is, it stays so, whoever joins later."""
        if self._is_settled:
            return True
        # A new root's own count of members starts low, and is right after a round of reports.
        is_counted = self._clock.now - self._began_at >= self._clock.heartbeat_s
        is_cold_start = self._member.root_term <= 1
        self._is_settled = (is_counted or is_cold_start) and self.is_complete()
        return self._is_settled

    def nodes_to_wait_for(self) -> Iterable[Node]:
        """For their lists of jobs and VMs. Only a new root waits."""
        is_new = self._clock.now - self._began_at < 2 * SETTLING_BEATS * self._clock.heartbeat_s
        return self._pool.nodes.values() if is_new else ()

    def _is_quiet(self) -> bool:
        clock = self._clock
        if self._member.joins_received != self._joins_heard:
            self._joins_heard, self._joined_at = self._member.joins_received, clock.now
        return clock.now - self._joined_at >= clock.heartbeat_s

    def _has_heard_all(self) -> bool:
        return 0 < self._member.cluster_members <= len(self._pool.nodes)
