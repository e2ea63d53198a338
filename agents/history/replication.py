"""Replicates a node's hourly usage to one other member, and restores it after a disk is lost.

The replica is one of the peers that the node already knows, so nobody needs the full member list.
The node keeps the same replica for as long as that peer answers. The replica says how much it has,
and is sent the rest. A review (`review.py`) may name a better replica.
"""

import json
import time
import zlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from rackbank.agents.history import queries
from rackbank.agents.history.database import read_metadata, write_metadata
from rackbank.agents.history.hours import HourRow, HourStore, valid_rows
from rackbank.agents.logs import log
from rackbank.common.aliases import Json
from rackbank.hierarchy.rpc import CALL_TIMEOUT_S
from rackbank.hierarchy.wire.requests import NodeQuery, NodeReply, PeerReply

BACKOFF_S = 60.0
"""How long a peer that was silent or refused is left alone, unless it is the current replica."""
RESTORE_WINDOW_S = 3600.0
"""How long a new volume keeps asking peers for the node's earlier volumes."""
FORMER_REPLICAS_MAX = 8
END_OF_TIME = 2**40

Outcome = TypeVar("Outcome")
CallPeer = Callable[[str, NodeQuery, float], Awaitable[PeerReply | None]]
"""Sends a query to an address, with a timeout in seconds. None means that no reply came."""


class RunInThread(Protocol):
    """Runs a blocking function in the history's disk thread."""

    def __call__(self, function: Callable[[], Outcome], /) -> Awaitable[Outcome]: ...


class HourReplicator:
    """The sending side of one node's replication."""

    def __init__(self, node: str, hours: HourStore, call: CallPeer, on_disk: RunInThread) -> None:
        self._node, self._hours, self._call, self._on_disk = node, hours, call, on_disk
        self._failed_at: dict[str, float] = {}
        self._copied_to: dict[str, int] = {}
        self._volume = ""

    async def sync(self, volume: str, peers: Sequence[str], preferred: Sequence[str] = ()) -> None:
        """Restores earlier volumes if this one is new, and brings one replica up to date."""
        if volume != self._volume:
            await self._open(volume)
        now = time.monotonic()
        self._failed_at = {
            peer: at
            for peer, at in self._failed_at.items()
            if now - at < BACKOFF_S and peer not in (*self._replicas[:1], *preferred)
        }
        # Each node has its own order, which spreads the copies.
        peers = sorted(peers, key=lambda peer: zlib.crc32(f"{peer} {self._node}".encode()))
        before = self._replicas, self._is_restoring
        if self._is_restoring:
            await self._restore(peers)
        for peer in dict.fromkeys([*preferred, *self._replicas[:1], *peers]):
            if await self._copy_to(peer):
                await self._switch_to(peer)
                break
        if (self._replicas, self._is_restoring) != before:
            await self._on_disk(self._save_state)

    def forget_progress(self) -> None:
        """Has the next sync ask the replica how much it has, as it may have lost its file."""
        self._copied_to = {}

    async def flush(self, volume: str, peers: Sequence[str]) -> None:
        """Brings the replica up to date, and looks for one only if there has never been any."""
        if volume != self._volume:
            await self._open(volume)
        if self._replicas:
            await self._copy_to(self._replicas[0])
        else:
            await self.sync(volume, peers)

    async def _open(self, volume: str) -> None:
        def load_state() -> Json:
            with self._hours.database.transaction() as sql:
                return read_metadata(sql, "copying")

        state = await self._on_disk(load_state)
        self._replicas: list[str] = state.get("keepers", [])
        """The current replica's address, then former ones that have yet to drop their copy."""
        self._is_restoring: bool = state.get("reclaiming", True)
        self._asked: set[str] = set()
        self._copied_to = {}
        self._volume, self._opened_at = volume, time.monotonic()

    def _save_state(self) -> None:
        state = {"keepers": self._replicas, "reclaiming": self._is_restoring}
        with self._hours.database.transaction() as sql:
            write_metadata(sql, "copying", state)

    async def _restore(self, peers: Sequence[str]) -> None:
        """Asks every peer for this node's hours, because one peer may have only an old part."""
        for peer in peers:
            since = 0
            while peer not in self._asked:
                query = queries.GetHours(node=self._node, since=since, until=END_OF_TIME)
                if not (page := await self._ask(peer, query)):
                    break
                await self._store_restored(peer, page["rows"])
                if "next" not in page:
                    self._asked.add(peer)
                since = page.get("next", 0)
        self._is_restoring = time.monotonic() - self._opened_at < RESTORE_WINDOW_S

    async def _store_restored(self, peer: str, sent: list[list[Any]]) -> None:
        def store() -> int:
            rows = [row for row in valid_rows(sent) if row.volume != self._volume]
            with self._hours.database.transaction() as sql:
                self._hours.put(sql, rows)
            return len(rows)

        if sent and (count := await self._on_disk(store)):
            log.info("hours_handed_back", by=peer, hours=count)

    async def _copy_to(self, peer: str) -> bool:
        """Sends a peer the rows that it lacks. True if its replica is then complete."""
        # The first request carries no rows, and the reply says how much the peer has.
        after = self._copied_to.pop(peer, END_OF_TIME)
        while peer not in self._failed_at:
            rows, last = await self._on_disk(partial(self._hours.changed_after, after))
            if not rows and last == after:
                self._copied_to = {peer: after}
                return True
            sent = [*map(HourRow.to_json, rows)]
            query = queries.StoreHours(self._node, self._volume, after, last, sent)
            if reply := await self._ask(peer, query):
                # The peer is ahead of this file if the file was restored from a backup.
                after = reply["serial"] if reply["serial"] <= last else 0
        return False

    async def _switch_to(self, replica: str) -> None:
        """Makes a peer the replica, and asks the former replicas to drop their copies."""
        if [replica] != self._replicas[:1]:
            log.info("hours_copied", to=replica)
        former = [
            peer
            for peer in self._replicas[:FORMER_REPLICAS_MAX]
            if peer != replica and not await self._ask(peer, queries.DropHours(self._volume))
        ]
        self._replicas = [replica, *former]

    async def _ask(self, peer: str, query: queries.HistoryQuery) -> Json | None:
        if peer in self._failed_at:
            return None
        reply = await self._call(peer, NodeQuery(**queries.encode_query(query)), CALL_TIMEOUT_S)
        if not isinstance(reply, NodeReply):
            self._failed_at[peer] = time.monotonic()
            return None
        answer: Json = json.loads(reply.json)
        return answer
