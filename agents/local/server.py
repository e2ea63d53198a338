"""The agent's end of the Unix socket."""

import contextlib
import json
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import trio

from rackbank.agents.folders import short_path, socket_name
from rackbank.agents.local import VERSION
from rackbank.agents.local.callers import Caller, caller_of
from rackbank.agents.network.serving import LARGE_BYTES, LARGE_FRAMES_MAX, serve
from rackbank.topology.text.inputs import BadInput, Failure, RackbankError

CONNECTIONS_MAX = 256
CONNECTIONS_PER_USER_MAX = 64
"""So that no one user can lock the operator out. More are closed, and the client tries again."""
REQUEST_BYTES_MAX = 8 * 1024 * 1024
REQUEST_S = 5.0
REPLY_S = 120.0

Handler = Callable[[Caller, dict[str, Any]], Awaitable[dict[str, object]]]


class LocalServer:
    def __init__(self, folders: list[Path], member: str) -> None:
        """Listens in the first of the folders that can be written."""
        self._listener = socket.socket(socket.AF_UNIX)
        self._open: Counter[int] = Counter()
        self._large_requests = trio.CapacityLimiter(LARGE_FRAMES_MAX)
        for folder in folders:
            self._path = folder / socket_name(member)
            try:
                self._bind(member)
            except OSError as error:
                reason = error.strerror or str(error)
            else:
                return
        raise Failure(f"{self._path}: {reason}; run the agent as root, or set XDG_RUNTIME_DIR")

    def _bind(self, member: str) -> None:
        for folder in (self._path.parent.parent, self._path.parent):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                folder.chmod(0o755)
        with short_path(self._path) as address, socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            if probe.connect_ex(address) == 0:
                raise Failure(f'a member called "{member}" already runs here; use another --name')
            self._path.unlink(missing_ok=True)
            self._listener.bind(address)
        self._path.chmod(0o666)  # Anyone may connect; what they may do goes by who they are.
        self._listener.listen(1024)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
            self._path.parent.rmdir()
            self._path.parent.parent.rmdir()

    async def serve(self, greeting: Callable[[], dict[str, object]], handler: Handler) -> None:
        async def attend(stream: trio.SocketStream) -> None:
            caller = caller_of(stream)
            if self._open[caller.uid] >= CONNECTIONS_PER_USER_MAX:
                return
            self._open[caller.uid] += 1
            try:
                with trio.move_on_after(REPLY_S):
                    await _send(stream, {"version": VERSION, **greeting()})
                    await _send(stream, await self._reply(stream, caller, handler))
            finally:
                self._open -= Counter([caller.uid])

        await serve(self._listener, attend, CONNECTIONS_MAX)

    async def _reply(
        self, stream: trio.SocketStream, caller: Caller, handler: Handler
    ) -> dict[str, object]:
        try:
            return {"data": await handler(caller, await self._receive(stream))}
        except RackbankError as error:
            return {"error": str(error), "bad_input": isinstance(error, BadInput)}

    async def _receive(self, stream: trio.SocketStream) -> dict[str, Any]:
        line = bytearray()
        with trio.move_on_after(REQUEST_S):
            await _extend(line, stream, LARGE_BYTES)
        if len(line) > LARGE_BYTES:
            async with self._large_requests:
                with trio.move_on_after(REQUEST_S):
                    await _extend(line, stream, REQUEST_BYTES_MAX)
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(request := json.loads(line), dict):
                return request
        raise BadInput("the request is not one line of JSON within the limits")


async def _extend(line: bytearray, stream: trio.SocketStream, bytes_max: int) -> None:
    while not line.endswith(b"\n") and len(line) <= bytes_max:
        if not (chunk := await stream.receive_some(1 << 16)):
            raise EOFError
        line += chunk


async def _send(stream: trio.SocketStream, message: dict[str, object]) -> None:
    await stream.send_all(json.dumps(message).encode() + b"\n")
