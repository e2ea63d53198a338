"""What VMs ask of the driver. Each chore ends in True, in what it names, or in a `Fault`.

Every file is opened by a process of the VM's own user.
"""

from dataclasses import dataclass
from typing import NamedTuple

from rackbank.scheduling.wire.leases import Book
from rackbank.scheduling.wire.vms import Entry, Ports, Traits, Vm


@dataclass(frozen=True, slots=True)
class Launch:
    """Ends in `Launched`, with the guest held still. One `RunnerEnded` follows, some day."""

    booking: Book
    vm: Vm
    entry: Entry
    mark: str


class Launched(NamedTuple):
    pid: int
    traits: Traits
    ports: Ports


@dataclass(frozen=True, slots=True)
class Settle:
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
class Freeze:
    """Writes the guest to the record's `image`, which appears whole or not at all."""

    lease: str
    vm: Vm


@dataclass(frozen=True, slots=True)
class Thaw:
    lease: str
    vm: Vm


@dataclass(frozen=True, slots=True)
class PressPower:
    lease: str


@dataclass(frozen=True, slots=True)
class CallMonitor:
    """Ends in the reply, as JSON."""

    lease: str
    call: str


@dataclass(frozen=True, slots=True)
class Kill:
    """Ends after its `RunnerEnded`."""

    lease: str


@dataclass(frozen=True, slots=True)
class Mark:
    """Leaves a file of that name in the VM's folder, in place of any earlier one."""

    vm: Vm
    name: str


@dataclass(frozen=True, slots=True)
class ReadConsole:
    """Ends in an `Excerpt`."""

    vm: Vm
    cursor: str


@dataclass(frozen=True, slots=True)
class RemoveFiles:
    vm: Vm
    only_image: bool = False


InstanceChore = Settle | SendGuest | FetchGuest | Freeze | Thaw | PressPower | CallMonitor
FileChore = Mark | ReadConsole | RemoveFiles
VmChore = Launch | Kill | InstanceChore | FileChore
