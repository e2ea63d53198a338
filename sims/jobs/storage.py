"""The simulated cluster's files, and the disks, links and archive that their bytes pass through."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from rackbank.scheduling.staging.cache import Copy
from rackbank.sims.cluster.flows import Flows, Pipe
from rackbank.sims.cluster.world import World
from rackbank.topology.location import domains


class Hardware(NamedTuple):
    """Rates are in bytes a second, each way."""

    disk: float = 200e6
    port: float = 125e6
    uplink: float = 1250e6
    """Of each domain, to the one above."""
    archive: float = 125e6
    cache: int = 100 << 30


USUAL_HARDWARE = Hardware()


@dataclass(slots=True)
class File:
    length: int
    generation: int = 1
    """Whoever changes it raises this."""
    readers: set[int] | None = None
    """None for all users."""


@dataclass(slots=True)
class Cached:
    copy: Copy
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
    files: dict[str, File] = field(default_factory=dict)
    cache: dict[str, Cached] = field(default_factory=dict)
    handouts: dict[str, tuple[int, Cached | None]] = field(default_factory=dict)
    """Each with its user."""


class Storage:
    def __init__(self, world: World, hardware: Hardware) -> None:
        self.hardware, self.flows = hardware, Flows(world.clock)
        self.by_host = {
            name: HostStorage(
                host.location, Pipe(hardware.disk), Pipe(hardware.port), Pipe(hardware.port)
            )
            for name, host in world.hosts.items()
        }
        self._uplinks = defaultdict[tuple[str, bool], Pipe](lambda: Pipe(hardware.uplink))
        self.archive_pipe = Pipe(hardware.archive)
        self.archive: dict[str, File] = {}
        self.archive_reads: Counter[str] = Counter()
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

    def to_archive(self, local: HostStorage, port: Pipe) -> list[Pipe]:
        """It is beside the cluster's top switch."""
        keys = [(each, port is local.outward) for each in domains(local.location)[1:]]
        return [self.archive_pipe, port, local.disk, *(self._uplinks[key] for key in keys)]
