"""An agent's local state, for its health checks and metrics."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from rackbank.banking.measure import Measurement
from rackbank.banking.weights import Controls
from rackbank.hierarchy.member import Member

if TYPE_CHECKING:
    from rackbank.scheduling.leases.table import LeaseTable

GetLeases = Callable[[], "LeaseTable | None"]
"""Returns None until jobs are enabled."""

STALLED_PERIODS = 10
STALLED_S_MIN = 5.0


class AgentHealth:
    """The latest measurement and controls. The driver updates them, and HTTP routes read them."""

    def __init__(self, member: Member, drops: Mapping[str, int], lease_table: GetLeases) -> None:
        self.member, self.drops, self._lease_table = member, drops, lease_table
        self.measurement = Measurement(0.0, {})
        self.measured_at = time.monotonic()
        self.used_s: dict[str, float] = {}
        """CPU time by class, since the agent started or the class first ran here."""
        self.used_s_by_template = defaultdict[str, float](float)
        """The same for all a template's instances, including those that have gone."""
        self.controls: Controls | None = None

    def record(self, measurement: Measurement) -> None:
        now = time.monotonic()
        self.used_s = {
            name: self.used_s.get(name, 0.0) + reading.usage * (now - self.measured_at)
            for name, reading in measurement.readings.items()
        }
        for name, reading in measurement.readings.items():
            if reading.usage and (template := self.template_of(name)):
                self.used_s_by_template[template] += reading.usage * (now - self.measured_at)
        self.measurement, self.measured_at = measurement, now

    def lease_table(self) -> "LeaseTable | None":
        """None while jobs are off, once the last lease has ended."""
        table = self._lease_table()
        return table if table and (table.permissions.jobs_enabled or table.leases) else None

    def template_of(self, name: str) -> str | None:
        """The template of an instance, under the policy in force."""
        found = self.member.documents.policy.find(name)
        return found.template if found else None

    def why_not_live(self) -> str | None:
        silence_s = time.monotonic() - self.measured_at
        if silence_s > max(STALLED_S_MIN, STALLED_PERIODS * self.member.measures_every_s):
            return f"this agent has measured nothing for {silence_s:.0f} s; restart it"
        return None

    def why_not_ready(self) -> str | None:
        advice = "this member is looking for its manager; if that lasts, run `rackbank doctor`"
        return self.why_not_live() or (None if self.member.in_tree else advice)
