"""Congestion prices, and the transfers that wait for them."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbank.scheduling.events import Utilization
from rackbank.scheduling.staging import prices
from rackbank.scheduling.staging.prices import NodePrices
from rackbank.sims.cluster.network import Flow, Pipe, share_bandwidth
from rackbank.sims.jobs.storage import StorageHardware
from tests.scheduling.cluster import G, JobCluster, need
from tests.simulated import racks


def test_the_price_is_the_papers_formula():
    assert [prices.price_of(u, 9) for u in (0, 0.5, 1, 7)] == pytest.approx([0, 0.25, 1, 1])


def test_a_node_advertises_its_highest_price_and_that_follows_smoothly():
    smoothed = NodePrices()
    smoothed.update(Utilization(cpu=0.2, disk=1.0), 0.1)
    assert 0.2 < smoothed.highest == smoothed.by_resource.disk < 0.8
    smoothed.update(Utilization(disk=1.0), 10)
    smoothed.update(Utilization(), 0.25)
    assert 0.7 < smoothed.highest < 0.9


def test_a_background_transfer_speeds_up_below_its_bid_and_waits_above():
    assert prices.next_rate(1e6, 0.3, 0.2) > 1e6 > prices.next_rate(1e6, 0.3, 0.4) > 0
    assert prices.next_rate(1e6, prices.URGENT, 1.0) == math.inf


def read_beside_writing_back(setting):
    """How long a task's read of its own disk takes, while its node writes an output back."""
    cluster = JobCluster(racks(1, 3), jobs=f"prices = {setting}", cpus=2)
    cluster.storage.output_bytes, here = 8 * G, need(places=("r1n2",), strict=True)
    writer = cluster.submit(here, 30, 5, output="/results", parallel=1)
    cluster.sleep(14)
    assert cluster.storage.remote_pipe.moved > G / 2
    job = cluster.submit(here, 1, 0, inputs=cluster.registered(["r1n2"], 2 * G))
    cluster.finish(job)
    price = (
        cluster.scheduler_hosts[cluster.manager("/")]
        .scheduler.allocator.pool.nodes["r1n2"]
        .heartbeat.price
    )
    assert price > 0.5
    assert cluster.job(writer)["state"] == "running"
    return next(s.at for s in cluster.starts if s.owner == job) - cluster.reads[0][0].at


def test_background_transfers_make_way_for_a_tasks_read():
    alone_s = 2 * G / 200e6
    assert (
        read_beside_writing_back("true")
        < 1.1 * alone_s
        < 2 * alone_s
        < read_beside_writing_back("false")
    )


@pytest.mark.parametrize(("setting", "slowdown"), [("true", (0.9, 1.2)), ("false", (2, 9))])
def test_a_neighbours_replication_makes_way_on_the_racks_uplink(setting, slowdown):
    hardware = StorageHardware(uplink=12.5e6)
    cluster = JobCluster(racks(2, 2), jobs=f"prices = {setting}", cpus=2, hardware=hardware)
    hot = cluster.registered(["r1n2"] * 3, 8 * G, "/hot")
    cluster.submit(need(places=("r1n2", "r2n2"), strict=True), 50, inputs=hot, parallel=1)
    cluster.sleep(10)
    assert cluster.storage.cross_rack_bytes > 50e6
    began_at, read = cluster.now, cluster.registered(["r1n1"], 100_000_000)
    cluster.finish(cluster.submit(need(places=("r2n1",), strict=True), 1, 0, inputs=read))
    assert slowdown[0] < (cluster.now - began_at) / 8 < slowdown[1]


@given(st.lists(st.tuples(st.sets(st.integers(0, 3), min_size=1), st.sampled_from([1, 30, 1e9]))))
def test_simulated_flows_share_pipes_max_min_fairly(paths):
    pipes = [Pipe(rate) for rate in (10, 40, 100, 100)]
    flows = [
        Flow(1, [pipes[n] for n in sorted(path)], print, rate_limit) for path, rate_limit in paths
    ]
    share_bandwidth(flows)
    rates = {pipe: [flow.rate for flow in flows if pipe in flow.pipes] for pipe in pipes}
    assert all(sum(rates[pipe]) <= pipe.rate + 1e-6 for pipe in pipes)
    for flow in flows:
        full = [pipe for pipe in flow.pipes if sum(rates[pipe]) > pipe.rate - 1e-6]
        assert flow.rate == flow.rate_limit or any(flow.rate > max(rates[p]) - 1e-6 for p in full)
