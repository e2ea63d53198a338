"""Long queues of waiting jobs, in the simulator."""

from dataclasses import replace

import pytest

from rackbank.scheduling import local_requests
from rackbank.scheduling.jobs import parking
from rackbank.scheduling.jobs.directory import JobDirectory
from tests.scheduling.cluster import JobCluster, need
from tests.scheduling.retiring import retire
from tests.simulated import racks

QUEUED, SPARE = 12, 2


@pytest.fixture(autouse=True)
def short_heads(monkeypatch):
    monkeypatch.setattr(parking, "SPARE_JOBS", SPARE)
    monkeypatch.setattr(parking, "SPARE_JOBS_MIN", SPARE)


def servers(cluster):
    return [cluster.scheduler_hosts[name].scheduler.job_server for name in cluster.running()]


def with_masters(cluster):
    return {job for server in servers(cluster) for job in server.masters}


def queued(nodes):
    """A cluster that one job fills, and the jobs that wait. Each needs a whole node."""
    cluster = JobCluster(racks(1, nodes))
    capacity = cluster.scheduler_hosts["r1n1"].scheduler.lease_table.spec.capacity
    whole = need(cpus=capacity.millicores / 1000)
    filler = cluster.submit(whole, tasks=nodes)
    cluster.seconds_until(lambda: len(cluster.leases()) == nodes)
    jobs = [cluster.submit(whole, seconds=1) for _ in range(QUEUED)]
    cluster.seconds_until(lambda: with_masters(cluster) == {filler, *jobs[: nodes + SPARE]}, 10)
    return cluster, filler, jobs


def run_all(cluster, filler, jobs):
    cluster.request(local_requests.CancelJob(filler))
    assert [cluster.finish(job, 60)["state"] for job in jobs] == ["succeeded"] * len(jobs)
    assert all(cluster.times_started(job) == {0: 1} for job in jobs)


@pytest.mark.parametrize("nodes", [1, 3])
def test_jobs_deep_in_a_queue_have_no_master_until_their_turn_is_near(nodes):
    cluster, filler, jobs = queued(nodes)
    awake = with_masters(cluster)
    cluster.sleep(15)
    assert with_masters(cluster) == awake
    listed = cluster.request(local_requests.ListJobs(100))["jobs"]
    assert [each["id"] for each in listed] == [filler, *jobs]
    for shown in (listed[-1], cluster.job(jobs[-1])):
        assert shown["state"] == "waiting"
        assert "behind its user's earlier jobs" in shown["reason"]
    run_all(cluster, filler, jobs)
    if nodes == 1:
        assert [start.owner for start in cluster.starts] == [filler, *jobs]


@pytest.mark.parametrize("nodes", [1, 3])
def test_a_parked_job_is_cancelled_promptly_and_by_a_majority(nodes):
    cluster, _, jobs = queued(nodes)
    cluster.sleep(15)
    began = cluster.now
    assert cluster.request(local_requests.CancelJob(jobs[-1]))["state"] == "cancelled"
    assert cluster.now - began < 3
    cluster.sleep(2)
    assert not any(each.finished[jobs[-1]].record.is_provisional for each in servers(cluster))


@pytest.mark.parametrize("nodes", [1, 3])
def test_a_queue_is_parked_again_and_then_runs_after_the_root_restarts(nodes):
    cluster, filler, jobs = queued(nodes)
    cluster.members.kill(root := cluster.manager("/"))
    cluster.sleep(3)
    cluster.members.start(root)
    cluster.sleep(25)
    assert with_masters(cluster) == {filler, *jobs[: nodes + SPARE]}
    run_all(cluster, filler, jobs)


def test_parked_jobs_get_new_replicas_when_a_member_is_retired():
    cluster, filler, jobs = queued(4)
    gone = next(name for name in cluster.job(jobs[-1])["holders"] if name != cluster.running()[-1])
    retire(cluster, gone)
    assert all(set(jobs) <= server.unfinished.keys() for server in servers(cluster))
    cluster.seconds_until(lambda: jobs[-1] not in with_masters(cluster), 30)
    run_all(cluster, filler, jobs)


def test_parked_jobs_wake_under_a_root_that_knows_nothing_of_parking(monkeypatch):
    cluster, filler, jobs = queued(3)
    record = JobDirectory._record

    def as_in_release_0_5(self, name, summary):
        record(self, name, replace(summary, copy=None, queue=None))

    monkeypatch.setattr(JobDirectory, "_record", as_in_release_0_5)
    cluster.scheduler_hosts[cluster.manager("/")].scheduler.allocator = None
    cluster.seconds_until(lambda: with_masters(cluster) == {filler, *jobs}, 30)
