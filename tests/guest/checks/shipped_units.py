"""The units in deploy/systemd: what their hardening leaves, the watchdog, and a manager."""

import os
import re
import signal
from pathlib import Path

from tests.guest.installing import (
    AGENT,
    MANAGER,
    OPERATOR,
    doctor,
    init,
    install_agent,
    install_manager,
)
from tests.guest.started_work import start_work
from tests.guest.system import (
    AS_USER,
    as_json,
    cgroup_of,
    eventually,
    homes,
    journal,
    rackbank,
    run,
    step,
    unit_property,
)

EXPOSURE_MAX = 3.0


def check_shipped_units(cleanup):
    init(cleanup)
    install_agent()
    install_manager()
    for unit in (AGENT, MANAGER):
        assert not run("systemd-analyze", "verify", unit).stderr
        report = run("systemd-analyze", "security", unit).stdout
        exposure = float(re.search(r"exposure level for \S+ ([\d.]+)", report)[1])
        print(f"    {unit}: exposure {exposure} of 10")
        assert exposure < EXPOSURE_MAX
        assert cgroup_of(unit_property(unit, "MainPID")).parent.name == "rackbank.slice"

    step("the manager takes the rack's seat from the agent beside it")
    eventually(lambda: {m["member"] for m in as_json("status")["managers"]} == {"guest-manager"})
    rackbank("mode", "banking", OPERATOR)
    for flags in ([], ["--manager-only"]):
        checks = doctor(*flags)
        assert {check["result"] for check in checks.values()} == {"ok"}, checks

    step("the watchdog replaces an agent that hangs, and an ordinary user's work stays put")
    work = start_work(cleanup, "web", prefix=AS_USER)
    place = cgroup_of(work.pid)
    assert place.parents[2] in homes()
    assert unit_property(place.parents[2].name, "DelegateControllers") == "cpu cpuacct memory pids"
    hung = unit_property(AGENT, "MainPID")
    os.kill(int(hung), signal.SIGSTOP)
    eventually(lambda: unit_property(AGENT, "MainPID") not in (hung, "0"), 300)
    eventually(lambda: unit_property(AGENT, "ActiveState") == "active")
    assert not Path(f"/proc/{hung}").exists()
    assert "Watchdog timeout" in journal(AGENT)
    assert unit_property(MANAGER, "NRestarts") == "0"

    step("uninstall")
    rackbank("uninstall")
    assert not list(Path("/etc/systemd/system").glob("**/rackbank*"))
    assert {unit_property(unit, "ActiveState") for unit in (AGENT, MANAGER)} == {"inactive"}
    assert work.poll() is None
    assert cgroup_of(work.pid) == place
