"""Serves the requests that local users send to their agent, and checks who may ask what.

The agent answers `PingAgent`, `EnterClass` and `FindOwnClass` itself, passes `JobsRequest` to the
job service, and passes every other request to the member state machine.
"""

import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace

import trio

from rackbank.agents.cgroups.enforcer import Enforcer
from rackbank.agents.daemon.own_class import find_own_class
from rackbank.agents.history import queries
from rackbank.agents.jobs.loader import JobServiceLoader
from rackbank.agents.network.local_server import Caller
from rackbank.common.aliases import Json
from rackbank.common.codec import Codec, Malformed
from rackbank.common.errors import BadInput, Failure, quoted
from rackbank.common.rpc import ErrorReply, HandlerTable
from rackbank.common.serialization import message
from rackbank.hierarchy import events
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.wire import local
from rackbank.hierarchy.wire.local import LocalRequest, QueryNodes, Reply, Request
from rackbank.policy.access import own_class, require_access
from rackbank.policy.owners import Account, Owner
from rackbank.scheduling import LISTING_REQUESTS

READERS_MAX = 2
"""Concurrent reads of history. Each holds a page in memory from every member that it asks."""
USER_QUERIES_MAX = 2
PAUSE_PER_COST = 4
"""The pause after a query about processes, in multiples of its CPU time: 20% of a core at most."""
_NOBODY = 65534


@message("Ping")
class PingAgent:
    """Asks for the agent's greeting, and for any fault that keeps jobs off the node."""


@message("Enter")
class EnterClass:
    """Asks the agent to move the calling process, and never any other, into a leaf class."""

    service_class: object = None
    """The class's name. Any other value is reported as a class that doesn't exist."""


@message("FindOwnClass")
class FindOwnClass:
    """Asks which class the calling process is in."""


@message("Jobs")
class JobsRequest:
    """Wraps a request about jobs, leases or VMs, which only the job service can decode."""

    body: str


_AnyRequest = PingAgent | EnterClass | FindOwnClass | JobsRequest | LocalRequest
_REQUESTS: Codec[_AnyRequest] = Codec(_AnyRequest)


def _decode(fields: Json, user: int) -> _AnyRequest:
    try:
        return _REQUESTS.validate(fields.get("request"), fields | {"user": user})
    except Malformed:
        raise Failure("this agent doesn't know that request; upgrade it") from None


def _user_of(caller: Caller) -> int:
    """The caller's uid, or 0 for a caller with root's rights over this agent."""
    return 0 if caller.is_root_or_agents_user else caller.uid


def _is_privileged(request: LocalRequest) -> bool:
    if isinstance(request, QueryNodes):
        return bool(request.addresses or request.query.text)
    return isinstance(request, local.ForgetMembers | local.AddGuest | local.RemoveGuest)


class HistoryReaders:
    """Limits the history queries that any local user may send. Other queries need root."""

    def __init__(self) -> None:
        self._members: frozenset[str] = frozenset()
        """The addresses that `status` last listed, which a reader asks for first. A user must not
        be able to have the agent connect to any other."""
        self._limiter = trio.CapacityLimiter(READERS_MAX)

    def note_status(self, status: Json) -> None:
        listed = {member["address"] for member in status["members"]}
        # A walk that misses some members must not cut off a reader that is still running.
        is_small = len(self._members) < 2 * len(listed) + queries.MEMBERS_PER_QUERY_MAX
        self._members = frozenset(listed | self._members if is_small else listed)

    def allows(self, request: LocalRequest) -> bool:
        return (
            isinstance(request, QueryNodes)
            and request.query.topic in queries.READ_TOPICS
            and len(request.query.text) <= queries.QUERY_CHARS_MAX
            and len(request.addresses) <= queries.MEMBERS_PER_QUERY_MAX
            and self._members.issuperset(request.addresses)
        )

    def limiter_for(self, request: LocalRequest) -> contextlib.AbstractAsyncContextManager[None]:
        is_reading = isinstance(request, QueryNodes) and request.query.topic in queries.READ_TOPICS
        return self._limiter if is_reading else contextlib.nullcontext()


@dataclass(eq=False)
class LocalRequestHandlers:
    """The handlers of local requests. A handler returns a JSON object, or raises an error."""

    _name: str
    _member: Member
    _enforcer: Enforcer | None
    _jobs: JobServiceLoader
    _drops: Mapping[str, int]
    _handle: Callable[[events.Event], None]
    _answer: Callable[[Request], Awaitable[Reply]]
    """`_handle` and `_answer` reach the member through its driver."""

    def __post_init__(self) -> None:
        self._readers = HistoryReaders()
        self._users_limiter = trio.CapacityLimiter(USER_QUERIES_MAX)
        self._users_paused_until = 0.0
        self._handlers = HandlerTable[Awaitable[Json]](
            _AnyRequest,
            {
                PingAgent: self._ping,
                EnterClass: self._enter,
                FindOwnClass: self._find_own_class,
                JobsRequest: lambda caller, request: self._jobs.serve(caller, request.body),
                LocalRequest: lambda caller, request: self._ask_member(_user_of(caller), request),
                local.GetUsers: self._get_users,
                local.GetClassWork: self._ask_about_processes,
            },
        )

    def greeting(self) -> Json:
        is_node = self._enforcer is not None
        return {"name": self._name, "node": is_node, "in_tree": self._member.in_tree}

    async def serve(self, caller: Caller, fields: Json) -> Json:
        reply: Json = await self._handlers.call(_decode(fields, _user_of(caller)), caller)
        return reply

    async def ask(self, request: str, /, **fields: object) -> Json:
        """Sends a request to the member as an unprivileged user. The web server uses this."""
        if request in LISTING_REQUESTS:
            return await (await self._jobs.service()).ask_as_stranger(request, fields)
        decoded = _decode({"request": request, **fields}, _NOBODY)
        assert isinstance(decoded, LocalRequest)
        return await self._ask_member(_NOBODY, decoded)

    async def _ping(self, _caller: Caller, _request: PingAgent) -> Json:
        leases = self._jobs.lease_table()
        takes_jobs = leases and leases.permissions.jobs_enabled
        return self.greeting() | ({"fault": leases.fault} if leases and takes_jobs else {})

    async def _find_own_class(self, caller: Caller, _request: FindOwnClass) -> Json:
        async with self._users_limiter:
            found = await find_own_class(caller, self._member.documents.policy, self._enforcer)
        return found | {"node": self._name}

    async def _get_users(self, caller: Caller, request: local.GetUsers) -> Json:
        """Answers `top --by user`. The caller's real ids decide which commands are shown."""
        gids = [caller.gid]
        with contextlib.suppress(Failure):
            gids += [group.id for group in (await caller.owner()).groups]
        request = replace(request, uid=caller.uid, gids=tuple(dict.fromkeys(gids)))
        return await self._ask_about_processes(caller, request)

    async def _ask_about_processes(self, caller: Caller, request: LocalRequest) -> Json:
        async with self._users_limiter:
            await trio.sleep_until(self._users_paused_until)
            began_s = time.thread_time()
            try:
                return await self._ask_member(_user_of(caller), request)
            finally:
                cost_s = time.thread_time() - began_s
                self._users_paused_until = trio.current_time() + PAUSE_PER_COST * cost_s

    async def _ask_member(self, user: int, request: LocalRequest) -> Json:
        if user and _is_privileged(request) and not self._readers.allows(request):
            raise Failure("only root, or the user that runs this agent, may do that")
        if isinstance(request, local.ValidatePolicy) and user:
            return {}  # A text that nobody has signed could be made to take seconds to read.
        async with self._readers.limiter_for(request):
            reply = await self._answer(request)
        if isinstance(reply, ErrorReply):
            raise reply.as_error()
        assert isinstance(reply, local.LocalReply)
        if isinstance(request, local.GetStatus):
            self._readers.note_status(reply.data)
            return reply.data | {"asked": {"name": self._name, "dropped": dict(self._drops)}}
        return reply.data

    async def _enter(self, caller: Caller, request: EnterClass) -> Json:
        name, policy = str(request.service_class), self._member.documents.policy
        is_closed = any(each.users or each.groups for each in policy.lineage(name))
        needs_names = policy.templates or (caller.uid and is_closed)
        owner = await caller.owner() if needs_names else Owner(Account(caller.uid))
        policy.require_leaf(name := own_class(policy, name, owner))
        if self._enforcer is None:
            raise BadInput(f'member "{self._name}" is manager-only; run work on a node')
        if self._name in self._member.documents.modes.drained:
            raise Failure(
                f'node "{self._name}" is drained, and takes no new work; use another, or ask the '
                "operator to run `rackbank undrain`"
            )
        if caller.pid <= 0:
            raise Failure("the agent can't see into your pid namespace; run this outside it")
        if caller.uid:
            require_access(policy, name, owner, any_instance=caller.is_root_or_agents_user)
        if not caller.still_owns_pid():
            raise Failure("the process that opened this connection has ended; connect again")
        try:
            self._enforcer.prepare(name)
            self._handle(events.WorkArrived(name))
            await self._enforcer.add(name, caller.pid)
        except OSError as error:
            raise Failure(
                f"the agent couldn't move this process into class {quoted(name)} ({error}); "
                "run the agent as root, or this command inside the agent's delegated cgroup"
            ) from None
        return {"node": self._name}
