"""Jobs keep three sound copies as members are retired, and as journals are damaged."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from rackbank.hierarchy.event_log import EVENTS_MAX, EventLog
from rackbank.hierarchy.settings import MemberClock
from rackbank.hierarchy.wire.local import ForgetMembers, GetEvents, GetHistory
from rackbank.scheduling import departures, limits, local_requests
from rackbank.scheduling.jobs import journal
from rackbank.scheduling.jobs.directory import JobDirectory
from rackbank.scheduling.jobs.finished import KeptJob, least_missed
from rackbank.scheduling.jobs.messages import JobProgress, JobSync
from rackbank.scheduling.jobs.replica import JobReplica
from rackbank.scheduling.jobs.replication import JournalReplicator
from rackbank.scheduling.jobs.reporter import summarize
from rackbank.sims.jobs.schedulers import USER
from tests.scheduling.cluster import JOBS_ON, JobCluster, Refused, need
from tests.scheduling.retiring import (
    await_copies,
    forget,
    journals_of,
    renew,
    retire,
    review,
    set_drained,
)
from tests.simulated import POLICY, racks, settled


@pytest.fixture
def cluster():
    return JobCluster(racks(1, 6), cpus=2)


def holders(cluster, job):
    return cluster.job(job)["holders"]


def printed(cluster, job):
    return sorted(int(i.data) for i in cluster.items(job) if isinstance(i, journal.TaskOutput))


def finished_job(cluster, tasks=5):
    cluster.finish(job := cluster.submit(need(), tasks, 1))
    cluster.sleep(1)
    return job


def has_three_copies(cluster, job):
    copies = journals_of(cluster, job)
    return len(copies) == 3 and len(set(copies.values())) == 1


def masters(cluster, job):
    hosts = cluster.scheduler_hosts
    return [name for name in cluster.running() if job in hosts[name].scheduler.job_server.masters]


@pytest.mark.parametrize("drain", [True, False])
def test_every_job_is_still_there_when_every_node_has_been_replaced(drain):
    cluster = JobCluster(racks(2, 2), cpus=2)
    done = finished_job(cluster)
    running = cluster.submit(need(cpus=2), 100, 10, retries=5)
    waiting = cluster.submit(need(cpus=2, together=True), 4, 1)
    for name in cluster.hosts:
        retire(cluster, name, drain=drain)
        assert all(name not in holders(cluster, job) for job in (done, running, waiting))
        renew(cluster, name)
    assert printed(cluster, done) == [*range(5)]
    assert cluster.finish(running, 600)["succeeded"] == 100
    assert cluster.finish(waiting)["succeeded"] == 4
    assert set(printed(cluster, running)) == {*range(100)}


def test_policies_events_and_past_use_outlive_every_node():
    policy = 'half_life = "1h"\n' + POLICY
    cluster = JobCluster(racks(2, 2), policy)
    cluster.members.wall_offset_s = 1.8e9
    cluster.publish("r1n1", "policy", 2, policy.replace("60", "50") + JOBS_ON)
    cluster.demand("b", 8)
    cluster.sleep(20)
    cluster.demand("b", 0)

    def stored():
        ledger = cluster.members.agents[cluster.manager("/")].member._membership.ledger
        history = cluster.ask("r1n1", GetHistory()).data["policies"]
        events = cluster.ask("r1n1", GetEvents()).data["events"]
        return ledger.rows(cluster.now)["b"][5], [each["id"] for each in history], events

    cluster.sleep(20)
    used, history, events = stored()
    for name in cluster.hosts:
        retire(cluster, name)
        renew(cluster, name)
    assert stored()[:2] == (pytest.approx(used, rel=0.05), history)
    assert used > 500
    assert events
    assert all(each in stored()[2] for each in events)


def test_a_member_that_is_long_dead_is_replaced_though_nobody_forgets_it(cluster, monkeypatch):
    monkeypatch.setattr(departures, "REPLICA_TIMEOUT_HEARTBEATS", 40)
    for job in (finished_job(cluster), cluster.submit(need())):
        cluster.members.kill(dead := holders(cluster, job)[1])
        cluster.sleep(25)
        assert dead in holders(cluster, job)
        cluster.sleep(55)
        assert dead not in holders(cluster, job)
        assert has_three_copies(cluster, job)


def test_a_replaced_master_that_returns_leads_nothing_and_drops_its_copy(cluster):
    job = cluster.submit(need(), 40, 10)
    cluster.sleep(2)
    first = holders(cluster, job)
    for name in first:
        retire(cluster, name)
    for name in first:
        cluster.members.start(name)
    cluster.partition(first)  # The three still name each other, or did until they were replaced.
    for _ in range(30):
        cluster.sleep(1)
        assert not set(masters(cluster, job)) & set(first)
    cluster.heal()
    assert cluster.finish(job)["succeeded"] == 40
    cluster.seconds_until(lambda: journals_of(cluster, job).keys().isdisjoint(first))


def test_a_job_that_loses_most_replicas_at_once_is_listed_and_can_be_cancelled(cluster):
    job = cluster.submit(need())
    *gone, _ = holders(cluster, job)
    for name in gone:
        cluster.members.stop(name)
    assert forget(cluster, *gone)["stranded"] == (f"job {job}",)
    assert [each["id"] for each in cluster.request(local_requests.ListJobs(9))["jobs"]] == [job]
    assert cluster.request(local_requests.CancelJob(job))["state"] == "cancelled"
    cluster.sleep(5)
    assert not [lease for lease in cluster.leases(job) if lease.node not in gone]
    assert has_three_copies(cluster, job)


def test_a_cancel_by_one_replica_loses_nothing_that_the_others_committed(cluster):
    job = cluster.submit(need(), 1000, 5)
    cluster.via = lonely = next(n for n in holders(cluster, job)[1:] if not cluster.seats(n))
    cluster.partition([lonely])
    cluster.sleep(20)
    assert cluster.request(local_requests.CancelJob(job))["state"] == "cancelled"
    (master,) = masters(cluster, job)
    committed = journals_of(cluster, job)[master]
    cluster.heal()
    cluster.seconds_until(lambda: not cluster.leases() and has_three_copies(cluster, job))
    assert journals_of(cluster, job)[lonely].startswith(committed)
    assert cluster.job(job)["state"] == "cancelled"
    assert cluster.job(job)["succeeded"] > 20


def test_draining_most_replicas_moves_a_job_and_draining_one_does_not(cluster):
    job = cluster.submit(need())
    first = holders(cluster, job)
    set_drained(cluster, first[:1])
    await_copies(cluster, *first)
    assert holders(cluster, job) == first
    set_drained(cluster, first)
    await_copies(cluster, *first)
    for name in first:
        cluster.members.stop(name)
    assert not forget(cluster, *first)["stranded"]
    assert cluster.job(job)["master"] not in ("", *first)


def test_the_jobs_of_a_lone_node_pass_to_the_one_that_replaces_it():
    cluster = JobCluster(racks(1, 2), cpus=2, start=False)
    cluster.members.start("r1n1")
    cluster.sleep(8)
    done, running = finished_job(cluster), cluster.submit(need(), 20, 10)
    cluster.members.start("r1n2")
    cluster.sleep(5)
    assert holders(cluster, running) == ["r1n1"]
    retire(cluster, "r1n1")
    assert printed(cluster, done) == [*range(5)]
    assert cluster.finish(running)["succeeded"] == 20


def test_the_root_knows_which_members_have_the_last_copy(cluster):
    while cluster.manager("/") in (names := holders(cluster, job := finished_job(cluster))):
        pass
    for name in names:
        cluster.members.stop(name)
    assert f"job {job}" not in review(cluster, *names[:2])["only_there"]
    assert f"job {job}" in review(cluster, *names)["only_there"]
    with pytest.raises(Refused, match="only root"):
        cluster.request(local_requests.ReviewMembers(tuple(names), forget=True), user=USER)


def test_a_replica_of_release_0_5_keeps_a_running_job_where_it_is(cluster, monkeypatch):
    job = cluster.submit(need())
    _, old, gone = first = holders(cluster, job)
    reply = JobReplica._reply

    def reply_without_a_version(replica, *arguments):
        reply(replica, *arguments)
        for sent in replica._outbox._messages.values() if replica._member.name == old else ():
            sent[:] = [replace(m, set_version=None) if hasattr(m, "fault") else m for m in sent]

    monkeypatch.setattr(JobReplica, "_reply", reply_without_a_version)
    cluster.sleep(2)
    cluster.members.stop(gone)
    review(cluster, gone, forget=True)
    cluster.sleep(20)
    assert holders(cluster, job) == first


DAMAGES = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "garbled": lambda data: data[:30] + bytes([data[30] ^ 1]) + data[31:],
}


@pytest.mark.parametrize("restart", [True, False])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_journal_gives_way_to_a_sound_one(cluster, damage, restart):
    job = finished_job(cluster)
    whole = journals_of(cluster, job)
    for name in holders(cluster, job)[:2]:
        cluster.scheduler_hosts[name].disk.journals[job] = bytearray(DAMAGES[damage](whole[name]))
        if restart:
            cluster.members.kill(name)
            cluster.members.start(name)
    assert printed(cluster, job) == [*range(5)]
    cluster.seconds_until(lambda: journals_of(cluster, job) == whole)


def test_an_empty_journal_beside_a_record_of_release_0_5_is_damage_too(cluster):
    job = finished_job(cluster)
    whole, disk = (
        journals_of(cluster, job),
        cluster.scheduler_hosts[name := holders(cluster, job)[0]].disk,
    )
    cluster.members.kill(name)
    disk.records[job], disk.journals[job] = replace(disk.records[job], final_length=0), bytearray()
    cluster.members.start(name)
    assert printed(cluster, job) == [*range(5)]
    cluster.seconds_until(lambda: journals_of(cluster, job) == whole)


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_running_job_survives_damage_to_its_masters_journal(cluster, damage):
    job = cluster.submit(need(), 60, 5)
    cluster.sleep(12)
    journals = cluster.scheduler_hosts[holders(cluster, job)[0]].disk.journals
    journals[job] = bytearray(DAMAGES[damage](journals[job]))
    assert cluster.finish(job)["succeeded"] == 60
    assert printed(cluster, job) == [*range(60)]
    cluster.seconds_until(lambda: has_three_copies(cluster, job))


@pytest.mark.parametrize("sound", range(3))
def test_two_journals_cut_during_an_outage_dont_outvote_the_sound_one(cluster, sound):
    job = cluster.submit(need(), 60, 5)
    cluster.sleep(12)
    names, before = holders(cluster, job), journals_of(cluster, job)
    for name in names:
        cluster.members.kill(name)
    whole = before[last := names.pop(sound)]
    for name in names:
        cluster.scheduler_hosts[name].disk.journals[job] = bytearray(whole[: len(whole) // 2])
        cluster.members.start(name)
    cluster.sleep(2)
    cluster.members.start(last)
    assert cluster.finish(job)["succeeded"] == 60
    assert journals_of(cluster, job)[last].startswith(whole)


def test_a_finished_job_comes_back_to_a_member_that_lost_its_disk(cluster):
    job = finished_job(cluster)
    cluster.members.wipe(name := holders(cluster, job)[0])
    cluster.members.start(name)
    cluster.seconds_until(lambda: has_three_copies(cluster, job))


def test_jobs_that_were_dropped_at_the_limit_are_not_copied_back(monkeypatch):
    monkeypatch.setattr(limits, "FINISHED_JOBS_MAX", 2)
    cluster = JobCluster(racks(1, 4), cpus=2)
    for _ in range(6):
        finished_job(cluster, 1)
    kept = {name: set(host.disk.records) for name, host in cluster.scheduler_hosts.items()}
    cluster.members.kill(root := cluster.manager("/"))
    cluster.sleep(5)
    cluster.members.start(root)
    cluster.sleep(60)
    assert kept == {name: set(host.disk.records) for name, host in cluster.scheduler_hosts.items()}


@pytest.mark.parametrize("has_new_root", [False, True])
def test_jobs_that_others_have_no_room_for_dont_hold_up_a_retirement(monkeypatch, has_new_root):
    monkeypatch.setattr(limits, "FINISHED_JOBS_MAX", 4)
    cluster = JobCluster(racks(1, 5), cpus=2)
    jobs = [finished_job(cluster, 1) for _ in range(12)]
    if has_new_root:
        cluster.members.kill(root := cluster.manager("/"))
        cluster.sleep(5)
        cluster.members.start(root)
        cluster.sleep(10)
    (name,) = next(copies for job in jobs if len(copies := journals_of(cluster, job)) == 1)
    set_drained(cluster, [name])
    assert not await_copies(cluster, name, limit=20)["only_there"]
    retire(cluster, name)
    assert has_three_copies(cluster, jobs[-1])


def test_draining_moves_a_job_that_its_other_replicas_dropped(cluster):
    last, *others = holders(cluster, job := finished_job(cluster))
    for name in others:
        server = cluster.scheduler_hosts[name].scheduler.job_server
        server._erase(server.finished[job], has_room=False)
    cluster.sleep(3)
    retire(cluster, last)
    assert printed(cluster, job) == [*range(5)]


@pytest.mark.parametrize("is_first", [False, True])
def test_a_replaced_replica_of_release_0_5_cant_list_a_running_job_as_failed(cluster, is_first):
    job = cluster.submit(need())
    retire(cluster, old := holders(cluster, job)[1])
    cluster.sleep(3)
    running = cluster.scheduler_hosts[master := masters(cluster, job)[0]]
    running = summarize(running.scheduler.job_server.unfinished[job])
    failed = replace(running, copy=None, progress=JobProgress("failed"))
    syncs = [JobSync(master, 1, (running,)), JobSync(old, 1, (failed,))]
    directory = JobDirectory(SimpleNamespace(now=0.0), None, None)
    for sync in syncs[::-1] if is_first else syncs:
        directory.on_sync(sync)
    assert [entry.summary for entry in directory.entries.values()] == [running]


def test_what_goes_at_a_limit_is_the_heaviest_users_and_the_least_telling(monkeypatch):
    monkeypatch.setattr(limits, "FINISHED_JOBS_MAX", 4)
    monkeypatch.setattr(limits, "FINISHED_BYTES_MAX", 1000)
    rare, failed = KeptJob("rare", 1, 10, 0, False), KeptJob("failed", 2, 10, 40, True)
    sweep = [KeptJob(f"sweep{n}", 2, 10, 50 + n, False) for n in range(4)]
    assert [*least_missed([rare, failed, *sweep], 100)] == ["sweep0", "sweep1"]
    large = [KeptJob(f"large{n}", 2, 600, 90 + n, False) for n in range(2)]
    assert [*least_missed([rare, sweep[0], *large], 100)] == ["large0"]
    fresh = KeptJob("fresh", 3, 995, 9999, False)
    assert [*least_missed([rare, fresh], 10_000)] == ["rare"]


def test_a_flapping_node_pushes_out_only_its_own_events():
    log = EventLog("n1", clock := MemberClock(wall_now=1.0))
    for subject in ["n2", *["n3"] * (EVENTS_MAX + 5)]:
        clock.wall_now += 1
        log.record("dead", subject, "")
    kept = log.since(0)
    assert (len(kept), kept[0].subject, kept[-1].time) == (EVENTS_MAX, "n2", clock.wall_now)


@pytest.mark.parametrize("pause", [0.001, 0.05, 3])
def test_a_whole_rack_that_was_stopped_with_the_root_can_be_forgotten(pause):
    cluster = settled(racks(3, 3), encrypted=False)
    rack = cluster.hosts[cluster.manager("/")].location
    names = tuple(name for name, host in cluster.hosts.items() if host.location == rack)
    for name in names:
        cluster.members.stop(name)
        cluster.run(pause)
    cluster.run(14)
    assert cluster.ask(cluster.running()[0], ForgetMembers(names)).data == {"forgotten": [*names]}
    assert cluster.states() == dict.fromkeys(cluster.running(), "alive")
    assert not cluster.status()["unlisted"]


def test_a_replaced_replica_is_taken_back_if_another_stops_before_the_new_one_has_a_copy(
    cluster, monkeypatch
):
    job = cluster.submit(need(cpus=2), 60, 5, retries=5)
    cluster.seconds_until(lambda: masters(cluster, job))
    (master,) = masters(cluster, job)
    replaced, other = (name for name in holders(cluster, job) if name != master)
    cluster.via, use = master, JournalReplicator._use

    def stop_the_other_first(replicator, order, later):
        monkeypatch.undo()
        cluster.world.clock.after(0, cluster.members.stop, other)
        use(replicator, order, later)

    monkeypatch.setattr(JournalReplicator, "_use", stop_the_other_first)
    cluster.members.stop(replaced)
    cluster.seconds_until(cluster.is_one_tree)
    review(cluster, replaced, forget=True)
    cluster.seconds_until(lambda: other not in cluster.running())
    cluster.members.start(replaced)
    cluster.sleep(20)
    assert not masters(cluster, job)

    forget(cluster, other, force=True)
    assert cluster.finish(job, 600)["succeeded"] == 60
    assert replaced in holders(cluster, job)
