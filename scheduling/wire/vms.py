"""A VM's record, and what members say of it."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from rackbank.hierarchy.wire.messages import Address, ClassName, Count, Name
from rackbank.scheduling import limits
from rackbank.scheduling.wire.jobs import Holders
from rackbank.scheduling.wire.leases import Id, Labels, Lease, Places, Span, Text, User

VmName = Annotated[str, Field(pattern=limits.VM_NAME_PATTERN)]
FilePath = Annotated[str, Field(pattern=r"^/[^\x00]*$", max_length=limits.VM_TEXT_BYTES_MAX)]
Port = Annotated[int, Field(ge=0, le=65535)]
Ports = Annotated[tuple[tuple[Port, Port], ...], Field(max_length=limits.VM_PORTS_MAX)]
"""Each a node's port, or 0 for any, and the guest's."""
Traits = Annotated[dict[Text, Text], Field(max_length=16)]

State = Literal["starting", "running", "paused", "suspended", "stopped", "destroyed"]
Entry = Literal["create", "boot", "resume", "migrate"]
"""How an instance comes by its guest."""
Verb = Literal[
    "start", "pause", "unpause", "suspend", "resume", "migrate", "shutdown", "destroy", "call"
]


@dataclass(frozen=True, slots=True)
class Design:
    """What a user asks for."""

    name: VmName
    service_class: ClassName
    disk: FilePath
    folder: FilePath
    """Its own folder is made in this."""
    cores: Annotated[int, Field(ge=1, le=limits.VM_CORES_MAX)]
    memory: Annotated[int, Field(ge=limits.VM_MEMORY_MIN, le=limits.VM_MEMORY_MAX)]
    millicores: Count = 0
    """Of its lease. 0 for its cores, or a whole node where nodes are smaller."""
    labels: Labels = ()
    ports: Ports = ()
    kernel: FilePath | None = None
    initrd: FilePath | None = None
    append: Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=limits.VM_TEXT_BYTES_MAX)] = ""


@dataclass(frozen=True, slots=True)
class Vm:
    """Of two records of one VM, the greater version is the truth."""

    id: Id
    design: Design
    user: User
    created_at: float
    holders: Holders
    keeper: Name
    """The one member that may write the next record of this term."""
    term: Count = 1
    serial: Count = 1
    changed_at: float = 0.0
    state: State = "starting"
    node: str = ""
    """Where it runs, or last did."""
    lease: str = ""
    """Names the one instance that may run."""
    heir: Lease | None = None
    """That of an instance that it is being handed to. Meanwhile its own must not run."""
    pid: Count = 0
    ports: Ports = ()
    traits: Traits = field(default_factory=dict)
    """What its first instance was like, and so every later one must be."""
    image: Annotated[str, Field(max_length=2 * limits.VM_TEXT_BYTES_MAX)] | None = None
    image_id: str = ""
    """The file that it is suspended to, and what heads that."""
    task: Text = ""
    """What its keeper is doing to it."""
    reason: Text = ""
    formers: tuple[Name, ...] = ()
    """Its latest former keepers, heirs and holders. Any may still have an instance or a record."""

    @property
    def version(self) -> tuple[int, int]:
        return self.term, self.serial

    @property
    def name(self) -> str:
        return self.design.name

    @property
    def folder(self) -> str:
        return f"{self.design.folder.rstrip('/')}/{self.name}-{self.id}"

    @property
    def quorum(self) -> int:
        return len(self.holders) // 2 + 1

    @property
    def is_live(self) -> bool:
        return self.state in ("running", "paused")

    @property
    def is_at_rest(self) -> bool:
        """Whether no instance of it can be running."""
        return not (self.is_live or self.heir)


@dataclass(frozen=True, slots=True)
class Papers:
    """What a member keeps on disk."""

    vm: Vm
    promised: Count = 0
    """It votes for no record of an earlier term."""


@dataclass(frozen=True, slots=True)
class Census:
    """From a member to the root."""

    member: Name
    serial: Count
    vms: tuple[Vm, ...] = ()
    dropped: tuple[Id, ...] = ()
    whole: bool = False


@dataclass(frozen=True, slots=True)
class Rumour:
    """To the root, so that a user's next question finds what the last one did."""

    vm: Vm


@dataclass(frozen=True, slots=True)
class Update:
    """From the root, to a member that lacks the latest record."""

    vm: Vm


@dataclass(frozen=True, slots=True)
class Forget:
    id: Id
    version: tuple[Count, Count]


@dataclass(frozen=True, slots=True)
class Rehold:
    """From the root: these would be better holders. They differ from the present ones by one."""

    vm: Vm
    holders: Holders


# What follows is asked and answered.


@dataclass(frozen=True, slots=True)
class Enrol:
    """Asks the root for a name, and for holders."""

    id: Id
    name: VmName
    user: User


@dataclass(frozen=True, slots=True)
class Enrolled:
    holders: Holders


@dataclass(frozen=True, slots=True)
class Search:
    """Asks the root for the VMs of that name or id; or for a page of all, by id."""

    name: str | None = None
    after: str = ""


@dataclass(frozen=True, slots=True)
class Entries:
    vms: tuple[Vm, ...] = ()
    addresses: dict[Name, Address] = field(default_factory=dict)
    """Of the members that they name, and that answer."""
    has_more: bool = False


@dataclass(frozen=True, slots=True)
class Promise:
    id: Id
    term: Count


@dataclass(frozen=True, slots=True)
class Accept:
    vm: Vm


@dataclass(frozen=True, slots=True)
class Ballot:
    granted: bool
    papers: Papers | None


@dataclass(frozen=True, slots=True)
class Order:
    """What a user wants done to a VM."""

    verb: Verb
    places: Places = ()
    strict: bool = False
    wait_s: Span = 0.0
    """For a lease, or for the guest to shut down."""
    force: bool = False
    file: FilePath | None = None
    call: Annotated[str, Field(max_length=limits.VM_CALL_BYTES_MAX)] = ""


@dataclass(frozen=True, slots=True)
class Lasting:
    """A question that takes long. It is answered by `NotNow` until it is done."""

    token: Id
    is_repeat: bool


@dataclass(frozen=True, slots=True)
class Obey(Lasting):
    id: Id
    uid: Count
    order: Order


@dataclass(frozen=True, slots=True)
class Prepare(Lasting):
    """Asks a node for an instance, which is not to run yet."""

    vm: Vm
    lease: Id
    entry: Entry
    mark: str = ""
    """The name of a file that the node must find in the VM's folder."""


@dataclass(frozen=True, slots=True)
class Load(Lasting):
    """Has it fetch a migrating guest, by calling with the token."""

    lease: Id
    address: Address


@dataclass(frozen=True, slots=True)
class Bequeath:
    """With a record that names the heir, has that run. Without, has it never run, if it hasn't."""

    id: Id
    lease: Lease
    version: tuple[Count, Count]
    vm: Vm | None = None


@dataclass(frozen=True, slots=True)
class Bury:
    """Answered by `Done` once the node has removed a VM's memory, or if destroyed, all files."""

    vm: Vm


@dataclass(frozen=True, slots=True)
class Peek:
    vm: Vm
    cursor: Text = ""


@dataclass(frozen=True, slots=True)
class Outcome:
    vm: Vm
    text: str = ""
    """A monitor's reply as JSON, or a warning."""


@dataclass(frozen=True, slots=True)
class Excerpt:
    """Of a console's log."""

    data: bytes
    cursor: Text
    has_more: bool = False


@dataclass(frozen=True, slots=True)
class Unable:
    text: str
    is_lasting: bool = False
    """Whether no other node would do better."""
