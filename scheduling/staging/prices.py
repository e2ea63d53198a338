"""Congestion prices, which make background transfers give way to other work.

The scheme is that of CA-NFS (Batsakis et al., FAST 2009). Each resource is priced by how full it
is, and a node's price is the highest of these. Each transfer has a bid. The transfer speeds up
while the price is below its bid, and slows to a trickle while the price is above.
"""

import math
from typing import NamedTuple

PRICE_MAX = 1.0

REPLICATION_BID = 0.3
WRITE_BACK_BID = 0.4
READ_AHEAD_BID = 0.5
URGENT = 2 * PRICE_MAX
"""The bid of a transfer that a task waits for."""
WRITE_BACK_S = 60.0
"""An upload's bid rises as it waits, and after this long it matches the highest price."""

MEASURE_S = 0.25
RISE_S, FALL_S = 0.15, 1.0
"""A price follows its resource with these lags. The slow fall bridges gaps between reads."""
TRICKLE_RATE = 128e3
"""Bytes a second for an outbid transfer. It isn't 0, so that the peer knows this node is alive."""
INITIAL_RATE = 8e6
_SPEED_UP = 4
_RATE_MAX = 1e11


class Utilization(NamedTuple):
    """How full each of a node's resources is, from 0 to 1."""

    cpu: float = 0.0
    memory: float = 0.0
    disk: float = 0.0
    network: float = 0.0


STEEPNESS = Utilization(cpu=20.0, memory=10_000.0, disk=8.0, network=8.0)
"""The paper's k. A disk or a link slows as it fills, and memory only when it is all but full."""


def price_of(utilization: float, steepness: float) -> float:
    return PRICE_MAX * (math.pow(steepness, min(max(utilization, 0.0), 1.0)) - 1) / (steepness - 1)


def contended_utilization(utilization: float, moved: float, background: float) -> float:
    """A disk's or a link's utilization, less the part that only background transfers cause.

    Otherwise those transfers would wait for themselves. Once other work moves a twentieth of the
    bytes, all the utilization counts, since that work may well have been crowded out.
    """
    return utilization * min(1.0, 20 * max(0.0, 1 - background / moved)) if moved else utilization


class NodePrices:
    """The smoothed price of each of a node's resources."""

    def __init__(self) -> None:
        self.by_resource = Utilization()

    @property
    def highest(self) -> float:
        return max(self.by_resource)

    def update(self, utilization: Utilization, elapsed_s: float) -> None:
        def smoothed(old: float, new: float) -> float:
            return new + (old - new) * math.exp(-elapsed_s / (RISE_S if new > old else FALL_S))

        current = map(price_of, utilization, STEEPNESS)
        self.by_resource = Utilization(*map(smoothed, self.by_resource, current))


def next_rate(rate: float | None, bid: float, price: float) -> float:
    """A transfer's next rate, in bytes a second. `rate` is None for one that is about to start."""
    if bid >= URGENT:
        return math.inf
    if price > bid:
        return TRICKLE_RATE
    return INITIAL_RATE if rate is None else min(rate * _SPEED_UP, _RATE_MAX)


def write_back_bid(waited_s: float) -> float:
    return WRITE_BACK_BID + (PRICE_MAX - WRITE_BACK_BID) * min(waited_s / WRITE_BACK_S, 1.0)
