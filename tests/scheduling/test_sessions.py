"""Users' own masters and frameworks: requests, resizes, expiry and offers."""

import pytest

from rackbank.scheduling.resources import Resources
from tests.scheduling.cluster import G, JobCluster, Program, command, need
from tests.simulated import racks


@pytest.fixture
def cluster():
    return JobCluster(racks(2, 2), cpus=4)


def framework(cluster, wanted, count=16):
    program = Program(cluster, wanted, count, is_framework=True)
    cluster.sleep(0.5)
    return program


def test_a_request_grows_and_shrinks(cluster):
    program = Program(cluster, need(), 2)
    program.update(count=5)
    cluster.sleep(1)
    granted = [each["lease"] for each in program.noticed("granted")]
    assert len(granted) == len(cluster.leases()) == 5
    program.update(count=3, releases=tuple(granted[:2]))
    cluster.sleep(2)
    assert {lease.id for lease in cluster.leases()} == set(granted[2:])


def test_a_lease_grows_only_into_room_and_shrinks_at_once(cluster):
    here = need(places=("r1n1",), strict=True)
    program = Program(cluster, here, 1)
    cluster.submit(here, seconds=5)
    cluster.sleep(1)
    (lease,) = cluster.leases(program.owner)
    for size, seconds in [
        (Resources(3000, 2 * G), (0, 0.2)),
        (Resources(4000, G), (3, 5)),
        (Resources(500, G), (0, 0.2)),
    ]:
        program.update(resizes={lease.id: size})
        taken = cluster.seconds_until(lambda s=size: cluster.leases(program.owner)[0].size == s)
        assert seconds[0] <= taken <= seconds[1]


def test_leases_last_while_they_are_renewed_and_expire_after(cluster):
    program = Program(cluster, need(), 2, lifetime_s=10)
    cluster.sleep(100)
    assert len(cluster.leases()) == len(program.noticed("granted")) == 2
    program.hangs = True
    assert 9 < cluster.seconds_until(lambda: not cluster.leases()) < 14


def test_a_node_expires_the_leases_of_a_member_that_has_died(cluster):
    Program(cluster, need(places=("r1n2",)), 2, via="r2n2", lifetime_s=10)
    cluster.sleep(3)
    cluster.members.kill("r2n2")
    assert 7 < cluster.seconds_until(lambda: not cluster.leases()) < 11


def test_a_lost_lease_is_replaced(cluster):
    program = Program(cluster, need(places=("r1n2",)), 1)
    cluster.sleep(1)
    cluster.schedulers.crash("r1n2")
    cluster.seconds_until(lambda: len(program.noticed("granted")) == 2, limit=13)
    assert program.noticed("lost")[0]["why"] == "node r1n2 stopped answering"


def test_a_task_is_run_once_however_often_it_is_asked_for(cluster):
    program = Program(cluster, need(), 1)
    cluster.sleep(1)
    for _ in range(3):
        program.update(runs={cluster.leases()[0].id: (0, command(0.1))})
        cluster.sleep(1)
    assert cluster.times_started(program.owner) == {0: 1}


def test_offers_and_requests_draw_on_one_pool(cluster):
    job = cluster.submit(need(cpus=3), 3)
    program = framework(cluster, need("b", 2))
    assert len(program.offered()) == 1
    assert program.offered()[0] not in cluster.nodes_of(job)
    (offer,) = program.state["offers"]
    late = cluster.submit(need(cpus=2))
    cluster.sleep(1)
    assert cluster.leases(late) == []
    program.update(count=0, choices={offer["id"]: ((Resources(1000, G),) * 2, 0)})
    cluster.sleep(1)
    assert cluster.nodes_of(program.owner) == cluster.nodes_of(late) * 2 == [offer["node"]] * 2


def test_offers_go_in_fair_order():
    cluster = JobCluster(racks(2, 5), cpus=1)
    cluster.submit(need(), 10, seconds=5)
    programs = [framework(cluster, need(name)) for name in "cba"]
    cluster.sleep(5)
    assert [len(program.offered()) for program in programs] == [1, 3, 6]


def test_a_declined_node_is_not_offered_until_its_filter_ends(cluster):
    program = framework(cluster, need(places=("r1n1",), strict=True))
    program.update(choices={program.state["offers"][0]["id"]: ((), 20)})
    cluster.sleep(0.2)
    assert 19 < cluster.seconds_until(program.offered) < 21


def test_an_unanswered_offer_expires_and_can_not_be_accepted_after(cluster):
    program = framework(cluster, need())
    offer = program.state["offers"][0]["id"]
    job = cluster.submit(need("b", 4), 4)
    assert 4 < cluster.seconds_until(lambda: len(cluster.leases(job)) == 4) < 6
    program.update(choices={offer: ((Resources(1000, G),), 0)})
    cluster.sleep(1)
    assert program.noticed("refused") == [{"kind": "refused", "offers": (offer,)}]
    assert cluster.leases(program.owner) == []


def test_more_than_was_offered_is_refused(cluster):
    program = framework(cluster, need())
    program.update(choices={program.state["offers"][0]["id"]: ((Resources(3000, G),) * 2, 0)})
    cluster.sleep(1)
    assert program.noticed("refused")
    assert not cluster.leases()


def test_a_framework_gets_offers_from_a_cluster_that_a_job_keeps_full(cluster):
    cluster.submit(need("b"), 100_000, seconds=1)
    cluster.sleep(2)
    assert cluster.seconds_until(framework(cluster, need("a")).offered) < 3


def test_a_framework_that_has_declined_one_node_still_gets_its_fair_share(cluster):
    program = framework(cluster, need("a"), count=1)
    program.update(count=0, choices={program.state["offers"][0]["id"]: ((), 3600)})
    cluster.submit(need("c"), 100_000, seconds=1)
    cluster.sleep(2)
    program.update(count=4)
    assert cluster.seconds_until(program.offered) < 4
