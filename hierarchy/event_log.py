"""The cluster events that one member knows of, as `rackbank events` shows them."""

from collections import defaultdict
from collections.abc import Iterable

from rackbank.hierarchy.settings import MemberClock
from rackbank.hierarchy.wire.requests import EVENT_CHARS_MAX, ClusterEvent

EVENTS_MAX = 2000
"""How many membership events are kept. As many of the operator's changes are kept beside them, so
that a restart of every node can't push the operator's changes out."""
OPERATOR_KINDS = ("policy", "mode", "keys")
MEMORY_KINDS, MEMORY_EVENTS_MAX = ("killed", "over_memory"), 500
"""Users cause these, so they are kept apart too."""
_CHANGE_TEXTS = {"dead": "stopped answering", "left": "left", "back": "answers again"}


class EventLog:
    """A bounded log, without duplicates, of the events that a member saw or was sent."""

    def __init__(self, name: str, clock: MemberClock, stored: Iterable[ClusterEvent] = ()) -> None:
        self._name, self._clock = name, clock
        self.added = 0
        """How many events were ever added, which is the next event's sequence number."""
        self.entries: dict[ClusterEvent, int] = {}
        """Each event, with its sequence number."""
        self.add(stored)

    @property
    def is_recording(self) -> bool:
        return self._clock.wall_now is not None

    def record(self, kind: str, subject: str, text: str) -> None:
        """Adds an event that this member has just seen. Without a wall clock, adds nothing."""
        if self._clock.wall_now is not None:
            time = round(max(0.0, self._clock.wall_now), 3)
            self.add([ClusterEvent(time, kind, subject, self._name, text[:EVENT_CHARS_MAX])])

    def record_child(self, child: str, change: str) -> None:
        """Records that a child, which is a member or a domain, is dead, has left or is back."""
        if not child.startswith("/"):
            self.record(change, child, f"{child} {_CHANGE_TEXTS[change]}")
        elif change != "left":  # Only the domain's manager left, and the takeover event says so.
            self.record(change, child, f"all of {child} {_CHANGE_TEXTS[change]}")

    def add(self, events: Iterable[ClusterEvent]) -> None:
        for event in events:
            if event not in self.entries:
                self.entries[event] = self.added
                self.added += 1
        if len(self.entries) > EVENTS_MAX:
            groups = defaultdict(list)
            for event in self.entries:
                groups[event.kind in OPERATOR_KINDS, event.kind in MEMORY_KINDS].append(event)
            for (_, is_memory), group in groups.items():
                most = MEMORY_EVENTS_MAX if is_memory else EVENTS_MAX
                for event in by_time(group)[:-most] if len(group) > most else ():
                    del self.entries[event]

    def since(self, sequence: int) -> list[ClusterEvent]:
        """The events from this sequence number on, the oldest first."""
        return by_time(event for event, number in self.entries.items() if number >= sequence)


def by_time(events: Iterable[ClusterEvent]) -> list[ClusterEvent]:
    return sorted(events, key=lambda event: event.time)
