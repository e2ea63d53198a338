"""The cluster events that one member knows of, as `rackbank events` shows them."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from rackbank.hierarchy.settings import MemberClock
from rackbank.hierarchy.wire.requests import EVENT_CHARS_MAX, ClusterEvent, NoticeDetails

EVENTS_MAX = 2000
"""How many membership events are kept. As many of the operator's changes are kept beside them, so
that a restart of every node can't push the operator's changes out."""
OPERATOR_KINDS = ("policy", "mode", "keys")
MEMORY_KINDS, MEMORY_EVENTS_MAX = ("killed", "over_memory"), 500
"""Users can cause any number of these, so they have their own limit."""
NOTICE_KINDS = ("notice", "undelivered")
EVENTS_PER_SUBJECT = 20
"""A full log first drops the events beyond this many of one subject, such as a flapping node."""
_KEPT_APART = OPERATOR_KINDS, MEMORY_KINDS, NOTICE_KINDS
_CHANGE_TEXTS = {"dead": "stopped answering", "left": "left", "back": "answers again"}


class EventLog:
    """A bounded log, without duplicates, of the events that a member saw or was sent."""

    def __init__(self, name: str, clock: MemberClock, stored: Iterable[ClusterEvent] = ()) -> None:
        self._name, self._clock = name, clock
        self.added = 0
        """How many events were ever added, which is the next event's sequence number."""
        self.entries: dict[ClusterEvent, int] = {}
        """Each event, with its sequence number."""
        self._revisions: dict[ClusterEvent, int] = {}
        self.add(stored)

    @property
    def is_recording(self) -> bool:
        return self._clock.wall_now is not None

    def record(
        self,
        kind: str,
        subject: str,
        text: str,
        notice: NoticeDetails | None = None,
        *,
        after: float | None = None,
    ) -> None:
        """Adds an event that this member has just seen. Without a wall clock, adds nothing.

        The event is dated later than `after`, whatever the clock says.
        """
        if self._clock.wall_now is not None:
            time = round(max(0.0 if after is None else after + 0.001, self._clock.wall_now), 3)
            text = text[:EVENT_CHARS_MAX]
            self.add([ClusterEvent(time, kind, subject, self._name, text, notice)])

    def record_child(self, child: str, change: str) -> None:
        """Records that a child, which is a member or a domain, is dead, has left or is back."""
        if not child.startswith("/"):
            self.record(change, child, f"{child} {_CHANGE_TEXTS[change]}")
        elif change != "left":  # Only the domain's manager left, and the takeover event says so.
            self.record(change, child, f"all of {child} {_CHANGE_TEXTS[change]}")

    def add(self, events: Iterable[ClusterEvent]) -> None:
        """A later revision of an event replaces the earlier, and is passed on as a new event is."""
        for event in events:
            if event.notice and event.notice.revision > self._revisions.get(event, 0):
                self._revisions[event] = event.notice.revision
                self.entries.pop(event, None)
            if event not in self.entries:
                self.entries[event] = self.added
                self.added += 1
        if len(self.entries) > EVENTS_MAX:
            self._trim()

    def _trim(self) -> None:
        groups = defaultdict(list)
        for event in by_time(self.entries):
            groups[next((g for g in _KEPT_APART if event.kind in g), ())].append(event)
        # A new root must still find the beginning of each episode that hasn't ended.
        latest = {e.episode_key: e for e in groups[NOTICE_KINDS] if e.notice}
        kept = {e for e in latest.values() if e.notice and e.notice.state == "began"}
        for kinds, group in groups.items():
            limit = MEMORY_EVENTS_MAX if kinds == MEMORY_KINDS else EVENTS_MAX
            for event in _in_eviction_order(group)[:-limit] if len(group) > limit else ():
                if event not in kept:
                    del self.entries[event]
                    self._revisions.pop(event, None)

    def since(self, sequence: int) -> list[ClusterEvent]:
        """The events from this sequence number on, the oldest first."""
        return by_time(event for event, number in self.entries.items() if number >= sequence)


def _in_eviction_order(oldest_first: list[ClusterEvent]) -> list[ClusterEvent]:
    later = Counter(event.subject for event in oldest_first)
    repeats, others = list[ClusterEvent](), list[ClusterEvent]()
    for event in oldest_first:
        later[event.subject] -= 1
        (repeats if later[event.subject] >= EVENTS_PER_SUBJECT else others).append(event)
    return repeats + others


def by_time(events: Iterable[ClusterEvent]) -> list[ClusterEvent]:
    return sorted(events, key=lambda event: event.time)
