"""About tasks' inputs and outputs: between masters, the root, and nodes' caches."""

import hashlib
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import AfterValidator, Field

from rackbank.common.serialization import serialized_as
from rackbank.hierarchy.wire.messages import Address, ClassName, Count, Name
from rackbank.scheduling.leases.messages import Id, User
from rackbank.scheduling.staging.inputs import TaskInput, is_url
from rackbank.topology.blocks.index import PATH_BYTES_MAX

CacheKey = Annotated[str, Field(pattern=r"^[0-9a-f]{24}$")]
PathOrUrl = Annotated[str, Field(pattern=r"^(/|[a-z][a-z0-9+.-]*://)[^\x00]*$", max_length=8192)]


def _validate_input(given: TaskInput) -> TaskInput:
    is_named = given.source.startswith("/") or "://" in given.source
    numbers = given.length, given.offset or 0
    is_short = len(given.source) <= 2 * PATH_BYTES_MAX and len(given.version) <= 1000
    if not (is_named and is_short and 0 <= min(numbers) <= max(numbers) < 2**62):
        raise ValueError("not an input")
    if "\0" in given.source or (given.is_registered and is_url(given.source)):
        raise ValueError("not an input")
    return given


ValidInput = Annotated[TaskInput, AfterValidator(_validate_input)]


def cache_key(given: TaskInput, uid: int) -> str:
    """What a URL gives depends on who asks, and how. So users share only the copies of paths."""
    identity = given.source, given.offset, given.length, given.version, given.is_registered
    scope = uid if is_url(given.source) else None
    return hashlib.blake2b(repr((identity, scope)).encode(), digest_size=12).hexdigest()


@dataclass(frozen=True, slots=True)
class Credentials:
    """On whose behalf a source is opened."""

    user: User
    service_class: ClassName
    access: dict[str, str] = field(default_factory=dict)


@serialized_as("Backlog")
@dataclass(frozen=True, slots=True)
class InputBacklog:
    """From a master to the root: its unfinished inputs, or what has changed since the last."""

    owner: Id
    epoch: Count
    serial: Count
    counts: tuple[tuple[Count, Count], ...]
    """Each an input's number, and how many leases it can use, those that it has included."""
    inputs: tuple[tuple[Count, ValidInput], ...] = ()
    access: dict[str, str] | None = None
    """Given only with the whole."""


@serialized_as("Advert", incoming="coming", from_remote_storage="from_archive", missing="lacking")
@dataclass(frozen=True, slots=True)
class CacheReport:
    """From a cache to the root. It names only files that some job wants."""

    node: Name
    files: tuple[CacheKey, ...] = ()
    incoming: tuple[CacheKey, ...] = ()
    from_remote_storage: tuple[CacheKey, ...] = ()
    """Among those that are coming."""
    missing: tuple[CacheKey, ...] = ()
    failed: tuple[CacheKey, ...] = ()


@serialized_as("Interest")
@dataclass(frozen=True, slots=True)
class WantedFiles:
    """From the root to a cache."""

    wanted: tuple[CacheKey, ...] = ()
    unwanted: tuple[CacheKey, ...] = ()


@serialized_as("Stage", credentials="reader")
@dataclass(frozen=True, slots=True)
class StageFile:
    """From the root to a cache: get this. Said again, it may raise the bid."""

    input: ValidInput
    credentials: Credentials
    bid: float


# What follows is asked and answered.


@serialized_as("Route")
@dataclass(frozen=True, slots=True)
class FindFileSource:
    """Asks the root where to get a file from."""

    node: Name
    key: CacheKey
    homes: tuple[str, ...] = ()
    """Of one that is registered."""
    tried: tuple[Name, ...] = ()
    only_homes: bool = False
    awaited_bytes: Count = 0
    """Its length, if a task is waiting for it."""


@serialized_as("Directions", is_off_rack="is_far")
@dataclass(frozen=True, slots=True)
class FileSources:
    peers: dict[Name, Address] = field(default_factory=dict)
    """The nearest first. With none, the asker has its turn at the archive."""
    is_off_rack: bool = False
    """Whether even that is in another rack."""


@serialized_as("MakeWay")
@dataclass(frozen=True, slots=True)
class ThrottleUplink:
    """From the root: for about this long, a task waits for a file from beyond the node's rack."""

    seconds: Annotated[float, Field(ge=0, le=3600)]


@serialized_as("Vouch", credentials="reader")
@dataclass(frozen=True, slots=True)
class CheckAccess:
    """Asks a registered file's home whether a user may read it, and how it stands."""

    input: ValidInput
    credentials: Credentials


@serialized_as("Sighting", fingerprint="stamp")
@dataclass(frozen=True, slots=True)
class AccessGranted:
    length: Count
    fingerprint: str
    """It differs after any change to the source."""


@serialized_as("Borrow", credentials="reader", fingerprint="stamp")
@dataclass(frozen=True, slots=True)
class FetchFile:
    """Asks a peer to send a file to whoever calls with the token."""

    token: Id
    input: ValidInput
    credentials: Credentials
    fingerprint: str
    bid: float
    is_repeat: bool = False
    """Then it only raises the bid."""


@serialized_as("Loan", fingerprint="stamp")
@dataclass(frozen=True, slots=True)
class FileInfo:
    length: Count
    fingerprint: str
    checksum: Count | None = None
    """Of a cached copy, as it was when it came from its source."""


@serialized_as("Deliver", credentials="reader")
@dataclass(frozen=True, slots=True)
class UploadOutput:
    """Asks a node to write an attempt's output back. It is repeated until that is done."""

    job: Id
    attempt: Count
    credentials: Credentials
    target: PathOrUrl
    is_urgent: bool = False
