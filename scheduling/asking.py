"""Questions to the root, and errors on their way between members as `Problem`s."""

from typing import TypeVar

from rackbank.hierarchy.wire.requests import Problem
from rackbank.scheduling.context import Context
from rackbank.scheduling.errands import Call, Errand, Wait
from rackbank.scheduling.wire.links import AskedOfRoot
from rackbank.topology.text.inputs import BadInput, Failure, RackbankError

PATIENCE_BEATS = 20

Expected = TypeVar("Expected")


def ask_root(context: Context, question: AskedOfRoot, kind: type[Expected]) -> Errand[Expected]:
    """It waits while the root is being replaced."""
    deadline = context.now + PATIENCE_BEATS * context.beat_s
    while context.now < deadline:
        reply = yield Call(context.member.root, question, 1.0)
        if isinstance(reply, kind):
            return reply
        raise_problem(reply)
        if reply is not None:
            yield Wait(0.1)
    raise Failure(
        "the root doesn't answer about jobs; see `rackbank status`, and that it runs a release "
        "that has them"
    )


def as_problem(error: RackbankError) -> Problem:
    return Problem(str(error), isinstance(error, BadInput))


def raise_problem(reply: object) -> None:
    if isinstance(reply, Problem):
        raise reply.as_error()
