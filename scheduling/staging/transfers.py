"""Rate limits for a node's file transfers. Each end of a transfer sets its own limit."""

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
    """A file's priority and rate, which last across retries. `token` names the current try."""

    bid: float
    token: str = ""
    rate: float = 0.0
    is_off_rack: bool = False
    """Whether the data comes in through the rack's uplink."""
    is_abandoned: bool = False


class TransferThrottle:
    """Sets each transfer's rate from its bid and from the node's prices (see `prices`)."""

    def __init__(self, clock: SchedulerClock, member: MemberView, rpc: SchedulerRpc) -> None:
        self._clock, self._member, self._rpc = clock, member, rpc
        self.prices = prices.NodePrices()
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
        self._active[transfer] = None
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

    def on_measured(self, usage: prices.Utilization) -> None:
        """Updates the prices and the rates.

        An urgent read fills its narrowest link, wherever that link is. So the network counts as
        full during such a read, whatever this node's port shows.
        """
        self._count_urgent_time()
        elapsed_s, self._measured_at = self._clock.now - self._measured_at, self._clock.now
        if (elapsed_s := min(elapsed_s, 4 * prices.MEASURE_S)) > 0:
            network, self._urgent_s = max(usage.network, self._urgent_s / elapsed_s), 0.0
            self.prices.update(usage._replace(network=network), elapsed_s)
            self._update_rates(may_speed_up=True)

    def _count_urgent_time(self) -> None:
        if any(transfer.bid >= prices.URGENT for transfer in self._active):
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
        price = prices.PRICE_MAX if is_throttled else self.prices.highest
        return prices.next_rate(rate, transfer.bid, price)

    def _set_rate(self, transfer: Transfer, rate: float) -> None:
        if rate != transfer.rate:
            transfer.rate = rate
            self._rpc.submit(SetTransferRate(transfer.token, rate))
