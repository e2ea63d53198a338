"""HTTP routes, and the cache that keeps their clients from starving the agent.

`HttpRoute` describes one path. `ResponseCache` caches responses and throttles new ones, both by the
CPU time that a response took to compute. So a small cluster's figures are always fresh, and a large
cluster is queried seldom, with nothing to configure.
"""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import trio
from starlette.responses import Response

from rackbank.agents.web.queries import HttpError, QueryParameters, error_status, json_body
from rackbank.common.aliases import Json
from rackbank.common.errors import RackbankError

WorkQueue = Literal["totals", "walks", "locations", "metrics"]
"""`totals` are figures that the root already has, and `walks` ask the whole tree. Responses in one
queue are computed one at a time, and never delay another queue."""
_Compute = Callable[[], Awaitable[Response]]

TTL_S_MIN, TTL_S_MAX = 1.0, 60.0
TTL_PER_COST = 50
"""A response that is requested all the time then takes 2% of a core."""
PAUSE_PER_COST = 4
"""A queue that gets new requests all the time then takes a fifth of a core."""
ENTRIES_MAX = 256
BYTES_MAX = 32 * 1024 * 1024
TIMEOUT_S = 15.0


class LocalCaller(Protocol):
    """Sends a request, named by its tag, to this agent as an unprivileged local user would."""

    async def __call__(self, request: str, /, **fields: object) -> Json: ...


@dataclass(frozen=True)
class HttpRoute:
    """How the server answers one path: the handler, its query parameters, and who may call it."""

    handler: Callable[[QueryParameters], Awaitable[Json | Response]]
    parameters: Sequence[str] = ()
    queue: WorkQueue | Callable[[QueryParameters], WorkQueue] | None = None
    """None for a response that is so cheap that it is neither queued nor cached."""
    needs_token: bool = True

    async def respond(self, query: QueryParameters) -> Response:
        result = await self.handler(query)
        if isinstance(result, Response):
            return result
        return Response(json_body(result), media_type="application/json")


def error_response(error: RackbankError) -> Response:
    headers = error.headers if isinstance(error, HttpError) else None
    body = json_body({"error": str(error)})
    return Response(body, error_status(error), headers, "application/json")


class _Entry(NamedTuple):
    """A cached response, with when it was computed and when it expires."""

    response: Response
    computed_at: float
    expires_at: float


class ResponseCache:
    """Returns cached responses, and computes missing ones one at a time in each work queue."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._locks = defaultdict[WorkQueue, trio.StrictFIFOLock](trio.StrictFIFOLock)
        self._paused_until = defaultdict[WorkQueue, float](float)

    async def get(self, key: Hashable, queue: WorkQueue, compute: _Compute) -> Response:
        if response := self._lookup(key):
            return response
        with trio.move_on_after(TIMEOUT_S):
            async with self._locks[queue]:
                return self._lookup(key) or await self._compute(key, queue, compute)
        raise HttpError(503, "no answer came in time; try again", {"retry-after": "5"})

    async def _compute(self, key: Hashable, queue: WorkQueue, compute: _Compute) -> Response:
        await trio.sleep_until(self._paused_until[queue])
        started_s = time.process_time()
        try:
            response = await compute()
        except RackbankError as error:
            response = error_response(error)  # Cached too, to spare a tree that is recovering.
        finally:
            now, cost_s = trio.current_time(), time.process_time() - started_s
            self._paused_until[queue] = now + PAUSE_PER_COST * cost_s
        ttl_s = min(TTL_PER_COST * cost_s, TTL_S_MAX) if response.status_code == 200 else 0.0
        self._store(key, _Entry(response, now, now + max(TTL_S_MIN, ttl_s)))
        return response

    def _lookup(self, key: Hashable) -> Response | None:
        entry, now = self._entries.get(key), trio.current_time()
        if entry is None or now >= entry.expires_at:
            return None
        headers = {**entry.response.headers, "age": f"{now - entry.computed_at:.0f}"}
        return Response(entry.response.body, entry.response.status_code, headers)

    def _store(self, key: Hashable, new: _Entry) -> None:
        """Stores a response whatever its size, evicting others to make room."""
        now = new.computed_at
        entries = {k: each for k, each in self._entries.items() if each.expires_at > now}
        size = len(new.response.body) + sum(len(each.response.body) for each in entries.values())
        while entries and (size > BYTES_MAX or len(entries) >= ENTRIES_MAX):
            # The cheapest go first, so that a stream of small requests can't evict a costly one.
            cheapest = min(entries, key=lambda k: entries[k].expires_at - entries[k].computed_at)
            size -= len(entries.pop(cheapest).response.body)
        self._entries = entries | {key: new}
