"""`dev up`, as root."""

import os
import signal
from pathlib import Path

from tests.guest.measuring import comes_to, cpus_used
from tests.guest.started_work import TOLERANCE, in_classes, pause, resume, start_work
from tests.guest.system import (
    PERIOD_S,
    POLICY,
    cgroup_of,
    eventually,
    homes,
    rackbank,
    run,
    step,
    unit_property,
)

NODES = ["r1n1", "r1n2"]


def log_of(node):
    return Path("cluster/members", node, "agent.log").read_text()


def agent_pid(node):
    return int(Path("cluster/members", node, "lock").read_text())


def busy_dev_cluster(cleanup, *flags):
    """Plain weights would give research 5%, as it runs on only one of the two nodes."""
    cleanup.callback(lambda: homes() and rackbank("dev", "down"))
    size = ["--racks=1", "--nodes=2", "--cpus=0.4"]
    started = rackbank("dev", "up", *size, f"--period={PERIOD_S}", *flags)
    assert "SIGSTOP" not in started.stderr
    places = [(name, node) for name in ("web", "batch") for node in NODES] + [("research", "r1n2")]
    work = [start_work(cleanup, name, f"--node={node}") for name, node in places]
    resume(work)
    return work


def check_dev_cluster(cleanup):
    work = busy_dev_cluster(cleanup)
    scopes = homes()
    assert {cgroup_of(child.pid).parents[1] for child in work} == set(scopes)
    assert [unit_property(scope.name, "Delegate") for scope in scopes] == ["yes", "yes"]
    assert [unit_property(scope.name, "TasksMax") for scope in scopes] == ["infinity"] * 2
    assert all("waiting_from=pressure" in log_of(node) for node in NODES)
    comes_to(in_classes(work), POLICY, TOLERANCE)

    step("across daemon-reload, with the agents stopped so that they can't repair anything")
    pause(work)
    agents = [agent_pid(node) for node in NODES]
    for pid in agents:
        os.kill(pid, signal.SIGSTOP)
    files = [f for s in scopes for n in ("cpu.weight", "cpu.max") for f in s.glob(f"*/**/{n}")]
    assert files
    before = [file.read_text() for file in files]
    run("systemctl", "daemon-reload")
    assert [file.read_text() for file in files] == before
    for pid in agents:
        os.kill(pid, signal.SIGCONT)

    step("after kill -9 and `dev start`, from weights that were set back")
    os.kill(agent_pid("r1n2"), signal.SIGKILL)
    for weight in cgroup_of(work[-1].pid).parent.glob("class-*/cpu.weight"):
        weight.write_text("100")
    rackbank("dev", "start", "r1n2")
    assert homes() == scopes
    resume(work)
    comes_to(in_classes(work), POLICY, TOLERANCE)

    step("web alone, with a max of a quarter of 0.8 CPUs")
    pause(work)
    Path("max.toml").write_text('[classes.web]\nmax = "25%"\n[classes.batch]\n[classes.research]')
    rackbank("policy", "apply", "max.toml")
    resume(work[:2])

    def is_capped():
        used = cpus_used(in_classes(work))["web"]
        print(f"    {used:.3f} CPUs")
        return abs(used - 0.2) < 0.02

    eventually(is_capped)
    assert all("max" not in (cgroup_of(c.pid) / "cpu.max").read_text() for c in work[:2])

    processes = [agent_pid(node) for node in NODES]
    processes += [int((scope / "agent/cgroup.procs").read_text()) for scope in scopes]
    rackbank("dev", "down")
    assert [child.wait(10) for child in work] == [-signal.SIGTERM] * len(work)
    assert not homes()
    units = "systemctl", "list-units", "--all", "--no-legend", "rackbank-*"
    eventually(lambda: not run(*units).stdout)  # systemd unloads them after their processes end.
    eventually(lambda: not any(Path(f"/proc/{pid}").exists() for pid in processes))  # Init reaps.


def check_without_pressure(cleanup):
    work = busy_dev_cluster(cleanup, "--no-pressure")
    assert all("waiting_from=schedstat" in log_of(node) for node in NODES)
    comes_to(in_classes(work), POLICY, TOLERANCE)
