"""Keeps answers, and paces the making of new ones, so that readers can't starve enforcement.

Both go by the CPU time that the agent spent while an answer was made. So a small cluster is shown
as it is, and a large one is walked seldom, with nothing to configure.
"""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field

import trio
from starlette.responses import Response

from rackbank.agents.web.queries import Refusal
from rackbank.agents.web.replies import Lane, as_error
from rackbank.topology.text.inputs import RackbankError

KEPT_S_MIN, KEPT_S_MAX = 1.0, 60.0
KEPT_PER_COST = 50
"""So an answer that is asked for all the time takes 2% of a core."""
REST_PER_COST = 4
"""So a lane that is asked something new all the time takes a fifth of a core."""
ANSWERS_MAX = 256
BYTES_MAX = 32 * 1024 * 1024
PATIENCE_S = 15.0


@dataclass(frozen=True)
class _Kept:
    reply: Response
    made_at: float
    expires_at: float


@dataclass
class _Turns:
    lock: trio.StrictFIFOLock = field(default_factory=trio.StrictFIFOLock)
    rested_at: float = 0.0


class Cache:
    def __init__(self) -> None:
        self._kept: dict[Hashable, _Kept] = {}
        self._lanes: defaultdict[Lane, _Turns] = defaultdict(_Turns)

    async def get(
        self, key: Hashable, lane: Lane, make: Callable[[], Awaitable[Response]]
    ) -> Response:
        if reply := self._fresh(key):
            return reply
        turns = self._lanes[lane]
        with trio.move_on_after(PATIENCE_S):
            async with turns.lock:
                return self._fresh(key) or await self._make(key, turns, make)
        raise Refusal(503, "no answer came in time; try again", {"retry-after": "5"})

    async def _make(
        self, key: Hashable, turns: _Turns, make: Callable[[], Awaitable[Response]]
    ) -> Response:
        await trio.sleep_until(turns.rested_at)
        spent_s = time.process_time()
        try:
            reply = await make()
        except RackbankError as error:
            reply = as_error(error)  # Kept too: a tree that is mending needs no more questions.
        finally:
            now, cost_s = trio.current_time(), time.process_time() - spent_s
            turns.rested_at = now + REST_PER_COST * cost_s
        kept_s = min(KEPT_PER_COST * cost_s, KEPT_S_MAX) if reply.status_code == 200 else 0.0
        self._keep(key, _Kept(reply, now, now + max(KEPT_S_MIN, kept_s)))
        return reply

    def _fresh(self, key: Hashable) -> Response | None:
        kept, now = self._kept.get(key), trio.current_time()
        if kept is None or now >= kept.expires_at:
            return None
        headers = {**kept.reply.headers, "age": f"{now - kept.made_at:.0f}"}
        return Response(kept.reply.body, kept.reply.status_code, headers)

    def _keep(self, key: Hashable, new: _Kept) -> None:
        """The newest is kept whatever its size, since it would cost the most to make again."""
        kept = {k: each for k, each in self._kept.items() if each.expires_at > new.made_at}
        size = len(new.reply.body) + sum(len(each.reply.body) for each in kept.values())
        while kept and (size > BYTES_MAX or len(kept) >= ANSWERS_MAX):
            # The cheapest go first, so that a stream of small questions can't force a walk.
            cheapest = min(kept, key=lambda k: kept[k].expires_at - kept[k].made_at)
            size -= len(kept.pop(cheapest).reply.body)
        self._kept = kept | {key: new}
