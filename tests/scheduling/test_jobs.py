import gc
import tracemalloc

import pytest

from rackbank.scheduling import limits, local_requests
from rackbank.scheduling.events import MessagesReceived
from rackbank.scheduling.jobs import journal, replication
from rackbank.scheduling.jobs.journal import common_length
from rackbank.scheduling.jobs.master import JobMaster
from rackbank.scheduling.jobs.tasks import TaskArray
from rackbank.scheduling.leases.messages import CreateLease, Lease, User
from rackbank.scheduling.leases.task_queue import TaskEnded
from rackbank.scheduling.resources import Resources
from rackbank.sims.jobs.schedulers import USER
from tests.scheduling.cluster import G, JobCluster, Refused, need
from tests.simulated import racks


@pytest.fixture
def cluster():
    return JobCluster(racks(3, 2), cpus=2)


def midway(cluster, tasks=120, seconds=1):
    job = cluster.submit(need(), tasks, seconds)
    cluster.sleep(3.3)
    return job, cluster.job(job)


def holding(cluster, job):
    return {name for name, post in cluster.scheduler_hosts.items() if job in post.disk.records}


def test_a_job_is_on_three_disks_in_three_racks_before_its_id_is_given(cluster):
    job = cluster.submit(need())
    assert {name[:2] for name in holding(cluster, job)} == {"r1", "r2", "r3"}


def test_a_finished_jobs_master_is_freed_without_the_collector(cluster):
    def masters():
        return sum(isinstance(each, JobMaster) for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = masters()
        job, _ = midway(cluster, tasks=60)
        assert masters() == before + 1
        cluster.finish(job)
        cluster.sleep(10)
        assert masters() == before
    finally:
        gc.enable()


def test_a_member_that_has_just_died_or_has_a_full_disk_is_passed_over(cluster):
    cluster.members.kill("r2n1")
    cluster.members.agents["r3n1"].disk_full = True
    jobs = [cluster.submit(need(), seconds=1) for _ in range(6)]
    for job in jobs:
        assert len(holding(cluster, job)) == 3
        assert cluster.finish(job)["succeeded"] == 1
    cluster.sleep(20)
    assert {start.owner for start in cluster.starts} == set(jobs)


@pytest.mark.parametrize("victim", ["root", "master", "replica"])
def test_no_task_is_repeated_when_an_agent_dies_and_comes_back(cluster, victim):
    job, found = midway(cluster)
    others = [name for name in found["holders"] if name != found["master"]]
    name = {"root": cluster.manager("/"), "master": found["master"], "replica": others[0]}[victim]
    cluster.members.kill(name)
    cluster.sleep(4)
    cluster.members.start(name)
    assert cluster.finish(job)["succeeded"] == 120
    assert cluster.times_started(job) == dict.fromkeys(range(120), 1)


@pytest.mark.parametrize("victim", ["root", "master", "worker"])
def test_only_what_ran_on_a_machine_that_is_lost_is_run_again(cluster, victim):
    job, found = midway(cluster)
    worker = next(name for name in cluster.hosts if name not in found["holders"])
    name = {"root": cluster.manager("/"), "master": found["master"], "worker": worker}[victim]
    cluster.schedulers.crash(name)
    running = [start.task for start in cluster.starts if start.node == name][-2:]
    assert cluster.finish(job, limit=30)["succeeded"] == 120
    assert {task for task, n in cluster.times_started(job).items() if n > 1} == set(running)


def test_a_long_task_runs_on_through_a_change_of_master(cluster):
    job = cluster.submit(need(), 12, seconds=100)
    cluster.sleep(2)
    for _ in range(3):
        cluster.members.kill(master := cluster.job(job)["master"])
        cluster.sleep(9)
        cluster.members.start(master)
        cluster.sleep(5)
    assert cluster.finish(job)["succeeded"] == 12
    assert set(cluster.times_started(job).values()) == {1}


def test_only_the_side_with_two_replicas_runs_a_job(cluster):
    job, found = midway(cluster, 400)
    cluster.partition([name for name in cluster.hosts if name[:2] == found["master"][:2]])
    cluster.sleep(15)
    masters = [
        name for name, post in cluster.scheduler_hosts.items() if post.scheduler.job_server.masters
    ]
    (master,) = masters
    assert master[:2] != found["master"][:2]
    cluster.heal()
    assert cluster.finish(job)["succeeded"] == 400


def test_a_node_refuses_a_second_root_the_room_that_it_gave_the_first(cluster):
    address = cluster.hosts["r1n2"].address
    for root in ("r2n1", "r3n1"):
        lease = Lease(root, "owner", "a", Resources(1500, G), "r1n2", address)
        booking = MessagesReceived(cluster.hosts[root].address, [CreateLease(lease, USER, 30)])
        cluster.schedulers.deliver(cluster.scheduler_hosts["r1n2"], booking)
    assert [lease.id for lease in cluster.leases()] == ["r2n1"]


def test_a_replica_that_is_behind_gets_no_vote(cluster, monkeypatch):
    job, found = midway(cluster, 400)
    behind, ahead = (name for name in found["holders"] if name != found["master"])
    cluster.members.kill(behind)
    cluster.sleep(5)
    cluster.members.kill(found["master"])
    cluster.members.start(behind)
    with monkeypatch.context() as modest:
        modest.setattr(cluster.scheduler_hosts[ahead].scheduler.job_server, "_campaigning", {job})
        cluster.sleep(20)
        assert cluster.schedulers.logged["master_began"] == 1
    cluster.seconds_until(
        lambda: cluster.scheduler_hosts[ahead].scheduler.job_server.masters, limit=10
    )


def test_a_job_waits_for_a_second_replica_and_says_so(cluster):
    job, found = midway(cluster)
    for name in found["holders"][:2]:
        cluster.members.kill(name)
    cluster.sleep(20)
    assert "it has no master" in cluster.job(job)["reason"]
    cluster.members.start(found["holders"][1])
    assert cluster.finish(job)["succeeded"] == 120


def test_a_job_outlives_a_power_cut(cluster):
    job, found = midway(cluster)
    for name in cluster.hosts:
        cluster.schedulers.crash(name)
    for name in cluster.hosts:
        cluster.members.start(name)
    cluster.sleep(5)
    assert cluster.finish(job)["succeeded"] == 120
    assert sum(cluster.times_started(job).values()) == 120 + found["running"]


def test_a_replica_that_lost_its_disk_is_given_the_job_again(cluster):
    job, found = midway(cluster, 400)
    name = next(each for each in found["holders"] if each != found["master"])
    cluster.members.wipe(name)
    cluster.members.start(name)
    cluster.sleep(8)
    cluster.schedulers.crash(found["master"])
    assert cluster.finish(job)["succeeded"] == 400


def test_a_replica_that_missed_the_end_catches_up(cluster):
    job, found = midway(cluster)
    name = next(each for each in found["holders"] if each != found["master"])
    cluster.members.kill(name)
    cluster.finish(job)
    cluster.members.start(name)
    cluster.seconds_until(lambda: cluster.scheduler_hosts[name].disk.records[job].final, limit=15)
    assert (
        len({bytes(cluster.scheduler_hosts[each].disk.journals[job]) for each in found["holders"]})
        == 1
    )


def test_retries_and_time_limits(cluster):
    cluster.code_of = lambda start: int(
        cluster.times_started(start.owner)[start.task] <= start.task
    )
    found = cluster.finish(job := cluster.submit(need(), 4, seconds=1, retries=2))
    assert (found["state"], found["succeeded"], found["failed"]) == ("failed", 3, 1)
    assert cluster.times_started(job) == {0: 1, 1: 2, 2: 3, 3: 3}
    assert "time limit" in cluster.finish(cluster.submit(need(), time_limit_s=2))["failure"]


@pytest.mark.parametrize("limit", [3, 10, 20, 50])
def test_parallel_bounds_the_tasks_at_once(limit):
    cluster = JobCluster(racks(5, 4), cpus=4)
    cluster.submit(need(), 100, parallel=limit)
    cluster.sleep(3)
    assert len(cluster.starts) == len(cluster.leases()) == limit


def test_a_replica_that_is_cut_off_from_the_others_is_not_believed(cluster):
    job, found = midway(cluster, 400)
    others = [name for name in found["holders"] if name != found["master"]]
    cluster.via = next(name for name in cluster.hosts if name not in found["holders"])
    cluster.cut([found["master"]], others)
    assert cluster.finish(job, limit=100)["succeeded"] == 400


def test_a_replica_that_is_far_behind_is_served_from_the_disk(cluster, monkeypatch):
    monkeypatch.setattr(replication, "_TAIL_BYTES_MAX", 101)
    job, found = midway(cluster, 400)
    cluster.members.kill(name := next(n for n in found["holders"] if n != found["master"]))
    cluster.sleep(5)
    cluster.members.start(name)
    cluster.finish(job)
    assert cluster.schedulers.logged["master_began"] == 1


def test_tasks_queued_behind_one_that_turns_out_long_go_elsewhere(cluster):
    script = cluster.schedulers._script
    cluster.schedulers._script = lambda booking, task, command: script(
        booking, task, command
    )._replace(seconds=50 if task == 500 else 0.001)
    job = cluster.submit(need(), 1000, seconds=0)
    cluster.sleep(3)
    assert cluster.job(job)["succeeded"] == 999


def test_only_its_owner_and_root_may_read_or_cancel_a_job(cluster):
    job, other = cluster.submit(need(), 20), User(7, 7)
    assert cluster.request(local_requests.FollowJob(job), user=other)["data"] == b""
    for request in (local_requests.FollowJob(job, 0), local_requests.CancelJob(job)):
        with pytest.raises(Refused, match="is user's; only they and root"):
            cluster.request(request, user=other)
    assert cluster.request(local_requests.CancelJob(job), user=User(0, 0))["state"] == "cancelled"
    cluster.sleep(1)
    assert cluster.leases() == []


def test_jobs_are_listed_after_the_root_dies_and_the_oldest_are_dropped(monkeypatch):
    monkeypatch.setattr(limits, "FINISHED_JOBS_MAX", 3)
    cluster = JobCluster(racks(1, 3))
    jobs = [cluster.finish(cluster.submit(need(), seconds=0))["id"] for _ in range(5)]
    cluster.members.kill(cluster.manager("/"))
    assert [job["id"] for job in cluster.request(local_requests.ListJobs(100))["jobs"]] == jobs[2:]
    assert holding(cluster, jobs[0]) == set()


def test_a_waiting_task_takes_one_byte():
    tracemalloc.start()
    array = TaskArray(100_000, retries=1)
    for task in range(50_000):
        assert array.take(1) == [task]
        array.end_attempt(TaskEnded(task, task, "exited", 0))
    size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size < 110_000


@pytest.mark.parametrize(
    ("ours", "length", "theirs", "common"),
    [
        ((), 0, ((1, 0),), 0),
        (((1, 0),), 50, ((1, 0),), 50),
        (((1, 0),), 50, ((1, 0), (2, 30)), 30),
        (((1, 0),), 20, ((1, 0), (2, 30)), 20),
        (((1, 0), (2, 30)), 90, ((1, 0), (3, 40)), 30),
        (((1, 0),), 50, ((2, 0),), 0),
    ],
)
def test_two_journals_agree_up_to_where_their_masters_differ(ours, length, theirs, common):
    assert common_length(ours, length, theirs) == common


def test_a_journal_is_read_up_to_its_first_damaged_entry():
    first, second = journal.encode(journal.EpochStarted(1)), journal.encode(journal.JobCancelled())
    for rest in (second[:-1], second[:-1] + b"\xff", bytes(20)):
        assert journal.whole_entries(first + rest) == first
    assert journal.whole_entries(first + second) == first + second


def test_submit_times_follow_a_step_of_the_wall_clock(cluster):
    for offset_s in (1e9, 1e9 - 3600):
        cluster.members.wall_offset_s = offset_s
        submitted_at = cluster.job(cluster.submit(need()))["submitted_at"]
        assert submitted_at == pytest.approx(offset_s + cluster.now, abs=2)
