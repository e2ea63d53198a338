"""Siblings share a parent's `max` as classes share the cluster, and reasons name that parent."""

import pytest

from rackbank.scheduling.leases.messages import User
from tests.scheduling.cluster import JobCluster, Program, Refused, need
from tests.simulated import racks

ANA, BO = User(1001, 1001, (1001,), "ana", ("ana",)), User(1002, 1002, (1002,), "bo", ("bo",))
OTHER = "[classes.batch]\n"


def lab(cap, *children, more="preempt_after = 5\n"):
    tables = "".join(f'[classes."lab/{name}"]\n' for name in children)
    return f"{OTHER}[classes.lab]\nmax = {cap}\n{more}{tables}"


def cluster_of(policy, cpus=1):
    return JobCluster(racks(1, 5), policy, cpus=cpus, jobs="grace = 2")


@pytest.mark.parametrize(
    ("children", "first", "second"),
    [
        (["train", "test"], "lab/train", "lab/test"),
        (["{user}"], "lab/ana", "lab/bo"),
        (["a", "a/x", "b", "b/y", "b/y/{user}"], "lab/a/x", "lab/b/y/bo"),
    ],
)
@pytest.mark.parametrize("others", [0, 3])
def test_a_sibling_gets_its_share_by_preemption(children, first, second, others):
    cluster = cluster_of(lab(2, *children))
    earlier = cluster.submit(need(first), 2, user=ANA)
    if others:
        cluster.submit(need("batch"), others)
    job = cluster.submit(need(second), 5, user=BO)
    cluster.sleep(3)
    assert cluster.job(job)["reason"] == (
        f'class "lab" is at its max; it waits for ana\'s job {earlier} in class "{first}"'
    )
    cluster.seconds_until(lambda: cluster.leases(job), limit=6)
    cluster.sleep(80)
    assert cluster.by_class() == {first: 1, second: 1} | ({"batch": others} if others else {})
    assert cluster.schedulers.logged["lease_preempted"] == 1


def test_only_leases_under_the_max_that_binds_are_preempted():
    cluster = cluster_of(lab(4, "a/x", "a/y", "b") + '[classes."lab/a"]\nmax = 2\n')
    for name in ("lab/a/x", "lab/b"):
        cluster.submit(need(name), 2)
    cluster.submit(need("lab/a/y"), 2)
    cluster.sleep(20)
    assert cluster.by_class() == {"lab/a/x": 1, "lab/a/y": 1, "lab/b": 2}
    assert cluster.schedulers.logged["lease_preempted"] == 1


@pytest.mark.parametrize("wanted", [need("lab/b", 2), need("lab/b", together=True)])
def test_a_large_lease_or_a_gang_gets_all_the_room_that_it_needs(wanted):
    cluster = cluster_of(lab(4, "a", "b"), cpus=2)
    cluster.submit(need("lab/a"), 9)
    cluster.submit(wanted, 2 if wanted.together else 1)
    cluster.sleep(20)
    assert cluster.by_class() == {"lab/a": 2, "lab/b": 2 if wanted.together else 1}
    assert cluster.schedulers.logged["lease_preempted"] == 2


def test_nothing_is_preempted_for_a_job_that_could_not_start_anyway():
    cluster = cluster_of(lab(2, "a", "b"))
    cluster.submit(need("batch", places=("r1n1",), strict=True))
    cluster.submit(need("lab/a"), 2)
    cluster.submit(need("lab/b", places=("r1n1",), strict=True))
    cluster.sleep(20)
    assert not cluster.schedulers.logged["lease_preempted"]


@pytest.mark.parametrize("cpus", [2, 4])
def test_without_preemption_a_large_lease_is_not_starved_by_small_ones(cpus):
    cluster = cluster_of(lab(4, "a", "b", more=""), cpus=4)
    rng = cluster.world.rng("lengths")
    cluster.seconds_of = lambda _: rng.uniform(2, 6)
    cluster.submit(need("lab/a"), 9999)
    assert cluster.finish(cluster.submit(need("lab/b", cpus)), limit=50)["succeeded"] == 1
    assert not cluster.schedulers.logged["lease_preempted"]


def test_a_job_says_whose_work_fills_the_cluster():
    cluster = cluster_of(lab(2, "a"))
    first = cluster.submit(need("batch"), 3, user=ANA)
    Program(cluster, need("lab/a"), 2)
    second = [cluster.submit(need("batch"), user=BO) for _ in range(4)][-1]
    cluster.sleep(2)
    assert cluster.job(second)["reason"].endswith(
        f'ana\'s job {first} in class "batch", user\'s leases in class "lab/a"'
    )


@pytest.mark.parametrize(
    ("wanted", "tasks", "text"),
    [
        (need("batch", 9, 0), 1, "no node can ever hold 9 CPUs; the nearest has 4 CPUs, so ask"),
        (need("batch", 0, 1 << 40), 1, "no node can ever hold 1T; the nearest has 16G, so ask"),
        (need("batch", 0, 0, together=True), 99, "99 tasks can never run together, as the nodes"),
        (need("lab/a", 3, 0), 1, 'a max holds class "lab" to 2 CPUs, so it can never have 3 CPUs;'),
        (need("lab/a", 0, 0, together=True), 3, "so it can never have 3 tasks at once;"),
    ],
)
def test_a_refusal_quotes_only_what_was_asked_for(wanted, tasks, text):
    with pytest.raises(Refused, match=text):
        cluster_of(lab(2, "a"), cpus=4).submit(wanted, tasks)
