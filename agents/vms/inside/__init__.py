"""The processes that act for a VM as its user, so that the kernel decides what it may open.

The spawner forks a *launcher* for each instance, and a *proxy* for each errand with its files.
Each answers the agent with one line of JSON: {"found": …}, or {"fault": …, "is_lasting": …}.

    FOLDER/NAME-ID/disk.qcow2     what the guest has written, over its base image
    FOLDER/NAME-ID/console.log    its serial console; console.log.1 has what came before
    FOLDER/NAME-ID/monitor.log    the monitor's own complaints, likewise
    FOLDER/NAME-ID/kernel, initrd copies of those that it boots, if any
    FOLDER/NAME-ID/memory         its memory, while it is suspended
    FOLDER/NAME-ID/mark-…         shows a migration's target that it sees the same folder
"""

import contextlib
import json
import socket
from collections.abc import Callable

from rackbank.agents.archives import Refusal

DISK, CONSOLE, COMPLAINTS = "disk.qcow2", "console.log", "monitor.log"


def answer(agent: socket.socket, work: Callable[[], object]) -> bool:
    """Says whether it went well."""
    try:
        outcome = {"found": work()}
    except Refusal as refusal:
        outcome = {"fault": str(refusal), "is_lasting": refusal.is_lasting}
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        outcome = {"fault": f"{place}{error.strerror or error}", "is_lasting": False}
    with contextlib.suppress(OSError):
        agent.sendall(json.dumps(outcome).encode() + b"\n")
    return "found" in outcome
