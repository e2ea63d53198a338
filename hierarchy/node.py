"""A member's own CPUs: measure each period, report, and enforce what the grant says.

Until its first grant a member enforces nothing, unless new work arrives or no grant comes at all,
so a restart doesn't disturb running work.
"""

from rackbank.banking.manager import Allotment
from rackbank.banking.node.measuring import Measurement
from rackbank.banking.node.step import NodeController, ReportBasis
from rackbank.hierarchy.context import Context
from rackbank.hierarchy.events import Enforce, Measure
from rackbank.hierarchy.signed.mode import Mode
from rackbank.hierarchy.tree.seat import ReportUp, merge_grant
from rackbank.hierarchy.wire.codec import is_last_part
from rackbank.hierarchy.wire.messages import Grant

HOLD_PERIODS = 8
"""Without tickets a node keeps its weights this long, which outlasts a takeover. Then it eases
to plain weights."""
SHORTEST_PERIODS = 0.5
"""A change of phase must not leave a measurement so short that it is mostly noise."""
REPORTS_KEPT = 4


class Node:
    __slots__ = (
        "_allotment",
        "_context",
        "_controller",
        "_granted_at",
        "_measured_at",
        "_reported",
        "wake_at",
    )

    def __init__(self, context: Context) -> None:
        self._context = context
        self._controller = NodeController(context.card.cpus)
        self._reported: dict[int, ReportBasis] = {}
        """By the report's serial, since a grant may answer an earlier one than the last."""
        self._allotment: Allotment | None = None

    @property
    def mode(self) -> Mode:
        context = self._context
        return "observe" if context.released else context.shelf.modes.of(context.card.name)

    @property
    def cluster_capacity(self) -> float:
        return self._allotment.cluster_capacity if self._allotment else 0.0

    def start(self) -> None:
        self._measured_at = self._granted_at = self._context.now
        self.wake_at = self._context.now + self._context.period_s

    def on_timer(self) -> None:
        context = self._context
        if context.now >= self.wake_at:
            self._measured_at = context.now
            self._measure_at(self.wake_at + context.period_s)
            context.effects.append(Measure())

    def on_measured(self, measurement: Measurement, report_up: ReportUp) -> None:
        context = self._context
        context.released = measurement.released
        mode, modes = self.mode, context.shelf.modes
        grants_overdue = context.now - self._granted_at > HOLD_PERIODS * context.period_s
        report, basis = self._controller.report(
            context.shelf.policy,
            measurement,
            # In a rollout by stages, the nodes that bank share the tickets among themselves.
            wants_tickets=mode == "banking" or not (modes.exceptions or context.released),
            wants_quotas=mode != "observe",
            grants_overdue=grants_overdue,
        )
        if grants_overdue:
            self._enforce()
        self._reported[report_up(len(context.domains) - 1, report)] = basis
        if len(self._reported) > REPORTS_KEPT:
            del self._reported[next(iter(self._reported))]

    def on_grant(self, grant: Grant) -> None:
        context = self._context
        self._measure_at(context.now + grant.wait_s)
        allotment = self._allotment = merge_grant(self._allotment, grant)
        basis = self._reported.get(grant.answers)
        if grant.cluster_capacity is None or not (allotment and basis):
            return
        if is_last_part(grant.span):
            self._granted_at = context.now
            banking = self.mode == "banking"
            self._controller.apply_grant(context.shelf.policy, allotment, basis, banking=banking)
            self._enforce()

    def on_work_arrived(self, name: str) -> None:
        self._controller.add_class(name)
        self._enforce()

    def _measure_at(self, at: float) -> None:
        period_s = self._context.period_s
        while at < self._measured_at + SHORTEST_PERIODS * period_s:
            at += period_s
        self.wake_at = at

    def _enforce(self) -> None:
        policy = self._context.shelf.policy
        controls = None if self.mode == "observe" else self._controller.controls(policy)
        self._context.effects.append(Enforce(controls))
