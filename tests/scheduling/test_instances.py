"""Jobs, leases and VMs in the classes that templates make, with past use and `max_over`."""

import pytest

from rackbank.scheduling.leases.messages import User
from tests.scheduling.cluster import JOBS_ON, JobCluster, Program, Refused, need
from tests.simulated import racks
from tests.vms.cluster import VmCluster

PLAIN = "[classes.web]\n[classes.bio]\n"
LAB = PLAIN + '[classes."bio/{user}"]\n'


def user(name, uid, group="bio"):
    return User(uid, 100, (100,), name, (group,))


ANA, BO, CY = user("ana", 1001), user("bo", 1002), user("DOM\\cy", 1003)


def cluster_of(policy, kind=JobCluster):
    """Eight slots."""
    return kind(racks(2, 2), policy, cpus=2, jobs="grace = 2")


def allocator(cluster):
    schedulers = (host.scheduler for host in cluster.scheduler_hosts.values())
    return next(each.allocator for each in schedulers if each and each.allocator)


def settles_at(cluster, expected, limit=30):
    cluster.seconds_until(lambda: cluster.by_class() == expected, limit)
    cluster.sleep(2)
    assert cluster.by_class() == expected


def test_users_share_their_parent_equally_however_many_jobs_they_have():
    cluster = cluster_of(LAB)
    jobs = [cluster.submit(need("bio"), 500, 5.3, user=each) for each in (ANA, ANA, ANA, CY)]
    cluster.submit(need("web"), 500, 5.3)
    settles_at(cluster, {"web": 4, "bio/ana": 2, "bio/DOM%5Ccy": 2})
    assert cluster.job(jobs[0])["class"] == "bio/ana"


def test_nobody_may_use_anothers_instance_or_another_labs_template():
    cluster = cluster_of(LAB + 'match = { groups = ["bio"] }\n')
    with pytest.raises(Refused, match='someone else\'s; for yours, use "bio"'):
        cluster.submit(need("bio/ana"), user=BO)
    with pytest.raises(Refused, match="isn't open to you"):
        cluster.submit(need("bio"), user=user("di", 1004, "geo"))
    with pytest.raises(Refused, match="someone else's"):
        Program(cluster, need("bio/ana"), 1)
    assert cluster.finish(cluster.submit(need("bio/DOM\\cy"), 1, 1, user=CY))["succeeded"] == 1


@pytest.mark.parametrize("is_framework", [False, True])
def test_a_program_gets_its_leases_and_offers_in_its_users_instance(is_framework):
    cluster = cluster_of(LAB)
    Program(cluster, need("bio"), 2, is_framework=is_framework)
    cluster.sleep(2)
    assert set(allocator(cluster).pool.used_by_class) == {"bio", "bio/user"}


def test_each_instance_has_its_own_max():
    cluster = cluster_of(LAB + 'max = 2\n[classes."bio/bo"]\nmax = 3\n')
    with pytest.raises(Refused, match='holds class "bio/ana" to 2 CPUs'):
        cluster.submit(need("bio", together=True), 3, user=ANA)
    jobs = [cluster.submit(need("bio"), 20, user=each) for each in (ANA, ANA, BO, CY)]
    settles_at(cluster, {"bio/ana": 2, "bio/bo": 3, "bio/DOM%5Ccy": 2})
    assert cluster.job(jobs[0])["reason"] == 'class "bio/ana" is at its max'


def test_each_instance_has_its_own_min():
    cluster = cluster_of(LAB + 'min = 2\n[classes."bio/ana"]\nshare = 100\n')
    for each in ANA, BO, CY:
        cluster.submit(need("bio"), 500, 5.3, user=each)
    settles_at(cluster, {"bio/ana": 4, "bio/bo": 2, "bio/DOM%5Ccy": 2})


def test_one_user_preempts_another():
    cluster = cluster_of(LAB + "preempt_after = 3\n")
    for each in ANA, BO:
        cluster.submit(need("bio"), 20, user=each)
        cluster.sleep(2)
    settles_at(cluster, {"bio/ana": 4, "bio/bo": 4})


@pytest.mark.parametrize("placement", ["QF", "QFP", "greedy"])
def test_jobs_with_inputs_are_placed_for_instances(placement):
    cluster = JobCluster(racks(2, 2), LAB, cpus=2, jobs=f'placement = "{placement}"')
    jobs = [
        cluster.submit(need("bio"), 6, 3, user=each, inputs=cluster.archived(3, folder=f"/{n}"))
        for n, each in enumerate((ANA, BO))
    ]
    cluster.seconds_until(lambda: cluster.by_class() == {"bio/ana": 4, "bio/bo": 4})
    assert [cluster.finish(job)["succeeded"] for job in jobs] == [18, 18]


def test_the_allocator_forgets_an_instance_whose_work_is_over():
    cluster = cluster_of(LAB)
    for job in [cluster.submit(need("bio"), 1, 1, user=user(f"u{n}", 2000 + n)) for n in range(20)]:
        cluster.finish(job)
    cluster.submit(need("bio"), user=ANA)
    cluster.sleep(10)
    assert [*allocator(cluster).classes.tree.classes] == ["web", "bio", "bio/ana"]
    assert set(allocator(cluster).pool.used_by_class) == {"bio", "bio/ana"}


def test_a_job_goes_on_when_its_class_gains_a_template_and_loses_it():
    cluster = cluster_of(PLAIN)
    first = cluster.submit(need("bio"), 60, 5.3, user=ANA)
    cluster.publish("r1n1", "policy", 2, LAB + JOBS_ON)
    second = cluster.submit(need("bio"), 60, 5.3, user=BO)
    settles_at(cluster, {"bio/ana": 4, "bio/bo": 4})
    cluster.publish("r1n1", "policy", 3, PLAIN + JOBS_ON)
    assert [cluster.finish(job)["succeeded"] for job in (first, second)] == [60, 60]


def test_a_vm_runs_in_its_users_instance_even_if_it_is_older_than_the_template():
    cluster = cluster_of(PLAIN, VmCluster)
    cluster.do("create", "old", user=ANA, spec={"service_class": "bio"})
    cluster.publish("r1n1", "policy", 2, LAB + JOBS_ON)
    cluster.sleep(2)
    cluster.do("create", "new", user=BO, spec={"service_class": "bio"})
    with pytest.raises(Refused, match="someone else's"):
        cluster.do("create", "third", user=BO, spec={"service_class": "bio/ana"})
    cluster.do("migrate", "old", user=ANA)
    cluster.sleep(2)
    assert sorted(each.service_class for each in cluster.vm_leases()) == ["bio/ana", "bio/bo"]
    assert cluster.vms()["new"]["class"] == "bio/bo"


def test_a_node_that_keeps_refusing_is_named_and_left_to_others(monkeypatch):
    cluster = JobCluster({"/r1": "n[1-2]"}, LAB, cpus=2)
    table = cluster.scheduler_hosts["n2"].scheduler.lease_table
    with monkeypatch.context() as patch:
        patch.setattr(table.permissions, "denial", lambda _, name: "no" * name.count("/"))
        job = cluster.submit(need("bio", places=("n2",), strict=True), user=ANA)
        cluster.seconds_until(lambda: "refused by n2" in cluster.job(job)["reason"], 10)
        cluster.submit(need("web"), 4)
        settles_at(cluster, {"web": 4}, limit=3)


def use_cpus(cluster, name, cpus, seconds):
    """Simulated tasks only sleep, so this is the load that they would be."""
    cluster.demand(name, cpus)
    cluster.sleep(seconds)


@pytest.mark.parametrize(("key", "first"), [("", "bio/ana"), ('half_life = "1h"\n', "bio/bo")])
def test_of_two_waiting_jobs_the_lighter_users_starts_first(key, first):
    policy = f'{PLAIN}{key}[classes."bio/{{user}}"]\n'
    cluster = JobCluster({"/r1": "n1"}, policy, cpus=1)
    use_cpus(cluster, "bio/ana", 1, 30)
    use_cpus(cluster, "bio/ana", 0, 10)
    blocker = cluster.submit(need("web"), 1, 5)
    for each in ANA, BO:
        cluster.submit(need("bio"), user=each)
    cluster.finish(blocker)
    settles_at(cluster, {first: 1})


def test_past_use_divides_the_leases():
    cluster = JobCluster(racks(1, 5), f'{PLAIN}half_life = "1h"\n[classes."bio/{{user}}"]', cpus=2)
    use_cpus(cluster, "bio/ana", 2, 30)
    for each in ANA, BO:
        cluster.submit(need("bio"), 500, 5.3, user=each)
    settles_at(cluster, {"bio/ana": 2, "bio/bo": 8})


BURST = LAB + 'max = 2\nmax_over = "60s"\n'


def test_jobs_exceed_an_average_max_until_the_allowance_is_spent():
    cluster = cluster_of(BURST)
    job = cluster.submit(need("bio"), 500, 10, user=ANA)
    settles_at(cluster, {"bio/ana": 8}, limit=2)
    use_cpus(cluster, "bio/ana", 2, 15)
    assert cluster.by_class() == {"bio/ana": 8}
    settles_at(cluster, {"bio/ana": 2}, limit=20)
    assert "used up its allowance" in cluster.job(job)["reason"]
    for _ in range(30):
        cluster.sleep(1)
        assert cluster.by_class()["bio/ana"] <= 2
    assert set(cluster.times_started(job).values()) == {1}
    cluster.demand("bio/ana", 0)
    settles_at(cluster, {"bio/ana": 8})


def test_the_end_of_an_allowance_gets_no_task_preempted():
    cluster = cluster_of(BURST + '[classes."bio/bo"]\nmax = 100\npreempt_after = 1\n')
    cluster.submit(need("bio", together=True), 4, user=ANA)
    cluster.submit(need("bio"), 20, user=BO)
    use_cpus(cluster, "bio/ana", 2, 40)
    assert allocator(cluster).classes.spent == {"bio/ana"}
    assert cluster.by_class() == {"bio/ana": 4, "bio/bo": 4}
    assert not cluster.schedulers.logged["lease_preempted"]
