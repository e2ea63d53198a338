"""The I/O that VM code asks of its driver.

A request gives True, the result that it names, or `IoFailure`. Every file is opened by a process of
the VM's own user.
"""

from dataclasses import dataclass
from typing import NamedTuple

from rackbank.scheduling.leases.messages import CreateLease
from rackbank.scheduling.vms.messages import LaunchMode, MachineTraits, Ports, VmRecord


@dataclass(frozen=True, slots=True)
class LaunchInstance:
    """Starts QEMU, paused, and returns `InstanceLaunched`. One `RunnerEnded` follows eventually."""

    create: CreateLease
    vm: VmRecord
    mode: LaunchMode
    marker: str


class InstanceLaunched(NamedTuple):
    """The result of `LaunchInstance`."""

    pid: int
    traits: MachineTraits
    ports: Ports


@dataclass(frozen=True, slots=True)
class SetRunState:
    """Cancels any transfer, takes back the disk's lock, and leaves the guest running or paused."""

    lease: str
    running: bool


@dataclass(frozen=True, slots=True)
class SendGuest:
    """Migrates to the peer that connects with the token. The guest runs until nearly the end."""

    lease: str
    token: str


@dataclass(frozen=True, slots=True)
class FetchGuest:
    """Receives a migrating guest, by connecting to the source with the token."""

    lease: str
    token: str
    address: str


@dataclass(frozen=True, slots=True)
class SaveMemory:
    """Writes the guest's state to the record's `image`, which appears whole or not at all."""

    lease: str
    vm: VmRecord


@dataclass(frozen=True, slots=True)
class RestoreMemory:
    """Loads the guest's state from the record's `image`."""

    lease: str
    vm: VmRecord


@dataclass(frozen=True, slots=True)
class PressPowerButton:
    """Asks the guest to shut down."""

    lease: str


@dataclass(frozen=True, slots=True)
class CallMonitor:
    """Sends a user's command to QEMU's monitor, and returns the reply as JSON."""

    lease: str
    call: str


@dataclass(frozen=True, slots=True)
class KillInstance:
    """Kills QEMU. The request completes after the instance's `RunnerEnded`."""

    lease: str


@dataclass(frozen=True, slots=True)
class WriteMarker:
    """Creates a marker file in the VM's folder, in place of any earlier marker."""

    vm: VmRecord
    name: str


@dataclass(frozen=True, slots=True)
class ReadConsoleFile:
    """Returns a `ConsoleChunk`."""

    vm: VmRecord
    cursor: str


@dataclass(frozen=True, slots=True)
class RemoveVmFiles:
    """Deletes a VM's folder, or only its memory image."""

    vm: VmRecord
    only_image: bool = False


_MemoryIo = SendGuest | FetchGuest | SaveMemory | RestoreMemory
InstanceIo = SetRunState | PressPowerButton | CallMonitor | _MemoryIo
VmFileIo = WriteMarker | ReadConsoleFile | RemoveVmFiles
VmIo = LaunchInstance | KillInstance | InstanceIo | VmFileIo
