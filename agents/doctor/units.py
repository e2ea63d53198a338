"""The flags with which the shipped systemd units start their members."""

import os
import shlex
import socket
from pathlib import Path

from rackbank.topology.text.inputs import BadInput, read_text

SETTINGS = Path("/etc/default")
_VARIABLE = "RACKBANK_FLAGS="


def unit_flags(manager_only: bool) -> list[str]:
    """The node agent's, unless the manager's are asked for or are all that this machine has."""
    agent, manager = SETTINGS / "rackbank-agent", SETTINGS / "rackbank-manager"
    if not manager_only and (agent.exists() or not manager.exists()):
        return _read(agent)
    own = [f"--name={socket.gethostname()}-manager", "--port=7441"]
    return ["--manager-only", *own, "--state=/var/lib/rackbank-manager", *_read(manager)]


def _read(path: Path) -> list[str]:
    if not os.access(path, os.F_OK):
        return []
    lines = read_text(path).replace("\\\n", "").splitlines()
    values = [
        line.strip().partition("=")[2] for line in lines if line.strip().startswith(_VARIABLE)
    ]
    try:
        # As in systemd, the last one counts, and is unquoted once to read it and again to split it.
        return shlex.split(" ".join(shlex.split(values[-1]))) if values else []
    except ValueError:
        raise BadInput(f"{path}: {_VARIABLE} has an open quote; close it on that line") from None
