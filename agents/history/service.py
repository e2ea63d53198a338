"""The agent's history service: decides when to save and replicate, and answers queries.

Disk work runs in one thread at a time, and no disk fault reaches the agent's event loop.
"""

import contextlib
import json
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import trio

from rackbank.agents.daemon.logs import log
from rackbank.agents.history import topics
from rackbank.agents.history.books import Books
from rackbank.agents.history.copying import Caller, Copier, Outcome
from rackbank.agents.history.database import Unusable
from rackbank.agents.history.hours import WARDS_MAX, Copies, sound_rows
from rackbank.agents.history.minutes import Minutes
from rackbank.agents.history.recorder import Batch, Recorder
from rackbank.agents.work import Enforcer
from rackbank.banking.node.measuring import Measurement
from rackbank.banking.node.rule import Controls
from rackbank.common.aliases import Json
from rackbank.common.codec import Codec, Malformed
from rackbank.common.rpc import HandlerTable
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.wire.messages import Card
from rackbank.hierarchy.wire.requests import Findings, Inquire, Problem
from rackbank.topology.text.inputs import Failure

FIRST_SAVE_S = 1.0
BUSY_SAVE_S = 15.0
"""The most that a power cut loses. A shorter time costs more writes, here and on the replica."""
IDLE_SAVE_S = 60.0
"""The interval between saves while classes have used under `BUSY_CPU_S` since the last save."""
BUSY_CPU_S = 1.0
CLOSING_S = 3.0
_QUERIES: Codec[topics.HistoryQuery] = Codec(topics.HistoryQuery)
_BAD_DATA_ERRORS = (Malformed, ValueError, KeyError, TypeError, OverflowError, RecursionError)
"""What bad JSON from a peer or a user can raise, or file damage that no check detects."""


class History:
    """One member's history: its recorder, its three files, and its replication."""

    def __init__(self, folder: Path, card: Card, member: Member, enforcer: Enforcer | None) -> None:
        """A manager-only member has no enforcer, and only keeps replicas for other nodes."""
        self._name, self._member, self._enforcer = card.name, member, enforcer
        self._minutes, self._replicas = Minutes(folder), Copies(folder)
        self._recorder = Recorder(card, enforcer) if enforcer else None
        self._writer = Books(folder, card, self._recorder.first) if self._recorder else None
        self._due, self._saved = trio.Event(), trio.Event()
        self._batches: deque[Batch] = deque()
        self._disk = trio.CapacityLimiter(1)
        """A thread holds this limiter until it ends, even if its caller has been cancelled."""
        self._controls: Controls | None = None
        self._fault: str | None = None
        self._handlers = HandlerTable[Json](
            topics.HistoryQuery,
            {
                topics.GetSeries: lambda query: self._minutes.series(query.since, query.until),
                topics.GetMinute: lambda query: self._minutes.at(query.at),
                topics.GetHours: self._get_hours,
                topics.StoreHours: self._store_hours,
                topics.DropHours: self._drop_hours,
            },
        )

    def note(self, measurement: Measurement, controls: Controls | None) -> None:
        """Records one period, and wakes the saving task when a save is due."""
        self._controls = controls
        if not (recorder := self._recorder):
            return
        mode = "released" if measurement.released else self._member.shelf.modes.of(self._name)
        recorder.note(measurement, controls, mode)
        is_busy = sum(recorder.stretch.used_s.values()) >= BUSY_CPU_S
        wait_s = BUSY_SAVE_S if is_busy else IDLE_SAVE_S
        if recorder.unsaved_s >= (FIRST_SAVE_S if recorder.stretch.serial == 1 else wait_s):
            self._due.set()

    async def keep_saved(self) -> None:
        while True:
            await self._due.wait()
            await self._save()
            self._due = trio.Event()

    async def keep_copied(self, call: Caller, peers: Callable[[], Sequence[str]]) -> None:
        if not (writer := self._writer):
            return
        replicator = Copier(self._name, writer.hours, call, self._on_disk)
        while True:
            await self._saved.wait()
            self._saved = trio.Event()
            try:
                if writer.volume:
                    await replicator.take_turn(writer.volume, peers())
            except (Unusable, *_BAD_DATA_ERRORS) as error:
                log.warning("copying_hours_failed", reason=str(error))

    async def close(self) -> None:
        """Saves a last time. Call this before finished work's cgroups and counters are removed."""
        if self._enforcer:
            with contextlib.suppress(Failure):
                self.note(self._enforcer.measure(), self._controls)
            with trio.move_on_after(CLOSING_S):
                await self._save()

    async def answer(self, request: Inquire) -> Findings | Problem:
        """Answers a history query. A read first saves, so that it includes the latest usage."""
        try:
            query = _QUERIES.validate(request.topic, json.loads(request.text))
            is_for_one_node = isinstance(query, topics.GetHours) and query.node is not None
            if isinstance(query, topics.HistoryRead) and not is_for_one_node:
                await self._save()
            return await self._on_disk(lambda: Findings(json.dumps(self._handlers.call(query))))
        except (Unusable, Failure) as error:
            return Problem(str(error))
        except _BAD_DATA_ERRORS:
            return Problem("it couldn't read the question")

    async def _save(self) -> None:
        """The caller may be cancelled, so a batch stays queued until it has been written."""
        recorder, member = self._recorder, self._member
        if recorder and recorder.unsaved_s and len(self._batches) < 2:
            self._batches.append(recorder.take(member.shelf.policy, member.cluster_capacity))
        if self._batches:
            await self._on_disk(self._write_batches)
            self._saved.set()

    async def _on_disk(self, function: Callable[[], Outcome]) -> Outcome:
        return await trio.to_thread.run_sync(function, limiter=self._disk, abandon_on_cancel=True)

    def _write_batches(self) -> None:
        while self._batches:
            self._write(self._batches[0])
            self._batches.popleft()

    def _write(self, batch: Batch) -> None:
        assert self._writer
        self._fault = None
        for write in (
            partial(self._writer.enter, batch.stretch, batch.classify),
            partial(self._minutes.add, batch.finished_minutes()),
        ):
            try:
                write()
            except (Unusable, *_BAD_DATA_ERRORS) as error:
                self._fault = self._fault or str(error)
                log.warning("storing_failed", kind="history", reason=str(error))

    def _store_hours(self, query: topics.StoreHours) -> Json:
        rows = [*sound_rows(query.rows)]
        serial = self._replicas.keep(query.node, query.volume, rows, query.after, query.last)
        if serial is None:
            raise Failure(f"it keeps copies for {WARDS_MAX} nodes already")
        return {"serial": serial}

    def _drop_hours(self, query: topics.DropHours) -> Json:
        self._replicas.drop(query.volume)
        return {"dropped": True}

    def _get_hours(self, query: topics.GetHours) -> Json:
        """If one of the two files can't be read, the other's rows are still returned."""
        rows, end, faults = [], query.until, [self._fault] if self._fault else []
        for hours in (self._writer.hours, self._replicas) if self._writer else (self._replicas,):
            try:
                found, end = hours.between(query.since, end, query.node)
                rows += found
            except Unusable as error:
                faults.append(str(error))
        page = {"rows": [row.to_json() for row in rows if row.time < end], "faults": faults}
        return page | {"next": end} if end < query.until else page
