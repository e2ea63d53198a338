"""A job that lacks a sound majority goes on where that is safe, and loses no stored result."""

import pytest

from rackbank.hierarchy.wire.local import GetEvents
from rackbank.scheduling.local_requests import CancelJob, FollowJob, ListJobs
from tests.scheduling.cluster import JobCluster, need
from tests.scheduling.retiring import forget, forget_each_other, journals_of, review
from tests.scheduling.test_retiring import has_three_copies, holders, masters, printed
from tests.simulated import racks


def pair():
    cluster = JobCluster(racks(1, 2), cpus=2)
    job = cluster.submit(need(), 30, 2)
    cluster.sleep(3)
    return cluster, job, *holders(cluster, job)


def cut(cluster, name, job, part=0.3):
    cluster.members.kill(name)
    data = cluster.scheduler_hosts[name].disk.journals[job]
    del data[int(part * len(data)) :]
    cluster.members.start(name)


def test_two_replicas_that_forget_each_other_in_a_partition_have_one_master():
    cluster, job, master, other = pair()
    forget_each_other(cluster, master, other)
    assert masters(cluster, job) == [master]
    cluster.heal()
    assert cluster.finish(job)["succeeded"] == 30


@pytest.mark.parametrize("end", ["stop", "kill"])
@pytest.mark.parametrize("is_master", [True, False])
def test_one_of_two_goes_on_alone_if_it_led_or_the_other_is_surely_off(end, is_master):
    cluster, job, master, other = pair()
    getattr(cluster.members, end)(gone := master if is_master else other)
    cluster.sleep(3)
    is_unsure = is_master and end == "kill"
    assert forget(cluster, gone)["stranded"] == (f"job {job}",) * is_unsure
    if is_unsure:
        cluster.sleep(10)
        assert not masters(cluster, job)
        assert not forget(cluster, gone, force=True)["stranded"]
    assert cluster.finish(job)["succeeded"] == 30


def test_a_member_that_left_and_returns_beyond_a_partition_cant_go_on_alone_too():
    cluster, job, master, other = pair()
    cluster.members.stop(master)
    cluster.sleep(1)
    forget(cluster, master)
    cluster.partition([master])
    cluster.members.start(master)
    forget_each_other(cluster, master, other)
    assert masters(cluster, job) == [other]


@pytest.mark.parametrize("whole_cluster", [False, True])
def test_a_new_root_knows_who_was_forgotten(whole_cluster):
    cluster = JobCluster(racks(1, 4), cpus=2, start=False)
    cluster.members.wall_offset_s = 1.8e9
    *first, spare = cluster.hosts
    for name in first:
        cluster.members.start(name)
    cluster.sleep(5)
    job = cluster.submit(need())
    cluster.members.stop(gone := cluster.seatless()[-1])
    forget(cluster, gone)  # Nobody can take its place yet.
    cluster.sleep(4)
    restarted = cluster.running() if whole_cluster else [cluster.manager("/")]
    for name in restarted:
        cluster.members.kill(name)
    cluster.sleep(3)
    for name in (*restarted, spare):
        cluster.members.start(name)
    cluster.seconds_until(lambda: spare in journals_of(cluster, job), 30)
    cluster.members.start(gone)
    cluster.sleep(4)
    events = cluster.ask(spare, GetEvents()).data["events"]
    kinds = [each["kind"] for each in events if "forgotten" in each["text"]]
    assert kinds == ["forgotten", "returned"]


def test_a_member_that_returned_is_not_forgotten_by_the_next_root():
    cluster = JobCluster(racks(1, 3), cpus=2, start=False)
    cluster.members.wall_offset_s = 1.8e9
    for name in cluster.hosts:
        cluster.members.start(name)
    cluster.sleep(5)
    job, gone = cluster.submit(need()), cluster.seatless()
    for name in gone:
        cluster.members.stop(name)
    assert forget(cluster, *gone)["stranded"] == (f"job {job}",)
    for name in gone:
        cluster.members.start(name)
    cluster.sleep(8)
    for name in gone:
        cluster.members.kill(name)
    cluster.members.start(cluster.manager("/"))
    cluster.sleep(8)
    assert not review(cluster, *gone)["stranded"]


@pytest.mark.parametrize("part", [0, 0.3])
def test_a_journal_cut_during_downtime_waits_for_the_whole_copy(part):
    cluster = JobCluster(racks(1, 5), cpus=2)
    job = cluster.submit(need(), 60, 2)
    whole, damaged, lagging = holders(cluster, job)
    cluster.members.kill(lagging)
    cluster.sleep(8)
    committed = journals_of(cluster, job)[whole]
    cluster.members.kill(whole)
    cut(cluster, damaged, job, part)
    cluster.members.start(lagging)
    for _ in range(2):
        cluster.sleep(15)
        assert not masters(cluster, job)
        cluster.members.start(damaged)
    cluster.members.start(whole)
    assert cluster.finish(job)["succeeded"] == 60
    assert journals_of(cluster, job)[whole].startswith(committed)


@pytest.mark.parametrize("nodes", [1, 2, 3])
def test_when_every_journal_is_cut_the_job_goes_on_from_the_longest(nodes):
    cluster = JobCluster(racks(1, nodes), cpus=2)
    job = cluster.submit(need(), 10 * nodes, 2)
    cluster.sleep(7)
    before = journals_of(cluster, job)
    for name, part in zip(before, [0.7, 0.1, 0], strict=False):
        cut(cluster, name, job, part)
    assert cluster.finish(job)["succeeded"] == 10 * nodes
    assert set(printed(cluster, job)) == {*range(10 * nodes)}
    (name, data), *_ = before.items()
    assert journals_of(cluster, job)[name].startswith(data[: len(data) // 2])


@pytest.mark.parametrize("when", ["running", "down", "down, as release 0.5"])
def test_an_only_replica_whose_journal_is_emptied_is_not_taken_for_unconfirmed(when):
    cluster = JobCluster(racks(1, 1), cpus=2)
    job = cluster.submit(need(), 10, 2)
    cluster.sleep(3)
    if "0.5" in when:
        cluster.scheduler_hosts["r1n1"].disk._written.clear()
    else:
        cluster.members.start("r1n1")
    if when != "running":
        cut(cluster, "r1n1", job, 0)
    else:
        cluster.scheduler_hosts["r1n1"].disk.journals[job].clear()
    assert cluster.finish(job)["succeeded"] == 10


def test_a_follower_that_missed_an_election_and_lost_its_record_is_given_another():
    cluster = JobCluster(racks(1, 3), cpus=2)
    job = cluster.submit(need(), seconds=200)
    cluster.sleep(2)
    master, damaged, _ = holders(cluster, job)
    cluster.partition([damaged])
    cluster.members.start(master)
    cluster.seconds_until(lambda: masters(cluster, job), 30)
    del cluster.scheduler_hosts[damaged].disk.records[job]
    cluster.heal()
    cluster.seconds_until(lambda: damaged in journals_of(cluster, job), 30)


def lose_record(cluster, name, job):
    del cluster.scheduler_hosts[name].disk.records[job]


@pytest.mark.parametrize(("damaged", "gone"), [(1, 2), (0, 2), (1, 0)])
@pytest.mark.parametrize("with_journal", [False, True])
def test_a_record_vanishes_and_then_another_replica_is_forgotten(damaged, gone, with_journal):
    cluster = JobCluster(racks(1, 5), cpus=2)
    job = cluster.submit(need(), 30, 8)
    cluster.sleep(2)
    names = holders(cluster, job)
    lose_record(cluster, names[damaged], job)
    if with_journal:
        del cluster.scheduler_hosts[names[damaged]].disk.journals[job]
    cluster.members.stop(names[gone])
    assert not forget(cluster, names[gone])["stranded"]
    assert cluster.finish(job)["succeeded"] == 30
    cluster.seconds_until(lambda: has_three_copies(cluster, job), 10)


def test_a_record_that_is_written_again_has_the_vote_and_the_journal():
    cluster = JobCluster(racks(1, 3), cpus=2)
    job = cluster.submit(need())
    master, *others = holders(cluster, job)
    before = journals_of(cluster, job)[master]
    lose_record(cluster, others[0], job)
    cluster.members.kill(master)
    cluster.seconds_until(lambda: masters(cluster, job), 30)
    restored, sound = (cluster.scheduler_hosts[name].disk.records[job] for name in others)
    assert (restored.job.spec, restored.promised) == (sound.job.spec, sound.promised)
    assert journals_of(cluster, job)[others[0]].startswith(before)


@pytest.mark.parametrize("lost", [[0], [1], [0, 1]])
@pytest.mark.parametrize("is_finished", [False, True])
def test_a_record_that_is_missed_as_its_job_ends_or_later_is_made_again(lost, is_finished):
    cluster = JobCluster(racks(1, 4), cpus=2)
    job = cluster.submit(need(), seconds=3)
    cluster.sleep(5 if is_finished else 1)
    names = holders(cluster, job)
    for index in lost:
        lose_record(cluster, names[index], job)
    cluster.sleep(4)
    for name in names:
        replica = cluster.scheduler_hosts[name].scheduler.job_server.finished[job]
        assert is_finished or name in journals_of(cluster, job)
        cluster.scheduler_hosts[name].scheduler._rpc.start(replica.read_spec())
    assert cluster.request(FollowJob(job, detail="command"))["spec"]
    cluster.seconds_until(lambda: has_three_copies(cluster, job), 5)


def test_a_replica_that_missed_the_end_and_lost_its_record_is_not_taken_to_lack_room():
    cluster = JobCluster(racks(1, 3), cpus=2)
    job = cluster.submit(need(), seconds=3)
    cluster.sleep(1)
    server = cluster.scheduler_hosts[name := holders(cluster, job)[1]].scheduler.job_server
    server.unfinished[job].on_append = lambda _: None
    lose_record(cluster, name, job)
    server._copier.on_order, copy = lambda _: None, server._copier.on_order
    cluster.finish(job)
    server._rpc.start(server.unfinished[job].read_spec())
    cluster.seconds_until(lambda: job not in server.unfinished, 5)
    server._copier.on_order = copy
    cluster.seconds_until(lambda: has_three_copies(cluster, job), 20)


def test_a_job_whose_only_whole_journal_is_gone_says_so_and_what_to_do():
    cluster = JobCluster(racks(1, 5), cpus=2)
    job = cluster.submit(need(), 60, 2)
    whole, damaged, lagging = holders(cluster, job)
    cluster.members.kill(lagging)
    cluster.sleep(8)
    cluster.members.kill(whole)
    cut(cluster, damaged, job)
    cluster.members.start(lagging)
    cluster.sleep(15)
    for shown in (cluster.job(job), *cluster.request(ListJobs(9))["jobs"]):
        assert f"waits for {whole}, as its copy on {damaged} is damaged" in shown["reason"]
        assert f"`rackbank cancel {job}`, and then `rackbank retry {job}`" in shown["reason"]
    assert cluster.request(CancelJob(job))["state"] == "cancelled"
    assert cluster.request(FollowJob(job, detail="spec"))["spec"]
