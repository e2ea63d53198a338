"""Takes rackbank off a machine. Its work runs on, and what it stored is kept."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

from rackbank.agents.state import running_pid
from rackbank.agents.work.home import has_systemd
from rackbank.topology.text.inputs import Failure

UNITS = "rackbank-agent.service", "rackbank-manager.service", "rackbank.slice"
UNIT_FOLDER = Path("/etc/systemd/system")
_STOP_S = 30.0


def remove_units() -> list[str]:
    """Those that were installed."""
    present = [unit for unit in UNITS if (UNIT_FOLDER / unit).exists()]
    if not (present and has_systemd()):
        return []
    # Stopping the slice would end whatever else has been put in it.
    if services := [unit for unit in present if unit.endswith(".service")]:
        _systemctl("disable", "--now", *services)
    for unit in present:
        (UNIT_FOLDER / unit).unlink(missing_ok=True)
        shutil.rmtree(UNIT_FOLDER / f"{unit}.d", ignore_errors=True)
    _systemctl("daemon-reload")
    return present


def stop_agent(state: Path) -> None:
    """One that no unit of rackbank's started."""
    deadline = time.monotonic() + _STOP_S
    if pid := running_pid(state):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    while running_pid(state) == pid is not None:
        if time.monotonic() > deadline:
            raise Failure(f"the agent, process {pid}, won't stop; kill it, and run this again")
        time.sleep(0.05)


def _systemctl(*arguments: str) -> None:
    done = subprocess.run(["systemctl", *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        reason = " ".join(done.stderr.split())
        raise Failure(f"systemctl {arguments[0]} failed ({reason}); mend that, and run this again")
