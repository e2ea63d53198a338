"""The codecs of the tree's messages, and the splitting of a large message into datagrams."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from rackbank.common.codec import Codec
from rackbank.hierarchy.wire.encryption import PAYLOAD_BYTES_MAX
from rackbank.hierarchy.wire.messages import AncestorManagers, Grant, Message, Report, Span
from rackbank.hierarchy.wire.requests import PeerReply, PeerRequest
from rackbank.policy.file import CLASSES_MAX

Row = TypeVar("Row")

_TABLES = {
    Report: ("loads", "quota_claims", "unmanaged", "contention"),
    Grant: ("tickets", "quotas"),
}
_MANAGERS_PER_PART = 3
_PART_HEADER_BYTES = 692
"""Room for a part's fixed fields, and a span of the two longest names."""
_ROW_BYTES = 23
"""A row of four floats, with the lengths of its name and its array."""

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
            names = _TABLES[type(message)]
            parts = _by_span({name: getattr(message, name) for name in names}, bytes_max)
            return [replace(message, span=span, **tables) for span, tables in parts]
        case AncestorManagers(start, managers):
            return [
                AncestorManagers(start + offset, managers[offset : offset + _MANAGERS_PER_PART])
                for offset in range(0, len(managers), _MANAGERS_PER_PART)
            ]
    raise AssertionError(f"the limits on its fields should keep a {type(message)} small")


def _by_span(
    tables: Mapping[str, Mapping[str, Any]], bytes_max: int
) -> list[tuple[Span, dict[str, Any]]]:
    """Divides tables that are keyed by class name into parts, each for one range of names."""
    starts: list[str] = []
    parts: list[dict[str, Any]] = []
    room, whole = 0, bytes_max - _PART_HEADER_BYTES
    for name in sorted({name for table in tables.values() for name in table}):
        row_bytes = len(name.encode()) + _ROW_BYTES
        # A very long name fits only twice, so it loses its rows in the informational tables.
        keys = [key for key, table in tables.items() if name in table][: max(2, whole // row_bytes)]
        if row_bytes * len(keys) > room:
            starts.append(name)
            parts.append({key: {} for key in tables})
            room = whole
        for key in keys:
            parts[-1][key][name] = tables[key][name]
        room -= row_bytes * len(keys)
    spans = zip(["", *starts[1:]], [*starts[1:], None], strict=True)
    return list(zip(spans, parts, strict=True))


def merge_part(known: Mapping[str, Row], part: dict[str, Row], span: Span | None) -> dict[str, Row]:
    """The rows that are known once a part has replaced the rows in its span."""
    if span is None:
        return part
    low, high = span
    kept = {n: row for n, row in known.items() if n < low or (high is not None and n >= high)}
    if len(kept) > 2 * CLASSES_MAX:  # More than an old and a new policy have between them.
        return part
    return kept | part


def is_last_part(span: Span | None) -> bool:
    return span is None or span[1] is None
