"""The whole life of a deployment, over work that was there first."""

import time
from pathlib import Path

from tests.guest.existing_work import (
    LOGIN_USER,
    log_in,
    processes_of,
    start_container,
    start_service,
)
from tests.guest.installing import (
    AGENT,
    OPERATOR,
    doctor,
    frozen,
    init,
    install_agent,
    kill_for_good,
)
from tests.guest.measuring import comes_to, cpus_used, has_shares, settles_at
from tests.guest.settings import assert_as_before, changes_since, cpu_settings
from tests.guest.system import (
    PERIOD_S,
    POLICY,
    as_json,
    eventually,
    rackbank,
    run,
    step,
    unit_property,
    write_file,
)

POLICY_FILE = f"""
[classes.web]
share = 60
match = {{ units = ["web.service"] }}

[classes.batch]
share = 30
match = {{ units = ["libpod-*.scope"] }}

[classes.research]
share = 10
match = {{ users = ["{LOGIN_USER}"] }}

[classes.late]
share = 100
match = {{ units = ["late.service"] }}
"""


def start_existing_work(cleanup):
    """With weights of their own, set in each of the ways that systemd has."""
    write_file(cleanup, "/etc/systemd/system/ssh.service.d/own.conf", "[Service]\nCPUWeight=150\n")
    run("systemctl", "daemon-reload")
    work = [
        ("research", log_in(cleanup)),
        ("batch", start_container(cleanup)),
        ("web", start_service(cleanup, "web.service", "CPUWeight=250", "CPUQuota=190%")),
    ]
    run("systemctl", "set-property", "--runtime", "machine.slice", "CPUWeight=70")
    cleanup.callback(run, "systemctl", "revert", "machine.slice")
    return work


def check_adoption(cleanup):
    work = start_existing_work(cleanup)
    processes, before = processes_of(work), cpu_settings()
    step("before rackbank")
    assert not has_shares(work, POLICY)

    step("a fresh cluster observes, and writes nothing")
    Path("policy.toml").write_text(POLICY_FILE)
    assert "mode banking" in init(cleanup, "--policy=policy.toml").stderr
    install_agent()
    assert doctor()["mode"]["result"] == "warning"
    eventually(lambda: {c["name"] for c in as_json("shares")["classes"] if c["usage"]} == {*POLICY})
    plan = {Path(u["cgroup"]).name: u["class"] for u in as_json("adopt", "plan")["units"]}
    assert sorted(filter(None, plan.values())) == sorted(POLICY), plan
    assert plan["ssh.service"] is None
    assert_as_before(before)

    step("mode banking")
    rackbank("mode", "banking", OPERATOR)
    settles_at(work, POLICY)
    assert not [key for key in changes_since(before) if "ssh.service" in key[0]]

    step("across daemon-reload, with the agent stopped so that it can't repair anything")
    with frozen(AGENT):
        steered = cpu_settings()
        run("systemctl", "daemon-reload")
        assert_as_before(steered)
    settles_at(work, POLICY)

    step("after the agent restarts")
    run("systemctl", "restart", AGENT)
    settles_at(work, POLICY)

    governs_a_later_unit(cleanup, work)
    releases(work, before)
    leaves_plain_weights(cleanup, work)

    step("with a max of 10% on batch")
    run("systemctl", "start", AGENT)
    rackbank("policy", "set", "batch", "--max=10%", OPERATOR)
    eventually(lambda: is_capped(work))
    assert any(name == "cpu.max" for _, name in changes_since(before))

    step("uninstall")
    rackbank("uninstall")
    assert unit_property(AGENT, "LoadState") == "not-found"
    assert_as_before(before)
    run("systemctl", "daemon-reload")
    assert_as_before(before)
    assert processes_of(work) == processes
    assert not has_shares(work, POLICY)


def governs_a_later_unit(cleanup, work):
    step("a service that starts later, with half of the shares")
    late = [("late", start_service(cleanup, "late.service"))]
    started_at = time.monotonic()
    eventually(lambda: unit_property("late.service", "CPUWeight") != "[not set]", 10 * PERIOD_S)
    print(f"    weighted after {(time.monotonic() - started_at) / PERIOD_S:.1f} periods")
    comes_to(work + late, {"late": 0.5} | {name: part / 2 for name, part in POLICY.items()})
    run("systemctl", "stop", "late.service")
    time.sleep(6)


def releases(work, before):
    step("release, which outlasts a restart")
    rackbank("release")
    assert_as_before(before)
    run("systemctl", "restart", AGENT)
    assert doctor()["release"]["result"] == "warning"
    assert not has_shares(work, POLICY)
    assert_as_before(before)
    step("release --undo")
    rackbank("release", "--undo")
    comes_to(work, POLICY)


def leaves_plain_weights(cleanup, work):
    """On one node, steered weights are plain ones too, so the agent dies with them upset."""
    step("SIGKILL for good, with weights upset")
    with frozen(AGENT):
        run("systemctl", "set-property", "--runtime", "user.slice", "CPUWeight=5000")
        assert not has_shares(work, POLICY)
        kill_for_good(cleanup, AGENT)
    eventually(lambda: unit_property(AGENT, "ActiveState") == "failed")
    comes_to(work, POLICY)
    # The upset was an administrator's change, which `uninstall` would rightly keep.
    run("systemctl", "revert", "user.slice")


def is_capped(work):
    used = cpus_used(work)["batch"]
    print(f"    batch {used:.3f} CPUs")
    return abs(used - 0.2) < 0.04
