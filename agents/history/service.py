"""The agent's history service: decides when to save and replicate, and answers queries.

Disk work runs in one thread at a time, and no disk fault reaches the agent's event loop.
"""

import contextlib
import json
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

import trio

from rackbank.agents.cgroups.enforcer import Enforcer
from rackbank.agents.history import queries
from rackbank.agents.history.billing import PolicyShares
from rackbank.agents.history.database import DatabaseUnavailable
from rackbank.agents.history.decay import decayed_usage
from rackbank.agents.history.hours import REPLICATED_NODES_MAX, HourReplicaStore, valid_rows
from rackbank.agents.history.minutes import MinuteStore
from rackbank.agents.history.recorder import HourWriter, UsageBatch, UsageRecorder
from rackbank.agents.history.records import USAGE
from rackbank.agents.history.replication import END_OF_TIME, CallPeer, HourReplicator, Outcome
from rackbank.agents.logs import log
from rackbank.banking.measure import Measurement
from rackbank.banking.weights import Controls
from rackbank.common.aliases import Json
from rackbank.common.codec import Codec, Malformed
from rackbank.common.errors import Failure
from rackbank.common.rpc import ErrorReply, HandlerTable
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.rpc import CALL_TIMEOUT_S
from rackbank.hierarchy.wire.messages import MemberInfo
from rackbank.hierarchy.wire.requests import GONE, NodeQuery, NodeReply

FIRST_SAVE_S = 1.0
BUSY_SAVE_S = 15.0
"""The most that a power cut loses. A shorter time costs more writes, here and on the replica."""
IDLE_SAVE_S = 60.0
"""The interval between saves while classes have used under `BUSY_CPU_S` since the last save."""
BUSY_CPU_S = 1.0
CLOSING_S = 3.0
LAST_COPY_S = 1.0
REVIEW_CHECK_S, REVIEW_S, REVIEW_S_PER_MEMBER = 3.0, 300.0, 0.1
"""The root reviews the copies of hours soon after the members change, and else every `REVIEW_S`.
In a large cluster it pauses between reviews, for `REVIEW_S_PER_MEMBER`."""
GONE_AFTER_S = 300.0
"""A node that is down for this long has its hours copied again, though nobody has forgotten it."""
_Ask = Callable[[str], Awaitable[Json]]
_QUERIES: Codec[queries.HistoryQuery] = Codec(queries.HistoryQuery)
_BAD_DATA_ERRORS = (Malformed, ValueError, KeyError, TypeError, OverflowError, RecursionError)
"""What bad JSON from a peer or a user can raise, or file damage that no check detects."""
_DISK_AND_DATA_ERRORS = (DatabaseUnavailable, *_BAD_DATA_ERRORS)


class HistoryService:
    """One member's history: its recorder, its three files, and its replication."""

    def __init__(
        self, folder: Path, info: MemberInfo, member: Member, enforcer: Enforcer | None
    ) -> None:
        """A manager-only member has no enforcer, and only keeps replicas for other nodes."""
        self._name, self._member, self._enforcer = info.name, member, enforcer
        self._minutes, self._replicas = MinuteStore(folder), HourReplicaStore(folder)
        self._recorder = (
            UsageRecorder(info, enforcer, member.documents.policy) if enforcer else None
        )
        self._writer = HourWriter(folder, info, self._recorder.first) if self._recorder else None
        self._due, self._saved = trio.Event(), trio.Event()
        self._batches: deque[UsageBatch] = deque()
        self._disk = trio.CapacityLimiter(1)
        """A thread holds this limiter until it ends, even if its caller has been cancelled."""
        self._controls: Controls | None = None
        self._fault: str | None = None
        self._replicator: HourReplicator | None = None
        self._replicating = trio.Lock()
        self._down_since: dict[str, float] = {}
        self._peer_handlers = HandlerTable[Awaitable[Json]](
            queries.PeerQuery,
            {
                queries.FetchHours: self._fetch_hours,
                queries.MoveReplica: self._move_replica,
                queries.ReviewHours: lambda query: self._review(query.forgotten),
            },
        )
        self._handlers = HandlerTable[Json](
            queries.DiskQuery,
            {
                queries.ListVolumes: self._list_volumes,
                queries.StoreRetiredNodes: self._store_retired_nodes,
                queries.GetSeries: lambda query: self._minutes.series(query.since, query.until),
                queries.GetMinute: lambda query: self._minutes.at(query.at),
                queries.GetHours: self._get_hours,
                queries.GetDecayedUsage: self._get_decayed_usage,
                queries.StoreHours: self._store_hours,
                queries.DropHours: self._drop_hours,
            },
        )

    def record(self, measurement: Measurement, controls: Controls | None) -> None:
        """Records one period, and wakes the saving task when a save is due."""
        self._controls = controls
        if not (recorder := self._recorder):
            return
        member = self._member
        mode = "released" if measurement.released else member.documents.modes.of(self._name)
        policy = member.documents.policy
        shares = PolicyShares(policy, member.cluster_capacity, member.granted_shares)
        recorder.record(measurement, controls, mode, shares)
        is_busy = sum(each[USAGE] for each in recorder.interval.used.classes.values()) >= BUSY_CPU_S
        wait_s = BUSY_SAVE_S if is_busy else IDLE_SAVE_S
        if recorder.unsaved_s >= (FIRST_SAVE_S if recorder.interval.serial == 1 else wait_s):
            self._due.set()

    async def save_forever(self) -> None:
        while True:
            await self._due.wait()
            await self._save()
            self._due = trio.Event()

    def connect(self, call: CallPeer, peers: Callable[[], Sequence[str]], ask: _Ask) -> None:
        """Gives the service its ways to reach other members, before it answers any query."""
        self._call, self._peers, self._status = call, peers, partial(ask, "GetStatus")
        if self._writer:
            self._replicator = HourReplicator(self._name, self._writer.hours, call, self._on_disk)

    async def replicate_forever(self) -> None:
        while True:
            await self._saved.wait()
            self._saved = trio.Event()
            try:
                await self._replicate()
            except _DISK_AND_DATA_ERRORS as error:
                log.warning("copying_hours_failed", reason=str(error))

    async def review_forever(self) -> None:
        """Reviews the cluster's copies of hours, whenever this member is the root."""
        reviewed, reviewed_at = None, -math.inf
        while True:
            await trio.sleep(REVIEW_CHECK_S)
            root, drained = self._member.seats.get("/"), self._member.documents.modes.drained
            if root is None or (count := root.children.members()) < 2:
                continue
            state = root.children.digest(), drained
            if state != reviewed or time.monotonic() - reviewed_at >= REVIEW_S:
                reviewed, reviewed_at = state, time.monotonic()
                try:
                    await self._review()
                except Failure as error:
                    log.warning("copying_hours_failed", reason=str(error))
                await trio.sleep(count * REVIEW_S_PER_MEMBER)

    async def close(self) -> None:
        """Saves a last time. Call this before finished work's cgroups and counters are removed."""
        if self._enforcer:
            with contextlib.suppress(Failure):
                self.record(self._enforcer.measure(), self._controls)
            with trio.move_on_after(CLOSING_S):
                await self._save()
        if self._replicator and self._writer and self._writer.volume:
            with trio.move_on_after(LAST_COPY_S), contextlib.suppress(*_DISK_AND_DATA_ERRORS):
                await self._replicator.flush(self._writer.volume, self._peers())

    async def answer(self, request: NodeQuery) -> NodeReply | ErrorReply:
        """Answers a history query. A read first saves, so that it includes the latest usage."""
        try:
            query = _QUERIES.validate(request.topic, json.loads(request.text))
            if isinstance(query, queries.PeerQuery):
                return NodeReply(json.dumps(await self._peer_handlers.call(query)))
            is_for_one_node = isinstance(query, queries.GetHours) and query.node is not None
            is_read = isinstance(query, queries.HistoryRead | queries.GetDecayedUsage)
            if is_read and not is_for_one_node:
                await self._save()
            return await self._on_disk(lambda: NodeReply(json.dumps(self._handlers.call(query))))
        except (DatabaseUnavailable, Failure) as error:
            return ErrorReply(str(error))
        except _BAD_DATA_ERRORS:
            return ErrorReply("it couldn't read the question")

    async def _replicate(self, preferred: Sequence[str] = ()) -> None:
        if self._replicator and self._writer and self._writer.volume:
            async with self._replicating:
                await self._replicator.sync(self._writer.volume, self._peers(), preferred)

    async def _move_replica(self, query: queries.MoveReplica) -> Json:
        await self._save()
        if self._replicator:
            self._replicator.forget_progress()
        await self._replicate(query.peers)
        return {"moved": True}

    async def _fetch_hours(self, query: queries.FetchHours) -> Json:
        wanted = queries.GetHours(node=query.node, since=query.since, until=END_OF_TIME)
        request = NodeQuery(**queries.encode_query(wanted))
        reply = await self._call(query.source, request, CALL_TIMEOUT_S)
        if not isinstance(reply, NodeReply):
            raise Failure("the source doesn't answer")
        page = json.loads(reply.json)
        hours = self._writer.hours if self._writer and query.node == self._name else self._replicas

        def store() -> None:
            rows = [row for row in valid_rows(page["rows"]) if row.volume == query.volume]
            with hours.database.transaction() as sql:
                hours.put(sql, rows)

        await self._on_disk(store)
        if hours is not self._replicas:
            self._saved.set()
        return {"next": page["next"]} if "next" in page else {"done": True}

    async def _review(self, forgotten: Sequence[str] = ()) -> Json:
        from rackbank.agents.history.review import HoursReview  # Few members ever need it.

        members, now = {m["name"]: m for m in (await self._status())["members"]}, time.monotonic()
        down = (name for name, each in members.items() if each["state"] in GONE)
        self._down_since = {name: self._down_since.get(name, now) for name in down}
        gone = {
            name
            for name, since in self._down_since.items()
            if name in forgotten or members[name]["drained"] or now - since >= GONE_AFTER_S
        }
        try:
            return await HoursReview(self._call, members, gone).run(forgotten)
        except (ExceptionGroup, *_BAD_DATA_ERRORS) as error:
            raise Failure(f"a member's answer about its hours can't be read: {error!r}") from None

    async def _save(self) -> None:
        """Saves the recorded usage. A batch stays queued until written, in case of cancellation."""
        recorder = self._recorder
        if recorder and recorder.unsaved_s and len(self._batches) < 2:
            self._batches.append(recorder.take())
        if self._batches:
            await self._on_disk(self._write_batches)
            self._saved.set()

    async def _on_disk(self, function: Callable[[], Outcome]) -> Outcome:
        return await trio.to_thread.run_sync(function, limiter=self._disk, abandon_on_cancel=True)

    def _write_batches(self) -> None:
        while self._writer and self._batches:
            batch, self._fault = self._batches[0], None
            for write in (
                partial(self._writer.write, batch.interval, batch.classify),
                partial(self._minutes.add, batch.minutes),
            ):
                try:
                    write()
                except _DISK_AND_DATA_ERRORS as error:
                    self._fault = self._fault or str(error)
                    log.warning("storing_failed", kind="history", reason=str(error))
            self._batches.popleft()

    def _get_decayed_usage(self, query: queries.GetDecayedUsage) -> Json:
        if not (self._writer and query.half_life > 0):
            return {"used": {}}
        return {"used": decayed_usage(self._writer.hours, query.half_life, time.time())}

    def _store_hours(self, query: queries.StoreHours) -> Json:
        rows = [*valid_rows(query.rows)]
        serial = self._replicas.store(query.node, query.volume, rows, query.after, query.last)
        if serial is None:
            raise Failure(f"it keeps copies for {REPLICATED_NODES_MAX} nodes already")
        return {"serial": serial}

    def _list_volumes(self, query: queries.ListVolumes) -> Json:
        own, copies = self._writer.hours if self._writer else None, self._replicas
        volumes = [[*each, False] for each in copies.volumes(query.since)]
        volumes += [[*each, True] for each in own.volumes(query.since)] if own else []
        return {
            "volumes": volumes,
            "is_node": own is not None,
            "volume": own and own.metadata("counters").get("volume"),
            "replica": own and next(iter(own.metadata("copying").get("keepers", ())), None),
            "wards": list(copies.metadata("wards")),
            "retired": copies.metadata("retired"),
        }

    def _store_retired_nodes(self, query: queries.StoreRetiredNodes) -> Json:
        self._replicas.store_retired_nodes(query)
        return {"noted": True}

    def _drop_hours(self, query: queries.DropHours) -> Json:
        self._replicas.drop(query.volume)
        return {"dropped": True}

    def _get_hours(self, query: queries.GetHours) -> Json:
        """A page of own and replicated rows. If one file can't be read, it has the other's."""
        rows, end, faults = [], query.until, [self._fault] if self._fault else []
        for hours in (self._writer.hours, self._replicas) if self._writer else (self._replicas,):
            try:
                found, end = hours.between(query.since, end, query.node)
                rows += found
            except DatabaseUnavailable as error:
                faults.append(str(error))
        page: Json = {"rows": [row.to_json() for row in rows if row.time < end], "faults": faults}
        with contextlib.suppress(DatabaseUnavailable):
            spans = self._replicas.metadata("retired").items() if query.node is None else ()
            if retired := {n: s for n, s in spans if s[0] < end and s[1] > query.since}:
                page["retired"] = retired
        return page | {"next": end} if end < query.until else page
