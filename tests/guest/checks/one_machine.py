"""One machine, from a program in a home folder to shares by user, by docs/deploying.md."""

import json
import os
import re
import subprocess
from pathlib import Path

from tests.guest.existing_work import LOGIN_USER, ssh_command
from tests.guest.installing import AGENT, doctor, documented, wipe
from tests.guest.measuring import comes_to
from tests.guest.settings import assert_as_before, cpu_settings
from tests.guest.system import (
    CGROUPS,
    PERIOD_S,
    RACKBANK,
    as_json,
    eventually,
    journal,
    rackbank,
    run,
    step,
)

PACKAGES = Path("/usr/local/lib/python3.11/dist-packages")
VENV = Path("/root/clone/.venv")
HOG = "hog"
ADDRESS = "10.99.0.1"
CLUSTER_WORDS = re.compile(r"warning|seed|replica|successor|stored at|--location|more nodes")


def check_one_machine(cleanup):
    del os.environ["RACKBANK_CLUSTER"]
    cleanup.callback(wipe)
    move_program_home(cleanup)
    ssh = ssh_command(cleanup)[:-1]
    ssh_command(cleanup, HOG)
    settings, files = cpu_settings(), installed_files()

    step("the three commands, by an administrator whose umask is strict")
    # Emulation needs a longer period than the default.
    period = f"sed -i 's/^period = .*/period = {PERIOD_S}.0/' /etc/rackbank/cluster.toml"
    Path("policy.toml").write_text(documented('[classes."{user}"]'))
    commands = documented("rackbank init --policy policy.toml")
    init, install, mode = commands.splitlines()
    commands = "\n".join([init, period, install, mode])
    done = run("sh", "-ec", f"umask 077; PATH=$PATH:{VENV}/bin\n{commands}", seconds=1200)
    print(said := done.stdout + done.stderr)
    assert listening() == {"0100007F"}

    step("users get equal shares, however many processes they run")
    work = [(name, spin(cleanup, ssh, name, n)) for name, n in ((LOGIN_USER, 1), (HOG, 3))]
    comes_to(work, {LOGIN_USER: 0.5, HOG: 0.5}, tolerance=0.05)

    step("an ordinary user can look, and nothing speaks of a cluster")
    for command in ("shares", "top", "explain"):
        done = run(*ssh, f"{LOGIN_USER}@127.0.0.1", "rackbank", command)
        print(done.stdout)
        assert LOGIN_USER in done.stdout
        assert HOG in done.stdout
        said += done.stdout + done.stderr
    for command in ("status", "usage"):
        said += rackbank(command).stderr
    checks = doctor()
    assert {check["result"] for check in checks.values()} == {"ok"}, checks
    warnings = [line for line in journal(AGENT).splitlines() if "level=warning" in line]
    # Emulation is slow enough for the agent to miss deadlines.
    said += "".join(line for line in warnings if "paused" not in line)
    assert not CLUSTER_WORDS.search(said + json.dumps(checks)), said

    step("naming a second machine makes the agent listen on the network")
    run("busybox", "ip", "address", "add", f"{ADDRESS}/24", "dev", "lo")
    cleanup.callback(run, "busybox", "ip", "address", "del", f"{ADDRESS}/24", "dev", "lo")
    seeds = f"--seed={ADDRESS}", "--seed=10.99.0.2"
    run(*RACKBANK, "install", *seeds, seconds=600)
    (member,) = as_json("status")["members"]
    assert (member["address"], member["mode"]) == (f"{ADDRESS}:7440", "banking")

    step("uninstall")
    rackbank("uninstall")
    assert installed_files() == files
    assert not listening()
    assert_as_before(settings)
    assert all("populated 1" in (cgroup / "cgroup.events").read_text() for _, cgroup in work)


def move_program_home(cleanup):
    """Leaves the only rackbank in a virtual environment that neither the unit nor users can see."""
    run("python3", "-m", "venv", "--without-pip", VENV)
    cleanup.callback(run, "rm", "-r", VENV.parent)
    (packages := VENV / "lib/python3.11/site-packages").rmdir()
    cleanup.callback(PACKAGES.rename(packages).rename, PACKAGES)
    script = (packages / "bin/rackbank").read_text().partition("\n")[2]
    (VENV / "bin/rackbank").write_text(f"#!{VENV}/bin/python\n{script}")
    (VENV / "bin/rackbank").chmod(0o755)
    link = Path(RACKBANK[0])
    cleanup.callback(link.rename("/root/link").replace, link)


def spin(cleanup, ssh, user, per_cpu):
    """Logs in and keeps both CPUs busy. Returns the user's cgroup."""
    loop = 'taskset -c $cpu sh -c "while :; do :; done"'
    script = f"for cpu in {'0 1 ' * per_cpu}; do {loop} & done; id -u; wait"
    client = subprocess.Popen([*ssh, f"{user}@127.0.0.1", script], stdout=subprocess.PIPE)
    cleanup.callback(client.wait)
    cleanup.callback(client.kill)
    unit = f"user-{int(client.stdout.readline())}.slice"
    cleanup.callback(run, "systemctl", "stop", unit)
    eventually((cgroup := CGROUPS / "user.slice" / unit).exists)
    return cgroup


def installed_files():
    folders = map(Path, ("/etc/systemd/system", "/etc/default", "/usr/local/bin", "/opt"))
    return {path for folder in folders for path in folder.rglob("*")}


def listening():
    """The addresses, in the kernel's notation, on which port 7440 is open."""
    rows = map(str.split, run("cat", "/proc/net/tcp", "/proc/net/udp").stdout.splitlines())
    return {row[1][:8] for row in rows if row[1].endswith(":1D10") and row[3] in ("0A", "07")}
