"""Questions to the root, and errors on their way between members as `Problem`s."""

import random
from typing import TypeVar

from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.wire.requests import Problem
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
)
from rackbank.scheduling.errands import Call, Wait
from rackbank.scheduling.wire.links import AskedOfRoot
from rackbank.topology.text.inputs import BadInput, Failure, RackbankError

PATIENCE_BEATS = 20

Expected = TypeVar("Expected")


def ask_root(
    clock: SchedulerClock, member: MemberView, question: AskedOfRoot, kind: type[Expected]
) -> Coroutine[Expected]:
    """It waits while the root is being replaced."""
    deadline = clock.now + PATIENCE_BEATS * clock.heartbeat_s
    while clock.now < deadline:
        reply = yield Call(member.root, question, 1.0)
        if isinstance(reply, kind):
            return reply
        raise_problem(reply)
        if reply is not None:
            yield Wait(0.1)
    raise Failure(
        "the root doesn't answer about jobs; see `rackbank status`, and that it runs a release "
        "that has them"
    )


def new_id(rng: random.Random, digits: int) -> str:
    """A random hexadecimal id, for a request or for the thing that it creates."""
    return f"{rng.getrandbits(4 * digits):0{digits}x}"


def as_problem(error: RackbankError) -> Problem:
    return Problem(str(error), isinstance(error, BadInput))


def raise_problem(reply: object) -> None:
    if isinstance(reply, Problem):
        raise reply.as_error()
