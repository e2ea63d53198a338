"""Takes leases from classes above their fair share, for a class that has `preempt_after`.

Three things keep two classes from taking from each other in a loop: a class must have been short
for all of that time, no victim is brought below its own share, and a class that has lost a lease
takes none for a while.
"""

import math
from collections.abc import Mapping

from rackbank.scheduling.allocator import placing
from rackbank.scheduling.allocator.evictions import Evictions
from rackbank.scheduling.allocator.pool import Node, Part, Pool
from rackbank.scheduling.allocator.requests import Request
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.resources import NOTHING, Size

COOLING_BEATS = 60
CLEARING_BEATS = 5
"""Beyond the grace period, for as long as the nodes are held."""


class Preempter:
    def __init__(
        self, clock: SchedulerClock, outbox: SchedulerOutbox, member: MemberView, pool: Pool
    ) -> None:
        self._clock, self._member, self._pool = clock, member, pool
        self._lost_at: dict[str, float] = {}
        self._evictions = Evictions(outbox, pool)

    def serve(self, short: Mapping[Request, int], due: Mapping[str, Size]) -> None:
        """`short` says how many leases each request lacks."""
        pool = self._pool
        self._evictions.repeat()
        patient = [request for request in short if self._has_waited(request)]
        if not patient:
            return
        kept = dict(pool.used)
        for part in self._evictions.pending:
            kept[part.lease.service_class] = kept[part.lease.service_class].minus(part.lease.size)
        for request in (each for each in short if each.is_preempting):
            self._promise(kept, request, short[request])
        for request in patient:
            need = request.ask.need
            lack = due[need.service_class].minus(kept.get(need.service_class, NOTHING))
            count = min(short[request], math.ceil(lack.millicores / need.size.millicores))
            if count <= 0:
                continue  # Its own class holds its share, and gives that back only between tasks.
            count = request.outstanding if need.together else count
            after = dict(kept)
            gains, victims = self._choose(request, count, due, after)
            if victims and (sum(gains.values()) >= count or not need.together):
                kept = after
                self._promise(kept, request, sum(gains.values()))
                self._evict(victims)
                seconds = self._member.policy.jobs.grace + CLEARING_BEATS * self._clock.heartbeat_s
                request.reserve(list(gains), self._clock.now + seconds)
                request.is_preempting = True

    def _has_waited(self, request: Request) -> bool:
        clock, name = self._clock, request.ask.need.service_class
        patience_s = self._member.policy.preempt_after(name)
        return (
            patience_s is not None
            and not (request.is_preempting or request.ask.is_framework)
            and clock.now - request.short_since >= patience_s
            and clock.now - self._lost_at.get(name, -math.inf) > COOLING_BEATS * clock.heartbeat_s
        )

    @staticmethod
    def _promise(kept: dict[str, Size], request: Request, count: int) -> None:
        need = request.ask.need
        kept[need.service_class] = kept.get(need.service_class, NOTHING).plus(
            need.size.times(count)
        )

    def _choose(
        self, request: Request, count: int, due: Mapping[str, Size], kept: dict[str, Size]
    ) -> tuple[dict[Node, int], list[Part]]:
        """The youngest leases go first, as they have the least work to lose."""
        need, total = request.ask.need, self._pool.total

        def can_spare(part: Part) -> bool:
            name = part.lease.service_class
            left = kept[name].minus(part.lease.size).share_of(total)
            return name != need.service_class and left >= due.get(name, NOTHING).share_of(total)

        nodes = [n for n in placing.allowed_nodes(self._pool, need) if request.may_use(n)]
        nodes.sort(key=lambda n: -max((part.since for part in n.parts.values()), default=math.inf))
        gains: dict[Node, int] = {}
        victims: list[Part] = []
        for node in nodes:
            if count <= 0:
                break
            free, slots = node.free, need.size.times_in(node.free)
            tried: list[Part] = []
            for part in sorted(node.parts.values(), key=lambda part: -part.since):
                if (
                    slots < count
                    and part.state == "held"
                    and not (part.is_evicted or part.lease.is_vm)
                    and can_spare(part)
                ):
                    name, size = part.lease.service_class, part.lease.size
                    free, kept[name] = free.plus(size), kept[name].minus(size)
                    tried.append(part)
                    if need.size.times_in(free) > slots:
                        slots, victims, tried = need.size.times_in(free), victims + tried, []
            for part in tried:  # These would have made no more room.
                kept[part.lease.service_class] = kept[part.lease.service_class].plus(
                    part.lease.size
                )
            if slots:
                gains[node], count = slots, count - slots
        return gains, victims

    def _evict(self, victims: list[Part]) -> None:
        for part in victims:
            self._lost_at[part.lease.service_class] = self._clock.now
            self._evictions.evict(part)
