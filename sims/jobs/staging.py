"""Does one simulated agent's chores. It ends with that agent, and its transfers fall silent."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import assert_never

from rackbank.scheduling.staging import io_requests
from rackbank.scheduling.staging.cache import CachedFile
from rackbank.scheduling.staging.io_requests import IoFailure
from rackbank.scheduling.staging.prices import Utilization, contended_utilization
from rackbank.sims.cluster.clock import SimClock
from rackbank.sims.cluster.network import Flow, Pipe
from rackbank.sims.cluster.world import SimHost
from rackbank.sims.jobs.storage import SimCachedFile, SimFile, SimStorage

Done = Callable[[object], None]

IO_S = 0.001
_WATCH_S = 0.25
_TIMED_OUT = IoFailure("it sent nothing for too long")


@dataclass(slots=True, eq=False)
class _Endpoint:
    """Of a transfer."""

    driver: "SimStagingDriver"
    chore: io_requests.TransferIo
    done: Done
    pace: float
    flow: Flow | None = None
    other: "_Endpoint | None" = None
    is_archives: bool = False
    silent_s: float = 0.0

    @property
    def is_over(self) -> bool:
        return self.driver._ends.get(self.chore.token) is not self


class SimStagingDriver:
    def __init__(
        self,
        clock: SimClock,
        storage: SimStorage,
        host: SimHost,
        drivers: dict[str, "SimStagingDriver"],
    ) -> None:
        """`drivers` has those that run, by address."""
        self._clock, self._storage, self._host, self._drivers = clock, storage, host, drivers
        self._local = storage.by_host[host.name]
        self._ends: dict[str, _Endpoint] = {}
        self._counted: dict[Pipe, tuple[float, float]] = {}
        drivers[host.address] = self

    def close(self) -> None:
        self._drivers.pop(self._host.address, None)
        for end in self._ends.values():
            if end.flow:
                self._storage.flows.cancel(end.flow)
        self._ends = {}

    def usage(self, elapsed_s: float) -> Utilization:
        local, parts = self._local, []
        for pipe in (local.disk, local.inward, local.outward):
            moved, paced = self._counted.get(pipe, (pipe.moved, pipe.moved_limited))
            self._counted[pipe] = pipe.moved, pipe.moved_limited
            moved, paced = pipe.moved - moved, pipe.moved_limited - paced
            parts.append(contended_utilization(moved / pipe.rate / elapsed_s, moved, paced))
        return Utilization(disk=parts[0], network=max(parts[1:]))

    def do(self, chore: io_requests.StagingIo, done: Done) -> None:
        if isinstance(chore, io_requests.TransferIo):
            end = self._ends[chore.token] = _Endpoint(self, chore, done, chore.rate)
            self._clock.after(_WATCH_S, self._watch, end)
            if isinstance(chore, io_requests.Download):
                self._fetch(end, chore)
            elif isinstance(chore, io_requests.Upload):
                self._write_back(end, chore)
        elif isinstance(chore, io_requests.StatSource):
            is_remote = chore.source not in self._local.files
            wait_s = max(IO_S, is_remote and self._storage.stalls_until - self._clock.now)
            look = partial(self._inspect, chore) if wait_s < chore.timeout_s else lambda: _TIMED_OUT
            self._clock.after(min(wait_s, chore.timeout_s), lambda: done(look()))
        else:
            self._clock.after(IO_S, done, self._do_at_once(chore))

    def _do_at_once(
        self,
        chore: io_requests.CreateTaskFolder
        | io_requests.CleanTaskFolder
        | io_requests.RemoveCachedFile
        | io_requests.SetTransferRate,
    ) -> object:
        local = self._local
        match chore:
            case io_requests.CreateTaskFolder():
                cached = local.cache[chore.copy.name] if chore.copy else None
                if cached and cached.is_corrupt:
                    return IoFailure("its copy fails its checksum")
                local.task_folders[chore.folder] = chore.credentials.user.uid, cached
                return io_requests.TaskPaths(chore.folder, chore.folder)
            case io_requests.CleanTaskFolder():
                if chore.remove_output:
                    local.task_folders.pop(chore.folder, None)
            case io_requests.RemoveCachedFile():
                del local.cache[chore.copy.name]
            case io_requests.SetTransferRate():
                if (end := self._ends.get(chore.token)) and chore.rate:
                    end.pace = chore.rate
                    self._regulate(end)
                elif end:
                    self._finish(end, IoFailure("it was given up"))
            case _:
                assert_never(chore)
        return True

    def _open(self, source: str, uid: int, stamp: str = "") -> SimFile | IoFailure:
        if (
            file := self._local.files.get(source) or self._storage.remote_files.get(source)
        ) is None:
            return IoFailure("No such file or directory", is_permanent=True)
        if file.readers is not None and uid not in file.readers:
            return IoFailure("Permission denied", is_permanent=True)
        return file if stamp in ("", str(file.generation)) else IoFailure("it changed meanwhile")

    def _inspect(self, inspect: io_requests.StatSource) -> io_requests.SourceStat | IoFailure:
        if isinstance(file := self._open(inspect.source, inspect.credentials.user.uid), IoFailure):
            return file
        return io_requests.SourceStat(file.length, str(file.generation), str(file.generation))

    def _read(self, origin: io_requests.FromSource | CachedFile) -> int | IoFailure:
        """The generation of the bytes."""
        if isinstance(origin, CachedFile):
            cached = self._local.cache[origin.name]
            return (
                IoFailure("it fails its checksum", True) if cached.is_corrupt else cached.generation
            )
        file = self._open(origin.source, origin.credentials.user.uid, origin.fingerprint)
        return file.generation if isinstance(file, SimFile) else replace(file, is_permanent=False)

    def _fetch(self, end: _Endpoint, fetch: io_requests.Download) -> None:
        storage, local, origin = self._storage, self._local, fetch.origin
        if isinstance(origin, io_requests.FromSource):
            read, end.is_archives = partial(self._read, origin), origin.source not in local.files
            pipes = storage.to_remote(local, local.inward) if end.is_archives else [local.disk]
            storage.remote_reads[origin.source] += end.is_archives
        elif (peer := self._drivers.get(origin.address)) and (lent := peer._ends.get(fetch.token)):
            assert isinstance(lent.chore, io_requests.SendToPeer)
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
                    local.cache[fetch.copy.name] = SimCachedFile(fetch.copy, outcome)
                self._finish(
                    end, fetch.copy if isinstance(outcome, int) else IoFailure(outcome.text)
                )

        self._start(end, Flow(fetch.copy.length, pipes, arrive))

    def _write_back(self, end: _Endpoint, write: io_requests.Upload) -> None:
        storage, end.is_archives = self._storage, True

        def arrive() -> None:
            storage.remote_files[write.target] = SimFile(storage.output_bytes)
            self._finish(end, True)

        if write.folder in self._local.task_folders:
            pipes = storage.to_remote(self._local, self._local.outward)
            self._start(end, Flow(storage.output_bytes, pipes, arrive))
        else:
            self._finish(end, IoFailure("it is no longer there", is_permanent=True))

    def _start(self, end: _Endpoint, flow: Flow) -> None:
        for each in filter(None, (end, end.other)):
            each.flow = flow
        self._storage.flows.start(flow)
        self._regulate(end)

    def _is_blocked(self, end: _Endpoint) -> bool:
        if other := end.other:
            return other.is_over or not self._host.link.connects(other.driver._host.link)
        return not end.flow or (end.is_archives and self._clock.now < self._storage.stalls_until)

    def _regulate(self, end: _Endpoint) -> None:
        if end.flow:
            pace = min(end.pace, end.other.pace if end.other else math.inf)
            self._storage.flows.set_rate_limit(end.flow, 0.0 if self._is_blocked(end) else pace)

    def _watch(self, end: _Endpoint) -> None:
        if not end.is_over:
            self._regulate(end)
            end.silent_s = end.silent_s + _WATCH_S if self._is_blocked(end) else 0.0
            if end.silent_s >= end.chore.timeout_s:
                self._finish(end, _TIMED_OUT, alone=True)
            self._clock.after(_WATCH_S, self._watch, end)

    def _finish(self, end: _Endpoint, outcome: object, *, alone: bool = False) -> None:
        if end.is_over:
            return
        del self._ends[end.chore.token]
        if end.flow:
            self._storage.flows.cancel(end.flow)
        self._clock.after(0.0, end.done, outcome)
        if end.other and not alone:
            end.other.driver._finish(end.other, IoFailure("its peer hung up"))
