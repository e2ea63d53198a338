"""Tasks that are to run together. They start together, or all start again."""

from collections.abc import Collection

from rackbank.scheduling.jobs.array import Array
from rackbank.scheduling.node.task_queue import Command
from rackbank.scheduling.tenancy import Slot, Tenancy


class Gang:
    def __init__(self, array: Array, command: Command) -> None:
        self._array, self._command = array, command
        self.is_regrouping = False
        """Then its tasks are killed and its leases given up, until it has none and asks anew."""

    def keep_whole(
        self, tenancy: Tenancy, ready: Collection[Slot], *, is_cancelled: bool
    ) -> list[Slot]:
        """Starts all its tasks if each has a lease, and returns the slots that they are in."""
        array, idle = self._array, [slot for slot in ready if not slot.orders]
        is_whole = len(idle) == len(tenancy.slots) >= array.waiting
        is_forming = not ready and len(tenancy.slots) >= array.waiting
        if array.waiting and tenancy.slots and not (is_whole or is_forming):
            self.is_regrouping = True
        if self.is_regrouping:
            for slot in [each for each in tenancy.slots.values() if each not in ready]:
                tenancy.release(slot)
            return []
        if not (array.waiting and is_whole) or is_cancelled or array.has_failure:
            return []
        nodes = ",".join(slot.lease.node for slot in idle).encode()
        environment = self._command.environment | {b"RACKBANK_NODES": nodes}
        command = self._command._replace(environment=environment)
        for slot in idle:
            tenancy.order(slot, array.take(1), command)
        return idle
