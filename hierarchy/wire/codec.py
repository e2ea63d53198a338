"""Messages as msgpack: `[kind, {field: value}]`, checked by pydantic on the way in."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Generic, TypeVar, get_args

import msgpack
from pydantic import TypeAdapter

from rackbank.banking.policy.file import CLASSES_MAX
from rackbank.hierarchy.wire.messages import Grant, Lineage, Message, Report, Span
from rackbank.hierarchy.wire.requests import PeerReply, PeerRequest
from rackbank.hierarchy.wire.sealing import PAYLOAD_BYTES_MAX

Kind = TypeVar("Kind")
Row = TypeVar("Row")

_TABLES = {Report: ("loads", "capped", "unmanaged", "squeezed"), Grant: ("tickets", "quotas")}
_POSTS_PER_PART = 3
_PART_HEADER_BYTES = 692
"""Room for a part's fixed fields, and a span of the two longest names."""
_ROW_BYTES = 23
"""A row of four floats, with the lengths of its name and its array."""


class Malformed(Exception):
    """A peer sent something that isn't a message. That is its fault, and never a bug here."""


class Codec(Generic[Kind]):
    """Encodes and decodes the dataclasses of one union."""

    def __init__(self, union: object, *, single_floats: bool = False) -> None:
        self._kinds = {kind.__name__: kind for kind in get_args(union)}
        self._packer = msgpack.Packer(default=_fields, use_single_float=single_floats)

    def prepare(self) -> None:
        """Does now what would otherwise delay the first message of each kind."""
        for kind in self._kinds.values():
            _validator(kind)

    def encode(self, message: Kind) -> bytes:
        return self._packer.pack((type(message).__name__, _fields(message)))

    def decode(self, data: bytes) -> Kind:
        try:
            kind, fields = msgpack.unpackb(data, use_list=False)
        except (ValueError, TypeError) as error:
            raise Malformed("not msgpack of a kind and its fields") from error
        return self.validate(kind, fields)

    def validate(self, kind: object, fields: object) -> Kind:
        if not isinstance(kind, str) or kind not in self._kinds:
            raise Malformed("unknown kind")
        try:
            message: Kind = _validator(self._kinds[kind])(fields)
        except ValueError as error:
            raise Malformed(f"bad {kind}") from error
        return message


@cache
def _validator(kind: type) -> Callable[[object], Any]:
    # Built on first use, and called without the adapter's Python wrapper.
    return TypeAdapter(kind).validator.validate_python


@cache
def _layout(kind: type) -> list[tuple[str, object]]:
    """Each field's name and default."""
    return [
        (f.name, f.default if f.default_factory is dataclasses.MISSING else f.default_factory())
        for f in dataclasses.fields(kind)
    ]


def _fields(message: Any) -> dict[str, object]:
    kind: type = type(message)
    return {
        name: value
        for name, default in _layout(kind)
        if (value := getattr(message, name)) != default
    }


# Seven digits are more than any measurement has, and nearly halve a report.
DATAGRAMS: Codec[Message] = Codec(Message, single_floats=True)
REQUESTS: Codec[PeerRequest] = Codec(PeerRequest)
REPLIES: Codec[PeerReply] = Codec(PeerReply)


def encode_parts(message: Message, bytes_max: int = PAYLOAD_BYTES_MAX) -> list[bytes]:
    """One payload, or several that each fit a datagram and are useful alone."""
    whole = DATAGRAMS.encode(message)
    if len(whole) <= bytes_max:
        return [whole]
    return [DATAGRAMS.encode(part) for part in split(message, bytes_max)]


def split(message: Message, bytes_max: int = PAYLOAD_BYTES_MAX) -> list[Message]:
    match message:
        case Report() | Grant():
            tables = {key: getattr(message, key) for key in _TABLES[type(message)]}
            parts = _by_span(tables, bytes_max)
            return [dataclasses.replace(message, span=span, **rows) for span, rows in parts]
        case Lineage(start, posts):
            return [
                Lineage(start + offset, posts[offset : offset + _POSTS_PER_PART])
                for offset in range(0, len(posts), _POSTS_PER_PART)
            ]
    raise AssertionError(f"the limits on its fields should keep a {type(message)} small")


def _by_span(
    tables: Mapping[str, Mapping[str, Any]], bytes_max: int
) -> list[tuple[Span, dict[str, Any]]]:
    starts: list[str] = []
    parts: list[dict[str, dict[str, Any]]] = []
    room, whole = 0, bytes_max - _PART_HEADER_BYTES
    for name in sorted({name for table in tables.values() for name in table}):
        row_bytes = len(name.encode()) + _ROW_BYTES
        # A very long name fits only twice, and does without the rows that just describe it.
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
    """The rows that are known once a part has replaced those in its span."""
    if span is None:
        return part
    low, high = span
    kept = {n: row for n, row in known.items() if n < low or (high is not None and n >= high)}
    if len(kept) > 2 * CLASSES_MAX:  # More than an old and a new policy have between them.
        return part
    return kept | part


def is_last_part(span: Span | None) -> bool:
    return span is None or span[1] is None
