"""What the root and a node say to each other to deliver notices, as the text of a `NodeQuery`."""

from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter

TOPIC = "notices"

Channel = Literal["terminal", "mail", "command"]


@dataclass(frozen=True, slots=True)
class Notice:
    """What one user is told. A class whose work is nobody's has one with no name and no uid."""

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


@dataclass(frozen=True, slots=True)
class DeliverNotices:
    """Asks a node to deliver notices in one way. The address and the command are its policy's."""

    channel: Channel
    notices: tuple[Notice, ...]


@dataclass(frozen=True, slots=True)
class AvailableChannels:
    """A node's reply to `DeliverNotices`, or to a query with no text: what it could deliver by."""

    terminals: str
    """The same for all the nodes that share their terminals, as on one machine."""
    installed: tuple[Channel, ...] = ()


DELIVERIES, CHANNELS = TypeAdapter(DeliverNotices), TypeAdapter(AvailableChannels)
