"""LATE: which task is backed up, where, and whose result counts."""

import pytest

from rackbank.scheduling.jobs import journal
from rackbank.scheduling.jobs.speculation import (
    RunningAttempt,
    SpeculationSnapshot,
    longest_time_to_end,
)
from rackbank.scheduling.leases.task_queue import TaskQueue
from tests.scheduling.cluster import JobCluster, need
from tests.simulated import racks


def snapshot(*running, slots=5, speculative=0, speeds=None, finished_s=(60.0,) * 4):
    return SpeculationSnapshot(
        running, finished_s, len(finished_s), speeds or {}, slots, speculative
    )


def test_the_longest_time_left_is_chosen_and_not_the_slowest_rate():
    # The authors' example: three times slower with a minute left, or 1.9 times with 1.8 minutes.
    slowest, latest = RunningAttempt(1, "a", 120, 2 / 3), RunningAttempt(2, "b", 6, 0.1 / 1.9)
    assert longest_time_to_end(snapshot(slowest, latest, finished_s=[50] * 4)).tasks == [2]


@pytest.mark.parametrize(("slots", "speculative", "count"), [(2, 0, 1), (2, 1, 0), (20, 1, 3)])
def test_speculation_is_capped_at_a_fifth_of_slots_but_at_least_one(slots, speculative, count):
    slow = [RunningAttempt(task, "a", 100, 0.1) for task in range(8)]
    assert (
        len(longest_time_to_end(snapshot(*slow, slots=slots, speculative=speculative)).tasks)
        == count
    )


def test_only_the_slowest_quarter_of_tasks_and_of_nodes_count_as_slow():
    running = [RunningAttempt(task, "a", 100, 0.02 * (task + 1)) for task in range(8)]
    speeds = {"a": 0.1, "b": 0.5, "c": 1.0, "d": 1.0, "e": 1.0, "f": 1.0, "g": 1.0, "h": 1.0}
    advice = longest_time_to_end(snapshot(*running, slots=100, speeds=speeds, finished_s=[1] * 3))
    assert advice == ([0, 1, 2], ["a", "b"])


def with_a_slow_node(*, reports=True, slowdown=20):
    cluster = JobCluster(racks(2, 3), cpus=1)
    cluster.slowdown, cluster.reports = {"r2n2": slowdown}, reports
    return cluster


@pytest.mark.parametrize("reports", [True, False])
@pytest.mark.parametrize("has_inputs", [False, True])
def test_a_straggler_is_superseded_and_killed(reports, has_inputs):
    cluster = with_a_slow_node(reports=reports)
    fields = {"inputs": cluster.registered(cluster.hosts)} if has_inputs else {"tasks": 6}
    job = cluster.submit(need(), seconds=10, speculate=True, **fields)
    assert cluster.finish(job, limit=45)["succeeded"] == 6
    slow, second = (s for s in cluster.starts if cluster.times_started(job)[s.task] > 1)
    assert slow.node == "r2n2" != second.node
    items = cluster.items(job)
    assert sorted(i.ended.task for i in items if isinstance(i, journal.TaskResult)) == [*range(6)]
    assert [i.ended.outcome for i in items if isinstance(i, journal.AttemptSuperseded)] == [
        "killed"
    ]
    cluster.sleep(1)
    assert not cluster.leases()


def test_nothing_is_speculated_without_being_asked_or_without_a_straggler():
    for slowdown, speculate in ((20, False), (1, True)):
        cluster = with_a_slow_node(slowdown=slowdown)
        cluster.finish(cluster.submit(need(), 15, 10, speculate=speculate))
        assert len(cluster.starts) == 15


def test_a_speculative_attempt_that_fails_leaves_the_first_attempt_to_finish():
    cluster = with_a_slow_node(slowdown=6)
    cluster.code_of = lambda start: int(len(cluster.starts) > 6)
    job = cluster.finish(cluster.submit(need(), 6, 10, speculate=True))
    assert (job["succeeded"], len(cluster.starts)) == (6, 8)


def test_no_speculative_attempt_goes_to_a_slow_node():
    cluster = JobCluster(racks(2, 4), cpus=1)
    cluster.slowdown = {"r1n1": 3, "r2n2": 100}
    job = cluster.submit(need(), 24, 10, speculate=True)
    assert cluster.finish(job)["succeeded"] == 24
    assert {start.node for start in cluster.starts[24:]}.isdisjoint(cluster.slowdown)
    assert cluster.starts[24:]


@pytest.mark.parametrize(("progress", "tasks"), [(0.01, [1]), (0.2, [])])
def test_a_task_gets_a_third_attempt_only_if_the_second_straggles_too(progress, tasks):
    both = RunningAttempt(1, "a", 100, 0.1), RunningAttempt(1, "b", 10, progress)
    assert longest_time_to_end(snapshot(*both, slots=20, speculative=1)).tasks == tasks


def test_no_report_of_progress_is_too_small(monkeypatch):
    report = TaskQueue.report_progress
    monkeypatch.setattr(TaskQueue, "report_progress", lambda queue, _: report(queue, 5e-324))
    cluster = JobCluster(racks(2, 3), cpus=1)
    assert cluster.finish(cluster.submit(need(), 1, 10, speculate=True))["state"] == "succeeded"


@pytest.mark.parametrize("seed", [2, 3, 4, 6])
def test_a_speculative_attempt_that_fails_between_two_masters_doesnt_fail_its_task(seed):
    cluster = JobCluster(racks(2, 4), cpus=1, seed=seed)
    workers = tuple(cluster.seatless()[:4])
    cluster.slowdown, cluster.code_of = {workers[-1]: 8}, lambda _: int(len(cluster.starts) > 4)
    job = cluster.submit(need(places=workers, strict=True), 4, 10, speculate=True)
    cluster.seconds_until(lambda: len(cluster.starts) > 4)
    master = cluster.job(job)["master"]
    cluster.sleep(6)
    cluster.schedulers.crash(master)
    cluster.sleep(15)
    assert cluster.finish(job, 900)["state"] == "succeeded"
