"""All that passes between a scheduler and its driver: events go in, and effects come out."""

from dataclasses import dataclass
from typing import NamedTuple

from rackbank.common.rpc import Problem
from rackbank.hierarchy.events import InventoryChanged, Log, TimerFired, WakeAt
from rackbank.hierarchy.wire.local import LocalReply
from rackbank.scheduling.jobs.messages import EpochStarts, JobRecord
from rackbank.scheduling.leases.messages import CreateLease, Lease, User
from rackbank.scheduling.leases.task_queue import RunnerInstruction, TaskOutcome, TaskUpdates
from rackbank.scheduling.links import LinkMessage
from rackbank.scheduling.local_requests import UserRequest
from rackbank.scheduling.placement.problem import PlacementProblem, PlacementSolution
from rackbank.scheduling.staging.cache import CachedFile
from rackbank.scheduling.staging.inputs import StagingResult
from rackbank.scheduling.staging.io_requests import StagingIo
from rackbank.scheduling.staging.prices import Utilization
from rackbank.scheduling.vms.io_requests import VmIo
from rackbank.scheduling.vms.messages import StoredVm


class StoredJob(NamedTuple):
    """A job, as a holder finds it on its disk."""

    record: JobRecord
    epoch_starts: EpochStarts
    length: int


@dataclass(frozen=True, slots=True)
class SchedulerStarted:
    wall_offset_s: float
    leases: tuple[CreateLease, ...] = ()
    """Leases of an earlier start, whose runners may still be there."""
    jobs: tuple[StoredJob, ...] = ()
    cached_files: tuple[CachedFile, ...] = ()
    task_folders: tuple[tuple[int, str], ...] = ()
    """Each with its user."""
    vms: tuple[StoredVm, ...] = ()


@dataclass(slots=True)
class MessagesReceived:
    address: str
    messages: list[LinkMessage]


@dataclass(frozen=True, slots=True)
class UserRequestReceived:
    """To be met by one `ReplyToUser` with the same id."""

    id: int
    user: User
    request: UserRequest


@dataclass(frozen=True, slots=True)
class IoCompleted:
    """The outcome of a chore; or of a `DoDiskIo`: what was read, or None if it failed."""

    id: int
    result: object


@dataclass(frozen=True, slots=True)
class PlacementSolved:
    id: int
    solution: PlacementSolution | str
    """Or why there is none."""


@dataclass(frozen=True, slots=True)
class UtilizationMeasured:
    """It comes every `MEASURE_S`, or less often while the node's traffic is quiet."""

    utilization: Utilization


@dataclass(slots=True)
class RunnerReported:
    lease: str
    updates: TaskUpdates


@dataclass(frozen=True, slots=True)
class RunnerEnded:
    """Nothing runs in the lease any more."""

    lease: str
    outcome: TaskOutcome = "lost"
    reason: str = "its runner ended"


@dataclass(frozen=True, slots=True)
class GuestStateChanged:
    """A VM's monitor has stopped its guest, or let it go on."""

    lease: str
    is_running: bool


@dataclass(frozen=True, slots=True)
class HealthChecked:
    fault: str


SchedulerEvent = (
    SchedulerStarted
    | TimerFired
    | MessagesReceived
    | UserRequestReceived
    | IoCompleted
    | RunnerReported
    | RunnerEnded
    | GuestStateChanged
    | HealthChecked
    | PlacementSolved
    | UtilizationMeasured
)


@dataclass(slots=True)
class SendMessages:
    address: str
    messages: list[LinkMessage]


@dataclass(frozen=True, slots=True)
class ReplyToUser:
    id: int
    reply: LocalReply | Problem


@dataclass(frozen=True, slots=True)
class SaveJob:
    record: JobRecord


@dataclass(frozen=True, slots=True)
class WriteJournal:
    """Cuts a journal off at the offset, and goes on from there."""

    job: str
    offset: int
    data: bytes


@dataclass(frozen=True, slots=True)
class ReadJournal:
    job: str
    offset: int
    count: int


@dataclass(frozen=True, slots=True)
class EraseJob:
    job: str


@dataclass(frozen=True, slots=True)
class SaveVm:
    stored: StoredVm


@dataclass(frozen=True, slots=True)
class EraseVm:
    id: str


DiskIo = SaveJob | WriteJournal | ReadJournal | EraseJob | SaveVm | EraseVm


@dataclass(frozen=True, slots=True)
class DoDiskIo:
    """These are done in order, and complete only once a power cut would spare them."""

    id: int
    request: DiskIo


@dataclass(frozen=True, slots=True)
class DoStagingIo:
    """These are done side by side, and begun in order."""

    id: int
    request: StagingIo


@dataclass(frozen=True, slots=True)
class DoVmIo:
    id: int
    request: VmIo


@dataclass(frozen=True, slots=True)
class SolvePlacement:
    """To be met by one `PlacementSolved`. Nothing else may wait for that."""

    id: int
    problem: PlacementProblem


@dataclass(frozen=True, slots=True)
class StartRunner:
    """To be met, some day, by one `RunnerEnded`."""

    grant: CreateLease


@dataclass(slots=True)
class InstructRunner:
    lease: str
    instruction: RunnerInstruction


@dataclass(frozen=True, slots=True)
class PassStagingResult:
    lease: str
    attempt: int
    result: StagingResult


@dataclass(frozen=True, slots=True)
class ResizeRunner:
    lease: Lease


@dataclass(frozen=True, slots=True)
class EvictRunner:
    lease: str
    grace_s: float


@dataclass(frozen=True, slots=True)
class StopRunner:
    lease: str


RunnerEffect = (
    StartRunner | InstructRunner | PassStagingResult | ResizeRunner | EvictRunner | StopRunner
)
SchedulerEffect = (
    SendMessages
    | WakeAt
    | ReplyToUser
    | DoDiskIo
    | DoStagingIo
    | DoVmIo
    | InventoryChanged
    | SolvePlacement
    | RunnerEffect
    | Log
)
