"""The requests that members send each other over TCP, and their replies.

Whatever needs an answer, or is too large for a datagram, is a request. `handlers.py` maps each
request to the function that answers it. As with datagrams, a new field needs a default.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from rackbank.common.rpc import ErrorReply
from rackbank.common.serialization import message
from rackbank.common.sizes import BYTES_MAX
from rackbank.common.text import FILE_BYTES_MAX
from rackbank.hierarchy.documents.document import Document
from rackbank.hierarchy.wire import messages
from rackbank.hierarchy.wire.messages import Address, ClassName, Count, Cpus, Location, Name
from rackbank.topology.blocks import PATH_BYTES_MAX
from rackbank.topology.inventory import Guest, LocalBlock

MemberState = Literal["alive", "suspect", "dead", "left"]
GONE = ("dead", "left")
Missing = Annotated[tuple[Address, ...], Field(max_length=64)]
"""The addresses that a root knew when it took its seat without a member list. They stand for all
the members that may be beyond a partition."""
FilePath = Annotated[str, Field(pattern=r"^(/|(/[^/\x00]+)+)$", max_length=PATH_BYTES_MAX)]
Bytes = Annotated[int, Field(ge=0, le=BYTES_MAX)]
RTT_TARGETS_MAX = 16
"""How many members are pinged at once. More pings would queue, and inflate the times."""
EVENT_CHARS_MAX = 1000
COMMAND_CHARS_MAX = 64
RECIPIENTS_MAX = 20
DOCUMENTS_MAX = 16
"""The most documents in one reply."""
DECAYED_USAGE_TOPIC = "history.decayed"
ACCOUNTS_PER_PUSH = 2000
Amount = Annotated[float, Field(ge=0, le=1e30, allow_inf_nan=False)]
AccountRows = dict[ClassName, Annotated[tuple[Amount, ...], Field(min_length=8, max_length=64)]]
"""Each class's `AccountRow` (see `banking/ledger.py`)."""


@message(member="card")
class SampledMember:
    """One member of a child domain, with the state that the domain's manager last gave it."""

    member: messages.MemberInfo
    state: MemberState


@message(member="card")
class MemberEntry:
    """One child in a manager's member list: a node, or a domain with its manager."""

    member: messages.MemberInfo
    state: MemberState
    domain: Location | None = None
    """None for a node."""
    term: Count = 0
    members: Count = 1
    sample: tuple[SampledMember, ...] = ()
    """Some of a domain's members, its successors first, to ask when its manager is silent."""
    versions: messages.DocumentVersions = ()
    """The version numbers of the documents that a node last reported, without the hashes."""
    disk_failing: bool = False
    released: bool = False


@message("Survey", inventory_key="holding")
class ListMembers:
    """Asks for a domain's `MemberList`."""

    domain: Location
    inventory_key: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    """Asks to leave out the nodes whose inventory summaries lack this key."""


@message("Roll", manager="holder")
class MemberList:
    """The children of one domain's manager."""

    manager: Address | None
    """The domain's manager, as far as the sender knows."""
    term: Count
    entries: tuple[MemberEntry, ...]
    """From a member other than the manager, these are a successor's copy, or empty."""
    missing: Missing = ()
    slowed_to_s: messages.Seconds | None = None
    """The time between a child's reports, if the manager has lengthened it."""
    bits_per_s: Count | None = None
    """The rate of the manager's link, if that is the reason. Otherwise the reason is loss."""


@message("CopyRoll", manager="holder", first_term="tenure", min_boosts="lifts")
class MemberListCopy:
    """A manager's member list for a successor to keep, or a sample of it for the manager above.

    The reply is `Done`, or the `MemberList` that the receiver had from a previous manager.
    """

    domain: Location
    manager: Address
    entries: tuple[MemberEntry, ...]
    first_term: Count = 0
    """The term at which the manager took the seat."""
    min_boosts: dict[ClassName, messages.Tickets] = field(default_factory=dict)
    """The root's boosts, so that a `min` is still delivered right after a takeover."""
    missing: Missing = ()


@message("Forget")
class ForgetChildren:
    """Asks a domain's manager to drop these members and child domains, if they are gone."""

    domain: Location
    names: tuple[Name, ...]
    children: tuple[Location, ...] = ()
    missing: Missing = ()


@dataclass(frozen=True, slots=True)
class GetTotals:
    """Asks the root for `DomainTotals`. Any other member names the root in a `MemberList`."""

    about: ClassName | None = None
    """An instance whose past use and allowance the reply should have, even if it is idle."""
    with_states: bool = False
    """Asks for `recent` and `work` too."""


@message("Totals", contention="squeezed")
class DomainTotals:
    """The capacity of the cluster or of a part of it, and each class's use of that, in CPUs."""

    capacity: Cpus
    usage: dict[ClassName, Cpus]
    demand: dict[ClassName, Cpus]
    throttled: dict[ClassName, Cpus]
    revision: str | None = None
    """From the root: a token that changes whenever any member list or inventory does."""
    unmanaged: dict[ClassName, Cpus] = field(default_factory=dict)
    contention: dict[ClassName, tuple[Cpus, Cpus, Cpus, Cpus]] = field(default_factory=dict)
    past_use: dict[ClassName, tuple[Amount, Amount, Amount]] = field(default_factory=dict)
    """From the root: the `ShareFactor` of each class under a `half_life`."""
    allowances: dict[ClassName, Amount] = field(default_factory=dict)
    """From the root: the CPU-seconds that are left to each class that has a `max_over`."""
    own_cores: dict[ClassName, Cpus] = field(default_factory=dict)
    """What each class uses in Slurm jobs that have cores to themselves."""
    requests: dict[ClassName, Cpus] = field(default_factory=dict)
    """The CPUs that each class's pods request, up to their demand."""
    recent: dict[ClassName, tuple[Annotated[str, Field(max_length=32)], Cpus, Cpus]] | None = None
    """From the root: the `RecentUse` of each class with work (see `banking/class_states.py`)."""
    work: dict[ClassName, tuple[Count, Count]] = field(default_factory=dict)
    """From the root: how many tasks, leases and VMs run in each leaf, and how many wait."""
    nodes: Count = 0
    """From the root: how many nodes are alive."""


@message("GetParts")
class GetSubtotals:
    """Asks a domain's manager for `Subtotals`."""

    domain: Location
    by_node: bool = False
    """Whether each of the manager's own nodes gets a subtotal. Otherwise they share one."""
    node: Name | None = None
    """Asks to leave out every other node."""
    after: Name | Location | Literal[""] | None = None
    """Asks for one page: the subtotals whose names sort after this. None asks for all at once."""
    within: ClassName = ""
    """With `largest`, asks to leave out the leaves that aren't at or beneath this class."""
    largest: Count = 0
    """If set, asks for only so many of the busiest leaves, and the rest summed under `within`."""


@dataclass(frozen=True, slots=True)
class Subtotal:
    """The totals of one child domain, of one node, or of all a manager's own nodes."""

    name: Name | Location
    members: Count
    totals: DomainTotals
    manager: Address | None = None
    """The manager of a child domain."""


@message("Parts", subtotals="parts")
class Subtotals:
    """A domain's totals, broken down by its manager's children."""

    subtotals: tuple[Subtotal, ...]
    dead: tuple[Location, ...] = ()
    """Child domains that have stopped answering, and so have no subtotal."""
    has_more: bool = False
    """Whether another page follows."""


@dataclass(frozen=True, slots=True)
class NoticeDetails:
    """The fields of an event about a memory kill or a notice. `rackbank events` hides them."""

    reason: Annotated[str, Field(max_length=32)]
    """`max`, `past_use` or `memory`."""
    state: Annotated[str, Field(max_length=32)]
    """`killed`; or for a notice, whether its episode `began` or `ended`."""
    uid: int | None = None
    """Whose processes were killed, if that is known."""
    kills: Count = 0
    limit_bytes: Bytes = 0
    command: Annotated[str, Field(max_length=COMMAND_CHARS_MAX)] | None = None
    kills_until: float = 0.0
    """The time of the latest kill that the notice covers."""
    members: Count = 0
    """How many the tree had when the episode began."""
    told: Annotated[tuple[tuple[str, int | None], ...], Field(max_length=RECIPIENTS_MAX)] = ()
    """The name and the uid of each user who was sent the notice."""
    node: Annotated[str, Field(max_length=255)] | None = None
    """Where the kill was, for the beginning of an episode of kills."""
    senders: Annotated[tuple[tuple[str, str], ...], Field(max_length=8)] = ()
    """Each channel that has yet to take the notice, with its node. Terminals have no one node."""
    revision: Count = 0
    """Rises as `senders` changes. Of two copies of an event, the one with the higher counts."""


@dataclass(frozen=True, slots=True)
class ClusterEvent:
    """One line of `rackbank events`, such as a join, a failure or a change of policy."""

    time: Annotated[float, Field(ge=0, le=2e11)]
    """Unix seconds, by the clock of the member that saw the event. No timeout depends on it."""
    kind: Annotated[str, Field(max_length=32)]
    subject: Annotated[str, Field(max_length=255)]
    by: Annotated[str, Field(max_length=512)]
    """The member that saw the event, or the author of a document."""
    text: Annotated[str, Field(max_length=EVENT_CHARS_MAX)]
    notice: NoticeDetails | None = field(default=None, compare=False)

    @property
    def episode_key(self) -> tuple[str, bool, int | None]:
        """For a kill or a notice: the class, whether it is about memory, and if so whose."""
        assert self.notice
        return self.subject, self.notice.reason == "memory", self.notice.uid


@message("Tell", events="happenings", store="keep")
class PushEvents:
    """Gives the receiver events for its log. The reply is an `EventList`."""

    events: Annotated[tuple[ClusterEvent, ...], Field(max_length=10_000)] = ()
    store: bool = False
    """Set from the root to a successor, which must store the events on disk."""
    latest: Count = 0
    """How many of the receiver's latest events the reply should contain."""


@message("Told", events="happenings")
class EventList:
    """Cluster events, the oldest first: the reply to `PushEvents`, and the form stored on disk."""

    events: Annotated[tuple[ClusterEvent, ...], Field(max_length=10_000)]

    @property
    def title(self) -> str:
        """What to call this item in the error message if writing it to disk fails."""
        return "the events"


@dataclass(frozen=True, slots=True)
class PushLedger:
    """Gives the receiver accounts of past use to merge into its ledger. The reply is `Done`."""

    rows: Annotated[AccountRows, Field(max_length=ACCOUNTS_PER_PUSH)]
    is_offer: bool = False
    """Set from a member to a new root. Otherwise this is the root's copy for a successor."""


@dataclass(frozen=True, slots=True)
class StoredLedger:
    """A ledger of past use as it is stored on disk. Its ages count back from `saved_at`."""

    saved_at: Amount
    """Unix seconds."""
    rows: AccountRows

    @property
    def title(self) -> str:
        return "the ledger of past use"


@message("Fetch")
class FetchDocuments:
    """Asks for a `DocumentList` of the documents that the receiver holds and the sender lacks."""

    have: tuple[int, ...] = ()
    """The fingerprints of the sender's documents."""


@message("Documents")
class DocumentList:
    """The reply to `FetchDocuments`. If the list is full, there may be more to fetch."""

    documents: Annotated[tuple[Document, ...], Field(max_length=DOCUMENTS_MAX)]


@message("Keep", only_if_new="first")
class StoreDocument:
    """Asks the receiver to adopt a document, and to reply `Done` once the document is on disk."""

    document: Document
    only_if_new: bool = False
    """Asks the root to reply `VersionConflict`, and adopt nothing, unless the version is new."""


@message("Vet")
class ValidateDocument:
    """Asks whether the receiver's release can read a text. The reply is `Done` or an error."""

    kind: str
    text: Annotated[str, Field(max_length=FILE_BYTES_MAX)]


@dataclass(frozen=True, slots=True)
class Forward:
    """Asks the receiver to send an encoded request to a member that the sender can't reach."""

    to: Address
    request: bytes


@dataclass(frozen=True, slots=True)
class Unanswered:
    """The reply when the real addressee of a request, such as a forwarded one, didn't answer."""


@message("Overtaken")
class VersionConflict:
    """The reply to `StoreDocument` when another document of that version or later came first."""


@dataclass(frozen=True, slots=True)
class Done:
    """The reply to a request that succeeded and has nothing to return."""


@message("Advertise", digest="stamp")
class InventorySummary:
    """From a node to its manager: a summary of the node's inventory, and the inventory's digest."""

    address: Address
    digest: Count
    summary: bytes


@message("Look")
class ListInventory:
    """Asks a node for its blocks under a path and in a byte range, or with no path, its guests."""

    path: FilePath | None = None
    start: Bytes = 0
    end: Bytes = 0
    skip: Count = 0
    """How many blocks the earlier pages have returned."""


@message("Found")
class InventoryPage:
    """The reply to `ListInventory`."""

    blocks: tuple[LocalBlock, ...] = ()
    guests: tuple[Guest, ...] = ()
    has_path: bool = False
    """Whether the node has any block under the path, even outside the byte range."""


@dataclass(frozen=True, slots=True)
class DropGuest:
    """Asks a node to remove a guest from its inventory."""

    name: Name
    generation: int
    """The latest generation to remove. A guest that was registered again since then stays."""


@message("Sound")
class MeasureRtt:
    """Asks the receiver to time its round trip to each of these members."""

    targets: Annotated[tuple[Address, ...], Field(max_length=RTT_TARGETS_MAX)]


@message("Soundings")
class RttResults:
    """The reply to `MeasureRtt`: a time for each target, or None if the target was silent."""

    seconds: tuple[messages.Seconds | None, ...]


@message("Inquire")
class NodeQuery:
    """Asks about the receiver's machine. The agent answers, and the tree only carries the text."""

    topic: Annotated[str, Field(max_length=32)]
    text: Annotated[str, Field(max_length=FILE_BYTES_MAX)] = ""


@message("Findings")
class NodeReply:
    """The reply to a `NodeQuery`."""

    json: str


@message("Link")
class OpenLink:
    """Asks to keep the connection open, for the caller's messages about jobs."""

    address: Address
    token: Annotated[str, Field(max_length=40)] = ""
    """If set, the receiver instead sends the file that it has offered under this token."""


_Copies = MemberListCopy | PushEvents | PushLedger
_ToManager = ListMembers | ForgetChildren | GetTotals | GetSubtotals | _Copies
_AboutDocuments = FetchDocuments | StoreDocument | ValidateDocument
_AboutInventory = InventorySummary | ListInventory | DropGuest
_AboutMachine = MeasureRtt | NodeQuery
PeerRequest = _ToManager | _AboutDocuments | _AboutInventory | _AboutMachine | Forward | OpenLink

_FromManager = MemberList | DomainTotals | Subtotals | EventList
_FromAnyMember = DocumentList | InventoryPage | RttResults | NodeReply
PeerReply = _FromManager | _FromAnyMember | Done | VersionConflict | ErrorReply | Unanswered
