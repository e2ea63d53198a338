"""Agents in units that an operator wrote, as root or not, with work that `exec` starts."""

import json
from pathlib import Path

from tests.guest.measuring import comes_to
from tests.guest.started_work import TOLERANCE, in_classes, resume, start_work
from tests.guest.system import (
    AS_USER,
    CGROUPS,
    PERIOD_S,
    RACKBANK,
    USER,
    cgroup_of,
    eventually,
    homes,
    rackbank,
    run,
    start_unit,
    unit_property,
)


def init(prefix=()):
    rackbank("init", "--cluster=cluster", f"--period={PERIOD_S}", prefix=prefix)


def start_agent(cleanup, *flags, properties=()):
    command = [*RACKBANK, "agent", "--cluster=cluster", "--state=state", "--address=127.0.0.1"]
    log = f"StandardOutput=append:{Path('agent.log').absolute()}"
    start_unit(cleanup, "agent.service", [log, *properties], [*command, "--pin=0", *flags])
    wait_for_agent(starts=1)


def wait_for_agent(starts):
    def has_started():
        assert unit_property("agent.service", "ActiveState") == "active"
        log = Path("agent.log")
        return log.exists() and log.read_text().count("event=started ") == starts

    eventually(has_started)


def outlives_its_agent(cleanup, prefix=()):
    """Work stays put while the service restarts, is then governed again, and outlasts a stop."""
    rackbank("mode", "banking", prefix=prefix)
    work = [start_work(cleanup, name, prefix=prefix) for name in ("web", "batch")]
    places = [cgroup_of(child.pid) for child in work]
    run("systemctl", "restart", "agent.service")
    wait_for_agent(starts=2)
    (places[1] / "cpu.weight").write_text("10000")
    resume(work)
    comes_to(in_classes(work), {"web": 2 / 3, "batch": 1 / 3}, TOLERANCE)
    run("systemctl", "stop", "agent.service")
    assert [child.poll() for child in work] == [None, None]
    assert [cgroup_of(child.pid) for child in work] == places
    for child in work:
        child.kill()
        child.wait()


def tidies_up_once_idle(cleanup, *flags, properties=()):
    Path("agent.log").unlink()
    start_agent(cleanup, *flags, properties=properties)
    run("systemctl", "stop", "agent.service")
    eventually(lambda: not homes())


def as_user_in(cgroup):
    """An unprivileged agent can move only processes that are already in its delegated subtree."""
    return ["sh", "-c", f'echo $$ >{cgroup}/cgroup.procs && exec "$@"', "-", *AS_USER]


def start_pool(cleanup, *properties):
    """A delegated unit whose own process has moved to `launch`, which leaves the top empty."""
    pool = CGROUPS / "system.slice/pool.service"
    script = f"cd {pool}; mkdir launch; echo 0 >launch/cgroup.procs; exec sleep infinity"
    start_unit(cleanup, pool.name, ["Delegate=cpu", *properties], ["sh", "-c", script])
    eventually(lambda: cgroup_of(unit_property(pool.name, "MainPID")) == pool / "launch")
    return pool, f"--cgroup=/{pool.relative_to(CGROUPS)}"


def check_root_service(cleanup):
    init()
    start_agent(cleanup)
    outlives_its_agent(cleanup)
    tidies_up_once_idle(cleanup)


def check_root_service_with_cgroup_flag(cleanup):
    init()
    pool, flag = start_pool(cleanup)
    start_agent(cleanup, flag)
    assert (homes(), (pool / "cgroup.subtree_control").read_text().strip()) == ([], "")
    rackbank("mode", "banking")
    assert [home.parent for home in eventually(homes)] == [pool]
    outlives_its_agent(cleanup)
    tidies_up_once_idle(cleanup, flag)


def check_user_service_with_cgroup_flag(cleanup):
    init(AS_USER)
    pool, flag = start_pool(cleanup, f"User={USER}")
    properties = [f"User={USER}", "RuntimeDirectory=rackbank"]
    start_agent(cleanup, flag, properties=properties)
    outlives_its_agent(cleanup, as_user_in(pool / "launch"))
    tidies_up_once_idle(cleanup, flag, properties=properties)


def check_user_service_with_delegation(cleanup):
    init(AS_USER)
    # With any other KillMode, systemd ends the work when it stops the unit.
    properties = [f"User={USER}", "RuntimeDirectory=rackbank", "Delegate=cpu", "KillMode=process"]
    start_agent(cleanup, properties=properties)
    rackbank("mode", "banking", prefix=AS_USER)
    (home,) = eventually(homes)
    outside = rackbank("exec", "--class=web", "true", prefix=AS_USER, expect=1)
    print("   ", outside.stderr.strip())
    outlives_its_agent(cleanup, as_user_in(home / "agent"))


def check_user_without_delegation(cleanup):
    up = ["dev", "up", "--racks=1", "--nodes=1", f"--period={PERIOD_S}"]
    started = rackbank(*up, prefix=AS_USER)
    cleanup.callback(rackbank, "dev", "down", prefix=AS_USER)
    assert "SIGSTOP" in started.stderr
    assert json.loads(rackbank("status", "--json", prefix=AS_USER).stdout)["members"]

    agent = ["agent", "--state=state", "--address=127.0.0.1"]
    (message,) = rackbank(*agent, prefix=AS_USER, expect=1).stderr.splitlines()
    print("   ", message)
    assert all(remedy in message for remedy in ("root", "Delegate=cpu", "--cgroup"))
    assert not homes()
