"""A job as its user submits it, and what is kept of that once the job has finished."""

import re
from dataclasses import fields, replace
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import Field

from rackbank.common.serialization import message
from rackbank.hierarchy.wire.messages import Count
from rackbank.scheduling import limits
from rackbank.scheduling.jobs.interning import shared
from rackbank.scheduling.jobs.sweeps import erased, line_of, with_line
from rackbank.scheduling.leases.messages import Id, ResourceRequest
from rackbank.scheduling.leases.task_queue import TaskCommand
from rackbank.scheduling.staging.inputs import NAME_NODES_VARIABLE
from rackbank.scheduling.staging.messages import PathOrUrl, ValidInput

JobDetail = Literal["", "command", "spec"]
"""How much of a job's spec its owner asks for: none, only the command's arguments, or all."""

_SECRET_NAME = re.compile(rb"(?i)secret|pass|credential|cookie|key|token(?!izer)|_pwd?$|pin$")
_HARMLESS_NAME = re.compile(rb"LANG|LC_[A-Z]+|TZ|" + NAME_NODES_VARIABLE.encode())
_HARMLESS_VALUE = re.compile(
    rb"(?i:true|false|yes|no|on|off)|[-+.,0-9e]{0,10}|:?/[a-z][a-z0-9_-]{0,15}(?:/[^@?=\s]*)?"
)
"""A switch, a short number, or absolute paths. Any other value may be a secret, by any name."""


def _is_harmless(name: bytes, value: bytes) -> bool:
    is_plain = _HARMLESS_VALUE.fullmatch(value) and not _SECRET_NAME.search(name)
    return bool(is_plain or _HARMLESS_NAME.fullmatch(name))


@lru_cache(256)
def _without_arguments(*others: Any) -> TaskCommand:
    return TaskCommand((), {}, *others)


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
    # Release 0.5 would ignore the rest. See `ExtendedJobSpec`.
    lines: tuple[bytes, ...] = ()
    """Each task's line of `--each`, from `sweeps.pack_lines`."""
    selected: Annotated[bytes, Field(max_length=limits.TASKS_MAX // 8)] = b""
    """The tasks to run, from `sweeps.pack_numbers`, if not all."""
    after: Annotated[tuple[Id, ...], Field(max_length=limits.DEPENDENCIES_MAX)] = ()
    """The jobs that must succeed first."""
    max_failures: Count = 0
    """The job stops once this many tasks have failed, unless it is 0."""
    retry_of: Id | None = None

    @property
    def task_count(self) -> int:
        """The number of tasks that the job runs."""
        if not self.selected:
            return self.tasks
        return (int.from_bytes(self.selected, "little") & (1 << self.tasks) - 1).bit_count()

    def command_for(self, task: int) -> TaskCommand:
        return with_line(self.command, line_of(self.lines, task)) if self.lines else self.command

    def extended_if_needed(self) -> "JobSpec":
        """The spec in a form that no member can take unless it knows every field that is set."""
        if not (self.lines or self.selected or self.after or self.max_failures):
            return self
        return ExtendedJobSpec(*(getattr(self, each.name) for each in fields(self)))

    def abridged(self) -> "JobSpec":
        """The spec without what may be large: arguments, environment, lines and later inputs."""
        return replace(
            self,
            resources=shared(self.resources),
            command=_without_arguments(*self.command[2:]),
            inputs=shared(self.inputs[:1]),
            lines=(),
            after=shared(self.after),
        )

    def when_finished(self, state: str) -> "JobSpec":
        """The spec without the environment, except for harmless values that a retry needs."""
        kept = {
            name: value if _is_harmless(name, value) else erased(value)
            for name, value in self.command.environment.items()
            if state != "succeeded"
        }
        return replace(self, command=self.command._replace(environment=kept))


@message(resources="requires")
class ExtendedJobSpec(JobSpec):
    """A spec that release 0.5 would run wrongly. It refuses this one, as a required key differs."""


AnyJobSpec = JobSpec | ExtendedJobSpec
