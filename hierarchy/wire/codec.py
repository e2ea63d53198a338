"""The codecs of the tree's messages, and the splitting of a large message into datagrams."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import msgpack

from rackbank.banking.reports import ROWS_MAX
from rackbank.common.codec import Codec
from rackbank.hierarchy.wire.encryption import PAYLOAD_BYTES_MAX
from rackbank.hierarchy.wire.messages import AncestorManagers, Grant, Message, Report, Span
from rackbank.hierarchy.wire.requests import PeerReply, PeerRequest
from rackbank.policy.file import CLASSES_MAX

Row = TypeVar("Row")

_TABLES = {
    Report: (
        "loads",
        "quota_claims",
        "unenforced_usage",
        "steps",
        "requests",
        "unmanaged",
        "contention",
        "own_cores",
    ),
    Grant: ("tickets", "quotas", "offsets", "quota_terms", "shares"),
}
"""Two rows of the longest name fit a datagram, so the tables that a `max` needs come first."""
_MANAGERS_PER_PART = 3
_pack = msgpack.Packer(use_single_float=True).pack

# Seven digits are more than any measurement has, and nearly halve a report.
DATAGRAMS: Codec[Message] = Codec(Message, single_floats=True)
REQUESTS: Codec[PeerRequest] = Codec(PeerRequest)
REPLIES: Codec[PeerReply] = Codec(PeerReply)


def encode_parts(message: Message, bytes_max: int = PAYLOAD_BYTES_MAX) -> list[bytes]:
    """Encodes a message as one payload, or as several that each fit a datagram."""
    whole = DATAGRAMS.encode(message)
    if len(whole) <= bytes_max:
        return [whole]
    return [DATAGRAMS.encode(part) for part in split(message, bytes_max)]


def split(message: Message, bytes_max: int = PAYLOAD_BYTES_MAX) -> list[Message]:
    """Splits a large message into parts that are each useful alone."""
    match message:
        case Report() | Grant():
            return _split_by_name(message, bytes_max)
        case AncestorManagers(start, managers):
            return [
                AncestorManagers(start + offset, managers[offset : offset + _MANAGERS_PER_PART])
                for offset in range(0, len(managers), _MANAGERS_PER_PART)
            ]
    raise AssertionError(f"the limits on its fields should keep a {type(message)} small")


def _split_by_name(message: Report | Grant, bytes_max: int) -> list[Message]:
    """Divides the tables that are keyed by class name into parts, each for one range of names."""
    keys = _TABLES[Grant if isinstance(message, Grant) else Report]
    tables = {key: table for key in keys if (table := getattr(message, key))}
    # A table with this one row takes 3 bytes, as does the header of a table of any size.
    stubs: dict[str, Any] = {key: {"": 0} for key in tables}
    capacity = bytes_max - len(DATAGRAMS.encode(replace(message, span=("", ""), **stubs)))
    names = sorted({name for table in tables.values() for name in table})
    parts: dict[str, dict[str, Any]] = {}  # By the name at which the part's span starts.
    room = 0
    for name, following in zip(names, [*names[1:], ""], strict=True):
        rows = {key: len(_pack((name, t[name]))) - 1 for key, t in tables.items() if name in t}
        span_end_bytes = len(_pack(following))  # In case this name is the part's last.
        if sum(rows.values()) + span_end_bytes > room:
            start = name if parts else ""
            part = parts[start] = {key: {} for key in tables}
            room = capacity - len(_pack(start))
            # A very long name may not fit in every table. The last tables matter least.
            while len(rows) > 1 and sum(rows.values()) + span_end_bytes > room:
                rows.popitem()
        for key, size in rows.items():
            part[key][name] = tables[key][name]
            room -= size
    spans = zip(parts, [*list(parts)[1:], None], strict=True)
    return [replace(message, span=(low, high), **parts[low]) for low, high in spans]


def merge_tables(known: object | None, message: Report | Grant) -> dict[str, Any]:
    """A message's tables by class. A part of one is merged into the tables of what is `known`."""
    keys = _TABLES[Grant if isinstance(message, Grant) else Report]
    if known is None or message.span is None:
        return {key: getattr(message, key) for key in keys}
    return {k: merge_part(getattr(known, k), getattr(message, k), message.span) for k in keys}


class _MergedTable(dict[str, Row]):
    """A table that is put together from parts. It keeps its names in order, so that merging a part
    costs little however many parts there are."""

    def __init__(self, rows: Mapping[str, Row]) -> None:
        super().__init__(rows)
        self._names = sorted(rows)

    def replace_span(self, low: str, high: str | None, part: Mapping[str, Row]) -> None:
        start = bisect_left(self._names, low)
        end = len(self._names) if high is None else max(start, bisect_left(self._names, high))
        names = sorted(name for name in part if low <= name and (high is None or name < high))
        for name in self._names[start:end]:
            del self[name]
        # An old and a new policy together have no more rows.
        self._names[start:end] = names = names[: max(0, ROWS_MAX + CLASSES_MAX - len(self))]
        self.update({name: part[name] for name in names})


def merge_part(known: Mapping[str, Row], part: dict[str, Row], span: Span | None) -> dict[str, Row]:
    """The rows that are known once a part has replaced the rows in its span.

    If `known` is the result of an earlier call with a span, it is changed in place.
    """
    if span is None:
        return part
    table = known if isinstance(known, _MergedTable) else _MergedTable(known)
    table.replace_span(*span, part)
    return table


def is_last_part(span: Span | None) -> bool:
    return span is None or span[1] is None
