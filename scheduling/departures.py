"""The root's view of which members are leaving for good, and of who can take over their records.

Who is forgotten is kept in the cluster's events, so that a new root knows it too.
"""

import math
import random
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from rackbank.scheduling.allocator.pool import NodePool
from rackbank.scheduling.environment import MemberView, SchedulerClock

REPLICA_TIMEOUT_HEARTBEATS = 300
"""A member that is silent for this long is replaced, though nobody has drained or forgotten it."""
REVIEW_HEARTBEATS = 30
BACKOFF_HEARTBEATS_MAX = 3600
_SAMPLE = 32
_EVENT_TEXTS = {"forgotten": "was forgotten", "returned": "is back, though it was forgotten"}


@dataclass(slots=True)
class Backoff:
    """Spaces out the attempts to repair one record."""

    tries: int = 0
    due_at: float = -math.inf

    def take_turn(self, clock: SchedulerClock) -> bool:
        if clock.now < self.due_at:
            return False
        self.due_at = clock.after(min(2 ** min(self.tries / 2, 16), BACKOFF_HEARTBEATS_MAX))
        self.tries += 1
        return True


class Departures:
    """Decides which replicas to replace, and by whom. Safety never depends on its being right."""

    def __init__(self, clock: SchedulerClock, member: MemberView, pool: NodePool) -> None:
        self._clock, self._member, self.pool = clock, member, pool
        self._began_at = self._reviewed_at = clock.now
        self._forgotten_at: dict[str, float] = {}
        self._stopped: set[str] = set()
        self._events_read, self._logged_at = 0, dict[str, float]()
        self._staying: list[str] = []
        self._drained = member.drained
        self.changes = self.reviews = 0
        """These rise when members come or go, and when all records should be looked at again."""

    def tick(self) -> None:
        nodes, drained = self.pool.nodes, self._member.drained
        self._read_events()
        for name in [n for n in self._forgotten_at if n in nodes and not self.is_forgotten(n)]:
            del self._forgotten_at[name]
            self._stopped.discard(name)
            self._record("returned", name)
        staying = [name for name in nodes if name not in drained and self.is_up(name)]
        has_changed = (staying, drained) != (self._staying, self._drained)
        self._staying, self._drained = staying, drained
        self.changes += has_changed
        if has_changed or self._clock.has_passed(REVIEW_HEARTBEATS, self._reviewed_at):
            self._reviewed_at, self.reviews = self._clock.now, self.reviews + 1

    def forget(self, names: Iterable[str], stopped: Collection[str]) -> None:
        self.tick()
        for name in names:
            if name not in self._forgotten_at:
                self._record("forgotten", name)
            if name not in self._forgotten_at or (name in stopped and name not in self._stopped):
                self.changes, self.reviews = self.changes + 1, self.reviews + 1
            self._forgotten_at[name] = self._clock.now
            self._stopped.update([name] if name in stopped else [])
        self.tick()

    def is_stopped(self, name: str) -> bool:
        """Whether a forgotten member surely isn't running. That may change, so it isn't stored."""
        return name in self._stopped and self.is_forgotten(name)

    def is_forgotten(self, name: str) -> bool:
        """Whether the operator has forgotten a member, and it hasn't been heard from since."""
        node, at = self.pool.nodes.get(name), self._forgotten_at.get(name)
        return at is not None and (node is None or node.last_heartbeat_at <= at)

    def is_up(self, name: str) -> bool:
        node = self.pool.nodes.get(name)
        return node is not None and not node.is_silent and not self.is_forgotten(name)

    def is_staying(self, name: str) -> bool:
        return self.is_up(name) and name not in self._drained

    def is_gone(self, name: str) -> bool:
        """Whether a member is down, and is forgotten, drained or long silent."""
        if self.is_up(name):
            return False
        node = self.pool.nodes.get(name)
        heard_at = node.last_heartbeat_at if node else self._began_at
        is_late = self._clock.has_passed(REPLICA_TIMEOUT_HEARTBEATS, heard_at)
        return is_late or name in self._drained or self.is_forgotten(name)

    def address(self, name: str) -> str:
        return self.pool.nodes[name].address

    def leaving(self, replicas: Collection[str], needed: int) -> list[str]:
        """The replicas to replace, those that are down first.

        A drain is often for a reboot, so it moves a record only if too few replicas would stay.
        """
        others = [name for name in replicas if not self.is_staying(name)]
        if len(replicas) - len(others) < needed and not self._drained.isdisjoint(others):
            return sorted(others, key=self.is_up)
        return [name for name in others if self.is_gone(name)]

    def choose(
        self, seed: str, kept: Iterable[str], avoid: Collection[str], count: int
    ) -> list[str]:
        """Members to store a record beside `kept`, in other racks if possible.

        One seed gives one choice, so that a repeated order goes to the same members.
        """
        nodes, staying = self.pool.nodes, self._staying
        sample = random.Random(seed).sample(staying, min(len(staying), _SAMPLE))
        # Release 0.5 can't take a job from another replica.
        able = [
            nodes[name]
            for name in sample
            if name not in avoid and self.is_up(name)
            if not nodes[name].is_release_0_5
        ]
        taken, chosen = {nodes[name].location for name in kept if name in nodes}, []
        for _ in range(min(count, len(able))):
            able.remove(best := min(able, key=lambda node: node.location in taken))
            taken.add(best.location)
            chosen.append(best.name)
        return chosen

    def _record(self, kind: str, name: str) -> None:
        text = f"{name} {_EVENT_TEXTS[kind]}"
        self._member.event_log.record(kind, name, text, after=self._logged_at.get(name))
        self._read_events()

    def _read_events(self) -> None:
        log, read = self._member.event_log, self._events_read
        if log.added == read:
            return
        self._events_read = log.added
        for event in (each for each in log.since(read) if each.kind in _EVENT_TEXTS):
            if event.time > self._logged_at.get(name := event.subject, -math.inf):
                self._logged_at[name] = event.time
                if event.kind == "returned":
                    self._forgotten_at.pop(name, None)
                    self._stopped.discard(name)
                elif (node := self.pool.nodes.get(name)) and node.is_silent:
                    self._forgotten_at.setdefault(name, node.last_heartbeat_at)
                else:
                    self._forgotten_at.setdefault(name, -math.inf)
