"""The datagrams.

Each carries state and not a change, so loss, duplication and reordering cost only time. pydantic
checks the annotations on receipt. Unknown fields and kinds are ignored so that releases can mix,
which means that a new field needs a default. Nothing changes a message once it is made.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from rackbank.banking.policy.file import CLASS_NAME_BYTES_MAX
from rackbank.topology import location

SUCCESSORS_MAX = 3
INTRODUCED_MAX = 8

Address = Annotated[str, Field(pattern=r"^(\[[0-9A-Za-z:.%_-]{2,61}\]|[0-9.]{7,15}):[0-9]{1,5}$")]
Name = Annotated[str, Field(pattern=location.NAME_PATTERN, max_length=location.NAME_CHARS_MAX)]
Location = Annotated[
    str, Field(pattern=location.LOCATION_PATTERN, max_length=location.LOCATION_BYTES_MAX)
]
ClassName = Annotated[str, Field(max_length=CLASS_NAME_BYTES_MAX)]
Depth = Annotated[int, Field(ge=0, le=location.DEPTH_MAX + 1)]
COUNT_MAX = 2**48 - 1
Count = Annotated[int, Field(ge=0, le=COUNT_MAX)]
Cpus = Annotated[float, Field(ge=0, le=1e15, allow_inf_nan=False)]
Tickets = Annotated[float, Field(ge=0, le=1e30, allow_inf_nan=False)]
Seconds = Annotated[float, Field(ge=0, le=86400, allow_inf_nan=False)]

Stamps = Annotated[tuple[Annotated[int, Field(ge=0, lt=2**63)], ...], Field(max_length=32)]
"""The version and hash of each signed document that the sender holds, in a row."""

Span = tuple[ClassName, ClassName | None]
"""Marks one part of a large message: it is complete for the classes whose names sort from the
first of these up to, but not including, the second. The last part has no second."""


@dataclass(frozen=True, slots=True)
class Card:
    """Who a member is."""

    name: Name
    address: Address
    location: Location
    cpus: Cpus
    incarnation: Count = 1
    manager_only: bool = False
    pid: Count = 0
    release: Annotated[str, Field(max_length=32)] = ""

    @property
    def rank(self) -> tuple[bool, str, str]:
        """The lower comes first."""
        return not self.manager_only, self.name, self.address


@dataclass(frozen=True, slots=True)
class Post:
    """Who holds a domain's seat, and who is next."""

    holder: Address
    term: Count
    successors: Annotated[tuple[Address, ...], Field(max_length=SUCCESSORS_MAX)] = ()


@dataclass(frozen=True, slots=True)
class Claim:
    """A member's case for holding a seat."""

    card: Card
    term: Count
    members: Count

    def beats(self, rival: "Claim") -> bool:
        """Members come first, so that one that was cut off alone never deposes a healthy root."""
        ours, theirs = (self.members, self.term), (rival.members, rival.term)
        return ours > theirs or (ours == theirs and self.card.rank < rival.card.rank)


@dataclass(slots=True)
class Report:
    """Up the tree, once a period: a node's tally, or the sum of a domain's."""

    depth: Depth
    """Of the manager's domain."""
    serial: Count
    term: Count
    """Of the seat that reports; 0 from a node."""
    members: Count
    lineage: int
    """A digest of the sender's lineage. The manager sends its own whenever they differ."""
    stamps: Stamps
    capacity: Cpus
    loads: dict[ClassName, tuple[Cpus, Cpus, Cpus]]
    capped: dict[ClassName, tuple[Cpus, Cpus, Cpus, Cpus]] = field(default_factory=dict)
    span: Span | None = None
    rolls: Count = 0
    """From a manager: a sum that changes whenever a roll at or beneath it does."""
    disk_failing: bool = False
    holdings: Count = 0
    """The stamp of what is registered on a node, or the sum of those beneath a manager."""
    released: bool = False
    unmanaged: Annotated[dict[ClassName, Cpus], Field(max_length=32)] = field(default_factory=dict)
    squeezed: dict[ClassName, tuple[Cpus, Cpus, Cpus, Cpus]] = field(default_factory=dict)


@dataclass(slots=True)
class Grant:
    """Down the tree, once a period."""

    depth: Depth
    term: Count
    answers: Count
    """The serial of the report that the tickets were worked out from."""
    wait_s: Seconds
    """Until the next report, which brings the whole tree into the root's phase."""
    stamps: Stamps
    cluster_capacity: Cpus | None = None
    """None while the manager has nothing to grant; the child goes on as it was."""
    tickets: dict[ClassName, Tickets] = field(default_factory=dict)
    quotas: dict[ClassName, tuple[Cpus, Cpus]] = field(default_factory=dict)
    span: Span | None = None
    held_s: Seconds | None = None
    """Now and then: how long ago the report arrived, so that the child can time the round trip."""


@dataclass(frozen=True, slots=True)
class Lineage:
    """Ahead of a grant: the posts of the manager's domain and those above, from depth `start`."""

    start: Depth
    posts: tuple[Post | None, ...]


@dataclass(frozen=True, slots=True)
class Join:
    """To any member: the sender seeks the manager of its domain at depth `top − 1`."""

    claim: Claim
    """To the seat at depth `top`, if the sender holds any."""
    top: Depth
    term_floor: Count
    """The least term that the manager may go on with, so that terms only rise."""
    lost: Address | None = None
    """The manager that the sender believes dead."""


@dataclass(frozen=True, slots=True)
class Welcome:
    """The sender manages the domain at `depth`. Any seat below that is the receiver's."""

    depth: Depth
    post: Post
    child_term: Count
    """The least term for the seat at `depth + 1`."""
    peers: Annotated[tuple[Address, ...], Field(max_length=INTRODUCED_MAX)] = ()
    """Siblings to remember until an `Introduction` comes."""
    incarnation: Count = 0
    """The least that the receiver may go on with. It has a lower one if it lost its disk."""


@dataclass(frozen=True, slots=True)
class Introduction:
    """Siblings, by which to find the others if the manager and all its successors die."""

    peers: Annotated[tuple[Address, ...], Field(max_length=INTRODUCED_MAX)]


@dataclass(frozen=True, slots=True)
class Outdated:
    """To a manager further up: the sender has known a higher term for its domain."""

    domain: Location
    term_floor: Count


@dataclass(frozen=True, slots=True)
class Refer:
    """Answers a `Join`: ask that member instead. Without one, the sender knows of no manager."""

    to: Address | None = None


@dataclass(frozen=True, slots=True)
class Refuse:
    """The receiver's name belongs to a live member at another address."""

    owner: Address


@dataclass(frozen=True, slots=True)
class Namesake:
    """From the root: `rival` has this name too. From the rival: how long it has been up."""

    name: Name
    rival: Address
    uptime_s: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None


@dataclass(frozen=True, slots=True)
class Yield:
    """From the manager above: the receiver has lost the seat at `depth` to a rival."""

    depth: Depth
    winner: Address
    term: Count


@dataclass(frozen=True, slots=True)
class Probe:
    """Tells which tree the sender is in, so that two trees find each other."""

    root: Address
    claim: Claim | None = None
    """Present when the root itself sends it."""
    step: Literal["first", "forwarded", "echo"] = "first"
    heard: bool = False
    """Whether it answers a probe of the receiver's, whose datagrams therefore get through."""


@dataclass(frozen=True, slots=True)
class Leave:
    """The sender gives up its link with the receiver, who need not wait for it to time out."""

    depth: Depth
    """Of the domain at the link's upper end."""
    to: Address | None = None
    """From above: the manager to join instead. Without one, the seat is vacant."""


@dataclass(frozen=True, slots=True)
class Announce:
    """The sender has just adopted a document, which the receiver need not wait a period for."""

    stamps: Stamps


@dataclass(frozen=True, slots=True)
class Ping:
    """To be sent straight back."""

    id: Count
    returning: bool = False


@dataclass(frozen=True, slots=True)
class Relay:
    """Another message, on its way round a broken link through a third member."""

    peer: Address
    """Whom it is for; or once it is `passed` on, whom it is from."""
    payload: bytes
    heard: bool = False
    """Whether its author has lately heard its addressee directly."""
    passed: bool = False


Message = (
    Report
    | Grant
    | Lineage
    | Join
    | Welcome
    | Introduction
    | Outdated
    | Refer
    | Refuse
    | Namesake
    | Yield
    | Probe
    | Leave
    | Announce
    | Ping
    | Relay
)
