"""Which nodes leases go to, gangs, and the requests that are refused at admission."""

import pytest

from rackbank.scheduling.events import HealthChecked
from rackbank.scheduling.leases.messages import NodeSpec, User
from rackbank.scheduling.resources import Resources
from tests.scheduling.cluster import G, JobCluster, Refused, need
from tests.simulated import POLICY, racks, rows


def with_gpus(host):
    return NodeSpec(Resources(4000, 16 * G), ("gpu",) if host.name.endswith("n2") else ())


@pytest.fixture
def cluster():
    return JobCluster(racks(3, 2), cpus=4, supply=with_gpus)


def placed(cluster, wanted, tasks):
    job = cluster.submit(wanted, tasks)
    cluster.sleep(1)
    return cluster.nodes_of(job)


def test_preferred_nodes_come_first_then_their_racks_then_any(cluster):
    assert placed(cluster, need(cpus=4, places=("r2n1",)), 1) == ["r2n1"]
    assert placed(cluster, need(cpus=4, places=("r2n1",)), 1) == ["r2n2"]
    assert len(placed(cluster, need(cpus=4, places=("r2n1",)), 1)) == 1


def test_a_strict_place_and_labels_are_never_left(cluster):
    assert placed(cluster, need(cpus=4, places=("/r3",), strict=True), 5) == ["r3n1", "r3n2"]
    assert placed(cluster, need("b", cpus=4, labels=("gpu",)), 5) == ["r1n2", "r2n2"]


def test_small_leases_are_packed_so_that_large_ones_fit(cluster):
    assert len(set(placed(cluster, need(), 4))) == 1


def test_a_gang_takes_the_smallest_domain_that_holds_it():
    cluster = JobCluster(rows(2, 2, 2), cpus=2)
    placed(cluster, need(places=("w1r1n1",)), 1)
    assert len(set(placed(cluster, need(together=True), 2))) == 1
    assert len({name[:4] for name in placed(cluster, need(together=True), 4)}) == 1
    cluster = JobCluster(rows(2, 2, 2), cpus=2)
    placed(cluster, need(places=("w1r1n1",)), 1)
    assert {name[:2] for name in placed(cluster, need(together=True), 8)} == {"w2"}


def test_a_gang_gets_all_its_leases_or_none(cluster):
    cluster.submit(need(cpus=4), 1, seconds=20)
    gang = cluster.submit(need("b", cpus=4, together=True), 6, seconds=5)
    cluster.sleep(15)
    assert cluster.leases(gang) == []
    assert cluster.finish(gang)["succeeded"] == 6
    times = [start.at for start in cluster.starts if start.owner == gang]
    assert len(times) == 6
    assert max(times) - min(times) < 0.05


def test_a_gang_that_loses_a_node_starts_again_whole(cluster):
    gang = cluster.submit(need(cpus=4, together=True), 3, seconds=30)
    cluster.sleep(2)
    cluster.schedulers.crash(cluster.nodes_of(gang)[0])
    assert cluster.finish(gang)["succeeded"] == 3
    assert cluster.times_started(gang) == {0: 2, 1: 2, 2: 2}


def test_a_gang_stops_when_one_of_it_fails(cluster):
    cluster.code_of = lambda start: start.task == 1
    gang = cluster.submit(need(together=True), 3, seconds=2)
    assert cluster.finish(gang)["state"] == "failed"


@pytest.mark.parametrize(
    ("wanted", "tasks"), [(need("c", 4), 1), (need("a", 4), 1), (need("c", 4, together=True), 6)]
)
def test_a_large_request_is_not_starved_by_a_stream_of_small_ones(cluster, wanted, tasks):
    for seconds in (0.7, 1.1, 1.9):
        cluster.submit(need("a", 0.5), 100_000, seconds)
    for _ in range(3):
        cluster.submit(need("b", 0.5), 300, 2.3)
    cluster.sleep(3)
    large = cluster.submit(wanted, tasks, seconds=1)
    cluster.submit(need("b", 0.5), 100_000, 1.3)
    assert cluster.finish(large, limit=15 if tasks == 1 else 45)["state"] == "succeeded"


def test_a_node_held_for_a_request_that_never_fits_is_given_back():
    cluster = JobCluster({"/r1": "n1"}, cpus=4)
    cluster.submit(need("a"), 1, seconds=10_000)
    cluster.submit(need("b", 3.5), 1)
    cluster.sleep(3)
    assert cluster.finish(cluster.submit(need("c"), 3, seconds=1), limit=90)["succeeded"] == 3


def test_a_node_that_fails_its_health_check_takes_no_work_and_keeps_what_it_has(cluster):
    wanted = need(places=("r1n1",), strict=True)
    first = cluster.submit(wanted)
    cluster.sleep(1)
    cluster.schedulers.deliver(
        cluster.scheduler_hosts["r1n1"], HealthChecked("its fan has stopped")
    )
    second = cluster.submit(wanted, seconds=1)
    cluster.sleep(3)
    assert [lease.owner for lease in cluster.leases()] == [first]
    assert "r1n1: its fan has stopped" in cluster.job(second)["reason"]
    cluster.schedulers.deliver(cluster.scheduler_hosts["r1n1"], HealthChecked(""))
    assert cluster.finish(second, limit=3)["state"] == "succeeded"


def test_a_job_leaves_an_unhealthy_node_between_tasks(cluster):
    job = cluster.submit(need(), 1000, seconds=1)
    cluster.sleep(1)
    cluster.schedulers.deliver(
        cluster.scheduler_hosts["r1n1"], HealthChecked("its fan has stopped")
    )
    cluster.seconds_until(lambda: "r1n1" not in cluster.nodes_of(job), limit=2)
    assert set(cluster.times_started(job).values()) == {1}


@pytest.mark.parametrize(
    ("wanted", "tasks", "words"),
    [
        (need(cpus=5), 1, "no node can ever hold 5 CPUs and 1G; the nearest has 4 CPUs and 16G"),
        (need(memory=17 * G), 1, "no node can ever hold"),
        (need(memory=1000), 1, "16M of memory or more"),
        (need(cpus=3, together=True), 7, "can never run together, as the nodes hold 6"),
        (need(labels=("fpga",)), 1, "no node is labelled fpga; there are gpu"),
        (need(labels=("gpu",), places=("r1n1",), strict=True), 1, "no node in r1n1 is labelled"),
        (need(places=("r1n3",)), 1, 'the cluster has no "r1n3"; did you mean'),
        (need(places=("r1",)), 1, 'the cluster has no "r1"; did you mean "/r1"'),
        (need(places=("/r9",)), 1, 'the cluster has no "/r9"'),
        (need("d"), 1, 'the policy has no class "d"'),
    ],
)
def test_what_can_never_be_met_is_refused_at_once(cluster, wanted, tasks, words):
    began = cluster.now
    with pytest.raises(Refused, match=words):
        cluster.submit(wanted, tasks)
    assert cluster.now - began < 0.1


@pytest.mark.parametrize("phase_s", [0.0, 0.2, 0.4])
@pytest.mark.parametrize("newcomer", ["r1n2", "r2n2"])
def test_a_node_can_be_asked_for_as_soon_as_status_shows_it(newcomer, phase_s):
    cluster = JobCluster(racks(2, 2), start=False)
    for name in sorted({*cluster.hosts} - {newcomer}):
        cluster.members.start(name)
    cluster.sleep(6 + phase_s)
    cluster.members.start(newcomer)
    cluster.via = "r1n1"
    while cluster.states().get(newcomer) != "alive":
        assert cluster.now < 20
    job = cluster.submit(need(places=(newcomer,), strict=True))
    cluster.seconds_until(lambda: cluster.nodes_of(job) == [newcomer], limit=2)


@pytest.mark.parametrize("via", ["r1n1", "r2n3"])
@pytest.mark.parametrize("phase_s", [0.0, 0.2, 0.4])
def test_a_node_that_joins_through_a_neighbour_can_be_asked_for_at_once(via, phase_s):
    cluster = JobCluster(racks(2, 3), start=False)
    for name in sorted({*cluster.hosts} - {"r2n3"}):
        cluster.members.start(name)
    cluster.sleep(6 + phase_s)
    root = cluster.scheduler_hosts[cluster.manager("/")].scheduler
    root.allocator._warm_up._is_quiet = lambda: True  # As if no Join had reached the root.
    cluster.members.start("r2n3")
    cluster.seconds_until(lambda: cluster.members.agents["r2n3"].member.root)
    cluster.via = via
    cluster.sleep(0.001 if via == "r2n3" else 0.03)
    job = cluster.submit(need(places=("r2n3",), strict=True))
    cluster.seconds_until(lambda: cluster.nodes_of(job) == ["r2n3"], limit=2)


@pytest.mark.parametrize("has_dead_node", [False, True])
@pytest.mark.parametrize("loading_s", [0.8, 6])
def test_a_job_waits_for_a_new_member_that_is_loading_its_job_service(loading_s, has_dead_node):
    cluster = JobCluster(racks(2, 3), start=False)
    for name in sorted({*cluster.hosts} - {"r2n3"}):
        cluster.members.start(name)
    cluster.sleep(6)
    if has_dead_node:
        cluster.members.kill(next(name for name in cluster.seatless() if name != "r2n3"))
        cluster.sleep(15)
    cluster.via = cluster.manager("/")
    root = cluster.scheduler_hosts[cluster.via].scheduler
    root.allocator._warm_up._is_quiet = lambda: True  # As if no Join had reached the root.
    load, clock = cluster.members.on_start, cluster.world.clock
    cluster.members.on_start = lambda agent: clock.after(loading_s, load, agent)
    cluster.members.start("r2n3")
    cluster.seconds_until(lambda: cluster.members.agents["r2n3"].member.root)
    counted = cluster.members.agents[cluster.via].member
    cluster.seconds_until(lambda: counted.cluster_members == 6 - has_dead_node)
    job = cluster.submit(need(places=("r2n3",), strict=True))
    cluster.seconds_until(lambda: cluster.nodes_of(job) == ["r2n3"], limit=2)


def test_a_member_without_a_job_service_puts_a_refusal_off_only_for_a_while():
    cluster = JobCluster(racks(1, 3), start=False)
    cluster.members.start("r1n1")
    cluster.sleep(6)
    cluster.members.on_start, cluster.via = lambda _: None, "r1n1"
    cluster.members.start("r1n2")
    cluster.seconds_until(lambda: cluster.members.agents["r1n1"].member.cluster_members == 2)
    for limit_s in (13, 0.1):
        began = cluster.now
        with pytest.raises(Refused, match="the cluster has no"):
            cluster.submit(need(places=("r1n2",)))
        assert cluster.now - began < limit_s


def test_a_member_that_keeps_joining_puts_a_refusal_off_only_for_a_while():
    cluster = JobCluster(racks(2, 2))
    for turn in range(60):
        for step, at in (
            (cluster.members.kill, 0.5 * turn),
            (cluster.members.start, 0.5 * turn + 0.1),
        ):
            cluster.world.clock.at(cluster.now + at, step, "r2n2")
    cluster.sleep(1)
    began, cluster.via = cluster.now, "r1n1"
    with pytest.raises(Refused, match="the cluster has no"):
        cluster.submit(need(places=("r9n9",)))
    assert 5 < cluster.now - began < 11


@pytest.mark.parametrize(
    ("rules", "user", "words"),
    [
        ("", User(0, 0), "may not run as root"),
        ('users = ["ann"]', User(7, 7, (7,), "bob"), "you may not run jobs"),
        ("groups = [20]", User(7, 7, (7, 20)), 'class "z" isn\'t open to you'),
        ("root = true", User(0, 0), None),
        ('groups = ["lab"]', User(7, 7, (7,), "ann", ("lab",)), None),
    ],
)
def test_rights(rules, user, words):
    cluster = JobCluster({"/r1": "n1"}, POLICY + '[classes.z]\nusers = ["ann", "bob"]', jobs=rules)
    if words:
        with pytest.raises(Refused, match=words):
            cluster.submit(need("z"), user=user)
    else:
        assert cluster.finish(cluster.submit(need("z"), seconds=1, user=user))["succeeded"] == 1


@pytest.mark.parametrize(
    ("cpus", "size"), [(8, Resources(1000, 4 * G)), (0.5, Resources(500, 2 * G))]
)
def test_the_default_is_one_cpu_or_a_whole_node_with_its_part_of_the_memory(cpus, size):
    cluster = JobCluster(racks(1, 2), cpus=cpus)
    cluster.submit(need(cpus=0, memory=0))
    cluster.sleep(1)
    assert [lease.size for lease in cluster.leases()] == [size]
