"""A few of the seeded schedules of VMs, and proof that their check can fail."""

import pytest

from rackbank.scheduling.vms.handover import HandoverCoordinator
from tests.failures.vm_schedules import VmSchedule


@pytest.mark.parametrize("seed", range(12))
def test_no_guest_runs_twice_through_random_faults(seed):
    VmSchedule(seed).run()


@pytest.mark.slow
def test_the_schedules_catch_a_primary_that_gives_up_on_a_silent_target(monkeypatch):
    monkeypatch.setattr(
        HandoverCoordinator, "resolve", lambda self, vm, **_: self._clear_target(vm)
    )

    def run_all():
        for seed in range(200):
            VmSchedule(seed).run()

    with pytest.raises(AssertionError, match=r"runs twice|outdated memory"):
        run_all()
