"""A node that fails what others run is avoided, and tasks that fail by themselves still fail."""

from dataclasses import replace

import pytest

from rackbank.scheduling import local_requests
from rackbank.scheduling.jobs.bad_nodes import program_of
from rackbank.scheduling.jobs.messages import JobSpec
from rackbank.sims.jobs.runner import TaskBehaviour
from rackbank.sims.jobs.schedulers import USER
from tests.scheduling.cluster import JobCluster, command, need
from tests.simulated import racks


def cluster_with(behaviour, *, slots=1, seed=1, nodes=5):
    """`behaviour` takes a node, a task and a generator, and gives the seconds and the exit code."""
    cluster = JobCluster(racks(1, nodes), cpus=slots, seed=seed)
    script, rng = cluster.schedulers._script, cluster.world.rng("tasks")

    def run(create, task, command):
        script(create, task, command)
        return TaskBehaviour(*behaviour(create.lease.node, task, rng))

    cluster.schedulers._script = run
    return cluster


def with_bad_node(seed, slots, failing_s, working_s=0.5):
    def behaviour(node, _task, rng):
        is_bad = node == f"r1n{seed % 5 + 1}"
        return (failing_s if is_bad else working_s) * rng.uniform(0.5, 1.5), int(is_bad)

    return cluster_with(behaviour, slots=slots, seed=seed)


@pytest.mark.parametrize(("seed", "slots"), [(1, 1), (2, 2), (3, 8), (4, 8), (5, 128)])
@pytest.mark.parametrize("failing_s", [0.001, 1.5])
def test_one_bad_node_in_five_fails_few_tasks_and_with_a_retry_none(seed, slots, failing_s):
    cluster = with_bad_node(seed, slots, failing_s)
    found = cluster.finish(cluster.submit(need(), 100))
    assert found["failed"] <= 3
    assert found["succeeded"] + found["failed"] == 100
    assert cluster.finish(cluster.submit(need(), 100, retries=1))["succeeded"] == 100


@pytest.mark.parametrize("working_s", [0.002, 20])
def test_it_makes_no_difference_how_long_the_tasks_take(working_s):
    cluster = with_bad_node(1, 16, 0.001, working_s)
    assert cluster.finish(cluster.submit(need(), 100))["failed"] <= 3
    assert cluster.finish(cluster.submit(need(), 100, retries=1))["succeeded"] == 100


def test_a_node_that_goes_bad_midway_is_avoided_and_later_used_again():
    def behaviour(node, _task, rng):
        is_bad = node == "r1n2" and 10 < cluster.now < 30
        return (0.001, 1) if is_bad else (rng.uniform(2, 4), 0)

    cluster = cluster_with(behaviour, slots=2)
    job = cluster.submit(need(), 250)
    cluster.sleep(20)
    assert "it avoids r1n2" in cluster.job(job)["reason"]
    assert cluster.finish(job)["failed"] <= 3
    assert max(start.at for start in cluster.starts if start.node == "r1n2") > 70


def test_a_job_with_inputs_avoids_the_node_that_has_them():
    cluster = cluster_with(lambda node, *_: (0.01, 1) if node == "r1n1" else (1, 0), slots=4)
    inputs = cluster.registered(["r1n1"] * 12, length=1000)
    assert cluster.finish(cluster.submit(need(), 1, inputs=inputs, retries=1))["succeeded"] == 12


@pytest.mark.parametrize(("nodes", "slots"), [(1, 4), (5, 1), (5, 8), (5, 128)])
@pytest.mark.parametrize("retries", [0, 2])
def test_a_job_that_fails_everywhere_ends_promptly(nodes, slots, retries):
    cluster = cluster_with(lambda *_: (0.01, 1), slots=slots, nodes=nodes)
    found = cluster.finish(job := cluster.submit(need(), 100, retries=retries), limit=10)
    assert (found["state"], found["failed"]) == ("failed", 100)
    assert "exited with 1" in found["failure"]
    assert 0 <= cluster.times_started(job).total() - 100 * (retries + 1) <= 1


@pytest.mark.parametrize("slots", [1, 8])
@pytest.mark.parametrize(
    "failing", [range(0, 100, 10), range(1, 100, 2), range(20), range(95, 100)]
)
def test_tasks_that_fail_for_their_own_reasons_fail_and_no_others(slots, failing):
    cluster = cluster_with(
        lambda _, task, __: (0.01, 1) if task in failing else (1, 0), slots=slots
    )
    found = cluster.finish(job := cluster.submit(need(), 100), limit=100 / (5 * slots) + 8)
    assert sorted(found["failed_tasks"]) == list(failing)
    assert found["succeeded"] == 100 - len(failing)
    assert {task for task, n in cluster.times_started(job).items() if n > 1} <= set(failing)


def test_retries_pause_for_longer_and_longer_and_change_nodes():
    cluster = cluster_with(lambda *_: (0.01, 1))
    cluster.finish(cluster.submit(need(), retries=3))
    for pause_s, one, other in zip([1, 2, 4], cluster.starts, cluster.starts[1:], strict=False):
        assert pause_s <= other.at - one.at < pause_s + 1
        assert one.node != other.node
    assert len(cluster.starts) == 4


@pytest.mark.parametrize(("tasks", "node_count"), [(2, 4), (5, 5)])
def test_a_gang_is_retried_elsewhere_unless_it_needs_every_node(tasks, node_count):
    def behaviour(node, *_):
        is_bad = node == cluster.starts[0].node and (tasks == 2 or len(cluster.starts) <= tasks)
        return (0.1, 1) if is_bad else (1, 0)

    cluster = cluster_with(behaviour, nodes=node_count)
    job = cluster.submit(need(together=True), tasks, retries=1)
    assert cluster.finish(job, limit=10)["succeeded"] == tasks


def test_a_job_is_cancelled_while_failures_await_a_verdict():
    cluster = with_bad_node(1, 8, 0.001, 1000)
    job = cluster.submit(need(), 100)
    cluster.sleep(2)
    assert cluster.request(local_requests.CancelJob(job))["state"] == "cancelled"


def with_one_free_node(busy_s, behaviour):
    """Another job fills four nodes. `behaviour` takes a task, and whether it is on the fifth."""
    filled = set()

    def run(node, task, _rng):
        if len(filled) < 4:
            filled.add(node)
            return busy_s, 0
        return behaviour(task, node not in filled)

    cluster = cluster_with(run)
    cluster.submit(need(), 4)
    cluster.seconds_until(lambda: len(filled) == 4)
    return cluster


@pytest.mark.parametrize(
    ("jobs", "tasks", "retries", "failed"), [(1, 20, 0, 2), (1, 20, 1, 0), (8, 1, 1, 0)]
)
def test_tasks_wait_for_busy_nodes_while_only_a_bad_one_has_room(jobs, tasks, retries, failed):
    cluster = with_one_free_node(70, lambda _, is_free: (0.01, 1) if is_free else (0.5, 0))
    submitted = submit_each(cluster, jobs, b"solve", tasks=tasks, retries=retries)
    assert failures(cluster, submitted) == failed


@pytest.mark.parametrize("retries", [0, 2])
def test_a_failing_job_waits_only_once_for_nodes_that_others_fill(retries, monkeypatch):
    monkeypatch.setattr("rackbank.scheduling.jobs.retries.LONG_PATIENCE_HEARTBEATS", 100)
    cluster = with_one_free_node(999, lambda *_: (0.01, 1))
    job = cluster.submit(need(), 20, retries=retries)
    assert cluster.finish(job, limit=105 + 35 * retries)["failed"] == 20


def test_a_retry_soon_returns_to_a_node_that_runs_the_other_tasks_well():
    flaky = {3}
    cluster = with_one_free_node(999, lambda task, _: (0.1, int(task in flaky and flaky.pop())))
    assert cluster.finish(cluster.submit(need(), 5, retries=1), limit=35)["succeeded"] == 5
    assert not flaky


def submit_each(cluster, count, *argv, user=USER, wanted=None, **fields):
    spec = JobSpec("one", wanted or need(), command(1)._replace(argv=(*argv, b"1")), **fields)
    return [cluster.request(local_requests.SubmitJob(spec), user=user)["id"] for _ in range(count)]


def failures(cluster, jobs):
    return sum(cluster.finish(job)["failed"] for job in jobs)


@pytest.mark.parametrize(("seed", "slots", "retries"), [(1, 1, 0), (2, 2, 0), (3, 1, 1)])
def test_jobs_of_one_task_learn_of_a_bad_node_from_each_other(seed, slots, retries):
    cluster = with_bad_node(seed, slots, 0.001, working_s=1)
    jobs = submit_each(cluster, 50, b"solve", retries=retries)
    assert failures(cluster, jobs) <= (0 if retries else 3)


def submit_at_once(cluster, count, **fields):
    spec, replies = JobSpec("one", need(), command(1), **fields), []
    for _ in range(count):
        request = local_requests.SubmitJob(spec)
        cluster.schedulers.request(cluster.running()[-1], request, replies.append)
    cluster.seconds_until(lambda: len(replies) == count)
    return [reply.data["id"] for reply in replies]


def with_first_node_bad(slots, failing_s, working_s):
    """Leases are packed, so the node that gets the first task gets the most."""

    def behaviour(node, _task, rng):
        is_bad = node == cluster.starts[0].node
        return (failing_s if is_bad else working_s) * rng.uniform(0.5, 1.5), int(is_bad)

    return (cluster := cluster_with(behaviour, slots=slots))


@pytest.mark.parametrize(
    ("slots", "failing_s", "working_s", "tasks", "retries"),
    [
        (8, 0.001, 1, 1, 0),
        (32, 1.5, 0.5, 1, 0),
        (32, 1.5, 0.5, 1, 1),
        (128, 0.001, 15, 1, 0),
        (32, 0.5, 2, 2, 0),
        (128, 0.5, 2, 4, 0),
    ],
)
def test_a_wave_of_small_jobs_survives_a_bad_node(slots, failing_s, working_s, tasks, retries):
    cluster = with_first_node_bad(slots, failing_s, working_s)
    jobs = submit_at_once(cluster, 100 // tasks, tasks=tasks, retries=retries)
    assert failures(cluster, jobs) <= (0 if retries else 3)


@pytest.mark.parametrize(("slots", "failing_s"), [(4, 1), (32, 0.01)])
def test_a_wave_of_jobs_that_fail_everywhere_ends_promptly(slots, failing_s):
    cluster = cluster_with(lambda _, __, rng: (failing_s * rng.uniform(0.5, 1.5), 1), slots=slots)
    began = cluster.now
    assert failures(cluster, submit_at_once(cluster, 20)) == 20
    assert len(cluster.starts) <= 21
    assert cluster.now - began < 5


def test_a_new_root_avoids_the_node_that_the_last_one_found_bad():
    cluster = cluster_with(lambda node, *_: (0.01, 1) if node == bad else (1, 0), slots=2)
    bad = cluster.seatless()[0]
    assert failures(cluster, submit_at_once(cluster, 10)) == 2
    cluster.sleep(2)
    cluster.members.kill(cluster.manager("/"))
    cluster.sleep(5)
    began = cluster.now
    assert not failures(cluster, submit_at_once(cluster, 10))
    assert not [start for start in cluster.starts if start.node == bad and start.at > began]


def test_what_one_job_found_spares_later_ones_until_the_node_is_tried_again():
    cluster = cluster_with(lambda node, *_: (0.01, 1) if node == bad else (2, 0))
    bad = "r1n2"
    assert 0 < failures(cluster, submit_each(cluster, 1, b"solve", tasks=10)) <= 3
    jobs = submit_each(cluster, 5, b"solve")
    cluster.sleep(1)
    assert "it avoids r1n2, where other jobs keep failing" in cluster.job(jobs[-1])["reason"]
    assert not failures(cluster, jobs)
    only_there = need(places=(bad,), strict=True)
    assert cluster.finish(*submit_each(cluster, 1, b"solve", wanted=only_there), 2)["failed"]
    bad = None
    cluster.sleep(60)
    submit_each(cluster, 5, b"solve")
    cluster.sleep(1)
    assert len(cluster.leases()) == 5


@pytest.mark.parametrize(
    ("failed", "is_avoided"),
    [
        ([(1000, b"a")], False),
        ([(1000, b"a"), (1000, b"b")], True),
        ([(1001, b"a"), (1001, b"b")], False),
        ([(1001, b"a"), (1002, b"a")], True),
    ],
)
def test_who_else_avoids_a_node_depends_on_whose_programs_it_fails(failed, is_avoided):
    cluster = with_bad_node(1, 1, 0.001)
    for uid, program in failed:
        failures(cluster, submit_each(cluster, 1, program, user=replace(USER, uid=uid), tasks=10))
    assert failures(cluster, submit_each(cluster, 5, b"other")) == (not is_avoided)


def test_jobs_that_fail_everywhere_run_once_each_and_wait_for_nothing():
    cluster = cluster_with(lambda *_: (0.01, 1) if cluster.now > 6 else (999, 0))
    cluster.submit(need(), 4)
    cluster.sleep(3)
    for _ in range(8):
        assert cluster.finish(*submit_each(cluster, 1, b"false"), limit=1)["failed"] == 1
    assert len(cluster.starts) == 4 + 8


def test_a_program_is_told_by_its_name_or_its_script_and_not_by_its_arguments():
    def program(text):
        return program_of(text.encode().split(b","))

    assert program("gzip,a") == program("gzip,-9,b") != program("xz,a")
    assert program("sh,-c,./fit 1") == program("sh,-c,./fit 2") != program("sh,-c,./plot 1")
    assert program("/bin/python3,-u,a.py,1") != program("/bin/python3,-u,b.py,1")
