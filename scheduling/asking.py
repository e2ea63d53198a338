"""Asks the allocator, and waits while it is being replaced."""

from typing import TypeVar

from rackbank.hierarchy.wire.requests import Problem
from rackbank.scheduling.context import Context
from rackbank.scheduling.errands import Call, Errand, Wait
from rackbank.scheduling.wire.links import AskedOfRoot
from rackbank.topology.text.inputs import BadInput, Failure

PATIENCE_BEATS = 20

Expected = TypeVar("Expected")


def ask_root(context: Context, question: AskedOfRoot, kind: type[Expected]) -> Errand[Expected]:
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


def raise_problem(reply: object) -> None:
    if isinstance(reply, Problem):
        raise (BadInput if reply.is_bad_input else Failure)(reply.text)
