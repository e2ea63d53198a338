"""QEMU's machine protocol: lines of JSON. The process at the other end is a user's."""

import contextlib
import itertools
import json
import re
import socket
from collections.abc import Callable
from typing import Any

import trio

from rackbank.agents.jobs.spawning import send_with_socket
from rackbank.agents.jobs.staging import Failed
from rackbank.agents.network.serving import BROKEN
from rackbank.common.aliases import Json

LINE_BYTES_MAX = 2 << 20
PATIENCE_S = 60.0
"""A monitor shares its class's CPU, which may be next to none."""
ENDED = "its monitor has ended"
_CUT = bytearray(b"...")


class Qmp:
    def __init__(self, stream: trio.SocketStream, on_event: Callable[[str], None]) -> None:
        self._stream, self._on_event = stream, on_event
        # QEMU may yet answer a command of the agent's last start.
        self._ids = itertools.count(int(1000 * trio.current_time()) % 2**30 << 20)
        self._waiting: dict[int, trio.MemorySendChannel[Json]] = {}
        self._turn, self._has_ended = trio.Lock(), False

    async def listen(self) -> None:
        data = bytearray()
        with contextlib.suppress(*BROKEN):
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
            with trio.fail_after(PATIENCE_S):
                await self._send(json.dumps(message).encode() + b"\n", given)
                reply = await receiver.receive()
        except trio.TooSlowError:
            raise Failed("its monitor doesn't answer") from None
        except (*BROKEN, trio.EndOfChannel, trio.ClosedResourceError):
            raise Failed(ENDED) from None
        finally:
            del self._waiting[serial]
        if isinstance(error := reply.get("error"), dict):
            raise Failed(str(error.get("desc")))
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
