"""The interface between a scheduler and its driver: events go in, and effects come out.

A *runner* is the small process that the driver starts in each lease, to run the lease's tasks.
"""

from dataclasses import dataclass
from typing import NamedTuple

from rackbank.common.rpc import ErrorReply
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
from rackbank.scheduling.vms.io_requests import VmIo
from rackbank.scheduling.vms.messages import StoredVm

RECORD_LOST = "lost"
"""The result of `UpdateJob` or `ReadSpec` if the job's record is missing or damaged."""


class StoredJob(NamedTuple):
    """A job's record, and the shape of its journal, as a member finds them on its disk."""

    record: JobRecord
    epoch_starts: EpochStarts
    length: int

    def checked(self, written: tuple[int, int] | None, *, was_changed: bool) -> "StoredJob":
        """The job, marked as damaged if its journal falls short of the last `WriteJournal`.

        Release 0.5 noted no position. A journal that `was_changed` has still had some entry.
        """
        written = written or ((1, 1) if was_changed else (0, 0))
        position = self.epoch_starts[-1][0] if self.epoch_starts else 0, self.length
        is_cut = position < written
        return self._replace(record=self.record.after_loss(written)) if is_cut else self

    def abridged(self) -> "StoredJob":
        return StoredJob(self.record.abridged(), self.epoch_starts, self.length)


@dataclass(frozen=True, slots=True)
class SchedulerStarted:
    """The first event. It carries all that the driver found left from before a restart."""

    leases: tuple[CreateLease, ...] = ()
    """The runners of these leases may still be alive."""
    jobs: tuple[StoredJob, ...] = ()
    """Their records are abridged."""
    cached_files: tuple[CachedFile, ...] = ()
    task_folders: tuple[tuple[int, str], ...] = ()
    """Each is a uid and a folder's name."""
    vms: tuple[StoredVm, ...] = ()


@dataclass(slots=True)
class MessagesReceived:
    """Messages have arrived on the link from the member at `address`."""

    address: str
    messages: list[LinkMessage]


@dataclass(frozen=True, slots=True)
class UserRequestReceived:
    """A local user has made a request. One `ReplyToUser` with the same id answers it."""

    id: int
    user: User
    request: UserRequest


@dataclass(frozen=True, slots=True)
class IoCompleted:
    """An I/O request has finished. For disk I/O the result is what was read, or None on failure."""

    id: int
    result: object


@dataclass(frozen=True, slots=True)
class PlacementSolved:
    """The answer to `SolvePlacement`: a solution, or the reason why there is none."""

    id: int
    solution: PlacementSolution | str


class Utilization(NamedTuple):
    """How full each of a node's resources is, from 0 to 1."""

    cpu: float = 0.0
    memory: float = 0.0
    disk: float = 0.0
    network: float = 0.0


@dataclass(frozen=True, slots=True)
class UtilizationMeasured:
    """A sample of the node's load, taken every `MEASURE_S`, or less often while it is idle."""

    utilization: Utilization


@dataclass(slots=True)
class RunnerReported:
    """A lease's runner has sent its tasks' output and results."""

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
    """QEMU has paused or resumed a VM's guest."""

    lease: str
    is_running: bool


@dataclass(frozen=True, slots=True)
class HealthChecked:
    """The node's health check has run. `fault` is empty if the check passed."""

    fault: str


_FromOutside = SchedulerStarted | TimerFired | MessagesReceived | UserRequestReceived
_FromLease = RunnerReported | RunnerEnded | GuestStateChanged
_FromMachine = IoCompleted | PlacementSolved | HealthChecked | UtilizationMeasured
SchedulerEvent = _FromOutside | _FromLease | _FromMachine


@dataclass(slots=True)
class SendMessages:
    """Send messages on the link to the member at `address`."""

    address: str
    messages: list[LinkMessage]


@dataclass(frozen=True, slots=True)
class ReplyToUser:
    """Answer the `UserRequestReceived` that has this id."""

    id: int
    reply: LocalReply | ErrorReply


@dataclass(frozen=True, slots=True)
class SaveJob:
    """Write a job's record to disk."""

    record: JobRecord
    keeps_journal: bool = False
    """Otherwise a journal that has no record is emptied, as it was left by an earlier copy."""


@dataclass(frozen=True, slots=True)
class UpdateJob:
    """Rewrite a job's record on disk, and keep the whole spec that only the disk has."""

    record: JobRecord
    """The new record, as `JobRecord.abridged` gives it."""

    def applied_to(self, stored: JobRecord) -> JobRecord:
        spec, final = stored.job.spec, self.record.final
        if final and not stored.final:
            spec = spec.when_finished(final.state)
        return self.record.with_spec(spec)


@dataclass(frozen=True, slots=True)
class ReadSpec:
    """Read a job's whole spec from its record."""

    job: str


@dataclass(frozen=True, slots=True)
class WriteJournal:
    """Truncate a job's journal at the offset, and append the data."""

    job: str
    offset: int
    data: bytes
    position: tuple[int, int] | None = None
    """To be noted beside the journal afterwards, so that a later start can tell if it was cut."""


@dataclass(frozen=True, slots=True)
class ReadJournal:
    """Read up to `count` bytes of a job's journal."""

    job: str
    offset: int
    count: int


@dataclass(frozen=True, slots=True)
class EraseJob:
    """Delete a job's record and journal."""

    job: str


@dataclass(frozen=True, slots=True)
class SaveVm:
    """Write a VM's record to disk."""

    stored: StoredVm


@dataclass(frozen=True, slots=True)
class EraseVm:
    """Delete a VM's record."""

    id: str


DiskIo = SaveJob | UpdateJob | ReadSpec | WriteJournal | ReadJournal | EraseJob | SaveVm | EraseVm


@dataclass(frozen=True, slots=True)
class DoDiskIo:
    """Do disk I/O, in order. A write completes only once it would survive a power cut."""

    id: int
    request: DiskIo


@dataclass(frozen=True, slots=True)
class DoStagingIo:
    """Do I/O for staging. These requests start in order, and run concurrently."""

    id: int
    request: StagingIo


@dataclass(frozen=True, slots=True)
class DoVmIo:
    """Act on a VM's QEMU process or on its files."""

    id: int
    request: VmIo


@dataclass(frozen=True, slots=True)
class SolvePlacement:
    """Solve a problem without blocking other events, and answer with one `PlacementSolved`."""

    id: int
    problem: PlacementProblem


@dataclass(frozen=True, slots=True)
class DoDecodeRequest:
    """Perform a `DecodeRequest` without blocking other events. `IoCompleted` has the result."""

    id: int
    data: bytes


@dataclass(frozen=True, slots=True)
class StartRunner:
    """Start the runner of a new lease. Exactly one `RunnerEnded` follows, eventually."""

    create: CreateLease


@dataclass(slots=True)
class InstructRunner:
    """Pass the owner's latest instruction to a lease's runner."""

    lease: str
    instruction: RunnerInstruction


@dataclass(frozen=True, slots=True)
class PassStagingResult:
    """Tell a runner that an attempt's files are ready, or why they can't be."""

    lease: str
    attempt: int
    result: StagingResult


@dataclass(frozen=True, slots=True)
class ResizeRunner:
    """Apply a lease's new size."""

    lease: Lease


@dataclass(frozen=True, slots=True)
class EvictRunner:
    """Preempt a lease's task: SIGTERM at once, and SIGKILL after `grace_s`."""

    lease: str
    grace_s: float


@dataclass(frozen=True, slots=True)
class StopRunner:
    """Kill everything that runs in a lease."""

    lease: str


_ToRunner = InstructRunner | PassStagingResult
RunnerEffect = StartRunner | _ToRunner | ResizeRunner | EvictRunner | StopRunner
_ToMachine = DoDiskIo | DoStagingIo | DoVmIo | SolvePlacement | DoDecodeRequest | RunnerEffect
SchedulerEffect = SendMessages | ReplyToUser | WakeAt | InventoryChanged | Log | _ToMachine
