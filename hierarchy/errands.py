"""Exchanges of several steps, written as generators so that they read from top to bottom.

An errand yields the calls and writes that it needs, and is resumed with their outcomes in the same
order. It does no I/O: each step leaves as an effect, and comes back as an event.

The scheduler's errands have other steps, but are run by the same `advance` and `begin_all`.
"""

import itertools
import math
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from rackbank.common.codec import Malformed
from rackbank.hierarchy.context import Context
from rackbank.hierarchy.events import Ask, Inspect, Store
from rackbank.hierarchy.signed.documents import Document
from rackbank.hierarchy.wire.codec import REQUESTS
from rackbank.hierarchy.wire.local import Reply, Request
from rackbank.hierarchy.wire.messages import Ping
from rackbank.hierarchy.wire.requests import (
    Forward,
    Inquire,
    PeerReply,
    PeerRequest,
    Soundings,
    Told,
    Unanswered,
)
from rackbank.topology.blocks.holdings import Holdings

SILENCE_PERIODS = 0.5
"""How long a query waits for a manager before it turns to the successors."""
ECHO_S = 1.0
PATIENT_S = 2.0
"""How long to wait for a peer when nobody else will do."""


@dataclass(frozen=True, slots=True)
class Call:
    address: str
    request: PeerRequest
    silence_s: float = PATIENT_S
    passed_on: bool = False
    """Such a call takes no detour, so that none goes in a circle."""


@dataclass(frozen=True, slots=True)
class Echo:
    """One datagram there and back. Its outcome is `Soundings` of the time that it took."""

    address: str


Outcome = TypeVar("Outcome")
Step = Call | Echo | Inquire | Document | Holdings | Told
Errand = Generator[Sequence[Step], Sequence[PeerReply | None], Outcome]
"""Yields calls to make, echoes to time, inquiries for this machine, and things to store."""


Resume = Callable[[Any], None]
Yielded = TypeVar("Yielded")


def advance(
    errand: Generator[Yielded, Any, Outcome],
    begin: Callable[[Yielded, Resume], None],
    done: Callable[[Outcome], None] | None,
    sent: object = None,
) -> None:
    """Runs an errand up to what it next yields, and has that begun."""
    try:
        yielded = errand.send(sent)
    except StopIteration as stop:
        if done:
            done(stop.value)
        return
    begin(yielded, partial(advance, errand, begin, done))


def begin_all(
    begin: Callable[[Yielded, Resume], None],
    steps: Sequence[Yielded],
    resume: Resume,
    is_enough: Callable[[Collection[object]], bool] = lambda _: False,
) -> None:
    """Resumes once, with their outcomes in order. If fewer are enough, the rest are None."""
    outcomes, is_over = dict[int, object](), False

    def note(index: int, outcome: object) -> None:
        nonlocal is_over
        outcomes[index] = outcome
        if not is_over and (len(outcomes) == len(steps) or is_enough(outcomes.values())):
            is_over = True
            resume([*map(outcomes.get, range(len(steps)))])

    for index, step in enumerate(steps):
        begin(step, partial(note, index))
    if not steps:
        resume([])


class Errands:
    __slots__ = ("_context", "_echoes", "_ids", "_serve", "_waiting")

    def __init__(self, context: Context, serve: Callable[[Request], Errand[Reply]]) -> None:
        self._context = context
        self._serve = serve
        self._ids = itertools.count()
        self._waiting: dict[int, Callable[[PeerReply | None], None]] = {}
        self._echoes: dict[int, float] = {}
        """When each was sent, the oldest first."""

    @property
    def wake_at(self) -> float:
        return next(iter(self._echoes.values())) + ECHO_S if self._echoes else math.inf

    def on_timer(self) -> None:
        while self._context.now >= self.wake_at:
            del self._echoes[step_id := next(iter(self._echoes))]
            self.on_completed(step_id, None)

    def on_pong(self, step_id: int) -> None:
        if (sent_at := self._echoes.pop(step_id, None)) is not None:
            self.on_completed(step_id, Soundings((self._context.now - sent_at,)))

    def start(self, errand: Errand[Outcome], done: Callable[[Outcome], None] | None = None) -> None:
        advance(errand, partial(begin_all, self._begin), done)

    def on_completed(self, step_id: int, reply: PeerReply | None) -> None:
        self._waiting.pop(step_id)(None if isinstance(reply, Unanswered) else reply)

    def _begin(self, step: Step, resume: Resume) -> None:
        if isinstance(step, Call) and step.address == self._context.address:
            self.start(self._serve(step.request), resume)
            return
        step_id = next(self._ids)
        self._waiting[step_id] = resume
        if isinstance(step, Call):
            self._context.effects.append(self._ask(step_id, step))
        elif isinstance(step, Echo):
            self._echoes[step_id] = self._context.now
            self._context.send(step.address, Ping(step_id))
        elif isinstance(step, Inquire):
            self._context.effects.append(Inspect(step_id, step))
        else:
            self._context.effects.append(Store(step_id, step))

    def _ask(self, step_id: int, call: Call) -> Ask:
        via = self._context.detours.via(self._context.now, call.address)
        if via is None or call.passed_on:
            return Ask(step_id, call.address, call.request, call.silence_s)
        forward = Forward(call.address, REQUESTS.encode(call.request))
        return Ask(step_id, via, forward, call.silence_s)


def pass_on(forward: Forward, period_s: float) -> Errand[PeerReply]:
    try:
        request = REQUESTS.decode(forward.request)
    except Malformed:
        return Unanswered()
    if isinstance(request, Forward):
        return Unanswered()
    (reply,) = yield [Call(forward.to, request, SILENCE_PERIODS * period_s, passed_on=True)]
    return reply or Unanswered()
