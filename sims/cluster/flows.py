"""Bulk data as fluid. Flows share each disk and link that they pass, max-min fairly."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rackbank.sims.cluster.clock import Clock

STEP_S = 0.002
STEP_S_PER_FLOW = 20e-6
"""Rates are recomputed no more often than these two allow, so a flow may end that much too late."""


@dataclass(slots=True, eq=False)
class Pipe:
    """A disk or link with limited bandwidth, and a count of the bytes that have passed through."""

    rate: float
    """Bytes a second."""
    moved: float = 0.0
    moved_paced: float = 0.0
    """The part of `moved` that came from flows with a rate limit of their own."""


@dataclass(slots=True, eq=False)
class Flow:
    """A bulk transfer through some pipes. `done` is called when no bytes are `left`."""

    left: float
    pipes: Sequence[Pipe]
    done: Callable[[], None]
    pace: float = math.inf
    rate: float = field(default=0.0, init=False)


class Flows:
    """Moves bulk data as a fluid: flows share each pipe that they pass, max-min fairly."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._flows: dict[Flow, None] = {}
        self._moved_at = self._shared_at = -math.inf
        self._step_at = math.inf

    def start(self, flow: Flow) -> Flow:
        self._flows[flow] = None
        self._step_by(self._clock.now)
        return flow

    def set_pace(self, flow: Flow, rate_limit: float) -> None:
        if rate_limit != flow.pace:
            flow.pace = rate_limit
            self._step_by(self._clock.now)

    def cancel(self, flow: Flow) -> None:
        self._flows.pop(flow, None)
        self._step_by(self._clock.now)

    def catch_up(self) -> None:
        """Brings the pipes' byte counts up to the present."""
        elapsed_s, self._moved_at = self._clock.now - self._moved_at, self._clock.now
        for flow in self._flows:
            if flow.rate:
                moved = min(flow.left, flow.rate * elapsed_s)
                flow.left -= moved
                for pipe in flow.pipes:
                    pipe.moved += moved
                    pipe.moved_paced += moved if flow.pace < math.inf else 0.0

    def _step_by(self, at: float) -> None:
        at = max(at, self._shared_at + STEP_S + STEP_S_PER_FLOW * len(self._flows))
        if at < self._step_at:
            self._step_at = at
            self._clock.at(at, self._step, at)

    def _step(self, at: float) -> None:
        if at != self._step_at:
            return
        self.catch_up()
        self._step_at, self._shared_at = math.inf, self._clock.now
        for flow in [each for each in self._flows if each.left < 0.5]:
            del self._flows[flow]
            self._clock.after(0.0, flow.done)
        share(list(self._flows))
        ends = (flow.left / flow.rate for flow in self._flows if flow.rate)
        self._step_by(self._clock.now + min(ends, default=math.inf))


def share(flows: Sequence[Flow]) -> None:
    """Sets the flows' rates. All rise together, and each stops when one of its pipes is full."""
    rising: dict[Pipe, dict[Flow, None]] = {}
    paths = {flow: [*flow.pipes, Pipe(min(flow.pace, 1e15))] for flow in flows}
    for flow, path in paths.items():
        for pipe in path:
            rising.setdefault(pipe, {})[flow] = None
    room = {pipe: pipe.rate for pipe in rising}
    queue = [(pipe.rate / len(each), i, pipe) for i, (pipe, each) in enumerate(rising.items())]
    heapq.heapify(queue)
    while queue:
        level, rank, full = heapq.heappop(queue)
        if not rising[full]:
            continue
        if (level_now := room[full] / len(rising[full])) > level * (1 + 1e-9):
            # Some of this pipe's flows have since stopped rising, and left room for the others.
            heapq.heappush(queue, (level_now, rank, full))
            continue
        for flow in list(rising[full]):
            flow.rate = level
            for pipe in paths[flow]:
                room[pipe] -= level
                del rising[pipe][flow]
