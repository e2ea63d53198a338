"""About tasks' inputs and outputs: between masters, the root, and nodes' caches."""

import hashlib
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import AfterValidator, Field

from rackbank.hierarchy.wire.messages import Address, ClassName, Count, Name
from rackbank.scheduling.staging.inputs import Input, is_url
from rackbank.scheduling.wire.leases import Id, User
from rackbank.topology.blocks.index import PATH_BYTES_MAX

Key = Annotated[str, Field(pattern=r"^[0-9a-f]{24}$")]
Source = Annotated[str, Field(pattern=r"^(/|[a-z][a-z0-9+.-]*://)[^\x00]*$", max_length=8192)]


def _sound(given: Input) -> Input:
    is_named = given.source.startswith("/") or "://" in given.source
    numbers = given.length, given.offset or 0
    is_short = len(given.source) <= 2 * PATH_BYTES_MAX and len(given.version) <= 1000
    if not (is_named and is_short and 0 <= min(numbers) <= max(numbers) < 2**62):
        raise ValueError("not an input")
    if "\0" in given.source or (given.is_registered and is_url(given.source)):
        raise ValueError("not an input")
    return given


SoundInput = Annotated[Input, AfterValidator(_sound)]


def key_of(given: Input, uid: int) -> str:
    """What a URL gives depends on who asks, and how. So users share only the copies of paths."""
    identity = given.source, given.offset, given.length, given.version, given.is_registered
    scope = uid if is_url(given.source) else None
    return hashlib.blake2b(repr((identity, scope)).encode(), digest_size=12).hexdigest()


@dataclass(frozen=True, slots=True)
class Reader:
    """On whose behalf a source is opened."""

    user: User
    service_class: ClassName
    access: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Backlog:
    """From a master to the root: its unfinished inputs, or what has changed since the last."""

    owner: Id
    epoch: Count
    serial: Count
    counts: tuple[tuple[Count, Count], ...]
    """Each an input's number, and how many leases it can use, those that it has included."""
    inputs: tuple[tuple[Count, SoundInput], ...] = ()
    access: dict[str, str] | None = None
    """Given only with the whole."""


@dataclass(frozen=True, slots=True)
class Advert:
    """From a cache to the root. It names only files that some job wants."""

    node: Name
    files: tuple[Key, ...] = ()
    coming: tuple[Key, ...] = ()
    from_archive: tuple[Key, ...] = ()
    """Among those that are coming."""
    lacking: tuple[Key, ...] = ()
    failed: tuple[Key, ...] = ()


@dataclass(frozen=True, slots=True)
class Interest:
    """From the root to a cache."""

    wanted: tuple[Key, ...] = ()
    unwanted: tuple[Key, ...] = ()


@dataclass(frozen=True, slots=True)
class Stage:
    """From the root to a cache: get this. Said again, it may raise the bid."""

    input: SoundInput
    reader: Reader
    bid: float


# What follows is asked and answered.


@dataclass(frozen=True, slots=True)
class Route:
    """Asks the root where to get a file from."""

    node: Name
    key: Key
    homes: tuple[str, ...] = ()
    """Of one that is registered."""
    tried: tuple[Name, ...] = ()
    only_homes: bool = False
    awaited_bytes: Count = 0
    """Its length, if a task is waiting for it."""


@dataclass(frozen=True, slots=True)
class Directions:
    peers: dict[Name, Address] = field(default_factory=dict)
    """The nearest first. With none, the asker has its turn at the archive."""
    is_far: bool = False
    """Whether even that is in another rack."""


@dataclass(frozen=True, slots=True)
class MakeWay:
    """From the root: for about this long, a task waits for a file from beyond the node's rack."""

    seconds: Annotated[float, Field(ge=0, le=3600)]


@dataclass(frozen=True, slots=True)
class Vouch:
    """Asks a registered file's home whether a user may read it, and how it stands."""

    input: SoundInput
    reader: Reader


@dataclass(frozen=True, slots=True)
class Sighting:
    length: Count
    stamp: str
    """It differs after any change to the source."""


@dataclass(frozen=True, slots=True)
class Borrow:
    """Asks a peer to send a file to whoever calls with the token."""

    token: Id
    input: SoundInput
    reader: Reader
    stamp: str
    bid: float
    is_repeat: bool = False
    """Then it only raises the bid."""


@dataclass(frozen=True, slots=True)
class Loan:
    length: Count
    stamp: str
    checksum: Count | None = None
    """Of a cached copy, as it was when it came from its source."""


@dataclass(frozen=True, slots=True)
class Deliver:
    """Asks a node to write an attempt's output back. It is repeated until that is done."""

    job: Id
    attempt: Count
    reader: Reader
    target: Source
    is_urgent: bool = False
