"""Performs the scheduler's I/O requests for VMs, with QEMU and with proxies for the VMs' files."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, assert_never

import trio

from rackbank.agents.jobs.leases import LeaseCgroups, LeaseProcess, LeaseProcesses
from rackbank.agents.jobs.peers import PeerTransfers
from rackbank.agents.vms import transfers
from rackbank.agents.vms.instance import MonitorProcess
from rackbank.agents.vms.monitor import MONITOR_ENDED, QemuMonitor
from rackbank.agents.vms.transfers import VmProxies, child_spec
from rackbank.common.errors import OperationError
from rackbank.scheduling import events
from rackbank.scheduling.staging.io_requests import IoFailure
from rackbank.scheduling.vms import io_requests
from rackbank.scheduling.vms.messages import ConsoleChunk


class VmHost(NamedTuple):
    """What a VM's launcher is told about this member: its name, IP address and cluster folder."""

    node: str
    address: str
    cluster: str


@dataclass(eq=False)
class VmDriver:
    """Performs each `DoVmIo` effect in a Trio task, and answers it with `IoCompleted`."""

    _host: VmHost
    _processes: LeaseProcesses
    _peers: PeerTransfers
    _nursery: trio.Nursery
    _handle: Callable[[events.SchedulerEvent], None]

    def __post_init__(self) -> None:
        self._proxies = VmProxies(self._processes.spawner)
        self._instances: dict[str, MonitorProcess] = {}

    def recover(self, cgroups: LeaseCgroups) -> None:
        """Reconnects to a VM that was started before the agent restarted."""
        self._open(LeaseProcess(cgroups.grant, cgroups), None)

    def begin(self, effect: events.DoVmIo) -> None:
        """Does at once whatever a later request or a peer may rely on, and starts the rest."""
        request = effect.request
        lease = getattr(request, "lease", "")
        if isinstance(request, io_requests.LaunchInstance):
            lease = request.grant.lease.id
            spec = child_spec(request.vm, "vm_launcher", mode=request.mode, marker=request.marker)
            self._open(LeaseProcess(request.grant), spec | {"host": self._host._asdict()})
        if isinstance(request, io_requests.SendGuest):
            self._peers.expect(request.token)
        self._nursery.start_soon(self._complete, effect, self._instances.get(lease))

    def _open(self, process: LeaseProcess, spec: dict[str, object] | None) -> None:
        async def supervise() -> None:
            await instance.run(spec)
            del self._instances[lease]

        lease = process.grant.lease.id
        instance = self._instances[lease] = MonitorProcess(process, self._processes, self._handle)
        self._nursery.start_soon(supervise)

    async def _complete(self, effect: events.DoVmIo, instance: MonitorProcess | None) -> None:
        try:
            result = await self._perform(effect.request, instance)
        except OperationError as error:
            cause = await instance.explain(error) if instance else error
            result = IoFailure(_sanitized(str(cause)), cause.is_permanent)
        except OSError as error:
            result = IoFailure(error.strerror or str(error))
        if isinstance(effect.request, io_requests.SendGuest):
            self._peers.forget(effect.request.token)
        self._handle(events.IoCompleted(effect.id, True if result is None else result))

    async def _perform(self, request: io_requests.VmIo, instance: MonitorProcess | None) -> object:
        if isinstance(request, io_requests.VmFileIo):
            return await self._perform_on_files(request)
        if isinstance(request, io_requests.KillInstance):
            if instance:
                await instance.kill()
            return None
        if instance is None:
            raise OperationError(MONITOR_ENDED)
        if isinstance(request, io_requests.LaunchInstance):
            return await instance.launched()
        return await self._perform_on_monitor(request, await instance.monitor())

    async def _perform_on_files(self, request: io_requests.VmFileIo) -> object:
        perform = partial(self._proxies.perform, request.vm)
        match request:
            case io_requests.WriteMarker():
                await perform("write_marker", name=request.name)
            case io_requests.RemoveVmFiles():
                await perform("remove", only_image=request.only_image)
            case io_requests.ReadConsoleFile():
                match await perform("read_console", cursor=request.cursor):
                    case (bytes(data), str(cursor), bool(has_more)):
                        return ConsoleChunk(data, _sanitized(cursor), has_more)
                raise OperationError("its proxy sent an invalid reply")
            case _:
                assert_never(request)
        return None

    async def _perform_on_monitor(
        self, request: io_requests.InstanceIo, monitor: QemuMonitor
    ) -> object:
        match request:
            case io_requests.SetRunState():
                await monitor.set_run_state(running=request.running)
            case io_requests.SendGuest():
                await transfers.send_to_peer(monitor, self._peers, request.token)
            case io_requests.FetchGuest(token=token, address=address):
                await transfers.fetch_from_peer(monitor, self._peers, token, address)
            case io_requests.SaveMemory():
                await transfers.save_memory(monitor, self._proxies, request.vm)
            case io_requests.RestoreMemory():
                await transfers.restore_memory(monitor, self._proxies, request.vm)
            case io_requests.PressPowerButton():
                await monitor.press_power()
            case io_requests.CallMonitor():
                return json.dumps(await monitor.call(request.call))
            case _:
                assert_never(request)
        return None


def _sanitized(text: str) -> str:
    """Makes text from a user's process, which may be anything, safe to put on the wire."""
    return text[:1000].encode(errors="replace").decode()
