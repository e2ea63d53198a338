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

from rackbank.agents.archives import Refusal
from rackbank.agents.children.protocol import AgentConnection

DISK, CONSOLE, COMPLAINTS = "disk.qcow2", "console.log", "monitor.log"


def answer(agent: AgentConnection, work: Callable[[], object]) -> bool:
    """Does the work, and sends the agent its result or its error. Returns whether it succeeded."""
    try:
        agent.reply("result", work())
        return True
    except Refusal as refusal:
        agent.reply("error", str(refusal), refusal.is_lasting)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        agent.reply("error", f"{place}{error.strerror or error}", False)
    return False
