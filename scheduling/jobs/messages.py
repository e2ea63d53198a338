"""A job's record, and the messages about jobs between replicas, the root and users' members."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from pydantic import Field

from rackbank.common.serialization import message
from rackbank.hierarchy.wire.messages import Address, ClassName, Count, Name
from rackbank.scheduling import limits
from rackbank.scheduling.jobs.interning import shared, shared_addresses
from rackbank.scheduling.jobs.spec import AnyJobSpec, JobDetail
from rackbank.scheduling.jobs.spec import JobSpec as JobSpec
from rackbank.scheduling.leases.messages import Id, ResourceRequest, Text, UnixId, User

JobState = Literal["waiting", "running", "succeeded", "failed", "cancelled"]
ReplicaAddresses = Annotated[dict[Name, Address], Field(min_length=1, max_length=limits.REPLICAS)]
AppendFault = Literal["", "missing", "disk"]
EpochStarts = tuple[tuple[Count, Count], ...]
"""Each epoch that has written to a journal, with the offset of its first entry."""
Position = tuple[Count, Count]
"""A journal's last epoch and its length."""
QueueKey = tuple[Count, Annotated[int, Field(ge=1)], Count]
"""A hash of a job's user and request, and the millicores and memory with which it starts."""
JobIds = Annotated[tuple[Id, ...], Field(max_length=limits.DEPENDENCIES_MAX)]
ListCursor = tuple[bool, float, Id]
"""A place in the list of jobs: whether a job is unfinished, its time of submission, and its id."""
LISTED_MAX = 100
"""The most tasks or nodes that a summary names."""


@message(spec="plan", replicas="holders")
class Job:
    """An admitted job. The first of its `replicas` is its first master."""

    id: Id
    spec: AnyJobSpec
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
    failed_tasks: tuple[Count, ...] = ()
    """The numbers of the first `LISTED_MAX` tasks that failed."""

    @property
    def is_final(self) -> bool:
        return self.state not in ("waiting", "running")


@message()
class ReplicaSet:
    """A job's replicas. Of two sets, the one with the greater `version` is the later."""

    addresses: ReplicaAddresses
    epoch: Count = 1
    """The epoch of the last master that used the set."""
    serial: Count = 0
    """How often the replicas have changed."""
    joined: Annotated[dict[Name, Count], Field(max_length=limits.REPLICAS)] = field(
        default_factory=dict
    )
    """The serial at which each replica was added, unless it is one of the first."""

    @property
    def version(self) -> tuple[int, int]:
        return self.epoch, self.serial

    def before_joining(self, new: str, old: str, address: str) -> "ReplicaSet | None":
        """A later set with `old` in place of `new`, unless `new` wasn't the last to join."""
        if self.joined.get(new) != self.serial:
            return None
        addresses = {name: at for name, at in self.addresses.items() if name != new}
        joined = {name: at for name, at in self.joined.items() if name != new}
        return ReplicaSet({**addresses, old: address}, self.epoch, self.serial + 1, joined)


@message()
class ReplicaState:
    """What the root knows of one member's copy of a job."""

    serial: Count
    """That of the copy's `ReplicaSet`."""
    is_sound: bool
    """False while the journal is damaged, or is catching up."""
    is_final: bool = False
    is_provisional: bool = False
    last_epoch: Count = 0
    length: Count = 0
    """This and `last_epoch` are given only for a finished job."""
    is_parked: bool = False
    was_master: bool = False
    """For one of two replicas: whether it led the latest epoch, so that the other can't have."""
    awaited: Count = 0
    """The length of the summary's `after`."""

    @property
    def rank(self) -> tuple[bool, bool, int, int]:
        """Of two copies of a finished job, the one of higher rank replaces the other."""
        return not self.is_provisional, self.is_sound, self.last_epoch, self.length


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
    retry_of: Id | None = None
    copy: ReplicaState | None = None
    """The sender's copy. Release 0.5 gives none."""
    queue: QueueKey | None = None
    """Set while the job could be parked. See `parking.py`."""
    after: JobIds = ()
    """With `queue`: the jobs that it waits for, less those that are known to have succeeded."""


@message(service_class="class")
class SessionSummary:
    """The leases of a user's own master or framework, as `rackbank jobs` lists them."""

    id: Id
    name: str
    user: str
    service_class: ClassName
    leases: Count
    waiting: Count
    cpus: float
    memory: Count
    nodes: tuple[Name, ...]
    reason: str
    submitted_at: float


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
    replica_set: ReplicaSet | None = None
    """None until the set first changes. Its addresses are also the job's `replicas`."""
    final_length: Count = 0
    """The length of a finished job's journal. Release 0.5 left this and `finished_at` at 0."""
    finished_at: float = 0.0
    is_provisional: bool = False
    """Whether one replica ended the job alone. Its journal then gives way to a majority's."""
    lost_position: Position | None = None
    """The position that the journal had before it was found damaged."""

    def is_caught_up(self, position: Position) -> bool:
        """Whether a journal has all that this replica ever vouched for, or a later master's."""
        lost = self.lost_position
        return position[1] >= self.catch_up_length or bool(lost and position >= lost)

    def after_loss(self, had: Position) -> "JobRecord":
        """The record of an unfinished job whose journal no longer reaches a position."""
        earlier = self.lost_position
        lost = had if self.is_caught_up(had) else earlier and max(earlier, had)
        return replace(self, catch_up_length=max(had[1], self.catch_up_length), lost_position=lost)

    def abridged(self) -> "JobRecord":
        """The part of the record that a replica keeps in memory."""
        job = self.job
        parts = job.spec.abridged(), shared(job.user), shared_addresses(job.replicas)
        return replace(self, job=Job(job.id, *parts, job.submitted_at))

    def with_spec(self, whole: JobSpec) -> "JobRecord":
        """Undoes `abridged`, given the spec that is on the disk."""
        spec = replace(whole, after=self.job.spec.after)
        return replace(self, job=replace(self.job, spec=spec))


@message("Listing", member="holder")
class JobSync:
    """Tells the root which jobs a member stores. See `directory_sync`."""

    member: Name
    serial: Count
    summaries: tuple[JobSummary, ...] = ()
    dropped: tuple[Id, ...] = ()
    whole: bool = False
    has_more: bool = False
    """Whether the latest whole sync goes on in later messages."""
    has_room: bool = False
    """Whether the member would take the `dropped` jobs again. Release 0.5 drops only at a limit."""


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
    replica_set: ReplicaSet | None = None
    """Sent until the replica has said that it has the set on disk."""


@message("Appended")
class AppendEntriesReply:
    """Says how much of the epoch's journal a replica has on disk. None asks for a new append."""

    job: Id
    sender: Name
    epoch: Count
    length: Count | None
    fault: AppendFault = ""
    set_version: tuple[Count, Count] | None = None
    """The version of the replica's `ReplicaSet`. Release 0.5 gives none."""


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
    is_extended: bool = False
    """Whether the job has an `ExtendedJobSpec`."""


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
    """Asks for a replica's vote."""

    job: Id
    candidate: Name
    epoch: Count
    position: Position
    replica_set: ReplicaSet | None = None
    is_furthest: bool = False
    """Whether all replicas have answered, and none has more. Damaged ones then vote too."""


@message("Vote")
class VoteReply:
    """A replica's vote, and the highest epoch that it has promised."""

    granted: bool
    promised: Count
    replica_set: ReplicaSet | None = None
    position: Position | None = None
    """That of a voter which refuses, though it has no master."""


@message()
class ReviewReplicas:
    """Asks the root about the jobs and VMs that these members store, and hastens their repair."""

    names: tuple[Name, ...]
    forget: bool = False
    """Whether the operator has just forgotten the members."""
    stopped: tuple[Name, ...] = ()


@message()
class ReplicaReview:
    """The reply to `ReviewReplicas`. Each record is named as in "job 12ab" or "VM web"."""

    unsettled: Count
    """How many records are still being copied."""
    only_there: tuple[str, ...]
    stranded: tuple[str, ...]
    """The records that have lost most of their replicas."""


@dataclass(frozen=True, slots=True)
class JobSearch:
    """Which jobs to list, in what order, and which page of them. See `search.py`."""

    text: Text = ""
    service_class: Text = ""
    state: Text = ""
    sort: Text = ""
    is_descending: bool = False
    offset: Count = 0
    count: Annotated[int, Field(ge=0, le=1000)] = 0


@message("Find")
class FindJobs:
    """Asks the root for one job, or for the latest jobs that pass some filters."""

    job: Id | None = None
    limit: Count = 1
    user: Text = ""
    """A name or a uid."""
    failed: bool = False
    is_paged: bool = False
    """Whether the reply may stop short of the limit, and give a cursor for the rest."""
    cursor: ListCursor | None = None
    search: JobSearch | None = None
    """If set, this picks the jobs, and `limit` applies only to sessions."""

    def has_user(self, user: User) -> bool:
        return self.user in ("", user.name, str(user.uid))

    def matches(self, summary: JobSummary) -> bool:
        has_failed = summary.progress.failed > 0 or summary.progress.state == "failed"
        return self.user in ("", summary.user, str(summary.uid)) and has_failed >= self.failed


@message("Found")
class JobsFound:
    """The reply to `FindJobs`."""

    summaries: tuple[JobSummary, ...]
    sessions: tuple[SessionSummary, ...] = ()
    cursor: ListCursor | None = None
    total: Count | None = None
    """How many jobs match a `search`. Release 0.5 doesn't search, and gives none."""


@message("Watch")
class WatchJob:
    """Asks a replica for a job's status, and its journal from `offset`. `wait` is a long poll."""

    job: Id
    uid: UnixId
    offset: Count | None = None
    wait: bool = False
    detail: JobDetail = ""


@message("Cancel")
class AbortJob:
    """Asks a replica to cancel a job. Only the master acts on the request, unless `alone`."""

    job: Id
    uid: UnixId
    alone: bool = False
    """Whether a replica that has long heard no master should end the job by itself."""


@message("Seen")
class JobStatus:
    """A replica's view of a job, with its committed length and any journal bytes asked for."""

    summary: JobSummary
    committed: Count
    data: bytes = b""
    spec: AnyJobSpec | None = None


@message("Missing")
class NotFound:
    """The reply of a member that has no such job or VM."""


@message("NotNow")
class RetryLater:
    """The reply of a member that can't answer yet. The caller asks again, or asks another."""
