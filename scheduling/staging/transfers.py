"""A node's prices, and the pace of each of its transfers. Both ends of one set their own."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rackbank.common.rpc import Coroutine
from rackbank.scheduling.environment import MemberView, SchedulerClock
from rackbank.scheduling.rpc import SchedulerRpc
from rackbank.scheduling.staging import prices
from rackbank.scheduling.staging.io_requests import SetTransferRate, TransferIo


@dataclass(slots=True, eq=False)
class Transfer:
    """One wish to move a file, which may take several transfers."""

    bid: float
    token: str = ""
    """Of the transfer under way."""
    rate: float = 0.0
    is_off_rack: bool = False
    """Whether it comes in through the rack's uplink."""
    is_abandoned: bool = False


class TransferThrottle:
    def __init__(self, clock: SchedulerClock, member: MemberView, rpc: SchedulerRpc) -> None:
        self._clock, self._member, self._rpc = clock, member, rpc
        self.prices = prices.NodePrices()
        self._moving: dict[Transfer, None] = {}
        self._measured_at = self._counted_at = clock.now
        self._awaited_s, self._uplink_full_until = 0.0, -math.inf

    @property
    def is_quiet(self) -> bool:
        """Whether a measurement that found nothing would change nothing."""
        return not (self._moving or self._awaited_s or self.prices.highest > 0.005)

    def run(
        self, haul: Transfer, token: str, chore: Callable[[float], TransferIo]
    ) -> Coroutine[object]:
        """`chore` is given the pace to start at."""
        self._count()
        haul.token, haul.rate = token, self._next_pace(haul, None)
        self._moving[haul] = None
        self._review(may_speed_up=False)
        outcome = yield chore(haul.rate)
        self._count()
        haul.token = ""
        del self._moving[haul]
        return outcome

    def raise_bid(self, haul: Transfer, bid: float) -> None:
        if bid > haul.bid:
            self._count()
            haul.bid = bid
            self._review(may_speed_up=False)

    def throttle_uplink(self, seconds: float) -> None:
        self._uplink_full_until = max(self._uplink_full_until, self._clock.now + seconds)
        self._review(may_speed_up=False)

    def abandon(self, haul: Transfer) -> None:
        haul.is_abandoned = True
        if haul.token:
            self._set(haul, 0.0)

    def on_measured(self, usage: prices.Utilization) -> None:
        """A read that a task waits for takes all that its narrowest link has, wherever that is.

        So the network counts as full for as long as there is one, whatever this node's port says.
        """
        self._count()
        elapsed_s, self._measured_at = self._clock.now - self._measured_at, self._clock.now
        if (elapsed_s := min(elapsed_s, 4 * prices.MEASURE_S)) > 0:
            network, self._awaited_s = max(usage.network, self._awaited_s / elapsed_s), 0.0
            self.prices.update(usage._replace(network=network), elapsed_s)
            self._review(may_speed_up=True)

    def _count(self) -> None:
        if any(haul.bid >= prices.URGENT for haul in self._moving):
            self._awaited_s += self._clock.now - self._counted_at
        self._counted_at = self._clock.now

    def _review(self, *, may_speed_up: bool) -> None:
        for haul in (each for each in self._moving if not each.is_abandoned):
            pace = self._next_pace(haul, haul.rate)
            if may_speed_up or pace < haul.rate or pace == math.inf:
                self._set(haul, pace)

    def _next_pace(self, haul: Transfer, pace: float | None) -> float:
        if not self._member.policy.jobs.prices:
            return math.inf
        is_shut_out = haul.is_off_rack and self._clock.now < self._uplink_full_until
        price = prices.PRICE_MAX if is_shut_out else self.prices.highest
        return prices.next_rate(pace, haul.bid, price)

    def _set(self, haul: Transfer, pace: float) -> None:
        if pace != haul.rate:
            haul.rate = pace
            self._rpc.submit(SetTransferRate(haul.token, pace))
