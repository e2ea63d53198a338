"""A lease's runner, with the real shift and made-up tasks."""

import math
from collections.abc import Callable
from typing import NamedTuple

from rackbank.scheduling.node.shift import Command, Instruction, Shift, Tidings
from rackbank.scheduling.wire.leases import Book
from rackbank.sims.cluster.clock import Clock


class Conduct(NamedTuple):
    seconds: float
    code: int = 0
    output: bytes = b""


Script = Callable[[Book, int, Command], Conduct]
"""Says what a task does, and so is told of each one that starts."""


def as_written(booking: Book, task: int, command: Command) -> Conduct:
    """The command's last argument is the seconds that it takes."""
    return Conduct(float(command.argv[-1]))


class Runner:
    def __init__(
        self, clock: Clock, booking: Book, script: Script, speak: Callable[[Tidings], None]
    ) -> None:
        self._clock, self.booking, self._script, self._speak = clock, booking, script, speak
        self.shift = Shift()
        self.has_agent = True
        self.is_over = False
        self._speaks_at = math.inf

    def instruct(self, instruction: Instruction) -> None:
        self.shift.instruct(instruction)
        self._step()

    def evict(self) -> None:
        self.shift.evict()
        self._step()

    def _step(self) -> None:
        shift, now = self.shift, self._clock.now
        if self.is_over:
            return
        if shift.stop_as:
            shift.end("signalled", 15)
        if self.has_agent and (begun := shift.begin()):
            order, command = begun
            conduct = self._script(self.booking, order.task, command)
            seconds = min(conduct.seconds, command.time_limit_s or math.inf)
            self._clock.at(now + seconds, self._finish, order.attempt, conduct, seconds)
        if (at := max(now, shift.tidings_at())) < self._speaks_at:
            self._speaks_at = at
            self._clock.at(at, self._send, at)

    def _finish(self, attempt: int, conduct: Conduct, seconds: float) -> None:
        if self.shift.running and self.shift.running.attempt == attempt:
            if seconds < conduct.seconds:
                self.shift.stop("timed_out")
            elif conduct.output:
                self.shift.print(1, conduct.output)
            usage = seconds, seconds * self.booking.lease.size.millicores / 1000, 0
            self.shift.end("exited", conduct.code, usage)
            self._step()

    def _send(self, at: float) -> None:
        if at == self._speaks_at:
            self._speaks_at = math.inf
            if self.has_agent and not self.is_over:
                self._speak(self.shift.tidings(at))
