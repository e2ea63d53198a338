"""The messages about task inputs and outputs, between masters, the root and nodes' caches."""

import hashlib
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import AfterValidator, Field

from rackbank.common.serialization import message
from rackbank.hierarchy.wire.messages import Address, ClassName, Count, Name
from rackbank.scheduling.leases.messages import Id, User
from rackbank.scheduling.limits import INPUTS_BYTES_MAX
from rackbank.scheduling.staging.inputs import PartScan, TaskInput, is_url
from rackbank.topology.blocks import PATH_BYTES_MAX

CacheKey = Annotated[str, Field(pattern=r"^[0-9a-f]{24}$")]
PathOrUrl = Annotated[str, Field(pattern=r"^(/|[a-z][a-z0-9+.-]*://)[^\x00]*$", max_length=8192)]


def _validate_input(file: TaskInput) -> TaskInput:
    is_named = file.source.startswith("/") or "://" in file.source
    numbers = file.length, file.offset or 0
    is_short = len(file.source) <= 2 * PATH_BYTES_MAX and len(file.version) <= INPUTS_BYTES_MAX
    if not (is_named and is_short and 0 <= min(numbers) <= max(numbers) < 2**62):
        raise ValueError("not an input")
    if "\0" in file.source or (file.is_registered and is_url(file.source)):
        raise ValueError("not an input")
    return file


ValidInput = Annotated[TaskInput, AfterValidator(_validate_input)]


def cache_key(file: TaskInput, uid: int) -> str:
    """Identifies an input in caches. A URL's content may depend on who asks, so it is per user."""
    identity = file.source, file.offset, file.length, file.version, file.is_registered
    scope = uid if is_url(file.source) else None
    return hashlib.blake2b(repr((identity, scope)).encode(), digest_size=12).hexdigest()


@dataclass(frozen=True, slots=True)
class Credentials:
    """The user on whose behalf a source is opened. `access` has their storage variables."""

    user: User
    service_class: ClassName
    access: dict[str, str] = field(default_factory=dict)


@message("Backlog")
class InputBacklog:
    """Tells the root a job's unfinished inputs: all of them, or the changes since the last."""

    owner: Id
    epoch: Count
    serial: Count
    counts: tuple[tuple[Count, Count], ...]
    """Each input's number, and how many leases it can use, including those that it has."""
    inputs: tuple[tuple[Count, ValidInput], ...] = ()
    access: dict[str, str] | None = None
    """Set only in a message that lists all inputs."""


@message("Advert", incoming="coming", from_remote_storage="from_archive", missing="lacking")
class CacheReport:
    """Tells the root which of the wanted files a node's cache has, is getting, or lacks."""

    node: Name
    files: tuple[CacheKey, ...] = ()
    incoming: tuple[CacheKey, ...] = ()
    from_remote_storage: tuple[CacheKey, ...] = ()
    """A subset of `incoming`."""
    missing: tuple[CacheKey, ...] = ()
    failed: tuple[CacheKey, ...] = ()


@message("Interest")
class WantedFiles:
    """Tells a cache which files some job wants, and which no job wants any more."""

    wanted: tuple[CacheKey, ...] = ()
    unwanted: tuple[CacheKey, ...] = ()


@message("Stage", credentials="reader")
class StageFile:
    """Tells a cache to fetch a file ahead of its tasks. A repeat may raise the bid."""

    input: ValidInput
    credentials: Credentials
    bid: float


# The rest are requests and their replies.


@message("Route")
class FindFileSource:
    """Asks the root where to get a file from."""

    node: Name
    key: CacheKey
    homes: tuple[str, ...] = ()
    """Set for a registered file."""
    tried: tuple[Name, ...] = ()
    only_homes: bool = False
    awaited_bytes: Count = 0
    """The file's length, if a task is waiting for it."""


@message("Directions", is_off_rack="is_far")
class FileSources:
    """The peers that have a file, nearest first. With none, the asker may read remote storage."""

    peers: dict[Name, Address] = field(default_factory=dict)
    is_off_rack: bool = False
    """Whether even the nearest peer is in another rack."""


@message("MakeWay")
class ThrottleUplink:
    """Tells a node to slow its off-rack downloads, as a task in its rack awaits one."""

    seconds: Annotated[float, Field(ge=0, le=3600)]


@message("Vouch", credentials="reader")
class CheckAccess:
    """Asks a registered file's home whether a user may read the file."""

    input: ValidInput
    credentials: Credentials


@message("Sighting", fingerprint="stamp")
class AccessGranted:
    """The reply to `CheckAccess`. The fingerprint differs after any change to the file."""

    length: Count
    fingerprint: str
    shift: Count = 0
    """How far into its block the input starts."""
    scan: PartScan | None = None


@message("Borrow", credentials="reader", fingerprint="stamp")
class FetchFile:
    """Asks a peer to send a file to whoever connects with the token. A repeat raises the bid."""

    token: Id
    input: ValidInput
    credentials: Credentials
    fingerprint: str
    bid: float
    is_repeat: bool = False


@message("Loan", fingerprint="stamp")
class FileInfo:
    """The reply to `FetchFile`. A cached copy has the checksum from when it left its source."""

    length: Count
    fingerprint: str
    checksum: Count | None = None


@message("Deliver", credentials="reader")
class UploadOutput:
    """Asks a node to upload an attempt's output. The master repeats it until that is done."""

    job: Id
    attempt: Count
    credentials: Credentials
    target: PathOrUrl
    is_urgent: bool = False
