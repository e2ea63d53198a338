"""HTTP routes, and the cache that keeps their clients from starving the agent.

`HttpRoute` describes one path. `ResponseCache` caches responses and throttles new ones, both by the
CPU time that a response took to compute. So a small cluster's figures are always fresh, and a large
cluster is queried seldom, with nothing to configure.
"""

import contextlib
import math
import time
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

import trio
from starlette.responses import Response

from rackbank.agents.computing import encode_in_steps
from rackbank.agents.logs import log
from rackbank.agents.web.queries import HttpError, QueryParameters, error_status, json_body
from rackbank.banking.water_filling import clamp
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, RackbankError

WorkQueue = Literal["totals", "walks", "locations", "metrics", "table", "history", "work"]
"""`totals` are figures that the root already has, and `walks` ask the whole tree. `table` is the
agent's own latest sample, `history` is on its disk, and `work` asks the scheduler. Responses in one
queue are computed one at a time, and never delay another queue."""
_Compute = Callable[[], Awaitable[Response]]
_Result = TypeVar("_Result")

TTL_S_MIN, TTL_S_MAX = 1.0, 60.0
TTL_PER_COST = 100
"""A response is cached for this many times its CPU time, and so takes at most 1% of a core."""
SHARERS_MAX = 10
"""Up to this many different responses in one queue share that 1%."""
SHARED_TTL_PER_COST = 300
"""The same for a `SharedResult`, of which a page may need several."""
PAUSE_PER_COST = 4
"""A queue pauses for this many times each response's CPU time, to take 20% of a core at most."""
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
    is_counted: bool = True
    """Whether a request counts towards its client's rate. Opening a page loads many files."""

    async def respond(self, query: QueryParameters) -> Response:
        result = await self.handler(query)
        if isinstance(result, Response):
            return result
        return Response(await encode_in_steps(result, json_body), media_type="application/json")


@contextlib.contextmanager
def logging_faults() -> Iterator[None]:
    """Swallows the errors of background work, which is retried later. Bugs are logged."""
    try:
        yield
    except RackbankError:
        return
    except Exception:
        log.warning("http_failed", fault=traceback.format_exc())


def error_response(error: RackbankError) -> Response:
    headers = error.headers if isinstance(error, HttpError) else None
    body = json_body({"error": str(error)})
    return Response(body, error_status(error), headers, "application/json")


class SharedResult(Generic[_Result]):
    """A cached result from which several responses are made, such as the list of members."""

    def __init__(self, compute: Callable[[], Awaitable[_Result]]) -> None:
        self._compute, self._lock = compute, trio.Lock()
        self._expires_at = -math.inf
        self._result: _Result | BadInput

    async def get(self) -> _Result:
        async with self._lock:
            if trio.current_time() >= self._expires_at:
                started_s = time.process_time()
                try:
                    self._result = await self._compute()
                except BadInput as refusal:  # It may have taken a walk of the tree.
                    self._result = refusal
                ttl_s = SHARED_TTL_PER_COST * (time.process_time() - started_s)
                self._expires_at = trio.current_time() + clamp(ttl_s, TTL_S_MIN, TTL_S_MAX)
            if isinstance(self._result, BadInput):
                raise self._result.with_traceback(None)
            return self._result


class _Entry(NamedTuple):
    """A cached response, with when it was computed and when it expires."""

    response: Response
    computed_at: float
    expires_at: float
    queue: WorkQueue

    def copy(self, now: float) -> Response:
        """The response, with its age and the time until a new one will be made."""
        age_s, left_s = now - self.computed_at, math.ceil(self.expires_at - now - 1e-6)
        headers = {**self.response.headers, "age": f"{age_s:.0f}", "x-refresh-after": str(left_s)}
        return Response(self.response.body, self.response.status_code, headers)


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
        others = sum(e.queue == queue and e.expires_at > now for e in self._entries.values())
        ttl_s = TTL_PER_COST * cost_s * min(1 + others, SHARERS_MAX) * (response.status_code == 200)
        entry = _Entry(response, now, now + clamp(ttl_s, TTL_S_MIN, TTL_S_MAX), queue)
        self._store(key, entry)
        return entry.copy(now)

    def _lookup(self, key: Hashable) -> Response | None:
        entry, now = self._entries.get(key), trio.current_time()
        if entry is None or now >= entry.expires_at:
            return None
        return entry.copy(now)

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
