"""The request and reply by which the root has a node deliver notices, as a `NodeQuery`'s text."""

from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter

TOPIC = "notices"

Channel = Literal["terminal", "mail", "command"]


@dataclass(frozen=True, slots=True)
class Notice:
    """One message to one user. If no user is known for the class, `user` and `uid` are empty."""

    user: str
    uid: int | None
    service_class: str
    reason: str
    state: str
    text: str
    commands: tuple[tuple[str, int, float | None], ...] = ()
    """Each program's name, its number of processes, and their CPUs unless they were killed."""
    nodes: tuple[str, ...] = ()
    ends_in_s: float | None = None
    id: str = ""
    """The same for all the notices of one event. A node takes them once for each channel."""


@dataclass(frozen=True, slots=True)
class DeliverNotices:
    """Asks a node to deliver notices by one channel. It takes the address from its own policy."""

    channel: Channel
    notices: tuple[Notice, ...]


@dataclass(frozen=True, slots=True)
class AvailableChannels:
    """The channels that a node has: its reply to `DeliverNotices`, or to a query with no text."""

    terminals: str
    """An id for the node's terminals. Nodes on one machine have the same id."""
    installed: tuple[Channel, ...] = ()


DELIVERIES, CHANNELS = TypeAdapter(DeliverNotices), TypeAdapter(AvailableChannels)
