"""What staging asks of the driver. Each chore ends in the outcome that it names, or in a `IoFailure`.

A source is only ever opened by a process of the reader's own user.
"""

from dataclasses import dataclass

from rackbank.scheduling.staging.cache import CachedFile
from rackbank.scheduling.staging.messages import Credentials


@dataclass(frozen=True, slots=True)
class IoFailure:
    text: str
    is_permanent: bool = False
    """Whether trying again is pointless."""
    is_node_fault: bool = False
    """Whether another node may well do better."""


@dataclass(frozen=True, slots=True)
class SourceStat:
    length: int
    version: str
    """The same for all true copies of it."""
    fingerprint: str
    """It differs after any change, even one that hides its tracks."""


@dataclass(frozen=True, slots=True)
class StatSource:
    """Ends in `SourceStat`."""

    credentials: Credentials
    source: str
    timeout_s: float


@dataclass(frozen=True, slots=True)
class FromSource:
    credentials: Credentials
    source: str
    start: int
    fingerprint: str
    """If it has any other, before or after, the chore fails."""


@dataclass(frozen=True, slots=True)
class FromPeer:
    address: str
    checksum: int | None


@dataclass(frozen=True, slots=True)
class Download:
    """Ends in the `CachedFile`, with its checksum. Until it is whole, it is under no name."""

    token: str
    copy: CachedFile
    origin: FromSource | FromPeer
    rate: float
    timeout_s: float
    """For each piece."""


@dataclass(frozen=True, slots=True)
class SendToPeer:
    """Ends in True, once the peer that fetches with this token has been sent all."""

    token: str
    origin: FromSource | CachedFile
    length: int
    rate: float
    timeout_s: float


@dataclass(frozen=True, slots=True)
class Upload:
    """Ends in True. The target appears whole or not at all."""

    token: str
    credentials: Credentials
    folder: str
    target: str
    rate: float
    timeout_s: float


@dataclass(frozen=True, slots=True)
class TaskPaths:
    input: str
    output: str
    """Both are paths, which only the user can follow."""


@dataclass(frozen=True, slots=True)
class CreateTaskFolder:
    """Ends in `TaskPaths`. A fault that is neither lasting nor the node's is of a corrupt copy."""

    credentials: Credentials
    folder: str
    copy: CachedFile | None
    file_name: str
    has_output: bool


@dataclass(frozen=True, slots=True)
class CleanTaskFolder:
    uid: int
    folder: str
    remove_output: bool


@dataclass(frozen=True, slots=True)
class RemoveCachedFile:
    copy: CachedFile


@dataclass(frozen=True, slots=True)
class SetTransferRate:
    token: str
    rate: float
    """Bytes a second. At 0 the transfer is given up."""


TransferIo = Download | SendToPeer | Upload
StagingIo = (
    StatSource
    | TransferIo
    | CreateTaskFolder
    | CleanTaskFolder
    | RemoveCachedFile
    | SetTransferRate
)
