"""The requests that a member answers about its history, from users' commands and from peers.

A request travels between members as a topic, which is its tag, and its fields as JSON text. The
reply is a JSON object. A reply that has `next` is one page: repeat the request with that value as
`since` to get the next page. Times are Unix seconds. Clients import this module, so it stays light.
"""

import base64
import json
import sys
import zlib
from array import array
from dataclasses import dataclass
from typing import Any, get_args

from rackbank.common.serialization import as_dict, message, serialized_as, tag_of

MEMBERS_PER_QUERY_MAX = 16
QUERY_CHARS_MAX = 1000
PAGE_BYTES = 512 * 1024
"""A page ends with the minute or the hour that takes it past this size."""
RETIRED_NODES_MAX = 5000


@message("history.series")
class GetSeries:
    """Asks a node for its capacity, and each class's usage and demand, minute by minute."""

    since: int
    until: int


@message("history.minute")
class GetMinute:
    """Asks a node for its whole record of one minute."""

    at: int


@serialized_as("history.hours")
@dataclass(frozen=True, slots=True, kw_only=True)
class GetHours:
    """Asks a member for hourly rows: its own and those that it replicates, or only one node's."""

    node: str | None = None
    since: int
    until: int


@message("history.decayed")
class GetDecayedUsage:
    """From the root: asks a node for each class's usage there, decayed with this half-life."""

    half_life: float


@message("history.keep")
class StoreHours:
    """Asks a peer to replicate the rows of a volume with serials above `after`, up to `last`."""

    node: str
    volume: str
    after: int
    last: int
    rows: list[list[Any]]


@message("history.drop")
class DropHours:
    """Asks a peer to delete its replica of a volume, because another peer has a complete one."""

    volume: str


@message("history.holdings")
class ListVolumes:
    """Asks a member which volumes it stores rows of from this hour on, and for its own replica."""

    since: int


@message("history.fetch")
class FetchHours:
    """Asks a member to copy one page of a volume from the member at `source`."""

    node: str
    volume: str
    source: str
    since: int


@message("history.move")
class MoveReplica:
    """Asks a node to bring its replica up to date now, on one of these peers if it can."""

    peers: list[str]


@message("history.retired")
class StoreRetiredNodes:
    """Gives a member the nodes that are gone, each with the span in which it may have run."""

    spans: dict[str, list[int]]
    gone: list[str]
    """Those of the nodes that this member replicates. They stop counting against its limit."""
    since: int
    """Spans that end before this are dropped."""


@message("history.review")
class ReviewHours:
    """Asks a member to review all copies of hours now, as these members are being forgotten."""

    forgotten: list[str]


HistoryRead = GetSeries | GetMinute | GetHours
DiskQuery = HistoryRead | GetDecayedUsage | StoreHours | DropHours | ListVolumes | StoreRetiredNodes
PeerQuery = FetchHours | MoveReplica | ReviewHours
"""The member answers these by asking its peers."""
HistoryQuery = DiskQuery | PeerQuery
READ_TOPICS = frozenset(map(tag_of, get_args(HistoryRead)))
TOPICS = frozenset(map(tag_of, get_args(HistoryQuery)))


def encode_query(query: HistoryQuery) -> dict[str, str]:
    """The topic and the text that carry a request."""
    fields = {key: value for key, value in as_dict(query).items() if value is not None}
    return {"topic": tag_of(type(query)), "text": json.dumps(fields)}


def widen_spans(spans: dict[str, list[int]], others: dict[str, list[int]]) -> None:
    """Makes each node's span, a first and a last time, cover its span in `others` too."""
    for node, (first, last) in others.items():
        known = spans.get(node, (first, last))
        spans[node] = [min(first, known[0]), max(last, known[1])]


def latest_spans(spans: dict[str, list[int]], since: int) -> dict[str, list[int]]:
    latest = sorted(spans.items(), key=lambda each: (each[1][1], each[0]))[-RETIRED_NODES_MAX:]
    return {node: span for node, span in latest if span[1] >= since}


def pack_series(values: "array[float]") -> str:
    """As little-endian 32-bit floats."""
    if sys.byteorder == "big":
        values = values[:]
        values.byteswap()
    return base64.b64encode(zlib.compress(values, 1)).decode()


def unpack_series(text: str) -> "array[float]":
    values = array("f", zlib.decompress(base64.b64decode(text)))
    if sys.byteorder == "big":
        values.byteswap()
    return values
