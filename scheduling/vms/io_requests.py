"""What VMs ask of the driver. Each chore ends in True, in what it names, or in a `Fault`.

Every file is opened by a process of the VM's own user.
"""

from dataclasses import dataclass
from typing import NamedTuple

from rackbank.scheduling.leases.messages import CreateLease
from rackbank.scheduling.vms.messages import LaunchMode, MachineTraits, Ports, VmRecord


@dataclass(frozen=True, slots=True)
class LaunchInstance:
    """Ends in `InstanceLaunched`, with the guest held still. One `RunnerEnded` follows, some day."""

    booking: CreateLease
    vm: VmRecord
    mode: LaunchMode
    marker: str


class InstanceLaunched(NamedTuple):
    pid: int
    traits: MachineTraits
    ports: Ports


@dataclass(frozen=True, slots=True)
class SetRunState:
    """Gives up any transfer, takes the disk back, and leaves the guest running or paused."""

    lease: str
    running: bool


@dataclass(frozen=True, slots=True)
class SendGuest:
    """To the peer that calls with the token. The guest runs on until nearly all is sent."""

    lease: str
    token: str


@dataclass(frozen=True, slots=True)
class FetchGuest:
    lease: str
    token: str
    address: str


@dataclass(frozen=True, slots=True)
class SaveMemory:
    """Writes the guest to the record's `image`, which appears whole or not at all."""

    lease: str
    vm: VmRecord


@dataclass(frozen=True, slots=True)
class RestoreMemory:
    lease: str
    vm: VmRecord


@dataclass(frozen=True, slots=True)
class PressPowerButton:
    lease: str


@dataclass(frozen=True, slots=True)
class CallMonitor:
    """Ends in the reply, as JSON."""

    lease: str
    call: str


@dataclass(frozen=True, slots=True)
class KillInstance:
    """Ends after its `RunnerEnded`."""

    lease: str


@dataclass(frozen=True, slots=True)
class WriteMarker:
    """Leaves a file of that name in the VM's folder, in place of any earlier one."""

    vm: VmRecord
    name: str


@dataclass(frozen=True, slots=True)
class ReadConsoleFile:
    """Ends in an `ConsoleChunk`."""

    vm: VmRecord
    cursor: str


@dataclass(frozen=True, slots=True)
class RemoveVmFiles:
    vm: VmRecord
    only_image: bool = False


InstanceIo = (
    SetRunState
    | SendGuest
    | FetchGuest
    | SaveMemory
    | RestoreMemory
    | PressPowerButton
    | CallMonitor
)
VmFileIo = WriteMarker | ReadConsoleFile | RemoveVmFiles
VmIo = LaunchInstance | KillInstance | InstanceIo | VmFileIo
