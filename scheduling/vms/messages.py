"""A VM's record, and what members say of it."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from rackbank.common.serialization import serialized_as
from rackbank.hierarchy.wire.messages import Address, ClassName, Count, Name
from rackbank.scheduling import limits
from rackbank.scheduling.jobs.messages import ReplicaAddresses
from rackbank.scheduling.leases.messages import DurationS, Id, Labels, Lease, Places, Text, User

VmName = Annotated[str, Field(pattern=limits.VM_NAME_PATTERN)]
VmFilePath = Annotated[str, Field(pattern=r"^/[^\x00]*$", max_length=limits.VM_TEXT_BYTES_MAX)]
Port = Annotated[int, Field(ge=0, le=65535)]
Ports = Annotated[tuple[tuple[Port, Port], ...], Field(max_length=limits.VM_PORTS_MAX)]
"""Each a node's port, or 0 for any, and the guest's."""
MachineTraits = Annotated[dict[Text, Text], Field(max_length=16)]

VmState = Literal["starting", "running", "paused", "suspended", "stopped", "destroyed"]
LaunchMode = Literal["create", "boot", "resume", "migrate"]
"""How an instance comes by its guest."""
VmVerb = Literal[
    "start", "pause", "unpause", "suspend", "resume", "migrate", "shutdown", "destroy", "call"
]


@dataclass(frozen=True, slots=True)
class VmSpec:
    """What a user asks for."""

    name: VmName
    service_class: ClassName
    disk: VmFilePath
    folder: VmFilePath
    """Its own folder is made in this."""
    cores: Annotated[int, Field(ge=1, le=limits.VM_CORES_MAX)]
    memory: Annotated[int, Field(ge=limits.VM_MEMORY_MIN, le=limits.VM_MEMORY_MAX)]
    millicores: Count = 0
    """Of its lease. 0 for its cores, or a whole node where nodes are smaller."""
    labels: Labels = ()
    ports: Ports = ()
    kernel: VmFilePath | None = None
    initrd: VmFilePath | None = None
    append: Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=limits.VM_TEXT_BYTES_MAX)] = ""


@serialized_as(spec="design", primary="keeper", former_members="formers")
@dataclass(frozen=True, slots=True)
class VmRecord:
    """Of two records of one VM, the greater version is the truth."""

    id: Id
    spec: VmSpec
    user: User
    created_at: float
    holders: ReplicaAddresses
    primary: Name
    """The one member that may write the next record of this term."""
    term: Count = 1
    serial: Count = 1
    changed_at: float = 0.0
    state: VmState = "starting"
    node: str = ""
    """Where it runs, or last did."""
    lease: str = ""
    """Names the one instance that may run."""
    heir: Lease | None = None
    """That of an instance that it is being handed to. Meanwhile its own must not run."""
    pid: Count = 0
    ports: Ports = ()
    traits: MachineTraits = field(default_factory=dict)
    """What its first instance was like, and so every later one must be."""
    image: Annotated[str, Field(max_length=2 * limits.VM_TEXT_BYTES_MAX)] | None = None
    image_id: str = ""
    """The file that it is suspended to, and what heads that."""
    task: Text = ""
    """What its keeper is doing to it."""
    reason: Text = ""
    former_members: tuple[Name, ...] = ()
    """Its latest former keepers, heirs and holders. Any may still have an instance or a record."""

    @property
    def version(self) -> tuple[int, int]:
        return self.term, self.serial

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def folder(self) -> str:
        return f"{self.spec.folder.rstrip('/')}/{self.name}-{self.id}"

    @property
    def quorum(self) -> int:
        return len(self.holders) // 2 + 1

    @property
    def is_live(self) -> bool:
        return self.state in ("running", "paused")

    @property
    def is_inactive(self) -> bool:
        """Whether no instance of it can be running."""
        return not (self.is_live or self.heir)


@dataclass(frozen=True, slots=True)
class StoredVm:
    """What a member keeps on disk."""

    vm: VmRecord
    promised: Count = 0
    """It votes for no record of an earlier term."""


@serialized_as("Census")
@dataclass(frozen=True, slots=True)
class VmSync:
    """From a member to the root."""

    member: Name
    serial: Count
    vms: tuple[VmRecord, ...] = ()
    dropped: tuple[Id, ...] = ()
    whole: bool = False


@serialized_as("Rumour")
@dataclass(frozen=True, slots=True)
class VmChanged:
    """To the root, so that a user's next question finds what the last one did."""

    vm: VmRecord


@serialized_as("Update")
@dataclass(frozen=True, slots=True)
class UpdateVmRecord:
    """From the root, to a member that lacks the latest record."""

    vm: VmRecord


@serialized_as("Forget")
@dataclass(frozen=True, slots=True)
class DropVmRecord:
    id: Id
    version: tuple[Count, Count]


@serialized_as("Rehold", replicas="holders")
@dataclass(frozen=True, slots=True)
class ChangeReplicas:
    """From the root: these would be better holders. They differ from the present ones by one."""

    vm: VmRecord
    replicas: ReplicaAddresses


# What follows is asked and answered.


@serialized_as("Enrol")
@dataclass(frozen=True, slots=True)
class RegisterVm:
    """Asks the root for a name, and for holders."""

    id: Id
    name: VmName
    user: User


@serialized_as("Enrolled", replicas="holders")
@dataclass(frozen=True, slots=True)
class VmRegistered:
    replicas: ReplicaAddresses


@serialized_as("Search")
@dataclass(frozen=True, slots=True)
class FindVms:
    """Asks the root for the VMs of that name or id; or for a page of all, by id."""

    name: str | None = None
    after: str = ""


@serialized_as("Entries")
@dataclass(frozen=True, slots=True)
class VmsFound:
    vms: tuple[VmRecord, ...] = ()
    addresses: dict[Name, Address] = field(default_factory=dict)
    """Of the members that they name, and that answer."""
    has_more: bool = False


@serialized_as("Promise")
@dataclass(frozen=True, slots=True)
class RequestPromise:
    id: Id
    term: Count


@serialized_as("Accept")
@dataclass(frozen=True, slots=True)
class AcceptVmRecord:
    vm: VmRecord


@serialized_as("Ballot", stored="papers")
@dataclass(frozen=True, slots=True)
class VmVote:
    granted: bool
    stored: StoredVm | None


@dataclass(frozen=True, slots=True)
class VmAction:
    """What a user wants done to a VM."""

    verb: VmVerb
    places: Places = ()
    strict: bool = False
    wait_s: DurationS = 0.0
    """For a lease, or for the guest to shut down."""
    force: bool = False
    file: VmFilePath | None = None
    call: Annotated[str, Field(max_length=limits.VM_CALL_BYTES_MAX)] = ""


@dataclass(frozen=True, slots=True)
class LongRunningOperation:
    """A question that takes long. It is answered by `RetryLater` until it is done."""

    token: Id
    is_repeat: bool


@serialized_as("Obey", action="order")
@dataclass(frozen=True, slots=True)
class VmCommand(LongRunningOperation):
    id: Id
    uid: Count
    action: VmAction


@serialized_as("Prepare", mode="entry", marker="mark")
@dataclass(frozen=True, slots=True)
class PrepareInstance(LongRunningOperation):
    """Asks a node for an instance, which is not to run yet."""

    vm: VmRecord
    lease: Id
    mode: LaunchMode
    marker: str = ""
    """The name of a file that the node must find in the VM's folder."""


@serialized_as("Load")
@dataclass(frozen=True, slots=True)
class ReceiveMigration(LongRunningOperation):
    """Has it fetch a migrating guest, by calling with the token."""

    lease: Id
    address: Address


@serialized_as("Bequeath")
@dataclass(frozen=True, slots=True)
class CommitHandover:
    """With a record that names the heir, has that run. Without, has it never run, if it hasn't."""

    id: Id
    lease: Lease
    version: tuple[Count, Count]
    vm: VmRecord | None = None


@serialized_as("Bury")
@dataclass(frozen=True, slots=True)
class DeleteVmFiles:
    """Answered by `Done` once the node has removed a VM's memory, or if destroyed, all files."""

    vm: VmRecord


@serialized_as("Peek")
@dataclass(frozen=True, slots=True)
class ReadConsoleLog:
    vm: VmRecord
    cursor: Text = ""


@serialized_as("Outcome")
@dataclass(frozen=True, slots=True)
class VmResult:
    vm: VmRecord
    text: str = ""
    """A monitor's reply as JSON, or a warning."""


@serialized_as("Excerpt")
@dataclass(frozen=True, slots=True)
class ConsoleChunk:
    """Of a console's log."""

    data: bytes
    cursor: Text
    has_more: bool = False


@serialized_as("Unable", is_permanent="is_lasting")
@dataclass(frozen=True, slots=True)
class InstanceFailed:
    text: str
    is_permanent: bool = False
    """Whether no other node would do better."""
