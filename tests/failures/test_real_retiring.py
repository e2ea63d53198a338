"""Real agents are retired one after another, by the commands that an operator would use."""

import pytest

from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.agents.history.queries import GetHours
from rackbank.clients import Cluster, Jobs, Output
from rackbank.clients.history.recordings import query_pages
from tests.real import eventually, rackbank, states

pytestmark = pytest.mark.slow


def test_a_job_and_the_hours_outlive_all_members_that_first_stored_them(up, tmp_path):
    (tmp_path / "policy.toml").write_text(EXAMPLE_POLICY + "\n[jobs]\nenabled = true\n")
    up("--policy", tmp_path / "policy.toml", "--period=0.25", "--racks=1", "--nodes=4")
    job = Jobs().submit("web", ["seq", "5"])["id"]
    first = Jobs().wait(job, 60)["holders"]
    for name in first:
        rackbank("drain", name)
        rackbank("dev", "stop", name)
        eventually(lambda name=name: states().get(name) != "alive")
        assert Cluster().forget(name) == {"forgotten": [name]}
    (last,) = Jobs().status(job)["holders"]
    assert last not in first
    output = b"".join(each.data for each in Jobs().logs(job) if isinstance(each, Output))
    assert output.split() == [b"1", b"2", b"3", b"4", b"5"]
    members = Cluster().status()["members"]
    pages = query_pages(Cluster().folder, members, GetHours(since=0, until=2**40))
    assert {row[1] for _, page in pages for row in page["rows"]} == {*first, last}


def test_one_of_two_goes_on_after_a_forced_forget_of_a_master_that_died(up, tmp_path):
    (tmp_path / "policy.toml").write_text(EXAMPLE_POLICY + "\n[jobs]\nenabled = true\n")
    up("--policy", tmp_path / "policy.toml", "--period=0.25", "--racks=1", "--nodes=2")
    job = Jobs().submit("web", ["sleep", "600"])["id"]
    master = eventually(lambda: Jobs().status(job)["master"])
    (other,) = set(Jobs().status(job)["holders"]) - {master}
    rackbank("dev", "kill", master)
    eventually(lambda: [m for m in Cluster().status()["members"] if m["state"] == "dead"])
    assert Cluster().force_forget(master)["forgotten"] == [master]
    eventually(lambda: Jobs().status(job)["master"] == other)
    assert Jobs().cancel(job)["state"] == "cancelled"
