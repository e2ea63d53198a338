"""Slows the children's reports when a manager's link can't carry them all.

The *pace* is the number of periods between one child's reports. It is 1 unless the manager's link
is too slow to carry a report from every child in one round. Then the children take turns, and every
timeout between them and their manager is multiplied by the pace.

Two signs raise the pace. A slow link spaces out the datagrams that were sent together, so their
spacing gives its rate: this is *packet train dispersion*, which delay and random loss don't affect.
A link that drops datagrams without queueing them shows no spacing, so the pace also doubles while
many children say that they got no answer for a whole turn.
"""

import math
from collections.abc import Callable

from rackbank.hierarchy.events import Received
from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.settings import MemberClock, MemberSettings
from rackbank.hierarchy.wire.codec import is_last_part
from rackbank.hierarchy.wire.messages import PACE_MAX, Join, Probe, Report

ROUND_PERIODS = 0.35
"""How long one round's reports should take to cross the link. Other traffic needs the rest."""
TOLERATED = 1.3
"""The pace rises only once they take this many times as long, which is when children resend."""
WORTH_LOWERING = 0.85
"""It falls only to this part of itself or less, since each change deals out the turns again."""

HEADER_BYTES = 28
RATE_MIN, RATE_MAX = 40e3, 40e6
"""In bits a second. A wider spacing is an idle link, and a closer one may be the agent's CPU."""
BATCH_S = 0.004
"""Datagrams that are closer than this are timed together, as a driver may read them in batches."""
SAMPLES = 16
LARGE_BITS = 8000
"""A larger datagram counts as two samples, or a very slow link would take too long to time."""
EVEN = 0.75
"""Spacing is a link's doing only if its lower quartile is this near its median. For datagrams that
come at random, the ratio is 0.4."""

TYPICAL_BYTES = 300
"""About the size of a `Join`, or of a report with a few classes."""
JOINERS_MAX = 20_000

MISSED_PART, MISSED_MIN = 1 / 3, 4
"""The part and number of reports that must follow a missed turn, twice running. Random loss of 20%
makes one child in twenty miss a turn."""
HOLD_TURNS = 8
"""How long a pace that was raised for missed turns lasts, before a faster one is tried."""


class RateMeter:
    """Estimates the rate of a member's link from the spacing of the datagrams that arrive."""

    def __init__(self) -> None:
        self.s_per_bit = 0.0
        """0 for a link that isn't known to be slow."""
        self.doubted_until = -math.inf
        """Until then, the estimate of a slow link's rate may rise but not fall."""
        self._samples: list[float] = []
        self._has_sampled = False
        self._batch_began_at = self._arrived_at = -math.inf
        self._batch_bits = self._batch_count = 0

    def record(self, now: float, bits: int) -> bool:
        """Records a datagram, and returns whether that gave a new estimate of a slow link."""
        gap_s = now - self._arrived_at
        if gap_s < BATCH_S:
            self._arrived_at = now
            self._batch_bits += bits
            self._batch_count += 1
            if now - self._batch_began_at < BATCH_S:
                return False
            self._end_batch()
        else:
            self._end_batch()
            self._batch_began_at = self._arrived_at = now
            if gap_s * RATE_MIN < bits:
                self._samples += [gap_s / bits] * (1 + (bits > LARGE_BITS))
                self._has_sampled = True
        return len(self._samples) >= SAMPLES and self._estimate()

    def expire(self) -> None:
        """Forgets the estimate, if no two datagrams have come together since the last call."""
        if not self._has_sampled:
            self.s_per_bit = 0.0
        self._has_sampled = False

    def _end_batch(self) -> None:
        if self._batch_count:
            each = (self._arrived_at - self._batch_began_at) / self._batch_bits
            self._samples += [each] * min(self._batch_count, SAMPLES // 2)
            self._has_sampled = True
        self._batch_began_at, self._batch_bits, self._batch_count = self._arrived_at, 0, 0

    def _estimate(self) -> bool:
        samples, self._samples = sorted(self._samples), []
        low, median, high = (samples[len(samples) * quarter // 4] for quarter in (1, 2, 3))
        estimate = median if low >= EVEN * median else min(self.s_per_bit, high)
        if self.s_per_bit and self._arrived_at < self.doubted_until:
            estimate = min(estimate, self.s_per_bit)
        self.s_per_bit = estimate if estimate * RATE_MAX > 1 else 0.0
        return self.s_per_bit > 0


class Pacer:
    """Sets a member's own pace. All of its seats have one pace, since they share one link."""

    def __init__(
        self,
        settings: MemberSettings,
        clock: MemberClock,
        outbox: MemberOutbox,
        count_children: Callable[[], int],
    ) -> None:
        self._settings, self._clock, self._outbox = settings, clock, outbox
        self._count_children, self._pace = count_children, clock.pace
        self._meter = RateMeter()
        self._joiners: dict[str, float] = {}
        """When each member that is looking for a manager or a tree last called, on a slow link."""
        self._report_bits = 8.0 * TYPICAL_BYTES
        self._bits = self._reports = self._missed = self._rejoins = 0
        """These count from the start of the present turn."""
        self._many_missed_before = False
        self._turn_began_at = self._checked_at = self._held_until = -math.inf

    def on_received(self, event: Received) -> None:
        now, message, bits = self._clock.now, event.message, 8 * (event.size + HEADER_BYTES)
        if type(message) is Report:
            self._bits += bits
            if is_last_part(message.span):
                self._reports += 1
                self._missed += message.missed_at_pace >= self._pace.own
                if self._joiners:
                    self._joiners.pop(event.address, None)
        elif isinstance(message, Join | Probe):
            if self._meter.s_per_bit and len(self._joiners) < JOINERS_MAX:
                self._joiners[event.address] = now
            if isinstance(message, Join) and message.lost_manager == self._settings.address:
                self._rejoins += 1
        is_slow = self._meter.record(now, bits)
        # Counting the children takes time, so it isn't done for each estimate.
        if is_slow and now - self._checked_at > self._settings.period_s / 4:
            self._checked_at = now
            if (needed := self._needed()) > TOLERATED * self._pace.own:
                self._set(math.ceil(needed))
        if now - self._turn_began_at >= self._pace.own * self._settings.period_s:
            self._end_turn()

    def on_timer(self) -> None:
        if self._clock.now - self._turn_began_at >= 2 * self._pace.own * self._settings.period_s:
            self._end_turn()  # Nothing is arriving.

    def _needed(self) -> float:
        """The pace at which one round's datagrams would take `ROUND_PERIODS` to arrive."""
        if not self._meter.s_per_bit:
            self._pace.for_joiners = 1
            return 0.0
        self._pace.bits_per_s = round(1 / self._meter.s_per_bit)
        if self._reports >= SAMPLES:
            self._report_bits = self._bits / self._reports
        pace_per_bit = self._meter.s_per_bit / (ROUND_PERIODS * self._settings.period_s)
        for_joiners = len(self._joiners) * 8 * TYPICAL_BYTES * pace_per_bit
        self._pace.for_joiners = min(math.ceil(for_joiners / TOLERATED) or 1, PACE_MAX)
        return for_joiners + self._count_children() * self._report_bits * pace_per_bit

    def _end_turn(self) -> None:
        """Every child has had a turn: doubles the pace if many missed it, or lets the pace fall."""
        now, pace, period_s = self._clock.now, self._pace.own, self._settings.period_s
        if self._reports:
            self._report_bits = self._bits / self._reports
        missed, heard = self._missed + self._rejoins, self._reports + self._rejoins
        many_missed = missed >= max(MISSED_MIN, MISSED_PART * heard)
        self._bits = self._reports = self._missed = self._rejoins = 0
        self._turn_began_at = now
        if self._joiners:
            since = now - pace * period_s
            self._joiners = {each: at for each, at in self._joiners.items() if at > since}
        if many_missed and self._many_missed_before:
            # With one small datagram a round, loss is no longer a sign of too much traffic.
            datagrams = self._count_children() * self._report_bits / (8 * TYPICAL_BYTES)
            if not self._meter.s_per_bit:
                self._pace.bits_per_s = None
            self._set(max(pace, min(2 * pace, math.ceil(datagrams))))
            self._held_until = now + HOLD_TURNS * self._pace.own * period_s
        elif pace > 1 or self._pace.for_joiners > 1:
            self._meter.expire()
            lower = max(math.ceil(self._needed()), pace // 2 if self._count_children() else 1, 1)
            has_tried = now >= max(self._held_until, self._pace.set_at + pace * period_s)
            if has_tried and not many_missed and lower <= WORTH_LOWERING * pace:
                self._set(lower)
        self._many_missed_before = many_missed

    def _set(self, periods: int) -> None:
        pace, periods = self._pace, min(periods, PACE_MAX)
        if periods == pace.own:
            return
        period_s = self._settings.period_s
        event = "reports_slowed" if periods > pace.own else "reports_sped_up"
        every_s = periods * period_s
        self._outbox.log(event, warning=pace.own == 1, every_s=every_s, bits_per_s=pace.bits_per_s)
        # Grants that queued while turns were dealt out spread the next reports too widely.
        self._meter.doubted_until = self._clock.now + (pace.own + periods + 2) * period_s
        pace.own, pace.set_at = periods, self._clock.now
