"""All that passes between a scheduler and its driver: events go in, and effects come out."""

from dataclasses import dataclass
from typing import NamedTuple

from rackbank.hierarchy.events import HoldingsChanged, Log, TimerFired, WakeAt
from rackbank.hierarchy.wire.local import Result
from rackbank.hierarchy.wire.requests import Problem
from rackbank.scheduling.node.task_queue import Instruction, Outcome, Tidings
from rackbank.scheduling.placement.puzzle import Puzzle, Solution
from rackbank.scheduling.prices import Usage
from rackbank.scheduling.staging.cache import Copy
from rackbank.scheduling.staging.chores import Chore
from rackbank.scheduling.staging.inputs import Supplies
from rackbank.scheduling.vms.chores import VmChore
from rackbank.scheduling.wire.jobs import Record, Starts
from rackbank.scheduling.wire.leases import Book, Lease, User
from rackbank.scheduling.wire.links import Message
from rackbank.scheduling.wire.local import LocalRequest
from rackbank.scheduling.wire.vms import Papers


class Kept(NamedTuple):
    """A job, as a holder finds it on its disk."""

    record: Record
    starts: Starts
    length: int


@dataclass(frozen=True, slots=True)
class Started:
    wall_offset_s: float
    bookings: tuple[Book, ...] = ()
    """Leases of an earlier start, whose runners may still be there."""
    jobs: tuple[Kept, ...] = ()
    copies: tuple[Copy, ...] = ()
    handouts: tuple[tuple[int, str], ...] = ()
    """Each with its user."""
    vms: tuple[Papers, ...] = ()


@dataclass(slots=True)
class Received:
    address: str
    messages: list[Message]


@dataclass(frozen=True, slots=True)
class Asked:
    """To be met by one `Answer` with the same id."""

    id: int
    user: User
    request: LocalRequest


@dataclass(frozen=True, slots=True)
class Completed:
    """The outcome of a chore; or of a `UseDisk`: what was read, or None if it failed."""

    id: int
    data: object


@dataclass(frozen=True, slots=True)
class Solved:
    id: int
    solution: Solution | str
    """Or why there is none."""


@dataclass(frozen=True, slots=True)
class Measured:
    """It comes every `MEASURE_S`, or less often while the node's traffic is quiet."""

    usage: Usage


@dataclass(slots=True)
class RunnerSpoke:
    lease: str
    tidings: Tidings


@dataclass(frozen=True, slots=True)
class RunnerEnded:
    """Nothing runs in the lease any more."""

    lease: str
    outcome: Outcome = "lost"
    reason: str = "its runner ended"


@dataclass(frozen=True, slots=True)
class GuestChanged:
    """A VM's monitor has stopped its guest, or let it go on."""

    lease: str
    is_running: bool


@dataclass(frozen=True, slots=True)
class HealthChecked:
    fault: str


Event = (
    Started
    | TimerFired
    | Received
    | Asked
    | Completed
    | RunnerSpoke
    | RunnerEnded
    | GuestChanged
    | HealthChecked
    | Solved
    | Measured
)


@dataclass(slots=True)
class Send:
    address: str
    messages: list[Message]


@dataclass(frozen=True, slots=True)
class Answer:
    id: int
    reply: Result | Problem


@dataclass(frozen=True, slots=True)
class Save:
    record: Record


@dataclass(frozen=True, slots=True)
class Write:
    """Cuts a journal off at the offset, and goes on from there."""

    job: str
    offset: int
    data: bytes


@dataclass(frozen=True, slots=True)
class Read:
    job: str
    offset: int
    count: int


@dataclass(frozen=True, slots=True)
class Erase:
    job: str


@dataclass(frozen=True, slots=True)
class SaveVm:
    papers: Papers


@dataclass(frozen=True, slots=True)
class EraseVm:
    id: str


DiskWork = Save | Write | Read | Erase | SaveVm | EraseVm


@dataclass(frozen=True, slots=True)
class UseDisk:
    """These are done in order, and complete only once a power cut would spare them."""

    id: int
    work: DiskWork


@dataclass(frozen=True, slots=True)
class DoChore:
    """These are done side by side, and begun in order."""

    id: int
    chore: Chore


@dataclass(frozen=True, slots=True)
class DoVmChore:
    id: int
    chore: VmChore


@dataclass(frozen=True, slots=True)
class Solve:
    """To be met by one `Solved`. Nothing else may wait for that."""

    id: int
    puzzle: Puzzle


@dataclass(frozen=True, slots=True)
class StartRunner:
    """To be met, some day, by one `RunnerEnded`."""

    booking: Book


@dataclass(slots=True)
class InstructRunner:
    lease: str
    instruction: Instruction


@dataclass(frozen=True, slots=True)
class SupplyRunner:
    lease: str
    attempt: int
    supplies: Supplies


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


RunnerEffect = StartRunner | InstructRunner | SupplyRunner | ResizeRunner | EvictRunner | StopRunner
Effect = (
    Send
    | WakeAt
    | Answer
    | UseDisk
    | DoChore
    | DoVmChore
    | HoldingsChanged
    | Solve
    | RunnerEffect
    | Log
)
