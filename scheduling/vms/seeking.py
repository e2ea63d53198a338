"""Gets a VM its lease, by the same admission and fairness as any other."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from rackbank.common.rpc import Coroutine, Signal
from rackbank.scheduling.asking import ask_root, new_id
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.errands import Wait
from rackbank.scheduling.resources import Size, bytes_in_words
from rackbank.scheduling.wire import jobs, leases
from rackbank.scheduling.wire.vms import Design, Order
from rackbank.topology.text.inputs import BadInput, Failure

MONITOR_BYTES, BYTES_PER_CORE = 252 << 20, 4 << 20
"""Beside the guest's memory, and a 256th of that for its page tables."""
UNUSED_S = 30.0
"""A lease that no instance has moved into expires after this long."""
_REASON_BEATS = 1.5
"""The root has said by then why a request waits."""


class Seeker:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        owner: str,
        is_wanted: Callable[[], bool],
    ) -> None:
        self._clock, self._outbox = clock, outbox
        self.owner, self.is_wanted = owner, is_wanted
        self.verdict, self.decided = leases.Verdict(owner), Signal()

    def on_verdict(self, verdict: leases.Verdict) -> None:
        if not self.verdict.leases:
            self.verdict = verdict
            if verdict.leases or verdict.has_no_node:
                self.decided.fire()

    def lease(
        self, user: leases.User, need: leases.Need, avoid: tuple[str, ...], wait_s: float
    ) -> Coroutine[leases.Lease]:
        clock, began_at = self._clock, self._clock.now
        ask = leases.Ask(self.owner, 1, user, need, 1, UNUSED_S, avoid=avoid, is_vm=True)
        while not self.verdict.leases:
            reason = self.verdict.reason or "the root offers it no node"
            if not self.is_wanted():
                raise Failure("it ended meanwhile")
            if self.verdict.has_no_node:
                raise Failure(reason)
            if (waited_s := clock.now - began_at) > max(wait_s, _REASON_BEATS * clock.heartbeat_s):
                raise Failure(
                    f"it got no lease in {waited_s:.0f} s: {reason}; ask for less, or use --wait"
                )
            self._outbox.send_to_root(replace(ask, age_s=waited_s, repeat=waited_s > 0))
            yield Wait(0.5, self.decided)
        return self.verdict.leases[0]


class Seekers:
    def __init__(self, clock: SchedulerClock, outbox: SchedulerOutbox, rng: random.Random) -> None:
        self._clock, self._outbox, self._rng = clock, outbox, rng
        self.by_owner: dict[str, Seeker] = {}

    @contextmanager
    def seeker(self, is_wanted: Callable[[], bool]) -> Iterator[Seeker]:
        """At the end its lease is given back, unless an instance has moved in."""
        owner = f"vm-{new_id(self._rng, 16)}"
        seeker = self.by_owner[owner] = Seeker(self._clock, self._outbox, owner, is_wanted)
        try:
            yield seeker
        finally:
            del self.by_owner[owner]
            self._outbox.send_to_root(leases.Withdraw(owner, 1))


def admitted_need(
    clock: SchedulerClock, member: MemberView, user: leases.User, design: Design, order: Order
) -> Coroutine[leases.Need]:
    memory = design.memory * 257 // 256 + MONITOR_BYTES + BYTES_PER_CORE * design.cores
    size = Size(design.millicores, memory >> 20 << 20)
    need = leases.Need(design.service_class, size, order.places, order.strict, design.labels)
    admit = jobs.Admit(user, need, 1, usual_millicores=1000 * design.cores)
    try:
        return (yield from ask_root(clock, member, admit, jobs.Admitted)).need
    except BadInput as error:
        if bytes_in_words(size.memory) not in str(error):
            raise
        extra = bytes_in_words(size.memory - design.memory)
        raise BadInput(f"with {extra} of memory for its monitor, {error}") from None
