"""Performs the scheduler's I/O requests for VMs, with QEMU and with proxies for the VMs' files.

A `MonitorProcess` follows one QEMU process, from its launch or the agent's restart until it exits.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, assert_never

import trio
from pydantic import TypeAdapter

from rackbank.agents.children.tasks import count_oom_kills
from rackbank.agents.jobs.children import ChildConnection
from rackbank.agents.jobs.leases import LeaseCgroups, LeaseProcess, LeaseProcesses
from rackbank.agents.jobs.peers import PeerTransfers
from rackbank.agents.network.connections import CONNECTION_ERRORS
from rackbank.agents.vms import transfers
from rackbank.agents.vms.monitor import MONITOR_ENDED, QemuMonitor, missing_features
from rackbank.agents.vms.transfers import VmProxies, child_spec, result_of
from rackbank.common.errors import OperationError
from rackbank.scheduling import events
from rackbank.scheduling.staging.io_requests import IoFailure
from rackbank.scheduling.vms import io_requests as io
from rackbank.scheduling.vms.messages import ConsoleChunk

LAUNCH_TIMEOUT_S = 120.0
QUIT_TIMEOUT_S = 2.0
_LOG_FLUSH_S = 0.03
"""After QEMU exits, its launcher gets this long to write the end of the console log."""
_STDERR_BYTES_MAX = 1 << 20
_LOCKED = 'Failed to get "write" lock'
_ECHOED_OPTION = re.compile(r"qemu-system-x86_64: (-blockdev {.*?}}: |-device \S+: )?")
_HUB_WARNING = "qemu-system-x86_64: warning: hub 0 with no nics"
"""QEMU says this at every start, since the guest's card is behind the firewall."""
_INHERITED_VARIABLES = ("PYTHONPATH", "XDG_RUNTIME_DIR")
_parse_launched = TypeAdapter(io.InstanceLaunched).validate_python


@dataclass(eq=False)
class MonitorProcess:
    """Starts or finds a VM's QEMU, keeps the connection to it, and reports why it ended."""

    _process: LeaseProcess
    _processes: LeaseProcesses
    _handle: Callable[[events.SchedulerEvent], None]

    def __post_init__(self) -> None:
        self._lease = self._process.create.lease.id
        self._monitor: QemuMonitor | None = None
        self._launcher: ChildConnection | None = None
        self._launched, self._error = io.InstanceLaunched(0, {}, ()), OperationError(MONITOR_ENDED)
        self._is_ready, self.has_ended = trio.Event(), trio.Event()
        self._scope = trio.CancelScope()

    async def run(self, spec: dict[str, object] | None) -> None:
        """Returns after QEMU has exited. Without a launcher's spec, QEMU is already running."""
        with self._scope:
            try:
                if spec:
                    self._scope.relative_deadline = LAUNCH_TIMEOUT_S
                    await self._launch(spec)
                await self._listen()
            except OperationError as error:
                self._error = error
            except CONNECTION_ERRORS as error:
                self._error = OperationError(f"it couldn't be started: {error}")
        reason = self._why_ended()
        if self._launcher:
            async with self._launcher.stream:
                if str(self._error) == MONITOR_ENDED and not self._scope.cancel_called:
                    self._error = _error_in(await _stderr_of(self._launcher), reason)
        await self._processes.clean_up(self._process)
        self._monitor = None
        self._handle(events.RunnerEnded(self._lease, "lost", reason))
        self._is_ready.set()
        self.has_ended.set()

    async def launched(self) -> io.InstanceLaunched:
        """Waits until QEMU answers, and returns its pid, traits and ports."""
        await self.monitor()
        return self._launched

    async def monitor(self) -> QemuMonitor:
        """Waits until QEMU answers. Raises `OperationError` if it has ended."""
        with trio.move_on_after(2 * LAUNCH_TIMEOUT_S):
            await self._is_ready.wait()
        if not (self._monitor and self._is_ready.is_set()):
            raise self._error
        return self._monitor

    async def explain(self, error: OperationError) -> OperationError:
        """If the error says only that QEMU has ended, returns one with QEMU's own message."""
        if str(error) != MONITOR_ENDED:
            return error
        with trio.move_on_after(QUIT_TIMEOUT_S):
            await self.has_ended.wait()
        return self._error

    async def kill(self) -> None:
        """Asks QEMU to quit before killing it, so that it leaves its disk consistent."""
        if self._monitor and self._is_ready.is_set():
            with trio.move_on_after(QUIT_TIMEOUT_S):
                with contextlib.suppress(OperationError):
                    await self._monitor.quit()
                await self.has_ended.wait()
        self._scope.cancel()
        await self.has_ended.wait()

    async def _launch(self, spec: dict[str, object]) -> None:
        variables = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        own = {"path": os.environ.get("PATH", os.defpath), "variables": variables}
        await self._processes.start(self._process, spec | own)
        self._launcher = ChildConnection(await self._processes.connect(self._process))
        await self._launcher.send("continue")
        try:
            self._launched = _parse_launched(await result_of(self._launcher))
        except ValueError:
            raise OperationError("its launcher sent an invalid reply") from None

    async def _listen(self) -> None:
        async def handshake() -> None:
            with contextlib.suppress(OperationError):
                traits, wanted = await monitor.handshake(), self._launched.traits
                # Processors of one name differ by microcode, firmware settings, kernel and QEMU.
                if missing := missing_features(wanted.get("features", ""), traits["features"]):
                    reason = f"that node lacks CPU features that its guest has (CPUID {missing})"
                    self._error = OperationError(reason)
                    self._scope.cancel()
                    return
                self._launched.traits.update(traits)
                self._scope.relative_deadline = float("inf")
                self._is_ready.set()

        try:
            stream = await self._processes.connect(self._process)
        except OSError:
            return
        async with stream, trio.open_nursery() as nursery:
            monitor = self._monitor = QemuMonitor(stream, self._on_running)
            nursery.start_soon(handshake)
            await monitor.listen()
        await trio.sleep(_LOG_FLUSH_S)

    def _on_running(self, is_running: bool) -> None:
        self._handle(events.GuestStateChanged(self._lease, is_running))

    def _why_ended(self) -> str:
        cgroups = self._process.cgroups
        if cgroups and count_oom_kills(cgroups.oom_file):
            return "its monitor ran out of memory"
        if self._monitor is None and self._launcher is None:
            return "it ended while its node's agent was down"
        was_clean = self._monitor and self._monitor.has_shut_down
        return "" if was_clean else "its monitor died; see its monitor.log"


async def _stderr_of(launcher: ChildConnection) -> str:
    """What QEMU wrote to its standard error, as far as the launcher passes it on in a second."""
    stderr = b""
    with trio.move_on_after(1.0), contextlib.suppress(EOFError):
        while len(stderr) < _STDERR_BYTES_MAX:
            match await launcher.receive():
                case ("stderr", bytes(data)):
                    stderr += data
    return " ".join(stderr.decode(errors="replace").split())


def _error_in(stderr: str, reason: str) -> OperationError:
    if _LOCKED in stderr:
        return OperationError("its disk is in use, so it is still running", is_permanent=True)
    stderr = stderr.replace(_HUB_WARNING, "").strip()
    return OperationError(_ECHOED_OPTION.sub("", stderr)[-1000:] or reason or MONITOR_ENDED)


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
        if isinstance(request, io.LaunchInstance):
            lease = request.create.lease.id
            spec = child_spec(request.vm, "vm_launcher", mode=request.mode, marker=request.marker)
            self._open(LeaseProcess(request.create), spec | {"host": self._host._asdict()})
        if isinstance(request, io.SendGuest):
            self._peers.expect(request.token)
        self._nursery.start_soon(self._complete, effect, self._instances.get(lease))

    def _open(self, process: LeaseProcess, spec: dict[str, object] | None) -> None:
        async def supervise() -> None:
            await instance.run(spec)
            del self._instances[lease]

        lease = process.create.lease.id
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
        if isinstance(effect.request, io.SendGuest):
            self._peers.forget(effect.request.token)
        self._handle(events.IoCompleted(effect.id, True if result is None else result))

    async def _perform(self, request: io.VmIo, instance: MonitorProcess | None) -> object:
        if isinstance(request, io.VmFileIo):
            return await self._perform_on_files(request)
        if isinstance(request, io.KillInstance):
            if instance:
                await instance.kill()
            return None
        if instance is None:
            raise OperationError(MONITOR_ENDED)
        if isinstance(request, io.LaunchInstance):
            return await instance.launched()
        return await self._perform_on_monitor(request, await instance.monitor())

    async def _perform_on_files(self, request: io.VmFileIo) -> object:
        perform = partial(self._proxies.perform, request.vm)
        match request:
            case io.WriteMarker():
                await perform("write_marker", name=request.name)
            case io.RemoveVmFiles():
                await perform("remove", only_image=request.only_image)
            case io.ReadConsoleFile():
                match await perform("read_console", cursor=request.cursor):
                    case (bytes(data), str(cursor), bool(has_more)):
                        return ConsoleChunk(data, _sanitized(cursor), has_more)
                raise OperationError("its proxy sent an invalid reply")
            case _:
                assert_never(request)
        return None

    async def _perform_on_monitor(self, request: io.InstanceIo, monitor: QemuMonitor) -> object:
        match request:
            case io.SetRunState():
                await monitor.set_run_state(running=request.running)
            case io.SendGuest():
                await transfers.send_guest(monitor, self._peers, request.token)
            case io.FetchGuest(token=token, address=address):
                await transfers.fetch_guest(monitor, self._peers, token, address)
            case io.SaveMemory():
                await transfers.save_memory(monitor, self._proxies, request.vm)
            case io.RestoreMemory():
                await transfers.restore_memory(monitor, self._proxies, request.vm)
            case io.PressPowerButton():
                await monitor.press_power()
            case io.CallMonitor():
                return json.dumps(await monitor.call(request.call))
            case _:
                assert_never(request)
        return None


def _sanitized(text: str) -> str:
    """Makes text from a user's process, which may be anything, safe to put on the wire."""
    return text[:1000].encode(errors="replace").decode()
