"""Solves placement problems in a child process, so that the root keeps answering meanwhile."""

import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
from collections.abc import Callable

import trio

from rackbank.agents.jobs.children import ChildConnection, stream_of
from rackbank.agents.network.connections import CONNECTION_ERRORS
from rackbank.common.errors import OperationError
from rackbank.scheduling.events import PlacementSolved, SolvePlacement
from rackbank.scheduling.placement.problem import PlacementSolution
from rackbank.scheduling.placement.solvers import NO_SOLVER

IDLE_S = 600.0
"""An idle solver process is stopped after this long, to free its libraries' memory."""
_SOLUTION_BYTES_MAX = 256 << 20


class SolverDriver:
    """Performs `SolvePlacement` effects, one at a time, and starts the process when needed."""

    def __init__(self, nursery: trio.Nursery, handle: Callable[[PlacementSolved], None]) -> None:
        self._handle = handle
        self._pending: SolvePlacement | None = None
        self._has_pending = trio.Event()
        self._solving = trio.CancelScope()
        nursery.start_soon(self._run)

    def begin(self, solve: SolvePlacement) -> None:
        """Abandons any earlier problem, which the scheduler no longer waits for."""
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
            with trio.move_on_after(IDLE_S):
                await self._has_pending.wait()

    def _complete(self, solution: PlacementSolution | str) -> None:
        assert self._pending
        solve, self._pending, self._has_pending = self._pending, None, trio.Event()
        self._handle(PlacementSolved(solve.id, solution))
