"""A job's journal: all its output and results, in the order in which they counted.

    each entry: length (4) | CRC-32 (4) | msgpack of a kind and its fields

Every holder has the same bytes, so an offset means the same at each. Kinds that a reader doesn't
know, and fields after those that it knows, are passed over. Clients read it too, so this imports
little.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgpack

from rackbank.common.serialization import tag_of
from rackbank.scheduling.node.task_queue import Ended, Printed

CHUNK_BYTES = 1 << 20
"""The most that is read or sent at once."""
ENTRY_BYTES = 256 << 10
"""News beyond about this many go in another entry, so that each fits a chunk."""

_HEADER = struct.Struct(">II")


class Opened(NamedTuple):
    """A master's first entry."""

    epoch: int


class Heard(NamedTuple):
    lease: str
    node: str
    count_heard: int
    """Of the lease's news so far, so that a later master takes none of them twice."""
    items: tuple["Item", ...]


class Cancelled(NamedTuple):
    pass


class Finished(NamedTuple):
    pass


class Counted(NamedTuple):
    """A task's one result."""

    ended: Ended


class Retried(NamedTuple):
    ended: Ended


class Outrun(NamedTuple):
    """An attempt that ended while another of its task went on, or after that had won."""

    ended: Ended


class Remark(NamedTuple):
    text: str


Item = Printed | Counted | Retried | Outrun | Remark
Entry = Opened | Heard | Cancelled | Finished


def encode(entry: Entry) -> bytes:
    fields: tuple[object, ...] = entry
    if isinstance(entry, Heard):
        fields = (*entry[:3], [(tag_of(type(item)), *item) for item in entry.items])
    payload: bytes = msgpack.packb((tag_of(type(entry)), *fields))
    return _HEADER.pack(len(payload), zlib.crc32(payload)) + payload


def spans(data: bytes) -> Iterator[tuple[int, int]]:
    """Where each entry starts and ends, up to the first that is cut short or damaged."""
    start, view = 0, memoryview(data)
    while start + _HEADER.size <= len(data):
        length, checksum = _HEADER.unpack_from(data, start)
        end = start + _HEADER.size + length
        if not length or end > len(data) or zlib.crc32(view[end - length : end]) != checksum:
            return
        yield start, end
        start = end


def whole_entries(data: bytes) -> bytes:
    return data[: max((end for _, end in spans(data)), default=0)]


def entries(data: bytes) -> Iterator[tuple[int, Entry]]:
    """Each with its offset."""
    for start, end in spans(data):
        match msgpack.unpackb(data[start + _HEADER.size : end], use_list=False):
            case ("Heard", lease, node, count, items, *_):
                known = tuple(item for each in items if (item := _item(each)))
                yield start, Heard(lease, node, count, known)
            case ("Opened", epoch, *_):
                yield start, Opened(epoch)
            case ("Cancelled", *_):
                yield start, Cancelled()
            case ("Finished", *_):
                yield start, Finished()


def starts_in(data: bytes, offset: int = 0) -> tuple[tuple[int, int], ...]:
    """Each epoch that opens in this part of a journal, and where."""
    return tuple((e.epoch, offset + at) for at, e in entries(data) if isinstance(e, Opened))


def _item(fields: Any) -> Item | None:
    match fields:
        case ("Counted", ended, *_):
            return Counted(Ended(*ended[: len(Ended._fields)]))
        case ("Printed", attempt, task, stream, data, *_):
            return Printed(attempt, task, stream, data)
        case ("Retried", ended, *_):
            return Retried(Ended(*ended[: len(Ended._fields)]))
        case ("Outrun", ended, *_):
            return Outrun(Ended(*ended[: len(Ended._fields)]))
        case ("Remark", text, *_):
            return Remark(text)
    return None


def in_words(ended: Ended) -> str:
    """What became of a task, to follow its name."""
    text = {
        "exited": f"exited with {ended.code}",
        "signalled": f"was ended by signal {ended.code}",
        "out_of_memory": "ran out of memory",
        "timed_out": "reached its time limit",
        "not_started": "couldn't start",
        "unwritten": "couldn't have its output written",
    }.get(ended.outcome, f"was {ended.outcome}")
    return f"{text}: {ended.detail}" if ended.detail else text
