"""Outages of remote storage are waited out, and slow reads hold up nobody else's."""

from dataclasses import replace

import pytest

from rackbank.scheduling.staging import io_requests
from rackbank.scheduling.staging.io_requests import IoFailure
from rackbank.sims.jobs.staging import SimStagingDriver
from tests.scheduling.cluster import M, need
from tests.scheduling.test_staging import OTHER, run, small, transfers

UNAVAILABLE = IoFailure("HTTP 503")


@pytest.fixture
def outage(monkeypatch):
    """Makes remote storage answer with a failure for some seconds."""

    def begin(cluster, seconds, failure=UNAVAILABLE):
        def do(driver, request, done, as_usual=SimStagingDriver.do, until=cluster.now + seconds):
            is_read = isinstance(getattr(request, "origin", None), io_requests.FromSource)
            is_remote = is_read or isinstance(request, io_requests.StatSource | io_requests.Upload)
            if is_remote and cluster.now < until:
                driver._clock.after(0.01, done, failure)
            else:
                as_usual(driver, request, done)

        monkeypatch.setattr(SimStagingDriver, "do", do)

    return begin


@pytest.fixture
def slow_files(monkeypatch):
    """Files with "slow" in their paths come at 2K a second."""

    def do(driver, request, done, as_usual=SimStagingDriver.do):
        if isinstance(request, io_requests.Download) and "slow" in request.copy.path:
            slow.add(request.token)
        as_usual(driver, replace(request, rate=2e3) if is_slow(request) else request, done)

    def is_slow(request):
        return getattr(request, "token", None) in slow and request.rate

    slow = set()
    monkeypatch.setattr(SimStagingDriver, "do", do)


@pytest.mark.parametrize("files", [1, 30])
@pytest.mark.parametrize("seconds", [4, 40])
def test_a_brief_outage_fails_no_task_and_loses_no_output(outage, files, seconds):
    cluster = small()
    inputs = cluster.archived(files)
    job = cluster.submit(need(), 30 // files, 2, inputs=inputs, output="/results")
    cluster.seconds_until(lambda: len(cluster.starts) >= 6)
    outage(cluster, seconds)
    assert cluster.finish(job)["succeeded"] == 30


@pytest.mark.parametrize(
    ("failure", "limit"), [(IoFailure("HTTP 403", is_permanent=True), 20), (UNAVAILABLE, 150)]
)
def test_a_lasting_failure_keeps_the_copy_from_tasks_and_is_waited_for_once(outage, failure, limit):
    cluster = small()
    run(cluster, inputs := cluster.archived(1))
    outage(cluster, 9999, failure)
    ended = cluster.finish(cluster.submit(need(), 60, 1, inputs=inputs), limit)
    assert (ended["failed"], len(cluster.reads)) == (60, 1)
    assert failure.text in ended["failure"]


@pytest.mark.parametrize("folder", ["/archive/a/fast", "/elsewhere"])
@pytest.mark.parametrize("jobs", [1, 6])
def test_slow_reads_leave_a_turn_for_another_job(slow_files, jobs, folder):
    cluster = small()
    for job in range(jobs):
        cluster.submit(need(), 1, 1, inputs=cluster.archived(6, M, f"/archive/a/slow{job}"))
    cluster.sleep(20)
    assert len(transfers(cluster)) == 4 + jobs - 1
    quick = cluster.submit(need(), 1, 1, inputs=cluster.archived(3, 3, folder))
    assert cluster.finish(quick, 10)["succeeded"] == 3


def test_one_users_many_slow_jobs_are_bounded_and_leave_a_turn_for_another_user(slow_files):
    cluster = small()
    for job in range(18):
        cluster.submit(need(), 1, 1, inputs=cluster.archived(1, M, f"/archive/a/slow{job}"))
    cluster.sleep(45)
    assert len(transfers(cluster)) == 16
    quick = cluster.submit(need(), 1, 1, inputs=cluster.archived(1, 3, "/archive/a"), user=OTHER)
    assert cluster.finish(quick, 10)["succeeded"] == 1


def test_a_crawling_read_doesnt_throttle_its_nodes_other_transfers(slow_files):
    cluster = small()
    cluster.submit(need(), 1, 1, inputs=cluster.archived(4, M, "/slow"))
    cluster.sleep(10)
    assert len(transfers(cluster)) == 4
    hosts = cluster.scheduler_hosts.values()
    assert max(host.scheduler.stager.throttle.prices.highest for host in hosts) < 0.1
