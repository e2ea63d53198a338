"""What local users ask of their agent, and who may ask what."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import trio

from rackbank.agents.history import topics
from rackbank.agents.jobs.switch import JobsSwitch
from rackbank.agents.local.callers import Caller
from rackbank.agents.work import Enforcer
from rackbank.common.codec import Codec, Malformed
from rackbank.hierarchy import events
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.wire.local import (
    AddGuest,
    Canvass,
    ForgetMembers,
    GetStatus,
    LocalRequest,
    RemoveGuest,
    Reply,
    Request,
    Result,
    VetEverywhere,
)
from rackbank.hierarchy.wire.requests import Problem
from rackbank.topology.text.inputs import BadInput, Failure, quoted

READERS_MAX = 2
"""At once. Each holds a page from every member that it asks."""
_NOBODY = 65534
_LOCAL_REQUESTS: Codec[LocalRequest] = Codec(LocalRequest)


def _is_privileged(request: LocalRequest) -> bool:
    if isinstance(request, Canvass):
        return bool(request.addresses or request.inquiry.text)
    return isinstance(request, ForgetMembers | AddGuest | RemoveGuest)


class HistoryReaders:
    """Any local user may read members' history, though only root may put other inquiries."""

    def __init__(self) -> None:
        self._members: frozenset[str] = frozenset()
        """The addresses that `status` last listed, which a reader asks for first. A user must not
        be able to have the agent connect to any other."""
        self._turns = trio.CapacityLimiter(READERS_MAX)

    def note_status(self, status: dict[str, Any]) -> None:
        listed = {member["address"] for member in status["members"]}
        # A walk that misses some members must not cut off a reader that is still at work.
        is_modest = len(self._members) < 2 * len(listed) + topics.ASKED_AT_ONCE
        self._members = frozenset(listed | self._members if is_modest else listed)

    def allows(self, request: LocalRequest) -> bool:
        return (
            isinstance(request, Canvass)
            and request.inquiry.topic in topics.READING
            and len(request.inquiry.text) <= topics.QUESTION_CHARS_MAX
            and len(request.addresses) <= topics.ASKED_AT_ONCE
            and self._members.issuperset(request.addresses)
        )

    def turn_for(self, request: LocalRequest) -> contextlib.AbstractAsyncContextManager[None]:
        is_reading = isinstance(request, Canvass) and request.inquiry.topic in topics.READING
        return self._turns if is_reading else contextlib.nullcontext()


class LocalRequests:
    def __init__(
        self,
        name: str,
        member: Member,
        enforcer: Enforcer | None,
        jobs: JobsSwitch,
        drops: Mapping[str, int],
        handle: Callable[[events.Event], None],
        answer: Callable[[Request], Awaitable[Reply]],
    ) -> None:
        """`handle` and `answer` reach the member through its driver."""
        self._name, self._member, self._enforcer = name, member, enforcer
        self._jobs, self._drops = jobs, drops
        self._handle, self._answer = handle, answer
        self._readers = HistoryReaders()

    def greeting(self) -> dict[str, object]:
        is_node = self._enforcer is not None
        return {"name": self._name, "node": is_node, "in_tree": self._member.in_tree}

    async def serve(self, caller: Caller, fields: dict[str, Any]) -> dict[str, object]:
        if fields.get("request") == "Ping":
            ledger = self._jobs.ledger()
            return self.greeting() | ({"fault": ledger.fault} if ledger else {})
        if fields.get("request") == "Enter":
            await self._enter(caller, str(fields.get("service_class")))
            return {"node": self._name}
        if fields.get("request") == "Jobs":
            return await self._jobs.serve(caller, fields.get("body"))
        return await self._serve_as(0 if caller.runs_the_agent else caller.uid, fields)

    async def ask(self, request: str, /, **fields: object) -> dict[str, Any]:
        """As a local user without privileges would."""
        return await self._serve_as(_NOBODY, {"request": request, **fields})

    async def _serve_as(self, user: int, fields: dict[str, Any]) -> dict[str, object]:
        try:
            request = _LOCAL_REQUESTS.validate(fields.get("request"), fields | {"user": user})
        except Malformed:
            raise Failure("this agent doesn't know that request; upgrade it") from None
        if user and _is_privileged(request) and not self._readers.allows(request):
            raise Failure("only root, or the user that runs this agent, may do that")
        if isinstance(request, VetEverywhere) and user:
            return {}  # A text that nobody has signed could be made to take seconds to read.
        async with self._readers.turn_for(request):
            reply = await self._answer(request)
        if isinstance(reply, Problem):
            raise reply.as_error()
        assert isinstance(reply, Result)
        if isinstance(request, GetStatus):
            self._readers.note_status(reply.data)
            return reply.data | {"asked": {"name": self._name, "dropped": dict(self._drops)}}
        return reply.data

    async def _enter(self, caller: Caller, name: str) -> None:
        """Moves the caller, and never any other process, into a class."""
        policy = self._member.shelf.policy
        policy.require_leaf(name)
        if self._enforcer is None:
            raise BadInput(f'member "{self._name}" is manager-only; run work on a node')
        if self._name in self._member.shelf.modes.drained:
            raise Failure(
                f'node "{self._name}" is drained, and takes no new work; use another, or ask the '
                "operator to run `rackbank undrain`"
            )
        if caller.pid <= 0:
            raise Failure("the agent can't see into your pid namespace; run this outside it")
        if caller.uid:
            policy.require_open(name, *await trio.to_thread.run_sync(caller.accounts))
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
