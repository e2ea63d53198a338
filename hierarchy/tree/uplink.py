"""The way up the tree: building a member's reports, and delivering them to the manager above."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from rackbank.banking.reports import UsageReport
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.node import LocalNode
from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.settings import MemberClock, Timing
from rackbank.hierarchy.tree.manager import Seat
from rackbank.hierarchy.tree.view import AncestorTable
from rackbank.hierarchy.wire.messages import COUNT_MAX, Grant, Report

FIRST_RETRY_PERIODS = 0.5
"""By then a manager has sent its grants, whether or not it heard from above."""
RETRY_PERIODS = 0.25
LAST_RETRY_PERIODS = 0.125
"""The retry interval in the last period before the manager counts as lost."""
LOST_PERIODS = 3.0
"""Ten reports or their grants must go missing in a row, so loss alone doesn't depose a manager."""
MISSED_PERIODS = 1.5
"""A new report that comes this long after the last grant follows one that was never answered."""
RTT_SAMPLES_MIN, RTT_SAMPLES_MAX = 3, 8


class Uplink:
    """A member's one link upward. Resends each report until a grant comes, and detects silence.

    Its times are in periods at the manager's pace.
    """

    def __init__(
        self, clock: MemberClock, outbox: MemberOutbox, timing: Timing, address: str, has_seat: bool
    ) -> None:
        self._clock, self._outbox, self._period_s = clock, outbox, timing.period_s
        self._link_period_s = timing.link_period_s(has_seat)
        self.address = address
        self._report: Report | None = None
        self._retry_at = math.inf
        self._turn_at = self._granted_at = clock.now
        """No new report is sent before `_turn_at`."""
        self._granted_serial = 0
        self._sent_at: float | None = None
        """None for a report that was sent twice, since a grant may answer either copy."""
        self._round_trips: tuple[float, ...] = ()
        self.outdated_grants = 0
        """How many grants in a row have shown the manager to have an earlier policy."""
        self.renew()

    @property
    def wake_at(self) -> float:
        return min(self._retry_at, self.lost_at)

    def renew(self) -> None:
        """Restarts the timeout after which the manager counts as lost."""
        periods = LOST_PERIODS * max(self._clock.pace.above, self._clock.pace.timeout_factor)
        self.lost_at = self._clock.now + periods * self._link_period_s

    def send(self, report: Report) -> None:
        """Sends a new report. A seat has one in every period, but must wait for its turn."""
        now, pace = self._clock.now, self._clock.pace.above
        if now < self._turn_at:
            return
        if now - self._granted_at > MISSED_PERIODS * pace * self._link_period_s:
            report = replace(report, missed_at_pace=pace)
        self._report, self._sent_at = report, now
        self._wait_for_turn((pace - 1) * self._link_period_s + self._period_s)
        # A report that comes late in a slowed round is answered at the close of the next.
        self._transmit(report, RETRY_PERIODS + 1 / pace if pace > 1 else FIRST_RETRY_PERIODS)

    def on_timer(self) -> None:
        if self._report and self._clock.now >= self._retry_at:
            self._sent_at = None
            self._transmit(self._report, RETRY_PERIODS)

    def _transmit(self, report: Report, retry_periods: float) -> None:
        now, period_s = self._clock.now, self._period_s * self._clock.pace.above
        if self.lost_at - now < (1 + RETRY_PERIODS) * period_s:
            retry_periods = LAST_RETRY_PERIODS
        self._retry_at = now + retry_periods * period_s
        self._outbox.send(self.address, report)

    def _wait_for_turn(self, wait_s: float) -> None:
        is_slowed = self._clock.pace.above > 1
        self._turn_at = self._clock.now + wait_s - self._period_s / 2 if is_slowed else -math.inf

    def round_trip_s(self) -> float | None:
        return min(self._round_trips) if len(self._round_trips) >= RTT_SAMPLES_MIN else None

    def accepts(self, grant: Grant) -> bool:
        """Records a grant, and says whether to follow it. A stale grant is only a sign of life."""
        self._clock.pace.above, self._granted_at = grant.pace, self._clock.now
        self._clock.pace.timeout_factor = grant.timeout_factor
        self.renew()
        if grant.held_s is not None:
            self._sample_round_trip(grant.report_serial, grant.held_s)
        if grant.cluster_capacity is not None:
            if grant.report_serial < self._granted_serial:
                return False
            self._granted_serial = grant.report_serial
        self._retry_at = math.inf
        self._wait_for_turn(grant.wait_s)
        return True

    def _sample_round_trip(self, serial: int, held_s: float) -> None:
        if self._sent_at is not None and self._report and self._report.serial == serial:
            seconds = max(0.0, self._clock.now - self._sent_at - held_s)
            self._round_trips = (seconds, *self._round_trips)[:RTT_SAMPLES_MAX]
            self._sent_at = None


@dataclass(eq=False)
class ReportBuilder:
    """Wraps usage in a numbered `Report`, with the digests that show what a manager must sync."""

    _ancestors: AncestorTable
    _documents: DocumentStore
    _node: LocalNode
    _inventory_digest: Callable[[], int]
    _serial: int = 0
    latest: dict[int, Report] = field(default_factory=dict)
    """By the depth of the manager that the report was for."""

    def build(self, depth: int, usage: UsageReport, seat: Seat | None) -> Report:
        """The report of a seat, or without a seat, of this member's own node."""
        self._serial += 1
        report = self.latest[depth] = Report(
            depth,
            self._serial,
            seat.term if seat else 0,
            seat.children.members() if seat else 1,
            self._ancestors.digest(depth),
            self._documents.versions,
            usage.capacity,
            usage.loads,
            usage.quota_claims,
            members_digest=seat.children.digest() if seat else 0,
            inventory_digest=seat.children.inventory_digest() if seat else self._inventory_digest(),
            disk_failing=bool(self._documents.unstored),
            released=self._node.released,
            slowest_pace=seat.slowest_pace if seat else 1,
            unmanaged=usage.unmanaged,
            contention=usage.contention,
            steps=usage.steps,
            unenforced_usage=usage.unenforced_usage,
            requests=usage.requests,
            own_cores=usage.own_cores,
            managers_only=min(seat.children.managers_only(), COUNT_MAX) if seat else 0,
        )
        return report
