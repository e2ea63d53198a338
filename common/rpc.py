"""Remote procedure calls for state machines that do no I/O.

A request and its reply are frozen dataclasses. The server side is a `HandlerTable`, which maps
each type of request to the function that answers it. A function that has to wait (for a peer, a
disk or a timer) is a coroutine: a plain generator that yields a *step*, which describes what to
wait for, and is resumed with the step's result.

    def count_jobs(request: CountJobs) -> Coroutine[JobCount]:
        replies = yield [Call(address, ListJobs()) for address in request.addresses]
        return JobCount(sum(len(reply.jobs) for reply in replies if reply is not None))

    handlers = HandlerTable(Request, {CountJobs: count_jobs, ListJobs: list_jobs})
    runner.start(handlers.dispatch(request), send_reply)

A `CoroutineRunner` drives the coroutines. Each state machine subclasses the runner to define its
own steps and the transport that carries its calls. A step leaves the machine as an effect with an
id, and the result comes back as an event with the same id. So the same coroutine runs unchanged in
the agent and in the simulator.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import GeneratorType
from typing import Any, Generic, TypeVar, get_args

from rackbank.common.errors import BadInput, Failure, RackbankError
from rackbank.common.serialization import message

Returned = TypeVar("Returned")
StepT = TypeVar("StepT")
ReplyT = TypeVar("ReplyT")

Coroutine = Generator[Any, Any, Returned]
"""A generator that yields one of three things, and is resumed with the matching result:

- a step, for the step's result, which is None after a timeout;
- a list of steps, which run concurrently, for a list of their results in the same order;
- an `Until`, for such a list that may be incomplete.
"""

Resume = Callable[[Any], None]
"""A callback that takes a step's result to the coroutine that waits for the step."""


@dataclass(frozen=True, slots=True)
class Until:
    """Concurrent steps that are awaited only until enough have finished, as for a quorum.

    The result of each unfinished step is None.
    """

    steps: Sequence[object]
    is_enough: Callable[[Collection[object]], bool]
    """Called with the results so far."""


class Signal:
    """A condition variable: `fire` wakes every coroutine that is waiting on the signal."""

    def __init__(self) -> None:
        self.waiters: dict[int, Callable[[], None]] = {}

    def fire(self) -> None:
        for wake in list(self.waiters.values()):
            wake()


class CoroutineRunner(ABC, Generic[StepT]):
    """Runs coroutines, and tracks the steps that they are waiting for.

    A subclass defines `begin_step`. The state machine calls `complete` when a step's result
    arrives, and `expire` when time has passed.
    """

    __slots__ = ("_deadlines", "_ids", "_pending")

    def __init__(self, first_id: int = 0) -> None:
        self._ids = itertools.count(first_id)
        self._pending: dict[int, tuple[Resume, Signal | None]] = {}
        self._deadlines: dict[int, float] = {}

    @property
    def wake_at(self) -> float:
        """The earliest deadline of a pending step."""
        return min(self._deadlines.values()) if self._deadlines else math.inf

    def start(
        self, coroutine: Coroutine[Returned], done: Callable[[Returned], None] | None = None
    ) -> None:
        """Runs a coroutine up to its first step. `done` later gets the value that it returns."""
        self._advance(coroutine, done, None)

    @abstractmethod
    def begin_step(self, step: StepT, resume: Resume) -> None:
        """Emits the effect for a step, under an id from `add_pending`."""

    def add_pending(
        self, resume: Resume, deadline: float | None = None, signal: Signal | None = None
    ) -> int:
        """Returns a new step id. At the deadline or the signal, the step completes with None."""
        step_id = next(self._ids)
        self._pending[step_id] = resume, signal
        if deadline is not None:
            self._deadlines[step_id] = deadline
        if signal:
            signal.waiters[step_id] = partial(self.complete, step_id)
        return step_id

    def complete(self, step_id: int, result: object = None) -> None:
        """Resumes the coroutine that waits for a step. A late or repeated result is ignored."""
        if pending := self._pending.pop(step_id, None):
            resume, signal = pending
            self._deadlines.pop(step_id, None)
            if signal:
                del signal.waiters[step_id]
            resume(result)

    def expire(self, now: float) -> None:
        """Times out the steps whose deadlines have passed, in the order in which they began."""
        for step_id in [i for i, deadline in self._deadlines.items() if deadline <= now]:
            self.complete(step_id)

    def _advance(self, coroutine: Coroutine[Any], done: Resume | None, result: object) -> None:
        try:
            yielded = coroutine.send(result)
        except StopIteration as stop:
            if done:
                done(stop.value)
            return
        resume = partial(self._advance, coroutine, done)
        if isinstance(yielded, list):
            self._begin_concurrently(Until(yielded, lambda _: False), resume)
        elif isinstance(yielded, Until):
            self._begin_concurrently(yielded, resume)
        else:
            self.begin_step(yielded, resume)

    def _begin_concurrently(self, until: Until, resume: Resume) -> None:
        steps: Sequence[Any] = until.steps
        results, has_resumed = dict[int, object](), False

        def collect(index: int, result: object) -> None:
            nonlocal has_resumed
            results[index] = result
            is_complete = len(results) == len(steps)
            if not has_resumed and (is_complete or until.is_enough(results.values())):
                has_resumed = True
                resume([*map(results.get, range(len(steps)))])

        for index, step in enumerate(steps):
            self.begin_step(step, partial(collect, index))
        if not steps:
            resume([])


class HandlerTable(Generic[ReplyT]):
    """Maps each type of request to its handler: a function or a coroutine that gives the reply."""

    __slots__ = ("_handlers",)

    def __init__(
        self, requests: object, handlers: Mapping[Any, Callable[..., ReplyT | Coroutine[ReplyT]]]
    ) -> None:
        """`requests` is the union of all request types. A key is one type, or a union of some."""
        self._handlers = {
            kind: handler for key, handler in handlers.items() for kind in get_args(key) or [key]
        }
        mismatched = self._handlers.keys() ^ get_args(requests)
        assert not mismatched, f"requests without a handler, or the reverse: {mismatched}"

    def call(self, request: object, *leading: object) -> Any:
        """Returns `handler(*leading, request)` as it is, for a server outside a state machine."""
        return self._handlers[type(request)](*leading, request)

    def dispatch(self, request: object, *leading: object) -> Coroutine[ReplyT]:
        """A coroutine that calls the request's handler, and returns the reply."""
        reply = self.call(request, *leading)
        result: ReplyT = (yield from reply) if isinstance(reply, GeneratorType) else reply
        return result


@message("Problem")
class ErrorReply:
    """The reply to a request that failed with an error that a user can understand."""

    text: str
    is_bad_input: bool = False

    def as_error(self) -> RackbankError:
        return (BadInput if self.is_bad_input else Failure)(self.text)


def error_reply(error: RackbankError) -> ErrorReply:
    return ErrorReply(str(error), isinstance(error, BadInput))


def raise_if_error(reply: object) -> None:
    if isinstance(reply, ErrorReply):
        raise reply.as_error()
