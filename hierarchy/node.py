"""The bottom of the tree, where each period starts and ends: one member's own CPUs."""

from dataclasses import dataclass

from rackbank.banking.measure import Measurement
from rackbank.banking.node import NodeController, ReportBasis
from rackbank.banking.reports import Allocation
from rackbank.banking.water_filling import clamp
from rackbank.hierarchy.documents.modes import Mode
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.events import Enforce, Measure
from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.settings import MemberClock, MemberSettings
from rackbank.hierarchy.tree.manager import ReportUp, merge_grant
from rackbank.hierarchy.wire.codec import is_last_part
from rackbank.hierarchy.wire.messages import Grant

HOLD_PERIODS = 8
"""Without tickets a node keeps its weights this long, which outlasts a takeover. Then it moves
gradually to plain weights."""
SHORTEST_PERIODS = 0.5
"""A change of phase must not leave a measurement so short that it is mostly noise."""
REPORTS_KEPT = 4


@dataclass(eq=False)
class LocalNode:
    """Has the CPUs measured each period, reports their usage, and enforces the grant that follows.

    `NodeController` does the arithmetic, and this class decides when. Until its first grant a node
    enforces nothing, unless new work arrives or no grant comes at all, so that a restart doesn't
    disturb running work.
    """

    _settings: MemberSettings
    _clock: MemberClock
    _outbox: MemberOutbox
    _documents: DocumentStore

    def __post_init__(self) -> None:
        self.released = False
        """Whether `rackbank release` has stopped enforcement here, as of the last measurement."""
        self._controller = NodeController(self._settings.cpus)
        self._reported: dict[int, ReportBasis] = {}
        """By the report's serial, since a grant may answer an earlier report than the last."""
        self._allocation: Allocation | None = None
        self.period_s = self._settings.period_s
        """The time between measurements, so that each covers all the time since the last report."""

    @property
    def mode(self) -> Mode:
        return "observe" if self.released else self._documents.modes.of(self._settings.name)

    @property
    def cluster_capacity(self) -> float:
        return self._allocation.cluster_capacity if self._allocation else 0.0

    @property
    def granted_shares(self) -> dict[str, tuple[float, float]]:
        return self._allocation.shares if self._allocation else {}

    def start(self) -> None:
        self._measured_at = self._granted_at = self._clock.now
        self.wake_at = self._clock.now + self._settings.period_s

    def on_timer(self) -> None:
        if self._clock.now >= self.wake_at:
            self._measured_at = self._clock.now
            self._measure_at(self.wake_at + self.period_s)
            self._outbox.emit(Measure())

    def on_measured(self, measurement: Measurement, report_up: ReportUp) -> None:
        self.released = measurement.released
        mode, modes = self.mode, self._documents.modes
        period_s = max(self.period_s, self._clock.pace.slowest * self._settings.period_s)
        grants_overdue = self._clock.now - self._granted_at > HOLD_PERIODS * period_s
        report, basis = self._controller.report(
            self._documents.policy,
            measurement,
            elapsed_s=self.period_s,
            # In a rollout by stages, the nodes that bank share the tickets among themselves.
            wants_tickets=mode == "banking" or not (modes.overrides or self.released),
            wants_quotas=mode != "observe",
            grants_overdue=grants_overdue,
            takes_turns=self.period_s > self._settings.period_s,
        )
        if grants_overdue:
            self._enforce()
        self._reported[report_up(self._settings.rack_depth, report)] = basis
        if len(self._reported) > REPORTS_KEPT:
            del self._reported[next(iter(self._reported))]

    def on_grant(self, grant: Grant) -> None:
        self.period_s = grant.pace * self._settings.period_s
        self._measure_at(self._clock.now + grant.wait_s)
        allocation = self._allocation = merge_grant(self._allocation, grant)
        basis = self._reported.get(grant.report_serial)
        if grant.cluster_capacity is None or not (allocation and basis):
            return
        if is_last_part(grant.span):
            self._granted_at = self._clock.now
            banking = self.mode == "banking"
            self._controller.apply_grant(self._documents.policy, allocation, basis, banking=banking)
            self._enforce()

    def on_work_arrived(self, name: str) -> None:
        left_s, whole_s = self.wake_at - self._clock.now, self.wake_at - self._measured_at
        self._controller.add_class(name, clamp(left_s / whole_s, 0.0, 1.0))
        self._enforce()

    def _measure_at(self, at: float) -> None:
        period_s = self._settings.period_s
        while at < self._measured_at + SHORTEST_PERIODS * period_s:
            at += period_s
        self.wake_at = at

    def _enforce(self) -> None:
        policy = self._documents.policy
        controls = None if self.mode == "observe" else self._controller.controls(policy)
        self._outbox.emit(Enforce(controls))
