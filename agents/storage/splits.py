"""Where a file may be divided among tasks. The rules are those of Hadoop's `TextInputFormat`.

A line belongs to the block in which it starts, however far it runs on. Only a line feed ends a
line, so neither a CRLF nor a line that contains a CR is ever torn.
"""

from rackbank.agents.storage.remote import RemoteStorage
from rackbank.common.errors import OperationError
from rackbank.scheduling.staging.inputs import SNIFFED_BYTES, PartScan

UNSPLITTABLE = (
    *(".gz", ".tgz", ".deflate", ".bz2", ".snappy", ".lz4", ".lzo", ".lzo_deflate", ".zst", ".xz"),
    *(".br", ".zip", ".tar", ".parquet", ".orc", ".avro", ".seq"),
)
"""Hadoop can split some of these, but only with a reader that also has the file's header."""
_PROBE_BYTES_MIN, _PROBE_BYTES_MAX = 4 << 10, 4 << 20


def is_splittable(path: str) -> bool:
    return not path.lower().endswith(UNSPLITTABLE)


def is_hidden(name: str) -> bool:
    """Whether Hadoop leaves a file or folder out of a job's input, as it does `_SUCCESS`."""
    return name.startswith(("_", "."))


def first_line_start(storage: RemoteStorage, source: str, start: int, end: int) -> int | None:
    """The offset of the first line that starts in a range of a file, if any does."""
    if not start:
        return 0
    at, size = start - 1, _PROBE_BYTES_MIN
    while at < end - 1:
        if not (data := b"".join(storage.read(source, at, min(size, end - 1 - at)))):
            raise OperationError("it was cut short")
        if (index := data.find(b"\n")) >= 0:
            return at + index + 1
        at, size = at + len(data), min(8 * size, _PROBE_BYTES_MAX)
    return None


def scan(storage: RemoteStorage, source: str, start: int, end: int) -> PartScan:
    head = b"".join(storage.read(source, start, min(end - start, SNIFFED_BYTES)))
    line_end = first_line_start(storage, source, start + 1, end + 1)
    return PartScan(line_end - start if line_end else 0, b"\0" in head)


def lines_of_block(
    storage: RemoteStorage, source: str, start: int, length: int, file_length: int
) -> tuple[int, int]:
    """The start and length of a block's lines. A file that isn't text keeps its exact blocks."""
    head = b"".join(storage.read(source, 0, SNIFFED_BYTES))
    if b"\0" in head or b"\n" not in head:
        return start, length
    if (first := first_line_start(storage, source, start, start + length)) is None:
        return start + length, 0
    end = first_line_start(storage, source, start + length, file_length) or file_length
    return first, end - first
