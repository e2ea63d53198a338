"""The root's orders to a job's replicas, and the requests by which replicas copy from each other.

`repair.py` and `parking.py` give the orders.
"""

from rackbank.common.serialization import message
from rackbank.hierarchy.wire.messages import Address, Count
from rackbank.scheduling.jobs.messages import (
    EpochStarts,
    JobIds,
    JobRecord,
    ReplicaAddresses,
    ReplicaState,
)
from rackbank.scheduling.leases.messages import Id


@message()
class ReplaceReplica:
    """The root's order to a master: to add a replica, in place of `old` if that is given.

    With only `old`, it goes to the survivor of two replicas, whose other has been forgotten.
    """

    job: Id
    serial: Count
    """That of the set to change."""
    old: str
    new: str = ""
    address: str = ""
    is_stopped: bool = False
    """Whether `old` is known not to be running, even beyond a partition."""


@message()
class UndoReplacement:
    """The root's order to take `old` back in place of `new`, which never got its copy.

    It goes to the one replica that is left when the third has stopped for good.
    """

    job: Id
    serial: Count
    old: str
    new: str
    address: Address
    """That of `old`."""


@message()
class CopyJob:
    """The root's order to have a finished job as `source` has it, and to note its replicas."""

    job: Id
    source: Address
    best: ReplicaState
    replicas: ReplicaAddresses
    serial: Count
    needs_room: bool = False
    """Whether to decline if another job would have to go."""


@message()
class DropJob:
    """An order to erase a spare or abandoned copy, if its set's serial is below this one."""

    job: Id
    serial: Count


@message()
class StopJob:
    """The root's word that a user has cancelled a job through a replica that had no master."""

    job: Id


@message()
class ParkJob:
    """The root's order to leave a waiting job without a master, or to wake it."""

    job: Id
    is_parked: bool
    after: JobIds | None = None
    """If given, all other jobs that it had to wait for have succeeded."""


@message()
class FetchJob:
    """Asks for a finished job's record, or with an `offset`, for a chunk of its journal."""

    job: Id
    offset: Count | None = None
    epoch_starts: EpochStarts = ()
    """Those of the journal that the chunk is for."""


@message()
class FetchRecord:
    """Asks for a job's whole record, finished or not, for a replica that has lost its own."""

    job: Id


@message()
class JobChunk:
    """The reply to `FetchJob` or `FetchRecord`."""

    record: JobRecord | None = None
    data: bytes = b""
