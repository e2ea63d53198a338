"""The role in deploy/ansible, run by the guest on itself.

The optional packages would take an hour to install under emulation. tests/deploy tries those.
"""

import json
import re
import shutil
import time
import zipfile
from pathlib import Path

from tests.guest.existing_work import start_service
from tests.guest.installing import AGENT, MANAGER, OPERATOR, doctor, init
from tests.guest.settings import assert_as_before, changes_since, cpu_settings
from tests.guest.system import (
    CHECKOUT,
    RACKBANK,
    as_json,
    eventually,
    rackbank,
    run,
    step,
    unit_property,
)

LOCATION = '/dc 1/"rack\'s" $HOME %H \\7'
POLICY_FILE = """
[classes.web]
share = 3
match = { units = ["web.service"] }

[classes.batch]
match = { units = ["batch.service"] }
"""


def play(*flags, groups=("rackbank_nodes", "rackbank_managers"), expect=0, **variables):
    """How many tasks changed something."""
    host = "guest ansible_connection=local ansible_become=false ansible_pipelining=true"
    host += " ansible_python_interpreter=/usr/bin/python3"
    Path("inventory").write_text("".join(f"[{group}]\n{host}\n" for group in groups))
    variables = {
        "rackbank_cluster": str(Path("cluster").absolute()),
        "rackbank_location": LOCATION,
        "rackbank_wheels": str(Path("wheels").absolute()),
    } | variables
    command = ["ansible-playbook", "-i", "inventory", CHECKOUT / "deploy/ansible/site.yml"]
    started_at = time.monotonic()
    output = run(*command, "-e", json.dumps(variables), *flags, expect=expect, seconds=3600).stdout
    changed = int(re.search(r"changed=(\d+)", output)[1])
    print(f"    {changed} tasks changed something, in {time.monotonic() - started_at:.0f} s")
    return changed


def pids():
    return {unit: unit_property(unit, "MainPID") for unit in (AGENT, MANAGER)}


def check_ansible_role(cleanup):
    command = Path(RACKBANK[0])
    cleanup.callback(run, "ln", "-sfn", command.readlink(), command)
    for name in ("web", "batch"):
        start_service(cleanup, f"{name}.service", "CPUWeight=250", spin="sleep infinity")
    before = cpu_settings()
    Path("policy.toml").write_text(POLICY_FILE)
    init(cleanup, "--policy=policy.toml")
    shutil.copytree(CHECKOUT / "dist/wheels", "wheels")

    step("the first run")
    assert play()
    assert command.resolve().is_relative_to("/opt/rackbank")
    members = {each["name"]: each["location"] for each in as_json("status")["members"]}
    assert members == {"guest": LOCATION, "guest-manager": LOCATION}
    key = Path("cluster/operator/operator.key").read_text().strip()
    places = ["/etc/rackbank", "/etc/default", "/opt/rackbank", *Path("/var/lib").glob("rackbank*")]
    run("grep", "-rqF", "-e", key, *places, expect=1)
    rackbank("mode", "banking", OPERATOR)
    eventually(lambda: changes_since(before))

    step("again, after an operator's release")
    rackbank("release")
    first = pids()
    assert play() == 0
    assert pids() == first
    assert_as_before(before)

    step("a run that fails the doctor's check restarts nothing")
    play(rackbank_agent_flags=["--cgroup=/nowhere", "--topology=/nowhere"], expect=2)
    assert pids() == first

    step("other wheels, and no manager: it upgrades, and is still released")
    release = command.resolve()
    with zipfile.ZipFile(next(Path("wheels").glob("rackbank-*")), "a") as wheel:
        wheel.comment = b"another build"
    assert play(groups=["rackbank_nodes"])
    assert pids()[AGENT] not in (first[AGENT], "0")
    assert unit_property(MANAGER, "LoadState") == "not-found"
    assert not release.exists()
    assert doctor()["release"]["result"] == "warning"
    assert_as_before(before)

    step("absent, twice")
    rackbank("release", "--undo")
    eventually(lambda: changes_since(before))
    assert play(rackbank_state="absent")
    assert play(rackbank_state="absent") == 0
    assert_as_before(before)
    assert unit_property(AGENT, "LoadState") == "not-found"
    assert not command.is_symlink()
    assert not Path("/opt/rackbank").exists()
    assert unit_property("web.service", "ActiveState") == "active"
