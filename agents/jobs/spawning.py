"""The agent's end of the spawner, a small process that forks runners and proxies.

Forking the agent itself would be slow, and would hand every task a copy of the cluster key. Under
systemd the spawner is a unit of its own, so that tasks inherit nothing of the agent's sandbox.
"""

import contextlib
import json
import secrets
import socket
import subprocess
import sys

import trio

from rackbank.scheduling.wire.leases import User

_PATIENCE_S = 30.0
_COMMAND = [sys.executable, "-P", "-m", "rackbank.agents.jobs.runner"]


class Spawner:
    def __init__(self, label: str, *, by_systemd: bool) -> None:
        self._label, self._by_systemd = label, by_systemd
        self._turn = trio.Lock()
        self._socket: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> socket.socket:
        command = _COMMAND
        if self._by_systemd:
            unit = f"--unit={self._label}-spawner-{secrets.token_hex(4)}"
            flags = ["--quiet", "--pipe", "--collect", unit, "--property=KillMode=process"]
            flags += ["--description=Starts rackbank's tasks", "--property=TasksMax=infinity"]
            command = ["systemd-run", *flags, *command]
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
        ours.setblocking(False)
        self._socket = ours
        return ours

    async def spawn(self, user: User, terms: dict[str, object], given: socket.socket) -> int:
        """The pid of a child that runs as that user, and has the socket. Raises `OSError`."""
        terms = {"uid": user.uid, "gid": user.gid, "gids": user.gids, **terms}
        async with self._turn:
            if self._process and self._process.poll() is not None:
                self.close()  # It keeps no state, so another will do.
            try:
                with trio.CancelScope(shield=True):  # Or the next caller would get this reply.
                    pid = await self._ask(terms, given)
            except OSError:  # It may have forked, so this socket must never be offered again.
                self.close()
                raise
        return pid

    def close(self) -> None:
        """It ends with its input. Runners go on."""
        if self._socket:
            self._socket.close()
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1.0)
        self._socket = self._process = None

    async def _ask(self, terms: dict[str, object], given: socket.socket) -> int:
        channel = self._socket or self.start()
        socket.send_fds(channel, [json.dumps(terms).encode() + b"\n"], [given.fileno()])
        with trio.move_on_after(_PATIENCE_S):
            await trio.lowlevel.wait_readable(channel)
        if not (reply := channel.recv(1000)).isdigit():
            raise OSError(
                reply.decode(errors="replace") or "the spawner ended; see the agent's log"
            )
        return int(reply)
