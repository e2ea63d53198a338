"""The interface between a member and its driver: events go in, and effects come out.

The driver is the agent's daemon or the simulator. It passes each event to `Member.handle`, and
performs the effects that the call returns.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from rackbank.banking.measure import Measurement
from rackbank.banking.weights import Controls
from rackbank.hierarchy.documents.document import Document
from rackbank.hierarchy.documents.keys import Keyring
from rackbank.hierarchy.wire.local import Reply, Request
from rackbank.hierarchy.wire.messages import Message
from rackbank.hierarchy.wire.requests import (
    EventList,
    NodeQuery,
    PeerRequest,
    StoredLedger,
)
from rackbank.topology.inventory import Guest, Inventory, LocalBlock


@dataclass(frozen=True, slots=True)
class Started:
    """The first event that a member gets."""

    wall_offset_s: float | None = None
    """Unix time minus `now`, for dating cluster events. Without it, none are recorded."""


@dataclass(frozen=True, slots=True)
class TimerFired:
    """The time of the latest `WakeAt` has come."""


@dataclass(slots=True)  # Freezing would triple the cost of making one, on the busiest path.
class Received:
    """A datagram has arrived from another member, and has been decrypted and decoded."""

    address: str
    message: Message
    size: int = field(default=0, compare=False)
    """The datagram's length in bytes."""


@dataclass(frozen=True, slots=True)
class Measured:
    """The result of a `Measure`: how this node's CPUs were used since the last measurement."""

    measurement: Measurement
    wall_offset_s: float | None = None


@dataclass(frozen=True, slots=True)
class InventoryChanged:
    """Replaces parts of the member's inventory, without storing them. None leaves a part as it is.

    The scheduler emits this as an effect, and the driver passes it on to the member.
    """

    blocks: tuple[LocalBlock, ...] | None = None
    cached: tuple[LocalBlock, ...] | None = None
    vms: tuple[Guest, ...] | None = None
    """The manager is told of VMs at once, and of the other parts with the next report."""


@dataclass(frozen=True, slots=True)
class WorkArrived:
    """The named class has just been given a cgroup on this node, which needs its controls."""

    name: str


@dataclass(frozen=True, slots=True)
class KilledForMemory:
    """The kernel has killed processes on this node, because a class reached `node_memory_max`."""

    service_class: str
    """The class that has the limit, or the leaf beneath it that lost the processes, if known."""
    count: int = 1
    limit_bytes: int = 0
    command: str | None = None
    """The name of a program that was killed, if known."""
    uid: int | None = None
    """The user whose process was killed, if known."""


@dataclass(frozen=True, slots=True)
class OverMemoryLimit:
    """A class holds more than its `node_memory_max`, on a node that sets no limits."""

    service_class: str
    held: int
    limit_bytes: int


@dataclass(frozen=True, slots=True)
class DeliveryFailed:
    """This node couldn't deliver notices by terminal, mail or command."""

    channel: str
    reason: str
    count: int = 1


@dataclass(frozen=True, slots=True)
class SeedsResolved:
    """The seeds' host names now resolve to these addresses."""

    seeds: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class RequestReceived:
    """A peer or a local user has sent a request. One `SendReply` with the same id answers it."""

    id: int
    request: Request


@dataclass(frozen=True, slots=True)
class Completed:
    """The result of an effect that has an id, such as `SendRequest`; None after a timeout."""

    id: int
    reply: Reply | None


@dataclass(frozen=True, slots=True)
class Stopped:
    """The agent is shutting down, so the member hands over its seats and leaves the tree."""


_FromNetwork = Received | RequestReceived | Completed | SeedsResolved
_FromMachine = Measured | WorkArrived | InventoryChanged | KilledForMemory | OverMemoryLimit
Event = Started | TimerFired | _FromNetwork | _FromMachine | DeliveryFailed | Stopped


@dataclass(slots=True)
class Send:
    """Send a datagram."""

    address: str
    message: Message


@dataclass(frozen=True, slots=True)
class WakeAt:
    """Deliver `TimerFired` at this time, in place of any earlier timer."""

    at: float


@dataclass(frozen=True, slots=True)
class Measure:
    """Measure this node's CPU usage, and deliver `Measured`."""


@dataclass(frozen=True, slots=True)
class Enforce:
    """Write these weights and quotas to the node's cgroups."""

    controls: Controls | None
    """None gives all work the weights and quotas that it would have without rackbank."""


@dataclass(frozen=True, slots=True)
class SendRequest:
    """Send a request to another member over TCP, and deliver its reply as `Completed`."""

    id: int
    address: str
    request: PeerRequest
    timeout_s: float
    """How long to wait for the peer's first byte. A long reply may take longer."""


@dataclass(frozen=True, slots=True)
class SendReply:
    """Send the reply to the `RequestReceived` with this id."""

    id: int
    reply: Reply


@dataclass(frozen=True, slots=True)
class WriteToDisk:
    """Write an item to the state folder, and complete with `Done` or an `ErrorReply`."""

    id: int
    item: Document | Inventory | EventList | StoredLedger


@dataclass(frozen=True, slots=True)
class QueryMachine:
    """Answer a query about this machine, and complete with a `NodeReply` or an `ErrorReply`."""

    id: int
    query: NodeQuery


@dataclass(frozen=True, slots=True)
class Compute:
    """Call a slow function without delaying other events, and complete with what it returns."""

    id: int
    function: Callable[[], Reply]


@dataclass(frozen=True, slots=True)
class SaveState:
    """Save this state to disk. The next run of the member is constructed with it."""

    incarnation: int = 0
    peers: tuple[str, ...] = ()
    terms: tuple[tuple[str, int], ...] = ()
    """The highest term known for each of the member's domains."""


@dataclass(frozen=True, slots=True)
class UseKeys:
    """Encrypt and decrypt all traffic with these cluster keys from now on."""

    keyring: Keyring


@dataclass(frozen=True, slots=True)
class Log:
    """Write a line to the log: a fixed event name, with fields."""

    event: str
    fields: dict[str, object]
    warning: bool = False


@dataclass(frozen=True, slots=True)
class Quit:
    """Exit with this error message."""

    reason: str


_ToNetwork = Send | SendRequest | SendReply | UseKeys
_ToMachine = Measure | Enforce | QueryMachine | Compute | WriteToDisk | SaveState
Effect = _ToNetwork | _ToMachine | WakeAt | Log | Quit
