"""The scheduler's transport for `common/rpc.py`: the steps that its coroutines may yield.

A step is a `Call` to another member, a `Wait`, or an I/O request for the driver. A call travels on
the link to the peer as a `Query`, and its reply comes back as a `Response` with the same id.
"""

import random
from dataclasses import dataclass, replace

from rackbank.common.rpc import Coroutine, CoroutineRunner, Resume, Signal
from rackbank.scheduling.environment import SchedulerClock, SchedulerOutbox
from rackbank.scheduling.events import DiskWork, DoChore, DoVmChore, UseDisk
from rackbank.scheduling.staging.chores import Chore
from rackbank.scheduling.vms.chores import VmChore
from rackbank.scheduling.wire.jobs import NotNow
from rackbank.scheduling.wire.links import QUESTIONS, Query, Question
from rackbank.scheduling.wire.vms import Lasting

TIMEOUTS_MAX = 3
"""A repeated call is given up after this many timeouts in a row."""


@dataclass(frozen=True, slots=True)
class Call:
    """Sends a request to a member. The result is the reply, or None after the timeout."""

    address: str | None
    """With None, as when no root is known, nothing is sent and the call times out."""
    request: Question
    timeout_heartbeats: float = 2.0
    until_done: bool = False
    """Whether to repeat a `LongRunningOperation` for as long as the reply is `RetryLater`."""


@dataclass(frozen=True, slots=True)
class Wait:
    """Sleeps for some heartbeats, or until the signal fires."""

    heartbeats: float
    signal: Signal | None = None


Step = Call | Wait | DiskWork | Chore | VmChore


def _repeat_until_done(call: Call) -> Coroutine[object]:
    timeouts, request = 0, call.request
    assert isinstance(request, Lasting)
    while timeouts < TIMEOUTS_MAX:
        reply = yield Call(call.address, request, call.timeout_heartbeats)
        if not isinstance(reply, NotNow | None):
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
        now, heartbeat_s = self._clock.now, self._clock.heartbeat_s
        if isinstance(step, Call) and step.until_done:
            self.start(_repeat_until_done(step), resume)
        elif isinstance(step, Call):
            step_id = self.add_pending(resume, now + step.timeout_heartbeats * heartbeat_s)
            if step.address:
                self._outbox.send(step.address, Query(step_id, QUESTIONS.encode(step.request)))
        elif isinstance(step, Wait):
            self.add_pending(resume, now + step.heartbeats * heartbeat_s, step.signal)
        elif isinstance(step, DiskWork):
            self._outbox.emit(UseDisk(self.add_pending(resume), step))
        elif isinstance(step, VmChore):
            self._outbox.emit(DoVmChore(self.add_pending(resume), step))
        else:
            self._outbox.emit(DoChore(self.add_pending(resume), step))
