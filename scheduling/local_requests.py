"""The requests about jobs, leases and VMs that clients send to their member's local socket."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from rackbank.common.codec import Codec
from rackbank.common.serialization import message
from rackbank.hierarchy.wire.messages import Count, Name
from rackbank.scheduling import limits
from rackbank.scheduling.jobs.messages import JobSearch, ListCursor
from rackbank.scheduling.jobs.spec import AnyJobSpec, JobDetail
from rackbank.scheduling.leases import messages
from rackbank.scheduling.leases.messages import Id, PositiveResources, ResourceRequest, Text
from rackbank.scheduling.leases.task_queue import TaskCommand
from rackbank.scheduling.vms.messages import LongRunningOperation, VmAction, VmSpec

SessionToken = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
LeaseCount = Annotated[int, Field(ge=0, le=limits.LEASES_MAX)]


@message("Submit", spec="plan")
class SubmitJob:
    """Submit a job."""

    spec: AnyJobSpec


@dataclass(frozen=True, slots=True)
class ListJobs:
    """List up to `limit` jobs, taking unfinished jobs first and then the latest; and sessions."""

    limit: Annotated[int, Field(ge=1, le=limits.UNFINISHED_JOBS_MAX)]
    user: Text = ""
    failed: bool = False
    is_paged: bool = False
    cursor: ListCursor | None = None
    search: JobSearch | None = None
    """These three are as in `FindJobs`."""


@message("Follow")
class FollowJob:
    """Get a job's status, and its journal from `offset`. With `wait`, wait for a change first."""

    job: Id
    offset: Count | None = None
    wait: bool = False
    detail: JobDetail = ""


@dataclass(frozen=True, slots=True)
class CancelJob:
    """Cancel a job, and wait until it has stopped."""

    job: Id


@message("Open", resources="need")
class OpenSession:
    """Open a session for a user's own master or framework, or resume one at a later epoch."""

    token: SessionToken
    epoch: Annotated[int, Field(ge=1, lt=2**30)]
    resources: ResourceRequest
    count: LeaseCount
    lifetime_s: Annotated[float, Field(ge=5, le=86400)]
    is_framework: bool = False
    name: Annotated[str, Field(max_length=limits.NAME_CHARS_MAX)] = ""


@message("Poll")
class PollSession:
    """Wait for a session's notices, and keep its leases alive."""

    token: SessionToken
    handled: Count
    """How many notices the client has handled since the session opened."""


@message("Steer")
class UpdateSession:
    """Change a session's leases and tasks. The request is idempotent."""

    token: SessionToken
    count: LeaseCount | None = None
    """How many leases to hold, or offers to have."""
    runs: dict[Id, tuple[Count, TaskCommand]] = field(default_factory=dict)
    """By lease: a task's number and its command."""
    kills: dict[Id, Count] = field(default_factory=dict)
    resizes: dict[Id, PositiveResources] = field(default_factory=dict)
    releases: tuple[Id, ...] = ()
    choices: dict[Id, tuple[messages.LeaseSizes, messages.DurationS]] = field(default_factory=dict)
    """By offer: the leases to take from it, and how long to refuse the rest of its node."""
    close: bool = False


@message(spec="design", action="order")
class CreateVm(LongRunningOperation):
    """Create a VM and start it."""

    spec: VmSpec
    action: VmAction


@message(action="order")
class OperateVm(LongRunningOperation):
    """Act on an existing VM: start, pause, migrate or destroy it, for example."""

    name: Text
    action: VmAction


@dataclass(frozen=True, slots=True)
class ListVms:
    """Get one page of the list of VMs, starting after a VM's id."""

    after: Text = ""


@dataclass(frozen=True, slots=True)
class ReadConsole:
    """Read a VM's console log, from where `cursor` left off."""

    name: Text
    cursor: Text = ""


@dataclass(frozen=True, slots=True)
class ReviewMembers:
    """Ask what would be lost with some members, and how much of theirs is still being copied."""

    names: tuple[Name, ...]
    forget: bool = False
    """Whether the operator has just forgotten them, so that they are to be replaced at once."""
    stopped: tuple[Name, ...] = ()
    """Those that surely aren't running: they have left, or the operator vouches for it."""


VmRequest = CreateVm | OperateVm | ListVms | ReadConsole
_JobRequest = SubmitJob | ListJobs | FollowJob | CancelJob
UserRequest = ReviewMembers | _JobRequest | OpenSession | PollSession | UpdateSession | VmRequest
USER_REQUESTS: Codec[UserRequest] = Codec(UserRequest)
