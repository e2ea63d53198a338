"""Writes the quota or the ceiling of one of rackbank's own class cgroups."""

import time

from rackbank.agents.cgroups.cgroup import Cgroup, tightest_quota
from rackbank.banking import bandwidth
from rackbank.banking.bandwidth import Bandwidth, QuotaDrift


class ClassQuota:
    """The limit that a `max` puts on one class's cgroup. Its methods raise `OSError`."""

    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self._drift = QuotaDrift()
        self.is_set = cgroup.quota() is not None
        """Whether rackbank set the quota. A quota that was there at start-up counts as ours."""

    def apply(self, quota: float | None, ceiling: float | None, node_cpus: float) -> None:
        """Takes the class's entries in `Controls`. A limit of the whole node or more isn't set."""
        if quota is not None and quota < node_cpus:
            self._apply_quota(quota, node_cpus)
        elif quota is None and ceiling is not None and ceiling < node_cpus:
            if not bandwidth.keeps_ceiling(self._written(), ceiling, bandwidth.CEILING_BAND):
                self._write(Bandwidth.of_ceiling(ceiling))
        elif self.is_set:
            self._cgroup.set_quota(None)
            self.is_set = False

    def _apply_quota(self, cpus: float, node_cpus: float) -> None:
        written, wanted = self._written(), Bandwidth.of_quota(cpus)
        if written and not bandwidth.replaces_ceiling(written, wanted):
            refill_s = written.refill_s(min(node_cpus, len(self._cgroup.thread_ids())))
            short_cpus = wanted.cpus - written.cpus
            if not self._drift.is_worth_writing(time.monotonic(), short_cpus, refill_s):
                return
        self._write(wanted)

    def _written(self) -> Bandwidth | None:
        """Read from the file, so a quota that something else changed is repaired."""
        cpus = self._cgroup.quota() if self.is_set else None
        return None if cpus is None else Bandwidth(cpus, self._cgroup.quota_period_usec())

    def _write(self, wanted: Bandwidth) -> None:
        fitted = wanted.beneath(tightest_quota(self._cgroup.parent())[0])
        self._cgroup.set_quota(fitted.cpus, fitted.period_usec)
        self._drift.reset()
        self.is_set = True
