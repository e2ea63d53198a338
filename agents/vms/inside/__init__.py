"""The processes that act for a VM as its user, so that the kernel decides what they may open.

The spawner forks a launcher for each QEMU process, and a proxy for each operation on a VM's files.
QEMU starts the metadata server, `window.py`. A VM's folder holds these files:

    disk.qcow2        what the guest has written, as an overlay on its base image
    console.log       the serial console; console.log.1 has the earlier output
    monitor.log       QEMU's standard error, likewise
    kernel, initrd    copies of the files that the VM boots, if any
    memory            the guest's memory, while it is suspended
    mark-…            a marker that shows a migration's target that it sees the same folder
"""

from collections.abc import Callable

from rackbank.agents.children.protocol import AgentConnection
from rackbank.common.errors import OperationError

DISK, CONSOLE_LOG, MONITOR_LOG = "disk.qcow2", "console.log", "monitor.log"


def reply_with(agent: AgentConnection, work: Callable[[], object]) -> bool:
    """Does the work, and sends the agent its result or its error. Returns whether it succeeded."""
    try:
        agent.reply("result", work())
        return True
    except OperationError as error:
        agent.reply("error", str(error), error.is_permanent)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        agent.reply("error", f"{place}{error.strerror or error}", False)
    return False
