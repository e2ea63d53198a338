"""Simulated storage: files and caches, the disks and links that they use, and saved job state."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, assert_never

from rackbank.scheduling import events
from rackbank.scheduling.jobs.journal import epoch_starts_in, whole_entries
from rackbank.scheduling.jobs.messages import JobRecord
from rackbank.scheduling.staging.cache import CachedFile
from rackbank.scheduling.vms.messages import StoredVm
from rackbank.sims.cluster.network import FlowScheduler, Pipe
from rackbank.sims.cluster.world import World
from rackbank.topology.location import domains


class StorageHardware(NamedTuple):
    """The speeds of disks and links in bytes a second each way, and each cache's size in bytes."""

    disk: float = 200e6
    port: float = 125e6
    uplink: float = 1250e6
    """The link from each domain to its parent."""
    remote: float = 125e6
    cache: int = 100 << 30


DEFAULT_HARDWARE = StorageHardware()


@dataclass(slots=True)
class SimFile:
    """A file on a host or in remote storage. It has no content, only a length and a version."""

    length: int
    generation: int = 1
    """The version, which a test raises to change the file."""
    readers: set[int] | None = None
    """The user ids that may read the file. None stands for all users."""


@dataclass(slots=True)
class SimCachedFile:
    """A copy of a file in a host's cache."""

    copy: CachedFile
    generation: int
    """The source's generation when it was copied."""
    is_corrupt: bool = False
    is_in_memory: bool = True
    """True from the copy's arrival until its first use, which then needs no disk read."""


@dataclass(slots=True, eq=False)
class HostStorage:
    """One host's disk, network port, own files and cache."""

    location: str
    disk: Pipe
    inward: Pipe
    outward: Pipe
    files: dict[str, SimFile] = field(default_factory=dict)
    cache: dict[str, SimCachedFile] = field(default_factory=dict)
    task_folders: dict[str, tuple[int, SimCachedFile | None]] = field(default_factory=dict)
    """By name: each folder's user id, and the cached file in it."""


class SimStorage:
    """The whole cluster's files, and the pipes that their bytes pass through."""

    def __init__(self, world: World, hardware: StorageHardware) -> None:
        self.hardware, self.flows = hardware, FlowScheduler(world.clock)
        disk, port = hardware.disk, hardware.port
        self.by_host = {
            name: HostStorage(host.location, Pipe(disk), Pipe(port), Pipe(port))
            for name, host in world.hosts.items()
        }
        self._uplinks = defaultdict[tuple[str, bool], Pipe](lambda: Pipe(hardware.uplink))
        self.remote_pipe = Pipe(hardware.remote)
        self.remote_files: dict[str, SimFile] = {}
        self.remote_reads: Counter[str] = Counter()
        """By path: the number of reads from remote storage that have begun."""
        self.stalls_until = -math.inf
        """Remote storage answers nothing until this time."""
        self.cross_rack_bytes = 0
        self.output_bytes = 1 << 20
        """The size of each task's output file."""

    def between(self, source: HostStorage, target: HostStorage) -> list[Pipe]:
        """The pipes that a copy from one host to another passes through."""
        source_path, target_path = domains(source.location), domains(target.location)
        uplinks = [(each, True) for each in source_path if each not in target_path]
        uplinks += [(each, False) for each in target_path if each not in source_path]
        ends = [source.disk, source.outward, target.inward, target.disk]
        return ends + [self._uplinks[key] for key in uplinks]

    def to_remote(self, local: HostStorage, port: Pipe) -> list[Pipe]:
        """The pipes between a host and remote storage, which is beside the top switch."""
        keys = [(each, port is local.outward) for each in domains(local.location)[1:]]
        return [self.remote_pipe, port, local.disk, *(self._uplinks[key] for key in keys)]


class SimDisk:
    """One host's saved job records, journals and VM records, which survive its agent."""

    def __init__(self) -> None:
        self.records: dict[str, JobRecord] = {}
        self.journals: dict[str, bytearray] = {}
        self._written: dict[str, tuple[int, int]] = {}
        self.vms: dict[str, StoredVm] = {}

    def stored_jobs(self) -> tuple[events.StoredJob, ...]:
        return tuple(self._load(record).abridged() for record in self.records.values())

    def _load(self, record: JobRecord) -> events.StoredJob:
        data = bytes(self.journals.get(record.job.id, b""))
        if record.final:
            return events.StoredJob(record, record.epoch_starts, len(data))
        found = events.StoredJob(record, epoch_starts_in(data), len(whole_entries(data)))
        return found.checked(
            self._written.get(record.job.id), was_changed=record.job.id in self.journals
        )

    def do(self, request: events.DiskIo, *, is_full: bool) -> object:
        """Performs a request. Returns what was read, or None if a write finds the disk full."""
        match request:
            case events.ReadJournal():
                return bytes(self.journals.get(request.job, b"")[request.offset :][: request.count])
            case events.EraseJob():
                self.records.pop(request.job, None)
                self.journals.pop(request.job, None)
                self._written.pop(request.job, None)
            case events.WriteJournal():
                data = self.journals.setdefault(request.job, bytearray())
                if len(data) < request.offset:
                    return None
                data[request.offset :] = b"" if is_full else request.data
                if is_full and request.data:
                    return None
                self._written[request.job] = request.position or (0, 0)
            case events.ReadSpec():
                stored = self.records.get(request.job)
                return stored.job.spec if stored else events.RECORD_LOST
            case events.SaveJob() | events.UpdateJob() | events.SaveVm() if is_full:
                return None
            case events.UpdateJob(record):
                if record.job.id not in self.records:
                    return events.RECORD_LOST
                self.records[record.job.id] = request.applied_to(self.records[record.job.id])
            case events.SaveJob(record):
                if not (request.keeps_journal or record.job.id in self.records):
                    self.do(events.EraseJob(record.job.id), is_full=False)
                self.records[record.job.id] = record
            case events.SaveVm():
                self.vms[request.stored.vm.id] = request.stored
            case events.EraseVm():
                self.vms.pop(request.id, None)
            case _:
                assert_never(request)
        return b""
