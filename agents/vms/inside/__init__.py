"""The processes that act for a VM as its user, so that the kernel decides what it may open.

The spawner forks a *launcher* for each instance, and a *proxy* for each errand with its files.

    FOLDER/NAME-ID/disk.qcow2     what the guest has written, over its base image
    FOLDER/NAME-ID/console.log    its serial console; console.log.1 has what came before
    FOLDER/NAME-ID/monitor.log    the monitor's own complaints, likewise
    FOLDER/NAME-ID/kernel, initrd copies of those that it boots, if any
    FOLDER/NAME-ID/memory         its memory, while it is suspended
    FOLDER/NAME-ID/mark-…         shows a migration's target that it sees the same folder
"""

from collections.abc import Callable

from rackbank.agents.children.protocol import AgentConnection
from rackbank.agents.storage.remote import OperationError

DISK, CONSOLE_LOG, MONITOR_LOG = "disk.qcow2", "console.log", "monitor.log"


def reply_with(agent: AgentConnection, work: Callable[[], object]) -> bool:
    """Does the work, and sends the agent its result or its error. Returns whether it succeeded."""
    try:
        agent.reply("result", work())
        return True
    except OperationError as refusal:
        agent.reply("error", str(refusal), refusal.is_permanent)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        agent.reply("error", f"{place}{error.strerror or error}", False)
    return False
