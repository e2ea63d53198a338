"""Busy work that others start, each the way that it is on a real machine. Each gives its cgroup."""

import subprocess
from pathlib import Path

from tests.guest.system import CGROUPS, eventually, run, unit_property, write_file

LOGIN_USER = "researcher"
# One on each CPU, since the kernel doesn't follow weights closely while it moves tasks about.
SPIN = 'for cpu in 0 1; do taskset -c $cpu sh -c "while :; do :; done" & done; wait'


def cgroup_of_unit(unit):
    return CGROUPS / unit_property(unit, "ControlGroup").lstrip("/")


def start_service(cleanup, unit, *settings, spin=SPIN):
    script = Path(f"{unit}.sh").absolute()
    script.write_text(spin)
    lines = ["[Service]", f"ExecStart=/bin/sh {script}", *settings]
    write_file(cleanup, f"/etc/systemd/system/{unit}", "\n".join(lines))
    run("systemctl", "start", unit)
    cleanup.callback(run, "systemctl", "stop", unit)
    return cgroup_of_unit(unit)


def start_container(cleanup):
    (root := Path("container").absolute()).joinpath("bin").mkdir(parents=True)
    for name in ("sh", "taskset"):
        run("cp", "/bin/busybox", root / "bin" / name)
    flags = ["--detach", "--network=none", "--cpu-shares=2048", "--rootfs"]
    container = run("podman", "run", *flags, root, "/bin/sh", "-c", SPIN).stdout.strip()
    cleanup.callback(run, "podman", "rm", "--force", "--time=0", container)
    return cgroup_of_unit(f"libpod-{container}.scope")


def ssh_command(cleanup, user=LOGIN_USER):
    """Makes the user. The command logs in by sshd and PAM, so that logind makes the session."""
    run("useradd", "--create-home", "--password=*", user)
    cleanup.callback(run, "userdel", "--force", "--remove", user)
    if not Path("key").exists():
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key")
    run("install", "-D", "-m644", "key.pub", f"/home/{user}/.ssh/authorized_keys")
    run("systemctl", "start", "ssh.service")
    cleanup.callback(run, "systemctl", "stop", "ssh.service")
    options = ["-n", "-i", "key", "-oStrictHostKeyChecking=no", "-oLogLevel=error"]
    return ["ssh", *options, f"{user}@127.0.0.1"]


def log_in(cleanup):
    script = f"echo $XDG_SESSION_ID; {SPIN}"
    client = subprocess.Popen([*ssh_command(cleanup), script], stdout=subprocess.PIPE, text=True)
    cleanup.callback(client.wait)
    cleanup.callback(client.kill)
    session = f"session-{client.stdout.readline().strip()}.scope"
    cleanup.callback(run, "systemctl", "stop", session)
    cgroup = cgroup_of_unit(session)
    assert cgroup.parents[1] == CGROUPS / "user.slice", cgroup
    return cgroup


def processes_of(work):
    """By cgroup. It waits until each has its shell and its two busy children."""

    def pids(cgroup):
        found = {pid for f in cgroup.glob("**/cgroup.procs") for pid in f.read_text().split()}
        return found if len(found) >= 3 else None

    return {cgroup: eventually(lambda cgroup=cgroup: pids(cgroup)) for _, cgroup in work}
