"""QEMU as a `Monitor`."""

import contextlib
import json
import re
import socket
from collections.abc import Callable

import trio

from rackbank.agents.jobs.staging import Failed
from rackbank.agents.vms.qmp import Qmp
from rackbank.common.aliases import Json

BANDWIDTH = 1 << 40
"""Bytes a second. QEMU's own limit, of 128M, would hold a fast link back."""
DOWNTIME_MS = 100
"""The guest is stopped once the rest would take this long."""
_ASK_AGAIN_S = 0.25
_OVER = ("completed", "failed", "cancelled")
_RESERVED = re.compile(r"\s*(x-)?(migrate|qmp_capabilities)")


class Qemu:
    def __init__(self, stream: trio.SocketStream, on_running: Callable[[bool], None]) -> None:
        self._qmp, self._on_running = Qmp(stream, self._on_event), on_running
        self._news = trio.Event()
        self._has_disk, self.has_shut_down = True, False

    async def listen(self) -> None:
        await self._qmp.listen()
        self._news.set()

    async def greet(self) -> dict[str, str]:
        await self._qmp.execute("qmp_capabilities")
        kind = await self._qmp.execute("qom-get", {"path": "/machine", "property": "type"})
        return {"machine": str(kind).removesuffix("-machine")[:100]}

    async def settle(self, *, running: bool) -> None:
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
            raise Failed("that would move it unseen; use `rackbank vm migrate` or `vm suspend`")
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
            raise Failed(str(found.get("error-desc") or "its monitor gave the transfer up"))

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
    raise Failed('write it as NAME \'{"KEY": VALUE}\', or as \'{"execute": "NAME"}\'')
