"""The schema of a scenario file: one model for each TOML table. docs/simulator.md has the keys."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rackbank.common.sizes import parse_size
from rackbank.common.validation import PositiveRate, Rate, TomlTable, checked_by
from rackbank.policy.file import ClassTable, Duration, JobsTable
from rackbank.scheduling.limits import INPUTS_MAX, TASKS_MAX, UNFINISHED_JOBS_PER_USER_MAX
from rackbank.sims.jobs.storage import DEFAULT_HARDWARE
from rackbank.sims.scenario.traces import TraceJob
from rackbank.topology.location import DEFAULT_LOCATION, parse_location

ACTIONS = "kill", "stop", "restart", "wipe", "pause", "partition", "cut", "loss", "heal"

Instant = Annotated[float, Field(ge=0, le=1e9)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
Cpus = Annotated[float, Field(ge=0, le=1e9)]
Part = Annotated[float, Field(ge=0, le=1)]


class NodesTable(TomlTable):
    """`[[nodes]]`: some hosts of one size, and where they are."""

    names: str | None = None
    topology: str | None = None
    labels: list[str] = Field(default_factory=list)
    location: Annotated[str, checked_by(parse_location)] = DEFAULT_LOCATION
    cpus: float = Field(default=0.0, ge=0, le=1e6)
    manager_only: bool = False
    slowdown: float = Field(default=1.0, ge=1, le=1e6)
    fan_out: list[Annotated[int, Field(ge=1)]] = Field(default_factory=list, max_length=8)

    @model_validator(mode="after")
    def _has_cpus_unless_manager_only(self) -> Self:
        if self.names is None and self.topology is None:
            raise ValueError("names is missing; give a hostlist, or a topology file")
        if self.topology is not None and {"location", "fan_out"} & self.model_fields_set:
            raise ValueError("the topology gives the locations; leave out location and fan_out")
        if self.manager_only and self.cpus:
            raise ValueError("a manager-only member has no CPUs; leave out cpus")
        if not self.manager_only and self.cpus < 0.001:
            raise ValueError("cpus is missing or too small; give each node 0.001 CPUs or more")
        return self


class LoadTable(TomlTable):
    """The keys that every kind of load has."""

    at: Instant = 0.0
    nodes: str | None = None
    """A hostlist. By default, every node."""


class DemandTable(LoadTable):
    """`[[demand]]`: a class's steady demand on each of some nodes."""

    service_class: str = Field(alias="class")
    cpus: Cpus
    threads: int | None = Field(default=None, ge=1, le=4_000_000)
    """By default as many as `cpus`, and they never sleep."""

    @model_validator(mode="after")
    def _has_enough_threads(self) -> Self:
        if self.threads is not None and self.cpus > self.threads:
            raise ValueError("a thread can use only one CPU; give more threads, or fewer cpus")
        return self


class ShiftsTable(DemandTable):
    """`[[shifts]]`: demand that moves to a new random part of the nodes at fixed intervals."""

    every: Seconds
    part: Part


class BurstsTable(DemandTable):
    """`[[bursts]]`: demand that is on and off by turns, for random times with these means."""

    busy: Seconds
    idle: Seconds
    together: bool = False
    """Whether all the nodes burst at the same times."""


class TraceTable(LoadTable):
    """`[[traces]]`: demand that is replayed from a log of jobs."""

    file: str
    classes: list[str] = Field(default_factory=list)
    by: Literal["user", "group", "queue", "job"] = "user"
    skip: Instant = 0.0
    speed: float = Field(default=1.0, ge=1e-3, le=1e9)
    scale: float = Field(default=1.0, gt=0, le=1e6)

    def span_of(self, job: TraceJob) -> tuple[float, float]:
        """The simulated times at which a job starts and ends."""
        start_s, end_s = (max(0.0, job.start_s + s - self.skip) for s in (0.0, job.seconds))
        return self.at + start_s / self.speed, self.at + end_s / self.speed


def _size(text: str) -> str:
    parse_size(text)
    return text


SizeText = Annotated[str, checked_by(_size)]


class SubmitTable(TomlTable):
    """`[[submit]]`: a job that is submitted to the real scheduler."""

    at: Instant = 0.0
    service_class: str = Field(alias="class")
    tasks: int = Field(default=1, ge=1, le=TASKS_MAX)
    seconds: Seconds
    cpus: float | None = Field(default=None, ge=0.001, le=1e6)
    memory: SizeText | None = None
    together: bool = False
    """Whether the job is gang-scheduled: all its tasks start at once."""
    input: str | None = None
    speculate: bool = False


class DataTable(TomlTable):
    """`[data.NAME]`: input files for jobs."""

    files: int = Field(default=1, ge=1, le=INPUTS_MAX)
    size: SizeText
    copies: int = Field(default=0, ge=0, le=16)
    """The replicas of each file on nodes. With none, the files are in remote storage."""


class StorageTable(TomlTable):
    """`[storage]`: the speeds of disks and links in bits a second, and each node's cache size."""

    disk: PositiveRate = 8 * DEFAULT_HARDWARE.disk
    port: PositiveRate = 8 * DEFAULT_HARDWARE.port
    uplink: PositiveRate = 8 * DEFAULT_HARDWARE.uplink
    archive: PositiveRate = 8 * DEFAULT_HARDWARE.remote
    """The link to remote storage."""
    cache: SizeText = str(DEFAULT_HARDWARE.cache)


class NetworkTable(TomlTable):
    """`[network]`: the quality of the network. With `sealed`, messages are really encrypted."""

    loss: Part = 0.0
    duplicate: Part = 0.0
    delay: float = Field(default=0.0002, ge=0, le=60)
    jitter: float = Field(default=0.0, ge=0, le=60)
    rate: Annotated[Rate, Field(ge=1000)] = math.inf
    sealed: bool = False


class MachinesTable(TomlTable):
    """`[machines]`: the errors of measurements and of kernels, as in `MachineErrors`."""

    noise: Part = 0.0
    inexactness: Part = 0.0
    weights: Literal["per-cgroup", "per-thread"] = "per-cgroup"


class FaultTable(TomlTable):
    """`[[faults]]`: one fault, given by exactly one of the keys in `ACTIONS`.

    `kill` ends agents abruptly, `stop` lets them announce it, and `wipe` restarts them with empty
    disks. `partition` isolates members as a group; `cut` drops only what they send (`to` whom).
    """

    at: Instant
    kill: str | None = None
    stop: str | None = None
    restart: str | None = None
    wipe: str | None = None
    pause: str | None = None
    partition: str | None = None
    cut: str | None = None
    loss: Part | None = None
    heal: Literal[True] | None = None
    seconds: Seconds | None = None
    to: str | None = None
    location: Annotated[str, checked_by(parse_location)] | None = None

    def actions(self) -> list[str]:
        return [name for name in ACTIONS if getattr(self, name) is not None]

    @model_validator(mode="after")
    def _has_one_action(self) -> Self:
        if len(self.actions()) != 1:
            raise ValueError(f"give just one of {', '.join(ACTIONS)}")
        if (self.pause is None) != (self.seconds is None):
            raise ValueError("pause and seconds go together; give both or neither")
        if self.to is not None and self.cut is None:
            raise ValueError("to goes with cut; leave it out")
        if self.location is not None and self.restart is None and self.wipe is None:
            raise ValueError("location goes with restart or wipe; leave it out")
        return self


class ScenarioFile(TomlTable):
    """The top level of a scenario file."""

    description: str = ""
    duration: Seconds
    period: float = Field(default=0.5, ge=0.01, le=3600)
    manager_period: float | None = Field(default=None, gt=0, le=3600)
    seed: int = 1
    policy: str | None = None
    classes: dict[str, ClassTable] = Field(default_factory=dict)
    half_life: Duration = None
    nodes: list[NodesTable] = Field(min_length=1)
    demand: list[DemandTable] = Field(default_factory=list)
    shifts: list[ShiftsTable] = Field(default_factory=list)
    bursts: list[BurstsTable] = Field(default_factory=list)
    traces: list[TraceTable] = Field(default_factory=list)
    submit: list[SubmitTable] = Field(default_factory=list, max_length=UNFINISHED_JOBS_PER_USER_MAX)
    network: NetworkTable = Field(default_factory=NetworkTable)
    machines: MachinesTable = Field(default_factory=MachinesTable)
    faults: list[FaultTable] = Field(default_factory=list)
    jobs: JobsTable | None = None
    data: dict[str, DataTable] = Field(default_factory=dict, max_length=1000)
    storage: StorageTable = Field(default_factory=StorageTable)

    @property
    def periods(self) -> int:
        return int(self.duration / self.period + 1e-9)
