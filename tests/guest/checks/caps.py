"""Quotas and ceilings on systemd's units, which systemd itself can't hold exactly."""

from pathlib import Path

from tests.guest.existing_work import start_service
from tests.guest.measuring import cpus_used
from tests.guest.settings import assert_as_before, cpu_settings
from tests.guest.system import PERIOD_S, RACKBANK, eventually, rackbank, run, start_unit, step

POLICY_FILE = """
[classes.lab]
max = 0.405
match = { units = ["lab-*.service"] }

[classes.tiny]
max = 0.004
match = { units = ["tiny.service"] }
"""
CEILING = "405000 1000000"
IDLE = "exec sleep infinity"


def check_caps(cleanup):
    def quota_of(cgroup):
        return (cgroup / "cpu.max").read_text().strip()

    own_quota = "CPUQuota=90%", "CPUQuotaPeriodSec=20ms"
    idle = start_service(cleanup, "lab-idle.service", *own_quota, spin=IDLE)
    lower = start_service(cleanup, "lab-lower.service", "CPUQuota=20%", spin=IDLE)
    tiny = start_service(cleanup, "tiny.service", spin=IDLE)
    before = cpu_settings()
    Path("policy.toml").write_text(POLICY_FILE)
    rackbank("init", "--policy=policy.toml", "--mode=banking", f"--period={PERIOD_S}")
    cluster, state = (f"--{name}={Path(name).absolute()}" for name in ("cluster", "state"))
    cleanup.callback(rackbank, "release", state)
    agent = [*RACKBANK, "agent", cluster, state, "--address=127.0.0.1"]
    start_unit(cleanup, "rackbank-caps.service", ["Delegate=yes"], agent)

    def has_ceilings():
        return [*map(quota_of, (idle, lower, tiny))] == [CEILING, "20000 100000", "4000 1000000"]

    step("ceilings, which never raise an owner's quota")
    eventually(has_ceilings)
    step("across daemon-reload")
    run("systemctl", "daemon-reload")
    eventually(has_ceilings)

    step("a binding max goes to the busy unit, and leaves the idle one its ceiling")
    busy = [("lab", start_service(cleanup, "lab-busy.service"))]
    eventually(lambda: abs(cpus_used(busy)["lab"] / 0.405 - 1) < 0.03)
    assert quota_of(idle) == CEILING
    run("systemctl", "stop", "lab-busy.service")

    step("release")
    rackbank("release", state)
    assert_as_before(before)
    run("systemctl", "daemon-reload")
    assert_as_before(before)
