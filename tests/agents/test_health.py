from rackbank.agents.daemon.health import AgentHealth
from tests.scheduling.cluster import JobCluster, need
from tests.simulated import POLICY, racks


def test_leases_have_metrics_until_jobs_are_off_and_the_last_has_ended():
    cluster = JobCluster(racks(1, 1), cpus=2)
    table = cluster.scheduler_hosts["r1n1"].scheduler.lease_table
    health = AgentHealth(cluster.members.agents["r1n1"].member, {}, lambda: table)
    assert health.lease_table() is table
    cluster.submit(need(), seconds=10)
    cluster.seconds_until(cluster.leases)
    cluster.publish("r1n1", "policy", 2, POLICY)
    assert health.lease_table() is table
    cluster.seconds_until(lambda: not cluster.leases())
    cluster.sleep(1)
    assert health.lease_table() is None
