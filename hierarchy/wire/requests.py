"""Requests and their replies: what is too large for a datagram, or needs an answer.

Members exchange them over TCP.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from rackbank.hierarchy.signed.documents import Document
from rackbank.hierarchy.wire.messages import (
    Address,
    Card,
    ClassName,
    Count,
    Cpus,
    Location,
    Name,
    Seconds,
    Stamps,
    Tickets,
)
from rackbank.topology.blocks.holdings import Guest, Held
from rackbank.topology.blocks.index import PATH_BYTES_MAX
from rackbank.topology.text.inputs import FILE_BYTES_MAX, BadInput, Failure, RackbankError
from rackbank.topology.text.sizes import BYTES_MAX

State = Literal["alive", "suspect", "dead", "left"]
GONE = ("dead", "left")
Missing = Annotated[tuple[Address, ...], Field(max_length=64)]
"""Members that a root knew of when it took the seat with no roll. They stand for all that may be
beyond a partition."""
FilePath = Annotated[str, Field(pattern=r"^(/|(/[^/\x00]+)+)$", max_length=PATH_BYTES_MAX)]
Bytes = Annotated[int, Field(ge=0, le=BYTES_MAX)]
SOUNDED_MAX = 16
"""At once, as more would queue behind each other and seem far."""
HAPPENING_CHARS_MAX = 1000
DOCUMENTS_MAX = 16
"""In one reply."""


@dataclass(frozen=True, slots=True)
class Sighting:
    card: Card
    state: State


@dataclass(frozen=True, slots=True)
class Entry:
    """One child of a manager."""

    card: Card
    state: State
    domain: Location | None = None
    """None for a node."""
    term: Count = 0
    members: Count = 1
    sample: tuple[Sighting, ...] = ()
    """Some of a domain's members, its successors first, for when its manager is silent."""
    versions: Stamps = ()
    """Of the documents that a node last reported, in the order of their stamps."""
    disk_failing: bool = False
    released: bool = False


@dataclass(frozen=True, slots=True)
class Survey:
    """Asks for a domain's `Roll`."""

    domain: Location
    holding: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    """Asks to leave out the nodes whose summaries lack this key."""


@dataclass(frozen=True, slots=True)
class Roll:
    holder: Address | None
    """Who manages the domain, as far as the sender knows."""
    term: Count
    entries: tuple[Entry, ...]
    """From a member other than the holder, these are a successor's copy, or none."""
    missing: Missing = ()


@dataclass(frozen=True, slots=True)
class CopyRoll:
    """A manager's roll for a successor to keep, or the start of it for the manager above.

    If the receiver had one from an earlier manager, it answers with that, as a `Roll`.
    """

    domain: Location
    holder: Address
    entries: tuple[Entry, ...]
    tenure: Count = 0
    """The term at which the holder took the seat."""
    lifts: dict[ClassName, Tickets] = field(default_factory=dict)
    """The root's, so that a crowded `min` doesn't lapse while its successor finds them again."""
    missing: Missing = ()


@dataclass(frozen=True, slots=True)
class Forget:
    """Asks a domain's manager to drop these members and child domains, if they are gone."""

    domain: Location
    names: tuple[Name, ...]
    children: tuple[Location, ...] = ()
    missing: Missing = ()


@dataclass(frozen=True, slots=True)
class GetTotals:
    """Asks the root for its `Totals`; any other member answers with a `Roll` that names it."""


@dataclass(frozen=True, slots=True)
class Totals:
    capacity: Cpus
    usage: dict[ClassName, Cpus]
    demand: dict[ClassName, Cpus]
    throttled: dict[ClassName, Cpus]
    revision: str | None = None
    unmanaged: dict[ClassName, Cpus] = field(default_factory=dict)
    squeezed: dict[ClassName, tuple[Cpus, Cpus, Cpus, Cpus]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class GetParts:
    """Asks a domain's manager for its `Parts`."""

    domain: Location
    by_node: bool = False
    """Otherwise the nodes that it manages itself come as one part."""
    node: Name | None = None
    """Asks to leave out every other."""


@dataclass(frozen=True, slots=True)
class Part:
    name: Name | Location
    members: Count
    totals: Totals
    manager: Address | None = None
    """Of a domain further down."""


@dataclass(frozen=True, slots=True)
class Parts:
    parts: tuple[Part, ...]
    dead: tuple[Location, ...] = ()
    """Domains further down that have stopped answering, and so have no part."""


@dataclass(frozen=True, slots=True)
class Happening:
    time: Annotated[float, Field(ge=0, le=2e11)]
    """Unix seconds, by the clock of the member that saw it. It is for people, and times nothing."""
    kind: Annotated[str, Field(max_length=32)]
    subject: Annotated[str, Field(max_length=255)]
    by: Annotated[str, Field(max_length=512)]
    text: Annotated[str, Field(max_length=HAPPENING_CHARS_MAX)]


@dataclass(frozen=True, slots=True)
class Tell:
    """Passes happenings on. The receiver answers with the `Told` that are asked for."""

    happenings: Annotated[tuple[Happening, ...], Field(max_length=10_000)] = ()
    keep: bool = False
    """From the root to a successor, which is to store them."""
    latest: Count = 0


@dataclass(frozen=True, slots=True)
class Told:
    happenings: Annotated[tuple[Happening, ...], Field(max_length=10_000)]

    @property
    def title(self) -> str:
        return "the events"


@dataclass(frozen=True, slots=True)
class Fetch:
    """Asks for `Documents` that the receiver holds, and the sender doesn't."""

    have: tuple[int, ...] = ()
    """By fingerprint."""


@dataclass(frozen=True, slots=True)
class Documents:
    documents: Annotated[tuple[Document, ...], Field(max_length=DOCUMENTS_MAX)]


@dataclass(frozen=True, slots=True)
class Keep:
    """Asks the receiver to adopt a document, and to say `Done` once it is on disk."""

    document: Document
    first: bool = False
    """Asks the root to say `Overtaken`, and adopt nothing, unless the version is new."""


@dataclass(frozen=True, slots=True)
class Vet:
    """Asks whether the receiver's release can read a text: `Done`, or a `Problem`."""

    kind: str
    text: Annotated[str, Field(max_length=FILE_BYTES_MAX)]


@dataclass(frozen=True, slots=True)
class Forward:
    """Asks the receiver to put a request to a member that the sender can't reach."""

    to: Address
    request: bytes


@dataclass(frozen=True, slots=True)
class Unanswered:
    """The member that a request was forwarded to was silent."""


@dataclass(frozen=True, slots=True)
class Overtaken:
    pass


@dataclass(frozen=True, slots=True)
class Done:
    pass


@dataclass(frozen=True, slots=True)
class Problem:
    text: str
    is_bad_input: bool = False

    def as_error(self) -> RackbankError:
        return (BadInput if self.is_bad_input else Failure)(self.text)


@dataclass(frozen=True, slots=True)
class Advertise:
    """To a node's manager: the summary of what is registered on it."""

    address: Address
    stamp: Count
    summary: bytes


@dataclass(frozen=True, slots=True)
class Look:
    """Asks a node for its blocks under a path, or without one, for its guests."""

    path: FilePath | None = None
    start: Bytes = 0
    end: Bytes = 0
    skip: Count = 0


@dataclass(frozen=True, slots=True)
class Found:
    blocks: tuple[Held, ...] = ()
    guests: tuple[Guest, ...] = ()
    has_path: bool = False


@dataclass(frozen=True, slots=True)
class DropGuest:
    name: Name
    generation: int
    """The latest to drop."""


@dataclass(frozen=True, slots=True)
class Sound:
    """Asks the receiver for its round trip to each of these."""

    targets: Annotated[tuple[Address, ...], Field(max_length=SOUNDED_MAX)]


@dataclass(frozen=True, slots=True)
class Soundings:
    seconds: tuple[Seconds | None, ...]


@dataclass(frozen=True, slots=True)
class Inquire:
    """Asks for `Findings` about the receiver's machine. The protocol only carries them."""

    topic: Annotated[str, Field(max_length=32)]
    text: Annotated[str, Field(max_length=FILE_BYTES_MAX)] = ""


@dataclass(frozen=True, slots=True)
class Findings:
    json: str


@dataclass(frozen=True, slots=True)
class Link:
    """Asks to keep the connection open, for the caller's messages about jobs."""

    address: Address
    token: Annotated[str, Field(max_length=40)] = ""
    """Or, with this, for the answerer to send the file that it has lent under that."""


PeerRequest = (
    Survey
    | CopyRoll
    | Forget
    | GetTotals
    | GetParts
    | Tell
    | Fetch
    | Keep
    | Vet
    | Forward
    | Advertise
    | Look
    | DropGuest
    | Sound
    | Inquire
    | Link
)
PeerReply = (
    Roll
    | Totals
    | Documents
    | Done
    | Overtaken
    | Problem
    | Unanswered
    | Found
    | Soundings
    | Findings
    | Parts
    | Told
)
