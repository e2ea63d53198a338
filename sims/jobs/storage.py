"""The simulated cluster's files, and the disks, links and archive that their bytes pass through.

A simulated holder's disk.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, assert_never

from rackbank.scheduling import events
from rackbank.scheduling.jobs import journal
from rackbank.scheduling.jobs.messages import JobRecord
from rackbank.scheduling.staging.cache import CachedFile
from rackbank.scheduling.vms.messages import StoredVm
from rackbank.sims.cluster.network import FlowScheduler, Pipe
from rackbank.sims.cluster.world import World
from rackbank.topology.location import domains


class StorageHardware(NamedTuple):
    """Rates are in bytes a second, each way."""

    disk: float = 200e6
    port: float = 125e6
    uplink: float = 1250e6
    """Of each domain, to the one above."""
    remote: float = 125e6
    cache: int = 100 << 30


DEFAULT_HARDWARE = StorageHardware()


@dataclass(slots=True)
class SimFile:
    length: int
    generation: int = 1
    """Whoever changes it raises this."""
    readers: set[int] | None = None
    """None for all users."""


@dataclass(slots=True)
class SimCachedFile:
    copy: CachedFile
    generation: int
    """Of the source, when its bytes were read."""
    is_corrupt: bool = False
    is_in_memory: bool = True
    """As it is from its arrival until its first use."""


@dataclass(slots=True, eq=False)
class HostStorage:
    """One host's part."""

    location: str
    disk: Pipe
    inward: Pipe
    outward: Pipe
    files: dict[str, SimFile] = field(default_factory=dict)
    cache: dict[str, SimCachedFile] = field(default_factory=dict)
    task_folders: dict[str, tuple[int, SimCachedFile | None]] = field(default_factory=dict)
    """Each with its user."""


class SimStorage:
    def __init__(self, world: World, hardware: StorageHardware) -> None:
        self.hardware, self.flows = hardware, FlowScheduler(world.clock)
        self.by_host = {
            name: HostStorage(
                host.location, Pipe(hardware.disk), Pipe(hardware.port), Pipe(hardware.port)
            )
            for name, host in world.hosts.items()
        }
        self._uplinks = defaultdict[tuple[str, bool], Pipe](lambda: Pipe(hardware.uplink))
        self.remote_pipe = Pipe(hardware.remote)
        self.remote_files: dict[str, SimFile] = {}
        self.remote_reads: Counter[str] = Counter()
        """Those that were begun."""
        self.stalls_until = -math.inf
        self.cross_rack_bytes = 0
        self.output_bytes = 1 << 20
        """Of each task that has an output."""

    def between(self, source: HostStorage, target: HostStorage) -> list[Pipe]:
        above, beneath = domains(source.location), domains(target.location)
        uplinks = [(each, True) for each in above if each not in beneath]
        uplinks += [(each, False) for each in beneath if each not in above]
        ends = [source.disk, source.outward, target.inward, target.disk]
        return ends + [self._uplinks[key] for key in uplinks]

    def to_remote(self, local: HostStorage, port: Pipe) -> list[Pipe]:
        """It is beside the cluster's top switch."""
        keys = [(each, port is local.outward) for each in domains(local.location)[1:]]
        return [self.remote_pipe, port, local.disk, *(self._uplinks[key] for key in keys)]


class SimDisk:
    def __init__(self) -> None:
        self.records: dict[str, JobRecord] = {}
        self.journals: dict[str, bytearray] = {}
        self.vms: dict[str, StoredVm] = {}

    def stored_jobs(self) -> tuple[events.StoredJob, ...]:
        return tuple(self._kept(record) for record in self.records.values())

    def do(self, work: events.DiskIo, *, is_full: bool) -> bytes | None:
        match work:
            case events.ReadJournal():
                return bytes(self.journals.get(work.job, b"")[work.offset :][: work.count])
            case events.EraseJob():
                self.records.pop(work.job, None)
                self.journals.pop(work.job, None)
            case events.WriteJournal():
                self.journals.setdefault(work.job, bytearray())[work.offset :] = (
                    b"" if is_full else work.data
                )
                return None if is_full and work.data else b""
            case events.SaveJob():
                if is_full:
                    return None
                self.records[work.record.job.id] = work.record
            case events.SaveVm():
                if is_full:
                    return None
                self.vms[work.stored.vm.id] = work.stored
            case events.EraseVm():
                self.vms.pop(work.id, None)
            case _:
                assert_never(work)
        return b""

    def _kept(self, record: JobRecord) -> events.StoredJob:
        data = bytes(self.journals.get(record.job.id, b""))
        return events.StoredJob(record, journal.epoch_starts_in(data), len(data))
