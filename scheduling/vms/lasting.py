"""Work that outlasts a question's patience. The asker repeats the question until it is done."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from rackbank.common.rpc import Coroutine, Signal
from rackbank.hierarchy.wire.requests import Problem
from rackbank.scheduling.asking import as_problem
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerOutbox,
)
from rackbank.scheduling.errands import SchedulerRpc, Wait
from rackbank.scheduling.wire import vms
from rackbank.scheduling.wire.jobs import NotNow
from rackbank.topology.text.inputs import RackbankError

KEPT_BEATS = 60

Reply = TypeVar("Reply")


@dataclass(slots=True)
class _Work(Generic[Reply]):
    reply: Reply | Problem | None = None
    done: Signal = field(default_factory=Signal)


class LastingWork(Generic[Reply]):
    def __init__(self, outbox: SchedulerOutbox, member: MemberView, rpc: SchedulerRpc) -> None:
        self._outbox, self._member, self._rpc = outbox, member, rpc
        self._known: dict[str, _Work[Reply]] = {}

    def attend(
        self, question: vms.Lasting, begin: Callable[[], Coroutine[Reply]]
    ) -> Coroutine[Reply | Problem | NotNow]:
        if (work := self._known.get(question.token)) is None:
            if question.is_repeat:
                name = self._member.name
                return Problem(f"{name}'s agent restarted meanwhile; see `rackbank vm list`")
            work = self._known[question.token] = _Work()
            self._rpc.start(self._carry_out(question.token, work, begin()))
            if isinstance(question, vms.Obey):  # So that after a restart it isn't done again.
                return NotNow() if work.reply is None else work.reply
        if work.reply is None:
            yield Wait(1.0, work.done)
        return NotNow() if work.reply is None else work.reply

    def _carry_out(
        self, token: str, work: _Work[Reply], coroutine: Coroutine[Reply]
    ) -> Coroutine[None]:
        try:
            work.reply = yield from coroutine
        except RackbankError as error:
            work.reply = as_problem(error)
        self._outbox.defer(work.done.fire)
        yield Wait(KEPT_BEATS)
        del self._known[token]
