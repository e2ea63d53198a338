"""How a job's record holds the lines of `--each`, and what `retry` needs.

Lines are compressed in chunks, so that a master unpacks only those that it needs next. Clients use
this module too, so it imports little.
"""

import functools
import zlib
from collections.abc import Iterable, Sequence

from rackbank.scheduling.leases.task_queue import TaskCommand
from rackbank.scheduling.limits import COMMAND_BYTES_MAX, LINE_BYTES_MAX

PLACEHOLDER = b"{}"
LINES_PER_CHUNK = 256
_UNRUNNABLE = b"\0"
"""Stands for a line that is missing or too long. No task can start with it."""


def pack_lines(lines: Sequence[bytes]) -> tuple[bytes, ...]:
    starts = range(0, len(lines), LINES_PER_CHUNK)
    return tuple(zlib.compress(b"\0".join(lines[at : at + LINES_PER_CHUNK])) for at in starts)


def line_of(chunks: Sequence[bytes], task: int) -> bytes:
    """A task's line. The chunks come from a user, and may hold anything."""
    chunk, index = divmod(task, LINES_PER_CHUNK)
    try:
        return _unpack(chunks[chunk])[index]
    except (IndexError, zlib.error):
        return _UNRUNNABLE


@functools.lru_cache(maxsize=4)
def _unpack(chunk: bytes) -> list[bytes]:
    data = zlib.decompressobj().decompress(chunk, LINES_PER_CHUNK * (LINE_BYTES_MAX + 1))
    return data.split(b"\0", LINES_PER_CHUNK)


def with_line(command: TaskCommand, line: bytes) -> TaskCommand:
    """The command with the line in place of each `{}`."""
    if len(line) * sum(each.count(PLACEHOLDER) for each in command.argv) > COMMAND_BYTES_MAX:
        line = _UNRUNNABLE
    return command._replace(argv=tuple(each.replace(PLACEHOLDER, line) for each in command.argv))


def erased(secret: bytes) -> bytes:
    """A null byte, which no variable can hold, and 16 bits by which to notice a changed value."""
    return secret if secret[:1] == b"\0" else b"\0" + zlib.crc32(secret).to_bytes(4)[:2]


def pack_numbers(tasks: Iterable[int], count: int) -> bytes:
    """A bitmap of `count` bits, in which those of `tasks` are set."""
    bitmap = bytearray(-(-count // 8))
    for task in tasks:
        bitmap[task // 8] |= 1 << task % 8
    return bytes(bitmap)


def unpack_numbers(bitmap: bytes, count: int) -> bytes:
    """A "1" or a "0" for each of `count` tasks. An empty bitmap selects them all."""
    if not bitmap:
        return b"1" * count
    return f"{int.from_bytes(bitmap, 'little'):b}"[::-1].encode().ljust(count, b"0")[:count]
