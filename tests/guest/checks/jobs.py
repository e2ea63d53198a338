"""Jobs under the shipped unit: tasks get none of its sandbox, and outlive it."""

import json
from pathlib import Path

from tests.guest.installing import AGENT, OPERATOR, init, install_agent
from tests.guest.started_work import start_work
from tests.guest.system import AS_USER, cgroup_of, eventually, rackbank, run, step

HOG = ["python3", "-c", "bytearray(b'x') * (200 << 20)"]
SCRIPT = """
echo $$; id -un; touch written; grep NoNewPrivs /proc/self/status
until test -e go; do sleep 1; done
"""


def as_user(*arguments, expect=0):
    return rackbank(*arguments, prefix=AS_USER, expect=expect)


def check_jobs(cleanup):
    Path("jobs.toml").write_text("[classes.web]\n[jobs]\nenabled = true\nlost_after = 300\n")
    init(cleanup, "--policy=jobs.toml")
    install_agent()
    rackbank("mode", "banking", OPERATOR)
    work = start_work(cleanup, "web")

    step("a task is its user's, beside what `exec` started, and can write where they can")
    job = as_user("submit", "--class=web", "--memory=64M", "sh", "-c", SCRIPT).stdout.strip()
    pid, *words = eventually(lambda: (w := as_user("logs", job).stdout.split())[3:] and w)
    assert words == ["nobody", "NoNewPrivs:", "0"]
    assert Path("written").owner() == "nobody"
    lease = cgroup_of(pid)
    assert (lease / "memory.max").read_text() == f"{64 << 20}\n"
    assert cgroup_of(work.pid) == lease.parent / "exec"

    step("it outlives the unit, and its result is heard")
    run("systemctl", "stop", AGENT)
    assert cgroup_of(pid) == lease
    Path("go").touch()
    eventually(lambda: not Path(f"/proc/{pid}").exists())
    run("systemctl", "start", AGENT)
    assert json.loads(as_user("wait", job, "--json").stdout)["succeeded"] == 1
    assert as_user("logs", job).stdout.count("nobody") == 1
    eventually(lambda: not lease.exists())

    step("an input is staged and an output written back, both by the user")
    Path("input").write_text("staged")
    copying = 'cat "$RACKBANK_INPUT" >"$RACKBANK_OUTPUT"'
    as_user("run", "--class=web", "--input=input", "--output=out", "sh", "-c", copying)
    assert (Path("out/0").read_text(), Path("out/0").owner()) == ("staged", "nobody")

    step("the kernel ends one that outgrows its lease")
    assert (
        "ran out of memory" in as_user("run", "--class=web", "--memory=32M", *HOG, expect=1).stderr
    )
    assert work.poll() is None, "systemd stopped the scope"
    assert cgroup_of(start_work(cleanup, "web").pid) == lease.parent / "exec"
