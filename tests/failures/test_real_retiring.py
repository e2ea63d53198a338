"""Real agents are retired one after another, by the commands that an operator would use."""

import pytest

from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.clients import Cluster, Jobs, Output
from tests.real import rackbank

pytestmark = pytest.mark.slow


def test_a_job_and_the_hours_outlive_all_members_that_first_stored_them(up, tmp_path):
    (tmp_path / "policy.toml").write_text(EXAMPLE_POLICY + "\n[jobs]\nenabled = true\n")
    up("--policy", tmp_path / "policy.toml", "--period=0.25", "--racks=1", "--nodes=4")
    job = Jobs().submit("web", ["seq", "5"])["id"]
    first = Jobs().wait(job, 60)["holders"]
    for name in first:
        rackbank("drain", name)
        rackbank("dev", "stop", name)
        assert name in rackbank("members", "forget", name).stdout
    (last,) = Jobs().status(job)["holders"]
    assert last not in first
    output = b"".join(each.data for each in Jobs().logs(job) if isinstance(each, Output))
    assert output.split() == [b"1", b"2", b"3", b"4", b"5"]
    usage = Cluster().usage(by="node")
    assert {each["node"] for each in usage["gaps"] + [{"node": last}]} <= {*first, last}
    assert {*first} <= {each["name"] for each in usage["rows"]} | {e["node"] for e in usage["gaps"]}
