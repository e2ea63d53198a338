"""The samples behind the status page's charts."""

from types import SimpleNamespace

import pytest
import trio

from rackbank.agents.web import sampling
from rackbank.agents.web.class_history import ClassHistory
from rackbank.agents.web.sampling import UsageSeries
from tests.simulated import racks, settled
from tests.web.harness import SimulatedAgent


def shares(capacity=8, **usage):
    classes = [
        {"name": name, "target": 1, "usage": cpus, "state": "idle"} for name, cpus in usage.items()
    ]
    return {"capacity": capacity, "classes": classes}


@pytest.fixture
def source():
    cluster = settled(racks(1, 2))
    return SimulatedAgent(cluster, cluster.seatless()[0])


@pytest.fixture
def history(tmp_path):
    return ClassHistory(tmp_path)


def test_a_silence_and_a_class_that_is_missing_are_gaps(source, history):
    sampler = UsageSeries(source.ask, source.health, history)
    for at, figures in [(0, shares(a=1)), (2, shares(b=5, a=2)), (60, shares(a=3))]:
        sampler.add(at, figures)
    read = sampler.read(["a", "b"])
    assert read["times"] == [0, 2, 4, 60]
    assert [each["usage"] for each in read["classes"]] == [[1, 2, None, 3], [None, 5, None, None]]


def test_it_is_bounded_and_stays_in_order_when_the_clock_is_set_back(source, history):
    sampler = UsageSeries(source.ask, source.health, history)
    for at in [*range(5000), 4990.5]:
        sampler.add(at, shares(a=1))
    times = sampler.read([])["times"]
    assert (times[0], times[-2:]) == (5000 - sampling.SAMPLES_MAX, [4990, 4990.5])


async def test_in_a_large_cluster_the_root_is_seldom_asked_until_someone_looks(
    source, history, autojump_clock
):
    asked = SimpleNamespace(count=0)

    async def ask(_):
        asked.count += 1
        return shares(capacity=8 * 10_000, a=1)

    sampler = UsageSeries(ask, source.health, history)
    with trio.move_on_after(1000):
        await sampler.run()
    assert asked.count == 1
    sampler.read(["a"])
    with trio.move_on_after(100):
        await sampler.run()
    assert asked.count > 40
