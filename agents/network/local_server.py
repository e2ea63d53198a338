"""The server for the Unix socket through which local commands reach their agent.

Each side writes lines of JSON. The agent greets at once, so that a caller can tell a stalled
agent from a slow query. One request and one reply follow.

    {"version": 1, "name": "n1", "node": true, "in_tree": true}
    {"request": "GetStatus"}
    {"data": {...}}  or  {"error": "...", "bad_input": false}

The key "request" holds the tag of a request class, and the other keys are its fields. Requests
about jobs, leases and VMs contain bytes, which JSON can't carry. Such a request and its reply are
msgpack in base 64, inside `{"request": "Jobs", "body": "..."}` and `{"data": {"body": "..."}}`.
"""

import contextlib
import json
import os
import socket
import struct
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path

import trio

from rackbank.agents.computing import encode_in_steps
from rackbank.agents.directory import directory
from rackbank.agents.folders import short_path, socket_name
from rackbank.agents.network.connections import LARGE_BYTES, LARGE_FRAMES_MAX, serve_connections
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, RackbankError
from rackbank.policy.owners import Account, Owner

PROTOCOL_VERSION = 1

CONNECTIONS_MAX = 256
CONNECTIONS_PER_USER_MAX = 64
"""So that no one user can lock the operator out. More are closed, and the client tries again."""
REQUEST_BYTES_MAX = 8 * 1024 * 1024
REQUEST_TIMEOUT_S = 5.0
REPLY_TIMEOUT_S = 120.0


@dataclass(frozen=True, slots=True)
class Caller:
    """The process at the other end of the Unix socket, as the kernel identifies it."""

    pid: int
    """0 if the caller is in a pid namespace that this agent can't see into."""
    uid: int
    gid: int

    @property
    def is_root_or_agents_user(self) -> bool:
        return self.uid in (0, os.geteuid())

    def still_owns_pid(self) -> bool:
        """A socket can outlive the process that opened it, whose pid may then be another user's."""
        try:
            status = Path(f"/proc/{self.pid}/status").read_bytes()
        except OSError:
            return sys.platform != "linux"
        # A process's name comes first and may hold anything, but no newline.
        uids = status.partition(b"\nUid:")[2].split()[:2]
        return not self.uid or str(self.uid).encode() in uids

    async def owner(self) -> Owner:
        """The caller's user and groups. Raises `Failure` if the directory has yet to name them."""
        owner = await directory.current(self.uid)
        if owner is None and self.uid:
            raise Failure(
                f"this machine's user directory hasn't said who uid {self.uid} is; try again, or "
                f"see why `id {self.uid}` hangs"
            )
        owner = owner or Owner(Account(0, "root"), is_system=True)
        groups = owner.groups
        if not directory.is_confirmed(self.uid):  # Remembered groups must give no new rights.
            held = self._group_ids()
            groups = tuple(each for each in groups if each.id in held)
        if self.gid not in dict(groups):
            groups += (Account(self.gid),)
        return replace(owner, groups=groups)

    def _group_ids(self) -> set[int]:
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{self.pid}/status").read_bytes()
            listed = status.partition(b"\nGroups:")[2].partition(b"\n")[0].split()
            return {self.gid, *map(int, listed)}
        return {self.gid}


def caller_of(stream: trio.SocketStream) -> Caller:
    if sys.platform == "darwin":
        local, peer_credentials, peer_pid = 0, 1, 2  # From <sys/un.h>.
        _, uid, _, gid = struct.unpack_from("IIhI", stream.getsockopt(local, peer_credentials, 76))
        return Caller(stream.getsockopt(local, peer_pid), uid, gid)
    credentials = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return Caller(*struct.unpack("iII", credentials))


LocalHandler = Callable[[Caller, Json], Awaitable[Json]]


class LocalServer:
    """Listens on an agent's Unix socket, and passes each request and its caller to a handler."""

    def __init__(self, folders: list[Path], member: str) -> None:
        """Listens in the first of the folders that can be written."""
        self._listener = socket.socket(socket.AF_UNIX)
        self._connections_by_user: Counter[int] = Counter()
        self._large_requests = trio.CapacityLimiter(LARGE_FRAMES_MAX)
        for folder in folders:
            self._path = folder / socket_name(member)
            try:
                self._bind(member)
                return
            except OSError as error:
                reason = error.strerror or str(error)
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

    async def serve(self, greeting: Callable[[], Json], handle: LocalHandler) -> None:
        async def serve_one(stream: trio.SocketStream) -> None:
            caller = caller_of(stream)
            if self._connections_by_user[caller.uid] >= CONNECTIONS_PER_USER_MAX:
                return
            self._connections_by_user[caller.uid] += 1
            try:
                with trio.move_on_after(REPLY_TIMEOUT_S):
                    await _send(stream, {"version": PROTOCOL_VERSION, **greeting()})
                    await _send(stream, await self._reply(stream, caller, handle))
            finally:
                self._connections_by_user -= Counter([caller.uid])

        await serve_connections(self._listener, serve_one, CONNECTIONS_MAX)

    async def _reply(self, stream: trio.SocketStream, caller: Caller, handle: LocalHandler) -> Json:
        try:
            return {"data": await handle(caller, await self._receive(stream))}
        except RackbankError as error:
            return {"error": str(error), "bad_input": isinstance(error, BadInput)}

    async def _receive(self, stream: trio.SocketStream) -> Json:
        line = bytearray()
        with trio.move_on_after(REQUEST_TIMEOUT_S):
            await _extend(line, stream, LARGE_BYTES)
        if len(line) > LARGE_BYTES:
            async with self._large_requests:
                with trio.move_on_after(REQUEST_TIMEOUT_S):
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


async def _send(stream: trio.SocketStream, message: Json) -> None:
    await stream.send_all(await encode_in_steps(message, _encode) + b"\n")


def _encode(data: object) -> bytes:
    return json.dumps(data).encode()
