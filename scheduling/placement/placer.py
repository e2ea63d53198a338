"""The allocator's rounds of placement, for jobs that have inputs.

A round looks at what can start, has the rest staged, and poses a puzzle. The driver solves that
elsewhere, and until it has, the allocator books nothing, so that no slot goes out of its turn.
"""

import functools
import itertools
import math
import random
from collections import Counter, deque
from collections.abc import Collection, Mapping

from rackbank.scheduling.allocator import node_selection
from rackbank.scheduling.allocator.lease_tracker import EvictionTracker
from rackbank.scheduling.allocator.pool import NodePool, PoolNode
from rackbank.scheduling.allocator.requests import LeaseRequest
from rackbank.scheduling.environment import (
    TIMER_SLACK_S,
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.events import PlacementSolved, SolvePlacement
from rackbank.scheduling.placement import solvers
from rackbank.scheduling.placement.builder import PREEMPTIVE_METHODS, JobBacklog, ProblemBuilder
from rackbank.scheduling.placement.problem import PlacementProblem, PlacementSolution, WaitingTasks
from rackbank.scheduling.resources import NO_RESOURCES
from rackbank.scheduling.staging import messages
from rackbank.scheduling.staging.catalog import FileCatalog
from rackbank.scheduling.staging.planner import (
    HOT_TASKS_PER_COPY,
    CacheChoice,
    InputShortage,
    StagingPlanner,
)

ROUND_S_PER_INPUT = 20e-6
"""Each round looks at every input, so many of them make rounds rarer."""
INPUTS_PER_ROUND = 20_000
SOLVER_TIMEOUT_S = 10.0
GREEDY_FALLBACK_S = 60.0
"""After the solver failed or took that long, the greedy queues serve for this long."""
NEGLIGIBLE_READ_S = 0.2
PREEMPTION_HEARTBEATS = 0.5
"""With no room, a round can only preempt, and there is no hurry for that."""


class Placer:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rng: random.Random,
        pool: NodePool,
        choose_cache: CacheChoice,
    ) -> None:
        self._clock, self._outbox, self._member, self._rng = clock, outbox, member, rng
        self._pool = pool
        self.catalog = FileCatalog(clock, outbox, member, rng, pool)
        self._planner = StagingPlanner(clock, outbox, rng, pool, self.catalog, choose_cache)
        self._wants: dict[LeaseRequest, JobBacklog] = {}
        self._poser = ProblemBuilder(clock, member, pool, self.catalog, self._wants)
        self._ids = itertools.count(rng.getrandbits(46))
        self._unsolved: tuple[int, PlacementProblem, float] | None = None
        self._plans: dict[str, deque[tuple[int, str]]] | None = None
        self._evictions = EvictionTracker(outbox, pool)
        self._round_at = self._next_round_at = clock.now
        self._solverless_until = self._preempt_at = -math.inf
        self._is_stale = False
        self._spare = 0

    @property
    def wake_at(self) -> float:
        return self._next_round_at if self._is_stale and not self._unsolved else math.inf

    @property
    def may_move_tasks(self) -> bool:
        """Then rounds go on although nothing waits."""
        return bool(self._wants) and self._member.policy.jobs.placement in PREEMPTIVE_METHODS

    def on_backlog(self, request: LeaseRequest, backlog: messages.InputBacklog) -> None:
        ask, wants = request.latest, self._wants.get(request)
        if backlog.access is not None and wants is None:
            reader = messages.Credentials(ask.user, ask.resources.service_class, backlog.access)
            wants = self._wants[request] = JobBacklog(self.catalog, reader)
        if wants and (backlog.access is not None or backlog.serial == wants.serial + 1):
            wants.apply(backlog)

    def lacks_backlog(self, request: LeaseRequest) -> bool:
        wants = self._wants.get(request)
        return request.latest.backlog_serial > (wants.serial if wants else 0)

    def forget(self, request: LeaseRequest) -> None:
        if wants := self._wants.pop(request, None):
            wants.clear()

    def tick(self) -> None:
        self.catalog.tick()
        if self._unsolved and self._clock.now - self._unsolved[2] > SOLVER_TIMEOUT_S:
            self.on_solved(PlacementSolved(self._unsolved[0], "it took too long"))
        self._evictions.resend()

    def prepare(self, waiting: Collection[LeaseRequest]) -> bool:
        """Whether the allocator may make a pass now."""
        if self._plans is not None or not (self._wants or self._unsolved):
            self._is_stale &= bool(self._wants)
            return True
        self._is_stale = (
            bool(self._unsolved) or self._clock.now + TIMER_SLACK_S < self._next_round_at
        )
        if self._is_stale:
            return not (self._unsolved or any(each.outstanding for each in self._wants))
        method = self._method()
        others = (
            each for each in waiting if not each.latest.backlog_serial and self._is_known(each)
        )
        if puzzle := self._poser.build(self._survey(method), others, method):
            if method == "greedy":
                self._adopt(solvers.greedy(puzzle))
            elif method == "random":
                self._adopt(solvers.at_random(puzzle, self._rng))
            else:
                self._unsolved = next(self._ids), puzzle, self._clock.now
                self._outbox.emit(SolvePlacement(self._unsolved[0], puzzle))
        return not self._unsolved

    def on_solved(self, solved: PlacementSolved) -> None:
        if self._unsolved is None or self._unsolved[0] != solved.id:
            return
        (_, puzzle, _), self._unsolved = self._unsolved, None
        if isinstance(solution := solved.solution, str):
            self._solverless_until = self._clock.now + GREEDY_FALLBACK_S
            self._outbox.log("placing_greedily", why=solution)
            solution = solvers.greedy(puzzle)
        self._adopt(solution)

    def next_for(self, request: LeaseRequest) -> tuple[PoolNode, int] | None:
        """A node, and the input of the task that is to run there."""
        plan = self._plans.get(request.owner) if self._plans else None
        while plan:
            number, name = plan.popleft()
            node = self._pool.nodes.get(name)
            if node and request.latest.resources.size.fits(node.free) and request.may_use(node):
                request.ready -= 1
                return node, number
        return None

    def take_spare_slot(self) -> bool:
        """For a request without inputs. Room that came during the solving is for the next round."""
        if self._plans is None:
            return True
        self._spare -= 1
        self._is_stale |= self._spare < 0
        return self._spare >= 0

    def end_pass(self) -> None:
        self._plans = None

    def _is_known(self, request: LeaseRequest) -> bool:
        return request.latest.resources.service_class in self._member.policy.leaves

    def _method(self) -> str:
        clock, method = self._clock, self._member.policy.jobs.placement
        if method in ("greedy", "random"):
            return method
        if clock.now < self._solverless_until:
            return "greedy"
        if method in PREEMPTIVE_METHODS and clock.now < self._preempt_at:
            return method.removesuffix("P")
        self._preempt_at = clock.now + PREEMPTION_HEARTBEATS * clock.heartbeat_s - TIMER_SLACK_S
        return method

    def _survey(self, method: str) -> Mapping[LeaseRequest, list[WaitingTasks]]:
        """The tasks that can start. The inputs of the others are sent for."""
        clock, pool = self._clock, self._pool
        elapsed_s, self._round_at = clock.now - self._round_at, clock.now
        inputs = sum(len(wants.by_input) for wants in self._wants.values())
        self._next_round_at = clock.now + ROUND_S_PER_INPUT * min(inputs, INPUTS_PER_ROUND)
        most = INPUTS_PER_ROUND // len(self._wants) if inputs > INPUTS_PER_ROUND else inputs
        ready, shortages = {}, []
        for request, wants in self._wants.items():
            is_shut_out = request.outstanding and not pool.lease_count(request.owner)
            may_preempt = self._member.policy.jobs.placement in PREEMPTIVE_METHODS
            is_waiting = wants.is_waiting_for_locality or (may_preempt and is_shut_out)
            wants.waited_s = max(0.0, wants.waited_s + (elapsed_s if is_waiting else -elapsed_s))
            if self._is_known(request) and not request.denial:
                ready[request], shortage = self._sort(request, wants, max(most, 1), method)
                shortages.append(shortage)
            wants.is_waiting_for_locality = False
        self._planner.plan(shortages)
        return ready

    def _sort(
        self, request: LeaseRequest, wants: JobBacklog, most: int, method: str
    ) -> tuple[list[WaitingTasks], InputShortage]:
        now, parts = self._clock.now, self._pool.by_owner.get(request.owner, {})
        leased = Counter(part.lease.input for part in parts.values())
        ready, missing, hot, spreading, staging = [], [], [], [], 0
        may_run_on = functools.cache(node_selection.might_run_on(self._pool, request))
        slight = int(NEGLIGIBLE_READ_S * self._member.policy.jobs.core_rate / 8)
        for number, want in itertools.islice(wants.by_input.items(), most + len(leased)):
            if (waiting := want.count - leased.get(number, 0)) <= 0:
                continue
            file, given = want.file, want.file.input
            places, is_resting = self.catalog.nodes_with(file), now < file.backoff_until
            if places or is_resting or given.homes:
                # With no hope of a local start it still likes the nearest, but won't wait for that.
                length = given.length if any(map(may_run_on, places)) else min(given.length, slight)
                ready.append(WaitingTasks(number, waiting, length, places))
                is_hot = waiting > HOT_TASKS_PER_COPY * (len(places) + len(file.incoming))
                # Each copy feeds one more at a time.
                can_spread = len(file.incoming) < len(places) and not is_resting
                if is_hot and can_spread and method != "random":
                    hot.append(file)
                if file.incoming:
                    spreading.append(file)
            else:
                staging += 1
                missing += [] if file.incoming else [file]
        request.ready, request.staging = sum(tasks.number for tasks in ready), staging
        is_starved = bool(
            staging and request.latest.more and not ready and self._could_start(request)
        )
        files = missing, hot, spreading
        return ready, InputShortage(
            request, wants, *files, is_starved, wants.is_waiting_for_locality
        )

    def _could_start(self, request: LeaseRequest) -> bool:
        """Whether there is room for a task of it, or others would soon have to make some."""
        pool, need = self._pool, request.latest.resources
        used = pool.used_by_class.get(need.service_class, NO_RESOURCES).dominant_share(pool.total)
        is_due = used < self._member.policy.relative_share[need.service_class]
        return (
            is_due
            or not pool.lease_count(request.owner)
            or node_selection.fits_anywhere(pool, need.size)
        )

    def _adopt(self, solution: PlacementSolution) -> None:
        self._plans = {}
        for owner, number, node in solution.placed:
            self._plans.setdefault(owner, deque()).append((number, node))
        self._spare = sum(self._poser.admitted.values()) - len(solution.placed)
        is_room_left = len(solution.placed) < sum(
            self._poser.admitted.get(each, 0) for each in self._wants
        )
        preempted = set(solution.preempted)
        for request, wants in self._wants.items():
            placed, admitted = self._plans.get(request.owner, ()), self._poser.admitted
            wants.is_waiting_for_locality = is_room_left and len(placed) < admitted.get(request, 0)
            for part in self._pool.by_owner.get(request.owner, {}).values() if preempted else ():
                if part.lease.id in preempted:
                    wants.waited_s = 0.0
                    self._evictions.evict(part)
