"""The usage record for one node's minute or hour, and its stored form.

Every amount is a sum over time, in seconds or CPU-seconds, so two parts of a minute or an hour add
up to the whole. A record is stored as a zlib-compressed msgpack map, and zlib's checksum reveals
damage.
"""

import operator
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import starmap, zip_longest
from typing import Any, Self

import msgpack

OTHER = "(other)"
"""The name for the sum of classes that are too small to keep apart. No real class can have it."""
RECORD_BYTES_MAX = 120 * 1024
"""Room for some 6,000 classes. A replica of release 0.5.0 refuses a row of 128 KiB."""
_SPARE_BYTES = 128
UNPACKED_BYTES_MAX = 16 * 1024 * 1024
SPANS_MAX = 32
JOINED_S = 2.0
"""Spans with a smaller gap than this are joined, because clocks are slewed."""

USAGE = 0
"""The index of usage in a class's amounts, in both minute and hour records."""
DEMAND, WAITING, THROTTLED, ACTIVE, WEIGHT, FRACTION, NODE_MIN = range(1, 8)
"""The other indexes in a minute record. The last three are summed over the `ACTIVE` seconds."""
USAGE_BY_FRACTION = 1
"""The other index in an hour record: usage × the class's fraction at the time."""

MEASURED = "measured"
CoveredSpan = tuple[float, float, str]
"""A start and an end, in seconds into the hour, and how the usage between them is known."""


class DamagedRecord(Exception):
    """Stored or received bytes are not a valid record."""


@dataclass(slots=True)
class UsageRecord:
    """What one node used in one minute or hour. The field names are the stored keys."""

    location: str = ""
    seconds: float = 0.0
    """How much of the minute or hour was recorded."""
    cpus: float = 0.0
    capacity: float = 0.0
    classes: dict[str, list[float]] = field(default_factory=dict)
    """Each class's amounts, indexed by `USAGE` and the constants after it."""
    unmanaged: dict[str, float] = field(default_factory=dict)
    modes: dict[str, float] = field(default_factory=dict)
    """The seconds spent in each mode."""
    spans: list[CoveredSpan] = field(default_factory=list)
    summed_since: int = 0
    """If this hour has taken over the classes' usage of earlier hours, the first of those."""
    summed_in: int = 0
    """The later hour that has taken over this one's classes, if any. See `coarsening.py`."""
    summed_minutes: int = 0
    """If this minute has taken over later minutes, how many it covers in all."""
    owned: dict[str, dict[str, float]] = field(default_factory=dict)
    """In an hour, the usage of the classes that were instances when they ran. The outer key says
    which parts of their names spell an owner, as in `*/{user}`."""

    def add(self, later: "UsageRecord") -> None:
        self.location = later.location
        self.seconds += later.seconds
        self.cpus += later.cpus
        self.capacity += later.capacity
        self.add_classes(later)
        add_to(self.unmanaged, later.unmanaged)
        add_to(self.modes, later.modes)
        for span in later.spans:
            append_span(self.spans, *span)
            if len(self.spans) > SPANS_MAX:
                one, other = self.spans[:2]
                self.spans[:2] = [(min(one[0], other[0]), max(one[1], other[1]), "patchy")]

    def add_class(self, name: str, amounts: Sequence[float]) -> None:
        pairs = zip_longest(self.classes.get(name, ()), amounts, fillvalue=0.0)
        self.classes[name] = [*starmap(operator.add, pairs)]

    def add_classes(
        self, other: "UsageRecord", part: float = 1.0, names: Collection[str] | None = None
    ) -> None:
        """Adds a part of the usage of another record's classes, or of those named."""
        names = other.classes if names is None else names
        for name in names:
            amounts = other.classes[name]
            self.add_class(name, amounts if part == 1 else [each * part for each in amounts])
        for pattern, used_s in other.owned.items():
            added = {name: used_s[name] for name in names if name in used_s}
            add_to(self.owned.setdefault(pattern, {}), added, part)

    def merge_smaller_half(self) -> bool:
        """Merges the smaller half of the classes into `OTHER`. False if no class is left."""
        names = sorted(self.classes.keys() - {OTHER}, key=lambda n: (-self.classes[n][USAGE], n))
        for name in names[len(names) // 2 :]:
            self.add_class(OTHER, self.classes.pop(name))
            for used_s in self.owned.values():
                used_s.pop(name, None)
        return bool(names)

    def fits(self) -> bool:
        """Whether the record can be stored with all its classes, and a field or two more."""
        return len(self._packed()) <= RECORD_BYTES_MAX - _SPARE_BYTES

    def encode(self) -> bytes:
        while len(data := self._packed()) > RECORD_BYTES_MAX:
            if not self.merge_smaller_half():
                break
        return data

    def _packed(self) -> bytes:
        content = {key: getattr(self, key) for key in _KEYS}
        # Sorted names compress better.
        classes = content["classes"] = dict(sorted(self.classes.items()))
        # Each class's owned part is 0 or 1 unless the policy changed, so it takes almost no room.
        content["owned"] = {
            pattern: [_part(used_s.get(name, 0.0), each[USAGE]) for name, each in classes.items()]
            for pattern, used_s in self.owned.items()
            if not used_s.keys().isdisjoint(classes)
        }
        content = {key: value for key, value in content.items() if value or key not in _OPTIONAL}
        return pack(content, use_single_float=True)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        content = unpack(data)
        record = cls(**{key: content[key] for key in _KEYS if key in content and key != "owned"})
        try:
            for pattern, parts in content.get("owned", {}).items():
                pairs = zip(record.classes.items(), parts, strict=True)
                record.owned[pattern] = {n: each[USAGE] * part for (n, each), part in pairs if part}
        except (AttributeError, LookupError, TypeError, ValueError):
            raise DamagedRecord from None
        return record


_KEYS = [each.name for each in fields(UsageRecord)]
_OPTIONAL = "summed_since", "summed_in", "summed_minutes", "owned"


def _part(amount: float, whole: float) -> float:
    part = round(amount / whole, 9) if whole else 0.0
    return int(part) if part.is_integer() else part


def add_to(sums: dict[str, float], more: Mapping[str, float], factor: float = 1.0) -> None:
    for name, amount in more.items():
        sums[name] = sums.get(name, 0.0) + amount * factor


def append_span(spans: list[CoveredSpan], start: float, end: float, kind: str) -> None:
    if spans and spans[-1][2] == kind and abs(start - spans[-1][1]) < JOINED_S:
        start = spans.pop()[0]
    spans.append((start, end, kind))


def time_buckets(start: float, end: float, bucket_s: int) -> Iterator[tuple[int, float, float]]:
    """Each minute or hour that a span overlaps, with the overlap's start and end within it."""
    bucket = int(start // bucket_s) * bucket_s
    while True:
        yield bucket, max(start - bucket, 0.0), min(end - bucket, bucket_s)
        if (bucket := bucket + bucket_s) >= end:
            return


def pack(content: Mapping[str, object], *, use_single_float: bool = False) -> bytes:
    # A small window, as the usual one would cost an idle agent a quarter of a megabyte.
    packer = zlib.compressobj(wbits=12, memLevel=5)
    plain = msgpack.packb(content, use_single_float=use_single_float)
    return packer.compress(plain) + packer.flush()


def unpack(data: bytes) -> dict[str, Any]:
    try:
        unpacker = zlib.decompressobj()
        plain = unpacker.decompress(data, UNPACKED_BYTES_MAX)
        content = msgpack.unpackb(plain, strict_map_key=False)
    except (zlib.error, ValueError, TypeError):
        raise DamagedRecord from None
    if not (unpacker.eof and isinstance(content, dict)):
        raise DamagedRecord
    return content
