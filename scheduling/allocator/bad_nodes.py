"""The root's memory of nodes that fail what others run, so that later jobs keep off them too.

A job of one task can't tell a bad node from a bad task. So masters report how their tasks fare, and
the root compares the jobs in which one user runs one program. It steers new leases away from a bad
node, and gives the verdict on a job's first failures there, by the table in `jobs/bad_nodes.py`.
Each bad node carries the programs that it fails in its heartbeats, and so tells a new root.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from rackbank.scheduling.allocator import drf
from rackbank.scheduling.allocator.requests import LeaseRequest
from rackbank.scheduling.environment import SchedulerClock
from rackbank.scheduling.jobs.bad_nodes import AVOID_HEARTBEATS, CHANCE_MAX, STREAK_MIN, outlast_s
from rackbank.scheduling.leases import messages

AVOIDED_STREAK_MIN = 2
"""New leases avoid a node one failure sooner than its failures are excused, as that costs less."""
DOUBLINGS_MAX = 6
PROGRAMS_MAX, NODES_MAX = 1000, 64
"""How many programs are remembered, and for each, how many good nodes and how many failing ones."""

_Key = tuple[int, int]
"""A uid and a program."""


@dataclass(slots=True)
class _Streak:
    """The failures of one program on one node, since it last succeeded there."""

    first_job: str = ""
    has_other_jobs: bool = False
    """The failures of a single job are for that job to judge."""
    failures: int = 0
    is_inherited: bool = False
    """Whether an earlier root found the node bad."""
    trial_job: str = ""
    """The job that was sent to another node, to find out whether the program runs there."""
    found_by: str = ""
    """The last job that found the node bad by itself, and so needs no advice about it."""
    avoided_until: float = -math.inf
    times_avoided: int = 0

    @property
    def is_proven(self) -> bool:
        return self.is_inherited or bool(self.found_by)

    @property
    def is_long(self) -> bool:
        return self.is_proven or (self.has_other_jobs and self.failures >= AVOIDED_STREAK_MIN)


@dataclass(slots=True)
class _ProgramRecord:
    """How one user's program has fared."""

    results: Counter[str] = field(default_factory=Counter)
    good: set[str] = field(default_factory=set)
    streaks: dict[str, _Streak] = field(default_factory=dict)

    def suspects(self, now: float) -> list[str]:
        """The nodes whose streaks are unlikely, at the rate of failures elsewhere."""
        long = sum(e.failures for e in self.streaks.values() if e.failures >= AVOIDED_STREAK_MIN)
        failed = self.results["failed"] - long
        rate = failed / (failed + self.results["succeeded"] + 1)
        needed = math.log(CHANCE_MAX, rate) if rate else 0
        return [
            name
            for name, each in self.streaks.items()
            if now < each.avoided_until and (each.is_proven or each.failures >= needed)
        ]


class BadNodeList:
    """Takes in masters' results, judges their failures, and sets each request's `bad_nodes`."""

    def __init__(self, clock: SchedulerClock, requests: Mapping[str, LeaseRequest]) -> None:
        self._clock, self._requests = clock, requests
        self._programs: dict[_Key, _ProgramRecord] = {}
        self._suspicious: set[_Key] = set()
        self._bad_for: dict[str, dict[_Key, _Streak]] = {}
        """By node, the programs that it fails and other nodes run."""
        self._untried: dict[_Key, str] = {}
        """The programs that fail on one node, and have yet to run on another, with that node."""
        self._running: dict[_Key, dict[str, float]] = {}
        """For each suspicious program, the nodes that run it and haven't failed it, since when."""

    def failed_on(self, node: str) -> messages.FailedPrograms:
        found = [(*key, each.times_avoided) for key, each in self._bad_for.get(node, {}).items()]
        return tuple(sorted(found)[: messages.PROGRAMS_PER_NODE_MAX])

    def inherit(self, node: str, programs: messages.FailedPrograms) -> None:
        """Takes in what an earlier root found. The node's time of being avoided starts again."""
        for uid, program, times_avoided in programs:
            streak = _Streak(is_inherited=True, times_avoided=max(0, times_avoided - 1))
            self._record_of((uid, program)).streaks[node] = streak
            self._suspicious.add((uid, program))
            self._avoid(streak)
        if programs:
            self.review()

    def judge(
        self, request: LeaseRequest, failure: messages.JudgeFailure
    ) -> messages.FailureVerdict:
        key, node, clock = _key_of(request), failure.node, self._clock
        if failure.attempt not in request.failed_attempts:
            request.failed_attempts += (failure.attempt,)
            self.on_results(request, [(node, "failed")])
        record = self._record_of(key)
        if node not in request.bad_nodes or node not in record.suspects(clock.now):
            return messages.FailureVerdict("counted")
        streak, running = record.streaks[node], self._running.get(key, {})
        if not streak.is_proven and streak.failures < STREAK_MIN:
            return messages.FailureVerdict("counted")
        longest_s = clock.now - min(running.values(), default=clock.now)
        if streak.is_proven or record.good or longest_s >= outlast_s(clock, failure.seconds):
            return messages.FailureVerdict("excused")
        if running:
            streak.avoided_until = max(streak.avoided_until, clock.after(AVOID_HEARTBEATS))
        elif streak.trial_job not in self._requests:
            streak.trial_job = request.owner
            return messages.FailureVerdict("excused")
        return messages.FailureVerdict("pending")

    def on_results(self, request: LeaseRequest, results: Iterable[messages.NodeResult]) -> None:
        key, has_failure = _key_of(request), False
        for node, result in results:
            record = self._record_of(key)
            record.results[result] += 1
            if result == "succeeded":
                record.streaks.pop(node, None)
                record.good.update([node] if len(record.good) < NODES_MAX else [])
            elif node in record.streaks or len(record.streaks) < NODES_MAX:
                record.good.discard(node)
                streak = record.streaks.setdefault(node, _Streak(request.owner))
                self._lengthen(streak, request, result)
                self._suspicious.add(key)
                has_failure = True
        if has_failure:  # The node is free now, and must not be given the next job.
            self.review()

    def review(self) -> None:
        """A node is bad if no fewer others run the program, or ran it well the last time."""
        if not (self._suspicious or self._bad_for):
            return
        now, programs = self._clock.now, self._programs
        self._suspicious = {
            key
            for key in self._suspicious & programs.keys()
            if any(now < each.avoided_until for each in programs[key].streaks.values())
        }
        self._running = {key: {} for key in sorted(self._suspicious)}
        for request in self._requests.values():
            if (running := self._running.get(key := _key_of(request))) is not None:
                for each in request.leases.values():
                    if (name := each.lease.node) not in programs[key].streaks:
                        running[name] = min(each.since, running.get(name, now))
        self._bad_for, self._untried = {}, {}
        for key, running in self._running.items():
            streaks, suspects = programs[key].streaks, programs[key].suspects(now)
            well = len(running.keys() | programs[key].good)
            if len(suspects) <= well + sum(streaks[name].is_inherited for name in suspects):
                for name in suspects:
                    self._bad_for.setdefault(name, {})[key] = streaks[name]
            elif len(streaks) == 1:
                self._untried[key] = suspects[0]
        for request in self._requests.values():
            self.advise(request)

    def advise(self, request: LeaseRequest) -> None:
        """A request that no other node could serve avoids none."""
        names = self._bad_for if request.latest.program else ()
        request.bad_nodes = tuple(sorted(n for n in names if self._is_bad_for(n, request)))
        if request.bad_nodes and drf.slots_for(request.pool, request) < request.next_grant_count:
            request.bad_nodes = ()
        if untried := self._untried.get(_key_of(request)):  # That isn't worth waiting for room.
            before, request.bad_nodes = request.bad_nodes, (*request.bad_nodes, untried)
            if next(request.candidate_nodes(), None) is None:
                request.bad_nodes = before

    def _record_of(self, key: _Key) -> _ProgramRecord:
        """The program that was used longest ago comes first, and goes at the limit."""
        record = self._programs[key] = self._programs.pop(key, _ProgramRecord())
        if len(self._programs) > PROGRAMS_MAX:
            del self._programs[next(iter(self._programs))]
        return record

    def _is_bad_for(self, node: str, request: LeaseRequest) -> bool:
        """A node that fails two of a user's programs is bad for that user; two users', for all."""
        failed, key = self._bad_for[node], _key_of(request)
        if key in failed:
            return failed[key].found_by != request.owner
        users = Counter(uid for uid, _ in failed)
        return len(users) > 1 or users[key[0]] > 1

    def _lengthen(self, streak: _Streak, request: LeaseRequest, result: str) -> None:
        if result == "bad":
            streak.found_by = request.owner
        else:
            streak.failures += 1
        streak.has_other_jobs |= request.owner != streak.first_job
        if streak.is_long and self._clock.now >= streak.avoided_until:
            self._avoid(streak)

    def _avoid(self, streak: _Streak) -> None:
        doublings = min(streak.times_avoided, DOUBLINGS_MAX)
        streak.avoided_until = self._clock.after(AVOID_HEARTBEATS * 2**doublings)
        streak.times_avoided = doublings + 1


def _key_of(request: LeaseRequest) -> _Key:
    return request.latest.user.uid, request.latest.program
