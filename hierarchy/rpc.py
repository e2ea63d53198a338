"""The steps that a member's coroutines can wait for, and the runner that turns them into effects.

`common/rpc.py` explains the coroutines. A call to another member is one request and one reply over
a TCP connection of its own, which the driver makes.
"""

from collections.abc import Callable
from dataclasses import dataclass

from rackbank.banking.water_filling import clamp
from rackbank.common.codec import Malformed
from rackbank.common.rpc import Coroutine, CoroutineRunner, HandlerTable, Resume
from rackbank.hierarchy.documents.document import Document
from rackbank.hierarchy.events import Compute, QueryMachine, SendRequest, WriteToDisk
from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.settings import MemberClock, MemberSettings
from rackbank.hierarchy.wire import requests
from rackbank.hierarchy.wire.codec import REQUESTS
from rackbank.hierarchy.wire.local import Reply
from rackbank.hierarchy.wire.messages import Ping
from rackbank.hierarchy.wire.requests import Forward, PeerReply, Unanswered
from rackbank.topology.inventory import Inventory

CALL_TIMEOUT_S = 2.0
"""How long to wait for a peer when no other member could answer in its place."""
SLOWED_TIMEOUT_S = 2.0, 10.0
"""On a slow link, a call's timeout is multiplied by the pace, within this range."""
ECHO_TIMEOUT_S = 1.0


@dataclass(frozen=True, slots=True)
class Call:
    """A step that sends a request to a member. The result is the reply, or None on a timeout."""

    address: str
    request: requests.PeerRequest
    timeout_s: float = CALL_TIMEOUT_S
    direct: bool = False
    """Whether to ignore relay routes. A forwarded call does, so that it can't go in a circle."""


@dataclass(frozen=True, slots=True)
class Echo:
    """A step that pings a member. The result is the round trip in seconds, or None on a timeout."""

    address: str


@dataclass(frozen=True, slots=True)
class Computation:
    """A step that calls a slow function, perhaps in another thread. The result is its reply.

    The function must read nothing that the member may change meanwhile.
    """

    function: Callable[[], Reply]


_Stored = Document | Inventory | requests.EventList | requests.StoredLedger
Step = Call | Echo | Computation | requests.NodeQuery | _Stored
"""A `NodeQuery` is put to this member's machine. The `_Stored` kinds are written to its disk."""


class MemberRunner(CoroutineRunner[Step]):
    """Runs a member's coroutines. A call to the member itself goes straight to its handlers."""

    def __init__(
        self, address: str, clock: MemberClock, outbox: MemberOutbox, handlers: HandlerTable[Reply]
    ) -> None:
        super().__init__()
        self._address, self._clock, self._outbox, self._handlers = address, clock, outbox, handlers

    def serve(self, request: object, reply: Resume) -> None:
        self.start(self._handlers.dispatch(request), reply)

    def on_completed(self, step_id: int, reply: Reply | None) -> None:
        self.complete(step_id, None if isinstance(reply, Unanswered) else reply)

    def on_ping_reply(self, step_id: int) -> None:
        if step_id in self._deadlines:  # Only echoes have one, so a peer can't end another step.
            self.complete(step_id, self._clock.now)

    def begin_step(self, step: Step, resume: Resume) -> None:
        match step:
            case Call() if step.address == self._address:
                self.serve(step.request, resume)
            case Call():
                address, request = step.address, step.request
                if not step.direct and (via := self._outbox.routes.via(address)):
                    address, request = via, Forward(address, REQUESTS.encode(request))
                step_id = self.add_pending(resume)
                timeout_s = step.timeout_s
                if (pace := self._clock.pace.slowest) > 1:
                    timeout_s = max(timeout_s, clamp(timeout_s * pace, *SLOWED_TIMEOUT_S))
                self._outbox.emit(SendRequest(step_id, address, request, timeout_s))
            case Echo():
                sent_at = self._clock.now
                step_id = self.add_pending(
                    lambda replied_at: resume(None if replied_at is None else replied_at - sent_at),
                    sent_at + ECHO_TIMEOUT_S,
                )
                self._outbox.send(step.address, Ping(step_id))
            case Computation():
                self._outbox.emit(Compute(self.add_pending(resume), step.function))
            case requests.NodeQuery():
                self._outbox.emit(QueryMachine(self.add_pending(resume), step))
            case _:
                self._outbox.emit(WriteToDisk(self.add_pending(resume), step))


def forward_request(settings: MemberSettings, forward: Forward) -> Coroutine[PeerReply]:
    """Makes a call on behalf of a member that can't reach the target directly."""
    try:
        request = REQUESTS.decode(forward.request)
    except Malformed:
        return Unanswered()
    if isinstance(request, Forward):
        return Unanswered()
    reply = yield Call(forward.to, request, settings.query_timeout_s, direct=True)
    return reply or Unanswered()
