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

from rackbank.scheduling.allocator import placing
from rackbank.scheduling.allocator.evictions import Evictions
from rackbank.scheduling.allocator.pool import Node, Pool
from rackbank.scheduling.allocator.requests import Request
from rackbank.scheduling.environment import (
    TIMER_SLACK_S,
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.events import Solve, Solved
from rackbank.scheduling.placement import queues
from rackbank.scheduling.placement.posing import PREEMPTIVE, Poser
from rackbank.scheduling.placement.puzzle import Puzzle, Solution, Tasks
from rackbank.scheduling.placement.wants import Wants
from rackbank.scheduling.resources import NOTHING
from rackbank.scheduling.staging.catalogue import Catalogue
from rackbank.scheduling.staging.planning import (
    HOT_TASKS_PER_COPY,
    CacheChoice,
    Planner,
    Shortage,
)
from rackbank.scheduling.wire import data

ROUND_S_PER_INPUT = 20e-6
"""Each round looks at every input, so many of them make rounds rarer."""
INPUTS_PER_ROUND = 20_000
SOLVER_S = 10.0
SOLVERLESS_S = 60.0
"""After the solver failed or took that long, the greedy queues serve for this long."""
SLIGHT_S = 0.2
PREEMPTING_BEATS = 0.5
"""With no room, a round can only preempt, and there is no hurry for that."""


class Placer:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rng: random.Random,
        pool: Pool,
        choose_cache: CacheChoice,
    ) -> None:
        self._clock, self._outbox, self._member, self._rng = clock, outbox, member, rng
        self._pool = pool
        self.catalogue = Catalogue(clock, outbox, member, rng, pool)
        self._planner = Planner(clock, outbox, rng, pool, self.catalogue, choose_cache)
        self._wants: dict[Request, Wants] = {}
        self._poser = Poser(clock, member, pool, self.catalogue, self._wants)
        self._ids = itertools.count(rng.getrandbits(46))
        self._unsolved: tuple[int, Puzzle, float] | None = None
        self._plans: dict[str, deque[tuple[int, str]]] | None = None
        self._evictions = Evictions(outbox, pool)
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
        return bool(self._wants) and self._member.policy.jobs.placement in PREEMPTIVE

    def on_backlog(self, request: Request, backlog: data.Backlog) -> None:
        ask, wants = request.ask, self._wants.get(request)
        if backlog.access is not None and wants is None:
            reader = data.Reader(ask.user, ask.need.service_class, backlog.access)
            wants = self._wants[request] = Wants(self.catalogue, reader)
        if wants and (backlog.access is not None or backlog.serial == wants.serial + 1):
            wants.apply(backlog)

    def lacks_backlog(self, request: Request) -> bool:
        wants = self._wants.get(request)
        return request.ask.backlog > (wants.serial if wants else 0)

    def forget(self, request: Request) -> None:
        if wants := self._wants.pop(request, None):
            wants.clear()

    def tick(self) -> None:
        self.catalogue.tick()
        if self._unsolved and self._clock.now - self._unsolved[2] > SOLVER_S:
            self.on_solved(Solved(self._unsolved[0], "it took too long"))
        self._evictions.repeat()

    def prepare(self, waiting: Collection[Request]) -> bool:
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
        others = (each for each in waiting if not each.ask.backlog and self._is_known(each))
        if puzzle := self._poser.pose(self._survey(method), others, method):
            if method == "greedy":
                self._adopt(queues.greedy(puzzle))
            elif method == "random":
                self._adopt(queues.at_random(puzzle, self._rng))
            else:
                self._unsolved = next(self._ids), puzzle, self._clock.now
                self._outbox.emit(Solve(self._unsolved[0], puzzle))
        return not self._unsolved

    def on_solved(self, solved: Solved) -> None:
        if self._unsolved is None or self._unsolved[0] != solved.id:
            return
        (_, puzzle, _), self._unsolved = self._unsolved, None
        if isinstance(solution := solved.solution, str):
            self._solverless_until = self._clock.now + SOLVERLESS_S
            self._outbox.log("placing_greedily", why=solution)
            solution = queues.greedy(puzzle)
        self._adopt(solution)

    def next_for(self, request: Request) -> tuple[Node, int] | None:
        """A node, and the input of the task that is to run there."""
        plan = self._plans.get(request.owner) if self._plans else None
        while plan:
            number, name = plan.popleft()
            node = self._pool.nodes.get(name)
            if node and request.ask.need.size.fits(node.free) and request.may_use(node):
                request.ready -= 1
                return node, number
        return None

    def spares_one(self) -> bool:
        """For a request without inputs. Room that came during the solving is for the next round."""
        if self._plans is None:
            return True
        self._spare -= 1
        self._is_stale |= self._spare < 0
        return self._spare >= 0

    def end_pass(self) -> None:
        self._plans = None

    def _is_known(self, request: Request) -> bool:
        return request.ask.need.service_class in self._member.policy.leaves

    def _method(self) -> str:
        clock, method = self._clock, self._member.policy.jobs.placement
        if method in ("greedy", "random"):
            return method
        if clock.now < self._solverless_until:
            return "greedy"
        if method in PREEMPTIVE and clock.now < self._preempt_at:
            return method.removesuffix("P")
        self._preempt_at = clock.now + PREEMPTING_BEATS * clock.heartbeat_s - TIMER_SLACK_S
        return method

    def _survey(self, method: str) -> Mapping[Request, list[Tasks]]:
        """The tasks that can start. The inputs of the others are sent for."""
        clock, pool = self._clock, self._pool
        elapsed_s, self._round_at = clock.now - self._round_at, clock.now
        inputs = sum(len(wants.by_input) for wants in self._wants.values())
        self._next_round_at = clock.now + ROUND_S_PER_INPUT * min(inputs, INPUTS_PER_ROUND)
        most = INPUTS_PER_ROUND // len(self._wants) if inputs > INPUTS_PER_ROUND else inputs
        ready, shortages = {}, []
        for request, wants in self._wants.items():
            is_shut_out = request.outstanding and not pool.count_of(request.owner)
            may_preempt = self._member.policy.jobs.placement in PREEMPTIVE
            is_waiting = wants.is_holding_out or (may_preempt and is_shut_out)
            wants.waited_s = max(0.0, wants.waited_s + (elapsed_s if is_waiting else -elapsed_s))
            if self._is_known(request) and not request.objection:
                ready[request], shortage = self._sort(request, wants, max(most, 1), method)
                shortages.append(shortage)
            wants.is_holding_out = False
        self._planner.plan(shortages)
        return ready

    def _sort(
        self, request: Request, wants: Wants, most: int, method: str
    ) -> tuple[list[Tasks], Shortage]:
        now, parts = self._clock.now, self._pool.owned.get(request.owner, {})
        leased = Counter(part.lease.input for part in parts.values())
        ready, missing, hot, spreading, staging = [], [], [], [], 0
        may_run_on = functools.cache(placing.might_run_on(self._pool, request))
        slight = int(SLIGHT_S * self._member.policy.jobs.core_rate / 8)
        for number, want in itertools.islice(wants.by_input.items(), most + len(leased)):
            if (waiting := want.count - leased.get(number, 0)) <= 0:
                continue
            file, given = want.file, want.file.input
            places, is_resting = self.catalogue.places_of(file), now < file.resting_until
            if places or is_resting or given.homes:
                # With no hope of a local start it still likes the nearest, but won't wait for that.
                length = given.length if any(map(may_run_on, places)) else min(given.length, slight)
                ready.append(Tasks(number, waiting, length, places))
                is_hot = waiting > HOT_TASKS_PER_COPY * (len(places) + len(file.coming))
                # Each copy feeds one more at a time.
                can_spread = len(file.coming) < len(places) and not is_resting
                if is_hot and can_spread and method != "random":
                    hot.append(file)
                if file.coming:
                    spreading.append(file)
            else:
                staging += 1
                missing += [] if file.coming else [file]
        request.ready, request.staging = sum(tasks.number for tasks in ready), staging
        is_starved = bool(staging and request.ask.more and not ready and self._could_start(request))
        files = missing, hot, spreading
        return ready, Shortage(request, wants, *files, is_starved, wants.is_holding_out)

    def _could_start(self, request: Request) -> bool:
        """Whether there is room for a task of it, or others would soon have to make some."""
        pool, need = self._pool, request.ask.need
        used = pool.used.get(need.service_class, NOTHING).share_of(pool.total)
        is_due = used < self._member.policy.part[need.service_class]
        return is_due or not pool.count_of(request.owner) or placing.fits_anywhere(pool, need.size)

    def _adopt(self, solution: Solution) -> None:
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
            wants.is_holding_out = is_room_left and len(placed) < admitted.get(request, 0)
            for part in self._pool.owned.get(request.owner, {}).values() if preempted else ():
                if part.lease.id in preempted:
                    wants.waited_s = 0.0
                    self._evictions.evict(part)
