"""Keeps a copy of a node's hours on one other member, and gets them back after a loss.

The keeper is one of the peers that the member already knows, so nobody needs the whole list. It
stays the same for as long as it answers. It says how much it has, and is sent the rest.
"""

import json
import time
import zlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from rackbank.agents.daemon.logs import log
from rackbank.agents.history import topics
from rackbank.agents.history.database import read_note, write_note
from rackbank.agents.history.hours import Hours, Row, sound_rows
from rackbank.common.aliases import Json
from rackbank.hierarchy.errands import PATIENT_S
from rackbank.hierarchy.wire.requests import Findings, Inquire, PeerReply

SHUNNED_S = 60.0
"""How long a peer that was silent, or refused, is left alone; unless it is the keeper."""
RECLAIMING_S = 3600.0
"""How long a new volume goes on asking peers for earlier ones, if none has any."""
FORMER_KEEPERS_MAX = 8
_END_OF_TIME = 2**40

Outcome = TypeVar("Outcome")
Caller = Callable[[str, Inquire, float], Awaitable[PeerReply | None]]


class OnDisk(Protocol):
    def __call__(self, chore: Callable[[], Outcome], /) -> Awaitable[Outcome]:
        """Does it in a thread."""


class Copier:
    def __init__(self, node: str, hours: Hours, call: Caller, on_disk: OnDisk) -> None:
        self._node, self._hours, self._call, self._on_disk = node, hours, call, on_disk
        self._shunned: dict[str, float] = {}
        self._volume = ""

    async def take_turn(self, volume: str, peers: Sequence[str]) -> None:
        if volume != self._volume:
            await self._open(volume)
        now = time.monotonic()
        self._shunned = {
            peer: at
            for peer, at in self._shunned.items()
            if now - at < SHUNNED_S and peer not in self._keepers[:1]
        }
        # Each node has its own order, which spreads the copies.
        peers = sorted(peers, key=lambda peer: zlib.crc32(f"{peer} {self._node}".encode()))
        before = self._keepers, self._is_reclaiming
        if self._is_reclaiming:
            await self._reclaim(peers)
        for peer in dict.fromkeys([*self._keepers[:1], *peers]):
            if await self._copy_to(peer):
                await self._settle_on(peer)
                break
        if (self._keepers, self._is_reclaiming) != before:
            await self._on_disk(self._remember)

    async def _open(self, volume: str) -> None:
        def recall() -> Json:
            with self._hours.database.transaction() as sql:
                return read_note(sql, "copying")

        remembered = await self._on_disk(recall)
        self._keepers: list[str] = remembered.get("keepers", [])
        """The present one, then any that have yet to be told to drop their copy."""
        self._is_reclaiming: bool = remembered.get("reclaiming", True)
        self._asked: set[str] = set()
        self._copied_to: dict[str, int] = {}
        self._volume, self._opened_at = volume, time.monotonic()

    def _remember(self) -> None:
        with self._hours.database.transaction() as sql:
            write_note(
                sql, "copying", {"keepers": self._keepers, "reclaiming": self._is_reclaiming}
            )

    async def _reclaim(self, peers: Sequence[str]) -> None:
        """Every peer is asked, as one may have only an old part."""
        for peer in peers:
            since = 0
            while peer not in self._asked:
                query = topics.GetHours(node=self._node, since=since, until=_END_OF_TIME)
                if not (page := await self._ask(peer, query)):
                    break
                await self._take_back(peer, page["rows"])
                if "next" not in page:
                    self._asked.add(peer)
                since = page.get("next", 0)
        self._is_reclaiming = time.monotonic() - self._opened_at < RECLAIMING_S

    async def _take_back(self, peer: str, sent: list[list[Any]]) -> None:
        def store() -> int:
            rows = [row for row in sound_rows(sent) if row.volume != self._volume]
            with self._hours.database.transaction() as sql:
                self._hours.put(sql, rows)
            return len(rows)

        if sent and (count := await self._on_disk(store)):
            log.info("hours_handed_back", by=peer, hours=count)

    async def _copy_to(self, peer: str) -> bool:
        """Whether it now has a whole copy."""
        # At first it is told nothing new, and says how much it has.
        after = self._copied_to.pop(peer, _END_OF_TIME)
        while peer not in self._shunned:
            rows, last = await self._on_disk(partial(self._hours.changed_after, after))
            if not rows and last == after:
                self._copied_to = {peer: after}
                return True
            query = topics.StoreHours(
                self._node, self._volume, after, last, [*map(Row.to_json, rows)]
            )
            if reply := await self._ask(peer, query):
                # It has more than there is, if this file was restored from a backup.
                after = reply["serial"] if reply["serial"] <= last else 0
        return False

    async def _settle_on(self, keeper: str) -> None:
        if [keeper] != self._keepers[:1]:
            log.info("hours_copied", to=keeper)
        former = [
            peer
            for peer in self._keepers[:FORMER_KEEPERS_MAX]
            if peer != keeper and not await self._ask(peer, topics.DropHours(self._volume))
        ]
        self._keepers = [keeper, *former]

    async def _ask(self, peer: str, query: topics.HistoryQuery) -> Json | None:
        if peer in self._shunned:
            return None
        reply = await self._call(peer, Inquire(**topics.encode_query(query)), PATIENT_S)
        if not isinstance(reply, Findings):
            self._shunned[peer] = time.monotonic()
            return None
        answer: Json = json.loads(reply.json)
        return answer
