"""Tasks go where their inputs are, by each of the methods, and inside what DRF admits."""

import itertools
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbank.scheduling import local_requests
from rackbank.scheduling.placement import quincy, solvers
from rackbank.scheduling.placement.problem import (
    CostModel,
    JobGroup,
    PlacementJob,
    PlacementNode,
    PlacementProblem,
    WaitingTasks,
)
from rackbank.scheduling.resources import Resources
from rackbank.sims.jobs.storage import StorageHardware
from tests.scheduling.cluster import G, JobCluster, M, need
from tests.simulated import racks

SLOT = Resources(1000, G)
COSTS = CostModel(100e6, 10e6, 1.0)
SOLVERS = [quincy.solve, solvers.greedy, lambda each: solvers.at_random(each, random.Random(1))]


def problem(slots, *jobs, admitted=1000, prices=None):
    """A node's rack is its first letter."""
    nodes = {
        name: PlacementNode(
            f"/{name[0]}", Resources(1000 * count, G * count), (prices or {}).get(name, 0.0)
        )
        for name, count in slots.items()
    }
    with_room = [name for name in slots if slots[name]]
    return PlacementProblem(nodes, [JobGroup(SLOT, admitted, with_room, list(jobs))], COSTS)


def job(*places, owner="j", waited_s=0.0, limit=1000):
    tasks = [WaitingTasks(n, 1, 100 * M, tuple(each.split())) for n, each in enumerate(places)]
    return PlacementJob(owner, limit, waited_s, tasks, [])


def nodes_in(solution):
    return [node for _, _, node in sorted(solution.placed)]


def test_the_flow_finds_what_a_greedy_queue_misses():
    crossed = problem({"a1": 1, "b1": 1}, job("a1 b1", "a1"))
    assert nodes_in(quincy.solve(crossed)) == ["b1", "a1"]
    assert nodes_in(solvers.greedy(crossed)) == ["a1"]


@pytest.mark.parametrize("solve", SOLVERS[:2])
def test_waiting_lets_a_task_go_to_its_rack_and_then_anywhere(solve):
    def placed(slots, waited_s):
        return nodes_in(solve(problem({"a1": 0} | slots, job("a1", waited_s=waited_s))))

    assert placed({"a2": 1, "b1": 1}, 0.0) == []
    assert placed({"a2": 1, "b1": 1}, 1.5) == placed({"a2": 1, "b1": 1}, 60) == ["a2"]
    assert (placed({"b1": 1}, 1.5), placed({"b1": 1}, 60)) == ([], ["b1"])


@pytest.mark.parametrize("solve", SOLVERS[:2])
@pytest.mark.parametrize(("costly", "cheap"), [("a1", "a2"), ("a2", "a1")])
def test_of_two_copies_the_one_on_the_cheaper_node_is_used(solve, costly, cheap):
    assert nodes_in(solve(problem({"a1": 1, "a2": 1}, job("a1 a2"), prices={costly: 0.9}))) == [
        cheap
    ]


NAMES = ["a1", "a2", "b1", "b2"]
PLACES = st.lists(st.sets(st.sampled_from(NAMES), min_size=1).map(sorted).map(" ".join), max_size=4)
SLOTS = st.fixed_dictionaries(dict.fromkeys(NAMES, st.integers(0, 2)))


@pytest.mark.parametrize("solve", SOLVERS)
@given(SLOTS, st.lists(st.tuples(PLACES, st.integers(0, 3)), min_size=1, max_size=3))
def test_no_method_exceeds_a_node_or_a_jobs_part(solve, slots, demands):
    jobs = [job(*p, owner=str(n), limit=limit, waited_s=99) for n, (p, limit) in enumerate(demands)]
    placed = solve(problem(slots, *jobs)).placed
    assert Counter(node for _, _, node in placed) <= Counter(slots)
    assert Counter(owner for owner, _, _ in placed) <= Counter({j.owner: j.limit for j in jobs})
    assert len({each[:2] for each in placed}) == len(placed)
    assert len(placed) == min(sum(slots.values()), sum(min(j.limit, len(j.tasks)) for j in jobs))


@given(SLOTS, PLACES)
def test_no_assignment_moves_less_than_the_flows(slots, places):
    def cost(pairs):
        homes = [(node, places[task].split()) for task, node in pairs]
        return sum(min(0 if h == n else 1 if h[0] == n[0] else 11 for h in hs) for n, hs in homes)

    placed = quincy.solve(problem(slots, job(*places, waited_s=99))).placed
    free = list(Counter(slots).elements())
    assert cost(each[1:] for each in placed) == min(
        cost(zip(tasks, nodes, strict=True))
        for tasks in itertools.combinations(range(len(places)), len(placed))
        for nodes in itertools.permutations(free, len(placed))
    )


def cluster_with(placement, **options):
    return JobCluster(racks(2, 3), jobs=f'placement = "{placement}"', cpus=2, **options)


@pytest.mark.parametrize("placement", ["Q", "QF", "QP", "QFP", "greedy"])
def test_a_scan_runs_where_its_blocks_are(placement):
    cluster = cluster_with(placement)
    inputs = cluster.registered(list(cluster.hosts) * 6)
    assert cluster.finish(cluster.submit(need(), seconds=1, inputs=inputs))["succeeded"] == 36
    assert sorted((s.task, s.node) for s in cluster.starts) == [
        (task, given.homes[0]) for task, given in enumerate(inputs)
    ]


def test_random_placement_crosses_racks():
    cluster = cluster_with("random")
    inputs = cluster.registered(list(cluster.hosts) * 6)
    assert cluster.finish(cluster.submit(need(), seconds=1, inputs=inputs))["succeeded"] == 36
    assert cluster.storage.cross_rack_bytes > 10 * 100 * M


def test_without_the_solver_the_greedy_method_is_used():
    cluster = cluster_with("QF")
    cluster.schedulers.has_solver = False
    inputs = cluster.registered(list(cluster.hosts) * 2)
    assert cluster.finish(cluster.submit(need(), seconds=1, inputs=inputs))["succeeded"] == 12
    assert all(start.node in inputs[start.task].homes for start in cluster.starts)
    assert cluster.schedulers.logged["placing_greedily"] == 1


@pytest.mark.parametrize("placement", ["QF", "greedy"])
def test_data_on_one_node_doesnt_leave_the_rest_idle(placement):
    cluster = cluster_with(placement)
    inputs = cluster.registered(["r1n1"] * 12, 10 * M)
    job = cluster.submit(need(), seconds=60, inputs=inputs)
    assert cluster.seconds_until(lambda: len(cluster.leases(job)) == 12) < 5


def two_jobs(placement, seconds):
    """The second comes once the first fills the cluster."""
    cluster = cluster_with(placement)
    jobs = []
    for folder in ("/first", "/second"):
        inputs = cluster.registered(list(cluster.hosts) * 30, M, folder)
        jobs.append(cluster.submit(need(), seconds=seconds, inputs=inputs))
        cluster.sleep(3)
    cluster.sleep(25)
    return [len(cluster.leases(job)) for job in jobs], cluster


@pytest.mark.parametrize(
    ("placement", "seconds", "held"),
    [
        ("QF", 7, [6, 6]),
        ("greedy", 7, [6, 6]),
        ("QF", 1000, [12, 0]),
        ("QFP", 1000, [6, 6]),
    ],
)
def test_fair_methods_give_each_job_its_part_and_only_preempting_ones_kill(
    placement, seconds, held
):
    found, cluster = two_jobs(placement, seconds)
    assert found == held
    if "P" not in placement:
        assert max(Counter((s.owner, s.task) for s in cluster.starts).values()) == 1


def test_without_fairness_the_older_job_keeps_most():
    assert two_jobs("Q", 7)[0][0] >= 10


@pytest.mark.parametrize(("placement", "ends_at_home"), [("QP", True), ("Q", False)])
def test_preemption_moves_a_task_that_has_long_to_read_once_its_home_has_room(
    placement, ends_at_home
):
    cluster = cluster_with(placement, hardware=StorageHardware(port=12.5e6))
    blocker = cluster.submit(need(places=("r1n1",), strict=True), 2)
    job = cluster.submit(need(), seconds=1, inputs=cluster.registered(["r1n1"], G))
    cluster.seconds_until(lambda: cluster.leases(job))
    cluster.request(local_requests.CancelJob(blocker))
    assert cluster.finish(job)["state"] == "succeeded"
    assert (cluster.starts[-1].node == "r1n1") == ends_at_home


@pytest.mark.parametrize("placement", ["Q", "QFP", "greedy"])
def test_classes_keep_their_shares_whatever_the_method(placement):
    cluster = JobCluster(racks(2, 5), jobs=f'placement = "{placement}"', cpus=2)
    for name in "bc":
        inputs = cluster.registered(list(cluster.hosts) * 40, M, f"/{name}")
        cluster.submit(need(name), seconds=3, inputs=inputs)
    cluster.submit(need("a"), 1000, seconds=3)
    cluster.sleep(10)
    held = Counter()
    for _ in range(50):
        cluster.sleep(0.37)
        held += cluster.by_class()
    assert [held[name] / 50 for name in "abc"] == pytest.approx([12, 6, 2], abs=0.6)


def test_a_job_with_inputs_outlives_the_root_and_its_master():
    cluster = cluster_with("QF")
    inputs = cluster.registered(
        [f"r1n{n % 3 + 1} r2n{n % 3 + 1} r2n{(n + 1) % 3 + 1}" for n in range(90)]
    )
    job = cluster.submit(need(), seconds=2, inputs=inputs)
    for victim in (lambda: cluster.manager("/"), lambda: cluster.job(job)["master"]):
        cluster.sleep(5)
        cluster.members.kill(name := victim())
        cluster.sleep(5)
        cluster.members.start(name)
    assert cluster.finish(job)["succeeded"] == 90


def test_slow_rounds_of_preemption_starve_no_job_without_inputs(monkeypatch):
    monkeypatch.setattr("rackbank.sims.jobs.schedulers.SOLVE_S", 0.6)
    cluster = JobCluster(racks(2, 3), cpus=3, jobs='placement = "QFP"')
    cluster.submit(need(cpus=2), 10, inputs=cluster.registered(list(cluster.hosts), M))
    cluster.sleep(10)
    assert cluster.finish(cluster.submit(need("b"), 1, 1), 10)["state"] == "succeeded"
