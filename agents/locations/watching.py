"""Tells a subscriber what moves.

The root keeps one revision, which changes with any roll or any node's holdings. Asking for it costs
the same at any size of cluster, so the tree is walked only after something has happened.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable

from rackbank.agents.local.client import is_gone
from rackbank.agents.locations.live import Snapshot
from rackbank.topology.blocks.index import Block
from rackbank.topology.changes import Kind, Move, Places, Tracker
from rackbank.topology.text.inputs import Failure

ASK_S = 0.25
PATIENCE_S = 60.0
"""A watch outlasts a restart of the local agent or a takeover, but not this much failure."""


def places_in(snapshot: Snapshot, blocks: Iterable[Block]) -> Places:
    places: dict[tuple[Kind, str], tuple[str, ...]] = {
        ("member", name): (member["location"], member["address"])
        for name, member in snapshot.members.items()
        if not is_gone(member)
    }
    for host in snapshot.topology.hosts.values():
        if host.guest_of:
            places["guest", host.name] = host.guest_of, host.location
    for block in blocks:
        key: tuple[Kind, str] = (
            "block",
            f"{block.file}:{block.offset}:{block.offset + block.length}",
        )
        if block.nodes:
            places[key] = tuple(sorted({*places.get(key, ()), *block.nodes}))
    return places


class Watch:
    """Iterate over it to wait for each `Move`, or `poll` it from a loop of your own."""

    def __init__(
        self, revision: Callable[[], str | None], look: Callable[[], Places | None], every_s: float
    ) -> None:
        self._ask_revision, self._look, self._every_s = revision, look, every_s
        self._tracker: Tracker | None = None
        self._revision: str | None = None
        self._moves: deque[Move] = deque()
        self._looked_at = time.monotonic()
        self._answered_at = self._looked_at
        self._catch_up()
        while self._tracker is None:
            time.sleep(ASK_S)
            self.poll()

    def __iter__(self) -> "Watch":
        return self

    def __next__(self) -> Move:
        while not self._moves:
            self._moves = deque(self.poll())
            if not self._moves:
                time.sleep(ASK_S)
        return self._moves.popleft()

    def poll(self) -> list[Move]:
        """What has moved since the last call. It waits for no move."""
        moves, self._moves = list(self._moves), deque()
        reason = "a part of the cluster doesn't answer; try again"
        try:
            moves += self._catch_up()
        except Failure as error:
            reason = str(error)
        if time.monotonic() - self._answered_at > PATIENCE_S and not moves:
            raise Failure(reason)
        return moves

    def _catch_up(self) -> list[Move]:
        revision, now = self._ask_revision(), time.monotonic()
        if (
            revision is not None
            and revision == self._revision
            and now < self._looked_at + self._every_s
        ):
            self._answered_at = now
            return []
        if revision is None or (places := self._look()) is None:
            return []
        self._revision, self._looked_at, self._answered_at = revision, now, now
        self._tracker = self._tracker or Tracker(places)
        return self._tracker.moves_to(places)
