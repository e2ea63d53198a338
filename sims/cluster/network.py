"""The simulated network: packets for messages, and fluid flows for bulk data.

For packets, each host has one full-duplex link to a switch that is never full. Flows are modelled
apart from packets, and share the disks and links that they pass.
"""

import heapq
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rackbank.sims.cluster.clock import SimClock

Callback = Callable[[], None]

UDP_OVERHEAD_BYTES = 28
TCP_OVERHEAD_BYTES = 40
SEGMENT_BYTES = 1460
RETRANSMIT_S = 0.2
QUEUE_S = 1.0
"""A link drops a datagram that would wait longer than this."""

STEP_S = 0.002
STEP_S_PER_FLOW = 20e-6
"""The least time between recomputations of the flows' rates. A flow may end that much too late."""


@dataclass(frozen=True, slots=True)
class NetworkConditions:
    """The quality of the network. `loss` and `duplicate` are probabilities for each packet."""

    loss: float = 0.0
    duplicate: float = 0.0
    delay_s: float = 0.0002
    jitter_s: float = 0.0
    bits_per_s: float = math.inf


@dataclass(slots=True, eq=False)
class SimLink:
    """One host's link to the switch, with counts of its traffic in both directions."""

    side: int = 0
    """The side of a partition that the link is on. Only links on the same side reach each other."""
    cut_from: frozenset["SimLink"] = frozenset()
    """A one-way failure: the links that this link can't send to, but may still receive from."""
    messages: int = 0
    bytes: int = 0
    sending_ends_at: float = 0.0
    receiving_ends_at: float = 0.0

    def reaches(self, target: "SimLink") -> bool:
        return self.side == target.side and target not in self.cut_from

    def connects(self, other: "SimLink") -> bool:
        """Whether traffic passes in both directions, as a TCP connection needs."""
        return self.reaches(other) and other.reaches(self)


class SimNetwork:
    """Delivers datagrams and TCP transfers between links, with delay, loss and queueing."""

    def __init__(self, clock: SimClock, conditions: NetworkConditions, rng: random.Random) -> None:
        self._clock, self.conditions, self._rng = clock, conditions, rng

    def datagram(self, source: SimLink, target: SimLink, size: int, deliver: Callback) -> None:
        """Sends a UDP payload of `size` bytes. Each copy that arrives calls `deliver`."""
        conditions, size = self.conditions, size + UDP_OVERHEAD_BYTES
        if source.sending_ends_at > self._clock.now + QUEUE_S:
            return
        sent_at = self._transmit(source, size)
        if not source.reaches(target) or self._happens(conditions.loss):
            return
        for _ in range(1 + self._happens(conditions.duplicate)):
            if target.receiving_ends_at <= sent_at + QUEUE_S:
                self._arrive(target, size, sent_at + self._delay_s(), deliver)

    def stream(self, source: SimLink, target: SimLink, size: int, deliver: Callback) -> None:
        """One direction of a TCP exchange, with its handshake. Loss only delays it."""
        size += TCP_OVERHEAD_BYTES * (4 + size // SEGMENT_BYTES)
        at = self._transmit(source, size) + 3 * self._delay_s()
        if source.connects(target):
            at += RETRANSMIT_S * self._happens(self.conditions.loss)
            self._arrive(target, size, at, deliver)

    def _transmit(self, source: SimLink, size: int) -> float:
        source.messages += 1
        source.bytes += size
        start = max(source.sending_ends_at, self._clock.now)
        source.sending_ends_at = start + 8 * size / self.conditions.bits_per_s
        return source.sending_ends_at

    def _arrive(self, target: SimLink, size: int, at: float, deliver: Callback) -> None:
        target.messages += 1
        target.bytes += size
        if self.conditions.bits_per_s == math.inf:
            self._clock.at(at, deliver)
        else:
            # The link is reserved on arrival, or one delayed packet would hold up those behind it.
            self._clock.at(at, self._receive, target, size, deliver)

    def _receive(self, target: SimLink, size: int, deliver: Callback) -> None:
        start = max(target.receiving_ends_at, self._clock.now)
        target.receiving_ends_at = start + 8 * size / self.conditions.bits_per_s
        self._clock.at(target.receiving_ends_at, deliver)

    def _delay_s(self) -> float:
        delay_s, jitter_s = self.conditions.delay_s, self.conditions.jitter_s
        return max(0.0, delay_s + self._rng.uniform(-jitter_s, jitter_s)) if jitter_s else delay_s

    def _happens(self, chance: float) -> bool:
        return chance > 0 and self._rng.random() < chance


@dataclass(slots=True, eq=False)
class Pipe:
    """A disk or link with limited bandwidth, and a count of the bytes that have passed through."""

    rate: float
    """Bytes a second."""
    moved: float = 0.0
    moved_limited: float = 0.0
    """The part of `moved` that came from flows with a rate limit of their own."""


@dataclass(slots=True, eq=False)
class Flow:
    """A bulk transfer through some pipes. `done` is called when no bytes are `left`."""

    left: float
    pipes: Sequence[Pipe]
    done: Callback
    rate_limit: float = math.inf
    rate: float = field(default=0.0, init=False)


class FlowScheduler:
    """Moves bulk data as a fluid: flows share each pipe that they pass, max-min fairly."""

    def __init__(self, clock: SimClock) -> None:
        self._clock = clock
        self._flows: dict[Flow, None] = {}
        self._moved_at = self._rates_set_at = -math.inf
        self._step_at = math.inf

    def start(self, flow: Flow) -> Flow:
        self._flows[flow] = None
        self._schedule_step(self._clock.now)
        return flow

    def set_rate_limit(self, flow: Flow, rate_limit: float) -> None:
        if rate_limit != flow.rate_limit:
            flow.rate_limit = rate_limit
            self._schedule_step(self._clock.now)

    def cancel(self, flow: Flow) -> None:
        self._flows.pop(flow, None)
        self._schedule_step(self._clock.now)

    def catch_up(self) -> None:
        """Brings the pipes' byte counts up to the present."""
        elapsed_s, self._moved_at = self._clock.now - self._moved_at, self._clock.now
        for flow in self._flows:
            if flow.rate:
                moved = min(flow.left, flow.rate * elapsed_s)
                flow.left -= moved
                for pipe in flow.pipes:
                    pipe.moved += moved
                    pipe.moved_limited += moved if flow.rate_limit < math.inf else 0.0

    def _schedule_step(self, at: float) -> None:
        at = max(at, self._rates_set_at + STEP_S + STEP_S_PER_FLOW * len(self._flows))
        if at < self._step_at:
            self._step_at = at
            self._clock.at(at, self._step, at)

    def _step(self, at: float) -> None:
        if at != self._step_at:
            return
        self.catch_up()
        self._step_at, self._rates_set_at = math.inf, self._clock.now
        for flow in [each for each in self._flows if each.left < 0.5]:
            del self._flows[flow]
            self._clock.after(0.0, flow.done)
        share_bandwidth(list(self._flows))
        ends = (flow.left / flow.rate for flow in self._flows if flow.rate)
        self._schedule_step(self._clock.now + min(ends, default=math.inf))


def share_bandwidth(flows: Sequence[Flow]) -> None:
    """Sets the flows' rates. All rise together, and each stops when one of its pipes is full."""
    rising: dict[Pipe, dict[Flow, None]] = {}
    paths = {flow: [*flow.pipes, Pipe(min(flow.rate_limit, 1e15))] for flow in flows}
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
