"""Retries with growing pauses, so that a brief outage of storage fails no task."""

import math
import random
from dataclasses import dataclass, field

from rackbank.common.rpc import Coroutine
from rackbank.scheduling.environment import MemberView, SchedulerClock
from rackbank.scheduling.rpc import Wait
from rackbank.scheduling.staging.inputs import CUT_SHORT, TaskInput, server_of
from rackbank.scheduling.staging.io_requests import IoFailure

OUTAGE_TIMEOUTS = 3
"""An outage is waited out for this many of the policy's `archive_timeout`."""
PAUSE_HEARTBEATS_MAX = 4
CUTS_MAX = 6
"""A server that keeps cutting one file short is up, so waiting longer wouldn't help."""


@dataclass(eq=False)
class Outages:
    """The servers that a node has given up on. More tasks would only wait for them in vain."""

    clock: SchedulerClock
    member: MemberView
    rng: random.Random
    down_until: dict[tuple[int, str], float] = field(default_factory=dict)
    """By uid and server, since each user may reach a server in a way of their own."""

    def expire(self) -> None:
        self.down_until = {key: at for key, at in self.down_until.items() if at > self.clock.now}


class StorageBackoff:
    """The retries of one user's transfer to or from one file."""

    def __init__(self, outages: Outages, uid: int, file: TaskInput) -> None:
        self._outages, self._server = outages, (uid, server_of(file))
        self._failures, self._lost_s, self._tried_at = 0, 0.0, outages.clock.now
        self._cuts = 0

    def on_answer(self) -> None:
        self._outages.down_until.pop(self._server, None)

    def pause(self, failure: IoFailure) -> Coroutine[bool]:
        """Waits until the next try is due. Returns False if there is to be none."""
        self._cuts += failure.text.startswith(CUT_SHORT)
        if failure.is_permanent or failure.is_node_fault or self._cuts == CUTS_MAX:
            return False
        outages, clock = self._outages, self._outages.clock
        timeout_s = outages.member.policy.jobs.archive_timeout
        # A long read that breaks at its end was no long outage.
        self._lost_s += min(clock.now - self._tried_at, timeout_s)
        self._failures, self._tried_at = self._failures + 1, clock.now
        is_down = clock.now < outages.down_until.get(self._server, -math.inf)
        if self._failures > 1 and (is_down or self._lost_s >= OUTAGE_TIMEOUTS * timeout_s):
            outages.down_until[self._server] = clock.now + timeout_s
            return False
        heartbeats = min(self._failures, PAUSE_HEARTBEATS_MAX)
        asked = min(failure.retry_after_s, timeout_s) / clock.heartbeat_s
        yield Wait(asked + heartbeats * outages.rng.uniform(0.5, 1.0))
        return True
