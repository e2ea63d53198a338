"""Turns the allocator's state into a puzzle: what DRF admits, and each job's part of that."""

import heapq
from collections.abc import Iterable, Mapping, Sequence

from rackbank.scheduling.allocator import placing
from rackbank.scheduling.allocator.fair.fairness import Demand, fair_counts
from rackbank.scheduling.allocator.pool import Node, Part, Pool
from rackbank.scheduling.allocator.requests import Request
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
)
from rackbank.scheduling.placement.puzzle import Group, Job, Puzzle, Running, Site, Tasks, Terms
from rackbank.scheduling.placement.wants import Wants
from rackbank.scheduling.resources import NOTHING
from rackbank.scheduling.staging.catalogue import Catalogue

UNFAIR = "Q", "QP"
PREEMPTIVE = "QP", "QFP"


class Poser:
    def __init__(
        self,
        clock: SchedulerClock,
        member: MemberView,
        pool: Pool,
        catalogue: Catalogue,
        wants: Mapping[Request, Wants],
    ) -> None:
        self._clock, self._member, self._pool, self._catalogue = clock, member, pool, catalogue
        self._wants = wants
        self.admitted: dict[Request, int] = {}
        """In the last puzzle."""

    def pose(
        self, ready: Mapping[Request, list[Tasks]], others: Iterable[Request], method: str
    ) -> Puzzle | None:
        pool, rules = self._pool, self._member.policy.jobs
        alike: dict[object, list[Request]] = {}
        for each in sorted(ready, key=lambda each: (each.born_at, each.owner)):
            ask = each.ask
            if each.outstanding or (method in PREEMPTIVE and pool.count_of(each.owner)):
                only_uid = any(supply.only_uid for supply in pool.supplies) and ask.user.uid
                kind = ask.need, ask.avoid, tuple(each.reserved), only_uid
                alike.setdefault(kind, []).append(each)
        roomy = {tuple(requests): self._with_room(requests[0]) for requests in alike.values()}
        self.admitted = self._admit(roomy, others, method)
        groups = [
            group
            for requests in sorted(roomy, key=lambda each: self._neediness(each[0]))
            if (group := self._group(requests, roomy[requests], ready, method))
        ]
        if not groups:
            return None
        sites = {
            name: Site(node.location, node.free, node.stock.price if rules.prices else 0.0)
            for name, node in pool.nodes.items()
        }
        terms = Terms(rules.rack_rate / 8, rules.core_rate / 8, rules.locality_wait)
        return Puzzle(sites, groups, terms)

    def _with_room(self, request: Request) -> list[Node]:
        pool, need = self._pool, request.ask.need
        free = pool.with_room(need.size, need.labels)
        nodes = placing.named_nodes(pool, need) if need.strict else (*request.reserved, *free)
        return [node for node in nodes if need.size.fits(node.free) and request.may_use(node)]

    def _admit(
        self,
        roomy: Mapping[tuple[Request, ...], list[Node]],
        others: Iterable[Request],
        method: str,
    ) -> dict[Request, int]:
        """What each would get, were the free room handed out now in DRF order."""
        pool, counts = self._pool, dict[Request, int]()
        for requests, nodes in roomy.items():
            slots = sum(requests[0].ask.need.size.times_in(node.free) for node in nodes)
            counts |= {each: min(each.outstanding, slots) for each in requests}
        if not (any(counts.values()) or method in PREEMPTIVE):  # Then nothing will be posed.
            return counts
        for each in others:
            if each.outstanding and not each.ask.need.together and (nodes := self._with_room(each)):
                slots = sum(each.ask.need.size.times_in(node.free) for node in nodes)
                counts[each] = min(each.outstanding, slots)
        free = NOTHING
        for node in (each for each in pool.nodes.values() if each.takes_bookings):
            free = free.plus(node.free)
        demands = {each.bid: Demand(each.ask.need.size, n) for each, n in counts.items() if n}
        policy, held = self._member.policy, (pool.used, pool.owned_size)
        admitted, _ = fair_counts(policy, pool.total, free, demands, held)
        return {each: admitted.get(each.owner, 0) for each in counts}

    def _group(
        self,
        requests: Sequence[Request],
        nodes: list[Node],
        ready: Mapping[Request, list[Tasks]],
        method: str,
    ) -> Group | None:
        admitted = sum(self.admitted[each] for each in requests)
        may_preempt = method in PREEMPTIVE
        held = [self._parts(each) for each in requests] if may_preempt else []
        # Until those that were preempted have gone, it would preempt others for the same tasks.
        may_preempt &= not any(part.is_evicted for parts in held for part in parts)
        if not (admitted or may_preempt):
            return None
        running = [self._running(each) if may_preempt else [] for each in requests]
        is_any_remote = any(each.node not in each.places for stay in running for each in stay)
        if not (is_any_remote or any(each.outstanding for each in requests)):
            return None
        most = [len(r) + each.outstanding for each, r in zip(requests, running, strict=True)]
        if method not in UNFAIR and may_preempt:
            most = _equal_parts(admitted + sum(map(len, running)), most, [*map(len, running)])
        elif method not in UNFAIR:
            most = [self.admitted[each] for each in requests]
        jobs = [
            Job(each.owner, count, self._wants[each].waited_s, ready[each] if count else [], stay)
            for each, count, stay in zip(requests, most, running, strict=True)
        ]
        return Group(requests[0].ask.need.size, admitted, [node.name for node in nodes], jobs)

    def _parts(self, request: Request) -> list[Part]:
        return list(self._pool.owned.get(request.owner, {}).values())

    def _running(self, request: Request) -> list[Running]:
        """The youngest first."""
        running, wants = [], self._wants[request].by_input
        for part in sorted(self._parts(request), key=lambda part: -part.since):
            lease, ran_s = part.lease, self._clock.now - part.since
            if lease.input in wants and request.may_use(self._pool.nodes[lease.node]):
                file = wants[lease.input].file
                places = self._catalogue.places_of(file)
                running.append(Running(lease.id, lease.node, file.input.length, places, ran_s))
        return running

    def _neediness(self, request: Request) -> tuple[float, float]:
        pool, name = self._pool, request.ask.need.service_class
        own = pool.owned_size.get(request.owner, NOTHING).share_of(pool.total)
        part = self._member.policy.part[name]
        return pool.used.get(name, NOTHING).share_of(pool.total) / part, own


def _equal_parts(slots: int, wanted: Sequence[int], held: Sequence[int]) -> list[int]:
    """N/J each, and what one can't use is shared by the rest. An odd slot stays where it is."""
    parts = [0] * len(wanted)
    queue = [(0, -held[job], job) for job, count in enumerate(wanted) if count]
    heapq.heapify(queue)
    for _ in range(min(slots, sum(wanted))):
        _, rank, job = heapq.heappop(queue)
        parts[job] += 1
        if parts[job] < wanted[job]:
            heapq.heappush(queue, (parts[job], rank, job))
    return parts
