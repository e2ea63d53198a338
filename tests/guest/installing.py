"""Installs the shipped units, by the very commands of docs/deploying.md."""

import contextlib
import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

from tests.guest.system import CHECKOUT, PERIOD_S, rackbank, run, unit_property, write_file

AGENT, MANAGER = "rackbank-agent.service", "rackbank-manager.service"
OPERATOR = "--cluster=cluster"
_UNIT_FOLDERS = "/etc/systemd/system", "/etc/systemd/system/multi-user.target.wants"


def init(cleanup, *flags, period_s=PERIOD_S):
    """From here on, a command finds /etc/rackbank unless it is given `OPERATOR`."""
    del os.environ["RACKBANK_CLUSTER"]
    cleanup.callback(wipe)
    return rackbank("init", OPERATOR, "--seed=127.0.0.1", f"--period={period_s}", *flags)


def pack_cluster():
    """The cluster folder without the operator's key, as an archive for `install_agent`."""
    run("tar", "--exclude=operator", "-cf", "cluster.tar", "cluster")
    return Path("cluster.tar").read_bytes()


def install_agent(cluster_archive=None):
    """The archive is for a guest other than the one that made the cluster folder."""
    if cluster_archive and not Path("cluster").exists():
        Path("cluster.tar").write_bytes(cluster_archive)
        run("tar", "-xf", "cluster.tar")
    Path("deploy").symlink_to(CHECKOUT / "deploy")
    _follow_docs(f"enable --now {AGENT.removesuffix('.service')}")


def install_manager():
    _follow_docs(f"enable --now {MANAGER.removesuffix('.service')}")


@contextlib.contextmanager
def frozen(unit):
    """Under emulation, a reload may take as long as the watchdog allows."""
    pid = int(unit_property(unit, "MainPID"))
    run("systemctl", "service-watchdogs", "no")
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
        time.sleep(PERIOD_S)
        run("systemctl", "service-watchdogs", "yes")


def kill_for_good(cleanup, unit):
    write_file(cleanup, f"/run/systemd/system/{unit}.d/last.conf", "[Service]\nRestart=no\n")
    run("systemctl", "daemon-reload")
    run("systemctl", "kill", "--signal=KILL", "--kill-whom=main", unit)


def documented(mark):
    """The one block of code in docs/deploying.md that has this text."""
    blocks = re.findall(r"```\w+\n(.*?)```", (CHECKOUT / "docs/deploying.md").read_text(), re.S)
    (block,) = (each for each in blocks if mark in each)
    return block


def _follow_docs(mark):
    run("sh", "-ec", documented(mark))


def wipe():
    run("systemctl", "stop", "rackbank*")
    for originals in Path("/var/lib").glob(
        "rackbank*/originals.json"
    ):  # After a check that failed.
        rackbank("release", f"--state={originals.parent}")
    run("systemctl", "reset-failed")
    for folder in ("/etc", "/etc/default", "/var/lib", "/opt", *_UNIT_FOLDERS):
        for path in Path(folder).glob("rackbank*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    run("systemctl", "daemon-reload")


def doctor(*flags, expect=0):
    checks = json.loads(rackbank("doctor", "--json", *flags, expect=expect).stdout)["checks"]
    return {check["name"]: check for check in checks}
