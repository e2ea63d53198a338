"""Preemption for classes that have `preempt_after`."""

from rackbank.scheduling.leases.table import LeaseTable
from tests.scheduling.cluster import JobCluster, need
from tests.simulated import racks

EAGER = "[classes.a]\npreempt_after = 5\n[classes.b]\npreempt_after = 5\n[classes.c]\n"


def full_of(name, policy=EAGER, seconds=500):
    cluster = JobCluster(racks(2, 2), policy, cpus=2, jobs="grace = 2")
    job = cluster.submit(need(name), 8, seconds=seconds)
    cluster.sleep(2)
    return cluster, job


def test_a_class_that_asks_for_it_gets_its_share_and_no_more():
    cluster, victim = full_of("c")
    cluster.submit(need("a"), 20)
    cluster.sleep(4.5)
    assert cluster.by_class() == {"c": 8}
    cluster.seconds_until(lambda: cluster.by_class() == {"a": 4, "c": 4}, limit=3)
    cluster.sleep(200)
    assert cluster.schedulers.logged["lease_preempted"] == 4
    assert cluster.job(victim)["failed"] == 0


def test_a_class_that_does_not_ask_waits():
    cluster, _ = full_of("a")
    job = cluster.submit(need("c"), 20)
    cluster.sleep(100)
    assert cluster.by_class() == {"a": 8}
    assert "work has to end" in cluster.job(job)["reason"]


def test_a_preempted_task_runs_again_without_using_a_retry():
    cluster, victim = full_of("c", seconds=40)
    cluster.submit(need("a"), 1, seconds=5)
    assert cluster.finish(victim, limit=140)["succeeded"] == 8
    assert sum(cluster.times_started(victim).values()) == 9


def test_two_classes_do_not_take_from_each_other_in_a_loop():
    cluster = JobCluster({"/r1": "n[1-3]"}, EAGER, cpus=1)
    cluster.submit(need("b"), 30)
    cluster.submit(need("a"), 30)
    cluster.sleep(300)
    assert cluster.by_class() == {"a": 1, "b": 2}
    assert cluster.schedulers.logged["lease_preempted"] == 1


def test_a_class_takes_nothing_for_a_job_that_its_own_others_keep_waiting():
    cluster = JobCluster(racks(2, 2), EAGER, cpus=2)
    for name in "ac":
        cluster.submit(need(name), 4)
    cluster.submit(need("a"), 4)
    cluster.sleep(60)
    assert not cluster.schedulers.logged["lease_preempted"]


def test_a_large_lease_is_made_room_for_on_one_node():
    cluster, _ = full_of("c")
    job = cluster.submit(need("a", 2), 1)
    cluster.seconds_until(lambda: cluster.leases(job), limit=10)
    assert cluster.schedulers.logged["lease_preempted"] == 2


def test_two_classes_do_not_take_turns_at_preempting_for_one_slot():
    cluster = JobCluster({"/r1": "n1"}, EAGER, cpus=1)
    for name in "ab":
        cluster.submit(need(name), 30)
    cluster.sleep(400)
    assert not cluster.schedulers.logged["lease_preempted"]


def test_an_eviction_that_is_lost_is_repeated(monkeypatch):
    cluster, _ = full_of("c")
    cluster.submit(need("a"), 20)
    with monkeypatch.context() as patch:
        patch.setattr(LeaseTable, "_evict", lambda *_: None)
        cluster.sleep(8)
    cluster.seconds_until(lambda: cluster.by_class() == {"a": 4, "c": 4}, limit=5)
