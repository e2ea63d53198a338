"""Two agents, each with a CPU and a slice, where plain weights fall short and steering doesn't."""

from pathlib import Path

from tests.guest.existing_work import start_service
from tests.guest.installing import AGENT, OPERATOR, init, kill_for_good
from tests.guest.measuring import comes_to, settles_at
from tests.guest.settings import assert_as_before, changes_since, cpu_settings
from tests.guest.system import (
    CHECKOUT,
    POLICY,
    eventually,
    rackbank,
    run,
    step,
    unit_property,
    write_file,
)

PLACES = {"left": ["web", "batch"], "right": ["web", "batch", "research"]}
PLAIN = {"web": (2 / 3 + 0.6) / 2, "batch": (1 / 3 + 0.3) / 2, "research": 0.1 / 2}


def start_work(cleanup, cpus=(0, 1)):
    work = []
    for cpu, (node, classes) in zip(cpus, PLACES.items(), strict=True):
        write_file(cleanup, f"/etc/systemd/system/{node}.slice", f"[Slice]\nAllowedCPUs={cpu}\n")
        cleanup.callback(run, "systemctl", "stop", f"{node}.slice")
        for name in classes:
            unit, spin = f"{name}-{node}.service", "while :; do :; done"
            work.append((name, start_service(cleanup, unit, f"Slice={node}.slice", spin=spin)))
    return work


def start_agents(cleanup, cpus=(0, 1)):
    """From the shipped unit, with a state folder each."""
    shipped = CHECKOUT / "deploy/systemd"
    run("cp", shipped / "rackbank.slice", "/etc/systemd/system")
    run("cp", "-a", "cluster", "/etc/rackbank")
    for port, (cpu, node) in enumerate(zip(cpus, PLACES, strict=True), 7440):
        state = f"--state=/var/lib/rackbank-{node}"
        flags = f"--name={node} --port={port} --pin={cpu} --adopt-under=/{node}.slice {state}"
        text = (shipped / AGENT).read_text().replace("$RACKBANK_FLAGS", flags)
        text = text.replace("StateDirectory=rackbank", f"StateDirectory=rackbank-{node}")
        write_file(cleanup, f"/etc/systemd/system/rackbank-{node}.service", text)
    run("systemctl", "start", *(f"rackbank-{node}.service" for node in PLACES))


def write_policy():
    table = '[classes.{0}]\nshare = {1}\nmatch = {{ units = ["{0}-*.service"] }}\n'
    Path("policy.toml").write_text("".join(table.format(*each) for each in POLICY.items()))


def check_two_nodes(cleanup):
    work, before = start_work(cleanup), cpu_settings()
    write_policy()
    init(cleanup, "--policy=policy.toml")
    start_agents(cleanup)
    eventually(lambda: "2 of 2 members alive" in rackbank("status").stdout)

    step("mode static, on one node alone")
    rackbank("mode", "static", "--nodes=right", OPERATOR)
    comes_to(work, {"web": 0.55, "batch": 0.4, "research": 0.05})
    assert not [key for key in changes_since(before) if "left" in key[0]]

    step("mode static")
    rackbank("mode", "static", OPERATOR)
    comes_to(work, PLAIN)

    step("mode banking")
    rackbank("mode", "banking", OPERATOR)
    settles_at(work, POLICY)

    step("after daemon-reload")
    run("systemctl", "daemon-reload")
    settles_at(work, POLICY)

    step("after a restart of the agent that research runs under")
    run("systemctl", "restart", "rackbank-right.service")
    settles_at(work, POLICY)

    step("after SIGKILL of both, for good")
    units = [f"rackbank-{node}.service" for node in PLACES]
    for unit in units:
        kill_for_good(cleanup, unit)
    eventually(lambda: {unit_property(unit, "ActiveState") for unit in units} == {"failed"})
    comes_to(work, PLAIN)

    step("release, with no agent")
    for node in PLACES:
        rackbank("release", f"--state=/var/lib/rackbank-{node}")
    assert_as_before(before)
