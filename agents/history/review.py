"""A review: the anti-entropy pass that finds missing copies of nodes' hours, and makes them.

A running node sends its own hours to its replica (`replication.py`). A review does the rest: it
moves that replica to another rack and off members that are leaving, keeps two copies of the hours
of nodes that are gone, and records which nodes those were, so that lost hours show as gaps. The
root reviews now and then, and `drain` and `members forget` have a member do it at once. Reviews may
overlap, since copying a row twice changes nothing.
"""

import json
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import trio

from rackbank.agents.history import queries
from rackbank.agents.history.hours import HOURS_KEPT, REPLICATED_NODES_MAX
from rackbank.agents.history.replication import CallPeer
from rackbank.agents.logs import log
from rackbank.common.aliases import Json
from rackbank.hierarchy.rpc import CALL_TIMEOUT_S
from rackbank.hierarchy.wire.requests import GONE, NodeQuery, NodeReply

COPIES_OF_GONE = 2
RETIRED_LIST_COPIES = 16
CALLS_AT_ONCE = 8
TRIES_PER_VOLUME = 8


class _Copy(NamedTuple):
    """One member's rows of one volume. `revisions` is their sum."""

    rows: int
    revisions: int
    first: int
    last: int
    is_own: bool


@dataclass(eq=False)
class HoursReview:
    """One pass over all members' copies. `_gone` names the members that aren't expected back."""

    _call: CallPeer
    _members: dict[str, Json]
    """By name, as `status` lists them."""
    _gone: Collection[str]

    def __post_init__(self) -> None:
        self._listings: dict[str, Json] = {}
        """The replies to `ListVolumes`, by member. Members of release 0.5 don't answer."""
        self._copies: defaultdict[tuple[str, str], dict[str, _Copy]] = defaultdict(dict)
        """By node and volume, and then by member."""
        self._staying: dict[str, int] = {}
        """The members that have answered and aren't drained, with how many rows each stores."""
        self._uncopied: set[str] = set()
        """The nodes whose hours should have been copied, and weren't."""
        self._limiter = trio.CapacityLimiter(CALLS_AT_ONCE)
        self._now = int(time.time())
        self._since = self._now - HOURS_KEPT * 3600

    async def run(self, forgotten: Collection[str] = ()) -> Json:
        """Returns which of `forgotten` have hours stored, which have none, and what failed."""
        members = self._members
        alive = [name for name, each in members.items() if each["state"] not in GONE]
        async with trio.open_nursery() as nursery:
            for name in alive:
                nursery.start_soon(self._list_volumes, name)
        async with trio.open_nursery() as nursery:
            self._store_retired_nodes(nursery, forgotten)
            for (node, volume), copies in self._copies.items():
                nursery.start_soon(self._repair_volume, node, volume, copies)
        async with trio.open_nursery() as nursery:
            self._place_replicas(nursery)
        stored = {node for node, _ in self._copies}
        nodes = (n for n in forgotten if n in members and not members[n]["manager_only"])
        lost = [name for name in nodes if name not in stored]
        unasked = [name for name in alive if name not in self._listings]
        found = {"stored": sorted(stored.intersection(forgotten)), "lost": lost, "unasked": unasked}
        return found | {"uncopied": sorted(self._uncopied)}

    async def _ask(self, name: str, query: queries.HistoryQuery) -> Json | None:
        async with self._limiter:
            request = NodeQuery(**queries.encode_query(query))
            reply = await self._call(self._members[name]["address"], request, CALL_TIMEOUT_S)
        return json.loads(reply.json) if isinstance(reply, NodeReply) else None

    async def _list_volumes(self, name: str) -> None:
        if found := await self._ask(name, queries.ListVolumes(self._since)):
            self._listings[name] = found
            for node, volume, *facts in found["volumes"]:
                self._copies[node, volume][name] = _Copy(*facts)
            if not self._members[name]["drained"]:
                self._staying[name] = sum(each[2] for each in found["volumes"])

    def _place_replicas(self, nursery: trio.Nursery) -> None:
        """Gives each running node a replica that stays, in another rack if one has room."""
        members, listings = self._members, self._listings
        named = {each["address"]: n for n, each in members.items() if each["state"] not in GONE}
        replicas = {n: named.get(h["replica"]) for n, h in sorted(listings.items()) if h["is_node"]}
        load = Counter(replicas.values())
        with_room: defaultdict[str, list[str]] = defaultdict(list)
        for name in sorted(each for each in self._staying if load[each] < REPLICATED_NODES_MAX):
            with_room[members[name]["location"]].append(name)
        for node, replica in replicas.items():
            rack, current = members[node]["location"], members.get(replica or "")
            copies = self._copies.get((node, listings[node]["volume"]), {})
            has_copy = replica in copies or replica not in listings
            is_kept = current is not None and not current["drained"] and has_copy
            if is_kept and current and current["location"] != rack:
                continue
            racks = [each for each, names in with_room.items() if names and each != rack]
            roomiest = max(racks, key=lambda each: len(with_room[each]), default=rack)
            able = [name for name in with_room[roomiest] if name != node]
            if is_kept and not racks:
                continue
            peers = sorted(able, key=load.__getitem__)[:1]
            for name in peers:
                load[name] += 1
                if load[name] >= REPLICATED_NODES_MAX:
                    with_room[roomiest].remove(name)
            move = queries.MoveReplica([members[name]["address"] for name in peers])
            nursery.start_soon(self._ask, node, move)

    async def _repair_volume(self, node: str, volume: str, copies: dict[str, _Copy]) -> None:
        owner = next((name for name, copy in copies.items() if copy.is_own), None)
        listed = self._members.get(node)
        if owner:
            is_current = self._listings[owner]["volume"] == volume
            lacks_rows = any(copy.rows > copies[owner].rows for copy in copies.values())
            targets = [owner] if lacks_rows and not is_current else []
            await self._drop_spares(owner, volume, copies)
        elif node in self._listings and self._listings[node]["is_node"]:
            targets = [node]  # It has lost its file.
        elif listed and listed["state"] not in GONE and node not in self._listings:
            targets = []
        else:
            is_expected = listed and listed["state"] in GONE and node not in self._gone
            await self._spread(node, volume, copies, 1 if is_expected else COPIES_OF_GONE)
            return
        for target in targets:
            await self._copy(node, volume, copies, target)

    async def _spread(self, node: str, volume: str, copies: dict[str, _Copy], count: int) -> None:
        """Completes the copies on members that stay, and if they are too few, makes more.

        Those go to other racks if possible. A member that fails, as with a full disk, is skipped.
        """
        members, rows = self._members, self._staying
        tried = [name for name in copies if name in rows]
        stored_on = [name for name in tried if await self._copy(node, volume, copies, name)]
        for _ in range(TRIES_PER_VOLUME):
            if len(stored_on) >= count or not (others := rows.keys() - tried):
                break
            racks = {members[name]["location"] for name in stored_on}
            best = min(others, key=lambda n: (members[n]["location"] in racks, rows[n], n))
            rows[best] += max(copy.rows for copy in copies.values())
            tried.append(best)
            if await self._copy(node, volume, copies, best):
                stored_on.append(best)
        if len(stored_on) < min(count, len(rows)):
            self._uncopied.add(node)

    async def _copy(self, node: str, volume: str, copies: dict[str, _Copy], target: str) -> bool:
        """Gives a member the rows of each copy that differs from its own. False if that fails."""
        for content, source in {copy[:2]: name for name, copy in copies.items()}.items():
            if target in copies and copies[target][:2] == content:
                continue
            address = self._members[source]["address"]
            page: Json | None = {"next": 0}
            while page and "next" in page:
                fetch = queries.FetchHours(node, volume, address, page["next"])
                page = await self._ask(target, fetch)
            if not page:
                return False
            log.info("hours_copied_again", node=node, to=target)
        return True

    async def _drop_spares(self, owner: str, volume: str, copies: dict[str, _Copy]) -> None:
        """Drops the copies that were made while a node was away, once its replica has as much."""
        address = self._listings[owner]["replica"]
        replica = next((n for n in copies if self._members[n]["address"] == address), None)
        if replica is None or replica not in self._staying:
            return
        kept = copies[replica]
        for name, copy in copies.items():
            is_covered = copy.rows <= kept.rows and copy.revisions <= kept.revisions
            if is_covered and name != replica and not copy.is_own:
                await self._ask(name, queries.DropHours(volume))

    def _store_retired_nodes(self, nursery: trio.Nursery, forgotten: Collection[str]) -> None:
        """Spreads the list of nodes that are gone, each with the span in which it may have run."""
        retired: dict[str, list[int]] = {}
        for each in self._listings.values():
            queries.widen_spans(retired, each["retired"])
        stored: dict[str, list[int]] = {}
        for (node, _), copies in self._copies.items():
            for copy in copies.values():
                queries.widen_spans(stored, {node: [copy.first, copy.last]})
        listed = (name for name in self._gone if not self._members[name]["manager_only"])
        for node in {*listed, *(stored.keys() - self._members.keys())}:
            first, last = stored.get(node, (0, 0))
            end = self._now if node in self._members else min(self._now, last + 3600)
            if node in forgotten or node not in retired or retired[node][1] < last:
                queries.widen_spans(retired, {node: [first, end]})
        retired = queries.latest_spans(retired, self._since)
        targets = sorted(self._staying, key=lambda n: zlib.crc32(n.encode()))[:RETIRED_LIST_COPIES]
        for name, each in self._listings.items():
            gone = [n for n in each["wards"] if n in self._gone or n not in self._members]
            if gone or (name in targets and retired != each["retired"]):
                nursery.start_soon(
                    self._ask, name, queries.StoreRetiredNodes(retired, gone, self._since)
                )
