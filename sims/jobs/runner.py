"""A simulated runner: the process that runs one lease's tasks, here with made-up tasks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from rackbank.scheduling.leases.messages import CreateLease
from rackbank.scheduling.leases.task_queue import TaskCommand, TaskOrder, TaskQueue, TaskUpdates
from rackbank.sims.cluster.clock import SimClock
from rackbank.sims.cluster.network import Callback


class TaskBehaviour(NamedTuple):
    """What one simulated task does: how long it takes, how it exits, and what it prints."""

    seconds: float
    code: int = 0
    output: bytes = b""
    reports: bool = True
    """Whether the task reports its progress, if its job asks for that."""


TaskScript = Callable[[CreateLease, int, TaskCommand], TaskBehaviour]
"""Decides a task's behaviour. It is called as each task starts."""

ReadInput = Callable[[CreateLease, int, str, Callback], Callback]
"""Reads a task's input and then calls back. Returns a function that cancels the read."""

REPORT_S = 0.25
"""The time between a task's progress reports."""


def run_for_last_argument(create: CreateLease, task: int, command: TaskCommand) -> TaskBehaviour:
    """The default script: the command's last argument is the seconds that the task takes."""
    return TaskBehaviour(float(command.argv[-1]))


@dataclass(eq=False)
class SimRunner:
    """Drives the real `TaskQueue` of one lease. Like a real runner, it outlives its agent."""

    _clock: SimClock
    create: CreateLease
    _script: TaskScript
    _send_updates: Callable[[TaskUpdates], None]
    _read: ReadInput
    queue: TaskQueue = field(default_factory=TaskQueue)
    has_agent: bool = True
    has_ended: bool = False
    _stop_reading: Callback = lambda: None
    _updates_at: float = math.inf

    def end(self) -> None:
        self.has_ended = True
        self._stop_reading()

    def step(self) -> None:
        """Acts on the queue's state. Call it after every change to `queue`."""
        queue, now = self.queue, self._clock.now
        if self.has_ended:
            return
        if queue.stop_as:
            self._stop_reading()
            queue.end("signalled", 15)
        if self.has_agent and (started := queue.start_next()):
            order, command, variables = started
            compute = partial(self._compute, order, command, now)
            if path := variables.get("RACKBANK_INPUT"):
                self._stop_reading = self._read(self.create, order.task, path, compute)
            else:
                compute()
        if (at := max(now, queue.updates_due_at())) < self._updates_at:
            self._updates_at = at
            self._clock.at(at, self._send, at)

    def _compute(self, order: TaskOrder, command: TaskCommand, began_at: float) -> None:
        if self.has_ended or self.queue.running is not order:
            return
        behaviour, now = self._script(self.create, order.task, command), self._clock.now
        seconds = min(behaviour.seconds, command.time_limit_s or math.inf)
        self._clock.at(now + seconds, self._finish, order, behaviour, seconds, began_at)
        if command.is_watched and behaviour.reports and behaviour.seconds:
            self._clock.at(now + REPORT_S, self._report, order, now, behaviour.seconds)

    def _report(self, order: TaskOrder, since: float, seconds: float) -> None:
        if self.queue.running is order and not self.has_ended:
            self.queue.report_progress(min(1.0, (self._clock.now - since) / seconds))
            self._clock.after(REPORT_S, self._report, order, since, seconds)
            self.step()

    def _finish(
        self, order: TaskOrder, behaviour: TaskBehaviour, seconds: float, began_at: float
    ) -> None:
        if self.queue.running is order:
            if seconds < behaviour.seconds:
                self.queue.stop("timed_out")
            elif behaviour.output:
                self.queue.add_output(1, behaviour.output)
            cpu_s = seconds * self.create.lease.size.millicores / 1000
            self.queue.end("exited", behaviour.code, (self._clock.now - began_at, cpu_s, 0))
            self.step()

    def _send(self, at: float) -> None:
        if at == self._updates_at:
            self._updates_at = math.inf
            if self.has_agent and not self.has_ended:
                self._send_updates(self.queue.take_updates(at))
