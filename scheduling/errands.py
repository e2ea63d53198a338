"""Exchanges of several steps, written as generators, as the member's own errands are.

An errand yields what it needs, or a list of such, and is resumed with the outcome.
"""

import itertools
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from rackbank.hierarchy.errands import Resume, advance, begin_all
from rackbank.scheduling.context import Context
from rackbank.scheduling.events import DiskWork, DoChore, DoVmChore, UseDisk
from rackbank.scheduling.staging.chores import Chore
from rackbank.scheduling.vms.chores import VmChore
from rackbank.scheduling.wire.links import QUESTIONS, Query, Question

PATIENCE_BEATS = 2.0


class Signal:
    """Wakes the errands that wait for something to change."""

    def __init__(self) -> None:
        self.waiters: dict[int, Callable[[], None]] = {}

    def fire(self) -> None:
        for wake in list(self.waiters.values()):
            wake()


@dataclass(frozen=True, slots=True)
class Call:
    """Its outcome is the reply, or None if there was none in time."""

    address: str | None
    question: Question
    beats: float = PATIENCE_BEATS


@dataclass(frozen=True, slots=True)
class Wait:
    beats: float
    signal: Signal | None = None


Step = Call | Wait | DiskWork | Chore | VmChore


@dataclass(frozen=True, slots=True)
class Until:
    """Like a list of steps, but over once the outcomes so far are enough. The rest are None."""

    steps: Sequence[Step]
    is_enough: Callable[[Collection[object]], bool]


Outcome = TypeVar("Outcome")
Errand = Generator[Step | list[Step] | Until, Any, Outcome]


class Errands:
    def __init__(self, context: Context) -> None:
        self._context = context
        # A reply to an earlier start must not be taken for one to this.
        self._ids = itertools.count(context.rng.getrandbits(46))
        self._waiting: dict[int, Resume] = {}
        self._deadlines: dict[int, tuple[float, Signal | None]] = {}

    def start(self, errand: Errand[Outcome], done: Callable[[Outcome], None] | None = None) -> None:
        advance(errand, self._begin_yielded, done)

    def do(self, step: Step) -> None:
        """For one whose outcome doesn't matter."""
        self._begin(step, lambda _: None)

    def complete(self, step_id: int, outcome: object = None) -> None:
        _, signal = self._deadlines.pop(step_id, (0.0, None))
        if signal:
            del signal.waiters[step_id]
        if resume := self._waiting.pop(step_id, None):
            resume(outcome)

    def tick(self) -> None:
        for step_id in [i for i, (at, _) in self._deadlines.items() if at <= self._context.now]:
            self.complete(step_id)

    def _begin_yielded(self, yielded: Step | list[Step] | Until, resume: Resume) -> None:
        if isinstance(yielded, list):
            begin_all(self._begin, yielded, resume)
        elif isinstance(yielded, Until):
            begin_all(self._begin, yielded.steps, resume, yielded.is_enough)
        else:
            self._begin(yielded, resume)

    def _begin(self, step: Step, resume: Resume) -> None:
        context, step_id = self._context, next(self._ids)
        self._waiting[step_id] = resume
        if isinstance(step, Call):
            self._deadlines[step_id] = context.now + step.beats * context.beat_s, None
            if step.address:
                context.send(step.address, Query(step_id, QUESTIONS.encode(step.question)))
        elif isinstance(step, Wait):
            self._deadlines[step_id] = context.now + step.beats * context.beat_s, step.signal
            if step.signal:
                step.signal.waiters[step_id] = partial(self.complete, step_id)
        elif isinstance(step, DiskWork):
            context.effects.append(UseDisk(step_id, step))
        elif isinstance(step, VmChore):
            context.effects.append(DoVmChore(step_id, step))
        else:
            context.effects.append(DoChore(step_id, step))
