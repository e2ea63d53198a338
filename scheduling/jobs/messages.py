"""Between a job's holders, the root, and the members that ask after it."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from rackbank.common.serialization import serialized_as
from rackbank.hierarchy.wire.messages import Address, ClassName, Count, Name
from rackbank.scheduling import limits
from rackbank.scheduling.leases.messages import Id, ResourceRequest, Text, UnixId, User
from rackbank.scheduling.leases.task_queue import TaskCommand
from rackbank.scheduling.staging.messages import PathOrUrl, ValidInput

JobState = Literal["waiting", "running", "succeeded", "failed", "cancelled"]
ReplicaAddresses = Annotated[dict[Name, Address], Field(min_length=1, max_length=limits.REPLICAS)]
EpochStarts = tuple[tuple[Count, Count], ...]
"""Each epoch that has written in a journal, with the offset at which it began."""


@serialized_as(resources="need")
@dataclass(frozen=True, slots=True)
class JobSpec:
    """What a user submits."""

    name: Annotated[str, Field(max_length=limits.NAME_CHARS_MAX)]
    resources: ResourceRequest
    command: TaskCommand
    tasks: Annotated[int, Field(ge=1, le=limits.TASKS_MAX)] = 1
    retries: Annotated[int, Field(ge=0, le=limits.RETRIES_MAX)] = 0
    parallel: Annotated[int, Field(ge=1, le=limits.LEASES_MAX)] = limits.LEASES_MAX
    inputs: Annotated[tuple[ValidInput, ...], Field(max_length=limits.INPUTS_MAX)] = ()
    """Each has an equal run of the tasks."""
    output: PathOrUrl | None = None
    """The folder that tasks' outputs are written back to."""


@serialized_as(spec="plan", replicas="holders")
@dataclass(frozen=True, slots=True)
class Job:
    id: Id
    spec: JobSpec
    user: User
    replicas: ReplicaAddresses
    """The first is its first master."""
    submitted_at: float
    """Unix seconds. It is for people, and for the order of the queue."""

    @property
    def quorum(self) -> int:
        return len(self.replicas) // 2 + 1


@dataclass(frozen=True, slots=True)
class JobProgress:
    """Its counts of results are of those that are stored."""

    state: JobState = "waiting"
    succeeded: Count = 0
    failed: Count = 0
    running: Count = 0
    cpu_s: float = 0.0
    peak_bytes: Count = 0
    reason: Text = ""
    failure: Text = ""
    """The first."""
    master: str = ""

    @property
    def is_final(self) -> bool:
        return self.state not in ("waiting", "running")


@serialized_as(replicas="holders")
@dataclass(frozen=True, slots=True)
class JobSummary:
    id: Id
    name: str
    uid: UnixId
    user: str
    service_class: ClassName
    tasks: Count
    submitted_at: float
    replicas: ReplicaAddresses
    progress: JobProgress
    epoch: Count = 0
    speculates: bool = False


@serialized_as(catch_up_length="whole_at", epoch_starts="starts")
@dataclass(frozen=True, slots=True)
class JobRecord:
    """What a holder keeps on disk, beside the journal."""

    job: Job
    promised: Count = 1
    """It takes nothing from a master of an earlier epoch."""
    catch_up_length: Count = 0
    """After it lost its copy: how much of the journal it needs before it may vote."""
    final: JobProgress | None = None
    epoch_starts: EpochStarts = ()
    """Only once it is final, so that the journal need never be read again."""


@serialized_as("Listing")
@dataclass(frozen=True, slots=True)
class JobSync:
    """From a holder to the root."""

    holder: Name
    serial: Count
    summaries: tuple[JobSummary, ...] = ()
    dropped: tuple[Id, ...] = ()
    whole: bool = False


@serialized_as("Append", epoch_starts="starts")
@dataclass(frozen=True, slots=True)
class AppendEntries:
    """From a master, or from a holder of the whole journal, to a holder."""

    job: Id
    sender: Name
    epoch: Count
    epoch_starts: EpochStarts
    offset: Count
    committed: Count
    progress: JobProgress
    """If it is final, so is the journal's length at `committed`."""
    data: bytes = b""


@serialized_as("Appended")
@dataclass(frozen=True, slots=True)
class AppendEntriesReply:
    job: Id
    sender: Name
    epoch: Count
    length: Count | None
    """How much of that epoch's journal is on its disk. None asks to be sent an `AppendEntries`."""
    fault: Literal["", "missing", "disk"] = ""


# What follows is asked and answered.


@serialized_as("Admit", resources="need", default_millicores="usual_millicores")
@dataclass(frozen=True, slots=True)
class AdmissionRequest:
    user: User
    resources: ResourceRequest
    count: Count
    is_job: bool = False
    avoid: tuple[Name, ...] = ()
    default_millicores: Count = 1000
    """For a need that names none."""


@serialized_as("Admitted", resources="need", replicas="holders")
@dataclass(frozen=True, slots=True)
class AdmissionReply:
    resources: ResourceRequest
    replicas: dict[Name, Address] = field(default_factory=dict)


@serialized_as("Hold")
@dataclass(frozen=True, slots=True)
class StoreJob:
    """Stores a job. It runs only once it is confirmed, so a submission may be given up."""

    record: JobRecord


@serialized_as("Confirm")
@dataclass(frozen=True, slots=True)
class ConfirmJob:
    """Answered by `JobStatus` once the job is sure to run."""

    job: Id


@serialized_as("Apply", candidate="holder", replicas="holders")
@dataclass(frozen=True, slots=True)
class RequestElection:
    """A holder that hears no master asks the root for the post."""

    job: Id
    candidate: Name
    replicas: tuple[Name, ...]


@serialized_as("Appointment")
@dataclass(frozen=True, slots=True)
class ElectionPermit:
    granted: bool
    addresses: dict[Name, Address]


@serialized_as("Claim")
@dataclass(frozen=True, slots=True)
class RequestVote:
    job: Id
    candidate: Name
    epoch: Count
    position: tuple[Count, Count]
    """The last epoch in its journal, and the length."""


@serialized_as("Vote")
@dataclass(frozen=True, slots=True)
class VoteReply:
    granted: bool
    promised: Count


@serialized_as("Find")
@dataclass(frozen=True, slots=True)
class FindJobs:
    """Asks the root for one job, or for the latest."""

    job: Id | None = None
    limit: Count = 1


@serialized_as("Found")
@dataclass(frozen=True, slots=True)
class JobsFound:
    summaries: tuple[JobSummary, ...]


@serialized_as("Watch")
@dataclass(frozen=True, slots=True)
class WatchJob:
    job: Id
    uid: UnixId
    offset: Count | None = None
    """Where to read the journal from, if at all."""
    wait: bool = False


@serialized_as("Cancel")
@dataclass(frozen=True, slots=True)
class AbortJob:
    job: Id
    uid: UnixId


@serialized_as("Seen")
@dataclass(frozen=True, slots=True)
class JobStatus:
    summary: JobSummary
    committed: Count
    data: bytes = b""


@serialized_as("Missing")
@dataclass(frozen=True, slots=True)
class NotFound:
    """The receiver has no such job."""


@serialized_as("NotNow")
@dataclass(frozen=True, slots=True)
class RetryLater:
    """Another member may know better, or this one later."""
