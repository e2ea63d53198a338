"""The scheduler's transport for `common/rpc.py`: the steps that its coroutines may yield.

A step is a `Call` to another member, a `Wait`, or an I/O request for the driver. A call travels on
the link to the peer as an `RpcRequest`, and its reply returns as an `RpcResponse` with the same id.
"""

import random
from dataclasses import dataclass, replace
from typing import TypeVar

from rackbank.common.errors import Failure
from rackbank.common.rpc import Coroutine, CoroutineRunner, Resume, Signal, raise_if_error
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.events import DiskIo, DoDecodeRequest, DoDiskIo, DoStagingIo, DoVmIo
from rackbank.scheduling.jobs.messages import RetryLater
from rackbank.scheduling.links import PEER_REQUESTS, PeerRequest, RootRequest, RpcRequest
from rackbank.scheduling.staging.io_requests import StagingIo
from rackbank.scheduling.vms.io_requests import VmIo
from rackbank.scheduling.vms.messages import LongRunningOperation

TIMEOUTS_MAX = 3
"""A repeated call is given up after this many timeouts in a row."""
ROOT_TIMEOUT_HEARTBEATS = 20
"""How long `call_root` keeps trying, which outlasts the election of a new root."""

Expected = TypeVar("Expected")


@dataclass(frozen=True, slots=True)
class Call:
    """Sends a request to a member. The result is the reply, or None after the timeout."""

    address: str | None
    """With None, as when no root is known, nothing is sent and the call times out."""
    request: PeerRequest
    timeout_heartbeats: float = 2.0
    until_done: bool = False
    """Whether to repeat a `LongRunningOperation` for as long as the reply is `RetryLater`."""


@dataclass(frozen=True, slots=True)
class Wait:
    """Sleeps for some heartbeats, or until the signal fires."""

    heartbeats: float
    signal: Signal | None = None


@dataclass(frozen=True, slots=True)
class DecodeRequest:
    """A step in which the driver decodes a large request, by calling `links.decode_request`."""

    data: bytes


Step = Call | Wait | DecodeRequest | DiskIo | StagingIo | VmIo


def _repeat_until_done(call: Call) -> Coroutine[object]:
    timeouts, request = 0, call.request
    assert isinstance(request, LongRunningOperation)
    while timeouts < TIMEOUTS_MAX:
        reply = yield Call(call.address, request, call.timeout_heartbeats)
        if not isinstance(reply, RetryLater | None):
            return reply
        timeouts = 0 if reply else timeouts + 1
        request = replace(request, is_repeat=request.is_repeat or bool(reply))
    return None


class SchedulerRpc(CoroutineRunner[Step]):
    """Runs a scheduler's coroutines, and turns their steps into messages and effects."""

    def __init__(self, clock: SchedulerClock, outbox: SchedulerOutbox, rng: random.Random) -> None:
        # Ids start at random, so that a reply from before a restart matches no new call.
        super().__init__(rng.getrandbits(46))
        self._clock, self._outbox = clock, outbox

    def submit(self, step: Step) -> None:
        """Begins a step whose result nobody waits for."""
        self.begin_step(step, lambda _: None)

    def begin_step(self, step: Step, resume: Resume) -> None:
        if isinstance(step, Call) and step.until_done:
            self.start(_repeat_until_done(step), resume)
        elif isinstance(step, Call):
            step_id = self.add_pending(resume, self._clock.after(step.timeout_heartbeats))
            if step.address:
                message = RpcRequest(step_id, PEER_REQUESTS.encode(step.request))
                self._outbox.send(step.address, message)
        elif isinstance(step, Wait):
            self.add_pending(resume, self._clock.after(step.heartbeats), step.signal)
        elif isinstance(step, DecodeRequest):
            self._outbox.emit(DoDecodeRequest(self.add_pending(resume), step.data))
        elif isinstance(step, DiskIo):
            self._outbox.emit(DoDiskIo(self.add_pending(resume), step))
        elif isinstance(step, VmIo):
            self._outbox.emit(DoVmIo(self.add_pending(resume), step))
        else:
            self._outbox.emit(DoStagingIo(self.add_pending(resume), step))


def call_root(
    clock: SchedulerClock, member: MemberView, request: RootRequest, kind: type[Expected]
) -> Coroutine[Expected]:
    """Calls the root until it gives a reply of type `kind`, even if the root is replaced."""
    deadline = clock.after(ROOT_TIMEOUT_HEARTBEATS)
    while clock.now < deadline:
        reply = yield Call(member.root, request, 1.0)
        if isinstance(reply, kind):
            return reply
        raise_if_error(reply)
        if reply is not None:
            yield Wait(0.1)
    raise Failure("the root doesn't answer about jobs; see `rackbank status`")


def new_id(rng: random.Random, digits: int) -> str:
    """A random hexadecimal id, for a request or for the thing that it creates."""
    return f"{rng.getrandbits(4 * digits):0{digits}x}"
