import signal
from collections import Counter

import psutil
import pytest

from benchmarks.history import through_restarts
from rackbank.clients import Cluster
from tests.adoption.existing import SLEEP, trial_in
from tests.real import as_json, eventually, rackbank, states

pytestmark = pytest.mark.slow


@pytest.mark.cgroups
def test_usage_agrees_with_the_kernel_through_restarts():
    kernel, counted, gaps = through_restarts(2, 1, (signal.SIGTERM, signal.SIGKILL))
    assert counted == pytest.approx(dict(kernel), rel=0.005)
    assert any(gap["counted"] for gap in gaps)


@pytest.mark.cgroups
def test_bills_follow_a_split_class_brief_units_and_a_unit_that_ends_unseen(tmp_path):
    whole = 'classes.bio = { share = 1, match.users = ["5432[12]"] }\n'
    # An exact user would outrank web's glob, and a unit that ends unseen could then be anybody's.
    split = "classes.bio.share = 1\n" + "".join(
        f'classes."bio/u5432{digit}" = {{ share = 1, match.users = ["5432[{digit}]"] }}\n'
        for digit in (1, 2)
    )
    web = 'classes.web = { share = 1, match.units = ["web-*.scope"] }\n'
    kernel = Counter()

    def burn(name, path, *, is_removed=False):
        cgroup = machine.cgroup(path)
        before_s = cgroup.usage_s()
        machine.start(path, ("sh", "-c", "i=0; while [ $i -lt 40000 ]; do i=$((i+1)); done")).wait()
        kernel[name] += cgroup.usage_s() - before_s
        assert not is_removed or eventually(cgroup.remove)

    def agrees():
        billed = {row["name"]: row["cpu_hours"] * 3600 for row in trial.cluster.usage()["rows"]}
        print("billed", billed, "for", kernel)
        return all(abs(billed.get(name, 0) - kernel[name]) < 0.01 for name in {*billed, *kernel})

    with trial_in(tmp_path) as trial:
        trial.init(whole + web)
        machine = trial.machine()
        for path in ("user.slice/user-54321.slice", "user.slice/user-54322.slice", "a.slice/other"):
            machine.start(path, SLEEP)
        eventually(
            lambda: all(psutil.Process(p.pid).status() == "sleeping" for p in machine.processes)
        )
        trial.start("n1", machine)
        burn("bio", second := "user.slice/user-54322.slice")
        (file := tmp_path / "split.toml").write_text(split + web)
        trial.run("policy", "apply", file)
        for index in range(5):
            burn("web", f"a.slice/web-{index}.scope", is_removed=True)
        eventually(agrees)
        burn("bio/u54322", second)
        burn("web", "a.slice/web-last.scope")
        eventually(agrees)
        trial.agents["n1"].kill()
        trial.agents["n1"].wait()
        burn("web", "a.slice/web-last.scope", is_removed=True)
        trial.start("n1", machine)
        eventually(agrees)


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
