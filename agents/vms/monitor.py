"""All that rackbank asks of a virtual machine monitor, once `inside/` has started it.

QEMU's machine protocol: lines of JSON. The process at the other end is a user's.

QEMU as a `VmMonitor`.
"""

import contextlib
import itertools
import json
import re
import socket
from collections.abc import Callable
from typing import Any, Protocol

import trio

from rackbank.agents.jobs.children import send_with_socket
from rackbank.agents.jobs.errors import IoRequestError
from rackbank.agents.network.connections import CONNECTION_ERRORS
from rackbank.common.aliases import Json

LINE_BYTES_MAX = 2 << 20
COMMAND_TIMEOUT_S = 60.0
"""A monitor shares its class's CPU, which may be next to none."""
MONITOR_ENDED = "its monitor has ended"
_CUT = bytearray(b"...")

BANDWIDTH = 1 << 40
"""Bytes a second. QEMU's own limit, of 128M, would hold a fast link back."""
DOWNTIME_MS = 100
"""The guest is stopped once the rest would take this long."""
_ASK_AGAIN_S = 0.25
_OVER = ("completed", "failed", "cancelled")
_RESERVED = re.compile(r"\s*(x-)?(migrate|qmp_capabilities)")


class VmMonitor(Protocol):
    """Each method raises `IoRequestError`."""

    has_shut_down: bool
    """Whether it ended in good order."""

    def __init__(self, stream: trio.SocketStream, on_running: Callable[[bool], None]) -> None: ...

    async def listen(self) -> None:
        """Returns when the monitor has ended. The other methods work only meanwhile."""

    async def handshake(self) -> dict[str, str]:
        """It comes first. Returns the traits that another instance would have to be given."""

    async def set_run_state(self, *, running: bool) -> None:
        """Gives up any transfer, takes the disk, and leaves the guest running or paused."""

    async def send_guest(self, channel: socket.socket, *, is_live: bool) -> None:
        """Returns once all is written. The guest is then stopped, and the disk let go."""

    async def receive_guest(self, channel: socket.socket) -> None:
        """Returns once all is loaded. The guest doesn't run, and the disk isn't taken yet."""

    async def press_power(self) -> None: ...

    async def call(self, text: str) -> object:
        """A user's own command, in the monitor's language."""

    async def quit(self) -> None: ...


class QmpClient:
    def __init__(self, stream: trio.SocketStream, on_event: Callable[[str], None]) -> None:
        self._stream, self._on_event = stream, on_event
        # QEMU may yet answer a command of the agent's last start.
        self._ids = itertools.count(int(1000 * trio.current_time()) % 2**30 << 20)
        self._waiting: dict[int, trio.MemorySendChannel[Json]] = {}
        self._turn, self._has_ended = trio.Lock(), False

    async def listen(self) -> None:
        data = bytearray()
        with contextlib.suppress(*CONNECTION_ERRORS):
            while more := await self._stream.receive_some(1 << 16):
                *lines, rest = (data + more).split(b"\n") if b"\n" in more else [data + more]
                # Of a line that is too long, only the end is kept, which has its id.
                data = rest if len(rest) <= LINE_BYTES_MAX else _CUT + rest[-100:]
                for line in lines:
                    self._hear(line)
        self._has_ended = True
        for waiter in self._waiting.values():
            waiter.close()

    async def execute(
        self, command: str, arguments: Json | None = None, given: socket.socket | None = None
    ) -> Any:
        """`given` is passed along with it."""
        sender, receiver = trio.open_memory_channel[Json](1)
        self._waiting[serial := next(self._ids)] = sender
        message = {"execute": command, "arguments": arguments or {}, "id": serial}
        try:
            with trio.fail_after(COMMAND_TIMEOUT_S):
                await self._send(json.dumps(message).encode() + b"\n", given)
                reply = await receiver.receive()
        except trio.TooSlowError:
            raise IoRequestError("its monitor doesn't answer") from None
        except (*CONNECTION_ERRORS, trio.EndOfChannel, trio.ClosedResourceError):
            raise IoRequestError(MONITOR_ENDED) from None
        finally:
            del self._waiting[serial]
        if isinstance(error := reply.get("error"), dict):
            raise IoRequestError(str(error.get("desc")))
        return reply.get("return")

    async def _send(self, line: bytes, given: socket.socket | None) -> None:
        async with self._turn:
            if self._has_ended:
                raise EOFError
            await send_with_socket(self._stream, line, given)

    def _hear(self, line: bytearray) -> None:
        with contextlib.suppress(ValueError, RecursionError, AttributeError, TypeError):
            if line.startswith(_CUT) and (found := re.search(rb'"id": (\d+)}\s*$', line[-100:])):
                message: Json = {"id": int(found[1]), "error": {"desc": "its reply is over 2M"}}
            else:
                message = json.loads(line)
            if isinstance(event := message.get("event"), str):
                self._on_event(event)
            elif waiter := self._waiting.get(message.get("id", -1)):
                with contextlib.suppress(trio.WouldBlock):
                    waiter.send_nowait(message)


class QemuMonitor:
    def __init__(self, stream: trio.SocketStream, on_running: Callable[[bool], None]) -> None:
        self._qmp, self._on_running = QmpClient(stream, self._on_event), on_running
        self._news = trio.Event()
        self._has_disk, self.has_shut_down = True, False

    async def listen(self) -> None:
        await self._qmp.listen()
        self._news.set()

    async def handshake(self) -> dict[str, str]:
        await self._qmp.execute("qmp_capabilities")
        kind = await self._qmp.execute("qom-get", {"path": "/machine", "property": "type"})
        return {"machine": str(kind).removesuffix("-machine")[:100]}

    async def set_run_state(self, *, running: bool) -> None:
        if (await self._ask("query-migrate")).get("status") not in (None, "none", *_OVER):
            await self._qmp.execute("migrate_cancel")
            await self._migration()
        # Only `cont` takes the disk back, so a guest that is to stay paused runs for a moment.
        status = (await self._ask("query-status")).get("status")
        if running or not self._has_disk or status == "postmigrate":
            await self._qmp.execute("cont")
            self._has_disk = True
        if not running:
            await self._qmp.execute("stop")

    async def send_guest(self, channel: socket.socket, *, is_live: bool) -> None:
        if not is_live:
            await self._qmp.execute("stop")
        await self._enable("events", "auto-converge")
        limits = {"max-bandwidth": BANDWIDTH, "downtime-limit": DOWNTIME_MS}
        await self._qmp.execute("migrate-set-parameters", limits)
        await self._transfer("migrate", channel)

    async def receive_guest(self, channel: socket.socket) -> None:
        await self._enable("events", "late-block-activate")
        self._has_disk = False
        await self._transfer("migrate-incoming", channel)

    async def press_power(self) -> None:
        await self._qmp.execute("system_powerdown")

    async def call(self, text: str) -> object:
        command, arguments = _parse(text)
        if _RESERVED.match(command) or _RESERVED.match(str(arguments.get("command-line", ""))):
            raise IoRequestError(
                "that would move it unseen; use `rackbank vm migrate` or `vm suspend`"
            )
        return await self._qmp.execute(command, arguments)

    async def quit(self) -> None:
        await self._qmp.execute("quit")

    async def _enable(self, *capabilities: str) -> None:
        listed = [{"capability": name, "state": True} for name in capabilities]
        await self._qmp.execute("migrate-set-capabilities", {"capabilities": listed})

    async def _transfer(self, command: str, channel: socket.socket) -> None:
        with channel:
            await self._qmp.execute("getfd", {"fdname": "guest"}, channel)
        await self._qmp.execute(command, {"uri": "fd:guest"})
        if (found := await self._migration()).get("status") != "completed":
            raise IoRequestError(str(found.get("error-desc") or "its monitor gave the transfer up"))

    async def _migration(self) -> Json:
        """Waits until it is over."""
        while True:
            self._news = news = trio.Event()
            if (found := await self._ask("query-migrate")).get("status") in _OVER:
                return found
            with trio.move_on_after(_ASK_AGAIN_S):
                await news.wait()

    async def _ask(self, command: str) -> Json:
        found = await self._qmp.execute(command)
        return found if isinstance(found, dict) else {}

    def _on_event(self, event: str) -> None:
        if event in ("STOP", "RESUME"):
            self._on_running(event == "RESUME")
        self.has_shut_down |= event == "SHUTDOWN"
        if event == "MIGRATION":
            self._news.set()


def _parse(text: str) -> tuple[str, Json]:
    """A whole QMP message; a command's name, and perhaps its arguments; or a human's command."""
    name, rest = (*text.split(maxsplit=1), "", "")[:2]
    if not (name.startswith("{") or rest.startswith("{")):
        is_human = bool(rest) or name in ("help", "info")
        return ("human-monitor-command", {"command-line": text}) if is_human else (name, {})
    with contextlib.suppress(ValueError, RecursionError):
        whole = (
            text if name[0] == "{" else f'{{"execute": {json.dumps(name)}, "arguments": {rest}}}'
        )
        message = json.loads(whole)
        command, arguments = message.get("execute"), message.get("arguments", {})
        if isinstance(command, str) and isinstance(arguments, dict):
            json.dumps(arguments, allow_nan=False)
            return command, arguments
    raise IoRequestError('write it as NAME \'{"KEY": VALUE}\', or as \'{"execute": "NAME"}\'')
