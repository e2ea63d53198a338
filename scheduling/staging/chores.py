"""What staging asks of the driver. Each chore ends in the outcome that it names, or in a `Fault`.

A source is only ever opened by a process of the reader's own user.
"""

from dataclasses import dataclass

from rackbank.scheduling.staging.cache import Copy
from rackbank.scheduling.wire.data import Reader


@dataclass(frozen=True, slots=True)
class Fault:
    text: str
    is_lasting: bool = False
    """Whether trying again is pointless."""
    is_nodes: bool = False
    """Whether another node may well do better."""


@dataclass(frozen=True, slots=True)
class Seen:
    length: int
    version: str
    """The same for all true copies of it."""
    stamp: str
    """It differs after any change, even one that hides its tracks."""


@dataclass(frozen=True, slots=True)
class Inspect:
    """Ends in `Seen`."""

    reader: Reader
    source: str
    patience_s: float


@dataclass(frozen=True, slots=True)
class FromSource:
    reader: Reader
    source: str
    start: int
    stamp: str
    """If it has any other, before or after, the chore fails."""


@dataclass(frozen=True, slots=True)
class FromPeer:
    address: str
    checksum: int | None


@dataclass(frozen=True, slots=True)
class Fetch:
    """Ends in the `Copy`, with its checksum. Until it is whole, it is under no name."""

    token: str
    copy: Copy
    origin: FromSource | FromPeer
    pace: float
    patience_s: float
    """For each piece."""


@dataclass(frozen=True, slots=True)
class Lend:
    """Ends in True, once the peer that fetches with this token has been sent all."""

    token: str
    origin: FromSource | Copy
    length: int
    pace: float
    patience_s: float


@dataclass(frozen=True, slots=True)
class WriteBack:
    """Ends in True. The target appears whole or not at all."""

    token: str
    reader: Reader
    handout: str
    target: str
    pace: float
    patience_s: float


@dataclass(frozen=True, slots=True)
class Handed:
    input: str
    output: str
    """Both are paths, which only the user can follow."""


@dataclass(frozen=True, slots=True)
class HandOut:
    """Ends in `Handed`. A fault that is neither lasting nor the node's is of a corrupt copy."""

    reader: Reader
    handout: str
    copy: Copy | None
    file_name: str
    has_output: bool


@dataclass(frozen=True, slots=True)
class TakeBack:
    uid: int
    handout: str
    output_too: bool


@dataclass(frozen=True, slots=True)
class Remove:
    copy: Copy


@dataclass(frozen=True, slots=True)
class SetPace:
    token: str
    pace: float
    """Bytes a second. At 0 the transfer is given up."""


Transfer = Fetch | Lend | WriteBack
Chore = Inspect | Transfer | HandOut | TakeBack | Remove | SetPace
