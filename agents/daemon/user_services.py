"""Answers queries about this machine's users, and loads the code for that only when one comes."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

import trio

from rackbank.agents.cgroups.enforcer import Enforcer
from rackbank.agents.daemon.options import AgentOptions
from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy.wire.requests import NodeQuery, NodeReply

if TYPE_CHECKING:
    from rackbank.agents.processes.sampler import ProcessSampler

_MODULES = {"processes": "rackbank.agents.processes.sampler"}
TOPICS = _MODULES.keys()


@dataclass(eq=False)
class UserServices:
    """The daemon's handle on the sampler of processes."""

    _options: AgentOptions
    _enforcer: Enforcer | None
    _sampler: "ProcessSampler | None" = None

    async def answer(self, query: NodeQuery) -> NodeReply | ErrorReply:
        if self._enforcer is None:
            return ErrorReply("it is manager-only")
        # Importing could take a period, and a manager must keep answering meanwhile.
        module = await trio.to_thread.run_sync(import_module, _MODULES[query.topic])
        try:
            self._sampler = self._sampler or module.ProcessSampler(self._options, self._enforcer)
            return await self._sampler.answer(query.text)
        except ValueError:
            return ErrorReply("it can't read that question; upgrade it")
        except OSError as error:
            return ErrorReply(f"it can't read {error.filename}: {error.strerror}")
