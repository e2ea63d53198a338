"""A VM's record, and the messages about VMs between members."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from rackbank.common.serialization import message
from rackbank.hierarchy.wire.messages import Address, ClassName, Count, Name
from rackbank.scheduling import limits
from rackbank.scheduling.jobs.messages import ReplicaAddresses
from rackbank.scheduling.leases.messages import DurationS, Id, Labels, Lease, Places, Text, User

VmName = Annotated[str, Field(pattern=limits.VM_NAME_PATTERN)]
VmFilePath = Annotated[str, Field(pattern=r"^/[^\x00]*$", max_length=limits.VM_TEXT_BYTES_MAX)]
Port = Annotated[int, Field(ge=0, le=65535)]
Ports = Annotated[tuple[tuple[Port, Port], ...], Field(max_length=limits.VM_PORTS_MAX)]
"""Pairs of a node's port, or 0 for any, and the guest's port."""
MachineTraits = Annotated[dict[Text, Text], Field(max_length=16)]

VmState = Literal["starting", "running", "paused", "suspended", "stopped", "destroyed"]
LaunchMode = Literal["create", "boot", "resume", "migrate"]
"""How a new instance gets its guest."""
VmVerb = Literal[
    "start", "pause", "unpause", "suspend", "resume", "migrate", "shutdown", "destroy", "call"
]


@dataclass(frozen=True, slots=True)
class VmSpec:
    """A VM as its user defines it. The VM's own folder is created inside `folder`."""

    name: VmName
    service_class: ClassName
    disk: VmFilePath
    folder: VmFilePath
    cores: Annotated[int, Field(ge=1, le=limits.VM_CORES_MAX)]
    memory: Annotated[int, Field(ge=limits.VM_MEMORY_MIN, le=limits.VM_MEMORY_MAX)]
    millicores: Count = 0
    """The lease's CPUs. 0 means the VM's cores, or a whole node if nodes are smaller."""
    labels: Labels = ()
    ports: Ports = ()
    kernel: VmFilePath | None = None
    initrd: VmFilePath | None = None
    append: Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=limits.VM_TEXT_BYTES_MAX)] = ""


@message(
    spec="design",
    replicas="holders",
    primary="keeper",
    target="heir",
    operation="task",
    former_members="formers",
)
class VmRecord:
    """A VM's replicated state. Of two records of one VM, the one with the greater version wins."""

    id: Id
    spec: VmSpec
    user: User
    created_at: float
    replicas: ReplicaAddresses
    primary: Name
    """The one member that may write the next record in this term."""
    term: Count = 1
    serial: Count = 1
    changed_at: float = 0.0
    state: VmState = "starting"
    node: str = ""
    """Where the VM runs, or last ran."""
    lease: str = ""
    """The lease of the one instance that may run."""
    target: Lease | None = None
    """The lease of the instance that the VM is being handed to. Meanwhile `lease` must not run."""
    pid: Count = 0
    ports: Ports = ()
    traits: MachineTraits = field(default_factory=dict)
    """The machine that the first instance emulated, which every later instance must match."""
    image: Annotated[str, Field(max_length=2 * limits.VM_TEXT_BYTES_MAX)] | None = None
    image_id: str = ""
    """`image` is the file that holds a suspended VM's memory, and this id heads the file."""
    operation: Text = ""
    """What the primary is doing to the VM, such as "migrating"."""
    reason: Text = ""
    former_members: tuple[Name, ...] = ()
    """Recent primaries, targets and replicas. Any may still have an instance or a record."""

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
        return len(self.replicas) // 2 + 1

    @property
    def is_live(self) -> bool:
        return self.state in ("running", "paused")

    @property
    def is_inactive(self) -> bool:
        """Whether no instance of the VM can be running."""
        return not (self.is_live or self.target)


@dataclass(frozen=True, slots=True)
class StoredVm:
    """What a member keeps on disk. It accepts no record of a term below `promised`."""

    vm: VmRecord
    promised: Count = 0
    incoming_lease: str = ""
    """The lease of the last migration to this member. No other member can restore this field."""


@message("Census")
class VmSync:
    """Tells the root which VM records a member stores. See `directory_sync`."""

    member: Name
    serial: Count
    vms: tuple[VmRecord, ...] = ()
    dropped: tuple[Id, ...] = ()
    whole: bool = False
    has_more: bool = False
    """Whether the latest whole sync goes on in later messages."""


@message("Rumour")
class VmChanged:
    """Gives the root a new record at once, so that a user's next command sees the change."""

    vm: VmRecord


@message("Update")
class UpdateVmRecord:
    """The latest record, from the root to a member that lacks it."""

    vm: VmRecord


@message("Forget")
class DropVmRecord:
    """Tells a member to delete its spare copy of a record, if the copy has this version."""

    id: Id
    version: tuple[Count, Count]


@message("Rehold", replicas="holders")
class ChangeReplicas:
    """The root's proposal of new replicas, which differ from the present ones by one member."""

    vm: VmRecord
    replicas: ReplicaAddresses
    is_forced: bool = False
    """Whether to do without a quorum, as the operator has forgotten the members that it needs."""


# The rest are requests and their replies.


@message("Enrol")
class RegisterVm:
    """Asks the root to reserve a new VM's name, and to choose its replicas."""

    id: Id
    name: VmName
    user: User


@message("Enrolled", replicas="holders")
class VmRegistered:
    """The reply to `RegisterVm`."""

    replicas: ReplicaAddresses


@message("Search")
class FindVms:
    """Asks the root for the VMs with a name or id, or for a page of all VMs in order of id."""

    name: str | None = None
    after: str = ""


@message("Entries")
class VmsFound:
    """The reply to `FindVms`, with the addresses of the live members that the records name."""

    vms: tuple[VmRecord, ...] = ()
    addresses: dict[Name, Address] = field(default_factory=dict)
    has_more: bool = False
    stranded: tuple[Id, ...] = ()
    """The VMs whose replicas are gone for good, or too many of them for a quorum."""


@message("Promise")
class RequestPromise:
    """Paxos's prepare: asks a replica to accept no record of an earlier term."""

    id: Id
    term: Count


@message("Accept")
class AcceptVmRecord:
    """Paxos's accept: asks a replica to store a record."""

    vm: VmRecord


@message("Ballot", stored="papers")
class VmVote:
    """A replica's reply to `RequestPromise` or `AcceptVmRecord`, with what it has stored."""

    granted: bool
    stored: StoredVm | None


@dataclass(frozen=True, slots=True)
class VmAction:
    """What a user wants done to a VM."""

    verb: VmVerb
    places: Places = ()
    strict: bool = False
    wait_s: DurationS = 0.0
    """How long to wait for a lease, or for the guest to shut down."""
    force: bool = False
    file: VmFilePath | None = None
    call: Annotated[str, Field(max_length=limits.VM_CALL_BYTES_MAX)] = ""


@dataclass(frozen=True, slots=True)
class LongRunningOperation:
    """A request that outlasts a call's timeout. The reply is `RetryLater` until it is done."""

    token: Id
    is_repeat: bool


@message("Obey", action="order")
class VmCommand(LongRunningOperation):
    """Asks a live VM's primary to carry out a user's action."""

    id: Id
    uid: Count
    action: VmAction


@message("Prepare", mode="entry", marker="mark")
class PrepareInstance(LongRunningOperation):
    """Asks a handover's target to launch an instance, which must not run yet."""

    vm: VmRecord
    lease: Id
    mode: LaunchMode
    marker: str = ""
    """A file that the target must find in the VM's folder, to prove that the folder is shared."""


@message("Load")
class ReceiveMigration(LongRunningOperation):
    """Asks the target to fetch a migrating guest, by connecting to `address` with the token."""

    lease: Id
    address: Address


@message("Bequeath")
class CommitHandover:
    """Commits or aborts a handover.

    With `vm`, starts the target instance. Without, cancels the target unless it has started.
    """

    id: Id
    lease: Lease
    version: tuple[Count, Count]
    vm: VmRecord | None = None


@message("Bury")
class DeleteVmFiles:
    """Asks a node to delete a VM's memory image, or all files of a destroyed VM."""

    vm: VmRecord


@message("Peek")
class ReadConsoleLog:
    """Asks a node for a VM's console output after a cursor."""

    vm: VmRecord
    cursor: Text = ""


@message("Outcome")
class VmResult:
    """The record after an operation. `text` is a warning, or the monitor's reply as JSON."""

    vm: VmRecord
    text: str = ""


@message("Excerpt")
class ConsoleChunk:
    """A piece of a VM's console log, and the cursor for the next piece."""

    data: bytes
    cursor: Text
    has_more: bool = False


@message("Unable", is_permanent="is_lasting")
class InstanceFailed:
    """A target's reply when its instance can't run. If permanent, no other node would do better."""

    text: str
    is_permanent: bool = False
    may_have_run: bool = False
    """Set by a migration's target that has lost its state, and so can't say that it never ran."""
