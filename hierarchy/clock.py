"""The time, as a member knows it from the events that its driver delivers."""

from dataclasses import dataclass


@dataclass(slots=True)
class MemberClock:
    """The current time, and two moments that timeouts count from. Only `Member` sets these."""

    now: float = 0.0
    """When the current event arrived, in monotonic seconds. No two hosts share this clock."""
    wall_now: float | None = None
    """The same moment in Unix seconds, if the driver has a wall clock. It only dates events."""
    started_at: float = 0.0
    received_at: float = 0.0
    """When a datagram last came from anyone. Until the first, the same as `started_at`."""
