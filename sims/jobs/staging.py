"""Simulated file staging: performs one agent's downloads, uploads and cache operations."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, assert_never

from rackbank.scheduling.events import Utilization
from rackbank.scheduling.staging import io_requests as io
from rackbank.scheduling.staging.cache import CachedFile
from rackbank.scheduling.staging.io_requests import IoFailure
from rackbank.scheduling.staging.prices import contended_utilization
from rackbank.sims.cluster.clock import SimClock
from rackbank.sims.cluster.network import Flow, Pipe
from rackbank.sims.cluster.world import SimHost
from rackbank.sims.jobs.storage import SimCachedFile, SimFile, SimStorage

OnDone = Callable[[object], None]
"""Called with the result of an I/O request."""
_LocalIo = io.CreateTaskFolder | io.CleanTaskFolder | io.RemoveCachedFile | io.SetTransferRate

IO_S = 0.001
_WATCH_S = 0.25
"""How often a transfer is checked for a stall."""
_CORRUPT = IoFailure("it fails its checksum", is_permanent=True)
_TIMED_OUT = IoFailure("it sent nothing for too long")


@dataclass(slots=True, eq=False)
class _Endpoint:
    """One host's end of a transfer. In a copy between hosts, `other` is the peer's end."""

    driver: "SimStagingDriver"
    request: io.TransferIo
    done: OnDone
    rate: float
    flow: Flow | None = None
    other: "_Endpoint | None" = None
    is_remote: bool = False
    stalled_s: float = 0.0

    @property
    def is_over(self) -> bool:
        return self.driver._ends.get(self.request.token) is not self


class SimStagingDriver:
    """Performs one agent's staging I/O. It ends with the agent, and its transfers then stall.

    `drivers` holds every running driver, by address, so that peers can find each other.
    """

    def __init__(
        self, clock: SimClock, storage: SimStorage, host: SimHost, drivers: dict[str, Self]
    ) -> None:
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
        """How busy the host's disk and network were since the last call."""
        local, parts = self._local, []
        for pipe in (local.disk, local.inward, local.outward):
            moved, limited = self._counted.get(pipe, (pipe.moved, pipe.moved_limited))
            self._counted[pipe] = pipe.moved, pipe.moved_limited
            moved, limited = pipe.moved - moved, pipe.moved_limited - limited
            parts.append(contended_utilization(moved / pipe.rate / elapsed_s, moved, limited))
        return Utilization(disk=parts[0], network=max(parts[1:]))

    def do(self, request: io.StagingIo, done: OnDone) -> None:
        if isinstance(request, io.TransferIo):
            end = self._ends[request.token] = _Endpoint(self, request, done, request.rate)
            self._clock.after(_WATCH_S, self._watch, end)
            if isinstance(request, io.Download):
                self._download(end, request)
            elif isinstance(request, io.Upload):
                self._upload(end, request)
        elif isinstance(request, io.StatSource):
            is_remote = request.source not in self._local.files
            wait_s = max(IO_S, is_remote and self._storage.stalls_until - self._clock.now)
            if wait_s < request.timeout_s:
                self._clock.after(wait_s, lambda: done(self._stat(request)))
            else:
                self._clock.after(request.timeout_s, done, _TIMED_OUT)
        else:
            self._clock.after(IO_S, done, self._do_at_once(request))

    def _do_at_once(self, request: _LocalIo) -> object:
        local = self._local
        match request:
            case io.CreateTaskFolder():
                cached = local.cache[request.copy.name] if request.copy else None
                if cached and cached.is_corrupt:
                    return IoFailure("its copy fails its checksum")
                local.task_folders[request.folder] = request.credentials.user.uid, cached
                return io.TaskPaths(request.folder, request.folder)
            case io.CleanTaskFolder():
                if request.remove_output:
                    local.task_folders.pop(request.folder, None)
            case io.RemoveCachedFile():
                del local.cache[request.copy.name]
            case io.SetTransferRate():
                if (end := self._ends.get(request.token)) and request.rate:
                    end.rate = request.rate
                    self._update_rate(end)
                elif end:
                    self._finish(end, IoFailure("it was given up"))
            case _:
                assert_never(request)
        return True

    def _open(self, source: str, uid: int, fingerprint: str = "") -> SimFile | IoFailure:
        file = self._local.files.get(source) or self._storage.remote_files.get(source)
        if file is None:
            return IoFailure("No such file or directory", is_permanent=True)
        if file.readers is not None and uid not in file.readers:
            return IoFailure("Permission denied", is_permanent=True)
        is_same = fingerprint in ("", str(file.generation))
        return file if is_same else IoFailure("it changed meanwhile")

    def _stat(self, request: io.StatSource) -> io.SourceStat | IoFailure:
        if isinstance(file := self._open(request.source, request.credentials.user.uid), IoFailure):
            return file
        return io.SourceStat(file.length, str(file.generation), str(file.generation))

    def _read(self, origin: io.FromSource | CachedFile) -> int | IoFailure:
        """The generation of the file that a transfer reads, or why it can't be read."""
        if isinstance(origin, CachedFile):
            cached = self._local.cache[origin.name]
            return _CORRUPT if cached.is_corrupt else cached.generation
        file = self._open(origin.source, origin.credentials.user.uid, origin.fingerprint)
        return file.generation if isinstance(file, SimFile) else replace(file, is_permanent=False)

    def _download(self, end: _Endpoint, download: io.Download) -> None:
        storage, local, origin, token = self._storage, self._local, download.origin, download.token
        assert not isinstance(origin, io.FromParts)  # No simulated file is registered in parts.
        if isinstance(origin, io.FromSource):
            read, end.is_remote = partial(self._read, origin), origin.source not in local.files
            pipes = storage.to_remote(local, local.inward) if end.is_remote else [local.disk]
            storage.remote_reads[origin.source] += end.is_remote
        elif (peer := self._drivers.get(origin.address)) and (sender := peer._ends.get(token)):
            assert isinstance(sender.request, io.SendToPeer)
            read = partial(peer._read, sender.request.origin)
            pipes = storage.between(peer._local, local)
            end.other, sender.other = sender, end
            if peer._local.location != local.location:
                storage.cross_rack_bytes += download.copy.length
        else:
            return

        def arrive() -> None:
            if token in self._ends and not (end.other and end.other.is_over):
                result = read()
                if end.other:
                    end.other.driver._finish(end.other, result, only_this_end=True)
                if isinstance(result, int):
                    local.cache[download.copy.name] = SimCachedFile(download.copy, result)
                    self._finish(end, download.copy)
                else:
                    self._finish(end, IoFailure(result.text))

        self._start(end, Flow(download.copy.length, pipes, arrive))

    def _upload(self, end: _Endpoint, upload: io.Upload) -> None:
        storage, end.is_remote = self._storage, True

        def arrive() -> None:
            storage.remote_files[upload.target] = SimFile(storage.output_bytes)
            self._finish(end, True)

        if upload.folder in self._local.task_folders:
            pipes = storage.to_remote(self._local, self._local.outward)
            self._start(end, Flow(storage.output_bytes, pipes, arrive))
        else:
            self._finish(end, IoFailure("it is no longer there", is_permanent=True))

    def _start(self, end: _Endpoint, flow: Flow) -> None:
        for each in filter(None, (end, end.other)):
            each.flow = flow
        self._storage.flows.start(flow)
        self._update_rate(end)

    def _is_blocked(self, end: _Endpoint) -> bool:
        if other := end.other:
            return other.is_over or not self._host.link.connects(other.driver._host.link)
        return not end.flow or (end.is_remote and self._clock.now < self._storage.stalls_until)

    def _update_rate(self, end: _Endpoint) -> None:
        """Limits a flow to the slower end's rate, or to nothing while it is blocked."""
        if end.flow:
            rate = min(end.rate, end.other.rate if end.other else math.inf)
            self._storage.flows.set_rate_limit(end.flow, 0.0 if self._is_blocked(end) else rate)

    def _watch(self, end: _Endpoint) -> None:
        if not end.is_over:
            self._update_rate(end)
            end.stalled_s = end.stalled_s + _WATCH_S if self._is_blocked(end) else 0.0
            if end.stalled_s >= end.request.timeout_s:
                self._finish(end, _TIMED_OUT, only_this_end=True)
            self._clock.after(_WATCH_S, self._watch, end)

    def _finish(self, end: _Endpoint, result: object, *, only_this_end: bool = False) -> None:
        """Ends a transfer. Unless `only_this_end`, the peer's end fails at once."""
        if end.is_over:
            return
        del self._ends[end.request.token]
        if end.flow:
            self._storage.flows.cancel(end.flow)
        self._clock.after(0.0, end.done, result)
        if end.other and not only_this_end:
            end.other.driver._finish(end.other, IoFailure("its peer hung up"))
