"""Starts the memory guard once a policy needs it. Until then, nothing of it is loaded."""

import os
from collections.abc import Callable
from pathlib import Path

import trio

from rackbank.agents.adoption.enforcer import AdoptingEnforcer
from rackbank.agents.adoption.settings import MEMORY_ORIGINALS
from rackbank.agents.adoption.systemd import Systemd
from rackbank.agents.cgroups.cgroup_enforcer import CgroupEnforcer
from rackbank.agents.cgroups.enforcer import Enforcer
from rackbank.agents.logs import log
from rackbank.agents.polling import Poller
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.events import Event


async def guard_memory(
    enforcer: Enforcer,
    state: Path,
    documents: DocumentStore,
    period_s: float,
    poller: Poller,
    is_enforcing: Callable[[], bool],
    report: Callable[[Event], None],
) -> None:
    """Runs the guard whenever the policy has `node_memory_max`, or limits remain to be put back."""
    adopter = enforcer if isinstance(enforcer, AdoptingEnforcer) else None
    own = adopter.own if adopter else enforcer
    wait_for_new_units = adopter.wait_for_new_units if adopter else trio.sleep_forever
    has_originals = os.access(state / MEMORY_ORIGINALS, os.F_OK)
    while True:
        if not has_originals:
            await poller.wait_for(lambda: documents.policy.has_memory_max)
        if not isinstance(own, CgroupEnforcer):
            log.warning("guarding_memory_failed", reason="this agent has no cgroups")
            return
        from rackbank.agents.memory.guard import MemoryGuard
        from rackbank.agents.memory.service import MemoryService

        guard, subtree = MemoryGuard(state, Systemd()), adopter.subtree if adopter else None
        service = own.memory = MemoryService(guard, own, subtree, documents, is_enforcing, report)
        try:
            while has_originals or documents.policy.has_memory_max:
                await service.update()
                has_originals = os.access(state / MEMORY_ORIGINALS, os.F_OK)
                with trio.move_on_after(period_s):
                    await wait_for_new_units()  # A new login doesn't wait for the period's end.
        finally:
            own.memory = None
            guard.close()
