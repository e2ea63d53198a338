"""The requests that local users send to a member over its Unix socket.

The reply to each is a `LocalReply` or an `ErrorReply`.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from rackbank.common.rpc import Coroutine, ErrorReply
from rackbank.common.serialization import message
from rackbank.common.text import FILE_BYTES_MAX
from rackbank.hierarchy.documents.document import Document
from rackbank.hierarchy.wire.messages import Address, ClassName, Count, Location, Name
from rackbank.hierarchy.wire.requests import Bytes, FilePath, NodeQuery, PeerReply, PeerRequest
from rackbank.topology.inventory import ALIASES_MAX

BLOCKS_PER_REQUEST = 10_000
QUERIED_NODES_MAX = 64
_Names = Annotated[tuple[str, ...], Field(max_length=10_000)]


@dataclass(frozen=True, slots=True)
class GetStatus:
    """Asks for every member and manager, for `rackbank status`."""


@dataclass(frozen=True, slots=True)
class GetShares:
    """Asks for each class's target and usage in a domain or on a node, for `rackbank shares`."""

    of: Name | Location = "/"


@dataclass(frozen=True, slots=True)
class GetBreakdown:
    """Asks for targets and usage in each rack or on each node of a domain."""

    by: Literal["rack", "node"]
    of: Location = "/"


@dataclass(frozen=True, slots=True)
class GetLoads:
    """Asks for one class's usage and demand in each rack or on each node of a domain."""

    by: Literal["rack", "node"]
    of: Location = "/"
    service_class: ClassName = ""
    """Empty for all classes together."""


@dataclass(frozen=True, slots=True)
class GetClassWork:
    """Asks for a class's nodes, memory and processes. No command is shown that /proc would hide."""

    service_class: ClassName


@dataclass(frozen=True, slots=True)
class Explain:
    """Asks what keeps a class from getting more CPU, for `rackbank explain`."""

    service_class: Annotated[str, Field(max_length=1000)]


@dataclass(frozen=True, slots=True)
class GetUsers:
    """Asks who is running what in a domain or on a node, for `rackbank top --by user`."""

    of: Name | Location = "/"
    uid: int | None = None
    gids: tuple[int, ...] = ()
    """The agent fills in the caller's `uid` and `gids`. A caller by HTTP has none."""


@dataclass(frozen=True, slots=True)
class GetEvents:
    """Asks for the latest cluster events after a Unix time, for `rackbank events`."""

    since: float = 0.0
    limit: Count = 200


@dataclass(frozen=True, slots=True)
class GetDocuments:
    """Asks for the documents in force. The member first catches up with its manager."""


@dataclass(frozen=True, slots=True)
class GetHistory:
    """Asks for the policy history. The member first catches up with its manager."""


@message("VetEverywhere")
class ValidatePolicy:
    """Asks whether every release that is running can read a policy."""

    text: Annotated[str, Field(max_length=FILE_BYTES_MAX)]


@dataclass(frozen=True, slots=True)
class Publish:
    """Asks the member to put a signed document in force throughout the cluster."""

    document: Document


@dataclass(frozen=True, slots=True)
class ForgetMembers:
    """Asks to remove members that are dead or have left from their managers' lists."""

    names: tuple[Name, ...] = ()
    domains: tuple[Location, ...] = ()
    """Every member in these domains that is gone is removed too."""


@dataclass(frozen=True, slots=True)
class GetRevision:
    """Asks for a token that changes whenever any member list or inventory does."""


@dataclass(frozen=True, slots=True)
class GetLatency:
    """Asks for the round-trip time from each source to each target, by member name."""

    sources: _Names
    targets: _Names


@dataclass(frozen=True, slots=True)
class GetGuests:
    """Asks for every guest in the cluster, with its host."""


@dataclass(frozen=True, slots=True)
class AddGuest:
    """Registers a VM or container as a guest of this node."""

    name: Name
    aliases: Annotated[
        tuple[Annotated[str, Field(max_length=255)], ...], Field(max_length=ALIASES_MAX)
    ] = ()
    moved_at: Count = 0
    """Unix milliseconds by the caller's clock, to order this after a record on a dead host."""


@dataclass(frozen=True, slots=True)
class RemoveGuest:
    """Removes a guest from whichever nodes have it."""

    name: Name


@dataclass(frozen=True, slots=True)
class Locate:
    """Asks which nodes hold the registered blocks of a path, within a byte range."""

    path: FilePath
    start: Bytes
    end: Bytes


@dataclass(frozen=True, slots=True)
class AddBlocks:
    """Registers blocks of files as being on this node."""

    blocks: Annotated[
        tuple[tuple[FilePath, Bytes, Bytes, Annotated[str, Field(max_length=16)]], ...],
        Field(max_length=BLOCKS_PER_REQUEST),
    ]
    """Each block is a file, an offset, a length and an encoding."""
    whole: bool = True
    """Whether the blocks replace all the node had of their files, or only what they overlap."""
    user: int = 0
    """The caller's uid, filled in by the agent; 0 for a caller that may change anyone's blocks."""
    on_disk: dict[FilePath, tuple[FilePath, Bytes]] = field(default_factory=dict)
    """For a file with another path on this node: that path, and the offset it starts at."""
    has_more: bool = False
    """Lets the member hold the blocks until the next request. If it does, it replies `held_at`."""
    held_at: float | None = None
    """From the last reply. These blocks then join those held, under the first request's `whole`."""


@dataclass(frozen=True, slots=True)
class RemoveBlocks:
    """Removes this node's registered blocks under a path. `user` is as in `AddBlocks`."""

    path: FilePath
    user: int = 0


@message("Canvass", query="inquiry")
class QueryNodes:
    """Sends a `NodeQuery` to the members at these addresses, or without any, to this member."""

    query: NodeQuery
    addresses: Annotated[tuple[Address, ...], Field(max_length=QUERIED_NODES_MAX)] = ()


@dataclass(frozen=True, slots=True)
class LocalReply:
    """The reply to a local user's request, as data that can be printed as JSON."""

    data: dict[str, object]


_AboutMembers = GetStatus | GetEvents | GetRevision | GetLatency | ForgetMembers | QueryNodes
_AboutShares = GetUsers | GetShares | GetBreakdown | GetLoads | GetClassWork | Explain
_AboutDocuments = GetDocuments | GetHistory | ValidatePolicy | Publish
_AboutInventory = GetGuests | AddGuest | RemoveGuest | Locate | AddBlocks | RemoveBlocks
LocalRequest = _AboutMembers | _AboutShares | _AboutDocuments | _AboutInventory
Request = PeerRequest | LocalRequest
Reply = PeerReply | LocalReply
LocalCoroutine = Coroutine[LocalReply | ErrorReply]
