"""Dominant Resource Fairness over the share tree, and getting a share back between tasks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbank.policy.file import parse_policy
from rackbank.scheduling.allocator.drf import LeaseDemand, fair_counts
from rackbank.scheduling.allocator.requests import QueueEntry
from rackbank.scheduling.leases.messages import NodeSpec
from rackbank.scheduling.resources import Resources
from tests.scheduling.cluster import JOBS_ON, G, JobCluster, need
from tests.simulated import POLICY, racks

EQUAL = "[classes.a]\n[classes.b]\n"
SLOT = Resources(1000, G)


def counts(policy, total, **demands):
    """Each keyword is an owner. Its class is the part before any "_", with "X" for "/"."""
    entries = {
        QueueEntry(name, name.partition("_")[0].replace("X", "/"), age): demand
        for age, (name, demand) in enumerate(demands.items())
    }
    return fair_counts(parse_policy(policy, "test"), total, total, entries)[0]


def test_the_drf_papers_example_on_a_cluster():
    """Ghodsi et al., NSDI 2011, section 4.1."""
    cluster = JobCluster(
        {"/r1": "n1"}, EQUAL, cpus=9, supply=lambda _: NodeSpec(Resources(9000, 18 * G))
    )
    cluster.submit(need("a", 1, 4 * G), 1000, seconds=2)
    cluster.submit(need("b", 3, 1 * G), 1000, seconds=3)
    cluster.sleep(10)
    for _ in range(10):
        cluster.sleep(1.1)
        assert cluster.by_class() == {"a": 3, "b": 2}


def test_the_drf_papers_example_in_either_order():
    a, b = LeaseDemand(Resources(1000, 4 * G), 99), LeaseDemand(Resources(3000, G), 99)
    assert counts(EQUAL, Resources(9000, 18 * G), a=a, b=b) == {"a": 3, "b": 2}
    assert counts(EQUAL, Resources(9000, 18 * G), b=b, a=a) == {"a": 3, "b": 2}


def test_what_a_class_leaves_goes_to_its_siblings_first():
    policy = EQUAL + '[classes."a/x"]\n[classes."a/y"]\nshare = 3\n'
    many, few = LeaseDemand(SLOT, 999), LeaseDemand(SLOT, 10)
    assert counts(policy, SLOT.times(80), aXx=many, aXy=many, b=many) == {
        "aXx": 10,
        "aXy": 30,
        "b": 40,
    }
    assert counts(policy, SLOT.times(80), aXx=many, aXy=few, b=many) == {
        "aXx": 30,
        "aXy": 10,
        "b": 40,
    }


def test_a_class_gains_nothing_by_more_jobs():
    many = LeaseDemand(SLOT, 99)
    assert counts(EQUAL, SLOT.times(8), a_1=many, a_2=many, b=many) == {"a_1": 2, "a_2": 2, "b": 4}


def test_min_max_and_a_share_of_zero():
    policy = "[classes.a]\nshare = 0\n[classes.b]\nmax = 5\nshare = 9\n[classes.c]\nmin = 12\n"
    many = LeaseDemand(SLOT, 99)
    assert counts(policy, SLOT.times(14), a=many, b=many, c=many) == {"a": 0, "b": 2, "c": 12}
    assert counts(policy, SLOT.times(14), a=many, b=many) == {"a": 9, "b": 5}


sizes = st.builds(Resources, st.integers(100, 8000), st.integers(1, 16).map(G.__mul__))


@given(
    st.lists(
        st.builds(LeaseDemand, sizes, st.integers(1, 3000), st.just(False)), min_size=3, max_size=3
    ),
    st.integers(1, 3000),
)
def test_fair_counts_fit_and_leave_nothing_that_anyone_could_use(demands, scale):
    total = Resources(1000, 3 * G).times(scale)
    given_out = counts(POLICY, total, **dict(zip("abc", demands, strict=True)))
    for name, demand in zip("abc", demands, strict=True):
        total = total.minus(demand.size.times(given_out[name]))
    assert min(total) >= 0
    for name, demand in zip("abc", demands, strict=True):
        assert given_out[name] == demand.count_wanted or not demand.size.fits(total)


def test_latecomers_get_their_shares_between_tasks_and_nothing_is_killed():
    cluster = JobCluster(racks(2, 5), cpus=4)
    jobs = [cluster.submit(need(name), 3000, seconds=2) for name in "cba"]
    cluster.seconds_until(lambda: cluster.by_class() == {"a": 24, "b": 12, "c": 4}, limit=8)
    settled = set(cluster.leases())
    cluster.sleep(20)
    assert set(cluster.leases()) == settled
    assert all(set(cluster.times_started(job).values()) == {1} for job in jobs)


def test_a_max_bounds_leases_on_an_idle_cluster():
    cluster = JobCluster(racks(1, 3), "[classes.a]\nmax = 5\n")
    job = cluster.submit(need("a", 2), 10)
    cluster.sleep(3)
    assert len(cluster.leases()) == 2
    assert cluster.job(job)["reason"] == 'class "a" is at its max'


def republish(cluster, policy):
    cluster.publish(cluster.running()[0], "policy", 2, policy + JOBS_ON)


@pytest.mark.parametrize("policy", ["[classes.a]\n", EQUAL + 'users = ["another"]\n'])
def test_a_job_that_loses_its_class_or_its_rights_gives_way(policy):
    cluster = JobCluster(racks(1, 3), EQUAL, cpus=2)
    barred = cluster.submit(need("b"), 9999, seconds=1)
    republish(cluster, policy)
    cluster.sleep(4)
    assert cluster.leases() == []
    assert '"b"' in cluster.job(barred)["reason"]


def test_a_lowered_max_shrinks_a_job_and_holds_no_node_idle():
    cluster = JobCluster(racks(1, 3), EQUAL, cpus=4)
    cluster.submit(need("b"), 9999, seconds=1)
    republish(cluster, EQUAL + "max = 2\n")
    cluster.seconds_until(lambda: cluster.by_class() == {"b": 2}, limit=4)
    cluster = JobCluster(racks(1, 3), EQUAL + "max = 2\n", cpus=4)
    for name in "bba":
        cluster.submit(need(name), 99 if name == "a" else 2, seconds=3 if name == "a" else 999)
        cluster.sleep(3)
    assert cluster.by_class() == {"a": 10, "b": 2}


@pytest.mark.parametrize(("policy", "part"), [(POLICY, 0.8), ("[classes.a]\n[classes.c]\n", 0.25)])
def test_whole_node_tasks_and_small_ones_take_turns(policy, part):
    cluster = JobCluster({"/r1": "n1"}, policy, cpus=4)
    large = cluster.submit(need("c", 4), 9999, seconds=2)
    small = cluster.submit(need("a"), 9999, seconds=2)
    cluster.sleep(200)
    assert cluster.job(small)["succeeded"] > part * 400
    assert cluster.job(large)["succeeded"] > 5


def test_a_min_does_not_keep_a_gang_from_its_turn():
    cluster = JobCluster(racks(1, 3), EQUAL + "min = 1\n", cpus=2)
    cluster.submit(need("b"), 9999, seconds=1)
    gang = cluster.submit(need("a", 2, together=True), 3, seconds=1)
    assert cluster.finish(gang, limit=40)["succeeded"] == 3


def test_nodes_that_two_classes_are_held_to_are_shared_like_the_cluster():
    cluster = JobCluster(racks(1, 3), cpus=7)
    for name in "ca":
        cluster.submit(need(name, places=("r1n1",), strict=True), 9999, seconds=1)
    cluster.sleep(8)
    assert cluster.by_class() == {"a": 6, "c": 1}
