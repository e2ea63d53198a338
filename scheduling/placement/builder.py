"""The root's copy of one job's backlog.

Turns the allocator's state into a puzzle: what DRF admits, and each job's part of that.
"""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from rackbank.scheduling.allocator import node_selection
from rackbank.scheduling.allocator.drf import LeaseDemand, fair_counts
from rackbank.scheduling.allocator.pool import NodePool, PoolLease, PoolNode
from rackbank.scheduling.allocator.requests import LeaseRequest
from rackbank.scheduling.environment import MemberView, SchedulerClock
from rackbank.scheduling.placement.problem import (
    CostModel,
    JobGroup,
    PlacementJob,
    PlacementNode,
    PlacementProblem,
    RunningTask,
    WaitingTasks,
)
from rackbank.scheduling.resources import NO_RESOURCES
from rackbank.scheduling.staging import messages
from rackbank.scheduling.staging.catalog import CatalogEntry, FileCatalog

UNFAIR_METHODS = "Q", "QP"
PREEMPTIVE_METHODS = "QP", "QFP"


@dataclass(slots=True)
class InputDemand:
    file: CatalogEntry
    count: int = 0


class JobBacklog:
    def __init__(self, catalogue: FileCatalog, reader: messages.Credentials) -> None:
        self._catalogue, self.credentials = catalogue, reader
        self.serial = 0
        self.by_input: dict[int, InputDemand] = {}
        self.waited_s = 0.0
        """It rises while the job passes up room in the hope of better, and falls otherwise."""
        self.is_waiting_for_locality = False
        self.staged_at = 0.0

    def apply(self, backlog: messages.InputBacklog) -> None:
        self.serial, counts, inputs = backlog.serial, dict(backlog.counts), dict(backlog.inputs)
        if backlog.access is not None:
            counts = dict.fromkeys(self.by_input, 0) | counts
        for number, count in counts.items():
            if number not in self.by_input and number in inputs:
                file = self._catalogue.acquire(inputs[number], self.credentials)
                self.by_input[number] = InputDemand(file)
            if number in self.by_input:
                self._set(number, count)

    def clear(self) -> None:
        for number in list(self.by_input):
            self._set(number, 0)

    def _set(self, number: int, count: int) -> None:
        want = self.by_input[number]
        want.file.popularity += count - want.count
        want.count = count
        if not count:
            del self.by_input[number]
            self._catalogue.release(want.file)


class ProblemBuilder:
    def __init__(
        self,
        clock: SchedulerClock,
        member: MemberView,
        pool: NodePool,
        catalogue: FileCatalog,
        wants: Mapping[LeaseRequest, JobBacklog],
    ) -> None:
        self._clock, self._member, self._pool, self._catalogue = clock, member, pool, catalogue
        self._wants = wants
        self.admitted: dict[LeaseRequest, int] = {}
        """In the last puzzle."""

    def build(
        self,
        ready: Mapping[LeaseRequest, list[WaitingTasks]],
        others: Iterable[LeaseRequest],
        method: str,
    ) -> PlacementProblem | None:
        pool, rules = self._pool, self._member.policy.jobs
        alike: dict[object, list[LeaseRequest]] = {}
        for each in sorted(ready, key=lambda each: (each.created_at, each.owner)):
            ask = each.latest
            if each.outstanding or (method in PREEMPTIVE_METHODS and pool.lease_count(each.owner)):
                only_uid = any(supply.only_uid for supply in pool.open_specs) and ask.user.uid
                kind = ask.resources, ask.avoid, tuple(each.reserved), only_uid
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
            name: PlacementNode(
                node.location, node.free, node.heartbeat.price if rules.prices else 0.0
            )
            for name, node in pool.nodes.items()
        }
        terms = CostModel(rules.rack_rate / 8, rules.core_rate / 8, rules.locality_wait)
        return PlacementProblem(sites, groups, terms)

    def _with_room(self, request: LeaseRequest) -> list[PoolNode]:
        pool, need = self._pool, request.latest.resources
        free = pool.with_room(need.size, need.labels)
        nodes = (
            node_selection.named_nodes(pool, need) if need.strict else (*request.reserved, *free)
        )
        return [node for node in nodes if need.size.fits(node.free) and request.may_use(node)]

    def _admit(
        self,
        roomy: Mapping[tuple[LeaseRequest, ...], list[PoolNode]],
        others: Iterable[LeaseRequest],
        method: str,
    ) -> dict[LeaseRequest, int]:
        """What each would get, were the free room handed out now in DRF order."""
        pool, counts = self._pool, dict[LeaseRequest, int]()
        for requests, nodes in roomy.items():
            slots = sum(requests[0].latest.resources.size.count_in(node.free) for node in nodes)
            counts |= {each: min(each.outstanding, slots) for each in requests}
        if not (
            any(counts.values()) or method in PREEMPTIVE_METHODS
        ):  # Then nothing will be posed.
            return counts
        for each in others:
            if (
                each.outstanding
                and not each.latest.resources.together
                and (nodes := self._with_room(each))
            ):
                slots = sum(each.latest.resources.size.count_in(node.free) for node in nodes)
                counts[each] = min(each.outstanding, slots)
        free = NO_RESOURCES
        for node in (each for each in pool.nodes.values() if each.accepts_leases):
            free = free.plus(node.free)
        demands = {
            each.queue_entry: LeaseDemand(each.latest.resources.size, n)
            for each, n in counts.items()
            if n
        }
        policy, held = self._member.policy, (pool.used_by_class, pool.used_by_owner)
        admitted, _ = fair_counts(policy, pool.total, free, demands, held)
        return {each: admitted.get(each.owner, 0) for each in counts}

    def _group(
        self,
        requests: Sequence[LeaseRequest],
        nodes: list[PoolNode],
        ready: Mapping[LeaseRequest, list[WaitingTasks]],
        method: str,
    ) -> JobGroup | None:
        admitted = sum(self.admitted[each] for each in requests)
        may_preempt = method in PREEMPTIVE_METHODS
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
        if method not in UNFAIR_METHODS and may_preempt:
            most = _equal_parts(admitted + sum(map(len, running)), most, [*map(len, running)])
        elif method not in UNFAIR_METHODS:
            most = [self.admitted[each] for each in requests]
        jobs = [
            PlacementJob(
                each.owner, count, self._wants[each].waited_s, ready[each] if count else [], stay
            )
            for each, count, stay in zip(requests, most, running, strict=True)
        ]
        return JobGroup(
            requests[0].latest.resources.size, admitted, [node.name for node in nodes], jobs
        )

    def _parts(self, request: LeaseRequest) -> list[PoolLease]:
        return list(self._pool.by_owner.get(request.owner, {}).values())

    def _running(self, request: LeaseRequest) -> list[RunningTask]:
        """The youngest first."""
        running, wants = [], self._wants[request].by_input
        for part in sorted(self._parts(request), key=lambda part: -part.since):
            lease, ran_s = part.lease, self._clock.now - part.since
            if lease.input in wants and request.may_use(self._pool.nodes[lease.node]):
                file = wants[lease.input].file
                places = self._catalogue.nodes_with(file)
                running.append(RunningTask(lease.id, lease.node, file.input.length, places, ran_s))
        return running

    def _neediness(self, request: LeaseRequest) -> tuple[float, float]:
        pool, name = self._pool, request.latest.resources.service_class
        own = pool.used_by_owner.get(request.owner, NO_RESOURCES).dominant_share(pool.total)
        part = self._member.policy.relative_share[name]
        return pool.used_by_class.get(name, NO_RESOURCES).dominant_share(pool.total) / part, own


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
