"""The agent's side of its child processes: connections, the spawner, proxies and the solver."""

import contextlib
import importlib.util
import math
import os
import secrets
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgpack
import trio

from rackbank.agents.children.protocol import READ_BYTES, agent_decoder, encode
from rackbank.agents.network.connections import CONNECTION_ERRORS
from rackbank.common.errors import OperationError
from rackbank.scheduling.events import PlacementSolved, SolvePlacement
from rackbank.scheduling.leases.messages import User
from rackbank.scheduling.placement.problem import PlacementSolution
from rackbank.scheduling.placement.solvers import NO_SOLVER

_SPAWN_TIMEOUT_S = 30.0
_SPAWNER_COMMAND = [sys.executable, "-P", "-m", "rackbank.agents.children.spawner"]
SOLVER_IDLE_S = 600.0
"""An idle solver process is stopped after this long, to free its libraries' memory."""
_SOLUTION_BYTES_MAX = 256 << 20


class ChildConnection:
    """The agent's connection to one child process, which may be a user's and so isn't trusted.

    Receiving raises `EOFError` if the child has exited or broken the protocol, and
    `trio.TooSlowError` if its next message takes longer than `timeout_s`.
    """

    def __init__(
        self, stream: trio.SocketStream, *, bytes_max: int = 1 << 20, timeout_s: float = math.inf
    ) -> None:
        self.stream, self._decoder, self._timeout_s = stream, agent_decoder(bytes_max), timeout_s

    async def send(self, *message: object, passed: socket.socket | None = None) -> None:
        """The child gets its own descriptor for the `passed` socket."""
        await send_with_socket(self.stream, encode(*message), passed)

    async def receive(self) -> Any:
        try:
            while (message := next(self._decoder, None)) is None:
                with trio.fail_after(self._timeout_s):
                    data = await self.stream.receive_some(READ_BYTES)
                if not data:
                    raise EOFError
                self._decoder.feed(data)
        except (ValueError, msgpack.UnpackException, trio.BrokenResourceError):
            raise EOFError from None
        return message

    async def result(self) -> Any:
        """The value in the child's reply. An error reply raises `OperationError`."""
        return result_in(await self.receive())


def result_in(reply: object) -> Any:
    match reply:
        case ("result", value, *_):
            return value
        case ("error", str(text), is_permanent, float(pause_s), *_) if pause_s > 0:
            raise OperationError(text, is_permanent=bool(is_permanent), retry_after_s=pause_s)
        case ("error", str(text), is_permanent, *_):
            raise OperationError(text, is_permanent=bool(is_permanent))
    raise EOFError


def stream_of(connection: socket.socket) -> trio.SocketStream:
    return trio.SocketStream(trio.socket.from_stdlib_socket(connection))


async def send_with_socket(
    stream: trio.SocketStream, data: bytes, passed: socket.socket | None
) -> None:
    """Sends the data, and with its first byte the descriptor of `passed`, if that is given."""
    sent = 0
    if passed:
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, passed.fileno().to_bytes(4, sys.byteorder)
        sent = await stream.socket.sendmsg([data], [rights])
    if data[sent:]:
        await stream.send_all(data[sent:])


class Spawner:
    """Starts the spawner process, and asks it to fork children.

    Forking the agent itself would be slow, and would hand every task a copy of the cluster key.
    Under systemd the spawner is a unit of its own, so that tasks don't inherit the agent's sandbox.
    """

    def __init__(self, label: str, *, by_systemd: bool) -> None:
        self._label, self._by_systemd = label, by_systemd
        self._lock = trio.Lock()
        self._connection: ChildConnection | None = None
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> ChildConnection:
        command = _SPAWNER_COMMAND
        if self._by_systemd:
            unit = f"--unit={self._label}-spawner-{secrets.token_hex(4)}"
            flags = ["--quiet", "--pipe", "--collect", unit, "--property=KillMode=process"]
            flags += ["--description=Starts rackbank's tasks", "--property=TasksMax=infinity"]
            command = ["systemd-run", *flags, *command]
        ours, theirs = socket.socketpair()
        with theirs:
            stdin, stdout = theirs.fileno(), subprocess.DEVNULL
            self._process = subprocess.Popen(
                command, stdin=stdin, stdout=stdout, cwd="/", start_new_session=True
            )
        self._connection = ChildConnection(stream_of(ours))
        return self._connection

    async def spawn(self, user: User, spec: dict[str, object], child_socket: socket.socket) -> int:
        """Forks a child that runs as `user`, and returns its pid. Raises `OSError`."""
        spec = {"uid": user.uid, "gid": user.gid, "gids": user.gids, **spec}
        async with self._lock:
            if self._process and self._process.poll() is not None:
                self.close()  # A spawner keeps no state, so a new one will do.
            reason = "the spawner ended; see the agent's log"
            # Shielded, or the next caller would get this reply.
            with trio.move_on_after(_SPAWN_TIMEOUT_S, shield=True):
                try:
                    connection = self._connection or self.start()
                    await connection.send("spawn", spec, passed=child_socket)
                    return int(await connection.result())
                except (OperationError, *CONNECTION_ERRORS) as error:
                    reason = str(error) or reason
            self.close()  # The fork may have happened, so the request must not be retried.
            raise OSError(reason)

    def close(self) -> None:
        """Closes the spawner's input, which makes it exit. Its children keep running."""
        if self._connection:
            self._connection.stream.socket.close()
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1.0)
        self._connection = self._process = None


class ProxyPool:
    """Starts proxies, each of which does one operation as a user, up to a limit for each user."""

    def __init__(self, spawner: Spawner, per_user_max: int) -> None:
        self._spawner = spawner
        self._slots = defaultdict[int, trio.Semaphore](lambda: trio.Semaphore(per_user_max))

    @contextlib.asynccontextmanager
    async def start(
        self, user: User, spec: dict[str, object], timeout_s: float = math.inf
    ) -> AsyncIterator[ChildConnection]:
        """`timeout_s` bounds each wait for the proxy. Raises `OSError` if none can be started."""
        async with self._slots[user.uid]:
            ours, theirs = socket.socketpair()
            async with stream_of(ours) as stream:
                with theirs:
                    await self._spawner.spawn(user, spec, theirs)
                yield ChildConnection(stream, timeout_s=timeout_s)


class SolverDriver:
    """Performs each `SolvePlacement` in a child process, so the root keeps answering meanwhile."""

    def __init__(self, nursery: trio.Nursery, handle: Callable[[PlacementSolved], None]) -> None:
        self._handle = handle
        self._pending: SolvePlacement | None = None
        self._has_pending = trio.Event()
        self._solving = trio.CancelScope()
        nursery.start_soon(self._run)

    def begin(self, solve: SolvePlacement) -> None:
        """Starts solving. Any earlier problem is abandoned: the scheduler no longer awaits it."""
        self._pending = solve
        self._has_pending.set()
        self._solving.cancel()

    async def _run(self) -> None:
        while True:
            await self._has_pending.wait()
            reason = NO_SOLVER
            if importlib.util.find_spec("ortools"):
                reason = ""
                try:
                    await self._run_process()
                except CONNECTION_ERRORS as error:
                    reason = f"the solver's process failed: {str(error) or 'it ended'}"
            if reason and self._pending:
                self._complete(reason)

    async def _run_process(self) -> None:
        ours, theirs = socket.socketpair()
        async with stream_of(ours) as stream:
            with theirs:
                process = await trio.lowlevel.open_process(
                    [sys.executable, "-P", "-m", "rackbank.agents.children.solver"],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                    start_new_session=True,
                )
            try:
                await self._solve_pending(ChildConnection(stream, bytes_max=_SOLUTION_BYTES_MAX))
            finally:
                with contextlib.suppress(OSError), trio.CancelScope(shield=True):
                    process.kill()
                    await process.wait()

    async def _solve_pending(self, solver: ChildConnection) -> None:
        solution: PlacementSolution | str
        while self._pending:
            with trio.CancelScope() as self._solving:
                await solver.send("solve", self._pending.problem)
                try:
                    solution = PlacementSolution(*map(list, await solver.result()))
                except OperationError as error:
                    solution = str(error)
            if self._solving.cancel_called:
                return
            self._complete(solution)
            with trio.move_on_after(SOLVER_IDLE_S):
                await self._has_pending.wait()

    def _complete(self, solution: PlacementSolution | str) -> None:
        assert self._pending
        solve, self._pending, self._has_pending = self._pending, None, trio.Event()
        self._handle(PlacementSolved(solve.id, solution))
