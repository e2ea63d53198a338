"""Waits while drained nodes migrate their VMs away, which they do by themselves."""

import time
from collections.abc import Container
from pathlib import Path

from rackbank.scheduling import CANT_LEAVE, JOBS_ARE_OFF
from rackbank.topology.text.inputs import Failure

MIGRATION_IDLE_S = 20.0
"""`drain` stops waiting for VMs after this long without a migration under way."""
_POLL_S = 0.1


def await_departures(folder: Path, nodes: Container[str]) -> list[str]:
    """Waits while drained nodes migrate their VMs. Returns a warning for each VM that stays."""
    from rackbank.clients.work.vms import VirtualMachines

    deadline = time.monotonic() + MIGRATION_IDLE_S
    while True:
        try:
            vms = VirtualMachines(folder).all()
        except Failure as error:
            return [] if str(error) == JOBS_ARE_OFF else [f"its VMs can't be listed: {error}"]
        remaining = [vm for vm in vms if vm["node"] in nodes and vm["pid"]]
        if any(vm["state"] == "migrating" and not vm["reason"] for vm in remaining):
            deadline = time.monotonic() + MIGRATION_IDLE_S
        is_stuck = (
            vm["reason"].startswith(CANT_LEAVE) or vm["state"] == "unreachable" for vm in remaining
        )
        if all(is_stuck) or time.monotonic() > deadline:
            return [
                f"VM {vm['name']} hasn't left: {vm['reason'] or vm['state']}" for vm in remaining
            ]
        time.sleep(_POLL_S)
