"""A simulated network: each host has one full-duplex link to a switch that is never full."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from rackbank.sims.cluster.clock import Arguments, Clock

UDP_OVERHEAD_BYTES = 28
TCP_OVERHEAD_BYTES = 40
SEGMENT_BYTES = 1460
RETRANSMIT_S = 0.2
QUEUE_S = 1.0
"""A link drops a datagram that would wait longer than this."""


@dataclass(frozen=True, slots=True)
class Conditions:
    """The quality of the network. `loss` and `duplicate` are probabilities for each packet."""

    loss: float = 0.0
    duplicate: float = 0.0
    delay_s: float = 0.0002
    jitter_s: float = 0.0
    bits_per_s: float = math.inf


@dataclass(slots=True, eq=False)
class Link:
    """One host's link to the switch, with counts of its traffic in both directions."""

    side: int = 0
    """The side of a partition that the link is on. Only links on the same side reach each other."""
    cut_from: frozenset["Link"] = frozenset()
    """The links that this link's packets don't reach, although theirs may reach it."""
    messages: int = 0
    bytes: int = 0
    sending_ends_at: float = 0.0
    receiving_ends_at: float = 0.0

    def reaches(self, target: "Link") -> bool:
        return self.side == target.side and target not in self.cut_from

    def connects(self, other: "Link") -> bool:
        """Whether traffic passes in both directions, as a TCP connection needs."""
        return self.reaches(other) and other.reaches(self)


class Network:
    """Delivers datagrams and TCP transfers between links, with delay, loss and queueing."""

    def __init__(self, clock: Clock, conditions: Conditions, rng: random.Random) -> None:
        self._clock = clock
        self.conditions = conditions
        self._rng = rng

    def datagram(
        self,
        source: Link,
        target: Link,
        size: int,
        deliver: Callable[[*Arguments], None],
        *arguments: *Arguments,
    ) -> None:
        """Sends a UDP payload of `size` bytes. Each copy that arrives calls `deliver`."""
        conditions, size = self.conditions, size + UDP_OVERHEAD_BYTES
        if source.sending_ends_at > self._clock.now + QUEUE_S:
            return
        sent_at = self._transmit(source, size)
        if not source.reaches(target) or self._happens(conditions.loss):
            return
        for _ in range(1 + self._happens(conditions.duplicate)):
            if target.receiving_ends_at <= sent_at + QUEUE_S:
                self._arrive(target, size, sent_at + self._delay_s(), deliver, arguments)

    def stream(
        self,
        source: Link,
        target: Link,
        size: int,
        deliver: Callable[[*Arguments], None],
        *arguments: *Arguments,
    ) -> None:
        """One direction of a TCP exchange, with its handshake. Loss only delays it."""
        size += TCP_OVERHEAD_BYTES * (4 + size // SEGMENT_BYTES)
        at = self._transmit(source, size) + 3 * self._delay_s()
        if source.connects(target):
            at += RETRANSMIT_S * self._happens(self.conditions.loss)
            self._arrive(target, size, at, deliver, arguments)

    def _transmit(self, source: Link, size: int) -> float:
        source.messages += 1
        source.bytes += size
        start = max(source.sending_ends_at, self._clock.now)
        source.sending_ends_at = start + 8 * size / self.conditions.bits_per_s
        return source.sending_ends_at

    def _arrive(
        self,
        target: Link,
        size: int,
        at: float,
        deliver: Callable[..., None],
        arguments: tuple[object, ...],
    ) -> None:
        target.messages += 1
        target.bytes += size
        if self.conditions.bits_per_s == math.inf:
            self._clock.at(at, deliver, *arguments)
        else:
            # The link is booked on arrival, or one delayed packet would hold up those behind it.
            self._clock.at(at, self._receive, target, size, deliver, arguments)

    def _receive(
        self, target: Link, size: int, deliver: Callable[..., None], arguments: tuple[object, ...]
    ) -> None:
        start = max(target.receiving_ends_at, self._clock.now)
        target.receiving_ends_at = start + 8 * size / self.conditions.bits_per_s
        self._clock.at(target.receiving_ends_at, deliver, *arguments)

    def _delay_s(self) -> float:
        delay_s, jitter_s = self.conditions.delay_s, self.conditions.jitter_s
        return max(0.0, delay_s + self._rng.uniform(-jitter_s, jitter_s)) if jitter_s else delay_s

    def _happens(self, chance: float) -> bool:
        return chance > 0 and self._rng.random() < chance
