"""The agent's end of each proxy, and of a launcher's first words."""

import contextlib
import socket
from collections.abc import AsyncIterator
from typing import Any

import trio

from rackbank.agents.jobs.spawning import ChildConnection, ProxyPool, Spawner
from rackbank.agents.jobs.staging import Failed
from rackbank.common.serialization import as_dict
from rackbank.scheduling.wire.vms import Vm

PROXIES_PER_USER_MAX = 32
ERRAND_S = 60.0


def terms_of(vm: Vm, role: str, **more: object) -> dict[str, object]:
    return {"role": role, "vm": as_dict(vm), "folder": vm.folder, **more}


async def result_of(child: ChildConnection) -> Any:
    """The reply of a VM's launcher or proxy. Raises `Failed`."""
    try:
        return await child.result()
    except EOFError:
        raise Failed("the process that acts for its user ended") from None


class VmProxies:
    """Each method raises `Failed` or `OSError`."""

    def __init__(self, spawner: Spawner) -> None:
        self._pool = ProxyPool(spawner, PROXIES_PER_USER_MAX)

    async def do(self, vm: Vm, chore: str, **more: object) -> Any:
        with trio.move_on_after(ERRAND_S):
            async with self.start(vm, chore, None, **more) as proxy:
                return await result_of(proxy)
        raise Failed(f"{vm.folder} doesn't answer")

    @contextlib.asynccontextmanager
    async def start(
        self, vm: Vm, chore: str, given: socket.socket | None = None, **more: object
    ) -> AsyncIterator[ChildConnection]:
        """`given` is passed on to it, and closed here."""
        terms = terms_of(vm, "vm_proxy", operation=chore, **more)
        async with self._pool.start(vm.user, terms) as proxy:
            if given:
                with given:
                    await proxy.send("stream", passed=given)
            yield proxy
