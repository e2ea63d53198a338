"""A Dask cluster whose workers run in rackbank leases. It needs the `dask` extra.

from distributed import Client
from rackbank.clients.dask import RackbankCluster

with RackbankCluster("research", n_workers=4, memory="2G") as cluster, Client(cluster) as client:
    print(client.submit(sum, [1, 2]).result())
"""

import asyncio
import contextlib
import ipaddress
import json
import logging
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from rackbank.clients.work.arguments import Memory
from rackbank.clients.work.jobs import Output
from rackbank.clients.work.leases import Lease, Task
from rackbank.clients.work.masters import Request
from rackbank.clients.work.peer_user import peer_uid
from rackbank.common.aliases import PathLike
from rackbank.common.errors import BadInput, Failure
from rackbank.topology.address import split_address

try:
    import dask
    from distributed import Scheduler, Security, SpecCluster, Status
    from distributed.deploy.cluster import Cluster as _AnyCluster
    from distributed.deploy.spec import ProcessInterface
    from distributed.utils import format_dashboard_link
except ImportError as error:
    raise ImportError("RackbankCluster needs Dask; install rackbank's `dask` extra") from error

__all__ = ["RackbankCluster"]

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
LOG_BYTES_MAX = 64 << 10
SHORT_RUN_S = 20.0
"""A command that exits sooner than this is restarted after a backoff, which doubles each time."""
BACKOFF_S_MIN, BACKOFF_S_MAX = 0.5, 60.0
_CLOSE_HTTP = "def dask_setup(worker): worker.services.pop('dashboard').stop()"
"""A worker's preload script. Dask has no setting that turns a worker's HTTP server off."""

_log = logging.getLogger("rackbank")


class _Scheduler(Scheduler):
    """Dask's scheduler, whose HTTP server answers only this user while it is on loopback."""

    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        def serve_own_user(stream: Any, address: object) -> None:
            if peer_uid(stream.socket) == os.geteuid():
                serve(stream, address)
            else:
                stream.close()

        super().start_http_server(*arguments, **options)
        server: Any = self.http_server
        if ipaddress.ip_address(server.address).is_loopback:
            serve, server.handle_stream = server.handle_stream, serve_own_user


class _Worker(ProcessInterface):
    """Dask's handle on one worker. As in a batch system, it counts as started once requested."""

    def __init__(self, scheduler: str, name: object, cluster: "RackbankCluster", **_: Any) -> None:
        super().__init__()
        self._scheduler, self._name, self._owner = scheduler, name, cluster

    async def start(self) -> None:
        cluster = self._owner
        options = cluster._worker_options | {"name": self._name}
        spec = json.dumps({"cls": "distributed.Worker", "opts": options})
        arguments = ["-m", "distributed.cli.dask_spec", self._scheduler, "--spec", spec]
        command = [cluster._python, *arguments]
        environment = {**_ONE_THREAD, **os.environ, **cluster._environment()}
        await asyncio.to_thread(cluster._supervisor.add, str(self._name), command, environment)
        await super().start()

    async def close(self) -> None:
        await asyncio.to_thread(self._owner._supervisor.remove, str(self._name))
        await super().close()


class RackbankCluster(SpecCluster):
    """A Dask cluster with its scheduler in this process, and its workers in leases of one class.

    `cpus`, `memory`, `prefer`, `only` and `labels` are as for `Request`. A worker that is lost or
    preempted is started again. Traffic is encrypted with TLS unless `security` is False. Other
    keywords, such as `asynchronous`, go to Dask's `SpecCluster`.
    """

    def __init__(
        self,
        service_class: str,
        n_workers: int = 0,
        *,
        cpus: float | None = None,
        memory: Memory | None = None,
        threads_per_worker: int | None = None,
        prefer: str | Iterable[str] = (),
        only: str | Iterable[str] = (),
        labels: str | Iterable[str] = (),
        python: str = sys.executable,
        security: Security | bool = True,
        scheduler_options: Mapping[str, Any] | None = None,
        worker_options: Mapping[str, Any] | None = None,
        folder: PathLike | None = None,
        **options: Any,
    ) -> None:
        places: dict[str, Any] = {"prefer": prefer, "only": only, "labels": labels}
        try:
            request = _Request(service_class, 0, cpus=cpus, memory=memory, folder=folder, **places)
        except BaseException:
            self.status = Status.closed  # So that Dask finds nothing to clear up.
            raise
        size, self._python = request._session.size, python
        self._supervisor = _Supervisor(request, self._on_lost)
        self._worker_options = {
            "nthreads": threads_per_worker or math.ceil(size.millicores / 1000),
            "memory_limit": size.memory,
            "death_timeout": 60,
            **(worker_options or {}),
        }
        self._worker_options = _without_http(self._worker_options)
        if isinstance(security, bool):
            security = Security.temporary() if security else Security()
        scheduler = {
            "host": split_address(request._session.address)[0],
            "port": 0,
            "protocol": "tls://" if security.require_encryption else "tcp://",
            "security": security,
            "dashboard_address": "127.0.0.1:0",
            **(scheduler_options or {}),
        }
        if scheduler["dashboard_address"] is None:  # Dask would still serve HTTP, to the network.
            scheduler = {"dashboard": False, **scheduler, "dashboard_address": "127.0.0.1:0"}
        shape = {key: self._worker_options[key] for key in ("nthreads", "memory_limit")}
        worker = {"cls": _Worker, "options": {"cluster": self, **shape}}
        try:
            super().__init__(
                workers=dict.fromkeys(range(n_workers), worker),
                scheduler={"cls": _Scheduler, "options": scheduler},
                worker=worker,
                security=security,
                **{"silence_logs": logging.WARNING, **options},
            )
        except BaseException:
            self._supervisor.close()
            raise

    @property
    def reason(self) -> str:
        """Why requested workers haven't started, if that is known."""
        return self._supervisor.reason

    @property
    def dashboard_link(self) -> str:
        """The dashboard's URL. Dask's own names the scheduler's host, and not loopback."""
        server = getattr(self.scheduler, "http_server", None)
        if server and server.address == "127.0.0.1":
            return str(format_dashboard_link(server.address, server.port))
        return str(super().dashboard_link)

    def worker_logs(self) -> dict[str, str]:
        """Returns the last 64K that each worker has printed."""
        return self._supervisor.logs()

    def _update_worker_status(self, op: str, msg: Any) -> None:
        # SpecCluster would soon give up on a lost worker, which here waits for another lease.
        _AnyCluster._update_worker_status(self, op, msg)

    def _on_lost(self, name: str) -> None:
        if self.loop:
            self.loop.add_callback(self._remove_worker, name)

    async def _remove_worker(self, name: str) -> None:
        """Removes a lost worker, which may still run, so that its replacement can use its name."""
        scheduler: Any = self.scheduler
        for worker in [each for each in scheduler.workers.values() if str(each.name) == name]:
            await scheduler.remove_worker(worker.address, stimulus_id=f"lease-lost-{name}")

    def _environment(self) -> dict[str, str]:
        """Dask's settings for a worker. Other users can read arguments, so the keys go here."""
        prefix = "DASK_DISTRIBUTED__COMM__"
        security: Any = self.security
        stated = {
            "REQUIRE_ENCRYPTION": security.require_encryption,
            "TLS__CA_FILE": security.tls_ca_file,
            "TLS__WORKER__CERT": security.tls_worker_cert,
            "TLS__WORKER__KEY": security.tls_worker_key,
        }
        variables = {prefix + name: repr(value) for name, value in stated.items() if value}
        variables["DASK_INTERNAL_INHERIT_CONFIG"] = dask.config.serialize(dask.config.config)
        return variables

    async def _close(self) -> None:
        try:
            await super()._close()
        finally:
            await asyncio.to_thread(self._supervisor.close)


def _without_http(options: dict[str, Any]) -> dict[str, Any]:
    """A worker's options, with its HTTP server closed unless they give it an address."""
    if options.get("dashboard_address"):
        return options
    preload = options.get("preload") or dask.config.get("distributed.worker.preload")
    scripts = [preload] if isinstance(preload, str) else preload
    argv = options.get("preload_argv") or dask.config.get("distributed.worker.preload-argv")
    if argv:  # Dask takes one list for all scripts, or a list for each.
        lists = [argv] * len(scripts) if isinstance(argv[0], str) else argv
        options = options | {"preload_argv": [*lists, []]}
    return options | {"dashboard_address": "127.0.0.1:0", "preload": [*scripts, _CLOSE_HTTP]}


@dataclass(eq=False)
class _SupervisedWorker:
    """A command that the supervisor keeps running, with its lease, its backoff and its log."""

    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    lease: Lease | None = None
    is_backing_off: bool = False
    backoff_s: float = 0.0
    problem: str = ""
    log: bytearray = field(default_factory=bytearray)


class _Request(Request):
    """The leases of a cluster's workers."""

    _listed_as = "dask"


class _Supervisor:
    """Keeps named commands running, each in a lease of its own, and restarts any that ends.

    `on_lost` is called with the name of a command whose lease was lost.
    """

    def __init__(self, request: Request, on_lost: Callable[[str], None]) -> None:
        self._request, self._lock, self._on_lost = request, request._session.lock, on_lost
        self._directory = Path.cwd()
        self._workers: dict[str, _SupervisedWorker] = {}
        threading.Thread(target=self._keep_placing, name="rackbank supervisor", daemon=True).start()

    @property
    def reason(self) -> str:
        """Why some command isn't running, if that is known."""
        with self._lock:
            problems = (each.problem for each in self._workers.values() if each.is_backing_off)
            return next(problems, self._request._session.ended or self._request.reason)

    def logs(self) -> dict[str, str]:
        with self._lock:
            return {name: each.log.decode(errors="replace") for name, each in self._workers.items()}

    def add(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        with self._lock:
            self._workers[name] = _SupervisedWorker(name, command, environment)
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
        idle = (each for each in self._workers.values() if not (each.is_backing_off or each.lease))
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

    def _on_end(self, worker: _SupervisedWorker, task: Task) -> None:
        result, worker.lease = task.result(), None
        if self._workers.get(worker.name) is not worker or self._request._session.ended:
            return
        if result.outcome == "lost":
            self._on_lost(worker.name)
        if result.outcome in ("lost", "preempted") or result.seconds >= SHORT_RUN_S:
            worker.backoff_s = 0.0
        else:
            last_line = worker.log.decode(errors="replace").strip().rpartition("\n")[2]
            has_failed = result.outcome == "exited" and result.code
            detail = f": {last_line}" if last_line and has_failed else ""
            self._back_off(worker, f"worker {worker.name} on {result.node} {result.text}{detail}")
        task.lease.release(replace=True)

    def _back_off(self, worker: _SupervisedWorker, problem: str) -> None:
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


def _keep_output(worker: _SupervisedWorker, output: Output) -> None:
    worker.log += output.data
    del worker.log[:-LOG_BYTES_MAX]
