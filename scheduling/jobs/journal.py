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

from rackbank.common.serialization import serialized_as, tag_of
from rackbank.scheduling.leases.task_queue import TaskEnded, TaskOutput

CHUNK_BYTES = 1 << 20
"""The most that is read or sent at once."""
ENTRY_BYTES = 256 << 10
"""News beyond about this many go in another entry, so that each fits a chunk."""

_HEADER = struct.Struct(">II")


@serialized_as("Opened")
class EpochStarted(NamedTuple):
    """A master's first entry."""

    epoch: int


@serialized_as("Heard")
class UpdatesReceived(NamedTuple):
    lease: str
    node: str
    updates_received: int
    """Of the lease's news so far, so that a later master takes none of them twice."""
    items: tuple["JournalItem", ...]


@serialized_as("Cancelled")
class JobCancelled(NamedTuple):
    pass


@serialized_as("Finished")
class JobFinished(NamedTuple):
    pass


@serialized_as("Counted")
class TaskResult(NamedTuple):
    """A task's one result."""

    ended: TaskEnded


@serialized_as("Retried")
class AttemptRetried(NamedTuple):
    ended: TaskEnded


@serialized_as("Outrun")
class AttemptSuperseded(NamedTuple):
    """An attempt that ended while another of its task went on, or after that had won."""

    ended: TaskEnded


@serialized_as("Remark")
class JobNote(NamedTuple):
    text: str


JournalItem = TaskOutput | TaskResult | AttemptRetried | AttemptSuperseded | JobNote
JournalEntry = EpochStarted | UpdatesReceived | JobCancelled | JobFinished


def encode(entry: JournalEntry) -> bytes:
    fields: tuple[object, ...] = entry
    if isinstance(entry, UpdatesReceived):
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


def entries(data: bytes) -> Iterator[tuple[int, JournalEntry]]:
    """Each with its offset."""
    for start, end in spans(data):
        match msgpack.unpackb(data[start + _HEADER.size : end], use_list=False):
            case ("Heard", lease, node, count, items, *_):
                known = tuple(item for each in items if (item := _item(each)))
                yield start, UpdatesReceived(lease, node, count, known)
            case ("Opened", epoch, *_):
                yield start, EpochStarted(epoch)
            case ("Cancelled", *_):
                yield start, JobCancelled()
            case ("Finished", *_):
                yield start, JobFinished()


def epoch_starts_in(data: bytes, offset: int = 0) -> tuple[tuple[int, int], ...]:
    """Each epoch that opens in this part of a journal, and where."""
    return tuple((e.epoch, offset + at) for at, e in entries(data) if isinstance(e, EpochStarted))


def _item(fields: Any) -> JournalItem | None:
    match fields:
        case ("Counted", ended, *_):
            return TaskResult(TaskEnded(*ended[: len(TaskEnded._fields)]))
        case ("Printed", attempt, task, stream, data, *_):
            return TaskOutput(attempt, task, stream, data)
        case ("Retried", ended, *_):
            return AttemptRetried(TaskEnded(*ended[: len(TaskEnded._fields)]))
        case ("Outrun", ended, *_):
            return AttemptSuperseded(TaskEnded(*ended[: len(TaskEnded._fields)]))
        case ("Remark", text, *_):
            return JobNote(text)
    return None


def describe_outcome(ended: TaskEnded) -> str:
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
