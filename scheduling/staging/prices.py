"""Congestion prices and rate limits, which make background transfers give way to other work.

The scheme is that of CA-NFS (Batsakis et al., FAST 2009). Each resource is priced by how full it
is, and a node's price is the highest of these. Each transfer has a bid. The transfer speeds up
while the price is below its bid, and slows to a trickle while the price is above. Each end of a
transfer sets its own limit.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rackbank.common.rpc import Coroutine
from rackbank.scheduling.environment import MemberView, SchedulerClock
from rackbank.scheduling.events import Utilization
from rackbank.scheduling.rpc import SchedulerRpc
from rackbank.scheduling.staging.io_requests import SetTransferRate, TransferIo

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
CRAWLING_S, CRAWLING_UTILIZATION = 3.0, 0.005
"""An urgent transfer that uses so little of the port after this long is slowed by its far end."""
INITIAL_RATE = 8e6
_SPEED_UP = 4
_RATE_MAX = 1e11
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


@dataclass(slots=True, eq=False)
class Transfer:
    """A file's priority and rate, which last across retries. `token` names the current try."""

    bid: float
    token: str = ""
    rate: float = 0.0
    began_at: float = 0.0
    is_off_rack: bool = False
    """Whether the data comes in through the rack's uplink."""
    is_abandoned: bool = False


class TransferThrottle:
    """Sets each transfer's rate from its bid and from the node's prices."""

    def __init__(self, clock: SchedulerClock, member: MemberView, rpc: SchedulerRpc) -> None:
        self._clock, self._member, self._rpc = clock, member, rpc
        self.prices = NodePrices()
        self._active: dict[Transfer, None] = {}
        self._measured_at = self._counted_at = clock.now
        self._urgent_s, self._uplink_full_until = 0.0, -math.inf

    @property
    def is_quiet(self) -> bool:
        """Whether measuring an idle node would change nothing."""
        return not (self._active or self._urgent_s or self.prices.highest > 0.005)

    def run(
        self, transfer: Transfer, token: str, make_request: Callable[[float], TransferIo]
    ) -> Coroutine[object]:
        """Runs one try of a transfer. `make_request` takes the starting rate."""
        self._count_urgent_time()
        transfer.token, transfer.rate = token, self._next_rate(transfer, None)
        transfer.began_at, self._active[transfer] = self._clock.now, None
        self._update_rates(may_speed_up=False)
        result = yield make_request(transfer.rate)
        self._count_urgent_time()
        transfer.token = ""
        del self._active[transfer]
        return result

    def raise_bid(self, transfer: Transfer, bid: float) -> None:
        if bid > transfer.bid:
            self._count_urgent_time()
            transfer.bid = bid
            self._update_rates(may_speed_up=False)

    def slow_off_rack(self, seconds: float) -> None:
        self._uplink_full_until = max(self._uplink_full_until, self._clock.now + seconds)
        self._update_rates(may_speed_up=False)

    def abandon(self, transfer: Transfer) -> None:
        transfer.is_abandoned = True
        if transfer.token:
            self._set_rate(transfer, 0.0)

    def on_measured(self, usage: Utilization) -> None:
        """Updates the prices and the rates.

        An urgent read fills its narrowest link, wherever that link is. So the network counts as
        full during such a read, whatever this node's port shows, unless the read only crawls.
        """
        self._count_urgent_time()
        ages = [self._clock.now - each.began_at for each in self._active if each.bid >= URGENT]
        if usage.network < CRAWLING_UTILIZATION and min(ages, default=0.0) > CRAWLING_S:
            self._urgent_s = 0.0
        elapsed_s, self._measured_at = self._clock.now - self._measured_at, self._clock.now
        if (elapsed_s := min(elapsed_s, 4 * MEASURE_S)) > 0:
            network, self._urgent_s = max(usage.network, self._urgent_s / elapsed_s), 0.0
            self.prices.update(usage._replace(network=network), elapsed_s)
            self._update_rates(may_speed_up=True)

    def _count_urgent_time(self) -> None:
        if any(transfer.bid >= URGENT for transfer in self._active):
            self._urgent_s += self._clock.now - self._counted_at
        self._counted_at = self._clock.now

    def _update_rates(self, *, may_speed_up: bool) -> None:
        for transfer in (each for each in self._active if not each.is_abandoned):
            rate = self._next_rate(transfer, transfer.rate)
            if may_speed_up or rate < transfer.rate or rate == math.inf:
                self._set_rate(transfer, rate)

    def _next_rate(self, transfer: Transfer, rate: float | None) -> float:
        if not self._member.policy.jobs.prices:
            return math.inf
        is_throttled = transfer.is_off_rack and self._clock.now < self._uplink_full_until
        price = PRICE_MAX if is_throttled else self.prices.highest
        return next_rate(rate, transfer.bid, price)

    def _set_rate(self, transfer: Transfer, rate: float) -> None:
        if rate != transfer.rate:
            transfer.rate = rate
            self._rpc.submit(SetTransferRate(transfer.token, rate))
