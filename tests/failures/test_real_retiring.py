"""Real agents are retired one after another, by the commands that an operator would use."""

import pytest

from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.agents.history.queries import GetHours
from rackbank.clients import Cluster, Jobs, Output
from rackbank.clients.history.recordings import query_pages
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
        assert Cluster().forget(name) == {"forgotten": [name]}
    (last,) = Jobs().status(job)["holders"]
    assert last not in first
    output = b"".join(each.data for each in Jobs().logs(job) if isinstance(each, Output))
    assert output.split() == [b"1", b"2", b"3", b"4", b"5"]
    members = Cluster().status()["members"]
    pages = query_pages(Cluster().folder, members, GetHours(since=0, until=2**40))
    assert {row[1] for _, page in pages for row in page["rows"]} == {*first, last}
