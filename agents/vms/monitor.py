"""Controls a running QEMU, the virtual machine monitor, through its machine protocol (QMP)."""

import contextlib
import itertools
import json
import re
import socket
from collections.abc import Callable
from typing import Any

import trio

from rackbank.agents.jobs.children import send_with_socket
from rackbank.agents.network.connections import CONNECTION_ERRORS
from rackbank.common.aliases import Json
from rackbank.common.errors import OperationError

LINE_BYTES_MAX = 2 << 20
COMMAND_TIMEOUT_S = 60.0
"""Long, because QEMU runs on its class's share of the CPU, which may be almost nothing."""
MONITOR_ENDED = "its monitor has ended"
_TRUNCATED = bytearray(b"...")
_TRAILING_ID = re.compile(rb'"id": (\d+)}\s*$')
BANDWIDTH = 1 << 40
"""The migration limit, in bytes per second. QEMU's default of 128M would hold a fast link back."""
DOWNTIME_MS = 100
"""A migration stops the guest once sending the remaining memory would take this long."""
_POLL_S = 0.25
_FINAL_STATUSES = ("completed", "failed", "cancelled")
_FEATURES_CHARS_MAX = 1000
_FEATURE_WORD = re.compile(r"(\S+)=([0-9a-f]+)")
_RESERVED = re.compile(r"\s*(x-)?(migrate|qmp_capabilities)")


class QmpClient:
    """Sends QMP commands and matches their replies, which are lines of JSON.

    QEMU runs as the VM's user, so the client trusts nothing that it receives.
    """

    def __init__(self, stream: trio.SocketStream, on_event: Callable[[str], None]) -> None:
        self._stream, self._on_event = stream, on_event
        # Ids differ between starts, as QEMU may still answer a command of the previous agent.
        self._ids = itertools.count(int(1000 * trio.current_time()) % 2**30 << 20)
        self._waiting: dict[int, trio.MemorySendChannel[Json]] = {}
        self._send_lock, self._has_ended = trio.Lock(), False

    async def listen(self) -> None:
        data = bytearray()
        with contextlib.suppress(*CONNECTION_ERRORS):
            while more := await self._stream.receive_some(1 << 16):
                *lines, rest = (data + more).split(b"\n") if b"\n" in more else [data + more]
                # An overlong line is cut down to its end, which has the command's id.
                data = rest if len(rest) <= LINE_BYTES_MAX else _TRUNCATED + rest[-100:]
                for line in lines:
                    self._on_line(line)
        self._has_ended = True
        for waiter in self._waiting.values():
            waiter.close()

    async def execute(
        self, command: str, arguments: Json | None = None, passed: socket.socket | None = None
    ) -> Any:
        """Returns the command's result. QEMU gets its own descriptor for `passed`."""
        sender, receiver = trio.open_memory_channel[Json](1)
        self._waiting[serial := next(self._ids)] = sender
        message = {"execute": command, "arguments": arguments or {}, "id": serial}
        try:
            line = json.dumps(message).encode() + b"\n"
            with trio.fail_after(COMMAND_TIMEOUT_S):
                async with self._send_lock:
                    if self._has_ended:
                        raise EOFError
                    await send_with_socket(self._stream, line, passed)
                reply = await receiver.receive()
        except trio.TooSlowError:
            raise OperationError("its monitor doesn't answer") from None
        except (*CONNECTION_ERRORS, trio.EndOfChannel, trio.ClosedResourceError):
            raise OperationError(MONITOR_ENDED) from None
        finally:
            del self._waiting[serial]
        if isinstance(error := reply.get("error"), dict):
            raise OperationError(str(error.get("desc")))
        return reply.get("return")

    def _on_line(self, line: bytearray) -> None:
        with contextlib.suppress(ValueError, RecursionError, AttributeError, TypeError):
            if line.startswith(_TRUNCATED) and (found := _TRAILING_ID.search(line[-100:])):
                message: Json = {"id": int(found[1]), "error": {"desc": "its reply is over 2M"}}
            else:
                message = json.loads(line)
            if isinstance(event := message.get("event"), str):
                self._on_event(event)
            elif waiter := self._waiting.get(message.get("id", -1)):
                with contextlib.suppress(trio.WouldBlock):
                    waiter.send_nowait(message)


class QemuMonitor:
    """All the operations that rackbank performs on a running VM. Each raises `OperationError`."""

    def __init__(self, stream: trio.SocketStream, on_running: Callable[[bool], None]) -> None:
        self._qmp, self._on_running = QmpClient(stream, self._on_event), on_running
        self._migration_changed = trio.Event()
        self._has_disk, self.has_shut_down = True, False

    async def listen(self) -> None:
        """Returns when QEMU has exited. The other methods work only while this one runs."""
        await self._qmp.listen()
        self._migration_changed.set()

    async def handshake(self) -> dict[str, str]:
        """The first call. Returns the traits that any later instance of the VM must have."""
        await self._qmp.execute("qmp_capabilities")
        kind = await self._qmp.execute("qom-get", {"path": "/machine", "property": "type"})
        machine = str(kind).removesuffix("-machine")[:100]
        return {"machine": machine, "features": await self._cpu_features()}

    async def set_run_state(self, *, running: bool) -> None:
        """Cancels any migration, takes the disk's lock, and leaves the guest running or paused."""
        migration = (await self._query("query-migrate")).get("status")
        if migration not in (None, "none", *_FINAL_STATUSES):
            await self._qmp.execute("migrate_cancel")
            await self._wait_for_migration()
        # Only `cont` takes the disk back, so a guest that is to stay paused runs for a moment.
        status = (await self._query("query-status")).get("status")
        if running or not self._has_disk or status == "postmigrate":
            await self._qmp.execute("cont")
            self._has_disk = True
        if not running:
            await self._qmp.execute("stop")

    async def send_guest(self, channel: socket.socket, *, is_live: bool) -> None:
        """Writes the guest's state. Afterwards the guest is stopped, and the disk released."""
        if not is_live:
            await self._qmp.execute("stop")
        await self._enable("events", "auto-converge")
        limits = {"max-bandwidth": BANDWIDTH, "downtime-limit": DOWNTIME_MS}
        await self._qmp.execute("migrate-set-parameters", limits)
        await self._transfer("migrate", channel)

    async def receive_guest(self, channel: socket.socket) -> None:
        """Loads the guest's state. The guest doesn't run, and the disk isn't locked yet."""
        await self._enable("events", "late-block-activate")
        self._has_disk = False
        await self._transfer("migrate-incoming", channel)

    async def press_power(self) -> None:
        await self._qmp.execute("system_powerdown")

    async def call(self, text: str) -> object:
        """Runs a user's own command, from `rackbank vm call`."""
        command, arguments = _parse_call(text)
        if _RESERVED.match(command) or _RESERVED.match(str(arguments.get("command-line", ""))):
            raise OperationError(
                "that would move it unseen; use `rackbank vm migrate` or `vm suspend`"
            )
        return await self._qmp.execute(command, arguments)

    async def quit(self) -> None:
        await self._qmp.execute("quit")

    async def _cpu_features(self) -> str:
        """The CPUID bits that the guest sees, as in "7.0.EBX=1bf 1.0.ECX=f7"."""
        try:
            path = (await self._qmp.execute("query-cpus-fast"))[0]["qom-path"]
            words = await self._qmp.execute("qom-get", {"path": path, "property": "feature-words"})
            return " ".join(
                f"{word['cpuid-input-eax']:x}.{word.get('cpuid-input-ecx', 0):x}"
                f".{word['cpuid-register']}={word['features']:x}"
                for word in words
                if word["features"]
            )[:_FEATURES_CHARS_MAX]
        except (LookupError, TypeError, ValueError, AttributeError):
            return ""

    async def _enable(self, *capabilities: str) -> None:
        listed = [{"capability": name, "state": True} for name in capabilities]
        await self._qmp.execute("migrate-set-capabilities", {"capabilities": listed})

    async def _transfer(self, command: str, channel: socket.socket) -> None:
        with channel:
            await self._qmp.execute("getfd", {"fdname": "guest"}, channel)
        await self._qmp.execute(command, {"uri": "fd:guest"})
        if (found := await self._wait_for_migration()).get("status") != "completed":
            raise OperationError(str(found.get("error-desc") or "its monitor gave the transfer up"))

    async def _wait_for_migration(self) -> Json:
        """Returns the migration's status once it has completed, failed or been cancelled."""
        while True:
            self._migration_changed = changed = trio.Event()
            if (found := await self._query("query-migrate")).get("status") in _FINAL_STATUSES:
                return found
            with trio.move_on_after(_POLL_S):
                await changed.wait()

    async def _query(self, command: str) -> Json:
        found = await self._qmp.execute(command)
        return found if isinstance(found, dict) else {}

    def _on_event(self, event: str) -> None:
        if event in ("STOP", "RESUME"):
            self._on_running(event == "RESUME")
        self.has_shut_down |= event == "SHUTDOWN"
        if event == "MIGRATION":
            self._migration_changed.set()


def missing_features(wanted: str, offered: str) -> str:
    """The CPUID bits of one instance's "features" trait that another's lacks, in the same form."""
    has = {word: int(bits, 16) for word, bits in _FEATURE_WORD.findall(offered)}
    lacks = {w: int(bits, 16) & ~has.get(w, 0) for w, bits in _FEATURE_WORD.findall(wanted)}
    return " ".join(f"{word}={bits:x}" for word, bits in lacks.items() if bits)


def _parse_call(text: str) -> tuple[str, Json]:
    """Accepts a QMP message, a QMP command with optional arguments, or a human monitor command."""
    name, rest = (*text.split(maxsplit=1), "", "")[:2]
    if not (name.startswith("{") or rest.startswith("{")):
        is_human = bool(rest) or name in ("help", "info")
        return ("human-monitor-command", {"command-line": text}) if is_human else (name, {})
    with contextlib.suppress(ValueError, RecursionError):
        wrapped = f'{{"execute": {json.dumps(name)}, "arguments": {rest}}}'
        message = json.loads(text if name[0] == "{" else wrapped)
        command, arguments = message.get("execute"), message.get("arguments", {})
        if isinstance(command, str) and isinstance(arguments, dict):
            json.dumps(arguments, allow_nan=False)
            return command, arguments
    raise OperationError('write it as NAME \'{"KEY": VALUE}\', or as \'{"execute": "NAME"}\'')
