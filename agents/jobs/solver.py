"""Has placement solved in a process of its own, so that the root goes on answering meanwhile."""

import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
from collections.abc import Callable

import trio

from rackbank.agents.jobs.children import ChildConnection, stream_of
from rackbank.agents.jobs.errors import IoRequestError
from rackbank.agents.network.connections import CONNECTION_ERRORS
from rackbank.scheduling.events import PlacementSolved, SolvePlacement
from rackbank.scheduling.placement.problem import PlacementSolution
from rackbank.scheduling.placement.solvers import NO_SOLVER

IDLE_S = 600.0
"""After this long it is let go, with the memory that its libraries take."""
_SOLUTION_BYTES_MAX = 256 << 20


class SolverDriver:
    def __init__(self, nursery: trio.Nursery, handle: Callable[[PlacementSolved], None]) -> None:
        self._handle = handle
        self._next: SolvePlacement | None = None
        self._has_next = trio.Event()
        self._solving = trio.CancelScope()
        nursery.start_soon(self._run)

    def begin(self, solve: SolvePlacement) -> None:
        """Nobody waits for an earlier one any more."""
        self._next = solve
        self._has_next.set()
        self._solving.cancel()

    async def _run(self) -> None:
        while True:
            await self._has_next.wait()
            why = NO_SOLVER
            if importlib.util.find_spec("ortools"):
                why = ""
                try:
                    await self._keep_a_process()
                except CONNECTION_ERRORS as error:
                    why = f"the solver's process failed: {str(error) or 'it ended'}"
            if why and self._next:
                self._answer(why)

    async def _keep_a_process(self) -> None:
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
                await self._converse(ChildConnection(stream, bytes_max=_SOLUTION_BYTES_MAX))
            finally:
                with contextlib.suppress(OSError), trio.CancelScope(shield=True):
                    process.kill()
                    await process.wait()

    async def _converse(self, solver: ChildConnection) -> None:
        solution: PlacementSolution | str
        while self._next:
            with trio.CancelScope() as self._solving:
                await solver.send("solve", self._next.problem)
                try:
                    solution = PlacementSolution(*map(list, await solver.result()))
                except IoRequestError as failure:
                    solution = failure.failure.text
            if self._solving.cancel_called:
                return
            self._answer(solution)
            with trio.move_on_after(IDLE_S):
                await self._has_next.wait()

    def _answer(self, solution: PlacementSolution | str) -> None:
        assert self._next
        solve, self._next, self._has_next = self._next, None, trio.Event()
        self._handle(PlacementSolved(solve.id, solution))
