"""The format of a job's journal: a log of all its output and results, in the order of commit.

    each entry: length (4) | CRC-32 (4) | msgpack of a tag and its fields

Every replica has the same bytes, so an offset means the same on each. A reader skips unknown tags
and extra fields. Clients read journals too, so this module imports little.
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
"""Updates beyond about this size go in another entry, so that every entry fits in a chunk."""

_HEADER = struct.Struct(">II")
_Starts = tuple[tuple[int, int], ...]


# Declared here, so that runners needn't import the serialization module.
serialized_as("Printed")(TaskOutput)
serialized_as("Ended")(TaskEnded)


@serialized_as("Opened")
class EpochStarted(NamedTuple):
    """A master's first entry."""

    epoch: int


@serialized_as("Heard")
class UpdatesReceived(NamedTuple):
    """An entry with a batch of output and results from one lease."""

    lease: str
    node: str
    updates_received: int
    """The lease's count of updates so far, so that a later master takes none twice."""
    items: tuple["JournalItem", ...]


@serialized_as("Cancelled")
class JobCancelled(NamedTuple):
    """An entry that records the user's cancellation."""


@serialized_as("Finished")
class JobFinished(NamedTuple):
    """An entry that says that no task is running, and none will start."""


@serialized_as("Counted")
class TaskResult(NamedTuple):
    """An item for the attempt that gives a task its one result."""

    ended: TaskEnded


@serialized_as("Retried")
class AttemptRetried(NamedTuple):
    """An item for an attempt after which the task is tried again."""

    ended: TaskEnded


@serialized_as("Outrun")
class AttemptSuperseded(NamedTuple):
    """An item for an attempt that ended while another of its task ran, or after another won."""

    ended: TaskEnded


@serialized_as("Remark")
class JobNote(NamedTuple):
    """An item with a message for the user from the master."""

    text: str


JournalItem = TaskOutput | TaskResult | AttemptRetried | AttemptSuperseded | JobNote
JournalEntry = EpochStarted | UpdatesReceived | JobCancelled | JobFinished
_ATTEMPT_ITEMS = {tag_of(kind): kind for kind in (TaskResult, AttemptRetried, AttemptSuperseded)}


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
    """Each known entry, with its offset."""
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


def epoch_starts_in(data: bytes, offset: int = 0) -> _Starts:
    """Each epoch that starts in this part of a journal, with its offset."""
    return tuple((e.epoch, offset + at) for at, e in entries(data) if isinstance(e, EpochStarted))


def common_length(ours: _Starts, length: int, theirs: _Starts) -> int:
    """The length of the prefix that two journals share. Each epoch has a single writer."""
    common, their_ends = 0, dict(zip(theirs, [*(s[1] for s in theirs[1:]), length], strict=False))
    for start, end in zip(ours, [*(s[1] for s in ours[1:]), length], strict=False):
        if start not in their_ends:
            break
        common = min(end, their_ends[start])
    return common


def _item(fields: Any) -> JournalItem | None:
    match fields:
        case ("Printed", attempt, task, stream, data, *_):
            return TaskOutput(attempt, task, stream, data)
        case ("Counted" | "Retried" | "Outrun" as tag, ended, *_):
            return _ATTEMPT_ITEMS[tag](TaskEnded(*ended[: len(TaskEnded._fields)]))
        case ("Remark", text, *_):
            return JobNote(text)
    return None


def describe_outcome(ended: TaskEnded) -> str:
    """How an attempt ended, as a phrase that follows the task's name."""
    text = {
        "exited": f"exited with {ended.code}",
        "signalled": f"was ended by signal {ended.code}",
        "out_of_memory": "ran out of memory",
        "timed_out": "reached its time limit",
        "not_started": "couldn't start",
        "unwritten": "couldn't have its output written",
    }.get(ended.outcome, f"was {ended.outcome}")
    return f"{text}: {ended.detail}" if ended.detail else text
