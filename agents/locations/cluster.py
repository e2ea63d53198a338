"""A running cluster's topology, latencies and changes, read through a member on this machine."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rackbank.agents.network.local_client import ask, is_gone
from rackbank.common.errors import Failure
from rackbank.topology.address import split_address
from rackbank.topology.blocks import Block
from rackbank.topology.changes import Move, MoveKind, MoveTracker, Positions
from rackbank.topology.layout import Host, Topology

POLL_S = 0.25
FAILURE_TIMEOUT_S = 60.0
"""A watch fails after this long without answers. An agent's restart or a failover is shorter."""


class ClusterSnapshot:
    """The members and guests of the cluster at one moment, as a `Topology`."""

    def __init__(self, folder: Path, configured: Topology | None) -> None:
        """`configured` adds hosts that aren't members, and aliases of members."""
        status, guest_reply = ask(folder, "GetStatus"), ask(folder, "GetGuests")
        self.status: dict[str, Any] = status
        self.members: dict[str, Any] = {each["name"]: each for each in status["members"]}
        self.is_complete: bool = guest_reply["complete"]
        others = dict(configured.hosts) if configured else {}
        hosts = {}
        for name, member in self.members.items():
            aliases = [split_address(member["address"])[0], member["address"]]
            for known_as in (name, aliases[0]) if configured else ():
                if configured and (listed := others.pop(configured.canonical_name(known_as), None)):
                    aliases += [listed.name, *listed.aliases]
            unique = tuple(each for each in dict.fromkeys(aliases) if each != name)
            hosts[name] = Host(name, member["location"], unique)
        guests = [
            Host(each["name"], hosts[each["host"]].location, tuple(each["aliases"]), each["host"])
            for each in guest_reply["guests"]
            if each["host"] in hosts and each["name"] not in hosts
        ]
        warnings = list(configured.warnings if configured else ())
        if not self.is_complete:
            warnings.append("some members didn't answer, so hosts may be missing")
        everyone = [*others.values(), *hosts.values(), *guests]
        self.topology = Topology(everyone, "the cluster", warnings)

    def gone(self) -> set[str]:
        """The members that are dead or have left."""
        return {name for name, each in self.members.items() if is_gone(each)}


class LatencyMetric:
    """The round-trip time in seconds, as the source measures it. A guest has its host's."""

    more_is_nearer = False

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def measure(self, sources: Sequence[Host], targets: Sequence[Host]) -> list[Sequence[float]]:
        starts, ends = ([host.machine for host in hosts] for hosts in (sources, targets))
        rows = ask(self._folder, "GetLatency", sources=starts, targets=ends)["rows"]
        return [[math.nan if seconds is None else seconds for seconds in row] for row in rows]


def places_in(snapshot: ClusterSnapshot, blocks: Iterable[Block]) -> Positions:
    """Where each live member, guest and block is, for a `MoveTracker` to compare."""
    positions: dict[tuple[MoveKind, str], tuple[str, ...]] = {
        ("member", name): (member["location"], member["address"])
        for name, member in snapshot.members.items()
        if not is_gone(member)
    }
    for host in snapshot.topology.hosts.values():
        if host.guest_of:
            positions["guest", host.name] = host.guest_of, host.location
    for block in blocks:
        if block.nodes:
            name = f"{block.file}:{block.offset}:{block.offset + block.length}"
            nodes = {*positions.get(("block", name), ()), *block.nodes}
            positions["block", name] = tuple(sorted(nodes))
    return positions


@dataclass(eq=False)
class MoveWatcher:
    """An iterator that waits for each `Move`. `poll` serves a loop of your own.

    The root keeps one revision, which changes with any member list or any node's inventory. Reading
    it costs the same in a cluster of any size, so the tree is walked only after a change.
    """

    _get_revision: Callable[[], str | None]
    _read_positions: Callable[[], Positions | None]
    _every_s: float

    def __post_init__(self) -> None:
        self._tracker: MoveTracker | None = None
        self._revision: str | None = None
        self._moves: deque[Move] = deque()
        self._read_at = self._answered_at = time.monotonic()
        self._catch_up()
        while self._tracker is None:
            time.sleep(POLL_S)
            self.poll()

    def __iter__(self) -> "MoveWatcher":
        return self

    def __next__(self) -> Move:
        while not self._moves:
            self._moves = deque(self.poll())
            if not self._moves:
                time.sleep(POLL_S)
        return self._moves.popleft()

    def poll(self) -> list[Move]:
        """The moves since the last call, without waiting for one."""
        moves, self._moves = list(self._moves), deque()
        reason = "a part of the cluster doesn't answer; try again"
        try:
            moves += self._catch_up()
        except Failure as error:
            reason = str(error)
        if time.monotonic() - self._answered_at > FAILURE_TIMEOUT_S and not moves:
            raise Failure(reason)
        return moves

    def _catch_up(self) -> list[Move]:
        revision, now = self._get_revision(), time.monotonic()
        is_unchanged = revision is not None and revision == self._revision
        if is_unchanged and now < self._read_at + self._every_s:
            self._answered_at = now
            return []
        if revision is None or (positions := self._read_positions()) is None:
            return []
        self._revision, self._read_at, self._answered_at = revision, now, now
        self._tracker = self._tracker or MoveTracker(positions)
        return self._tracker.update(positions)
