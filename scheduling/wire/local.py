"""What local users ask of their member about jobs, leases and VMs."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from rackbank.common.codec import Codec
from rackbank.hierarchy.wire.messages import Count
from rackbank.scheduling import limits
from rackbank.scheduling.node.task_queue import Command
from rackbank.scheduling.wire.jobs import Plan
from rackbank.scheduling.wire.leases import Id, Need, Piece, Span, Text
from rackbank.scheduling.wire.vms import Design, Lasting, Order

Token = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
Leases = Annotated[int, Field(ge=0, le=limits.LEASES_MAX)]


@dataclass(frozen=True, slots=True)
class Submit:
    plan: Plan


@dataclass(frozen=True, slots=True)
class ListJobs:
    limit: Annotated[int, Field(ge=1, le=limits.UNFINISHED_JOBS_MAX)]


@dataclass(frozen=True, slots=True)
class Follow:
    job: Id
    offset: Count | None = None
    wait: bool = False


@dataclass(frozen=True, slots=True)
class CancelJob:
    job: Id


@dataclass(frozen=True, slots=True)
class Open:
    """Starts a user's own master or framework; or at a later epoch, takes it up again."""

    token: Token
    epoch: Annotated[int, Field(ge=1, lt=2**30)]
    need: Need
    count: Leases
    lifetime_s: Annotated[float, Field(ge=5, le=86400)]
    is_framework: bool = False


@dataclass(frozen=True, slots=True)
class Poll:
    """Waits for notices, and keeps the leases alive."""

    token: Token
    handled: Count


@dataclass(frozen=True, slots=True)
class Steer:
    """It may be repeated without harm."""

    token: Token
    count: Leases | None = None
    """How many leases to hold, or offers to have."""
    runs: dict[Id, tuple[Count, Command]] = field(default_factory=dict)
    """For a lease, the task's number and its command."""
    kills: dict[Id, Count] = field(default_factory=dict)
    resizes: dict[Id, Piece] = field(default_factory=dict)
    releases: tuple[Id, ...] = ()
    choices: dict[
        Id, tuple[Annotated[tuple[Piece, ...], Field(max_length=limits.LEASES_PER_NODE_MAX)], Span]
    ] = field(default_factory=dict)
    """For an offer, the sizes to take, and how long to refuse the rest."""
    close: bool = False


@dataclass(frozen=True, slots=True)
class CreateVm(Lasting):
    design: Design
    order: Order


@dataclass(frozen=True, slots=True)
class OperateVm(Lasting):
    name: Text
    order: Order


@dataclass(frozen=True, slots=True)
class ListVms:
    after: Text = ""


@dataclass(frozen=True, slots=True)
class ReadConsole:
    name: Text
    cursor: Text = ""


VmRequest = CreateVm | OperateVm | ListVms | ReadConsole
LocalRequest = Submit | ListJobs | Follow | CancelJob | Open | Poll | Steer | VmRequest
LOCAL_REQUESTS: Codec[LocalRequest] = Codec(LocalRequest)
