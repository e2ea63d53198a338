"""Commands, units and cgroups in the guest."""

import json
import os
import subprocess
import time
from pathlib import Path

RACKBANK = ["/usr/local/bin/rackbank"]
CHECKOUT = Path("/share/checkout")
CGROUPS = Path("/sys/fs/cgroup")
USER = "nobody"
AS_USER = ["setpriv", f"--reuid={USER}", "--regid=nogroup", "--clear-groups"]
PERIOD_S = 2
POLICY = {"web": 0.6, "batch": 0.3, "research": 0.1}


def step(text):
    print(f"  {text} [{time.monotonic():.0f} s]")


def run(*command, expect=0, seconds=180):
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, timeout=seconds)
    assert expect in (None, done.returncode), f"{words}: {done.stdout}{done.stderr}"
    assert "Traceback" not in done.stderr, done.stderr
    return done


def rackbank(*arguments, prefix=(), expect=0):
    return run(*prefix, *RACKBANK, *arguments, expect=expect)


def as_json(*arguments):
    return json.loads(rackbank(*arguments, "--json").stdout)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.5)
    return result


def write_file(cleanup, path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    cleanup.callback(path.unlink, missing_ok=True)


def start_unit(cleanup, unit, properties, command):
    flags = [f"--property={each}" for each in properties]
    run("systemd-run", f"--unit={unit}", "--same-dir", *flags, *command)
    cleanup.callback(run, "systemctl", "reset-failed", unit, expect=None)
    cleanup.callback(run, "systemctl", "stop", unit, expect=None)


def unit_property(unit, name):
    return run("systemctl", "show", "--value", f"--property={name}", unit).stdout.strip()


def journal(unit):
    return run("journalctl", "--output=cat", f"--unit={unit}").stdout


def cgroup_of(pid):
    return CGROUPS / Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::/")


def homes():
    """Unlike a glob, a walk passes over cgroups that vanish meanwhile."""
    folders = (Path(folder) for folder, _, _ in os.walk(CGROUPS))
    found = sorted(each for each in folders if each.name.startswith("rackbank-"))
    return [each for each in found if "-spawner-" not in each.name and "-cleanup-" not in each.name]
