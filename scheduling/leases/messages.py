"""Between the allocator, nodes, and the owners of leases.

Each is repeated, and carries state and not a change, so a loss costs only time.
"""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import AfterValidator, Field

from rackbank.common.serialization import serialized_as
from rackbank.hierarchy.wire.messages import Address, ClassName, Count, Location, MemberInfo, Name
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


@dataclass(frozen=True, slots=True)
class User:
    """As the member that they are logged in to vouches for them."""

    uid: UnixId
    gid: UnixId
    gids: tuple[UnixId, ...] = ()
    name: str = ""
    groups: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ResourceRequest:
    """What each lease of a request must be."""

    service_class: ClassName
    size: Resources
    """A 0 stands for the default, until the request is admitted."""
    places: Places = ()
    """Nodes and domains to prefer."""
    strict: bool = False
    """Whether no other place will do."""
    labels: Labels = ()
    together: bool = False


@dataclass(frozen=True, slots=True)
class Lease:
    id: Id
    owner: Id
    service_class: ClassName
    size: PositiveResources
    node: Name
    address: Address
    input: Count | None = None
    """The number of the job's input that it was placed for."""
    is_vm: bool = False
    """Then it has no runner. Once an instance is in it, it ends only with that."""


@serialized_as(cache_bytes="cache")
@dataclass(frozen=True, slots=True)
class NodeSpec:
    """What a member has to lease."""

    capacity: Resources
    labels: Labels = ()
    only_uid: UnixId | None = None
    """An agent that isn't root can run tasks only as its own user."""
    cache_bytes: Count = 0
    """Bytes."""


@serialized_as(
    "Stock",
    member="card",
    spec="supply",
    interval_s="pace_s",
    job_sync_serial="listed",
    closed_reason="closed",
    vm_sync_serial="counted",
)
@dataclass(frozen=True, slots=True)
class NodeHeartbeat:
    """From every member to the allocator."""

    member: MemberInfo
    spec: NodeSpec
    leases: tuple[Lease, ...]
    interval_s: DurationS
    job_sync_serial: Count
    """The serial of its last `JobSync`."""
    answered: tuple[str, ...] = ()
    """The bookings that it has seen since it last spoke. Any not among its leases was refused."""
    closed_reason: Text = ""
    """Why it takes no work."""
    price: Annotated[float, Field(ge=0, le=1)] = 0.0
    vm_sync_serial: Count = 0
    """The serial of its last `Census`."""


@serialized_as("Turnover")
@dataclass(slots=True)
class ShortHeartbeat:
    """A short `NodeHeartbeat`, for when leases have only come and gone. It is the root's commonest."""

    node: str
    leases: tuple[str, ...]
    answered: tuple[str, ...] = ()


@serialized_as("Guidance", interval_s="pace_s", resync_jobs="relist", resync_vms="recount")
@dataclass(frozen=True, slots=True)
class HeartbeatResponse:
    interval_s: DurationS
    """How often to send a `NodeHeartbeat` when nothing changes."""
    resync_jobs: bool = False
    resync_vms: bool = False


@serialized_as("Book")
@dataclass(frozen=True, slots=True)
class CreateLease:
    """Asks a node for a lease, or for another size of one that it has."""

    lease: Lease
    user: User
    lifetime_s: DurationS
    resize: bool = False


@serialized_as("Evict")
@dataclass(frozen=True, slots=True)
class EvictLease:
    lease: Id


@serialized_as("Ask", resources="need", backlog_serial="backlog")
@dataclass(frozen=True, slots=True)
class AllocateRequest:
    """From an owner to the allocator."""

    owner: Id
    epoch: Count
    user: User
    resources: ResourceRequest
    more: Annotated[int, Field(ge=0, le=limits.LEASES_MAX)]
    """Leases beyond those that it has seen; or from a framework, offers."""
    lifetime_s: DurationS
    age_s: float = 0.0
    """Keeps its place in the queue when the root or the owner is replaced."""
    seen: tuple[Id, ...] = ()
    avoid: tuple[Name, ...] = ()
    resizes: dict[Id, PositiveResources] = field(default_factory=dict)
    is_framework: bool = False
    repeat: bool = False
    backlog_serial: Count = 0
    """For a job with inputs: the serial of its last `Backlog`."""
    is_vm: bool = False


@serialized_as("Withdraw")
@dataclass(frozen=True, slots=True)
class WithdrawRequest:
    owner: Id
    epoch: Count


@dataclass(frozen=True, slots=True)
class Offer:
    id: Id
    node: Name
    location: Location
    labels: Labels
    size: PositiveResources


@serialized_as("Verdict", fair_share="due", is_warm="settled")
@dataclass(frozen=True, slots=True)
class AllocateResponse:
    """From the allocator to an owner."""

    owner: Id
    leases: tuple[Lease, ...] = ()
    """Those that it has yet to say that it has seen."""
    fair_share: Count | None = None
    """While others wait for their share: how many leases it should keep."""
    recalled: tuple[Id, ...] = ()
    """On nodes that are being cleared for another request."""
    offers: tuple[Offer, ...] = ()
    refused: tuple[Id, ...] = ()
    """Offers that were accepted in vain."""
    reason: Text = ""
    """Why it waits."""
    is_warm: bool = True
    """False from a new allocator, which may not have heard of all its leases."""
    lacks_backlog: bool = False
    has_no_node: bool = False
    """Whether no open node could hold its lease, even an empty one."""


@serialized_as("Choose")
@dataclass(frozen=True, slots=True)
class OfferResponse:
    """A framework's answer to an offer. Its leases are named after that."""

    owner: Id
    offer: Id
    sizes: Annotated[
        tuple[PositiveResources, ...], Field(max_length=limits.LEASES_PER_NODE_MAX)
    ] = ()
    refuse_s: DurationS = 0.0


@serialized_as("Direct")
@dataclass(frozen=True, slots=True)
class RenewLease:
    """From an owner to a node. It renews the lease."""

    lease: Id
    owner: Id
    instruction: RunnerInstruction


@serialized_as("Release")
@dataclass(frozen=True, slots=True)
class ReleaseLease:
    lease: Id
    owner: Id
    epoch: Count


@serialized_as("Account", updates="tidings")
@dataclass(frozen=True, slots=True)
class LeaseStatus:
    """From a node to an owner."""

    lease: Id
    owner: Id
    size: Resources
    updates: TaskUpdates | None = None
    evicted: bool = False


@serialized_as("Over")
@dataclass(frozen=True, slots=True)
class LeaseEnded:
    lease: Id
    owner: Id
    outcome: TaskOutcome
    """For a task that was running."""
    reason: Text
