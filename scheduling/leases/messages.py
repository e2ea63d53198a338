"""The messages of the lease protocol, between the allocator, nodes, and the owners of leases.

An *owner* is whatever asks for leases: a job's master, a user's session, or a VM that is starting.
Messages carry state rather than changes, and are repeated, so a lost one costs only time.
"""

import itertools
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from rackbank.common.serialization import message, serialized_as
from rackbank.hierarchy.wire.messages import Address, ClassName, Count, Location, MemberInfo, Name
from rackbank.policy.owners import Account, Owner
from rackbank.scheduling import limits
from rackbank.scheduling.leases.task_queue import RunnerInstruction, TaskOutcome, TaskUpdates
from rackbank.scheduling.resources import Resources


def _positive(size: Resources) -> Resources:
    if not 0 < min(size) <= max(size) < 2**60:
        raise ValueError("out of range")
    return size


Id = Annotated[str, Field(pattern=r"^[0-9a-z-]{1,40}$")]
PositiveResources = Annotated[Resources, AfterValidator(_positive)]
DurationS = Annotated[float, Field(ge=0, le=limits.SECONDS_MAX)]
TEXT_CHARS_MAX = 2000
Text = Annotated[str, Field(max_length=TEXT_CHARS_MAX)]
Label = Annotated[str, Field(pattern=limits.LABEL_PATTERN)]
Labels = Annotated[tuple[Label, ...], Field(max_length=limits.LABELS_MAX)]
Places = Annotated[tuple[Name | Location, ...], Field(max_length=limits.PLACES_MAX)]
UnixId = Annotated[int, Field(ge=0, lt=2**32 - 1)]
NodeResult = tuple[Name, Literal["succeeded", "failed", "bad"]]
"""How a task fared on a node, or "bad" if the job has found that the node fails what others run."""
PROGRAMS_PER_NODE_MAX = 64
FailedPrograms = Annotated[
    tuple[tuple[UnixId, Count, Count], ...], Field(max_length=PROGRAMS_PER_NODE_MAX)
]
"""What a bad node fails: each a uid, a program's hash, and how often the node has been avoided."""
LeaseSizes = Annotated[tuple[PositiveResources, ...], Field(max_length=limits.LEASES_PER_NODE_MAX)]


@dataclass(frozen=True, slots=True)
class User:
    """A Unix user, as identified by the member on which the user is logged in."""

    uid: UnixId
    gid: UnixId
    gids: tuple[UnixId, ...] = ()
    name: str = ""
    groups: tuple[str, ...] = ()
    """The names of `gids`, the primary group first. A group with no name has an empty one."""
    conditions: str = ""
    """What tasks inherit from the user's process, as `agents/children/conditions.py` writes it."""

    @property
    def label(self) -> str:
        return self.name or str(self.uid)

    @property
    def owner(self) -> Owner:
        groups = itertools.zip_longest(self.gids, self.groups)
        accounts = (Account(-1 if gid is None else gid, name or "") for gid, name in groups)
        return Owner(Account(self.uid, self.name), tuple(accounts))


@dataclass(frozen=True, slots=True)
class ResourceRequest:
    """The size of each lease that an owner wants, and the constraints on where the leases go."""

    service_class: ClassName
    size: Resources
    """Until the request is admitted, a 0 stands for the default."""
    places: Places = ()
    """Nodes and domains to prefer."""
    strict: bool = False
    """Whether `places` are required, not just preferred."""
    labels: Labels = ()
    together: bool = False
    """Whether the leases are a gang: they are all granted at once, or none is."""


@dataclass(frozen=True, slots=True)
class Lease:
    """CPU and memory set aside on one node for one owner."""

    id: Id
    owner: Id
    service_class: ClassName
    size: PositiveResources
    node: Name
    address: Address
    input: Count | None = None
    """For a job with inputs: the number of the input that the lease was placed for."""
    is_vm: bool = False
    """A VM's lease has no runner. Once it holds a QEMU instance, it ends only when that does."""


@message(cache_bytes="cache")
class NodeSpec:
    """What a member offers to the scheduler."""

    capacity: Resources
    labels: Labels = ()
    only_uid: UnixId | None = None
    """An agent that isn't root can run tasks only as its own user."""
    cache_bytes: Count = 0


@message(
    "Stock",
    member="card",
    spec="supply",
    interval_s="pace_s",
    job_sync_serial="listed",
    closed_reason="closed",
    vm_sync_serial="counted",
)
class NodeHeartbeat:
    """From every member to the allocator: the member's capacity and all its leases."""

    member: MemberInfo
    spec: NodeSpec
    leases: tuple[Lease, ...]
    interval_s: DurationS
    job_sync_serial: Count
    """This and `vm_sync_serial` let the root notice a missed sync; see `directory_sync.py`."""
    answered: tuple[str, ...] = ()
    """The leases requested since the last heartbeat. Any that isn't in `leases` was refused."""
    closed_reason: Text = ""
    """Why the node takes no new work, or "" if it does."""
    price: Annotated[float, Field(ge=0, le=1)] = 0.0
    """How congested the node is, from 0 to 1. Placement avoids nodes with a high price."""
    vm_sync_serial: Count = 0
    failed_programs: FailedPrograms = ()
    """As the root last sent them. The node keeps them for the next root."""


@serialized_as("Turnover")
@dataclass(slots=True)
class ShortHeartbeat:
    """From a node to the root, when only its set of leases has changed. The commonest message."""

    node: str
    leases: tuple[str, ...]
    answered: tuple[str, ...] = ()


@message("Guidance", interval_s="pace_s", resync_jobs="relist", resync_vms="recount")
class HeartbeatResponse:
    """From the root to a member that must change its heartbeats, or send all its records again."""

    interval_s: DurationS
    """How often to send a `NodeHeartbeat` when nothing changes."""
    resync_jobs: bool = False
    resync_vms: bool = False
    takes_pieces: bool = False
    """Whether a whole sync may span messages. Release 0.5 takes the first for all of it."""
    failed_programs: FailedPrograms = ()


@message("Book")
class CreateLease:
    """From the allocator to a node: create a lease, or resize an existing one."""

    lease: Lease
    user: User
    lifetime_s: DurationS
    """The lease expires if it isn't renewed for this long."""
    resize: bool = False


@message("Evict")
class EvictLease:
    """From the allocator to a node: preempt a lease."""

    lease: Id


@message("Ask", resources="need", backlog_serial="backlog")
class AllocateRequest:
    """From an owner to the allocator: how many more leases the owner wants, and of what kind."""

    owner: Id
    epoch: Count
    """Rises each time the owner is replaced."""
    user: User
    resources: ResourceRequest
    more: Annotated[int, Field(ge=0, le=limits.LEASES_MAX)]
    """The leases wanted beyond those that the owner has seen. For a framework, offers."""
    lifetime_s: DurationS
    age_s: float = 0.0
    """Keeps the request's place in the queue when the root or the owner is replaced."""
    seen: tuple[Id, ...] = ()
    """Acknowledges leases that were in an `AllocateResponse`."""
    avoid: tuple[Name, ...] = ()
    resizes: dict[Id, PositiveResources] = field(default_factory=dict)
    is_framework: bool = False
    repeat: bool = False
    """Asks for a response even if nothing has changed, with all unacknowledged leases."""
    backlog_serial: Count = 0
    """For a job with inputs: the serial of its last `InputBacklog`. Otherwise 0."""
    is_vm: bool = False
    name: Annotated[str, Field(max_length=limits.NAME_CHARS_MAX)] = ""
    """For a session: the name under which `rackbank jobs` lists it."""
    program: Count = 0
    """For a job: a hash of what it runs, by which the root compares jobs to find bad nodes."""
    results: tuple[NodeResult, ...] = ()
    """Those since the last request."""


@message("Withdraw")
class WithdrawRequest:
    """From an owner to the allocator: cancel the owner's request, and release all its leases."""

    owner: Id
    epoch: Count
    results: tuple[NodeResult, ...] = ()


@message()
class JudgeFailure:
    """Asks the root whether an attempt's node is to blame for its failure. It may be repeated."""

    owner: Id
    attempt: Count
    node: Name
    seconds: float
    """How long the attempt ran."""


@message()
class FailureVerdict:
    """The reply to `JudgeFailure`."""

    verdict: Literal["counted", "excused", "pending"]


@dataclass(frozen=True, slots=True)
class Offer:
    """The free resources of one node, offered to a framework."""

    id: Id
    node: Name
    location: Location
    labels: Labels
    size: PositiveResources


@message("Verdict", fair_share="due", is_warm="settled")
class AllocateResponse:
    """From the allocator to an owner: new leases and offers, and the state of the request."""

    owner: Id
    leases: tuple[Lease, ...] = ()
    """The leases that the owner hasn't acknowledged yet."""
    fair_share: Count | None = None
    """How many leases the owner should keep, if it is above its fair share while others wait."""
    recalled: tuple[Id, ...] = ()
    """Leases to release between tasks, mostly because their nodes are reserved or closed."""
    offers: tuple[Offer, ...] = ()
    refused: tuple[Id, ...] = ()
    """Offers that the framework accepted, but that gave it no lease."""
    reason: Text = ""
    """Why the request is waiting."""
    is_warm: bool = True
    """False from a new allocator, which may not know of all the owner's leases yet."""
    lacks_backlog: bool = False
    """Asks the job's master for its whole `InputBacklog`."""
    has_no_node: bool = False
    """For a VM: whether no open node could hold the lease, even if the node were empty."""
    needs_avoided: tuple[Name, ...] = ()
    """The request's `avoid`, if the other open nodes couldn't serve it even if they were empty."""


@message("Choose")
class OfferResponse:
    """From a framework to the allocator: the leases to take from an offer, or none to decline.

    The leases' ids are the offer's id with "-0", "-1" and so on.
    """

    owner: Id
    offer: Id
    sizes: LeaseSizes = ()
    refuse_s: DurationS = 0.0


@message("Direct")
class RenewLease:
    """From an owner to a node: keep a lease alive, and pass an instruction to its runner."""

    lease: Id
    owner: Id
    instruction: RunnerInstruction


@message("Release")
class ReleaseLease:
    """From an owner or the allocator to a node: end a lease."""

    lease: Id
    owner: Id
    epoch: Count


@message("Account", updates="tidings")
class LeaseStatus:
    """From a node to an owner: the state of a lease, with any updates from its runner."""

    lease: Id
    owner: Id
    size: Resources
    updates: TaskUpdates | None = None
    evicted: bool = False


@message("Over")
class LeaseEnded:
    """From a node to an owner: a lease is over. `outcome` is that of any task that was running."""

    lease: Id
    owner: Id
    outcome: TaskOutcome
    reason: Text
