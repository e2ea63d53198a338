import signal

import pytest

from benchmarks.history import through_restarts
from rackbank.clients import Cluster
from tests.real import as_json, eventually, rackbank, states

pytestmark = pytest.mark.slow


@pytest.mark.cgroups
def test_usage_agrees_with_the_kernel_through_restarts():
    kernel, counted, gaps = through_restarts(2, 1, (signal.SIGTERM, signal.SIGKILL))
    assert counted == pytest.approx(dict(kernel), rel=0.005)
    assert any(gap["counted"] for gap in gaps)


def test_hours_outlive_a_damaged_file_a_dead_node_and_its_disk(up):
    _, loads = up("--racks=2", "--nodes=1", "--cpus=0.2", "--period=0.25")
    cluster = Cluster()
    rackbank("mode", "observe")
    loads.start("batch", "r1n1")
    loads.wait_until_running()
    eventually(lambda: cluster.explain_at("batch", "r1n1", "now")["usage"])
    assert "batch used" in rackbank("explain", "batch", "--node=r1n1", "--at=now").stdout
    loads.stop()

    def settled():
        """Nothing more is counted, and the copy has all of it."""
        totals = []
        for _ in range(4):
            mark = cluster.explain_at("batch", "r1n1", "now")["seconds"]
            eventually(lambda m=mark: cluster.explain_at("batch", "r1n1", "now")["seconds"] != m)
            totals.append(cluster.usage()["total"]["cpu_hours"])
        return len(set(totals)) == 1 and totals[0]

    used = pytest.approx(eventually(settled))
    (hours,) = cluster.folder.glob("members/r1n1/**/hours.db")
    hours.write_bytes(b"not a database" * 400)
    eventually(lambda: cluster.usage()["total"]["cpu_hours"] == used)
    eventually(hours.with_suffix(".damaged").exists)
    assert set(states().values()) == {"alive"}

    rackbank("dev", "kill", "r1n1")
    eventually(lambda: states().get("r1n1") != "alive")
    without = as_json("usage", "--by=rack")
    assert [(row["name"], row["cpu_hours"]) for row in without["rows"]] == [("/r1", used)]

    rackbank("dev", "start", "r1n1", "--wipe")
    eventually(lambda: cluster.usage()["unreached"] == [] and len(states()) == 2)
    printed = rackbank("usage", "--since=2h", "--by=node", "--csv")
    assert printed.stdout.splitlines()[1].startswith("r1n1,")
    assert "gap: r1n1" in printed.stderr
    assert cluster.usage()["total"]["cpu_hours"] == used
    assert "is not a time" in rackbank("usage", "--since=whenever", expect=2).stderr
