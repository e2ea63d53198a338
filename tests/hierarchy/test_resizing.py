"""A node whose CPUs come and go, in the simulator."""

from dataclasses import replace

import pytest

from rackbank.scheduling.resources import millicores_of
from tests.scheduling.cluster import JobCluster
from tests.simulated import racks


@pytest.mark.parametrize("name", ["r1n1", "r2n1", "r2n3"], ids=["root", "manager", "node"])
def test_a_new_size_reaches_status_and_the_scheduler_and_deposes_nobody(name, monkeypatch):
    cluster = JobCluster(racks(2, 3), cpus=8)
    changes = len(cluster.members.manager_changes)
    machine = cluster.hosts[name].machine
    measure = type(machine).measure
    monkeypatch.setattr(
        type(machine), "measure", lambda m, at: replace(measure(m, at), cpus=m.cpus)
    )
    for cpus in (3, 12):
        machine.cpus = cpus
        cluster.run(4)
        listed = {each["name"]: each for each in cluster.status("r1n2")["members"]}
        assert (listed[name]["cpus"], listed[name]["incarnation"]) == (cpus, 1)
        assert {each["state"] for each in listed.values()} == {"alive"}
        pool = cluster.scheduler_hosts["r1n1"].scheduler.allocator.pool
        assert pool.total.millicores == millicores_of(40 + cpus)
    assert len(cluster.members.manager_changes) == changes
