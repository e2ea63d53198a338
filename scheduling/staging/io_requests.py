"""The I/O that staging asks of its driver, and the results. Any request may give `IoFailure`.

A source is only ever opened by a process of the user in the credentials.
"""

from dataclasses import dataclass

from rackbank.scheduling.staging.cache import CachedFile
from rackbank.scheduling.staging.inputs import PartScan
from rackbank.scheduling.staging.messages import Credentials


@dataclass(frozen=True, slots=True)
class IoFailure:
    """The result of a staging or VM request that failed."""

    text: str
    is_permanent: bool = False
    """Whether a retry is pointless."""
    is_node_fault: bool = False
    """Whether another node might succeed."""
    retry_after_s: float = 0.0
    """The pause that the server asked for."""


@dataclass(frozen=True, slots=True)
class SourceStat:
    """The result of `StatSource`."""

    length: int
    version: str
    """The same for all true copies of the file."""
    fingerprint: str
    """Differs after any change, even one that restores the modification time."""
    lines: tuple[int, int] | None = None
    """The start and length of the lines that start in the request's `block`."""
    scan: PartScan | None = None
    """Of the request's `part`."""


@dataclass(frozen=True, slots=True)
class StatSource:
    """Opens a source as the user, and returns its `SourceStat`."""

    credentials: Credentials
    source: str
    timeout_s: float
    block: tuple[int, int] | None = None
    part: tuple[int, int] | None = None
    """Each is a start and a length."""


@dataclass(frozen=True, slots=True)
class FromSource:
    """A file to read from its source. The read fails if the fingerprint differs before or after."""

    credentials: Credentials
    source: str
    start: int
    fingerprint: str


@dataclass(frozen=True, slots=True)
class FromPeer:
    """A file to read from another node."""

    address: str
    checksum: int | None


@dataclass(frozen=True, slots=True)
class FromParts:
    """A file to build by concatenating pieces that are on this node's disk. Each has its length."""

    pieces: tuple[tuple[FromSource | CachedFile, int], ...]


Origin = FromSource | FromPeer | FromParts


@dataclass(frozen=True, slots=True)
class Download:
    """Returns the `CachedFile` with its checksum. The file has no name until it is complete."""

    token: str
    copy: CachedFile
    origin: Origin
    rate: float
    timeout_s: float
    """For each chunk."""


@dataclass(frozen=True, slots=True)
class SendToPeer:
    """Returns True once the whole file has gone to the peer that connects with the token."""

    token: str
    origin: FromSource | CachedFile
    length: int
    rate: float
    timeout_s: float


@dataclass(frozen=True, slots=True)
class Upload:
    """Uploads a task folder's output, and returns True. The target appears whole or not at all."""

    token: str
    credentials: Credentials
    folder: str
    target: str
    rate: float
    timeout_s: float


@dataclass(frozen=True, slots=True)
class TaskPaths:
    """The paths of an attempt's input and output, which only its user can follow."""

    input: str
    output: str


@dataclass(frozen=True, slots=True)
class CreateTaskFolder:
    """Returns `TaskPaths`. A failure with neither flag set means that the copy is corrupt."""

    credentials: Credentials
    folder: str
    copy: CachedFile | None
    file_name: str
    has_output: bool


@dataclass(frozen=True, slots=True)
class CleanTaskFolder:
    """Removes an attempt's input, and optionally its output."""

    uid: int
    folder: str
    remove_output: bool


@dataclass(frozen=True, slots=True)
class RemoveCachedFile:
    """Deletes a file from the cache's folder."""

    copy: CachedFile


@dataclass(frozen=True, slots=True)
class SetTransferRate:
    """Limits a running transfer, in bytes a second. A rate of 0 cancels the transfer."""

    token: str
    rate: float


TransferIo = Download | SendToPeer | Upload
_FolderIo = CreateTaskFolder | CleanTaskFolder | RemoveCachedFile
StagingIo = StatSource | TransferIo | SetTransferRate | _FolderIo
