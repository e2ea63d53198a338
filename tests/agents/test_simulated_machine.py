"""The latency benchmark gives a real agent an enforcer of its own, which must keep up."""

import pytest

from benchmarks.latency import RestOfCluster, rest_of_cluster
from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.agents.dev.loads import scratch_cluster
from rackbank.agents.dev.plan import make_plan
from rackbank.clients import Cluster


@pytest.mark.slow
def test_an_agent_on_a_simulated_machine_joins_real_ones():
    plan = make_plan(1, 1, 1.0, signals=False, pressure=True)
    with (
        scratch_cluster(plan, EXAMPLE_POLICY) as (dev, _),
        rest_of_cluster(dev.folder, plan.members[0].address),
    ):
        members = Cluster(dev.folder).status()["members"]
        assert {each["name"]: each["cpus"] for each in members}["rest"] == RestOfCluster.cpus
