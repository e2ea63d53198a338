"""What local users ask of a member, by its Unix socket."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from rackbank.hierarchy.signed.documents import Document
from rackbank.hierarchy.wire.messages import Address, Count, Location, Name
from rackbank.hierarchy.wire.requests import Bytes, FilePath, Inquire, PeerReply, PeerRequest
from rackbank.topology.blocks.holdings import ALIASES_MAX
from rackbank.topology.text.inputs import FILE_BYTES_MAX

BLOCKS_PER_REQUEST = 10_000
CANVASSED_MAX = 64
_Names = Annotated[tuple[str, ...], Field(max_length=10_000)]


@dataclass(frozen=True, slots=True)
class GetStatus:
    pass


@dataclass(frozen=True, slots=True)
class GetShares:
    of: Name | Location = "/"


@dataclass(frozen=True, slots=True)
class GetBreakdown:
    by: Literal["rack", "node"]
    of: Location = "/"


@dataclass(frozen=True, slots=True)
class Explain:
    service_class: Annotated[str, Field(max_length=1000)]


@dataclass(frozen=True, slots=True)
class GetEvents:
    since: float = 0.0
    limit: Count = 200


@dataclass(frozen=True, slots=True)
class GetDocuments:
    """Like `Fetch`, but the member first catches up with the one above."""


@dataclass(frozen=True, slots=True)
class GetHistory:
    pass


@dataclass(frozen=True, slots=True)
class VetEverywhere:
    """Asks whether every release that is running can read a policy."""

    text: Annotated[str, Field(max_length=FILE_BYTES_MAX)]


@dataclass(frozen=True, slots=True)
class Publish:
    document: Document


@dataclass(frozen=True, slots=True)
class ForgetMembers:
    names: tuple[Name, ...] = ()
    domains: tuple[Location, ...] = ()
    """Whoever in these is gone."""


@dataclass(frozen=True, slots=True)
class GetRevision:
    pass


@dataclass(frozen=True, slots=True)
class GetLatency:
    sources: _Names
    targets: _Names


@dataclass(frozen=True, slots=True)
class GetGuests:
    pass


@dataclass(frozen=True, slots=True)
class AddGuest:
    name: Name
    aliases: Annotated[
        tuple[Annotated[str, Field(max_length=255)], ...], Field(max_length=ALIASES_MAX)
    ] = ()
    moved_at: Count = 0
    """Milliseconds by the caller's wall clock, to order this after a record on a dead host."""


@dataclass(frozen=True, slots=True)
class RemoveGuest:
    name: Name


@dataclass(frozen=True, slots=True)
class Locate:
    path: FilePath
    start: Bytes
    end: Bytes


@dataclass(frozen=True, slots=True)
class AddBlocks:
    blocks: Annotated[
        tuple[tuple[FilePath, Bytes, Bytes, Annotated[str, Field(max_length=16)]], ...],
        Field(max_length=BLOCKS_PER_REQUEST),
    ]
    """Each a file, an offset, a length and an encoding."""
    whole: bool = True
    """Whether they replace all that this node had of their files, or just what they overlap."""
    user: int = 0
    """Who asks, which the agent fills in; 0 for one that may change anyone's."""
    on_disk: dict[FilePath, tuple[FilePath, Bytes]] = field(default_factory=dict)
    """For files that are called otherwise here: the local one, and the offset that it starts at."""


@dataclass(frozen=True, slots=True)
class RemoveBlocks:
    path: FilePath
    user: int = 0


@dataclass(frozen=True, slots=True)
class Canvass:
    """Puts an inquiry to members, by address; or without any, to this one."""

    inquiry: Inquire
    addresses: Annotated[tuple[Address, ...], Field(max_length=CANVASSED_MAX)] = ()


@dataclass(frozen=True, slots=True)
class Result:
    """The reply to a local user."""

    data: dict[str, object]


LocalRequest = (
    GetStatus
    | GetShares
    | GetBreakdown
    | Explain
    | GetEvents
    | GetDocuments
    | GetHistory
    | VetEverywhere
    | Publish
    | ForgetMembers
    | GetRevision
    | GetLatency
    | GetGuests
    | AddGuest
    | RemoveGuest
    | Locate
    | AddBlocks
    | RemoveBlocks
    | Canvass
)
Request = PeerRequest | LocalRequest
Reply = PeerReply | Result
