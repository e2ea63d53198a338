"""One monitor's process, from its launch, or from the agent's restart, to its end."""

import contextlib
import os
import re
from collections.abc import Callable

import trio
from pydantic import TypeAdapter

from rackbank.agents.children.tasks import count_oom_kills
from rackbank.agents.jobs.children import ChildConnection
from rackbank.agents.jobs.errors import IoRequestError
from rackbank.agents.jobs.leases import LeaseProcess, LeaseProcesses
from rackbank.agents.network.connections import CONNECTION_ERRORS
from rackbank.agents.vms.monitor import MONITOR_ENDED, QemuMonitor, VmMonitor
from rackbank.agents.vms.transfers import result_of
from rackbank.scheduling import events
from rackbank.scheduling.vms.io_requests import InstanceLaunched

LAUNCH_S = 120.0
QUIT_S = 2.0
_LAST_LINES_S = 0.03
"""For the launcher to write the end of the console's log."""
_STDERR_BYTES_MAX = 1 << 20
_LOCKED = 'Failed to get "write" lock'
_ECHOED_OPTION = re.compile(r"qemu-system-x86_64: (-blockdev {.*?}}: |-device \S+: )?")
_PASSED_ON = ("PYTHONPATH", "XDG_RUNTIME_DIR")
_LAUNCHED = TypeAdapter(InstanceLaunched).validate_python


class MonitorProcess:
    def __init__(
        self,
        process: LeaseProcess,
        processes: LeaseProcesses,
        handle: Callable[[events.SchedulerEvent], None],
    ) -> None:
        self._process, self._processes, self._handle = process, processes, handle
        self._lease = process.grant.lease.id
        self._monitor: VmMonitor | None = None
        self._launcher: ChildConnection | None = None
        self._launched, self._failure = InstanceLaunched(0, {}, ()), IoRequestError(MONITOR_ENDED)
        self._is_ready, self.has_ended = trio.Event(), trio.Event()
        self._scope = trio.CancelScope()

    async def run(self, terms: dict[str, object] | None) -> None:
        """Without terms, it is there already."""
        with self._scope:
            try:
                if terms:
                    self._scope.relative_deadline = LAUNCH_S
                    await self._launch(terms)
                await self._converse()
            except IoRequestError as failure:
                self._failure = failure
            except CONNECTION_ERRORS as error:
                self._failure = IoRequestError(f"it couldn't be started: {error}")
        reason = self._why_ended()
        if self._launcher:
            async with self._launcher.stream:
                if self._failure.failure.text == MONITOR_ENDED and not self._scope.cancel_called:
                    self._failure = _failure_in(await _stderr_of(self._launcher), reason)
        await self._processes.clean_up(self._process)
        self._monitor = None
        self._handle(events.RunnerEnded(self._lease, "lost", reason))
        self._is_ready.set()
        self.has_ended.set()

    async def launched(self) -> InstanceLaunched:
        await self.monitor()
        return self._launched

    async def monitor(self) -> VmMonitor:
        with trio.move_on_after(2 * LAUNCH_S):
            await self._is_ready.wait()
        if not (self._monitor and self._is_ready.is_set()):
            raise self._failure
        return self._monitor

    async def explained(self, failure: IoRequestError) -> IoRequestError:
        """By the monitor's last words, if it has ended."""
        if failure.failure.text != MONITOR_ENDED:
            return failure
        with trio.move_on_after(QUIT_S):
            await self.has_ended.wait()
        return self._failure

    async def kill(self) -> None:
        """It is asked first, so that it leaves its disk in good order."""
        if self._monitor and self._is_ready.is_set():
            with trio.move_on_after(QUIT_S):
                with contextlib.suppress(IoRequestError):
                    await self._monitor.quit()
                await self.has_ended.wait()
        self._scope.cancel()
        await self.has_ended.wait()

    async def _launch(self, terms: dict[str, object]) -> None:
        variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        own = {"path": os.environ.get("PATH", os.defpath), "variables": variables}
        await self._processes.start(self._process, terms | own)
        self._launcher = ChildConnection(await self._processes.connect(self._process))
        await self._launcher.send("continue")
        try:
            self._launched = _LAUNCHED(await result_of(self._launcher))
        except ValueError:
            raise IoRequestError("its launcher made no sense") from None

    async def _converse(self) -> None:
        async def greet() -> None:
            with contextlib.suppress(IoRequestError):
                self._launched.traits.update(await monitor.handshake())
                self._scope.relative_deadline = float("inf")
                self._is_ready.set()

        try:
            stream = await self._processes.connect(self._process)
        except OSError:
            return
        async with stream, trio.open_nursery() as nursery:
            monitor = self._monitor = QemuMonitor(stream, self._on_running)
            nursery.start_soon(greet)
            await monitor.listen()
        await trio.sleep(_LAST_LINES_S)

    def _on_running(self, is_running: bool) -> None:
        self._handle(events.GuestStateChanged(self._lease, is_running))

    def _why_ended(self) -> str:
        cgroups = self._process.cgroups
        if cgroups and count_oom_kills(cgroups.oom_file):
            return "its monitor ran out of memory"
        if self._monitor is None and self._launcher is None:
            return "it ended while its node's agent was down"
        is_orderly = self._monitor and self._monitor.has_shut_down
        return "" if is_orderly else "its monitor died; see its monitor.log"


async def _stderr_of(launcher: ChildConnection) -> str:
    """What QEMU wrote to its standard error, as far as the launcher passes it on in a second."""
    stderr = b""
    with trio.move_on_after(1.0), contextlib.suppress(EOFError):
        while len(stderr) < _STDERR_BYTES_MAX:
            match await launcher.receive():
                case ("stderr", bytes(data)):
                    stderr += data
    return " ".join(stderr.decode(errors="replace").split())


def _failure_in(last_words: str, reason: str) -> IoRequestError:
    if _LOCKED in last_words:
        return IoRequestError("its disk is in use, so it is still running", is_lasting=True)
    return IoRequestError(_ECHOED_OPTION.sub("", last_words)[-1000:] or reason or MONITOR_ENDED)
