"""Between a job's holders, the root, and the members that ask after it."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from rackbank.hierarchy.wire.messages import Address, ClassName, Count, Name
from rackbank.scheduling import limits
from rackbank.scheduling.node.task_queue import Command
from rackbank.scheduling.wire.data import SoundInput, Source
from rackbank.scheduling.wire.leases import AccountId, Id, Need, Text, User

JobState = Literal["waiting", "running", "succeeded", "failed", "cancelled"]
Holders = Annotated[dict[Name, Address], Field(min_length=1, max_length=limits.COPIES)]
Starts = tuple[tuple[Count, Count], ...]
"""Each epoch that has written in a journal, with the offset at which it began."""


@dataclass(frozen=True, slots=True)
class Plan:
    """What a user submits."""

    name: Annotated[str, Field(max_length=limits.NAME_CHARS_MAX)]
    need: Need
    command: Command
    tasks: Annotated[int, Field(ge=1, le=limits.TASKS_MAX)] = 1
    retries: Annotated[int, Field(ge=0, le=limits.RETRIES_MAX)] = 0
    parallel: Annotated[int, Field(ge=1, le=limits.LEASES_MAX)] = limits.LEASES_MAX
    inputs: Annotated[tuple[SoundInput, ...], Field(max_length=limits.INPUTS_MAX)] = ()
    """Each has an equal run of the tasks."""
    output: Source | None = None
    """The folder that tasks' outputs are written back to."""


@dataclass(frozen=True, slots=True)
class Job:
    id: Id
    plan: Plan
    user: User
    holders: Holders
    """The first is its first master."""
    submitted_at: float
    """Unix seconds. It is for people, and for the order of the queue."""

    @property
    def quorum(self) -> int:
        return len(self.holders) // 2 + 1


@dataclass(frozen=True, slots=True)
class Progress:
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


@dataclass(frozen=True, slots=True)
class Summary:
    id: Id
    name: str
    uid: AccountId
    user: str
    service_class: ClassName
    tasks: Count
    submitted_at: float
    holders: Holders
    progress: Progress
    epoch: Count = 0
    speculates: bool = False


@dataclass(frozen=True, slots=True)
class Record:
    """What a holder keeps on disk, beside the journal."""

    job: Job
    promised: Count = 1
    """It takes nothing from a master of an earlier epoch."""
    whole_at: Count = 0
    """After it lost its copy: how much of the journal it needs before it may vote."""
    final: Progress | None = None
    starts: Starts = ()
    """Only once it is final, so that the journal need never be read again."""


@dataclass(frozen=True, slots=True)
class Listing:
    """From a holder to the root."""

    holder: Name
    serial: Count
    summaries: tuple[Summary, ...] = ()
    dropped: tuple[Id, ...] = ()
    whole: bool = False


@dataclass(frozen=True, slots=True)
class Append:
    """From a master, or from a holder of the whole journal, to a holder."""

    job: Id
    sender: Name
    epoch: Count
    starts: Starts
    offset: Count
    committed: Count
    progress: Progress
    """If it is final, so is the journal's length at `committed`."""
    data: bytes = b""


@dataclass(frozen=True, slots=True)
class Appended:
    job: Id
    sender: Name
    epoch: Count
    length: Count | None
    """How much of that epoch's journal is on its disk. None asks to be sent an `Append`."""
    fault: Literal["", "missing", "disk"] = ""


# What follows is asked and answered.


@dataclass(frozen=True, slots=True)
class Admit:
    user: User
    need: Need
    count: Count
    is_job: bool = False
    avoid: tuple[Name, ...] = ()
    usual_millicores: Count = 1000
    """For a need that names none."""


@dataclass(frozen=True, slots=True)
class Admitted:
    need: Need
    holders: dict[Name, Address] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Hold:
    """Stores a job. It runs only once it is confirmed, so a submission may be given up."""

    record: Record


@dataclass(frozen=True, slots=True)
class Confirm:
    """Answered by `Seen` once the job is sure to run."""

    job: Id


@dataclass(frozen=True, slots=True)
class Apply:
    """A holder that hears no master asks the root for the post."""

    job: Id
    holder: Name
    holders: tuple[Name, ...]


@dataclass(frozen=True, slots=True)
class Appointment:
    granted: bool
    addresses: dict[Name, Address]


@dataclass(frozen=True, slots=True)
class Claim:
    job: Id
    candidate: Name
    epoch: Count
    position: tuple[Count, Count]
    """The last epoch in its journal, and the length."""


@dataclass(frozen=True, slots=True)
class Vote:
    granted: bool
    promised: Count


@dataclass(frozen=True, slots=True)
class Find:
    """Asks the root for one job, or for the latest."""

    job: Id | None = None
    limit: Count = 1


@dataclass(frozen=True, slots=True)
class Found:
    summaries: tuple[Summary, ...]


@dataclass(frozen=True, slots=True)
class Watch:
    job: Id
    uid: AccountId
    offset: Count | None = None
    """Where to read the journal from, if at all."""
    wait: bool = False


@dataclass(frozen=True, slots=True)
class Cancel:
    job: Id
    uid: AccountId


@dataclass(frozen=True, slots=True)
class Seen:
    summary: Summary
    committed: Count
    data: bytes = b""


@dataclass(frozen=True, slots=True)
class Missing:
    """The receiver has no such job."""


@dataclass(frozen=True, slots=True)
class NotNow:
    """Another member may know better, or this one later."""
