"""A Dask cluster whose workers run in rackbank leases. It needs the `dask` extra.

from distributed import Client
from rackbank.clients.dask import RackbankCluster

with RackbankCluster("research", n_workers=4, memory="2G") as cluster, Client(cluster) as client:
    print(client.submit(sum, [1, 2]).result())
"""

import asyncio
import json
import logging
import math
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from rackbank.clients.work.asking import Memory
from rackbank.clients.work.masters import Request
from rackbank.clients.work.supervisor import Supervisor
from rackbank.common.aliases import PathLike
from rackbank.topology.address import split_address

try:
    import dask
    from distributed import Scheduler, Security, SpecCluster, Status
    from distributed.deploy.cluster import Cluster as _AnyCluster
    from distributed.deploy.spec import ProcessInterface
except ImportError as error:
    raise ImportError("RackbankCluster needs Dask; install rackbank's `dask` extra") from error

__all__ = ["RackbankCluster"]

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class _Worker(ProcessInterface):
    """Dask's handle on one worker. As in a batch system, it counts as started once requested."""

    def __init__(
        self, scheduler: str, name: object, cluster: "RackbankCluster", **_: object
    ) -> None:
        super().__init__()
        self._scheduler, self._name, self._owner = scheduler, name, cluster

    async def start(self) -> None:
        cluster = self._owner
        options = cluster._worker_options | {"name": self._name}
        spec = json.dumps({"cls": "distributed.Worker", "opts": options})
        command = [
            cluster._python,
            "-m",
            "distributed.cli.dask_spec",
            self._scheduler,
            "--spec",
            spec,
        ]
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
            request = Request(service_class, 0, cpus=cpus, memory=memory, folder=folder, **places)
        except BaseException:
            self.status = Status.closed  # So that Dask finds nothing to clear up.
            raise
        size, self._python = request._session.size, python
        self._supervisor = Supervisor(request, self._on_lost)
        self._worker_options = {
            "nthreads": threads_per_worker or math.ceil(size.millicores / 1000),
            "memory_limit": size.memory,
            "death_timeout": 60,
            "dashboard_address": "127.0.0.1:0",
            **(worker_options or {}),
        }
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
        shape = {key: self._worker_options[key] for key in ("nthreads", "memory_limit")}
        worker = {"cls": _Worker, "options": {"cluster": self, **shape}}
        try:
            super().__init__(
                workers=dict.fromkeys(range(n_workers), worker),
                scheduler={"cls": Scheduler, "options": scheduler},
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
        return variables | {
            "DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(dask.config.config)
        }

    async def _close(self) -> None:
        try:
            await super()._close()
        finally:
            await asyncio.to_thread(self._supervisor.close)
