"""Imports and starts the job service on demand, so that a cluster without jobs doesn't load it."""

import contextlib
import gc
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from rackbank.agents.cgroups.enforcer import Enforcer
from rackbank.agents.daemon.options import AgentOptions
from rackbank.agents.descriptors import require_spare_descriptors, retry_on_emfile
from rackbank.agents.logs import log
from rackbank.agents.network.endpoint import Endpoint
from rackbank.agents.network.local_server import Caller
from rackbank.agents.state_folder import CACHE, JOBS, LEASES, VMS, StateFolder
from rackbank.common.errors import Failure
from rackbank.common.gc_tuning import infrequent_gc
from rackbank.hierarchy.events import Event
from rackbank.hierarchy.member import Member
from rackbank.scheduling import JOBS_ARE_OFF

if TYPE_CHECKING:
    from rackbank.agents.jobs.service import JobService
    from rackbank.scheduling.leases.table import LeaseTable

FILES_AT_START_MAX = 2000
"""With more files of jobs than this, the agent starts its periods first, and reads meanwhile."""
_RETRY_S = 30.0


def _load(state: Path) -> "Callable[..., JobService]":
    """Does the slow part of starting the service, and returns what does the rest."""
    from rackbank.agents.jobs.service import JobService, prepare_codecs, read_jobs

    prepare_codecs()
    return partial(JobService, jobs=read_jobs(state))


def _has_many_jobs(state: Path) -> bool:
    with contextlib.suppress(OSError), os.scandir(state / JOBS) as files:
        return next(islice(files, FILES_AT_START_MAX, None), None) is not None
    return False


@dataclass(eq=False)
class JobServiceLoader:
    """The daemon's handle on the `JobService`, which may not have been started yet."""

    options: AgentOptions
    member: Member
    state: StateFolder
    enforcer: Enforcer | None
    endpoint: Endpoint
    _service: "JobService | None" = None
    _loaded: trio.Event | None = None
    _fault: str = JOBS_ARE_OFF
    """Why there is no service."""

    def attach(self, nursery: trio.Nursery, notify_member: Callable[[Event], None]) -> None:
        """Starts the service if jobs are enabled, or once were: old jobs must stay manageable."""
        self._nursery, self._notify_member = nursery, notify_member
        has_history = any((self.state.path / n).exists() for n in (JOBS, LEASES, CACHE, VMS))
        is_off = self.member.documents.policy.jobs.enabled is False
        is_on_for_dev = self.options.dev_uid is not None and not is_off
        if _has_many_jobs(self.state.path):
            self._start_soon()
        elif is_on_for_dev or has_history or self._is_enabled():
            self._start(_load(self.state.path))

    def start_if_enabled(self) -> None:
        if self._service is None and self._loaded is None and self._is_enabled():
            self._start_soon()

    async def serve(self, caller: Caller, body: object) -> dict[str, object]:
        return await (await self.service()).serve(caller, body)

    async def service(self) -> "JobService":
        self.start_if_enabled()
        if self._loaded is not None:
            await self._loaded.wait()
        if self._service is None:
            raise Failure(self._fault)
        return self._service

    def lease_table(self) -> "LeaseTable | None":
        return self._service.lease_table if self._service else None

    def close(self) -> None:
        if self._service:
            self._service.close()

    def _is_enabled(self) -> bool:
        return bool(self.member.documents.policy.jobs.enabled)

    def _start_soon(self) -> None:
        self._loaded = trio.Event()
        self._nursery.start_soon(self._load_and_start, self._loaded)

    async def _load_and_start(self, loaded: trio.Event) -> None:
        # Loading takes a period or more, and a manager must keep answering meanwhile.
        while True:
            try:
                with infrequent_gc():
                    make_service = await retry_on_emfile(
                        trio.to_thread.run_sync, _load, self.state.path
                    )
                    gc.freeze()
                break
            except Failure as error:
                log.warning("reading_jobs_failed", reason=str(error))
                self._fault = str(error)
                loaded.set()
                await trio.sleep(_RETRY_S)
        await retry_on_emfile(trio.to_thread.run_sync, require_spare_descriptors)
        with infrequent_gc():
            self._start(make_service)
            gc.freeze()  # A collection that walked thousands of jobs would delay a period.
        loaded.set()

    def _start(self, make_service: "Callable[..., JobService]") -> None:
        parts = self.options, self.member, self.state, self.enforcer, self.endpoint
        self._service = make_service(*parts, self._nursery, self._notify_member)
