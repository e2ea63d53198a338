"""A lease's runner, with the real task queue and made-up tasks."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from rackbank.scheduling.leases.messages import CreateLease
from rackbank.scheduling.leases.task_queue import (
    RunnerInstruction,
    TaskCommand,
    TaskOrder,
    TaskQueue,
    TaskUpdates,
)
from rackbank.scheduling.staging.inputs import StagingResult
from rackbank.sims.cluster.clock import SimClock


class TaskBehaviour(NamedTuple):
    seconds: float
    code: int = 0
    output: bytes = b""
    reports: bool = True
    """Whether it tells of its progress, where that is wanted."""


TaskScript = Callable[[CreateLease, int, TaskCommand], TaskBehaviour]
"""Says what a task does, and so is told of each one that starts."""


ReadInput = Callable[[CreateLease, int, str, Callable[[], None]], Callable[[], None]]
"""Has a task read its input, and then calls back. It returns a way to stop that."""

REPORT_S = 0.25


def run_for_last_argument(booking: CreateLease, task: int, command: TaskCommand) -> TaskBehaviour:
    """The command's last argument is the seconds that it takes."""
    return TaskBehaviour(float(command.argv[-1]))


class SimRunner:
    def __init__(
        self,
        clock: SimClock,
        booking: CreateLease,
        script: TaskScript,
        speak: Callable[[TaskUpdates], None],
        read: ReadInput,
    ) -> None:
        self._read = read
        self._stop_reading: Callable[[], None] = lambda: None
        self._clock, self.booking, self._script, self._speak = clock, booking, script, speak
        self.queue = TaskQueue()
        self.has_agent = True
        self.is_over = False
        self._speaks_at = math.inf

    def instruct(self, instruction: RunnerInstruction) -> None:
        self.queue.instruct(instruction)
        self._step()

    def supply(self, attempt: int, supplies: StagingResult) -> None:
        self.queue.on_staged(attempt, supplies)
        self._step()

    def end(self) -> None:
        self.is_over = True
        self._stop_reading()

    def evict(self) -> None:
        self.queue.evict()
        self._step()

    def _step(self) -> None:
        queue, now = self.queue, self._clock.now
        if self.is_over:
            return
        if queue.stop_as:
            self._stop_reading()
            queue.end("signalled", 15)
        if self.has_agent and (begun := queue.start_next()):
            order, command, variables = begun
            compute = partial(self._compute, order, command, now)
            if path := variables.get("RACKBANK_INPUT"):
                self._stop_reading = self._read(self.booking, order.task, path, compute)
            else:
                compute()
        if (at := max(now, queue.updates_due_at())) < self._speaks_at:
            self._speaks_at = at
            self._clock.at(at, self._send, at)

    def _compute(self, order: TaskOrder, command: TaskCommand, began_at: float) -> None:
        if self.is_over or self.queue.running is not order:
            return
        conduct, now = self._script(self.booking, order.task, command), self._clock.now
        seconds = min(conduct.seconds, command.time_limit_s or math.inf)
        self._clock.at(now + seconds, self._finish, order, conduct, seconds, began_at)
        if command.is_watched and conduct.reports and conduct.seconds:
            self._clock.at(now + REPORT_S, self._report, order, now, conduct.seconds)

    def _report(self, order: TaskOrder, since: float, seconds: float) -> None:
        if self.queue.running is order and not self.is_over:
            self.queue.report_progress(min(1.0, (self._clock.now - since) / seconds))
            self._clock.after(REPORT_S, self._report, order, since, seconds)
            self._step()

    def _finish(
        self, order: TaskOrder, conduct: TaskBehaviour, seconds: float, began_at: float
    ) -> None:
        if self.queue.running is order:
            if seconds < conduct.seconds:
                self.queue.stop("timed_out")
            elif conduct.output:
                self.queue.add_output(1, conduct.output)
            usage = (
                self._clock.now - began_at,
                seconds * self.booking.lease.size.millicores / 1000,
                0,
            )
            self.queue.end("exited", conduct.code, usage)
            self._step()

    def _send(self, at: float) -> None:
        if at == self._speaks_at:
            self._speaks_at = math.inf
            if self.has_agent and not self.is_over:
                self._speak(self.queue.take_updates(at))
