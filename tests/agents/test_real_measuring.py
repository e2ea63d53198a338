"""Measuring, on real cgroups and real agents."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from pytest import approx  # noqa: PT013

from rackbank.agents.cgroups.cgroup import find_cgroup, find_folders
from rackbank.agents.cgroups.cpus import NodeCpus
from rackbank.agents.cgroups.meters import CgroupMeter, MeterContext
from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.agents.dev.loads import scratch_cluster
from rackbank.agents.dev.plan import make_plan
from rackbank.clients import Cluster
from tests.real import COMMAND, as_json, comes_to, eventually, free_port, members, rackbank, typical

pytestmark = pytest.mark.cgroups
TWO_CPUS = pytest.mark.skipif(len(NodeCpus().current()) < 2, reason="needs two CPUs")

WAKE_TOGETHER = """
import os, time
first = os.getpid()
for _ in range(4):
    os.fork()
until = time.thread_time()
while os.kill(first, 0) is None:
    time.sleep(0.1 - time.monotonic() % 0.1)
    until += 0.0005
    while time.thread_time() < until:
        pass
"""
SPINNERS = "for each in 1 2 3; do while :; do :; done & done; wait"
BUILD = "yes | xargs -P3 -n1 sh -c 'i=0; while [ $i -lt 5000 ]; do i=$((i+1)); done'"


@contextlib.contextmanager
def running_in_a_cgroup(script):
    cgroup = find_cgroup().child(f"rackbank-test-{os.getpid()}")
    cgroup.create()
    enter = {"preexec_fn": lambda: cgroup.add(os.getpid()), "start_new_session": True}
    shell = subprocess.Popen(["sh", "-c", script], **enter)
    try:
        yield cgroup
    finally:
        os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
        eventually(cgroup.remove)


@pytest.mark.parametrize("script", [SPINNERS, BUILD], ids=["spinners", "build"])
def test_three_busy_processes_under_a_quota_want_three_cpus(script):
    if not find_cgroup().may_hold_processes_and_children():
        pytest.skip("needs a cgroup that can have children with quotas")
    with running_in_a_cgroup(script) as cgroup:
        cgroup.set_quota(0.3)
        cpu_ids = frozenset(range(max(NodeCpus().current()) + 2))  # One CPU needs no sample.
        meters = [CgroupMeter(cgroup, MeterContext(cpu_ids, each)) for each in (True, False)]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "sched_getaffinity", lambda _: cpu_ids)

            def is_right():
                began_at = time.monotonic()
                time.sleep(0.3)
                for meter in meters:
                    meter._context.budget.start_period(len(cpu_ids))
                demands = [meter.rates(time.monotonic() - began_at).demand for meter in meters]
                return demands == approx([3, 3], rel=0.1)

            is_right()  # The first period has no earlier counts.
            eventually(is_right)


@pytest.mark.slow
def test_a_service_whose_threads_wake_together_costs_no_class_its_due(up):
    _, loads = up("--racks", 1, "--nodes", 2, "--cpus", 0.4, "--no-pressure")
    loads.start("web", "r1n1", [sys.executable, "-S", "-c", WAKE_TOGETHER])
    loads.start("research", "r1n1"), loads.start("batch", "r1n1"), loads.start("batch", "r1n2")
    loads.wait_until_running()
    # Only the first of web's processes is counted.
    comes_to(loads, {"web": 0.007, "batch": 0.745, "research": 0.248}, 0.02)
    assert typical(lambda: Cluster().explain("web")["demand"]) < 0.2


@pytest.mark.slow
@TWO_CPUS
def test_shares_hold_on_a_node_that_is_a_quota_on_more_cpus():
    plan = make_plan(1, 1, 0.4, signals=False, pressure=True)
    plan = replace(plan, members=(replace(plan.members[0], pinned=()),))
    with scratch_cluster(plan, EXAMPLE_POLICY) as (dev, loads):
        for name in ("web", "research", "research"):
            loads.start(name, "r1n1")
        loads.wait_until_running()
        comes_to(loads, {"web": 6 / 7, "research": 1 / 7}, 0.02)
        shares = Cluster(dev.folder).shares
        assert not typical(lambda: sum(each["throttled"] for each in shares()["classes"]))


@TWO_CPUS
@pytest.mark.slow
def test_the_node_follows_its_cpuset_whatever_the_agents_affinity(tmp_path, monkeypatch):
    if "cpuset" not in (folders := find_folders()):
        pytest.skip("needs the cpuset controller on cgroup v1")
    above = Path(folders["cpuset"])
    first, second = sorted(NodeCpus().current())[:2]
    cpuset = above / f"rackbank-test-{os.getpid()}"
    monkeypatch.setenv("RACKBANK_CLUSTER", str(tmp_path / "cluster"))
    rackbank("init", "--seed", address := f"127.0.0.1:{free_port()}", "--period", 0.2)

    def confine():
        (cpuset / "cgroup.procs").write_text(str(os.getpid()))
        os.sched_setaffinity(0, {first})

    def has_cpus(count):
        refusal = subprocess.run([*COMMAND, *task, "--cpus=2", "true"], capture_output=True)
        return members()["n1"]["cpus"] == count and bool(refusal.returncode) == (count < 2)

    flags = ["--name=n1", f"--address={address}", f"--state={tmp_path}/state", "--no-adopt"]
    task = ["run", "--class=web"]
    with contextlib.ExitStack() as cleanup:
        cpuset.mkdir()
        cleanup.callback(eventually, lambda: subprocess.call(["rmdir", cpuset]) == 0)
        (cpuset / "cpuset.mems").write_text((above / "cpuset.effective_mems").read_text())
        (cpuset / "cpuset.cpus").write_text(f"{first},{second}")
        command = [*COMMAND, "agent", *flags, f"--dev-uid={os.geteuid()}"]
        agent = cleanup.enter_context(subprocess.Popen(command, preexec_fn=confine))
        cleanup.callback(agent.terminate)
        eventually(lambda: has_cpus(2))
        assert rackbank(*task, "nproc").stdout == "2\n"
        (cpuset / "cpuset.cpus").write_text(f"{first}")
        eventually(lambda: has_cpus(1))
        eventually(lambda: as_json("shares")["capacity"] <= 1)
        (cpuset / "cpuset.cpus").write_text(f"{first},{second}")
        eventually(lambda: has_cpus(2))
