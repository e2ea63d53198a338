"""Jobs on real agents that die, restart, are turned on, and serve other users."""

import subprocess
import sys
from collections import Counter

import psutil
import pytest

from rackbank.agents.cluster_folder import EXAMPLE_POLICY, ClusterFolder
from rackbank.agents.doctor import CHECKS
from rackbank.agents.doctor.checks import run_checks
from rackbank.agents.doctor.probes import CheckedMember
from rackbank.clients import Cluster, Jobs, Output, Request, Result
from tests.real import COMMAND, cgroups_of, eventually, is_running, rackbank, root

pytestmark = pytest.mark.slow

RULES = "\n[jobs]\nlost_after = 3\ngrace = 1\n"


SUBMIT_AS = """
import base64, os, sys
from rackbank.clients import Jobs
from rackbank.agents.network import local_client as client

jobs, sockets = Jobs(), client._sockets(Jobs().folder, None)
client._sockets = lambda *_: sockets  # The user can't read the test's folder.
os.setgroups([0]), os.setgid(4321), os.setuid(4321)
print(jobs.submit("web", ["id"], directory="/", labels="gpu")["id"])
"""


def submit_as_another_user():
    return subprocess.check_output([sys.executable, "-c", SUBMIT_AS], text=True).strip()


def start(up, tmp_path, *flags, policy=EXAMPLE_POLICY + RULES):
    (tmp_path / "policy.toml").write_text(policy)
    up("--policy", tmp_path / "policy.toml", "--period=0.25", *flags)


def text_of(job):
    return b"".join(each.data for each in Jobs().logs(job) if isinstance(each, Output)).decode()


def test_a_job_finishes_although_the_root_its_master_and_a_worker_die(up, tmp_path):
    start(up, tmp_path, "--racks=3", "--nodes=2")
    # Tasks are slow until the faults are over, so that the job outlasts them on any machine.
    nap = f"test -e '{tmp_path}/hurry' || sleep 2"
    script = f"echo $RACKBANK_TASK >> '{tmp_path}/starts'; {nap}; echo $RACKBANK_TASK"
    job = Jobs().submit("batch", ["sh", "-c", script], tasks=300)
    follower = subprocess.Popen([*COMMAND, "logs", "-f", job["id"]], stdout=subprocess.PIPE)
    worker = next(n for n in ("r3n2", "r3n1") if n not in job["holders"])
    recorded = {}
    for victim in (root, lambda: Jobs().status(job["id"])["master"], lambda: worker):
        done = eventually(lambda: [Jobs().status(job["id"])["succeeded"]])[0]
        eventually(lambda done=done: Jobs().status(job["id"])["succeeded"] > done + 5)
        results = [e.task for e in Jobs().logs(job["id"]) if isinstance(e, Result) and e.counts]
        starts = Counter(map(int, (tmp_path / "starts").read_text().split()))
        recorded = {task: starts[task] for task in results} | recorded
        rackbank("dev", "kill", name := eventually(victim))
        if name in job["holders"]:  # It needs two of them, and the next victim may be another.
            eventually(lambda name=name: Jobs().status(job["id"])["master"] not in ("", name))
            rackbank("dev", "start", name)
    (tmp_path / "hurry").touch()
    assert Jobs().wait(job["id"], 90)["succeeded"] == 300
    starts = Counter(map(int, (tmp_path / "starts").read_text().split()))
    assert {task: starts[task] for task in recorded} == recorded
    assert starts.total() <= 303
    assert set(map(int, follower.communicate(timeout=30)[0].split())) == set(range(300))


@pytest.mark.parametrize("flags", [[], ["--signals"]], ids=["cgroups", "signals"])
def test_tasks_and_leases_survive_their_agents_restart(up, tmp_path, flags):
    start(up, tmp_path, "--racks=1", "--nodes=1", *flags, policy=EXAMPLE_POLICY)
    script = f"echo $$; until test -e '{tmp_path}/go'; do sleep 0.1; done; echo late; exit 7"
    job = Jobs().submit("batch", ["sh", "-c", script], cpus=0.3)["id"]
    with Request("web", cpus=0.3) as request:
        task = request.take(10).run(["sh", "-c", script])
        pids = [int(eventually(lambda: text_of(job))), int(eventually(lambda: task.stdout))]
        rackbank("dev", "stop", "r1n1")
        rackbank("dev", "start", "r1n1")
        rackbank("dev", "kill", "r1n1")
        assert all(map(is_running, pids))
        (tmp_path / "go").touch()
        eventually(lambda: not any(map(is_running, pids)))
        rackbank("dev", "start", "r1n1")
        assert (task.result(30).code, task.stdout) == (7, b"%d\nlate\n" % pids[1])
        assert task.lease.run(["true"]).result(10).succeeded
        hog = [sys.executable, "-c", "hog = bytearray(200 << 20); import time; time.sleep(30)"]
        assert task.lease.resize(memory="64M")
        assert task.lease.run(hog).result(20).outcome == "out_of_memory"
    assert "exited with 7" in Jobs().wait(job, 30)["failure"]
    assert text_of(job) == f"{pids[0]}\nlate\n"


def test_without_cgroups_shared_pages_count_once_and_a_runners_death_leaves_nothing(up, tmp_path):
    start(up, tmp_path, "--racks=1", "--nodes=1", "--signals")
    forking = "import os, time; hog = b'x' * (50 << 20); os.fork(); os.fork(); time.sleep(1)"
    rackbank("run", "--class=web", "--memory=120M", sys.executable, "-c", forking)
    with Request("web") as request:
        task = request.take(10).run(["sh", "-c", "echo $$; exec sleep 60"])
        psutil.Process(pid := int(eventually(lambda: task.stdout))).parent().kill()
        assert task.result(10).outcome == "lost"
        eventually(lambda: not is_running(pid), 5)


@pytest.mark.cgroups
def test_preemption_gives_a_grace_period_and_dev_down_leaves_nothing(up, tmp_path):
    policy = "[classes.web]\npreempt_after = 0.5\n[classes.batch]\n" + RULES
    start(up, tmp_path, "--racks=1", "--nodes=2", policy=policy)
    script = "trap 'echo saving' TERM; echo $$; while :; do sleep 0.1; done 2>/dev/null"
    job = Jobs().submit("batch", ["sh", "-c", script], tasks=2)["id"]
    eventually(lambda: len(text_of(job).split()) == 2)
    rackbank("run", "--class=web", "true")
    (result,) = [each for each in Jobs().logs(job) if isinstance(each, Result)]
    assert (result.outcome, result.counts) == ("preempted", False)
    eventually(lambda: len(text_of(job).split()) == 4)
    words = text_of(job).split()
    assert words[2] == "saving"
    cluster_id = (Cluster().folder / "cluster.toml").read_text().split('"')[1]
    rackbank("dev", "down")
    assert not any(is_running(int(word)) for word in words if word.isdigit())
    assert cgroups_of(cluster_id) == []


@pytest.mark.cgroups
def test_jobs_are_off_until_the_policy_says_so_and_run_as_their_submitter(tmp_path, monkeypatch):
    folder, check = tmp_path / "cluster", tmp_path / "check"
    monkeypatch.setenv("RACKBANK_CLUSTER", str(folder))
    check.write_text(f"#!/bin/sh\n! cat '{tmp_path}/fault' 2>/dev/null\n")
    check.chmod(0o755)
    rackbank("init")
    flags = [f"--state={tmp_path}/state", "--name=n1", "--address=127.0.0.77", "--no-adopt"]
    flags += ["--node-label=gpu", f"--health-check={check}", "--memory=1G"]

    def health():
        subject = CheckedMember(folder, tmp_path / "state", "n1")
        return run_checks(subject, set(CHECKS) - {"health"}).get("health")

    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen([*COMMAND, "agent", *flags], stderr=log) as agent,
    ):
        try:
            eventually(lambda: Cluster().status()["managers"])
            assert "jobs are off" in rackbank("run", "--class=web", "true", expect=1).stderr
            assert not psutil.Process(agent.pid).children()
            assert health() is None
            (tmp_path / "on.toml").write_text(EXAMPLE_POLICY + "[jobs]\nenabled = true\n")
            assert "enabled" in rackbank("policy", "plan", tmp_path / "on.toml").stdout
            rackbank("policy", "apply", tmp_path / "on.toml")
            assert "may not run as root" in rackbank("run", "--class=web", "id", expect=1).stderr

            job = submit_as_another_user()
            Jobs().wait(job, 30)
            assert text_of(job) == "uid=4321 gid=4321 groups=4321\n"
            assert health().result == "ok"
            (tmp_path / "fault").write_text("the fan has stopped\n")
            eventually(lambda: "unhealthy" in (tmp_path / "log").read_text())
            assert health().result == "warning"
            assert health().text.endswith("the fan has stopped")
            job = submit_as_another_user()
            eventually(lambda: "fan has stopped" in Jobs().status(job)["reason"])
            (tmp_path / "fault").unlink()
            eventually(lambda: {each["state"] for each in Jobs().latest()} == {"succeeded"})
            eventually(lambda: not list(tmp_path.glob("state/leases/*")))
            rackbank("policy", "rollback", 1)
            assert health() is None
        finally:
            agent.terminate()
    assert not cgroups_of(ClusterFolder.open(folder).configuration.id)
