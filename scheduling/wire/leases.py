"""Between the allocator, nodes, and the owners of leases.

Each is repeated, and carries state and not a change, so a loss costs only time.
"""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import AfterValidator, Field

from rackbank.hierarchy.wire.messages import Address, Card, ClassName, Count, Location, Name
from rackbank.scheduling import limits
from rackbank.scheduling.node.task_queue import Instruction, Outcome, Tidings
from rackbank.scheduling.resources import Size


def _positive(size: Size) -> Size:
    if not 0 < min(size) <= max(size) < 2**60:
        raise ValueError("out of range")
    return size


Id = Annotated[str, Field(pattern=r"^[0-9a-z-]{1,40}$")]
Piece = Annotated[Size, AfterValidator(_positive)]
Span = Annotated[float, Field(ge=0, le=limits.SECONDS_MAX)]
TEXT_CHARS_MAX = 2000
Text = Annotated[str, Field(max_length=TEXT_CHARS_MAX)]
Label = Annotated[str, Field(pattern=limits.LABEL_PATTERN)]
Labels = Annotated[tuple[Label, ...], Field(max_length=limits.LABELS_MAX)]
Places = Annotated[tuple[Name | Location, ...], Field(max_length=limits.PLACES_MAX)]
AccountId = Annotated[int, Field(ge=0, lt=2**32 - 1)]


@dataclass(frozen=True, slots=True)
class User:
    """As the member that they are logged in to vouches for them."""

    uid: AccountId
    gid: AccountId
    gids: tuple[AccountId, ...] = ()
    name: str = ""
    groups: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Need:
    """What each lease of a request must be."""

    service_class: ClassName
    size: Size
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
    size: Piece
    node: Name
    address: Address
    input: Count | None = None
    """The number of the job's input that it was placed for."""
    is_vm: bool = False
    """Then it has no runner. Once an instance is in it, it ends only with that."""


@dataclass(frozen=True, slots=True)
class Supply:
    """What a member has to lease."""

    capacity: Size
    labels: Labels = ()
    only_uid: AccountId | None = None
    """An agent that isn't root can run tasks only as its own user."""
    cache: Count = 0
    """Bytes."""


@dataclass(frozen=True, slots=True)
class Stock:
    """From every member to the allocator."""

    card: Card
    supply: Supply
    leases: tuple[Lease, ...]
    pace_s: Span
    listed: Count
    """The serial of its last `Listing`."""
    answered: tuple[str, ...] = ()
    """The bookings that it has seen since it last spoke. Any not among its leases was refused."""
    closed: Text = ""
    """Why it takes no work."""
    price: Annotated[float, Field(ge=0, le=1)] = 0.0
    counted: Count = 0
    """The serial of its last `Census`."""


@dataclass(slots=True)
class Turnover:
    """A short `Stock`, for when leases have only come and gone. It is the root's commonest."""

    node: str
    leases: tuple[str, ...]
    answered: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Guidance:
    pace_s: Span
    """How often to send a `Stock` when nothing changes."""
    relist: bool = False
    recount: bool = False


@dataclass(frozen=True, slots=True)
class Book:
    """Asks a node for a lease, or for another size of one that it has."""

    lease: Lease
    user: User
    lifetime_s: Span
    resize: bool = False


@dataclass(frozen=True, slots=True)
class Evict:
    lease: Id


@dataclass(frozen=True, slots=True)
class Ask:
    """From an owner to the allocator."""

    owner: Id
    epoch: Count
    user: User
    need: Need
    more: Annotated[int, Field(ge=0, le=limits.LEASES_MAX)]
    """Leases beyond those that it has seen; or from a framework, offers."""
    lifetime_s: Span
    age_s: float = 0.0
    """Keeps its place in the queue when the root or the owner is replaced."""
    seen: tuple[Id, ...] = ()
    avoid: tuple[Name, ...] = ()
    resizes: dict[Id, Piece] = field(default_factory=dict)
    is_framework: bool = False
    repeat: bool = False
    backlog: Count = 0
    """For a job with inputs: the serial of its last `Backlog`."""
    is_vm: bool = False


@dataclass(frozen=True, slots=True)
class Withdraw:
    owner: Id
    epoch: Count


@dataclass(frozen=True, slots=True)
class Offer:
    id: Id
    node: Name
    location: Location
    labels: Labels
    size: Piece


@dataclass(frozen=True, slots=True)
class Verdict:
    """From the allocator to an owner."""

    owner: Id
    leases: tuple[Lease, ...] = ()
    """Those that it has yet to say that it has seen."""
    due: Count | None = None
    """While others wait for their share: how many leases it should keep."""
    recalled: tuple[Id, ...] = ()
    """On nodes that are being cleared for another request."""
    offers: tuple[Offer, ...] = ()
    refused: tuple[Id, ...] = ()
    """Offers that were accepted in vain."""
    reason: Text = ""
    """Why it waits."""
    settled: bool = True
    """False from a new allocator, which may not have heard of all its leases."""
    lacks_backlog: bool = False
    has_no_node: bool = False
    """Whether no open node could hold its lease, even an empty one."""


@dataclass(frozen=True, slots=True)
class Choose:
    """A framework's answer to an offer. Its leases are named after that."""

    owner: Id
    offer: Id
    sizes: Annotated[tuple[Piece, ...], Field(max_length=limits.LEASES_PER_NODE_MAX)] = ()
    refuse_s: Span = 0.0


@dataclass(frozen=True, slots=True)
class Direct:
    """From an owner to a node. It renews the lease."""

    lease: Id
    owner: Id
    instruction: Instruction


@dataclass(frozen=True, slots=True)
class Release:
    lease: Id
    owner: Id
    epoch: Count


@dataclass(frozen=True, slots=True)
class Account:
    """From a node to an owner."""

    lease: Id
    owner: Id
    size: Size
    tidings: Tidings | None = None
    evicted: bool = False


@dataclass(frozen=True, slots=True)
class Over:
    lease: Id
    owner: Id
    outcome: Outcome
    """For a task that was running."""
    reason: Text
