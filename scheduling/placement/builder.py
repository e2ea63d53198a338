"""Builds a `PlacementProblem` from the allocator's state and the jobs' backlogs of inputs.

The builder works out how many leases DRF would give each job now, so that placement chooses only
among tasks and nodes, and can't change the classes' shares.
"""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rackbank.scheduling.allocator import node_selection
from rackbank.scheduling.allocator.drf import LeaseDemand, fair_counts
from rackbank.scheduling.allocator.pool import NodePool, PoolNode
from rackbank.scheduling.allocator.requests import LeaseRequest
from rackbank.scheduling.environment import MemberView, SchedulerClock
from rackbank.scheduling.placement import problem
from rackbank.scheduling.placement.problem import WaitingTasks
from rackbank.scheduling.resources import total_of
from rackbank.scheduling.staging import messages
from rackbank.scheduling.staging.catalog import CatalogEntry, FileCatalog

UNFAIR_METHODS = "Q", "QP"
PREEMPTIVE_METHODS = "QP", "QFP"
"""Quincy's methods, by the paper's names: F is for fairness, and P for preemption."""


@dataclass(slots=True)
class InputDemand:
    """One input of a job, and how many of the job's unfinished tasks read it."""

    file: CatalogEntry
    count: int = 0


class JobBacklog:
    """The root's copy of one job's unfinished inputs, kept current by `InputBacklog` messages."""

    def __init__(self, catalog: FileCatalog, credentials: messages.Credentials) -> None:
        self._catalog, self.credentials = catalog, credentials
        self.serial = 0
        self.by_input: dict[int, InputDemand] = {}
        self.waited_s = 0.0
        """Rises while the job passes up free slots to wait for nearer ones, and else falls."""
        self.is_waiting_for_locality = False
        self.staged_at = 0.0

    def apply(self, backlog: messages.InputBacklog) -> None:
        """A message that has `access` is a whole backlog. Any other lists only changes."""
        self.serial, counts, inputs = backlog.serial, dict(backlog.counts), dict(backlog.inputs)
        if backlog.access is not None:
            counts = dict.fromkeys(self.by_input, 0) | counts
        for number, count in counts.items():
            if number not in self.by_input and number in inputs:
                file = self._catalog.acquire(inputs[number], self.credentials)
                self.by_input[number] = InputDemand(file)
            if number in self.by_input:
                self._set(number, count)

    def clear(self) -> None:
        for number in list(self.by_input):
            self._set(number, 0)

    def _set(self, number: int, count: int) -> None:
        demand = self.by_input[number]
        demand.file.popularity += count - demand.count
        demand.count = count
        if not count:
            del self.by_input[number]
            self._catalog.release(demand.file)


Ready = Mapping[LeaseRequest, list[WaitingTasks]]
"""The tasks of each job that could start now."""
_Groups = Mapping[tuple[LeaseRequest, ...], list[PoolNode]]
"""Jobs that want the same leases, and the nodes that have room for those."""


@dataclass(eq=False)
class ProblemBuilder:
    """Groups the jobs that have inputs, and sets how many tasks each may place."""

    clock: SchedulerClock
    member: MemberView
    pool: NodePool
    catalog: FileCatalog
    backlogs: Mapping[LeaseRequest, JobBacklog]
    admitted: dict[LeaseRequest, int] = field(default_factory=dict)
    """The leases that DRF allowed each request, in the last problem built."""

    def build(
        self, ready: Ready, others: Iterable[LeaseRequest], method: str
    ) -> problem.PlacementProblem | None:
        """`others` are the waiting requests without inputs. Returns None if nothing can change."""
        pool, rules = self.pool, self.member.policy.jobs
        alike: dict[object, list[LeaseRequest]] = {}
        for each in sorted(ready, key=lambda each: (each.created_at, each.owner)):
            if each.outstanding or (method in PREEMPTIVE_METHODS and each.leases):
                uid = any(spec.only_uid for spec in pool.open_specs) and each.latest.user.uid
                kind = each.resources, each.latest.avoid, tuple(each.reserved), uid
                alike.setdefault(kind, []).append(each)
        nodes_for = {tuple(requests): self._with_room(requests[0]) for requests in alike.values()}
        self.admitted = self._admit(nodes_for, others, method)
        groups = [
            group
            for requests in sorted(nodes_for, key=lambda each: self._shares_held(each[0]))
            if (group := self._group(requests, nodes_for[requests], ready, method))
        ]
        if not groups:
            return None
        priced = rules.prices
        nodes = {
            name: problem.PlacementNode(n.location, n.free, n.heartbeat.price if priced else 0.0)
            for name, n in pool.nodes.items()
        }
        costs = problem.CostModel(rules.rack_rate / 8, rules.core_rate / 8, rules.locality_wait)
        return problem.PlacementProblem(nodes, groups, costs)

    def _with_room(self, request: LeaseRequest) -> list[PoolNode]:
        pool, resources = self.pool, request.resources
        if resources.strict:
            return list(filter(request.fits_on, node_selection.named_nodes(pool, resources)))
        nodes = *request.reserved, *pool.with_room(resources.size, resources.labels)
        return list(filter(request.fits_on, nodes))

    def _admit(
        self, groups: _Groups, others: Iterable[LeaseRequest], method: str
    ) -> dict[LeaseRequest, int]:
        """How many leases each request would get, if the free room were handed out now."""
        pool, counts = self.pool, dict[LeaseRequest, int]()
        for requests, nodes in groups.items():
            slots = sum(requests[0].resources.size.count_in(node.free) for node in nodes)
            counts |= {each: min(each.outstanding, slots) for each in requests}
        if not (any(counts.values()) or method in PREEMPTIVE_METHODS):
            return counts  # There will be no problem to solve.
        for each in (r for r in others if r.outstanding and not r.resources.together):
            if nodes := self._with_room(each):
                slots = sum(each.resources.size.count_in(node.free) for node in nodes)
                counts[each] = min(each.outstanding, slots)
        free = total_of(node.free for node in pool.nodes.values() if node.accepts_leases)
        demands = {r.queue_entry: LeaseDemand(r.resources.size, n) for r, n in counts.items() if n}
        admitted, _ = fair_counts(self.member.policy, pool.total, free, demands, pool)
        return {each: admitted.get(each.owner, 0) for each in counts}

    def _group(
        self, requests: Sequence[LeaseRequest], nodes: list[PoolNode], ready: Ready, method: str
    ) -> problem.JobGroup | None:
        admitted = sum(self.admitted[each] for each in requests)
        # While evictions are pending, another round would preempt again for the same tasks.
        evictions = (entry.is_evicted for each in requests for entry in each.leases.values())
        may_preempt = method in PREEMPTIVE_METHODS and not any(evictions)
        if not (admitted or may_preempt):
            return None
        running = [self._running(each) if may_preempt else [] for each in requests]
        is_any_remote = any(task.node not in task.places for tasks in running for task in tasks)
        if not (is_any_remote or any(each.outstanding for each in requests)):
            return None
        held = [len(tasks) for tasks in running]
        limits = [count + each.outstanding for each, count in zip(requests, held, strict=True)]
        if method not in UNFAIR_METHODS and may_preempt:
            limits = _equal_shares(admitted + sum(held), limits, held)
        elif method not in UNFAIR_METHODS:
            limits = [self.admitted[each] for each in requests]
        jobs = []
        for each, limit, tasks in zip(requests, limits, running, strict=True):
            waited_s, waiting = self.backlogs[each].waited_s, ready[each] if limit else []
            jobs.append(problem.PlacementJob(each.owner, limit, waited_s, waiting, tasks))
        return problem.JobGroup(requests[0].resources.size, admitted, [n.name for n in nodes], jobs)

    def _running(self, request: LeaseRequest) -> list[problem.RunningTask]:
        """A job's tasks that may be preempted, the youngest first."""
        running, inputs = [], self.backlogs[request].by_input
        for entry in sorted(request.leases.values(), key=lambda entry: -entry.since):
            lease, ran_s = entry.lease, self.clock.now - entry.since
            if lease.input in inputs and request.may_use(self.pool.nodes[lease.node]):
                file = inputs[lease.input].file
                length, places = file.input.length, self.catalog.nodes_with(file)
                running.append(problem.RunningTask(lease.id, lease.node, length, places, ran_s))
        return running

    def _shares_held(self, request: LeaseRequest) -> tuple[float, float]:
        """The dominant shares of a request's class, relative to its `share`, and of the request."""
        pool, name = self.pool, request.resources.service_class
        of_class = pool.used_by_class[name].dominant_share(pool.total)
        own = pool.used_by_owner[request.owner].dominant_share(pool.total)
        return of_class / self.member.policy.relative_share[name], own


def _equal_shares(slots: int, wanted: Sequence[int], held: Sequence[int]) -> list[int]:
    """Divides slots among jobs, max-min fairly. An odd slot stays with the job that holds more."""
    shares = [0] * len(wanted)
    queue = [(0, -held[job], job) for job, count in enumerate(wanted) if count]
    heapq.heapify(queue)
    for _ in range(min(slots, sum(wanted))):
        _, rank, job = heapq.heappop(queue)
        shares[job] += 1
        if shares[job] < wanted[job]:
            heapq.heappush(queue, (shares[job], rank, job))
    return shares
