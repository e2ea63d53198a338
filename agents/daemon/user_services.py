"""Answers queries about users' processes and notices. Their code is imported on first use."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Protocol

import trio

from rackbank.agents.cgroups.enforcer import Enforcer
from rackbank.agents.daemon.options import AgentOptions
from rackbank.agents.logs import log
from rackbank.agents.state_folder import NOTICES
from rackbank.common.errors import RackbankError
from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.events import Event
from rackbank.hierarchy.wire.requests import NodeQuery, NodeReply

_MODULES = {
    "processes": "rackbank.agents.processes.sampler",
    "notices": "rackbank.agents.notices.delivery",
}
TOPICS = _MODULES.keys()


class _Service(Protocol):
    """Answers the queries of one topic."""

    async def answer(self, text: str) -> NodeReply: ...


@dataclass(eq=False)
class UserQueryHandlers:
    """Passes each query to the sampler of processes, or to the delivery of notices."""

    _options: AgentOptions
    _enforcer: Enforcer | None
    _documents: DocumentStore
    _notify_member: Callable[[Event], None]
    _nursery: trio.Nursery
    _services: dict[str, _Service] = field(default_factory=dict)

    async def answer(self, query: NodeQuery) -> NodeReply | ErrorReply:
        if self._enforcer is None:
            return ErrorReply("it is manager-only")
        if query.topic not in self._services:
            # Importing could take a period, and a manager must keep answering meanwhile.
            await trio.to_thread.run_sync(import_module, _MODULES[query.topic])
        if query.topic not in self._services:
            self._services[query.topic] = self._start(query.topic, self._enforcer)
        try:
            return await self._services[query.topic].answer(query.text)
        except ValueError:
            return ErrorReply("it can't read that question; upgrade it")
        except OSError as error:
            return ErrorReply(f"it can't read {error.filename}: {error.strerror}")
        except RackbankError as error:
            log.warning("query_failed", topic=query.topic, reason=str(error))
            return ErrorReply(str(error))

    async def resume_notices(self) -> None:
        """Goes on with the notices that an earlier agent left undelivered."""
        if self._documents.policy.top.notices and os.access(self._options.state / NOTICES, os.F_OK):
            await self.answer(NodeQuery("notices"))

    def _start(self, topic: str, enforcer: Enforcer) -> _Service:
        if topic == "processes":
            from rackbank.agents.processes.sampler import ProcessSampler

            return ProcessSampler(self._options, enforcer)
        from rackbank.agents.notices.delivery import NoticeDelivery

        documents, report = self._documents, self._notify_member
        return NoticeDelivery(
            self._options, lambda: documents.policy.top.notices, report, self._nursery
        )
