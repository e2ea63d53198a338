"""Takes each chore of a VM, and answers it."""

import json
from collections.abc import Callable
from typing import NamedTuple, assert_never

import trio

from rackbank.agents.jobs.leases import LeaseCgroups
from rackbank.agents.jobs.processes import LeaseProcess, LeaseProcesses
from rackbank.agents.jobs.spawning import Spawner
from rackbank.agents.jobs.staging import Failed
from rackbank.agents.jobs.staging.peers import Peers
from rackbank.agents.vms import transfers
from rackbank.agents.vms.instance import Instance
from rackbank.agents.vms.monitor import Monitor
from rackbank.agents.vms.proxies import VmProxies, terms_of
from rackbank.agents.vms.qmp import ENDED
from rackbank.scheduling import events
from rackbank.scheduling.staging.chores import Fault
from rackbank.scheduling.vms import chores
from rackbank.scheduling.wire.vms import Excerpt


class Site(NamedTuple):
    node: str
    host: str
    cluster: str
    """The cluster folder."""


class VmDriver:
    def __init__(
        self,
        site: Site,
        processes: LeaseProcesses,
        spawner: Spawner,
        peers: Peers,
        nursery: trio.Nursery,
        handle: Callable[[events.Event], None],
    ) -> None:
        self._site, self._processes, self._peers = site, processes, peers
        self._proxies, self._nursery, self._handle = VmProxies(spawner), nursery, handle
        self._instances: dict[str, Instance] = {}

    def recover(self, cgroups: LeaseCgroups) -> None:
        self._open(LeaseProcess(cgroups.booking, cgroups), None)

    def begin(self, order: events.DoVmChore) -> None:
        """What a later chore or a peer may count on is done at once."""
        chore = order.chore
        if isinstance(chore, chores.Launch):
            terms = terms_of(chore.vm, "vm_launcher", entry=chore.entry, mark=chore.mark)
            self._open(LeaseProcess(chore.booking), terms | {"site": self._site._asdict()})
        if isinstance(chore, chores.SendGuest):
            self._peers.expect(chore.token)
        lease = chore.booking.lease.id if isinstance(chore, chores.Launch) else None
        instance = self._instances.get(lease or getattr(chore, "lease", ""))
        self._nursery.start_soon(self._answer, order, instance)

    def _open(self, process: LeaseProcess, terms: dict[str, object] | None) -> None:
        async def attend() -> None:
            await instance.attend(terms)
            del self._instances[lease]

        lease = process.booking.lease.id
        instance = self._instances[lease] = Instance(process, self._processes, self._handle)
        self._nursery.start_soon(attend)

    async def _answer(self, order: events.DoVmChore, instance: Instance | None) -> None:
        try:
            outcome = await self._do(order.chore, instance)
        except Failed as failure:
            fault = (await instance.explained(failure) if instance else failure).fault
            outcome = Fault(_as_text(fault.text), fault.is_lasting)
        except OSError as error:
            outcome = Fault(error.strerror or str(error))
        if isinstance(order.chore, chores.SendGuest):
            self._peers.forget(order.chore.token)
        self._handle(events.Completed(order.id, True if outcome is None else outcome))

    async def _do(self, chore: chores.VmChore, instance: Instance | None) -> object:
        if isinstance(chore, chores.FileChore):
            return await self._do_with_files(chore)
        if isinstance(chore, chores.Kill):
            if instance:
                await instance.kill()
            return None
        if instance is None:
            raise Failed(ENDED)
        if isinstance(chore, chores.Launch):
            return await instance.launched()
        return await self._do_with_monitor(chore, await instance.monitor())

    async def _do_with_files(self, chore: chores.FileChore) -> object:
        match chore:
            case chores.Mark():
                await self._proxies.do(chore.vm, "mark", name=chore.name)
            case chores.RemoveFiles():
                await self._proxies.do(chore.vm, "remove", only_image=chore.only_image)
            case chores.ReadConsole():
                found = await self._proxies.do(chore.vm, "console", cursor=chore.cursor)
                match found:
                    case (bytes(data), str(cursor), bool(has_more)):
                        return Excerpt(data, _as_text(cursor), has_more)
                raise Failed("its proxy made no sense")
            case _:
                assert_never(chore)
        return None

    async def _do_with_monitor(self, chore: chores.InstanceChore, monitor: Monitor) -> object:
        match chore:
            case chores.Settle():
                await monitor.settle(running=chore.running)
            case chores.SendGuest():
                await transfers.send_to_peer(monitor, self._peers, chore.token)
            case chores.FetchGuest():
                await transfers.fetch_from_peer(monitor, self._peers, chore.token, chore.address)
            case chores.Freeze():
                await transfers.freeze(monitor, self._proxies, chore.vm)
            case chores.Thaw():
                await transfers.thaw(monitor, self._proxies, chore.vm)
            case chores.PressPower():
                await monitor.press_power()
            case chores.CallMonitor():
                return json.dumps(await monitor.call(chore.call))
            case _:
                assert_never(chore)
        return None


def _as_text(words: str) -> str:
    """A user's process may say anything, and this must go on the wire."""
    return words[:1000].encode(errors="replace").decode()
