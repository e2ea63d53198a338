"""The memory guard, on real logins, under the shipped unit, on a machine that has swap."""

import shlex
import subprocess
from pathlib import Path

from tests.guest.existing_work import LOGIN_USER, cgroup_of_unit, ssh_command, start_service
from tests.guest.installing import (
    AGENT,
    OPERATOR,
    doctor,
    frozen,
    init,
    install_agent,
    kill_for_good,
)
from tests.guest.memory_holder import holder_script
from tests.guest.settings import assert_as_before, changes_since, cpu_settings
from tests.guest.system import CGROUPS, RACKBANK, as_json, eventually, journal, rackbank, run, step

MIB = 1 << 20
LIMIT = 160 * MIB
POLICY = """
[classes."{user}"]
match.users = ["*"]
node_memory_max = "160M"

[classes.web]
match.units = ["web.service"]
node_memory_max = "160M"

[classes.free]
match.units = ["absent.service"]
users = ["researcher"]
"""


class Login:
    """A login whose shell runs a process that holds memory, and outlives that process."""

    def __init__(self, cleanup, ssh, prefix=()):
        script = (
            f"{shlex.join([*prefix, 'python3', '-c', holder_script(0.05)])}; echo ended $?; cat"
        )
        command = [word for word in ssh if word != "-n"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.client = subprocess.Popen([*command, script], text=True, **pipes)
        cleanup.callback(self.client.wait)
        cleanup.callback(self.client.kill)

    def hold(self, megabytes):
        print(megabytes, file=self.client.stdin, flush=True)
        return self.client.stdout.readline().strip()


def add_swap(cleanup):
    run("dd", "if=/dev/zero", "of=/swap", "bs=1M", "count=300")
    run("mkswap", "/swap")
    run("swapon", "/swap")
    cleanup.callback(run, "sh", "-c", "swapoff /swap; rm /swap")


def limit_of(cgroup):
    text = (cgroup / "memory.max").read_text().strip()
    return None if text == "max" else int(text)


def events(kind):
    return [each["subject"] for each in as_json("events")["events"] if each["kind"] == kind]


def check_memory(cleanup):
    add_swap(cleanup)
    ssh = ssh_command(cleanup)
    unit = f"user-{run('id', '-u', LOGIN_USER).stdout.strip()}.slice"
    user = CGROUPS / "user.slice" / unit
    cleanup.callback(run, "systemctl", "stop", unit)
    web = start_service(cleanup, "web.service", "MemoryMax=50M", spin="exec sleep infinity")
    first = Login(cleanup, ssh)
    assert first.hold(220) == "holding"
    before = cpu_settings()

    step("observing says who would be over, and changes nothing")
    Path("policy.toml").write_text(POLICY)
    init(cleanup, "--policy=policy.toml")
    install_agent()
    assert eventually(lambda: events("over_memory")) == [LOGIN_USER]
    assert doctor()["memory"]["result"] == "ok"
    assert_as_before(before)

    step("a limit below present use kills nothing, and tightens as the use falls")
    rackbank("mode", "banking", OPERATOR)
    assert 220 * MIB < eventually(lambda: limit_of(user)) < 320 * MIB
    assert first.hold(220) == first.hold(40) == "holding"
    eventually(lambda: limit_of(user) == LIMIT)
    assert limit_of(web) == 50 * MIB

    step("it survives a reload")
    with frozen(AGENT):
        run("systemctl", "daemon-reload")
        assert (limit_of(user), (user / "memory.swap.max").read_text()) == (LIMIT, "0\n")

    step("a process that outgrows it ends, and neither its session nor another process does")
    hog = Login(cleanup, ssh)
    assert hog.hold(300) == "ended 137"
    assert (hog.hold("echo"), first.hold(40)) == ("echo", "holding")
    assert eventually(lambda: events("killed")) == [LOGIN_USER]
    print(*(line for line in journal(AGENT).splitlines() if "memory" in line), sep="\n")

    step("`exec` is no way out")
    refused = run(*ssh, *RACKBANK, "exec", "--class=free", "--", "true", expect=1)
    assert "node_memory_max" in refused.stderr, refused.stderr
    moved = Login(cleanup, ssh, [*RACKBANK, "exec", f"--class={LOGIN_USER}", "--"])
    assert moved.hold(10) == "holding"
    assert moved.hold(135) == "ended 137"  # Alone it would fit.
    assert first.hold(40) == "holding"
    eventually(lambda: events("killed") == [LOGIN_USER] * 2)

    step("an administrator's lower limit stays, and a higher one becomes the original")
    run("systemctl", "set-property", "--runtime", "web.service", "MemoryMax=900M")
    cleanup.callback(run, "systemctl", "revert", "web.service")
    eventually(lambda: limit_of(cgroup_of_unit("web.service")) == LIMIT)

    step("an agent that is killed for good leaves the originals")
    kill_for_good(cleanup, AGENT)
    eventually(lambda: (limit_of(user), limit_of(web)) == (None, 900 * MIB))
    run("systemctl", "start", AGENT)
    eventually(lambda: limit_of(user) and limit_of(web) == LIMIT)

    step("uninstall")
    rackbank("uninstall")
    changes = changes_since(before)
    assert {place.rpartition("/")[2].removesuffix(".d") for place, _ in changes} == {"web.service"}
    assert {str(now).removeprefix("MemoryMax=") for _, now in changes.values()} == {str(900 * MIB)}
