"""Imports and starts the job service on demand, so that a cluster without jobs doesn't load it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import trio

from rackbank.agents.cgroups.enforcer import Enforcer
from rackbank.agents.daemon.options import AgentOptions
from rackbank.agents.descriptors import outlast, require_spare
from rackbank.agents.network.endpoint import Endpoint
from rackbank.agents.network.local_server import Caller
from rackbank.agents.state_folder import CACHE, JOBS, LEASES, VMS, StateFolder
from rackbank.common.errors import Failure
from rackbank.hierarchy.events import Event
from rackbank.hierarchy.member import Member
from rackbank.scheduling import JOBS_ARE_OFF

if TYPE_CHECKING:
    from rackbank.agents.jobs.service import JobService
    from rackbank.scheduling.leases.table import LeaseTable


def _load() -> "type[JobService]":
    from rackbank.agents.jobs.service import JobService, prepare_codecs

    prepare_codecs()
    return JobService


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

    def attach(self, nursery: trio.Nursery, notify_member: Callable[[Event], None]) -> None:
        """Starts the service if jobs are enabled, or once were: old jobs must stay manageable."""
        self._nursery, self._notify_member = nursery, notify_member
        has_history = any((self.state.path / n).exists() for n in (JOBS, LEASES, CACHE, VMS))
        if self.options.dev_uid is not None or has_history or self._is_enabled():
            self._start()

    def start_if_enabled(self) -> None:
        if self._service is None and self._loaded is None and self._is_enabled():
            self._loaded = trio.Event()
            self._nursery.start_soon(self._load_and_start, self._loaded)

    async def serve(self, caller: Caller, body: object) -> dict[str, object]:
        return await (await self.service()).serve(caller, body)

    async def service(self) -> "JobService":
        self.start_if_enabled()
        if self._loaded is not None:
            await self._loaded.wait()
        if self._service is None:
            raise Failure(JOBS_ARE_OFF)
        return self._service

    def lease_table(self) -> "LeaseTable | None":
        return self._service.lease_table if self._service else None

    def close(self) -> None:
        if self._service:
            self._service.close()

    def _is_enabled(self) -> bool:
        return bool(self.member.documents.policy.jobs.enabled)

    async def _load_and_start(self, loaded: trio.Event) -> None:
        # Importing takes about a period, and a manager must keep answering meanwhile.
        await outlast(trio.to_thread.run_sync, _load)
        await outlast(trio.to_thread.run_sync, require_spare)
        self._start()
        loaded.set()

    def _start(self) -> None:
        parts = self.options, self.member, self.state, self.enforcer, self.endpoint
        self._service = _load()(*parts, self._nursery, self._notify_member)
