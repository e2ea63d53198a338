"""The root's memory of nodes that fail what others run, so that later jobs keep off them too.

A job of one task can't tell a bad node from a bad task. So masters report how their tasks fare, and
the root compares the jobs in which one user runs one program. This only steers new leases: it
excuses no failure, and a new root starts without it.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from rackbank.scheduling.allocator import drf
from rackbank.scheduling.allocator.requests import LeaseRequest
from rackbank.scheduling.environment import SchedulerClock
from rackbank.scheduling.jobs.bad_nodes import AVOID_HEARTBEATS, CHANCE_MAX
from rackbank.scheduling.leases.messages import NodeResult

STREAK_MIN = 2
DOUBLINGS_MAX = 6
PROGRAMS_MAX, NODES_MAX = 1000, 64
"""How many programs are remembered, and for each, how many good nodes and how many failing ones."""

_Key = tuple[int, int]
"""A uid and a program."""


@dataclass(slots=True)
class _Streak:
    """The failures of one program on one node, since it last succeeded there."""

    failures: int = 0
    found_by: str = ""
    """The last job that found the node bad by itself, and so needs no advice about it."""
    avoided_until: float = -math.inf
    times_avoided: int = 0


@dataclass(slots=True)
class _ProgramRecord:
    """How one user's program has fared."""

    results: Counter[str] = field(default_factory=Counter)
    good: set[str] = field(default_factory=set)
    streaks: dict[str, _Streak] = field(default_factory=dict)

    def suspects(self, now: float) -> list[str]:
        """The nodes whose streaks are unlikely, at the rate of failures elsewhere."""
        long = sum(e.failures for e in self.streaks.values() if e.failures >= STREAK_MIN)
        failed = self.results["failed"] - long
        rate = failed / (failed + self.results["succeeded"] + 1)
        needed = math.log(CHANCE_MAX, rate) if rate else 0
        return [
            name
            for name, each in self.streaks.items()
            if now < each.avoided_until and (each.found_by or each.failures >= needed)
        ]


class BadNodeList:
    """Takes in masters' results, and sets each request's `bad_nodes`."""

    def __init__(self, clock: SchedulerClock, requests: Mapping[str, LeaseRequest]) -> None:
        self._clock, self._requests = clock, requests
        self._programs: dict[_Key, _ProgramRecord] = {}
        self._suspicious: set[_Key] = set()
        self._bad_for: dict[str, dict[_Key, _Streak]] = {}
        """By node, the programs that it fails and other nodes run."""

    def on_results(self, request: LeaseRequest, results: Iterable[NodeResult]) -> None:
        key, has_failure = _key_of(request), False
        for node, result in results:
            record = self._programs.pop(key, None) or _ProgramRecord()
            self._programs[key] = record  # The one that was used longest ago comes first.
            record.results[result] += 1
            if result == "succeeded":
                record.streaks.pop(node, None)
                record.good.update([node] if len(record.good) < NODES_MAX else [])
            elif node in record.streaks or len(record.streaks) < NODES_MAX:
                record.good.discard(node)
                self._lengthen(record.streaks.setdefault(node, _Streak()), request, result)
                self._suspicious.add(key)
                has_failure = True
        if len(self._programs) > PROGRAMS_MAX:
            del self._programs[next(iter(self._programs))]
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
        running = {key: set[str]() for key in self._suspicious}
        for request in self._requests.values():
            if (key := _key_of(request)) in running:
                running[key].update(each.lease.node for each in request.leases.values())
        self._bad_for = {}
        for key, nodes in running.items():
            record = programs[key]
            suspects, well = record.suspects(now), (nodes | record.good) - record.streaks.keys()
            for name in suspects if len(suspects) <= len(well) else ():
                self._bad_for.setdefault(name, {})[key] = record.streaks[name]
        for request in self._requests.values():
            self.advise(request)

    def advise(self, request: LeaseRequest) -> None:
        """A request that no other node could serve avoids none."""
        names = self._bad_for if request.latest.program else ()
        request.bad_nodes = tuple(sorted(n for n in names if self._is_bad_for(n, request)))
        if request.bad_nodes and drf.slots_for(request.pool, request) < request.next_grant_count:
            request.bad_nodes = ()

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
        is_long = streak.found_by or streak.failures >= STREAK_MIN
        if is_long and self._clock.now >= streak.avoided_until:
            streak.avoided_until = self._clock.after(AVOID_HEARTBEATS * 2**streak.times_avoided)
            streak.times_avoided = min(streak.times_avoided + 1, DOUBLINGS_MAX)


def _key_of(request: LeaseRequest) -> _Key:
    return request.latest.user.uid, request.latest.program
