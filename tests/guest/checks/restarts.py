"""What a stopped agent leaves, and how far shares stray across a reload or a restart."""

import os
import statistics
import subprocess
import time
from pathlib import Path

from tests.guest.checks import own_units, two_nodes
from tests.guest.existing_work import start_service
from tests.guest.installing import init
from tests.guest.measuring import comes_to, cpus_used
from tests.guest.settings import assert_as_before, cpu_settings
from tests.guest.started_work import resume, start_work
from tests.guest.system import (
    AS_USER,
    PERIOD_S,
    POLICY,
    RACKBANK,
    USER,
    cgroup_of,
    eventually,
    rackbank,
    run,
    start_unit,
    step,
)

CAPPED = '[classes.web]\nmax = 0.1\nmatch = { units = ["web.service"] }\n'
SLOW_PERIOD_S = 4
"""Emulated, an agent needs the grace of ten such periods to start."""
RUNS = 20


def quota_of(cgroup):
    return (cgroup / "cpu.max").read_text().strip()


def cleanup_units():
    listed = run("systemctl", "list-units", "--plain", "--no-legend", "rackbank-cleanup-*")
    return [line.split()[0] for line in listed.stdout.splitlines()]


def init_capped(period_s, prefix=()):
    Path("policy.toml").write_text(CAPPED)
    flags = "--policy=policy.toml", "--mode=banking", f"--period={period_s}"
    rackbank("init", "--cluster=cluster", *flags, prefix=prefix)


def check_root_agent_leaves_no_cap(cleanup):
    adopted, before = start_service(cleanup, "web.service", "CPUQuota=50%"), cpu_settings()
    original = quota_of(adopted)
    init_capped(SLOW_PERIOD_S)
    agent = [*RACKBANK, "agent", "--cluster=cluster", "--state=state", "--address=127.0.0.1"]
    cleanup.callback(rackbank, "release", "--state=state")
    start_unit(cleanup, "agent.service", [], agent)
    eventually(lambda: quota_of(adopted) != original)
    resume([work := start_work(cleanup, "web")])
    own = cgroup_of(work.pid)
    while not own.name.startswith("class-"):
        own = own.parent

    def are_capped():
        return quota_of(adopted) != original and not quota_of(own).startswith("max")

    eventually(are_capped)
    units = eventually(cleanup_units)

    step("caps hold through a reload and a restart")
    run("systemctl", "daemon-reload")
    run("systemctl", "restart", "agent.service")
    ends_at = time.monotonic() + 12 * SLOW_PERIOD_S
    while time.monotonic() < ends_at:
        assert are_capped()
        time.sleep(1)
    assert cleanup_units() == units
    rackbank("status")

    step("SIGKILL to every process of the agent's unit")
    run("systemctl", "kill", "--signal=KILL", "agent.service")
    eventually(lambda: not cleanup_units())
    assert (quota_of(adopted), quota_of(own).split()[0]) == (original, "max")
    run("systemctl", "daemon-reload")
    assert quota_of(adopted) == original
    rackbank("release", "--state=state")
    assert_as_before(before)


def check_user_agent_leaves_no_cap(cleanup):
    """Its cleanup process can't leave the unit, so it must finish before systemd kills it."""
    init_capped(PERIOD_S, AS_USER)
    pool, flag = own_units.start_pool(cleanup, f"User={USER}")
    properties, work = [f"User={USER}", "RuntimeDirectory=rackbank"], None
    for kill_mode, signal in (("mixed", "TERM"), ("control-group", "KILL")):
        step(f"SIG{signal} to the agent, under KillMode={kill_mode}")
        own_units.start_agent(cleanup, flag, properties=[*properties, f"KillMode={kill_mode}"])
        work = work or start_work(cleanup, "web", prefix=own_units.as_user_in(pool / "launch"))
        resume([work])
        (own,) = pool.glob("*/work/class-web")
        eventually(lambda own=own: not quota_of(own).startswith("max"))
        eventually(lambda: Path("state/cleanup.pid").exists())
        run("systemctl", "kill", f"--signal={signal}", "--kill-whom=main", "agent.service")
        eventually(lambda own=own: quota_of(own).startswith("max"))
        run("systemctl", "stop", "agent.service", expect=None)
        run("systemctl", "reset-failed")
        Path("agent.log").unlink()


def measure_daemon_reload(cleanup):
    errors_across(cleanup, 1, lambda _: ["daemon-reload"])


def measure_unit_restart(cleanup):
    """Emulated, an agent takes too long to start for a shorter period."""
    nodes = list(two_nodes.PLACES)
    errors_across(cleanup, PERIOD_S, lambda turn: ["restart", f"rackbank-{nodes[turn % 2]}"])


def errors_across(cleanup, period_s, arguments_for):
    """Measures windows of four periods, from a `systemctl` command until a whole one after it.

    The two nodes share one CPU equally, and systemd and the agents have the other. Emulated, a
    reload takes seconds of CPU, which a node would lose whatever its weights were.
    """

    def error():
        used = cpus_used(work, 4 * period_s)
        return max(100 * abs(used[name] / used.total() - part) for name, part in POLICY.items())

    work = two_nodes.start_work(cleanup, cpus=(0, 0))
    two_nodes.write_policy()
    init(cleanup, "--policy=policy.toml", "--mode=banking", period_s=period_s)
    for pid in (1, os.getpid()):  # Agents and commands inherit this.
        cleanup.callback(os.sched_setaffinity, pid, os.sched_getaffinity(pid))
        os.sched_setaffinity(pid, {1})
    two_nodes.start_agents(cleanup, cpus=(0, 0))
    comes_to(work, POLICY, 0.01)
    calm, worst = [error() for _ in range(RUNS // 2)], []
    for turn in range(RUNS):
        with subprocess.Popen(["systemctl", *arguments_for(turn)]) as command:
            errors = [error()]
            while command.poll() is None:
                errors.append(error())
            errors.append(error())
        assert command.returncode == 0
        worst.append(max(errors))
        print("   ", *(f"{each:.2f}" for each in errors))
    for title, points in (("the worst window of each run", worst), ("with no fault", calm)):
        figures = f"median {statistics.median(points):.2f}, worst {max(points):.2f} points"
        print(f"    {title}: {figures}, {sum(p <= 1 for p in points)} of {len(points)} within 1")
