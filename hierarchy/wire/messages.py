"""The messages that members send each other as UDP datagrams.

Each message carries state and not a change, so loss, duplication and reordering cost only time.
pydantic checks the annotations on receipt. Unknown fields and kinds are ignored so that releases
can mix, which means that a new field needs a default. A message is never changed once it is sent.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from rackbank.common.serialization import keys_of, message, serialized_as
from rackbank.policy.templates import CLASS_NAME_BYTES_MAX
from rackbank.topology import location

SUCCESSORS_MAX = 3
SIBLINGS_MAX = 8
PACE_MAX = 120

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
Offset = Annotated[float, Field(ge=-1e30, le=1e30, allow_inf_nan=False)]
Seconds = Annotated[float, Field(ge=0, le=86400, allow_inf_nan=False)]
Periods = Annotated[int, Field(ge=1, le=PACE_MAX)]
"""A pace: the periods between one child's reports."""

DocumentVersions = Annotated[
    tuple[Annotated[int, Field(ge=0, lt=2**63)], ...], Field(max_length=32)
]
"""The version and hash of each kind of signed document that the sender holds, flattened."""

Span = tuple[ClassName, ClassName | None]
"""Marks one part of a large message. The part is complete for the classes whose names sort from the
first name up to, but not including, the second. The last part has no second name."""


@dataclass(frozen=True, slots=True)
class MemberInfo:
    """A member's identity, address, location and size."""

    name: Name
    address: Address
    location: Location
    cpus: Cpus
    incarnation: Count = 1
    """Rises each time that the member starts."""
    manager_only: bool = False
    pid: Count = 0
    release: Annotated[str, Field(max_length=32)] = ""

    @property
    def rank(self) -> tuple[bool, str, str]:
        """The order of preference for a seat: the member with the lower rank comes first."""
        return not self.manager_only, self.name, self.address


@message(address="holder")
class ManagerInfo:
    """The manager of a domain, its term, and the members that are next in line for the seat."""

    address: Address
    term: Count
    successors: Annotated[tuple[Address, ...], Field(max_length=SUCCESSORS_MAX)] = ()


@message(member="card")
class Candidacy:
    """What is compared when two members hold the same seat: their terms and member counts."""

    member: MemberInfo
    term: Count
    members: Count

    def beats(self, other: "Candidacy") -> bool:
        """Member counts come first, so that an isolated member never deposes a healthy root."""
        ours, theirs = (self.members, self.term), (other.members, other.term)
        return ours > theirs or (ours == theirs and self.member.rank < other.member.rank)


@serialized_as(
    ancestors_digest="lineage",
    document_versions="stamps",
    quota_claims="capped",
    members_digest="rolls",
    inventory_digest="holdings",
    contention="squeezed",
)
@dataclass(slots=True)
class Report:
    """Up the tree, once a period: a node's CPU usage and demand, or a domain's sums of those.

    `capacity` and the tables by class are the fields of a `UsageReport`, which explains them.
    """

    depth: Depth
    """The depth of the receiving manager's domain."""
    serial: Count
    term: Count
    """The term of the seat that reports; 0 from a node."""
    members: Count
    ancestors_digest: int
    """A digest of the sender's `AncestorTable`. If it differs, the manager sends its own table."""
    document_versions: DocumentVersions
    capacity: Cpus
    loads: dict[ClassName, tuple[Cpus, Cpus, Cpus]]
    quota_claims: dict[ClassName, tuple[Cpus, Cpus, Cpus, Cpus]] = field(default_factory=dict)
    span: Span | None = None
    members_digest: Count = 0
    """From a manager: a sum that changes whenever a member list at or beneath it does."""
    disk_failing: bool = False
    inventory_digest: Count = 0
    """The digest of a node's inventory, or a sum of the digests beneath a manager."""
    released: bool = False
    """Whether the operator has run `rackbank release` on the node, so that it enforces nothing."""
    unmanaged: Annotated[dict[ClassName, Cpus], Field(max_length=32)] = field(default_factory=dict)
    contention: dict[ClassName, tuple[Cpus, Cpus, Cpus, Cpus]] = field(default_factory=dict)
    missed_at_pace: Count = 0
    """If no grant came during the sender's last turn: the pace that the sender was keeping."""
    slowest_pace: Periods = 1
    """From a manager: the slowest pace at or beneath it."""
    steps: dict[ClassName, tuple[Cpus, Tickets, Cpus, Tickets]] = field(default_factory=dict)
    unenforced_usage: dict[ClassName, Cpus] = field(default_factory=dict)
    requests: dict[ClassName, Cpus] = field(default_factory=dict)
    own_cores: dict[ClassName, Cpus] = field(default_factory=dict)
    managers_only: Count = 0
    """From a manager: how many of its `members` aren't nodes."""


@serialized_as(**keys_of(Report))
@dataclass(slots=True)
class StandbyReport(Report):
    """From a manager to its first successor, once a period: what the manager reported to itself.

    The manager's work runs on if its agent dies, and no other member would know that usage.
    """


@serialized_as(report_serial="answers", document_versions="stamps", timeout_factor="patience")
@dataclass(slots=True)
class Grant:
    """Down the tree, once a period: the tickets and quotas for a child, by class."""

    depth: Depth
    term: Count
    report_serial: Count
    """The serial of the report that the tickets were computed from."""
    wait_s: Seconds
    """The time until the next report is due, which brings the whole tree into the root's phase."""
    document_versions: DocumentVersions
    cluster_capacity: Cpus | None = None
    """None while the manager has nothing to grant; the child then keeps its last allocation."""
    tickets: dict[ClassName, Tickets] = field(default_factory=dict)
    quotas: dict[ClassName, tuple[Cpus, Cpus]] = field(default_factory=dict)
    span: Span | None = None
    held_s: Seconds | None = None
    """In some grants: how long ago the report arrived, for the child to time the round trip."""
    pace: Periods = 1
    timeout_factor: Periods = 1
    """A factor for the child's timeouts, from a manager whose own manager has slowed it."""
    offsets: dict[ClassName, Offset] = field(default_factory=dict)
    quota_terms: dict[ClassName, tuple[Cpus, Cpus, Seconds]] = field(default_factory=dict)
    shares: dict[ClassName, tuple[Cpus, Cpus]] = field(default_factory=dict)


@message("Lineage", managers="posts")
class AncestorManagers:
    """From a manager to a child: the managers of the child's domains, from depth `start` down."""

    start: Depth
    managers: tuple[ManagerInfo | None, ...]


@message(candidacy="claim", lost_manager="lost")
class Join:
    """To any member: the sender is looking for the manager of its domain at depth `top − 1`."""

    candidacy: Candidacy
    """For the seat at depth `top`, if the sender holds any seat."""
    top: Depth
    term_floor: Count
    """The lowest term that the manager may continue with, so that terms only rise."""
    lost_manager: Address | None = None
    """The manager that the sender believes to be dead."""
    paced: bool = False
    """Whether the sender follows a pace. Release 0.5 would take a long wait for a dead manager."""


@message("Welcome", manager="post")
class JoinAccepted:
    """Answers a `Join`: the sender manages the domain at `depth`, and the receiver any below."""

    depth: Depth
    manager: ManagerInfo
    child_term: Count
    """The lowest term for the seat at `depth + 1`."""
    peers: Annotated[tuple[Address, ...], Field(max_length=SIBLINGS_MAX)] = ()
    """Siblings to remember until a `SiblingList` comes."""
    incarnation: Count = 0
    """The lowest incarnation for the receiver, whose own is lower if it has lost its disk."""
    pace: Periods = 1


@message("Introduction")
class SiblingList:
    """From a manager to a child: siblings to turn to if the manager and all its successors die."""

    peers: Annotated[tuple[Address, ...], Field(max_length=SIBLINGS_MAX)]


@message("Outdated")
class StaleTerm:
    """To a manager further up: the sender has seen a higher term for the manager's domain."""

    domain: Location
    term_floor: Count


@message("Refer")
class Redirect:
    """Answers a `Join`: ask this other member. With None, the sender knows of no manager."""

    to: Address | None = None
    pace: Periods = 1
    """The pace at which to go on asking."""


@message("Refuse")
class NameTaken:
    """Answers a `Join`: the receiver's name belongs to a live member at another address."""

    owner: Address


@message("Namesake", other="rival")
class NameConflict:
    """Tells a member that the member at address `other` has the same name.

    The root sends the message to both, and each then sends it to the other with its uptime.
    """

    name: Name
    other: Address
    uptime_s: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None


@message("Yield")
class StepDown:
    """From the manager above: the receiver has lost the seat at `depth` to another member."""

    depth: Depth
    winner: Address
    term: Count


@message(candidacy="claim")
class Probe:
    """Says which tree the sender is in, so that two trees of one cluster find each other."""

    root: Address
    candidacy: Candidacy | None = None
    """Present when the root itself sends the probe."""
    step: Literal["first", "forwarded", "echo"] = "first"
    """A member of another tree forwards a probe to its root. One of the same tree echoes it."""
    heard: bool = False
    """Whether this answers a probe from the receiver, whose datagrams therefore get through."""
    pace: Periods = 1
    """From a root: the pace at which to join it."""


@dataclass(frozen=True, slots=True)
class Leave:
    """The sender ends its link with the receiver, which need not wait for the link to time out."""

    depth: Depth
    """The depth of the domain at the link's upper end."""
    to: Address | None = None
    """From a manager: the manager to join instead, or None if the seat is vacant."""


@message("Announce", document_versions="stamps")
class DocumentsChanged:
    """The sender has just adopted a document, which the receiver can fetch at once."""

    document_versions: DocumentVersions


@message(is_reply="returning")
class Ping:
    """An echo request, or its reply, by which a member times a round trip."""

    id: Count
    is_reply: bool = False


@message(forwarded="passed")
class Relay:
    """Wraps another message, which goes around a broken link through a third member."""

    peer: Address
    """The addressee on the way to the third member; the author once `forwarded` is set."""
    payload: bytes
    heard: bool = False
    """Whether the author has recently heard from the addressee directly."""
    forwarded: bool = False


_Routine = Report | StandbyReport | Grant | AncestorManagers | SiblingList | DocumentsChanged
_Election = Join | JoinAccepted | Redirect | Leave | Probe | StepDown | StaleTerm
Message = _Routine | _Election | NameTaken | NameConflict | Ping | Relay
