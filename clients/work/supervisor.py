"""Keeps named commands running, each in a lease of its own. One that ends is started again."""

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from rackbank.clients.work.jobs import Output
from rackbank.clients.work.leases import Lease, Task
from rackbank.clients.work.masters import Request
from rackbank.topology.text.inputs import BadInput, Failure

LOG_BYTES_MAX = 64 << 10
SHORT_RUN_S = 20.0
"""A command that exits sooner than this is restarted after a backoff, which doubles each time."""
BACKOFF_S_MIN, BACKOFF_S_MAX = 0.5, 60.0

_log = logging.getLogger("rackbank")


@dataclass(eq=False)
class _Worker:
    """A command that the supervisor keeps running, with its lease, its backoff and its log."""

    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    lease: Lease | None = None
    is_backing_off: bool = False
    backoff_s: float = 0.0
    problem: str = ""
    log: bytearray = field(default_factory=bytearray)


class Supervisor:
    """Keeps named commands running, each in a lease of its own, and restarts any that ends.

    `on_lost` is called with the name of a command whose lease was lost.
    """

    def __init__(self, request: Request, on_lost: Callable[[str], None]) -> None:
        self._request, self._lock, self._on_lost = request, request._session.lock, on_lost
        self._directory = Path.cwd()
        self._workers: dict[str, _Worker] = {}
        threading.Thread(target=self._keep_placing, name="rackbank supervisor", daemon=True).start()

    @property
    def reason(self) -> str:
        """Why some command isn't running, if that is known."""
        with self._lock:
            problems = (
                worker.problem for worker in self._workers.values() if worker.is_backing_off
            )
            return next(problems, self._request._session.ended or self._request.reason)

    def logs(self) -> dict[str, str]:
        with self._lock:
            return {
                name: worker.log.decode(errors="replace") for name, worker in self._workers.items()
            }

    def add(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        with self._lock:
            self._workers[name] = _Worker(name, command, environment)
            self._rescale()

    def remove(self, name: str) -> None:
        with self._lock:
            if (worker := self._workers.pop(name, None)) and worker.lease:
                worker.lease.release()
            self._rescale()

    def close(self) -> None:
        with self._lock:
            self._workers.clear()
            self._request.close()

    def _rescale(self) -> None:
        self._request.scale(sum(not worker.is_backing_off for worker in self._workers.values()))

    def _keep_placing(self) -> None:
        with contextlib.suppress(Failure), self._lock:  # `take` raises when the request closes.
            while True:
                self._place(self._request.take())

    def _place(self, lease: Lease) -> None:
        idle = (
            worker
            for worker in self._workers.values()
            if not (worker.is_backing_off or worker.lease)
        )
        if (worker := next(idle, None)) is None:
            lease.release(replace=True)
            return
        try:
            task = lease.run(
                worker.command,
                environment=worker.environment,
                directory=self._directory,
                on_output=partial(_keep_output, worker),
                unchecked=True,
            )
        except BadInput as error:
            self._back_off(worker, f"worker {worker.name} couldn't start: {error}")
            lease.release(replace=True)
        else:
            worker.lease = lease
            task.add_done_callback(lambda _: self._on_end(worker, task))

    def _on_end(self, worker: _Worker, task: Task) -> None:
        result, worker.lease = task.result(), None
        if self._workers.get(worker.name) is not worker or self._request._session.ended:
            return
        if result.outcome == "lost":
            self._on_lost(worker.name)
        if result.outcome in ("lost", "preempted") or result.seconds >= SHORT_RUN_S:
            worker.backoff_s = 0.0
        else:
            last_line = worker.log.decode(errors="replace").strip().rpartition("\n")[2]
            detail = (
                f": {last_line}" if last_line and result.outcome == "exited" and result.code else ""
            )
            self._back_off(worker, f"worker {worker.name} on {result.node} {result.text}{detail}")
        task.lease.release(replace=True)

    def _back_off(self, worker: _Worker, problem: str) -> None:
        def wake() -> None:
            with self._lock:
                worker.is_backing_off = False
                self._rescale()

        if worker.backoff_s:
            _log.warning("%s; it will be started again", problem)
        worker.backoff_s = min(max(BACKOFF_S_MIN, 2 * worker.backoff_s), BACKOFF_S_MAX)
        worker.is_backing_off, worker.problem = True, problem
        self._rescale()
        timer = threading.Timer(worker.backoff_s, wake)
        timer.daemon = True
        timer.start()


def _keep_output(worker: _Worker, output: Output) -> None:
    worker.log += output.data
    del worker.log[:-LOG_BYTES_MAX]
