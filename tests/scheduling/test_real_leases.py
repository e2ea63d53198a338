"""The Python API for masters and frameworks, and Dask on top of it, on real agents."""

import os
import signal
import sys
import time

import pytest
from distributed import Client, KilledWorker

from rackbank.clients import BadInput, Failure, Framework, Jobs, Request
from rackbank.clients.dask import RackbankCluster
from tests.real import eventually, is_running

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_cluster")]
HOG = [sys.executable, "-c", "hog = bytearray(100 << 20); import time; time.sleep(0.6)"]


def test_a_lease_runs_one_task_after_another_and_changes_its_size():
    with Request("web", cpus=0.1, memory="64M", only="r2n1", lifetime="1m") as request:
        lease = request.take("10s")
        assert (lease.node, lease.cpus, lease.memory) == ("r2n1", 0.1, 64 << 20)
        assert lease.run(HOG).result(30).outcome == "out_of_memory"
        assert lease.resize(cpus=0.2, memory="256M")
        assert lease.run(HOG).result(30).succeeded
        assert not lease.resize(cpus=50, timeout="0.3s")
        task = lease.run([*HOG[:2], HOG[2] + "; print(flush=True); time.sleep(60)"])
        eventually(lambda: task.stdout)
        assert lease.resize(memory="32M")
        assert task.result(10).outcome == "out_of_memory"
        assert lease.run(["true"]).result(10).succeeded
        task = lease.run(["sleep", "600"])
        with pytest.raises(BadInput, match="still runs a task"):
            lease.run(["true"])
        task.kill()
        assert task.result(10).outcome == "killed"


def test_closing_kills_what_runs_and_frees_the_nodes():
    with Request("web", 4, together=True) as request:
        tasks = [request.take(10).run(["sh", "-c", "echo $$; sleep 600"]) for _ in range(4)]
        eventually(lambda: all(task.stdout for task in tasks))
        with Request("web") as late, pytest.raises(TimeoutError, match="others are ahead"):
            late.take(2.5)
    assert {task.result(0).outcome for task in tasks} == {"killed"}
    eventually(lambda: not any(is_running(int(task.stdout)) for task in tasks), 5)
    with pytest.raises(Failure, match="closed"):
        request.take()


def test_a_framework_takes_part_of_an_offer():
    with Framework("batch", cpus=0.05, memory="32M", only="/r1") as framework:
        offer = framework.next_offer(10)
        assert offer.location == "/r1"
        with pytest.raises(BadInput, match="more than the offer"):
            offer.accept(100)
        leases = offer.accept(2)
        assert [(lease.node, lease.cpus) for lease in leases] == [(offer.node, 0.05)] * 2
        assert offer.accept() == []
        assert leases[1].run(["printenv", "RACKBANK_CLASS"]).result(10).succeeded


def test_dask_shares_the_cluster_with_an_array_and_loses_a_worker():
    array = Jobs().submit("batch", ["sleep", "0.2"], tasks=10_000)["id"]
    with RackbankCluster("web", 2, memory="1G") as cluster, Client(cluster) as client:
        client.wait_for_workers(2, 60)
        assert cluster.scheduler_address.startswith("tls://")
        assert cluster.dashboard_link.startswith("http://127.0.0.1:")
        assert not any(client.run(lambda dask_worker: list(dask_worker.services)).values())
        assert set(client.run(lambda: os.environ["RACKBANK_CLASS"]).values()) == {"web"}
        done_before = Jobs().status(array)["succeeded"]
        squares = client.map(lambda n: time.sleep(0.05) or n * n, range(120))
        total = client.submit(sum, squares)
        eventually(lambda: sum(each.done() for each in squares) > 20)
        os.kill(victim := min(client.run(os.getpid).values()), signal.SIGKILL)
        assert not total.done()
        assert total.result(60) == sum(n * n for n in range(120))
        client.wait_for_workers(2, 60)
        assert victim not in client.run(os.getpid).values()
        assert Jobs().status(array)["succeeded"] > done_before + 5

        cluster.scale(1)
        eventually(lambda: Jobs().status(array)["running"] == 3)
        client.cancel([*squares, total])
        cluster.adapt(minimum=0, maximum=2, interval="100ms")
        eventually(lambda: Jobs().status(array)["running"] == 4)
        assert client.submit(abs, -3).result(60) == 3
    assert Jobs().cancel(array)["failed"] == 0


def test_dask_says_why_workers_can_not_start():
    with pytest.raises(BadInput, match="no node can ever hold"):
        RackbankCluster("web", cpus=500)
    with RackbankCluster("web", 1, python="/no/such/python") as cluster:
        eventually(lambda: "couldn't start: /no/such/python" in cluster.reason)


def test_a_dask_task_that_kills_its_workers_is_blamed_and_the_cluster_goes_on():
    options = {"allowed_failures": 1}
    with RackbankCluster("web", 1, scheduler_options=options) as cluster, Client(cluster) as client:
        with pytest.raises(KilledWorker):
            client.submit(os.abort).result(60)
        assert client.submit(abs, -3).result(60) == 3


def test_a_callback_that_ends_the_renewing_thread_closes_the_request():
    with Request("web") as request:
        request.take(10).run(["sleep", "0.2"]).add_done_callback(sys.exit)
        with pytest.raises(Failure, match="thread that renews"):
            request.take(10)


def test_releasing_a_lease_beyond_the_count_leaves_the_count():
    with Request("web", 2) as request:
        leases = [request.take(10), request.take(10)]
        request.scale(1)
        assert [lease.release() or request.count for lease in leases] == [1, 0]
