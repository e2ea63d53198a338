"""A few of the seeded schedules of VMs, and proof that their check can fail."""

import pytest

from rackbank.scheduling.vms.handover import HandoverCoordinator
from rackbank.scheduling.vms.messages import InstanceFailed
from tests.failures.vm_schedules import VmSchedule
from tests.scheduling.cluster import Refused


@pytest.mark.parametrize("seed", range(12))
def test_no_guest_runs_twice_through_random_faults(seed):
    VmSchedule(seed).run()


def test_a_record_reaches_a_disk_that_was_full():
    VmSchedule(38).without("split_a_pair").run()


def test_a_record_reaches_a_disk_that_was_full_when_its_primary_restarted():
    VmSchedule(3318).run()


@pytest.mark.slow
def test_the_schedules_catch_a_primary_that_gives_up_on_a_silent_target(monkeypatch):
    def give_up(self, vm, **_):
        return self._clear_target(vm, InstanceFailed("assumed"))

    monkeypatch.setattr(HandoverCoordinator, "resolve", give_up)

    def complaints():
        """The fault breaks other invariants too, in schedules that may come first."""
        for seed in range(200):
            try:
                VmSchedule(seed).run()
            except (AssertionError, Refused) as error:
                yield str(error)

    assert any("runs twice" in each or "outdated memory" in each for each in complaints())
