"""A job's record, and the messages about jobs between replicas, the root and users' members."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from rackbank.common.serialization import message
from rackbank.hierarchy.wire.messages import Address, ClassName, Count, Name
from rackbank.scheduling import limits
from rackbank.scheduling.leases.messages import Id, ResourceRequest, Text, UnixId, User
from rackbank.scheduling.leases.task_queue import TaskCommand
from rackbank.scheduling.staging.messages import PathOrUrl, ValidInput

JobState = Literal["waiting", "running", "succeeded", "failed", "cancelled"]
ReplicaAddresses = Annotated[dict[Name, Address], Field(min_length=1, max_length=limits.REPLICAS)]
AppendFault = Literal["", "missing", "disk"]
EpochStarts = tuple[tuple[Count, Count], ...]
"""Each epoch that has written to a journal, with the offset of its first entry."""


@message(resources="need")
class JobSpec:
    """A job as its user submits it."""

    name: Annotated[str, Field(max_length=limits.NAME_CHARS_MAX)]
    resources: ResourceRequest
    command: TaskCommand
    tasks: Annotated[int, Field(ge=1, le=limits.TASKS_MAX)] = 1
    retries: Annotated[int, Field(ge=0, le=limits.RETRIES_MAX)] = 0
    parallel: Annotated[int, Field(ge=1, le=limits.LEASES_MAX)] = limits.LEASES_MAX
    inputs: Annotated[tuple[ValidInput, ...], Field(max_length=limits.INPUTS_MAX)] = ()
    """The tasks are divided equally among these, in order."""
    output: PathOrUrl | None = None
    """The folder to which the tasks' outputs are uploaded."""


@message(spec="plan", replicas="holders")
class Job:
    """An admitted job. The first of its `replicas` is its first master."""

    id: Id
    spec: JobSpec
    user: User
    replicas: ReplicaAddresses
    submitted_at: float
    """Unix seconds, for display and for the order of the queue."""

    @property
    def quorum(self) -> int:
        return len(self.replicas) // 2 + 1


@dataclass(frozen=True, slots=True)
class JobProgress:
    """A job's state, with totals over its committed results. `failure` is the first failure."""

    state: JobState = "waiting"
    succeeded: Count = 0
    failed: Count = 0
    running: Count = 0
    cpu_s: float = 0.0
    peak_bytes: Count = 0
    reason: Text = ""
    failure: Text = ""
    master: str = ""

    @property
    def is_final(self) -> bool:
        return self.state not in ("waiting", "running")


@message(replicas="holders")
class JobSummary:
    """What the root's directory knows about a job, and `rackbank jobs` shows."""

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


@message(catch_up_length="whole_at", epoch_starts="starts")
class JobRecord:
    """What a replica keeps on disk beside the journal."""

    job: Job
    promised: Count = 1
    """The replica accepts nothing from a master of an earlier epoch."""
    catch_up_length: Count = 0
    """After losing its disk, the replica may not vote until its journal is this long."""
    final: JobProgress | None = None
    epoch_starts: EpochStarts = ()
    """Set once the job is final, so that a restart needn't read the journal."""


@message("Listing", member="holder")
class JobSync:
    """Tells the root which jobs a member stores. See `directory_sync`."""

    member: Name
    serial: Count
    summaries: tuple[JobSummary, ...] = ()
    dropped: tuple[Id, ...] = ()
    whole: bool = False


@message("Append", epoch_starts="starts")
class AppendEntries:
    """Journal bytes for a replica, from the master or from a replica of a finished job."""

    job: Id
    sender: Name
    epoch: Count
    epoch_starts: EpochStarts
    offset: Count
    committed: Count
    progress: JobProgress
    """If the progress is final, `committed` is the journal's final length."""
    data: bytes = b""


@message("Appended")
class AppendEntriesReply:
    """Says how much of the epoch's journal a replica has on disk. None asks for a new append."""

    job: Id
    sender: Name
    epoch: Count
    length: Count | None
    fault: AppendFault = ""


# The rest are requests and their replies.


@message("Admit", resources="need", default_millicores="usual_millicores")
class AdmissionRequest:
    """Asks the root whether `count` leases could ever be granted, and for a job's replicas."""

    user: User
    resources: ResourceRequest
    count: Count
    is_job: bool = False
    avoid: tuple[Name, ...] = ()
    default_millicores: Count = 1000
    """Used if `resources` names no CPUs."""


@message("Admitted", resources="need", replicas="holders")
class AdmissionReply:
    """The admitted resources, with defaults filled in, and the chosen replicas."""

    resources: ResourceRequest
    replicas: dict[Name, Address] = field(default_factory=dict)


@message("Hold")
class StoreJob:
    """Asks a replica to store a job. Until `ConfirmJob`, the job can safely be abandoned."""

    record: JobRecord


@message("Confirm")
class ConfirmJob:
    """Lets a stored job run. The reply is `JobStatus` once the job is sure to run."""

    job: Id


@message("Apply", candidate="holder", replicas="holders")
class RequestElection:
    """Asks the root for permission to campaign. Sent by a replica that hears no master."""

    job: Id
    candidate: Name
    replicas: tuple[Name, ...]


@message("Appointment")
class ElectionPermit:
    """The root's reply to `RequestElection`, with the replicas' current addresses."""

    granted: bool
    addresses: dict[Name, Address]


@message("Claim")
class RequestVote:
    """Asks for a replica's vote. `position` is the candidate's last epoch and journal length."""

    job: Id
    candidate: Name
    epoch: Count
    position: tuple[Count, Count]


@message("Vote")
class VoteReply:
    """A replica's vote, and the highest epoch that it has promised."""

    granted: bool
    promised: Count


@message("Find")
class FindJobs:
    """Asks the root for one job, or for the latest jobs."""

    job: Id | None = None
    limit: Count = 1


@message("Found")
class JobsFound:
    """The reply to `FindJobs`."""

    summaries: tuple[JobSummary, ...]


@message("Watch")
class WatchJob:
    """Asks a replica for a job's status, and its journal from `offset`. `wait` is a long poll."""

    job: Id
    uid: UnixId
    offset: Count | None = None
    wait: bool = False


@message("Cancel")
class AbortJob:
    """Asks a replica to cancel a job. Only the master acts on the request."""

    job: Id
    uid: UnixId


@message("Seen")
class JobStatus:
    """A replica's view of a job, with its committed length and any journal bytes asked for."""

    summary: JobSummary
    committed: Count
    data: bytes = b""


@message("Missing")
class NotFound:
    """The reply of a member that has no such job or VM."""


@message("NotNow")
class RetryLater:
    """The reply of a member that can't answer yet. The caller asks again, or asks another."""
