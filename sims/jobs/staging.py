"""Does one simulated agent's chores. It ends with that agent, and its transfers fall silent."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import assert_never

from rackbank.scheduling.prices import Usage, contended
from rackbank.scheduling.staging import chores
from rackbank.scheduling.staging.cache import Copy
from rackbank.scheduling.staging.chores import Fault
from rackbank.sims.cluster.clock import Clock
from rackbank.sims.cluster.flows import Flow, Pipe
from rackbank.sims.cluster.world import Host
from rackbank.sims.jobs.storage import Cached, File, Storage

Done = Callable[[object], None]

CHORE_S = 0.001
_WATCH_S = 0.25
_SILENT = Fault("it sent nothing for too long")


@dataclass(slots=True, eq=False)
class _End:
    """Of a transfer."""

    driver: "StagingDriver"
    chore: chores.Transfer
    done: Done
    pace: float
    flow: Flow | None = None
    other: "_End | None" = None
    is_archives: bool = False
    silent_s: float = 0.0

    @property
    def is_over(self) -> bool:
        return self.driver._ends.get(self.chore.token) is not self


class StagingDriver:
    def __init__(
        self, clock: Clock, storage: Storage, host: Host, drivers: dict[str, "StagingDriver"]
    ) -> None:
        """`drivers` has those that run, by address."""
        self._clock, self._storage, self._host, self._drivers = clock, storage, host, drivers
        self._local = storage.by_host[host.name]
        self._ends: dict[str, _End] = {}
        self._counted: dict[Pipe, tuple[float, float]] = {}
        drivers[host.address] = self

    def close(self) -> None:
        self._drivers.pop(self._host.address, None)
        for end in self._ends.values():
            if end.flow:
                self._storage.flows.cancel(end.flow)
        self._ends = {}

    def usage(self, elapsed_s: float) -> Usage:
        local, parts = self._local, []
        for pipe in (local.disk, local.inward, local.outward):
            moved, paced = self._counted.get(pipe, (pipe.moved, pipe.moved_paced))
            self._counted[pipe] = pipe.moved, pipe.moved_paced
            moved, paced = pipe.moved - moved, pipe.moved_paced - paced
            parts.append(contended(moved / pipe.rate / elapsed_s, moved, paced))
        return Usage(disk=parts[0], network=max(parts[1:]))

    def do(self, chore: chores.Chore, done: Done) -> None:
        if isinstance(chore, chores.Transfer):
            end = self._ends[chore.token] = _End(self, chore, done, chore.pace)
            self._clock.after(_WATCH_S, self._watch, end)
            if isinstance(chore, chores.Fetch):
                self._fetch(end, chore)
            elif isinstance(chore, chores.WriteBack):
                self._write_back(end, chore)
        elif isinstance(chore, chores.Inspect):
            is_remote = chore.source not in self._local.files
            wait_s = max(CHORE_S, is_remote and self._storage.stalls_until - self._clock.now)
            look = partial(self._inspect, chore) if wait_s < chore.patience_s else lambda: _SILENT
            self._clock.after(min(wait_s, chore.patience_s), lambda: done(look()))
        else:
            self._clock.after(CHORE_S, done, self._do_at_once(chore))

    def _do_at_once(
        self, chore: chores.HandOut | chores.TakeBack | chores.Remove | chores.SetPace
    ) -> object:
        local = self._local
        match chore:
            case chores.HandOut():
                cached = local.cache[chore.copy.name] if chore.copy else None
                if cached and cached.is_corrupt:
                    return Fault("its copy fails its checksum")
                local.handouts[chore.handout] = chore.reader.user.uid, cached
                return chores.Handed(chore.handout, chore.handout)
            case chores.TakeBack():
                if chore.output_too:
                    local.handouts.pop(chore.handout, None)
            case chores.Remove():
                del local.cache[chore.copy.name]
            case chores.SetPace():
                if (end := self._ends.get(chore.token)) and chore.pace:
                    end.pace = chore.pace
                    self._regulate(end)
                elif end:
                    self._finish(end, Fault("it was given up"))
            case _:
                assert_never(chore)
        return True

    def _open(self, source: str, uid: int, stamp: str = "") -> File | Fault:
        if (file := self._local.files.get(source) or self._storage.archive.get(source)) is None:
            return Fault("No such file or directory", is_lasting=True)
        if file.readers is not None and uid not in file.readers:
            return Fault("Permission denied", is_lasting=True)
        return file if stamp in ("", str(file.generation)) else Fault("it changed meanwhile")

    def _inspect(self, inspect: chores.Inspect) -> chores.Seen | Fault:
        if isinstance(file := self._open(inspect.source, inspect.reader.user.uid), Fault):
            return file
        return chores.Seen(file.length, str(file.generation), str(file.generation))

    def _read(self, origin: chores.FromSource | Copy) -> int | Fault:
        """The generation of the bytes."""
        if isinstance(origin, Copy):
            cached = self._local.cache[origin.name]
            return Fault("it fails its checksum", True) if cached.is_corrupt else cached.generation
        file = self._open(origin.source, origin.reader.user.uid, origin.stamp)
        return file.generation if isinstance(file, File) else replace(file, is_lasting=False)

    def _fetch(self, end: _End, fetch: chores.Fetch) -> None:
        storage, local, origin = self._storage, self._local, fetch.origin
        if isinstance(origin, chores.FromSource):
            read, end.is_archives = partial(self._read, origin), origin.source not in local.files
            pipes = storage.to_archive(local, local.inward) if end.is_archives else [local.disk]
            storage.archive_reads[origin.source] += end.is_archives
        elif (peer := self._drivers.get(origin.address)) and (lent := peer._ends.get(fetch.token)):
            assert isinstance(lent.chore, chores.Lend)
            read, pipes = (
                partial(peer._read, lent.chore.origin),
                storage.between(peer._local, local),
            )
            end.other, lent.other = lent, end
            storage.cross_rack_bytes += fetch.copy.length * (peer._local.location != local.location)
        else:
            return

        def arrive() -> None:
            if fetch.token in self._ends and not (end.other and end.other.is_over):
                outcome = read()
                if end.other:
                    end.other.driver._finish(end.other, outcome, alone=True)
                if isinstance(outcome, int):
                    local.cache[fetch.copy.name] = Cached(fetch.copy, outcome)
                self._finish(end, fetch.copy if isinstance(outcome, int) else Fault(outcome.text))

        self._start(end, Flow(fetch.copy.length, pipes, arrive))

    def _write_back(self, end: _End, write: chores.WriteBack) -> None:
        storage, end.is_archives = self._storage, True

        def arrive() -> None:
            storage.archive[write.target] = File(storage.output_bytes)
            self._finish(end, True)

        if write.handout in self._local.handouts:
            pipes = storage.to_archive(self._local, self._local.outward)
            self._start(end, Flow(storage.output_bytes, pipes, arrive))
        else:
            self._finish(end, Fault("it is no longer there", is_lasting=True))

    def _start(self, end: _End, flow: Flow) -> None:
        for each in filter(None, (end, end.other)):
            each.flow = flow
        self._storage.flows.start(flow)
        self._regulate(end)

    def _is_blocked(self, end: _End) -> bool:
        if other := end.other:
            return other.is_over or not self._host.link.connects(other.driver._host.link)
        return not end.flow or (end.is_archives and self._clock.now < self._storage.stalls_until)

    def _regulate(self, end: _End) -> None:
        if end.flow:
            pace = min(end.pace, end.other.pace if end.other else math.inf)
            self._storage.flows.set_pace(end.flow, 0.0 if self._is_blocked(end) else pace)

    def _watch(self, end: _End) -> None:
        if not end.is_over:
            self._regulate(end)
            end.silent_s = end.silent_s + _WATCH_S if self._is_blocked(end) else 0.0
            if end.silent_s >= end.chore.patience_s:
                self._finish(end, _SILENT, alone=True)
            self._clock.after(_WATCH_S, self._watch, end)

    def _finish(self, end: _End, outcome: object, *, alone: bool = False) -> None:
        if end.is_over:
            return
        del self._ends[end.chore.token]
        if end.flow:
            self._storage.flows.cancel(end.flow)
        self._clock.after(0.0, end.done, outcome)
        if end.other and not alone:
            end.other.driver._finish(end.other, Fault("its peer hung up"))
