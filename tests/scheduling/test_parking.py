"""Long queues of waiting jobs, in the simulator."""

from dataclasses import replace

import pytest

from rackbank.scheduling import limits, links, local_requests
from rackbank.scheduling.jobs import directory, parking, reporter, server
from rackbank.scheduling.jobs.directory import JobDirectory
from rackbank.scheduling.leases import messages
from rackbank.scheduling.leases.messages import HeartbeatResponse
from tests.scheduling.cluster import G, JobCluster, M, need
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
    return {job for each in servers(cluster) for job in each.masters}


def filled(nodes):
    """A cluster, the job that fills it, and a request for all of a node's CPUs."""
    cluster = JobCluster(racks(1, nodes))
    capacity = cluster.scheduler_hosts["r1n1"].scheduler.lease_table.spec.capacity
    whole = need(cpus=capacity.millicores / 1000)
    filler = cluster.submit(whole, tasks=nodes)
    cluster.seconds_until(lambda: len(cluster.leases()) == nodes)
    return cluster, filler, whole


def queued(nodes):
    """A cluster that one job fills, and the jobs that wait. Each needs a whole node."""
    cluster, filler, whole = filled(nodes)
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
    assert all(set(jobs) <= each.unfinished.keys() for each in servers(cluster))
    cluster.seconds_until(lambda: jobs[-1] not in with_masters(cluster), 30)
    run_all(cluster, filler, jobs)


def test_parked_jobs_wake_under_a_root_that_knows_nothing_of_parking(monkeypatch):
    cluster, filler, jobs = queued(3)
    record = JobDirectory._record

    def as_in_release_0_5(self, name, summary):
        return record(self, name, replace(summary, copy=None, queue=None))

    monkeypatch.setattr(JobDirectory, "_record", as_in_release_0_5)
    cluster.scheduler_hosts[cluster.manager("/")].scheduler.allocator = None
    cluster.seconds_until(lambda: with_masters(cluster) == {filler, *jobs}, 30)


@pytest.mark.parametrize("kind", ["input", "together", "after"])
def test_jobs_of_every_kind_are_parked_and_then_run(kind):
    cluster, filler, whole = filled(3)
    if kind == "after":  # Their masters journal that it has succeeded.
        cluster.request(local_requests.CancelJob(filler))
        cluster.finish(first := cluster.submit(whole, seconds=1))
        filler = cluster.submit(whole, tasks=3)
    wanted = replace(whole, together=kind == "together")
    fields = {"inputs": cluster.archived(1, M)} if kind == "input" else {}
    fields |= {"after": (first,)} if kind == "after" else {}
    jobs = [cluster.submit(wanted, seconds=1, **fields) for _ in range(QUEUED)]
    cluster.seconds_until(lambda: with_masters(cluster) == {filler, *jobs[: 3 + SPARE]}, 30)
    run_all(cluster, filler, jobs)


def test_jobs_that_differ_in_memory_are_parked_but_one_that_fits_still_starts():
    cluster = JobCluster(racks(1, 1))
    cpus, memory = cluster.scheduler_hosts["r1n1"].scheduler.lease_table.spec.capacity
    cluster.submit(need(cpus=cpus / 2000, memory=memory - G))
    large = [cluster.submit(need(cpus=cpus / 2000, memory=2 * G + n * M)) for n in range(QUEUED)]
    cluster.seconds_until(lambda: large[-1] not in with_masters(cluster), 10)
    small = cluster.submit(need(cpus=cpus / 2000, memory=G), seconds=1)
    cluster.scheduler_hosts["r1n1"].scheduler.job_server._stop_master(small)
    assert cluster.finish(small, 20)["state"] == "succeeded"


@pytest.mark.parametrize("has_failed", [False, True])
def test_jobs_that_wait_for_another_are_parked_until_it_ends(has_failed):
    cluster = JobCluster(racks(1, 3))
    first = cluster.submit(need(), seconds=40)
    jobs = [cluster.submit(need(), seconds=1, after=(first,)) for _ in range(QUEUED)]
    cluster.seconds_until(lambda: with_masters(cluster) == {first, *jobs[:SPARE]}, 10)
    listed = cluster.request(local_requests.ListJobs(100))["jobs"]
    for shown in (listed[-1], cluster.job(jobs[-1])):
        assert shown["reason"] == f"it waits for job {first} to succeed"
    if has_failed:
        cluster.request(local_requests.CancelJob(first))
    states = {cluster.finish(job, 60)["state"] for job in jobs}
    assert states == {"failed" if has_failed else "succeeded"}
    assert len(cluster.starts) == 1 + QUEUED * (not has_failed)


def test_a_parked_job_remembers_that_a_forgotten_dependency_succeeded(monkeypatch):
    monkeypatch.setattr(limits, "FINISHED_JOBS_MAX", QUEUED + 1)
    cluster = JobCluster(racks(1, 3))
    early, late = cluster.submit(need(), seconds=20), cluster.submit(need(), seconds=100)
    jobs = [cluster.submit(need(), seconds=1, after=(early, late)) for _ in range(QUEUED)]
    cluster.finish(early)
    for _ in range(QUEUED + 1):
        cluster.finish(cluster.submit(need(), seconds=0.1))
    assert not any(early in each.finished for each in servers(cluster))
    assert jobs[-1] not in with_masters(cluster)
    for name in cluster.running():
        cluster.members.kill(name)
        cluster.members.start(name)
    cluster.seconds_until(lambda: all(map(cluster.times_started, jobs)), 200)


def test_a_takeover_and_a_restart_wake_no_deep_job_and_list_the_queue_in_pieces(monkeypatch):
    monkeypatch.setattr(reporter, "SUMMARIES_PER_MESSAGE", 2)
    monkeypatch.setattr(server, "RECOVERED_AWAKE", 0)
    cluster, filler, jobs = queued(3)
    sizes, woken, on_sync = set(), set(), JobDirectory.on_sync

    def spy(self, sync):
        sizes.add(len(sync.summaries))
        woken.update(each.id for each in sync.summaries if not each.copy.is_parked)
        on_sync(self, sync)

    cluster.sleep(3)
    monkeypatch.setattr(JobDirectory, "on_sync", spy)
    cluster.members.kill(root := cluster.manager("/"))
    assert len(cluster.request(local_requests.ListJobs(100))["jobs"]) == 1 + QUEUED
    cluster.members.start(root)
    cluster.sleep(20)
    assert max(sizes) == 2
    assert woken == {filler, *jobs[: 3 + SPARE]}
    run_all(cluster, filler, jobs)


def test_a_long_list_comes_in_pages(monkeypatch):
    monkeypatch.setattr(directory, "JOBS_PER_PAGE", 5)
    cluster, _, jobs = queued(1)
    pages, cursor = [], None
    while cursor or not pages:
        request = local_requests.ListJobs(QUEUED - 5 * len(pages), is_paged=True, cursor=cursor)
        reply = cluster.request(request)
        pages.append([job["id"] for job in reply["jobs"]])
        cursor = reply.get("cursor")
    assert pages == [jobs[7:], jobs[2:7], jobs[:2]]


def test_a_waiting_jobs_command_is_only_on_the_disk():
    cluster, _, jobs = queued(3)
    for each in servers(cluster):
        specs = [replica.job.spec for replica in each.unfinished.values()]
        specs += [master._spec for job, master in each.masters.items() if job in jobs]
        assert {spec.command.argv for spec in specs} == {()}
    shown = cluster.request(local_requests.FollowJob(jobs[-1], detail="command"))
    assert shown["spec"]["command"][0] == (b"sleep", b"1")


@pytest.mark.parametrize("nodes", [1, 3])
def test_a_record_that_vanishes_is_replaced_or_else_fails_its_job(nodes):
    cluster, filler, jobs = queued(nodes)
    name = cluster.job(jobs[0])["master"]
    del cluster.scheduler_hosts[name].disk.records[jobs[0]]
    run_all(cluster, filler, jobs[1:])
    ended = cluster.finish(jobs[0])
    assert ended["state"] == ("failed" if nodes == 1 else "succeeded")
    assert ("command was lost" in ended["failure"]) == (nodes == 1)


def test_a_job_too_large_to_decode_between_periods_is_stored_and_run(monkeypatch):
    monkeypatch.setattr(links, "LARGE_REQUEST_BYTES", 100)
    cluster = JobCluster(racks(1, 3))
    assert cluster.finish(cluster.submit(need(), seconds=1))["state"] == "succeeded"


def test_a_root_of_release_0_5_is_sent_each_members_jobs_in_one_message(monkeypatch):
    monkeypatch.setattr(reporter, "SUMMARIES_PER_MESSAGE", 2)
    cluster, filler, jobs = queued(1)
    syncs, on_sync = [], directory.JobDirectory.on_sync
    monkeypatch.setattr(
        directory.JobDirectory, "on_sync", lambda *both: (syncs.append(both[1]), on_sync(*both))
    )
    monkeypatch.setattr(messages, "HeartbeatResponse", lambda *new: HeartbeatResponse(*new[:3]))
    cluster.members.start("r1n1")
    cluster.seconds_until(lambda: any(sync.whole for sync in syncs))
    wholes = [{each.id for each in sync.summaries} for sync in syncs if sync.whole]
    assert wholes == [{filler, *jobs}]
