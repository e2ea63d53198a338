"""Takes each chore of a VM, and answers it."""

import json
from collections.abc import Callable
from typing import NamedTuple, assert_never

import trio

from rackbank.agents.jobs.children import Spawner
from rackbank.agents.jobs.errors import IoRequestError
from rackbank.agents.jobs.leases import LeaseCgroups, LeaseProcess, LeaseProcesses
from rackbank.agents.jobs.peers import PeerTransfers
from rackbank.agents.vms import transfers
from rackbank.agents.vms.instance import MonitorProcess
from rackbank.agents.vms.monitor import MONITOR_ENDED, VmMonitor
from rackbank.agents.vms.transfers import VmProxies, vm_spec
from rackbank.scheduling import events
from rackbank.scheduling.staging.io_requests import IoFailure
from rackbank.scheduling.vms import io_requests
from rackbank.scheduling.vms.messages import ConsoleChunk


class VmHost(NamedTuple):
    node: str
    host: str
    cluster: str
    """The cluster folder."""


class VmDriver:
    def __init__(
        self,
        site: VmHost,
        processes: LeaseProcesses,
        spawner: Spawner,
        peers: PeerTransfers,
        nursery: trio.Nursery,
        handle: Callable[[events.SchedulerEvent], None],
    ) -> None:
        self._site, self._processes, self._peers = site, processes, peers
        self._proxies, self._nursery, self._handle = VmProxies(spawner), nursery, handle
        self._instances: dict[str, MonitorProcess] = {}

    def recover(self, cgroups: LeaseCgroups) -> None:
        self._open(LeaseProcess(cgroups.grant, cgroups), None)

    def begin(self, order: events.DoVmIo) -> None:
        """What a later chore or a peer may count on is done at once."""
        chore = order.request
        if isinstance(chore, io_requests.LaunchInstance):
            terms = vm_spec(chore.vm, "vm_launcher", entry=chore.mode, mark=chore.marker)
            self._open(LeaseProcess(chore.booking), terms | {"site": self._site._asdict()})
        if isinstance(chore, io_requests.SendGuest):
            self._peers.expect(chore.token)
        lease = chore.booking.lease.id if isinstance(chore, io_requests.LaunchInstance) else None
        instance = self._instances.get(lease or getattr(chore, "lease", ""))
        self._nursery.start_soon(self._answer, order, instance)

    def _open(self, process: LeaseProcess, terms: dict[str, object] | None) -> None:
        async def attend() -> None:
            await instance.run(terms)
            del self._instances[lease]

        lease = process.grant.lease.id
        instance = self._instances[lease] = MonitorProcess(process, self._processes, self._handle)
        self._nursery.start_soon(attend)

    async def _answer(self, order: events.DoVmIo, instance: MonitorProcess | None) -> None:
        try:
            outcome = await self._do(order.request, instance)
        except IoRequestError as failure:
            fault = (await instance.explained(failure) if instance else failure).failure
            outcome = IoFailure(_as_text(fault.text), fault.is_permanent)
        except OSError as error:
            outcome = IoFailure(error.strerror or str(error))
        if isinstance(order.request, io_requests.SendGuest):
            self._peers.forget(order.request.token)
        self._handle(events.IoCompleted(order.id, True if outcome is None else outcome))

    async def _do(self, chore: io_requests.VmIo, instance: MonitorProcess | None) -> object:
        if isinstance(chore, io_requests.VmFileIo):
            return await self._do_with_files(chore)
        if isinstance(chore, io_requests.KillInstance):
            if instance:
                await instance.kill()
            return None
        if instance is None:
            raise IoRequestError(MONITOR_ENDED)
        if isinstance(chore, io_requests.LaunchInstance):
            return await instance.launched()
        return await self._do_with_monitor(chore, await instance.monitor())

    async def _do_with_files(self, chore: io_requests.VmFileIo) -> object:
        match chore:
            case io_requests.WriteMarker():
                await self._proxies.do(chore.vm, "mark", name=chore.name)
            case io_requests.RemoveVmFiles():
                await self._proxies.do(chore.vm, "remove", only_image=chore.only_image)
            case io_requests.ReadConsoleFile():
                found = await self._proxies.do(chore.vm, "console", cursor=chore.cursor)
                match found:
                    case (bytes(data), str(cursor), bool(has_more)):
                        return ConsoleChunk(data, _as_text(cursor), has_more)
                raise IoRequestError("its proxy made no sense")
            case _:
                assert_never(chore)
        return None

    async def _do_with_monitor(self, chore: io_requests.InstanceIo, monitor: VmMonitor) -> object:
        match chore:
            case io_requests.SetRunState():
                await monitor.set_run_state(running=chore.running)
            case io_requests.SendGuest():
                await transfers.send_to_peer(monitor, self._peers, chore.token)
            case io_requests.FetchGuest():
                await transfers.fetch_from_peer(monitor, self._peers, chore.token, chore.address)
            case io_requests.SaveMemory():
                await transfers.save_memory(monitor, self._proxies, chore.vm)
            case io_requests.RestoreMemory():
                await transfers.restore_memory(monitor, self._proxies, chore.vm)
            case io_requests.PressPowerButton():
                await monitor.press_power()
            case io_requests.CallMonitor():
                return json.dumps(await monitor.call(chore.call))
            case _:
                assert_never(chore)
        return None


def _as_text(words: str) -> str:
    """A user's process may say anything, and this must go on the wire."""
    return words[:1000].encode(errors="replace").decode()
