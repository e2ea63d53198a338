"""All that passes between a member and its driver: events go in, and effects come out."""

from dataclasses import dataclass

from rackbank.banking.node.measuring import Measurement
from rackbank.banking.node.rule import Controls
from rackbank.hierarchy.signed.documents import Document
from rackbank.hierarchy.signed.keyring import Keyring
from rackbank.hierarchy.wire.local import Reply, Request
from rackbank.hierarchy.wire.messages import Message
from rackbank.hierarchy.wire.requests import Inquire, PeerReply, PeerRequest, Told
from rackbank.topology.blocks.holdings import Guest, Held, Holdings


@dataclass(frozen=True, slots=True)
class Started:
    wall_offset_s: float | None = None
    """What makes Unix time of `now`. It dates events for people; without it there are none."""


@dataclass(frozen=True, slots=True)
class TimerFired:
    pass


@dataclass(slots=True)  # Freezing would triple the cost of making one, on the busiest path.
class Received:
    address: str
    message: Message


@dataclass(frozen=True, slots=True)
class Measured:
    measurement: Measurement
    wall_offset_s: float | None = None


@dataclass(frozen=True, slots=True)
class HoldingsChanged:
    """Replaces parts of the member's inventory, without storing them. None leaves a part as it is.

    The scheduler emits this as an effect, and the driver passes it on to the member.
    """

    blocks: tuple[Held, ...] | None = None
    cached: tuple[Held, ...] | None = None
    vms: tuple[Guest, ...] | None = None
    """The manager is told of VMs at once, and of the other parts with the next report."""


@dataclass(frozen=True, slots=True)
class WorkArrived:
    """A class has just been given a place on this node, and needs its controls."""

    name: str


@dataclass(frozen=True, slots=True)
class SeedsResolved:
    """The seeds' names now stand for these addresses."""

    seeds: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Asked:
    """To be met by one `Answer` with the same id."""

    id: int
    request: Request


@dataclass(frozen=True, slots=True)
class Completed:
    """The outcome of an `Ask`, a `Store` or an `Inspect`. None if the peer was silent."""

    id: int
    reply: PeerReply | None


@dataclass(frozen=True, slots=True)
class Stopped:
    pass


Event = (
    Started
    | TimerFired
    | Received
    | Measured
    | WorkArrived
    | HoldingsChanged
    | SeedsResolved
    | Asked
    | Completed
    | Stopped
)


@dataclass(slots=True)
class Send:
    address: str
    message: Message


@dataclass(frozen=True, slots=True)
class WakeAt:
    """Replaces the earlier timer."""

    at: float


@dataclass(frozen=True, slots=True)
class Measure:
    """To be met by `Measured`."""


@dataclass(frozen=True, slots=True)
class Enforce:
    controls: Controls | None
    """None gives all work the weights and quotas that it would have without rackbank."""


@dataclass(frozen=True, slots=True)
class Ask:
    id: int
    address: str
    request: PeerRequest
    silence_s: float
    """How long to wait for the peer's first word. A long reply may take longer."""


@dataclass(frozen=True, slots=True)
class Answer:
    id: int
    reply: Reply


@dataclass(frozen=True, slots=True)
class Store:
    """Completes with `Done` once the item is on disk, or with a `Problem`."""

    id: int
    item: Document | Holdings | Told


@dataclass(frozen=True, slots=True)
class Inspect:
    """Completes with `Findings`, or with a `Problem`."""

    id: int
    inquiry: Inquire


@dataclass(frozen=True, slots=True)
class Remember:
    """Keep this for the next start."""

    incarnation: int = 0
    peers: tuple[str, ...] = ()
    terms: tuple[tuple[str, int], ...] = ()
    """The highest known, by domain."""


@dataclass(frozen=True, slots=True)
class UseKeys:
    keyring: Keyring


@dataclass(frozen=True, slots=True)
class Log:
    event: str
    fields: dict[str, object]
    warning: bool = False


@dataclass(frozen=True, slots=True)
class Quit:
    reason: str


Effect = (
    Send
    | WakeAt
    | Measure
    | Enforce
    | Ask
    | Answer
    | Store
    | Inspect
    | Remember
    | UseKeys
    | Log
    | Quit
)
