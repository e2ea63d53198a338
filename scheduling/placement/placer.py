"""The allocator's rounds of placement, for jobs that have inputs.

A round finds the tasks that can start, has the other tasks' inputs staged, and builds a placement
problem, which the driver solves in another process. The allocator's next pass then follows the
solution. The allocator creates no lease while it waits, so no slot is given away out of turn.
"""

import heapq
import itertools
import math
import random
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from rackbank.scheduling import environment
from rackbank.scheduling.allocator.classes import AllocatorClasses
from rackbank.scheduling.allocator.drf import LeaseDemand, fair_counts
from rackbank.scheduling.allocator.lease_tracker import EvictionTracker
from rackbank.scheduling.allocator.pool import NodePool, PoolNode
from rackbank.scheduling.allocator.requests import LeaseRequest
from rackbank.scheduling.events import PlacementSolved, SolvePlacement
from rackbank.scheduling.placement import problem as model
from rackbank.scheduling.placement import solvers
from rackbank.scheduling.placement.problem import PlacementProblem, PlacementSolution, WaitingTasks
from rackbank.scheduling.resources import total_of
from rackbank.scheduling.staging import messages, planner
from rackbank.scheduling.staging.catalog import FileCatalog, JobBacklog

UNFAIR_METHODS = "Q", "QP"
PREEMPTIVE_METHODS = "QP", "QFP"
"""Quincy's methods, by the paper's names: F is for fairness, and P for preemption."""
ROUND_S_PER_INPUT = 20e-6
"""The time between rounds, for each input, since a round looks at all of them."""
INPUTS_PER_ROUND = 20_000
SOLVER_TIMEOUT_S = 10.0
GREEDY_FALLBACK_S = 60.0
"""After the solver fails or times out, the greedy method is used for this long."""
NEGLIGIBLE_READ_S = 0.2
"""The read time assumed for an input that is on no node where its task could ever run."""
PREEMPTION_HEARTBEATS = 0.5
"""Rounds may preempt only this often. They run even with no free room, and aren't urgent."""

_Ready = Mapping[LeaseRequest, list[WaitingTasks]]
"""The tasks of each job that could start now."""
_Requests = Iterable[LeaseRequest]
_Groups = Mapping[tuple[LeaseRequest, ...], list[PoolNode]]
"""Jobs that want the same leases, and the nodes that have room for those."""


@dataclass(eq=False)
class Placer:
    """Runs the rounds, and gives the allocator the node for each task that has an input."""

    clock: environment.SchedulerClock
    outbox: environment.SchedulerOutbox
    member: environment.MemberView
    classes: AllocatorClasses
    rng: random.Random
    pool: NodePool
    choose_cache: planner.CacheChoice

    def __post_init__(self) -> None:
        clock, outbox, rng, pool = self.clock, self.outbox, self.rng, self.pool
        catalog = self.catalog = FileCatalog(clock, outbox, self.member, rng, pool)
        self._planner = planner.StagingPlanner(clock, outbox, rng, pool, catalog, self.choose_cache)
        self._backlogs: dict[LeaseRequest, JobBacklog] = {}
        self._builder = ProblemBuilder(clock, self.classes, pool, catalog, self._backlogs)
        self._ids = itertools.count(rng.getrandbits(46))
        self._solving: tuple[int, PlacementProblem, float] | None = None
        """The id, problem and start time of the solve in progress."""
        self._plans: dict[str, deque[tuple[int, str]]] | None = None
        """The solution for the present pass: by owner, each task's input and node."""
        self._evictions = EvictionTracker(outbox, pool)
        self._round_at = self._next_round_at = clock.now
        self._greedy_until = self._preempt_at = -math.inf
        self._needs_round, self._spare = False, 0

    @property
    def wake_at(self) -> float:
        return self._next_round_at if self._needs_round and not self._solving else math.inf

    @property
    def may_move_tasks(self) -> bool:
        """Whether rounds go on when no request is waiting, to move running tasks to their data."""
        return bool(self._backlogs) and self.member.policy.jobs.placement in PREEMPTIVE_METHODS

    def on_backlog(self, request: LeaseRequest, message: messages.InputBacklog) -> None:
        backlog = self._backlogs.get(request)
        if message.access is not None and backlog is None:
            user, name = request.latest.user, request.resources.service_class
            credentials = messages.Credentials(user, name, message.access)
            backlog = self._backlogs[request] = JobBacklog(self.catalog, credentials)
        if backlog and (message.access is not None or message.serial == backlog.serial + 1):
            backlog.apply(message)

    def lacks_backlog(self, request: LeaseRequest) -> bool:
        backlog = self._backlogs.get(request)
        return request.latest.backlog_serial > (backlog.serial if backlog else 0)

    def forget(self, request: LeaseRequest) -> None:
        if backlog := self._backlogs.pop(request, None):
            backlog.clear()

    def tick(self) -> None:
        self.catalog.tick()
        if self._solving and self.clock.now - self._solving[2] > SOLVER_TIMEOUT_S:
            self.on_solved(PlacementSolved(self._solving[0], "it took too long"))
        self._evictions.resend()

    def prepare(self, waiting: Collection[LeaseRequest]) -> bool:
        """Starts a round if one is due. Returns whether the allocator may make its pass now."""
        if self._plans is not None or not (self._backlogs or self._solving):
            self._needs_round &= bool(self._backlogs)
            return True
        is_early = self.clock.now + environment.TIMER_SLACK_S < self._next_round_at
        self._needs_round = is_early or bool(self._solving)
        if self._needs_round:
            return not (self._solving or any(each.outstanding for each in self._backlogs))
        method = self._method()
        others = (r for r in waiting if not r.latest.backlog_serial and self._has_class(r))
        if problem := self._builder.build(self._ready_tasks(method), others, method):
            if method == "greedy":
                self._apply(solvers.greedy(problem))
            elif method == "random":
                self._apply(solvers.at_random(problem, self.rng))
            else:
                self._solving = next(self._ids), problem, self.clock.now
                self.outbox.emit(SolvePlacement(self._solving[0], problem))
        return not self._solving

    def on_solved(self, solved: PlacementSolved) -> None:
        if self._solving is None or self._solving[0] != solved.id:
            return
        (_, problem, _), self._solving = self._solving, None
        if isinstance(solution := solved.solution, str):
            self._greedy_until = self.clock.now + GREEDY_FALLBACK_S
            self.outbox.log("placing_greedily", why=solution)
            solution = solvers.greedy(problem)
        self._apply(solution)

    def next_for(self, request: LeaseRequest) -> tuple[PoolNode, int] | None:
        """The node and input of a job's next task, from the solution."""
        plan = self._plans.get(request.owner) if self._plans else None
        while plan:
            number, name = plan.popleft()
            node = self.pool.nodes.get(name)
            if node and request.fits_on(node):
                request.ready -= 1
                return node, number
        return None

    def take_spare_slot(self) -> bool:
        """Whether a request without inputs may have a lease in this pass.

        Room that was freed during the solve is left for the next round.
        """
        if self._plans is None:
            return True
        self._spare -= 1
        self._needs_round |= self._spare < 0
        return self._spare >= 0

    def end_pass(self) -> None:
        self._plans = None

    def _has_class(self, request: LeaseRequest) -> bool:
        return request.resources.service_class in self.classes.tree.leaves

    def _method(self) -> str:
        clock, method = self.clock, self.member.policy.jobs.placement
        if method in ("greedy", "random"):
            return method
        if clock.now < self._greedy_until:
            return "greedy"
        if method in PREEMPTIVE_METHODS and clock.now < self._preempt_at:
            return method.removesuffix("P")
        self._preempt_at = clock.after(PREEMPTION_HEARTBEATS) - environment.TIMER_SLACK_S
        return method

    def _ready_tasks(self, method: str) -> _Ready:
        """Returns the tasks that can start, and has the other tasks' inputs staged."""
        clock = self.clock
        elapsed_s, self._round_at = clock.now - self._round_at, clock.now
        inputs = sum(len(backlog.by_input) for backlog in self._backlogs.values())
        self._next_round_at = clock.now + ROUND_S_PER_INPUT * min(inputs, INPUTS_PER_ROUND)
        limit = INPUTS_PER_ROUND // len(self._backlogs) if inputs > INPUTS_PER_ROUND else inputs
        ready, shortages = {}, []
        may_preempt = self.member.policy.jobs.placement in PREEMPTIVE_METHODS
        for request, backlog in self._backlogs.items():
            has_no_lease = request.outstanding and not request.leases
            is_waiting = backlog.is_waiting_for_locality or (may_preempt and has_no_lease)
            change_s = elapsed_s if is_waiting else -elapsed_s
            backlog.waited_s = max(0.0, backlog.waited_s + change_s)
            if self._has_class(request) and not request.denial:
                ready[request], shortage = self._classify_inputs(request, max(limit, 1), method)
                shortages.append(shortage)
            backlog.is_waiting_for_locality = False
        self._planner.plan(shortages)
        return ready

    def _classify_inputs(
        self, request: LeaseRequest, limit: int, method: str
    ) -> tuple[list[WaitingTasks], planner.InputShortage]:
        """Sorts up to `limit` of a job's inputs into those that are ready and those to stage."""
        now, backlog = self.clock.now, self._backlogs[request]
        leased = Counter(entry.lease.input for entry in request.leases.values())
        ready, missing, hot, spreading, staging = [], [], [], [], 0
        resources, nodes = request.resources, self.pool.nodes
        names = {n.name for n in self.pool.named_nodes(resources)} if resources.strict else nodes
        may_run_on = cache(lambda name: name in names and request.slots_if_empty(nodes[name]) > 0)
        negligible = int(NEGLIGIBLE_READ_S * self.member.policy.jobs.core_rate / 8)
        for number, demand in itertools.islice(backlog.by_input.items(), limit + len(leased)):
            if (waiting := demand.count - leased.get(number, 0)) <= 0:
                continue
            file, length = demand.file, demand.file.input.length
            places, is_backing_off = self.catalog.nodes_with(file), now < file.backoff_until
            if places or is_backing_off or file.input.homes:
                # A task that can never run beside its input prefers a near node, but won't wait.
                length = length if any(map(may_run_on, places)) else min(length, negligible)
                ready.append(WaitingTasks(number, waiting, length, places))
                is_hot = waiting > planner.HOT_TASKS_PER_COPY * (len(places) + len(file.incoming))
                # Each copy is the source of at most one new copy at a time.
                can_spread = len(file.incoming) < len(places) and not is_backing_off
                if is_hot and can_spread and method != "random":
                    hot.append(file)
                if file.incoming:
                    spreading.append(file)
            else:
                staging += 1
                missing += [] if file.incoming else [file]
        request.ready, request.staging = sum(tasks.number for tasks in ready), staging
        is_blocked = bool(staging and request.latest.more and not ready)
        flags = is_blocked and self._could_start(request), backlog.is_waiting_for_locality
        return ready, planner.InputShortage(request, backlog, missing, hot, spreading, *flags)

    def _could_start(self, request: LeaseRequest) -> bool:
        """Whether one of a job's tasks has room, or others would soon have to make room."""
        pool, name, size = self.pool, request.resources.service_class, request.resources.size
        share = pool.used_by_class[name].dominant_share(pool.total)
        is_below_share = share < self.classes.tree.relative_share[name]
        return is_below_share or not request.leases or pool.has_room_for(size)

    def _apply(self, solution: PlacementSolution) -> None:
        self._plans, admitted = {}, self._builder.admitted
        for owner, number, node in solution.placed:
            self._plans.setdefault(owner, deque()).append((number, node))
        self._spare = sum(admitted.values()) - len(solution.placed)
        is_room_left = len(solution.placed) < sum(admitted.get(r, 0) for r in self._backlogs)
        preempted = set(solution.preempted)
        for request, backlog in self._backlogs.items():
            placed = len(self._plans.get(request.owner, ()))
            backlog.is_waiting_for_locality = is_room_left and placed < admitted.get(request, 0)
            for entry in request.leases.values() if preempted else ():
                if entry.lease.id in preempted:
                    backlog.waited_s = 0.0
                    self._evictions.evict(entry)


@dataclass(eq=False)
class ProblemBuilder:
    """Builds a `PlacementProblem` from the allocator's state and the jobs' backlogs of inputs.

    The builder works out how many leases DRF would give each job now, so that placement chooses
    only among tasks and nodes, and can't change the classes' shares.
    """

    clock: environment.SchedulerClock
    classes: AllocatorClasses
    pool: NodePool
    catalog: FileCatalog
    backlogs: Mapping[LeaseRequest, JobBacklog]
    admitted: dict[LeaseRequest, int] = field(default_factory=dict)
    """The leases that DRF allowed each request, in the last problem built."""

    def build(self, ready: _Ready, others: _Requests, method: str) -> PlacementProblem | None:
        """`others` are the waiting requests without inputs. Returns None if nothing can change."""
        pool, rules = self.pool, self.classes.tree.jobs
        alike: dict[object, list[LeaseRequest]] = {}
        for each in sorted(ready, key=lambda each: (each.created_at, each.owner)):
            if each.outstanding or (method in PREEMPTIVE_METHODS and each.leases):
                uid = any(spec.only_uid for spec in pool.open_specs) and each.latest.user.uid
                kind = each.resources, each.avoided, tuple(each.reserved), uid
                alike.setdefault(kind, []).append(each)
        nodes_for = {tuple(jobs): jobs[0].nodes_with_room() for jobs in alike.values()}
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
            name: model.PlacementNode(n.location, n.free, n.heartbeat.price if priced else 0.0)
            for name, n in pool.nodes.items()
        }
        costs = model.CostModel(rules.rack_rate / 8, rules.core_rate / 8, rules.locality_wait)
        return PlacementProblem(nodes, groups, costs)

    def _admit(self, groups: _Groups, others: _Requests, method: str) -> dict[LeaseRequest, int]:
        """How many leases each request would get, if the free room were handed out now."""
        pool, counts = self.pool, dict[LeaseRequest, int]()
        for requests, nodes in groups.items():
            slots = sum(requests[0].resources.size.count_in(node.free) for node in nodes)
            counts |= {each: min(each.outstanding, slots) for each in requests}
        if not (any(counts.values()) or method in PREEMPTIVE_METHODS):
            return counts  # There will be no problem to solve.
        for each in (r for r in others if r.outstanding and not r.resources.together):
            if nodes := each.nodes_with_room():
                slots = sum(each.resources.size.count_in(node.free) for node in nodes)
                counts[each] = min(each.outstanding, slots)
        free = total_of(node.free for node in pool.nodes.values() if node.accepts_leases)
        demands = {r.queue_entry: LeaseDemand(r.resources.size, n) for r, n in counts.items() if n}
        admitted, _ = fair_counts(self.classes.tree, pool.total, free, demands, pool)
        return {each: admitted.get(each.owner, 0) for each in counts}

    def _group(
        self, requests: Sequence[LeaseRequest], nodes: list[PoolNode], ready: _Ready, method: str
    ) -> model.JobGroup | None:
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
            jobs.append(model.PlacementJob(each.owner, limit, waited_s, waiting, tasks))
        return model.JobGroup(requests[0].resources.size, admitted, [n.name for n in nodes], jobs)

    def _running(self, request: LeaseRequest) -> list[model.RunningTask]:
        """A job's tasks that may be preempted, the youngest first."""
        running, inputs = [], self.backlogs[request].by_input
        for entry in sorted(request.leases.values(), key=lambda entry: -entry.since):
            lease, ran_s = entry.lease, self.clock.now - entry.since
            if lease.input in inputs and request.may_use(self.pool.nodes[lease.node]):
                file = inputs[lease.input].file
                length, places = file.input.length, self.catalog.nodes_with(file)
                running.append(model.RunningTask(lease.id, lease.node, length, places, ran_s))
        return running

    def _shares_held(self, request: LeaseRequest) -> tuple[float, float]:
        """The dominant shares of a request's class, relative to its `share`, and of the request."""
        pool, name = self.pool, request.resources.service_class
        of_class = pool.used_by_class[name].dominant_share(pool.total)
        own = pool.used_by_owner[request.owner].dominant_share(pool.total)
        return of_class / self.classes.tree.relative_share[name], own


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
