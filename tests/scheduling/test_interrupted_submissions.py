"""A submission that fails midway leaves no copy of the job, which holds the user's environment."""

import pytest

from rackbank.scheduling import local_requests
from rackbank.scheduling.jobs import directory, server
from rackbank.scheduling.jobs.messages import JobSpec
from rackbank.sims.jobs.schedulers import USER
from tests.scheduling.cluster import JobCluster, command, need
from tests.simulated import racks


def stored(cluster):
    return {n: [*h.disk.records] for n, h in cluster.scheduler_hosts.items() if h.disk.records}


@pytest.fixture
def interrupted():
    """A job is on three disks, and the member that was about to confirm it has been killed."""
    cluster = JobCluster(racks(3, 2), cpus=2)
    submit = local_requests.SubmitJob(JobSpec("sleep", need(), command(1), 1))
    cluster.schedulers.request("r3n2", submit, lambda _: None, USER)
    while len(stored(cluster)) < 3:
        cluster.sleep(0.00002)
    cluster.members.kill("r3n2")
    return cluster


def test_copies_go_once_every_replica_says_that_the_job_never_began(interrupted):
    interrupted.members.start("r3n2")
    interrupted.seconds_until(lambda: not stored(interrupted), limit=70)
    assert not interrupted.starts


def test_copies_stay_while_a_replica_that_may_have_begun_is_away(interrupted):
    interrupted.members.start("r3n2")
    interrupted.sleep(5)
    interrupted.members.kill(away := min(stored(interrupted)))
    interrupted.sleep(70)
    assert len(stored(interrupted)) == 3
    interrupted.members.start(away)
    interrupted.seconds_until(lambda: not stored(interrupted), limit=70)


@pytest.mark.parametrize("silent", [1, 2])
def test_copies_go_though_some_replicas_never_answer(interrupted, monkeypatch, silent):
    monkeypatch.setattr(server, "UNCONFIRMED_HEARTBEATS", 6)
    monkeypatch.setattr(server, "REPLICA_TIMEOUT_HEARTBEATS", 20)
    for name in sorted(stored(interrupted), key=interrupted.running().__contains__)[:silent]:
        interrupted.members.kill(name)
    interrupted.seconds_until(lambda: stored(interrupted).keys().isdisjoint(interrupted.running()))
    assert 20 < interrupted.now < 40


def test_a_copy_that_missed_the_start_stays_while_the_others_are_away(monkeypatch):
    monkeypatch.setattr(server, "UNCONFIRMED_HEARTBEATS", 6)
    monkeypatch.setattr(server, "REPLICA_TIMEOUT_HEARTBEATS", 10)
    cluster = JobCluster(racks(1, 3), cpus=2)
    root = cluster.manager("/")
    master, other = (name for name in cluster.hosts if name != root)
    addresses = {name: cluster.hosts[name].address for name in (master, other, root)}
    with monkeypatch.context() as deaf:
        deaf.setattr(cluster.scheduler_hosts[root].scheduler.job_server, "on_message", lambda *_: 0)
        deaf.setattr(directory, "spread_replicas", lambda *_: addresses)
        job = cluster.submit(need(), seconds=5)
        cluster.members.kill(master)
        cluster.members.kill(other)
        cluster.sleep(1)
    cluster.sleep(20)
    cluster.members.start(other)
    assert cluster.finish(job)["succeeded"] == 1


def test_a_round_that_failed_is_erased_at_once():
    cluster = JobCluster(racks(2, 2), cpus=2)
    cluster.members.agents["r1n2"].disk_full = True
    jobs = {cluster.submit(need(), seconds=1) for _ in range(6)}
    cluster.sleep(1)
    assert {job for each in stored(cluster).values() for job in each} == jobs
