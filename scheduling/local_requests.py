"""What local users ask of their member about jobs, leases and VMs."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from rackbank.common.codec import Codec
from rackbank.common.serialization import serialized_as
from rackbank.hierarchy.wire.messages import Count
from rackbank.scheduling import limits
from rackbank.scheduling.jobs.messages import JobSpec
from rackbank.scheduling.leases.messages import (
    DurationS,
    Id,
    PositiveResources,
    ResourceRequest,
    Text,
)
from rackbank.scheduling.leases.task_queue import TaskCommand
from rackbank.scheduling.vms.messages import LongRunningOperation, VmAction, VmSpec

SessionToken = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
LeaseCount = Annotated[int, Field(ge=0, le=limits.LEASES_MAX)]


@serialized_as("Submit", spec="plan")
@dataclass(frozen=True, slots=True)
class SubmitJob:
    spec: JobSpec


@dataclass(frozen=True, slots=True)
class ListJobs:
    limit: Annotated[int, Field(ge=1, le=limits.UNFINISHED_JOBS_MAX)]


@serialized_as("Follow")
@dataclass(frozen=True, slots=True)
class FollowJob:
    job: Id
    offset: Count | None = None
    wait: bool = False


@dataclass(frozen=True, slots=True)
class CancelJob:
    job: Id


@serialized_as("Open", resources="need")
@dataclass(frozen=True, slots=True)
class OpenSession:
    """Starts a user's own master or framework; or at a later epoch, takes it up again."""

    token: SessionToken
    epoch: Annotated[int, Field(ge=1, lt=2**30)]
    resources: ResourceRequest
    count: LeaseCount
    lifetime_s: Annotated[float, Field(ge=5, le=86400)]
    is_framework: bool = False


@serialized_as("Poll")
@dataclass(frozen=True, slots=True)
class PollSession:
    """Waits for notices, and keeps the leases alive."""

    token: SessionToken
    handled: Count


@serialized_as("Steer")
@dataclass(frozen=True, slots=True)
class UpdateSession:
    """It may be repeated without harm."""

    token: SessionToken
    count: LeaseCount | None = None
    """How many leases to hold, or offers to have."""
    runs: dict[Id, tuple[Count, TaskCommand]] = field(default_factory=dict)
    """For a lease, the task's number and its command."""
    kills: dict[Id, Count] = field(default_factory=dict)
    resizes: dict[Id, PositiveResources] = field(default_factory=dict)
    releases: tuple[Id, ...] = ()
    choices: dict[
        Id,
        tuple[
            Annotated[tuple[PositiveResources, ...], Field(max_length=limits.LEASES_PER_NODE_MAX)],
            DurationS,
        ],
    ] = field(default_factory=dict)
    """For an offer, the sizes to take, and how long to refuse the rest."""
    close: bool = False


@serialized_as(spec="design", action="order")
@dataclass(frozen=True, slots=True)
class CreateVm(LongRunningOperation):
    spec: VmSpec
    action: VmAction


@serialized_as(action="order")
@dataclass(frozen=True, slots=True)
class OperateVm(LongRunningOperation):
    name: Text
    action: VmAction


@dataclass(frozen=True, slots=True)
class ListVms:
    after: Text = ""


@dataclass(frozen=True, slots=True)
class ReadConsole:
    name: Text
    cursor: Text = ""


VmRequest = CreateVm | OperateVm | ListVms | ReadConsole
UserRequest = (
    SubmitJob
    | ListJobs
    | FollowJob
    | CancelJob
    | OpenSession
    | PollSession
    | UpdateSession
    | VmRequest
)
USER_REQUESTS: Codec[UserRequest] = Codec(UserRequest)
